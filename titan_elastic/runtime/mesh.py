"""Carries the small messages of a step between the members, over plain connections.

Gloo announces every transfer from both ends before it sends, needs messages of one size, and passes them round a ring.
For a message that fits in a few packets, that costs more bytes and more time than the message itself.
"""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from titan_elastic.job.background import in_background
from titan_elastic.job.peer_server import PeerServer, dial, framed, receive_framed
from titan_elastic.runtime.channel import Channel, begin_sending

_GIVEN_UP = "this replica gave the step up"


class Mesh:
    """One group's connections. Two members have one once they need it, and the later in the members' order dials.

    `swap` and `gather` are collectives, which raise OSError. They have no deadline: `close` ends them.
    """

    def __init__(self, group: str, position: int, dials: Sequence[Callable[[], socket.socket]], size: int) -> None:
        """`dials` has a call for each member before this one, which connects to it."""
        self.group = group
        self._position = position
        self._dials = dict(enumerate(dials))
        self._channels: dict[int, Future[Channel]] = {each: Future() for each in range(size) if each != position}
        self._begin_dial(0)  # Every step needs this one, so it is made while the process group connects.

    def swap(self, note: bytes) -> bytes:
        """Gives all members' notes in their order, with commas between them.

        Among more than two, they go by way of the first member, so that the messages grow only with the members.
        """
        if len(self._channels) == 1:
            (other,) = self._connected()
            (theirs,) = _send_and_receive([(other, other.pack(note))], [other.receive])
            return b",".join((theirs, note) if self._position else (note, theirs))
        if self._position:
            first = self._channels[0].result()
            first.send(note)
            return first.receive()
        others = self._connected()
        notes = b",".join([note, *(other.receive() for other in others)])
        _send_and_receive([(other, other.pack(notes)) for other in others], [])
        return notes

    def gather(self, data: bytes) -> list[bytes]:
        """Gives every member's bytes, in their order. Each sends its own straight to all the others, as they are."""
        others, frame = self._connected(), framed(data)
        receives = [functools.partial(receive_framed, other.connection) for other in others]
        found = _send_and_receive([(other, frame) for other in others], receives)
        return [*found[: self._position], data, *found[self._position :]]

    def add(self, member: int, connection: socket.socket) -> None:
        connection.settimeout(None)
        try:
            self._channels[member].set_result(Channel(connection))
        except InvalidStateError:  # The mesh is closed.
            connection.close()

    def close(self) -> None:
        for member, channel in self._channels.items():
            self._fail(member, ConnectionError(_GIVEN_UP))
            if not channel.exception():
                channel.result().close()

    def _connected(self) -> list[Channel]:
        for member in list(self._dials):
            self._begin_dial(member)
        return [channel.result() for channel in self._channels.values()]

    def _begin_dial(self, member: int) -> None:
        def connect(call: Callable[[], socket.socket]) -> None:
            try:
                self.add(member, call())
            except OSError as error:
                self._fail(member, error)

        if call := self._dials.pop(member, None):
            in_background(functools.partial(connect, call), "mesh")

    def _fail(self, member: int, error: OSError) -> None:
        with contextlib.suppress(InvalidStateError):
            self._channels[member].set_exception(error)


class MeshServer:
    """Makes this rank's meshes, and hands the present one the connections that other members dial."""

    def __init__(self, server: PeerServer, timeout: float) -> None:
        self._secret = server.secret
        self._timeout = timeout
        self._mesh: Mesh | None = None
        self._changed = threading.Condition()
        server.handlers["mesh"] = self._accept

    def join(self, group: str, position: int, addresses: Sequence[str]) -> Mesh:
        """Does not block. `addresses` are those of all members' ranks, this one's too."""
        request = {"op": "mesh", "group": group, "member": position}
        dials = [functools.partial(dial, each, self._secret, request, self._timeout) for each in addresses[:position]]
        with self._changed:
            self._mesh = Mesh(group, position, dials, len(addresses))
            self._changed.notify_all()
            return self._mesh

    def _accept(self, connection: socket.socket, request: dict[str, Any]) -> None:
        with self._changed:  # The other member may have come to the group first.
            if self._changed.wait_for(lambda: self._mesh and self._mesh.group == request["group"], self._timeout):
                assert self._mesh
                self._mesh.add(request["member"], connection.dup())  # The server closes its own.


def _send_and_receive(sends: Sequence[tuple[Channel, bytes]], receives: Sequence[Callable[[], bytes]]) -> list[bytes]:
    """Receives while it sends. Two members that each waited for the other to take a large message would never end."""
    sending = [begin_sending(channel.connection, data) for channel, data in sends]
    found = [receive() for receive in receives]
    for rest in filter(None, sending):
        rest.result()
    return found
