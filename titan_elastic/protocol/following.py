"""Heals a replica while the members train. They never wait for it, until it takes a step with them as a passenger.

It fetches pieces of the state during their passes, and takes each of their steps on the pieces that it has.
"""

from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.protocol import admissions, guards, healing, pieces, voting
from titan_elastic.protocol.effects import JoinGroup, Offer, Procedure, Replay
from titan_elastic.protocol.ledger import Ledger, PartialCopy
from titan_elastic.protocol.pieces import Setback
from titan_elastic.protocol.plans import Plan, States
from titan_elastic.protocol.requests import Stage
from titan_elastic.protocol.waiting import wait_for_peers

_PATIENCE_SECONDS = 1.0
"""For a donor to offer what is due. After that the follower goes to the members' next round, to see what they do."""


def follow(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Follows the members until the copy is whole and current, or until it needs another round."""
    heals, donors = ledger.heals, plan.followers[ledger.me.incarnation]
    ledger.leave_group()
    copy = heals.copy
    if plan.action == "train" and copy and copy.whole and copy.step < donors[0].step:
        _got_no_nearer(ledger, donors, "it was not in time for a step as a passenger")
    try:
        if not (copy and copy.held and (copy.step < donors[0].step or copy.lineage == donors[0].lineage)):
            copy = yield from pieces.begin(ledger, donors[0])
        while (yield from _follow_one_step(ledger, copy, donors, trains=plan.action == "train")):
            pass
    except Setback as setback:
        heals.copy = None
        _note_setback(ledger, donors, str(setback))


def join_as_passenger(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Takes the members' step with them, and adds nothing to it. That brings this replica level, with no transfer left.

    The last forwarded step arrives during their passes.
    """
    heals, donors = ledger.heals, plan.followers[ledger.me.incarnation]
    copy = heals.copy
    assert copy
    ledger.group = plan.group
    ledger.notices.append(JoinGroup(plan.group, plan.in_group))
    try:
        if (yield from _take_step(ledger, plan, copy)):
            yield from _confirm(ledger, plan, copy)
    except Setback as setback:
        ledger.leave_group()
        ledger.view = ledger.view and ledger.view.of_voters()
        if not heals.copy:
            _note_setback(ledger, donors, str(setback))
        elif ledger.died_in_group:  # The members have rejected the step, and it can join a later one.
            _got_no_nearer(ledger, donors, str(setback))
        elif not ledger.replica_exit:
            ledger.record(events.HEAL_FAILED, donor=donors[0].replica, reason=str(setback))
            healing.stay_away(ledger)
            yield from healing.check_links(ledger, plan.busy)


def _follow_one_step(ledger: Ledger, copy: PartialCopy, donors: States, *, trains: bool) -> Procedure[bool]:
    """Says whether to go on. Unless the members' plan `trains`, they need not offer anything yet."""
    yield from admissions.keep_asking(ledger)
    ledger.check_time_limit()
    job_ends = copy.step + 1 >= ledger.settings.training.steps or (copy.progress and copy.progress.job_exit)
    if ledger.replica_exit or ledger.heals.needs_pause or job_ends:
        return False
    held, turn, problem = copy.held, copy.step % len(donors), ""
    if not copy.whole and copy.step >= donors[0].step:
        problem = yield from pieces.fetch_pieces(copy, donors[turn:] + donors[:turn], _PATIENCE_SECONDS)
    if copy.held != held:
        ledger.heals.fruitless = 0
    if copy.whole and copy.step >= donors[0].step:
        # If the members have stepped meanwhile, it has missed their round, and would be two behind at the next.
        if late := (yield from pieces.replay_next(copy, donors, 0.0)):
            _got_no_nearer(ledger, donors, "the members take their steps faster than it can")
        return late
    stepped = yield from pieces.replay_next(copy, donors, _PATIENCE_SECONDS)
    if problem and copy.held == held and (stepped or trains):
        _got_no_nearer(ledger, donors, problem)
    return stepped


def _take_step(ledger: Ledger, plan: Plan, copy: PartialCopy) -> Procedure[bool]:
    """Says whether the members' verdict was to apply the step. Raises Setback."""
    donors, settings = plan.followers[ledger.me.incarnation], ledger.settings
    if problem := (yield from voting.connect_early(ledger, plan)):
        raise Setback(problem)
    try:
        yield from pieces.replay_next(copy, donors, _PATIENCE_SECONDS)
        if copy.lineage != donors[0].lineage:
            raise Setback("it missed a step")
    except Setback:
        ledger.heals.copy = None
        raise
    before = copy.progress
    assert before
    if not voting.is_brief(ledger, plan):
        deadline = ledger.now + 2 * max(state.step_seconds for state in plan.busy)
        yield from wait_for_peers(ledger, plan.busy, lambda: bool(ledger.replica_exit) or ledger.now > deadline)
    ledger.stage = Stage.DONE

    def judge(offers: Sequence[Offer]) -> guards.Verdict:
        measures = [offer.measure for offer in offers]
        return guards.judge(before.step + 1, measures, before.guards, settings.resilience, settings.guards)

    if isinstance(agreed := (yield from voting.exchange(ledger, plan, before, judge, abstain=True)), str):
        raise Setback(agreed)
    if not agreed or agreed.verdict.action != "apply":
        return False
    copy.step, copy.progress, copy.replayed = before.step + 1, None, copy.replayed + 1
    copy.lineage = voting.next_lineage(before, copy.step, plan)
    return True


def _confirm(ledger: Ledger, plan: Plan, copy: PartialCopy) -> Procedure[None]:
    """Applies the step, and takes the copy for its state if all its donors have the same digest. Raises Setback."""
    donors, began = plan.followers[ledger.me.incarnation], ledger.now
    yield Replay(copy.step, reduced=True)
    digest = yield from pieces.own_digest()
    try:
        theirs = yield from pieces.fetch_record(copy, donors, "", _PATIENCE_SECONDS + ledger.now - began)
    except Setback as setback:
        _got_no_nearer(ledger, donors, str(setback))
        return  # A donor is validating, or has died. The copy is as good as before.
    if theirs != {digest}:
        ledger.heals.copy = None
        raise Setback("its digest is not that of its donors")
    yield from pieces.install(ledger, plan, donors[0], digest)


def _got_no_nearer(ledger: Ledger, donors: States, problem: str) -> None:
    ledger.heals.fruitless += 1
    if ledger.heals.needs_pause:
        reason = f"it cannot keep up with the members, who will pause for the rest ({problem})"
        ledger.record(events.HEAL_FAILED, donor=donors[0].replica, reason=reason)


def _note_setback(ledger: Ledger, donors: States, problem: str) -> None:
    heals = ledger.heals
    ledger.record(events.HEAL_FAILED, donor=donors[0].replica, reason=problem)
    heals.setbacks += 1
