"""Streams a state dict from a donor: a JSON outline, each tensor's raw bytes, and a checksum. Nothing is unpickled.

Tensors on a GPU pass through two pinned buffers at each end, on a stream of their own, while the socket is busy.
"""

import contextlib
import itertools
import math
import mmap
import socket
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import xxhash
from torchft.checkpointing import CheckpointTransport

from titan_elastic.job.peer_server import PeerServer, dial, hang_up, receive, receive_json, send_json
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.staging import PinnedBuffers, byte_pieces, device_of
from titan_elastic.runtime.state import as_bytes

_TENSOR = "__tensor__"
_CHUNK = 1 << 20
_ALIGNMENT = 64
_POLL_SECONDS = 0.2


def _outline(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {_TENSOR: len(tensors) - 1}
    if isinstance(value, dict):
        return {key: _outline(item, tensors) for key, item in value.items()}
    return [_outline(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def _fill(outline: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(outline, dict):
        return tensors[outline[_TENSOR]] if _TENSOR in outline else {k: _fill(v, tensors) for k, v in outline.items()}
    return [_fill(item, tensors) for item in outline] if isinstance(outline, list) else outline


def _dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the donor named an unknown type {name!r}")
    return dtype


def new_tensors(layout: list[tuple[torch.dtype, list[int]]]) -> list[torch.Tensor]:
    """Allocates tensors in one mapping, of huge pages where the kernel has them.

    Page faults would otherwise take longer than the transfer.
    """
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in layout]
    starts = list(itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))
    memory = mmap.mmap(-1, starts[-1] + 1, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    places = zip(starts, sizes, layout, strict=False)
    return [whole[start : start + size].view(dtype).view(shape) for start, size, (dtype, shape) in places]


def _room_for(layout: list[tuple[torch.dtype, list[int]]], device: torch.device) -> list[torch.Tensor]:
    """Allocates tensors on the device, or in host memory if they do not all fit there."""
    if device.type != "cpu":
        with contextlib.suppress(torch.OutOfMemoryError):
            return [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in layout]
    return new_tensors(layout)


class _Offer(NamedTuple):
    step: int
    outline: Any
    tensors: list[torch.Tensor]
    written: Event
    """The end of the donor's work on the tensors."""


class StreamTransport(CheckpointTransport):  # type: ignore[misc,unused-ignore]
    """Sends a donor's state, and receives it on the healing replica.

    The donor's tensors are read where they lie, so it must not change them until `disallow_checkpoint`.
    The methods are for the training thread: they order the transfer against that thread's current stream.
    """

    def __init__(self, server: PeerServer, stall_timeout: float, cancelled: Callable[[], bool] = lambda: False) -> None:
        self.largest_bytes: float = math.inf
        self.device = torch.device("cpu")
        """Where to receive the tensors that the donor has on a GPU."""
        self.source = ""
        """The address at which to receive, where the kernel is not to choose it."""
        self._stream = SideStream(self.device)
        self._server = server
        self._stall_timeout = stall_timeout
        self._cancelled = cancelled
        self._changed = threading.Condition()
        self._offer: _Offer | None = None
        self._sending: set[socket.socket] = set()
        server.handlers["state"] = self._serve

    def metadata(self) -> str:
        return self._server.address

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta) -> None:
        tensors: list[torch.Tensor] = []
        outline = _outline(state_dict, tensors)
        device = device_of(tensors)
        self._use(device)
        with self._changed:
            self._offer = _Offer(step, outline, tensors, Event(device))
            self._changed.notify_all()

    def disallow_checkpoint(self) -> None:
        """Withdraws the offered state.

        It never waits for a receiver: a transfer still under way is cut, and so fails.
        """
        with self._changed:
            self._offer = None
            for connection in self._sending:
                hang_up(connection)
            self._sending.clear()
        self._stream.join()

    def shutdown(self, wait: bool = True) -> None:
        self.disallow_checkpoint()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        """Receives a donor's state into new memory, so that a failure leaves the receiver as it was."""
        deadline = time.monotonic() + timeout.total_seconds()
        request = {"op": "state", "step": step}
        with dial(metadata, self._server.secret, request, self._stall_timeout, self.source) as connection:
            header = receive_json(connection)
            if "error" in header:
                raise ConnectionError(header["error"])
            tensors, hasher = self._allocate(header["layout"]), xxhash.xxh3_128()
            connection.settimeout(_POLL_SECONDS)
            self._fill_tensors(tensors, lambda view: self._receive_into(connection, view, hasher, deadline))
            connection.settimeout(self._stall_timeout)
            if receive(connection, hasher.digest_size) != hasher.digest():
                raise ValueError("the state was damaged on the way")
        return _fill(header["outline"], tensors)

    def _use(self, device: torch.device) -> None:
        if device.type != "cpu" and device != self._stream.device:
            self._stream = SideStream(device)

    def _allocate(self, entries: list[tuple[str, list[int], bool]]) -> list[torch.Tensor]:
        on_host = [(_dtype(dtype), shape) for dtype, shape, is_cpu in entries if is_cpu]
        on_gpu = [(_dtype(dtype), shape) for dtype, shape, is_cpu in entries if not is_cpu]
        if (size := sum(dtype.itemsize * math.prod(shape) for dtype, shape in on_host + on_gpu)) > self.largest_bytes:
            raise ValueError(f"the donor offers {size} bytes, which is more than this rank's state")
        tensors = {True: iter(new_tensors(on_host)), False: iter(_room_for(on_gpu, self.device))}
        return [next(tensors[bool(is_cpu)]) for *_, is_cpu in entries]

    def _fill_tensors(self, tensors: list[torch.Tensor], fill: Callable[[memoryview], None]) -> None:
        self._use(self.device)
        self._stream.follow()  # The training stream may not be done with what the memory held before.
        buffers = PinnedBuffers(self.device)
        try:
            with self._stream.current():
                for tensor in tensors:
                    if tensor.is_cpu:
                        fill(as_bytes(tensor))
                        continue
                    for piece in byte_pieces(tensor):
                        with buffers.bound_for(piece) as buffer:
                            fill(as_bytes(buffer))
        finally:
            self._stream.join()  # After a failure too: the memory goes back to the training stream.

    def _receive_into(self, connection: socket.socket, view: memoryview, hasher: Any, deadline: float) -> None:
        heard = time.monotonic()
        while view.nbytes:
            now = time.monotonic()
            if self._cancelled():
                raise InterruptedError("this replica is stopping")
            if now > deadline:
                raise TimeoutError("the transfer outlasted fault_tolerance.heal_timeout_seconds")
            if now > heard + self._stall_timeout:
                raise TimeoutError("the donor sent nothing for fault_tolerance.process_group_timeout_ms")
            try:
                size = connection.recv_into(view[:_CHUNK])
            except TimeoutError:
                continue
            if not size:
                raise ConnectionError("the donor closed the connection")
            hasher.update(view[:size])
            view, heard = view[size:], time.monotonic()

    def _serve(self, connection: socket.socket, request: dict[str, Any]) -> None:
        connection.settimeout(self._stall_timeout)
        with self._changed:
            # The receiver may hear of the plan before its donor does.
            self._changed.wait_for(lambda: self._offer and self._offer.step == request["step"], self._stall_timeout)
            offer = self._offer
            self._sending.add(connection)
        try:
            if offer is None or offer.step != request["step"]:
                send_json(connection, {"error": f"the donor does not offer step {request['step']}"})
                return
            layout = [(str(t.dtype).removeprefix("torch."), list(t.shape), t.is_cpu) for t in offer.tensors]
            send_json(connection, {"outline": offer.outline, "layout": layout})
            hasher = xxhash.xxh3_128()
            with self._stream.current():
                offer.written.wait()
                for view in self._bytes_of(offer.tensors, connection):
                    for start in range(0, view.nbytes, _CHUNK):
                        hasher.update(view[start : start + _CHUNK])
                        connection.sendall(view[start : start + _CHUNK])
            # Had the offer been withdrawn, and the tensors changed, the connection would be cut by now.
            connection.sendall(hasher.digest())
        finally:
            with self._changed:
                self._sending.discard(connection)

    def _bytes_of(self, tensors: list[torch.Tensor], connection: socket.socket) -> Iterator[memoryview]:
        """Gives the tensors' bytes in host memory. While the caller sends one piece, the next is being copied."""
        copies = self._begin_copies(tensors, connection)
        for (piece, copied), _ in itertools.pairwise(itertools.chain(copies, [(torch.empty(0), None)])):
            if copied:
                copied.synchronize()
            yield as_bytes(piece)

    def _begin_copies(
        self, tensors: list[torch.Tensor], connection: socket.socket
    ) -> Iterator[tuple[torch.Tensor, Event | None]]:
        buffers = PinnedBuffers(self._stream.device)
        for tensor in tensors:
            if tensor.is_cpu:
                yield tensor, None
                continue
            pieces = byte_pieces(tensor)
            while True:
                # `disallow_checkpoint` has the training stream wait for the copies begun by then, so none may follow.
                with self._changed:
                    if connection not in self._sending:
                        raise ConnectionError("the offer was withdrawn")
                    if (piece := next(pieces, None)) is None:
                        break
                    copy = buffers.download(piece)
                yield copy
