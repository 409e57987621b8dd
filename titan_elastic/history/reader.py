"""Reads the history of a run: whole, or as it grows."""

import contextlib
import gzip
import itertools
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import msgspec

from titan_elastic.history.events import CommitLine, Event

T = TypeVar("T")
_decode_commit = msgspec.json.Decoder(CommitLine).decode
_CHUNK = 8 << 20
_SWEEP_SECONDS = 2.0
_QUIET_SECONDS = 600.0
_DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile)
RECENT_COMMITS = 100
"""The commits over which a job's present pace is measured."""
UNREADABLE = "history.unreadable"
"""Stands in for a line that is damaged. A torn last line is what a kill leaves, and is passed over."""


def segments(run_dir: Path, prefix: str = "") -> dict[str, list[Path]]:
    """Gives each process's history files in order, by their names before compression.

    Raises OSError where the folder cannot be listed. One that is not there has no files.
    """
    names: list[str] = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        names = os.listdir(run_dir / "history")
    found: dict[str, list[Path]] = {}
    for name in sorted({name.removesuffix(".gz") for name in names if name.startswith(prefix) and ".jsonl" in name}):
        found.setdefault(name.split(".")[0], []).append(run_dir / "history" / name)
    return found


def segments_of_all(run_dirs: Iterable[Path], prefix: str = "") -> tuple[dict[str, list[Path]], dict[Path, OSError]]:
    """Gives each process's files in several run folders, and the error of each history that cannot be listed.

    A file that is in several, because one folder is a copy of another, is taken where it is longest.
    """
    copies: dict[str, dict[str, list[Path]]] = {}
    errors: dict[Path, OSError] = {}
    for run_dir in run_dirs:
        try:
            for process, files in segments(run_dir, prefix).items():
                for path in files:
                    copies.setdefault(process, {}).setdefault(path.name, []).append(path)
        except OSError as error:
            errors[run_dir / "history"] = error
    found = {process: [_longest(files[name]) for name in sorted(files)] for process, files in sorted(copies.items())}
    return found, errors


def _longest(copies: list[Path]) -> Path:
    def length(path: Path) -> float:
        try:
            return path.stat().st_size
        except OSError:
            # Only a whole file is compressed. A copy that gives an error is taken too, for its reader to tell of.
            return math.inf

    return max(copies, key=length) if len(copies) > 1 else copies[0]


def unreadable(path: Path, error: Exception) -> Event:
    """Gives the event that stands in for a file or folder. `storage` tells an error, which may pass, from damage."""
    where = f"{path} ({getattr(error, 'strerror', None) or error})"
    return {"event": UNREADABLE, "time": 0, "where": where, "storage": not isinstance(error, _DAMAGE)}


def read_process(files: list[Path]) -> Iterator[Event]:
    return _read(files, _parse)


def read_compactly(files: list[Path]) -> Iterator[Event | CommitLine]:
    return _read(files, _parse_compactly)


def _read(files: list[Path], parse: Callable[[bytes], T | None]) -> Iterator[T | Event]:
    for path in files:
        try:
            with _open(path) as stream:
                for number, line in enumerate(stream, 1):
                    if (event := parse(line)) is not None:
                        yield event
                    elif line.strip() and line.endswith(b"\n"):
                        yield {"event": UNREADABLE, "time": 0, "where": f"{path.name}, line {number}"}
        except (OSError, *_DAMAGE) as error:
            yield unreadable(path, error)


