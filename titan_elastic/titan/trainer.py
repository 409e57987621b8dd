"""TorchTitan's trainer and engine, with a replica's duties around their step."""

import contextlib
import functools
import itertools
import logging
import socket
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torchtitan.distributed.utils import set_pg_timeouts
from torchtitan.observability.sdc_replayer import SDCReplayMismatch
from torchtitan.tools import utils
from torchtitan.trainer import Trainer
from torchtitan.training_engine import ForwardBackwardResult, TrainingEngine

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import accumulation, data_ranks, group_size, stride
from titan_elastic.config.schema import FaultTolerance
from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.methods.synchronous import SynchronousReduction
from titan_elastic.protocol import data_accounts
from titan_elastic.protocol.effects import Apply, Compute, Computed, Offer, Skip
from titan_elastic.protocol.eviction import evicted
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.guards import Origin
from titan_elastic.protocol.methods import mean
from titan_elastic.protocol.positions import Positions, merged
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.shares import Portion
from titan_elastic.runtime.driver import Driver, Order
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.reduction import Contribution, Reduction
from titan_elastic.runtime.state import Replayer as AnyReplayer
from titan_elastic.runtime.state import digest_of, gradients_of
from titan_elastic.titan import ON_CPU, arithmetic, initialisers, upstream, warm_up
from titan_elastic.titan.checkpoints.checkpointer import Checkpoints
from titan_elastic.titan.checkpoints.hf_load import assets_for_adapter
from titan_elastic.titan.data.outages import NoBatch
from titan_elastic.titan.data.streams import Taken
from titan_elastic.titan.measuring import Measurer
from titan_elastic.titan.models import cpu_model, kernels
from titan_elastic.titan.models.routing import Routing
from titan_elastic.titan.profiles import StagedProfiler
from titan_elastic.titan.random_state import Seeder
from titan_elastic.titan.replay import Replayer
from titan_elastic.titan.state import TrainingState

logger = logging.getLogger(__name__)
_PIPELINING = ("torchtitan.distributed.pipeline_parallel", "torch.distributed.pipelining")
Pass = Callable[[], ForwardBackwardResult]


class NotApplied(Exception):
    """Leaves TorchTitan's step before its optimizer runs."""


class Task(NamedTuple):
    """What one run of the passes is for. `Compute` explains the last two fields."""

    taken: Taken
    shares: tuple[int, ...]
    seed: str = ""
    check: str = ""


def _count_labels(batches: Iterable[Any]) -> int:
    return sum(int(batch.loss_token_counts.flatten()[0]) for batch in batches)


class ElasticEngine(TrainingEngine):
    around_passes: Callable[[Pass, torch.Tensor], ForwardBackwardResult]
    """The hook that runs the forward and backward passes. It is given them, and the replica's token count."""
    own_labels = 0
    """The labels that count in this rank's batches."""
    warming_up = False
    """Whether the passes are throwaway ones."""
    puts_off_init = False

    def initialize(self, *, hf_assets_path: str | None, **arguments: Any) -> None:
        self.missing_kernels = kernels.fit_to_card(self.model_config)
        self.initialisers = initialisers.Initialisers(self)
        try:
            with self.initialisers.collecting() if self.puts_off_init else contextlib.nullcontext():
                super().initialize(hf_assets_path=assets_for_adapter(self.model_config, hf_assets_path), **arguments)
        except ValueError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").startswith(_PIPELINING):
                raise  # A bug in a recipe's model needs its traceback.
            raise BadInput(
                f"TorchTitan refuses this pipeline: {str(error).rstrip('.')}. "
                "Change training.local_batch_size or the parallelism.pipeline_parallel_ keys"
            ) from None
        if ON_CPU:
            cpu_model.adapt_model(self.model_parts)

    def start_profiler(self) -> None:
        config = self.config.profiler
        if config.enable_profiling or config.enable_memory_snapshot:
            self.profiler = StagedProfiler(config, self.num_completed_steps, self.output_dir)
        else:
            super().start_profiler()

    def forward_backward(self, **arguments: Any) -> ForwardBackwardResult:
        return self.around_passes(*self.passes_over(**arguments))

    @property
    def replays_passes(self) -> bool:
        """Says whether the next passes run more than once."""
        replayer = self.sdc_replayer
        return replayer is not None and not 0 <= replayer.config.num_steps <= replayer.steps_since_reset

    def passes_over(self, **arguments: Any) -> tuple[Pass, torch.Tensor]:
        """Gives the arguments of `around_passes`, for those of TorchTitan's `forward_backward`."""
        passes, tokens = super().forward_backward, arguments["global_loss_token_counts"]
        self.own_labels = _count_labels(batch for group in arguments["microbatch_groups"] for batch in group)
        # The loss is divided by the count. A replica whose labels are all masked must give 0, and not 0 / 0.
        arguments["global_loss_token_counts"] = tokens.clamp_min(1)
        return lambda: passes(**arguments), tokens


class ElasticTrainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        fault_tolerance: FaultTolerance = field(default_factory=FaultTolerance)

    engine_cls: Callable[..., ElasticEngine] = ElasticEngine
    checkpoints_cls: type[Checkpoints] = Checkpoints

    def __init__(self, config: Config, *, process: Process) -> None:
        self._process = process
        self.engine_cls = functools.partial(self._new_engine, self.engine_cls)
        super().__init__(config)
        self.has_committed = self._has_begun = False
        self._labels = 0
        """The labels that count in the replica's batches. TorchTitan's own sum is on the device, and slow to read."""
        self._passes_per_share: int = self.gradient_accumulation_steps
        ranks = self._ranks
        self._me = Origin(ranks.rank, socket.gethostname(), str(self.engine.device), [])
        self.dataloader.compare_with_job(process)
        process.folder.data_in_use = self.dataloader.signature
        self.state = self._new_state()
        checkpoints = self.checkpoints_cls(process, self.state, ranks) if process.settings.checkpoint.enable else None
        self._peers = peers = Peers(process, ranks, self.engine.device)
        self._reduction = self._new_reduction(peers)
        self._reduction.captured = upstream.captures_passes(self.engine)
        self._routing = Routing(self.engine.model_parts)
        replayer = self._new_replayer()
        self._driver = Driver(
            process,
            self.state,
            checkpoints,
            ranks,
            peers,
            self._reduction,
            self._me,
            replayer,
            room_for_shares=self.dataloader.room_for_shares,
            same_passes=self._needs_same_passes(),
            pins=arithmetic.own_pins(process.settings, self.engine, ranks, self._seeder.first),
        )
        self._measurer = Measurer(self.engine, ranks, process.replica)
        self._token_ranks = data_ranks(process.settings) * process.settings.parallelism.context_parallel_degree
        """The number of ranks whose token counts TorchTitan adds up for its log."""
        if process.settings.model.print_after_conversion:
            logger.info("Model: %s", self.engine.model_parts)
        self._has_first_loss = ranks.first(ranks.rank if self.engine.pp_has_last_stage else None) == ranks.rank
        if config.validator is not None:
            self.validator.watch(process, self.state, ranks, has_loss=self._has_first_loss)
        process.monitor.at(0, self._me.device)
        process.history.emit(
            events.REPLICA_STARTED,
            format=events.FORMAT_VERSION,
            incarnation=self._driver.incarnation,
            follows=self._driver.follows,
            folder=process.location.folder,
            door=process.server.address,
            lineage=self.state.progress.lineage,
            host=self._me.host,
            device=self._me.device,
            ranks=ranks.size,
            group_size=group_size(process.settings),
            max_replica_size=process.settings.fault_tolerance.max_replica_size,
            spare=process.settings.fault_tolerance.spare,
            steps=config.training.steps,
            stride=stride(process.settings),
            rank_interval=process.settings.history.rank_interval,
        )
        for message in self.engine.missing_kernels if ranks.leads else ():
            process.history.emit(events.RUN_WARNING, message=message)

    def train(self) -> None:
        tokens = warm_up.tokens_needed(self.engine)
        is_worthwhile = self._ranks.broadcast(warm_up.is_worthwhile(self._process))
        if is_worthwhile and (batch := self.dataloader.made_up_batch(tokens)) is not None:
            logger.info("Taking a throwaway step. fault_tolerance.warm_up = false turns that off")
            began = time.monotonic()
            with self._process.monitor.section("setup"):
                self._warm_up(batch)
            logger.info("Warmed up in %.2f s", time.monotonic() - began)
        if self._ranks.leads:
            self._process.history.emit(events.REPLICA_READY, began=environment.number(environment.BEGAN))
        with upstream.no_word_of_first_step():
            super().train()

    def should_continue_training(self) -> bool:
        """Always says yes: the protocol decides when to stop, and `train_step` then raises Stop."""
        return True

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        """Does as the protocol orders until a step is committed. Quorums, heals and saves happen inside `order`."""
        while True:
            order = self._driver.order()
            if isinstance(order, Skip):
                self._skip(order)
                continue
            self.state.require_weights()
            if not self._has_begun and getattr(order, "check", "") != "other":
                self._has_begun = True
                logger.info("Training starts at step %d", self.state.progress.step + 1)
            try:
                if self._carry_out(order):
                    return
            except SDCReplayMismatch as mismatch:
                self._driver.answer(self._eviction_for(mismatch))

    def summarize_data(self) -> None:
        """Records how much of the data was read. Every rank must call it."""
        states = self._ranks.gather(self.dataloader.state_dict())
        if self._ranks.leads and self.has_committed:
            positions = Positions.model_validate(merged(states))
            self._process.history.emit(
                events.DATA_READ,
                streams=data_accounts.streams(positions),
                sources=data_accounts.sources(positions),
                lineage=self.state.progress.lineage,
                **data_accounts.remainder(positions),
            )

    def leave(self) -> None:
        self._driver.close()

    def _new_engine(self, kind: Callable[..., ElasticEngine], config: Config, **arguments: Any) -> ElasticEngine:
        """Builds the engine, which connects the ranks. They then agree on how it will build the model."""
        engine, process = kind(config, **arguments), self._process
        self._ranks = Ranks(config.comm.init_timeout_seconds, "comm.init_timeout_seconds", process.monitor)
        self._seeder = Seeder(engine.device, self._ranks, process.settings)
        engine.puts_off_init = self._ranks.broadcast(initialisers.may_be_put_off(config, process))
        return engine

    def _warm_up(self, batch: Any) -> None:
        """Takes throwaway steps on copies of a batch, and leaves the state as it was. A collective of all ranks."""
        engine, counters = self.engine, self.engine.state_dict()

        def around_passes(passes: Pass, tokens: torch.Tensor) -> ForwardBackwardResult:
            with self._reduction.rehearsal():
                result = passes()
            self._measurer.measure(result.loss, tokens, self._me, self._routing.tensors())
            warm_up.rehearse_update(engine.optim, result.loss)
            raise NotApplied

        engine.around_passes, engine.warming_up = around_passes, True
        replayer, engine.sdc_replayer = engine.sdc_replayer, None
        with warm_up.buffers_put_back(engine.model_parts):
            for _ in range(upstream.steps_until_warm(engine)):
                with contextlib.suppress(NotApplied):
                    super().train_step(itertools.repeat(batch))
                self._routing.reset()
        engine.warming_up, engine.sdc_replayer = False, replayer
        engine.load_state_dict(counters)
        self.state.rewind_random_state()
        upstream.restart_metrics_window(self.metrics_processor)
        upstream.free_gradients(engine)
        utils.device_module.empty_cache()  # A heal and NCCL come next, and cannot use what stays in torch's cache.

    def _new_state(self) -> TrainingState:
        return TrainingState(self.engine, self.dataloader, self.metrics_processor, self._ranks)

    def _needs_same_passes(self) -> bool:
        return self._reduction.captured and not self.config.training.cuda_graph_per_microbatch_group

    def _rate(self) -> float:
        return float(self.engine.optim.lr_schedulers.get_host_lrs_per_scheduler()[0][0])

    def _new_reduction(self, peers: Peers) -> Reduction:
        return SynchronousReduction(peers, self._process.settings, self.state)

    def _new_replayer(self) -> AnyReplayer:
        return Replayer(self.state, self._routing, self._reduction, self._seeder)

    def _carry_out(self, order: Order) -> bool:
        """Computes, and applies the step if the members agree to. True if it was committed."""
        assert isinstance(order, Compute)
        self._process.monitor.at(self.state.progress.step + 1, self._me.device)
        shares = len(order.portion.shares)
        with self._process.monitor.section(
            "step", shares * order.portion.passes / accumulation(self._process.settings)
        ):
            if isinstance(taken := self._take(order.portion, order.seconds_left, once=order.check == "other"), Exit):
                self._driver.answer(taken)
                return False
            self._reduction.overlap = order.overlap and not self.engine.replays_passes
            task = Task(taken, order.portion.shares, order.seed, order.check)
            try:
                contributions, rate = self._compute(task)  # Forward and backward, reduce, guard, vote, apply.
            except NotApplied:
                return False
            self._commit(contributions, taken, rate)
            return True

    def _take(
        self, portion: Portion, seconds_left: float, after: Taken | None = None, *, once: bool = False
    ) -> Taken | Exit:
        """Gives every rank its batches, or all of them the reason why one has none. The next passes are theirs."""
        why, labels, process = None, 0, self._process
        patience = process.settings.dataloader.retry_timeout_seconds
        process.stops.allow(seconds_left)
        self._passes_per_share, self.gradient_accumulation_steps = portion.passes, portion.passes * len(portion.shares)
        try:
            with process.monitor.waiting(patience):
                self.dataloader.deal(portion.dealt, self._ranks)
                count = portion.passes * self.num_pp_microbatches
                taken = self.dataloader.take(portion.shares, count, process, after, once=once)
            labels = _count_labels(taken.batches)
        except NoBatch as error:
            why = error.why
        answers = self._ranks.gather((why, labels), patience)
        self._labels = sum(labels for _, labels in answers) * data_ranks(process.settings) // self._ranks.size
        return next((why for why, _ in answers if why), None) or taken

    def _compute(self, task: Task) -> tuple[list[Contribution], float]:
        """Runs TorchTitan's step, with its optimizer only if the protocol orders that. Raises NotApplied.

        It also gives the learning rate, which may follow the members that the step has in the end.
        """
        contributions: list[Contribution] = []
        rate = 0.0

        def around_passes(passes: Pass, tokens: torch.Tensor) -> ForwardBackwardResult:
            nonlocal rate
            result, self._reduction.own, transient = self._contribute(passes, tokens, task)
            self._driver.answer(Computed(self._reduction.own.offer, transient))
            if task.check == "other" or not isinstance(order := self._driver.order(), Apply):
                raise NotApplied
            contributions.extend(self._accept(order))
            rate = self._rate()
            self._seeder.before_update(order.progress.step)
            self.metrics_processor.max_loss = max(each.extra["max_loss"] for each in contributions)
            self.metrics_processor.members = order.progress.members
            self._routing.combine([each.extra["routing"] for each in contributions])
            self.engine.ntokens_seen = order.progress.tokens // self._token_ranks
            parts = [each.extra["loss_part"] for each in contributions]
            loss = mean(parts, [each.offer.tokens for each in contributions])
            return result._replace(loss=torch.full_like(result.loss, loss))

        self.engine.around_passes = around_passes
        batches = task.taken.batches  # TorchTitan's generator counts them in the throughput.
        super().train_step(iter(batches) if task.check == "other" else self.microbatch_generator(batches))
        return contributions, rate

    def _accept(self, order: Apply) -> list[Contribution]:
        self._reduction.accept(alone=order.alone)
        return self._reduction.contributions(alone=order.alone)

    def _contribute(
        self, passes: Pass, tokens: torch.Tensor, task: Task
    ) -> tuple[ForwardBackwardResult, Contribution, Origin | None]:
        """Computes a non-finite result once more: bad hardware gives another answer, and bad data does not.

        The third value is where the first result went wrong, if the second did not.
        """
        result, first = self._run_passes(passes, tokens, task)
        if first.offer.measure.finite or not self._process.settings.resilience.check_for_nan_in_loss_and_grad:
            return result, first, None
        result, second = self._run_passes(passes, tokens, task)
        return result, second, first.offer.measure.origin_of_non_finite if second.offer.measure.finite else None

    def _run_passes(self, passes: Pass, tokens: torch.Tensor, task: Task) -> tuple[ForwardBackwardResult, Contribution]:
        taken, shares, step = task.taken, len(task.shares), self.engine.num_completed_steps + 1
        if task.seed:
            self._seeder.before_passes(task.seed, task.shares[0])
        else:
            self.state.rewind_random_state()
        self._routing.reset()
        self._reduction.before_passes(self._labels, self.gradient_accumulation_steps)
        began = time.monotonic()
        result = passes()
        injector, where = self._process.injector, {"first_rank": self._ranks.leads, "has_loss": self._has_first_loss}
        if (factor := injector.miscalculation(step)) != 1:
            self._scale([max(gradients_of(self.state.parameters()), key=torch.numel)], factor)
        digest = self._digest_of(result) if task.check else ""
        if (
            task.check != "other"
            and (factor := injector.during(step, time.monotonic() - began, taken.hashes, **where)) != 1
        ):
            self._scale([result.loss, *gradients_of(self.state.parameters())], factor)
        me = self._me._replace(batches=taken.hashes)
        measure, part, max_loss, routing = self._measurer.measure(result.loss, tokens, me, self._routing.tensors())
        extra = {"data": self.dataloader.note(taken), "read": taken.record, "routing": self._routing.note(routing)}
        offer = Offer(
            measure.tokens, measure._replace(shares=shares), (time.monotonic() - began) / shares, digest=digest
        )
        return result, Contribution(offer, extra | {"loss_part": part, "max_loss": max_loss})

    def _eviction_for(self, mismatch: SDCReplayMismatch) -> Exit:
        """Gives the exit of a replica whose replay gave other bits. None of them has reached the job. A collective."""
        origin, before = self._ranks.gather(self._me)[mismatch.rank], self.state.progress
        if self._ranks.leads:
            where = {"subject": self._process.replica, "host": origin.host, "device": origin.device}
            fields = {"step": mismatch.step, "lineage": before.lineage, "decided_by": "replay", "back_to": None}
            self._process.history.emit(events.REPLICA_CORRUPT, **where, **fields)
        return evicted(
            f"Rank {origin.rank} ({origin.device} on {origin.host}) computed step {mismatch.step} twice, and got two "
            f"results for {mismatch.signature_mismatch}"
        )

    def _scale(self, tensors: list[torch.Tensor], factor: float) -> None:
        self._reduction.gradients_changed()
        torch._foreach_mul_(tensors, factor)

    def _digest_of(self, result: ForwardBackwardResult) -> str:
        """Hashes the loss and the gradients of all ranks. A collective of them."""
        tensors = [result.loss.reshape(-1), *gradients_of(self.state.parameters())]
        own = digest_of(((str(number), each) for number, each in enumerate(tensors)), device=self.engine.device)
        return fingerprint(self._ranks.gather(own))

    def _skip(self, order: Skip) -> None:
        """Passes over the batches of the verdict's culprits. The other members use theirs again."""
        verdict, step = order.verdict, self.state.progress.step + 1
        for each in self._passed_over(order) if verdict.action != "abort" else ():
            self._advance([each])
            self._record_skip(step, each.offer.measure.replica, each.extra["data"], each.extra["read"])
        self._driver.answer(None)

    def _passed_over(self, order: Skip) -> list[Contribution]:
        contributions = self._reduction.contributions(alone=order.alone)
        return [each for each in contributions if each.offer.measure.replica in order.verdict.culprits]

    def _advance(self, contributions: list[Contribution]) -> None:
        """Moves the data past those members' batches. The first of them records a new deal."""
        is_first = self._ranks.leads and contributions[0].offer.measure.replica == self._process.replica
        if is_first and (fields := self.dataloader.new_deal()):
            before = self.state.progress
            self._process.history.emit(events.DATA_CHANGED, step=before.step, lineage=before.lineage, **fields)
        self.dataloader.advance([each.extra["data"] for each in contributions])

    def _record_skip(self, step: int, replica: int, note: Any, read: dict[str, Any]) -> None:
        deal = self.dataloader.describe(note)
        self._process.history.emit(events.DATA_SKIPPED, step=step, subject=replica, deal=deal, **read)

    def _commit(self, contributions: list[Contribution], taken: Taken, rate: float, **fields: Any) -> None:
        settings = self._process.settings
        self._advance(contributions)
        self.state.keep_random_state()
        passes, before = self._passes_per_share * data_ranks(settings), self.state.progress.step
        if (steps := self.engine.num_completed_steps - before) > 1:
            fields["steps"] = steps
        shares = sum(each.offer.measure.shares for each in contributions)
        shares_read = sum(each.offer.measure.shares * each.extra.get("steps", steps) for each in contributions)
        if self.config.validator is not None:
            self.validator.previous = before
        self._driver.commit(
            lr=rate,
            schedule=self.state.schedule_step,
            batch_size=shares * passes * settings.training.local_batch_size,
            microbatches=shares_read * passes * self.num_pp_microbatches,
            batches=taken.hashes,
            deal=self.dataloader.describe(),
            **taken.record,
            **self.metrics_processor.figures,
            **fields,
        )
        if not self.has_committed:
            # TorchTitan does this itself only if no step came by a heal.
            self.has_committed = True
            seconds = self.config.comm.train_timeout_seconds
            set_pg_timeouts(timeout=timedelta(seconds=seconds), parallelism_context=self.engine.parallelism_context)
            self._ranks.set_timeout(seconds, "comm.train_timeout_seconds")
