"""Runs a Slurm job's replicas, in steps that share no node, so that one can fail while the others train on."""

import contextlib
import functools
import math
import os
import re
import signal
import subprocess
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass

from titan_elastic.config import environment
from titan_elastic.job.background import in_background
from titan_elastic.launch.slurm_job import SlurmJob, say
from titan_elastic.launch.task_results import Result, take_result
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.requeues import Code, StepRestarts, code_of, exit_of, gravest, is_for_more_ranks, is_steady
from titan_elastic.protocol.restarts import at_a_restart

_POLL_SECONDS = 0.2
_LAST_LINES_SECONDS = 1.0
_EXIT_SECONDS = 10.0
_SIGNAL_AGAIN_SECONDS = 5.0
"""A task that Slurm had not started yet misses a signal."""
_REQUEUE_SECONDS = 20.0
"""What is kept of the time limit, to requeue the job while it still runs."""
_PUT_OFF_SECONDS = 10.0
"""The wait of a restart for a controller that is away, without which srun would only fail."""


@dataclass(frozen=True)
class StepEnd:
    why: Exit
    results: list[Result]
    all_reported: bool


class Step:
    """Whole replicas on whole nodes, and the srun that runs them."""

    def __init__(self, replicas: range, first_task: int, task_nodes: list[str], task: Sequence[str]) -> None:
        """`task` is the command of each task."""
        self.replicas, self._first_task, self.task_nodes = replicas, first_task, task_nodes
        self.restarts = StepRestarts()
        self.start_at: float | None = 0.0
        self.srun: subprocess.Popen[bytes] | None = None
        self.started = self._signalled = 0.0
        self._stopping_since: float | None = None
        self._task = task
        self._runs = 0
        self.results: list[Result] = []
        """Those of this run's tasks, in the order in which they ended."""

    def __str__(self) -> str:
        return f"Replica {', '.join(map(str, self.replicas))} on {', '.join(dict.fromkeys(self.task_nodes))}"

    def start(self) -> None:
        self._runs, self.results, mark = self._runs + 1, [], uuid.uuid4().hex
        nodes = list(dict.fromkeys(self.task_nodes))
        command = ["srun", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(self.task_nodes)}"]
        command += ["--distribution=block", "--kill-on-bad-exit=0", "--wait=0", "--label", "--export=ALL"]
        # Or a dead node would have the replicas on the step's other nodes killed, with no save.
        command += ["--no-kill"] * (len(self.replicas) > 1)
        command += [f"--cpus-per-task={cpus}"] if (cpus := os.environ.get("SLURM_CPUS_PER_TASK")) else []
        command += [*self._task, f"--hosts={','.join(self.task_nodes)}"]
        command += ["--resilience.auto_continue_train"] * (self._runs > 1)
        environ = os.environ | {environment.RESULTS: mark, environment.REPLICA_ID: str(self.replicas[0])}
        environ[environment.RESTARTS] = str(self._runs - 1)
        # srun answers SIGTERM by killing its tasks, so one that is sent to the script's group must not reach it.
        self.srun = subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._relay = in_background(functools.partial(self._follow, self.srun, mark, self.results), "srun-output")
        self.start_at, self.started, self._signalled, self._stopping_since = None, time.monotonic(), 0.0, None

    def stop(self, seconds: float = math.inf) -> None:
        """Asks the tasks to save and exit, and kills them once the first request is `seconds` old.

        srun passes SIGUSR1 on, also while the controller is away.
        """
        self.start_at = None
        if self.srun and (not self._signalled or time.monotonic() > self._signalled + _SIGNAL_AGAIN_SECONDS):
            self._signalled = time.monotonic()
            self._stopping_since = self._stopping_since or self._signalled
            overdue = self._signalled > self._stopping_since + seconds
            self.srun.send_signal(signal.SIGTERM if overdue else signal.SIGUSR1)

    def end(self, *, stopped: bool) -> StepEnd:
        code, self.srun = self.srun.returncode if self.srun else None, None
        wait([self._relay], _LAST_LINES_SECONDS)
        results = list(self.results)
        lost = Exit(outcome="interrupted" if stopped else "failed", reason="killed", message="No task reported")
        # srun exits with the highest of its tasks' codes.
        exits = [*(result.why for result in results), *filter(None, [exit_of(code)])]
        why = gravest(exits or [lost])
        return StepEnd(at_a_restart(why) if self._runs > 1 else why, results, len(results) == len(self.task_nodes))

    def _follow(self, srun: subprocess.Popen[bytes], mark: str, results: list[Result]) -> None:
        """Collects the results, and copies the rest of the output, with each task's number in the whole job."""
        assert srun.stdout
        for line in srun.stdout:
            printed, result = take_result(line, mark)
            if result:
                results.append(result)
                printed = b"" if re.fullmatch(rb" *\d+: ", printed) else printed + b"\n"
            with contextlib.suppress(OSError):
                os.write(1, re.sub(rb"^ *\d+(?=: )", lambda task: b"%d" % (self._first_task + int(task[0])), printed))


