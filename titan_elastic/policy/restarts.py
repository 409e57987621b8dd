"""Whether, and when, to start a replica again."""

from dataclasses import dataclass

from titan_elastic.policy.exits import backoff


@dataclass
class Restarts:
    """Counts failures in a row. The row ends when the replica gets past the step at which it last failed."""

    limit: int
    in_a_row: int = 0
    total: int = 0
    _failed_at: int = -1

    def after_failure(self, step: int) -> float | None:
        """Seconds to wait before the restart; None to give up. `step` is the furthest that it has committed."""
        self.in_a_row = 1 if step > self._failed_at else self.in_a_row + 1
        self._failed_at = max(step, self._failed_at)
        if self.in_a_row > self.limit:
            return None
        self.total += 1
        return backoff(self.in_a_row - 1, first=1, longest=60)
