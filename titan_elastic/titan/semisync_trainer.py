"""DiLoCo and LocalSGD: a step of the job is an interval of inner steps that each replica takes, and an outer step."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torchtitan.trainer import Trainer
from torchtitan.training_engine import ForwardBackwardResult

from titan_elastic.config.resolve import data_ranks
from titan_elastic.history import events
from titan_elastic.methods.inner import Sent
from titan_elastic.methods.replay import OuterReplayer
from titan_elastic.methods.semisync import OuterReduction
from titan_elastic.protocol import guards
from titan_elastic.protocol.effects import Apply, Computed, CutShort, InnerStep, Offer, Stepped
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.intervals import Interval, crosses, next_interval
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
    counted_to: int
    """The last step whose learning rate is in the travel."""
    taken: Taken = field(default_factory=Taken)
    tokens: int = 0
    loss_sum: float = 0.0
    rate: float = 0.0
    seconds: float = 0.0
    sent: Sent | None = None
    weight: float = 1.0
    """Of the outer gradient, in the members' mean."""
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
        assert self._work
        if isinstance(order, CutShort):
            self._driver.answer(self._cut_short(self._work, order))
            return False
        assert isinstance(order, Apply)
        work, self._work = self._work, None
        self._take_outer_step(work, self._accept(order))
        return True

    def _take_outer_step(self, work: _Work, contributions: list[Contribution]) -> None:
        assert work.sent
        self._record_lost_rests(contributions, work.interval.last)
        rests = {each.offer.measure.replica: each.extra["rest"] for each in contributions if "rest" in each.extra}
        with self._process.monitor.section("checkpoint"):
            self.state.outer_step(work.interval, self._reduction.take_mean(), work.sent, rests)
        fields: dict[str, Any] = {"fragments": work.interval.fragments}
        if (steps := self._steps_if_cut_short(work)) is not None:
            fields["inner_steps"] = steps
            self._jump_to_the_end(work)
        self._commit(contributions, work.taken, work.rate, **fields)

    def _record_lost_rests(self, contributions: list[Contribution], step: int) -> None:
        """One member does so: if possible one that still has its own rest, since it took part in the last sync."""
        holders = [each.offer.measure.replica for each in contributions if "has_rest" in each.extra]
        if self._ranks.leads and self._process.replica == (*holders, contributions[0].offer.measure.replica)[0]:
            for replica, norm in self.state.inner.lost_rests(holders).items():
                self._process.history.emit(events.REST_LOST, step=step, subject=replica, norm=norm)

    def _cut_short(self, work: _Work, order: CutShort) -> Stepped | Computed:
        if not work.sent:
            self._count(work, work.interval.sends_after)
            self._send(work, overlap=order.overlap)
        if not order.ends:
            return Stepped(self.engine.num_completed_steps, 0.0, True)
        self._count(work, work.interval.last)
        return Computed(self._offer(work))

    def _jump_to_the_end(self, work: _Work) -> None:
        """Gives a member that was cut short the job's step and schedule, and makes up for what was due on the way."""
        reached, last, collector = self.engine.num_completed_steps, work.interval.last, self.engine.garbage_collector
        if crosses(reached, last, collector.gc_freq):
            collector.run(last - last % collector.gc_freq)
        self.metrics_processor.owes_a_line |= crosses(reached, last, self.config.metrics.log_freq)
        self.state.set_step(last - 1)
        work.rate = self._rate()  # The commit's rate is that of its last step, on every member.
        self.state.set_step(last)

    def _steps_if_cut_short(self, work: _Work) -> int | None:
        step = self.engine.num_completed_steps
        return step - self.state.progress.step if step < work.interval.last else None

    def _take_inner_step(self, order: InnerStep) -> Stepped | Computed | Exit:
        if order.first:
            if self._work:
                self._reduction.forget()
                self.state.rewind()
            self._work = _Work(next_interval(start := self.state.progress.step, self._process.settings), start)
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
        if not work.sent and (over or (applied and step == interval.sends_after)):
            self._send(work, overlap=order.overlap)
        if over:
            return Computed(self._offer(work), work.transient)
        if applied:
            monitor.stepped()
            self.engine.step_profiler()
        return Stepped(self.engine.num_completed_steps, work.seconds - before, work.sent is not None, work.transient)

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

        began, work.rate, tokens_before = time.monotonic(), self._rate(), work.tokens
        self.engine.around_passes = around_passes
        try:
            Trainer.train_step(self, self.microbatch_generator(taken.batches))
        except NotApplied:
            self._record_skip(step, self._process.replica, self.dataloader.note(taken), taken.record)
            return False
        self.state.keep_random_state()
        work.taken.count_in(taken)
        work.seconds += time.monotonic() - began
        self._count(work, step, work.tokens - tokens_before)
        return True

    def _count(self, work: _Work, step: int, tokens: int = 0) -> None:
        """Counts the inner steps up to that one, taken or not.

        So the guards hold a member that is cut short to the length of a whole interval. A few steps go further for
        their rate than many do, and its own weights also hold what the others' whole intervals have moved.
        """
        steps, work.counted_to = max(step - work.counted_to, 0), max(step, work.counted_to)
        self.state.inner.count(self._process.settings.fault_tolerance.num_fragments, steps * work.rate, tokens)

    def _is_spoiled(self, work: _Work) -> bool:
        """Says whether the working copy of any rank is not finite."""
        work.spoiled = not all(self._ranks.gather(self.state.live_is_finite()))
        return work.spoiled

    def _send(self, work: _Work, *, overlap: bool) -> None:
        interval, work.weight = work.interval, self._weight(work.interval)
        with self._process.monitor.section("checkpoint"):
            gradient = self.state.outer_gradient(interval, work.weight)
            of_ranks = self._ranks.gather((gradient.size, gradient.squares, gradient.unsent_squares))
        work.sent = self.state.inner.measure(interval.fragments, *map(sum, zip(*of_ranks, strict=True)))
        self._reduction.send(gradient.values, overlap=overlap and interval.sends_after < interval.last)

    def _weight(self, interval: Interval) -> float:
        """Gives 1 where all members wait for one another, and else this one's share of a whole sync period's tokens."""
        settings = self._process.settings
        if settings.fault_tolerance.wait_for_slowest:
            return 1.0
        samples = settings.training.local_batch_size * self._passes_per_share * data_ranks(settings)
        whole = settings.fault_tolerance.sync_steps * samples * settings.training.seq_len
        return max(self.state.inner.tokens_behind(interval.fragments), 1) / whole

    def _offer(self, work: _Work) -> Offer:
        assert work.sent
        origin, inner, seconds = self._me._replace(batches=work.taken.hashes[-1:]), self.state.inner, work.seconds
        with self._process.monitor.section("checkpoint"):
            length = math.nan if self._is_spoiled(work) else work.sent.length
        measure = guards.Measure(self._process.replica, work.loss_sum / max(work.tokens, 1), length, origin, origin)
        extra: dict[str, Any] = {"data": self.dataloader.note(work.taken), "read": work.taken.record}
        if steps := self._steps_if_cut_short(work):
            extra["steps"], measure = steps, measure._replace(is_typical=False)
            seconds *= (work.interval.last - self.state.progress.step) / steps  # So a straggler is still named.
        if inner.rests:
            extra["has_rest"] = True
        if work.interval.packed:
            extra["rest"] = float(f"{inner.norm_of_rest_after(work.interval, work.sent):.3g}")
        offer = Offer(work.tokens, measure, seconds, work.trip, weight=work.weight)
        self._reduction.own = Contribution(offer, extra)
        return offer
