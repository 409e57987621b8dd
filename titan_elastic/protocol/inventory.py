"""Lets replicas that share no storage tell one another what theirs shows, and remember whom they have met."""

from collections.abc import Sequence

from msgspec.structs import replace

from titan_elastic.config.resolve import retry_timeout
from titan_elastic.history import events
from titan_elastic.protocol.effects import NotePeers, Procedure, Strike
from titan_elastic.protocol.ledger import Ledger
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.requests import Failure, ReadPeers, ReadRoster, Request, Survey, SurveyCheckpoints
from titan_elastic.protocol.stored import Inventory, RosterEntry
from titan_elastic.protocol.waiting import wait

_READ_SECONDS = _FRESH_SECONDS = 10.0
_RETRY_SECONDS, _GLANCE_SECONDS = 1.0, 0.02
_MOST_TOLD = 3
"""Of roster entries, of peers and of checkpoints. Every replica gets every other's inventory, in each round."""


def take_inventory(ledger: Ledger, seconds: float = _READ_SECONDS) -> Procedure[None]:
    """Reads this replica's storage, for up to `seconds`. The next call waits on for what has not answered.

    The first comes before the first round, so that no member waits for it.
    """
    deadline, known, trouble = ledger.now + seconds, ledger.hearsay, "it gives no answer"
    kinds: list[type[Request]] = [ReadRoster, ReadPeers, *([SurveyCheckpoints] if ledger.rules.interval else [])]
    for kind in [kind for kind in kinds if kind not in known.read] or kinds:
        known.reading.setdefault(kind, kind())
    for until in (ledger.now, deadline):  # All are begun before any is waited for.
        for kind, request in list(known.reading.items()):
            if reply := (yield from wait(ledger, request, max(until - ledger.now, 0.0))):
                del known.reading[kind]
                if isinstance(reply.result, Failure) and reply.result.kind != "bad_input":
                    trouble = reply.result.message
                    continue
                if isinstance(reply.result, Failure) and known.read.get(kind) != reply.result:
                    message = f"Replica {ledger.replica} cannot use its checkpoints: {reply.result.message}"
                    ledger.record(events.RUN_WARNING, message=message)
                known.read[kind] = reply.result
    known.inventory_at = ledger.now
    if (unreadable := len(known.read) < len(kinds)) and not ledger.inventory:
        known.unread_since = ledger.now
        ledger.record(events.RUN_WARNING, message=f"Replica {ledger.replica} cannot read its storage yet: {trouble}")
    _list_what_was_read(ledger, unreadable=unreadable)


def _list_what_was_read(ledger: Ledger, *, unreadable: bool) -> None:
    known = ledger.hearsay
    entries = known.own_entries = known.read.get(ReadRoster, [])
    for entry in entries:
        ledger.waits.unchanged_since(entry, ledger.now)
    furthest = sorted((each for each in entries if each.generation), key=lambda each: (-each.era, -each.step))
    reached = max(
        (each.step for each in entries), default=0 if ReadRoster in known.read else ledger.settings.training.steps
    )
    stored = known.read.get(SurveyCheckpoints)
    ledger.inventory = Inventory(
        unreadable=unreadable,
        retrying=unreadable and ledger.now < known.unread_since + retry_timeout(ledger.settings),
        may_hold=reached if ledger.rules.interval and not isinstance(stored, Survey) else 0,
        entries=(*furthest[:_MOST_TOLD], *known.read.get(ReadPeers, [])[:_MOST_TOLD]),
        generation=max((entry.generation for entry in entries), default=""),
        has_checkpoints=isinstance(stored, Failure),  # Bad input. If it founds the job, it says what is wrong.
    )
    if isinstance(stored, Survey):
        ledger.join_job(stored.job)  # A folder that has lost its id is still the job's whose checkpoints it uses.
        list_checkpoints(ledger, stored)


def list_checkpoints(ledger: Ledger, stored: Survey) -> None:
    """Enters a survey in the inventory, less the checkpoints that this replica has failed to load."""
    assert ledger.inventory
    wanted = ledger.settings.checkpoint.load_step
    usable = [
        (found.era, found.step)
        for found in stored.found
        if found.condition == "whole" and not found.model_only and found.step not in ledger.hearsay.tried
    ]
    newest = [each for each in usable if not stored.rewind.undid(*each)][-_MOST_TOLD:]
    ledger.inventory = replace(
        ledger.inventory,
        generation=max(ledger.inventory.generation, stored.generation),
        job=stored.job or ledger.setup.job,
        has_checkpoints=any(found.condition != "leftover" for found in stored.found),
        checkpoints=tuple(each for each in usable if each in newest or each[1] in (wanted, stored.rewind.step)),
        rewind=stored.rewind,
        load_step=None if wanted == -1 else wanted,
    )


