"""Before a quorum trains or goes back to a checkpoint, one replica makes sure that no better state is to be had.

torchft takes the highest step in a quorum for the truth, however low that is, and two quorums need not overlap.
"""

from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.protocol import restoring, steering
from titan_elastic.protocol.effects import MarkFinished, Procedure, Strike
from titan_elastic.protocol.exits import Exit, Stop, diverged
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.outside import ROSTER_SECONDS, Findings, is_far_ahead, look_outside, stop_if_finished
from titan_elastic.protocol.plans import Cause
from titan_elastic.protocol.progress import Progress, fingerprint, next_generation
from titan_elastic.protocol.requests import (
    ClaimGeneration,
    Failure,
    Peer,
    ReadRoster,
)
from titan_elastic.protocol.restoring import OutOfReach, Restored
from titan_elastic.protocol.stored import RosterEntry
from titan_elastic.protocol.waiting import NoQuorum, ask, look_at, pause_for_storage, wait

_LOOK_EVERY_SECONDS, _GLANCE_SECONDS = 10.0, 0.02


def audit(ledger: Ledger, present: Sequence[MemberState]) -> Procedure[str | None]:
    """Brings the state up to the newest that there is, or gives the reason to wait."""
    reason = yield from _unless_out_of_reach(ledger, _audit(ledger, present))
    ledger.audit_waits = reason is not None
    return reason


def _unless_out_of_reach(ledger: Ledger, work: Procedure[str | None]) -> Procedure[str | None]:
    """Makes an outage of the checkpoints a reason to wait where there is state to lose. Another may try then."""
    generation = ledger.generation
    try:
        return (yield from work)
    except OutOfReach as outage:
        if (step := ledger.progress.checks.back_to) is not None:
            advice = "If no replica is left to go back, set checkpoint.load_step"
            outage = OutOfReach(f"{outage}. A cross-check has condemned those after step {step}. {advice}")
        if not _has_something_to_lose(ledger):
            raise Stop(outage.why) from None
        ledger.generation = generation  # The next attempt has to find the same need for a new one.
        ledger.blind_audits += 1
        return f"the checkpoints cannot be reached: {outage}"


def _has_something_to_lose(ledger: Ledger) -> bool:
    """A condemned state holds the ruling, without which the job would go on from a checkpoint with wrong work in it."""
    if ledger.progress.checks.owes_a_rollback:
        return not ledger.replica_exit
    return ledger.has_state and ledger.digest != UNSOUND and not ledger.progress.wants_rollback


def _audit(ledger: Ledger, present: Sequence[MemberState]) -> Procedure[str | None]:
    findings = yield from look_outside(ledger, present)
    if isinstance(findings, str):
        return findings
    if findings.may_have_missed and (yield from steering.read_stored(ledger)):
        return None
    own, version, founding = ledger.progress, ledger.version, not ledger.has_state
    ahead, newest, saved = findings.ahead, findings.generation, findings.saved
    stale = newest > ledger.generation or any(is_far_ahead(ledger, entry) for entry in ahead)
    stale |= saved > own.step + ledger.rules.stride
    stale |= ledger.on_trial and (
        bool(ahead) or saved > own.step
    )  # The last members may have saved what a spare lacks.
    restored, stored = Restored(), None
    if ledger.rules.interval is not None and (founding or stale):
        stored = yield from restoring.survey(ledger)
        ledger.join_job(stored.job or (ledger.location.folder if stored.found else ""))
        # The claim comes first: whoever wakes now can save nothing more, so the choice of a checkpoint stays right.
        yield from _begin_generation(ledger, max(newest, stored.generation))
        stored = yield from restoring.survey(ledger)
        if founding:
            newest_era = max((entry.era for entry in ahead), default=0)
            if not (founded := (yield from restoring.found_job(ledger, stored, present, newest_era))):
                return None
            restored = founded
        else:
            restored = yield from restoring.catch_up(ledger, stored)
        if ledger.digest == UNSOUND:  # A load broke off half way.
            return None
        ahead = yield from _with_newer_entries(ledger, ahead, present)
    elif founding or stale:
        restoring.require_initial_weights(ledger)
        yield from _begin_generation(ledger, newest)
    elif findings.majority_may_wake:
        yield from _begin_generation(ledger, newest)
    while founding and (failure := (yield from stop_if_finished(ledger, needed=True))):  # By another launch, meanwhile.
        yield from pause_for_storage(ledger, f"nobody knows whether the run has ended: {failure.message}")
    if not founding and any(is_far_ahead(ledger, entry) for entry in ahead):
        yield from stop_if_finished(ledger, needed=False)  # They may have gone because they finished.
    _record_loss(ledger, None if founding else own, restored, ahead)
    ledger.adopt()
    ledger.notices.extend(Strike(entry) for entry in ahead)
    if founding:
        ledger.notices.append(MarkFinished(None))
    if stored:
        yield from restoring.tidy(ledger, stored, leftovers=founding)
    if ledger.version != version:
        yield from restoring.restore_own(ledger)
    ledger.audited = ledger.quorum
    return None


