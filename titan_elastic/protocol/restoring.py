"""Chooses the checkpoint to go on from, has it loaded, and clears away what lies beyond it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from titan_elastic.config.live import LIVE_KEYS
from titan_elastic.config.resolve import retry_timeout
from titan_elastic.history import events
from titan_elastic.protocol import copies
from titan_elastic.protocol.commands import merged
from titan_elastic.protocol.effects import Effect, Load, Loaded, Procedure, RestoreOwn, StartAfresh
from titan_elastic.protocol.exits import Exit, Stop, already_finished, backoff
from titan_elastic.protocol.inventory import list_checkpoints
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import (
    DeleteLeftover,
    Failure,
    Found,
    NoteRewind,
    Request,
    SetAside,
    Survey,
    SurveyCheckpoints,
)
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.saving import drain
from titan_elastic.protocol.stored import Rewind
from titan_elastic.protocol.waiting import ask, sleep


class OutOfReach(Exception):
    """The checkpoints could not be reached in time. What follows depends on whether this replica has state to lose."""

    @property
    def why(self) -> Exit:
        message = f"The checkpoints stayed out of reach for checkpoint.retry_timeout_seconds: {self}"
        return Exit(outcome="failed", reason="storage_unavailable", message=message)


class Restored(NamedTuple):
    passed_over: int = 0
    """The newest step that had a checkpoint which was damaged, or rewound."""
    rewound: bool = False


def survey(ledger: Ledger) -> Procedure[Survey]:
    yield from drain(ledger)
    found: Survey = yield from _ask_storage(ledger, SurveyCheckpoints)
    return found._replace(rewind=max(found.rewind, ledger.rewind, key=lambda rewind: rewind.era))


def found_job(
    ledger: Ledger, stored: Survey, present: Sequence[MemberState], newest_era: int
) -> Procedure[Restored | None]:
    """Gives a replica with no state the best checkpoint, the one that `load_step` names, or the initial weights.

    None where the checkpoints changed under it, because the job went on while this replica was frozen, and where
    another replica turns out to have something better.
    """
    to_beat, rewind = copies.best_elsewhere(ledger.me, present, stored.rewind)
    own_survey, stored = stored, stored._replace(rewind=rewind)
    wanted, found = ledger.settings.checkpoint.load_step, _finished(stored)
    wanted = None if wanted == -1 else wanted
    if found and not ledger.setup.continues:
        raise _bad_input(refusal_to_continue(stored.location, found[-1].step))
    if rewinding := wanted is not None and wanted != rewind.load_step:
        era = max([rewind.era, newest_era, *(each.era for each in found)]) + 1
        rewind = Rewind(wanted, wanted or 0, era, min([wanted or 0, *(each.step for each in found)]))
        candidates = [each for each in found if each.step == rewind.step]
        if rewind.step and not (candidates or to_beat):
            there = ", ".join(str(each.step) for each in found) or "none"
            raise _bad_input(f"checkpoint.load_step is {wanted}, and the steps in {stored.location} are: {there}")
    else:
        candidates = _candidates(stored)
        # The mark of the run's end may lie in other folders, and to go on would set its result aside.
        if candidates and candidates[0].model_only and candidates[0].step >= ledger.settings.training.steps:
            raise Stop(already_finished(candidates[0].step), job_over=True)
        if rewind.step and not candidates:
            undone = f"it is from before the rewind to step {rewind.step}"
            candidates = [each._replace(condition="damaged", model_only=False, problem=undone) for each in found]
    candidates = [each for each in candidates if each.step >= to_beat]
    problems = yield from _load_first(ledger, candidates, rewind)
    if to_beat and (problems or not candidates):
        ledger.hearsay.tried.update(each.step for each in found if each.step >= to_beat)
        list_checkpoints(ledger, own_survey)
        return None
    if problems:
        if (yield from survey(ledger)).generation > max(stored.generation, ledger.generation):
            return None
        message = (
            f"{stored.location} has checkpoints, and none can be resumed from ({'; '.join(problems)}). "
            "Repair one, or move them away to start from scratch"
        )
        raise Stop(Exit(outcome="fatal", reason="no_checkpoint_loads", message=message), job_over=True)
    if not candidates:
        require_initial_weights(ledger)
        loaded = yield from _load(ledger, StartAfresh(rewind.era))
        assert loaded.progress
        ledger.replace_state(loaded.progress)
        _compare_pins(ledger, loaded.progress)
    ledger.rewind = rewind._replace(load_step=wanted)
    if ledger.rewind != own_survey.rewind:
        yield from _ask_storage(ledger, lambda: NoteRewind(ledger.rewind))
    return Restored(_beyond(ledger, stored), rewinding or _is_unrecorded(ledger.rewind, found, newest_era))


def _is_unrecorded(rewind: Rewind, found: Sequence[Found], newest_era: int) -> bool:
    """Says whether a founder noted the rewind that `load_step` asks for, and died before it could record that.

    The note does not say who began its era, so an unrecorded rollback to that very step looks the same.
    """
    if rewind.step != rewind.load_step:  # A rollback has begun another era since.
        return False
    # A damaged checkpoint shows no era, so it may be of the new one.
    may_be_new = any(each.condition == "damaged" and each.step > rewind.step for each in found)
    return not may_be_new and max([newest_era, *(each.era for each in found)]) < rewind.era


def require_initial_weights(ledger: Ledger) -> None:
    """Raises Stop in a replica that would found the job from tensors that a heal has written to."""
    if ledger.heals.overwritten:
        message = "The donors died during a heal that had overwritten the initial weights, and there is no checkpoint"
        raise Stop(Exit(outcome="failed", reason="heal_failed", message=message))


def catch_up(ledger: Ledger, stored: Survey) -> Procedure[Restored]:
    """Loads the best checkpoint that is ahead of this replica's state, or of a later era, if there is one."""
    own, candidates = ledger.progress, _candidates(stored)
    if own.era >= stored.rewind.era:
        candidates = [each for each in candidates if each.step > own.step]
    yield from _load_first(ledger, candidates, stored.rewind)
    if ledger.progress.era >= stored.rewind.era:
        ledger.rewind = stored.rewind
    return Restored(_beyond(ledger, stored))


