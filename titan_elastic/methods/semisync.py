"""Averages the outer gradients of DiLoCo and LocalSGD, after a sync interval or during its last inner steps."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

import torch

from titan_elastic.job.background import in_background
from titan_elastic.job.process import Process
from titan_elastic.methods.flat import Flat
from titan_elastic.methods.outer import Mean
from titan_elastic.methods.packed import Gathering, Packed, PackedMean
from titan_elastic.methods.quantized import QuantizedSum
from titan_elastic.protocol.effects import Exchange, Exchanged
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.requests import Failure, Peer, Probe, Stage
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.host_memory import fetch, put
from titan_elastic.runtime.peers import PeerFailure, Peers
from titan_elastic.runtime.presence import probe
from titan_elastic.runtime.reduction import Reduction

_PARTING_SECONDS = 3.0
_TICK_SECONDS = 0.2


class _Summing:
    """One try at summing an outer gradient. It leaves the gradient as it is, to be reduced again with other members.

    The training thread builds it, since allocating pinned memory may wait for the whole device.
    """

    def __init__(self, peers: Peers, gradient: Flat, *, quantize: bool) -> None:
        self._peers = peers
        self._gradient = gradient
        size, device = gradient.size, gradient.device
        self._total, self._error = Flat(size, device), Flat(size, device) if quantize else None
        largest = max(map(len, gradient.cut(gradient.at_once)), default=0)
        self._quantized = QuantizedSum(peers, device, largest) if quantize else None

    def run(self, check_wanted: Callable[[], None]) -> None:
        """Works on the thread's current stream, and waits until the sum is whole in host memory."""
        device, at_once = self._gradient.device, self._gradient.at_once
        errors = iter(self._error.cut(at_once) if self._error else ())
        for values, total in zip(self._gradient.cut(at_once), self._total.cut(at_once), strict=True):
            check_wanted()
            if self._quantized:
                summed, error = self._quantized.add_up(fetch(values, device))
                put(next(errors), error)
            else:
                summed = total.copy_(values) if self._peers.device.type == "cpu" else fetch(values, device)
                self._peers.add_up(summed)
            put(total, summed)
        Event(device).synchronize()

    def mean(self, weights: Sequence[float]) -> Mean:
        return Mean(self._total, math.fsum(weights), self._error)


_Attempt = _Summing | Gathering


class OuterReduction(Reduction):
    """Reduces on a stream of its own, which never waits for the one that trains.

    On that one, two threads would order these collectives and FSDP's differently on each rank, and could deadlock. The
    two streams share no tensor on the device: a gradient comes, and a mean goes, through host memory.
    """

    def __init__(self, peers: Peers, process: Process, device: torch.device) -> None:
        super().__init__(peers)
        self._process = process
        self._stream = SideStream(device)
        self._gradient: Flat | Packed | None = None
        self._offered: Mean | PackedMean | None = None
        self._weights: list[float] = []
        """Of each replica of the last exchange."""
        self._early: Future[_Attempt | PeerFailure] | None = None
        self._cancelled = threading.Event()
        self._leave_by: float | None = None

    def send(self, gradient: Flat | Packed, *, overlap: bool) -> None:
        """Takes the outer gradient. With `overlap` it is reduced at once, and the result waits for the verdict."""
        self._gradient, members = gradient, self._peers.members
        if overlap:
            attempt = self._new_attempt()
            self._early = in_background(lambda: self._reduce_early(attempt, members), "outer-gradient")

    def forget(self) -> None:
        """Frees what is left of an interval that was given up."""
        self._gradient = self._offered = None

    def exchange(self, order: Exchange) -> Exchanged:
        self._offered = None
        if isinstance(early := self._join(), PeerFailure):
            raise early
        offers = self._swap(order.state, None if order.abstain else self.own)
        self._weights = [offer.weight if offer else 0.0 for _, offer in offers]
        self._offered = early.mean(self._weights) if early else None
        return Exchanged(offers, reduced=early is not None)

    def reduce(self) -> None:
        if self._offered is None:
            with self._stream.current():
                attempt = self._new_attempt()
                attempt.run(self._check_wanted)
            self._offered = attempt.mean(self._weights)

    def accept(self, *, alone: bool) -> None:
        if alone and (own := self._gradient):
            assert self.own
            weight = self.own.offer.weight
            self._offered = PackedMean(own.rows[None], [weight], own) if isinstance(own, Packed) else Mean(own, weight)
        self._gradient = None

    @property
    def mean(self) -> Mean | PackedMean:
        """Is there between `accept` and `take_mean`."""
        assert self._offered
        return self._offered

    def take_mean(self) -> Mean | PackedMean:
        """Gives the mean of the outer gradients, once, after `accept`."""
        mean, self._offered = self.mean, None
        return mean

    def settle(self) -> None:
        self._cancelled.set()
        self._join()
        self._cancelled.clear()

    def _new_attempt(self) -> _Attempt:
        assert self._gradient
        if isinstance(self._gradient, Packed):
            return Gathering(self._peers, self._gradient, self._stream.device)
        return _Summing(self._peers, self._gradient, quantize=self._process.settings.fault_tolerance.should_quantize)

    def _join(self) -> _Attempt | PeerFailure | None:
        """Waits for the reduction in the background. Each of its own waits has a deadline, or can be cancelled."""
        early, self._early = self._early, None
        while early and not wait([early], _TICK_SECONDS).done:
            self._process.monitor.tick()
        return early.result() if early else None

    def _reduce_early(self, attempt: _Attempt, members: Sequence[MemberState]) -> _Attempt | PeerFailure:
        """Gives a failure with no traceback, which would keep the attempt's memory beside that of the next."""
        with self._stream.current():
            try:
                self._wait_until_all_send([each for each in members if each.incarnation != self._peers.incarnation])
                self._peers.connect()
                attempt.run(self._check_wanted)
                return attempt
            except PeerFailure as failure:
                self._peers.give_up()
                return PeerFailure(str(failure))

    def _wait_until_all_send(self, others: Sequence[MemberState]) -> None:
        """Waits until every other member is sending its outer gradient.

        It has no deadline: the protocol holds the sync barrier, and cancels this if that fails.
        """
        while others:
            self._check_wanted()
            peers = [Peer(member.incarnation, member.address, (member.round, Stage.SENDING)) for member in others]
            answers = probe(self._process.server, Probe(peers, self._peers.timeout, _TICK_SECONDS))
            asked, others = others, []
            for member, seen in zip(asked, answers, strict=True):
                if isinstance(seen, Failure):
                    raise PeerFailure(f"replica {member.replica} at {member.address} did not send: {seen.message}")
                if (seen.round, seen.stage) < (member.round, Stage.SENDING):
                    others = [*others, member]

    def _check_wanted(self) -> None:
        """Raises PeerFailure if the reduction was cancelled, or this replica has to leave.

        Over a slow link a reduction may outlast the grace period of a signal, or the time limit.
        """
        if self._leave_by is None and self._process.stops.reason_to_stop_waiting():
            self._leave_by = time.monotonic() + _PARTING_SECONDS
        if self._cancelled.is_set() or (self._leave_by is not None and time.monotonic() > self._leave_by):
            raise PeerFailure("this replica is stopping")
