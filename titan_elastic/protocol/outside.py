"""Looks beyond a quorum for better state, in the roster and among the replicas that its members have heard of."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from titan_elastic.protocol.effects import Procedure, Strike
from titan_elastic.protocol.exits import Exit, Objection, Stop, already_finished, refusal
from titan_elastic.protocol.inventory import heard_of
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.requests import (
    Failure,
    Peer,
    Presence,
    Probe,
    ReadFinished,
    ReadPeers,
    ReadRoster,
    Request,
    SurveyCheckpoints,
)
from titan_elastic.protocol.stored import RosterEntry
from titan_elastic.protocol.waiting import PROBE_SECONDS, NoQuorum, ask, look_at, wait

ROSTER_SECONDS = 10.0
_GLANCE_SECONDS, _TICK_SECONDS = 0.5, 1.0
_MOST_DOUBLINGS = 4


class Findings(NamedTuple):
    ahead: list[RosterEntry]
    """Processes that got further than this replica, and whose state is not to be had."""
    generation: str
    """The newest that anyone is known to have begun."""
    saved: int = 0
    """The step of the newest checkpoint, where that was the only sign of how far they got."""
    may_have_missed: bool = False
    """Others may have held a round without this replica."""
    majority_may_wake: bool = False
    """The absent stand still, and are not known to be dead. They could go on later, with no lighthouse."""


class _Absent(NamedTuple):
    reason_to_wait: str | None = None
    may_wake: bool = False


def look_outside(ledger: Ledger, present: Sequence[MemberState]) -> Procedure[Findings | str]:
    """Reads the roster, and asks those who might have better state. Gives the reason to wait, if there is one."""
    missed_nothing = _has_missed_nothing(ledger, present)
    entries = yield from _read_run_folder(ledger, needed=not missed_nothing)
    if isinstance(entries, Failure) and not missed_nothing:
        return _wait_for_the_run_folder(ledger, entries)
    heard = heard_of(ledger, present, blind=isinstance(entries, Failure))
    if not missed_nothing and isinstance(peers := (yield from ask(ledger, ReadPeers(), ROSTER_SECONDS)), list):
        named = {each.incarnation for each in heard} | {state.incarnation for state in present}
        heard += [peer for peer in peers if peer.incarnation not in named]
    entries = [] if isinstance(entries, Failure) else entries
    heard = [entry for entry in heard if all(entry.incarnation != each.incarnation for each in entries)]
    own, ids = (ledger.progress.era, ledger.progress.step), {state.replica for state in present}
    here = {state.incarnation: state for state in present}
    outside = _outside(entries, present)
    asked = [entry for entry in outside if _may_matter(ledger, entry)]
    # What was heard is old. Even within one quorum, that replica may have committed once more.
    since = [entry._replace(step=entry.step + ledger.rules.stride) for entry in heard]
    asked += [
        entry for entry, later in zip(heard, since, strict=True) if not missed_nothing or _may_matter(ledger, later)
    ]
    # A process of another launch is fenced, and not waited for.
    ours = [entry for entry in entries if entry.lighthouse == ledger.setup.lighthouse]
    reason = yield from _reason_to_wait_for(ledger, asked, ids, entries)
    absent = _Absent(reason) if reason else (yield from _watch_the_absent(ledger, ours, here, ids))
    if absent.reason_to_wait:
        ledger.blind_audits = ledger.late_reads = 0
        return absent.reason_to_wait
    if outside and not missed_nothing:
        if isinstance(later := (yield from _as_they_were_left(ledger, entries)), Failure):
            return _wait_for_the_run_folder(ledger, later)
        if entry := _overtaken_by(ledger, entries, later):
            return _waiting_for(entry, entry.step)
        entries, outside = later, _outside(later, present)
    lost = [entry for entry in entries if entry in outside or here[entry.incarnation].digest == UNSOUND]
    ahead = [entry for entry in lost if (entry.era, entry.step) > own]
    if ledger.sound:  # Otherwise the entries may be the only trace of steps that are about to be lost.
        replaced = (entry for entry in outside if entry.replica in ids and entry not in ahead)
        ledger.notices.extend(Strike(entry) for entry in replaced if not _is_of_a_later_launch(ledger, entry))
    # Nobody can strike hearsay. A loss that was recorded is told apart by the generation that began with it.
    heard = [entry for entry in heard if entry.generation and entry.generation >= ledger.generation]
    ahead += [entry for entry in heard if is_far_ahead(ledger, entry) or not ledger.has_state]
    generations = [each.generation for each in (*entries, *heard)] + [state.generation for state in present]
    generations += [s.inventory.generation for s in present if s.inventory and s.location != ledger.location]
    newest = max(ledger.fenced_by, ledger.generation, *generations)
    findings = Findings(ahead, newest, may_have_missed=not missed_nothing, majority_may_wake=absent.may_wake)
    if not missed_nothing and ledger.has_state and _shares_checkpoints_with_one_outside(ledger, here):
        return (yield from _with_checkpoints(ledger, findings))
    ledger.blind_audits = ledger.late_reads = 0
    return findings


def _outside(entries: list[RosterEntry], present: Sequence[MemberState]) -> list[RosterEntry]:
    """One that has moved since it showed its state counts too: it went on while this replica was frozen."""
    stayed = {state.incarnation: (state.era, state.step) for state in present}
    return [entry for entry in entries if (entry.era, entry.step) > stayed.get(entry.incarnation, (-1, 0))]


def _as_they_were_left(ledger: Ledger, entries: list[RosterEntry]) -> Procedure[list[RosterEntry] | Failure]:
    """Reads these entries again. A process that a probe found gone may have trained on, or finished, just before."""
    if isinstance(later := (yield from _read_run_folder(ledger, needed=True)), Failure):
        return later
    latest = {entry.incarnation: entry for entry in later}
    return [latest.get(entry.incarnation, entry) for entry in entries]


def _overtaken_by(ledger: Ledger, entries: list[RosterEntry], later: list[RosterEntry]) -> RosterEntry | None:
    """Gives a process that got far ahead only after the first read. It may well be alive, so it has to be asked."""
    both = zip(entries, later, strict=True)
    return next((now for then, now in both if is_far_ahead(ledger, now) and not is_far_ahead(ledger, then)), None)


def _wait_for_the_run_folder(ledger: Ledger, failure: Failure) -> str:
    ledger.blind_audits += 1
    return f"the run folder cannot be read, so nobody knows who is ahead: {failure.message}"


def is_far_ahead(ledger: Ledger, other: RosterEntry | Presence | MemberState) -> bool:
    """One step ahead is a replica that committed what the others rejected. Doing that step again beats any wait."""
    own = ledger.progress
    return (other.era, other.step) > (own.era, own.step + ledger.rules.stride)


def _is_of_a_later_launch(ledger: Ledger, entry: RosterEntry) -> bool:
    """Such a process has not been replaced, and the peers that it has noted may be the only trace of its launch."""
    return entry.lighthouse != ledger.setup.lighthouse and entry.incarnation not in ledger.waits.roster_seen


def _has_missed_nothing(ledger: Ledger, present: Sequence[MemberState]) -> bool:
    """Says whether this replica knows, with no roster, that nobody at its lighthouse has trained on without it.

    That is so if it has been in every quorum since its last audit, and if every replica is here with its state.
    """
    if not ledger.sound or ledger.fenced_by > ledger.generation:
        return False
    size, with_state = ledger.rules.size, {state.replica for state in present if state.has_state}
    known = {*range(size.most), *(replica for replica, _ in ledger.hearsay.met), *ledger.progress.members}
    whole = size.most > 0 and not size.follows and known <= with_state
    return whole or ledger.audited is not None


def _read_run_folder(ledger: Ledger, *, needed: bool) -> Procedure[list[RosterEntry] | Failure]:
    failure = yield from stop_if_finished(ledger, needed=needed)
    return failure or (yield from _read(ledger, ReadRoster(), needed=needed))


def stop_if_finished(ledger: Ledger, *, needed: bool) -> Procedure[Failure | None]:
    """Raises Stop if the run has ended. Gives the failure if the run folder cannot tell."""
    finished_at = yield from _read(ledger, ReadFinished(), needed=needed)
    if isinstance(finished_at, int):
        raise Stop(already_finished(finished_at), job_over=True)
    return finished_at  # type: ignore[no-any-return]


def _read(ledger: Ledger, request: Request, *, needed: bool) -> Procedure[Any]:
    return _read_needed(ledger, request) if needed else ask(ledger, request, _GLANCE_SECONDS)


def _read_needed(ledger: Ledger, request: Request) -> Procedure[Any]:
    """Reads what the audit cannot do without. Storage may be merely slow, so each late read doubles the time."""
    began = ledger.now
    seconds = ROSTER_SECONDS * 2 ** min(ledger.late_reads, _MOST_DOUBLINGS)
    while not (reply := (yield from wait(ledger, request, ROSTER_SECONDS if ledger.replica_exit else _TICK_SECONDS))):
        ledger.check_time_limit()
        if ledger.replica_exit or ledger.now >= began + seconds:
            ledger.late_reads += 1
            return Failure("storage", "it gives no answer")
    return reply.result


def _reason_to_wait_for(
    ledger: Ledger, asked: list[RosterEntry], ids: set[int], roster: list[RosterEntry]
) -> Procedure[str | None]:
    seen = yield from look_at(ledger, [Peer(entry.incarnation, entry.address) for entry in asked])
    for entry, presence in zip(asked, seen, strict=True):
        if presence and presence.sound and _is_worth_a_wait(ledger, presence):
            if presence.generation > ledger.generation > "" and entry.lighthouse != ledger.setup.lighthouse:
                raise _superseded(ledger, entry, roster)
            if is_far_ahead(ledger, presence) or presence.generation > ledger.generation:
                ledger.audited = None  # It has missed something, though not at its own lighthouse.
            _stop_holding_the_id(ledger, entry._replace(step=presence.step))
            return _waiting_for(entry, presence.step)
    silent = [entry for entry, presence in zip(asked, seen, strict=True) if not presence and entry in roster]
    # A process whose id is in this quorum has been replaced, unless it belongs to another launch.
    silent = [entry for entry in silent if entry.replica not in ids or entry.lighthouse != ledger.setup.lighthouse]
    return _watch_newer_generation(ledger, silent)


def _shares_checkpoints_with_one_outside(ledger: Ledger, here: dict[str, MemberState]) -> bool:
    """Says whether a replica that is in no roster here may have saved into this replica's directory."""
    own = ledger.location
    gone = (state.location for state in ledger.hearsay.met.values() if state.incarnation not in here)
    shares = any(each.folder != own.folder and each.directory == own.directory for each in gone)
    return shares and ledger.rules.interval is not None


