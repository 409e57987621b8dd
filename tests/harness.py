"""Real replicas, forked from one process that has done the imports."""

import collections
import contextlib
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import msgspec
import psutil

from tests.histories import read_history
from titan_elastic.config import environment
from titan_elastic.history.reader import HistoryTail
from titan_elastic.history.verify import examine
from titan_elastic.job.peer_server import reserve_port
from titan_elastic.launch.lighthouse import LocalLighthouse
from titan_elastic.spool.channel import WRITER

ROOT = Path(__file__).parent.parent
DEMO = ROOT / "configs" / "demo.toml"
PATIENCE = 90
FOREVER = 1_000_000
TINY = {
    "model.flavor": "tiny",
    "training.seq_len": 64,
    "training.steps": 20,
    "optimizer.lr": 0.01,
    "metrics.log_freq": 7,
    "fault_tolerance.digest_interval": 1,
    "fault_tolerance.heartbeat_timeout_ms": 500,
    "resilience.inprocess_restart": False,
    "resilience.run_workload_inspector_server": False,
    "resilience.enable_ft_package": False,
    "resilience.calc_ft_timeouts": False,
    "resilience.check_for_spiky_loss": False,
    "resilience.check_for_large_grads": False,
    "checkpoint.async_mode": "disabled",
    "checkpoint.interval": FOREVER,
}
NO_CHECKPOINTS = {"checkpoint.enable": False, "resilience.exit_signal_handler": False}

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])


_RESERVED = collections.deque(maxlen=32)


def free_port():
    if len(_RESERVED) == _RESERVED.maxlen:
        _RESERVED.popleft().close()
    _RESERVED.append(reserve_port(""))
    return _RESERVED[-1].getsockname()[1]


def flags(settings):
    return [f"--{key}={json.dumps(v) if isinstance(v, bool | list) else v}" for key, v in settings.items()]


def wait_until(condition, what, patience=PATIENCE, every=0.01):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(every)
    return found


