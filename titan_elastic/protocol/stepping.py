"""Takes a step with the members of a plan: work, exchange, guard, vote, and then commit or skip."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from titan_elastic.history import events
from titan_elastic.protocol import admissions, audit, checking, guards, healing, saving, serving, voting
from titan_elastic.protocol.effects import Apply, Examine, Offer, PrepareSave, Procedure, Skip
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.intervals import crosses
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.methods import Method
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.progress import Progress, fingerprint, generation_number
from titan_elastic.protocol.voting import Agreed

_REJECTIONS_TO_CHECK_LINKS = 2


class _Work(NamedTuple):
    offer: Offer
    version: int
    """Of the state that it was computed from."""


class Stepper:
    def __init__(self, ledger: Ledger, method: Method) -> None:
        self._ledger = ledger
        self._method = method
        self._work: _Work | None = None
        """Kept after a rejection, so that the same gradients can be reduced again with other members."""
        self._spent = 0.0
        """On a step that waits for one more round: for a passenger of its sync, or for a cross-check."""
        self._phases = {"wait": 0.0}
        self._told_saved_at = 0.0

    def take_step(self, plan: Plan, waited: float) -> Procedure[None]:
        """Makes one attempt at the next step, after rounds that took `waited` seconds."""
        ledger, method = self._ledger, self._method
        began, self._spent = ledger.now - (self._spent if ledger.ready or ledger.check_rounds else 0.0), 0.0
        self._phases["wait"] += waited
        ledger.tune(ledger.commands, len(plan.busy))
        voting.join_group(ledger, plan)
        yield from serving.serve_followers(ledger)
        if problem := (yield from voting.connect_early(ledger, plan)):
            yield from self._reject(plan, problem, began)
            return
        if plan.awaits_check:
            yield from self._work_and_check(plan)
            self._spent = ledger.now - began
            return
        yield from self._work_and_examine(plan)
        if plan.boarding:
            if ledger.group and (yield from self._meet(plan)):
                self._spent = ledger.now - began
            return
        agreed = (yield from self._agree(plan)) if ledger.group else None
        if not agreed:
            return
        if ledger.me in plan.writers:
            yield from saving.save(ledger, final=False, last=False, staged=True)
        reported = [offer.trip for offer in agreed.offers]
        for trip in agreed.verdict.trips:
            if trip not in reported:
                ledger.record(events.GUARD_TRIPPED, None, **trip_fields(method.next_step(), trip, agreed.verdict))
        if agreed.verdict.action == "apply":
            yield from self._commit(plan, agreed, began)
        else:
            yield from self._skip(plan, agreed.verdict)

    def _work_and_check(self, plan: Plan) -> Procedure[None]:
        """Does this member's part of a cross-check, and then its own work, which it keeps for a later round."""
        ledger, method, began = self._ledger, self._method, self._ledger.now
        if is_checked := checking.is_own_work(ledger, plan, method):
            self._work = None
        else:
            yield from checking.compute_for_subject(ledger, plan, method)
        yield from self._work_and_examine(plan, is_checked=is_checked)
        if is_checked and self._work:
            checking.note_result(ledger, plan, method, self._work.offer.digest)
        yield from checking.wait_for_checkers(ledger, plan, began)

    def _work_and_examine(self, plan: Plan, *, is_checked: bool = False) -> Procedure[None]:
        """Does this member's part, unless it has kept that, and beside it what a comparison or a save needs."""
        ledger, method, began = self._ledger, self._method, self._ledger.now
        examines = plan.examines and (ledger.digest is None or bool(plan.writers))
        if examines and ledger.may_examine_beside:
            yield Examine()
        if ledger.me in plan.writers:
            yield PrepareSave()
        if not (self._work and self._work.version == ledger.version and method.still_fits(plan)):
            self._work, ledger.ready = None, False
            if offer := (yield from method.work(plan, is_checked=is_checked)):
                self._work = _Work(offer, ledger.version)
            self._phases["compute"] = ledger.now - began
        yield from admissions.keep_asking(ledger)  # A newcomer that this admits is in time for the next round.
        if examines:
            yield from saving.take_digest(ledger)
            if not ledger.sound:
                self._work, ledger.ready = None, False

    def _meet(self, plan: Plan) -> Procedure[bool]:
        """Says whether the members are all there. If not, the step is rejected."""
        arrived = self._ledger.now
        problem = yield from self._method.meet(plan)
        self._phases["wait"] += self._ledger.now - arrived
        if problem:
            yield from self._reject(plan, problem, arrived)
        return not problem

    def _agree(self, plan: Plan) -> Procedure[Agreed | None]:
        """Gives None where a member abstains, or the step is rejected."""
        ledger, own = self._ledger, self._work and self._work.offer
        self._phases["reduce"] = 0.0
        if own and own.shares:  # Not sooner, or the shares could be dealt anew in the middle of a cross-check.
            ledger.share_seconds.append(round(own.seconds, 6))
            ledger.shares_held = len(own.shares)
        if len(plan.in_group) == 1:
            return Agreed(self._method.judge(ledger.progress, [own]), [own]) if own else None
        if not (yield from self._meet(plan)):
            return None
        met = ledger.now
        result = yield from voting.exchange(ledger, plan, self._method, ledger.progress, abstain=not own)
        self._phases["reduce"] = ledger.now - met
        if isinstance(result, str):
            yield from self._reject(plan, result, met)
            return None
        return result

    def _reject(self, plan: Plan, reason: str, wait_began: float) -> Procedure[None]:
        ledger, progress = self._ledger, self._ledger.progress
        ledger.leave_group()
        ledger.view, ledger.waits.failed_wait_began = ledger.view and ledger.view.of_voters(), wait_began
        fields = {"step": self._method.next_step(), "parent": progress.lineage, "total_tokens": progress.tokens}
        ledger.record(events.STEP_REJECTED, None, reason=reason, **fields)
        ledger.rejections = 1 + max(state.rejections for state in plan.holders)
        ledger.last_rejection = ledger.membership.last_failure = reason
        if ledger.rejections >= _REJECTIONS_TO_CHECK_LINKS and not ledger.replica_exit:
            yield from healing.check_links(ledger, plan.busy)

    def _skip(self, plan: Plan, verdict: guards.Verdict) -> Procedure[None]:
        """Leaves the weights and the step count as they are. The data and the guards' memory move on."""
        ledger, before, work, ready = self._ledger, self._ledger.progress, self._work, self._ledger.ready
        yield Skip(verdict, alone=len(plan.in_group) == 1)
        detour = fingerprint(before.detour, voting.round_id(plan))
        commands = {"wants_rollback": verdict.action == "rollback", "job_exit": self._abort(verdict)}
        ledger.move_to(before.replace(skips=before.skips + 1, detour=detour, guards=verdict.memory, **commands))
        ledger.adopt()
        if work and self._method.outlives(verdict):
            self._work, ledger.ready = work._replace(version=ledger.version), ready

    def _abort(self, verdict: guards.Verdict) -> Exit | None:
        if verdict.action != "abort":
            return None
        trip = verdict.trips[-1]
        message = (
            f"Guard {trip.reason} stopped the job at step {self._method.next_step()}: {verdict.reason}. "
            f"{trip.quantity} was {trip.value:.4g} in replica {trip.replica}, rank {trip.origin.rank}. "
            "A relaunch would meet the same"
        )
        return Exit(outcome="fatal", reason="guard", message=message)

    def _exit_after(self, before: int, step: int) -> Exit | None:
        if (interval := self._ledger.settings.resilience.exit_interval) and crosses(before, step, interval):
            message = f"Step {step} reached a multiple of resilience.exit_interval"
            return Exit(outcome="interrupted", reason="exit_interval", message=message)
        return None

    def _commit(self, plan: Plan, agreed: Agreed, began: float) -> Procedure[None]:
        ledger, settings, before = self._ledger, self._ledger.settings, self._ledger.progress
        step, tokens = self._method.next_step(), sum(offer.tokens for offer in agreed.offers)
        members, assignment = tuple(state.replica for state in plan.busy), self._method.assignment(plan)
        progress = before.replace(
            step=step,
            lineage=voting.next_lineage(before, step, plan),
            tokens=before.tokens + tokens,
            batches_committed=before.batches_committed + len(plan.busy),
            guards=agreed.verdict.memory,
            skips=0,
            detour="",
            members=members,
            assignment=assignment.after(members, step - before.step, ledger.rules.size),
            pins=ledger.pins,
            checks=checking.after_step(ledger, plan, step),
            job_exit=self._exit_after(before.step, step),
        )
        alone = len(plan.in_group) == 1
        yield from serving.forward(ledger, plan, progress)
        fields = {
            "members": list(progress.members),
            **self._method.commit_fields(agreed.offers),
            "tokens": tokens,
            "total_tokens": progress.tokens,
            "lineage": progress.lineage,
            "parent": before.lineage,
            "generation": generation_number(ledger.generation),
            "seconds": ledger.now - began,
            "phases": self._phases,
        }
        if assignment.owners != tuple(range(assignment.configured)):
            fields["owners"] = list(assignment.owners)
        if spares := ledger.serving.ids_of_spares:
            fields["spares"] = list(spares)
        if (saved_at := ledger.saves.saved.time) != self._told_saved_at:
            self._told_saved_at = fields["saved_at"] = saved_at
        digest = self._digest_after(plan, progress)
        ledger.move_to(progress)
        ledger.view = ledger.view and ledger.view.known_to([state.incarnation for state in plan.in_group])
        ledger.digest, ledger.examines, ledger.healed, ledger.on_trial = None, digest == "beside", False, False
        self._work, self._phases = None, {"wait": 0.0}
        serving.withdraw(ledger)
        by_all = bool(digest) or crosses(before.step, step, settings.history.rank_interval)
        digests = yield Apply(progress, fields, digest, by_all, alone)
        if digest == "now":
            saving.note_digest(ledger, digests)
        yield from serving.serve_followers(ledger)
        for passenger in plan.passengers:
            if plan.followers[passenger.incarnation][0] == ledger.me:
                serving.record_served(ledger, passenger, 0.0)
        self._after_commit(agreed.offers, began)
        if ledger.me == next(state for state in plan.busy if state.location.folder == ledger.me.location.folder):
            yield from audit.look_for_successor(ledger)

    def _digest_after(self, plan: Plan, progress: Progress) -> Literal["", "now", "beside"]:
        """Says whether the state that a commit leads to is to be compared, and when its digest is taken."""
        ledger = self._ledger
        is_last = progress.step == ledger.settings.training.steps
        is_due = crosses(ledger.progress.step, progress.step, ledger.ft.digest_interval)
        if not (is_last or is_due or plan.passengers or any(state.healed for state in plan.busy)):
            return ""
        return "beside" if ledger.may_examine_beside and not (is_last or progress.job_exit) else "now"

    def _after_commit(self, offers: Sequence[Offer], began: float) -> None:
        ledger = self._ledger
        ledger.step_seconds.append(ledger.now - began)
        serving.note_step(ledger, len(offers), ledger.now - began)
        ledger.heals.commits += 1
        ledger.running = True
        seconds = {offer.measure.replica: offer.seconds for offer in offers}
        evicted = ledger.eviction.paced(seconds.pop(ledger.replica), list(seconds.values()), len(ledger.serving.spares))
        ledger.replica_exit = ledger.replica_exit or evicted


def trip_fields(step: int, trip: guards.Trip, verdict: guards.Verdict) -> dict[str, Any]:
    """Gives the fields of a `guard.tripped` event."""
    return {
        "step": step,
        "reason": trip.reason,
        "action": "warn" if trip.action == "warn" else verdict.action,
        "subject": trip.replica,
        "subject_rank": trip.origin.rank,
        "host": trip.origin.host,
        "device": trip.origin.device,
        "batches": trip.origin.batches,
        "quantity": trip.quantity,
        "value": trip.value,
        "threshold": trip.threshold,
        "message": verdict.reason,
    }
