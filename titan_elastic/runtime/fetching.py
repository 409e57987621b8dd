"""The receiver's end of a transfer: it fills its own tensors, in place, from a donor's offer."""

import contextlib
import functools
import math
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from titan_elastic.job.peer_server import PeerServer, dial, receive_json, send_json
from titan_elastic.runtime.devices import SideStream
from titan_elastic.runtime.offers import CHUNK, layout_of
from titan_elastic.runtime.staging import PinnedBuffers, byte_pieces
from titan_elastic.runtime.state import as_bytes

_POLL_SECONDS, _HEADER_POLL_MS = 0.2, 20


class NotOffered(ConnectionError):
    def __init__(self, step: int, *, passed: bool) -> None:
        super().__init__(f"the donor does not offer step {step}")
        self.passed = passed
        """The donor has got that far, so it never will."""


@dataclass
class Transfer:
    """What to ask a donor for, and how far that has got."""

    op: str
    step: int
    key: str
    groups: Sequence[Mapping[str, torch.Tensor]]
    """Each group has a checksum of its own, and so is of use even if the next breaks off."""
    patience: float
    wants_note: bool = False
    may_lack: bool = False
    """The donor need not have every tensor. One of bytes that has no rows here gets as many as the donor's has."""
    done: int = 0
    """The number of groups that have arrived whole."""
    note: Any = None
    names: set[str] = field(default_factory=set)
    """Of the tensors that the donor has."""
    abandoned: bool = False
    """Another thread may set it."""


@dataclass
class Fetcher:
    server: PeerServer
    incarnation: str
    stall_timeout: float
    timeout: float
    """For one transfer."""
    reach: float = math.inf
    cancelled: Callable[[], bool] = lambda: False
    source: str = ""
    """The address at which to receive, where the kernel is not to choose it."""
    _stream: SideStream = field(default_factory=lambda: SideStream(torch.device("cpu")))

    @contextlib.contextmanager
    def writing_on(self, device: torch.device) -> Iterator[None]:
        """Orders the block's transfers, of any thread, against the current stream of this one."""
        if device.type != "cpu" and device != self._stream.device:
            self._stream = SideStream(device)
        self._stream.follow()
        try:
            yield
        finally:
            self._stream.join()

    def fetch(self, address: str, transfer: Transfer) -> None:
        """Raises OSError or ValueError. The group that was under way then holds garbage."""
        request = {
            "op": transfer.op,
            "step": transfer.step,
            "key": transfer.key,
            "patience": transfer.patience,
            "note": transfer.wants_note,
            "by": self.incarnation,
        }
        deadline = time.monotonic() + self.timeout
        with dial(address, self.server.secret, request, self.stall_timeout, self.source, self.reach) as connection:
            send_json(connection, [list(group) for group in transfer.groups])
            self._await_header(connection, transfer)
            _read_header(receive_json(connection), transfer)
            connection.settimeout(_POLL_SECONDS)
            receive = functools.partial(self._receive, connection, transfer, deadline)
            buffers = PinnedBuffers(self._stream.device)
            with self._stream.current(), torch.no_grad():
                for group in transfer.groups:
                    hasher = xxhash.xxh3_128()
                    for name in filter(transfer.names.__contains__, group):
                        _fill(group[name], functools.partial(receive, hasher.update), buffers)
                    receive(lambda _: None, memoryview(checksum := bytearray(hasher.digest_size)))
                    if checksum != hasher.digest():
                        raise ValueError("the state was damaged on the way")
                    transfer.done += 1

    def _await_header(self, connection: socket.socket, transfer: Transfer) -> None:
        deadline, poll = time.monotonic() + self.stall_timeout + transfer.patience, select.poll()
        poll.register(connection, select.POLLIN)
        while not poll.poll(_HEADER_POLL_MS):
            self._check_wanted(transfer)
            if time.monotonic() > deadline:
                raise TimeoutError("the donor gave no answer for fault_tolerance.process_group_timeout_ms")

    def _check_wanted(self, transfer: Transfer) -> None:
        if transfer.abandoned or self.cancelled():
            raise InterruptedError("this replica is stopping")

    def _receive(
        self,
        connection: socket.socket,
        transfer: Transfer,
        deadline: float,
        see: Callable[[memoryview], object],
        view: memoryview,
    ) -> None:
        heard = time.monotonic()
        while view.nbytes:
            now = time.monotonic()
            self._check_wanted(transfer)
            if now > deadline:
                raise TimeoutError("the transfer outlasted fault_tolerance.heal_timeout_seconds")
            if now > heard + self.stall_timeout:
                raise TimeoutError("the donor sent nothing for fault_tolerance.process_group_timeout_ms")
            try:
                size = connection.recv_into(view[:CHUNK])
            except TimeoutError as error:
                if error.errno:  # The kernel has given the donor's host up.
                    raise
                continue
            if not size:
                raise ConnectionError("the donor closed the connection")
            see(view[:size])
            view, heard = view[size:], time.monotonic()


def _read_header(header: dict[str, Any], transfer: Transfer) -> None:
    if "passed" in header:
        raise NotOffered(transfer.step, passed=header["passed"])
    transfer.note, transfer.names = header["note"], set(header["layout"])
    for name, tensor in (item for group in transfer.groups for item in group.items()):
        if name not in transfer.names and not transfer.may_lack:
            raise ValueError(f"only one side has {name}")
        layout = header["layout"].get(name, layout_of(tensor))
        if transfer.may_lack and tensor.dtype == torch.uint8 and tensor.shape[:1] == (0,):
            tensor.resize_(layout[1][0], *tensor.shape[1:])
        if layout != layout_of(tensor):
            raise ValueError(f"{name} has another shape or type at the donor")


def _fill(tensor: torch.Tensor, receive: Callable[[memoryview], None], buffers: PinnedBuffers) -> None:
    target = tensor if tensor.is_contiguous() else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if target.is_cpu:
        receive(as_bytes(target))
    else:
        for piece in byte_pieces(target):
            with buffers.bound_for(piece) as buffer:
                receive(as_bytes(buffer))
    if target is not tensor:
        tensor.copy_(target)
