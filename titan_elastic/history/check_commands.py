"""Checks that an operator's commands took effect at one step in all members, which is part of guarantee 1."""

from collections.abc import Iterator

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Log, Tree
from titan_elastic.history.verdict import Verdict

InForce = dict[str, object]
"""The value of each key that bears on a step: of a setting that differs from the config's, and of a pause or a stop."""


def check_commands(tree: Tree, verdict: Verdict) -> None:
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