class Steps:
    def __init__(self, job: SlurmJob, steps: list[Step], grace: float, fewest_replicas: int) -> None:
        """Tasks have `grace` seconds to stop. With fewer than `fewest_replicas` to come, the rest are stopped."""
        self.last: list[StepEnd] = []
        """The ends that say how the job ended."""
        self.steady_nodes: list[str] = []
        """The nodes of the runs that lasted long."""
        self._job, self._steps = job, steps
        self._grace, self._fewest_replicas = grace, fewest_replicas
        self._give_up_at: float | None = None
        self._outlived: dict[Step, list[StepEnd]] = {step: [] for step in steps}

    @property
    def ends(self) -> list[StepEnd]:
        """Gives the ends that the job outlived, less those that a long run has followed, and then the last ones."""
        return [*(end for ends in self._outlived.values() for end in ends), *self.last]

    @property
    def evictions(self) -> dict[int, str]:
        """Gives the replicas that were evicted, each with the reason."""
        results = (result for end in self.ends for result in end.results)
        return {result.replica: result.why.message for result in results if result.why.reason == "evicted"}

    def run(self, signalled: Callable[[], object], tend: Callable[[], None]) -> None:
        """Returns when no replica runs any more, or those that were told to stop are out of time."""
        for step in self._steps:
            step.start()
        while running := self._running:
            if signalled():
                self._stop_all()
            tend()
            for step in running:
                self._watch(step)
            self._restart_those_due()
            if self._give_up_at is not None and time.monotonic() > self._give_up_at:
                self._give_up()
            time.sleep(_POLL_SECONDS)

    @property
    def _running(self) -> list[Step]:
        return [step for step in self._steps if step.srun]

    def _watch(self, step: Step) -> None:
        assert step.srun
        if step.srun.poll() is None:
            # A replica's other hosts would wait for the one that is gone.
            if self._give_up_at is not None or any(code_of(each.why) != Code.FINISHED for each in step.results):
                step.stop(self._grace + _EXIT_SECONDS)
            return
        end = self._end(step)
        if end.why.reason == "drain":
            say(f"{step} is drained, and is not started again: {end.why.message}")
            if not (self._running or self.last):  # The others have failed since, and that is how the job ends.
                self.last += [*(ends.pop() for ends in self._outlived.values() if ends), end]
            return
        if code_of(end.why) == Code.FATAL or end.why.reason == "stop":  # One that is starting would take the job up.
            self._stop_all()
        # After a replica that has finished, the others end by themselves. One of them may still be saving.
        if self.last or self._give_up_at is not None or code_of(end.why) == Code.FINISHED or not self._running:
            self.last.append(end)
            return
        self._outlived[step].append(end)
        say(f"{step} {end.why.outcome}: {end.why.message or end.why.reason}")
        delay = step.restarts.delay(end.why, time.monotonic() - step.started, self._grace)
        if end.why.outcome == "interrupted":  # A stop that went to the tasks has missed those that wait to start.
            for other in self._steps:
                other.start_at = other.start_at and max(other.start_at, time.monotonic() + self._grace)
        if is_for_more_ranks(end.why) and self._half_are_kept_out() and self._job.can_spare_a_node():
            say("A replica with fewer GPUs keeps half of the job out, so the job saves, to go on without its node")
            self.last.append(self._outlived[step].pop())
            self._stop_all()
        elif delay is None:
            self._leave_out(step, "it would only fail again there")
        else:
            step.start_at = time.monotonic() + delay

    def _half_are_kept_out(self) -> bool:
        refused = [step for step, ends in self._outlived.items() if ends and is_for_more_ranks(ends[-1].why)]
        return 2 * sum(len(step.replicas) for step in refused) >= sum(len(step.replicas) for step in self._steps)

    def _end(self, step: Step) -> StepEnd:
        if is_steady(time.monotonic() - step.started):
            self._outlived[step].clear()
            self.steady_nodes += step.task_nodes
        return step.end(stopped=self._give_up_at is not None)

    def _restart_those_due(self) -> None:
        for step in self._steps:
            if step.start_at is not None and time.monotonic() > step.start_at and not self.last:
                if (gone := self._job.lost_nodes()) is None:
                    step.start_at = time.monotonic() + _PUT_OFF_SECONDS
                elif lost := gone & set(step.task_nodes):
                    self._leave_out(step, f"the job has lost {', '.join(sorted(lost))}")
                else:
                    say(f"{step} starts again")
                    step.start()

    def _leave_out(self, step: Step, reason: str) -> None:
        step.start_at = None
        say(f"{step} is not started again: {reason}")
        left = sum(len(step.replicas) for step in self._steps if step.srun or step.start_at is not None)
        if left < self._fewest_replicas:
            say(f"That leaves {left} replicas, fewer than fault_tolerance.min_replica_size")
            self.last.append(self._outlived[step].pop())
            self._stop_all()
        else:
            say(f"The others go on. `scancel --batch --signal=USR1 {self._job.name}` saves, and requeues them all")

    def _stop_all(self) -> None:
        if self._give_up_at is not None:
            return
        for step in self._steps:
            step.stop()
        self._give_up_at = time.monotonic() + self._grace + _EXIT_SECONDS
        # The srun of a dead node lasts until Slurm gives the node up, which may be after the time limit.
        if self._running and (left := self._job.seconds_left() or 0) > 2 * _REQUEUE_SECONDS:
            self._give_up_at = min(self._give_up_at, time.monotonic() + left - _REQUEUE_SECONDS)

    def _give_up(self) -> None:
        """Leaves the steps that still run to Slurm, which gives them its `KillWait` when the job ends."""
        for step in self._running:
            say(f"{step} has not stopped in time")
            self.last.append(self._end(step))
