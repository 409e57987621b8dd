"""Builds an elastic trainer's config from settings, and from a Python recipe if there is one."""

import copy
import logging
import math
import posixpath
from dataclasses import fields, replace
from typing import Any

from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import EMA, GradientClipper, Optim, OptimizersContainer
from torchtitan.observability.sdc_replayer import SDCReplayer
from torchtitan.trainer import Trainer

from titan_elastic.config.errors import BadInput
from titan_elastic.config.exactness import is_exact
from titan_elastic.config.resolve import share_tokens
from titan_elastic.config.schema import Settings
from titan_elastic.job import pretrained
from titan_elastic.job.data_waits import Patience
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import KnownInputs, held_out_input
from titan_elastic.titan import ON_CPU, cuda_graphs, fields_by_key
from titan_elastic.titan.clipping import RankOrderClipper
from titan_elastic.titan.data.loaders import build_dataloader, build_validator
from titan_elastic.titan.data.outages import naming_outages
from titan_elastic.titan.exact_trainer import ExactTrainer
from titan_elastic.titan.metrics import ReplicaMetrics
from titan_elastic.titan.models import building, cpu_model
from titan_elastic.titan.models.optimizers import build_optimizers
from titan_elastic.titan.models.tokenizer import attach_assets, choose_tokenizer
from titan_elastic.titan.semisync_trainer import SemiSyncTrainer
from titan_elastic.titan.trainer import ElasticTrainer

logger = logging.getLogger(__name__)
_BATCH_KEYS = (
    "training.local_batch_size",
    "training.seq_len",
    "parallelism.pipeline_parallel_degree",
    "parallelism.pipeline_parallel_microbatch_size",
)


def prepare_launch(settings: Settings, patience: Patience) -> Any:
    """Builds the config and finds the data, in another thread, and waits out an outage. Raises BadInput and Stop."""

    @naming_outages()
    def prepare() -> Any:
        try:
            config = build_config(settings)
        except BadInput:
            pretrained.require_folders(settings)  # They may have gone while they were read.
            raise
        corpus = config.dataloader.corpus
        corpus.find()
        held_out = filter(None, [held_out_input(settings)])
        KnownInputs(RunFolder(settings)).note([*corpus.inputs(), *held_out, *pretrained.local_inputs(settings)])
        config.dataloader.patience = patience
        return config

    return patience.look(prepare)


def build_config(settings: Settings) -> Any:
    """Builds an `ElasticTrainer.Config` for this machine, from resolved settings. Raises BadInput."""
    if ON_CPU and settings.fault_tolerance.enable and settings.fault_tolerance.process_group == "nccl":
        raise BadInput('fault_tolerance.process_group is "nccl", and this machine has no GPU. Use "gloo"')
    config = assemble(settings)
    attach_assets(config, settings)
    if ON_CPU:
        cpu_model.adapt_config(config)
    return config


def assemble(settings: Settings) -> Any:
    """Builds the config as `build_config` does, but for a machine with GPUs, and with no look at the tokenizer."""
    try:
        recipe = settings.sources.recipe
        parts = _copied(recipe, Trainer.Config) if recipe else _parts(settings)
        trainer = _trainer_for(settings)
        config = object.__new__(trainer.Config)  # It is checked once it is whole.
        for field in fields(trainer.Config):
            default = field.default_factory() if callable(field.default_factory) else field.default
            setattr(config, field.name, parts.get(field.name, default))
        _make_elastic(config, settings)
        for line in cuda_graphs.restrict(config, settings):
            logger.log(logging.DEBUG if ON_CPU else logging.INFO, line)
        return replace(config)
    except (ValueError, NotImplementedError, TypeError) as error:
        raise BadInput(f"TorchTitan refuses these settings: {error}") from None


def _trainer_for(settings: Settings) -> type[ElasticTrainer]:
    if settings.fault_tolerance.semi_sync_method:
        return SemiSyncTrainer
    return ExactTrainer if is_exact(settings) else ElasticTrainer


