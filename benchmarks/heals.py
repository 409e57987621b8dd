"""A heal's speed and memory: ours, torchft's HTTP transport, and a bare socket, between two processes.

The receiver is a newcomer whose tensors exist already. Its time ends when they hold the donor's values.
"""

import socket
import time
from datetime import timedelta
from pathlib import Path

import numpy

from benchmarks.figures import REPEATS, named, paired
from tests.harness import FORKS

PATIENCE = 120
DEMO_BYTES, TENSOR_BYTES = 74_000_000, 740_000
TENSORS_IN_A_PIECE = 3
"""A parameter, and AdamW's two moments."""


class Ours:
    def __init__(self):
        from titan_elastic.job.peer_server import PeerServer
        from titan_elastic.runtime.fetching import Fetcher, Transfer
        from titan_elastic.runtime.offers import Offers

        server = PeerServer("127.0.0.1", b"the benchmark's secret")
        self._offers, self._fetcher = Offers(server, "state", PATIENCE), Fetcher(server, "", PATIENCE, PATIENCE)
        self._transfer, self.address = Transfer("state", 1, "key", [], PATIENCE), server.address

    def send(self, state):
        self._offers.offer(1, ("key",), state, None)

    def receive(self, address, state):
        items, size = list(state.items()), TENSORS_IN_A_PIECE
        self._transfer.groups = [dict(items[start : start + size]) for start in range(0, len(items), size)]
        self._fetcher.fetch(address, self._transfer)


class Http:
    """It receives into new memory, from which the state is then loaded."""

    def __init__(self):
        from torchft.checkpointing import HTTPTransport

        socket.gethostname = lambda: "127.0.0.1"  # torchft advertises it.
        self._patience = timedelta(seconds=PATIENCE)
        self._transport = HTTPTransport(self._patience, num_chunks=0)
        self.address = self._transport.metadata()

    def send(self, state):
        self._transport.send_checkpoint([1], 1, state, self._patience)

    def receive(self, address, state):
        for name, tensor in self._transport.recv_checkpoint(0, address, 1, self._patience).items():
            state[name].copy_(tensor)


class BareSocket:
    """The same bytes, in place like ours, with no header, checksum or greeting."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()

    def send(self, state):
        with self._listener.accept()[0] as connection:
            for tensor in state.values():
                connection.sendall(tensor.numpy().data)

    def receive(self, address, state):
        with socket.create_connection(address) as connection:
            for tensor in state.values():
                view = tensor.numpy().data.cast("B")
                while view.nbytes:
                    if not (size := connection.recv_into(view)):
                        raise ConnectionError("the donor closed the connection")
                    view = view[size:]


KINDS = {"ours": Ours, "http": Http, "socket": BareSocket}


def peak_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def side(kind, size, sends, pipe):
    import torch

    transport, numbers = KINDS[kind](), range(size // TENSOR_BYTES)
    state = {str(n): torch.full((TENSOR_BYTES // 4,), float(n if sends else -1)) for n in numbers}
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from what is resident now.
    before = peak_bytes()
    pipe.send(transport.address)
    donor, began = pipe.recv(), time.monotonic()
    if sends:
        transport.send(state)
        pipe.recv()
    else:
        transport.receive(donor, state)
    seconds, added = time.monotonic() - began, peak_bytes() - before
    assert all((state[str(n)] == n).all() for n in numbers)
    pipe.send((seconds, added / size))


def once(kind, size):
    (donor, there), (receiver, here) = FORKS.Pipe(), FORKS.Pipe()
    processes = [FORKS.Process(target=side, args=(kind, size, end is there, end)) for end in (there, here)]
    [process.start() for process in processes]
    there.close(), here.close()  # So that a crash shows as an error, and not as a hang.
    address, _ = donor.recv(), receiver.recv()
    # A virtual machine may have to fetch its free memory from the host first, which would be all that is measured.
    numpy.ones(size * 3 // 2, numpy.uint8)
    donor.send(None), receiver.send(address)
    seconds, copies = receiver.recv()
    donor.send(None)
    copies = (copies, donor.recv()[1])
    [process.kill() for process in processes]
    return size / seconds, *copies


def against_peers(scratch):
    """Gives bytes a second, and the memory that each side adds to its peak, in copies of the state."""
    found = {}
    for state, size in (("demo", DEMO_BYTES), ("tenfold", 10 * DEMO_BYTES)):
        repeats = [{kind: once(kind, size) for kind in KINDS} for _ in range(REPEATS)]
        for kind in KINDS:
            speeds, receiver, donor = zip(*(repeat[kind] for repeat in repeats), strict=True)
            found |= named(f"{state}.{kind}", {"speed": speeds, "copies": receiver, "donor_copies": donor})
            if kind != "ours":
                found[f"{state}.{kind}.ratio"] = paired(found[f"{state}.ours.speed"], speeds)
    return found
