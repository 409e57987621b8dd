"""Judges the commands that change who is in the job, and sends away the replicas whose ids lie outside it."""

from collections.abc import Callable, Sequence

from titan_elastic.config.live import SIZE
from titan_elastic.protocol.commands import latest_on
from titan_elastic.protocol.effects import Strike
from titan_elastic.protocol.exits import Exit, Objection, refusal, sent_away
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.plans import Plan, Rules
from titan_elastic.protocol.selection import is_outside
from titan_elastic.protocol.shares import most_shares

_TOO_FEW = "it would leave"


def reason_to_refuse(ledger: Ledger, wanted: int, plan: Plan) -> str:
    """Says why the job cannot have that many members, if it cannot."""
    rules, size = ledger.rules, ledger.rules.size
    if not ledger.ft.enable:
        return "it needs fault_tolerance.enable = true"
    if not size.configured:
        return "fault_tolerance.group_size is not known, so any replica may join as it is"
    if wanted < rules.min_members:
        return f"fault_tolerance.min_replica_size is {rules.min_members}"
    if size.fixed and wanted > size.all_passes:
        return f"the fixed global batch has {size.all_passes} passes to share out. See training.global_batch_size"
    if size.exact and (pins := plan.holders[0].pins if plan.holders else ledger.pins) and wanted > pins.shares:
        return f"the exact global batch has {pins.shares} shares, and each member needs one"
    if size.fixed and any(state.same_passes for state in plan.holders):
        return "a CUDA graph holds the number of passes in a step. Launch the job with compile.cuda_graphs = false"
    shares = most_shares(size._replace(most=wanted))
    if most := min((s.room_for_shares for s in plan.holders if 0 < s.room_for_shares < shares), default=0):
        return f"it needs {shares} shares of the data, and a source has documents for only {most}"
    flagged = {state.replica for state in plan.holders if state.spare}
    flagged |= {replica for state in plan.holders for replica in state.others_outside if not size.follows}
    follows = wanted == ledger.ft.max_replica_size
    return _too_few_stay(rules, plan, lambda replica: follows or replica < wanted or replica in flagged)


def reason_not_to_drain(rules: Rules, drained: int, present: Sequence[MemberState], plan: Plan) -> str:
    known = {replica for state in present for replica in (state.replica, *state.others_outside)}
    if rules.size.excludes(drained, spare=False) and drained not in known:
        return f"the ids run from 0 to {rules.size.most - 1}, and no spare has that one"
    return _too_few_stay(rules, plan, lambda replica: replica != drained)


def awaits_a_spare(reason: str, present: Sequence[MemberState], plan: Plan) -> bool:
    """Says whether a spare that has missed this round could make that refusal needless. It may also have died."""
    here = {state.replica for state in present}
    is_absent = any(replica not in here for state in plan.holders for replica in state.current_spares)
    return is_absent and reason.startswith(_TOO_FEW)


def send_outsiders_away(ledger: Ledger, present: Sequence[MemberState], plan: Plan) -> bool:
    """Gives this replica a reason to leave, if the job's size excludes its id. Says whether any replica has got one.

    Only an audited quorum knows the size for sure: it may have to come from a checkpoint.
    """
    size, me = ledger.rules.size, ledger.me
    outside = [state for state in present if is_outside(state, size) and not state.replica_exit]
    if me in outside and plan.audited:
        ledger.replica_exit = ledger.replica_exit or _exit_of_outsider(ledger)
        if not ledger.has_state:
            ledger.notices.append(Strike(None))
    return plan.audited and bool(outside)


def _exit_of_outsider(ledger: Ledger) -> Exit:
    most, replica = ledger.rules.size.most, ledger.replica
    resize, in_file = latest_on(ledger.commands, SIZE), ledger.ft.max_replica_size or replica < ledger.ft.group_size
    if resize.value and (in_file or resize.id not in ledger.steering.before_its_launch):
        return sent_away(most)
    message = (
        f"fault_tolerance.replica_id is {replica}, and the ids of this job run from 0 to {most - 1}. Make room with "
        f"`titan-elastic ctl RUN_DIR resize {replica + 1}`, or start it with fault_tolerance.spare = true"
    )
    return refusal(replica, Objection("settings", message))


def _too_few_stay(rules: Rules, plan: Plan, stays: Callable[[int], bool]) -> str:
    current = (*plan.holders, *plan.surplus, *(state for state in plan.spares if state.trails))
    able = {state.replica for state in current if not state.replica_exit}
    if (left := sum(map(stays, able))) < min(rules.min_members, len(plan.holders)):
        return f"{_TOO_FEW} {left} members, and fault_tolerance.min_replica_size is {rules.min_members}"
    return ""
