"""Where the members of a leg wait for one another. Over many inner steps they drift apart by more than any deadline."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from titan_elastic.job.background import brief
from titan_elastic.job.door import knock, send_json
from titan_elastic.job.process import Process
from titan_elastic.policy.cards import Card
from titan_elastic.replication.peers import PeerFailure, Peers

_KEEPALIVE_SECONDS = 0.2
_ALIVE, _STEPPED, _ARRIVED = b".", b"+", b"!"


class Waypoints:
    """A waypoint is a replica's round, and a number inside it."""

    def __init__(self, process: Process, peers: Peers, cancelled: Callable[[], bool]) -> None:
        self._process = process
        self._peers = peers
        self._cancelled = cancelled
        self._changed = threading.Condition()
        self._passed = (0, 0)
        self._stepped_at: float | None = None
        process.door.handlers["waypoint"] = self._serve
        self.in_leg = False
        process.door.handlers["activity"] = lambda connection, _: send_json(
            connection, self._stepped_at and [time.monotonic() - self._stepped_at, self.in_leg]
        )

    def stepped(self) -> None:
        self._stepped_at, self.in_leg = time.monotonic(), True

    def arrive(self, me: Card, number: int) -> None:
        with self._changed:
            self._passed = max(self._passed, (me.round, number))
            self._changed.notify_all()

    def meet(self, members: Sequence[Card], me: Card, number: int) -> None:
        """Raises PeerFailure, but only when all who live are here: the lighthouse would not wait long for them."""
        self.arrive(me, number)
        failures = []
        for card in members:
            try:
                if card != me:
                    self._wait_for(card, number)
            except (OSError, ValueError) as error:
                reason = f"replica {card.replica} at {card.door} did not reach the sync: {brief(error)}"
                failures.append(PeerFailure(reason, card.replica))
        if failures:
            raise failures[0]

    def _wait_for(self, card: Card, number: int) -> None:
        monitor, limit = self._process.monitor, self._process.settings.fault_tolerance.quorum_timeout_seconds
        request, deadline = {"op": "waypoint", "at": [card.round, number]}, time.monotonic() + limit
        with (
            monitor.waiting(2 * self._peers.timeout),
            knock(self._peers.door_of(card), self._process.door.secret, request, self._peers.timeout) as connection,
        ):
            while _ARRIVED not in (news := connection.recv(4096)):
                monitor.tick()
                if not news:
                    raise ConnectionError("it died")
                if self._cancelled():
                    raise InterruptedError("this replica is stopping")
                if _STEPPED in news:
                    deadline = time.monotonic() + limit
                elif time.monotonic() > deadline:
                    raise TimeoutError("it took no step for fault_tolerance.quorum_timeout_seconds")

    def _serve(self, connection: socket.socket, request: dict[str, Any]) -> None:
        told = self._stepped_at
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._passed >= tuple(request["at"]), _KEEPALIVE_SECONDS):
                    break
            connection.sendall(_ALIVE if told == self._stepped_at else _STEPPED)
            told = self._stepped_at
        connection.sendall(_ARRIVED)
