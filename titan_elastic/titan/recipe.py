"""From settings to TorchTitan's config."""

import importlib
from typing import Any

import grain
from torchtitan.components.data import GrainDataLoader
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optim import EMA, Adam, AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import HuggingFaceTokenizer
from torchtitan.config.configs import CommConfig, DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.tools.garbage_collector import GarbageCollector

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import accumulation, data_ranks, group_size
from titan_elastic.config.schema import Settings
from titan_elastic.job.background import brief
from titan_elastic.job.folder import RunFolder
from titan_elastic.titan import ON_CPU, cpu_model
from titan_elastic.titan.metrics import ReplicaMetrics
from titan_elastic.titan.semisync_trainer import SemiSyncTrainer
from titan_elastic.titan.sources import find_source
from titan_elastic.titan.streams import Streams
from titan_elastic.titan.tokenizer import ByteTokenizer
from titan_elastic.titan.trainer import ElasticTrainer
from titan_elastic.titan.validation import MonitoredValidator

# The loader already reads ahead in a thread. Sixteen more would hold up a rejoin, for the GIL.
_READ_OPTIONS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def build_config(settings: Settings) -> Any:
    """An `ElasticTrainer.Config`, from resolved settings. Raises BadInput."""
    if ON_CPU and settings.fault_tolerance.enable and settings.fault_tolerance.process_group == "nccl":
        raise BadInput('fault_tolerance.process_group is "nccl", and this machine has no GPU. Use "gloo"')
    try:
        config = _assemble(settings)
    except (ValueError, NotImplementedError) as error:
        raise BadInput(f"TorchTitan refuses these settings: {error}") from None
    if ON_CPU:
        cpu_model.adapt_config(config)
    return config


def _assemble(settings: Settings) -> Any:
    training, p, ft = settings.training, settings.parallelism, settings.fault_tolerance
    sequences = p.pipeline_parallel_microbatch_size if p.pipeline_parallel_degree > 1 else training.local_batch_size
    parallelism = ParallelismConfig(
        **p.model_dump(exclude={"pipeline_parallel_microbatch_size"}),
        num_pp_microbatches=training.local_batch_size // sequences,
    )
    family = importlib.import_module(f"torchtitan.models.{settings.model.name}")
    model = family.build_model_config(settings.model.flavor, parallelism=parallelism, seq_len=training.seq_len)
    metrics = settings.metrics.model_dump()
    if ft.enable:
        metrics["save_tb_folder"] += f"/replica-{ft.replica_id}"
    return (SemiSyncTrainer if ft.semi_sync_method else ElasticTrainer).Config(
        fault_tolerance=ft,
        dump_folder=str(RunFolder(settings).path),
        model=model,
        hf_assets_path=settings.model.hf_assets_path,
        tokenizer=_tokenizer(settings, model.vocab_size),
        loss=ChunkedLossWrapper.Config(
            loss_fn=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
            num_chunks=_loss_chunks(sequences * training.seq_len),
        ),
        optim=_optim(settings),
        dataloader=_dataloader(settings),
        validator=_validator(settings),
        parallelism=parallelism,
        training=TrainingConfig(
            **training.model_dump(include={"steps", "dtype", "mixed_precision_param", "mixed_precision_reduce"}),
            num_tokens_per_microbatch_per_dp_rank=sequences * training.seq_len,
            num_tokens_per_train_step=(
                training.local_batch_size * training.seq_len * data_ranks(settings) * accumulation(settings)
            ),
            max_context_length=training.seq_len,
            # A graph fixes the number of passes in a step, and of documents in a batch.
            disable_cuda_graphs=True,
        ),
        garbage_collector=GarbageCollector.Config(gc_freq=training.gc_freq),
        metrics=ReplicaMetrics.Config(**metrics),
        comm=CommConfig(**settings.comm.model_dump(), **({"trace_buf_size": 0} if ON_CPU else {})),
        debug=DebugConfig(
            **settings.debug.model_dump(), print_config=settings.job.print_config, enable_structured_logging=False
        ),
    )


def _loss_chunks(tokens: int) -> int:
    """TorchTitan's 8, where that divides the batch."""
    return next(chunks for chunks in (8, 4, 2, 1) if tokens % chunks == 0)


def _tokenizer(settings: Settings, model_vocabulary: int) -> Any:
    if (path := settings.model.hf_assets_path) is None:
        return ByteTokenizer.Config()
    config = HuggingFaceTokenizer.Config()
    try:
        vocabulary = config.build(tokenizer_path=path).get_vocab_size()
    except Exception as error:
        raise BadInput(f"model.hf_assets_path = {path!r} holds no usable tokenizer ({brief(error)})") from None
    if vocabulary > model_vocabulary:
        raise BadInput(
            f"The tokenizer in {path} has {vocabulary} tokens, and {settings.model.name} {settings.model.flavor} has "
            f"room for {model_vocabulary}"
        )
    return config


def _optim(settings: Settings) -> Any:
    given = settings.optimizer
    optimizer = {"AdamW": AdamW, "Adam": Adam}[given.name].Config(
        pattern=".*", lr=given.lr, betas=(given.beta1, given.beta2), eps=given.eps, weight_decay=given.weight_decay
    )
    return Optim.Config(
        optimizer=OptimizersContainer.Config(optimizers=[optimizer]),
        lr_scheduler=LRSchedulersContainer.Config(**settings.lr_scheduler.model_dump()),
        ema=EMA.Config(**settings.ema.model_dump()) if settings.ema.decays else None,
        max_norm=settings.training.max_norm,
    )


def _validator(settings: Settings) -> Any:
    validation = settings.validation
    if not validation.enable:
        return None
    held_out = settings.replace("training", dataset_path=validation.dataset_path).replace("dataloader", streaming=False)
    loader = GrainDataLoader.Config(dataset=find_source(held_out).dataset, shuffle=False, read_options=_READ_OPTIONS)
    return MonitoredValidator.Config(freq=validation.freq, steps=validation.steps, dataloader=loader)


def _dataloader(settings: Settings) -> Any:
    source = find_source(settings)
    loader = GrainDataLoader.Config(
        dataset=source.dataset,
        **settings.dataloader.model_dump(include={"seed", "shuffle", "repeat"}),
        read_options=_READ_OPTIONS,
    )
    return Streams.Config(
        loader=loader,
        source=source,
        settings=settings.dataloader,
        replica=settings.fault_tolerance.replica_id,
        group_size=group_size(settings),
    )
