"""Checks a host before it joins the job: its storage, the way to its peers, and whatever the site's own hook checks.

What comes before torchrun needs no torch. Each rank checks its own device later, in `titan/devices.py`.
"""

import contextlib
import errno
import functools
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve
from titan_elastic.config.schema import Settings
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Missing
from titan_elastic.job.roster import Entry, readable_entries
from titan_elastic.job.signals import die_with_parent
from titan_elastic.launch import blame, hardware
from titan_elastic.launch.apart import attempt
from titan_elastic.launch.early_checks import preflight_unless_away
from titan_elastic.protocol.exits import Stop
from titan_elastic.storage.directory import checkpoint_location

CHECKED = "_TITAN_ELASTIC_HOST_CHECKED"
"""From `replica` to its ranks: the site's hook has run."""
_HOOK = "resilience.health_check_command"
_SHORTEST_SECONDS = 10.0
_OUTPUT_BYTES = 1000
_STORAGE_SECONDS = 2.0
_DIAL_SECONDS = 3.0
_MOST_DIALLED = 4


def check_seconds(settings: Settings) -> float:
    """Gives the deadline of the hook, and of a device's check. The replica's other ranks wait for twice as long."""
    return max(settings.comm.init_timeout_seconds / 2, _SHORTEST_SECONDS)


def check_host(given: Settings, ranks: int | None = None) -> None:
    """Runs every check that comes before torchrun. Raises BadInput, and Stop for a fault of this host.

    `given` is not resolved yet. `ranks` are the replica's, where they follow from the number of this host's GPUs.
    """
    settings = resolve(given, None, warn=lambda _: None)
    try:
        preflight_unless_away(settings)
        if ranks and not hardware.cpu_was_asked(scheduled=blame.is_scheduled()):
            os.environ[blame.COUNTED] = "1"
            _check_ranks(given, ranks)
        check_storage(settings)
        check_peers(settings)
        run_hook(settings)
    except BadInput as error:
        blame.stop_if_the_hosts(error, settings)
        raise
    os.environ[CHECKED] = "1"


def _check_ranks(settings: Settings, ranks: int) -> None:
    try:
        resolve(settings, ranks, warn=lambda _: None)
    except BadInput as error:
        raise Missing(f"{error}. The ranks follow from this host's {len(hardware.visible_gpus())} GPUs") from None


def unused_gpu() -> str | None:
    """Describes a GPU that this host has. It is for a process whose torch has found none."""
    from titan_elastic.titan.devices import why_no_gpu

    if not (sign := hardware.signs_of_a_gpu()):
        return None
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if mask is None else f" with CUDA_VISIBLE_DEVICES={mask!r}"
    return (
        f"There is a GPU ({sign}), and {why_no_gpu()}{hidden}. Check the driver, the build of torch, and that the job "
        "was given the GPU. To train on the CPU, set CUDA_VISIBLE_DEVICES=-1"
    )


def check_storage(settings: Settings) -> None:
    """Writes a file where the run writes, and reads it back. Raises Missing. An outage is left for the ranks."""
    places = {"job.dump_folder": str(RunFolder(settings).path)}
    places |= {"checkpoint.folder": checkpoint_location(settings)} if settings.checkpoint.enable else {}

    def try_all() -> list[str]:
        troubles = {key: _try_to_write(Path(place)) for key, place in places.items() if "://" not in place}
        return [f"{key} is {places[key]}, and {trouble}" for key, trouble in troubles.items() if trouble]

    deadline = time.monotonic() + _STORAGE_SECONDS
    with contextlib.suppress(OSError):
        if troubles := attempt(try_all, lambda: time.monotonic() > deadline):
            raise Missing(troubles[0])


