"""Checks two parts of guarantee 1: commands took effect at one step in all members, and the job kept to its size."""

from collections.abc import Iterator

from titan_elastic.history import events
from titan_elastic.history.commands import SIZE, Commands
from titan_elastic.history.commits import Commit, Log, Tree
from titan_elastic.history.sizes import most_members
from titan_elastic.history.verdict import Verdict

InForce = dict[str, object]
"""The value of each key that bears on a step: of a setting that differs from the config's, and of a pause or a stop."""


def check_commands(tree: Tree, verdict: Verdict) -> None:
    _check_sizes(tree, verdict)
    if not tree.named(events.COMMAND_AGREED):
        return
    first: dict[str, tuple[int, InForce]] = {}
    for log in tree.logs:
        replica = log.started["replica"] if log.started else -1
        for commit, own in _commits_with_commands(log):
            if "run" in own:
                verdict.lacks_a_line(1, f"replica {replica} committed step {commit.step} after `{own['run']}`")
            other, theirs = first.setdefault(commit.lineage, (replica, own))
            if own != theirs:
                verdict.lacks_a_line(
                    1, f"step {commit.step}: replica {replica} had {own}, and replica {other} {theirs}"
                )


def _check_sizes(tree: Tree, verdict: Verdict) -> None:
    # A process that starts later does not record a resize back to the job's first size, and its file may have another.
    restored = [each["size"] for each in Commands.among(tree.others).resizes if each["value"] is None]
    for log in tree.logs:
        for commits, most in _commits_by_size(log, max(restored, default=0)):
            for commit in (commit for commit in commits if 0 < most < len(commit.members)):
                verdict.lacks_a_line(
                    1, f"step {commit.step} has {len(commit.members)} members, and the job's size was {most}"
                )


def _commits_by_size(log: Log, restored: int) -> Iterator[tuple[list[Commit], int]]:
    """Gives a process's commits with the most members that they may have, which is 0 where that is not known."""
    started = log.started or {}
    most = most_members(started, None) if "max_replica_size" in started else 0
    most, done = most and max(most, restored), 0
    for event, place in zip(log.events, log.places, strict=True):
        if event["event"] == events.COMMAND_AGREED and event.get("key") == SIZE:
            yield log.commits[done:place], most
            most, done = event["size"] if isinstance(event.get("size"), int) else 0, place
    yield log.commits[done:], most


def _commits_with_commands(log: Log) -> Iterator[tuple[Commit, InForce]]:
    in_force: InForce = {}
    done = 0
    for event, place in zip(log.events, log.places, strict=True):
        if event["event"] == events.COMMAND_AGREED:
            yield from ((commit, in_force) for commit in log.commits[done:place])
            key, value, done = str(event.get("key")), event.get("value"), place
            in_force = {each: kept for each, kept in in_force.items() if each != key}
            if ("." in key or key == "run") and value not in (None, "resume"):
                in_force[key] = value
    yield from ((commit, in_force) for commit in log.commits[done:])
