"""Deals the shares of an exact step to its members, by their measured pace.

Each member gets a run of neighbouring shares, in the order of the ids. So it can add most of them up by itself.
"""

import functools
import heapq
import itertools
import statistics
from collections.abc import Sequence

from titan_elastic.protocol.members import MemberState

_SLACK = 1.1
"""A share that moves costs a new reader, so a deal stays while its step takes at most so much longer than the best."""


def deal(members: Sequence[MemberState]) -> dict[int, range]:
    """Gives each member's shares, by replica. Each has at least one, so that its pace stays known."""
    assert members[0].pins
    paces, held = tuple(s.share_seconds for s in members), tuple(s.shares_held for s in members)
    ends = itertools.pairwise(itertools.accumulate(counts(members[0].pins.shares, paces, held), initial=0))
    return {state.replica: range(*each) for state, each in zip(members, ends, strict=True)}


@functools.lru_cache(maxsize=1)
def counts(total: int, paces: tuple[float, ...], held: tuple[int, ...]) -> tuple[int, ...]:
    """Gives how many shares each member gets. A pace is the seconds for one share, or 0 where it is not known yet."""
    usual = statistics.median([pace for pace in paces if pace] or [1.0])
    known = [pace or usual for pace in paces]

    def seconds(each: Sequence[int]) -> float:
        return max(count * pace for count, pace in zip(each, known, strict=True))

    best, even = _quickest(total, known), _quickest(total, [1.0] * len(known))
    whole = (each for each in (held, even, best) if sum(each) == total and all(each))
    return next((each for each in whole if seconds(each) <= _SLACK * seconds(best)), best)


def _quickest(total: int, paces: Sequence[float]) -> tuple[int, ...]:
    """Gives each further share to the member that would be done with it first."""
    found = [1] * len(paces)
    heap = [(2 * pace, place) for place, pace in enumerate(paces)]
    heapq.heapify(heap)
    for _ in range(total - len(paces)):
        place = heap[0][1]
        found[place] += 1
        heapq.heapreplace(heap, ((found[place] + 1) * paces[place], place))
    return tuple(found)