def _with_checkpoints(ledger: Ledger, findings: Findings) -> Procedure[Findings | str]:
    stored = yield from _read_needed(ledger, SurveyCheckpoints())
    if isinstance(stored, Failure):
        ledger.blind_audits += 1
        return f"the checkpoints cannot be read, so nobody knows who is ahead: {stored.message}"
    ledger.blind_audits = ledger.late_reads = 0
    saved = [f.step for f in stored.found if f.condition == "whole" and not stored.rewind.undid(f.era, f.step)]
    return findings._replace(generation=max(findings.generation, stored.generation), saved=max(saved, default=0))


def _stop_holding_the_id(ledger: Ledger, holder: RosterEntry) -> None:
    """Ends a replica with no state that keeps its id from a job which trains on at another lighthouse.

    A holder that commits nothing may be saving to make way, and gets the whole deadline for that.
    """
    waits = ledger.waits
    if ledger.has_state or holder.lighthouse == ledger.setup.lighthouse:
        return
    if ledger.now < waits.since + ledger.ft.start_timeout_seconds or waits.step_elsewhere is None:
        waits.step_elsewhere = holder.step
    elif holder.step > waits.step_elsewhere:
        message = f"The job goes on in replica {holder.replica}, which uses the lighthouse at {holder.lighthouse}"
        raise NoQuorum(Exit(outcome="failed", reason="no_quorum", message=message))