def go_back(ledger: Ledger, stored: Survey, *, new_era: bool, keep_data: bool) -> Procedure[bool]:
    """Gives up this replica's state for the best checkpoint that no cross-check has condemned. False if none loads.

    `new_era` condemns the state wherever else it is held, and so all checkpoints beyond it.
    """
    own, candidates, version = ledger.progress, _candidates(stored), ledger.version
    era = max(own.era, stored.rewind.era) + new_era
    if new_era:
        latest = own.step if own.checks.back_to is None else own.checks.back_to
        candidates = [each for each in candidates if each.step <= latest]
    yield from _load_first(ledger, candidates, stored.rewind._replace(era=era), keep_data=keep_data)
    if ledger.version == version:
        return False
    ledger.rewind, step = stored.rewind, ledger.progress.step
    if new_era:
        ledger.rewind = stored.rewind._replace(step=step, era=era, cleared=min([step, *own.checks.steps_to_keep]))
        with _or_else_warn(ledger, "The next save notes the rollback"):
            yield from _ask_storage(ledger, lambda: NoteRewind(ledger.rewind))
    return True


def tidy(ledger: Ledger, stored: Survey, *, leftovers: bool) -> Procedure[None]:
    """Sets aside the checkpoints beyond this replica's step, and deletes unfinished ones if `leftovers`."""
    with _or_else_warn(ledger, "Checkpoints that the run has no use for stay for now"):
        yield from _tidy(ledger, stored, leftovers=leftovers)


@contextlib.contextmanager
def _or_else_warn(ledger: Ledger, consequence: str) -> Iterator[None]:
    try:
        yield
    except OutOfReach as outage:
        ledger.record(events.RUN_WARNING, message=f"{consequence}: {outage}")


def _tidy(ledger: Ledger, stored: Survey, *, leftovers: bool) -> Procedure[None]:
    step = ledger.progress.step
    for found in reversed(stored.found):
        where = _where(ledger, found)
        if found.condition != "leftover" and found.step > step:
            target = yield from _ask_storage(ledger, lambda: SetAside(found.step))  # noqa: B023  Called at once.
            if target:
                reason = f"the run went back to step {step}"
                ledger.record(events.CHECKPOINT_SET_ASIDE, 0, **where, to=target, reason=reason)
        elif found.condition == "leftover" and leftovers:
            yield from _ask_storage(ledger, lambda: DeleteLeftover(found.step))  # noqa: B023
            if ledger.fenced_by <= ledger.generation:
                ledger.record(events.CHECKPOINT_DELETED, 0, **where, reason="leftover")


def restore_own(ledger: Ledger) -> Procedure[None]:
    """Has the replica take back its own part of the state, if it has just got the state of the newest checkpoint."""
    if ledger.rules.interval is not None and 0 < ledger.progress.step == ledger.saves.newest_step:
        yield RestoreOwn()


def refusal_to_continue(location: str, step: int) -> str:
    return (
        f"{location} already has checkpoints, up to step {step}. To go on from there, set "
        "resilience.auto_continue_train = true. To start afresh, set another job.dump_folder"
    )


def _where(ledger: Ledger, found: Found) -> dict[str, Any]:
    return {"step": found.step, "path": found.path, "directory": ledger.location.directory}


def _finished(stored: Survey) -> list[Found]:
    return [each for each in stored.found if each.condition != "leftover"]


def _candidates(stored: Survey) -> list[Found]:
    """Gives the checkpoints that no rewind undid, the newest first."""
    undid = stored.rewind.undid
    return [each for each in reversed(_finished(stored)) if each.condition != "whole" or not undid(each.era, each.step)]


