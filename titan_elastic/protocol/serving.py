"""The donor's side of a heal: it offers its state, and keeps the last steps' gradients for those who follow it."""

import statistics
from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.protocol.effects import Forward, Procedure, Serve, StopForwarding, StopServing
from titan_elastic.protocol.ledger import Ledger, SeenSpare
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.plans import Plan, may_board
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.waiting import sleep

KEPT_UPDATES = 3
"""A follower that falls further behind has to begin again."""
_MOST_SLOWDOWN = 3
"""The whole group may have been slow only because of the member that has gone."""
_REPLAY_SHARE = 0.25
"""Of a step: for how long a follower may be silent between two transfers, while it runs its optimizer."""


def note_followers(ledger: Ledger, plan: Plan, present: Sequence[MemberState]) -> None:
    known = ledger.serving
    for state in present if known.expected or plan.followers else ():
        known.expected.pop(state.replica, None)
        if state.incarnation in plan.followers:
            known.expected[state.replica] = state.incarnation
    _note_spares(ledger, plan, present)
    if known.followers and plan.action == "train":
        _forget(ledger, {state.incarnation for state in plan.busy})
    if names := {name for name, donors in plan.followers.items() if ledger.me in donors}:
        known.followers |= names
        known.heard_at = ledger.progress.step
        # A follower may be too busy for the round that begins an interval, so its donors speak for it.
        healers = [state for state in present if state.incarnation in names and plan.role_of(state) != "spare"]
        known.awaits_passenger |= any(may_board(state, ledger.rules) for state in healers)
    if plan.passengers or (plan.boarding and ledger.rules.delays_syncs) or _is_full(ledger, plan):
        known.awaits_passenger = False


def _note_spares(ledger: Ledger, plan: Plan, present: Sequence[MemberState]) -> None:
    known, step = ledger.serving, ledger.progress.step
    if not (known.spares or plan.followers):
        return
    here, oldest = {state.incarnation for state in present}, step - KEPT_UPDATES * ledger.rules.stride
    since = ledger.now - ledger.peer_timeout - KEPT_UPDATES * ledger.usual_step_seconds  # A paused job takes no steps.
    absent = ((name, seen) for name, seen in known.spares.items() if name not in here)
    known.spares = {name: seen for name, seen in absent if oldest <= seen.step <= step and seen.time >= since}
    current = (state for state in present if state.incarnation in plan.followers and state != ledger.me)
    known.spares |= {s.incarnation: SeenSpare(s, step, ledger.now) for s in current if s.trails or s in plan.surplus}


def _is_full(ledger: Ledger, plan: Plan) -> bool:
    """Says whether the step has all its members, so that whoever follows is a spare."""
    return plan.action == "train" and ledger.rules.size.room_beside(len(plan.busy)) == 0


def serve_followers(ledger: Ledger) -> Procedure[None]:
    """Offers the state, if anyone follows."""
    known, silent_from = ledger.serving, ledger.serving.heard_at + KEPT_UPDATES * ledger.rules.stride
    if known.followers and (ledger.progress.step > silent_from or ledger.digest == UNSOUND):
        _forget(ledger, known.followers)
    if known.followers:
        yield from serve(ledger)


def forward(ledger: Ledger, plan: Plan, progress: Progress) -> Procedure[None]:
    """Offers the gradients of the step that is about to be applied, if anyone follows who does not have them."""
    if ledger.serving.followers.difference(state.incarnation for state in plan.passengers):
        yield Forward(progress, len(plan.in_group) == 1, ledger.digest)
        yield from linger(ledger, plan)


def note_step(ledger: Ledger, members: int, seconds: float) -> None:
    known = ledger.serving
    known.committed_at = ledger.now
    if members > known.most_members:
        known.most_members = members
        known.fullest_steps.clear()
    if members == known.most_members:
        known.fullest_steps.append(seconds)


def linger(ledger: Ledger, plan: Plan) -> Procedure[None]:
    """Lets transfers go on before the optimizer runs, until the step has lasted as long as the whole group's did.

    On a slow link fewer members take shorter steps, in which the link could not carry a step's gradients to a follower.
    """
    known = ledger.serving
    if plan.passengers or len(plan.busy) >= known.most_members or _is_full(ledger, plan):
        return
    own = ledger.now - known.committed_at
    until = known.committed_at + min(statistics.median(known.fullest_steps), _MOST_SLOWDOWN * own)
    while ledger.now < until and not ledger.replica_exit:
        if not known.is_sending and ledger.now >= known.sent_at + _REPLAY_SHARE * own:
            return
        yield from sleep(ledger, own / 25)


def serve(ledger: Ledger) -> Procedure[None]:
    if ledger.serving.offered != ledger.version:
        ledger.serving.offered = ledger.version
        yield Serve()


def withdraw(ledger: Ledger) -> None:
    """Must come before anything that changes the tensors."""
    if ledger.serving.offered is not None:
        ledger.serving.offered = None
        ledger.notices.append(StopServing())


def stop(ledger: Ledger) -> None:
    withdraw(ledger)
    _forget(ledger, ledger.serving.followers)


def record_served(ledger: Ledger, healer: MemberState, seconds: float) -> None:
    follows = ledger.membership.last_incarnation(healer)
    fields = {"subject": healer.replica, "subject_incarnation": healer.incarnation, "follows": follows}
    ledger.record(events.HEAL_SERVED, 0, **fields, seconds=round(seconds, 4))


def _forget(ledger: Ledger, followers: set[str]) -> None:
    known = ledger.serving
    if known.followers and known.followers <= followers:
        withdraw(ledger)
        ledger.notices.append(StopForwarding())
        known.awaits_passenger = False
    known.followers = known.followers - followers
