"""A gloo group between replicas, whose tensors in host memory a GPU may still be filling."""

import functools
import queue
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from titan_elastic.job.background import brief, in_background
from titan_elastic.runtime import upstream
from titan_elastic.runtime.devices import Event, take_device
from titan_elastic.runtime.star import Star

_LEAST_FOR_A_STAR = 5
_LARGEST_FOR_A_STAR = 1 << 15


class GlooGroup:
    """Beside a GPU, a thread hands each operation to gloo once its copy has arrived, and in the order of the calls."""

    AT_ONCE = upstream.GLOO_THREADS

    def __init__(self, host: str, timeout: float, computes_on: torch.device) -> None:
        self._group = upstream.new_gloo_group(host, timeout)
        self._device = computes_on
        self._star: Star | None = None
        self._sums: list[Any] = []
        self._waiting: queue.SimpleQueue[tuple[Event, Callable[[], Any], Future[Any]] | None] | None = None
        if computes_on.type != "cpu":
            self._waiting = queue.SimpleQueue()
            in_background(self._hand_on, "gloo")

    @property
    def is_busy(self) -> bool:
        """Says whether a reduction is under way. Any thread may ask."""
        return any(not work.is_completed() for work in self._sums)

    def connect(self, store: str, key: int, position: int, size: int) -> None:
        self._star = Star(self._group, position, size) if size >= _LEAST_FOR_A_STAR else None
        upstream.connect_group(self._group, store, key, position, size)

    def begin(self, name: str, *arguments: Any) -> Callable[[], object]:
        """Starts a collective, and gives a call that blocks until it has ended."""
        if self._waiting is None:
            return self._begin(name, *arguments)
        work: Future[Callable[[], object]] = Future()
        begin = functools.partial(self._begin, name, *arguments)
        self._waiting.put((Event(self._device), begin, work))
        return lambda: work.result()()

    def abort(self) -> None:
        """Does not block. Operations under way may go on writing to their tensors."""
        self._sums = []
        if self._waiting is not None:
            self._waiting.put(None)
        in_background(self._group.abort, "peers-abort")  # It waits for the operation that the group is stuck in.

    def _begin(self, name: str, *arguments: Any) -> Callable[[], object]:
        if self._star and name == "allreduce" and arguments[0][0].nbytes <= _LARGEST_FOR_A_STAR:
            return self._star.add_up(arguments[0][0], arguments[-1].timeout)
        work = getattr(self._group, name)(*arguments)
        self._sums = [each for each in self._sums if not each.is_completed()] + [work]
        return work.wait  # type: ignore[no-any-return]

    def _hand_on(self) -> None:
        assert self._waiting is not None
        take_device(self._device)
        while item := self._waiting.get():
            copied, begin, work = item
            try:
                copied.synchronize()
                work.set_result(begin())
            except Exception as error:  # Kept in the future, its traceback would make a cycle with the tensors in it.
                work.set_result(functools.partial(_fail, brief(error)))
            del item, begin, work  # They hold the tensors.


def _fail(why: str) -> None:
    raise ConnectionError(why)
