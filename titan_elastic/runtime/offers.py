"""The donor's end of a transfer: it offers tensors where they lie, and sends those that a receiver asks for.

The receiver names the offer and lists groups of tensors. It gets a JSON header, and then each group's raw bytes and a
checksum. Nothing is pickled. A GPU's tensors pass through two pinned buffers, on a stream of their own.
"""

import itertools
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from titan_elastic.job.peer_server import PeerServer, hang_up, receive_json, send_json
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.staging import PinnedBuffers, byte_pieces, device_of
from titan_elastic.runtime.state import as_bytes

CHUNK = 1 << 20
_LONGEST_YIELD_SECONDS, _YIELD_TICK_SECONDS = 1.0, 0.002


def layout_of(tensor: torch.Tensor) -> list[Any]:
    return [str(tensor.dtype), list(tensor.shape)]


@dataclass
class _Offer:
    step: int
    keys: tuple[str, ...]
    tensors: Mapping[str, torch.Tensor]
    note: Any
    written: Event
    """The end of the donor's work on the tensors."""
    sending: set[socket.socket] = field(default_factory=set)


class Offers:
    """The tensors of an offer must not change until it is withdrawn.

    `offer` and `withdraw` are for the training thread: they order the transfers against its current stream.
    """

    def __init__(
        self, server: PeerServer, op: str, stall_timeout: float, must_yield: Callable[[str], bool] = lambda _: False
    ) -> None:
        """`must_yield` says whether a transfer to that incarnation would now slow more urgent traffic down."""
        self.requests = 0
        self._stall_timeout = stall_timeout
        self._must_yield = must_yield
        self._stream = SideStream(torch.device("cpu"))
        self._changed = threading.Condition()
        self._offers: list[_Offer] = []
        self._awaited: list[str] = []
        self._step = -1
        """Of the latest offer, withdrawn or not."""
        server.handlers[op] = self._serve

    def steps_being_sent(self) -> list[int]:
        """An offer counts from the moment at which it is made, if a receiver has been waiting for it."""
        with self._changed:
            return [
                each.step for each in self._offers if each.sending or any(key in self._awaited for key in each.keys)
            ]

    def offer(self, step: int, keys: tuple[str, ...], tensors: Mapping[str, torch.Tensor], note: Any) -> None:
        """Adds an offer, which a receiver can ask for by any of its `keys`. `note` is JSON that goes with it."""
        device = device_of(tensors.values())
        if device.type != "cpu" and device != self._stream.device:
            self._stream = SideStream(device)
        with self._changed:
            self._offers.append(_Offer(step, keys, tensors, note, Event(device)))
            self._step = step
            self._changed.notify_all()

    def add_key(self, key: str, more: str) -> None:
        """Lets receivers ask by a second key for the offer that has the first."""
        with self._changed:
            for offer in self._offers:
                if key in offer.keys:
                    offer.keys += (more,)

    def withdraw(self, keep: int = 0) -> None:
        """Withdraws all but the latest `keep` offers. It waits for no receiver: a transfer under way is cut."""
        with self._changed:
            while len(self._offers) > keep:
                offer = self._offers.pop(0)
                for connection in offer.sending:
                    hang_up(connection)
                offer.sending.clear()
        self._stream.join()

    def _serve(self, connection: socket.socket, request: dict[str, Any]) -> None:
        connection.settimeout(self._stall_timeout)
        # What waits in the socket cannot be taken back, and would hold up the receiver's next transfer.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, CHUNK // 4)
        groups: list[list[str]] = receive_json(connection)

        def find() -> _Offer | None:
            return next((offer for offer in reversed(self._offers) if request["key"] in offer.keys), None)

        with self._changed:
            self.requests += 1
            self._awaited.append(request["key"])
            # The receiver may hear of the plan before its donor does. A withdrawn offer may be from before a rollback.
            self._changed.wait_for(
                lambda: find() or (self._offers and self._step > request["step"]), request["patience"]
            )
            self._awaited.remove(request["key"])
            if offer := find():
                offer.sending.add(connection)
        if not offer:
            send_json(connection, {"passed": self._step >= request["step"]})
            return
        try:
            groups = [[name for name in group if name in offer.tensors] for group in groups]
            layout = {name: layout_of(offer.tensors[name]) for group in groups for name in group}
            send_json(connection, {"layout": layout, "note": offer.note if request["note"] else None})
            with self._stream.current():
                offer.written.wait()
                self._send(offer, groups, connection, request["by"])
        finally:
            with self._changed:
                offer.sending.discard(connection)

    def _send(self, offer: _Offer, groups: list[list[str]], connection: socket.socket, receiver: str) -> None:
        hasher = xxhash.xxh3_128()
        for view in self._bytes_of(offer, groups, connection):
            if view is None:
                # Had the offer been withdrawn, and the tensors changed, the connection would be cut by now.
                connection.sendall(hasher.digest())
                hasher.reset()
                continue
            for start in range(0, view.nbytes, CHUNK):
                deadline = time.monotonic() + _LONGEST_YIELD_SECONDS
                while self._must_yield(receiver) and connection in offer.sending and time.monotonic() < deadline:
                    time.sleep(_YIELD_TICK_SECONDS)
                hasher.update(view[start : start + CHUNK])
                connection.sendall(view[start : start + CHUNK])

    def _bytes_of(
        self, offer: _Offer, groups: list[list[str]], connection: socket.socket
    ) -> Iterator[memoryview | None]:
        """Gives the bytes in host memory, and None after each group. While one piece is sent, the next is copied."""
        copies = self._begin_copies(offer, groups, connection)
        for (piece, copied), _ in itertools.pairwise(itertools.chain(copies, [(None, None)])):
            if copied:
                copied.synchronize()
            yield None if piece is None else as_bytes(piece)

    def _begin_copies(
        self, offer: _Offer, groups: list[list[str]], connection: socket.socket
    ) -> Iterator[tuple[torch.Tensor | None, Event | None]]:
        buffers = PinnedBuffers(self._stream.device)
        for group in groups:
            for tensor in (offer.tensors[name] for name in group):
                if tensor.is_cpu:
                    yield tensor, None
                    continue
                pieces = byte_pieces(tensor)
                while True:
                    # `withdraw` has the training stream wait for the copies begun by then, so none may follow.
                    with self._changed:
                        if connection not in offer.sending:
                            raise ConnectionError("the offer was withdrawn")
                        if (piece := next(pieces, None)) is None:
                            break
                        copy = buffers.download(piece)
                    yield copy
            yield None, None
