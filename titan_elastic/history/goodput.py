"""Accounts for what each replica did with every second of a run."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from titan_elastic.history import events
from titan_elastic.history.commands import Commands, Period
from titan_elastic.history.commits import Log, Tree

CAUSES = {
    "training": "steps that count",
    "rolled_back": "steps that were given up",
    "faults": "failed attempts, and the wait until a fault was noticed",
    "guards": "batches that a guard passed over",
    "healing": "receiving or serving state",
    "checkpoints": "saves and loads that held training up",
    "starting": "from a trainer's start to its first step",
    "waiting": "for the lighthouse, peers, data or validation",
    "down": "a replica was away while others ran",
    "stopped": "no replica ran",
    "paused": "an operator had paused the job",
    "drained": "others ran while a replica was away that an operator had drained or stopped",
}
_BLAME = {events.GUARD_TRIPPED: "guards", events.STEP_REJECTED: "faults", events.REPLICA_DROPPED: "faults"}
_TIMED = {
    events.REPLICA_HEALED: ("healing", "seconds"),
    events.HEAL_SERVED: ("healing", "seconds"),
    events.CHECKPOINT_SAVED: ("checkpoints", "blocked_seconds"),
    events.CHECKPOINT_LOADED: ("checkpoints", "seconds"),
}
_RESOLUTION = 2000


class Span(NamedTuple):
    state: str
    """`training`, `healing`, `waiting`, `down`, `paused` or `drained`. A later span covers an earlier."""
    start: float
    end: float


@dataclass
class Goodput:
    start: float
    end: float
    seconds: dict[str, float]
    """The run's seconds by cause, as the mean over the replicas. They add up to the wall time."""
    lanes: dict[int, list[Span]]

    @property
    def ratio(self) -> float:
        return self.seconds["training"] / (self.end - self.start) if self.end > self.start else 0.0


def logs_by_replica(tree: Tree) -> dict[int, list[Log]]:
    """Gives the logs of each replica's rank 0, in order. A process that was turned away does not count."""
    found = defaultdict(list)
    for log in tree.logs:
        if log.started and log.started["rank"] == 0 and log.is_admitted:
            found[log.started["replica"]].append(log)
    return {replica: sorted(found[replica], key=lambda log: extent(log)[0]) for replica in sorted(found)}


def extent(log: Log) -> tuple[float, float]:
    assert log.started
    return log.started["time"], max(log.started["time"], log.events[-1]["time"], *log.times[-1:])


def account(tree: Tree) -> Goodput:
    tree.surviving()
    replicas = logs_by_replica(tree)
    extents = sorted(extent(log) for logs in replicas.values() for log in logs)
    start, end = (extents[0][0], max(last for _, last in extents)) if extents else (0.0, 0.0)
    halts, covered = [], start
    for first, last in extents:
        halts += [Period(covered, first)] if first > covered else []
        covered = max(covered, last)
    pauses = _within(Commands.among(tree.others).pauses, Period(start, end))
    seconds, lanes = dict.fromkeys(CAUSES, 0.0), {}
    for replica, logs in replicas.items():
        lane, covered, away, parts = [Span("down", start, end)], start, "down", []
        for log in logs:
            first, last = max(extent(log)[0], covered), max(extent(log)[1], covered)
            parts.append(_spend_away(Period(covered, first), away, halts, pauses, lane))
            parts.append(_spend(log, first, last, pauses, lane, (end - start) / _RESOLUTION))
            covered, away = last, "drained" if _was_stopped(log) else "down"
        parts.append(_spend_away(Period(covered, end), away, halts, pauses, lane))
        for cause in CAUSES:
            seconds[cause] += sum(part.get(cause, 0.0) for part in parts) / len(replicas)
        lanes[replica] = lane + [Span("paused", *pause) for pause in pauses]
    return Goodput(start, end, seconds, lanes)


def _was_stopped(log: Log) -> bool:
    return bool(log.events[-1]["event"] == events.RUN_EXITED and log.events[-1]["outcome"] == "stopped")


def _within(periods: list[Period], bounds: Period) -> list[Period]:
    cut = (Period(max(each.start, bounds.start), min(each.end, bounds.end)) for each in periods)
    return [each for each in cut if each.end > each.start]


def _length(periods: list[Period]) -> float:
    return sum(each.end - each.start for each in periods)


def _spend_away(
    absence: Period, cause: str, halts: list[Period], pauses: list[Period], lane: list[Span]
) -> dict[str, float]:
    """Divides the time between two processes of a replica. In `halts` no replica ran.

    A pause counts as that whoever runs: a paused process writes nothing, so its last line does not say when it died.
    """
    paused = _length(_within(pauses, absence))
    stopped = sum(_length([halt]) - _length(_within(pauses, halt)) for halt in _within(halts, absence))
    if cause == "drained":
        lane.append(Span(cause, *absence))
    return {"paused": paused, "stopped": stopped, cause: max(_length([absence]) - paused - stopped, 0)}


def _spend(
    log: Log, first: float, last: float, pauses: list[Period], lane: list[Span], visible: float
) -> dict[str, float]:
    """Divides one process's time among the causes, and adds its spans to `lane`.

    Each commit ends an interval, and its work is the last part. The rest is blamed on what happened in it.
    """
    marks = numpy.maximum.accumulate(numpy.concatenate([[first], log.times, [last]]).clip(first, last))
    gaps = numpy.diff(marks)
    work = numpy.minimum(numpy.append(log.work, 0.0).clip(0), gaps)
    idle = gaps - work
    kept = float(work[:-1][numpy.fromiter((commit.survives for commit in log.commits), bool)].sum())
    spent = dict.fromkeys(CAUSES, 0.0) | {"training": kept, "rolled_back": float(work.sum()) - kept}

    lane.append(Span("training", first, last))
    lane += [Span("waiting", marks[at], marks[at] + idle[at]) for at in numpy.flatnonzero(idle > visible)]
    blame, owed = {0: "starting"}, defaultdict[str, float](float)
    for event in log.events:
        at = int(marks.searchsorted(event["time"]).clip(1, len(gaps))) - 1
        if event["event"] in _BLAME:
            blame[at] = _BLAME[event["event"]]
        elif event["event"] in _TIMED:
            cause, key = _TIMED[event["event"]]
            took = float(event.get(key, 0.0))
            idle[at] -= (here := min(took, idle[at]))
            spent[cause] += float(here)
            owed[cause] += took - here  # An async save is recorded some steps after it held training up.
            if cause == "healing":
                lane.append(Span("healing", max(event["time"] - took, first), event["time"]))
    for pause in _within(pauses, Period(first, last)):
        paused = numpy.minimum(numpy.diff(marks.clip(*pause)), idle)
        spent["paused"], idle = spent["paused"] + float(paused.sum()), idle - paused
    for at, cause in blame.items():
        spent[cause], idle[at] = spent[cause] + float(idle[at]), 0.0
    spent["waiting"] = float(idle.sum())
    for cause, took in owed.items():
        spent["waiting"] -= (moved := min(float(took), spent["waiting"]))
        spent[cause] += moved
    return spent
