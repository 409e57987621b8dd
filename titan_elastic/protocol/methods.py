"""The seam at which training methods differ: what a member does alone, and how it then meets the others."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from titan_elastic.config.resolve import accumulation
from titan_elastic.history import events
from titan_elastic.protocol import admissions, guards, saving
from titan_elastic.protocol.cutoff import Cutoff
from titan_elastic.protocol.effects import Compute, Computed, CutShort, InnerStep, Offer, Procedure, Stepped
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.intervals import next_interval
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Peer, SayFarewell, Stage
from titan_elastic.protocol.shares import Assignment, Portion, assign
from titan_elastic.protocol.waiting import ask, wait_for_peers

_PARTING_SECONDS = 3.0
_TELL_SECONDS = 10.0
_OTHER_PASSES = Exit(
    outcome="fatal",
    reason="bad_input",
    message=(
        "The job was resized, and a CUDA graph holds this replica to another number of passes. Keep the "
        "fault_tolerance.group_size that the job was launched with, or set compile.cuda_graphs = false"
    ),
)


class Method(ABC):
    has_own_state: bool
    """Each replica has state that the others lack."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._portion: Portion | None = None
        """That this member's last work was done on."""

    def next_step(self) -> int:
        return self.step_after(self._ledger.progress.step)

    def assignment(self, plan: Plan) -> Assignment:
        """Gives who reads what in the plan's step. Finished sync intervals keep theirs, whoever has gone since."""
        ledger, kept = self._ledger, {state.assignment for state in plan.busy}
        if len(kept) == 1 and (found := kept.pop()):
            return found
        size = ledger.rules.size
        size = size._replace(absence_steps=0) if any(state.ran_out for state in plan.busy) else size
        return assign(ledger.progress.assignment, [state.replica for state in plan.busy], size)

    @abstractmethod
    def step_after(self, step: int) -> int:
        """Gives the number of the commit that follows that one."""

    @abstractmethod
    def work(self, plan: Plan, *, is_checked: bool = False) -> Procedure[Offer | None]:
        """Does this member's part of a step. None where it has nothing to offer."""

    def checked_portion(self, plan: Plan, subject: int) -> Portion:
        """Gives the part of that member's work that a cross-check compares."""
        return self._portions(plan)[subject]

    def commit_fields(self, offers: Sequence[Offer]) -> dict[str, Any]:
        """Gives the fields of a commit's event that depend on the method."""
        return {"loss": mean([offer.measure.loss for offer in offers], [offer.tokens for offer in offers])}

    def still_fits(self, plan: Plan) -> bool:
        """Whether work that was done for an earlier plan, from the present state, can be offered under this one."""
        return self._portions(plan)[self._ledger.replica] == self._portion

    @abstractmethod
    def meet(self, plan: Plan) -> Procedure[str | None]:
        """Waits until the members can exchange their offers. Gives the reason why they cannot, if there is one."""

    @abstractmethod
    def judge(self, before: Progress, offers: Sequence[Offer]) -> guards.Verdict: ...

    @abstractmethod
    def outlives(self, verdict: guards.Verdict) -> bool:
        """Whether this member's work is still of use after a verdict against the step."""

    def _portions(self, plan: Plan) -> dict[int, Portion]:
        return self.assignment(plan).portions([state.replica for state in plan.busy], self._ledger.rules.size)

    def unless_unsound(self, offer: Offer) -> Procedure[Offer | None]:
        """Withholds a result that is not finite because of this replica's state. A guard would blame the batch."""
        ledger = self._ledger
        if not offer.measure.finite and ledger.settings.resilience.check_for_nan_in_loss_and_grad:
            yield from saving.take_digest(ledger)
        return offer if ledger.digest != UNSOUND else None

    def _first_try(self, answers: list[Any]) -> Any:
        """Gives rank 0's answer to a computation, or None if some rank had no batch."""
        ledger = self._ledger
        if why := next((answer for answer in answers if isinstance(answer, Exit)), None):
            # The data's end, or a broken line, is the same for whoever reads it. An outage may be this host's alone.
            if why.outcome in ("finished", "fatal"):
                ledger.job_exit = why
            else:
                ledger.replica_exit = ledger.replica_exit or why
            return None
        if origin := answers[0].transient:
            step = answers[0].step if isinstance(answers[0], Stepped) else self.next_step()
            evicted = ledger.eviction.transient(step, origin)
            ledger.replica_exit = ledger.replica_exit or evicted
        return answers[0]


