"""Tells peers what this replica is doing, asks the same of them, and tries the links to them."""

import contextlib
import functools
import json
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from titan_elastic.job.background import brief, in_background
from titan_elastic.job.peer_server import PeerServer, Unreachable, dial, receive_json, send_json, stop_watching_host
from titan_elastic.protocol.requests import Failure, Peer, Presence, Probe, SayFarewell
from titan_elastic.runtime.channel import Channel
from titan_elastic.runtime.peers import Peers

T = TypeVar("T")
_FAREWELL_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_KEPT_SECONDS = 20.0
"""How long the asking end keeps an idle connection. The answering end waits twice as long."""
_LATE_SECONDS = 1.0
"""How long past its hold an answer is awaited on a kept connection, before the peer is dialled."""


class PresenceServer:
    """Answers peers that ask what this replica is doing. It runs on rank 0, in threads of its own."""

    def __init__(self, server: PeerServer, presence: Presence) -> None:
        self._server = server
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
        """The first answer is plain JSON, which every release can read. More questions may follow."""
        send_json(connection, self._answer(request))
        connection.settimeout(2 * _KEPT_SECONDS)
        channel = Channel(connection)
        while (question := channel.receive()) and not self._server.is_closed:
            channel.send(msgspec.json.encode(self._answer(json.loads(question))))

    def _answer(self, request: dict[str, Any]) -> Any:
        until = tuple(request["until"])
        with self._changed:
            if caller := request.get("caller"):
                self._calls.add((until[0], caller))
            self._changed.wait_for(lambda: (self._presence.round, self._presence.stage) >= until, request["hold"])
            presence = msgspec.structs.replace(self._presence, now=time.monotonic())
        return msgspec.to_builtins(presence)

    def _hear_farewell(self, connection: socket.socket, request: dict[str, Any]) -> None:
        self._farewells.append((request["incarnation"], request["reason"]))
        send_json(connection, None)


class _KeptConnections:
    """The idle connections over which a rank has asked for presences.

    A question takes one out, and puts it back only with its answer read. So no answer can pass for a later question's.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[Channel, tuple[str, float]] = {}
        """Each with its peer's address, and the time of its last answer."""

    def take(self, address: str) -> Channel | None:
        with self._lock:
            oldest, found = time.monotonic() - _KEPT_SECONDS, None
            for channel, (to, since) in list(self._idle.items()):
                if since < oldest:
                    del self._idle[channel]
                    channel.close()
                elif to == address:
                    found = channel
            if found:
                del self._idle[found]
            return found

    def put(self, address: str, channel: Channel) -> None:
        with self._lock:
            self._idle[channel] = address, time.monotonic()


_KEPT: weakref.WeakKeyDictionary[PeerServer, _KeptConnections] = weakref.WeakKeyDictionary()


def _ask_over_kept_connection(server: PeerServer, address: str, question: dict[str, Any], request: Probe) -> Any:
    """Asks as `PeerServer.ask` does, with the same errors at the same deadlines, and keeps the connection.

    A kept connection that is broken or silent says nothing of the peer: a firewall may have forgotten it. So only a
    dial gives an error, and at least half of the time is left for that.
    """
    kept, timeout, spent = _KEPT.setdefault(server, _KeptConnections()), request.hold + request.timeout, 0.0
    if channel := kept.take(address):
        began, patience = time.monotonic(), min(request.hold + _LATE_SECONDS, timeout / 2, request.reach / 2)
        with contextlib.suppress(OSError, ValueError):
            channel.connection.settimeout(patience)
            channel.send(json.dumps(question).encode())
            answer = json.loads(channel.receive())
            kept.put(address, channel)
            return answer
        channel.close()
        spent = min(time.monotonic() - began, patience)
        question = question | {"hold": max(request.hold - spent, 0.0)}
    connection = dial(address, server.secret, question, timeout, reach=request.reach, spent=spent)
    try:
        answer = receive_json(connection)
        stop_watching_host(connection)  # While it is idle, it sends nothing.
    except BaseException:
        connection.close()
        raise
    kept.put(address, Channel(connection))
    return answer


def probe(server: PeerServer, request: Probe) -> list[Presence | Failure]:
    """A probe with a hold is a wait that comes back with every sync, so it keeps its connections.

    One with none looks into trouble, and always dials.
    """

    def ask(peer: Peer) -> Presence | Failure:
        question = {"op": "presence", "until": peer.until, "hold": request.hold}
        question |= {"caller": request.caller} if request.caller else {}
        try:
            if request.hold:
                answer = _ask_over_kept_connection(server, peer.address, question, request)
            else:
                answer = server.ask(peer.address, question, request.timeout, request.reach)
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
