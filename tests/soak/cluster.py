"""A small cluster for one job: a head node and four hosts, each with its own links and its own mount of shared storage.

It also plays the scheduler, which starts every replica that the job has room for. Any of its parts can be broken.
"""

import collections
import contextlib
import ctypes
import subprocess
import time

import psutil

from tests import corpora
from tests.harness import ROOT, Job
from tests.hosts import Network
from tests.launching import BIN
from tests.mounts import Mount
from titan_elastic.config import environment
from titan_elastic.config.live import SIZE

MEMBERS = 3
SPARE = 3
"""The id of the replica that is started as a spare."""
HEAD = 4
"""The place of the lighthouse's host, after those of the replicas."""
_RESTART_SECONDS = 0.5
_CATCH_UP_SECONDS = 2
"""After an outage of storage, until the lines that waited are written."""
_BIND = 4096


def _see_through(mount, shared):
    """Makes the shared folder fail as this mount of it does, at the path that all hosts use."""
    assert ctypes.CDLL(None).mount(bytes(mount), bytes(shared), None, _BIND, None) == 0


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, settings, ranks=1, faults=()):
        super().__init__()
        self._folder, self._shared = folder, folder / "shared"
        self._shared.mkdir()
        network = self.enter_context(Network(folder))
        self.hosts = [network.add(name) for name in ("a", "b", "c", "d", "head")]
        for host in self.hosts:
            self.callback(host.end_everything)
        places = {"lighthouse": "http://head:29510", "scratch": folder / "scratch"}
        self.job = Job(self._shared / "run", MEMBERS, ranks, faults=faults, **places)
        self.data = corpora.write(self._shared, "corpus.jsonl", corpora.texts(3000))
        self.job.settings = settings | {"fault_tolerance.group_size": MEMBERS, "training.dataset_path": self.data}
        self.callback(self.job.close)
        self._mounts = [Mount(folder / f"mount-{number}", self._shared) for number in range(SPARE + 1)]
        for mount in self._mounts:
            self.callback(mount.close)  # Before the replicas end, since a mount that hangs would hold them.
        self.replicas = {}
        self.is_scheduling = True
        self._starts, self._not_before = collections.Counter(), collections.defaultdict(float)
        self._cuts, self._troubles, self._down = [], collections.defaultdict(list), []
        self._lighthouse, self._storage_back_at = None, collections.defaultdict(float)
        self.lost_lines = set()
        """The replicas whose host lost power while lines of their history waited for storage."""

    @property
    def size(self):
        resizes = self.job.events("command.agreed", key=SIZE)
        return max(resizes, key=lambda event: event["id"])["size"] if resizes else MEMBERS

    @property
    def wanted(self):
        return {*range(self.size), SPARE}

    def tend(self):
        """Starts whatever should run and does not."""
        if HEAD not in self._down and (not self._lighthouse or self._lighthouse.poll() is not None):
            heartbeat = self.job.settings.get("fault_tolerance.heartbeat_timeout_ms")
            self._lighthouse = self._on_the_head(
                "lighthouse", "--bind=0.0.0.0:29510", *[f"--heartbeat-timeout-ms={heartbeat}"] * bool(heartbeat)
            )
        for number in self.wanted if self.is_scheduling else ():
            if (replica := self.replicas.get(number)) and replica.alive:
                self._not_before[number] = time.monotonic() + _RESTART_SECONDS
                if any(process.exitcode for process in replica.processes):  # torchrun would end the other ranks.
                    self.kill(number)
            elif number not in self._down and time.monotonic() > self._not_before[number]:
                self._start(number, replica)

    def _start(self, number, before):
        was_sent_away = before and before.processes[0].exitcode == 0 and self._outcome(number) == "stopped"
        restarts = self._starts[number] = 0 if was_sent_away or not before else self._starts[number] + 1
        self.replicas[number] = self.job.start(
            number,
            settings={"fault_tolerance.spare": number == SPARE},
            hooks=[self.hosts[number].hook, (_see_through, self._mounts[number].path, self._shared)],
            environ={environment.RESTARTS: str(restarts)},
        )

    def _outcome(self, number):
        with contextlib.suppress(OSError):
            return self.job.outcome(number)[0]

    def ctl(self, *words):
        return self._on_the_head("ctl", self.job.folder, *words)

    def _on_the_head(self, command, *words):
        with (self._folder / f"{command}.log").open("a") as log:
            arguments = map(str, [*self.hosts[HEAD].prefix, BIN / "titan-elastic", command, *words])
            return subprocess.Popen(list(arguments), stdout=log, stderr=log, cwd=ROOT)

    def processes(self, number, *, trainers=False):
        """Gives the supervisors of a replica and all below them, or only their trainers."""
        found = []
        for rank in self.replicas[number].processes if number in self.replicas else ():
            with contextlib.suppress(psutil.Error):
                if rank.is_alive():
                    top = psutil.Process(rank.pid)
                    forks = [child for child in top.children() if child.cmdline() == top.cmdline()]
                    found += forks if trainers else [top, *top.children(recursive=True)]
        return found

    def kill(self, number):
        """Ends everything on a host, the writer processes too, as a loss of power does."""
        if number == HEAD:
            self._lighthouse.kill()
            return
        if self._troubles[number] or time.monotonic() < self._storage_back_at[number] + _CATCH_UP_SECONDS:
            self.lost_lines.add(number)
        self.hosts[number].end_everything()

    @contextlib.contextmanager
    def down(self, number):
        self._down.append(number)
        self.kill(number)
        yield
        self._down.remove(number)

    @contextlib.contextmanager
    def cut(self, links):
        """Drops the packets of each link, which is a sender and a receiver."""
        self._cuts += links
        self._renew_firewalls(links)
        yield
        for link in links:
            self._cuts.remove(link)
        self._renew_firewalls(links)

    def _renew_firewalls(self, links):
        for receiver in {receiver for _, receiver in links}:
            senders = {sender for sender, to in self._cuts if to == receiver}
            self.hosts[receiver].block(*(f"ip saddr {self.hosts[sender].address}" for sender in senders))

    @contextlib.contextmanager
    def failing_storage(self, numbers, trouble):
        for number in numbers:
            self._troubles[number].append(trouble)
            self._mounts[number].fail(trouble)
        yield
        for number in numbers:
            self._troubles[number].remove(trouble)
            self._storage_back_at[number] = time.monotonic()
            self._mounts[number].fail(next(iter(self._troubles[number]), ""))
