"""Heals a replica while the members train. They never wait for it, until it takes a step with them as a passenger.

It fetches pieces of the state during their passes, and takes each of their steps on the pieces that it has.
"""

import contextlib

from titan_elastic.history import events
from titan_elastic.protocol import admissions, healing, pieces, voting
from titan_elastic.protocol.effects import Board, Examine, FetchAhead, FetchUpdate, Procedure, Replay
from titan_elastic.protocol.ledger import Ledger, PartialCopy
from titan_elastic.protocol.methods import Method
from titan_elastic.protocol.pieces import Setback
from titan_elastic.protocol.plans import Plan, States
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Stage

_PATIENCE_SECONDS = 1.0
"""For a donor to offer what is due. After that the follower goes to the members' next round, to see what they do."""


def follow(ledger: Ledger, plan: Plan, method: Method) -> Procedure[None]:
    """Follows the members until the copy is whole and current, or until it needs another round.

    A spare needs it only whole.
    """
    heals, donors = ledger.heals, plan.followers[ledger.me.incarnation]
    ledger.leave_group()
    copy = heals.copy
    if (plan.awaits_check or plan.action == "judge") and copy and copy.whole and copy.step == donors[0].step - 1:
        return  # It can be a passenger of the round that follows.
    if not (plan.boarding or ledger.is_spare) and copy and copy.whole and copy.step < donors[0].step:
        _got_no_nearer(ledger, donors, "it was not in time for a step as a passenger")
    try:
        if not (copy and copy.held and (copy.step < donors[0].step or copy.lineage == donors[0].lineage)):
            copy = yield from pieces.begin(ledger, donors[0])
        copy.donors = donors
        while (yield from _follow_one_step(ledger, method, copy, trains=plan.action == "train")):
            pass
    except Setback as setback:
        heals.copy = None
        note_setback(ledger, donors, str(setback))


def join_as_passenger(ledger: Ledger, plan: Plan, method: Method) -> Procedure[None]:
    """Takes the members' step with them, and adds nothing to it. That brings this replica level, with no transfer left.

    Its copy counts only if it has the digest that they compare in that step.
    """
    heals, donors = ledger.heals, plan.followers[ledger.me.incarnation]
    copy = heals.copy
    assert copy
    copy.donors, began = donors, ledger.now
    voting.join_group(ledger, plan)
    try:
        if (yield from _take_step(ledger, plan, method, copy)):
            yield from _install(ledger, plan, copy, _PATIENCE_SECONDS + min(ledger.now - began, ledger.peer_timeout))
    except Setback as setback:
        ledger.leave_group()
        ledger.view = ledger.view and ledger.view.of_voters()
        if not heals.copy:
            note_setback(ledger, donors, str(setback))
        elif ledger.died_in_group:  # The members have rejected the step, and it can join a later one.
            _got_no_nearer(ledger, donors, str(setback))
        elif not ledger.replica_exit:
            ledger.record(events.HEAL_FAILED, donor=donors[0].replica, reason=str(setback))
            healing.stay_away(ledger)
            yield from healing.check_links(ledger, plan.in_group)


def _follow_one_step(ledger: Ledger, method: Method, copy: PartialCopy, *, trains: bool) -> Procedure[bool]:
    """Says whether to go on. Unless the members' plan `trains`, they need not offer anything yet."""
    yield from admissions.keep_asking(ledger)
    ledger.check_time_limit()
    is_last = method.step_after(copy.step) >= ledger.settings.training.steps
    if ledger.replica_exit or ledger.heals.needs_pause or is_last or (copy.progress and copy.progress.job_exit):
        return False
    donors, held, problem = copy.donors, copy.held, ""
    if not copy.whole and copy.step >= donors[0].step:
        turn = copy.step // ledger.rules.stride % len(donors)
        problem = yield from pieces.fetch_pieces(copy, donors[turn:] + donors[:turn], _PATIENCE_SECONDS)
    if copy.held != held:
        ledger.heals.fruitless = 0
    if copy.whole and ledger.is_spare:
        return False
    if copy.whole and copy.step >= donors[0].step:
        # If the members have agreed on their next step, it has missed their round, or would begin it a step behind.
        if late := (yield from pieces.replay_next(ledger, copy, donors, 0.0)):
            _got_no_nearer(ledger, donors, "the members take their steps faster than it can")
        elif ledger.rules.has_intervals:
            yield from _get_ready(copy)
        else:
            # Otherwise the link would have to carry those gradients in the same step as its reduction.
            patience = _PATIENCE_SECONDS + 2 * max(state.step_seconds for state in donors)
            yield FetchAhead(FetchUpdate(donors, copy.step, copy.lineage, copy.held, patience))
        return late
    stepped = yield from pieces.replay_next(ledger, copy, donors, _PATIENCE_SECONDS)
    if problem and copy.held == held and (stepped or trains):
        _got_no_nearer(ledger, donors, problem)
    return stepped


