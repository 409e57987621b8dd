"""Strikes a cluster with bursts of random faults and commands. The plan is seeded; the timing cannot be."""

import collections
import contextlib
import json
import signal
import time

from tests.launching import send
from tests.soak.cluster import HEAD, SPARE

_HOSTS = range(SPARE + 1)
_LENGTHS = (0.2, 1, 1, 3, 3, 7, 12)
"""In seconds, on both sides of the default timeouts."""


def _both_ways(one, others):
    return [link for other in others if other != one for link in ((one, other), (other, one))]


class Faults:
    """Each public method strikes a host, and gives a context that lasts as long as the fault does, or None."""

    def __init__(self, cluster, rng):
        self._cluster, self._rng = cluster, rng

    def kill_a_trainer(self, host):
        trainers = self._cluster.processes(host, trainers=True)
        send(trainers[self._rng.randrange(self._cluster.job.ranks) :][:1], signal.SIGKILL)

    def kill_all_trainers(self, _):
        send([each for host in _HOSTS for each in self._cluster.processes(host, trainers=True)], signal.SIGKILL)

    def kill_a_host(self, host):
        return self._cluster.down(host)

    def kill_all_hosts(self, _):
        for host in _HOSTS:
            self._cluster.kill(host)

    def kill_the_lighthouse(self, _):
        return self._cluster.down(HEAD)

    def preempt_a_host(self, host):
        self._cluster.replicas[host].signal(signal.SIGTERM)

    def preempt_all_hosts(self, _):
        for host in _HOSTS:
            self.preempt_a_host(host)

    def freeze_a_trainer(self, host):
        return self._frozen(self._cluster.processes(host, trainers=True)[-1:])

    def freeze_a_host(self, host):
        return self._frozen(self._cluster.processes(host))

    @contextlib.contextmanager
    def lose_a_host_silently(self, host):
        with self.cut_off_a_host(host), self._cluster.down(host):
            yield

    def cut_off_a_host(self, host):
        return self._cluster.cut(_both_ways(host, [*_HOSTS, HEAD]))

    def cut_a_link(self, host):
        return self._cluster.cut(_both_ways(host, [self._other_than(host)]))

    def cut_a_link_one_way(self, host):
        return self._cluster.cut([(host, self._other_than(host))])

    def cut_off_the_lighthouse(self, host):
        return self._cluster.cut(_both_ways(host, [HEAD]))

    def split_the_hosts(self, host):
        half = {host, self._other_than(host)}
        return self._cluster.cut([link for one in half for link in _both_ways(one, {*_HOSTS} - half)])

    def stall_storage(self, host):
        return self._cluster.failing_storage(self._rng.choice([[host], _HOSTS]), "hang")

    def fail_storage(self, host):
        return self._cluster.failing_storage(self._rng.choice([[host], _HOSTS]), self._rng.choice(["EIO", "ESTALE"]))

    def fill_storage(self, _):
        return self._cluster.failing_storage(_HOSTS, "ENOSPC")

    def _other_than(self, host):
        return self._rng.choice([other for other in _HOSTS if other != host])

    @staticmethod
    @contextlib.contextmanager
    def _frozen(processes):
        send(processes, signal.SIGSTOP)
        yield
        send(processes, signal.SIGCONT)


_KINDS = [name for name in vars(Faults) if not name.startswith("_")]
_COMMANDS = ["save", "pause", "drain", "resize", "resize", "set"]


class Storm:
    def __init__(self, cluster, rng, diary):
        """`diary` is a file that gets a line for each thing that is done, to read beside the job's history."""
        self._cluster, self._rng, self._diary = cluster, rng, diary
        self._faults = Faults(cluster, rng)
        self._kinds, self._commands = self._deal(_KINDS), self._deal(_COMMANDS)
        self.struck, self.done = collections.Counter(), collections.Counter()

    @property
    def has_done_everything(self):
        return set(self.struck) == set(_KINDS) and set(+self.done) >= set(_COMMANDS)

    def _deal(self, cards):
        """Gives all in a random order, again and again, so that even a short storm has every kind."""
        while True:
            yield from self._rng.sample(cards, len(cards))

    def burst(self):
        """Runs up to four faults, and often a command, which all overlap. All of it is over when this returns."""
        acts = [
            self._fault(next(self._kinds), self._rng.choice(_HOSTS), self._rng.choice(_LENGTHS))
            for _ in range(self._rng.randint(1, 4))
        ]
        acts += [self._command(next(self._commands))] * (self._rng.random() < 0.6)
        due = {act: time.monotonic() + self._rng.uniform(0, 2) for act in acts}
        while due:
            self._cluster.tend()
            time.sleep(0.02)
            for act in [act for act, at in due.items() if at <= time.monotonic()]:
                if (seconds := next(act, None)) is None:
                    del due[act]
                else:
                    due[act] = time.monotonic() + seconds

    def _fault(self, kind, host, seconds):
        self._note(fault=kind, host=host)
        self.struck[kind] += 1
        if lasting := getattr(self._faults, kind)(host):
            with lasting:
                yield seconds
            self._note(over=kind, host=host)

    def _command(self, name):
        arguments = {
            "drain": [self._rng.choice(_HOSTS)],
            "resize": [self._rng.choice([size for size in (2, 3, 3, 4) if size != self._cluster.size])],
            "set": ["checkpoint.interval", self._rng.choice([24, 48, 96])],
        }
        code = yield from self._give(name, *arguments.get(name, []))
        if name == "pause" and code != 1:
            yield 1
            while (yield from self._give("resume")):
                yield 0.5

    def _give(self, *words):
        self._note(command=words)
        process = self._cluster.ctl(*words, "--wait=200")
        while process.poll() is None:
            yield 0.05
        self._note(command=words, code=process.returncode)
        assert process.returncode in (0, 1, 3), words
        self.done[words[0]] += process.returncode == 0
        return process.returncode

    def _note(self, **fields):
        with self._diary.open("a") as file:
            print(json.dumps({"time": time.time()} | fields), file=file)
