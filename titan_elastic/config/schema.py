"""The sections that keep a job going, and the whole. docs/settings.md is generated from them."""

import functools
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    Field,
    PrivateAttr,
    field_validator,
)

from titan_elastic.config.data_sections import Dataloader, Training, Validation
from titan_elastic.config.model_section import Model
from titan_elastic.config.section import (
    Count,
    Decay,
    Fraction,
    Index,
    Milliseconds,
    Positive,
    Seconds,
    Section,
    Text,
)
from titan_elastic.config.titan_sections import (
    ActivationCheckpoint,
    Comm,
    Compile,
    Debug,
    Ema,
    Job,
    LrScheduler,
    Metrics,
    Optimizer,
    Parallelism,
    Profiling,
)

MOST_REPLICAS = 4096
CHUNK = 4096
"""`sync_density` applies to each run of so many values."""


class FaultTolerance(Section):
    enable: bool = False
    """Train as one of several replicas."""
    process_group: Literal["gloo", "nccl"] = "gloo"
    """Backend between replicas."""
    process_group_timeout_ms: Milliseconds = 10000
    """Deadline of a collective between replicas. `timeout = "10s"` is the same setting, with a unit."""
    timeout_ms: Milliseconds | None = None
    """Deadline of the Manager's calls, and of connecting a new set of members. Unset, `process_group_timeout_ms`."""
    replica_id: Index = 0
    """This replica's id."""
    group_size: Index = 0
    """Number of replicas, spares aside. 0: from the launcher. Where nothing tells, each replica reads all the data."""
    min_replica_size: Count = 1
    """Fewest members of a step. Below it the job waits."""
    max_replica_size: Annotated[int, Field(ge=1, le=MOST_REPLICAS)] | None = None
    """The job follows whoever turns up, with any id, up to so many members. Unset, it keeps its size."""
    spare: bool = False
    """This replica stands by, and takes over the share of a member that goes. Its id may lie outside the group."""
    global_batch: Literal["elastic", "fixed", "exact"] = "elastic"
    """`elastic`: the batch shrinks while a replica is away. `fixed`: the others take over its share. `exact`: as
    `fixed`, and the result is the same to the bit, whoever computed which share."""
    absence_steps: Count = 100
    """Steps for which an absent replica keeps its place. With an elastic batch, the others then get its data."""
    lr_scaling: Literal["linear", "sqrt"] | None = None
    """With an elastic batch: multiply each step's rate by its members over `group_size`, or by the root of that."""
    digest_interval: Count = 100
    """Steps between checks that all members hold the same state."""
    start_timeout_seconds: Annotated[float, Field(ge=0, le=1e7)] = 60
    """How long the first step waits for the whole group."""
    quorum_timeout_seconds: Seconds = 900
    """How long a replica waits for enough members, or for a lighthouse that it needs, before it saves and exits."""
    heal_timeout_seconds: Seconds = 600
    """Deadline of one transfer of a heal."""
    warm_up: bool = True
    """Take a throwaway step before joining, and put off initialising weights that a heal may replace."""
    heartbeat_timeout_ms: Annotated[int, Field(ge=100, le=10**7)] | None = None
    """The lighthouse's heartbeat timeout. Unset: 400 under the launcher, else torchft's 5000."""
    keep_gradients: bool = True
    """Reduce a float32 copy of the gradients, so that a fault costs no second pass. Off saves that memory."""
    advertise_address: Text | None = None
    """The address at which peers reach this host. Unset, the one that leads to the lighthouse."""
    advertise_interface: Text | None = None
    """In place of `advertise_address`: interfaces to deal out to a host's ranks, as in `ib0`, `ib0,ib1` or `ib`."""
    port: Annotated[int, Field(ge=0, le=65000)] = 0
    """For firewalls: a replica's store listens here, and a host's peer servers on the next ports. 0: any."""
    semi_sync_method: Literal["diloco", "local_sgd"] | None = None
    """Replicas train alone between syncs. Unset, they share the gradients of every step."""
    sync_steps: Count = 5
    """Inner steps in a sync period: every weight is synchronised once in so many."""
    num_fragments: Count = 1
    """DiLoCo: parts of the model, which are synchronised in turn. It must divide `sync_steps`."""
    module_fqns_per_model_fragment: list[Annotated[list[Text], Field(min_length=1)]] = []
    """DiLoCo: the modules of each fragment, such as `layers.0`. Unset, the layers are divided evenly."""
    fragment_sync_delay: Index = 0
    """DiLoCo: inner steps that are taken while an outer gradient travels."""
    fragment_update_alpha: Fraction = 0.0
    """DiLoCo: the share of its own weights that a replica keeps at a sync."""
    should_quantize: bool = False
    """Send outer gradients in `sync_bits` bits a value, and make up for the error at the next sync."""
    sync_bits: Annotated[int, Field(ge=2, le=8)] = 8
    """With `should_quantize`: 8, 4 or 2."""
    sync_density: Annotated[float, Field(ge=1 / CHUNK, le=1)] = 1.0
    """The share of an outer gradient's values that is sent, the largest first: from 1/4096 to 1."""
    wait_for_slowest: bool = True
    """Off, a sync begins once `min_replica_size` members are ready, and the others bring the inner steps they have."""
    outer_lr: Positive = 0.7
    """DiLoCo: the outer optimizer's learning rate. Unset with sparse or low-bit outer gradients, it is 1."""
    outer_momentum: Decay = 0.9
    """DiLoCo: the outer optimizer's momentum. Unset with sparse or low-bit outer gradients, it is 0."""
    outer_nesterov: bool = True
    """DiLoCo: whether the outer optimizer uses Nesterov momentum."""


