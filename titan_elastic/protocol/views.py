"""A view: the replicas that took a round together, and that take the next among themselves, with no lighthouse."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.selection import is_cut


@dataclass(frozen=True)
class View:
    states: tuple[MemberState, ...]
    """Those that the next round waits for, in the order in which they lead it. Any other replica is a guest."""
    voters: frozenset[str]
    """The incarnations among them that have the job's state, or lack only its last commit."""
    formed_at: float

    @functools.cached_property
    def incarnations(self) -> tuple[str, ...]:
        return tuple(state.incarnation for state in self.states)

    def of_voters(self) -> "View":
        states = tuple(state for state in self.states if state.incarnation in self.voters)
        return View(states, self.voters, self.formed_at)

    def is_majority(self, some: Collection[str], dead: Collection[str]) -> bool:
        """Says whether these are more than half of the voters, the dead aside. No two disjoint sets can be."""
        living = self.voters.difference(dead)
        return 2 * len(living.intersection(some)) > len(living)


def view_after(plan: Plan, present: Sequence[MemberState], stride: int, now: float) -> View | None:
    """Gives the view that follows from a plan, or None where the next round is the lighthouse's."""
    if plan.action == "train":
        states, voters = plan.in_group, plan.busy
    else:
        states = tuple(s for s in present if s not in plan.leavers and s.incarnation not in plan.followers)
        holders = [state for state in plan.holders or states if state.has_state]
        best = max(((state.era, state.step) for state in holders), default=(0, 0))
        voters = tuple(state for state in states if state.has_state and (state.era, state.step + stride) >= best)
    names = frozenset(state.incarnation for state in voters)
    # A leader stays one for as long as it can, so that guests find it where they left it.
    states = tuple(sorted(states, key=lambda s: (s.incarnation not in names, not s.leads, s.replica)))
    if plan.action == "wait" or not voters or any(is_cut(states[0], state) for state in states):
        return None
    return View(states, names, now)
