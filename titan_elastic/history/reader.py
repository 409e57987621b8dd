"""Reads the history of a run: whole, or as it grows."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from titan_elastic.history.events import Event

UNREADABLE = "history.unreadable"
"""Stands in for a line that is damaged. A torn last line is what a kill leaves, and is passed over."""


def segments(run_dir: Path) -> dict[str, list[Path]]:
    """Each process's files in order, by their names before compression."""
    found: dict[str, list[Path]] = {}
    for name in sorted({path.name.removesuffix(".gz") for path in (run_dir / "history").glob("*.jsonl*")}):
        found.setdefault(name.split(".")[0], []).append(run_dir / "history" / name)
    return found


def read_process(files: list[Path]) -> Iterator[Event]:
    for path in files:
        try:
            with _open(path) as stream:
                for number, line in enumerate(stream, 1):
                    if (event := _parse(line)) is not None:
                        yield event
                    elif line.strip() and line.endswith(b"\n"):
                        yield {"event": UNREADABLE, "time": 0, "where": f"{path.name}, line {number}"}
        except (OSError, EOFError, zlib.error) as error:
            yield {"event": UNREADABLE, "time": 0, "where": f"{path.name} ({error})"}


def read_history(run_dir: Path) -> list[Event]:
    """Every event, by time."""
    events = [event for files in segments(run_dir).values() for event in read_process(files)]
    return sorted(events, key=lambda event: event["time"])


class HistoryTail:
    """Hands out each new event once."""

    def __init__(self, run_dir: Path, *, skip_existing: bool = False) -> None:
        self._run_dir = run_dir
        self._offsets: dict[Path, int] = {}
        self._finished: set[Path] = set()
        if skip_existing:
            self._finished = {path for files in segments(run_dir).values() for path in files}

    def poll(self) -> list[Event]:
        events: list[Event] = []
        for files in segments(self._run_dir).values():
            for path in files:
                if path not in self._finished:
                    events += self._read_on(path)
            self._finished.update(files[:-1])
        return sorted(events, key=lambda event: event["time"])

    def _read_on(self, path: Path) -> list[Event]:
        offset = self._offsets.get(path, 0)
        try:
            with _open(path) as stream:
                stream.seek(offset)
                data = stream.read()
        except (OSError, EOFError, zlib.error):
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offsets[path] = offset + len(whole)
        return [event for line in whole.splitlines() if (event := _parse(line)) is not None]


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return gzip.open(f"{path}.gz")


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(event, dict) and isinstance(event.get("event"), str) and isinstance(event.get("time"), int | float):
        return event
    return None
