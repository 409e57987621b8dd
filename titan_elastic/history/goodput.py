"""Accounts for what each replica did with every second of a run."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from titan_elastic.history import events
from titan_elastic.history.commands import Commands, Period
from titan_elastic.history.commits import Log, Tree
from titan_elastic.history.sizes import stretches
from titan_elastic.history.standby import find_standbys

CAUSES = {
    "training": "steps that count",
    "rolled_back": "steps that were given up",
    "faults": "failed attempts, and the wait until a fault was noticed",
    "guards": "batches that a guard passed over",
    "healing": "receiving or serving state",
    "checkpoints": "saves and loads that held training up",
    "starting": "from a trainer's start to its first step",
    "waiting": "for the lighthouse, peers, data or validation",
    "down": "a place was empty while others ran",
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
    """`training`, `healing`, `waiting`, `down`, `paused`, `drained`, `standby`, or `gone` for one with no place.

    A later span covers an earlier.
    """
    start: float
    end: float


@dataclass
class Goodput:
    start: float
    end: float
    seconds: dict[str, float]
    """The run's seconds by cause, as the mean over the places that the job had. They add up to the wall time."""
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
    held, standbys = _places_held(tree, replicas, Period(start, end)), find_standbys(tree)
    spent, lanes = dict.fromkeys(CAUSES, 0.0), {}
    for replica in sorted({*replicas, *held}):
        logs = replicas.get(replica, [])
        lane = [Span("gone", start, end), *map(_catching_up, logs)]
        lane += [Span("standby", each.start, each.end) for each in standbys if each.replica == replica]
        for period in held.get(replica, []):
            for part in _spend_place(period, logs, halts, pauses, lane, (end - start) / _RESOLUTION):
                spent |= {cause: spent[cause] + seconds for cause, seconds in part.items()}
        lanes[replica] = lane
    mean_size = sum(map(_length, held.values())) / (end - start) if end > start else 0
    return Goodput(start, end, {cause: seconds / (mean_size or 1) for cause, seconds in spent.items()}, lanes)


def _places_held(tree: Tree, replicas: dict[int, list[Log]], run: Period) -> dict[int, list[Period]]:
    """Gives the times at which each replica had a place. The time since one commit goes with the next one's places.

    Where the size is not known, every replica has one throughout.
    """
    parts = stretches(tree, sorted(tree.commits.values(), key=lambda commit: commit.time))
    if not parts or not all(part.places.most for part in parts):
        return {replica: [run] for replica in replicas}
    unrecorded = {member for part in parts for member in part.places.members} - replicas.keys()  # In another folder.
    edges = [run.start, *(min(max(part.last.time, run.start), run.end) for part in parts[:-1]), run.end]
    held = defaultdict[int, list[Period]](list)
    for part, (start, end) in zip(parts, itertools.pairwise(edges), strict=True):
        for periods in (held[replica] for replica in part.places.replicas - unrecorded):
            periods.append(Period(periods.pop().start if periods and periods[-1].end == start else start, end))
    return held


def _catching_up(log: Log) -> Span:
    first, last = extent(log)
    ready = (event["time"] for event in log.events if event["event"] == events.SPARE_READY)
    return Span("healing", first, min([last, *log.times[:1], *ready]))


def _spend_place(
    held: Period, logs: list[Log], halts: list[Period], pauses: list[Period], lane: list[Span], visible: float
) -> Iterator[dict[str, float]]:
    """Divides a time at which a replica had a place among the causes, and adds its spans to `lane`."""
    lane.append(Span("down", *held))
    covered, away = held.start, "down"
    for log in (log for log in logs if extent(log)[1] >= held.start and extent(log)[0] <= held.end):
        first, last = (min(max(moment, covered), held.end) for moment in extent(log))
        yield _spend_away(Period(covered, first), away, halts, pauses, lane)
        yield _spend(log, first, last, pauses, lane, visible)
        covered, away = last, "drained" if _was_stopped(log) else "down"
    yield _spend_away(Period(covered, held.end), away, halts, pauses, lane)
    lane += [Span("paused", *pause) for pause in _within(pauses, held)]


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
    if cause == "drained" and absence.end > absence.start:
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
    if any(event["event"] == events.SPARE_READY and event["time"] < first for event in log.events):
        blame = {}  # Its start was over before it got its place.
    for event in (event for event in log.events if first <= event["time"] <= last):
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
