"""The two ends of a transfer, and the donor and the healer that are built on them."""

import contextlib
import os
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.harness import PATIENCE, wait_until
from tests.healers import WEIGHTS, Rank, at_step
from titan_elastic.config.environment import split_address
from titan_elastic.config.errors import BadInput
from titan_elastic.job.identity import job_secret
from titan_elastic.job.peer_server import PeerServer, receive
from titan_elastic.protocol.serving import KEPT_UPDATES
from titan_elastic.runtime import offers as offering
from titan_elastic.runtime.fetching import Fetcher, NotOffered, Transfer
from titan_elastic.runtime.offers import CHUNK, Offers

SECRET = b"the secret of this job"


class Link:
    """A donor's offers, and a receiver. The donor calls `before_chunk` where it asks whether to give way."""

    def __init__(self):
        self.server, self.before_chunk = PeerServer("127.0.0.1", SECRET), lambda receiver: False
        self.offers = Offers(self.server, "state", PATIENCE, lambda receiver: self.before_chunk(receiver))
        self.fetcher = Fetcher(self.server, "the receiver", PATIENCE, PATIENCE)

    def offer(self, tensors, step=9):
        self.offers.offer(step, (f"key {step}",), tensors, {"of": step})

    def fetch(self, transfer):
        self.fetcher.fetch(self.server.address, transfer)
        return transfer

    def at_chunk(self, number, call):
        chunks = iter(range(number + 1))
        self.before_chunk = lambda _: next(chunks, None) == number and call()


def asking(*groups, step=9, patience=0.0, **options):
    return Transfer("state", step, f"key {step}", groups, patience, **options)


@pytest.fixture
def link():
    made = Link()
    yield made
    made.server.close()


@pytest.fixture
def new_rank():
    with contextlib.ExitStack() as stack:
        yield lambda step=0: stack.enter_context(contextlib.closing(Rank("cpu", step)))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("contiguous", [True, False])
