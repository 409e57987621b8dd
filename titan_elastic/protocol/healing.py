"""Brings a replica that is behind up to the job's state, and keeps it out while it could not train with the others."""

from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.protocol import copies, inventory
from titan_elastic.protocol.effects import CheckLinks, Fetch, Install, Procedure, StopServing
from titan_elastic.protocol.exits import Exit, Stop, backoff
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.requests import Failure, Peer
from titan_elastic.protocol.restoring import restore_own
from titan_elastic.protocol.selection import is_cut
from titan_elastic.protocol.waiting import PROBE_SECONDS

_MOST_FAILURES = 10
_COMMITS_TO_CLEAR = 10


def heal(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Replaces this replica's state with the donor's. Either every rank loads it, or none does."""
    donor, began, replaced = plan.donors[ledger.me.incarnation], ledger.now, ledger.progress.lineage
    fetched = yield Fetch(donor)
    for rank, answer in enumerate(fetched):
        if isinstance(answer, Failure):
            yield from _failed(ledger, plan, donor, f"rank {rank}: {answer.message}")
            return
    (progress, *_) = yield Install()
    # The transfer has a checksum, so what arrived is what the donor examined.
    ledger.replace_state(progress, donor.digest)
    ledger.healed, ledger.generation = True, max(state.generation for state in plan.holders)
    ledger.heals.failures, ledger.heals.failed_donors, ledger.heals.commits = 0, (), 0
    ledger.learn_of(copies.saved_for(ledger.me, plan.saved), replace=True)
    ledger.saves.elsewhere, ledger.rewind = max(saved.step for saved in plan.saved.values()), donor.rewind
    fields = {"step": donor.step, "donor": donor.replica, "lineage": donor.lineage, "replaced": replaced}
    for rank, size in enumerate(fetched):
        ledger.record(events.REPLICA_HEALED, rank, **fields, bytes=size, seconds=round(ledger.now - began, 4))
    ledger.adopt()
    inventory.clear_own_entries(ledger, plan.holders)
    yield from restore_own(ledger)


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
        heals.suspicion += 1
        timeout = ledger.peer_timeout
        heals.backoff_until = ledger.now + backoff(heals.suspicion, first=2 * timeout, longest=32 * timeout)
        heals.left_out_at = None
    elif plan.action == "train" and me in plan.holders:
        tested = me not in plan.busy and me.rejections and not any(is_cut(me, other) for other in plan.busy)
        heals.left_out_at = ledger.version if tested else None
    if heals.commits >= _COMMITS_TO_CLEAR:
        heals.suspicion = 0


def reason_to_sit_out(ledger: Ledger, plan: Plan) -> str | None:
    """Gives the link that keeps this replica from the members of a `train` plan, if one does."""
    if cut := [state for state in plan.busy if is_cut(ledger.me, state)]:
        unreached = f"replica {cut[0].replica} cannot reach it at {ledger.me.address}"
        return f"it sits out, since {f'it {own}' if (own := ledger.links.problem_with(cut)) else unreached}"
    return None


def _failed(ledger: Ledger, plan: Plan, donor: MemberState, problem: str) -> Procedure[None]:
    heals = ledger.heals
    ledger.notices.append(StopServing())
    ledger.record(events.HEAL_FAILED, donor=donor.replica, reason=problem)
    heals.failures += 1
    heals.failed_donors = (*(each for each in heals.failed_donors if each != donor.incarnation), donor.incarnation)
    if heals.failures >= _MOST_FAILURES:
        message = f"{heals.failures} heals in a row failed, the last from {donor.address} ({problem})"
        raise Stop(Exit(outcome="failed", reason="heal_failed", message=message))
    if not ledger.replica_exit:
        yield from check_links(ledger, plan.holders)
    heals.backoff_until = ledger.now + backoff(heals.failures, first=0.25, longest=30)
