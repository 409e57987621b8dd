"""Examines the state and saves it: when a plan says so, or alone on the way out."""

from titan_elastic.config.resolve import retry_timeout
from titan_elastic.protocol import saves
from titan_elastic.protocol.effects import Digest, Drain, MarkFinished, Procedure, Save, SaveOwn
from titan_elastic.protocol.exits import FINISHED, Exit, Stop, backoff, diverged, is_already_finished, save_failed
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.waiting import finished_at, sleep

_FAILURES_TO_TAKE_OVER = 3


def take_digest(ledger: Ledger) -> Procedure[None]:
    note_digest(ledger, (yield Digest()))


def note_digest(ledger: Ledger, of_ranks: list[str | None]) -> None:
    ledger.digest = digest_of_replica(of_ranks)


def digest_of_replica(of_ranks: list[str | None]) -> str:
    return fingerprint(of_ranks) if all(of_ranks) else UNSOUND


def drain(ledger: Ledger) -> Procedure[None]:
    if ledger.saves.in_flight:
        yield Drain()


def save(ledger: Ledger, *, final: bool, last: bool, alone: bool = False, staged: bool = False) -> Procedure[None]:
    """Makes one attempt at a checkpoint, if one is still owed. `final` waits until it is whole."""
    known, settings = ledger.saves, ledger.settings.checkpoint
    yield from drain(ledger)
    if not saves.is_owed(ledger.progress.step, known.saved, exports=last):
        return
    if final and known.final_since is not None:
        yield from sleep(ledger, backoff(known.failures, first=0.25, longest=5))
    failures = known.failures
    yield Save(
        generation=ledger.generation,
        background=settings.async_mode != "disabled" and not final,
        last=last,
        milestone=_is_milestone(ledger),
        alone=alone,
        # Replicas that save with no quorum race, and the first to finish wins. Only a dead winner is swept away.
        take_over=not alone or known.failures >= _FAILURES_TO_TAKE_OVER,
        step_seconds=ledger.usual_step_seconds,
        job=ledger.job,
        rewind=ledger.rewind,
        staged=staged,
        keeps=ledger.progress.checks.steps_to_keep,
    )
    if not final:
        known.final_since, known.overdue, known.hopeless = None, False, False
    elif known.failures > failures:
        # A large save may outlast the time for retries before its first error.
        known.final_since = ledger.now if known.final_since is None else known.final_since
        known.overdue = ledger.now >= known.final_since + retry_timeout(ledger.settings)
        known.hopeless = ledger.now >= known.final_since + retry_timeout(ledger.settings, unhurried_save=True)


def save_own(ledger: Ledger, *, final: bool, last: bool) -> Procedure[None]:
    yield SaveOwn(final, last, _is_milestone(ledger), ledger.me.job)


def save_alone(ledger: Ledger, why: Exit) -> Procedure[None]:
    """Saves before an exit, with no quorum to name a writer. Raises Stop if the replica ends worse than by `why`."""
    step = ledger.progress.step
    if not ledger.has_state or is_already_finished(why) or (yield from finished_at(ledger)) is not None:
        return
    if ledger.sound:
        yield from take_digest(ledger)
    if not ledger.sound:
        raise Stop(diverged(step))
    if ledger.progress.wants_rollback:
        return  # A guard has condemned this state.
    if saves_at(ledger, why):
        yield from drain(ledger)
        last = is_last(ledger, why)
        while saves.is_owed(step, ledger.saves.saved, exports=last and ledger.me.exports):
            if ledger.fenced_by > ledger.generation:
                return
            ledger.check_time_limit()
            if ledger.saves.hopeless or (ledger.saves.overdue and ledger.hurried):
                raise Stop(save_failed(step))
            yield from save(ledger, final=True, last=last, alone=True)
    if why.outcome == "finished":
        ledger.notices.append(MarkFinished(step))


def saves_at(ledger: Ledger, why: Exit) -> bool:
    return ledger.rules.interval is not None and (why != FINISHED or ledger.rules.save_last)


def is_last(ledger: Ledger, why: Exit) -> bool:
    """Whether the run has nothing more to train on, even if this replica stops for another reason."""
    return why.outcome == "finished" or ledger.progress.step >= ledger.settings.training.steps


def _is_milestone(ledger: Ledger) -> bool:
    return saves.is_milestone(ledger.progress.step, ledger.saves.newest_step, ledger.rules.milestone_interval)
