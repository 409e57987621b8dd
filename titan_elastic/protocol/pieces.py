"""Copies the job's state into this replica's own tensors, piece by piece, and keeps the pieces current.

The copy is not the replica's state until it is whole and installed. What the replica had before waits in a stash.
"""

from titan_elastic.history import events
from titan_elastic.protocol import copies, inventory, saving, serving
from titan_elastic.protocol.effects import (
    Digest,
    FetchPieces,
    FetchRecord,
    FetchUpdate,
    Install,
    Pieces,
    Procedure,
    Replay,
    Stash,
    Unstash,
)
from titan_elastic.protocol.ledger import Ledger, PartialCopy
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.plans import Plan, States
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure
from titan_elastic.protocol.restoring import restore_own


class Setback(Exception):
    """The heal cannot go on as it is."""


def begin(ledger: Ledger, holder: MemberState) -> Procedure[PartialCopy]:
    """Begins a copy of that holder's state, with nothing in it. Raises Setback."""
    heals = ledger.heals
    serving.stop(ledger)
    heals.trails = False
    heals.began = ledger.now if heals.began is None else heals.began
    if not heals.overwritten and ledger.has_state and ledger.digest != UNSOUND:
        raise_first_failure((yield Stash()))
        heals.stashed = True
    # Gradients that it kept are overwritten too. With no state, it can no longer pass for a holder of step 0.
    ledger.move_to(ledger.progress if ledger.has_state else ledger.progress.replace(lineage=""))
    heals.overwritten, heals.copy = True, PartialCopy(holder.step, holder.lineage, [0] * len(ledger.setup.ranks))
    return heals.copy


def abandon(ledger: Ledger) -> Procedure[None]:
    """Gives the copy up, and brings back the replica's own state, if it had any."""
    heals = ledger.heals
    heals.copy = heals.began = None
    if heals.stashed:
        yield Unstash()
        heals.clear_copy()


def fetch_pieces(copy: PartialCopy, donors: States, patience: float) -> Procedure[str]:
    """Adds what pieces it can. Gives the reason why the copy is not whole, if it is not.

    A piece counts only if every rank has its shard: some optimizers mix the shards of a parameter.
    """
    answers: list[Pieces] = yield FetchPieces(donors, copy.step, copy.lineage, copy.held, patience)
    lacking = frozenset().union(*(answer.lacking for answer in answers))
    copy.held, copy.whole = copy.held.union(*(answer.got for answer in answers)) - lacking, not lacking
    copy.bytes = [before + answer.bytes for before, answer in zip(copy.bytes, answers, strict=True)]
    return next((f"rank {rank}: {answer.problem}" for rank, answer in enumerate(answers) if answer.lacking), "")


def replay_next(ledger: Ledger, copy: PartialCopy, donors: States, patience: float) -> Procedure[bool]:
    """Takes the members' next step on the pieces held. False if they have not agreed on it. Raises Setback."""
    answers = yield FetchUpdate(donors, copy.step, copy.lineage, copy.held, patience)
    raise_first_failure(answers)
    if not all(answers):
        return False
    if any(progress.lineage != answers[0].lineage for progress in answers):
        raise Setback("the donors took different steps")
    if copy.held:
        yield from replay(ledger, copy.step, answers[0])
        ledger.tune(ledger.commands)
    copy.move_to(answers[0])
    return True


def replay(ledger: Ledger, after: int, progress: Progress) -> Procedure[None]:
    """Takes the step that was fetched, with the settings that the members took it with. The ranks keep those."""
    ledger.tune(progress.live_settings, len(progress.members))
    yield Replay(after, reduced=False)


def own_digest() -> Procedure[str]:
    return saving.digest_of_replica((yield Digest()))


def fetch_record(copy: PartialCopy, donors: States, detour: str, patience: float) -> Procedure[Progress]:
    """Gets the rest of the state from the first donor that offers it. Raises Setback."""
    for donor in donors:
        answers = yield FetchRecord(donor, copy.step, copy.lineage + detour, patience)
        if not any(isinstance(answer, Failure) for answer in answers):
            break
    raise_first_failure(answers)
    return answers[0]  # type: ignore[no-any-return]


def install(ledger: Ledger, plan: Plan, donor: MemberState, digest: str | None) -> Procedure[None]:
    """Makes the copy this replica's state."""
    heals, replaced = ledger.heals, ledger.progress.lineage or ledger.setup.progress.lineage
    copy, began = heals.copy, heals.began
    assert copy and began is not None
    (progress, *_) = yield Install()
    ledger.replace_state(progress, digest)
    ledger.tune(ledger.commands)
    heals.stands_by = False
    ledger.healed, ledger.generation = True, max(state.generation for state in plan.holders)
    ledger.on_trial = ledger.examines = digest is None
    heals.failures, heals.failed_donors, heals.commits, heals.setbacks, heals.fruitless = 0, (), 0, 0, 0
    ledger.learn_of(copies.saved_for(ledger.me, plan.saved), replace=True)
    ledger.saves.elsewhere, ledger.rewind = max(saved.step for saved in plan.saved.values()), donor.rewind
    fields = {"step": progress.step, "donor": donor.replica, "lineage": progress.lineage, "replaced": replaced}
    how = {"seconds": round(ledger.now - began, 4), "followed": copy.replayed, "paused": plan.action == "heal"}
    for rank, size in enumerate(copy.bytes):
        ledger.record(events.REPLICA_HEALED, rank, **fields, bytes=size, **how)
    ledger.adopt()
    inventory.clear_own_entries(ledger, plan.holders)
    yield from restore_own(ledger)


def raise_first_failure(answers: list[object]) -> None:
    for rank, answer in enumerate(answers):
        if isinstance(answer, Failure):
            raise Setback(f"rank {rank}: {answer.message}")
