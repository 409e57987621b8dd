"""Decides when a slow member ends its sync interval, where a sync does not wait for the slowest.

An inner step cannot be broken off. So a member does not begin one that would end after the sync is due, and learns in
two ways when that is:

- Members that have taken all their inner steps *call* for the sync. It is due a *grace* after enough of them have.
- A call comes too late for a member whose step is much longer than the grace. So one that is known to be slow also
  works out, from the paces in the member states, when the others will call.
"""

import math
from collections.abc import Collection, Sequence

from titan_elastic.protocol.members import MemberState

GRACE = 0.05
"""As a share of the interval."""
_SLOW = 1.25
"""Paces closer than this differ by noise, so such members end their intervals only when they are called."""


class Cutoff:
    def __init__(self, me: MemberState, members: Sequence[MemberState], needed: int, began: float) -> None:
        """`needed` members have to be ready for a sync. The interval `began` at that time."""
        self._others = {state.incarnation for state in members if state != me}
        self._needed = needed
        self._began = self._now = began
        self._called_for = math.inf
        self._next_step_ends = began
        paces = sorted(state.share_seconds or math.inf for state in members)
        pace = paces[min(needed, len(paces)) - 1]
        self._pace = pace if me.share_seconds > _SLOW * pace else math.inf

    def note(self, now: float, steps: int, callers: Collection[str]) -> None:
        """Takes in how far this member is. It needs one inner step to have anything to bring."""
        if len(self._others.intersection(callers)) >= self._needed:
            # The last call came at some time during the last step. Its beginning is the side that costs no wait.
            self._called_for = min(self._called_for, self._now + GRACE * (self._now - self._began))
        self._now, self._next_step_ends = now, now + (now - self._began) / steps if steps else -math.inf

    def would_miss(self, steps: int) -> bool:
        """Says whether one more inner step would keep those waiting who take so many in this interval."""
        return self._next_step_ends > min(self._called_for, self._began + (1 + GRACE) * steps * self._pace)
