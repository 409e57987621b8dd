"""The state of one simulation: each thread's device and streams, the host's clock, the counts and the faults."""

import contextlib
import sys
import threading
from collections import Counter, deque
from pathlib import Path

import torch

from tests.simulated_gpu.counts import Counts, Synchronisation

DEVICES = 8
_ROOT = f"{Path(__file__).parents[2]}/"
_HERE = f"{Path(__file__).parent}/"


class Faults(AssertionError):
    pass


class _Thread(threading.local):
    def __init__(self):
        self.device = None
        self.streams = {}
        self.names_device = False
        """Whether Python code named the device of the call under way. C++ says "cpu" for the simulated one too."""
        self.last_used = None
        self.polled = {}
        """What its queries showed. A watchdog that polls must not put the other threads in order by chance."""


class Machine:
    current = None
    device = torch.device("cuda", 0)

    def __init__(self, values):
        self.values = values
        self.lock = threading.Condition()
        self.thread = _Thread()
        self.host_clock = {}
        """For each stream, how many of its operations the host has waited for."""
        self.default_streams = {}
        self.streams = []
        self.queued = []
        """The operations that have not run yet, in the order in which they were issued."""
        self.pinned = {}
        self.freed = deque()
        """Filled by the garbage collector, which may interrupt anything, and emptied under the lock."""
        self.alive = Counter()
        self.random = {}
        self.nccl_groups = []
        """Every stand-in for NCCL that was made."""
        self.counts = Counts()
        self.on_fault = lambda fault: None
        self._counting = [self.counts]
        self._faults = {}

    @contextlib.contextmanager
    def counting(self, device=None):
        """Counts what all threads do within the block, or those that took `device`."""
        counts = Counts(getattr(device, "index", device))
        with self.lock:
            self._counting = [*self._counting, counts]
            self.note_memory()
        try:
            yield counts
        finally:
            with self.lock:
                self._counting = [other for other in self._counting if other is not counts]

    def counters(self):
        return [counts for counts in self._counting if counts.device in (None, self.thread.device)]

    def count_synchronisation(self, what):
        for counts in self.counters():
            counts.synchronisations.append(Synchronisation(threading.current_thread().name, what, where()))

    def note_memory(self):
        while self.freed:
            self.freed.popleft()()
        for counts in self._counting:
            now = Counter()
            for (kind, owner), size in self.alive.items():
                now[kind] += size if counts.device in (None, owner) else 0
            now["host"] = now["pinned"] + now["pageable"]
            counts.peak |= now

    def known_to_host(self, stream):
        return max(self.host_clock.get(stream, 0), self.thread.polled.get(stream, 0))

    def index(self, device=None):
        """Gives the number of a device, or of this thread's own."""
        device = torch.device(device).index if isinstance(device, str | torch.device) else device
        return self.own_device() if device is None else device

    def own_device(self):
        if self.thread.device is None:
            self.fault(f"no set_device: thread {threading.current_thread().name} uses the device at {where()}")
        return self.thread.device or 0

    def fault(self, text):
        if text not in self._faults:
            self._faults[text] = None
            self.on_fault(text)

    def take_faults(self):
        """Gives the faults so far, and forgets them. Each begins with its kind and a colon."""
        faults, self._faults = list(self._faults), {}
        return faults


def where():
    """Names the innermost line of this project that is being run, and the library's line below it."""
    frame, found = sys._getframe(1), []
    while frame:
        name = frame.f_code.co_filename
        if not name.startswith(_HERE) or name.startswith(f"{_HERE}test_"):
            if name.startswith(_ROOT) and "site-packages" not in name and not name.endswith("runtime/devices.py"):
                return " > ".join([f"{name.removeprefix(_ROOT)}:{frame.f_lineno}", *found])
            found = found or [f"{name.rpartition('/')[2]}:{frame.f_lineno}"]
        frame = frame.f_back
    return "".join(found)
