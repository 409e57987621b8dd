"""Both sides of a heal, on the simulated GPU. The donor has cuda:0, and the receiver cuda:1."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.harness import PATIENCE
from tests.healers import WEIGHTS, Rank, at_step
from tests.simulated_gpu import llama3_shapes, simulated_gpu
from titan_elastic.protocol.serving import KEPT_UPDATES
from titan_elastic.runtime import fetching, staging
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.offers import Offers

PIECE = 1 << 12


@pytest.fixture
def pair(gpu, monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", PIECE)
    with contextlib.closing(Rank("cuda:0", 9)) as donor, contextlib.closing(Rank("cuda:1", 5)) as receiver:
        yield donor, receiver


def heal(donor, receiver):
    """Heals between two steps of each."""
    receiver.step()
    donor.step()
    donor.serve()
    assert receiver.fetch_pieces(donor) == (WEIGHTS, frozenset(), bytes_on_device(donor), "")
    receiver.install_from(donor)
    donor.run(donor.donor.stop_serving)
    donor.step()
    receiver.step()


def heal_that_is_cut(donor, receiver, monkeypatch):
    """The donor takes its next step while it sends its second piece, with two copies under way and more to begin."""
    copying, moved_on, wait, waits = threading.Event(), threading.Event(), Event.synchronize, iter(range(12))

    def held(event):
        if threading.current_thread().name == "peer-connection" and next(waits, None) is None:
            copying.set()
            assert moved_on.wait(PATIENCE)
        wait(event)

    monkeypatch.setattr(Event, "synchronize", held)
    donor.serve()
    with ThreadPoolExecutor(1) as beside:
        fetched = beside.submit(receiver.fetch_pieces, donor)
        assert copying.wait(PATIENCE)
        donor.step_and_forward()
        moved_on.set()
    assert (fetched.result().got, fetched.result().lacking) == ({"large"}, WEIGHTS - {"large"})


def heal_by_following(donor, receiver):
    """Takes one piece in each of the donor's steps."""
    donor.serve()
    held = frozenset()
    for name in sorted(WEIGHTS):
        held |= receiver.fetch_pieces(donor, held=WEIGHTS - {name}).got
        donor.step_and_forward()
        receiver.follow(donor, after=donor.progress.step - 1, held=held)
    receiver.install_from(donor)


def bytes_on_device(rank):
    return sum(tensor.nbytes for tensor in rank.own.values() if not tensor.is_cpu)


def test_a_heal_goes_through_two_pinned_buffers_at_each_end(gpu, pair):
    donor, receiver = pair
    with gpu.counting(donor.device) as sent, gpu.counting(receiver.device) as received:
        heal(donor, receiver)
    assert receiver.values() == donor.values()
    assert sent.to_host == received.to_device == {"pinned": bytes_on_device(donor)}
    assert sent.peak["pinned"] == received.peak["pinned"] == 2 * PIECE
    assert {each.thread for each in sent.synchronisations} == {"peer-connection"}


def test_a_receiver_with_no_state_adds_no_copy_of_it(gpu, pair):
    donor, receiver = pair
    donor.serve()
    with gpu.counting(receiver.device) as received:
        receiver.fetch_pieces(donor)
        receiver.install_from(donor)
    assert receiver.values() == donor.values()
    assert received.peak["device"] == bytes_on_device(receiver) + receiver.own["turned"].nbytes  # It is strided.
    assert received.peak["host"] == 2 * PIECE + receiver.own["random"].nbytes


def test_several_donors_each_send_a_share_at_once(gpu, pair, monkeypatch):
    def fill(*arguments, real=fetching._fill):
        if threading.current_thread() not in met:
            met.add(threading.current_thread())
            both.wait(PATIENCE)
        real(*arguments)

    (donor, receiver), met, both = pair, set(), threading.Barrier(2)
    with contextlib.closing(Rank("cuda:2")) as second:
        donor.serve()
        second.fetch_pieces(donor)
        second.install_from(donor)
        second.serve()
        receiver.step()
        monkeypatch.setattr(fetching, "_fill", fill)
        with gpu.counting(donor.device) as one, gpu.counting(second.device) as other:
            assert receiver.fetch_pieces(donor, second).got == WEIGHTS
        receiver.install_from(second)
    assert receiver.values() == donor.values()
    assert 0 < other.to_host["pinned"] == bytes_on_device(donor) - one.to_host["pinned"] < bytes_on_device(donor)


def test_forwarded_gradients_keep_the_pieces_current_and_cost_the_donor_one_wait_a_step(gpu, pair):
    donor, receiver = pair
    heal_by_following(donor, receiver)
    assert receiver.values() == donor.values() and len(WEIGHTS) > KEPT_UPDATES
    with gpu.counting(donor.device) as before:
        pass
    with gpu.counting(donor.device) as sent:
        for _ in range(4):
            donor.step_and_forward()
    assert +sent.to_host == {"pinned": 4 * sum(weight.nbytes for weight in donor.weights.values())}
    # The simulation takes the copy of the empty gradient for a blocking one.
    assert [each.what for each in sent.synchronisations] == ["a blocking copy", "Event.synchronize"] * 4
    assert sent.peak["pinned"] <= before.peak["pinned"]


