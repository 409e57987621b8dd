"""What `titan-elastic launch` was asked for, checked before anything starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve
from titan_elastic.config.schema import Settings
from titan_elastic.launch import hardware
from titan_elastic.launch.early_checks import preflight_unless_away
from titan_elastic.launch.settings import read_settings
from titan_elastic.launch.sizing import check_spares
from titan_elastic.protocol.chaos import plan_chaos
from titan_elastic.protocol.faults import Fault, check_fault, parse_fault

LOCAL_HEARTBEAT_TIMEOUT_MS = 400


@dataclass(frozen=True)
class LocalJob:
    settings: Settings
    arguments: list[str]
    """The arguments for every replica's `titan_elastic.train`."""
    ranks: int
    machine: hardware.Machine
    faults: list[Fault]
    max_restarts: int
    chaos: "Chaos | None" = None
    spares: int = 0


class Chaos(NamedTuple):
    seed: int
    every: int


def plan_job(
    arguments: Sequence[str],
    replicas: int,
    ranks: int,
    faults: Sequence[str],
    max_restarts: int,
    chaos: Chaos | None = None,
    spares: int = 0,
) -> LocalJob:
    given = read_settings(arguments)
    ft = given.fault_tolerance
    if not ft.enable and replicas > 1:
        raise BadInput(f"--replicas {replicas} needs fault_tolerance.enable = true, or the replicas would train apart")
    if ft.enable and ft.group_size not in (0, replicas):
        raise BadInput(f"--replicas is {replicas}, and fault_tolerance.group_size is {ft.group_size}. Set one of them")
    if ft.replica_id:
        raise BadInput("The launcher gives each replica its id. Leave fault_tolerance.replica_id out")
    if ft.spare:
        raise BadInput("The launcher chooses the spares. Leave fault_tolerance.spare out, and pass --spares K")
    arguments = [*arguments, f"--fault_tolerance.group_size={replicas}"]
    if ft.heartbeat_timeout_ms is None:
        arguments.append(f"--fault_tolerance.heartbeat_timeout_ms={LOCAL_HEARTBEAT_TIMEOUT_MS}")
    # These limits tell bad hardware and bugs from bad luck, and chaos is nothing but bad luck.
    allowances = {
        "guards.max_transient_faults": 0,
        "resilience.max_restarts": 100,
        "resilience.max_identical_failures": 100,
    }
    arguments += [f"--{key}={value}" for key, value in allowances.items() if chaos and key not in given.sources.given]
    settings = resolve(read_settings(arguments), ranks, warn=lambda _: None)  # The replicas give the warnings.
    check_spares(spares, settings)
    planned = [parse_fault(spec) for spec in faults]
    if chaos and not (settings.resilience.enable_ft_package and settings.resilience.exit_signal_handler):
        raise BadInput(
            "--chaos hangs and signals replicas, so it needs resilience.enable_ft_package and exit_signal_handler"
        )
    planned += plan_chaos(chaos.seed, settings, chaos.every) if chaos else []
    for fault in planned:
        check_fault(fault, settings, spares)
    preflight_unless_away(settings)
    gpus = hardware.visible_gpus()
    if ft.enable and ft.process_group == "nccl" and not gpus:
        raise BadInput('fault_tolerance.process_group is "nccl", and this machine has no GPU. Use "gloo"')
    machine = hardware.Machine(gpus, hardware.usable_cores(), ranks)
    machine.require_room(replicas + spares)
    return LocalJob(settings, arguments, ranks, machine, planned, max_restarts, chaos, spares)
