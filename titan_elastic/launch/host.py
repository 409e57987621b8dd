"""`titan-elastic replica`: one host's part of a replica, with an exit code that tells a scheduler what to do."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve, with_lighthouse
from titan_elastic.config.schema import Settings
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.outcome import take_report
from titan_elastic.job.signals import die_with_parent, exit_signals
from titan_elastic.job.stops import allocation_start
from titan_elastic.launch import blame, hardware
from titan_elastic.launch.apart import attempt
from titan_elastic.launch.child import torchrun
from titan_elastic.launch.early_checks import settings_unless_stuck, unless_stuck
from titan_elastic.launch.health import check_host
from titan_elastic.launch.kubernetes.termination import write_termination
from titan_elastic.launch.last_writes import wait_for_last_writes
from titan_elastic.launch.placement import take_placement
from titan_elastic.launch.sizing import AS_A_SPARE, as_sent_away, check_spares, members_among, stored_resize
from titan_elastic.launch.task_results import ResultSender
from titan_elastic.protocol.exits import TORCHRUN_GRACE_SECONDS, Exit, Stop
from titan_elastic.protocol.requeues import Code, code_of
from titan_elastic.protocol.shares import Size
from titan_elastic.spool.unwritten import Unwritten

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
"""Slurm warns of the time limit with SIGUSR1, and srun passes that one on to its tasks."""
_LAST_WRITES_SECONDS = 30.0
"""The wait for the run folder after a signal. A batch script still has to requeue the job before its time limit."""


@dataclass(frozen=True)
class Shape:
    hosts_per_replica: int
    ranks_per_host: int | None
    """The ranks on each host. None: one for each GPU."""
    master_port: int
    spares: int = 0
    """How many replicas the job has beyond its size."""

    @functools.cached_property
    def local_ranks(self) -> int:
        return self.ranks_per_host or len(hardware.visible_gpus()) or 1


def run_host(arguments: Sequence[str], shape: Shape, hosts: str | None) -> Code:
    """Runs this host's ranks of a replica, and gives the exit code.

    `hosts` names the host of each index: a list, or a pattern with `{}`.
    """
    batch_script = ResultSender()
    spool.route_output()  # torchrun logs a signal before it passes it on.
    signals: list[int] = []
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, lambda number, _: signals.append(number))
    blame.note_scheduler()
    placement = take_placement()
    shape = replace(shape, ranks_per_host=shape.ranks_per_host or placement.ranks_per_host)
    index = placement.index or 0
    place = index % shape.hosts_per_replica
    replica = int(environment.number(environment.REPLICA_ID) or 0) + index // shape.hosts_per_replica
    if placement.index is not None:
        os.environ[environment.REPLICA_ID] = str(replica)
    counted = None
    try:
        settings = settings_unless_stuck(arguments, lambda: signals)
        if not settings.fault_tolerance.group_size and (size := placement.group_size(shape.hosts_per_replica)):
            os.environ[environment.GROUP_SIZE] = str(members_among(size, shape.spares))
            settings = settings_unless_stuck(arguments, lambda: signals)
        check_spares(shape.spares, settings)
        settings = with_lighthouse(settings, environment.lighthouse_address())
        replica = settings.fault_tolerance.replica_id
        counted = None if shape.ranks_per_host else shape.hosts_per_replica * shape.local_ranks
        unless_stuck(functools.partial(check_host, settings, counted), settings, lambda: signals)
        settings = resolve(settings, shape.hosts_per_replica * shape.local_ranks, warn=lambda _: None)
        is_spare = settings.fault_tolerance.spare
        if shape.spares:  # One that is taken for a spare in error still trains where there is room.
            resized = _read_resize(settings, signals)
            is_spare = replica >= (resized.most if resized else settings.fault_tolerance.group_size)
            arguments = [*arguments, *[AS_A_SPARE] * is_spare]
        where = []
        if shape.hosts_per_replica > 1:
            where = [f"--nnodes={shape.hosts_per_replica}", f"--node-rank={place}"]
            first = placement.host_name(index - place, hosts)
            where += [f"--master-addr={first}", f"--master-port={shape.master_port + replica}"]
        why = _run(settings, where, shape.local_ranks, arguments, signals)
        why = blame.compare_ranks(why, counted) if counted else why
        if why.reason == "refused" and not is_spare:
            why = as_sent_away(why, replica, _read_resize(settings, signals))
        if why.reason == "evicted" and _has_finished(settings, signals):  # A successor would have nothing to do.
            message = f"The run has finished without replica {replica}, which was evicted: {why.message}"
            why = Exit(outcome="finished", reason="finished", message=message)
            print(message)
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        why = Exit(outcome="fatal", reason="bad_input", message=str(error))
    except Stop as stop:
        print(f"error: {stop}", file=sys.stderr)
        why = stop.why
    for stop_signal in _STOP_SIGNALS:  # Python drops its handlers as it exits, and one more would change the code.
        signal.signal(stop_signal, signal.SIG_IGN)
    write_termination(why)
    batch_script.tell(why, replica, counted)
    return code_of(why)


def _read_resize(settings: Settings, signals: list[int]) -> Size | None:
    """Gives None also while the run folder is away."""
    with contextlib.suppress(OSError):
        return attempt(lambda: stored_resize(settings), lambda: signals)
    return None


def _has_finished(settings: Settings, signals: list[int]) -> bool:
    """Gives False also while the run folder is away."""
    with contextlib.suppress(OSError):
        return attempt(RunFolder(settings).finished_at, lambda: signals) is not None
    return False


def _stop_by_sigterm_alone(stop_signals: set[signal.Signals], parent: int) -> None:
    """Prepares the process that becomes torchrun.

    The other stop signals would kill it or its ranks, if a scheduler sent them to every process. So these ignore
    them, and get a SIGTERM from the parent instead, as they do if the parent is killed.
    """
    for number in {*stop_signals, signal.SIGHUP}:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    die_with_parent(parent, signal.SIGTERM)


def _run(settings: Settings, where: list[str], ranks: int, arguments: Sequence[str], signals: list[int]) -> Exit:
    grace = settings.resilience.shutdown_timeout_seconds or TORCHRUN_GRACE_SECONDS
    stop_signals = {*_STOP_SIGNALS, *exit_signals(settings.resilience)}
    for number in stop_signals:
        signal.signal(number, lambda number, _: signals.append(number))
    unwritten = Unwritten()
    with tempfile.TemporaryDirectory(prefix="titan-elastic-", ignore_cleanup_errors=True) as folder:
        environ = os.environ | {environment.LAUNCH_FOLDER: folder, environment.START_TIME: str(allocation_start())}
        environ |= unwritten.environ
        prepare = functools.partial(_stop_by_sigterm_alone, stop_signals, os.getpid())
        process = subprocess.Popen([*torchrun(ranks, grace, where), *arguments], env=environ, preexec_fn=prepare)
        while process.poll() is None:
            if signals:
                process.terminate()
            try:
                process.wait(0.1)
            except subprocess.TimeoutExpired:
                continue
        report = take_report(Path(folder), settings.fault_tolerance.replica_id)
    signalled = bool(signals)
    wait_for_last_writes(unwritten, lambda: signals, _LAST_WRITES_SECONDS)
    # torchrun signals the ranks that outlive a killed one.
    if report and (signalled or report.why.reason != "signal" or process.returncode == 0):
        return report.why
    if signalled:
        return Exit(outcome="interrupted", reason="signal", message="It was stopped before it could report")
    return Exit(outcome="failed", reason="killed", message=f"It died, and torchrun exited with {process.returncode}")
