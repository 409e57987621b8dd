"""What cross-checks know: the results of the one that is under way, and up to where each replica's work was checked."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from pydantic import BaseModel

from titan_elastic.protocol.shares import Portion

Who = tuple[int, str]
"""A replica's id and its hosts. The same id on other hosts is other hardware."""
_KEPT_EVICTIONS = 16


class Result(NamedTuple):
    """What one replica computed for a cross-check."""

    basis: str
    """Names the state and the settings that it was computed from."""
    subject: int
    portion: Portion
    """This field and the last say whose work it is, and which."""
    replica: int
    incarnation: str
    host: str
    device: str
    digest: str
    is_replay: bool = False

    @property
    def who(self) -> Who:
        return self.replica, self.host


class Checking(NamedTuple):
    """What a replica tells the others in every round, where the job has cross-checks."""

    basis: str
    host: str
    is_due: bool = False
    """The next step is one of those that `guards.cross_check_interval` names."""
    is_owed: bool = False
    """It must itself be checked in the next step: it is new, it began the job alone, or that step is the last."""
    has_unchecked_work: bool = False
    """Its state holds some. A member's turn will come, and a spare takes part in the next check."""
    last_subject: int = -1
    rounds: int = 0
    """Those that the check of the next step has taken so far."""
    results: tuple[Result, ...] = ()
    """Its own and those of others, so that no dissent is lost with the replica that computed it."""
    evicted: tuple[str, ...] = ()
    replicas: int = 0
    """How many have lately been in the job, less those that were evicted."""
    has_waited: bool = False
    """It has waited long enough for a replica that could decide between them."""
    followers: tuple[int, ...] = ()
    """While results differ, those that last came as followers. One that copies or computes misses rounds."""


class Mark(NamedTuple):
    """Is stored in checkpoints, as a list in this order."""

    replica: int
    host: str
    clean: int
    """The last step whose state holds none of this replica's unchecked work."""
    last: int
    """The last step in which it was a member."""

    @property
    def who(self) -> Who:
        return self.replica, self.host


class Checks(BaseModel, frozen=True):
    """The part of the training state that cross-checks keep."""

    marks: tuple[Mark, ...] = ()
    last_subject: int = -1
    evicted: tuple[str, ...] = ()
    """The latest incarnations that were found to compute wrongly. One may have missed the round that did so."""
    back_to: int | None = None
    """The job has yet to go back to a checkpoint of this step, or of an earlier one."""

    @property
    def owes_a_rollback(self) -> bool:
        """Until the job has gone back, only this state says that a cross-check has condemned the newest checkpoints."""
        return self.back_to is not None

    @property
    def steps_to_keep(self) -> tuple[int, ...]:
        """Gives the steps to which the job may have to go back."""
        return tuple(sorted({mark.clean for mark in self.marks}))

    def after_step(self, step: int, members: Collection[Who], agreed: Collection[Who], kept_for: int) -> Self:
        """Gives them after a commit. The results of those who `agreed` were compared in it.

        A replica that stays away for `kept_for` steps is forgotten, and with it any doubt about its last work.
        """
        marks = {mark.who: mark for mark in self.marks if max(mark.clean, mark.last) + kept_for >= step}
        for who in (*members, *agreed):
            mark = marks.get(who) or Mark(*who, step - 1, 0)
            # There is no checkpoint of step 0, so the first step, in which all are checked, stands in for it.
            clean = max(step - 1, 1) if who in agreed else mark.clean
            marks[who] = mark._replace(clean=clean, last=step if who in members else mark.last)
        return self.model_copy(update={"marks": tuple(sorted(marks.values()))})

    def without(self, suspects: Collection[Who], present: Collection[Who], evicted: Iterable[str]) -> Self:
        """Gives them with the step to go back to, if the state holds unchecked work of the suspects.

        A host may have had another id before, so the marks of its absent replicas count too.
        """
        hosts = {host for _, host in suspects}
        theirs = [m for m in self.marks if m.who in suspects or (m.host in hosts and m.who not in present)]
        changes = {
            "marks": tuple(mark for mark in self.marks if mark not in theirs),
            "evicted": (*self.evicted, *evicted)[-_KEPT_EVICTIONS:],
            "back_to": min((mark.clean for mark in theirs if mark.last > mark.clean), default=None),
        }
        return self.model_copy(update=changes)

    def cleared_to(self, step: int) -> Self:
        """Gives them with no doubt about any work up to that step."""
        marks = tuple(mark._replace(clean=max(mark.clean, step)) for mark in self.marks)
        return self.model_copy(update={"marks": marks})

    def back_at(self, step: int, stored: Self) -> Self:
        """Gives them after a rollback. What later checks found holds for the steps before it too.

        The checkpoint, whose own are `stored`, may be of a step that the job took again without one of its members.
        Its doubts count too, unless there has been a ruling since: an evicted machine must stay a newcomer.
        """
        marks = {m.who: m._replace(clean=min(m.clean, step), last=min(m.last, step)) for m in self.marks}
        if not self.owes_a_rollback and self.evicted == stored.evicted:
            for theirs in (mark for mark in stored.marks if mark.last > mark.clean):
                mark = marks.get(theirs.who, theirs)
                marks[theirs.who] = mark._replace(last=max(mark.last, theirs.last))
        return self.model_copy(update={"marks": tuple(sorted(marks.values())), "back_to": None})
