"""Carries out the receiver's side of a heal, on one rank."""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from titan_elastic.config.resolve import liveness_timeout
from titan_elastic.job.background import brief, in_kept_thread
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import (
    Commit,
    FetchCommit,
    FetchOwn,
    FetchPieces,
    FetchRecord,
    FetchUpdate,
    Pieces,
    Replay,
)
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime.donor import STATE, UPDATE, of_commit, of_record
from titan_elastic.runtime.fetching import Fetcher, NotOffered, Transfer
from titan_elastic.runtime.host_memory import passing_copy
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.staging import copy_all, device_of
from titan_elastic.runtime.state import Replayer, State

Tensors = dict[str, torch.Tensor]
_TROUBLE = (OSError, ValueError, KeyError, RuntimeError, MemoryError)


class _Ahead(NamedTuple):
    transfer: Transfer
    done: Future[Exception | None]
    end: contextlib.ExitStack
    """Closing it waits for the transfer, and orders the training stream after it."""


class Healer:
    def __init__(self, process: Process, state: State, peers: Peers, replayer: Replayer | None) -> None:
        settings = process.settings.fault_tolerance
        self._process = process
        self._state = state
        self._peers = peers
        self._replayer = replayer
        self._fetcher = Fetcher(
            process.server,
            peers.incarnation,
            stall_timeout=peers.timeout,
            timeout=settings.heal_timeout_seconds,
            reach=liveness_timeout(settings),
            cancelled=lambda: bool(process.stops.signals.received),
            # Where a host's interfaces share a subnet, the kernel would choose the same one for every rank.
            source=process.server.host if settings.advertise_interface else "",
        )
        self._stash: Tensors | None = None
        self._ahead: _Ahead | None = None
        self._update: Any = None
        self._record: dict[str, Any] = {}
        self._extras: list[Any] | None = None
        """Of the members of a commit, where `_record` has the data's positions from before that."""

    def stash(self) -> Failure | None:
        self._stash = None
        try:
            self._stash = {name: passing_copy(each) for name, each in self._state.tensors().items()}
        except _TROUBLE as error:
            return Failure("peer", f"there is no room for a copy of its own state: {brief(error)}")
        return None

    def unstash(self) -> None:
        assert self._stash is not None
        own = self._state.tensors()
        copy_all(list(own.values()), [self._stash[name] for name in own])
        self._end()

    def fetch_pieces(self, order: FetchPieces) -> Pieces:
        """Takes a share from each donor. The largest pieces go first: later, the steps' gradients leave less time."""
        self._process.injector.at("heal", lambda: order.step)
        if self._replayer and not order.held:  # What an earlier copy has left is of no use.
            self._replayer.reset()
        pieces = {name: piece for name, piece in self._pieces()[0].items() if name not in order.held}
        sizes = {name: sum(tensor.nbytes for tensor in piece.values()) for name, piece in pieces.items()}
        wanted = sorted(pieces, key=lambda name: -sizes[name])
        shares = [wanted[place :: len(order.donors)] for place in range(len(order.donors))]
        transfers = [
            Transfer(STATE, order.step, order.lineage, [pieces[name] for name in share], order.patience)
            for share in shares
        ]
        errors = self._fetch_side_by_side(order.donors, transfers)
        got = frozenset(name for share, each in zip(shares, transfers, strict=True) for name in share[: each.done])
        problem = next((brief(error) for error in errors if error), "")
        return Pieces(got, frozenset(wanted) - got, sum(sizes[name] for name in got), problem)

    def fetch_ahead(self, order: FetchUpdate) -> None:
        self.stop_fetching()
        transfer = self._update_transfer(order)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._fetcher.writing_on(device_of(transfer.groups[0].values())))
            done = in_kept_thread(functools.partial(self._fetch, order.donors[0], transfer), "fetch")
            stack.callback(done.result)
            self._ahead = _Ahead(transfer, done, stack.pop_all())

    def stop_fetching(self) -> None:
        """Ends what `fetch_ahead` began. It must come before any other use of the gradients."""
        if ahead := self._ahead:
            ahead.transfer.abandoned, self._ahead = True, None
            ahead.end.close()

    def fetch_update(self, order: FetchUpdate) -> Progress | Failure | None:
        if transfer := self._fetched_ahead(order):
            return self._keep_update(order.step, transfer)
        for donor in order.donors:
            transfer = self._update_transfer(order)
            if not (error := self._fetch_side_by_side([donor], [transfer])[0]):
                return self._keep_update(order.step, transfer)
            if isinstance(error, NotOffered) and not error.passed and donor.step <= order.step:
                return None
        return Failure("peer", f"no donor has step {order.step + 1} for it: {error}")

    def fetch_commit(self, order: FetchCommit) -> Commit | Failure | None:
        assert self._replayer
        room = self._replayer.room_for(order.step, frozenset(self._replayer.pieces()))
        for donor in order.donors:
            transfer = Transfer(UPDATE, order.step + 1, of_commit(order.lineage), [room], 0.0, True, may_lack=True)
            if not (error := self._fetch_side_by_side([donor], [transfer])[0]):
                note = transfer.note
                self._record, self._extras = note["record"] | {"progress": note["progress"]}, note["extras"]
                kept = self._keep_update(order.step, transfer)
                return kept if isinstance(kept, Failure) else Commit(kept, note["digest"])
            if isinstance(error, NotOffered) and donor.step <= order.step:
                return None
        return Failure("peer", f"no donor has the commit after step {order.step} for it: {error}")

    def fetch_own(self, order: FetchOwn) -> None:
        own = self._state.own_tensors()
        with contextlib.suppress(*_TROUBLE):  # It then keeps what it has.
            room = {name: passing_copy(each) for name, each in own.items()}
            transfer = Transfer(STATE, order.step, order.lineage, [room], 1.0)
            if not self._fetch_side_by_side([order.donor], [transfer])[0]:
                copy_all(list(own.values()), list(room.values()))

    def board(self, after: int) -> None:
        assert self._replayer
        self._replayer.board(after)

    def replay(self, order: Replay) -> None:
        """Applies the whole update. What it does to the pieces that are not held does not matter."""
        assert self._replayer
        self._replayer.replay(order.after, None if order.reduced else self._update)

    def fetch_record(self, order: FetchRecord) -> Progress | Failure:
        transfer = Transfer(STATE, order.step, of_record(order.state), [self._pieces()[1]], order.patience, True)
        if error := self._fetch_side_by_side([order.donor], [transfer])[0]:
            return Failure("peer", brief(error))
        if transfer.note["names"] != fingerprint(sorted(self._state.tensors())):
            return Failure("peer", "the donor has tensors that this replica lacks")
        self._record, self._extras = transfer.note["record"], None
        return Progress.model_validate(self._record["progress"])

    def install(self) -> Progress:
        self._state.load(self._state.tensors(), self._record)
        if self._extras is not None:
            self._state.advance_data(self._extras)
        self._end()
        return self._state.progress

    def _end(self) -> None:
        self._stash = None
        if self._replayer:
            self._replayer.reset()

    def _update_transfer(self, order: FetchUpdate) -> Transfer:
        assert self._replayer
        room = self._replayer.room_for(order.step, order.held)
        return Transfer(UPDATE, order.step + 1, order.lineage, [room], order.patience, wants_note=True, may_lack=True)

    def _fetched_ahead(self, order: FetchUpdate) -> Transfer | None:
        """Waits for the fetch in the background, if the donor has begun to send the update that is asked for."""
        ahead = self._ahead
        usable = ahead and ahead.transfer.key == order.lineage and ahead.transfer.note and not ahead.done.result()
        self.stop_fetching()
        return ahead.transfer if ahead and usable else None

    def _keep_update(self, after: int, transfer: Transfer) -> Progress | Failure:
        assert self._replayer
        if not self._replayer.fits(after, transfer.note["update"]):
            return Failure("peer", "the members took that step under another training.steps")
        self._update = transfer.note["update"]
        return Progress.model_validate(transfer.note["progress"])

    def _pieces(self) -> tuple[dict[str, Tensors], Tensors]:
        """Gives this rank's tensors by piece, and those that no replay keeps current."""
        rest = self._state.tensors_to_overwrite()
        names = self._replayer.pieces() if self._replayer else {name: [name] for name in rest}
        return {piece: {name: rest.pop(name) for name in of_piece} for piece, of_piece in names.items()}, rest

    def _fetch(self, donor: MemberState, transfer: Transfer) -> Exception | None:
        """Gives what went wrong, with no traceback, which would keep the transfer's tensors alive."""
        try:
            self._fetcher.fetch(self._peers.counterpart(donor.address, self._peers.connect_timeout), transfer)
        except _TROUBLE as error:
            return error.with_traceback(None)
        return None

    def _fetch_side_by_side(self, donors: Sequence[MemberState], transfers: list[Transfer]) -> list[Exception | None]:
        tensors = (tensor for transfer in transfers for group in transfer.groups for tensor in group.values())
        calls = [functools.partial(self._fetch, *each) for each in zip(donors, transfers, strict=True)]
        with self._fetcher.writing_on(device_of(tensors)):
            others = [in_kept_thread(call, "fetch") for call in calls[1:]]
            return [calls[0](), *(each.result() for each in others)]
