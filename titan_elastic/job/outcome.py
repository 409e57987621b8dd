"""Tells whoever started a replica how it ended. torchrun flattens exit codes, so this goes in a file."""

import contextlib
import os
import time
from pathlib import Path

from pydantic import BaseModel

from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import write_whole
from titan_elastic.protocol.exits import Exit

_READ_SECONDS = 2.0


class Report(BaseModel):
    why: Exit
    job_over: bool = False
    abrupt: bool = False
    """Whether the rank left without its siblings' agreement."""
    recorded: bool = False
    """Whether the history and the outcome file have this report already."""
    outage: str = ""
    """The trouble with storage that ended a trainer's start. Its supervisor waits that out, and forks another."""
    elsewhere: bool = False
    """Whether the fault is that of another host of this replica."""


class OutcomeFile:
    """`RUN_DIR/outcome/replica-N` holds three lines: the outcome, the reason, and a message."""

    def __init__(self, run_dir: Path, replica: int) -> None:
        self._path = run_dir / "outcome" / f"replica-{replica}"
        self._started = time.time()
        self._begun = False

    def begin(self) -> None:
        """Writes the outcome that stands if the replica is killed."""
        self._begun = True
        self._write(Exit(outcome="failed", reason="unknown", message="It is running, or was killed"))

    def end(self, why: Exit) -> None:
        # A process that never got in leaves the run folder alone: the file may be that of a live one with its id.
        if why.code != 2 or (self._begun and why.reason != "refused"):
            self._write(why)

    def failed_since_start(self) -> bool:
        """Says whether the file tells of a rank's failure. Gives False where storage does not answer soon."""
        with contextlib.suppress(TimeoutError):
            return spool.flush(_READ_SECONDS) and in_background(self._says_failed, "outcome").result(_READ_SECONDS)
        return False

    def _says_failed(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            outcome, reason = self._path.read_text().split("\n")[:2]
            return outcome in ("failed", "fatal") and reason != "unknown" and self._path.stat().st_mtime > self._started
        return False

    def _write(self, why: Exit) -> None:
        spool.replace(self._path, outcome_text(why) + "\n")


def outcome_text(why: Exit) -> str:
    """Gives the three lines of an outcome: the outcome, the reason and the message."""
    return f"{why.outcome}\n{why.reason}\n{' '.join(why.message.split())}"


def tell_launcher(replica: int, report: Report) -> None:
    if report.elsewhere:  # A scheduler keeps the job off every host that reports a fault of its own.
        report = Report(why=Exit(outcome="failed", reason="error", message=report.why.message))
    if folder := os.environ.get(environment.LAUNCH_FOLDER):
        with contextlib.suppress(OSError):
            if Path(folder).is_dir():
                write_whole(Path(folder) / f"report-{replica}-{os.getpid()}", report.model_dump_json())


def take_report(launch_folder: Path, replica: int) -> Report | None:
    """Removes the ranks' reports, and gives the gravest.

    One rank's failure makes its siblings fail, or be interrupted.
    """
    reports = []
    for path in sorted(launch_folder.glob(f"report-{replica}-*"), key=lambda path: path.stat().st_mtime_ns):
        reports.append(Report.model_validate_json(path.read_text()))
        path.unlink()
    gravity = ["fatal", "finished", "stopped", "failed", "interrupted"]
    return min(
        reports,
        key=lambda report: (
            gravity.index(report.why.outcome),
            report.why.reason not in ("host_fault", "refused", "evicted"),
        ),
        default=None,
    )