def _take_step(ledger: Ledger, plan: Plan, method: Method, copy: PartialCopy) -> Procedure[bool]:
    """Says whether it has applied the members' step. Raises Setback."""
    if problem := (yield from voting.connect_early(ledger, plan)):
        raise Setback(problem)
    before = yield from _draw_level(ledger, copy)
    ledger.stage = Stage.DONE
    if isinstance(agreed := (yield from voting.exchange(ledger, plan, method, before, abstain=True)), str):
        raise Setback(agreed)
    if not agreed or agreed.verdict.action != "apply":
        return False
    if (yield from pieces.own_digest()) != agreed.digest:
        ledger.heals.copy = None  # It stays in the group, in which a member may have yet to end the step.
        note_setback(ledger, copy.donors, "its digest is not that of the members")
        return False
    ledger.tune(ledger.commands, len(plan.busy))
    yield Replay(copy.step, reduced=True)
    copy.step, copy.progress, copy.replayed = method.step_after(before.step), None, copy.replayed + 1
    copy.lineage = voting.next_lineage(before, copy.step, plan)
    return True


def _draw_level(ledger: Ledger, copy: PartialCopy) -> Procedure[Progress]:
    """Brings the copy to the state that the members' step begins from, and gives its progress. Raises Setback."""
    try:
        if copy.step < copy.donors[0].step:
            yield from pieces.replay_next(ledger, copy, copy.donors, _PATIENCE_SECONDS)
        if copy.lineage != copy.donors[0].lineage:
            raise Setback("it missed a step")
        if progress := (yield from _get_ready(copy)):
            return progress
        raise Setback("no donor offers its state")
    except Setback:
        ledger.heals.copy = None
        raise


def _get_ready(copy: PartialCopy) -> Procedure[Progress | None]:
    """Begins what the members would otherwise wait for in the passenger's step."""
    with contextlib.suppress(Setback):
        copy.progress = copy.progress or (yield from pieces.fetch_record(copy, copy.donors, "", _PATIENCE_SECONDS))
        yield Examine()
        yield Board(copy.step)
    return copy.progress


def _install(ledger: Ledger, plan: Plan, copy: PartialCopy, patience: float) -> Procedure[None]:
    try:
        yield from pieces.fetch_record(copy, copy.donors, "", patience)
    except Setback as setback:  # A donor is validating, or has died. The copy is as good as before.
        _got_no_nearer(ledger, copy.donors, str(setback))
    else:
        yield from pieces.install(ledger, plan, copy.donors[0], None)


def _got_no_nearer(ledger: Ledger, donors: States, problem: str) -> None:
    ledger.heals.fruitless += 1
    if ledger.heals.needs_pause:
        then = "and will try again" if ledger.is_spare else "who will pause for the rest"
        reason = f"it cannot keep up with the members, {then} ({problem})"
        ledger.record(events.HEAL_FAILED, donor=donors[0].replica, reason=reason)


def note_setback(ledger: Ledger, donors: States, problem: str) -> None:
    heals = ledger.heals
    ledger.record(events.HEAL_FAILED, donor=donors[0].replica, reason=problem)
    heals.setbacks += 1