def _record_loss(ledger: Ledger, before: Progress | None, restored: Restored, ahead: Sequence[RosterEntry]) -> None:
    """Tells of the steps that an audit gives up. `before` is the state that this replica had, if any."""
    lost, step = max([restored.passed_over, *(entry.step for entry in ahead)]), ledger.progress.step
    orphan = before and lost <= before.step + ledger.rules.stride
    why = {"cause": "rewind" if restored.rewound else "orphan" if orphan else "failure"}
    if before and _finished_a_rollback(ledger, before, ahead):
        cause = _cause_of_rollback(before, by_guard=before.wants_rollback)
        lost, why = max(lost, before.step), {"cause": cause, "lineage": before.lineage}
    if lost > step:
        ledger.record(events.RUN_ROLLED_BACK, 0, step=step, from_step=lost, steps=lost - step, **why)


def _cause_of_rollback(given_up: Progress, *, by_guard: bool) -> str:
    return "corrupt" if given_up.checks.owes_a_rollback else "guard" if by_guard else "diverged"


def _finished_a_rollback(ledger: Ledger, before: Progress, ahead: Sequence[RosterEntry]) -> bool:
    """Says whether this replica went back in place of one that noted a rollback, and died before it could record that.

    Whoever has recorded one enters the roster with the new era.
    """
    own = ledger.progress
    return before.era < own.era and own.step == ledger.rewind.step and all(entry.era < own.era for entry in ahead)


def look_for_successor(ledger: Ledger) -> Procedure[None]:
    """Reads the roster now and then, with no wait for it, and calls for an audit if it shows a newer generation.

    A job that was frozen whole wakes to the quorum that it had, though it may have been launched again since.
    """
    waits = ledger.waits
    if ledger.now < waits.roster_due:
        return
    request = waits.roster_request or ReadRoster()
    reply = yield from wait(ledger, request, 0.0 if waits.roster_request else _GLANCE_SECONDS)
    waits.roster_request = None if reply else request
    if reply:
        waits.roster_due = ledger.now + _LOOK_EVERY_SECONDS
        if not isinstance(reply.result, Failure):
            ledger.fenced_by = max([ledger.fenced_by, *(entry.generation for entry in reply.result)])


def make_way_for_another_launch(ledger: Ledger, present: Sequence[MemberState]) -> Procedure[None]:
    """Ends the wait of a quorum that is too small, if the job's other replicas are at another lighthouse.

    They wait for this state, and can get it only from a checkpoint. Raises NoQuorum.
    """
    waits = ledger.waits
    if ledger.now < max(waits.roster_due, waits.since + ledger.ft.start_timeout_seconds):
        return
    waits.roster_due = ledger.now + _LOOK_EVERY_SECONDS
    entries = yield from ask(ledger, ReadRoster(), ROSTER_SECONDS)
    if isinstance(entries, Failure) or ledger.rules.interval is None:
        return
    here = {state.incarnation for state in present}
    others = [each for each in entries if each.lighthouse != ledger.setup.lighthouse and each.incarnation not in here]
    seen = yield from look_at(ledger, [Peer(entry.incarnation, entry.address) for entry in others])
    if entry := next((entry for entry, presence in zip(others, seen, strict=True) if presence), None):
        message = f"Too few replicas are here, and replica {entry.replica} waits at the lighthouse {entry.lighthouse}"
        raise NoQuorum(Exit(outcome="failed", reason="no_quorum", message=message))


def roll_back(ledger: Ledger, present: Sequence[MemberState], cause: Cause) -> Procedure[str | None]:
    """Goes back to a checkpoint, or gives the reason to wait.

    After a guard the data goes on, past the batches since the checkpoint. After a divergence or a failed cross-check
    they are trained again.
    """
    return (yield from _unless_out_of_reach(ledger, _roll_back(ledger, present, cause)))


