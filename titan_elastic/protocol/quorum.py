"""The quorum exchange: a replica shows its state, and gets the states of all who are there.

It does so in a direct round where it can, and else at the lighthouse.
"""

import math

from titan_elastic.config.live import SIZE
from titan_elastic.protocol import admissions, inventory
from titan_elastic.protocol.commands import merged
from titan_elastic.protocol.direct import JOIN_TIMEOUT_SECONDS, DirectRound
from titan_elastic.protocol.effects import Procedure, Withdraw
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState, admit
from titan_elastic.protocol.requests import Quorum, Stage
from titan_elastic.protocol.views import View
from titan_elastic.protocol.waiting import NoQuorum, check_deadline, still_waiting

_SHORTEST_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.2, 2.0
_FAREWELL_SECONDS = 3.0
_SILENT_SECONDS = 5.0
_RETRY_SECONDS = 1.0
"""Between two attempts at a direct round, while the lighthouse gives no quorum either."""


class _Answered(Exception):
    """The lighthouse has answered during an attempt at a direct round."""

    def __init__(self, found: Quorum) -> None:
        self.found = found


def exchange_states(ledger: Ledger) -> Procedure[list[MemberState]]:
    """Begins a round, and gives the states in its quorum. Raises NoQuorum."""
    ledger.check_time_limit()
    ledger.update_location()
    if ledger.waits.impatient_at is None:
        ledger.waits.impatient_at = ledger.now + ledger.ft.start_timeout_seconds
    if ledger.view:
        yield from admissions.keep_asking(ledger)
    ledger.round, ledger.stage = ledger.round + 1, Stage.ASKING
    if not ledger.ft.enable:
        ledger.quorum = "alone"
        return [ledger.member_state()]
    ledger.met_directly = True
    try:
        found = yield from _Exchange(ledger).run()
    except NoQuorum:
        ledger.notices.append(Withdraw())
        raise
    ledger.quorum, ledger.waits.asks_lighthouse = found.name, False
    return list(found.states)


