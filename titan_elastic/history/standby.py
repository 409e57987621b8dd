"""Finds the times at which a replica stood by as a spare, and how each ended."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Log, Moment, Tree
from titan_elastic.history.sizes import Stretch, stretches, successors

_ENDS = {events.SPARE_PROMOTED: "took over", events.HEAL_FAILED: "fell behind", events.RUN_EXITED: "exited"}
SIGHTING_COMMITS = 3
"""The members may take so many commits to see that a spare is current."""


@dataclass
class Standby:
    replica: int
    step: int
    """At which it was first current."""
    start: float
    end: float
    ended: str | None
    """`took over`, `fell behind`, `exited` or `lost`. None while it stands by."""
    replaced: int | None = None
    """The member whose place it took. None also where a resize had made a new one."""
    short_steps: int | None = None
    """Of a takeover: the steps that the job took while that place was empty."""


def find_standbys(tree: Tree) -> list[Standby]:
    if not (ready := [moment for moment in tree.moments(events.SPARE_READY) if _is_of_a_leader(moment.log)]):
        return []
    run = tree.surviving()
    parts = stretches(tree, run)
    found = []
    for log in dict.fromkeys(moment.log for moment in ready):
        for begin, end in _periods(log):
            replica, start = log.events[0]["replica"], begin.event["time"]
            standby = Standby(replica, begin.event.get("step", 0), start, start, None)
            if end:
                standby.end, standby.ended = end.event["time"], _ENDS[end.event["event"]]
            else:
                _follow_sightings(standby, run, _next_start(tree, log))
            if end and standby.ended == "took over":
                _price(standby, end.next_commit, parts)
            found.append(standby)
    return sorted(found, key=lambda standby: standby.start)


def _is_of_a_leader(log: Log) -> bool:
    return bool(log.started and not log.started["rank"])


def _periods(log: Log) -> Iterator[tuple[Moment, Moment | None]]:
    """Gives the events that begin and end each time. A spare also steps forward for an audit, and then stands back."""
    begin: Moment | None = None
    end: Moment | None = None
    for line, event in enumerate(log.events):
        if event["event"] == events.SPARE_READY:
            is_back = end and end.event["event"] == events.SPARE_PROMOTED and log.places[end.line] == log.places[line]
            if begin and end and not is_back:
                yield begin, end
                begin = None
            begin, end = begin or Moment(event, log, line), None
        elif begin and not end and event["event"] in _ENDS:
            end = Moment(event, log, line)
    if begin:
        yield begin, end


def _next_start(tree: Tree, log: Log) -> float:
    assert log.started
    replica, began = log.started["replica"], log.started["time"]
    starts = (each.started for each in tree.leaders.values() if each.started and each.is_admitted)
    return min((e["time"] for e in starts if e["replica"] == replica and e["time"] > began), default=math.inf)


def _follow_sightings(standby: Standby, run: Sequence[Commit], until: float) -> None:
    """Ends it at the last commit that names it: a spare writes nothing, so only the members can say that it lived."""
    first, last = (bisect.bisect(run, moment, key=lambda commit: commit.time) for moment in (standby.start, until))
    seen = next((at for at in reversed(range(first, last)) if standby.replica in run[at].spares), None)
    if seen is not None:
        standby.end = run[seen].time
    if until < math.inf or last - (first if seen is None else seen + 1) > SIGHTING_COMMITS:
        standby.ended = "lost"


def _price(standby: Standby, first: Commit | None, parts: list[Stretch]) -> None:
    at = next((at for at, part in enumerate(parts) if part.first is first), 0)
    if not at:
        return
    taken = {new: old for old, new in successors(parts[at - 1], parts[at]).items()}
    place = taken.get(standby.replica, standby.replica)
    empty = list(itertools.takewhile(lambda part: place in part.places.missing, reversed(parts[:at])))
    standby.short_steps = sum(part.steps for part in empty)
    if len(empty) < at and place in parts[at - len(empty) - 1].places.members:
        standby.replaced = place
