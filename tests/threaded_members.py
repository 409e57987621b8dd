"""Members of a sync that are threads of one process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from titan_elastic.protocol.effects import Exchange, Offer
from titan_elastic.protocol.guards import Measure, Origin
from titan_elastic.runtime.reduction import Contribution


class ThreadPeers:
    """The collectives of `Peers`, in host memory, for one member."""

    device = torch.device("cpu")

    def __init__(self, position, offered, barrier):
        self.position, self.members, self._barrier = position, offered, barrier

    def gather(self, tensor):
        return self._gather(tensor.clone())

    def _gather(self, own):
        self.members[self.position] = own
        self._barrier.wait()
        found = list(self.members)
        self._barrier.wait()
        return found

    def connect(self):
        pass

    def swap(self, note):
        return self._gather(json.loads(json.dumps(note)))

    def deal_out(self, tensor):
        return torch.stack([theirs[self.position] for theirs in self.gather(tensor)])

    def add_up(self, tensor):
        tensor.copy_(sum(self.gather(tensor)))


class Echo:
    """Stands for two members, of which the other sends what this one does."""

    members, position = (0, 1), 0

    def __init__(self, device):
        self.device, self.collectives = device, 0

    def connect(self):
        pass

    def swap(self, note):
        return [note, note]

    def add_up(self, tensor):
        self.collectives += 1

    def deal_out(self, tensor):
        self.collectives += 1
        return tensor.clone()

    def gather(self, tensor):
        self.collectives += 1
        return [tensor.clone(), tensor.clone()]


def exchange(reduction, weight=1.0):
    """Swaps offers as a member of that weight. Says whether the outer gradients have been reduced already."""
    origin = Origin(0, "", "", [])
    reduction.own = Contribution(Offer(1, Measure(0, 0.0, 0.0, origin, origin), 0.0, weight=weight))
    return reduction.exchange(Exchange("state", abstain=not weight)).reduced


def among_threads(size, member):
    """Gives what `member(peers)` returns for each."""
    offered, barrier = [None] * size, threading.Barrier(size, timeout=30)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, [ThreadPeers(position, offered, barrier) for position in range(size)]))
