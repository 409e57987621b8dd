"""Shared memory in which a trainer tells the launcher and its supervisor how far it has got.

The history may come late, or never.
"""

import contextlib
import mmap
import os

from titan_elastic.config import environment
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.spool import memory_files

_IN_JOB, _STEP, _STANDS_BY, _FURTHEST = _FIELDS = range(4)
_LABEL = "titan-elastic-standing"


class Standing:
    def __init__(self, name: str | None = None) -> None:
        """Makes new shared memory, or with the `name` of another Standing maps the same. Raises OSError."""
        self.name = name or memory_files.create(_LABEL)
        with open(memory_files.open_file(self.name, _LABEL), "r+b") as file:
            file.truncate(8 * len(_FIELDS))
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @property
    def in_job(self) -> bool:
        """Says whether the replica's trainer has started since `expect_start`, and so may hold state."""
        return bool(self._numbers[_IN_JOB])

    @property
    def step(self) -> int:
        """Gives the last step that the replica committed in this launch, or at which it took over."""
        return self._numbers[_STEP]

    @property
    def stands_by(self) -> bool:
        return bool(self._numbers[_STANDS_BY])

    @property
    def progress(self) -> int:
        """Gives the furthest `step` so far, or a later one that it was ready to take as a spare, which commits none."""
        return max(self.step, self._numbers[_FURTHEST])

    def expect_start(self) -> None:
        self._numbers[_IN_JOB] = self._numbers[_STANDS_BY] = 0

    def observe(self, event: Event) -> None:
        if event["event"] == events.REPLICA_STARTED:
            self._numbers[_IN_JOB], self._numbers[_STANDS_BY] = 1, 0
        elif event["event"] in (events.STEP_COMMITTED, events.SPARE_PROMOTED):
            self._numbers[_FURTHEST] = self.progress
            self._numbers[_STEP], self._numbers[_STANDS_BY] = event["step"], 0
        elif event["event"] == events.SPARE_READY:
            self._numbers[_FURTHEST], self._numbers[_STANDS_BY] = max(self.progress, event["step"] + 1), 1


def report_standing(history: HistoryWriter) -> None:
    """Keeps the launcher and the supervisor, where there are any, up to date with what rank 0 records."""
    for name in os.environ.get(environment.STANDING, "").split() if os.environ["RANK"] == "0" else ():
        with contextlib.suppress(OSError):  # The launcher has gone.
            history.listeners.append(Standing(name).observe)
