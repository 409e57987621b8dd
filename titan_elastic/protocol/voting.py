"""The collectives of one step between replicas, each followed by the vote of this replica's ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from titan_elastic.protocol import guards, pacing
from titan_elastic.protocol.effects import Connect, Exchange, Exchanged, JoinGroup, Offer, Procedure, Reduce
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.methods import Method
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import Failure


class Agreed(NamedTuple):
    """Is the same on every member. Unless the verdict is to apply, the gradients were not reduced."""

    verdict: guards.Verdict
    offers: list[Offer]
    digest: str = ""
    """Of the state that the step begins from, where the plan has the members compare that."""


def exchange(
    ledger: Ledger, plan: Plan, method: Method, progress: Progress, *, abstain: bool
) -> Procedure[Agreed | str | None]:
    """Gives the reason to reject the step, or None where a member abstains. All ranks take a step, or none does."""
    state = progress.lineage + progress.detour
    shows_digest = plan.examines and ledger.me not in plan.passengers
    answers: list[Exchanged] = yield Exchange(f"{state}:{ledger.digest}" if shows_digest else state, abstain)
    if problem := find_problem(ledger, answers):
        return problem
    shown = [each.partition(":") for each in {theirs for theirs, _ in answers[0].offers}]
    if any(theirs != state for theirs, *_ in shown):
        return "a member is at another step"
    if len(digests := [digest for *_, digest in shown if digest]) > 1:
        return "the members' states differ"
    offers = [offer for _, offer in answers[0].offers if offer]
    if len(offers) < len(plan.busy):
        return None
    verdict = method.judge(progress, offers)
    unreduced = verdict.action == "apply" and not all(answer.reduced for answer in answers)
    return (unreduced and find_problem(ledger, (yield Reduce()))) or Agreed(verdict, offers, *digests)


def join_group(ledger: Ledger, plan: Plan) -> None:
    ledger.group, ledger.in_group = plan.group, frozenset(state.incarnation for state in plan.in_group)
    waits_for_passes = ledger.me in plan.passengers and not ledger.rules.has_intervals
    patience = 3 * max(state.step_seconds for state in plan.busy) if waits_for_passes else 0.0
    dealt = pacing.deal(plan.busy) if ledger.rules.size.exact else None
    shares = tuple(dealt.get(state.replica, range(0)) for state in plan.in_group) if dealt else ()
    ledger.notices.append(JoinGroup(ledger.group, plan.in_group, patience, shares))


def leave_the_absent(ledger: Ledger, present: Sequence[MemberState]) -> None:
    """Says goodbye to a group that this round goes on without.

    Should this replica end before its next step, the absent would else take that for proof that it never went on.
    """
    if ledger.group and not ledger.in_group <= {state.incarnation for state in present}:
        ledger.leave_group()


def connect_early(ledger: Ledger, plan: Plan) -> Procedure[str | None]:
    """Connects a new group before the passes, so that they overlap its reduction and a death in them is seen.

    Gives the reason to reject the step, if there is one.
    """
    is_new = len(plan.in_group) > 1 and ledger.me.group != plan.group
    if not is_new or ledger.rules.has_intervals:
        return None
    return find_problem(ledger, (yield Connect()))


def find_problem(ledger: Ledger, answers: Sequence[object]) -> str | None:
    if failure := next((answer for answer in answers if isinstance(answer, Failure)), None):
        return failure.message
    # A replica that wakes late may find all that it needs waiting in its sockets, long after the others went on.
    return None if ledger.linked else "a member died, or gave the step up"


def round_id(plan: Plan) -> list[tuple[str, int]]:
    return [(state.incarnation, state.round) for state in plan.busy]


def next_lineage(before: Progress, step: int, plan: Plan) -> str:
    return fingerprint(before.lineage, step, round_id(plan))
