"""Reads from a run's history what its steps, starts, heals and saves cost."""

import itertools
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Tree
from titan_elastic.history.incidents import find_incidents


class Measured(NamedTuple):
    """Each is None where the run does not show it. Times are medians."""

    replicas: int | None = None
    ranks: int | None = None
    step_seconds: float | None = None
    state_bytes: float | None = None
    heal_speed: float | None = None
    """Bytes a second, of a whole replica in the fastest heal."""
    restart_seconds: float | None = None
    stall_seconds: float | None = None
    save_seconds: float | None = None
    blocked_seconds: float | None = None


def measure(tree: Tree) -> Measured:
    """Raises ValueError for a run of DiLoCo or LocalSGD."""
    if not (run := tree.surviving()):
        return Measured()
    started = tree.named(events.REPLICA_STARTED)[-1]
    if tree.named(events.SYNC_INTERVAL_PROGRESSED):
        raise ValueError("its replicas train alone between syncs")
    members = max(len(commit.members) for commit in run)
    step = usual_step(run, members)
    ranks = started.get("ranks", 1)
    # Each rank records the bytes of its own part.
    heals = [(ranks * each.get("bytes", 0), each.get("seconds")) for each in tree.named(events.REPLICA_HEALED)]
    saves = [each for each in tree.named(events.CHECKPOINT_SAVED) if not each.get("model_only")]
    deaths = (each for each in find_incidents(tree) if each.kind == "dropped" and each.missed_steps)
    return Measured(
        replicas=started.get("group_size") or members,
        ranks=ranks,
        step_seconds=step or None,
        state_bytes=_median(each.get("bytes") for each in saves) or _median(size for size, _ in heals) or None,
        heal_speed=max((size / seconds for size, seconds in heals if seconds), default=None),
        restart_seconds=_median(_cold_starts(tree)),
        stall_seconds=_median(max(each.stall_seconds - step, 0) for each in deaths if each.stall_seconds and step),
        save_seconds=_median(each.get("seconds") for each in saves),
        blocked_seconds=_median(each.get("blocked_seconds") for each in saves),
    )


def usual_step(run: Iterable[Commit], members: int) -> float | None:
    """Gives the median time from one commit to the next, where both have so many members."""
    return _median(b.time - a.time for a, b in itertools.pairwise(run) if len(a.members) == len(b.members) == members)


def _cold_starts(tree: Tree) -> Iterator[float]:
    """A supervisor's later trainers have the `began` of its first, and no imports to do."""
    seen = set()
    for event in tree.named(events.REPLICA_READY):
        if isinstance(began := event.get("began"), float) and (event.get("replica"), began) not in seen:
            seen.add((event.get("replica"), began))
            yield event["time"] - began


def _median(values: Iterable[object]) -> float | None:
    numbers = [value for value in values if isinstance(value, int | float)]
    return statistics.median(numbers) if numbers else None
