"""Reads what the rest of a run folder shows of the run, to which its history can be held."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from titan_elastic.history.events import PLANNED_OUTCOMES

_NO_TRACE = (FileNotFoundError, PermissionError, ValueError, LookupError, TypeError, OverflowError, RecursionError)
"""What reading a file raises if it has just been removed, is another user's, or is damaged."""


class Trace(NamedTuple):
    """Something that a process left only after its history had the line for it."""

    where: str
    step: int = 0
    lineage: str | None = None
    replica: int | None = None
    incarnation: str | None = None
    """The process that left a roster entry. `step` is then the roster's, and may be one commit ahead of its history."""
    outcome: str | None = None
    unread: bool = False
    """Storage gave an error, which `where` includes, so nobody knows what is there."""


def read_traces(run_dir: Path) -> list[Trace]:
    """Gives the traces in those files that are not damaged. A checkpoint folder in an object store is left out."""
    checkpoints = "checkpoint"
    with contextlib.suppress(OSError, ValueError):
        checkpoints = (run_dir / "job" / "checkpoint-folder").read_text()
    traces = [
        *_read(run_dir / "job", "finished.json", _finished),
        *_read(run_dir / "job" / "roster", "replica-*", _roster_entry),
        *_read(run_dir / "job" / "members", "replica-*", _member),
        *_read(run_dir / "outcome", "replica-*", _outcome),
    ]
    if "://" not in checkpoints:
        traces += _read(run_dir / os.path.expanduser(checkpoints), "step-*/manifest.json", _manifest)
    return traces


def _read(folder: Path, pattern: str, parse: Callable[[Path, str], Trace | None]) -> Iterator[Trace]:
    try:
        for path in sorted(folder.glob(pattern)):
            with contextlib.suppress(*_NO_TRACE):
                if path.is_file() and (trace := parse(path, path.read_text())):
                    yield trace
    except _NO_TRACE:
        pass
    except OSError as error:
        yield Trace(f"{folder} ({error.strerror})", unread=True)


def _finished(path: Path, text: str) -> Trace:
    return Trace(str(path), int(json.loads(text)["step"]))


def _roster_entry(path: Path, text: str) -> Trace | None:
    first_line, rest = text.split("\n", 1)
    step, entry = int(first_line.split()[1]), json.loads(rest)
    # A process enters the roster, at step 0, before it writes any history.
    return Trace(str(path), step, None, int(entry["replica"]), str(entry["incarnation"])) if step else None


def _member(path: Path, text: str) -> Trace | None:
    return Trace(str(path), replica=_replica(path), incarnation=text) if text else None


def _outcome(path: Path, text: str) -> Trace | None:
    outcome = text.split("\n")[0]
    # The other outcomes also stand for a process that was killed, or that never got in.
    return Trace(str(path), replica=_replica(path), outcome=outcome) if outcome in PLANNED_OUTCOMES else None


def _manifest(path: Path, text: str) -> Trace | None:
    manifest = json.loads(text)
    if path.parent.name != f"step-{manifest['step']}":
        return None  # It is damaged, and the job ignores it.
    return Trace(str(path.parent), int(manifest["step"]), str(manifest["lineage"]))


def _replica(path: Path) -> int:
    return int(path.name.removeprefix("replica-"))
