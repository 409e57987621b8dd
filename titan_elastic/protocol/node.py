"""The state machine of one replica. Rank 0 runs it, and every rank carries out what it asks for.

    notices, effect = node.handle(reports, now)

A node takes part in rounds: it shows its state, gets a plan, and plays its role in that. The real runtime and the
simulator drive this same code.
"""

import math
from collections.abc import Sequence
from typing import NoReturn

from titan_elastic.history import events
from titan_elastic.protocol import (
    admissions,
    audit,
    checking,
    copies,
    crosschecks,
    following,
    healing,
    inventory,
    pieces,
    quorum,
    saving,
    serving,
    spares,
    steering,
    voting,
    waiting,
)
from titan_elastic.protocol.commands import Commands
from titan_elastic.protocol.effects import (
    Effect,
    End,
    LeaveLighthouse,
    MarkFinished,
    Notice,
    Procedure,
    Report,
    Strike,
)
from titan_elastic.protocol.exact import Exact
from titan_elastic.protocol.exits import Objection, Stop, refusal
from titan_elastic.protocol.ledger import Ledger, Setup
from titan_elastic.protocol.members import UNSOUND, MemberState, admit
from titan_elastic.protocol.methods import Method, SemiSynchronous, Synchronous
from titan_elastic.protocol.plans import Plan, Role, plan_round
from titan_elastic.protocol.requests import Presence, Stage
from titan_elastic.protocol.stepping import Stepper
from titan_elastic.protocol.views import view_after
from titan_elastic.protocol.waiting import NoQuorum

_LONG_AUDIT_SECONDS = 30.0
_OTHERS_STORAGE_SECONDS = 10.0
"""How long a replica that has to stop waits for another's storage, where it can do without."""
_REJECTIONS_TO_PAUSE = 2


