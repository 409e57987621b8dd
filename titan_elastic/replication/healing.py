"""Both sides of a heal."""

import time
from datetime import timedelta
from typing import Any

from titan_elastic.history import events
from titan_elastic.job.background import brief
from titan_elastic.job.process import Process
from titan_elastic.policy.cards import Card
from titan_elastic.policy.exits import Exit, Stop, backoff
from titan_elastic.replication.peers import Peers
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.state import State
from titan_elastic.replication.transport import StreamTransport

_MOST_FAILURES = 10


class Healer:
    def __init__(self, process: Process, state: State, ranks: Ranks, peers: Peers, transport: StreamTransport) -> None:
        self._process = process
        self._state = state
        self._ranks = ranks
        self._peers = peers
        self._transport = transport
        self._timeout = timedelta(seconds=process.settings.fault_tolerance.heal_timeout_seconds)
        self._failures = 0
        self._rest_until = 0.0
        self._offered: tuple[Card, float] | None = None

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    def offer(self, receiver: Card) -> None:
        """At a step boundary, where the parameters are sharded and nothing changes them."""
        state = {"tensors": self._state.tensors(), "record": self._state.record()}
        self._transport.send_checkpoint([], self._state.progress.step, state, self._timeout)
        self._offered = (receiver, time.monotonic())
        self._process.injector.at("heal", lambda: self._state.progress.step)

    def record_offer(self) -> None:
        """Once the receiver is done, for better or worse."""
        offered, self._offered = self._offered, None
        if offered and self._ranks.leads:
            card, seconds = offered[0], round(time.monotonic() - offered[1], 4)
            fields = {"subject": card.replica, "subject_incarnation": card.incarnation, "follows": card.follows}
            self._process.history.emit(events.HEAL_SERVED, **fields, seconds=seconds)

    def withdraw(self) -> None:
        self._transport.disallow_checkpoint()

    def heal(self, donor: Card) -> bool:
        """On every rank, or on none."""
        began, received, problem = time.monotonic(), None, None
        try:
            received = self._fetch(donor)
        except (OSError, ValueError, KeyError, RuntimeError, MemoryError) as error:
            problem = f"rank {self._ranks.rank}: {brief(error)}"
        if problem := self._ranks.first(problem, self._timeout.total_seconds() + 2 * self._peers.timeout):
            self._failed(donor, problem)
            return False
        assert received
        self._process.injector.at("heal", lambda: donor.step)
        replaced = self._state.progress.lineage
        self._state.load(received["tensors"], received["record"])
        self._failures = 0
        self._process.history.emit(
            events.REPLICA_HEALED,
            step=donor.step,
            donor=donor.replica,
            bytes=sum(tensor.nbytes for tensor in received["tensors"].values()),
            seconds=round(time.monotonic() - began, 4),
            lineage=donor.lineage,
            replaced=replaced,
        )
        return True

    def _fetch(self, donor: Card) -> dict[str, Any]:
        own = self._state.tensors()
        self._transport.largest_bytes = sum(tensor.nbytes for tensor in own.values())
        door = self._peers.door_of(donor)
        received: dict[str, Any] = self._transport.recv_checkpoint(0, door, donor.step, self._timeout)
        if received["record"]["progress"]["lineage"] != donor.lineage:
            raise ValueError("the donor's state changed")
        theirs = received["tensors"]
        for name in own.keys() | theirs.keys():
            if name not in own or name not in theirs:
                raise ValueError(f"only one side has {name}")
            if (own[name].shape, own[name].dtype) != (theirs[name].shape, theirs[name].dtype):
                raise ValueError(f"{name} has another shape or type at the donor")
        return received

    def _failed(self, donor: Card, problem: str) -> None:
        self._failures += 1
        self._rest_until = time.monotonic() + backoff(self._failures, first=0.25, longest=30)
        if self._ranks.leads:
            self._process.history.emit(events.HEAL_FAILED, donor=donor.replica, reason=problem)
        if self._failures >= _MOST_FAILURES:
            message = f"{self._failures} heals in a row failed, the last from {donor.door} ({problem})"
            raise Stop(Exit(outcome="failed", reason="heal_failed", message=message))
