"""Checks across settings, and the values that follow from the others."""

from collections.abc import Callable, Iterator
from typing import Any

from titan_elastic.config import environment, exactness, semisync
from titan_elastic.config.errors import BadInput, refuse
from titan_elastic.config.exactness import is_exact
from titan_elastic.config.models import SHAPE_KEYS
from titan_elastic.config.schema import FaultTolerance, Settings
from titan_elastic.config.weights import resolve_weights, weights_problems

STOCK_HEARTBEAT_TIMEOUT_MS = 5000
_GUARDS = {
    "nan_action": "check_for_nan_in_loss_and_grad",
    "spiky_loss_action": "check_for_spiky_loss",
    "large_grads_action": "check_for_large_grads",
}
_SHARED_SECTIONS = (
    "model.",
    "optimizer.",
    "lr_scheduler.",
    "ema.",
    "training.",
    "parallelism.",
    "guards.",
    "validation.",
)
_ALWAYS_IN_LAYOUT = (
    "data_parallel_replicate_degree",
    "data_parallel_shard_degree",
    "fsdp_reshard_after_forward",
    "tensor_parallel_degree",
    "pipeline_parallel_degree",
    "pipeline_parallel_schedule",
    "pipeline_parallel_microbatch_size",
)
_IN_LAYOUT_IF_SET = (
    "pipeline_parallel_schedule_csv",
    "pipeline_parallel_layers_per_stage",
    "pipeline_parallel_first_stage_less_layers",
    "pipeline_parallel_last_stage_less_layers",
    "module_fqns_per_model_part",
    "enable_async_tensor_parallel",
    "context_parallel_degree",
    "context_parallel_rotate_method",
    "context_parallel_load_balancer",
    "expert_parallel_degree",
)


def resolve(settings: Settings, ranks: int | None, warn: Callable[[str], None]) -> Settings:
    """Refuses what cannot work, and fills in what was left to derive. `ranks` is a replica's, where it is known."""
    if (ft := settings.fault_tolerance).max_replica_size and not ft.group_size:
        settings = settings.replace("fault_tolerance", group_size=ft.min_replica_size)
    problems = contradictions(settings)
    warnings = list(settings.sources.warnings)  # Held back, so that a refusal is the only message.
    try:
        settings = settings if ranks is None else _with_shard_degree(settings, ranks)
        settings = _with_global_batch(settings, warnings.append)
        problems += _passes_problems(settings) if ranks else []
    except BadInput as error:
        problems.append(str(error))
    refuse(problems)
    settings = resolve_weights(settings, warnings.append)
    warnings += [*_watcher_warnings(settings), *exactness.warnings(settings)]
    most_members = max(group_size(settings), settings.fault_tolerance.max_replica_size or 0)
    settings = _with_timeouts(semisync.resolve(settings, most_members, warnings.append))
    for warning in warnings:
        warn(warning)
    return settings


def contradictions(settings: Settings) -> list[str]:
    """Lists the problems across settings that do not depend on the number of replicas or of ranks."""
    checks = (
        _group_problems,
        _size_problems,
        _exit_problems,
        _data_problems,
        weights_problems,
        _watcher_problems,
        semisync.problems,
        _timeout_problems,
    )
    found = [problem for check in checks for problem in check(settings)]
    return [*found, *exactness.problems(settings, rolls_back(settings))]


def with_lighthouse(settings: Settings, lighthouse: str | None) -> Settings:
    """Makes a replica with no lighthouse the whole group. One of several is refused, since they would train apart."""
    ft = settings.fault_tolerance
    if not ft.enable or lighthouse:
        return settings
    if ft.replica_id > 0 or ft.group_size > 1 or ft.min_replica_size > 1 or ft.spare:
        raise BadInput(
            f"Replica {ft.replica_id} is one of several, and {environment.LIGHTHOUSE} names no lighthouse. Start one "
            f"with `titan-elastic lighthouse` and set {environment.LIGHTHOUSE}=http://HOST:PORT, "
            "or use `titan-elastic launch`"
        )
    return settings.replace("fault_tolerance", group_size=1)


