"""Ours and the peers behind one interface: two replicas of the demo config, of which the second can be killed.

Each is first forked from a process that has done the imports, to save time. After a kill it comes back in its own way.
"""

import contextlib
import json
import os
import subprocess
import sys
from typing import NamedTuple

import psutil

from benchmarks import peers
from tests.harness import FOREVER, FORKS, ROOT, Job, flags, free_port
from titan_elastic.config.resolve import STOCK_HEARTBEAT_TIMEOUT_MS
from titan_elastic.launch.job import LOCAL_HEARTBEAT_TIMEOUT_MS
from titan_elastic.runtime.extension import torchft_extension

PEERS = ("plain", "stock", "tuned")


class Step(NamedTuple):
    time: float
    number: int
    members: int


class Nearby:
    """Both replicas on loopback."""

    lighthouse_host = "127.0.0.1"

    def hooks(self, replica):
        return []

    def prefix(self, replica):
        return []

    def environ(self, replica):
        return {"GLOO_SOCKET_IFNAME": "lo"}

    def at_lighthouse(self):
        return contextlib.nullcontext()


class PlacedLighthouse:
    def __init__(self, place, heartbeat_ms, tick_ms):
        self._place, self.address = place, f"{place.lighthouse_host}:{free_port()}"
        self._options = {"heartbeat_timeout_ms": heartbeat_ms, "quorum_tick_ms": tick_ms, "join_timeout_ms": 60_000}
        self.start()

    def start(self):
        with self._place.at_lighthouse():
            self._server = torchft_extension().LighthouseServer(bind=self.address, min_replicas=1, **self._options)

    def shutdown(self):
        self._server.shutdown()
        self._server = None  # Its connections close only now.


def _trees(pids):
    return [each for pid in pids for each in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True))]


def kill_tree(pid):
    process = psutil.Process(pid)
    for each in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.Error):
            each.kill()


class Ours:
    """With `cold`, a kill takes the whole replica, and the next has to do its imports.

    `by_hand` gives it the timeouts that it has outside the launcher.
    """

    def __init__(self, folder, place, settings=None, hooks=(), cold=False, by_hand=False):
        self._cold, self._successor = cold, None
        self.lighthouse = PlacedLighthouse(
            place, STOCK_HEARTBEAT_TIMEOUT_MS if by_hand else LOCAL_HEARTBEAT_TIMEOUT_MS, 10
        )
        self.job = Job(folder, size=2, lighthouse=self.lighthouse.address, hooks=hooks)
        self.job.settings = {"fault_tolerance.group_size": 2, "training.steps": FOREVER} | (settings or {})
        if not by_hand:
            self.job.settings["fault_tolerance.heartbeat_timeout_ms"] = LOCAL_HEARTBEAT_TIMEOUT_MS
        for replica in range(2):
            self.job.start(replica, hooks=place.hooks(replica))

    @property
    def crashed(self):
        return not self.job.replicas[0].alive or bool(self.job.events("replica.restarted", replica=0))

    def steps(self, replica=0):
        return [
            Step(e["time"], e["step"], len(e["members"])) for e in self.job.events("step.committed", replica=replica)
        ]

    def kill(self):
        """The process that trains. Its supervisor, which only waits, starts the next."""
        victim = self.job.replicas[1]
        if not self._cold:
            children = psutil.Process(victim.processes[0].pid).children()
            (trainer,) = (child for child in children if "titan_elastic.observe.watching" not in child.cmdline())
            trainer.kill()
            return
        victim.kill()
        settings = self.job.settings | {"job.dump_folder": self.job.folder, "fault_tolerance.replica_id": 1}
        command = [sys.executable, "-m", "titan_elastic.train", *self.job.config, *flags(settings)]
        environ = victim.environ | {"RANK": "0", "MASTER_PORT": str(free_port())}
        with victim.log.open("a") as output:
            self._successor = subprocess.Popen(command, env=environ, stdout=output, stderr=output)

    def batches(self, start, end):
        return sum(step.members for step in self.steps() if start < step.time <= end)

    def close(self):
        if self._successor:
            kill_tree(self._successor.pid)
        self.job.close()
        self.lighthouse.shutdown()

    def processes(self):
        return _trees(replica.processes[0].pid for replica in self.job.replicas)


