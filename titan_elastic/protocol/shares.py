"""Decides how many shares the data is dealt into, and which member reads which. A replica's id is not its share.

A new deal is part of a step: all members work it out from the same state, and it holds once that step commits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from titan_elastic.config.exactness import is_exact
from titan_elastic.config.live import SIZE
from titan_elastic.config.resolve import accumulation, group_size
from titan_elastic.config.schema import Settings
from titan_elastic.protocol.commands import Commands, latest_on
from titan_elastic.protocol.dealing import deal_shares

NOBODY = -1
_SLACK = 1.1
"""Each share costs a reader, so a fixed batch has fewer where its busiest member has at most so much more to do."""


class Size(NamedTuple):
    """What the settings, and any `resize`, say of a job's size."""

    configured: int = 0
    """The `group_size` to which the batch's settings refer. 0 where the size is not known."""
    most: int = 0
    """The most members of a step. 0 for no limit."""
    follows: bool = False
    """Any id may join, and nobody counts as missing below `most`."""
    passes: int = 1
    """Of each member, at the configured size."""
    fixed: bool = False
    absence_steps: int = 0
    exact: bool = False
    """The number of shares is in the job's `Pins`, and `pacing` deals them. No `Assignment` is used."""

    @property
    def expected(self) -> int:
        """Gives the number of replicas that a start waits for."""
        return self.configured if self.follows else self.most

    @property
    def all_passes(self) -> int:
        return self.passes * self.configured

    def room_beside(self, members: int) -> int | None:
        """Gives the number of members that may yet join, or None for any number."""
        return max(self.most - members, 0) if self.most else None

    def excludes(self, replica: int, *, spare: bool) -> bool:
        return not (spare or self.follows) and 0 < self.most <= replica


def size_of(settings: Settings, commands: Commands) -> Size:
    """`settings` have the commands' values."""
    ft, configured, resize = settings.fault_tolerance, group_size(settings), latest_on(commands, SIZE)
    most = int(resize.value) if resize.value and not resize.is_an_edit else ft.max_replica_size or configured
    fixed, passes = ft.enable and ft.global_batch == "fixed", accumulation(settings)
    follows = most == ft.max_replica_size
    most = min(most, passes * configured) if fixed else most  # A relaunch may have made the batch smaller.
    return Size(configured, most, follows, passes, fixed, ft.absence_steps, is_exact(settings))


class Portion(NamedTuple):
    """What one member reads for a step."""

    shares: tuple[int, ...]
    dealt: int
    """The number of shares that the data is dealt into. 0 where the size is not known."""
    passes: int
    """For each share."""


class Assignment(NamedTuple):
    """Is stored in checkpoints, as a list in this order."""

    owners: tuple[int, ...] = ()
    """By share, the replica that reads it, or last did."""
    behind: tuple[int, ...] = ()
    """By share, the steps in which it was not read since it was dealt, or of a fixed batch not by its owner."""
    configured: int = 0
    most: int = 0
    """This field and the last are of the `Size` for which the data was dealt."""

    def portions(self, members: Sequence[int], size: Size) -> dict[int, Portion]:
        if not self.owners:
            return {member: Portion((member,), 0, size.passes) for member in members}
        count = len(self.owners)
        shares = deal_shares([self.owners.index(member) for member in members], count, fixed=size.fixed)
        passes = size.all_passes // count if size.fixed else size.passes
        return {self.owners[own]: Portion(tuple(each), count, passes) for own, each in shares.items()}

    def after(self, members: Sequence[int], steps: int, size: Size) -> "Assignment":
        """Gives it as it is once those members have committed so many steps."""
        shares = list(zip(self.owners, self.behind, strict=True))
        if size.fixed:  # No data falls behind, and an owner that stays away only loses its place.
            away = [0 if owner in members or owner == NOBODY else lag + steps for owner, lag in shares]
            owners = (
                NOBODY if lag >= size.absence_steps else owner for (owner, _), lag in zip(shares, away, strict=True)
            )
            return self._replace(owners=tuple(owners), behind=tuple(away))
        if len(members) >= len(self.owners):
            return self
        behind = [lag + steps * (owner not in members) for owner, lag in shares]
        least = min(behind)
        return self._replace(behind=tuple(lag - least for lag in behind))


def assign(before: Assignment, members: Sequence[int], size: Size) -> Assignment:
    """Gives each member of the next step a share. It keeps the deal, and the owners, wherever it can."""
    if not size.configured:
        return Assignment()
    count, is_resized = len(before.owners), (before.configured, before.most) != (size.configured, size.most)
    if size.fixed:
        count = _fixed_count(count, size)
    elif is_resized or len(members) > count:
        count = max(size.expected, len(members))
    found = _with_owners(_dealt(count, size) if is_resized or count != len(before.owners) else before, members)
    unread = (lag for owner, lag in zip(found.owners, found.behind, strict=True) if owner not in members)
    if not size.fixed and len(members) < count and max(unread) >= size.absence_steps:
        return _with_owners(_dealt(len(members), size), members)
    return found


def most_shares(size: Size) -> int:
    """Gives the number of shares that a job of that size needs once all its members are there. 0 if it is exact."""
    if size.exact:
        return 0
    return _fixed_count(0, size) if size.fixed else size.most


def rate_factor(settings: Settings, members: int) -> float:
    """Gives what `fault_tolerance.lr_scaling` multiplies the learning rate by, in a step of so many members."""
    if not (scaling := settings.fault_tolerance.lr_scaling) or not members:
        return 1.0
    ratio = members / group_size(settings)
    return ratio if scaling == "linear" else math.sqrt(ratio)


def _fixed_count(now: int, size: Size) -> int:
    """Gives a number of equal shares with which the busiest of the whole group has about as few passes as can be."""
    total, most = size.all_passes, size.most

    def is_good(count: int) -> bool:
        divides = count >= most and not total % count
        return divides and math.ceil(count / most) * (total // count) <= _SLACK * math.ceil(total / most)

    return most if most == size.configured else next(filter(is_good, (now, *range(most, total + 1))))


def _dealt(count: int, size: Size) -> Assignment:
    owners = tuple(share if share < size.expected else NOBODY for share in range(count))
    return Assignment(owners, (0,) * count, size.configured, size.most)


def _with_owners(before: Assignment, members: Sequence[int]) -> Assignment:
    """Gives a newcomer the share of its own number if that is free, and else the one that is furthest behind."""
    if not (newcomers := set(members).difference(before.owners)):
        return before
    owners = list(before.owners)
    free = {share for share, owner in enumerate(owners) if owner not in members}
    for share in newcomers & free:
        owners[share] = share
    others = sorted(free - newcomers, key=lambda share: (-before.behind[share], share))
    for share, member in zip(others, sorted(newcomers - free), strict=False):
        owners[share] = member
    return before._replace(owners=tuple(owners))
