"""The sections that say what is trained, under the names of TorchTitan's TOML files."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    field_validator,
)

from titan_elastic.config.section import (
    Count,
    Decay,
    Fraction,
    Index,
    NonNegative,
    Positive,
    Section,
    Text,
)


class Job(Section):
    dump_folder: Text = "./outputs"
    """The run folder, on a file system. The replicas of a job may share it, or have their own."""
    description: str = ""
    """A line for the log."""
    print_config: bool = False
    """Log the TorchTitan config that the settings became."""
    save_config_file: Text | None = None
    """Write that config as JSON, to this path inside the run folder."""

    @field_validator("dump_folder")
    @classmethod
    def _is_a_path(cls, folder: str) -> str:
        if "://" in folder:
            raise ValueError(
                f"job.dump_folder is {folder!r}, and has to be a path. For checkpoints on S3, set checkpoint.folder"
            )
        return folder


class Optimizer(Section):
    name: Literal["AdamW", "Adam", "Muon"] = "AdamW"
    """The optimizer. [Muon](configs.md#muon) takes the layers' matrices, and leaves the rest to AdamW."""
    lr: NonNegative = 8e-4
    """Peak learning rate."""
    beta1: Decay = 0.9
    """Decay of the first moment."""
    beta2: Decay = 0.95
    """Decay of the second moment."""
    eps: Positive = 1e-8
    """The term that is added to the update's denominator."""
    weight_decay: NonNegative = 0.1
    """Weight decay."""
    implementation: Literal["fused", "foreach", "for-loop"] = "fused"
    """torch's kernel for the update."""


class LrScheduler(Section):
    warmup_steps: Index = 200
    """Steps of linear warm-up."""
    total_steps: Count | None = None
    """Length of the schedule. Unset, `training.steps`."""
    decay_ratio: Fraction | None = None
    """Share of the schedule spent decaying. Unset, all of it after the warm-up."""
    decay_type: Literal["linear", "sqrt", "cosine"] = "linear"
    """Shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """Final learning rate, as a share of the peak."""


class Ema(Section):
    decays: list[Decay] = []
    """Keep a moving average of the weights for each of these decays."""
    start_step: Index = 0
    """Averaging begins after this step."""
    update_every_n_steps: Count = 1
    """Steps between updates of the averages."""


class Parallelism(Section):
    data_parallel_replicate_degree: Count = 1
    """TorchTitan's own replication, inside one replica."""
    data_parallel_shard_degree: Annotated[int, Field(ge=-1)] = -1
    """FSDP degree. -1: the ranks that the other degrees leave."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """FSDP's trade of memory for traffic."""
    tensor_parallel_degree: Count = 1
    """Tensor parallel degree."""
    pipeline_parallel_degree: Count = 1
    """Pipeline parallel degree."""
    pipeline_parallel_schedule: Literal[
        "1F1B",
        "GPipe",
        "Interleaved1F1B",
        "LoopedBFS",
        "InterleavedZeroBubble",
        "ZBVZeroBubble",
        "DualPipeV",
        "PipelineScheduleSingle",
        "PipelineScheduleMulti",
    ] = "1F1B"
    """Pipeline schedule."""
    pipeline_parallel_microbatch_size: Count = 1
    """Sequences in a pipeline microbatch."""
    pipeline_parallel_schedule_csv: Text | None = None
    """A file with a schedule of your own."""
    pipeline_parallel_layers_per_stage: Count | None = None
    """Layers in a pipeline stage. Unset, it follows from the schedule."""
    pipeline_parallel_first_stage_less_layers: Index = 1
    """Layers that the embeddings count for."""
    pipeline_parallel_last_stage_less_layers: Index = 1
    """Layers that the output counts for."""
    module_fqns_per_model_part: list[list[Text]] | None = None
    """The modules of each pipeline stage, in place of an even split."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor parallelism's collectives with its products. It needs GPUs."""
    context_parallel_degree: Count = 1
    """Context parallel degree. Above 1 it needs GPUs."""
    context_parallel_rotate_method: Literal["allgather", "alltoall"] = "allgather"
    """`allgather` gathers keys and values. `alltoall` is Ulysses attention, since TorchTitan 0.4 has no ring."""
    context_parallel_load_balancer: Literal["headtail", "ptrr"] | None = "headtail"
    """How `allgather` balances a sequence among the ranks."""
    expert_parallel_degree: Count = 1
    """Ranks over which the experts are spread. It adds no ranks. Above 1 it needs GPUs."""


class ActivationCheckpoint(Section):
    mode: Literal["selective", "full", "none", "memory_budget"] | None = None
    """Which activations are recomputed.

    Unset: `selective` on a GPU, and `none` on a CPU. TorchTitan 0.4 has no `memory_budget`.
    """
    selective_ac_option: Annotated[str, Field(pattern=r"(?i)^(op|[1-9]\d{0,5})$")] = "op"
    """`op` keeps the results of products and attention. A number N recomputes all of every Nth layer."""
    determinism_check: Literal["default", "none"] = "default"
    """Whether recomputed tensors are checked for their shape and type."""

    @field_validator("mode")
    @classmethod
    def _exists(cls, mode: str | None) -> str | None:
        if mode == "memory_budget":
            raise ValueError('activation_checkpoint.mode = "memory_budget" is gone. Use "selective" or "full"')
        return mode


class Compile(Section):
    enable: bool | None = None
    """Compile the small regions that TorchTitan 0.4 marks. Unset, on. A CPU never compiles."""
    components: list[Literal["model", "loss"]] = ["model", "loss"]
    """The parts to compile."""
    cuda_graphs: bool = True
    """Leave TorchTitan's [CUDA graphs](gpus.md#cuda-graphs) on where they can be. Off, no recipe gets them."""


class Profiling(Section):
    enable_profiling: bool = False
    """Write traces of torch's profiler, in a folder for each replica."""
    save_traces_folder: Text = "profile_traces"
    """The traces' folder, inside the run folder."""
    profile_freq: Count = 10
    """Steps between traces."""
    profiler_active: Count = 1
    """Steps in a trace."""
    profiler_warmup: Index = 3
    """Steps before a trace, with the profiler on."""
    enable_memory_snapshot: bool = False
    """Write snapshots of the GPU's memory."""
    save_memory_snapshot_folder: Text = "memory_snapshot"
    """The snapshots' folder, inside the run folder."""


class Metrics(Section):
    log_freq: Count = 10
    """Steps between TorchTitan's log lines. The history has every step."""
    disable_color_printing: bool = False
    """Log without colours."""
    enable_tensorboard: bool = False
    """Write TensorBoard files, one series for each replica."""
    save_tb_folder: Text = "tb"
    """TensorBoard's folder, inside the run folder."""
    enable_wandb: bool = False
    """Log to Weights & Biases: one run for each replica, in one group."""
    save_for_all_ranks: bool = False
    """Every rank logs, not only the one with the loss."""


class Debug(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    """Seed of the initial weights. Unset, the replicas take those of the first."""
    deterministic: bool = False
    """Use deterministic kernels only."""
    deterministic_warn_only: bool = False
    """Only warn of a kernel that has no deterministic form."""
    moe_force_load_balance: bool = False
    """Send the tokens to the experts in turn, for benchmarks."""


class Comm(Section):
    init_timeout_seconds: Annotated[int, Field(ge=1, le=10**7)] = 300
    """Deadline of collectives inside a replica, up to the end of this process's first step."""
    train_timeout_seconds: Annotated[int, Field(ge=1, le=10**7)] = 100
    """Deadline of collectives inside a replica, after this process's first step."""
    trace_buf_size: Index = 20000
    """Collectives that NCCL's flight recorder keeps. 0: none."""
    save_traces_folder: Text = "comm_traces"
    """Where the flight recorder dumps, inside the run folder, in a folder for each replica."""
    save_traces_file_prefix: str = "rank_"
    """How the names of those dumps begin."""
