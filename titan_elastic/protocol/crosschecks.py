"""Plans cross-checks, and judges their results. Like the rest of a plan, it follows from the member states alone.

A step that is checked takes two rounds or more. In the first, the members do their work and the *checkers* also do the
*subject's*. The next round shows the results. If they agree, the step goes on with the work that was kept.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from titan_elastic.protocol.evidence import Checking, Result, Who
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.plans import Check, Plan, Rules, Ruling, States, plan_round

_ROUNDS_FOR_SPARES = 6
"""After so many, a mismatch is judged without a spare that comes to the rounds and brings no result."""


def checking(state: MemberState) -> Checking:
    assert state.checking
    return state.checking


def who(state: MemberState) -> Who:
    return state.replica, checking(state).host


def results_in(states: Sequence[MemberState], basis: str) -> tuple[Result, ...]:
    """Gives the results of one check. Replicas that were cut apart may have begun two, and then one counts."""
    found = sorted({result for state in states for result in checking(state).results if result.basis == basis})
    tasks = [task for task, _ in Counter((result.subject, result.portion) for result in found).most_common(1)]
    return tuple(result for result in found if (result.subject, result.portion) in tasks)


def differ(results: Sequence[Result]) -> bool:
    return len({result.digest for result in results}) > 1


def with_check(plan: Plan, states: Sequence[MemberState]) -> Plan:
    """Gives the plan with what a cross-check needs next, if one is due in its step."""
    if not states[0].checking:
        return plan
    if plan.action != "train":
        is_the_end = plan.final or plan.action == "end" or plan.cause == "all_left"
        return _with_ruling_first(plan, states) if is_the_end else plan
    members, first = plan.busy, checking(plan.busy[0])
    results = results_in(states, first.basis)
    owing = [state.replica for state in members if checking(state).is_owed]
    if not (results or owing or first.is_due):
        return plan
    subject = results[0].subject if results else _next_in_turn(members).replica if first.is_due else owing[0]
    check, rounds = Check(subject, results), max(checking(state).rounds for state in members)
    if differ(results):
        return _arbitrate(plan, check, _spares(plan) if rounds < _ROUNDS_FOR_SPARES else ())
    done, due, spares = {result.who for result in results}, {*owing, subject}, () if rounds else _spares(plan)
    wanted = [state for state in members if state.replica in due and who(state) not in done]
    wanted += [state for state in spares if checking(state).has_unchecked_work and who(state) not in done]
    if len(done) + len(wanted) < 2:
        others = (*spares, *_from_half_a_turn(members, subject))
        if not (helper := next((s for s in others if s not in wanted and who(s) not in done), None)):
            return replace(plan, check=Check(subject))
        wanted.append(helper)
    return _asking(plan, check, wanted) if wanted else replace(plan, check=check)


def with_wait_for_a_third(plan: Plan, states: Sequence[MemberState], quorum: str, rules: Rules) -> Plan:
    """Puts off a ruling that would stop the job, for a member that is away, or a spare that lacks the state."""
    if not (plan.check and plan.check.ruling and plan.check.ruling.stops_the_job):
        return plan
    holders, voters = plan.holders, {result.who for result in plan.check.results}
    is_short = len(holders) < min(rules.size.expected, checking(holders[0]).replicas)
    seen = {state.replica for state in states} | {replica for replica, _ in voters}
    has_spare = any(who(s) not in voters and not (s.replica_exit or s.job_exit) for s in plan.spares)
    has_spare |= any(replica not in seen for state in holders for replica in checking(state).followers)
    if not (is_short or has_spare) or any(checking(state).has_waited for state in holders):
        return plan
    # With room for one more member, and a need for it, the plan is to heal whoever can be that.
    least = len(holders) + len(plan.surplus) + 1
    size = rules.size._replace(most=max(rules.size.most, least)) if has_spare else rules.size
    other = plan_round(states, quorum, replace(rules, min_members=least, size=size))
    if other.final or other.action == "end":  # A spare has a reason of its own to end the job.
        return plan
    message = (
        f"the results of the cross-check of step {holders[0].step + 1} differ, and another replica has to decide. "
        "The job waits for one for half of fault_tolerance.quorum_timeout_seconds"
    )
    return replace(other, message=message) if other.action == "wait" else other


def _with_ruling_first(plan: Plan, states: Sequence[MemberState]) -> Plan:
    """Has a job that stops judge any results that differ. Its next launch may lack the replica that was wrong."""
    for basis in sorted({result.basis for state in plan.holders or plan.leavers for result in checking(state).results}):
        holders = tuple(state for state in plan.holders or plan.leavers if checking(state).basis == basis)
        if holders and differ(results := results_in(states, basis)):
            check = Check(results[0].subject, results, ruling=_judge(results))
            return Plan("judge", holders=holders, busy=holders, saved=plan.saved, audited=plan.audited, check=check)
    return plan


def _arbitrate(plan: Plan, check: Check, spares: States) -> Plan:
    """Asks one more replica at a time, and at last has each compute once more, until that shows who is wrong."""
    if (ruling := _judge(check.results)).decided_by == "majority":
        return _ruling(plan, check, ruling)
    able, voters = (*plan.busy, *spares), {result.who for result in check.results}
    if third := next((state for state in able if who(state) not in voters), None):
        return _asking(plan, check, [third])
    replayed = {result.who for result in check.results if result.is_replay}
    if again := [state for state in able if who(state) not in replayed]:
        return _asking(plan, check, again)
    return _ruling(plan, check, ruling._replace(stops_the_job=not ruling.decided_by))


def _judge(results: Sequence[Result]) -> Ruling:
    """A replica that has got two results is wrong, and has no vote."""
    digests: dict[Who, set[str]] = {}
    for result in results:
        digests.setdefault(result.who, set()).add(result.digest)
    steady = {each: min(found) for each, found in digests.items() if len(found) == 1}
    tally = Counter(steady.values()).most_common()

    def all_but(digest: str) -> tuple[Result, ...]:
        return tuple({each.who: each for each in results if steady.get(each.who) != digest}.values())

    if tally and tally[0][1] >= max(len(steady) // 2 + 1, 2):
        return Ruling(all_but(tally[0][0]), "majority")
    return Ruling(all_but(tally[0][0]), "replay") if len(tally) == 1 else Ruling(all_but(""))


def _asking(plan: Plan, check: Check, checkers: Sequence[MemberState]) -> Plan:
    return replace(plan, check=check._replace(checkers=tuple(checkers)), passengers=(), writers=())


def _ruling(plan: Plan, check: Check, ruling: Ruling) -> Plan:
    busy = plan.holders + tuple(state for state in plan.surplus if state.has_state)
    return replace(plan, action="judge", busy=busy, check=check._replace(ruling=ruling), passengers=(), writers=())


def _spares(plan: Plan) -> States:
    """Gives the spares that have the members' state, or are about to take its last commit."""
    evicted = checking(plan.busy[0]).evicted
    current = (state for state in plan.spares if state.trails or (state in plan.surplus and state.has_state))
    return tuple(s for s in current if s.incarnation in plan.followers and s.incarnation not in evicted)


def _next_in_turn(members: States) -> MemberState:
    last = checking(members[0]).last_subject
    return next((state for state in members if state.replica > last), members[0])


def _from_half_a_turn(members: States, subject: int) -> States:
    """Orders the members as checkers. A match clears both sides, so the first is the furthest from its own turn."""
    first = (sum(state.replica < subject for state in members) + len(members) // 2) % len(members)
    return members[first:] + members[:first]
