"""Plays a replica's part in a cross-check: computes for it, notes how it ended, and carries out a ruling."""

import math
from collections.abc import Sequence
from dataclasses import replace

from titan_elastic.history import events
from titan_elastic.protocol import crosschecks, saving
from titan_elastic.protocol.crosschecks import who
from titan_elastic.protocol.effects import Compute, Procedure
from titan_elastic.protocol.eviction import evicted
from titan_elastic.protocol.evidence import Checks, Result
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.methods import Method
from titan_elastic.protocol.outside import ROSTER_SECONDS
from titan_elastic.protocol.plans import Check, Plan
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.requests import Failure, NoteRewind, ReadRoster, Stage
from titan_elastic.protocol.shares import Portion
from titan_elastic.protocol.waiting import ask, wait_for_peers

_NO_BATCH = "no batch"
_MOST_STEPS_TO_WAIT = 4


def take_in(ledger: Ledger, plan: Plan, present: Sequence[MemberState]) -> None:
    """Keeps the results that a round shows, and has this replica leave if they have shown it to be wrong."""
    if not ledger.me.checking:
        return
    differ = crosschecks.differ(results := crosschecks.results_in(present, ledger.basis))
    # Of results that agree, two show as much as all would. Those of a large job would not fit in every member state.
    ledger.results = tuple(each for n, each in enumerate(results) if differ or n < 2 or each.who == who(ledger.me))
    ledger.mismatch_since = min(ledger.mismatch_since, ledger.now) if differ else math.inf
    ruling = plan.check and plan.check.ruling
    culprits = [result.incarnation for result in ruling.culprits] if ruling else []
    culprits += [name for state in plan.holders for name in crosschecks.checking(state).evicted]
    if ledger.me.incarnation in culprits:
        message = f"A cross-check found that it ({ledger.devices} on {ledger.hosts}) computes wrong gradients"
        ledger.replica_exit = ledger.replica_exit or evicted(message)


def is_own_work(ledger: Ledger, plan: Plan, method: Method) -> bool:
    """Says whether this member's own work for the step is what the plan asks it to show."""
    assert plan.check
    is_asked = ledger.me in plan.check.checkers and plan.check.subject == ledger.replica
    return is_asked and _portion(plan, method) == method.checked_portion(plan, ledger.replica)


def compute_for_subject(ledger: Ledger, plan: Plan, method: Method) -> Procedure[None]:
    """Does the subject's work, if the plan asks this replica to, and it has the members' state."""
    if not (plan.check and ledger.me in plan.check.checkers and ledger.sound):
        return
    if ledger.basis != crosschecks.checking(plan.busy[0]).basis:
        return
    ledger.version += 1  # Any gradients that it kept are overwritten.
    answers = yield Compute(_portion(plan, method), False, ledger.seconds_left(), ledger.step_seed, check="other")
    why = next((answer for answer in answers if isinstance(answer, Exit)), None)
    if why and why.outcome not in ("finished", "fatal"):
        ledger.replica_exit = ledger.replica_exit or why
    elif why and why.outcome == "fatal":  # As if the batch were its own. That is no fault of its arithmetic.
        ledger.job_exit = why
    elif why:  # The subject says whether the job ends with its data.
        note_result(ledger, plan, method, _NO_BATCH)
    elif offer := (yield from method.unless_unsound(answers[0].offer)):
        note_result(ledger, plan, method, offer.digest)


def note_result(ledger: Ledger, plan: Plan, method: Method, digest: str) -> None:
    assert plan.check
    me, is_replay = ledger.me, any(result.who == who(ledger.me) for result in plan.check.results)
    task = ledger.basis, plan.check.subject, _portion(plan, method)
    ledger.results += (Result(*task, me.replica, me.incarnation, ledger.hosts, ledger.devices, digest, is_replay),)


def wait_for_checkers(ledger: Ledger, plan: Plan, began: float) -> Procedure[None]:
    """Gives the checkers among the members the time for their work. The next round's deadline covers only the rest."""
    assert plan.check
    ledger.stage, ledger.check_rounds = Stage.DONE, ledger.check_rounds + 1
    seconds = max(ledger.now - began, ledger.usual_step_seconds)
    others = [state for state in plan.check.checkers if state in plan.busy and state != ledger.me]
    if seconds > ledger.peer_timeout / 4:
        yield from wait_for_peers(ledger, others, lambda: ledger.now >= began + _MOST_STEPS_TO_WAIT * seconds)


