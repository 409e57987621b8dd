"""Before a new quorum trains, one replica makes sure that no newer state is to be had.

torchft takes the highest step in the quorum for the truth, however low that is.
"""

from collections.abc import Sequence
from typing import NamedTuple

from titan_elastic.config.resolve import stride
from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.job.roster import Entry
from titan_elastic.policy.cards import Card, fingerprint
from titan_elastic.policy.exits import Exit, Stop, already_finished, diverged
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.state import Keeper, Progress, Restored, State


class _Findings(NamedTuple):
    finished_at: int | None
    ahead: list[Entry]
    live: Entry | None


def audit(
    process: Process, state: State, keeper: Keeper | None, ranks: Ranks, present: Sequence[Card], *, settled: bool
) -> str | None:
    """Brings the state up to the newest that there is, or says for whom to wait."""
    patience = process.settings.checkpoint.timeout_seconds
    own = state.progress
    finished_at, ahead, live = ranks.decide(lambda: _look(process, own, present, settled), patience)
    if finished_at is not None:
        raise Stop(already_finished(finished_at), job_over=True)
    if live:
        return (
            f"waiting for replica {live.replica} at {live.door}, which holds step {live.step} and is not in this quorum"
        )
    restored = Restored()
    if keeper and (not settled or any(_far_ahead(entry, own, process) for entry in ahead)):
        restored = keeper.restore(settled=settled, newest_era=max((entry.era for entry in ahead), default=0))
    if process.roster:
        lost = max([restored.passed_over, *(entry.step for entry in ahead)])
        if lost > (step := state.progress.step):
            orphan = settled and lost <= own.step + stride(process.settings)
            cause = "rewind" if restored.rewound else "orphan" if orphan else "failure"
            process.history.emit(events.RUN_ROLLED_BACK, step=step, from_step=lost, steps=lost - step, cause=cause)
        process.roster.record(state.progress.era, step)
        for entry in ahead:
            process.roster.strike(entry)
        if not settled:
            process.folder.unmark_finished()
    return None


def roll_back(process: Process, state: State, keeper: Keeper, cause: str) -> bool:
    """On purpose: after a guard, past the batches since the checkpoint; after a divergence, to do them again."""
    before = state.progress
    counts = before.guards.model_dump(include={"rollbacks", "rolled_back_from", "outliers_in_a_row"})
    if cause != "guard":
        counts["rollbacks"] += 1
        counts["rolled_back_from"] = max(counts["rolled_back_from"], before.step + 1)
        if counts["rollbacks"] >= (limit := process.settings.resilience.max_identical_failures):
            message = (
                f"The state diverged, or was not finite, {limit} times with no progress past step "
                f"{counts['rolled_back_from'] - 1} (resilience.max_identical_failures)"
            )
            process.stops.ending = Exit(outcome="fatal", reason="diverged", message=message)
            return False
    if not keeper.roll_back(keep_data=cause == "guard"):
        if cause != "guard":
            process.stops.ending = diverged(before.step)
            return False
        if process.rank == 0:
            process.history.emit(events.RUN_WARNING, message="There is no checkpoint to roll back to, so it is a skip")
        update = {"wants_rollback": False, "skips": before.skips + 1, "detour": fingerprint(before.detour)}
        state.progress = before.model_copy(update=update)
        return False
    state.progress = state.progress.model_copy(update={"guards": state.progress.guards.model_copy(update=counts)})
    if process.rank == 0:
        step = state.progress.step
        fields = {"from_step": before.step, "steps": before.step - step, "cause": cause, "lineage": before.lineage}
        process.history.emit(events.RUN_ROLLED_BACK, step=step, **fields)
    return True


def _far_ahead(entry: Entry, own: Progress, process: Process) -> bool:
    """One step ahead is a replica that committed what the others rejected. Doing that step again beats any wait."""
    return (entry.era, entry.step) > (own.era, own.step + stride(process.settings))


def _look(process: Process, own: Progress, present: Sequence[Card], settled: bool) -> _Findings:
    roster = process.roster
    assert roster
    incarnations = {card.replica: card.incarnation for card in present}
    ahead, ft = [], process.settings.fault_tolerance
    for entry in roster.others():
        if incarnations.get(entry.replica) == entry.incarnation:
            continue
        # The lighthouse stops waiting for a member after a minute, and a leg may take far longer.
        if ft.semi_sync_method and entry.replica not in incarnations and (entry.era, entry.step) >= (own.era, own.step):
            idle, in_leg = roster.activity(entry)
            if in_leg and idle < ft.quorum_timeout_seconds:
                return _Findings(None, [], entry)
        if (entry.era, entry.step) > (own.era, own.step):
            ahead.append(entry)
        elif entry.replica in incarnations:
            roster.strike(entry)
    worth_a_wait = (entry for entry in ahead if not settled or _far_ahead(entry, own, process))
    return _Findings(process.folder.finished_at(), ahead, next(filter(roster.is_live, worth_a_wait), None))
