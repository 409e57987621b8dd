"""Runs plain TorchTitan or tuned stock torchft through a trace's schedule, with an ideal script around it.

It learns of a death at once, keeps the spare nodes warm, and saves at the interval of Young and Daly.
"""

import collections
import contextlib
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

from benchmarks import paced
from benchmarks.systems import Nearby, PlacedLighthouse, kill_tree
from benchmarks.trace_node import Order
from tests.harness import ROOT, free_port
from titan_elastic.launch.job import LOCAL_HEARTBEAT_TIMEOUT_MS
from titan_elastic.protocol.saves import optimal_steps

_TRIAL_INTERVAL = 4
_PATIENCE = 180


class _Nodes:
    """Those of one replica."""

    def __init__(self, folder, place):
        self._connection, theirs = multiprocessing.Pipe()
        self.is_warm = self.has_failed = False
        command = [sys.executable, "-m", "benchmarks.trace_node", str(theirs.fileno())]
        with (folder / f"log-{place}").open("a") as log, theirs:
            options = {"stdout": log, "stderr": log, "cwd": ROOT, "pass_fds": [theirs.fileno()]}
            self._process = subprocess.Popen(command, env=os.environ | {paced.FOLDER: str(folder)}, **options)

    def listen(self):
        while self._connection.poll():
            self.is_warm, self.has_failed = True, self._connection.recv() == "failed"

    def run(self, order):
        self.has_failed = False
        self._connection.send(order and tuple(order))

    def kill(self):
        kill_tree(self._process.pid)
        self._process.wait()


class _Peer:
    def __init__(self, folder, settings, places, interval):
        self._folder, self._settings, self._starts = folder, settings, itertools.count()
        self._nodes = {place: _Nodes(folder, place) for place in range(places)}
        self._training = {}
        """By replica or rank, its nodes."""
        self._interval, self._has_begun = interval, False

    def notes(self, field):
        path = self._folder / "notes"
        notes = map(json.loads, (path.read_text() if path.exists() else "").split("\n")[:-1])
        return [note for note in notes if field in note]

    def is_ready(self):
        """Says whether it has a checkpoint, and the whole group trains."""
        is_whole = any(step["members"] == paced.MEMBERS for step in self.notes("members")[-1:])
        return is_whole and self.newest_checkpoint()

    def take(self, move):
        if move.action == "start":
            self._nodes[move.replica] = _Nodes(self._folder, move.replica)
        else:
            self._nodes.pop(move.replica).kill()

    def tend_until(self, condition, patience=_PATIENCE):
        deadline = time.monotonic() + patience
        while not condition():
            assert time.monotonic() < deadline, f"see the logs in {self._folder}"
            for nodes in self._nodes.values():
                nodes.listen()
            warm = [nodes for nodes in self._nodes.values() if nodes.is_warm]
            self._has_begun |= len(warm) == len(self._nodes)  # So that the first members are those that ours has.
            self._tend(warm if self._has_begun else [])
            time.sleep(0.02)

    def close(self):
        for nodes in self._nodes.values():
            nodes.kill()

    def newest_checkpoint(self):
        return max((int(path.parent.name[5:]) for path in self._folder.glob("checkpoint/step-*/.metadata")), default=0)

    def _order(self, kind, replica, replicas, seed, **environ):
        settings = self._settings | {"checkpoint.interval": self._interval, "dataloader.seed": seed}
        common = {"MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": 0, "GLOO_SOCKET_IFNAME": "lo"}
        return Order(kind, replica, replicas, settings, {key: str(each) for key, each in (common | environ).items()})


class Plain(_Peer):
    """Goes on from its checkpoint with the nodes that are warm, however few. It grows just after a checkpoint."""

    _saved = 0

    def failures(self, schedule):
        return len({move.seconds for move in schedule.moves if move.action == "kill" and move.replica < paced.MEMBERS})

    def _tend(self, warm):
        saved, self._saved = self._saved, self.newest_checkpoint()
        is_broken = any(nodes not in warm or nodes.has_failed for nodes in self._training.values())
        can_grow = len(self._training) < min(len(warm), paced.MEMBERS) and self._saved > saved
        if is_broken or can_grow or (warm and not self._training):
            for nodes in warm:
                nodes.run(None)
            self._training = dict(enumerate(warm[: paced.MEMBERS]))
            size, seed, port = len(self._training), next(self._starts), free_port()
            for rank, nodes in self._training.items():
                nodes.run(self._order("plain", rank, size, seed, RANK=rank, WORLD_SIZE=size, MASTER_PORT=port))


class Tuned(_Peer):
    def __init__(self, *arguments):
        self._lighthouse = PlacedLighthouse(Nearby(), LOCAL_HEARTBEAT_TIMEOUT_MS, 10)
        super().__init__(*arguments)

    def failures(self, schedule):
        return whole_losses(schedule)

    def close(self):
        super().close()
        self._lighthouse.shutdown()

    def _tend(self, warm):
        self._training = {id: nodes for id, nodes in self._training.items() if nodes in warm and not nodes.has_failed}
        idle = (nodes for nodes in warm if nodes not in self._training.values())
        for replica, nodes in zip(sorted(set(range(paced.MEMBERS)) - self._training.keys()), idle, strict=False):
            self._training[replica] = nodes
            environ = {"RANK": 0, "WORLD_SIZE": 1, "TORCHFT_LIGHTHOUSE": f"http://{self._lighthouse.address}"}
            nodes.run(
                self._order("tuned", replica, paced.MEMBERS, next(self._starts), MASTER_PORT=free_port(), **environ)
            )


def whole_losses(schedule):
    """Counts the moments at which no replica is left."""
    running = itertools.accumulate(
        (1 if move.action == "start" else -1 for move in schedule.moves), initial=schedule.replicas
    )
    return sum(not count for count in running)


def _usual_step(steps):
    by_process = collections.defaultdict(list)
    for step in steps:
        by_process[step["process"]].append(step)
    pairs = (pair for own in by_process.values() for pair in itertools.pairwise(own))
    return statistics.median(b["time"] - a["time"] for a, b in pairs if a["members"] == b["members"] == paced.MEMBERS)


def _choose_interval(kind, folder, settings, schedule):
    """Times a few saves in a run of its own."""
    folder.mkdir(parents=True)
    with contextlib.closing(kind(folder, settings, paced.MEMBERS, _TRIAL_INTERVAL)) as peer:
        peer.tend_until(lambda: peer.newest_checkpoint() >= 5 * _TRIAL_INTERVAL)
        blocked = statistics.median(save["blocked"] for save in peer.notes("blocked"))
        mtbf = schedule.seconds / max(peer.failures(schedule), 1)
        return optimal_steps(blocked, blocked, _usual_step(peer.notes("members")), mtbf)


def replay(kind, folder, settings, schedule):
    """Leaves the last weights in `folder`. Gives the batches before the trace, the usual step and the interval."""
    interval = _choose_interval(kind, folder / "trial", settings, schedule)
    with contextlib.closing(kind(folder, settings, schedule.replicas, interval)) as peer:
        peer.tend_until(peer.is_ready)
        began, before = time.monotonic(), peer.notes("batches")[-1]["batches"]
        for move in [*schedule.moves, None]:
            due = began + (move.seconds if move else schedule.seconds)
            peer.tend_until(lambda due=due: time.monotonic() >= due, schedule.seconds + 1)
            if move:
                peer.take(move)
        (folder / "end").touch()
        peer.tend_until(lambda: any(folder.glob("last/*.pt")))
        return before, _usual_step(peer.notes("members")), interval