def _may_matter(ledger: Ledger, entry: RosterEntry) -> bool:
    """Whether a process is worth asking. Each that is silent costs the quorum a wait."""
    own, length = ledger.progress, ledger.rules.stride
    if entry.generation > ledger.generation > "":
        return True
    if not ledger.sound:
        return bool(entry.generation or entry.step) and (entry.era, entry.step + length) >= (own.era, own.step)
    may_be_in_interval = ledger.stepped_at is not None or length > 1
    in_step = (entry.era, entry.step) >= (own.era, own.step) and may_be_in_interval
    return in_step or is_far_ahead(ledger, entry)


def _is_worth_a_wait(ledger: Ledger, other: Presence) -> bool:
    own = ledger.progress
    if not ledger.sound or other.generation > ledger.generation or is_far_ahead(ledger, other):
        return True
    # The lighthouse stops waiting for a member after a minute, and a sync interval may take far longer.
    stepping = other.in_interval and other.idle < ledger.ft.quorum_timeout_seconds
    return stepping and (other.era, other.step) >= (own.era, own.step)


def _watch_newer_generation(ledger: Ledger, silent: list[RosterEntry]) -> str | None:
    """Keeps a fenced replica from taking the job back from one that is out of reach, but still moves the roster."""
    newer = [entry for entry in silent if entry.generation > ledger.generation > ""]
    watched = ledger.waits.silent_generation
    if not newer:
        ledger.waits.silent_generation = None
        return None
    if not watched or watched[0] != sorted(newer):
        if watched and all(entry.lighthouse != ledger.setup.lighthouse for entry in newer):
            raise _superseded(ledger, newer[0], newer)
        watched = ledger.waits.silent_generation = (sorted(newer), ledger.now)
    patience = max(ledger.ft.start_timeout_seconds, 3 * ledger.usual_step_seconds)
    return _waiting_for(newer[0], newer[0].step) if ledger.now < watched[1] + patience else None


