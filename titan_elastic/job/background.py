"""Runs blocking calls that the caller may have to abandon."""

import functools
import logging
import os
import queue
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

logger = logging.getLogger(__name__)
T = TypeVar("T")
U = TypeVar("U")
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any], str]]
_idle: list[_Inbox] = []
"""The inboxes of the kept threads that have nothing to do."""
os.register_at_fork(after_in_child=_idle.clear)
_STARTED_AT_ONCE = 8
"""More kept threads than a healthy step has calls under way. So no step starts one, however its calls overlap."""
_GLOO_NOISE = re.compile(r"\[\S*/gloo/\S+:\d+\] |\. This is typically caused by a remote worker .*")
"""The place in gloo's source, and its advice, which surround the error that a peer's death gives."""


def in_background(call: Callable[[], T], name: str) -> Future[T]:
    """Runs `call` in a daemon thread.

    Unlike an executor's, this thread holds up neither a later call nor the process's exit.
    """
    future: Future[T] = Future()
    threading.Thread(target=_settle, args=(call, future), name=name, daemon=True).start()
    return future


def in_kept_thread(call: Callable[[], T], name: str) -> Future[T]:
    """Runs `call` as `in_background` does, in a thread that is kept for later calls. Use it for each step's work."""
    future: Future[T] = Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox, *others = (_start_kept_thread() for _ in range(_STARTED_AT_ONCE))
        _idle.extend(others)
    inbox.put((call, future, name))
    return future


def then(future: Future[T], convert: Callable[[T], U]) -> Future[U]:
    """Gives a future for the converted result of another. It fails if that one does."""
    converted: Future[U] = Future()
    future.add_done_callback(lambda done: _settle(lambda: convert(done.result()), converted))
    return converted


def _start_kept_thread() -> _Inbox:
    inbox: _Inbox = queue.SimpleQueue()
    threading.Thread(target=_serve_calls, args=(inbox,), name="idle", daemon=True).start()
    return inbox


def _serve_calls(inbox: _Inbox) -> None:
    def run(call: Callable[[], Any], name: str) -> Any:
        threading.current_thread().name = name
        try:
            return call()
        finally:  # Before the caller hears of the result, so that its next call finds this thread.
            threading.current_thread().name = "idle"
            _idle.append(inbox)

    while True:
        call, future, name = inbox.get()
        _settle(functools.partial(run, call, name), future)
        del call, future


def _settle(call: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
    # The error's traceback holds this frame. TorchTitan collects cycles rarely, and the call may hold gigabytes.
    del future


def brief(error: BaseException) -> str:
    """Describes an error in one line, for an event."""
    lines = _GLOO_NOISE.sub("", str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


class SideWork:
    """Runs calls in order in a daemon thread. The caller never waits for one, and never sees its error."""

    def __init__(self, name: str, most_waiting: int) -> None:
        self._name = name
        self._calls: queue.Queue[Callable[[], object]] = queue.Queue(most_waiting)
        self._warned = False
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, call: Callable[[], object]) -> bool:
        """Gives False, and drops the call, if too many wait."""
        try:
            self._calls.put_nowait(call)
        except queue.Full:
            self._warn("it does not keep up")
            return False
        return True

    def wait(self, seconds: float) -> None:
        wait([in_background(self._calls.join, self._name)], seconds)

    def _run(self) -> None:
        while True:
            try:
                self._calls.get()()
            except Exception as error:
                self._warn(brief(error))
            self._calls.task_done()

    def _warn(self, why: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("Some of %s is lost: %s. Training goes on", self._name, why)
