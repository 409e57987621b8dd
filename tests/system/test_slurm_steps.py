"""What the batch script does with its steps and its job, on a real Slurm, with no trainer.

Each task is a real `titan-elastic replica`, which stays in the site's health check until a test ends it.
"""

import contextlib
import json
import os
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from tests.harness import DEMO, wait_until
from tests.launching import all_gone
from tests.programs import running
from tests.slurm import NODES, Slurm, can_track_by_cgroup

pytestmark = [pytest.mark.system, pytest.mark.soak]
TRACKING = "cgroup" if can_track_by_cgroup() else "linuxproc"
HOOK = """#!/bin/sh
echo "[\\"$SLURMD_NODENAME\\", $PPID, $$, \\"$SLURM_STEP_ID\\", \\"$SLURM_STEP_GPUS\\"]" >> "$0.started"
exec sleep 1000
"""


@pytest.fixture(scope="module")
def cluster():
    with Slurm(TRACKING, node_timeout=20, gpus=True) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.reset()


class Job:
    def __init__(self, slurm, folder, *options, settings=None):
        self._slurm, self._started, hook = slurm, folder / "hook.started", folder / "hook"
        hook.write_text(HOOK)
        hook.chmod(0o755)
        self._started.touch()
        settings = {"resilience.health_check_command": hook} | (settings or {})
        options = ["--export=ALL,CUDA_VISIBLE_DEVICES=-1", *options]
        self.run = slurm.submit("single.sbatch", folder / "run", *options, settings=settings)

    def tasks(self, count):
        """Waits until that many tasks have started, and gives the latest of each node."""
        self.wait(lambda: len(self._started.read_text().splitlines()) >= count)
        return {
            node: SimpleNamespace(pid=pid, hook=hook, step=step, gpus=gpus)
            for node, pid, hook, step, gpus in map(json.loads, self._started.read_text().splitlines())
        }

    def field(self, name):
        return self._slurm.field(self.run.id, name)

    def script(self):
        words = ["slurm", f"--job.dump_folder={self.run.folder}"]
        found = [p for p in psutil.process_iter(["cmdline"]) if set(words) <= set(p.info["cmdline"] or ())]
        return next(process for process in found if process.parent() not in found)

    def wait(self, condition):
        wait_until(condition, lambda: self.run.output[-4000:], 90, every=0.2)

    def wait_for_text(self, text):
        self.wait(lambda: text in self.run.output)

    def wait_for_requeue(self):
        self.wait(lambda: self.field("Restarts") == "1" or self.field("JobState") == "FAILED")
        assert self.field("Restarts") == "1", self.run.output


@pytest.mark.parametrize(
    ("option", "steps"), [("--gpus-per-node=2", 2), ("--gres=gpu:2", 2), ("--gpus-per-task=2", 2), ("--gpus=4", 1)]
)
def test_each_replica_gets_its_gpus_however_they_are_asked_for(slurm, tmp_path, option, steps):
    job = Job(slurm, tmp_path, option)
    tasks = job.tasks(2).values()
    assert [task.gpus for task in tasks] == ["0,1"] * 2 and len({task.step for task in tasks}) == steps
    assert ("all replicas share a step" in job.run.output) == (steps == 1)
    assert "deputy" in slurm("squeue", "-h", "--steps", "-o%j").split() and "warning" not in job.run.output


