"""Lets the training thread wait for storage that may hang.

Other threads do the I/O, and only hand back values. Every collective, and every write to a tensor of the state, stays
on the training thread, so a thread that is given up on can do no harm.
"""

import errno
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from titan_elastic.config.errors import BadInput
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.process import Process
from titan_elastic.runtime.ranks import Ranks

T = TypeVar("T")
Work = Generator[Future[Any] | None, None, T]
"""It yields a future to wait for, or None to end the round."""
_ROUND_SECONDS = 0.2
_SILENCE_AFTER_A_SIGNAL = 5.0
_PASSING = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT)


class Outage(Exception):
    """Storage failed in a way that may pass. The protocol decides for how long the load is tried again."""


class Damage(Exception):
    """Storage answered, and what it holds is not what was written."""


class Missing(Damage):
    """Storage says that a file is not there. So does a mount that is away."""


class StorageWait:
    """The waits of one load. Each method is a collective, and raises Outage, Damage or BadInput on all ranks."""

    def __init__(self, process: Process, ranks: Ranks, longest_silence: float = math.inf) -> None:
        self.ranks = ranks
        self._process = process
        self._longest_silence = longest_silence
        self._answered_at = time.monotonic()
        self._deadline = self._answered_at + process.settings.checkpoint.timeout_seconds

    def on_all(self, call: Callable[[], T]) -> T:
        def work() -> Work[T]:
            yield (future := in_background(call, "load"))
            return future.result()

        return self.run(work())

    def on_leader(self, call: Callable[[], T]) -> T:
        result: Any = self.on_all(lambda: call() if self.ranks.leads else None)
        return self.ranks.broadcast(result)  # type: ignore[no-any-return]

    def run(self, work: Work[T], after_round: Callable[[], None] = lambda: None) -> T:
        """Does each rank's work in short rounds. After each, the ranks agree on whether to go on."""
        result: list[T] = []
        awaited: Future[Any] | None = None
        self._answered_at = time.monotonic()
        while True:
            problem = None
            try:
                awaited = None if result else self._round(work, awaited)
            except StopIteration as end:
                result.append(end.value)
            except Exception as error:
                problem = _classified(error)
            reports = self.ranks.gather((bool(result), problem))
            if problem := next((found for _, found in reports if found), None):
                raise problem
            after_round()
            self._process.monitor.tick()
            if all(done for done, _ in reports):
                return result[0]

    def _round(self, work: Work[Any], awaited: Future[Any] | None) -> Future[Any] | None:
        """Gives the future that is still awaited when the round ends."""
        end = time.monotonic() + _ROUND_SECONDS
        while not awaited or wait([awaited], max(end - time.monotonic(), 0)).done:
            awaited, self._answered_at = next(work), time.monotonic()
            if not awaited or self._answered_at >= end:
                break
        silence = (now := time.monotonic()) - self._answered_at
        if now >= self._deadline:
            raise Outage("the load outlasted checkpoint.timeout_seconds")
        limit = _SILENCE_AFTER_A_SIGNAL if self._process.stops.reason_to_stop_waiting() else math.inf
        if awaited and not awaited.done() and silence >= min(self._longest_silence, limit):
            raise Outage(f"the storage gave no answer in {silence:.0f} s")
        return awaited


def _classified(error: Exception) -> Exception:
    """Gives one of our three errors. Those of other libraries may not survive pickling."""
    if isinstance(error, BadInput) and isinstance(cause := error.__context__, OSError) and cause.errno in _PASSING:
        return Outage(brief(cause))
    return error if isinstance(error, BadInput | Damage | Outage) else Outage(brief(error))
