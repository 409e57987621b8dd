"""Shared memory in which a replica tells the launcher how far it has got. The history may come late, or never."""

import contextlib
import mmap
import os

from titan_elastic.config import environment
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.spool import memory_files

_IN_JOB, _STEP = range(2)
_LABEL = "titan-elastic-standing"


class Standing:
    def __init__(self, name: str | None = None) -> None:
        """Makes new shared memory, or with the `name` of another Standing maps the same. Raises OSError."""
        self.name = name or memory_files.create(_LABEL)
        with open(memory_files.open_file(self.name, _LABEL), "r+b") as file:
            file.truncate(16)
            self._numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @property
    def in_job(self) -> bool:
        """Says whether the replica's trainer has started since `expect_start`, and so may hold state."""
        return bool(self._numbers[_IN_JOB])

    @property
    def step(self) -> int:
        """Gives the furthest step that the replica has committed in this launch."""
        return self._numbers[_STEP]

    def expect_start(self) -> None:
        self._numbers[_IN_JOB] = 0

    def observe(self, event: Event) -> None:
        if event["event"] == events.REPLICA_STARTED:
            self._numbers[_IN_JOB] = 1
        elif event["event"] == events.STEP_COMMITTED:
            self._numbers[_STEP] = max(self.step, event["step"])


def report_standing(history: HistoryWriter) -> None:
    """Keeps the launcher, if there is one, up to date with what rank 0 records."""
    if (name := os.environ.get(environment.STANDING)) and os.environ["RANK"] == "0":
        with contextlib.suppress(OSError):  # The launcher has gone.
            history.listeners.append(Standing(name).observe)
