"""The report's tables of sizes, hosts, checkpoints, rejected steps and commands. Each is a list of rows."""

import itertools
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from titan_elastic.history import events
from titan_elastic.history.commands import Commands, is_by_launch
from titan_elastic.history.commits import Tree
from titan_elastic.history.events import Event
from titan_elastic.history.incidents import Incident
from titan_elastic.history.sizes import stretches
from titan_elastic.observe.figures import finite

Row = dict[str, Any]
_FATES = {
    events.CHECKPOINT_DELETED: "deleted",
    events.CHECKPOINT_DAMAGED: "damaged",
    events.CHECKPOINT_SET_ASIDE: "set aside",
}


@dataclass
class _Host:
    replicas: set[int] = field(default_factory=set)
    failures: int = 0
    """The times that a replica was lost with a process on this host as the cause."""
    failed_checks: int = 0
    """The processes that found the host unfit, and exited."""
    warnings: int = 0
    """The times that it was slow, or gave a non-finite result only once."""
    last_failure: str = ""


def sizes(tree: Tree) -> list[Row]:
    """Gives a row for the first commit of each size that the surviving run had, where that is known."""
    known = (part for part in stretches(tree, tree.surviving()) if part.places.most)
    firsts = ((size, next(parts).first) for size, parts in itertools.groupby(known, lambda part: part.places.size))
    return [{"time": commit.time, "step": commit.step - commit.steps + 1, "size": size} for size, commit in firsts]


def hosts(tree: Tree, incidents: list[Incident]) -> list[Row]:
    """Gives a row for each host, the one with the most failures first."""
    found: dict[str, _Host] = defaultdict(_Host)
    for log in tree.logs:
        if log.started and log.is_admitted and "host" in log.started:
            found[str(log.started["host"])].replicas.add(log.started["replica"])
    for event in (event for event in tree.others if event.get("host")):
        if event["event"] == events.RUN_EXITED and event.get("reason") == "host_fault":
            host = found[str(event["host"])]
            host.failed_checks, host.last_failure = host.failed_checks + 1, event["message"]
        elif event["event"] in (events.REPLICA_SLOW, events.RANK_SUSPECT):
            for name in str(event["host"]).split(", "):  # A slow replica names all its hosts.
                found[name].warnings += 1
    for incident in incidents:
        if incident.host:
            host = found[incident.host]
            host.failures, host.last_failure = host.failures + 1, incident.cause
    rows = [{"host": name} | asdict(host) | {"replicas": sorted(host.replicas)} for name, host in found.items()]
    return sorted(rows, key=lambda row: (-row["failures"], -row["failed_checks"], row["host"]))


def checkpoints(tree: Tree) -> list[Row]:
    """Gives a row for each save that became whole, with what first became of it."""
    rows: list[Row] = []
    latest: dict[tuple[str, str], Row] = {}
    for event in tree.others:
        name, place = event["event"], (str(event.get("directory")), str(event.get("path")))
        if name == events.CHECKPOINT_SAVED:
            measured = {key: finite(event.get(key)) for key in ("seconds", "blocked_seconds")}
            latest[place] = _row(event, "path", "bytes") | measured | {"loads": 0, "state": "kept"}
            rows.append(latest[place])
        elif name in _FATES and place in latest and latest[place]["state"] == "kept":
            latest[place]["state"] = _FATES[name]
        elif name == events.CHECKPOINT_LOADED and place in latest and not event.get("rank"):
            latest[place]["loads"] += 1
    return rows


def rejected_steps(tree: Tree) -> list[Row]:
    """Gives a row for each attempt that a replica gave up."""
    return [_row(event, "reason") for event in tree.named(events.STEP_REJECTED) if not event.get("rank")]


def commands(given: Commands) -> list[Row]:
    keys = ("time", "step", "id", "command", "key", "value")
    return [{key: each.get(key) for key in keys} | {"by_launch": is_by_launch(each)} for each in given.given.values()]


def _row(event: Event, *more: str) -> Row:
    return {key: event.get(key) for key in ("time", "step", "replica", *more)}
