"""TorchTitan's trainer and engine, with a replica's duties around their step."""

import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torchtitan.distributed.utils import set_pg_timeouts
from torchtitan.trainer import Trainer
from torchtitan.training_engine import ForwardBackwardResult, TrainingEngine

from titan_elastic.config.resolve import data_ranks, group_size
from titan_elastic.config.schema import FaultTolerance
from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.policy.dealing import deal_shares
from titan_elastic.replication.ranks import Ranks
from titan_elastic.replication.replica import Contribution, Reduced, Replica, StepAgain
from titan_elastic.titan import ON_CPU, cpu_model
from titan_elastic.titan.checkpoints import Checkpoints
from titan_elastic.titan.state import TrainingState
from titan_elastic.titan.streams import NoBatch, Taken, batch_hash, merged, stream_summary


class ElasticEngine(TrainingEngine):
    after_backward: Callable[[float, int], float]
    """From this rank's part of its replica's loss, and the replica's tokens, to its part of the members' loss."""

    def initialize(self, **arguments: Any) -> None:
        super().initialize(**arguments)
        if ON_CPU:
            cpu_model.adapt_model(self.model_parts)

    def forward_backward(self, *, global_loss_token_counts: torch.Tensor, **arguments: Any) -> ForwardBackwardResult:
        result = super().forward_backward(global_loss_token_counts=global_loss_token_counts, **arguments)
        loss = self.after_backward(float(result.loss), int(global_loss_token_counts.flatten()[0]))
        return result._replace(loss=torch.full_like(result.loss, loss))


class ElasticTrainer(Trainer):
    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        fault_tolerance: FaultTolerance = field(default_factory=FaultTolerance)

    engine_cls = ElasticEngine

    def __init__(self, config: Config, *, process: Process) -> None:
        super().__init__(config)
        self._process = process
        self._passes_per_share: int = self.gradient_accumulation_steps
        self._ranks = ranks = Ranks(config.comm.init_timeout_seconds, "comm.init_timeout_seconds")
        self.state = TrainingState(self.engine, self.dataloader, self.metrics_processor, ranks)
        checkpoints = Checkpoints(process, self.state, ranks) if process.settings.checkpoint.enable else None
        self._replica = Replica(process, self.state, checkpoints, ranks, self.engine.device)
        self._has_committed = False
        process.history.emit(
            events.REPLICA_STARTED,
            format=events.FORMAT_VERSION,
            incarnation=self._replica.incarnation,
            lineage=self.state.progress.lineage,
            host=socket.gethostname(),
            device=str(self.engine.device),
            ranks=ranks.size,
            group_size=group_size(process.settings),
            steps=config.training.steps,
            rank_interval=process.settings.history.rank_interval,
        )

    def should_continue_training(self) -> bool:
        """The quorum decides when to stop, and `train_step` then raises Stop."""
        return True

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        while True:
            shares = self._shares(self._replica.members())  # Quorum, and any heal or save that comes first.
            if not (taken := self._take(shares)):
                self._replica.abstain()
                continue
            rate = self.engine.optim.lr_schedulers.get_host_lrs_per_scheduler()[0][0]
            try:
                reduced = self._compute(shares, taken)  # Forward, backward, reduce, vote, apply.
            except StepAgain:
                continue
            self._commit(reduced, taken, rate)
            return

    def summarize_data(self) -> None:
        """Needs every rank."""
        streams = stream_summary(merged(self._ranks.gather(self.dataloader.state_dict())))
        if self._ranks.leads and self._has_committed:
            self._process.history.emit(events.DATA_READ, streams=streams)

    def leave(self) -> None:
        self._replica.close()

    def _shares(self, members: list[int]) -> list[int]:
        ft = self.config.fault_tolerance
        return deal_shares(members, ft.group_size, fixed=ft.enable and ft.global_batch == "fixed")[ft.replica_id]

    def _take(self, shares: list[int]) -> Taken | None:
        taken, why, stops = None, None, self._process.stops
        try:
            taken = self.dataloader.take(shares, self._passes_per_share * self.num_pp_microbatches, self._process)
        except NoBatch as error:
            why = error.why
        if not (why := self._ranks.first(why, self._process.settings.dataloader.retry_timeout_seconds)):
            return taken
        # The data's end, or a broken line, is the same for whoever reads it. An outage may be this host's alone.
        if why.outcome in ("finished", "fatal"):
            stops.ending = why
        else:
            stops.leaving = why
        return None

    def _compute(self, shares: list[int], taken: Taken) -> Reduced:
        engine, context = self.engine, self.engine.parallelism_context
        loss_weight = 1 / context.tp if engine.pp_has_last_stage else 0.0
        results: list[Reduced] = []

        def reduce(loss: float, tokens: int) -> float:
            self._process.injector.during(self.state.progress.step + 1)
            extra = {"data": self.dataloader.note(taken), "shares": len(shares)}
            contribution = Contribution(tokens, loss, loss_weight, extra)
            results.append(self._replica.reduce(contribution, lambda members: self._shares(members) == shares))
            # TorchTitan logs the sum of this over the ranks that see different tokens.
            engine.ntokens_seen = (self.state.progress.tokens + results[0].tokens) // data_ranks(self._process.settings)
            return results[0].loss_part

        engine.after_backward = reduce
        self.gradient_accumulation_steps = self._passes_per_share * len(shares)
        self.state.rewind_random_state()
        super().train_step(self.microbatch_generator(taken.batches))
        return results[0]

    def _commit(self, reduced: Reduced, taken: Taken, rate: float) -> None:
        self.dataloader.advance([extra["data"] for extra in reduced.extras])
        self.state.keep_random_state()
        shares = sum(extra["shares"] for extra in reduced.extras)
        passes = shares * self._passes_per_share * data_ranks(self._process.settings)
        self._replica.commit(
            reduced,
            lr=rate,
            schedule=self.state.schedule_step,
            batch_size=passes * self._process.settings.training.local_batch_size,
            microbatches=passes * self.num_pp_microbatches,
            batches=[batch_hash(batch) for batch in taken.batches],
            reads=taken.reads,
            deal=self.dataloader.describe(),
        )
        if not self._has_committed:
            # TorchTitan does this itself only if no step came by a heal.
            self._has_committed = True
            seconds = self.config.comm.train_timeout_seconds
            set_pg_timeouts(timeout=timedelta(seconds=seconds), parallelism_context=self.engine.parallelism_context)
            self._ranks.set_timeout(seconds, "comm.train_timeout_seconds")
