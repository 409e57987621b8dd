"""One rank's side of a step: get a plan, reduce, guard, vote, commit."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pydantic import TypeAdapter

from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.policy import guards
from titan_elastic.policy.cards import Card, fingerprint
from titan_elastic.policy.exits import Exit
from titan_elastic.policy.legs import crosses, next_leg
from titan_elastic.policy.rounds import Plan
from titan_elastic.replication.attendance import Attendance
from titan_elastic.replication.peers import PeerFailure, Peers
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.state import Keeper, State


class Contribution(NamedTuple):
    """What a rank tells the same rank of the other members, before they reduce."""

    tokens: int
    """The replica's, by which its gradients are already divided."""
    loss_part: float
    """This rank's part of the replica's mean loss."""
    measure: guards.Measure
    extra: Any = None
    trip: guards.Trip | None = None
    """Of an inner step, where the whole job has to act on it."""
    stale: bool = False
    """Its gradients changed after some were sent."""


class Reduced(NamedTuple):
    """The same on every member. Unless the verdict is to apply, the gradients were not reduced."""

    verdict: guards.Verdict
    contributions: list[Contribution]

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.contributions)

    def mean(self, value: Callable[[Contribution], float]) -> float:
        if len(self.contributions) == 1:
            return value(self.contributions[0])
        return sum(value(each) * each.tokens for each in self.contributions) / max(self.tokens, 1)


class StepAgain(Exception):
    """The gradients no longer belong to the step that the job takes next."""


_NOTE: TypeAdapter[tuple[str, Contribution | None]] = TypeAdapter(tuple[str, Contribution | None])


