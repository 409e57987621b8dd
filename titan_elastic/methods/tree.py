"""The one order in which the shares of an exact step are added: neighbours, then neighbouring pairs, and so on.

Whoever holds a whole branch of that tree can add it up, and gets the bits that anyone else would. So a member with many
neighbouring shares keeps and sends a few sums, and not a gradient for each.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class TreeSum(Generic[T]):
    """Takes branches from left to right, and adds each to its neighbour as soon as both are there."""

    def __init__(self, total: int, add: Callable[[T, T], T]) -> None:
        self._total = total
        self._add = add
        self.branches: dict[range, T] = {}
        """The sums so far, by their shares. Once all `total` are in, there is one."""

    def append(self, shares: range, value: T) -> None:
        while self.branches and self._are_a_pair(left := next(reversed(self.branches)), shares):
            shares, value = range(left.start, shares.stop), self._add(self.branches.pop(left), value)
        self.branches[shares] = value

    def _are_a_pair(self, left: range, right: range) -> bool:
        is_whole = len(right) == len(left) or (len(right) < len(left) and right.stop == self._total)
        return is_whole and left.start % (2 * len(left)) == 0


def branches_of(shares: range, total: int) -> list[range]:
    """Gives the fewest branches that make up a run of shares."""
    found = TreeSum[int](total, max)
    for share in shares:
        found.append(range(share, share + 1), 0)
    return list(found.branches)
