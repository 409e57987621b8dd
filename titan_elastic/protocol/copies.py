"""Decides who writes and who loads a checkpoint. Each directory gets a copy, from one of the holders that use it."""

from collections.abc import Iterable, Sequence
from typing import Literal

from titan_elastic.protocol import saves
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.stored import Inventory, Rewind


def by_directory(states: Sequence[MemberState]) -> dict[str, list[MemberState]]:
    """Groups the states. One that cannot reach its directory counts with the first that can."""
    first = next((state.location.directory for state in states if state.location.directory), "")
    groups: dict[str, list[MemberState]] = {}
    for state in states:
        groups.setdefault(state.location.directory or first, []).append(state)
    return groups


def newest_saved(states: Sequence[MemberState]) -> dict[str, Saved]:
    """Gives the newest checkpoint of each directory, in the order of `by_directory`."""
    return {
        name: max((state.saved for state in group), key=lambda saved: saved.order)
        for name, group in by_directory(states).items()
    }


def saved_for(state: MemberState, saved: dict[str, Saved]) -> Saved:
    return saved.get(state.location.directory or next(iter(saved), ""), Saved())


def writer_among(group: Iterable[MemberState]) -> MemberState:
    return min(group, key=lambda state: (not state.saving, state.save_failures, not state.location.directory))


def periodic_writers(
    holders: Sequence[MemberState],
    saved: dict[str, Saved],
    interval: int | Literal["auto"],
    milestones: int | None,
    save_at: int,
) -> tuple[MemberState, ...]:
    """Gives a writer for each directory in which a save is due, and can begin."""
    step, newest = holders[0].step, max(each.step for each in saved.values())
    free, due, all_together = [], [], False
    for name, group in by_directory(holders).items():
        staying, own = [state for state in group if not state.replica_exit], saved[name]
        if not staying or step <= own.step or any(s.saving for s in group) or any(s.save_backoff for s in staying):
            continue
        free.append(writer := writer_among(staying))
        on_time = saves.is_milestone(step, own.step, milestones) or saves.is_due(
            step, own.step, interval, own.auto_steps
        )
        unmeasured = not own.seconds and any(state.saves_early for state in staying)
        if on_time or unmeasured or own.step < save_at <= step or (newest and not own.step):
            due.append(writer)
        # Directories whose saves fell apart in time would each stop the job for theirs.
        all_together |= on_time and own.step > 0 and not any(state.save_failures for state in group)
    return tuple(free if all_together else due)


def newest_rewind(states: Iterable[MemberState]) -> Rewind:
    """Gives the job's last rewind. Once a replica holds the job's state, what others have on their disks is void."""
    states = list(states)
    known = [state.rewind for state in states if state.has_state]
    known = known or [state.inventory.rewind for state in states if state.inventory]
    return max(known, key=lambda rewind: rewind.era, default=Rewind())


def best_on_disk(state: MemberState, rewind: Rewind) -> int:
    """Gives the step from which a replica with no state could found the job, or 0."""
    if not (found := state.inventory):
        return 0
    if found.load_step not in (None, rewind.load_step):
        return next((step for _, step in found.checkpoints if step == found.load_step), 0)
    return max((step for era, step in found.checkpoints if not rewind.undid(era, step)), default=0)


def founder_among(states: Sequence[MemberState]) -> MemberState:
    """Gives the replica with the best checkpoint. Of those that share it, one that can read the run folder.

    One whose directory is bad input counts with all that it may hold, so that it says what is wrong and none is lost.
    """
    if len(by_directory(states)) == 1:
        return min(states, key=lambda state: state.blind_audits)
    rewind = newest_rewind(states)

    def rank(state: MemberState) -> tuple[int, bool, int]:
        found = state.inventory or Inventory()
        unusable = found.may_hold if found.has_checkpoints else 0
        return max(best_on_disk(state, rewind), unusable), found.has_checkpoints, -state.blind_audits

    return max(states, key=rank)


def ahead_on_disk(states: Sequence[MemberState], holders: Sequence[MemberState], stride: int) -> MemberState | None:
    """Gives a replica that has come back with a checkpoint beyond the holders' state, which they cannot read."""
    if not any(state.inventory for state in states):
        return None
    rewind, directories = newest_rewind(holders), by_directory(holders)
    able = [
        state
        for state in states
        if state.inventory
        and holders[0].job in (state.inventory.job, "")
        and state.inventory.load_step in (None, rewind.load_step)
        and state.location.directory not in (*directories, "")
        and not (state.replica_exit or state.audit_waits)
        and any(era >= holders[0].era and step > holders[0].step + stride for era, step in state.inventory.checkpoints)
    ]
    return max(able, key=lambda state: best_on_disk(state, rewind), default=None)


def with_unread_storage(states: Sequence[MemberState]) -> MemberState | None:
    """Gives a replica for whose storage a founding waits: it may have the best checkpoint, or know of a loss.

    The wait ends with that replica's retries, unless the job has trained and would start again from nothing.
    """
    if len({state.location.folder for state in states}) == len(by_directory(states)) == 1:
        return None
    found = [(state, state.inventory or Inventory()) for state in states]
    read = [state.location for state, inventory in found if not inventory.unreadable]
    from_nothing = not any(inventory.has_checkpoints for _, inventory in found)
    awaited = (state for state, inventory in found if inventory.retrying or (inventory.may_hold and from_nothing))
    return next((state for state in awaited if state.location not in read), None)


def may_be_ahead(state: MemberState, states: Sequence[MemberState], stride: int) -> bool:
    """Says whether a replica has to stand by, since the checkpoints that it cannot read yet may be ahead of the job."""
    if not (found := state.inventory) or not found.may_hold or state.replica_exit:
        return False
    holders = [each for each in states if each.has_state]
    step = max(holder.step for holder in holders)
    apart = all(holder.location.folder != state.location.folder for holder in holders)
    return apart and found.may_hold > step + stride and (found.retrying or not step)


def best_elsewhere(me: MemberState, present: Sequence[MemberState], own: Rewind) -> tuple[int, Rewind]:
    """Gives the step that a founder has to reach for the others to have nothing better, and the rewind that counts."""
    if sound := [state for state in present if state.has_state and state.digest != UNSOUND]:
        best = max(sound, key=lambda state: (state.era, state.step))
        return best.step + 1, max(best.rewind, own, key=lambda rewind: rewind.era)
    groups = by_directory([state for state in present if not state.replica_exit]).values()
    others = [state for group in groups if me not in group for state in group]
    rewind = max(own, newest_rewind(others), key=lambda rewind: rewind.era)
    return max((best_on_disk(state, rewind) for state in others), default=0), rewind