class _Exchange:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._began = ledger.now
        self._leave_at = math.inf
        self._state = ledger.member_state()
        self._reason = f"waiting for a quorum from the lighthouse at {ledger.setup.lighthouse}"
        self._unreached = ""
        """Why it could not attend the members' round as their guest."""

    def run(self) -> Procedure[Quorum]:
        ledger = self._ledger
        while True:
            if ledger.view and not ledger.admissions.needs_lighthouse and (found := (yield from self._meet())):
                return found
            if found := (yield from self._ask_lighthouse()):
                return found
            self._state = ledger.member_state()  # It is a guest now.

    def _meet(self) -> Procedure[Quorum | None]:
        ledger = self._ledger
        ledger.waits.asks_lighthouse = False
        attempt = DirectRound(ledger, self._state, self._while_meeting)
        found, self._unreached = (yield from attempt.hold()), ""
        leader = ledger.view.states[0] if ledger.view else None
        if leader and not found and not ledger.is_in_view and (problem := ledger.links.problem_with([leader])):
            self._unreached = f"it sits out, since it {problem}"
            yield from self._keep_deadlines(self._unreached, tell=True)
        return found

    def _while_meeting(self) -> Procedure[None]:
        yield from admissions.keep_asking(self._ledger)
        yield from self._keep_deadlines(self._unreached or "waiting for the members' next round", tell=False)

    def _ask_lighthouse(self) -> Procedure[Quorum | None]:
        """Gives a quorum to plan from, or None once the lighthouse has shown members that go on by themselves."""
        ledger, known = self._ledger, self._ledger.admissions
        if known.needs_lighthouse:
            ledger.give_up_view()
            known.needs_lighthouse, known.saw_rival = False, False
        ledger.waits.asks_lighthouse = True
        while True:
            if not known.request:
                self._state = ledger.member_state()
                admissions.put_request(ledger, self._state)
            assert known.request
            is_this_round, counted = known.request.state is self._state, known.number >= 0
            found, is_direct = yield from self._await_answer()
            if is_direct:
                return found
            if counted and not ledger.job and ledger.now > known.asked_at + JOIN_TIMEOUT_SECONDS - 1:
                ledger.waits.suspects_members_until = ledger.now + ledger.ft.quorum_timeout_seconds
            present, objections = admit(found.states)
            elsewhere = [state for state in present if state.in_background]
            if is_this_round and (not elsewhere or self._state.incarnation in objections):
                ledger.remember_view()
                ledger.met_directly = False
                return found
            if self._state.incarnation not in objections and self._become_guest(present):
                return None
            yield from self._keep_deadlines(self._reason, tell=False)

    def _await_answer(self) -> Procedure[tuple[Quorum, bool]]:
        """Waits for the lighthouse, or for the view to find a majority again. True goes with a direct round."""
        ledger, began = self._ledger, self._ledger.now
        retry_at = began + _RETRY_SECONDS
        while True:
            tick = min(_SHORTEST_TICK_SECONDS + (ledger.now - began) / 4, _LONGEST_TICK_SECONDS)
            retries = ledger.is_in_view
            until = min(ledger.now + tick, self._leave_at, retry_at if retries else math.inf)
            if found := (yield from admissions.poll(ledger, max(until - ledger.now, 0.0))):
                return found, False
            yield from self._while_asking()
            if retries and ledger.now >= retry_at:
                try:
                    if found := (yield from DirectRound(ledger, self._state, self._while_retrying).hold()):
                        return found, True
                except _Answered as answered:
                    ledger.notices.append(Withdraw())
                    return answered.found, False
                retry_at = ledger.now + _RETRY_SECONDS

    def _while_retrying(self) -> Procedure[None]:
        if found := (yield from admissions.poll(self._ledger, 0.0)):
            raise _Answered(found)
        yield from self._while_asking()

    def _while_asking(self) -> Procedure[None]:
        ledger = self._ledger
        if trouble := ledger.waits.lighthouse_trouble:
            ledger.admissions.asked_at = ledger.now  # Only a lighthouse that is there holds a request back for others.
            if not ledger.has_state and ledger.now < (ledger.waits.impatient_at or 0.0):
                # Members train through an outage, and have to get the time to show that afterwards.
                ledger.waits.impatient_at = ledger.now + ledger.ft.start_timeout_seconds
            yield from self._keep_deadlines(f"{self._reason} ({trouble})", tell=True)
        else:
            late = ledger.now > self._began + _SILENT_SECONDS
            yield from self._keep_deadlines(self._unreached or self._reason, tell=late or bool(self._unreached))

    def _become_guest(self, present: list[MemberState]) -> bool:
        """Takes the view of members that have gone on without this replica, if the quorum shows any."""
        ledger = self._ledger
        hosts = [state for state in present if state.in_background and state.in_view]
        # A request may have waited at the lighthouse since before a round that this replica had with its sender.
        rounds = {state.incarnation: state.round for state in ledger.hearsay.met.values()}
        hosts = [state for state in hosts if state.round >= rounds.get(state.incarnation, 0)]
        hosts = [state for state in hosts if state.incarnation != self._state.incarnation]
        if ledger.is_in_view:
            hosts = [state for state in hosts if state.quorum != ledger.quorum]
        if not hosts:
            return False
        leaders = [state for state in hosts if state.leads] or hosts
        best = max(leaders, key=lambda state: (state.era, state.step, -state.replica))
        voters = frozenset(state.incarnation for state in hosts)
        ledger.give_up_view()
        ledger.view, ledger.audited, ledger.objected = View((best,), voters, ledger.now), None, False
        ledger.join_job(best.job)
        # Should it never reach them, it must not take itself for an outsider.
        ledger.obey(merged([ledger.commands, tuple(command for command in best.commands if command.key == SIZE)]))
        inventory.remember(ledger, present)
        return True

    def _keep_deadlines(self, reason: str, *, tell: bool) -> Procedure[None]:
        """Raises NoQuorum."""
        ledger, job_exit = self._ledger, self._state.job_exit
        ledger.check_time_limit()
        if ledger.replica_exit:
            self._leave_at = min(self._leave_at, ledger.now + _FAREWELL_SECONDS)
            if ledger.now >= self._leave_at:
                raise NoQuorum(ledger.replica_exit)
        if job_exit and ledger.now >= self._began + _patience_at_the_end(ledger):
            raise NoQuorum(job_exit)
        yield from (still_waiting if tell else check_deadline)(ledger, reason)


def _patience_at_the_end(ledger: Ledger) -> float:
    """Gives how long a job that is to end waits for a last quorum. A rollback must not be left undone."""
    return math.inf if ledger.progress.checks.owes_a_rollback else ledger.peer_timeout + ledger.heartbeat_timeout
