"""Keeps a replica for which the group has no room ready to take over a share. The members never wait for it meanwhile.

It copies the state as any follower does. Once the copy has had the members' digest, it is this replica's own state,
and the spare *trails* the members: it takes each of their commits whole, data positions included. So it always holds a
state of the job, and can go on even if every member dies.

A plan gives the role `spare` to any such replica, whatever its `fault_tolerance.spare` says. It is then one of:

    copying   in `Plan.spares`, with no whole copy, or one that has yet to be compared
    trailing  in `Plan.spares`, with `MemberState.trails`; the members list it in `current_spares`
    level     in `Plan.surplus`: it has their very state, as in a round that follows no commit
"""

from titan_elastic.history import events
from titan_elastic.protocol import admissions, copies, following, healing, pieces
from titan_elastic.protocol.effects import Commit, FetchCommit, FetchOwn, Install, Procedure
from titan_elastic.protocol.ledger import Ledger, PartialCopy
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.methods import Method
from titan_elastic.protocol.pieces import Setback
from titan_elastic.protocol.plans import Plan, States
from titan_elastic.protocol.requests import Peer
from titan_elastic.protocol.waiting import look_at

_MOST_LATE_ROUNDS = 3
_REFRESH_FACTOR = 1.25


def keep_current(ledger: Ledger, plan: Plan, method: Method) -> Procedure[None]:
    """Plays a spare's part, until it needs another round."""
    heals, me, donors = ledger.heals, ledger.me, plan.followers[ledger.me.incarnation]
    ledger.leave_group()
    try:
        if me in plan.surplus:
            yield from pieces.abandon(ledger)
            _begin_to_trail(ledger)
        elif me.trails:
            yield from _trail(ledger, plan, donors)
        elif heals.copy and heals.copy.whole:
            yield from _check_copy(ledger, plan, heals.copy, donors)
        else:
            yield from following.follow(ledger, plan, method)
    except Setback as setback:
        heals.copy, heals.trails = None, False
        following.note_setback(ledger, donors, str(setback))
    if heals.needs_pause:  # The members make none for a spare.
        heals.setbacks = heals.fruitless = 0
        healing.stay_away(ledger)


def step_forward(ledger: Ledger) -> None:
    """Records which state a spare has come to, before it acts on that."""
    heals, progress = ledger.heals, ledger.progress
    if heals.stands_by:
        ledger.record(events.SPARE_PROMOTED, None, step=progress.step, lineage=progress.lineage)
    heals.trails = heals.stands_by = False


def has_living_members(ledger: Ledger) -> Procedure[bool]:
    """Says whether this is a spare whose state some member still has, or has gone beyond."""
    if not (ledger.heals.stands_by and ledger.view):
        return False
    seen = yield from look_at(ledger, [Peer(state.incarnation, state.address) for state in ledger.view.states])
    own = ledger.progress.era, ledger.progress.step
    others = (each for each in seen if each and each.incarnation != ledger.setup.incarnation)
    return any(each.sound and (each.era, each.step) >= own for each in others)


def _begin_to_trail(ledger: Ledger) -> None:
    heals = ledger.heals
    heals.trails, heals.late_rounds = ledger.has_state, 0
    if heals.trails and not heals.stands_by:
        heals.stands_by = True
        ledger.record(events.SPARE_READY, None, step=ledger.progress.step)


def _check_copy(ledger: Ledger, plan: Plan, copy: PartialCopy, donors: States) -> Procedure[None]:
    """Keeps a whole copy current, and makes it this replica's state with the first commit that has a digest."""
    _require_same_history(donors, copy.step, copy.lineage)
    while commit := (yield from _fetch_commit(ledger, donors, copy.step, copy.lineage)):
        if commit.digest and commit.digest != (yield from pieces.own_digest()):
            raise Setback("its digest is not that of the members")
        yield from pieces.replay(ledger, copy.step, commit.progress)
        copy.move_to(commit.progress)
        if commit.digest:
            yield from pieces.install(ledger, plan, donors[0], None)
            ledger.heals.refreshed_at = copy.step
            _begin_to_trail(ledger)
            return
        ledger.tune(ledger.commands)


