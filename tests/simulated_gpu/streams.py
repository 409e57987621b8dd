"""Streams and events, as vector clocks. A clock maps each stream to how many of its operations came before."""

import contextlib
from dataclasses import dataclass

import torch

from tests.simulated_gpu.machine import Machine, where

_PATIENCE = 120


def merge(clock, other):
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


@dataclass(eq=False)
class Queued:
    """An operation that has not run yet. A collective has no `run`: it stays until it is given to `finish`."""

    stream: "Stream"
    clock: dict
    run: object = None

    def precedes(self, clock):
        return clock.get(self.stream, 0) >= self.clock[self.stream]


def is_held_up(gpu, clock, but=None):
    return any(queued is not but and queued.precedes(clock) for queued in gpu.queued)


def finish(gpu, collective):
    """Ends a collective, and runs what waited for nothing else."""
    with gpu.lock, torch._C._DisableTorchDispatch(), torch.no_grad():
        waiting, gpu.queued = [queued for queued in gpu.queued if queued is not collective], []
        for queued in waiting:
            if queued.run and not is_held_up(gpu, queued.clock):
                queued.run()
            else:
                gpu.queued.append(queued)
        gpu.lock.notify_all()


def wait_for(gpu, clock):
    """Blocks until all that precedes `clock` has run. That alone orders nothing."""
    with gpu.lock:
        if not gpu.lock.wait_for(lambda: not is_held_up(gpu, clock), _PATIENCE):
            gpu.fault(fault := f"hang: {where()} waits for a collective that is neither joined nor aborted")
            raise RuntimeError(fault)


def synchronize(gpu, clock, what):
    with gpu.lock:
        clock = dict(clock)
        gpu.count_synchronisation(what)
        wait_for(gpu, clock)
        merge(gpu.host_clock, clock)


def query(gpu, clock):
    with gpu.lock:
        if passed := not is_held_up(gpu, clock):
            merge(gpu.thread.polled, clock)
        return passed


def tell_other_threads(gpu):
    if gpu.thread.polled:
        polled, gpu.thread.polled = gpu.thread.polled, {}
        with gpu.lock:
            merge(gpu.host_clock, polled)


class Stream:
    device_type = 1  # CUDA's number.

    def __init__(self, device=None, priority=0, *, name=None):
        self.gpu = gpu = Machine.current
        self.device_index = gpu.index(device)
        self.device = torch.device("cuda", self.device_index)
        self.name = name or f"the stream made at {where()}"
        self.clock = {}
        self.freed = []
        """Other streams' uses of memory that has gone back to this stream's pool."""
        self.cuda_stream = self.stream_id = len(gpu.streams)
        self._entered = []
        gpu.streams.append(self)

    def __repr__(self):
        return self.name

    def __enter__(self):
        self._entered.append(use_stream(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error):
        self._entered.pop().__exit__(*error)

    def issue(self):
        """Counts an operation, which follows all that the host has waited for."""
        merge(self.clock, self.gpu.host_clock)
        merge(self.clock, self.gpu.thread.polled)
        self.clock[self] = self.clock.get(self, 0) + 1

    def wait_event(self, event):
        with self.gpu.lock:
            merge(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        synchronize(self.gpu, self.clock, "Stream.synchronize")

    def query(self):
        return query(self.gpu, self.clock)

    def is_capturing(self):
        return False


class Event:
    def __init__(self, *_, **options):
        self.gpu = Machine.current
        self.clock = {}

    def record(self, stream=None):
        with self.gpu.lock:
            self.clock = dict((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        synchronize(self.gpu, self.clock, "Event.synchronize")

    def query(self):
        return query(self.gpu, self.clock)

    def elapsed_time(self, other):
        return 0.0


def default_stream(device=None):
    gpu = Machine.current
    index = gpu.index(device)
    with gpu.lock:
        if index not in gpu.default_streams:
            gpu.default_streams[index] = Stream(index, name=f"the default stream of cuda:{index}")
        return gpu.default_streams[index]


def current_stream(device=None):
    gpu = Machine.current
    return gpu.thread.streams.get(gpu.index(device)) or default_stream(device)


def set_stream(stream):
    stream.gpu.thread.streams[stream.device_index] = stream


@contextlib.contextmanager
def use_stream(stream):
    if stream is None:
        yield
        return
    stream.gpu.own_device()  # CUDA's context asks for the thread's device, to return to it.
    before = current_stream(stream.device)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)


def synchronize_device(device=None):
    gpu, clock = Machine.current, {}
    with gpu.lock:
        for stream in gpu.streams:
            if stream.device_index == gpu.index(device):
                merge(clock, stream.clock)
        synchronize(gpu, clock, "synchronize")