def _roll_back(ledger: Ledger, present: Sequence[MemberState], cause: Cause) -> Procedure[str | None]:
    before, findings = ledger.progress, Findings([], ledger.generation)
    is_corrupt = before.checks.owes_a_rollback
    skips_data = cause == "guard" and not is_corrupt
    kept = {"rollbacks", "rolled_back_from", *(["outliers_in_a_row"] if skips_data else [])}
    counts = before.guards.model_dump(include=kept)
    if cause != "guard":
        if isinstance(looked := (yield from look_outside(ledger, present)), str):
            return looked
        if looked.may_have_missed and (yield from steering.read_stored(ledger)):
            return None
        findings = looked
        counts["rollbacks"] += 1
        counts["rolled_back_from"] = max(counts["rolled_back_from"], before.step + 1)
        if why := _reason_to_end(ledger, counts):
            ledger.job_exit = why
            return None
    stored = yield from restoring.survey(ledger)
    if cause == "guard" and stored.generation > ledger.generation:
        ledger.fenced_by = stored.generation
        return None
    # Weights that are not finite say nothing against other copies of that state, and an old dispute nothing against
    # the steps that others have taken since. If such a copy turns up, it must win.
    new_era = is_corrupt or (cause != "unsound" and not any(is_far_ahead(ledger, each) for each in findings.ahead))
    yield from _begin_generation(ledger, max(findings.generation, stored.generation))
    if not (yield from restoring.go_back(ledger, stored, new_era=new_era, keep_data=skips_data)):
        if (newest := (yield from restoring.survey(ledger)).generation) > ledger.generation:
            ledger.fenced_by = newest  # The job went on while this replica was frozen, and pruned what it had listed.
        else:
            _do_without_checkpoint(ledger, cause)
        return None
    step, lost = ledger.progress.step, max([before.step, *(entry.step for entry in findings.ahead)])
    checks = before.checks.back_at(step, ledger.progress.checks) if step <= before.step else ledger.progress.checks
    changes = {"checks": checks, "job_exit": before.job_exit if is_corrupt else None}
    ledger.move_to(ledger.progress.replace(guards=ledger.progress.guards.model_copy(update=counts), **changes))
    fields = {"from_step": max(lost, step), "steps": max(lost - step, 0), "lineage": before.lineage}
    reason = _cause_of_rollback(before, by_guard=cause == "guard")
    ledger.record(events.RUN_ROLLED_BACK, 0, step=step, **fields, cause=reason)
    ledger.adopt()
    ledger.notices.extend(Strike(entry) for entry in [*findings.ahead, *(yield from _entries_of(ledger, present))])
    yield from restoring.tidy(ledger, stored, leftovers=False)
    yield from restoring.restore_own(ledger)
    ledger.audited = ledger.quorum
    return None


def forget_failed_rollback(ledger: Ledger) -> None:
    """Withdraws this replica's call to end the job, once another has found the checkpoint that it lacked."""
    if ledger.job_exit and ledger.job_exit.reason == "diverged":
        ledger.job_exit = None


def _with_newer_entries(
    ledger: Ledger, ahead: list[RosterEntry], present: Sequence[MemberState]
) -> Procedure[list[RosterEntry]]:
    """Reads the roster again: a process that was silent may have woken and trained while a checkpoint was loaded."""
    entries = yield from ask(ledger, ReadRoster(), ROSTER_SECONDS)
    if isinstance(entries, Failure):
        return ahead
    here, own = {state.incarnation for state in present}, (ledger.progress.era, ledger.progress.step)
    newer = [entry for entry in entries if entry.incarnation not in here and (entry.era, entry.step) > own]
    ledger.fenced_by = max([ledger.fenced_by, *(entry.generation for entry in entries)])
    latest = {entry.incarnation: entry for entry in [*ahead, *newer]}
    return [entry for entry in latest.values() if entry.generation < ledger.generation]


def _entries_of(ledger: Ledger, present: Sequence[MemberState]) -> Procedure[list[RosterEntry]]:
    """Gives the entries of the others in this quorum. What they held is accounted for, and each heal enters anew."""
    entries = yield from ask(ledger, ReadRoster(), ROSTER_SECONDS)
    here = {state.incarnation for state in present if state.has_state}
    return [] if isinstance(entries, Failure) else [entry for entry in entries if entry.incarnation in here]


def _reason_to_end(ledger: Ledger, counts: dict[str, int]) -> Exit | None:
    if ledger.rules.interval is None:
        return diverged(ledger.progress.step)
    if counts["rollbacks"] >= (limit := ledger.settings.resilience.max_identical_failures):
        message = (
            f"The state diverged, or was not finite, {limit} times with no progress past step "
            f"{counts['rolled_back_from'] - 1} (resilience.max_identical_failures)"
        )
        return Exit(outcome="fatal", reason="diverged", message=message)
    return None


def _do_without_checkpoint(ledger: Ledger, cause: Cause) -> None:
    own = ledger.progress
    if (step := own.checks.back_to) is not None:
        message = (
            f"A cross-check failed, so no state after step {step} can be trusted, and no checkpoint from before that "
            "loads. A plain relaunch would go on from a later one. Set checkpoint.load_step to one that you trust, "
            "or to 0 to begin again"
        )
        named = f"{own.job_exit.message}. " if own.job_exit else ""
        ledger.job_exit = Exit(outcome="fatal", reason="diverged", message=named + message)
    elif cause != "guard":
        ledger.job_exit = diverged(own.step)
    elif ledger.digest != UNSOUND:
        ledger.record(events.RUN_WARNING, message="There is no checkpoint to roll back to, so it is a skip")
        ledger.move_to(own.replace(wants_rollback=False, skips=own.skips + 1, detour=fingerprint(own.detour)))
        ledger.adopt()


def _begin_generation(ledger: Ledger, newest: str) -> Procedure[None]:
    """Fences whoever still trains from before. If storage refuses the claim now, the first save makes it."""
    ledger.generation = next_generation(max(newest, ledger.generation), ledger.setup.incarnation)
    if ledger.rules.interval is not None:
        yield from ask(ledger, ClaimGeneration(ledger.generation, ledger.job), ROSTER_SECONDS)