def _watch_the_absent(
    ledger: Ledger, roster: list[RosterEntry], here: Collection[str], ids: Collection[int]
) -> Procedure[_Absent]:
    """Waits while the roster moves, if those who are absent may be a majority that goes on with no lighthouse.

    A process whose id is in this quorum has been replaced. It is not waited for, but it too may only be frozen.
    """
    view = ledger.last_view
    absent = [entry for entry in roster if entry.incarnation not in here and entry.generation]
    if view:
        absent = [entry for entry in absent if entry.incarnation in view.voters.union(*view.former)]
        if not view.could_go_on_without(here, dead=()):
            return _Absent()
    elif ledger.has_state:
        return _Absent()
    may_wake, absent = bool(view and absent), [entry for entry in absent if entry.replica not in ids]
    moving = [entry for entry in absent if _may_be_going_on(ledger, entry)]
    if not moving:
        return _Absent(may_wake=may_wake)
    seen = yield from ask(ledger, Probe([Peer(entry.incarnation, entry.address) for entry in absent], PROBE_SECONDS))
    found = zip(absent, seen, strict=True)
    dead = [entry.incarnation for entry, each in found if isinstance(each, Failure) and each.kind == "dead"]
    if view and not view.could_go_on_without(here, dead):
        return _Absent()
    why = ", and may be training with no lighthouse (fault_tolerance.start_timeout_seconds, quorum_timeout_seconds)"
    reason = next((_waiting_for(entry, entry.step) + why for entry in moving if entry.incarnation not in dead), None)
    return _Absent(reason, may_wake=view is not None)


def _may_be_going_on(ledger: Ledger, entry: RosterEntry) -> bool:
    """An entry stands still through a validation or a blocking save. So the more it has shown, the longer it may."""
    watched = ledger.waits.watched
    first = watched.setdefault(entry.incarnation, entry)
    since = ledger.waits.unchanged_since(entry, ledger.now)
    patience = ledger.liveness_timeout + 2 * ledger.usual_step_seconds
    if entry != first:
        patience = max(patience, ledger.ft.quorum_timeout_seconds / 2)
    elif not ledger.step_seconds or (entry.era, entry.step) > (ledger.progress.era, ledger.progress.step):
        patience = max(patience, ledger.ft.start_timeout_seconds)
    return ledger.now < since + patience


def _waiting_for(entry: RosterEntry, step: int) -> str:
    return f"waiting for replica {entry.replica} at {entry.address}, which holds step {step} and is not in this quorum"


def _has_been_counted(ledger: Ledger, roster: list[RosterEntry]) -> bool:
    """Says whether a newer generation has read this roster. If not, this replica's entry is its steps' only trace."""
    return any(entry.generation > ledger.generation for entry in roster)


def _superseded(ledger: Ledger, entry: RosterEntry, roster: list[RosterEntry]) -> Stop:
    ledger.fenced_by = max(ledger.fenced_by, entry.generation)
    if _has_been_counted(ledger, roster):
        ledger.notices.append(Strike(None))
    reason = f"the job was launched again while it was away, and goes on with the lighthouse at {entry.lighthouse}"
    return Stop(refusal(ledger.replica, Objection("superseded", reason)))