def _beyond(ledger: Ledger, stored: Survey) -> int:
    return max((each.step for each in _finished(stored) if each.step > ledger.progress.step), default=0)


def _load_first(
    ledger: Ledger, candidates: Sequence[Found], rewind: Rewind, *, keep_data: bool = False
) -> Procedure[list[str]]:
    """Loads the first candidate that is sound. If none is, gives what is wrong with each."""
    problems: list[str] = []
    for found in candidates:
        if found.model_only:
            problems.append(f"step-{found.step}: it holds only the model (checkpoint.last_save_model_only)")
            continue
        problem = found.problem
        if found.condition == "whole":
            loaded = yield from _load(ledger, Load(found.step, rewind.era, keep_data, fallback=bool(problems)))
            if loaded.progress:
                checks = loaded.progress.checks.cleared_to(min(rewind.cleared, found.step))
                ledger.replace_state(loaded.progress.replace(checks=checks))
                _take_live_settings(ledger, loaded.progress)
                _compare_pins(ledger, loaded.progress)
                ledger.learn_of(Saved(step=found.step, time=loaded.time), replace=True)
                ledger.saves.elsewhere = 0
                return []
            assert loaded.failure
            problem = loaded.failure.message
        problems.append(f"step-{found.step}: {problem}")
        ledger.record(events.CHECKPOINT_DAMAGED, **_where(ledger, found), reason=problem)
    return problems


def _take_live_settings(ledger: Ledger, progress: Progress) -> None:
    """Takes a checkpoint's, since the run folder may be new. A value that was edited in the config file since wins."""
    in_file = dict(zip(LIVE_KEYS, ledger.me.in_file, strict=True))
    unedited = tuple(command for command in progress.live_settings if command.instead_of == in_file.get(command.key))
    ledger.obey(merged([ledger.commands, unedited]))


def _compare_pins(ledger: Ledger, progress: Progress) -> None:
    """Refuses a launch that cannot go on with the shares of an exact run, and warns of one that changes its bits."""
    stored, own = progress.pins, ledger.setup.pins
    if not (stored and stored.shares and own and own.shares):
        return
    began = f'This run has {stored.shares} shares in a step, which global_batch = "exact" fixed at its first launch'
    if (batch := ledger.settings.training.global_batch_size) > 0 and own.shares != stored.shares:
        raise _bad_input(
            f"{began}, and training.global_batch_size = {batch} gives {own.shares}. Set it to "
            f"{batch // own.shares * stored.shares}, or fit training.local_batch_size to the ranks, or go on with "
            'fault_tolerance.global_batch = "fixed"'
        )
    if (most := ledger.rules.size.most) > stored.shares:
        raise _bad_input(
            f"{began}. So it can have no more members, and this launch asks for {most}. Make the rest spares"
        )
    if own.hardware != stored.hardware:
        message = (
            f"Step {progress.step} was computed with {stored.hardware}, and this launch has {own.hardware}. "
            "From here on, the bits may not be those of a run that kept to either"
        )
        ledger.record(events.RUN_WARNING, message=message)


def _load(ledger: Ledger, effect: Effect) -> Procedure[Loaded]:
    def attempt() -> Procedure[Loaded | Failure]:
        answers: list[Loaded] = yield effect
        if any(answer.spoiled for answer in answers):
            ledger.digest = UNSOUND
        failure = answers[0].failure
        return failure if failure and failure.kind != "damaged" else answers[0]

    loaded: Loaded = yield from _patiently(ledger, attempt)
    return loaded


def _ask_storage(ledger: Ledger, request: Callable[[], Request]) -> Procedure[Any]:
    return (yield from _patiently(ledger, lambda: ask(ledger, request(), ledger.settings.checkpoint.timeout_seconds)))


def _patiently(ledger: Ledger, attempt: Callable[[], Procedure[Any]]) -> Procedure[Any]:
    """Waits an outage out, and then raises OutOfReach. To fall back to an older checkpoint would lose steps."""
    since, failures = ledger.now, 0
    while isinstance(result := (yield from attempt()), Failure):
        if result.kind == "fenced":
            ledger.fenced_by = max(ledger.fenced_by, result.message)
            return None
        if result.kind == "bad_input":
            raise _bad_input(result.message)
        if not failures:  # A large load may outlast the time for retries before its first error.
            since = ledger.now
        stopping = ledger.sound and ledger.replica_exit
        if stopping or ledger.now >= since + retry_timeout(ledger.settings):
            raise OutOfReach(result.message)
        failures += 1
        ledger.record(events.RUN_WARNING, message=f"Cannot reach the checkpoints yet: {result.message}")
        yield from sleep(ledger, backoff(failures, first=0.25, longest=5))
    return result


def _bad_input(message: str) -> Stop:
    return Stop(Exit(outcome="fatal", reason="bad_input", message=message))
