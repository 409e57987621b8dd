"""Appends one process's events to its own file. Never raises: a full disk must not stop training."""

import contextlib
import gzip
import json
import logging
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from titan_elastic.history.events import Event

logger = logging.getLogger(__name__)


class HistoryWriter:
    def __init__(self, run_dir: Path, name: str, rotate_mb: float = 64, **common: Any) -> None:
        """`common` holds the fields that every line has. An event's own fields replace them."""
        self.common = common
        self.listeners: list[Callable[[Event], None]] = []
        self._folder = run_dir / "history"
        self._stem = f"{name}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        self._rotate_bytes = rotate_mb * 1e6
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._segment = 0
        self._size = 0
        self._lost = 0

    @property
    def has_written(self) -> bool:
        return bool(self._size or self._segment)

    def emit(self, event: str, **fields: Any) -> None:
        line = {"time": round(time.time(), 6), "event": event, "pid": os.getpid(), **self.common, **fields}
        line = {k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
        with self._lock:
            self._append(line)
        for listener in self.listeners:
            with contextlib.suppress(OSError):
                listener(line)

    def close(self) -> None:
        with self._lock:
            self._close()

    def _path(self) -> Path:
        return self._folder / f"{self._stem}.{self._segment:04}.jsonl"

    def _append(self, line: Event) -> None:
        if self._lost:
            line["lost_lines"] = self._lost
        # A failed write may have left half a line, so the next begins on a new one.
        data = (b"\n" if self._lost else b"") + json.dumps(line, separators=(",", ":")).encode() + b"\n"
        try:
            if self._descriptor is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self._path(), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
            if os.write(self._descriptor, data) < len(data):
                raise OSError("only part of a line was written")
        except OSError as error:
            if not self._lost:
                logger.warning("Cannot write the history to %s (%s). Training goes on without it", self._folder, error)
            self._lost += 1
            return
        self._lost = 0
        self._size += len(data)
        if self._size >= self._rotate_bytes:
            self._close()
            threading.Thread(target=_compress, args=(self._path(),), name="history-gzip", daemon=True).start()
            self._segment += 1
            self._size = 0

    def _close(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None


def _compress(path: Path) -> None:
    partial = path.with_suffix(".partial")
    try:
        with path.open("rb") as plain, gzip.open(partial, "wb", compresslevel=4) as packed:
            shutil.copyfileobj(plain, packed)
        partial.rename(f"{path}.gz")
        path.unlink()
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