class Synchronous(Method):
    """The members share the gradients of every step."""

    has_own_state = False
    _shares_just_done = 0
    """0 where its gradients are kept from an earlier attempt."""
    _share_seconds = 0.0
    _awaits_check = False
    """Its gradients were computed in a round of a cross-check, and no reduction has touched them since."""

    def step_after(self, step: int) -> int:
        return step + 1

    def work(self, plan: Plan, *, is_checked: bool = False) -> Procedure[Offer | None]:
        ledger, portions = self._ledger, self._portions(plan)
        own = self._portion = portions[ledger.replica]
        self._awaits_check = plan.awaits_check
        if ledger.setup.same_passes and len(own.shares) * own.passes != accumulation(ledger.setup.settings):
            ledger.replica_exit = ledger.replica_exit or _OTHER_PASSES
            return None
        even = all(len(each.shares) == len(own.shares) for each in portions.values())
        seed = ledger.step_seed if is_checked or ledger.rules.size.exact else ""
        order = Compute(own, even and not plan.awaits_check, ledger.seconds_left(), seed, "own" if is_checked else "")
        computed: Computed | None = self._first_try((yield order))
        is_unread = sum(len(each.shares) for each in portions.values()) < own.dealt
        if is_unread and ledger.job_exit and ledger.job_exit.reason == "data_exhausted":
            ledger.job_exit, ledger.ran_out = None, True
        if not computed:
            return None
        self._share_seconds, self._shares_just_done = computed.offer.seconds, len(own.shares)
        return (yield from self.unless_unsound(computed.offer))

    def still_fits(self, plan: Plan) -> bool:
        return (self._ledger.ft.keep_gradients or self._awaits_check) and super().still_fits(plan)

    def meet(self, plan: Plan) -> Procedure[str | None]:
        """Gives the members that have more to compute the time for it. The exchange's deadline covers only the rest."""
        ledger = self._ledger
        ledger.stage, self._awaits_check = Stage.DONE, False
        extra = self._seconds_until_all_are_done(plan)
        self._shares_just_done, deadline = 0, ledger.now + 2 * extra
        if extra > ledger.peer_timeout / 4:
            others = [state for state in plan.busy if state != ledger.me]
            yield from wait_for_peers(ledger, others, lambda: ledger.now >= deadline)
        return None

    def judge(self, before: Progress, offers: Sequence[Offer]) -> guards.Verdict:
        settings, measures = self._ledger.settings, [offer.measure for offer in offers]
        return guards.judge(before.step + 1, measures, before.guards, settings.resilience, settings.guards)

    def outlives(self, verdict: guards.Verdict) -> bool:
        return False

    def _seconds_until_all_are_done(self, plan: Plan) -> float:
        most = max(len(each.shares) for each in self._portions(plan).values()) if self._ledger.rules.size.fixed else 1
        return (most - self._shares_just_done) * self._share_seconds


