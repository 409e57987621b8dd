"""DiLoCo and LocalSGD: a step of the job is an interval of inner steps that each replica takes, and an outer step."""

import math
import time
from dataclasses import dataclass, field

import torch
from torchtitan.trainer import Trainer
from torchtitan.training_engine import ForwardBackwardResult

from titan_elastic.history import events
from titan_elastic.methods.replay import OuterReplayer
from titan_elastic.methods.semisync import OuterReduction
from titan_elastic.protocol import guards
from titan_elastic.protocol.effects import Apply, Computed, InnerStep, Offer, Stepped
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.intervals import Interval, next_interval
from titan_elastic.protocol.stepping import trip_fields
from titan_elastic.runtime.driver import Order
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.reduction import Contribution
from titan_elastic.titan.checkpoints.semisync import SemiSyncCheckpoints
from titan_elastic.titan.data.streams import Taken
from titan_elastic.titan.replay import pieces_of
from titan_elastic.titan.semisync_state import SemiSyncState
from titan_elastic.titan.trainer import ElasticTrainer, NotApplied, Pass, Task


@dataclass
class _Work:
    """What this rank has done in a sync interval."""

    interval: Interval
    taken: Taken = field(default_factory=Taken)
    tokens: int = 0
    loss_sum: float = 0.0
    rate: float = 0.0
    seconds: float = 0.0
    length: float | None = None
    """The length of the outer gradient, once that is sent."""
    trip: guards.Trip | None = None
    """A guard's call for a rollback or an abort, which only the whole job can follow."""
    spoiled: bool = False
    transient: guards.Origin | None = None
    """Where the last inner step's result was non-finite, if it was finite at the second try."""


class SemiSyncTrainer(ElasticTrainer):
    @dataclass(kw_only=True, slots=True)
    class Config(ElasticTrainer.Config):
        pass

    state: SemiSyncState
    _reduction: OuterReduction
    _work: _Work | None = None
    """The work of the present sync interval, until it is committed."""
    checkpoints_cls = SemiSyncCheckpoints

    def _new_state(self) -> SemiSyncState:
        return SemiSyncState(
            self.engine, self.dataloader, self.metrics_processor, self._ranks, self.config.fault_tolerance
        )

    def _new_reduction(self, peers: Peers) -> OuterReduction:
        return OuterReduction(peers, self._process, self.engine.device)

    def _new_replayer(self) -> OuterReplayer:
        pieces = {piece: self.state.with_momentum(names) for piece, names in pieces_of(self.state).items()}
        return OuterReplayer(self.state.committed, pieces, self._reduction, self._process)

    def _carry_out(self, order: Order) -> bool:
        if isinstance(order, InnerStep):
            self._driver.answer(self._take_inner_step(order))
            return False
        assert isinstance(order, Apply) and self._work
        work, self._work, contributions = self._work, None, self._accept(order)
        with self._process.monitor.section("checkpoint"):
            self.state.outer_step(work.interval, self._reduction.take_mean())
        self._commit(contributions, work.taken, work.rate, fragments=work.interval.fragments)
        return True

    def _take_inner_step(self, order: InnerStep) -> Stepped | Computed | Exit:
        if order.first:
            if self._work:
                self._reduction.forget()
                self.state.rewind()
            self._work = _Work(next_interval(self.state.progress.step, self._process.settings))
        assert self._work
        work, monitor, step = self._work, self._process.monitor, self.engine.num_completed_steps + 1
        interval, before = work.interval, work.seconds
        monitor.at(step, self._me.device)
        with monitor.section("step"):
            if isinstance(taken := self._take(order.portion, order.seconds_left, work.taken), Exit):
                return taken
            work.taken.places.update(taken.places)
            applied = self._train_on(work, Task(taken, order.portion.shares))
        over = (applied and step == interval.last) or work.trip or work.spoiled
        if (applied and step == interval.sends_after) or (over and work.length is None):
            self._send(work, overlap=order.overlap and interval.sends_after < interval.last)
        if over:
            return Computed(self._offer(work), work.transient)
        if applied:
            monitor.stepped()
            self.engine.step_profiler()
        return Stepped(self.engine.num_completed_steps, work.seconds - before, work.length is not None, work.transient)

    def _train_on(self, work: _Work, task: Task) -> bool:
        """Takes an inner step. Gives False where a guard kept it from the weights."""
        taken = task.taken
        settings, step, inner = self._process.settings, self.engine.num_completed_steps + 1, self.state.inner

        def around_passes(passes: Pass, tokens: torch.Tensor) -> ForwardBackwardResult:
            result, own, work.transient = self._contribute(passes, tokens, task)
            measure = own.offer.measure
            if not measure.finite and settings.resilience.check_for_nan_in_loss_and_grad and self._is_spoiled(work):
                raise NotApplied
            verdict = guards.judge(step, [measure], inner.guards, settings.resilience, settings.guards)
            inner.guards = verdict.memory
            for trip in verdict.trips:
                self._process.history.emit(events.GUARD_TRIPPED, **trip_fields(step, trip, verdict))
            if verdict.action in ("rollback", "abort"):
                work.trip = verdict.trips[-1]._replace(action=verdict.action)
            if verdict.action != "apply":
                raise NotApplied
            self.metrics_processor.max_loss = own.extra["max_loss"]
            self.metrics_processor.members = [member.replica for member in self._peers.members]
            work.tokens += own.offer.tokens
            work.loss_sum += measure.loss * own.offer.tokens
            self.engine.ntokens_seen = (self.state.progress.tokens + work.tokens) // self._token_ranks
            return result

        began, work.rate = time.monotonic(), self._rate()
        self.engine.around_passes = around_passes
        try:
            Trainer.train_step(self, self.microbatch_generator(taken.batches))
        except NotApplied:
            self._record_skip(step, self._process.replica, self.dataloader.note(taken), taken.record)
            return False
        self.state.keep_random_state()
        work.taken.count_in(taken)
        work.seconds += time.monotonic() - began
        for fragment in range(settings.fault_tolerance.num_fragments):
            inner.travel[fragment] = inner.travel.get(fragment, 0.0) + work.rate
        return True

    def _is_spoiled(self, work: _Work) -> bool:
        """Says whether the working copy of any rank is not finite."""
        work.spoiled = not all(self._ranks.gather(self.state.live_is_finite()))
        return work.spoiled

    def _send(self, work: _Work, *, overlap: bool) -> None:
        """Takes the outer gradient. Its length is per weight and unit of learning rate, so that any two compare."""
        with self._process.monitor.section("checkpoint"):
            gradient = self.state.outer_gradient(work.interval)
            sums = self._ranks.gather((gradient.squares, gradient.values.size))
        travel = max(self.state.inner.travel.get(fragment, 0.0) for fragment in work.interval.fragments)
        length = math.sqrt(sum(squares for squares, _ in sums) / max(sum(size for _, size in sums), 1))
        work.length = length / travel if travel else 0.0
        self._reduction.send(gradient.values, overlap=overlap)

    def _offer(self, work: _Work) -> Offer:
        assert work.length is not None
        origin = self._me._replace(batches=work.taken.hashes[-1:])
        with self._process.monitor.section("checkpoint"):
            length = math.nan if self._is_spoiled(work) else work.length
        measure = guards.Measure(self._process.replica, work.loss_sum / max(work.tokens, 1), length, origin, origin)
        offer = Offer(work.tokens, measure, work.seconds, work.trip)
        self._reduction.own = Contribution(offer, {"data": self.dataloader.note(work.taken), "read": work.taken.record})
        return offer
