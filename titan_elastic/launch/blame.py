"""Tells a fault of this host from a fault of the config.

A path that is missing looks the same whether it has a typo or this host lacks a mount. Bad input ends the whole job,
so it is the verdict only where nothing speaks for the config, and no scheduler could try another host.
"""

import contextlib
import errno
import os
import socket
from dataclasses import replace
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.locations import is_hub_name
from titan_elastic.config.schema import Settings
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Missing, is_absent, training_inputs
from titan_elastic.job.network import advertised_host
from titan_elastic.launch.lighthouse_status import hears_a_replica
from titan_elastic.protocol.exits import Exit, Stop, host_fault
from titan_elastic.storage.directory import noted_folder

SCHEDULED = "_TITAN_ELASTIC_SCHEDULED"
"""From `replica` and `slurm` to their ranks. `launch` and plain torchrun never count as scheduled."""
COUNTED = "_TITAN_ELASTIC_RANKS_COUNTED"
"""From `replica` to its ranks: their number is that of the GPUs which it found."""
_SCHEDULERS = ("SLURM_JOB_ID", "SLURM_PROCID", "KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX")
_OF_A_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.EPERM)
_ANSWER_SECONDS = 2.0


def note_scheduler() -> None:
    """Marks this process and its ranks as scheduled, if Slurm or Kubernetes has started it."""
    if any(os.environ.get(name) for name in _SCHEDULERS):
        os.environ[SCHEDULED] = "1"


def is_scheduled() -> bool:
    """Says whether a scheduler acts on the way in which this process ends."""
    return bool(os.environ.get(SCHEDULED))


def fault_here(trouble: str) -> Exit:
    return host_fault(f"Host {socket.gethostname()} cannot train: {trouble}")


def exit_for(error: BadInput, settings: Settings | None, *, has_joined: bool = False) -> Exit:
    """Gives the exit for refused input. After `has_joined`, the lighthouse's members may be this replica alone."""
    if _is_a_lack(error, settings):
        if isinstance(error, Missing) and error.surely:
            return fault_here(str(error))
        if environment.is_restart():
            return fault_here(f"{error}. An earlier start accepted these settings")
        if not has_joined and _others_run():
            return fault_here(f"{error}. Other replicas are running")
        if is_scheduled():
            return fault_here(f"{error}. If every host says so, correct the settings")
    return Exit(outcome="fatal", reason="bad_input", message=str(error))


def stop_if_the_hosts(error: BadInput, settings: Settings | None) -> None:
    """Raises Stop if the fault is this host's."""
    if (why := exit_for(error, settings)).reason == "host_fault":
        raise Stop(why) from None


def reconsider(why: Exit, settings: Settings) -> Exit:
    """Gives the exit of a start that failed. Under a scheduler, it blames the host where another host may do better."""
    if not is_scheduled():
        return why
    if why.reason == "data_unavailable" and _lacks_files(settings):
        return fault_here(why.message)
    if why.refused_for == "settings_or_ranks" and os.environ.get(COUNTED):
        return replace(why, outcome="failed")  # A host that has lost a GPU has fewer ranks, and may be either side.
    return why


def compare_ranks(why: Exit, counted: int) -> Exit:
    """Gives a host's exit, where its replica may have been refused for its ranks. The side with fewer is at fault.

    `counted` is what the replica would have if each of its hosts had found as many GPUs as this one.
    """
    if why.outcome != "failed" or why.peer_ranks in (0, counted):
        return why
    if counted < why.peer_ranks:
        return fault_here(f"Its GPUs make {counted} ranks, and a running replica has {why.peer_ranks}. {why.message}")
    return replace(why, refused_for="more_ranks")


def _failed_on_a_path(error: BaseException | None) -> bool:
    """Says whether an error, or a cause of it, is that of a file or an address which this host does not have."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, Missing | socket.gaierror):
            return True
        if isinstance(error, OSError) and error.errno in (*_OF_A_PATH, errno.EADDRNOTAVAIL):
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_a_lack(error: BadInput, settings: Settings | None) -> bool:
    return _failed_on_a_path(error) or bool(settings and (_lacks_interface(settings) or _lacks_files(settings)))


def _lacks_interface(settings: Settings) -> bool:
    try:
        advertised_host(settings.fault_tolerance, None)
    except BadInput:
        return True
    return False


def _lacks_files(settings: Settings) -> bool:
    """Says whether the data, the model or the first weights are absent. Storage that does not answer says nothing."""

    def look() -> bool:
        model, first = settings.model, settings.checkpoint.initial_load_path
        paths = [each.path for each in training_inputs(settings)]
        origins = (origin.place for origin in (model.shape_origin, model.tokenizer_origin) if origin)
        paths += [place for place in origins if not is_hub_name(place) or Path(place).is_dir()]
        paths += [first] if first and not noted_folder(RunFolder(settings).path) else []  # Unused after a save.
        return any(map(is_absent, paths))

    with contextlib.suppress(OSError):
        return in_background(look, "lacks").result(_ANSWER_SECONDS)
    return False


def _others_run() -> bool:
    """Says whether the lighthouse hears from a replica. One that does has passed its checks."""

    def ask() -> bool:
        address = environment.lighthouse_address()
        return bool(address and hears_a_replica(environment.locate(address), _ANSWER_SECONDS))

    with contextlib.suppress(OSError, BadInput):
        return in_background(ask, "lighthouse").result(_ANSWER_SECONDS)
    return False