class Checkpoint(Section):
    enable: bool = False
    """Save checkpoints, and resume from them."""
    folder: Text = "checkpoint"
    """A path (a relative one is inside the run folder), or an `s3://` URL."""
    interval: Count | Literal["auto"] = 500
    """Steps between checkpoints. `auto`: the Young/Daly optimum."""
    mtbf_hours: Positive = 24
    """For `auto`: the mean time between whole-job failures, until the history says better."""
    keep_latest_k: Index = 10
    """Checkpoints to keep. 0 keeps all."""
    milestone_interval: Count | None = None
    """Steps between milestones: checkpoints that `keep_latest_k` never deletes."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """`async`: training waits only for a copy in host memory. `async_with_pinned_mem` pins that memory on a GPU."""
    load_step: Annotated[int, Field(ge=-1)] | None = None
    """Resume from this step, once. -1: the newest."""
    initial_load_path: Text | None = None
    """A DCP checkpoint to start from when this run has none of its own."""
    initial_load_model_only: bool = True
    """Take only the weights from `initial_load_path`. Off, take its whole state."""
    initial_load_in_hf: bool = False
    """The initial weights are in Hugging Face's format, in `initial_load_path` or else in `model.hf_assets_path`."""
    initial_load_in_hf_quantized: bool = False
    """The initial weights in Hugging Face's format are quantized."""
    enable_first_step_checkpoint: bool = False
    """Also save after the first step of a launch."""
    last_save_in_hf: bool = False
    """The last checkpoint, at `training.steps` or the data's end, also holds the model in Hugging Face's format."""
    last_save_model_only: bool = False
    """The last checkpoint holds only the weights."""
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Type of the weights in a checkpoint that holds only weights, and in Hugging Face's format."""
    timeout_seconds: Seconds = 1800
    """Deadline of one save or load."""
    retry_timeout_seconds: Annotated[float, Field(ge=0, le=1e7)] | None = None
    """How long a load, or the save before an exit, is tried again while the storage fails. Unset, it is 60 s, and
    `timeout_seconds` for a save that no signal or time limit hurries."""


