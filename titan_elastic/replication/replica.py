"""One rank's side of a step: get a plan, reduce, vote, commit."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.policy.cards import fingerprint
from titan_elastic.policy.rounds import Plan
from titan_elastic.replication.attendance import Attendance
from titan_elastic.replication.gradients import GradientMean
from titan_elastic.replication.peers import PeerFailure, Peers
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.state import Keeper, State


class Contribution(NamedTuple):
    tokens: int
    """The replica's, by which its gradients are already divided."""
    loss: float
    """This rank's part of the replica's mean loss."""
    loss_weight: float
    """What that part counts for in a sum over the ranks: under TP or PP, several hold it, or none."""
    extra: Any = None
    """JSON for the same rank of the other members."""


class Reduced(NamedTuple):
    tokens: int
    loss: float
    """The mean over the members' tokens."""
    loss_part: float
    """This rank's part of it."""
    extras: list[Any]


class StepAgain(Exception):
    """The gradients no longer belong to the step that the job takes next."""


class Replica:
    def __init__(
        self, process: Process, state: State, keeper: Keeper | None, ranks: Ranks, device: torch.device
    ) -> None:
        self._process = process
        self._state = state
        self._ranks = ranks
        self._peers = Peers(process.settings.fault_tolerance, process.door, ranks, device)
        self._mean = GradientMean(self._peers)
        self._attendance = Attendance(process, state, keeper, ranks, self._peers)
        self._plan: Plan | None = None
        self._began = 0.0

    @property
    def incarnation(self) -> str:
        return self._attendance.me.incarnation

    def members(self) -> list[int]:
        """Blocks until this replica is a member of the next step, healing or saving on the way. Raises Stop."""
        if self._plan is None:
            self._plan = self._attendance.next_step()
            self._began = time.monotonic()
        return [card.replica for card in self._plan.holders]

    def reduce(self, contribution: Contribution, still_fits: Callable[[list[int]], bool]) -> Reduced:
        """Leaves the members' mean in the gradients, and from then on the step must be applied. Raises StepAgain.

        After a failure the same gradients are reduced again with the new members, if `still_fits` those.
        """
        progress = self._state.progress
        while not (reduced := self._attempt(contribution)):
            self._plan = None
            members = self.members()
            if self._state.progress is not progress or not still_fits(members):
                raise StepAgain
        return reduced

    def abstain(self) -> None:
        """Tells the members, who expect gradients, that the step is off."""
        self._attempt(None)
        self._plan = None

    def commit(self, reduced: Reduced, **fields: Any) -> None:
        """After the optimizer has run."""
        plan, process, before = self._plan, self._process, self._state.progress
        assert plan
        step, settings = before.step + 1, process.settings
        self._state.progress = progress = before.model_copy(
            update={
                "step": step,
                "lineage": fingerprint(before.lineage, step, [(card.incarnation, card.round) for card in plan.holders]),
                "tokens": before.tokens + reduced.tokens,
                "batches_committed": before.batches_committed + len(plan.holders),
            }
        )
        digest_step = (
            step % settings.fault_tolerance.digest_interval == 0
            or step == settings.training.steps
            or any(card.healed for card in plan.holders)
        )
        if digest_step:
            fields["digest"] = self._state.digest()
        if process.roster:
            process.roster.record(progress.era, step)
        seconds = time.monotonic() - self._began
        process.history.common["step"] = step
        if self._ranks.leads or digest_step or step % settings.history.rank_interval == 0:
            process.history.emit(
                events.STEP_COMMITTED,
                members=[card.replica for card in plan.holders],
                loss=reduced.loss,
                tokens=reduced.tokens,
                total_tokens=progress.tokens,
                lineage=progress.lineage,
                parent=before.lineage,
                seconds=round(seconds, 4),
                **fields,
            )
        self._attendance.digest = fingerprint(self._ranks.gather(fields["digest"])) if digest_step else None
        self._attendance.healed = False
        self._plan = None
        process.stops.after_step(step, seconds)

    def close(self) -> None:
        self._attendance.close()

    def _attempt(self, contribution: Contribution | None) -> Reduced | None:
        plan, peers = self._plan, self._peers
        assert plan
        alone = len(plan.holders) == 1
        notes, problem = [contribution], None
        try:
            if not alone:
                notes = self._exchange(plan, contribution)
        except PeerFailure as failure:
            peers.give_up()
            problem = str(failure)
        given = [note for note in notes if note]
        tokens = sum(note.tokens for note in given)
        part = contribution.loss if contribution and alone else sum(n.loss * n.tokens for n in given) / max(tokens, 1)
        # The vote: a replica applies a step on all of its ranks, or on none.
        patience = len(plan.holders) * peers.connect_timeout + 3 * peers.timeout
        votes = self._ranks.gather((problem, part * contribution.loss_weight if contribution else 0.0), patience)
        if problem := next((problem for problem, _ in votes if problem), None):
            peers.give_up()
            self._reject(problem)
            return None
        if len(given) < len(notes):
            return None
        if not alone:
            self._mean.hand_back(self._state.gradients())
        return Reduced(tokens, sum(loss for _, loss in votes), part, [note.extra for note in given])

    def _exchange(self, plan: Plan, contribution: Contribution | None) -> list[Contribution | None]:
        self._peers.connect(plan.holders, self._attendance.me)
        lineage = self._state.progress.lineage
        swapped = self._peers.swap([lineage, contribution])
        if any(not isinstance(note, list) or note[0] != lineage for note in swapped):
            raise PeerFailure("a member is at another step")
        notes = [Contribution(*note) if note else None for _, note in swapped]
        if contribution and all(notes):
            tokens = sum(note.tokens for note in notes if note)
            self._mean.reduce(self._state.gradients(), contribution.tokens / max(tokens, 1))
        return notes

    def _reject(self, reason: str) -> None:
        progress = self._state.progress
        self._process.history.emit(
            events.STEP_REJECTED,
            step=progress.step + 1,
            reason=reason,
            parent=progress.lineage,
            total_tokens=progress.tokens,
        )
        if self._attendance.membership:
            self._attendance.membership.last_failure = reason
