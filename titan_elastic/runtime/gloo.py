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


class GlooGroup:
    """Beside a GPU, a thread hands each operation to gloo once its copy has arrived, and in the order of the calls."""

    AT_ONCE = upstream.GLOO_THREADS

    def __init__(self, host: str, timeout: float, computes_on: torch.device) -> None:
        self._group = upstream.new_gloo_group(host, timeout)
        self._device = computes_on
        self._latest: Any = None
        self._waiting: queue.SimpleQueue[tuple[Event | None, Callable[[], Any], Future[Any]] | None] | None = None
        if computes_on.type != "cpu":
            self._waiting = queue.SimpleQueue()
            in_background(self._hand_on, "gloo")

    @property
    def is_busy(self) -> bool:
        """Says whether the latest collective is still under way. Any thread may ask."""
        return (latest := self._latest) is not None and not latest.is_completed()

    def connect(self, store: str, key: int, position: int, size: int) -> None:
        upstream.connect_group(self._group, store, key, position, size)

    def begin(self, name: str, *arguments: Any, follows_stream: bool) -> Callable[[], object]:
        """Starts a collective, and gives a call that blocks until it has ended."""

        def collective(*arguments: Any) -> Any:
            self._latest = work = getattr(self._group, name)(*arguments)
            return work

        if self._waiting is None:
            return collective(*arguments).wait  # type: ignore[no-any-return]
        work: Future[Callable[[], object]] = Future()
        self._waiting.put((Event(self._device) if follows_stream else None, lambda: collective(*arguments), work))
        return lambda: work.result()()

    def abort(self) -> None:
        """Does not block. Operations under way may go on writing to their tensors."""
        self._latest = None
        if self._waiting is not None:
            self._waiting.put(None)
        in_background(self._group.abort, "peers-abort")  # It waits for the operation that the group is stuck in.

    def _hand_on(self) -> None:
        assert self._waiting is not None
        take_device(self._device)
        while item := self._waiting.get():
            copied, begin, work = item
            try:
                if copied:
                    copied.synchronize()
                work.set_result(begin().wait)
            except Exception as error:  # Kept in the future, its traceback would make a cycle with the tensors in it.
                work.set_result(functools.partial(_fail, brief(error)))
            del item, begin, work  # They hold the tensors.


def _fail(why: str) -> None:
    raise ConnectionError(why)