def test_tensors_of_any_type_and_shape_arrive_in_place_bit_for_bit(link, contiguous):
    theirs = {
        "turned": torch.randn(3, 5).T,
        "every other": torch.randn(8)[::2],
        "one of a column": torch.randn(1, 4)[:, 1],
        "bfloat16": torch.randn(7, 2).bfloat16(),
        "bool": torch.tensor([True, False, True]),
        "scalar": torch.tensor(4),
        "empty": torch.empty(0, 2),
        "several chunks": torch.randn(CHUNK // 2 + 1),
    }
    room = {name: torch.zeros(2, *t.shape, dtype=t.dtype) for name, t in theirs.items()}
    if not contiguous:
        room = {name: each.movedim(0, -1).contiguous().movedim(-1, 0) for name, each in room.items()}
    link.offer(theirs)
    transfer = link.fetch(asking({name: each[1] for name, each in room.items()}, wants_note=True))
    assert (transfer.done, transfer.note) == (1, {"of": 9})
    assert_same({name: each[1] for name, each in room.items()}, theirs)
    assert not any(each[0].any() for each in room.values())


@pytest.mark.parametrize(
    ("step", "withdrawn", "passed"),
    [(8, False, True), (9, True, True), (10, False, False)],
    ids=["an earlier step", "withdrawn", "a later step"],
)
def test_a_donor_without_the_offer_says_whether_it_has_passed_that_step(link, step, withdrawn, passed):
    link.offer({})
    link.offers.withdraw(keep=not withdrawn)
    with pytest.raises(NotOffered, match=f"does not offer step {step}") as refusal:
        link.fetch(asking(step=step))
    assert refusal.value.passed == passed


@pytest.mark.parametrize("last", [8, 20], ids=["a step behind", "rolled back"])
def test_a_receiver_that_asks_before_its_donor_offers_is_kept_waiting(link, last):
    link.offer({}, step=last)
    link.offers.withdraw()
    with ThreadPoolExecutor(1) as beside:
        fetched = beside.submit(link.fetch, asking({"t": (ours := torch.zeros(3))}, patience=PATIENCE))
        wait_until(lambda: link.offers.requests, "the request")
        link.offer({"t": torch.ones(3)})
    assert fetched.result().done == 1 and ours.tolist() == [1, 1, 1]


def test_a_receiver_is_not_kept_waiting_for_a_step_that_a_later_offer_has_replaced(link):
    link.offer({}, step=10)
    with pytest.raises(NotOffered):  # Had the donor waited, the test would not finish.
        link.fetch(asking(patience=1e6))


def test_a_donor_that_moves_on_cuts_the_transfer_and_the_groups_before_count(link):
    theirs = {name: torch.ones(3) for name in "abcd"}
    ours = {name: torch.zeros(3) for name in theirs}
    link.offer(theirs)
    link.at_chunk(2, link.offers.withdraw)
    transfer = asking({"a": ours["a"]}, {"b": ours["b"], "c": ours["c"]}, {"d": ours["d"]})
    with pytest.raises(ConnectionError, match="closed the connection"):
        link.fetch(transfer)
    assert transfer.done == 1 and ours["a"].all() and not ours["d"].any()


def test_a_group_that_is_damaged_on_the_way_does_not_count(link, monkeypatch):
    def sendall(connection, data, real=socket.socket.sendall):
        real(connection, bytes(data).replace(b"sound", b"wrong"))

    link.offer({"a": torch.ones(3), "b": torch.tensor(list(b"sound"), dtype=torch.uint8)})
    monkeypatch.setattr(socket.socket, "sendall", sendall)
    transfer = asking({"a": torch.zeros(3)}, {"b": torch.zeros(5, dtype=torch.uint8)})
    with pytest.raises(ValueError, match="damaged on the way"):
        link.fetch(transfer)
    assert transfer.done == 1


@pytest.mark.parametrize(
    ("theirs", "problem"),
    [
        ({"b": torch.ones(3, 2)}, "b has another shape or type"),
        ({"b": torch.ones(2, 3, dtype=torch.int32)}, "b has another shape or type"),
        ({}, "only one side has b"),
    ],
    ids=["shape", "type", "name"],
)
def test_nothing_is_written_if_a_tensor_does_not_fit(link, theirs, problem):
    link.offer({"a": torch.ones(3)} | theirs)
    with pytest.raises(ValueError, match=problem):
        link.fetch(asking({"a": (first := torch.zeros(3))}, {"b": torch.zeros(2, 3)}))
    assert not first.any()


@pytest.mark.parametrize(
    ("limit", "problem"),
    [
        ({"stall_timeout": 0.3}, "sent nothing for fault_tolerance.process_group_timeout_ms"),
        ({"timeout": 0.0}, "outlasted fault_tolerance.heal_timeout_seconds"),
        ({"cancelled": lambda: True}, "this replica is stopping"),
    ],
    ids=["silence", "deadline", "signal"],
)
def test_a_receiver_gives_up_a_donor_that_is_stuck(link, limit, problem):
    link.offer({"t": torch.ones(3)})
    link.at_chunk(0, lambda: not given_up.wait(PATIENCE))
    given_up = threading.Event()
    vars(link.fetcher).update(limit)
    with pytest.raises(OSError, match=problem):
        link.fetch(asking({"t": torch.zeros(3)}, patience=PATIENCE))
    given_up.set()


def test_a_donor_sends_nothing_while_it_must_give_way_to_a_reduction(link, monkeypatch):
    def must_yield(receiver):
        seen.append((receiver, bool(ours.any())))
        return len(seen) < 5

    monkeypatch.setattr(offering, "_LONGEST_YIELD_SECONDS", PATIENCE)
    seen, ours, link.before_chunk = [], torch.zeros(3), must_yield
    link.offer({"t": torch.ones(3)})
    link.fetch(asking({"t": ours}))
    assert seen == [("the receiver", False)] * 5 and ours.all()


def test_a_reduction_that_never_ends_slows_a_transfer_and_does_not_stop_it(link, monkeypatch):
    monkeypatch.setattr(offering, "_LONGEST_YIELD_SECONDS", 0.01)
    link.before_chunk = lambda _: True
    link.offer({"t": torch.ones(CHUNK)})
    assert link.fetch(asking({"t": torch.zeros(CHUNK)})).done == 1


def test_nothing_is_served_without_the_secret_and_strangers_keep_no_peer_out(link):
    link.offer({"t": torch.ones(3)})
    ours, address = torch.zeros(3), link.server.address
    with contextlib.closing(PeerServer("127.0.0.1", b"the secret of another")) as other, pytest.raises(ConnectionError):
        Fetcher(other, "a stranger", PATIENCE, PATIENCE).fetch(address, asking({"t": ours}))
    assert not ours.any() and not link.offers.requests
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(socket.create_connection(split_address(address))) for _ in range(300)]
        for stranger, junk in zip(strangers[-2:], (b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", b"\xff" * 20), strict=True):
            receive(stranger, 16)
            stranger.sendall(junk)
            with pytest.raises(ConnectionError):
                receive(stranger, 1)
        link.fetch(asking({"t": ours}))
    assert ours.tolist() == [1, 1, 1]


def test_the_secret_comes_from_the_environment_or_else_from_a_private_file(tmp_path, monkeypatch):
    assert job_secret(tmp_path) == job_secret(tmp_path)
    assert stat.S_IMODE(os.stat(tmp_path / "job" / "secret").st_mode) == 0o600
    os.chmod(tmp_path / "job" / "secret", 0o644)
    with pytest.raises(BadInput, match="open to every user"):
        job_secret(tmp_path)
    monkeypatch.setenv("TITAN_ELASTIC_SECRET", SECRET.decode())
    assert job_secret(tmp_path) == SECRET


def test_a_donor_keeps_only_its_last_updates_and_a_follower_gets_its_bits_from_them(new_rank):
    donor, follower = new_rank(), new_rank()
    for _ in range(2):
        donor.step_and_forward()
    assert follower.fetch_pieces(donor).got == WEIGHTS
    for _ in range(KEPT_UPDATES):  # These reuse the memory of the first two.
        donor.step_and_forward()
    assert "no donor has step 2" in follower.fetch_update(donor, after=1).message
    for step in range(2, 2 + KEPT_UPDATES):
        follower.follow(donor, after=step)
    assert follower.fetch_update(donor, after=2 + KEPT_UPDATES) is None
    follower.install_from(donor)
    assert follower.values() == donor.values()


def test_a_parameter_that_had_no_gradient_at_the_donor_takes_no_step_at_the_follower(new_rank):
    donor, follower = new_rank(), new_rank()
    donor.serve()
    follower.fetch_pieces(donor)
    for step, unused in enumerate([(), ["small"], (), (), ()]):
        donor.step_and_forward(unused)
        follower.follow(donor, after=step)
    follower.install_from(donor)
    assert follower.values() == donor.values()


def test_an_update_that_is_fetched_ahead_travels_once_and_as_soon_as_it_is_offered(new_rank):
    donor, follower = new_rank(), new_rank()
    donor.serve()
    follower.fetch_pieces(donor)
    follower.fetch_ahead(donor, after=0)
    wait_until(lambda: donor.donor.requests == 2, "the request")
    assert donor.donor.sending is None
    donor.step_and_forward()
    wait_until(lambda: follower.run(lambda: follower.weights["small"].grad.tolist()) == [1.0] * 5, "the gradients")
    follower.follow(donor, after=0)
    assert donor.donor.requests == 2
    follower.install_from(donor)
    assert follower.values() == donor.values()


def test_a_fetch_ahead_that_has_been_stopped_writes_nothing(new_rank):
    donor, follower = new_rank(), new_rank()
    follower.fetch_ahead(donor, after=0)
    wait_until(lambda: donor.donor.requests, "the request")
    follower.run(follower.healer.stop_fetching)
    donor.step_and_forward()
    wait_until(lambda: donor.donor.sending is None, "the end of the transfer")
    assert not follower.weights["large"].grad.any()


def test_an_update_comes_from_the_next_donor_if_the_first_has_stopped_forwarding(new_rank):
    first, second, follower = new_rank(), new_rank(), new_rank()
    first.step_and_forward()
    second.step_and_forward()
    first.run(first.donor.stop_forwarding)
    assert "no donor has step 1" in follower.fetch_update(first, after=0).message
    assert follower.fetch_update(first, second, after=0) == at_step(1)


def test_the_pieces_from_one_donor_count_though_the_other_is_gone(new_rank):
    donor, gone, receiver = new_rank(), new_rank(), new_rank()
    donor.serve()
    gone.server.close()
    pieces = receiver.fetch_pieces(donor, gone, held=frozenset({"scale"}))
    assert (pieces.got, pieces.lacking) == ({"large", "small"}, {"turned", "none"})
    assert pieces.bytes == 2 * 4 * (70 * 70 + 5) and pieces.problem.startswith("ConnectionRefusedError")


def test_a_donor_with_more_tensors_is_refused(new_rank):
    donor, receiver = new_rank(), new_rank()
    donor.own["average"] = torch.ones(3)
    donor.serve()
    assert receiver.fetch_record(donor).message == "the donor has tensors that this replica lacks"