def _try_to_write(folder: Path) -> str | None:
    existing, content = next(path for path in (folder, *folder.parents) if path.exists()), os.urandom(4096)
    try:
        with tempfile.NamedTemporaryFile(dir=existing, prefix=".health-") as file:
            file.write(content)
            file.flush()
            back = Path(file.name).read_bytes()
    except OSError as error:
        refused = error.errno in (errno.EACCES, errno.EPERM)
        return f"no file can be written in {existing}: {error.strerror}" if refused else None
    # A short read is an outage.
    return None if content.startswith(back) else f"a file in {existing} gives other bytes than were written"


def check_peers(settings: Settings) -> int:
    """Dials the replicas in the roster, and gives the number of hosts that answer.

    Raises Stop if none does, although at least two of them commit steps meanwhile. With one, either end may be at
    fault, and one that commits nothing may be dead.
    """
    before = _furthest_peers(settings)
    began = time.monotonic()
    troubles = _dial(before, _DIAL_SECONDS)
    if len(troubles) == len(before) >= 2:
        time.sleep(max(began + _DIAL_SECONDS - time.monotonic(), 0))
        now = _furthest_peers(settings)
        live = {host: now[host] for host, entry in before.items() if host in now and now[host].step > entry.step}
        if len(live) >= 2 and len(troubles := _dial(live, _DIAL_SECONDS)) == len(live):
            raise Stop(blame.fault_here(f"It reaches none of the replicas that train: {'; '.join(troubles)}"))
    return len(before) - len(troubles)


def _furthest_peers(settings: Settings) -> dict[str, Entry]:
    """Gives one entry for each of a few hosts, or none where the roster cannot be read soon."""
    read = functools.partial(readable_entries, RunFolder(settings).path)
    hosts: dict[str, Entry] = {}
    deadline = time.monotonic() + _STORAGE_SECONDS
    with contextlib.suppress(OSError, ValueError):
        entries = attempt(read, lambda: time.monotonic() > deadline) if settings.fault_tolerance.enable else []
        for entry in sorted(entries, key=lambda entry: (-entry.era, -entry.step)):
            if entry.replica != settings.fault_tolerance.replica_id and len(hosts) < _MOST_DIALLED:
                hosts.setdefault(environment.split_address(entry.door)[0], entry)
    return hosts


def _dial(peers: dict[str, Entry], seconds: float) -> list[str]:
    """Describes the dials that did not get through. A host that refuses one has been reached."""

    def trouble(entry: Entry) -> str | None:
        try:
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection(environment.split_address(entry.door), seconds).close()
        except OSError as error:
            return f"replica {entry.replica} at {entry.door} ({brief(error)})"
        return None

    dials = [in_background(functools.partial(trouble, entry), "dial") for entry in peers.values()]
    return [found for dial in dials if (found := dial.result())]


def run_hook(settings: Settings) -> None:
    """Runs the site's own check, if there is one. Raises Missing if it cannot be started, and Stop if it fails."""
    if not (command := settings.resilience.health_check_command):
        return
    seconds = check_seconds(settings)
    # A file and not a pipe, which whatever the hook leaves running would hold open.
    with tempfile.TemporaryFile() as output:
        try:
            hook = subprocess.Popen(
                shlex.split(command),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=functools.partial(die_with_parent, os.getpid(), signal.SIGKILL),
            )
        except OSError as error:
            raise Missing(f"{_HOOK} is {command!r}, which cannot be run: {error.strerror}") from None
        try:
            if not (code := hook.wait(seconds)):
                return
            how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
        except subprocess.TimeoutExpired:
            os.killpg(hook.pid, signal.SIGKILL)
            in_background(hook.wait, "reaper")  # One that is stuck in a driver may never end.
            how = f"did not end within {seconds:g} s, half of comm.init_timeout_seconds"
        output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_BYTES, 0))
        said = " ".join(output.read(_OUTPUT_BYTES).decode(errors="replace").split())
    raise Stop(blame.fault_here(f"{_HOOK} ({command}) {how}" + (f": {said}" if said else "")))
