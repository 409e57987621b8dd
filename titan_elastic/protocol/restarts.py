"""Decides whether, and when, to start a replica again."""

from dataclasses import dataclass, replace

from titan_elastic.protocol.exits import Exit, backoff


def at_a_restart(why: Exit) -> Exit:
    """Gives the exit of a replica that had been started before, within a job that still runs.

    Its arguments were good then. If they are refused now, storage is away or a file was edited, and neither is a reason
    to end the others.
    """
    return replace(why, outcome="failed") if why.reason in ("bad_input", "refused") else why


@dataclass
class Restarts:
    """Counts failures in a row. The row ends when the replica gets past the step at which it last failed."""

    limit: int
    identical_limit: int = 0
    in_a_row: int = 0
    identical: int = 0
    total: int = 0
    _failed_at: int = -1
    _last: object = None

    def after_failure(self, step: int, failure: object = None) -> float | None:
        """Counts a failure, and gives the seconds to wait before the restart, or None to give up.

        `step` is the furthest that the replica has committed, or was ready to take as a spare. Equal `failure`s are the
        same fault again.
        """
        self.in_a_row = 1 if step > self._failed_at else self.in_a_row + 1
        self.identical = self.identical + 1 if failure is not None and failure == self._last else 1
        self._failed_at, self._last = max(step, self._failed_at), failure
        if self.in_a_row > self.limit:
            return None
        self.total += 1
        return backoff(self.in_a_row - 1, first=1, longest=60)

    @property
    def repeats_itself(self) -> bool:
        return self._last is not None and self.identical >= self.identical_limit > 0
