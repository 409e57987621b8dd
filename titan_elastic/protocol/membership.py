"""Turns a run of plans into the events of joins, drops and leaves."""

from collections.abc import Sequence
from typing import Any

from titan_elastic.history import events
from titan_elastic.protocol.effects import NoteMember, Notice, Record
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.plans import Plan


class Membership:
    def __init__(self, notices: list[Notice]) -> None:
        self._notices = notices
        self._members: dict[str, int] = {}
        self._gone: dict[int, str] = {}
        """By replica, the incarnation that went, until that replica is a member again."""
        self.returning: tuple[tuple[int, str], ...] = ()
        """The part of `_gone` that the last round's newcomers need. One with a new run folder cannot know it."""
        self.last_failure = ""
        self.farewells: dict[str, str] = {}
        """By incarnation, the reasons of members that left in the middle of a sync interval."""

    def observe(self, me: MemberState, present: Sequence[MemberState], plan: Plan) -> None:
        for state in plan.leavers:
            if self._members.pop(state.incarnation, None) is not None and state != me and state.replica_exit:
                # One that leaves in good order reports that itself.
                witness = None if state.replica_exit.is_orderly else self._witness(present, plan)
                self._note_absence(
                    events.REPLICA_LEFT, state.replica, state.incarnation, state.replica_exit.reason, witness
                )
        for state in plan.surplus:  # It has become a spare, and may miss any round.
            self._members.pop(state.incarnation, None)
        here = {state.incarnation for state in present}
        for incarnation in [each for each in self._members if each not in here]:
            planned = self.farewells.pop(incarnation, None)
            reason = planned or self.last_failure or "it is missing from the quorum"
            event = events.REPLICA_LEFT if planned else events.REPLICA_DROPPED
            witness = None if planned else self._witness(present, plan)
            self._note_absence(event, self._members.pop(incarnation), incarnation, reason, witness)
        if plan.action == "train" and me in plan.busy:
            self._note_joins(me, plan.busy)
        for state in plan.busy if plan.action == "train" else ():
            self._gone.pop(state.replica, None)
        self.returning = tuple(
            (each.replica, self._gone[each.replica]) for each in present if each.replica in self._gone
        )

    def last_incarnation(self, state: MemberState) -> str:
        """Gives the incarnation in which that replica was last a member."""
        if state.incarnation in self._members:
            return state.incarnation
        return self._gone.get(state.replica, state.follows)

    def _witness(self, present: Sequence[MemberState], plan: Plan) -> int | None:
        """Chooses the one survivor that reports an absence. Every member that records it chooses the same.

        Holders come first: a member that was away itself learns late of an absence that they have reported.
        """
        survivors = (state for state in present if state.incarnation in self._members and state not in plan.leavers)
        witness = min(survivors, key=lambda state: (state not in plan.holders, state.replica), default=None)
        return witness.replica if witness else None

    def _note_absence(self, event: str, replica: int, incarnation: str, reason: str, witness: int | None) -> None:
        self._gone[replica] = incarnation
        self._record(event, replica, incarnation, reason, witness=witness)

    def _note_joins(self, me: MemberState, members: Sequence[MemberState]) -> None:
        """A newcomer records only its own join: it cannot tell who was there before."""
        if me.incarnation not in self._members:
            self._notices.append(NoteMember())
        for state in members if self._members else [me]:
            if state.incarnation not in self._members:
                reason, ids = "healed" if state.healed else "start", [each.replica for each in members]
                gone = (name for each in members for replica, name in each.returning if replica == state.replica)
                follows = next(gone, "")
                self._record(
                    events.REPLICA_JOINED, state.replica, state.incarnation, reason, members=ids, follows=follows
                )
        self._members |= {state.incarnation: state.replica for state in members}
        self.last_failure = ""

    def _record(self, event: str, subject: int, incarnation: str, reason: str, **more: Any) -> None:
        fields = {"subject": subject, "subject_incarnation": incarnation, "reason": reason, **more}
        self._notices.append(Record(event, fields))