class Node:
    def __init__(self, setup: Setup, now: float) -> None:
        self._ledger = Ledger(setup, now)
        self._method = _method_of(self._ledger)
        self._stepper = Stepper(self._ledger, self._method)
        self._procedure = self._run()
        self._started = False
        self.plan: Plan | None = None
        """The latest, for whoever watches."""

    def handle(self, reports: list[Report], now: float) -> tuple[list[Notice], Effect]:
        """Takes each rank's report on the last effect, and gives the next. `now` is in seconds of a monotonic clock."""
        self._ledger.absorb(reports, now)
        effect = self._procedure.send([report.answer for report in reports]) if self._started else next(self._procedure)
        self._started = True
        notices = self._ledger.notices.copy()
        self._ledger.notices.clear()
        return notices, effect

    def presence(self) -> Presence:
        return self._ledger.presence()

    def commands(self) -> Commands | None:
        """Gives the operator's commands that hold, or None before its first round. Any thread may call it."""
        return self._ledger.commands if self._ledger.steering.heard else None

    def _run(self) -> Procedure[None]:
        ledger = self._ledger
        try:
            yield from self._train()
        except Stop as stop:
            why, job_over = stop.why, stop.job_over
        ledger.stage = Stage.DONE
        ledger.notices.append(LeaveLighthouse())
        orderly = why.is_orderly or why.reason == "data_unavailable"
        if (
            orderly
            and not ledger.heals.stands_by
            and saving.saves_at(ledger, why)
            and ledger.progress.step
            and self._may_save_own()
        ):
            yield from pieces.abandon(ledger)
            yield from saving.save_own(ledger, final=True, last=saving.is_last(ledger, why))
        yield End(why, job_over)

    def _train(self) -> Procedure[NoReturn]:
        """Ends by raising Stop."""
        ledger = self._ledger
        if ledger.ft.enable:
            yield from inventory.take_inventory(ledger)
        try:
            while True:
                began = ledger.now
                if ledger.rejections < _REJECTIONS_TO_PAUSE:
                    waiting.made_progress(ledger)
                else:
                    yield from waiting.pause(ledger, f"the step is rejected again and again: {ledger.last_rejection}")
                while not (plan := (yield from self._round())):
                    pass
                yield from self._stepper.take_step(plan, ledger.now - began)
        except NoQuorum as error:
            why = error.why
        ledger.notices.append(LeaveLighthouse())
        serving.stop(ledger)
        why = yield from checking.exit_at_the_deadline(ledger, why)
        yield from pieces.abandon(ledger)
        if not (yield from spares.has_living_members(ledger)):
            spares.step_forward(ledger)
            yield from saving.save_alone(ledger, why)
        raise Stop(why)

    def _round(self) -> Procedure[Plan | None]:
        """Takes part in one round. Gives its plan if this replica is to train."""
        ledger = self._ledger
        asked_at = ledger.now
        states = yield from quorum.exchange_states(ledger)
        ledger.stage = Stage.WORKING
        me = ledger.me = next(state for state in states if state.incarnation == ledger.setup.incarnation)
        present, objections = admit(states)
        if not self._is_admitted(objections.get(me.incarnation)):
            ledger.view = None
            return None
        admissions.defend_secret(ledger, objections)
        steering.take_in(ledger, present)
        plan = crosschecks.with_check(plan_round(present, ledger.quorum, ledger.rules), present)
        plan = crosschecks.with_wait_for_a_third(plan, present, ledger.quorum, ledger.rules)
        plan = self.plan = steering.decide(ledger, present, plan)
        if ledger.ft.enable:
            self._take_view(plan, present, asked_at)
        self._learn(plan, present)
        role = plan.role_of(me)
        ledger.is_spare = role == "spare"
        if me in plan.holders or role in ("audit", "rollback", "digest"):
            yield from pieces.abandon(ledger)
            if role != "leave":
                spares.step_forward(ledger)
        if role in ("audit", "rollback") or not ledger.serving.followers:
            serving.withdraw(ledger)
        if role == "train":
            return plan
        if role == "leave":
            yield from checking.note_rollback(ledger, plan)
            self._leave(plan)
        if role in ("digest", "save", "drain", "stand_by") and me in plan.holders:
            yield from serving.serve_followers(ledger)
        began = ledger.now
        blocked_by = yield from self._play(role, plan, present)
        ledger.stage = Stage.DONE
        if role in ("follow", "passenger", "spare"):
            waiting.made_progress(ledger)
            return None
        yield from self._wait_for_the_busy(plan)
        if role == "serve":
            healer = next(state for state in plan.busy if plan.donors[state.incarnation] == me)
            serving.record_served(ledger, healer, ledger.now - began)
        if plan.action == "paused":
            yield from steering.stay_paused(ledger)
            if me in plan.holders:
                yield from audit.look_for_successor(ledger)
        if plan.cause == "too_few" and me in plan.holders:
            yield from audit.make_way_for_another_launch(ledger, present)
        if ledger.inventory:
            yield from inventory.keep_fresh(ledger, plan, present)
        yield from self._keep_deadline(plan, blocked_by, ledger.now - began)
        return None

    def _is_admitted(self, objection: Objection | None) -> bool:
        """It takes two rounds to be refused: a state in one round may be the last word of a process that has died."""
        ledger = self._ledger
        if objection and ledger.objected:
            why = refusal(ledger.replica, objection)
            if objection.kind in ("other_job", "secret", "secret_or_job") and ledger.has_state:
                raise NoQuorum(why)  # Nobody else has this state, so it is saved.
            if not ledger.has_state:
                ledger.notices.append(Strike(None))
            raise Stop(why)
        ledger.objected = objection is not None
        if not objection and ledger.admitted_at is None:
            ledger.admitted_at = ledger.now
        return not objection

    def _take_view(self, plan: Plan, present: Sequence[MemberState], asked_at: float) -> None:
        ledger = self._ledger
        view = view_after(plan, present, ledger.rules.stride, asked_at)
        if view and ledger.view and ledger.is_in_view and ledger.met_directly:
            view = view.replacing(ledger.view, present, ledger.died_in_group | {s.incarnation for s in plan.leavers})
        if not view:
            ledger.give_up_view()
        ledger.view = view
        ledger.died_in_group.intersection_update(view.incarnations if view else ())

    def _learn(self, plan: Plan, present: Sequence[MemberState]) -> None:
        ledger, me, waits = self._ledger, self._ledger.me, self._ledger.waits
        # A job gets its id with its first step. Until then it has nothing to defend against one that has trained.
        new_id = plan.busy[0].location.folder if plan.action == "train" else ""
        ledger.join_job(max(state.job for state in present) or new_id)
        inventory.remember(ledger, present)
        ledger.hearsay.saw_founding |= plan.action == "audit" and not plan.holders
        if plan.cause not in ("start", "unread"):
            waits.impatient_at = -math.inf  # The wait for the whole group happens once.
        if plan.deviants:
            evicted = ledger.eviction.diverged(plan, me)
            ledger.replica_exit = ledger.replica_exit or evicted
        if me in plan.deviants:  # It stays so even if the others die.
            ledger.disputed = plan.cause == "disputed" or not plan.holders
            ledger.digest = ledger.digest if ledger.disputed else UNSOUND
        if me in plan.holders or (plan.holders and me in plan.surplus):
            self._learn_from_holders(plan)
        elif plan.holders:
            ledger.audited = None  # Should its state be the best that is left, it is not the one that was audited.
            audit.forget_failed_rollback(ledger)
        if plan.action == "train":
            ledger.last_view, ledger.led_quorums, waits.watched = None, (), {}
            ledger.audited = ledger.audited if me in plan.busy else None
        if plan.holders:  # Before the first commit, no state has any pins, and the founder's count.
            ledger.pin(max(plan.holders, key=lambda state: (state.has_state, state.generation)).pins)
        voting.leave_the_absent(ledger, present)
        checking.take_in(ledger, plan, present)
        serving.note_followers(ledger, plan, present)
        healing.note_place(ledger, plan)
        ledger.links.saw(present, ledger.now)
        ledger.membership.observe(me, present, plan)

    def _learn_from_holders(self, plan: Plan) -> None:
        ledger, generation = self._ledger, max(state.generation for state in plan.holders)
        ledger.disputed = False
        if plan.audited:
            ledger.audited, ledger.audit_waits = ledger.quorum, False
        # Initial weights become the job's state only once an audit has found nothing better.
        if generation > ledger.generation if ledger.has_state else plan.audited:
            ledger.rewind = max(plan.holders, key=lambda state: state.generation).rewind
            ledger.generation = generation
            ledger.adopt()
            inventory.clear_own_entries(ledger, plan.holders)
        ledger.learn_of(copies.saved_for(ledger.me, plan.saved))

    def _leave(self, plan: Plan) -> NoReturn:
        ledger, me = self._ledger, self._ledger.me
        if not plan.exit:
            assert me.replica_exit
            was_last = plan.cause == "all_left" and not plan.deviants and me.replica_exit.reason != "refused"
            raise Stop(me.replica_exit, job_over=was_last)
        if plan.exit.outcome == "finished":
            ledger.notices.append(MarkFinished(plan.holders[0].step))
            if plan.exit.reason == "data_exhausted" and me in plan.holders:
                group = Plan("train", busy=plan.holders).group
                ledger.record(events.STATE_COMPARED, lineage=me.lineage, digest=me.digest, group=group)
        raise Stop(plan.exit, job_over=True)

    def _play(self, role: Role, plan: Plan, present: Sequence[MemberState]) -> Procedure[str | None]:
        """Carries out a role. Gives the reason why an audit or a rollback has to wait, if it has to."""
        ledger = self._ledger
        if plan.action == "save" and ledger.me in plan.holders and self._may_save_own():
            yield from saving.save_own(ledger, final=False, last=plan.last)
        match role:
            case "audit":
                return (yield from audit.audit(ledger, present))
            case "rollback":
                return (yield from audit.roll_back(ledger, present, plan.cause))
            case "judge":
                yield from checking.carry_out_ruling(ledger, plan, present)
            case "digest":
                yield from saving.take_digest(ledger)
            case "save":
                yield from saving.save(ledger, final=plan.final, last=plan.last)
            case "drain":
                yield from saving.drain(ledger)
            case "catch_up":
                yield from healing.heal_with_a_pause(ledger, plan)
            case "serve":
                yield from serving.serve(ledger)
            case "follow":
                yield from following.follow(ledger, plan, self._method)
            case "spare":
                yield from spares.keep_current(ledger, plan, self._method)
                yield from checking.compute_for_subject(ledger, plan, self._method)
            case "passenger":
                yield from following.join_as_passenger(ledger, plan, self._method)
        return None

    def _may_save_own(self) -> bool:
        ledger = self._ledger
        return self._method.has_own_state and ledger.sound and ledger.fenced_by <= ledger.generation

    def _wait_for_the_busy(self, plan: Plan) -> Procedure[None]:
        ledger, heals = self._ledger, plan.action == "heal"
        if plan.action == "train":
            return
        deadline = ledger.now + (
            ledger.ft.heal_timeout_seconds if heals else ledger.settings.checkpoint.timeout_seconds
        )
        others = [state for state in plan.busy if state != ledger.me and state.incarnation not in ledger.me.cut_from]

        has_its_copy = plan.final and ledger.saves.saved.step >= ledger.progress.step
        may_hang = has_its_copy or (plan.action == "audit" and plan.busy[0].blind_audits)
        stop_at = ledger.now if heals else ledger.now + _OTHERS_STORAGE_SECONDS if may_hang else math.inf

        def gives_up() -> bool:
            ledger.check_time_limit()
            return ledger.now >= (min(deadline, stop_at) if ledger.replica_exit else deadline)

        began = ledger.now
        if (yield from waiting.wait_for_peers(ledger, others, gives_up)):
            ledger.waits.failed_wait_began = began

    def _reason_to_wait(self, plan: Plan) -> str:
        """Names the missing members where the group's size is not known, so that the plan could not."""
        ledger = self._ledger
        gone = set(ledger.progress.members) - {state.replica for state in plan.holders}
        if plan.cause == "too_few" and gone and not ledger.rules.size.most:
            return f"{plan.message} (the last step also had {', '.join(map(str, sorted(gone)))})"
        return plan.message

    def _keep_deadline(self, plan: Plan, blocked_by: str | None, seconds: float) -> Procedure[None]:
        """Counts a round as progress, or as part of a wait. Raises NoQuorum."""
        ledger = self._ledger
        if plan.cause == "start":
            ledger.waits.since = max(ledger.waits.since, ledger.now - ledger.ft.quorum_timeout_seconds / 2)
        if plan.cause == "unread":
            yield from waiting.pause_for_storage(ledger, plan.message)
        elif plan.action == "wait" or blocked_by:
            yield from waiting.pause(ledger, blocked_by or self._reason_to_wait(plan))
        elif plan.action == "train" and (reason := healing.reason_to_sit_out(ledger, plan)):
            if reason != ledger.waits.told:
                yield from waiting.still_waiting(ledger, reason)
            yield from waiting.check_deadline(ledger, reason)
        elif plan.action in ("audit", "rollback") and ledger.me not in plan.busy and _was_idle(plan.busy[0], seconds):
            yield from waiting.check_deadline(ledger, f"replica {plan.busy[0].replica} waits for newer state elsewhere")
        elif not (plan.action == "audit" and ledger.me.has_state and seconds < _LONG_AUDIT_SECONDS):
            waiting.made_progress(ledger)


def _method_of(ledger: Ledger) -> Method:
    if ledger.ft.semi_sync_method:
        return SemiSynchronous(ledger)
    return Exact(ledger) if ledger.rules.size.exact else Synchronous(ledger)


def _was_idle(auditor: MemberState, seconds: float) -> bool:
    """Says whether an audit may have found only a reason to wait. A long one loaded a checkpoint, or storage hung."""
    return seconds < _LONG_AUDIT_SECONDS or auditor.blind_audits > 0