def continues(settings: Settings) -> bool:
    """Says whether this launch takes up what the run folder holds."""
    return (
        settings.resilience.auto_continue_train
        or settings.fault_tolerance.enable
        or settings.checkpoint.load_step is not None
        or environment.is_restart()
    )


def group_size(settings: Settings) -> int:
    """Gives the number of replicas; 0 where it is unknown."""
    return settings.fault_tolerance.group_size if settings.fault_tolerance.enable else 1


def connect_timeout(ft: FaultTolerance) -> float:
    """Gives the seconds that connecting to the members, or to the lighthouse, may take."""
    return (ft.timeout_ms or ft.process_group_timeout_ms) / 1000


def retry_timeout(settings: Settings, *, unhurried_save: bool = False) -> float:
    """Gives the seconds for which checkpoint storage is tried again, from its first failure."""
    if (given := settings.checkpoint.retry_timeout_seconds) is not None:
        return given
    return max(60.0, settings.checkpoint.timeout_seconds if unhurried_save else 0.0)


def heartbeat_timeout(ft: FaultTolerance) -> float:
    """Gives the seconds for which the lighthouse waits for a silent replica."""
    return (ft.heartbeat_timeout_ms or STOCK_HEARTBEAT_TIMEOUT_MS) / 1000


def liveness_timeout(ft: FaultTolerance) -> float:
    """Gives the seconds for which the members wait for a host that does not answer."""
    return min(max(heartbeat_timeout(ft), STOCK_HEARTBEAT_TIMEOUT_MS / 1000), ft.process_group_timeout_ms / 1000)


def stride(settings: Settings) -> int:
    """Gives the number of optimizer steps in one commit."""
    ft = settings.fault_tolerance
    return ft.sync_steps // ft.num_fragments if ft.semi_sync_method else 1


def data_ranks(settings: Settings) -> int:
    """Counts the ranks of one replica that read different data."""
    parallelism = settings.parallelism
    return parallelism.data_parallel_replicate_degree * max(parallelism.data_parallel_shard_degree, 1)


def ranks_per_shard(settings: Settings) -> int:
    """Multiplies the degrees of parallelism, other than `data_parallel_shard_degree`."""
    p = settings.parallelism
    model = p.tensor_parallel_degree * p.pipeline_parallel_degree * p.context_parallel_degree
    return p.data_parallel_replicate_degree * model


