"""Turns a run of plans into joins, drops and leaves."""

import functools
import socket
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

from titan_elastic.history import events
from titan_elastic.job.background import in_background
from titan_elastic.job.door import send_json
from titan_elastic.job.process import Process
from titan_elastic.policy.cards import Card
from titan_elastic.policy.rounds import Plan

_FAREWELL_SECONDS = 1.0


class Membership:
    def __init__(self, process: Process) -> None:
        self._history = process.history
        self._door = process.door
        self._folder = process.folder
        self._members: dict[str, int] = {}
        self.last_failure = ""
        self._farewells: dict[str, str] = {}
        """By incarnation, the reasons of members that left in the middle of a leg."""
        process.door.handlers["farewell"] = self._hear_farewell

    def say_farewell(self, me: Card, members: Sequence[Card], reason: str) -> None:
        request = {"op": "farewell", "incarnation": me.incarnation, "reason": reason}
        calls = (functools.partial(self._door.ask, c.door, request, _FAREWELL_SECONDS) for c in members if c != me)
        wait([in_background(call, "farewell") for call in calls], _FAREWELL_SECONDS)

    def observe(self, me: Card, present: Sequence[Card], plan: Plan) -> None:
        for card in plan.leavers:
            if self._members.pop(card.incarnation, None) is not None and card != me and card.leaving:
                self._emit(events.REPLICA_LEFT, card.replica, card.incarnation, card.leaving.reason)
        here = {card.incarnation for card in present}
        for incarnation in [
            incarnation for incarnation in self._members if incarnation not in here and not plan.reunion
        ]:
            planned = self._farewells.pop(incarnation, None)
            reason = planned or self.last_failure or "it is missing from the quorum"
            event = events.REPLICA_LEFT if planned else events.REPLICA_DROPPED
            self._emit(event, self._members.pop(incarnation), incarnation, reason)
        if plan.action == "train" and me in plan.holders:
            for card in plan.holders if self._members else [me]:
                if card == me and card.incarnation not in self._members:
                    self._folder.note_member(me.incarnation)
                if card.incarnation not in self._members:
                    reason, members = "healed" if card.healed else "start", [each.replica for each in plan.holders]
                    self._emit(events.REPLICA_JOINED, card.replica, card.incarnation, reason, members=members)
            self._members |= {card.incarnation: card.replica for card in plan.holders}
            self.last_failure = ""

    def _hear_farewell(self, connection: socket.socket, request: dict[str, Any]) -> None:
        self._farewells[request["incarnation"]] = request["reason"]
        send_json(connection, None)

    def _emit(self, event: str, subject: int, incarnation: str, reason: str, **more: Any) -> None:
        self._history.emit(event, subject=subject, subject_incarnation=incarnation, reason=reason, **more)
