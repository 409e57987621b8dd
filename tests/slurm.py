"""A real Slurm: a controller and several nodes, each a host of its own."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.harness import DEMO, ROOT, flags, wait_until
from tests.hosts import Network
from tests.launching import BIN, Run
from tests.programs import need, running

NODES = ("n1", "n2", "n3", "n4")
FREEZER = Path("/sys/fs/cgroup/freezer")
SMALL = {"training.seq_len": 32, "training.local_batch_size": 1}
CONFIG = """
ClusterName=test
SlurmctldHost=head(10.77.0.1)
SlurmUser=root
AuthType=auth/munge
# A requeued job waits until its credential has expired, which is two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=6
CredType=cred/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdTimeout={node_timeout}
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n[1-4] NodeAddr=10.77.0.[2-5] CPUs=2 RealMemory=4000 {gpus}
PartitionName=all Nodes=n[1-4] Default=YES GraceTime=120
PartitionName=urgent Nodes=n[1-4] PriorityTier=2
"""


def can_track_by_cgroup():
    return os.access(FREEZER, os.W_OK)


class Slurm(contextlib.ExitStack):
    """`tracking` is `cgroup`, Slurm's default, which signals only a task's own process, or `linuxproc`.

    With `gpus`, each node has two that Slurm hands out and nothing can use. `signal_children` is the setting
    `SignalChildrenProcesses`, and skips the test on a release that lacks it.
    """

    def __init__(self, tracking, node_timeout=300, gpus=False, signal_children=False):
        super().__init__()
        self._gpus, self._signal_children = gpus, signal_children
        self._tracking, self._node_timeout, self._daemons = tracking, node_timeout, {}

    def __enter__(self):
        munged, self._slurmctld, self._slurmd = [need(name, root=True) for name in ("munged", "slurmctld", "slurmd")]
        if self._tracking == "cgroup" and not can_track_by_cgroup():
            pytest.skip("there is no freezer of cgroup version 1")
        if self._signal_children and _release(self._slurmd) < (23, 11):
            pytest.skip("this release of Slurm may have no SignalChildrenProcesses")
        with contextlib.ExitStack() as undo:
            undo.push(self)
            folder = Path(self.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
            self._log, network = folder / "log", self.enter_context(Network(folder))
            self.hosts = {name: network.add(name) for name in ("head", *NODES)}
            self.environ = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": f"{BIN}:{os.environ['PATH']}"}
            gpus = "Gres=gpu:2" * self._gpus
            text = CONFIG.format(folder=folder, tracking=self._tracking, node_timeout=self._node_timeout, gpus=gpus)
            (folder / "slurm.conf").write_text(text)
            children = "SignalChildrenProcesses=yes\n" * self._signal_children
            (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\n{children}")
            (folder / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero Flags=no_gpu_env\n" * self._gpus)
            (folder / "munge.key").write_bytes(os.urandom(64))
            files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed", "log")]
            self._start([munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files])
            wait_until((folder / "munge.socket").exists, self._log.read_text)
            self._start_controller()
            for name in NODES:
                if self._tracking == "cgroup":
                    (FREEZER / self.hosts[name].namespace).mkdir()
                    self.callback(_remove_cgroup, FREEZER / self.hosts[name].namespace)
                self.callback(self.hosts[name].end_everything)
            self.reset()
            undo.pop_all()
        return self

    def __call__(self, *command):
        words = [*self.hosts["head"].prefix, *command]
        done = subprocess.run(list(map(str, words)), env=self.environ, capture_output=True, text=True, cwd=ROOT)
        return done.stdout.strip()

    def on(self, node, *command):
        """Runs a command with that node's mounts."""
        subprocess.run(["nsenter", "--mount", f"--target={self._daemons[node].pid}", *map(str, command)], check=True)

    def reset(self):
        """Cancels every job, and starts the nodes that do not run."""
        self("scancel", "--user=root")
        for name in NODES:
            if name not in self._daemons:
                self._boot(name)
        wait_until(
            lambda: self("sinfo", "-hN", "-pall", "-o%T").split() == ["idle"] * 4, self._log.read_text, every=0.3
        )

    def kill(self, node):
        """The node vanishes without a word, as in a power cut."""
        self.hosts[node].run("ip", "link", "set", "eth0", "down")
        self.hosts[node].end_everything()
        del self._daemons[node]

    @contextlib.contextmanager
    def without_controller(self):
        self._controller.terminate()
        self._controller.wait()
        try:
            yield
        finally:
            self._start_controller()

    def submit(self, script, folder, *options, settings):
        run = Run(folder)
        options = ["--parsable", f"--output={run.log}", *options, ROOT / "deploy" / "slurm" / script]
        arguments = [f"--job.config_file={DEMO}", f"--job.dump_folder={folder}", *flags(SMALL | settings)]
        run.id = self("sbatch", *options, *arguments)
        return run

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S*)", self("scontrol", "show", "job", job))[1]

    def nodes_of(self, run):
        """A job need not get the first nodes, just after others have left them."""
        return self("scontrol", "show", "hostnames", self("squeue", "-h", f"--jobs={run.id}", "-o%N")).split()

    def wait(self, run, state):
        wait_until(lambda: self.field(run.id, "JobState") == state, lambda: run.output[-4000:], 240, every=0.3)

    def _start_controller(self):
        self._controller = self._start([*self.hosts["head"].prefix, self._slurmctld, "-D"])

    def _boot(self, node):
        host = self.hosts[node]
        host.end_everything()
        host.run("ip", "link", "set", "eth0", "up")
        # Each node sees a cgroup tree of its own, since the names in it do not say which node they belong to.
        own_tree = f"mount --bind {FREEZER / host.namespace} {FREEZER} && " * (self._tracking == "cgroup")
        self._daemons[node] = self._start([*host.prefix, "sh", "-c", f"{own_tree}exec {self._slurmd} -D -b -N {node}"])

    def _start(self, command):
        return self.enter_context(running(command, self._log, env=self.environ, cwd=ROOT))


def _release(slurmd):
    said = subprocess.run([slurmd, "-V"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.findall(r"\d+", said)[:2]))


def _remove_cgroup(top):
    wait_until(lambda: not any(tasks.read_text() for tasks in top.rglob("tasks")), "the node's processes to end")
    for folder, _, _ in os.walk(top, topdown=False):
        os.rmdir(folder)
