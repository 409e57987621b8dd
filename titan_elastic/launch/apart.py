"""Does work on storage in a child process, so that the caller neither waits for it nor gets its errors.

A thread would not do: one that is stuck in a FUSE mount keeps its process from exiting.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Generic, NoReturn, TypeVar

import psutil

from titan_elastic.job.background import brief, in_background
from titan_elastic.job.signals import die_with_parent

T = TypeVar("T")
_STALL_SECONDS = 10.0
_POLL_SECONDS = 0.1


class Apart(Generic[T]):
    """Runs a generator in a forked process, and hands out what it yields."""

    def __init__(self, produce: Callable[[], Iterable[T]]) -> None:
        self.over = False
        self.problem = ""
        """What ended the generator before its time."""
        self._items, sender = multiprocessing.Pipe(duplex=False)
        parent = os.getpid()
        self.pid = os.fork()
        if not self.pid:
            _produce(produce, sender, parent)
        sender.close()

    def take(self, seconds: float = 0.0) -> list[T]:
        """Gives the next item if it comes within `seconds`, in a list, or else an empty one."""
        try:
            if not self.over and self._items.poll(seconds):
                self.problem, items = self._items.recv()
                return list(items)
        except (EOFError, OSError):
            self.over = True
        return []

    def close(self) -> None:
        self._items.close()
        os.kill(self.pid, signal.SIGKILL)
        in_background(lambda: os.waitpid(self.pid, 0), "reaper")


def attempt(call: Callable[[], T], cancelled: Callable[[], object] = bool) -> T:
    """Gives what `call` gives in a forked process. Raises OSError if it fails, stalls or is cancelled.

    It may take as long as it likes, while it uses the CPU: a long history takes minutes to check.
    """
    with contextlib.closing(Apart(lambda: [call()])) as work:
        used, since = 0.0, time.monotonic()
        while not (answers := work.take(_POLL_SECONDS)):
            if work.over or cancelled():
                raise OSError(work.problem or "it was interrupted")
            if (total := sum(psutil.Process(work.pid).cpu_times()[:2])) > used + 0.05:
                used, since = total, time.monotonic()
            elif time.monotonic() > since + _STALL_SECONDS:
                raise TimeoutError(f"no answer for {_STALL_SECONDS:.0f} s")
        return answers[0]


def _produce(produce: Callable[[], Iterable[T]], sender: Connection, parent: int) -> NoReturn:
    try:
        die_with_parent(parent, signal.SIGKILL)
        # Stuck, it must hold nothing of its parent's open: whoever reads the parent's output waits for its end.
        gc.freeze()
        nowhere = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):
            os.dup2(nowhere, descriptor)
        os.closerange(3, sender.fileno())
        os.closerange(sender.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        for item in produce():
            sender.send(("", [item]))
    except Exception as error:
        sender.send((brief(error), []))
    finally:
        os._exit(0)
