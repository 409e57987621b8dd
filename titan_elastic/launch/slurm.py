"""`titan-elastic slurm`: the body of a batch script. It runs the replicas, and requeues the job if that helps.

Other processes read and write the run folder for it, so it passes signals on and requeues while that is away.
"""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve
from titan_elastic.history import events
from titan_elastic.history.reader import HistoryTail, segments
from titan_elastic.job.folder import RunFolder, write_whole
from titan_elastic.job.network import advertised_host
from titan_elastic.job.stops import allocation_start
from titan_elastic.launch.apart import Apart, attempt
from titan_elastic.launch.early_checks import STOPPED_EARLY, preflight_unless_away, wait_for_settings
from titan_elastic.launch.host import Result, Shape
from titan_elastic.launch.lighthouse_failover import LighthouseFailover
from titan_elastic.launch.settings import read_settings
from titan_elastic.protocol.exits import Exit, Stop, shutdown_timeout
from titan_elastic.protocol.requeues import Code, Record, code_of, exit_of, gravest

_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 2.0
_CULPRITS = (events.RANK_FAILED, events.RANK_HUNG, events.RANK_SUSPECT)


def _ask(*command: str) -> str:
    """Runs a Slurm command with SIGTERM blocked, and gives its output.

    A requeue signals every process of the job, and this one must get to its end.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.strip()
    except (OSError, subprocess.SubprocessError) as error:
        _say(f"`{' '.join(command)}` failed: {getattr(error, 'stderr', None) or error}")
        return ""
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _say(text: str) -> None:
    print(f"[slurm] {text}", flush=True)


def _task_hosts() -> list[str]:
    """Gives the node of each task. SLURM_TASKS_PER_NODE is like `2(x3),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    nodes = _ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    return [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]


def _read_results(folder: Path) -> list[Result]:
    """Gives the results of the tasks that have ended, in the order in which they did."""
    paths = sorted(folder.glob("task-*"), key=lambda path: path.stat().st_mtime)
    return [Result.model_validate_json(path.read_text()) for path in paths]


def _follow_results(folder: Path) -> Iterator[list[Result]]:
    with contextlib.suppress(OSError):
        for earlier in set(folder.parent.iterdir()) - {folder}:
            shutil.rmtree(earlier, ignore_errors=True)
    known: list[Result] = []
    while True:
        with contextlib.suppress(OSError, ValueError):
            if len(results := _read_results(folder)) > len(known):
                yield (known := results)
        time.sleep(_POLL_SECONDS)


class BatchJob:
    def __init__(self, arguments: Sequence[str], shape: Shape, max_requeues: int) -> None:
        if "SLURM_JOB_ID" not in os.environ or not shutil.which("srun"):
            raise BadInput(
                "`titan-elastic slurm` is the body of a batch script. Submit one of deploy/slurm/ with sbatch"
            )
        self._signals: list[int] = []
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._name = os.environ["SLURM_JOB_ID"]
        if "SLURM_ARRAY_TASK_ID" in os.environ:  # An array's last task has the id of the whole array.
            self._name = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        self._arguments, self._shape, self._max_requeues = arguments, shape, max_requeues
        self._hosts = _task_hosts()
        self._requeues = int(environment.number("SLURM_RESTART_COUNT") or 0)

    def run(self, lighthouse_port: int) -> Code:
        """Runs the job, requeues it if that helps, and gives the exit code. Raises BadInput."""
        spool.route_output()
        try:
            self._prepare(lighthouse_port)
            why, record = self._run_attempt()
        except Stop as stop:
            why, record = stop.why, Record()
        _say(f"Outcome: {why.outcome} ({why.message or why.reason})")
        if (code := code_of(why)) not in (Code.FINISHED, Code.FATAL):
            self._requeue(record)
        return code

    def _prepare(self, lighthouse_port: int) -> None:
        """Reads and checks the settings. Raises BadInput, and Stop."""
        read = functools.partial(wait_for_settings, lambda: read_settings(self._arguments), lambda: self._signals)
        self._place_replicas(read().fault_tolerance.group_size)
        settings = resolve(read(), None, warn=lambda _: None)  # Again, since placing them sets the group size.
        preflight_unless_away(settings)
        ft, self._folder = settings.fault_tolerance, RunFolder(settings)
        if not ft.enable and ft.group_size > 1:
            raise BadInput(f"This job has {ft.group_size} replicas, so it needs fault_tolerance.enable = true")
        if not (settings.checkpoint.enable and settings.resilience.exit_signal_handler):
            raise BadInput("A requeue needs a save. Set checkpoint.enable and resilience.exit_signal_handler to true")
        self._grace = settings.resilience.shutdown_timeout_seconds or shutdown_timeout(None)
        self._home = self._folder.path / "job" / "slurm" / self._name
        self._lighthouse = None
        if ft.enable and not environment.lighthouse_address():
            assert ft.heartbeat_timeout_ms
            host = advertised_host(ft, None) if ft.advertise_address or ft.advertise_interface else None
            self._lighthouse = LighthouseFailover(self._folder, host, lighthouse_port, ft.heartbeat_timeout_ms)
            os.environ[environment.LIGHTHOUSE] = f"{environment.FILE}{self._lighthouse.path}"

    def _run_attempt(self) -> tuple[Exit, Record]:
        began, earlier = time.time(), []
        with contextlib.suppress(OSError):
            earlier = attempt(lambda: list(segments(self._folder.path)))
        if self._signals:  # Tasks that Slurm has not started yet would miss the signal.
            raise Stop(STOPPED_EARLY)
        try:
            results, status = self._run_tasks()
        finally:
            if self._lighthouse:
                self._lighthouse.close()
        lost = Exit(outcome="interrupted" if self._signals else "failed", reason="killed", message="No task reported")
        # srun exits with the highest of its tasks' codes, which does not need the run folder.
        why = gravest([*(result.why for result in results), *filter(None, [exit_of(status)])] or [lost])
        if code_of(why) not in (Code.FINISHED, Code.FATAL):
            try:
                return why, attempt(lambda: self._update_record(why, results, earlier, began))
            except OSError as error:
                _say(f"This attempt is not recorded in {self._home}: {error}")
        return why, Record()

    def _requeue(self, record: Record) -> None:
        if self._is_ending():
            _say("Slurm is already ending this job, and requeues it itself if it was preempted")
        elif objection := record.objection(self._requeues, self._max_requeues):
            _say(f"The job is not requeued: {objection}")
        else:
            _say("Requeueing")
            spool.flush(_LAST_WORDS_SECONDS)  # Slurm then ends the writer too.
            _ask("scontrol", "requeue", self._name)
            self._exclude(record.bad_hosts)

    def _place_replicas(self, group_size: int) -> None:
        """Works out which of the job's replicas this batch script runs.

        An array's tasks each hold the same number of replicas. It may be a part of the group, submitted again.
        """
        replicas, odd = divmod(len(self._hosts), self._shape.hosts_per_replica)
        if odd or not replicas:
            raise BadInput(f"The job has {len(self._hosts)} tasks, which --hosts-per-replica does not divide")
        task, first, gap, tasks = (
            int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", default))
            for name, default in (("ID", 0), ("MIN", 0), ("STEP", 1), ("COUNT", 1))
        )
        if "SLURM_ARRAY_TASK_ID" in os.environ and group_size > tasks * replicas:
            first, gap, tasks = 0, 1, group_size // replicas
        elif tasks == 1 and task and not group_size:
            raise BadInput(f"To submit task {task} of an array again, also pass --fault_tolerance.group_size")
        if (task - first) // gap >= tasks:
            raise BadInput("The array's indexes must be a range within the group, such as --array=0-3")
        self._replicas = range((task - first) // gap * replicas, ((task - first) // gap + 1) * replicas)
        os.environ[environment.REPLICA_ID] = str(self._replicas[0])
        os.environ[environment.GROUP_SIZE] = str(tasks * replicas)
        os.environ[environment.START_TIME] = str(allocation_start())

    def _run_tasks(self) -> tuple[list[Result], int]:
        """Runs the tasks. Gives their results in the order in which they ended, and srun's exit code.

        When one does, the others save and stop: a requeue takes them all.
        """
        folder, shape = self._home / "results" / uuid.uuid4().hex[:12], self._shape
        command = ["srun", "--distribution=block", "--kill-on-bad-exit=0", "--wait=0", "--label", "--export=ALL"]
        command += [f"--cpus-per-task={cpus}"] if (cpus := os.environ.get("SLURM_CPUS_PER_TASK")) else []
        command += [sys.executable, "-m", "titan_elastic.cli", "replica", f"--hosts={','.join(self._hosts)}"]
        command += [f"--hosts-per-replica={shape.hosts_per_replica}", f"--master-port={shape.master_port}"]
        command += [f"--nproc-per-host={shape.ranks_per_host}"] if shape.ranks_per_host else []
        command += [*self._arguments, f"--resilience.shutdown_timeout_seconds={self._grace}"]
        command += ["--resilience.auto_continue_train"] * bool(self._requeues)
        results: list[Result] = []
        with contextlib.closing(Apart(functools.partial(_follow_results, folder))) as reader:
            step = subprocess.Popen(command, env=os.environ | {environment.RESULTS: str(folder)})
            stop_at = None
            while step.poll() is None:
                if self._lighthouse:
                    self._lighthouse.tend()
                (results,) = reader.take() or [results]
                if stop_at is None and (self._signals or any(result.why.outcome != "finished" for result in results)):
                    stop_at = time.monotonic()
                    # On SIGTERM, Slurm has signalled the tasks too.
                    if signal.SIGTERM not in self._signals or not self._is_ending():
                        _ask("scancel", "--signal=TERM", self._name)
                if stop_at and time.monotonic() > stop_at + self._grace + 10:
                    step.terminate()
                time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):
            results = max(results, attempt(functools.partial(_read_results, folder)), key=len)
        return results, step.returncode

    def _is_ending(self) -> bool:
        return _ask("squeue", "--noheader", f"--jobs={self._name}", "--format=%T") not in ("RUNNING", "")

    def _update_record(self, why: Exit, results: list[Result], earlier: list[str], began: float) -> Record:
        """Notes this attempt. Raises OSError where the history cannot say whether it made progress."""
        path, record = self._home / "record.json", Record()
        with contextlib.suppress(FileNotFoundError, ValueError):
            record = Record.model_validate_json(path.read_text())
        tail = HistoryTail(self._folder.path, without=earlier, thin=lambda _: True)
        own = [e for e in tail.poll() if e.get("replica") in self._replicas and (earlier or e["time"] >= began)]
        if tail.problems:
            raise OSError(tail.problems[0])
        # All hosts of a replica fail together. Its supervisors have said on which it began.
        failed = [result for result in results if result.why == why]
        culprits = [
            e.get("host") for e in own if e["event"] in _CULPRITS and failed and e["replica"] == failed[0].replica
        ]
        blamed = [result for result in failed if [result.hostname] == culprits[-1:]] or failed
        progressed = any(event["event"] == events.STEP_COMMITTED for event in own)
        record.note(why, progressed=progressed, hosts=self._hosts, blamed=blamed[0].node if blamed else None)
        with contextlib.suppress(OSError):
            write_whole(path, record.model_dump_json())
        return record

    def _exclude(self, hosts: list[str]) -> None:
        """Keeps the job off these hosts.

        Slurm takes this only for a job that is pending, so it comes after the requeue.
        """
        if not hosts:
            return
        already = _ask("squeue", "--noheader", f"--jobs={self._name}", "--format=%x")
        excluded = {*hosts, *(_ask("scontrol", "show", "hostnames", already).split() if already else ())}
        partition = _ask(
            "sinfo", "--noheader", "--Node", f"--partition={os.environ['SLURM_JOB_PARTITION']}", "--format=%N"
        )
        if len(set(partition.split()) - excluded) < len(set(self._hosts)):
            _say(f"{', '.join(hosts)} keeps failing, and the partition has too few other nodes to exclude it")
            return
        _say(f"Excluding {', '.join(hosts)}, which keeps failing")
        _ask("scontrol", "update", f"JobId={self._name}", f"ExcNodeList={','.join(sorted(excluded))}")
