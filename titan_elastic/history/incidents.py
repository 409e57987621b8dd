"""Finds what went wrong in a run, why, and what it cost."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Log, Tree
from titan_elastic.history.events import Event
from titan_elastic.history.goodput import extent, logs_by_replica
from titan_elastic.history.sizes import Stretch, stretches, successors

_OF_THE_JOB = {
    events.RUN_ROLLED_BACK: ("rollback", "{cause}: back from step {from_step} to step {step}"),
    events.GUARD_TRIPPED: ("guard", "{reason}, action {action}: {quantity} was {value}"),
    events.REPLICA_DIVERGED: ("divergence", "{reason}"),
    events.REPLICA_CORRUPT: ("corruption", "{device} on {host} computes wrong gradients, as a {decided_by} showed"),
    events.REPLICA_SLOW: ("straggler", "it takes {ratio} times as long as its peers"),
    events.CHECKPOINT_FAILED: ("checkpoint", "could not save {path}: {reason}"),
    events.CHECKPOINT_DAMAGED: ("checkpoint", "{path} is damaged: {reason}"),
}
_NO_LIGHTHOUSE = re.compile(r"waiting for a quorum from the lighthouse at \S+ \(.+\)", re.DOTALL)
"""In released histories only the reason's text, with the error in brackets, tells this wait from the others."""
_OF_NO_HOST = ("no_quorum", "guard", "corrupt", "bad_data", "bad_input", "no_checkpoint_loads")
"""The reasons for an exit that say nothing about the host."""


@dataclass
class Incident:
    time: float
    step: int
    kind: str
    replica: int | None
    cause: str
    injected: str | None = None
    """The kind of `--fault` that caused the incident, if any."""
    stall_seconds: float | None = None
    """The seconds until the job's next commit; None where there was none."""
    away_seconds: float | None = None
    """The seconds until the job no longer lacked the replica; None where it still does, or never did."""
    missed_steps: int | None = None
    lost_steps: int = 0
    host: str | None = None
    """Where a replica was dropped: the host of the rank at fault, or of its rank 0 if nobody knows that."""
    successor: int | None = None
    """Who filled the place: the replica itself, or another. None where it is empty, or the job did away with it."""
    evicted: bool = False


def find_incidents(tree: Tree) -> list[Incident]:
    run, faults = tree.surviving(), tree.named(events.FAULT_INJECTED)
    found = [*_absences(tree, run), *_of_the_job(tree), *map(_unrecorded_loss, tree.unrecorded)]
    for incident in found:
        if fault := next((fault for fault in faults if _explains(fault, incident)), None):
            faults.remove(fault)
            incident.injected = fault["kind"]
    found += [Incident(e["time"], e["step"], "fault", e.get("replica"), e["fault"], e["kind"]) for e in faults]
    for incident in found:
        if (following := _after(run, incident.time)) < len(run):
            incident.stall_seconds = run[following].time - incident.time
    return sorted(found, key=lambda incident: incident.time)


def _explains(fault: Event, incident: Incident) -> bool:
    same_place = (fault.get("replica"), fault["step"]) == (incident.replica, incident.step)
    return same_place and fault["time"] <= incident.time and incident.injected is None


def _after(run: list[Commit], time: float) -> int:
    return bisect.bisect_right(run, time, key=lambda commit: commit.time)


def _of_the_job(tree: Tree) -> Iterator[Incident]:
    """Gives the incidents of the whole job. Every member records them, and each is given once."""
    seen = set()
    for event in tree.others:
        if event.get("overtaken"):
            continue
        kind, text = _OF_THE_JOB.get(event["event"], (None, ""))
        if event["event"] == events.QUORUM_WAITING and _NO_LIGHTHOUSE.fullmatch(str(event.get("reason"))):
            kind, text = "lighthouse", "{reason}"
        try:
            cause = text.format(**event)
        except KeyError:
            continue
        same = {"lighthouse": "", "rollback": event["time"]}.get(kind or "", cause)  # One process records a rollback.
        if kind and (key := (kind, event.get("step"), same, str(event.get("directory")))) not in seen:
            seen.add(key)
            lost = event.get("steps", 0) if kind == "rollback" else 0
            yield Incident(event["time"], event.get("step", 0), kind, event.get("subject"), cause, lost_steps=lost)


def _unrecorded_loss(commits: list[Commit]) -> Incident:
    last, step = commits[-1], commits[0].step - commits[0].steps
    cause = f"steps {step + 1} to {last.step} were in no folder of those who went on"
    return Incident(last.time, step, "rollback", None, cause, lost_steps=sum(commit.steps for commit in commits))


def _absences(tree: Tree, run: list[Commit]) -> Iterator[Incident]:
    witnessed: dict[str, dict[int, Event]] = {}
    for event in [*tree.named(events.REPLICA_DROPPED), *tree.named(events.REPLICA_LEFT)]:
        witnessed.setdefault(event["subject_incarnation"], {}).setdefault(event["step"], event)
    failures = [*tree.named(events.RANK_FAILED), *tree.named(events.RANK_HUNG)]
    parts = stretches(tree, run)
    for replica, logs in logs_by_replica(tree).items():
        for number, log in enumerate(logs):
            assert log.started
            (first, last), later = extent(log), logs[number + 1 :]
            until = extent(later[0])[0] if later else math.inf
            drops = witnessed.get(log.started["incarnation"], {}).values()
            seen = [event for event in drops if not _stood_by(log, event["time"])]
            at_the_end = next((event for event in seen if not log.times or log.times[-1] < event["time"]), None)
            # Those before that are times when it was cut off, or frozen, and came back as the same process.
            found = [_cut_off(log, event) for event in seen if log.times and log.times[-1] > event["time"]]
            failure = next((e for e in failures if e["replica"] == replica and first < e["time"] < until), None)
            if not _ended_as_a_spare(log, parts):
                replaced = bool(later) or _lost_its_place(log, parts)
                found += _exit_incidents(log, last, at_the_end, failure, replaced=replaced)
            for incident in found:
                _price(incident, run, [log, *later])
                _end_without_it(incident, run, parts)
                yield incident


