"""Chooses who trains together and who heals from whom, where there are too many, or not all reach one another."""

from collections import Counter
from collections.abc import Sequence

from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.shares import Size

_REJECTIONS_TO_SEARCH = 3
_MOST_DONORS = 4
_DONORS_TO_TRAIL = 2
"""Each copies the gradients of every step. With one, its death would cost the spare its place."""


def is_cut(one: MemberState, other: MemberState) -> bool:
    return other.incarnation in one.cut_from or one.incarnation in other.cut_from


def is_outside(state: MemberState, size: Size) -> bool:
    return size.excludes(state.replica, spare=state.spare)


def connected(states: tuple[MemberState, ...]) -> tuple[MemberState, ...]:
    """Leaves out the replica with the most cut links, again and again, until all that are left reach one another."""
    while any(state.cut_from for state in states):
        cuts = Counter(one.replica for one in states for other in states if is_cut(one, other))
        if not cuts:
            break
        worst = max(states, key=lambda state: (cuts[state.replica], state.suspicion, state.replica))
        states = tuple(state for state in states if state is not worst)
    return states


def surplus_among(holders: tuple[MemberState, ...], size: Size, least: int) -> tuple[MemberState, ...]:
    """Gives the holders for whom the next step has no room. Those who are members stay that."""
    staying = tuple(state for state in holders if not state.is_leaving)
    ready = sum(state.ready and not state.replica_exit for state in staying)
    if any(state.trails for state in staying) and ready >= least and not 0 < size.most < ready:
        return tuple(state for state in staying if not state.ready)  # Finished sync intervals are committed first.
    if not 0 < size.most < len(staying):
        return ()
    linked = connected(staying)

    def rank(state: MemberState) -> tuple[bool, ...]:
        outside = is_outside(state, size)
        return not state.has_state, outside, state not in linked, not state.ready, not state.is_member, state.spare

    return tuple(sorted(staying, key=rank)[size.most :])


def joining_among(healers: Sequence[MemberState], members: Sequence[MemberState], size: Size) -> list[MemberState]:
    """Gives the healers for whom there is room, the nearest to the members' state first."""
    room = size.room_beside(sum(not state.is_leaving for state in members))
    chosen = sorted(healers, key=lambda state: (not state.trails, state.whole_at < 0, state.spare))[:room]
    return [state for state in healers if state in chosen]


def without_suspects(members: tuple[MemberState, ...], least: int) -> tuple[MemberState, ...]:
    """Searches for the members that make a step fail, though every link seems to work.

    Those that were to blame before go first, at the first rejection. From the third, each member sits out in turn, then
    each two neighbours, and so on down to `least` members.
    """
    rejections = max(state.rejections for state in members)
    if not rejections:
        return members
    order = sorted(members, key=lambda state: (state.suspicion, state.replica), reverse=True)
    if rejections < _REJECTIONS_TO_SEARCH:
        out = [state for state in order if state.suspicion]
    else:
        more, first = divmod(rejections - _REJECTIONS_TO_SEARCH, len(order))
        out = (order[first:] + order[:first])[: more + 1]
    out = out[: len(members) - least]
    return tuple(state for state in members if state not in out)


def pair_with_donors(healers: Sequence[MemberState], holders: Sequence[MemberState]) -> dict[str, MemberState]:
    """Gives a donor by the incarnation of each healer that can have one: one in reach, and that failed it least lately.

    A donor serves one healer, so the holders double each round, and no donor's link is shared.
    """
    free, donors = list(holders), {}
    for healer in healers:
        failed = {incarnation: place for place, incarnation in enumerate(healer.failed_donors, 1)}
        if in_reach := [holder for holder in free if not is_cut(healer, holder)]:
            donor = donors[healer.incarnation] = min(in_reach, key=lambda holder: failed.get(holder.incarnation, 0))
            free.remove(donor)
    return donors


def donors_to_follow(place: int, members: Sequence[MemberState]) -> tuple[MemberState, ...]:
    """Gives the donors of the follower at that place. The first forwards the steps, and each follower has another."""
    first = place % len(members)
    return (*members[first:], *members[:first])[:_MOST_DONORS]


def donors_of_spare(spare: MemberState, members: Sequence[MemberState]) -> tuple[MemberState, ...]:
    """Gives donors that stay the same while other members come and go, and that differ from spare to spare."""
    order = sorted(members, key=lambda state: fingerprint(state.replica, spare.replica))
    return tuple(order[: _DONORS_TO_TRAIL if spare.trails else _MOST_DONORS])
