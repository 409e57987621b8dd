"""`titan-elastic slurm`: the body of a batch script. It runs the replicas, and requeues the job if that helps.

Other processes read and write the run folder for it, so it passes signals on and requeues while that is away.
"""

import contextlib
import functools
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.reader import HistoryTail, segments
from titan_elastic.job.folder import RunFolder, write_whole
from titan_elastic.job.network import advertised_host
from titan_elastic.job.signals import exit_signals
from titan_elastic.job.stops import allocation_start
from titan_elastic.launch import blame
from titan_elastic.launch.apart import attempt
from titan_elastic.launch.early_checks import STOPPED_EARLY, preflight_unless_away, settings_unless_stuck, unless_stuck
from titan_elastic.launch.host import Shape
from titan_elastic.launch.lighthouse_failover import LighthouseFailover
from titan_elastic.launch.sizing import check_spares, members_among
from titan_elastic.launch.slurm_deputy import deputies
from titan_elastic.launch.slurm_job import SlurmJob, own_job_name, say
from titan_elastic.launch.slurm_steps import Step, StepEnd, Steps
from titan_elastic.protocol.exits import Exit, Stop, host_fault, shutdown_timeout
from titan_elastic.protocol.requeues import (
    Code,
    Record,
    code_of,
    deserves_another_node,
    gravest,
    is_for_more_ranks,
    short_of_gpus,
    split_by_node,
)

_LAST_WORDS_SECONDS = 2.0
_REQUEUE_ATTEMPTS = 3
"""A busy controller lets a request time out."""
_CULPRITS = (events.RANK_FAILED, events.RANK_HUNG, events.RANK_SUSPECT)


