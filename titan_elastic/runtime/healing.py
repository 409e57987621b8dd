"""Carries out the receiver's side of a heal, on one rank."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from titan_elastic.config.resolve import liveness_timeout
from titan_elastic.job.background import brief, in_kept_thread
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import FetchPieces, FetchRecord, FetchUpdate, Pieces, Replay
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime.donor import STATE, UPDATE, examined
from titan_elastic.runtime.fetching import Fetcher, NotOffered, Transfer
from titan_elastic.runtime.host_memory import passing_copy
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.reduction import Reduction
from titan_elastic.runtime.staging import copy_all, device_of
from titan_elastic.runtime.state import Replayer, State, local_part

Tensors = dict[str, torch.Tensor]
_TROUBLE = (OSError, ValueError, KeyError, RuntimeError, MemoryError)


class Healer:
    def __init__(
        self, process: Process, state: State, peers: Peers, reduction: Reduction, replayer: Replayer | None
    ) -> None:
        settings = process.settings.fault_tolerance
        self._process = process
        self._state = state
        self._peers = peers
        self._reduction = reduction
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
        self._stash: tuple[Tensors, dict[str, Any]] | None = None
        self._update: Any = None
        self._record: dict[str, Any] = {}

    def stash(self) -> Failure | None:
        self._stash = None
        try:
            record = self._state.record()
            self._stash = {name: passing_copy(each) for name, each in self._state.tensors().items()}, record
        except _TROUBLE as error:
            return Failure("peer", f"there is no room for a copy of its own state: {brief(error)}")
        return None

    def unstash(self) -> None:
        assert self._stash
        if self._replayer:
            self._state.load(*self._stash)
        else:  # Only tensors have changed. Under DiLoCo a load would also reset what is this replica's own.
            own = self._state.tensors()
            copy_all(list(own.values()), [self._stash[0][name] for name in own])
        self._stash = None

    def fetch_pieces(self, order: FetchPieces) -> Pieces:
        """Takes a share from each donor. The largest pieces go first: later, the steps' gradients leave less time."""
        self._process.injector.at("heal", lambda: order.step)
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

    def fetch_update(self, order: FetchUpdate) -> Progress | Failure | None:
        assert self._replayer
        gradients = {name: local_part(each) for name, each in self._gradients().items() if name in order.held}
        for donor in order.donors:
            transfer = Transfer(UPDATE, order.step + 1, order.lineage, [gradients], order.patience, True, True)
            if not (error := self._fetch_side_by_side([donor], [transfer])[0]):
                self._update = transfer.note
                return Progress.model_validate(transfer.note["progress"])
            if isinstance(error, NotOffered) and not error.passed and donor.step <= order.step:
                return None
        return Failure("peer", f"no donor has step {order.step + 1} for it: {error}")

    def replay(self, order: Replay) -> None:
        """Runs the whole optimizer step. What it does to the pieces that are not held does not matter."""
        assert self._replayer
        self._gradients()
        for name, parameter in self._replayer.parameters().items():
            if name not in self._update["names"]:
                parameter.grad = None
        if order.reduced:
            self._reduction.accept(alone=False)
        self._replayer.replay(order.step, None if order.reduced else self._update["step"])

    def fetch_record(self, order: FetchRecord) -> list[str] | Failure:
        rest, key = self._pieces()[1], examined(order.state)
        transfers = [Transfer(STATE, order.step, key, [], order.patience, wants_note=True) for _ in order.donors]
        transfers[0].groups = [rest]
        if error := next(filter(None, self._fetch_side_by_side(order.donors, transfers)), None):
            return Failure("peer", brief(error))
        if transfers[0].note["names"] != fingerprint(sorted(self._state.tensors())):
            return Failure("peer", "the donor has tensors that this replica lacks")
        self._record = transfers[0].note["record"]
        return [transfer.note["digest"] for transfer in transfers]

    def install(self) -> Progress:
        self._state.load(self._state.tensors(), self._record)
        self._stash = None
        return self._state.progress

    def _pieces(self) -> tuple[dict[str, Tensors], Tensors]:
        """Gives this rank's tensors by piece, and those that no replay keeps current."""
        rest = self._state.tensors_to_overwrite()
        names = self._replayer.pieces(rest) if self._replayer else {name: [name] for name in rest}
        return {piece: {name: rest.pop(name) for name in of_piece} for piece, of_piece in names.items()}, rest

    def _gradients(self) -> Tensors:
        assert self._replayer
        gradients = {}
        for name, parameter in self._replayer.parameters().items():
            gradients[name] = parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        return gradients

    def _fetch_side_by_side(self, donors: Sequence[MemberState], transfers: list[Transfer]) -> list[Exception | None]:
        """Gives what went wrong with each transfer, with no traceback, which would keep its tensors alive."""

        def fetch(donor: MemberState, transfer: Transfer) -> Exception | None:
            try:
                self._fetcher.fetch(self._peers.counterpart(donor.address, self._peers.connect_timeout), transfer)
            except _TROUBLE as error:
                return error.with_traceback(None)
            return None

        tensors = (tensor for transfer in transfers for group in transfer.groups for tensor in group.values())
        calls = [functools.partial(fetch, *each) for each in zip(donors, transfers, strict=True)]
        with self._fetcher.writing_on(device_of(tensors)):
            others = [in_kept_thread(call, "fetch") for call in calls[1:]]
            return [calls[0](), *(each.result() for each in others)]
