"""Waits for data that another thread reads, so that a read that hangs can be given up."""

import concurrent.futures
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from titan_elastic.config.schema import Settings
from titan_elastic.corpus.files import Outage
from titan_elastic.history import events
from titan_elastic.job.signals import Signals
from titan_elastic.protocol.exits import Exit, Stop, backoff, out_of_time

T = TypeVar("T")
SHORTEST_WAIT_SECONDS = 10.0
"""The time that a read which has not failed gets, whatever the deadline: opening a stream can take seconds."""
STALL_SECONDS = 5.0
"""A read that takes longer is recorded."""
_POLL_SECONDS = 0.25


class ReaderThread:
    """Runs calls one after another in a daemon thread, which nobody ever joins."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._clock: int | None = None
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        """Lets the thread end after the calls that it has."""
        self._calls.put(None)

    def cpu_seconds(self) -> float:
        """Gives the thread's CPU time, which stands still while it hangs in a read."""
        return time.clock_gettime(self._clock) if self._clock else 0.0

    def _run(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        while task := self._calls.get():
            try:
                task[1].set_result(task[0]())
            except BaseException as error:
                task[1].set_exception(error)


@dataclass(frozen=True)
class Patience:
    """Says for how long a process waits for its data, and whom it tells."""

    seconds: float
    """The value of `dataloader.retry_timeout_seconds`."""
    emit: Callable[..., object] = lambda *_, **__: None
    reason_to_stop: Callable[[], Exit | None] = lambda: None
    tick: Callable[[], None] = lambda: None
    """Tells the monitor that the caller waits, and does not hang."""

    def look(self, call: Callable[[], T]) -> T:
        """Runs `call` in another thread, and again for as long as it raises Outage. Raises Stop.

        Indexing may take hours, so only the time in which that thread does no work counts as a stall.
        """
        wait = Wait(self)
        with contextlib.closing(ReaderThread("find-data")) as thread:
            while True:
                try:
                    return wait.result(thread.submit(call), thread.cpu_seconds)
                except Outage as outage:
                    wait.after_failure(str(outage))

    def __repr__(self) -> str:
        return f"Patience({self.seconds:g})"


def patience_outside_steps(
    settings: Settings, emit: Callable[..., object], signals: Signals, started: float, tick: Callable[[], None]
) -> Patience:
    """Gives the patience for a start, a heal or a load. `started` is the Unix time from which the time limit counts."""
    minutes = settings.resilience.exit_duration_in_mins

    def reason_to_stop() -> Exit | None:
        return signals.received or (out_of_time(minutes) if minutes and time.time() > started + 60 * minutes else None)

    return Patience(settings.dataloader.retry_timeout_seconds, emit, reason_to_stop, tick)


class Wait:
    """One wait for data, through any number of attempts. It ends at the deadline, a signal or the time limit."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._attempts = 0
        self._since: float | None = None
        """When the first attempt that failed made its last progress."""
        self._quiet_since = time.monotonic()

    def result(self, future: Future[T], progress: Callable[[], float] = lambda: 0.0) -> T:
        """Gives the future's result, or raises its error. Raises Stop if `progress` stands still for too long."""
        self._quiet_since, done, recorded = time.monotonic(), progress(), False
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            if (now_done := progress()) != done:
                self._quiet_since, done = time.monotonic(), now_done
                continue
            quiet = time.monotonic() - self._quiet_since
            problem = f"A read has not returned for {quiet:.0f} s"
            if quiet >= STALL_SECONDS and not recorded:
                recorded = True
                self._record(problem)
            self._go_on()
            if quiet >= SHORTEST_WAIT_SECONDS and self._seconds_left() <= 0:
                raise self._unavailable(problem)
        return future.result()

    def after_failure(self, problem: str) -> None:
        """Records a failed attempt, and holds back before the next. Raises Stop."""
        self._since = self._since or self._quiet_since
        self._record(problem)
        self._go_on()
        if (left := self._seconds_left()) <= 0:
            raise self._unavailable(problem)
        until = time.monotonic() + min(backoff(self._attempts, first=0.25, longest=5), left)
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
            self._go_on()

    def _seconds_left(self) -> float:
        return (self._since or self._quiet_since) + self._patience.seconds - time.monotonic()

    def _record(self, problem: str) -> None:
        self._attempts += 1
        self._patience.emit(events.DATA_RETRIED, reason=problem, attempt=self._attempts)

    def _go_on(self) -> None:
        self._patience.tick()
        if why := self._patience.reason_to_stop():
            raise Stop(why)

    def _unavailable(self, problem: str) -> Stop:
        limit = f"dataloader.retry_timeout_seconds = {self._patience.seconds:g}"
        message = f"The data stayed unreadable for {limit}: {problem}"
        return Stop(Exit(outcome="failed", reason="data_unavailable", message=message))
