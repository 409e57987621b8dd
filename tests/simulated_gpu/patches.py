"""Puts the simulation in the place of CUDA, and takes it out again."""

import contextlib
import functools
import queue
import socket
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo  # Imported during a simulation, these would keep its replacements for good.
import torch.distributed.fsdp
from torch.distributed.tensor import _dispatch

from tests.simulated_gpu import nccl, streams, tensors
from tests.simulated_gpu.machine import DEVICES, Faults, Machine
from tests.simulated_gpu.memory import touch_address
from tests.simulated_gpu.operations import release_this_thread, watch_this_thread
from titan_elastic.job import background


@contextlib.contextmanager
def simulated_gpu(*, values=True):
    """Gives the `Machine`. This thread has taken its first device. For `values=False`, see hollow.py."""
    assert Machine.current is None, "one simulation at a time"
    gpu = Machine(values)
    gpu.thread.device = 0
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in [*tensors.replacements(), *nccl.replacements(), *_cuda(gpu), *_host(gpu)]:
            patch.setattr(owner, name, value, raising=False)
        Machine.current = gpu
        watch_this_thread()
        try:
            yield gpu
        finally:
            for group in gpu.nccl_groups:
                group.abort()
            release_this_thread()
            Machine.current = None
    if faults := gpu.take_faults():
        raise Faults("\n".join(faults[:20]))


def _cuda(gpu):
    def set_device(device):
        watch_this_thread()
        gpu.thread.device = gpu.index(device)

    @contextlib.contextmanager
    def on_device(device):
        before, gpu.thread.device = gpu.thread.device, gpu.index(device)
        try:
            yield
        finally:
            gpu.thread.device = before

    def seed_all(seed):
        gpu.random = dict.fromkeys(range(DEVICES), (int(seed), 0))

    def get_rng_state(device=None):
        return torch.tensor(list(struct.pack("QQ", *gpu.random.get(gpu.index(device), (0, 0)))), dtype=torch.uint8)

    def set_rng_state(state, device=None):
        gpu.random[gpu.index(device)] = struct.unpack("QQ", bytes(state.tolist()))

    def memory_stats(device=None):
        peak = gpu.counts.peak["device"]
        return {"active_bytes.all.peak": peak, "reserved_bytes.all.peak": peak, "num_alloc_retries": 0, "num_ooms": 0}

    def nothing(*_):
        return None

    card = SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=80 << 30, multi_processor_count=108)
    both = {
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_stream": streams.current_stream,
        "set_stream": streams.set_stream,
        "synchronize": streams.synchronize_device,
        "memory_stats": memory_stats,
        "empty_cache": nothing,
        "reset_peak_memory_stats": nothing,
    }
    cuda = {
        "_lazy_init": nothing,
        "init": nothing,
        "mem_get_info": lambda device=None: (card.total_memory - gpu.counts.peak["device"], card.total_memory),
        "is_initialized": lambda: True,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.use_stream,
        "default_stream": streams.default_stream,
        "is_current_stream_capturing": lambda: False,
        "set_device": set_device,
        "current_device": gpu.own_device,
        "device": on_device,
        "get_device_properties": lambda device=None: card,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "is_bf16_supported": lambda including_emulation=True: True,
        "manual_seed": seed_all,
        "manual_seed_all": seed_all,
        "get_rng_state": get_rng_state,
        "set_rng_state": set_rng_state,
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "set_device_index": set_device,
        "current_device_index": gpu.own_device,
        "device_index": on_device,
    }
    yield from ((torch.cuda, name, value) for name, value in (both | cuda).items())
    yield from ((torch.accelerator, name, value) for name, value in (both | accelerator).items())
    yield torch, "Event", streams.Event
    yield torch, "Stream", streams.Stream
    # As an operator of a higher order, it would draw behind the simulation's back.
    yield _dispatch, "run_dtensor_rng_op", _dispatch.run_dtensor_rng_op.py_kernels[torch._C.DispatchKey.CUDA]


def _host(gpu):
    """Follows the threads that are started, what they tell each other, and the bytes that sockets move."""

    def start(thread, real=threading.Thread.start):
        for counts in gpu.counters():
            counts.threads.append(thread.name)
        real(thread)

    def begin(thread, real=threading.Thread._bootstrap_inner):
        watch_this_thread()
        real(thread)
        streams.tell_other_threads(gpu)

    def notify(condition, n=1, real=threading.Condition.notify):  # Events, futures and `Queue` come here.
        streams.tell_other_threads(gpu)
        real(condition, n)

    class SimpleQueue(queue.SimpleQueue):
        def put(self, item, block=True, timeout=None):
            streams.tell_other_threads(gpu)
            super().put(item)

    def checked(name, writes):
        real = getattr(socket.socket, name)

        @functools.wraps(real)
        def call(connection, buffer, *args, **options):
            if gpu.pinned and not isinstance(buffer, bytes | bytearray):
                view = np.frombuffer(buffer, np.uint8)
                touch_address(gpu, view.ctypes.data, (writes and args and args[0]) or view.size, writes, name)
            return real(connection, buffer, *args, **options)

        return socket.socket, name, call

    yield threading.Thread, "start", start
    yield threading.Thread, "_bootstrap_inner", begin
    yield threading.Condition, "notify", notify
    yield queue, "SimpleQueue", SimpleQueue
    yield background, "_idle", []  # The threads that it kept from before are not watched.
    yield from (checked("recv_into", True), checked("send", False), checked("sendall", False))
