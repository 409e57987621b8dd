"""Members of a sync that are threads of one process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch


class ThreadPeers:
    """The collectives of `Peers`, in host memory, for one member."""

    device = torch.device("cpu")

    def __init__(self, position, offered, barrier):
        self.position, self.members, self._barrier = position, offered, barrier

    def gather(self, tensor):
        self.members[self.position] = tensor.clone()
        self._barrier.wait()
        tensors = list(self.members)
        self._barrier.wait()
        return tensors

    def deal_out(self, tensor):
        return torch.stack([theirs[self.position] for theirs in self.gather(tensor)])

    def add_up(self, tensor):
        tensor.copy_(sum(self.gather(tensor)))


def among_threads(size, member):
    """Gives what `member(peers)` returns for each."""
    offered, barrier = [None] * size, threading.Barrier(size, timeout=30)
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(member, [ThreadPeers(position, offered, barrier) for position in range(size)]))
