"""What a run's history says about its failures and its saves."""

from pathlib import Path
from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.events import CommitLine
from titan_elastic.history.reader import UNREADABLE, read_compactly, segments


class Lifetime(NamedTuple):
    seconds: float
    """The time for which any replica ran. Time in a queue does not count."""
    failures: int
    """The number of failures of the whole job."""
    longest_save: float


def lifetime(run_dir: Path) -> Lifetime:
    """Raises OSError where storage keeps a part of the history from being read."""
    spans, failures, longest_save = [], 0, 0.0
    for name, files in segments(run_dir).items():
        if "-rank-0-" not in name:
            continue
        first = last = 0.0
        for event in read_compactly(files):
            if isinstance(event, CommitLine):
                last = max(last, event.time)
                continue
            if event["event"] == UNREADABLE and event.get("storage"):
                raise OSError(f"Cannot read {event['where']}")
            first, last = first or event["time"], max(last, event["time"])
            if event["event"] == events.RUN_ROLLED_BACK and event.get("cause") == "failure":
                failures += 1
            elif event["event"] == events.CHECKPOINT_SAVED:
                longest_save = max(longest_save, event.get("seconds", 0.0))
        spans.append((first, last))
    seconds = covered = 0.0
    for first, last in sorted(spans):
        seconds += max(last - max(first, covered), 0)
        covered = max(covered, last)
    return Lifetime(seconds, failures, longest_save)