def after_step(ledger: Ledger, plan: Plan, step: int) -> Checks:
    """Gives what the state keeps of the checks after a commit, and records how one in that step went."""
    if not (interval := ledger.settings.guards.cross_check_interval):
        return Checks()
    check, checks, members = plan.check, ledger.progress.checks, {who(state) for state in plan.busy}
    agreed = {result.who for result in check.results if result.digest != _NO_BATCH} if check else set()
    if check and (agreed or not check.results) and ledger.me == plan.busy[0]:
        _record_check(ledger, check, step)
    if check and agreed and crosschecks.checking(ledger.me).is_due:
        checks = checks.model_copy(update={"last_subject": check.subject})
    turn = interval * max(len(checks.marks), len(members))
    return checks.after_step(step, members, agreed, ledger.ft.absence_steps + turn)


def carry_out_ruling(ledger: Ledger, plan: Plan, present: Sequence[MemberState]) -> Procedure[None]:
    """Puts a ruling into the state, so that the rollback or the stop follows whoever dies next."""
    assert plan.check and plan.check.ruling
    ruling = plan.check.ruling
    before, step, culprits = ledger.progress, ledger.progress.step + 1, ruling.culprits
    suspects = [result.who for result in ruling.suspects]
    checks = before.checks.without(suspects, [who(state) for state in present], (each.incarnation for each in culprits))
    shown = [
        {key: getattr(each, key) for key in ("replica", "host", "device", "digest")} for each in plan.check.results
    ]
    fields = {"step": step, "lineage": before.lineage, "decided_by": ruling.decided_by, "back_to": checks.back_to}
    ledger.record(events.CROSS_CHECK_FAILED, 0, subject=plan.check.subject, results=shown, **fields)
    for each in culprits:
        ledger.record(events.REPLICA_CORRUPT, 0, subject=each.replica, host=each.host, device=each.device, **fields)
    ledger.move_to(
        before.replace(
            checks=checks,
            skips=before.skips + 1,
            detour=fingerprint(before.detour, plan.check.results),
            wants_rollback=checks.owes_a_rollback,
            job_exit=_undecided(step, ruling.suspects) if ruling.stops_the_job else None,
        )
    )
    ledger.adopt()
    if ledger.replica_exit:  # It would otherwise train on until its save is whole.
        yield from saving.drain(ledger)


def note_rollback(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Has a replica that leaves with a condemned state condemn its own directory's checkpoints too."""
    me, directories = ledger.me, {state.location.directory for state in plan.holders}
    if ledger.progress.checks.owes_a_rollback and _has_gone_back(plan, me) and me.location.directory not in directories:
        yield from ask(ledger, NoteRewind(plan.holders[0].rewind), ROSTER_SECONDS)


def exit_at_the_deadline(ledger: Ledger, why: Exit) -> Procedure[Exit]:
    """Makes it fatal to give up waiting with a ruling that nobody has carried out.

    Any other exit calls for a relaunch, which would go on from a condemned checkpoint and know nothing of the ruling.
    """
    own = ledger.progress
    if (step := own.checks.back_to) is None or why.reason not in ("no_quorum", "storage_unavailable"):
        return why
    job_exit = ledger.job_exit or own.job_exit
    if not (job_exit and job_exit.outcome == "fatal"):
        entries = yield from ask(ledger, ReadRoster(), ROSTER_SECONDS)
        if not isinstance(entries, Failure) and any(entry.era > own.era for entry in entries):
            return why
        job_exit = Exit(outcome="fatal", reason="corrupt", message=f"The cross-check of step {own.step + 1} failed")
    message = (
        f"{job_exit.message}. This replica could not go back: {why.message}. "
        f"If no replica went back, set checkpoint.load_step to {step} or less"
    )
    return replace(job_exit, message=message)


def _has_gone_back(plan: Plan, me: MemberState) -> bool:
    return any(state.era > me.era for state in plan.holders)


def _portion(plan: Plan, method: Method) -> Portion:
    assert plan.check
    return plan.check.results[0].portion if plan.check.results else method.checked_portion(plan, plan.check.subject)


def _record_check(ledger: Ledger, check: Check, step: int) -> None:
    if check.results:
        replicas = sorted({result.replica for result in check.results})
        fields = {"step": step, "lineage": ledger.progress.lineage, "subject": check.subject, "replicas": replicas}
        ledger.record(events.CROSS_CHECK_PASSED, 0, **fields)
    elif not ledger.has_told_of_no_check:
        message = f"Step {step} has no cross-check, nor will later ones until a second replica has the job's state"
        ledger.record(events.RUN_WARNING, message=message)
    ledger.has_told_of_no_check = not check.results


def _undecided(step: int, suspects: Sequence[Result]) -> Exit:
    names = " and ".join(f"replica {each.replica} ({each.device} on {each.host})" for each in suspects)
    message = (
        f"In the cross-check of step {step}, {names} computed different gradients from the same state and batch, and "
        "neither another replica nor a replay could tell which is wrong. Their unchecked work is given up. "
        "Test those hosts, or launch the job again with one more replica, which will decide"
    )
    return Exit(outcome="fatal", reason="corrupt", message=message)