def test_a_dead_node_does_not_kill_the_replicas_that_share_its_step(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--gpus=4", "--nodelist=n1,n2")
    job.tasks(2)
    slurm.kill("n2")
    job.wait_for_text("Node failure on n2")
    slurm("scancel", "--batch", "--signal=USR1", job.run.id)
    job.wait_for_requeue()
    assert "Outcome: interrupted" in job.run.output and "Killed" not in job.run.output


def test_a_replica_starts_again_in_a_job_that_has_lost_another_node(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=4", settings={"resilience.shutdown_timeout_seconds": 1})
    first = job.tasks(4)["n3"]
    slurm.kill("n2")
    job.wait_for_text("the job has lost n2")
    os.kill(first.pid, signal.SIGKILL)
    assert job.tasks(5)["n3"].step != first.step and job.field("Restarts") == "0"


def test_a_task_that_does_not_stop_with_its_replica_is_killed_and_the_job_goes_on(slurm, tmp_path):
    settings = {"hosts-per-replica": 2, "resilience.shutdown_timeout_seconds": 1}
    job = Job(slurm, tmp_path, "--nodes=4", settings=settings)
    tasks = job.tasks(4)
    (frozen := psutil.Process(tasks["n4"].pid)).suspend()
    os.kill(tasks["n3"].hook, signal.SIGKILL)
    job.wait_for_text("Replica 1 on n3, n4 is not started again")
    assert all_gone([frozen]) and psutil.pid_exists(tasks["n1"].pid) and job.field("Restarts") == "0"


def test_a_config_file_that_breaks_while_the_job_runs_costs_only_the_replica_that_reads_it(slurm, tmp_path):
    (config := tmp_path / "train.toml").write_text(DEMO.read_text())
    job = Job(slurm, tmp_path, "--nodelist=n1,n2", settings={"job.config_file": config})
    tasks = job.tasks(2)
    config.write_text("[training")
    os.kill(tasks["n2"].pid, signal.SIGKILL)
    job.wait(lambda: "Replica 1 on n2 is not started again" in job.run.output or "Outcome" in job.run.output)
    assert job.run.output.count("Replica 1 on n2 starts again") == 3 and psutil.pid_exists(tasks["n1"].pid)
    slurm("scancel", "--batch", "--signal=USR1", job.run.id)
    slurm.wait(job.run, "FAILED")
    assert (job.field("ExitCode"), job.field("Restarts")) == ("2:0", "1")


def test_a_job_that_stops_while_the_controller_is_away_is_requeued_when_that_is_back(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=1")
    job.tasks(1)
    with slurm.without_controller():
        job.script().send_signal(signal.SIGUSR1)
        job.wait(lambda: job.run.output.partition("Outcome")[2].count("` failed") >= 2)
    job.wait(lambda: slurm("squeue", "-h", "--states=all"))
    job.wait_for_requeue()


def test_a_job_that_may_not_be_requeued_ends(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=1", "--no-requeue")
    job.tasks(1)
    slurm("scancel", "--batch", "--signal=USR1", job.run.id)
    slurm.wait(job.run, "FAILED")
    assert job.field("ExitCode") == "75:0" and "The job is not requeued" in job.run.output


def test_the_script_takes_the_exit_signals_of_the_settings(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=1", settings={"resilience.exit_signals": ["SIGUSR2"]})
    job.tasks(1)
    slurm("scancel", "--batch", "--signal=USR2", job.run.id)
    job.wait_for_requeue()


def test_a_node_that_lacks_the_interface_is_excluded(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=1", settings={"fault_tolerance.advertise_interface": "ib0"})
    job.wait_for_requeue()
    job.wait(lambda: job.field("ExcNodeList") != "(null)")
    assert "cannot train: fault_tolerance.advertise_interface" in job.run.output


def test_a_node_on_which_the_lighthouses_port_is_taken_is_excluded(slurm, tmp_path):
    program = "import socket, time; s = socket.create_server(('', 29510)); print('up', flush=True); time.sleep(999)"
    log = tmp_path / "squatters"
    with contextlib.ExitStack() as stack:
        for node in NODES:
            stack.enter_context(running([*slurm.hosts[node].prefix, sys.executable, "-c", program], log))
        wait_until(lambda: log.read_text().count("up") == len(NODES), log.read_text)
        job = Job(slurm, tmp_path, "--nodes=1", settings={"lighthouse-port": 29510})
        job.wait_for_requeue()
        job.wait(lambda: job.field("ExcNodeList") != "(null)")
    assert "cannot train: The lighthouse cannot listen" in job.run.output


def test_a_node_that_the_job_asks_for_by_name_is_not_excluded(slurm, tmp_path):
    job = Job(slurm, tmp_path, "--nodes=1", "--nodelist=n2")
    os.kill(job.tasks(1)["n2"].hook, signal.SIGKILL)
    job.tasks(2)
    assert job.field("ExcNodeList") == "(null)"