def _stood_by(log: Log, time: float) -> bool:
    """Says whether a process had become a spare by that time, and had committed nothing since."""
    commits = bisect.bisect_right(log.times, time)
    marks = zip(log.events, log.places, strict=True)
    return any(e["event"] == events.SPARE_READY and e["time"] <= time and place == commits for e, place in marks)


def _ended_as_a_spare(log: Log, parts: list[Stretch]) -> bool:
    """Says whether a process stood by at its end, or was catching up in order to."""
    assert log.started
    if _stood_by(log, math.inf):
        return True
    if log.count or not parts:
        return not log.count and bool(log.started.get("spare"))
    then = parts[max(_next_part(parts, extent(log)[1]) - 1, 0)].places
    return log.started["replica"] not in then.replicas and (then.is_full or bool(log.started.get("spare")))


def _lost_its_place(log: Log, parts: list[Stretch]) -> bool:
    """Says whether the job went on with no place for a member. A spare that outlives all members records no drop."""
    assert log.started
    after = (part.places for part in parts[_next_part(parts, extent(log)[1]) :])
    return bool(log.count) and any(each.most and log.started["replica"] not in each.replicas for each in after)


def _next_part(parts: list[Stretch], time: float) -> int:
    return bisect.bisect_right(parts, time, key=lambda part: part.first.time)


def _cut_off(log: Log, drop: Event) -> Incident:
    assert log.started
    stride, host = log.started.get("stride", 1), log.started.get("host")
    faults = (e for e in log.events if e["event"] == events.FAULT_INJECTED and 0 < e["step"] - drop["step"] <= stride)
    start = next(faults, {"time": drop["time"], "step": drop["step"] + 1})
    return Incident(start["time"], start["step"], "dropped", drop["subject"], drop["reason"], host=host)


def _exit_incidents(
    log: Log, last: float, seen: Event | None, failure: Event | None, *, replaced: bool
) -> list[Incident]:
    assert log.started
    final, replica = log.events[-1], log.started["replica"]
    exited = final if final["event"] == events.RUN_EXITED else None
    if (exited and exited["outcome"] in ("finished", "stopped")) or not (exited or seen or failure or replaced):
        return []
    since = log.times[-1] if log.times else log.started["time"]
    planned = bool(exited and exited["outcome"] == "interrupted")
    faults = [
        e for e in log.events if e["event"] == events.FAULT_INJECTED and (e["time"] > since or e["kind"] == "term")
    ]
    cause = (exited and exited["message"]) or (failure and failure["reason"]) or (seen and seen["reason"])
    step = log.commits[-1].step + (not planned) if log.commits else final["step"]
    time, step = (faults[-1]["time"], faults[-1]["step"]) if faults else (last, step)
    blameless = planned or (exited and exited.get("reason") in _OF_NO_HOST)
    host = None if blameless else (failure or log.started).get("host")
    kind = "left" if planned else "dropped"
    evicted = bool(exited and exited.get("reason") == "evicted")
    return [Incident(time, step, kind, replica, cause or "it ended without a word", host=host, evicted=evicted)]


def _price(incident: Incident, run: list[Commit], logs: list[Log]) -> None:
    for log in logs[1:] if logs[0].commits and logs[0].commits[-1].step <= incident.step else logs:
        if (index := bisect.bisect_right(log.times, incident.time)) < len(log.times):
            _end(incident, run, log.times[index], incident.replica)
            return


def _end_without_it(incident: Incident, run: list[Commit], parts: list[Stretch]) -> None:
    """Ends an absence where another replica filled the place first, or else where the job gave it up for good."""
    back = math.inf if incident.away_seconds is None else incident.time + incident.away_seconds
    size = 0
    for before, after in itertools.pairwise(parts[max(_next_part(parts, incident.time) - 1, 0) :]):
        if after.first.time >= back or (size and incident.replica in after.places.replicas):
            return
        if size:  # Its data was dealt to the others, and a newcomer may still make the group whole.
            newcomers = set(after.places.members) - set(before.places.members)
            successor = min(newcomers) if newcomers and len(after.places.members) >= size else None
        elif after.places.most and incident.replica in before.places.replicas - after.places.replicas:
            assert incident.replica is not None
            size, successor = before.places.size, successors(before, after).get(incident.replica)
            if back == math.inf:
                _end(incident, run, after.first.time, None)
        else:
            continue
        if successor is not None:
            _end(incident, run, after.first.time, successor)
            return


def _end(incident: Incident, run: list[Commit], time: float, successor: int | None) -> None:
    """`time` is that of the first commit for which the job did not lack the replica."""
    between = run[_after(run, incident.time) : _after(run, time)]
    short = (commit for commit in between if incident.replica not in commit.members and commit.time < time)
    incident.away_seconds, incident.successor = time - incident.time, successor
    incident.missed_steps = sum(commit.steps for commit in short)
