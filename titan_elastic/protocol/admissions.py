"""Keeps a request open at the lighthouse while a replica takes direct rounds, and never waits for the answer.

The lighthouse forms no quorum until all whose heartbeats it hears have asked. So these requests are what admits a
newcomer, and what shows it where the members are.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from titan_elastic.history import events
from titan_elastic.protocol.effects import Procedure, RestoreSecret
from titan_elastic.protocol.exits import Objection
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND, MemberState, admit
from titan_elastic.protocol.outside import is_far_ahead
from titan_elastic.protocol.requests import AskLighthouse, Quorum
from titan_elastic.protocol.views import View
from titan_elastic.protocol.waiting import wait

_SECONDS_A_REPLICA = 0.03
"""Between two requests, for each replica of the view: a quorum sends every state to everyone."""
_WHOLE_GROUP_SECONDS = 2.0
"""And at least this long where no replica is missing."""
_BETWEEN_SYNCS_SECONDS = 10.0
"""Or this long, while short sync intervals keep showing that none is. A quorum has more bytes than a sparse sync."""
_OVERDUE_SECONDS = 120.0


def keep_asking(ledger: Ledger) -> Procedure[None]:
    """Takes the lighthouse's answer if it is there, and asks again when that is due."""
    known, view = ledger.admissions, ledger.view
    if known.request and (found := (yield from poll(ledger, 0.0))):
        _look_for_rivals(ledger, found.states)
    if known.request:
        _warn_of_an_outage(ledger)
    elif view and ledger.now >= known.asked_at + _pause(ledger, view):
        put_request(ledger, replace(ledger.member_state(), in_background=True))
        if found := (yield from poll(ledger, 0.0)):
            _look_for_rivals(ledger, found.states)


def _pause(ledger: Ledger, view: View) -> float:
    """Gives the seconds from one request to the next."""
    pause = _SECONDS_A_REPLICA * len(view.states)
    if not len(view.states) >= ledger.rules.size.expected > 0:
        return pause
    is_recent = ledger.rules.has_intervals and ledger.now < view.formed_at + _WHOLE_GROUP_SECONDS
    is_calm = ledger.is_in_view and ledger.running and not (ledger.admissions.saw_rival or ledger.rejections)
    return max(pause, _BETWEEN_SYNCS_SECONDS if is_recent and is_calm else _WHOLE_GROUP_SECONDS)


def put_request(ledger: Ledger, state: MemberState) -> None:
    known = ledger.admissions
    assert not known.request  # A second would take the first one's place, and the answers could not be told apart.
    known.request, known.asked_at = AskLighthouse(state, ledger.progress.batches_committed), ledger.now


def poll(ledger: Ledger, seconds: float) -> Procedure[Quorum | None]:
    """Waits for the open request, for up to `seconds`."""
    known = ledger.admissions
    if not (reply := (yield from wait(ledger, known.request, seconds))):
        if ledger.waits.lighthouse_trouble:
            known.number = -1  # It may be restarting, and then counts its quorums anew.
        return None
    found: Quorum = reply.result
    if found.name != known.name and found.number != known.number + 1:
        ledger.audited = None  # Others may have trained in a quorum that it missed.
    known.request, known.name, known.number, known.warnings = None, found.name, found.number, ()
    return found


def defend_secret(ledger: Ledger, objections: dict[str, Objection]) -> None:
    if any(objection.kind in ("secret", "secret_or_job") for objection in objections.values()):
        ledger.notices.append(RestoreSecret())


def _look_for_rivals(ledger: Ledger, states: Sequence[MemberState]) -> None:
    """Sends this replica back to the lighthouse if two quorums in a row show that the job is elsewhere.

    One is not enough: a state in it may be the last word of a process that has died.
    """
    known, (present, objections) = ledger.admissions, admit(states)
    if not (refused := ledger.setup.incarnation in objections):
        defend_secret(ledger, objections)
    saw_rival = refused or _has_a_better_rival(ledger, present)
    known.needs_lighthouse, known.saw_rival = known.needs_lighthouse or (saw_rival and known.saw_rival), saw_rival


def _has_a_better_rival(ledger: Ledger, present: Sequence[MemberState]) -> bool:
    if not (ledger.view and ledger.is_in_view):
        return False
    ours = ledger.view.incarnations
    outside = [state for state in present if state.incarnation not in ours and state.has_state]
    if any(is_far_ahead(ledger, state) and state.digest != UNSOUND and not state.disputed for state in outside):
        return True
    # Two views see the same states, so exactly one of them gives way.
    in_views = [state for state in present if state.in_view and state.in_background]
    return max(in_views, key=lambda state: (state.era, state.step, -state.replica), default=None) in outside


def _warn_of_an_outage(ledger: Ledger) -> None:
    known, trouble = ledger.admissions, ledger.waits.lighthouse_trouble
    overdue = ledger.now > known.asked_at + _OVERDUE_SECONDS + 2 * ledger.usual_step_seconds
    reason = trouble or ("it does not answer" if overdue and not known.warnings else "")
    if reason and reason not in known.warnings:
        known.warnings += (reason,)
        message = (
            f"The lighthouse at {ledger.setup.lighthouse} gives no quorum ({reason}). "
            "Training goes on, and no replica can join until it does"
        )
        ledger.record(events.RUN_WARNING, message=message)