class SemiSynchronous(Method):
    """DiLoCo and LocalSGD: each member takes an interval of inner steps alone, and then all share an outer gradient."""

    has_own_state = True
    _is_whole = False
    """Its last sync interval was not cut short."""

    def step_after(self, step: int) -> int:
        return next_interval(step, self._ledger.settings).last

    def work(self, plan: Plan, *, is_checked: bool = False) -> Procedure[Offer | None]:
        ledger, ids = self._ledger, [state.replica for state in plan.busy]
        # A member that has its interval behind it has nothing to overlap, and all must make the same calls.
        overlap = len(ids) > 1 and not plan.boarding and not any(state.ready for state in plan.busy)
        answer, first, longest, told_at = Stepped(ledger.progress.step, 0.0, False), True, 0.0, None
        ledger.in_interval, ledger.assignment = True, self.assignment(plan)
        own = self._portion = self._portions(plan)[ledger.replica]
        began, start = ledger.now, ledger.progress.step
        cutoff = Cutoff(ledger.me, plan.busy, ledger.rules.min_members, began)
        while isinstance(answer, Stepped):
            ledger.stepped_at, longest = ledger.now, max(longest, answer.seconds)
            ledger.stage = Stage.SENDING if answer.sent else Stage.WORKING
            if told_at is None or ledger.now > told_at + _TELL_SECONDS:
                told_at = ledger.now
                ledger.record(events.SYNC_INTERVAL_PROGRESSED, inner_step=answer.step, members=ids)
            yield from admissions.keep_asking(ledger)
            ledger.check_time_limit(longest)
            if ledger.replica_exit:
                break
            reached, order = answer.step, self._cut_short(cutoff, answer, overlap=overlap)
            answers = yield order or InnerStep(own, first, overlap, ledger.seconds_left(longest))
            answer, first, self._is_whole = self._first_try(answers), False, not order
        ledger.in_interval, ledger.stepped_at = False, ledger.now
        if isinstance(answer, Computed):
            if not ledger.ft.wait_for_slowest:
                ledger.share_seconds.append(round((ledger.now - began) / (reached - start + self._is_whole), 4))
            offer = yield from self.unless_unsound(answer.offer)
            ledger.ready = offer is not None
            return offer
        yield from self._abandon(plan)
        return None

    def meet(self, plan: Plan) -> Procedure[str | None]:
        """Holds the sync barrier: over many inner steps, members drift apart by more than any deadline.

        It fails only once all who live have arrived, since the next round would not wait long for them.
        """
        ledger, leave_at = self._ledger, None

        def gives_up() -> bool:
            """A replica that is told to stop at the very end of its interval still waits a moment."""
            nonlocal leave_at
            ledger.check_time_limit(_PARTING_SECONDS)
            if ledger.replica_exit and leave_at is None:
                leave_at = ledger.now + _PARTING_SECONDS
            return leave_at is not None and ledger.now >= leave_at

        ledger.stage = Stage.DONE
        others = [state for state in plan.busy if state != ledger.me]
        calls = ledger.ready and self._is_whole and not ledger.ft.wait_for_slowest
        limit, caller = ledger.ft.quorum_timeout_seconds, ledger.me.incarnation if calls else ""
        for state, cause in (yield from wait_for_peers(ledger, others, gives_up, limit, caller=caller)):
            return f"replica {state.replica} at {state.address} did not reach the sync: {cause}"
        return None

    def judge(self, before: Progress, offers: Sequence[Offer]) -> guards.Verdict:
        settings, measures = self._ledger.settings, [offer.measure for offer in offers]
        reported = [offer.trip for offer in offers if offer.trip]
        return guards.judge_outer(self.step_after(before.step), measures, reported, before.guards, settings)

    def outlives(self, verdict: guards.Verdict) -> bool:
        """When a guard finds fault with one member, the others keep their inner steps."""
        return verdict.action == "skip" and self._ledger.replica not in verdict.culprits

    def _cut_short(self, cutoff: Cutoff, stepped: Stepped, *, overlap: bool) -> CutShort | None:
        """Gives the order to end the interval, or to send the outer gradient in time for a delay, if either is due."""
        ledger, start = self._ledger, self._ledger.progress.step
        if ledger.ft.wait_for_slowest:
            return None
        interval = next_interval(start, ledger.settings)
        cutoff.note(ledger.now, stepped.step - start, ledger.callers)
        if cutoff.would_miss(interval.last - start):
            return CutShort(overlap, ends=True)
        if overlap and not stepped.sent and cutoff.would_miss(interval.sends_after - start):
            return CutShort(overlap, ends=False)
        return None

    def _abandon(self, plan: Plan) -> Procedure[None]:
        """Leaves the interval unfinished. The members hear of it at their sync."""
        ledger = self._ledger
        ledger.stage = Stage.DONE
        ledger.leave_group()
        peers = [Peer(state.incarnation, state.address) for state in plan.busy if state != ledger.me]
        if ledger.replica_exit and peers:
            yield from ask(ledger, SayFarewell(peers, ledger.replica_exit.reason))


def mean(values: Sequence[float], tokens: Sequence[int]) -> float:
    """Weighs the members' values by their tokens."""
    if len(values) == 1:
        return values[0]
    return sum(value * count for value, count in zip(values, tokens, strict=True)) / max(sum(tokens), 1)
