"""The idle connections by which a rank learns that a member has died, has given the group up, or has vanished."""

import contextlib
import select
import socket
import threading
from collections import deque
from typing import Any

from titan_elastic.job.peer_server import PeerServer, dial, hang_up, watch_host
from titan_elastic.protocol.members import MemberState

_GAVE_UP = b"!"
"""The last word of a member that leaves the group. One that dies says none."""


class Liveness:
    def __init__(self, server: PeerServer, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._lock = threading.Lock()
        self._poll = select.poll()
        self._dialled: dict[int, tuple[socket.socket, MemberState]] = {}
        self._losses: dict[int, str] = {}
        """By replica, what became of it."""
        self._died: set[str] = set()
        self._held: dict[socket.socket, str] = {}
        self._given_up: deque[str] = deque(maxlen=64)
        server.handlers["liveness"] = self._hold

    def watch(self, member: MemberState, address: str, group: str, timeout: float) -> None:
        """Dials a member's rank at `address`. Raises OSError."""
        request = {"op": "liveness", "group": group}
        connection = dial(address, self._server.secret, request, timeout, reach=self._timeout)
        with self._lock:
            self._dialled[connection.fileno()] = connection, member
            self._poll.register(connection, select.POLLIN)

    def why_gone(self) -> str | None:
        """Names the members whose connections have broken."""
        with self._lock:
            self._read()
            return ", and ".join(f"replica {replica} {fate}" for replica, fate in self._losses.items()) or None

    def take_deaths(self) -> frozenset[str]:
        """Gives the incarnations that died while they were in a group with this one, each once."""
        with self._lock:
            died, self._died = frozenset(self._died), set()
        return died

    def give_up(self, group: str | None) -> None:
        with self._lock:
            self._read()
            if group:
                self._given_up.append(group)
            for connection, of_group in self._held.items():
                if of_group == group:
                    _say_last_word(connection)
            for connection, _ in self._dialled.values():
                connection.close()
            self._poll, self._dialled, self._losses = select.poll(), {}, {}

    def _read(self) -> None:
        for descriptor, _ in self._poll.poll(0):
            connection, member = self._dialled[descriptor]
            self._poll.unregister(descriptor)
            try:
                word = connection.recv(1)
            except OSError:
                self._losses[member.replica] = f"was out of reach for {self._timeout:g} s"
                continue
            self._losses[member.replica] = "gave up" if word else "died"
            if not word:
                self._died.add(member.incarnation)

    def _hold(self, connection: socket.socket, request: dict[str, Any]) -> None:
        try:
            with self._lock:
                if request["group"] in self._given_up:
                    return
                self._held[connection] = request["group"]
            connection.settimeout(None)
            watch_host(connection, self._timeout)
            connection.recv(1)
        finally:
            with self._lock:
                self._held.pop(connection, None)
                _say_last_word(connection)


def _say_last_word(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.send(_GAVE_UP, socket.MSG_DONTWAIT)
    hang_up(connection)