class Replica(ABC):
    def __init__(
        self, process: Process, state: State, keeper: Keeper | None, ranks: Ranks, device: torch.device
    ) -> None:
        self._process = process
        self._state = state
        self._ranks = ranks
        self._peers = Peers(process, ranks, device)
        self._keeps = True
        """What it offers is still there after a failed exchange."""
        self._attendance = Attendance(process, state, keeper, ranks, self._peers)
        self._plan: Plan | None = None
        self._keeper = keeper
        self._began = self._attempt_began = self._reduced_at = self._told_saved_at = 0.0
        self._phases = {"wait": 0.0}
        self._computing = False

    @property
    def me(self) -> Card:
        return self._attendance.me

    def members(self) -> list[int]:
        """Blocks until this replica is a member of the next step, healing or saving on the way. Raises Stop."""
        if self._plan is None:
            asked = time.monotonic()
            with self._process.monitor.section("other"):
                self._plan = self._attendance.next_step()
            self._began, self._computing = time.monotonic(), True
            self._phases["wait"] += self._began - asked
        return [card.replica for card in self._plan.holders]

    def before_passes(self, tokens: int, passes: int) -> None:  # noqa: B027
        """So that the reduction can begin during them."""

    def gradients_changed(self) -> None:  # noqa: B027
        """After the passes, by something else."""

    def reduce(self, contribution: Contribution, still_fits: Callable[[list[int]], bool]) -> Reduced:
        """The caller must then `commit` or `skip`, as the verdict says. Raises StepAgain.

        After a failure the same gradients are reduced again with the new members, if `still_fits` those.
        """
        progress = self._state.progress
        if self._computing:
            self._phases["compute"] = time.monotonic() - self._began
        while not (reduced := self._plan and self._attempt(contribution)):
            self._plan = None
            members = self.members()
            if self._state.progress is not progress or not self._keeps or not still_fits(members):
                raise StepAgain
        self._computing, self._reduced_at = False, time.monotonic()
        self._phases["reduce"] = self._reduced_at - self._attempt_began
        reported = [each.trip for each in reduced.contributions]
        trips = [trip for trip in reduced.verdict.trips if trip not in reported]
        self.record_trips(self._next_step(), reduced.verdict._replace(trips=trips))
        return reduced

    def record_trips(self, step: int, verdict: guards.Verdict) -> None:
        for trip in verdict.trips:
            self._process.history.emit(
                events.GUARD_TRIPPED,
                step=step,
                reason=trip.reason,
                action="warn" if trip.action == "warn" else verdict.action,
                subject=trip.replica,
                subject_rank=trip.origin.rank,
                host=trip.origin.host,
                device=trip.origin.device,
                batches=trip.origin.batches,
                quantity=trip.quantity,
                value=trip.value,
                threshold=trip.threshold,
                message=verdict.reason,
            )

    def abstain(self) -> None:
        """Tells the members, who expect gradients, that the step is off."""
        self._attempt(None)
        self._plan = None

    def abstain_if_unsound(self) -> bool:
        """True if this replica's state is not finite. The next round then heals it, or rolls the job back."""
        if self._attendance.take_digest() is not None:
            return False
        self.abstain()
        return True

    def skip(self, verdict: guards.Verdict) -> None:
        """The weights and the step count stay, but the data and the guards' memory have moved on."""
        assert self._plan
        before = self._state.progress
        update = {
            "skips": before.skips + 1,
            "detour": fingerprint(before.detour, self._round_id()),
            "guards": verdict.memory,
            "wants_rollback": verdict.action == "rollback",
        }
        self._state.progress = before.model_copy(update=update)
        self._plan = None
        if verdict.action == "abort":
            trip = verdict.trips[-1]
            message = (
                f"Guard {trip.reason} stopped the job at step {self._next_step()}: {verdict.reason}. "
                f"{trip.quantity} was {trip.value:.4g} in replica {trip.replica}, rank {trip.origin.rank}. "
                "A relaunch would meet the same"
            )
            self._process.stops.ending = Exit(outcome="fatal", reason="guard", message=message)

    def commit(self, reduced: Reduced, **fields: Any) -> None:
        """After the optimizer has run."""
        plan, process, before = self._plan, self._process, self._state.progress
        assert plan
        step, settings = self._next_step(), process.settings
        self._state.progress = progress = before.model_copy(
            update={
                "step": step,
                "lineage": fingerprint(before.lineage, step, self._round_id()),
                "tokens": before.tokens + reduced.tokens,
                "batches_committed": before.batches_committed + len(plan.holders),
                "guards": reduced.verdict.memory,
                "skips": 0,
                "detour": "",
            }
        )
        digest_step = (
            crosses(before.step, step, settings.fault_tolerance.digest_interval)
            or step == settings.training.steps
            or any(card.healed for card in plan.holders)
        )
        self._attendance.digest, self._attendance.healed, self._plan = None, False, None
        if process.roster:
            process.roster.record(progress.era, step)
        process.history.common["step"] = step
        if digest_step:
            fields["digest"] = self._attendance.take_digest() or "non-finite"
        seconds = time.monotonic() - self._began
        phases, self._phases = self._phases | {"apply": time.monotonic() - self._reduced_at}, {"wait": 0.0}
        if self._keeper and self._keeper.saved.time != self._told_saved_at:
            self._told_saved_at = fields["saved_at"] = self._keeper.saved.time
        if self._ranks.leads or digest_step or crosses(before.step, step, settings.history.rank_interval):
            process.history.emit(
                events.STEP_COMMITTED,
                members=[card.replica for card in plan.holders],
                loss=reduced.mean(lambda each: each.measure.loss),
                tokens=reduced.tokens,
                total_tokens=progress.tokens,
                lineage=progress.lineage,
                parent=before.lineage,
                seconds=round(seconds, 4),
                phases={name: round(spent, 4) for name, spent in phases.items()},
                **fields,
            )
        process.monitor.committed(step)
        process.stops.after_step(before.step, step, seconds)

    def close(self) -> None:
        self._attendance.close()

    def _next_step(self) -> int:
        step, settings = self._state.progress.step, self._process.settings
        return next_leg(step, settings).last if settings.fault_tolerance.semi_sync_method else step + 1

    def _round_id(self) -> list[tuple[str, int]]:
        assert self._plan
        return [(card.incarnation, card.round) for card in self._plan.holders]

    def _attempt(self, contribution: Contribution | None) -> Reduced | None:
        plan, peers = self._plan, self._peers
        assert plan
        alone, self._attempt_began = len(plan.holders) == 1, time.monotonic()
        reduced, problem = None, None
        try:
            reduced = self._judge([contribution]) if alone else self._exchange(plan, contribution)
        except PeerFailure as failure:
            peers.give_up()
            problem = (str(failure), failure.unreachable)
        # The vote: a replica takes a step on all of its ranks, or on none.
        patience = len(plan.holders) * peers.connect_timeout + 3 * peers.timeout
        if not alone and (problem := self._ranks.first(problem, patience)):
            peers.give_up()
            self._reject(*problem)
            return None
        if reduced and reduced.verdict.action == "apply" and not alone:
            self._accept()
        return reduced

    @abstractmethod
    def _exchange(self, plan: Plan, contribution: Contribution | None) -> Reduced | None:
        """With other members. None where one abstains. Raises PeerFailure."""

    @abstractmethod
    def _accept(self) -> None:
        """After the vote."""

    def _swap(self, plan: Plan, contribution: Contribution | None) -> list[Contribution | None]:
        self._peers.connect(plan.holders, self._attendance.me)
        state = self._state.progress.lineage + self._state.progress.detour
        swapped = self._peers.swap([state, contribution])
        if any(not isinstance(note, list) or note[0] != state for note in swapped):
            raise PeerFailure("a member is at another step")
        return [_NOTE.validate_python(note)[1] for note in swapped]

    def _judge(self, notes: list[Contribution | None]) -> Reduced | None:
        given = [note for note in notes if note]
        return Reduced(self._verdict(given), given) if len(given) == len(notes) else None

    def _verdict(self, given: list[Contribution]) -> guards.Verdict:
        progress, settings = self._state.progress, self._process.settings
        measures = [note.measure for note in given]
        return guards.judge(progress.step + 1, measures, progress.guards, settings.resilience, settings.guards)

    def _reject(self, reason: str, unreachable: int | None) -> None:
        progress = self._state.progress
        self._process.history.emit(
            events.STEP_REJECTED,
            step=self._next_step(),
            reason=reason,
            parent=progress.lineage,
            total_tokens=progress.tokens,
        )
        self._attendance.rejected(reason, unreachable)
