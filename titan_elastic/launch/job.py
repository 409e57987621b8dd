"""What `titan-elastic launch` was asked for, checked before anything starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve
from titan_elastic.config.schema import Settings
from titan_elastic.launch import hardware
from titan_elastic.launch.preflight import preflight
from titan_elastic.launch.settings import read_settings
from titan_elastic.policy.faults import Fault, check_fault, parse_fault

_LOCAL_HEARTBEAT_TIMEOUT_MS = 400


@dataclass(frozen=True)
class LocalJob:
    settings: Settings
    arguments: list[str]
    """For every replica's `titan_elastic.train`."""
    ranks: int
    hardware: list[dict[str, str]]
    """One environment for each replica."""
    faults: list[Fault]
    max_restarts: int


def plan_job(arguments: Sequence[str], replicas: int, ranks: int, faults: Sequence[str], max_restarts: int) -> LocalJob:
    ft = read_settings(arguments).fault_tolerance
    if not ft.enable and replicas > 1:
        raise BadInput(f"--replicas {replicas} needs fault_tolerance.enable = true, or the replicas would train apart")
    if ft.enable and ft.group_size not in (0, replicas):
        raise BadInput(f"--replicas is {replicas}, and fault_tolerance.group_size is {ft.group_size}. Set one of them")
    if ft.replica_id:
        raise BadInput("The launcher gives each replica its id. Leave fault_tolerance.replica_id out")
    arguments = [*arguments, f"--fault_tolerance.group_size={replicas}"]
    if ft.heartbeat_timeout_ms is None:
        arguments.append(f"--fault_tolerance.heartbeat_timeout_ms={_LOCAL_HEARTBEAT_TIMEOUT_MS}")
    settings = resolve(read_settings(arguments), ranks, warn=lambda _: None)  # The replicas give the warnings.
    planned = [parse_fault(spec) for spec in faults]
    for fault in planned:
        check_fault(fault, settings)
    preflight(settings)
    gpus = hardware.visible_gpus()
    if ft.enable and ft.process_group == "nccl" and not gpus:
        raise BadInput('fault_tolerance.process_group is "nccl", and this machine has no GPU. Use "gloo"')
    parts = hardware.divide(gpus, hardware.usable_cores(), replicas, ranks)
    return LocalJob(settings, arguments, ranks, parts, planned, max_restarts)