def _copied(config: Any, cls: Any) -> dict[str, Any]:
    return {field.name: copy.copy(getattr(config, field.name)) for field in fields(cls)}


def _parts(settings: Settings) -> dict[str, Any]:
    """Gives what a recipe would have brought."""
    parallelism = building.build_parallelism(settings)
    model = building.build_model(settings, parallelism)
    return {
        "model": model,
        "parallelism": parallelism,
        "loss": ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)),
        "optim": Optim.Config(
            optimizer=build_optimizers(settings.optimizer),
            ema=EMA.Config(**settings.ema.model_dump()) if settings.ema.decays else None,
        ),
    }


def _make_elastic(config: Any, settings: Settings) -> None:
    ft, training, folder = settings.fault_tolerance, config.training, RunFolder(settings).path
    if type(config.optim.optimizer).__qualname__.startswith("TorchFT"):  # Stock torchft's hides its state.
        optimizer = OptimizersContainer.Config(**_copied(config.optim.optimizer, OptimizersContainer.Config))
        config.optim = Optim.Config(**_copied(config.optim, Optim.Config) | {"optimizer": optimizer})
    is_stock = type(config.optim.gradient_clipper) is GradientClipper.Config  # A recipe may bring its own.
    if is_stock and (ft.enable or is_exact(settings)):
        config.optim.gradient_clipper = RankOrderClipper.Config()
    config.optim.lr_scheduler = copy.copy(config.optim.lr_scheduler)
    config.metrics = ReplicaMetrics.Config(**_copied(config.metrics, type(config.metrics)))
    fields_by_key.write(config, settings)
    config.fault_tolerance, config.dump_folder, config.checkpointer = ft, str(folder), None
    config.debug.enable_structured_logging = False
    if steps := settings.guards.replay_steps:
        config.sdc_replayer = replace(config.sdc_replayer or SDCReplayer.Config(), num_steps=steps)
    if training.enable_cpu_offload:
        config.debug.distinct_seed_mesh_axes = sorted({*config.debug.distinct_seed_mesh_axes, "dp_shard"})
    if ft.enable:
        own = f"replica-{ft.replica_id}"
        config.metrics.save_tb_folder = posixpath.join(config.metrics.save_tb_folder, own)
        config.comm.save_traces_folder = posixpath.join(config.comm.save_traces_folder, own)
        config.profiler.save_traces_folder = posixpath.join(config.profiler.save_traces_folder, own)
        config.profiler.save_memory_snapshot_folder = posixpath.join(config.profiler.save_memory_snapshot_folder, own)
    config.profiler = replace(config.profiler)

    sequences, length = settings.training.local_batch_size, settings.training.seq_len
    if settings.decide("training.seq_len"):
        training.max_context_length = length
    if settings.decide(*_BATCH_KEYS):
        training.num_tokens_per_microbatch_per_dp_rank = building.microbatch_sequences(settings) * length
        config.parallelism.num_pp_microbatches = sequences // building.microbatch_sequences(settings)
    training.num_tokens_per_train_step = share_tokens(settings)
    if settings.decide("activation_checkpoint.") or ON_CPU:
        config.activation_remat = building.build_remat(settings.activation_checkpoint)
    choose_tokenizer(config, settings)
    config.dataloader = build_dataloader(config.dataloader, settings, config.model.vocab_size)
    config.validator = build_validator(config.validator, settings, config.model.vocab_size)
    if isinstance(config.loss, ChunkedLossWrapper.Config):
        batches = [training.num_tokens_per_microbatch_per_dp_rank, (config.validator and config.validator.tokens) or 0]
        tokens = math.gcd(*batches) // settings.parallelism.context_parallel_degree
        config.loss.num_chunks = math.gcd(config.loss.num_chunks, tokens)
