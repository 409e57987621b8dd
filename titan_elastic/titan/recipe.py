"""From settings, and a Python recipe if there is one, to an elastic trainer's config."""

import copy
import math
import posixpath
from dataclasses import fields, replace
from typing import Any

import grain
from torchtitan.components.data import GrainDataLoader
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import EMA, Adam, AdamW, Optim, OptimizersContainer
from torchtitan.trainer import Trainer

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import data_ranks, group_size, share_tokens
from titan_elastic.config.schema import Settings
from titan_elastic.job.folder import RunFolder
from titan_elastic.titan import ON_CPU, cpu_model, fields_by_key, models
from titan_elastic.titan.metrics import ReplicaMetrics
from titan_elastic.titan.semisync_trainer import SemiSyncTrainer
from titan_elastic.titan.sources import Source, find_source
from titan_elastic.titan.streams import Streams
from titan_elastic.titan.tokenizer import ByteTokenizer, DelimitingTokenizer, check_vocabulary, find_assets
from titan_elastic.titan.trainer import ElasticTrainer
from titan_elastic.titan.validation import MonitoredValidator

# The loader already reads ahead in a thread. Sixteen more would hold up a rejoin, for the GIL.
_READ_OPTIONS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def build_config(settings: Settings) -> Any:
    """An `ElasticTrainer.Config` for this machine, from resolved settings. Raises BadInput."""
    if ON_CPU and settings.fault_tolerance.enable and settings.fault_tolerance.process_group == "nccl":
        raise BadInput('fault_tolerance.process_group is "nccl", and this machine has no GPU. Use "gloo"')
    config = assemble(settings)
    if config.hf_assets_path:
        with_weights = settings.checkpoint.initial_load_in_hf and not settings.checkpoint.initial_load_path
        config.hf_assets_path = find_assets(config.hf_assets_path, with_weights=with_weights)
    check_vocabulary(config)
    if ON_CPU:
        cpu_model.adapt_config(config)
    return config


def assemble(settings: Settings) -> Any:
    """The same for a machine with GPUs, and with no look at the tokenizer."""
    try:
        recipe = settings.sources.recipe
        parts = _copied(recipe, Trainer.Config) if recipe else _parts(settings)
        trainer = SemiSyncTrainer if settings.fault_tolerance.semi_sync_method else ElasticTrainer
        config = object.__new__(trainer.Config)  # It is checked once it is whole.
        for field in fields(trainer.Config):
            default = field.default_factory() if callable(field.default_factory) else field.default
            setattr(config, field.name, parts.get(field.name, default))
        _make_elastic(config, settings)
        return replace(config)
    except (ValueError, NotImplementedError, TypeError) as error:
        raise BadInput(f"TorchTitan refuses these settings: {error}") from None


def _copied(config: Any, cls: Any) -> dict[str, Any]:
    return {field.name: copy.copy(getattr(config, field.name)) for field in fields(cls)}


def _parts(settings: Settings) -> dict[str, Any]:
    """What a recipe would have brought."""
    parallelism = models.build_parallelism(settings)
    model, given = models.build_model(settings, parallelism), settings.optimizer
    kernel: dict[str, Any] = {"fused": given.implementation == "fused"}
    if given.implementation == "foreach":
        kernel = {"fused": False, "foreach": True} if given.name == "AdamW" else {"fused": None}
    optimizer = {"AdamW": AdamW, "Adam": Adam}[given.name].Config(
        pattern=".*",
        betas=(given.beta1, given.beta2),
        **given.model_dump(include={"lr", "eps", "weight_decay"}),
        **kernel,
    )
    return {
        "model": model,
        "parallelism": parallelism,
        "loss": ChunkedLossWrapper.Config(loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)),
        "optim": Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[optimizer]),
            ema=EMA.Config(**settings.ema.model_dump()) if settings.ema.decays else None,
        ),
    }