def writers_of(*pids):
    """The writer processes that these processes started, and that still run."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
            if len(words) == 9 and WRITER in words[4] and int(words[7]) in pids:
                found.append(psutil.Process(pid))
    return found


def wait_for_writers(*pids):
    """Until what these processes left is written. Not for long, since a test may be keeping storage from working."""
    deadline = time.monotonic() + 5
    while writers_of(*pids) and time.monotonic() < deadline:
        time.sleep(0.01)


def assert_valid(folder):
    verdict = examine(folder)[1]
    assert verdict.word == "valid", "\n".join(verdict.lines())


def members_needed(by_step):
    """A hook that holds the job at a step until enough replicas are in, however long a restart takes."""
    from titan_elastic.protocol import node

    def plan_round(states, quorum, rules, original=node.plan_round):
        needed = by_step.get(max(state.step for state in states) + 1, 0)
        return original(states, quorum, msgspec.structs.replace(rules, min_members=max(needed, rules.min_members)))

    node.plan_round = plan_round


def _rank(argv, environ, log, hooks, entry):
    library = sys.modules.get("tests.hooks")  # It is preloaded, where there is a TorchTitan.
    entry = entry or importlib.import_module("titan_elastic.launch.worker").main
    os.environ.clear()
    os.environ.update(environ)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    sys.orig_argv = ["python", "-m", "titan_elastic.train", *argv]
    for hook, *arguments in hooks:
        (getattr(library, hook) if isinstance(hook, str) else hook)(*arguments)
    (getattr(library, entry) if isinstance(entry, str) else entry)(argv)


class Replica:
    def __init__(self, processes, log, environ):
        self.environ = environ
        self.processes = processes
        self.log = log
        self._written = False

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    @property
    def alive(self):
        return any(process.is_alive() for process in self.processes)

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):  # The fork server reaps it before it tells us.
                    os.kill(process.pid, number)

    def kill(self):
        below = []
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                below += psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
        self.signal(signal.SIGKILL)
        for process in below:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.wait()

    def wait(self, patience=PATIENCE):
        """The exit code of rank 0."""
        wait_until(self._ended, lambda: f"an exit:\n{self.output[-3000:]}", patience)
        if not self._written:
            self._written = True
            wait_for_writers(*(process.pid for process in self.processes))
        return self.processes[0].exitcode

    def _ended(self):
        if self.processes[0].exitcode:  # As torchrun would.
            self.signal(signal.SIGTERM)
        return not self.alive

    def finish(self, patience=PATIENCE):
        self.wait(patience)
        assert [p.exitcode for p in self.processes] == [0] * len(self.processes), self.output[-4000:]


class Job:
    """`size` 0 has no lighthouse. `together` maps a step to the number of members that it waits for."""

    def __init__(
        self,
        folder,
        size=0,
        ranks=1,
        settings=None,
        faults=(),
        together=None,
        hooks=(),
        lighthouse=None,
        recipe=None,
        scratch=None,
    ):
        self.config = recipe or ["--job.config_file", str(DEMO)]
        self.folder = folder
        self.size = size
        self.ranks = ranks
        self.scratch = scratch or folder.with_name(folder.name + "-scratch")
        self.scratch.mkdir(parents=True, exist_ok=True)
        self.settings = TINY | ({"fault_tolerance.group_size": size} if size else {}) | (settings or {})
        self.faults = list(faults)
        self.hooks = [*hooks, *([(members_needed, together)] if together else [])]
        self.replicas = []
        self._tail, self._events = HistoryTail(folder), []
        heartbeat = self.settings["fault_tolerance.heartbeat_timeout_ms"]
        self.lighthouse = (
            LocalLighthouse(heartbeat, self.scratch / "lighthouse.log") if size and not lighthouse else None
        )
        self.address = lighthouse or (self.lighthouse and self.lighthouse.address)

    def start(self, replica=0, settings=None, hooks=(), ranks=None, environ=None, entry=None, only=None):
        """`only` lists the ranks that are on this host."""
        ranks = ranks or self.ranks
        settings = (
            self.settings | {"job.dump_folder": self.folder, "fault_tolerance.replica_id": replica} | (settings or {})
        )
        argv = [*self.config, *flags(settings)]
        common = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "HF_HOME": str(self.scratch / "hf"),
            environment.LIGHTHOUSE: self.address or "",
            environment.FAULTS: " ".join(self.faults),
            environment.LAUNCH_FOLDER: str(self.scratch),
        }
        log = self.scratch / f"{len(self.replicas)}-replica-{replica}.log"
        processes = []
        for rank in only or range(ranks):
            own = common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (environ or {})
            processes.append(FORKS.Process(target=_rank, args=(argv, own, log, [*self.hooks, *hooks], entry)))
            processes[-1].start()
        self.replicas.append(Replica(processes, log, common))
        return self.replicas[-1]

    def start_all(self, **options):
        return [self.start(replica, **options) for replica in range(max(self.size, 1))]

    def run(self, **options):
        for replica in self.start_all(**options):
            replica.finish()
        return self

    def events(self, name, **fields):
        """Those of rank 0, unless `rank` says otherwise. A field may be a test in place of a value."""
        self._events += self._tail.poll()
        fields = {"rank": 0} | fields

        def fits(event):
            return all(
                want(event.get(key)) if callable(want) else event.get(key) == want for key, want in fields.items()
            )

        return sorted((e for e in self._events if e["event"] == name and fits(e)), key=lambda event: event["time"])

    def wait_for(self, name, count=1, patience=PATIENCE, **fields):
        def logs():
            return f"{name} {fields}:\n" + "\n".join(f"{r.log}\n{r.output[-2500:]}" for r in self.replicas[-3:])

        return wait_until(lambda: self.events(name, **fields)[count - 1 :], logs, patience)[0]

    def wait_for_members(self, members, since=None):
        """Until they commit a step together, after the time `since` or from now on."""
        since = time.time() if since is None else since
        return self.wait_for("step.committed", members=members, time=lambda t: t > since)

    def stop(self):
        running = [replica for replica in self.replicas if replica.alive]
        for replica in running:
            replica.signal(signal.SIGTERM)
        for replica in running:
            replica.finish()

    def surviving(self):
        return examine(self.folder)[0].surviving()

    def digests(self):
        """Of each step of the surviving run, by rank."""
        return {c.step: {r: set(d.values()) for r, d in (c.digests or {}).items()} for c in self.surviving()}

    def assert_valid(self):
        assert_valid(self.folder)

    def outcome(self, replica=0):
        return (self.folder / "outcome" / f"replica-{replica}").read_text().split("\n")[:2]

    def stored(self, step):
        """The tensors of a checkpoint, as DCP's own tools read them."""
        import torch
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(self.folder / "checkpoint" / f"step-{step}", self.scratch / "stored.pt")
        return torch.load(self.scratch / "stored.pt")

    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in (self.folder / "checkpoint").glob("step-*"))

    def history(self):
        return read_history(self.folder)

    def close(self):
        for replica in self.replicas:
            replica.kill()
        if self.lighthouse:
            self.lighthouse.close()


def semi_sync(method="diloco", **more):
    """Settings, with sync periods of 4 steps."""
    return {f"fault_tolerance.{key}": v for key, v in ({"semi_sync_method": method, "sync_steps": 4} | more).items()}
