"""The collectives of one step between replicas, each followed by the vote of this replica's ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from titan_elastic.protocol import guards
from titan_elastic.protocol.effects import Connect, Exchange, Exchanged, Offer, Procedure, Reduce
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import Failure


class Agreed(NamedTuple):
    """Is the same on every member. Unless the verdict is to apply, the gradients were not reduced."""

    verdict: guards.Verdict
    offers: list[Offer]


def exchange(
    ledger: Ledger, plan: Plan, progress: Progress, judge: Callable[[Sequence[Offer]], guards.Verdict], *, abstain: bool
) -> Procedure[Agreed | str | None]:
    """Gives the reason to reject the step, or None where a member abstains. All ranks take a step, or none does."""
    state = progress.lineage + progress.detour + (f" {ledger.digest}" if plan.writers else "")
    answers: list[Exchanged] = yield Exchange(state, abstain)
    if problem := find_problem(ledger, answers):
        return problem
    if any(theirs != state for theirs, _ in answers[0].offers):
        return "the members' states differ" if plan.writers else "a member is at another step"
    offers = [offer for _, offer in answers[0].offers if offer]
    if len(offers) < len(plan.busy):
        return None
    verdict = judge(offers)
    unreduced = verdict.action == "apply" and not all(answer.reduced for answer in answers)
    return (unreduced and find_problem(ledger, (yield Reduce()))) or Agreed(verdict, offers)


def is_brief(ledger: Ledger, plan: Plan) -> bool:
    """Says whether a passenger can wait out the members' passes inside a collective."""
    return max(state.step_seconds for state in plan.busy) < ledger.peer_timeout / 4


def connect_early(ledger: Ledger, plan: Plan) -> Procedure[str | None]:
    """Lets the reduction with a passenger overlap the passes. Gives the reason to reject the step, if there is one."""
    return find_problem(ledger, (yield Connect())) if plan.passengers and is_brief(ledger, plan) else None


def find_problem(ledger: Ledger, answers: Sequence[object]) -> str | None:
    if failure := next((answer for answer in answers if isinstance(answer, Failure)), None):
        return failure.message
    # A replica that wakes late may find all that it needs waiting in its sockets, long after the others went on.
    return None if ledger.linked else "a member died, or gave the step up"


def round_id(plan: Plan) -> list[tuple[str, int]]:
    return [(state.incarnation, state.round) for state in plan.busy]


def next_lineage(before: Progress, step: int, plan: Plan) -> str:
    return fingerprint(before.lineage, step, round_id(plan))