def accumulation(settings: Settings) -> int:
    """Counts the forward passes that a rank makes for one share of a step."""
    return 1 if is_exact(settings) else max(settings.training.global_batch_size // _smallest_batch(settings), 1)


def first_shares(settings: Settings) -> int:
    """Counts the shares of a step, in a job that begins with these settings. 0 where that is unknown."""
    batch = settings.training.global_batch_size
    return batch // _one_pass(settings) if is_exact(settings) and batch > 0 else group_size(settings)


def share_tokens(settings: Settings) -> int:
    """Counts the tokens in one share of a step."""
    return (
        settings.training.local_batch_size * settings.training.seq_len * data_ranks(settings) * accumulation(settings)
    )


def shared_settings(settings: Settings) -> dict[str, Any]:
    """Gives the settings on which all replicas of a job must agree. Paths may differ from host to host."""
    values = {f"{name}.{key}": value for name, section in settings.to_dict().items() for key, value in section.items()}
    sections = _SHARED_SECTIONS + (exactness.SHARED_SECTIONS if exactness.needs_same_bits(settings) else ())
    also = {
        "dataloader": ("shuffle", "seed", "repeat", "streaming"),
        "fault_tolerance": (
            "process_group",
            "group_size",
            "min_replica_size",
            "max_replica_size",
            "global_batch",
            "absence_steps",
            "lr_scaling",
            "digest_interval",
            "keep_gradients",
            *(semisync.KEYS if settings.fault_tolerance.semi_sync_method else ()),
        ),
        "checkpoint": ("enable", "interval", "milestone_interval"),
        "resilience": ("disable_last_saving", *_GUARDS.values()),
    }
    names = [
        name
        for name in values
        if name.startswith(sections)
        and not name.endswith(
            ("_path", "_mix", "_csv", "from_pretrained", "from_config", "gc_freq", "gc_debug", "print_after_conversion")
        )
    ]
    unset = {f"model.{key}" for key in SHAPE_KEYS if key not in settings.model.shape_changes}
    names = [name for name in names if name not in unset]  # As in a release that has no such keys.
    names += [f"{section}.{key}" for section, keys in also.items() for key in keys]
    known = {"whether fault_tolerance.group_size is known": group_size(settings) > 0}  # Its value may change live.
    return {name: values[name] for name in names} | known | dict(settings.sources.recipe_values)


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """Says which settings differ, as `key is 1 here and 2 there`."""
    differing = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    told = [f"{key} is {ours.get(key)!r} here and {theirs.get(key)!r} there" for key in differing[:8]]
    return "; ".join(told + [f"and {len(differing) - 8} more"] * (len(differing) > 8))


def differ_by_ranks_alone(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Says whether one config can resolve to both of these shared settings, for two numbers of ranks."""
    shard, batch = "parallelism.data_parallel_shard_degree", "training.global_batch_size"
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    return differing in ({shard}, {shard, batch})


def _group_problems(settings: Settings) -> Iterator[str]:
    ft = settings.fault_tolerance
    if ft.group_size and ft.min_replica_size > ft.group_size:
        yield (
            f"fault_tolerance.min_replica_size is {ft.min_replica_size}, above fault_tolerance.group_size = "
            f"{ft.group_size}, so no step could ever be taken"
        )
    if ft.advertise_address in ("0.0.0.0", "::"):
        yield "fault_tolerance.advertise_address must be one address that peers can reach, not a wildcard"
    if ft.advertise_address and ft.advertise_interface:
        yield "Set fault_tolerance.advertise_address or fault_tolerance.advertise_interface, not both"
    if not ft.enable and ft.replica_id:
        yield (
            f"fault_tolerance.replica_id is {ft.replica_id} but fault_tolerance.enable is false, so this replica "
            "would train apart from the others"
        )


def _size_problems(settings: Settings) -> Iterator[str]:
    ft = settings.fault_tolerance
    for key in ("spare", "max_replica_size", "lr_scaling"):
        if getattr(ft, key) and not ft.enable:
            yield f"fault_tolerance.{key} needs fault_tolerance.enable = true"
    if ft.max_replica_size and ft.max_replica_size < (least := max(ft.group_size, ft.min_replica_size)):
        key = "group_size" if least == ft.group_size else "min_replica_size"
        yield f"fault_tolerance.max_replica_size is {ft.max_replica_size}, below fault_tolerance.{key} = {least}"
    if ft.lr_scaling and (ft.semi_sync_method or ft.global_batch != "elastic"):
        key = "semi_sync_method" if ft.semi_sync_method else f'global_batch = "{ft.global_batch}"'
        yield f"fault_tolerance.lr_scaling follows the batch of a step, which does not change under {key}"


def _passes_problems(settings: Settings) -> list[str]:
    ft, passes = settings.fault_tolerance, accumulation(settings) * first_shares(settings)
    if ft.global_batch == "elastic" or (ft.max_replica_size or 0) <= passes:
        return []
    return [
        f"fault_tolerance.max_replica_size is {ft.max_replica_size}, and the {ft.global_batch} global batch has "
        f"{passes} passes to share out. Raise training.global_batch_size, or lower training.local_batch_size"
    ]


def _exit_problems(settings: Settings) -> Iterator[str]:
    resilience, checkpoint = settings.resilience, settings.checkpoint
    if resilience.exit_signals and not resilience.exit_signal_handler:
        yield "resilience.exit_signals needs resilience.exit_signal_handler = true"
    if checkpoint.enable:
        return
    for key in ("exit_signal_handler", "exit_duration_in_mins", "exit_interval", "adlr_autoresume"):
        if getattr(resilience, key):
            yield (
                f"resilience.{key} saves before it exits, and checkpoint.enable is false. "
                f"Turn checkpoints on, or resilience.{key} off"
            )
    if checkpoint.initial_load_path or checkpoint.load_step not in (None, -1):
        key = "initial_load_path" if checkpoint.initial_load_path else "load_step"
        yield f"checkpoint.{key} needs checkpoint.enable = true"


def _data_problems(settings: Settings) -> Iterator[str]:
    training, validation, parallelism = settings.training, settings.validation, settings.parallelism
    size = parallelism.pipeline_parallel_microbatch_size
    if parallelism.pipeline_parallel_degree > 1 and training.local_batch_size % size:
        yield (
            f"parallelism.pipeline_parallel_microbatch_size ({size}) must divide training.local_batch_size "
            f"({training.local_batch_size})"
        )
    if validation.enable and (validation.seq_len or 0) > training.seq_len:
        yield f"validation.seq_len ({validation.seq_len}) must not exceed training.seq_len"


def layout(settings: Settings) -> list[object]:
    """Gives what a digest of the same state depends on.

    Its hash is stored and depends on the order, so the keys of release 1 come first, as that release had them. A later
    key counts only where it is not the default.
    """
    p, method = settings.parallelism, settings.fault_tolerance.semi_sync_method
    values = p.model_dump(include=set(_ALWAYS_IN_LAYOUT)) | p.model_dump(exclude_defaults=True)
    released = {key: values.pop(key) for key in (*_ALWAYS_IN_LAYOUT, *_IN_LAYOUT_IF_SET) if key in values}
    return [
        released | dict(sorted(values.items())),
        settings.ema.decays,
        settings.training.dtype,
        *filter(None, [method]),
    ]


def rolls_back(settings: Settings) -> str | None:
    """Gives the key of a guard that is on, and whose action is `rollback`."""
    on = (key for key, check in _GUARDS.items() if getattr(settings.resilience, check))
    return next((key for key in on if getattr(settings.guards, key) == "rollback"), None)


def _watcher_problems(settings: Settings) -> Iterator[str]:
    resilience, monitor, guards = settings.resilience, settings.monitor, settings.guards
    if (key := rolls_back(settings)) and not settings.checkpoint.enable:
        yield f'guards.{key} = "rollback" needs checkpoint.enable = true'
    if guards.warmup_steps > guards.window_steps:
        yield f"guards.warmup_steps ({guards.warmup_steps}) must not exceed guards.window_steps"
    pairs = {
        "checkpoint": (settings.checkpoint.enable, "checkpoint.timeout_seconds", settings.checkpoint.timeout_seconds),
        "heal": (
            settings.fault_tolerance.enable,
            "fault_tolerance.heal_timeout_seconds",
            settings.fault_tolerance.heal_timeout_seconds,
        ),
    }
    for section, (happens, key, seconds) in pairs.items():
        if resilience.enable_ft_package and happens and getattr(monitor, f"{section}_timeout_seconds") <= seconds:
            yield (
                f"monitor.{section}_timeout_seconds must be above {key} ({seconds:g} s), or a {section} that is only "
                "slow would be taken for a hang"
            )


def _watcher_warnings(settings: Settings) -> Iterator[str]:
    resilience, monitor = settings.resilience, settings.monitor
    if resilience.calc_ft_timeouts and not resilience.enable_ft_package:
        yield "resilience.calc_ft_timeouts has no effect: it learns for resilience.enable_ft_package, which is off"
    ft = settings.fault_tolerance
    longest, key = max(
        (getattr(monitor, key), key)
        for key in (f"{name}_timeout_seconds" for name in ("setup", "step", "validation", "other"))
    )
    if resilience.enable_ft_package and ft.enable and longest >= ft.quorum_timeout_seconds:
        yield (
            f"fault_tolerance.quorum_timeout_seconds ({ft.quorum_timeout_seconds:g}) is not above monitor.{key} "
            f"({longest:g}), so a healthy replica may give up before a hung one is ended"
        )


def _with_timeouts(settings: Settings) -> Settings:
    ft = settings.fault_tolerance
    return settings.replace(
        "fault_tolerance",
        timeout_ms=ft.timeout_ms or ft.process_group_timeout_ms,
        heartbeat_timeout_ms=ft.heartbeat_timeout_ms or STOCK_HEARTBEAT_TIMEOUT_MS,
    )


def _timeout_problems(settings: Settings) -> Iterator[str]:
    ft, inside = settings.fault_tolerance, settings.comm.train_timeout_seconds
    if not ft.enable:
        return
    for key in ("process_group_timeout_ms", "timeout_ms"):
        if (value := getattr(ft, key) or 0) >= inside * 1000:
            yield (
                f"fault_tolerance.{key} ({value} ms) must be below comm.train_timeout_seconds ({inside} s), "
                "or a replica's own ranks give up while one of them waits for a peer"
            )
    if (heartbeat_ms := ft.heartbeat_timeout_ms or STOCK_HEARTBEAT_TIMEOUT_MS) >= ft.quorum_timeout_seconds * 1000:
        yield (
            f"fault_tolerance.quorum_timeout_seconds ({ft.quorum_timeout_seconds:g} s) must be above "
            f"fault_tolerance.heartbeat_timeout_ms ({heartbeat_ms} ms), or the survivors of a crash give up "
            "before the lighthouse notices it"
        )


def _with_shard_degree(settings: Settings, ranks: int) -> Settings:
    p, others = settings.parallelism, ranks_per_shard(settings)
    shard = max(ranks // others, 1) if p.data_parallel_shard_degree == -1 else p.data_parallel_shard_degree
    if shard * others != ranks:
        raise BadInput(
            f"The parallelism degrees (replicate {p.data_parallel_replicate_degree} x shard {shard} x tensor "
            f"{p.tensor_parallel_degree} x pipeline {p.pipeline_parallel_degree} x context "
            f"{p.context_parallel_degree}) make {shard * others} ranks, and a replica has {ranks}"
        )
    return settings.replace("parallelism", data_parallel_shard_degree=shard)


def _one_pass(settings: Settings) -> int:
    return settings.training.local_batch_size * data_ranks(settings)


def _smallest_batch(settings: Settings) -> int:
    return _one_pass(settings) * max(group_size(settings), 1)


def _with_global_batch(settings: Settings, warn: Callable[[str], None]) -> Settings:
    training, ft = settings.training, settings.fault_tolerance
    wanted = training.global_batch_size
    if not group_size(settings) and (wanted > 0 or ft.global_batch != "elastic"):
        key = "training.global_batch_size" if wanted > 0 else f'fault_tolerance.global_batch = "{ft.global_batch}"'
        raise BadInput(f"{key} covers all replicas, so it needs their number. Set fault_tolerance.group_size")
    if not group_size(settings) and (ft.spare or ft.lr_scaling):
        key = "spare" if ft.spare else "lr_scaling"
        raise BadInput(f"fault_tolerance.{key} needs the number of members. Set fault_tolerance.group_size")
    if not group_size(settings) and settings.guards.cross_check_interval:
        raise BadInput(
            f"{exactness.CROSS_CHECKS} needs replicas that share one order of the data. Set fault_tolerance.group_size"
        )
    unit = _smallest_batch(settings)
    factors = f"local_batch_size {training.local_batch_size} x {data_ranks(settings)} data ranks"
    if is_exact(settings) and wanted >= unit:  # Its shares need not divide evenly among the replicas.
        unit = _one_pass(settings)
    else:
        factors += f" x {group_size(settings)} replicas"
    if wanted < 0 or wanted % unit == 0:
        return settings
    below = wanted - wanted % unit
    problem = f"training.global_batch_size = {wanted} is no multiple of {unit} ({factors})"
    hint = ". To join a job that was resized, keep the group_size that it was launched with" if ft.replica_id else ""
    if not below:
        raise BadInput(f"{problem}. The smallest size that works is {unit}{hint}")
    if not settings.resilience.decrease_batch_size_if_needed:
        raise BadInput(
            f"{problem}. The nearest sizes that work are {below} and {below + unit}; "
            f"resilience.decrease_batch_size_if_needed rounds down{hint}"
        )
    warn(f"{problem}: decreased from {wanted} to {below}")
    return settings.replace("training", global_batch_size=below)
