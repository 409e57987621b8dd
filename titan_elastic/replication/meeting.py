"""Gets every rank of a replica the cards of one round, or a reason to stop waiting for them."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, TypeVar

from titan_elastic.history import events
from titan_elastic.job.background import in_background
from titan_elastic.job.door import knock
from titan_elastic.job.process import Process
from titan_elastic.policy.cards import Card
from titan_elastic.policy.exits import Exit, already_finished
from titan_elastic.policy.rounds import Plan
from titan_elastic.replication.peers import PeerFailure, Peers
from titan_elastic.replication.quorum import QuorumClient
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.state import Progress
from titan_elastic.replication.transport import StreamTransport

T = TypeVar("T")
_TICK_SECONDS = 0.2
_KEEPALIVE_SECONDS = 0.05
_FAREWELL_SECONDS = 3.0
_SILENT_SECONDS = 5.0


class NoQuorum(Exception):
    def __init__(self, why: Exit) -> None:
        super().__init__(why)
        self.why = why


class Meeting:
    """Rank 0 alone talks to the lighthouse. Its siblings hear from it at every tick, so none of them times out."""

    def __init__(self, process: Process, ranks: Ranks, peers: Peers, transport: StreamTransport) -> None:
        self._process = process
        self._settings = process.settings.fault_tolerance
        self._ranks = ranks
        self._peers = peers
        self._client = QuorumClient(process, transport) if self._settings.enable and ranks.leads else None
        self.store = self._client.store if self._client else ""
        self.leaving: Exit | None = None
        """What any rank had as a reason to leave, when they last compared."""
        self._quorum = ""
        self._coast_until = 0.0
        self._coast_with: tuple[str, ...] = ()
        self._waiting_since = time.monotonic()
        self._told: str | None = None
        self._free = threading.Condition()
        self._done_with_round = 0
        process.door.handlers["busy"] = self._keep_waiting

    @property
    def coasting(self) -> bool:
        return time.monotonic() < self._coast_until

    def compare_reasons_to_leave(self) -> None:
        self.leaving = self._ranks.first(self.leaving or self._process.stops.reason_to_leave())

    def made_progress(self) -> None:
        self._waiting_since, self._told = time.monotonic(), None

    def swap(self, card: Card, progress: Progress) -> tuple[str, list[Card]]:
        """A name for the quorum, and its cards. Raises NoQuorum."""
        if not self._settings.enable:
            return "alone", [self._ranks.broadcast(card)]
        began, leaving_since = time.monotonic(), None

        def reason_to_give_up() -> Exit | None:
            nonlocal leaving_since
            assert self._client
            now = time.monotonic()
            if self.leaving:
                leaving_since = leaving_since or now
                if now > leaving_since + _FAREWELL_SECONDS:
                    return self.leaving
            if card.ending and now > began + self._peers.timeout + self._client.heartbeat_timeout:
                return card.ending
            reason = f"waiting for a quorum from the lighthouse at {self._client.lighthouse}"
            if self._client.trouble:
                return self._still_waiting(f"{reason} ({self._client.trouble})")
            return self._still_waiting(reason) if now > began + _SILENT_SECONDS else self._overdue(reason)

        self._quorum, cards = self._await(lambda: self._fetch(card, progress), reason_to_give_up)
        return self._quorum, cards

    def note_plan(self, plan: Plan, *, someone_goes: bool) -> None:
        """The lighthouse has no call to leave: it would wait out the leaver's heartbeat.

        So the members *coast* for that long, swapping cards over their own connection.
        """
        if someone_goes and self._client:
            self._coast_until = time.monotonic() + 1.25 * self._client.heartbeat_timeout + _TICK_SECONDS
        coast = someone_goes or all(card.coasting for card in plan.holders)
        # A leg of inner steps outlasts the heartbeat, and a newcomer would have to wait for one more.
        trains_briefly = plan.action == "train" and not self._settings.semi_sync_method
        coast = coast and (trains_briefly or plan.action in ("digest", "save"))
        self._coast_with = tuple(card.incarnation for card in plan.holders) if coast else ()

    def pause(self, reason: str, *, has_deadline: bool = True) -> None:
        """Between two rounds that could do nothing. Raises NoQuorum."""
        self._process.monitor.tick()
        if not has_deadline:
            self._waiting_since = time.monotonic()
        if why := self._ranks.decide(lambda: self._still_waiting(reason)):
            raise NoQuorum(why)
        time.sleep(_KEEPALIVE_SECONDS)

    def check_deadline(self, reason: str) -> None:
        """Raises NoQuorum."""
        if why := self._ranks.decide(lambda: self._overdue(reason)):
            raise NoQuorum(why)

    def wait_for(self, busy: Sequence[Card], timeout: float, *, interruptible: bool) -> None:
        """Until they are done, dead or silent. At the lighthouse the wait would end with its join timeout."""
        deadline = time.monotonic() + timeout

        def wait_for_each() -> None:
            for card in busy:
                request = {"op": "busy", "round": card.round}
                try:
                    with knock(card.door, self._process.door.secret, request, self._peers.timeout) as connection:
                        while connection.recv(64) and time.monotonic() < deadline:
                            if interruptible and self.leaving:
                                return
                except OSError:
                    continue

        self._await(wait_for_each, lambda: None)

    def done_with(self, round_: int) -> None:
        with self._free:
            self._done_with_round = round_
            self._free.notify_all()

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _fetch(self, card: Card, progress: Progress) -> tuple[str, list[Card]]:
        assert self._client
        if self._coast_with == (card.incarnation,):
            return self._quorum, [card]
        if card.incarnation in self._coast_with and self._coast_with == self._peers.members and self._peers.connected:
            try:
                notes = self._peers.swap(card.model_dump(mode="json", exclude_defaults=True))
                return self._quorum, [Card.model_validate(note) for note in notes]
            except PeerFailure:
                self._peers.give_up()
                card = card.model_copy(update={"group": None})
        return self._client.swap(card, progress)

    def _await(self, call: Callable[[], T], reason_to_give_up: Callable[[], Exit | None]) -> T:
        future = in_background(call, "meeting") if self._ranks.leads else None

        def tick() -> list[T]:
            assert future
            self._process.monitor.tick()
            if wait([future], _TICK_SECONDS).done:
                return [future.result()]
            if why := reason_to_give_up():
                raise NoQuorum(why)
            return []

        while not (result := self._ranks.decide(tick)):
            self.compare_reasons_to_leave()
        return result[0]

    def _still_waiting(self, reason: str) -> Exit | None:
        if (step := self._process.folder.finished_at()) is not None:
            return already_finished(step)
        if reason != self._told:
            self._told = reason
            self._process.history.emit(events.QUORUM_WAITING, reason=reason)
        return self._overdue(reason)

    def _overdue(self, reason: str) -> Exit | None:
        if time.monotonic() < self._waiting_since + (limit := self._settings.quorum_timeout_seconds):
            return None
        # Members that take inner steps come to the lighthouse only after their leg, however long that is.
        if (
            self._settings.semi_sync_method
            and (roster := self._process.roster)
            and (idle := roster.least_idle()) < limit
        ):
            self._waiting_since = time.monotonic() - idle
            return None
        message = f"No step was possible for fault_tolerance.quorum_timeout_seconds = {limit:g}: {reason}"
        return Exit(outcome="failed", reason="no_quorum", message=message)

    def _keep_waiting(self, connection: socket.socket, request: dict[str, Any]) -> None:
        while True:
            with self._free:
                if self._free.wait_for(lambda: self._done_with_round >= request["round"], _KEEPALIVE_SECONDS):
                    return
            connection.sendall(b".")
