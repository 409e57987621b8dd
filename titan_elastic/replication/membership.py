"""Turns a run of plans into joins, drops and leaves."""

from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.policy.cards import Card
from titan_elastic.policy.rounds import Plan


class Membership:
    def __init__(self, history: HistoryWriter) -> None:
        self._history = history
        self._members: dict[str, int] = {}
        self.last_failure = ""

    def observe(self, me: Card, present: Sequence[Card], plan: Plan) -> None:
        for card in plan.leavers:
            if self._members.pop(card.incarnation, None) is not None and card != me and card.leaving:
                self._emit(events.REPLICA_LEFT, card.replica, card.incarnation, card.leaving.reason)
        here = {card.incarnation for card in present}
        for incarnation in [
            incarnation for incarnation in self._members if incarnation not in here and not plan.reunion
        ]:
            reason = self.last_failure or "it is missing from the quorum"
            self._emit(events.REPLICA_DROPPED, self._members.pop(incarnation), incarnation, reason)
        if plan.action == "train" and me in plan.holders:
            for card in plan.holders if self._members else [me]:
                if card.incarnation not in self._members:
                    self._emit(
                        events.REPLICA_JOINED, card.replica, card.incarnation, "healed" if card.healed else "start"
                    )
            self._members |= {card.incarnation: card.replica for card in plan.holders}
            self.last_failure = ""

    def _emit(self, event: str, subject: int, incarnation: str, reason: str) -> None:
        self._history.emit(event, subject=subject, subject_incarnation=incarnation, reason=reason)