class Resilience(Section):
    exit_signal_handler: bool = False
    """On SIGTERM: finish the step, save, exit."""
    exit_signals: list[str] = []
    """More signals that act as SIGTERM does, such as `SIGUSR1`."""
    shutdown_timeout_seconds: Count | None = None
    """Time from a signal to SIGKILL. Unset, `launch` and `slurm` give at least 600, and otherwise torchrun gives 30."""
    exit_duration_in_mins: Positive | None = None
    """Save and exit within this time of the allocation's start."""
    exit_interval: Count | None = None
    """Save and exit at a step that is a multiple of this."""
    adlr_autoresume: bool = False
    """Ask the cluster's AutoResume hook whether to stop and resume."""
    adlr_autoresume_interval: Count = 1000
    """Steps between questions to the AutoResume hook."""
    auto_continue_train: bool = False
    """Continue from the newest checkpoint, as `fault_tolerance.enable` does too. Else finding one stops a launch."""
    disable_last_saving: bool = False
    """Skip the checkpoint of step `training.steps`. Early exits, and the data's end, still save."""
    enable_ft_package: bool = False
    """Monitor every rank's progress, and end a replica that hangs. The deadlines are in `[monitor]`."""
    calc_ft_timeouts: bool = False
    """Learn the monitor's deadlines from observed times."""
    run_workload_inspector_server: bool = False
    """Serve health, metrics, status and stacks over HTTP, as `[inspector]` says."""
    inprocess_restart: bool = False
    """Restart a failed replica inside the workers that torchrun already started."""
    max_restarts: Index = 5
    """In-process restarts in a row, of a replica that gets no further, before it exits."""
    max_identical_failures: Annotated[int, Field(ge=2)] = 3
    """The same failure at the same step, this many times running, stops the job."""
    health_check_command: Text | None = None
    """The site's own check of a host, which runs before the host joins, without a shell. It must exit 0."""
    check_for_nan_in_loss_and_grad: bool = True
    """Deal with a non-finite result as `[guards]` says. Off, TorchTitan's own check crashes every member."""
    check_for_spiky_loss: bool = False
    """Catch a loss that is an outlier against the recent past."""
    check_for_large_grads: bool = False
    """Catch a gradient norm that is an outlier against the recent past."""
    decrease_batch_size_if_needed: bool = False
    """Round `training.global_batch_size` down to what the ranks can divide."""

    @field_validator("exit_signals")
    @classmethod
    def _catchable(cls, names: list[str]) -> list[str]:
        usable = [f"SIG{name}" for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU", "URG")]
        names = ["SIG" + name.upper().removeprefix("SIG") for name in names]
        for name in names:
            if name not in usable:
                raise ValueError(f"resilience.exit_signals cannot hold {name}. Choose from {', '.join(usable)}")
        return names

    @field_validator("health_check_command")
    @classmethod
    def _has_words(cls, command: str | None) -> str | None:
        try:
            if command is None or shlex.split(command):
                return command
        except ValueError as error:
            raise ValueError(f"resilience.health_check_command cannot be split into words: {error}") from None
        raise ValueError("resilience.health_check_command names no program")


class Monitor(Section):
    setup_timeout_seconds: Seconds = 600
    """Deadline for building the trainer, and for a process's first step and first validation."""
    step_timeout_seconds: Seconds = 180
    """Deadline for computing one replica's share of a step."""
    checkpoint_timeout_seconds: Seconds = 2400
    """Deadline for a save, a load or a digest. Above `checkpoint.timeout_seconds`."""
    heal_timeout_seconds: Seconds = 900
    """Deadline for a heal. Above `fault_tolerance.heal_timeout_seconds`."""
    validation_timeout_seconds: Seconds = 600
    """Deadline for one validation."""
    other_timeout_seconds: Seconds = 300
    """Deadline for anything else, and for a garbage collection."""
    safety_factor: Annotated[float, Field(ge=1)] = 5
    """A learned deadline is this many times the longest time seen."""
    min_timeout_seconds: Seconds = 60
    """The floor of a learned deadline."""
    learn_after_steps: Count = 16
    """Steps to observe before deadlines are learned."""
    straggler_ratio: Annotated[float, Field(gt=1)] = 2
    """A replica that computes this many times as long as its peers is a straggler."""
    straggler_steps: Count = 20
    """A straggler must be that slow in nine tenths of this many steps."""
    evict_stragglers: bool = False
    """A straggler leaves the job, if enough members stay."""


class Guards(Section):
    nan_action: Literal["skip", "rollback", "abort"] = "skip"
    """The action for a result that is non-finite twice. There is no `warn`: it would destroy the weights."""
    spiky_loss_action: Literal["warn", "skip", "rollback", "abort"] = "skip"
    """The action for `resilience.check_for_spiky_loss`."""
    large_grads_action: Literal["warn", "skip", "rollback", "abort"] = "skip"
    """The action for `resilience.check_for_large_grads`."""
    max_skips_in_a_row: Count = 10
    """After this many skips in a row, or rollbacks that get no further, the next trip stops the job."""
    window_steps: Annotated[int, Field(ge=2, le=10000)] = 128
    """Steps in the rolling window."""
    warmup_steps: Annotated[int, Field(ge=2)] = 20
    """Until the window holds this many steps, the threshold is 5 times its largest value."""
    threshold_sigmas: Positive = 6
    """Later, the threshold is this many standard deviations above the mean, and at least 1.2 times the mean."""
    shift_steps: Count = 3
    """After this many outliers in a row, the level has shifted, and the window starts again."""
    max_transient_faults: Index = 3
    """A replica is evicted at this many non-finite results that were finite at the second try, or this many times that
    its digest was outvoted. 0: never."""
    suspect_steps: Count = 1000
    """Steps over which `max_transient_faults` is counted."""
    cross_check_interval: Count | None = None
    """Steps between checks of one replica's gradients by another, which computes them too. Unset, there are none."""
    replay_steps: Annotated[int, Field(ge=-1)] = 0
    """Steps after each start, heal or load that TorchTitan's `SDCReplayer` computes twice on one device. -1: all."""


class History(Section):
    rotate_mb: Positive = 64
    """A process's history file is compressed, and a new one begun, at this size."""
    rank_interval: Count = 1
    """Ranks above 0 record only digest steps and every Nth step. Above 1, `verify` cannot check their data."""


class Telemetry(Section):
    enable: bool | None = None
    """Export to an OpenTelemetry collector. Unset: if an endpoint is named, here or in an `OTEL_*` variable."""
    endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """The collector's base URL. Unset, `OTEL_EXPORTER_OTLP_ENDPOINT`, or else the protocol's port on this host."""
    protocol: Literal["grpc", "http/protobuf"] | None = None
    """The protocol of the export. Unset, `OTEL_EXPORTER_OTLP_PROTOCOL`, or else `http/protobuf`."""
    export_interval_seconds: Seconds | None = None
    """Time between exports of the metrics. Unset, `OTEL_METRIC_EXPORT_INTERVAL`, or else 10."""
    step_interval: Count = 100
    """One step in so many gets a trace."""
    run_name: Text | None = None
    """The `run` label of every metric. Unset, the name of the run folder."""


class Inspector(Section):
    host: Text = "127.0.0.1"
    """The address at which the inspector listens.

    On any but a loopback address, `/status` and `/stacks` need the job's secret.
    """
    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The inspector's port. 0: a free one, which the history names. The launcher adds the replica's id to any other."""


class Sources(NamedTuple):
    """What the file and the flags said, beyond the values of the settings."""

    given: tuple[str, ...] = ()
    inert: Mapping[str, Any] = {}
    warnings: tuple[str, ...] = ()
    recipe: Any = None
    """The `Trainer.Config` of a Python recipe."""
    recipe_values: Mapping[str, str] = {}
    """The recipe's values that are no settings, and on which replicas must agree."""


class Settings(Section):
    job: Job = Field(default_factory=Job)
    model: Model = Field(default_factory=Model)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    lr_scheduler: LrScheduler = Field(default_factory=LrScheduler)
    ema: Ema = Field(default_factory=Ema)
    training: Training = Field(default_factory=Training)
    dataloader: Dataloader = Field(default_factory=Dataloader)
    parallelism: Parallelism = Field(default_factory=Parallelism)
    activation_checkpoint: ActivationCheckpoint = Field(default_factory=ActivationCheckpoint)
    compile: Compile = Field(default_factory=Compile)
    profiling: Profiling = Field(default_factory=Profiling)
    metrics: Metrics = Field(default_factory=Metrics)
    debug: Debug = Field(default_factory=Debug)
    comm: Comm = Field(default_factory=Comm)
    fault_tolerance: FaultTolerance = Field(default_factory=FaultTolerance)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    resilience: Resilience = Field(default_factory=Resilience)
    monitor: Monitor = Field(default_factory=Monitor)
    guards: Guards = Field(default_factory=Guards)
    validation: Validation = Field(default_factory=Validation)
    history: History = Field(default_factory=History)
    telemetry: Telemetry = Field(default_factory=Telemetry)
    inspector: Inspector = Field(default_factory=Inspector)

    _sources: Sources = PrivateAttr(default=Sources())

    @property
    def sources(self) -> Sources:
        return self._sources

    def having(self, sources: Sources) -> Self:
        settings = self.model_copy()
        settings._sources = sources
        return settings

    def decide(self, *prefixes: str) -> bool:
        """Says whether these settings, and not a recipe, decide the keys that begin with one of `prefixes`."""
        return not self.sources.recipe or any(name.startswith(prefixes) for name in self.sources.given)

    def as_written(self) -> dict[str, Any]:
        """Gives the settings as a nested dict, with the keys that were given and are switched off."""
        document = self.to_dict()
        for name, value in self.sources.inert.items():
            *tables, key = name.split(".")
            functools.reduce(lambda table, part: table.setdefault(part, {}), tables, document)[key] = value
        return document

    def replace(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})


@functools.cache
def keys() -> dict[str, Any]:
    """Gives every `section.key`, with its pydantic field."""
    sections: dict[str, Any] = {name: field.annotation for name, field in Settings.model_fields.items()}
    return {f"{name}.{key}": field for name, cls in sections.items() for key, field in cls.model_fields.items()}
