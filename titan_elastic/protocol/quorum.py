"""The quorum exchange: a replica shows its state, and gets the states of all who are there."""

import math

from msgspec.structs import replace

from titan_elastic.protocol.effects import Procedure
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.requests import AskLighthouse, Failure, Quorum, Stage, SwapInGroup
from titan_elastic.protocol.waiting import NoQuorum, ask, check_deadline, still_waiting, wait

_SHORTEST_TICK_SECONDS, _LONGEST_TICK_SECONDS = 0.2, 2.0
_FAREWELL_SECONDS = 3.0
_SILENT_SECONDS = 5.0
_JOIN_TIMEOUT_SECONDS = 59.0
"""About as long as the lighthouse holds a quorum back for a replica that sends heartbeats and does not ask."""


def exchange_states(ledger: Ledger) -> Procedure[list[MemberState]]:
    """Begins a round, and gives the states in its quorum. Raises NoQuorum."""
    ledger.check_time_limit()
    ledger.update_location()
    ledger.round, ledger.stage = ledger.round + 1, Stage.ASKING
    if ledger.waits.impatient_at is None:
        ledger.waits.impatient_at = ledger.now + ledger.ft.start_timeout_seconds
    state, swap_with = ledger.member_state(), ledger.waits.swap_with
    if not ledger.ft.enable:
        ledger.quorum = "alone"
        return [state]
    if swap_with == (state.incarnation,):
        return [state]
    if state.incarnation in swap_with and swap_with == ledger.group_members:
        if ledger.linked and not isinstance(states := (yield from ask(ledger, SwapInGroup(state))), Failure):
            return list(states)
        ledger.leave_group()
        state = replace(state, group=None, awaits=0)
    asked_at = ledger.now
    found = yield from _ask_lighthouse(ledger, state)
    if found.name != ledger.quorum and found.number != ledger.quorum_number + 1:
        ledger.audited = None  # Others may have trained in a quorum that it missed.
    if not ledger.job and ledger.quorum_number >= 0 and ledger.now > asked_at + _JOIN_TIMEOUT_SECONDS:
        ledger.waits.suspects_members_until = ledger.now + ledger.ft.quorum_timeout_seconds
    ledger.quorum, ledger.quorum_number = found.name, found.number
    return list(found.states)


def choose_next_exchange(ledger: Ledger, plan: Plan, *, someone_goes: bool, between_steps: bool) -> None:
    """Has the members swap states among themselves for a while, after a replica has left on purpose.

    The lighthouse has no call to leave, and would wait out the leaver's heartbeat. `between_steps` says that a round
    comes after each optimizer step: a sync interval outlasts the heartbeat, and would keep a newcomer waiting.
    """
    waits = ledger.waits
    if someone_goes:
        waits.avoid_lighthouse_until = ledger.now + 1.25 * ledger.heartbeat_timeout + _SHORTEST_TICK_SECONDS
    together = plan.busy if plan.action == "train" else plan.holders
    brief = plan.action in ("digest", "save", "drain") or (plan.action == "train" and between_steps)
    direct = brief and (someone_goes or all(state.avoids_lighthouse for state in together))
    waits.swap_with = tuple(state.incarnation for state in together) if direct else ()


def _ask_lighthouse(ledger: Ledger, state: MemberState) -> Procedure[Quorum]:
    request, began, leave_at = AskLighthouse(state, ledger.progress.batches_committed), ledger.now, math.inf
    end_at = began + ledger.peer_timeout + ledger.heartbeat_timeout if state.job_exit else math.inf
    reason = f"waiting for a quorum from the lighthouse at {ledger.setup.lighthouse}"
    while True:
        if ledger.replica_exit:
            leave_at = min(leave_at, ledger.now + _FAREWELL_SECONDS)
        tick = min(_SHORTEST_TICK_SECONDS + (ledger.now - began) / 4, _LONGEST_TICK_SECONDS, leave_at - ledger.now)
        if reply := (yield from wait(ledger, request, tick)):
            quorum: Quorum = reply.result
            return quorum
        ledger.check_time_limit()
        if ledger.replica_exit and ledger.now >= leave_at:
            raise NoQuorum(ledger.replica_exit)
        if state.job_exit and ledger.now >= end_at:
            raise NoQuorum(state.job_exit)
        if trouble := ledger.waits.lighthouse_trouble:
            ledger.quorum_number = -1  # It may be restarting, and then counts its quorums anew.
            yield from still_waiting(ledger, f"{reason} ({trouble})")
        elif ledger.now > began + _SILENT_SECONDS:
            yield from still_waiting(ledger, reason)
        else:
            yield from check_deadline(ledger, reason)
