"""`titan-elastic plan`: gathers what is known of a job and its failures, and prints what the model predicts."""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.table import Table

from titan_elastic.config.errors import BadInput
from titan_elastic.config.exactness import is_exact
from titan_elastic.config.load import load_settings, named_recipe
from titan_elastic.config.resolve import first_shares, liveness_timeout, resolve
from titan_elastic.config.schema import MOST_REPLICAS, Settings
from titan_elastic.history.verify import examine
from titan_elastic.launch.settings import read_settings
from titan_elastic.launch.trace_flags import flag_of, require_capacity, trace_of
from titan_elastic.observe.narration import duration
from titan_elastic.planning.advice import Advisor, Prediction, most_replicas
from titan_elastic.planning.measured import Measured, measure
from titan_elastic.planning.pool import Schedule, deal_nodes, widest_replica
from titan_elastic.planning.traces import MOST_NODES, Trace, random_trace
from titan_elastic.planning.workload import Workload, blocked_share, speed_that_hides

_RANDOM_FAULTS = 3000
_SYNCHRONOUS_ONLY = "`plan` has a model of synchronous training only"
_CAVEAT = "These figures are a model's, which has been checked only against small runs: see docs/failure-traces.md"
_GIGABIT = 1e9 / 8

T = TypeVar("T")


