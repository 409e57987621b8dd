"""Both sides of a heal, on the simulated GPU. The donor has cuda:0, and the receiver cuda:1."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tests.harness import PATIENCE
from tests.simulated_gpu import llama3_shapes, simulated_gpu
from titan_elastic.config.schema import Settings
from titan_elastic.job.peer_server import PeerServer
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime import staging
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.healing import Healer
from titan_elastic.runtime.transport import StreamTransport

PIECE = 1 << 12


class Rank:
    """A real `Healer`, with a training thread of its own."""

    def __init__(self, number):
        self.device, self.progress = torch.device("cuda", number), Progress(step=9 - number, lineage=str(number))
        self._thread = ThreadPoolExecutor(1, f"rank-{number}", lambda: torch.cuda.set_device(number))
        self.own = self.run(self._make_tensors)
        self.server = PeerServer("127.0.0.1", b"secret")
        process = SimpleNamespace(settings=Settings(), server=self.server, injector=SimpleNamespace(at=lambda *_: None))
        peers = SimpleNamespace(counterpart=lambda address, _: address, connect_timeout=PATIENCE)
        self.transport = StreamTransport(self.server, PATIENCE)
        self.healer = Healer(process, self, peers, self.transport)

    def _make_tensors(self):
        shapes = {"large": (70, 70), "small": (5,), "none": (0, 3), "step": ()}
        tensors = {name: torch.randn(shape, device=self.device) for name, shape in shapes.items()}
        tensors["random"] = torch.randint(256, (16,), dtype=torch.uint8)
        return tensors | {"turned": torch.randn(61, 51, device=self.device).bfloat16().T}

    def tensors(self):
        return self.own

    def record(self):
        return {"progress": self.progress.model_dump()}

    def load(self, tensors, record):
        staging.copy_all(list(self.own.values()), [tensors[name] for name in self.own])
        self.progress = Progress.model_validate(record["progress"])

    def run(self, call, *arguments):
        return self._thread.submit(call, *arguments).result(PATIENCE)

    def step(self):
        """Writes every tensor on the training stream, as an optimizer does, and does not wait for that."""
        self.run(lambda: [tensor.add_(1) for tensor in self.own.values()])

    def values(self):
        return self.run(lambda: {name: tensor.tolist() for name, tensor in self.own.items()})

    def fetch(self, donor):
        return self.run(self.healer.fetch, MemberState(address=donor.server.address, step=9, lineage="0", **ANYONE))

    def close(self):
        self.server.close()
        self._thread.shutdown()


ANYONE = {"replica": 0, "incarnation": "donor"}


@pytest.fixture
def pair(gpu, monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", PIECE)
    with contextlib.closing(Rank(0)) as donor, contextlib.closing(Rank(1)) as receiver:
        yield donor, receiver


def heal(donor, receiver):
    """Heals between two steps of each."""
    donor.step()
    donor.run(donor.healer.serve)
    assert receiver.fetch(donor) == sum(tensor.nbytes for tensor in donor.own.values())
    assert receiver.run(receiver.healer.install) == donor.progress
    donor.run(donor.healer.stop)
    donor.step()
    receiver.step()


def heal_that_is_cut(donor, receiver, monkeypatch):
    """The donor takes its next step while its serving thread has two copies under way, and more to begin."""
    copying, moved_on, wait = threading.Event(), threading.Event(), Event.synchronize

    def held(event):
        if threading.current_thread().name == "peer-connection":
            copying.set()
            assert moved_on.wait(PATIENCE)
        wait(event)

    monkeypatch.setattr(Event, "synchronize", held)
    donor.run(donor.healer.serve)
    with ThreadPoolExecutor(1) as beside:
        fetched = beside.submit(receiver.fetch, donor)
        assert copying.wait(PATIENCE)
        donor.run(donor.healer.stop)
        donor.step()
        moved_on.set()
    assert isinstance(fetched.result(), Failure)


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


def test_a_receiver_whose_gpu_is_full_receives_in_host_memory(gpu, pair, monkeypatch):
    def empty(*shape, real=torch.empty, **options):
        if options.get("device") == receiver.device:
            raise torch.OutOfMemoryError
        return real(*shape, **options)

    donor, receiver = pair
    monkeypatch.setattr(torch, "empty", empty)
    with gpu.counting(receiver.device) as received:
        heal(donor, receiver)
    assert receiver.values() == donor.values()
    strided = receiver.own["turned"].nbytes
    assert received.to_device == {"pinned": bytes_on_device(donor) - strided, "pageable": strided}


def test_a_donor_that_moves_on_cuts_the_heal_and_leaves_the_receiver_as_it_was(gpu, pair, monkeypatch):
    donor, receiver = pair
    before = receiver.values()
    heal_that_is_cut(donor, receiver, monkeypatch)
    receiver.run(receiver.healer.stop)
    assert receiver.values() == before and receiver.progress.step == 8
    heal(donor, receiver)
    assert receiver.values() == donor.values()


def test_a_transfer_that_breaks_off_half_way_leaves_the_receiver_as_it_was(gpu, pair, monkeypatch):
    donor, receiver = pair
    before, pieces = receiver.values(), iter(range(3))
    receiver.transport._cancelled = lambda: next(pieces, None) is None
    donor.run(donor.healer.serve)
    assert "this replica is stopping" in receiver.fetch(donor).message
    # The memory into which it received is handed out again.
    receiver.run(lambda: torch.zeros(70, 70, device=receiver.device))
    donor.run(donor.healer.stop)
    assert receiver.values() == before


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "fault"),
    [
        (Event, "wait", lambda _: None, "race: copy_ reads"),
        (Event, "synchronize", lambda _: None, "race: sendall reads"),
        (Event, "has_passed", lambda _: True, "race: recv_into writes"),
        (SideStream, "current", lambda _: contextlib.nullcontext(), "no set_device: thread peer-connection"),
    ],
    ids=["sent before it is written", "sent before it is copied", "buffer filled too early", "no device"],
)
def test_a_planted_fault_in_a_heal_is_caught(gpu, pair, monkeypatch, owner, name, replacement, fault):
    monkeypatch.setattr(owner, name, replacement)
    heal(*pair)
    assert any(each.startswith(fault) for each in gpu.take_faults())


def test_an_optimizer_that_does_not_wait_for_a_cut_heal_is_caught(gpu, pair, monkeypatch):
    pair[0].transport._use(torch.device("cuda", 0))
    monkeypatch.setattr(pair[0].transport._stream, "join", lambda: None)
    heal_that_is_cut(*pair, monkeypatch)
    assert any(each.startswith("race: add_ writes") for each in gpu.take_faults())


@pytest.mark.parametrize(("flavor", "ranks"), [("8B", 8), ("70B", 64)])
def test_at_true_shapes_a_donor_needs_two_buffers_and_no_memory_on_the_gpu(flavor, ranks):
    with simulated_gpu(values=False) as gpu:
        weights = [torch.empty(shape, device=gpu.device) for shape in llama3_shapes(flavor, ranks)]
        donor, size = StreamTransport(SimpleNamespace(handlers={}), PATIENCE), sum(w.nbytes for w in weights)
        donor.send_checkpoint([], 9, weights, None)
        donor._sending.add(connection := object())
        with gpu.counting() as counts:
            assert sum(view.nbytes for view in donor._bytes_of(weights, connection)) == size > 4e9
        assert counts.to_host == {"pinned": size}
        assert (counts.peak["device"], counts.peak["host"]) == (size, 2 * staging.PIECE_BYTES)
