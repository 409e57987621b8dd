"""Appends one process's events to its own file, through the spool: it neither waits for storage nor raises."""

import contextlib
import json
import math
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from titan_elastic import spool
from titan_elastic.history.events import Event


class HistoryWriter:
    def __init__(self, run_dir: Path, name: str, rotate_mb: float = 64, **common: Any) -> None:
        """`common` holds the fields that every line has. An event's own fields replace them."""
        self.common = common
        self.listeners: list[Callable[[Event], None]] = []
        self._run_dir = run_dir.absolute()
        self._stem = f"{name}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        self._rotate_bytes = rotate_mb * 1e6
        self._lock = threading.Lock()
        self._lines = 0
        self._segment = 0
        self._first_line = 0
        self._size = 0
        self._completed: threading.Event | None = None

    @property
    def has_written(self) -> bool:
        return bool(self._lines)

    def emit(self, event: str, late: Future[dict[str, Any]] | None = None, /, **fields: Any) -> None:
        """`late` has further fields. The file waits for them, and gets the line without if this process dies first."""
        line = {"time": round(time.time(), 6), "event": event, "pid": os.getpid(), **self.common, **fields}
        line = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with self._lock:
            self._append(line, late)
        for listener in self.listeners:
            with contextlib.suppress(OSError):
                listener(line)

    def wait_for_late_fields(self) -> None:
        """Waits a bounded time until the writer has all that it needs to go on, even if this process is stopped."""
        if self._completed:
            self._completed.wait(spool.EXIT_SECONDS)

    def close(self) -> None:
        """Waits a bounded time for the lines to reach the file."""
        spool.flush(spool.EXIT_SECONDS)

    def _append(self, line: Event, late: Future[dict[str, Any]] | None) -> None:
        data = json.dumps(line, separators=(",", ":")).encode() + b"\n"
        path = self._run_dir / "history" / f"{self._stem}.{self._segment:04}.jsonl"
        self._size += len(data)
        is_full = self._size >= self._rotate_bytes
        place = (self._run_dir, path, data, self._lines, self._first_line)
        complete = spool.append_history(*place, last=is_full, incomplete=late is not None)
        if late:
            self._completed = completed = threading.Event()
            late.add_done_callback(lambda done: complete(_as_fields(done)))
            late.add_done_callback(lambda _: completed.set())
        self._lines += 1
        if is_full:
            self._segment, self._first_line, self._size = self._segment + 1, self._lines, 0


def _as_fields(late: Future[dict[str, Any]]) -> bytes:
    return b"" if late.exception() else b"," + json.dumps(late.result(), separators=(",", ":")).encode()[1:-1]