class HistoryTail:
    """Hands out each new event once. A poll costs a shared file system little, however many processes have ended.

    It raises no error of storage: `problems` says what could not be read, and a later poll hands that out.
    """

    def __init__(
        self, *run_dirs: Path, without: Iterable[str] = (), prefix: str = "", thin: Callable[[str], bool] | None = None
    ) -> None:
        """`without` and `thin` take process names as `segments` gives them.

        Of a process for which `thin` is true, only two of consecutive commits are handed out: the last, and the one
        that is RECENT_COMMITS before it, or else the first.
        """
        self._run_dirs = run_dirs
        self._without = set(without)
        self._prefix = prefix
        self._thin = thin or (lambda name: False)
        self._problems: dict[Path, str] = {}
        self._offsets: dict[str, int] = {}
        """By the name of a file, since a copy of it in another folder has the same beginning."""
        self._finished: set[str] = set()
        self._processes: dict[str, list[Path]] = {}
        self._heard: dict[str, float] = {}
        self._folder_changed: tuple[list[float], float] = ([], -math.inf)
        self._swept = -math.inf

    @property
    def problems(self) -> list[str]:
        """Names the files or the folder that the last poll could not read, each with its error."""
        return list(self._problems.values())

    def poll(self) -> list[Event]:
        now, earlier = time.monotonic(), self._problems
        changed = []
        for run_dir in self._run_dirs:
            with contextlib.suppress(OSError):
                changed.append((run_dir / "history").stat().st_mtime)
        # For a while after each change: a second one may have got the same time.
        self._folder_changed = self._folder_changed if changed == self._folder_changed[0] else (changed, now)
        self._problems = {path: problem for path, problem in earlier.items() if path.name in self._finished}
        retry = len(earlier) > len(self._problems)
        if sweep := retry or now < self._folder_changed[1] + 1 or now > self._swept + _SWEEP_SECONDS:
            found, errors = segments_of_all(self._run_dirs, self._prefix)
            self._processes, self._swept = self._processes | found if errors else found, now
            self._problems |= {path: unreadable(path, error)["where"] for path, error in errors.items()}
        events: list[Event] = []
        for name, files in self._processes.items():
            if name not in self._without and (sweep or now < self._heard.setdefault(name, now) + _QUIET_SECONDS):
                before = len(events)
                events += self._read_process(files, self._thin(name), earlier)
                if len(events) > before:
                    self._heard[name] = now
        return sorted(events, key=lambda event: event["time"])

    def _read_process(self, files: list[Path], thin: bool, earlier: dict[Path, str]) -> Iterator[Event]:
        """Gives a process's new events. It stops at a file that cannot be read, so that they stay in order."""
        for path in (path for path in files if path.name not in self._finished):
            try:
                yield from self._read_on(path, thin)
            except (OSError, *_DAMAGE) as error:
                self._problems[path] = unreadable(path, error)["where"]
                # A short read of a compressed file looks like damage. Damage shows again.
                if not isinstance(error, _DAMAGE) or earlier.get(path) != self._problems[path]:
                    return
            if path != files[-1] or path in self._problems:
                self._finished.add(path.name)

    def _read_on(self, path: Path, thin: bool) -> Iterator[Event]:
        with _open(path) as stream:
            stream.seek(self._offsets.get(path.name, 0))
            # The rest of a torn line may arrive during the read, and would pass for a line of its own.
            while lines := list(itertools.takewhile(lambda line: line.endswith(b"\n"), stream.readlines(_CHUNK))):
                self._offsets[path.name] = self._offsets.get(path.name, 0) + sum(map(len, lines))
                yield from filter(None, map(_parse, _thinned(lines) if thin else lines))
                stream.seek(self._offsets[path.name])


def _thinned(lines: list[bytes]) -> Iterator[bytes]:
    for commits, run in itertools.groupby(lines, lambda line: b'"step.committed"' in line[:64]):
        found = list(run)
        yield from (found[-RECENT_COMMITS - 1 :][0], found[-1]) if commits and len(found) > 1 else found


def _open(path: Path) -> IO[bytes] | gzip.GzipFile:
    try:
        return path.open("rb")
    except FileNotFoundError:
        return gzip.open(f"{path}.gz")


def _parse_compactly(line: bytes) -> Event | CommitLine | None:
    try:
        return _decode_commit(line)
    except (ValueError, RecursionError):
        return _parse(line)


def _parse(line: bytes) -> Event | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(event, dict) and isinstance(event.get("event"), str) and isinstance(event.get("time"), int | float):
        return event
    return None
