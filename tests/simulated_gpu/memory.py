"""Where each storage lies, and the happens-before check over its bytes."""

import functools
import threading
import weakref
from typing import NamedTuple

import torch

from tests.simulated_gpu import streams
from tests.simulated_gpu.machine import Machine, where

real_device = torch._C.TensorBase.device.__get__
CPU = torch.device("cpu")


class Access(NamedTuple):
    tick: int
    what: str


class Block:
    """The tag on a storage. `index` is its device's, or None on the host."""

    def __init__(self, gpu, storage, index, *, pinned=False, guessed=False):
        self.gpu, self.pinned, self.size = gpu, pinned, 0
        self.index = self.stream = None
        self.guessed = guessed
        """Made by C++ from another tensor's options, so it lies wherever it is first used, or else at `guess`."""
        self.guess = index
        self.accesses = {}
        """By stream, and then by first byte, end and whether it wrote."""
        self.recorded = set()
        """The streams that the allocator waits for before it reuses the memory."""
        self._inherited = []
        self._account = None
        self._storage = weakref.ref(storage)
        storage._simulated = self
        if pinned:
            gpu.pinned[storage.data_ptr()] = weakref.ref(self)
        if not guessed:
            self.settle(index)

    def settle(self, index):
        self.index, self.guessed = index, False
        kind = "device" if index is not None else "pinned" if self.pinned else "pageable"
        self._account = kind, self.gpu.thread.device if index is None else index
        self.resize(self._storage().nbytes())

    def resize(self, size):
        if self.guessed or size == self.size:
            return
        with self.gpu.lock:
            self.__del__()
            self.size, self.accesses, self.recorded = size, {}, set()
            self.gpu.alive[self._account] += _held(size, self.pinned)
            self.gpu.note_memory()
            if size and self.index is not None:
                self.stream = pool = streams.current_stream(self.index)
                pool.freed[:] = [(stream, use) for stream, use in pool.freed if use.tick > self._known(pool, stream)]
                self._inherited = list(pool.freed)

    def __del__(self):
        if self.size:
            unsafe = {stream: uses for stream, uses in self.accesses.items() if stream not in self.recorded}
            size = _held(self.size, self.pinned)
            self.gpu.freed.append(functools.partial(_free, self.gpu, self._account, size, self.stream, unsafe))

    def access(self, start, end, stream, writes, name):
        """Checks and notes a use by the stream's latest operation, or by the host if `stream` is None."""
        if self.index is None and not self.pinned:
            return
        by = stream or f"the host's thread {threading.current_thread().name}"
        what = f"{name} {'writes' if writes else 'reads'} at {where()}, on {by}"
        for other, use in self._inherited:
            if use.tick > self._known(stream, other) and (other, use) in self.stream.freed:
                self.stream.freed.remove((other, use))
                self.gpu.fault(f"freed too early: {use.what}. Its memory may be reused where {what}")
        self._inherited = []
        for other, uses in self.accesses.items():
            if other is stream or not uses or next(reversed(uses.values())).tick <= self._known(stream, other):
                continue
            known = self._known(stream, other)
            for (first, last, wrote), use in reversed(uses.items()):
                if use.tick <= known:
                    break
                if (writes or wrote) and first < end and start < last:
                    self.gpu.fault(f"race: {what}, with no order after {use.what}")
        if stream:
            uses = self.accesses.setdefault(stream, {})
            uses.pop((start, end, writes), None)  # So that they stay in the order of their ticks.
            uses[start, end, writes] = Access(stream.clock[stream], what)

    def _known(self, stream, other):
        return max(self.gpu.known_to_host(other), stream.clock.get(other, 0) if stream else 0)


def _held(size, pinned):
    return 1 << (size - 1).bit_length() if pinned and size else size


def _free(gpu, account, size, pool, accesses):
    gpu.alive[account] -= size
    if pool:
        pool.freed += [(s, next(reversed(uses.values()))) for s, uses in accesses.items() if s is not pool and uses]


def local(tensor):
    """Gives the plain tensor within a DTensor or the result of a functional collective."""
    while type(tensor) is not torch.Tensor:
        inner = getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))
        if inner is None:
            break
        tensor = inner
    return tensor


def block_of(tensor):
    if tensor.layout != torch.strided or not torch._C._has_storage(tensor):
        return None
    block = getattr(tensor.untyped_storage(), "_simulated", None)
    return block if block and block.gpu is Machine.current else None


def index_of(tensor):
    """Gives the number of the tensor's device, or None if it is on the host."""
    if (block := block_of(local(tensor))) is None:
        return None
    if block.guessed:
        block.settle(block.guess)
    return block.index


def is_pinned(tensor, device=None):
    return bool((block := block_of(local(tensor))) and block.pinned)


def touch(tensor, stream, writes, name):
    """Checks a use of all from the tensor's first byte to its last."""
    if tensor.numel() and (block := block_of(tensor)):
        first, width = tensor.storage_offset(), tensor.element_size()
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        block.access(first * width, (last + 1) * width, stream, writes, name)


def touch_address(gpu, address, size, writes, name):
    """Checks the host's use of memory that may be a view of a pinned tensor."""
    with gpu.lock:
        for start, reference in list(gpu.pinned.items()):
            if (block := reference()) is None:
                del gpu.pinned[start]
            elif start <= address < start + block.size:
                block.access(address - start, address - start + size, None, writes, name)
