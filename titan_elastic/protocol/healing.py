"""Brings a replica that is behind up to the job's state, and keeps it out while it could not train with the others."""

import contextlib
from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.protocol import pieces
from titan_elastic.protocol.effects import CheckLinks, Procedure
from titan_elastic.protocol.exits import Exit, Stop, backoff
from titan_elastic.protocol.ledger import Ledger, PartialCopy
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.pieces import Setback
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.requests import Peer
from titan_elastic.protocol.selection import donors_to_follow, is_cut
from titan_elastic.protocol.waiting import PROBE_SECONDS

_MOST_FAILURES = 10
_COMMITS_TO_CLEAR = 10


def heal_with_a_pause(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Replaces this replica's state with the donor's, while the members pause. Every rank takes it, or none does."""
    donor = plan.donors[ledger.me.incarnation]
    try:
        if not (yield from _finish_copy(ledger, plan, donor)):
            yield from _fill((yield from pieces.begin(ledger, donor)), donor, ledger.peer_timeout)
    except Setback as setback:
        yield from _failed(ledger, plan, donor, str(setback))
    else:  # The transfer has a checksum, so what arrived is what the donor examined.
        yield from pieces.install(ledger, plan, donor, donor.digest)


def _finish_copy(ledger: Ledger, plan: Plan, donor: MemberState) -> Procedure[bool]:
    """Makes use of the pieces that this replica got before the pause. False if they are of none."""
    if not ((copy := ledger.heals.copy) and copy.held):
        return False
    donors, replays = donors_to_follow(0, plan.holders), ledger.setup.can_follow
    with contextlib.suppress(Setback):
        while replays and copy.step < donor.step and (yield from pieces.replay_next(ledger, copy, donors, 0.0)):
            pass
    if copy.lineage != donor.lineage:
        return False
    yield from _fill(copy, donor, ledger.peer_timeout)
    return (yield from pieces.own_digest()) == donor.digest


def _fill(copy: PartialCopy, donor: MemberState, patience: float) -> Procedure[None]:
    if not copy.whole and (problem := (yield from pieces.fetch_pieces(copy, (donor,), patience))):
        raise Setback(problem)
    yield from pieces.fetch_record(copy, (donor,), donor.detour, patience)


def check_links(ledger: Ledger, states: Sequence[MemberState]) -> Procedure[None]:
    """Finds out which of these replicas some rank of this one cannot reach. The next plan then keeps the two apart."""
    peers = [state for state in states if state.incarnation != ledger.me.incarnation]
    timeout = min(ledger.connect_timeout, PROBE_SECONDS)
    answers = yield CheckLinks([Peer(state.incarnation, state.address) for state in peers], timeout)
    problems = {incarnation: problem for of_rank in reversed(answers) for incarnation, problem in of_rank.items()}
    ledger.links.found_cut(peers, problems, ledger.now)


def note_place(ledger: Ledger, plan: Plan) -> None:
    """Has a replica stay away for a while, if a step that failed with it then succeeded without it."""
    heals, me = ledger.heals, ledger.me
    if heals.left_out_at == ledger.version and plan.holders and me not in plan.holders:
        stay_away(ledger)
        heals.left_out_at = None
    elif plan.action == "train" and me in plan.holders:
        tested = me not in plan.busy and me.rejections and not any(is_cut(me, other) for other in plan.busy)
        heals.left_out_at = ledger.version if tested else None
    if heals.commits >= _COMMITS_TO_CLEAR:
        heals.suspicion = 0


def stay_away(ledger: Ledger) -> None:
    """Lets the members train for a while, and for longer each time that this replica has held them up."""
    heals, timeout = ledger.heals, ledger.peer_timeout
    heals.suspicion, heals.copy = heals.suspicion + 1, None
    heals.backoff_until = ledger.now + backoff(heals.suspicion, first=2 * timeout, longest=32 * timeout)


def reason_to_sit_out(ledger: Ledger, plan: Plan) -> str | None:
    """Gives the link that keeps this replica from the members of a `train` plan, if one does."""
    if cut := [state for state in plan.busy if is_cut(ledger.me, state)]:
        unreached = f"replica {cut[0].replica} cannot reach it at {ledger.me.address}"
        return f"it sits out, since {f'it {own}' if (own := ledger.links.problem_with(cut)) else unreached}"
    return None


def _failed(ledger: Ledger, plan: Plan, donor: MemberState, problem: str) -> Procedure[None]:
    heals = ledger.heals
    ledger.record(events.HEAL_FAILED, donor=donor.replica, reason=problem)
    heals.failures += 1
    heals.failed_donors = (*(each for each in heals.failed_donors if each != donor.incarnation), donor.incarnation)
    if heals.failures >= _MOST_FAILURES:
        message = f"{heals.failures} heals in a row failed, the last from {donor.address} ({problem})"
        raise Stop(Exit(outcome="failed", reason="heal_failed", message=message))
    if not ledger.replica_exit:
        yield from check_links(ledger, plan.holders)
    heals.backoff_until = ledger.now + backoff(heals.failures, first=0.25, longest=30)
