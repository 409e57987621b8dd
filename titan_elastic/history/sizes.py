"""Works out how many places a job has, and whose they are.

A *place* is a share of the data that one replica is meant to read. It stays an absent replica's until another takes
it, until it has been away for `fault_tolerance.absence_steps`, or until a resize does away with it.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from titan_elastic.history.commands import Commands
from titan_elastic.history.commits import Commit, Tree
from titan_elastic.history.events import Event


class Places(NamedTuple):
    members: tuple[int, ...]
    missing: tuple[int, ...]
    """The replicas that have a place, and are no members."""
    most: int
    """The most members that the job takes. 0 where that is not known, so that nobody has a place to miss."""

    @property
    def size(self) -> int:
        return len(self.members) + len(self.missing)

    @property
    def replicas(self) -> set[int]:
        return {*self.members, *self.missing}

    @property
    def is_full(self) -> bool:
        """Says whether a newcomer would have to stand by."""
        return 0 < self.most <= len(self.members)


def most_members(started: Event, resize: Event | None) -> int:
    """Gives the size in force, from a process's `replica.started` and the last resize. 0 where it is not known."""
    return int((resize or {}).get("size") or started.get("max_replica_size") or started.get("group_size") or 0)


def takes_any_id(started: Event, resize: Event | None) -> bool:
    return most_members(started, resize) == started.get("max_replica_size")


def places(members: Sequence[int], owners: Sequence[int] | None, started: Event, resize: Event | None) -> Places:
    """Gives the places at a commit. `owners` is its field, and `started` is of a process that recorded it."""
    most = most_members(started, resize)
    if takes_any_id(started, resize):
        return Places(tuple(members), (), most)
    if owners is None:
        configured = started.get("group_size") or 0
        # A newcomer's file may have the new size, and an absent `owners` refers to the one that the job began with.
        is_edited = resize and resize["value"] == configured
        owners = range(max(members, default=-1) + 1 if is_edited else configured)
    # A fixed batch may have more shares than members, and then a share's last reader need not be missed.
    absent = sorted(set(owners) - set(members) - {-1})
    return Places(tuple(members), tuple(absent[: max(most - len(members), 0)]), most)


@dataclass
class Stretch:
    """Commits in a row with the same places."""

    places: Places
    first: Commit
    last: Commit
    steps: int


def stretches(tree: Tree, commits: Iterable[Commit]) -> list[Stretch]:
    """Divides commits that are in the order of their times."""
    resizes = Commands.among(tree.others).resizes
    found: list[Stretch] = []
    given, known = 0, None
    for commit in commits:
        while given < len(resizes) and resizes[given]["time"] < commit.time:
            given += 1
        if (facts := (commit.members, commit.owners, commit.source, given)) != known:
            known, resize = facts, resizes[given - 1] if given else None
            now = places(commit.members, commit.owners, commit.source.started or {}, resize)
            if not found or found[-1].places != now:
                found.append(Stretch(now, commit, commit, 0))
        found[-1].last = commit
        found[-1].steps += commit.steps
    return found


def successors(before: Stretch, after: Stretch) -> dict[int, int]:
    """Gives, for each replica that lost its place to another between two stretches, that other."""
    gone, new = before.places.replicas - after.places.replicas, set(after.places.members) - before.places.replicas
    shares = zip(before.last.owners or itertools.count(), after.first.owners or range(after.places.size), strict=False)
    same_share = {old: owner for old, owner in shares if old in gone and owner in new}
    rest = zip(sorted(gone - same_share.keys()), sorted(new - set(same_share.values())), strict=False)
    return same_share | dict(rest)