def test_a_receiver_keeps_one_stream_for_all_its_transfers(gpu, pair):
    heal(*pair)
    streams = len(gpu.streams)
    heal(*pair)
    assert len(gpu.streams) == streams


def test_a_piece_that_arrived_before_the_donor_moved_on_is_kept_current(gpu, pair, monkeypatch):
    donor, receiver = pair
    heal_that_is_cut(donor, receiver, monkeypatch)
    receiver.follow(donor, after=9, held=frozenset({"large"}))
    assert receiver.fetch_pieces(donor, held=frozenset({"large"})).got == WEIGHTS - {"large"}
    receiver.install_from(donor)
    assert receiver.values() == donor.values()


def test_a_stash_in_host_memory_brings_the_receivers_state_back_after_a_cut_heal(gpu, pair, monkeypatch):
    donor, receiver = pair
    before, size, strided = receiver.values(), bytes_on_device(receiver), receiver.own["turned"].nbytes
    with gpu.counting(receiver.device) as stashed:
        assert receiver.run(receiver.healer.stash) is None
    heal_that_is_cut(donor, receiver, monkeypatch)
    with gpu.counting(receiver.device) as restored:
        receiver.run(receiver.healer.unstash)
    assert receiver.values() == before and receiver.progress == at_step(5)
    assert +stashed.to_host == {"pageable": size}
    assert sum(restored.to_device.values()) == size and restored.to_device["pageable"] <= 2 * strided


def test_a_receiver_that_is_told_to_stop_half_way_gets_its_state_back(gpu, pair):
    donor, receiver = pair
    before, pieces = receiver.values(), iter(range(3))
    receiver.healer._fetcher.cancelled = lambda: next(pieces, None) is None
    donor.serve()
    receiver.run(receiver.healer.stash)
    assert "this replica is stopping" in receiver.fetch_pieces(donor).problem
    receiver.run(receiver.healer.unstash)
    assert receiver.values() == before


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "fault"),
    [
        (Event, "wait", lambda _: None, "race: copy_ reads"),
        (Event, "synchronize", lambda _: None, "race: sendall reads"),
        (Event, "has_passed", lambda _: True, "race: recv_into writes"),
        (SideStream, "current", lambda _: contextlib.nullcontext(), "no set_device: thread peer-connection"),
        (SideStream, "follow", lambda _: None, "race: copy_ writes"),
    ],
    ids=[
        "sent before it is written",
        "sent before it is copied",
        "buffer filled too early",
        "no device",
        "overwritten before the last step has ended",
    ],
)
def test_a_planted_fault_in_a_heal_is_caught(gpu, pair, monkeypatch, owner, name, replacement, fault):
    monkeypatch.setattr(owner, name, replacement)
    heal(*pair)
    assert any(each.startswith(fault) for each in gpu.take_faults())


def test_gradients_that_are_offered_before_they_are_copied_are_caught(gpu, pair, monkeypatch):
    donor, receiver = pair
    monkeypatch.setattr(Event, "synchronize", lambda _: None)
    donor.step_and_forward()
    receiver.follow(donor, after=9)
    assert any(each.startswith("race: sendall reads") for each in gpu.take_faults())


def test_a_replay_that_does_not_wait_for_its_gradients_is_caught(gpu, pair, monkeypatch):
    donor, receiver = pair
    monkeypatch.setattr(SideStream, "join", lambda _: None)
    donor.step_and_forward()
    receiver.follow(donor, after=9)
    assert any(each.startswith("race: add_ reads") for each in gpu.take_faults())


def test_an_optimizer_that_does_not_wait_for_a_cut_heal_is_caught(gpu, pair, monkeypatch):
    pair[0].serve()
    monkeypatch.setattr(pair[0].donor._states._stream, "join", lambda: None)
    heal_that_is_cut(*pair, monkeypatch)
    assert any(each.startswith(("race: mul_ writes", "race: sub_ writes")) for each in gpu.take_faults())


@pytest.mark.parametrize(("flavor", "ranks"), [("8B", 8), ("70B", 64)])
def test_at_true_shapes_each_end_needs_two_buffers_and_no_memory_on_the_gpu(flavor, ranks):
    with simulated_gpu(values=False) as gpu:
        weights = {
            str(n): torch.empty(shape, device=gpu.device) for n, shape in enumerate(llama3_shapes(flavor, ranks))
        }
        offers, size = Offers(SimpleNamespace(handlers={}), "state", PATIENCE), sum(w.nbytes for w in weights.values())
        offers.offer(9, (), weights, None)
        (offer := offers._offers[0]).sending.add(connection := object())
        with gpu.counting() as sent:
            views = offers._bytes_of(offer, [list(weights)], connection)
            assert sum(view.nbytes for view in views if view is not None) == size > 4e9
        with gpu.counting() as received:
            buffers = staging.PinnedBuffers(gpu.device)
            for weight in weights.values():
                fetching._fill(weight, lambda _: None, buffers)
        assert sent.to_host == received.to_device == {"pinned": size}
        for counts in (sent, received):
            assert (counts.peak["device"], counts.peak["host"]) == (size, 2 * staging.PIECE_BYTES)
