"""A view: the replicas that took a round together, and that take the next among themselves, with no lighthouse."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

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
    """When this replica came to that round. It may have read the outcome much later, after a freeze."""
    former: tuple[frozenset[str], ...] = ()
    """The voters of earlier views, of which half or more may not have heard that those were replaced."""

    @functools.cached_property
    def incarnations(self) -> tuple[str, ...]:
        return tuple(state.incarnation for state in self.states)

    def of_voters(self) -> "View":
        states = tuple(state for state in self.states if state.incarnation in self.voters)
        return replace(self, states=states)

    def is_majority(self, some: Collection[str], dead: Collection[str]) -> bool:
        """Says whether these are more than half of the voters, the dead aside. No two disjoint sets can be."""
        return _is_majority(some, self.voters.difference(dead))

    def in_doubt(self, came: Collection[str], dead: Collection[str]) -> frozenset[str]:
        """Gives the absent who may still hold a former view, if they could take those who came for a minority of it."""
        living = (each.difference(dead) for each in self.former)
        return frozenset().union(*(each.difference(came) for each in living if not _is_majority(came, each)))

    def was_majority(self, some: Collection[str], dead: Collection[str]) -> bool:
        """Says whether these could have gone on by a former view, with no lighthouse."""
        return any(_is_majority(some, each.difference(dead)) for each in self.former)

    def could_go_on_without(self, some: Collection[str], dead: Collection[str]) -> bool:
        """Says whether the others are a majority of this view, or of a former one that they may still hold."""
        others = self.voters.union(*self.former).difference(some)
        return self.is_majority(others, dead) or self.was_majority(others, dead)

    def along_with(self, other: "View") -> "View":
        """Gives a view by which the majorities of both could go on."""
        return replace(self, former=tuple(dict.fromkeys((*self.former, other.voters, *other.former))))

    def known_to(self, some: Collection[str]) -> "View":
        """Notes that these incarnations have heard of this view."""
        if not self.former:
            return self
        return replace(self, former=tuple(each for each in self.former if not _is_majority(some, each)))

    def replacing(self, last: "View", present: Sequence[MemberState], gone: Collection[str]) -> "View":
        """Gives this view as the result of a direct round of `last`. Those that are `gone` vote no more."""
        if self.voters == last.voters and not last.former:
            return self
        rounds = {state.incarnation: state.round for state in last.states}
        heard = {s.incarnation for s in present if not s.in_view or s.round > rounds.get(s.incarnation, s.round)}
        # The leader has ruled out enough of the absent to hold this round, so only those who came are in doubt.
        unsure = {state.incarnation for state in present} - heard
        former = tuple(each for each in last.known_to(heard).former if each & unsure)
        voters = last.voters.difference(gone)
        if self.voters != voters:
            former += (voters,)
        return replace(self, former=tuple(dict.fromkeys(left for each in former if (left := each.difference(gone)))))


def _is_majority(some: Collection[str], voters: frozenset[str]) -> bool:
    return 2 * len(voters.intersection(some)) > len(voters)


def view_after(plan: Plan, present: Sequence[MemberState], stride: int, now: float) -> View | None:
    """Gives the view that follows from a plan, or None where the next round is the lighthouse's."""
    if plan.action == "train":
        states, voters = plan.in_group, plan.busy
    else:
        guests = {*plan.followers, *(state.incarnation for state in (*plan.leavers, *plan.spares))}
        states = tuple(state for state in present if state.incarnation not in guests)
        holders = [state for state in plan.holders or states if state.has_state]
        best = max(((state.era, state.step) for state in holders), default=(0, 0))
        voters = tuple(state for state in states if state.has_state and (state.era, state.step + stride) >= best)
    names = frozenset(state.incarnation for state in voters)
    # A leader stays one for as long as it can, so that guests find it where they left it.
    states = tuple(sorted(states, key=lambda s: (s.incarnation not in names, not s.leads, s.replica)))
    if plan.action == "wait" or not voters or any(is_cut(states[0], state) for state in states):
        return None
    return View(states, names, now)