def _make_elastic(config: Any, settings: Settings) -> None:
    ft, training, folder = settings.fault_tolerance, config.training, RunFolder(settings).path
    if type(config.optim.optimizer).__qualname__.startswith("TorchFT"):  # Stock torchft's hides its state.
        optimizer = OptimizersContainer.Config(**_copied(config.optim.optimizer, OptimizersContainer.Config))
        config.optim = Optim.Config(**_copied(config.optim, Optim.Config) | {"optimizer": optimizer})
    config.optim.lr_scheduler = copy.copy(config.optim.lr_scheduler)
    config.metrics = ReplicaMetrics.Config(**_copied(config.metrics, type(config.metrics)))
    fields_by_key.write(config, settings)
    config.fault_tolerance, config.dump_folder, config.checkpointer = ft, str(folder), None
    config.debug.enable_structured_logging = False
    # A graph fixes the number of passes in a step, and of documents in a batch.
    training.disable_cuda_graphs, training.cuda_graph_per_microbatch_group = True, False
    config.optim.enable_cuda_graph = False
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
    if _is_set(settings, "training.local_batch_size", "training.seq_len"):
        training.max_context_length = length
        training.num_tokens_per_microbatch_per_dp_rank = models.microbatch_sequences(settings) * length
        config.parallelism.num_pp_microbatches = sequences // models.microbatch_sequences(settings)
    training.num_tokens_per_train_step = share_tokens(settings)
    if _is_set(settings, "activation_checkpoint.") or ON_CPU:
        config.activation_remat = models.build_remat(settings.activation_checkpoint)
    if _is_set(settings, "model.hf_assets_path", "model.tokenizer_path"):
        config.hf_assets_path = settings.model.assets
        config.tokenizer = DelimitingTokenizer.Config() if settings.model.assets else ByteTokenizer.Config()
    config.dataloader = _dataloader(config.dataloader, settings)
    config.validator = _validator(config.validator, settings)
    if isinstance(config.loss, ChunkedLossWrapper.Config):
        batches = [training.num_tokens_per_microbatch_per_dp_rank, (config.validator and config.validator.tokens) or 0]
        tokens = math.gcd(*batches) // settings.parallelism.context_parallel_degree
        config.loss.num_chunks = math.gcd(config.loss.num_chunks, tokens)


def _is_set(settings: Settings, *prefixes: str) -> bool:
    """Whether the settings decide it, and not a recipe."""
    return not settings.sources.recipe or any(name.startswith(prefixes) for name in settings.sources.given)


def _names_data(settings: Settings, section: str, *details: str) -> bool:
    """Whether the settings say where it comes from, and not a recipe."""
    given = set(settings.sources.given)
    if not settings.sources.recipe or given & {f"{section}.dataset", f"{section}.dataset_path"}:
        return True
    if idle := given & {f"{section}.dataset_subset", f"{section}.dataset_split", *details}:
        raise BadInput(f"{min(idle)} cannot change a recipe's data. Also set {section}.dataset, or change the recipe")
    return False


def _validator(own: Any, settings: Settings) -> Any:
    validation = settings.validation
    if not validation.enable:
        return None
    if own and not _names_data(settings, "validation"):
        loader = own.dataloader
    else:
        data = validation.model_dump(include={"dataset", "dataset_subset", "dataset_split", "dataset_path"})
        held_out = find_source(settings.replace("training", **data).replace("dataloader", streaming=False))
        loader = GrainDataLoader.Config(dataset=held_out.dataset, shuffle=False, read_options=_READ_OPTIONS)
    config = MonitoredValidator.Config(freq=validation.freq, steps=validation.steps, dataloader=loader)
    if validation.steps == -1 and data_ranks(settings) > 1:
        raise BadInput(
            "validation.steps = -1 needs replicas of one data rank, or some would run out first. Give a number"
        )
    if settings.parallelism.pipeline_parallel_degree == 1 and (validation.seq_len or validation.local_batch_size):
        config.length = validation.seq_len or settings.training.seq_len
        config.tokens = config.length * (validation.local_batch_size or settings.training.local_batch_size)
    return config


def _dataloader(own: Any, settings: Settings) -> Any:
    if _names_data(settings, "training", "dataloader.streaming"):
        source = find_source(settings)
        loader = GrainDataLoader.Config(
            dataset=source.dataset, read_options=_READ_OPTIONS, num_mtp_layers=own.num_mtp_layers
        )
    elif isinstance(own, GrainDataLoader.Config):
        source, loader = Source(own.dataset, "the recipe's"), own
    else:
        raise BadInput(
            f"The recipe's data comes from a {type(own).__qualname__}. Only GrainDataLoader's can be shared out"
        )
    return Streams.Config(
        loader=replace(loader, **settings.dataloader.model_dump(include={"seed", "shuffle", "repeat"})),
        source=source,
        settings=settings.dataloader,
        replica=settings.fault_tolerance.replica_id,
        group_size=group_size(settings),
        max_num_documents=loader.max_num_documents,
        num_mtp_layers=loader.num_mtp_layers,
    )