class BatchJob:
    def __init__(self, arguments: Sequence[str], shape: Shape, max_requeues: int, first: int | None = None) -> None:
        """`first` is the id of the first replica, in a job or an array that adds to a running one."""
        if "SLURM_JOB_ID" not in os.environ or not shutil.which("srun"):
            raise BadInput(
                "`titan-elastic slurm` is the body of a batch script. Submit one of deploy/slurm/ with sbatch"
            )
        self._signals: list[int] = []
        self._signals_heeded = 0
        self._requeued = False
        self._stop_on([signal.SIGTERM, signal.SIGUSR1])
        self._job = SlurmJob(own_job_name())
        self._has_started = self._job.has_started_before()
        """Until replicas have started, any checkpoint is another run's."""
        self._arguments = [*arguments, *["--resilience.auto_continue_train"] * self._has_started]
        self._shape, self._max_requeues, self._first = shape, max_requeues, first
        self._node = os.environ.get("SLURMD_NODENAME")
        """The node of this script. None under salloc."""
        self._own_fault: Exit | None = None
        self._hosts = self._job.task_nodes

    def run(self, lighthouse_port: int) -> Code:
        """Runs the job, requeues it if that helps, and gives the exit code. Raises BadInput."""
        spool.route_output()
        blame.note_scheduler()
        try:
            self._prepare(lighthouse_port)
            why, record = self._run_attempt()
        except Stop as stop:
            why = stop.why
            self._own_fault = why if why.reason == "host_fault" else None
            record = self._record_without_folder(self._faulty_nodes([]))
            if not self._has_started:
                self._job.note_no_start(self._faulty_nodes([]))
        say(f"Outcome: {why.outcome} ({why.message or why.reason})")
        if (code := code_of(why)) not in (Code.FINISHED, Code.FATAL) and (self._requeued or self._requeue(record)):
            if self._has_started:
                self._job.readmit_suspects()
            self._job.exclude(record.bad_hosts)
        return code

    def _stop_on(self, signals: Iterable[signal.Signals]) -> None:
        for number in signals:
            signal.signal(number, lambda number, _: self._signals.append(number))

    def _prepare(self, lighthouse_port: int) -> None:
        """Reads and checks the settings. Raises BadInput, and Stop."""
        read = functools.partial(settings_unless_stuck, self._arguments, lambda: self._signals)
        self._place_replicas(read().fault_tolerance.group_size)
        settings = resolve(read(), None, warn=lambda _: None)  # Again, since placing them sets the group size.
        self._stop_on(exit_signals(settings.resilience))
        unless_stuck(lambda: preflight_unless_away(settings), settings, lambda: self._signals)
        ft, self._folder = settings.fault_tolerance, RunFolder(settings)
        if not ft.enable and ft.group_size > 1:
            raise BadInput(f"This job has {ft.group_size} replicas, so it needs fault_tolerance.enable = true")
        check_spares(self._shape.spares, settings)
        if not (settings.checkpoint.enable and settings.resilience.exit_signal_handler):
            raise BadInput("A requeue needs a save. Set checkpoint.enable and resilience.exit_signal_handler to true")
        self._grace = settings.resilience.shutdown_timeout_seconds or shutdown_timeout(None)
        in_all = max(ft.group_size + self._shape.spares, self._replicas.stop)
        self._fewest = ft.min_replica_size - (in_all - len(self._replicas))  # Other jobs run the rest.
        self._home = self._folder.path / "job" / "slurm" / self._job.name
        self._lighthouse = None
        if ft.enable and not environment.lighthouse_address():
            self._lighthouse = self._plan_lighthouse(settings, lighthouse_port)
            os.environ[environment.LIGHTHOUSE] = f"{environment.FILE}{self._lighthouse.path}"

    def _plan_lighthouse(self, settings: Settings, port: int) -> LighthouseFailover:
        """Raises Stop if this node lacks the network interface."""
        ft = settings.fault_tolerance
        assert ft.heartbeat_timeout_ms
        try:
            host = advertised_host(ft, None) if ft.advertise_address or ft.advertise_interface else None
        except BadInput as error:
            blame.stop_if_the_hosts(error, settings)
            raise
        return LighthouseFailover(self._folder, host, port, ft.heartbeat_timeout_ms)

    def _tend(self) -> None:
        """At the time limit, Slurm kills this script after its `KillWait`, so the requeue cannot wait for the steps."""
        if len(self._signals) > self._signals_heeded and not self._requeued:
            self._signals_heeded = len(self._signals)
            if self._job.has_timed_out():
                self._requeue(Record())
        self._tend_lighthouse()

    def _tend_lighthouse(self) -> None:
        """If this node cannot host it when its turn comes, the replicas save, and the job moves to another."""
        try:
            if self._lighthouse and not self._own_fault:
                self._lighthouse.tend()
        except BadInput as error:
            self._own_fault = blame.fault_here(str(error))

    def _run_attempt(self) -> tuple[Exit, Record]:
        began, earlier = time.time(), []
        with contextlib.suppress(OSError):
            earlier = attempt(lambda: list(segments(self._folder.path)))
        if self._signals:  # Tasks that Slurm has not started yet would miss the signal.
            raise Stop(STOPPED_EARLY)
        steps, self._has_started = self._plan_steps(), True
        try:
            with deputies(self._job):
                steps.run(lambda: self._signals or self._own_fault, self._tend)
        finally:
            if self._lighthouse:
                self._lighthouse.close()
        for replica, message in steps.evictions.items():
            say(f"This attempt ended without replica {replica}, which was evicted: {message}")
        why = gravest([*filter(None, [self._own_fault]), *(end.why for end in steps.last)])
        if why.reason == "repeated_failure" and self._tries_another_node(why, steps.last):
            why = replace(why, outcome="failed")
        if code_of(why) in (Code.FINISHED, Code.FATAL):
            return why, Record()
        try:
            return why, attempt(lambda: self._update_record(why, steps, earlier, began))
        except OSError as error:
            say(f"This attempt is not recorded in {self._home}: {error}")
        evicted = [node for end in steps.ends if end.why.reason == "evicted" and (node := _culprit(end, []))]
        return why, self._record_without_folder([*self._faulty_nodes(steps.ends), *evicted])

    def _tries_another_node(self, why: Exit, ends: list[StepEnd]) -> bool:
        """Says whether a repeated failure gets a requeue. A GPU that is full or faulty fails alike each time too.

        Without the note, the next attempt could not tell that the failure has come back.
        """
        return (
            self._job.requeues < self._max_requeues
            and deserves_another_node([end.why for end in ends], self._job.repeated_at())
            and self._job.note_repeated(why.failed_step)
        )

    def _faulty_nodes(self, ends: list[StepEnd]) -> list[str]:
        """Gives the nodes that have found a fault of their own, or have kept others out with too few GPUs."""
        results = [result for end in ends for result in end.results]
        nodes = [result.node for result in results if result.why.reason == "host_fault"]
        if any(is_for_more_ranks(result.why) or result.why.peer_ranks for result in results):
            nodes += short_of_gpus({result.node: result.counted for result in results if result.counted})
        return [*nodes, self._node] if self._own_fault and self._node else nodes

    def _record_without_folder(self, faulty_nodes: list[str]) -> Record:
        """Gives the record of an attempt that could not use the run folder.

        If that was for a fault of its nodes, the count of such attempts is kept in the job's comment. A run folder
        that no node can write would otherwise have one node after another excluded.
        """
        record = Record()
        if faulty_nodes:
            record.failures_in_a_row = self._job.count_failure_in_comment()
            for node in faulty_nodes:
                record.blame(node, host_fault(""))
        return record

    def _requeue(self, record: Record) -> bool:
        """Says whether Slurm has taken a request to requeue the job."""
        for _ in range(_REQUEUE_ATTEMPTS):
            if self._job.is_ended_by_slurm():
                say("Slurm is already ending this job, and requeues it itself if it was preempted")
                return False
            if objection := record.objection(self._job.requeues, self._max_requeues):
                say(f"The job is not requeued: {objection}")
                return False
            say("Requeueing")
            spool.flush(_LAST_WORDS_SECONDS)  # Slurm then ends the writer too.
            if self._job.requeue():
                self._requeued = True
                return True
        say("The job is not requeued: Slurm does not take the request")
        return False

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
        spares = self._shape.spares
        if self._first is not None:
            if not group_size:
                raise BadInput("--first-replica needs fault_tolerance.group_size, as the running job was started with")
        elif "SLURM_ARRAY_TASK_ID" in os.environ and group_size and group_size + spares > tasks * replicas:
            if spares and tasks * replicas >= group_size:
                say(f"This array lacks some of the {group_size} members and {spares} spares. Submit the rest too")
            first, gap, tasks = 0, 1, (group_size + spares) // replicas
        elif tasks == 1 and task and not group_size:
            raise BadInput(f"To submit task {task} of an array again, also pass --fault_tolerance.group_size")
        if (task - first) // gap >= tasks:
            raise BadInput(
                "The array's indexes must be a range within the group, such as --array=0-3. "
                "To add replicas to a running job, pass --first-replica"
            )
        start = (self._first or 0) + (task - first) // gap * replicas
        self._replicas = range(start, start + replicas)
        os.environ[environment.REPLICA_ID] = str(start)
        size = members_among(tasks * replicas, spares) if self._first is None else group_size
        os.environ[environment.GROUP_SIZE] = str(size)
        os.environ[environment.START_TIME] = str(allocation_start())

    def _plan_steps(self) -> Steps:
        shape, size = self._shape, self._shape.hosts_per_replica
        task = [sys.executable, "-m", "titan_elastic.cli", "replica"]
        task += [f"--hosts-per-replica={size}", f"--master-port={shape.master_port}"]
        task += [f"--spares={shape.spares}"] if shape.spares else []
        task += [f"--nproc-per-host={shape.ranks_per_host}"] if shape.ranks_per_host else []
        task += [*self._arguments, f"--resilience.shutdown_timeout_seconds={self._grace}"]
        runs = split_by_node(self._hosts, size)
        if len(runs) > 1 and os.environ.get("SLURM_GPUS"):  # Each step would ask for all of the job's GPUs.
            say("With --gpus, all replicas share a step, and one failure stops them all. Use --gpus-per-node")
            runs = [range(len(self._hosts))]
        steps = [
            Step(self._replicas[run.start // size : run.stop // size], run.start, [self._hosts[i] for i in run], task)
            for run in runs
        ]
        return Steps(self._job, steps, self._grace, self._fewest)

    def _update_record(self, why: Exit, steps: Steps, earlier: list[str], began: float) -> Record:
        """Notes this attempt. Raises OSError where the history cannot say whether it made progress."""
        path, record = self._home / "record.json", Record()
        with contextlib.suppress(FileNotFoundError, ValueError):
            record = Record.model_validate_json(path.read_text())
        tail = HistoryTail(self._folder.path, without=earlier, thin=lambda _: True)
        own = [e for e in tail.poll() if e.get("replica") in self._replicas and (earlier or e["time"] >= began)]
        if tail.problems:
            raise OSError(tail.problems[0])
        ready_for = max((e["step"] + 1 for e in own if e["event"] == events.SPARE_READY), default=0)
        committed = any(e["event"] == events.STEP_COMMITTED for e in own)
        record.note(why, progressed=committed, hosts=self._hosts, ready_for=ready_for)
        record.clear(steps.steady_nodes)
        for node in self._faulty_nodes(steps.ends):
            record.blame(node, host_fault(""))
        for end in steps.ends:
            if end.why.reason != "host_fault" and (culprit := _culprit(end, own)):
                record.blame(culprit, end.why)
        with contextlib.suppress(OSError):
            write_whole(path, record.model_dump_json())
        return record


def _culprit(end: StepEnd, history: list[Event]) -> str | None:
    """Gives the node on which a step's failure began.

    All hosts of a replica fail together, and its supervisors have said on which it began. Where a task has not
    reported, its node may have died, which is no fault of the others.
    """
    failed = [result for result in end.results if result.why == end.why]
    if not failed or not end.all_reported:
        return None
    named = [e.get("host") for e in history if e["event"] in _CULPRITS and e["replica"] == failed[0].replica]
    return next((result.node for result in failed if [result.hostname] == named[-1:]), failed[0].node)
