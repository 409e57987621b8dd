"""Waits, and their deadlines: for a request, for peers, and for a step to become possible."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from titan_elastic.history import events
from titan_elastic.protocol.effects import Await, Procedure, Reply
from titan_elastic.protocol.exits import Exit, already_finished
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.requests import Failure, Peer, Presence, Probe, ReadFinished, ReadRoster, Request, Stage

PROBE_SECONDS = 2.0
"""The time that a live peer has to answer."""
_HOLD_SECONDS = 1.0
_LOST_REPLY_SECONDS = 2.0
_GLANCE_SECONDS = 0.5
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 0.5


class NoQuorum(Exception):
    """The replica stops waiting for the others, and has to stop by itself."""

    def __init__(self, why: Exit) -> None:
        super().__init__(why)
        self.why = why


def wait(ledger: Ledger, request: Request | None, seconds: float) -> Procedure[Reply | None]:
    """Waits for the request, for up to `seconds`. A new reason to stop ends the wait sooner."""
    deadline, why = ledger.now + seconds, ledger.replica_exit
    while True:
        reply: Reply | None = (yield Await(request, deadline - ledger.now))[0]
        if reply or ledger.now >= deadline or ledger.replica_exit is not why:
            return reply


def ask(ledger: Ledger, request: Request, seconds: float = math.inf) -> Procedure[Any]:
    """Gives the request's result. Only storage has no deadline of its own, so a late result is a failure of storage."""
    deadline = ledger.now + seconds
    while not (reply := (yield from wait(ledger, request, deadline - ledger.now))):
        if ledger.now >= deadline:
            return Failure("storage", f"it gave no answer in {seconds:g} s")
    return reply.result


def sleep(ledger: Ledger, seconds: float) -> Procedure[None]:
    yield from wait(ledger, None, seconds)


def look_at(ledger: Ledger, peers: list[Peer]) -> Procedure[list[Presence | None]]:
    """Gives the presence of each peer that is alive and in reach."""
    found = (yield from ask(ledger, Probe(peers, PROBE_SECONDS))) if peers else []
    return [each if isinstance(each, Presence) else None for each in found]


def wait_for_peers(
    ledger: Ledger,
    peers: Sequence[MemberState],
    gives_up: Callable[[], bool],
    idle_limit: float = math.inf,
    *,
    caller: str = "",
) -> Procedure[list[tuple[MemberState, str]]]:
    """Waits until each peer is done with its round, or never will be. Gives those of the latter kind, with the cause.

    The wait cannot be left to the next round, which would end it with its join timeout. `Probe` explains `caller`.
    """
    began, pending, failures = ledger.now, list(peers), []
    while pending:
        targets = [Peer(state.incarnation, state.address, (state.round, Stage.DONE)) for state in pending]
        request = Probe(targets, ledger.peer_timeout, _HOLD_SECONDS, ledger.liveness_timeout, caller)
        while not (reply := (yield from wait(ledger, request, _HOLD_SECONDS + _GLANCE_SECONDS))) and not gives_up():
            pass
        if not reply:
            break
        asked, pending = pending, []
        for state, seen in zip(asked, reply.result, strict=True):
            if isinstance(seen, Failure):
                failures.append((state, seen.message))
            elif (seen.round, seen.stage) >= (state.round, Stage.DONE):
                continue
            elif seen.stage == Stage.ASKING and ledger.now > began + _LOST_REPLY_SECONDS:
                failures.append((state, "it never heard of this quorum"))
            elif min(seen.idle, ledger.now - began) > idle_limit:
                failures.append((state, "it took no step for fault_tolerance.quorum_timeout_seconds"))
            else:
                pending.append(state)
        if pending and gives_up():
            break
    return failures + [(state, "this replica is stopping") for state in pending]


def made_progress(ledger: Ledger) -> None:
    ledger.waits.since, ledger.waits.told = ledger.now, None


def pause(ledger: Ledger, reason: str) -> Procedure[None]:
    """Passes the time between two rounds that could do nothing. Raises NoQuorum."""
    yield from still_waiting(ledger, reason)
    waited = ledger.now - ledger.waits.since
    yield from sleep(ledger, min(_SHORTEST_PAUSE_SECONDS + waited / 20, _LONGEST_PAUSE_SECONDS))


def pause_for_storage(ledger: Ledger, reason: str) -> Procedure[None]:
    """Pauses, and at the deadline names storage as the cause. Raises NoQuorum."""
    try:
        yield from pause(ledger, reason)
    except NoQuorum as ended:
        why = ended.why
        raise NoQuorum(replace(why, reason="storage_unavailable") if why.reason == "no_quorum" else why) from None


def still_waiting(ledger: Ledger, reason: str) -> Procedure[None]:
    """Records the reason for a wait, and ends the wait if the run is over or the deadline past. Raises NoQuorum."""
    if (step := (yield from finished_at(ledger))) is not None:
        raise NoQuorum(already_finished(step))
    if reason != ledger.waits.told:
        ledger.waits.told = reason
        ledger.record(events.QUORUM_WAITING, reason=reason)
    yield from check_deadline(ledger, reason)


def finished_at(ledger: Ledger) -> Procedure[int | None]:
    """Gives the step at which the run has ended, if storage says so promptly."""
    request = ledger.waits.finished_request or ReadFinished()
    reply = yield from wait(ledger, request, _GLANCE_SECONDS)
    ledger.waits.finished_request = None if reply else request
    return reply.result if reply and isinstance(reply.result, int) else None


def check_deadline(ledger: Ledger, reason: str) -> Procedure[None]:
    """Raises NoQuorum once no step was possible for `quorum_timeout_seconds`."""
    limit = ledger.ft.quorum_timeout_seconds
    if ledger.now < ledger.waits.since + limit:
        return
    # Members that take inner steps come to the lighthouse only after their interval, however long that is.
    entries = yield from ask(ledger, ReadRoster(), PROBE_SECONDS)
    listed = [] if isinstance(entries, Failure) else entries
    told = ledger.inventory.entries if ledger.inventory else ()
    peers = {Peer(each.incarnation, each.address) for each in ledger.hearsay.met.values()}
    peers |= {Peer(each.incarnation, each.address) for each in (*told, *listed)}
    present = yield from look_at(ledger, sorted(peers))
    if (idle := min((each.idle for each in present if each), default=math.inf)) < limit:
        ledger.waits.since = ledger.now - idle
        return
    message = f"No step was possible for fault_tolerance.quorum_timeout_seconds = {limit:g}: {reason}"
    raise NoQuorum(Exit(outcome="failed", reason="no_quorum", message=message))