def _trail(ledger: Ledger, plan: Plan, donors: States) -> Procedure[None]:
    """Takes the commits that it lacks. One that fails again and again, or keeps the members waiting, heals anew."""
    heals, own, leader = ledger.heals, ledger.progress, donors[0]
    _require_same_history(donors, own.step, own.lineage)
    heals.late_rounds += 1
    if plan.action == "takeover" and heals.late_rounds > _MOST_LATE_ROUNDS:
        raise Setback("it was not in time to take over a share")
    try:
        if own.lineage == leader.lineage:  # A guard has skipped batches, or the members have loaded this very step.
            yield from pieces.fetch_record(PartialCopy(own.step, own.lineage, []), donors, leader.detour, 1.0)
            yield from _install(ledger, plan)
        while commit := (yield from _fetch_commit(ledger, donors, ledger.progress.step, ledger.progress.lineage)):
            if commit.digest and commit.digest != (yield from pieces.own_digest()):
                ledger.digest = UNSOUND
                break
            yield from pieces.replay(ledger, ledger.progress.step, commit.progress)
            yield from _install(ledger, plan)
    except Setback:
        if heals.late_rounds >= _MOST_LATE_ROUNDS:
            raise
        return
    if ledger.digest == UNSOUND:
        raise Setback("its digest is not that of the members")
    if plan.action != "takeover":
        heals.late_rounds = 0
        yield from _refresh_inner_state(ledger, plan, donors[0])


def _refresh_inner_state(ledger: Ledger, plan: Plan, donor: MemberState) -> Procedure[None]:
    """Copies a member's inner optimizer, which no commit brings. It changes ever more slowly, and is twice a model."""
    heals, own = ledger.heals, ledger.progress
    has_time = ledger.rules.has_intervals and plan.action == "train" and not any(state.ready for state in plan.busy)
    if has_time and own.step > _REFRESH_FACTOR * heals.refreshed_at and own.lineage == donor.lineage:
        heals.refreshed_at = own.step
        yield FetchOwn(donor, own.step, own.lineage)


def _install(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Completes the state. The members compare digests with it in its first step, and it has no vote there."""
    (progress, *_) = yield Install()
    era, newest = ledger.progress.era, max(plan.holders, key=lambda state: state.generation)
    ledger.replace_state(progress)
    ledger.tune(ledger.commands)
    ledger.heals.trails = ledger.healed = ledger.on_trial = ledger.examines = True
    ledger.generation, ledger.rewind = max(ledger.generation, newest.generation), newest.rewind
    ledger.learn_of(copies.saved_for(ledger.me, plan.saved), replace=progress.era != era)
    ledger.adopt()


def _require_same_history(donors: States, step: int, lineage: str) -> None:
    if step >= donors[0].step and lineage != donors[0].lineage:
        raise Setback("the members have gone back, or another way")


def _fetch_commit(ledger: Ledger, donors: States, step: int, lineage: str) -> Procedure[Commit | None]:
    """Gives the members' next commit, if they have made it. Raises Setback if one that the round showed is lost."""
    yield from admissions.keep_asking(ledger)
    ledger.check_time_limit()
    waits = ledger.waits
    if ledger.replica_exit or (waits.failed_wait_began is not None and step >= donors[0].step):
        return None
    began, ledger.version = ledger.now, ledger.version + 1  # Any gradients that it kept as a member are overwritten.
    answers = yield FetchCommit(donors, step, lineage)
    if ledger.now >= began + ledger.liveness_timeout:  # A donor may be silent, and be the leader of the next round.
        waits.failed_wait_began = waits.failed_wait_began or began
    if all(isinstance(each, Commit) and each.progress.lineage == answers[0].progress.lineage for each in answers):
        return answers[0]  # type: ignore[no-any-return]
    if step < donors[0].step:
        pieces.raise_first_failure(answers)
        raise Setback("the donors took different steps")
    return None
