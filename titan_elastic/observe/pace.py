"""Measures how fast a job trains now: over one process's last commits, with the saves and validations between them."""

from collections import deque
from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.reader import RECENT_COMMITS

_BREAKS = (events.QUORUM_WAITING, events.REPLICA_HEALED, events.CHECKPOINT_LOADED)


class Mark(NamedTuple):
    """Where the job stood at a commit."""

    time: float
    step: int
    tokens: int
    members: list[int]


class Pace:
    def __init__(self) -> None:
        self._marks: deque[Mark] = deque()
        self.tokens_per_second: float | None = None
        self.steps_per_second: float | None = None

    def observe(self, event: Event) -> None:
        """Begins anew after anything that makes the time so far no guide to the time to come."""
        if event["event"] in _BREAKS or (event["event"] == events.COMMAND_AGREED and event.get("key") == "run"):
            self._marks.clear()

    def commit(self, mark: Mark, steps: int, tokens: int, seconds: float) -> None:
        """Notes a commit. `steps`, `tokens` and `seconds` are its own, and serve while there is no earlier one."""
        marks = self._marks
        if marks and (marks[-1].members != mark.members or marks[-1].time >= mark.time):
            marks.clear()
        # `status` skips most commits. Too short a stretch may be mostly one save, so it rather takes a longer one.
        while len(marks) > 1 and marks[1].step <= mark.step - RECENT_COMMITS * steps:
            marks.popleft()
        if marks:
            steps, tokens, seconds = mark.step - marks[0].step, mark.tokens - marks[0].tokens, mark.time - marks[0].time
        marks.append(mark)
        if seconds > 0 and steps > 0:
            self.tokens_per_second, self.steps_per_second = tokens / seconds, steps / seconds

    def seconds_for(self, steps: int | None) -> float | None:
        return steps / self.steps_per_second if steps is not None and self.steps_per_second else None