def run_plan(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    settings = read_settings(arguments) if named_recipe(arguments) else load_settings(arguments, recipe={})
    if settings.fault_tolerance.semi_sync_method:
        raise BadInput(f"fault_tolerance.semi_sync_method is set, and {_SYNCHRONOUS_ONLY}")
    trace, measured = trace_of(options), _measure(options.history)
    if bool(trace) == bool(options.mtbf_hours) or (trace and options.repair_hours is not None):
        raise BadInput("Say how nodes fail: either with --trace FILE, or with --mtbf-hours and --repair-hours")
    replicas = _first("replicas", options.replicas, settings.fault_tolerance.group_size or None, measured.replicas)
    size = options.nodes_per_replica or (widest_replica(trace, replicas + options.spares) if trace else 1)
    _check_size(options, replicas, size, settings)
    workload = _workload(options, measured, settings, replicas, size)
    schedule_for = _schedules(options, trace, (replicas + options.spares) * size)
    advisor = Advisor(
        workload, settings, _shares(settings, replicas, measured), schedule_for, options.notice_seconds or 0
    )
    interval = settings.checkpoint.interval
    given = advisor.predict(size, options.spares, None if interval == "auto" else interval)
    require_capacity(options, given.capacity, size)
    alternatives = advisor.alternatives(options.min_nodes_per_replica or size, options.spares)
    best, inputs = advisor.best(alternatives), _inputs(workload)
    if options.json:
        found = {"given": given._asdict(), "recommended": best._asdict()}
        others = [each._asdict() for each in alternatives]
        print(json.dumps({"note": _CAVEAT, "inputs": inputs, **found, "alternatives": others}, indent=2))
        return 0
    schedule = schedule_for(replicas + options.spares, size)
    print(f"Failures: {schedule.kills:,} losses of a replica in {duration(schedule.seconds)}")
    print(f"Job:      {' '.join(f'{flag_of(name)} {value:.3g}' for name, value in inputs.items())}")
    print(f"Settings: {_settings_used(settings)}\n")
    _show([("As given", given), ("Recommended", best), *(("", each) for each in alternatives if each != best)])
    if not workload.knows_link:
        print("\nEvery row assumes that the link keeps up with the gradients. Give --link-gbits to check that")
    print(f"\n{_CAVEAT}")
    return 0


def _first(name: str, *values: T | None) -> T:
    if (found := next((value for value in values if value is not None), None)) is None:
        raise BadInput(f"Give {flag_of(name)}, or the --history of a run that shows it")
    return found


def _measure(run_dirs: Sequence[Path]) -> Measured:
    if not run_dirs:
        return Measured()
    tree, _ = examine(*run_dirs)
    if not tree.commits:
        raise BadInput(
            f"{run_dirs[0]} has no history of a step. --history is the job.dump_folder of a run that trained"
        )
    try:
        return measure(tree)
    except ValueError as error:
        raise BadInput(f"Cannot plan from {run_dirs[0]}: {error}, and {_SYNCHRONOUS_ONLY}") from None


def _check_size(options: argparse.Namespace, replicas: int, size: int, settings: Settings) -> None:
    if replicas + options.spares > most_replicas(size):
        raise BadInput(f"`plan` takes up to {MOST_REPLICAS} replicas and spares, on up to {MOST_NODES} nodes")
    if (fewest := settings.fault_tolerance.min_replica_size) > replicas:
        raise BadInput(f"fault_tolerance.min_replica_size is {fewest}, and the job has {replicas} replicas")
    if (options.min_nodes_per_replica or size) > size:
        raise BadInput(f"--min-nodes-per-replica is above the {size} nodes that a replica has now")
    if options.nodes and options.nodes < (needed := (replicas + options.spares) * size):
        spares = f", with --spares {options.spares}," if options.spares else ""
        raise BadInput(f"--nodes is {options.nodes}, and {replicas} replicas of {size}{spares} need {needed}")


def _workload(
    options: argparse.Namespace, measured: Measured, settings: Settings, replicas: int, size: int
) -> Workload:
    """Takes each figure from its flag, or else from the history."""
    step = _first("step_seconds", options.step_seconds, measured.step_seconds)
    state = _first("state_gb", options.state_gb and options.state_gb * 1e9, measured.state_bytes)
    # The members' steps set a heal's pace, so a history shows only what the link can do at least.
    shown = max(measured.heal_speed or 0, speed_that_hides(state, replicas, 1, step)) if options.history else None
    link = _first("link_gbits", options.link_gbits and options.link_gbits * _GIGABIT, shown and shown / size)
    restart = _first("restart_seconds", options.restart_seconds, measured.restart_seconds)
    silent_host = liveness_timeout(settings.fault_tolerance) + 1
    stall = _first("stall_seconds", options.stall_seconds, measured.stall_seconds, silent_host)
    blocked = blocked_share(settings.checkpoint.async_mode)
    if measured.save_seconds and measured.blocked_seconds is not None:
        blocked = min(measured.blocked_seconds / measured.save_seconds, 1)
    save = options.save_seconds
    if save is None and measured.save_seconds and measured.state_bytes:
        save = measured.save_seconds * state / measured.state_bytes
    return Workload(replicas, size, step, state, link, restart, stall, save, blocked, bool(options.link_gbits))


def _shares(settings: Settings, replicas: int, measured: Measured) -> int:
    if not is_exact(settings) or settings.training.global_batch_size <= 0:
        return 0 if settings.fault_tolerance.global_batch == "elastic" else replicas
    if not measured.ranks and settings.parallelism.data_parallel_shard_degree < 1:
        raise BadInput("An exact batch's shares depend on the ranks. Set parallelism.data_parallel_shard_degree")
    whole = settings.replace("fault_tolerance", group_size=replicas)
    return first_shares(resolve(whole, measured.ranks, warn=lambda _: None))


def _schedules(options: argparse.Namespace, trace: Trace | None, own_nodes: int) -> Callable[[int, int], Schedule]:
    @functools.lru_cache(maxsize=1)
    def made_up(nodes: int) -> Trace:
        """With no --nodes, the job has the cluster to itself, and each spare brings its nodes."""
        mtbf, repair = 3600 * options.mtbf_hours, 3600 * (options.repair_hours or 0)
        # Long enough for the share of the nodes that are away to settle.
        seconds = max(_RANDOM_FAULTS * (mtbf + repair) / (options.nodes or own_nodes), min(50 * repair, mtbf))
        return random_trace(nodes, mtbf, repair, seconds)

    def schedule_for(replicas: int, size: int) -> Schedule:
        schedule = deal_nodes(trace or made_up(options.nodes or replicas * size), replicas, size)
        return schedule.faster(options.trace_speed or 1).with_notice(options.notice_seconds or 0)

    return schedule_for


def _inputs(workload: Workload) -> dict[str, float]:
    """Gives the figures that the model worked with, by the names of their flags."""
    return {
        "step_seconds": workload.step_seconds,
        "state_gb": workload.state_bytes / 1e9,
        "link_gbits": workload.link / _GIGABIT,
        "restart_seconds": workload.restart_seconds,
        "stall_seconds": workload.stall_seconds,
        "save_seconds": workload.costs(workload.nodes_per_replica, 0).save,
    }


def _settings_used(settings: Settings) -> str:
    """Names those that matter most. A history does not hold them, so they may be defaults that the run did not have."""
    ft = settings.fault_tolerance
    names = ("global_batch", "min_replica_size", "start_timeout_seconds")
    return " ".join(f"--fault_tolerance.{name} {getattr(ft, name)}" for name in names)


def _show(rows: Sequence[tuple[str, Prediction]]) -> None:
    table = Table("", box=None, pad_edge=False)
    for title in ("Nodes a\nreplica", "Replicas", "Spares", "checkpoint\n.interval", "Step", "Capacity", "Goodput"):
        table.add_column(title, justify="right")
    for name, (*counts, step, capacity, goodput) in rows:
        table.add_row(name, *map(str, counts), f"{step:.3g} s", f"{capacity:.1%}", f"{goodput:.1%}")
    Console().print(table)