def keep_fresh(ledger: Ledger, plan: Plan, present: Sequence[MemberState]) -> Procedure[None]:
    """Takes the inventory again: while it is unreadable, in a wait for the whole group, and after an audit that waited.

    Such an audit waited for a replica that was still training, and that may have saved here meanwhile.
    """
    if ledger.inventory and ledger.inventory.unreadable:
        if ledger.now > ledger.hearsay.inventory_at + _RETRY_SECONDS:
            yield from take_inventory(ledger, _GLANCE_SECONDS)  # The members wait for this replica's next round.
        return
    if plan.action == "audit" and plan.busy[0].audit_waits:
        due = plan.busy[0].location.directory != ledger.location.directory
    else:
        apart = any(state.location != ledger.location for state in present)
        due = plan.cause == "start" and apart and ledger.now > ledger.hearsay.inventory_at + _FRESH_SECONDS
    if due and ledger.inventory:
        ledger.audit_waits = False  # The reason of its own last audit may have passed too.
        yield from take_inventory(ledger)


def remember(ledger: Ledger, present: Sequence[MemberState]) -> None:
    """Notes who is in a quorum. Those with another run folder go on disk, for this replica's next incarnation."""
    known, me = ledger.hearsay, ledger.me
    known.met.update(((state.replica, state.has_state), state) for state in present if state is not me)
    apart = [state for state in present if state.location.folder != me.location.folder]
    if apart and (names := [state.incarnation for state in apart]) != known.noted:
        known.noted = names
        others = {state.replica: state for state in (*known.met.values(), *apart)}.values()
        peers = [_entry_of(ledger, state) for state in others if state.location.folder != me.location.folder]
        # Each replica lists first those whose ids follow its own, so that together the inventories name them all.
        peers.sort(key=lambda entry: (entry.incarnation not in names, entry.replica <= me.replica, entry.replica))
        ledger.notices.append(NotePeers([entry._replace(era=0, step=0, generation="") for entry in peers]))


def heard_of(ledger: Ledger, present: Sequence[MemberState], *, blind: bool) -> list[RosterEntry]:
    """Gives the processes outside the quorum that this replica's roster cannot show. `blind`: it could not be read."""
    folder, here = ledger.location.folder, {state.incarnation for state in present if state.digest != UNSOUND}
    told = [
        entry
        for state in present
        if state.inventory
        for entry in state.inventory.entries
        if state.location.folder != folder or not entry.generation
    ]
    met = [_entry_of(ledger, s) for s in ledger.hearsay.met.values() if blind or s.location.folder != folder]
    furthest = {entry.incarnation: entry for entry in sorted([*told, *met], key=lambda each: (each.era, each.step))}
    return [entry for entry in furthest.values() if entry.incarnation not in here]


def clear_own_entries(ledger: Ledger, holders: Sequence[MemberState]) -> None:
    """Clears this replica's earlier entries from a roster that no holder audits, and tells of steps that they show."""
    known, own = ledger.hearsay, ledger.progress
    entries = [entry for entry in known.own_entries if entry.replica == ledger.replica]
    known.own_entries = []
    if any(state.has_state and state.location.folder == ledger.location.folder for state in holders):
        return
    ledger.notices.extend(Strike(entry) for entry in entries)
    furthest = max((entry.step for entry in entries if entry.era >= own.era), default=0)
    if furthest > own.step + ledger.rules.stride and not known.saw_founding:
        message = (
            f"Replica {ledger.replica} had reached step {furthest}, and came back after the job had gone on without "
            f"it, which is now at step {own.step}. `verify`, given all run folders, counts what that cost"
        )
        ledger.record(events.RUN_WARNING, message=message)


def _entry_of(ledger: Ledger, state: MemberState) -> RosterEntry:
    lighthouse = ledger.setup.lighthouse
    return RosterEntry(
        state.replica, state.incarnation, state.address, lighthouse, state.era, state.step, state.generation
    )
