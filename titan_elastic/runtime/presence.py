"""Tells peers what this replica is doing, asks the same of them, and tries the links to them."""

import functools
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from titan_elastic.job.background import brief, in_background
from titan_elastic.job.peer_server import PeerServer, Unreachable, send_json
from titan_elastic.protocol.requests import Failure, Peer, Presence, Probe, SayFarewell
from titan_elastic.runtime.peers import Peers

T = TypeVar("T")
_FAREWELL_SECONDS = 1.0
_RETRY_SECONDS = 1.0


class PresenceServer:
    """Answers peers that ask what this replica is doing. It runs on rank 0, in threads of its own."""

    def __init__(self, server: PeerServer, presence: Presence) -> None:
        self._presence = presence
        self._changed = threading.Condition()
        self._farewells: deque[tuple[str, str]] = deque()
        self._calls: set[tuple[int, str]] = set()
        """Each caller with the round that it asked about, which this replica may have yet to begin."""
        server.handlers["presence"] = self._serve
        server.handlers["farewell"] = self._hear_farewell

    @property
    def callers(self) -> frozenset[str]:
        """Gives the incarnations that have called for the sync of the round that is now published."""
        with self._changed:
            return frozenset(caller for number, caller in self._calls if number == self._presence.round)

    def publish(self, presence: Presence) -> None:
        with self._changed:
            self._presence = presence
            self._calls = {call for call in self._calls if call[0] >= presence.round}
            self._changed.notify_all()

    def take_farewells(self) -> tuple[tuple[str, str], ...]:
        return tuple(self._farewells.popleft() for _ in range(len(self._farewells)))

    def _serve(self, connection: socket.socket, request: dict[str, Any]) -> None:
        until = tuple(request["until"])
        with self._changed:
            if caller := request.get("caller"):
                self._calls.add((until[0], caller))
            self._changed.wait_for(lambda: (self._presence.round, self._presence.stage) >= until, request["hold"])
            presence = msgspec.structs.replace(self._presence, now=time.monotonic())
        send_json(connection, msgspec.to_builtins(presence))

    def _hear_farewell(self, connection: socket.socket, request: dict[str, Any]) -> None:
        self._farewells.append((request["incarnation"], request["reason"]))
        send_json(connection, None)


def probe(server: PeerServer, request: Probe) -> list[Presence | Failure]:
    def ask(peer: Peer) -> Presence | Failure:
        question = {"op": "presence", "until": peer.until, "hold": request.hold}
        question |= {"caller": request.caller} if request.caller else {}
        try:
            answer = server.ask(peer.address, question, request.hold + request.timeout, request.reach)
            presence = msgspec.convert(answer, Presence)
        except ConnectionRefusedError as error:
            return Failure("dead", brief(error))
        except (OSError, ValueError) as error:
            return Failure("unreachable" if isinstance(error, Unreachable) else "peer", brief(error))
        return presence if presence.incarnation == peer.incarnation else Failure("dead", "it died")

    return _for_each(ask, request.peers)


def say_farewell(server: PeerServer, incarnation: str, request: SayFarewell) -> None:
    def tell(peer: Peer) -> None:
        message = {"op": "farewell", "incarnation": incarnation, "reason": request.reason}
        try:
            server.ask(peer.address, message, _FAREWELL_SECONDS)
        except (OSError, ValueError):
            return  # It will take this replica for dropped.

    _for_each(tell, request.peers)


class LinkChecker:
    """Dials this rank's counterparts: once, or again and again in the background."""

    def __init__(self, server: PeerServer, peers: Peers) -> None:
        self._server = server
        self._peers = peers
        self._reached: set[str] = set()
        self._replaced = threading.Event()
        server.handlers["link"] = lambda connection, _: send_json(connection, None)

    @property
    def reached(self) -> frozenset[str]:
        return frozenset(self._reached)

    def check(self, peers: Sequence[Peer], timeout: float) -> dict[str, str]:
        problems = _for_each(lambda peer: self._problem(peer, timeout), peers)
        return {peer.incarnation: problem for peer, problem in zip(peers, problems, strict=True) if problem}

    def watch(self, peers: Sequence[Peer]) -> None:
        self._replaced.set()
        self._reached, self._replaced = set(), threading.Event()
        for peer in peers:
            in_background(functools.partial(self._retry, peer, self._reached, self._replaced), "link")

    def _retry(self, peer: Peer, reached: set[str], replaced: threading.Event) -> None:
        while self._problem(peer, self._peers.connect_timeout):
            if replaced.wait(_RETRY_SECONDS):
                return
        reached.add(peer.incarnation)

    def _problem(self, peer: Peer, timeout: float) -> str | None:
        try:
            self._server.ask(self._peers.counterpart(peer.address, timeout), {"op": "link"}, timeout)
        except (OSError, ValueError) as error:
            return self._peers.explain(peer.address, error)
        return None


def _for_each(call: Callable[[Peer], T], peers: Sequence[Peer]) -> list[T]:
    """Makes the calls side by side, so that several silent peers cost one timeout."""
    others = [in_background(functools.partial(call, peer), "probe") for peer in peers[1:]]
    return [*map(call, peers[:1]), *(future.result() for future in others)]