class Peer:
    def __init__(self, kind, folder, place):
        self._kind, self._folder, self._place, self.lighthouse = kind, folder, place, None
        folder.mkdir()
        if not kind.startswith("plain"):
            timing = (LOCAL_HEARTBEAT_TIMEOUT_MS, 10) if kind == "tuned" else (STOCK_HEARTBEAT_TIMEOUT_MS, 100)
            self.lighthouse = PlacedLighthouse(place, *timing)
        address = self.lighthouse and self.lighthouse.address
        self._common = {"TORCHFT_LIGHTHOUSE": f"http://{address}", "MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "0"}
        self._processes, self._restarts = {}, []
        self._start([0, 1], fork=True)

    @property
    def crashed(self):
        """Replica 0, which is never killed without being replaced."""
        return not self._alive(0)

    def steps(self, replica=0):
        path = self._folder / f"steps-{replica}"
        return [Step(*json.loads(line)) for line in (path.read_text() if path.exists() else "").split("\n")[:-1]]

    def kill(self):
        """It is started again at once, and without torchrun's own start-up."""
        victims = [0, 1] if not self.lighthouse else [1]
        self._end(victims)
        self._start(victims, fork=False)

    def batches(self, start, end):
        steps = [step for step in self.steps() if step.time <= end]
        if self.lighthouse:
            return sum(step.members for step in steps if step.time > start)
        # Steps that a restart did again count once, and those that it has yet to do again not at all.
        saved = [int(path.parent.name[5:]) for path in self._folder.glob("checkpoint/step-*/.metadata")]
        restarted = os.path.getmtime(self._folder / "launched")
        reached = steps[-1].number if steps[-1].time > restarted else max(saved, default=0)
        return 2 * max(reached - max(step.number for step in steps if step.time <= start), 0)

    def close(self):
        self._end([0, 1])
        if self.lighthouse:
            self.lighthouse.shutdown()

    def processes(self):
        return _trees(process.pid for process in self._processes.values())

    def _alive(self, replica):
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._processes[replica].pid).status() != psutil.STATUS_ZOMBIE
        return False

    def _end(self, replicas):
        for replica in replicas:
            if self._alive(replica):
                kill_tree(self._processes[replica].pid)

    def _start(self, replicas, fork):
        (self._folder / "launched").touch()
        shared = free_port()
        for replica in replicas:
            rank, size, port = (replica, 2, shared) if not self.lighthouse else (0, 1, free_port())
            environ = self._common | {"RANK": str(rank), "WORLD_SIZE": str(size), "MASTER_PORT": str(port)}
            environ |= self._place.environ(replica)
            log, arguments = self._folder / f"log-{replica}", (self._kind, str(self._folder), str(replica))
            if fork:
                process = FORKS.Process(target=_placed, args=(self._place.hooks(replica), environ, log, *arguments))
                process.start()
            else:
                with log.open("a") as output:
                    command = [*self._place.prefix(replica), sys.executable, "-m", "benchmarks.peers", *arguments]
                    process = subprocess.Popen(
                        command, env=os.environ | environ, stdout=output, stderr=output, cwd=ROOT
                    )
            self._processes[replica] = process


def _placed(hooks, *arguments):
    for hook, *values in hooks:
        hook(*values)
    peers.forked(*arguments)


def start(kind, folder, place=None, **more):
    place = place or Nearby()
    return contextlib.closing(
        Ours(folder, place, cold=kind == "ours, cold", **more) if kind.startswith("ours") else Peer(kind, folder, place)
    )
