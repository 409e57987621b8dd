"""On a real Slurm, on a host of its own. Its second node is only a name, for a job to wait for."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.harness import DEMO, FOREVER, ROOT, flags, wait_until
from tests.hosts import Network
from tests.launching import BIN, Run
from tests.programs import need, running

pytestmark = pytest.mark.system
QUICK = {"training.seq_len": 32, "training.local_batch_size": 1, "fault_tolerance.heartbeat_timeout_ms": 2000}
CONFIG = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired, which is two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=6
CredType=cred/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
KillWait=60
ReturnToService=2
NodeName=node NodeAddr=127.0.0.1 CPUs=8
NodeName=spare NodeAddr=127.0.0.2 CPUs=8 State=DRAIN Reason=imaginary
PartitionName=all Nodes=node,spare Default=YES OverSubscribe=FORCE
"""


class Slurm:
    def __init__(self, host, folder):
        self._host, self._folder = host, folder
        self.environ = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{BIN}:{os.environ['PATH']}"}

    def __call__(self, *command):
        words = ["ip", "netns", "exec", self._host.namespace, *map(str, command)]
        return subprocess.run(words, env=self.environ, capture_output=True, text=True, cwd=ROOT).stdout.strip()

    def submit(self, script, folder, *options, settings):
        """Without --exclusive, since the replicas have to share the one node."""
        text = (ROOT / "deploy" / "slurm" / script).read_text().replace("#SBATCH --exclusive\n", "")
        (self._folder / script).write_text(text)
        run = Run(folder)
        options = ["--parsable", "--nodes=1", f"--output={run.log}", *options, self._folder / script]
        run.id = self(
            "sbatch", *options, f"--job.config_file={DEMO}", f"--job.dump_folder={folder}", *flags(QUICK | settings)
        )
        return run

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def wait(self, run, state):
        wait_until(lambda: self.field(run.id, "JobState") == state, lambda: run.output[-4000:], 240, every=0.3)


@pytest.fixture(scope="module")
def daemons():
    programs = [need(name, root=True) for name in ("munged", "slurmctld", "slurmd")]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        host = stack.enter_context(Network(folder)).add("node")
        slurm = Slurm(host, folder)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(64))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        munged = [programs[0], "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(running(munged, folder / "log"))
        wait_until((folder / "munge.socket").exists, (folder / "log").read_text)
        for command in ([programs[1], "-D"], [programs[2], "-D", "-N", "node"]):
            stack.enter_context(running([*host.prefix, *command], folder / "log", env=slurm.environ, cwd=ROOT))
        stack.callback(host.end_everything)
        wait_until(
            lambda: "idle" in slurm("sinfo", "-h", "-n", "node", "-o", "%T"), (folder / "log").read_text, every=0.3
        )
        yield slurm


@pytest.fixture
def slurm(daemons):
    yield daemons
    daemons("scancel", "--partition=all")


def test_a_single_job_is_preempted_warned_and_finishes_with_no_step_lost(slurm, tmp_path):
    run = slurm.submit("single.sbatch", tmp_path / "run", "--ntasks-per-node=2", settings={"training.steps": 36})
    run.wait_for("step.committed", step=3)
    slurm("scontrol", "requeue", run.id)
    run.wait_for("step.committed", step=run.wait_for("checkpoint.loaded")["step"] + 2)
    slurm("scancel", "--batch", "--signal=USR1", run.id)  # As before the time limit.
    slurm.wait(run, "COMPLETED")
    assert slurm.field(run.id, "Restarts") == "2"
    assert [event["step"] for event in run.commits()] == list(range(1, 37))
    assert {event["group_size"] for event in run.events("replica.started")} == {2}
    run.assert_valid()


def test_an_array_goes_on_while_the_task_with_the_lighthouse_is_requeued(slurm, tmp_path):
    run = slurm.submit("array.sbatch", tmp_path / "run", "--array=3-4", settings={"training.steps": FOREVER})
    run.wait_for("step.committed", members=[0, 1])
    first = (run.folder / "job/lighthouse").read_text().split()[0]
    processes = psutil.process_iter(["cmdline"])
    server = next(p for p in processes if first.removeprefix("http://") in (p.info["cmdline"] or ()))
    replica, task = (
        int(server.environ()["TITAN_ELASTIC_REPLICA_ID"]),
        f"{run.id}_{server.environ()['SLURM_ARRAY_TASK_ID']}",
    )
    slurm("scontrol", "requeue", task)
    run.wait_for("step.committed", members=[0, 1], step=run.wait_for("replica.healed", replica=replica)["step"] + 1)
    assert (run.folder / "job/lighthouse").read_text().split()[0] != first
    slurm("scancel", run.id)
    wait_until(lambda: not slurm("squeue", "-h"), lambda: run.output[-4000:], every=0.3)
    assert len(run.events("replica.started", replica=1 - replica)) == 1
    assert run.events("checkpoint.saved")[-1]["step"] == len(run.commits())
    run.assert_valid()


def test_failures_are_requeued_and_a_host_that_keeps_failing_is_excluded(slurm, tmp_path):
    settings = {"training.steps": FOREVER, "resilience.inprocess_restart": False, "checkpoint.interval": 2}
    run = slurm.submit("single.sbatch", tmp_path / "run", settings=settings)
    for launch in (1, 2):
        pid = run.wait_for("replica.started", count=launch)["pid"]
        run.wait_for("checkpoint.saved", pid=pid)
        psutil.Process(pid).kill()
        slurm.wait(run, "PENDING")
        assert slurm.field(run.id, "ExcNodeList") == ("(null)" if launch == 1 else "node")
    assert run.events("checkpoint.loaded")


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"training.steps": "many"}, 2, "training.steps is 'many'"),
        pytest.param({"resilience.exit_interval": 1, "max-requeues": 0}, 75, "--max-requeues", marks=pytest.mark.soak),
        ({"optimizer.lr": 100, "guards.spiky_loss_action": "abort"}, 78, "Guard"),
    ],
    ids=["a bad config", "the limit", "a guard"],
)
def test_what_a_requeue_cannot_mend_is_not_requeued(slurm, tmp_path, settings, code, message):
    run = slurm.submit("single.sbatch", tmp_path / "run", settings=settings)
    slurm.wait(run, "FAILED")
    assert (slurm.field(run.id, "ExitCode"), slurm.field(run.id, "Restarts")) == (f"{code}:0", "0")
    assert message in run.output


@pytest.mark.soak
@pytest.mark.parametrize("trouble", ["EIO", "hang"])
def test_a_warning_during_an_outage_of_the_run_folder_saves_and_requeues(slurm, mount, tmp_path, trouble):
    disk, saves = mount(), tmp_path / "saves"
    if "run" not in slurm("sh", "-c", f"mkdir {disk.path}/run; ls {disk.behind}"):
        pytest.skip("a new mount does not reach Slurm's namespace")
    settings = {"training.steps": FOREVER, "checkpoint.interval": FOREVER, "checkpoint.folder": saves}
    settings["job.dump_folder"] = disk.path / "run"
    run = slurm.submit("single.sbatch", tmp_path / "unused", settings=settings)
    run.folder = disk.behind / "run"
    run.wait_for("step.committed", step=3)
    with disk.failing(trouble):
        slurm("scancel", "--batch", "--signal=USR1", run.id)
        wait_until(lambda: "Requeueing" in run.output, lambda: run.output[-4000:])
    assert "Outcome: interrupted" in run.output and list(saves.glob("step-*/manifest.json"))
    assert run.wait_for("checkpoint.loaded")["step"] >= 3
