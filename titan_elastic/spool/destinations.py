"""The writer's queues. Each has a thread of its own while it has work, so that one that is stuck holds up no other."""

import collections
import contextlib
import errno
import math
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from titan_elastic.spool import files

_BATCH_BYTES = 1 << 20
_OVERHEAD_BYTES = 300
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.5
_IDLE_SECONDS = 5.0
_REST_SECONDS = 30.0
_LOST = re.compile(rb',"lost_lines":(\d+)}\n')


class Shared(NamedTuple):
    changed: threading.Condition
    """Guards every queue. No thread holds it during a call to a file system."""
    on_progress: Callable[[], None]
    warn: Callable[[str], None]


class Destination:
    """Tries its writes until they succeed. Each write has a ticket: its place in the order of all messages."""

    def __init__(self, name: str, shared: Shared) -> None:
        self.name = name
        self.error: OSError | None = None
        self._shared = shared
        self._running = False

    @property
    def oldest(self) -> float:
        """Gives the first ticket that is not written yet, or infinity."""
        raise NotImplementedError

    def _write_some(self) -> None:
        raise NotImplementedError

    def _wake(self) -> None:
        self._shared.changed.notify_all()
        if not self._running:
            threading.Thread(target=self._run, daemon=True).start()
            self._running = True

    def _run(self) -> None:
        delay, changed = _FIRST_RETRY_SECONDS, self._shared.changed
        while True:
            with changed:
                if not changed.wait_for(lambda: self.oldest < math.inf, _IDLE_SECONDS):
                    self._running = False
                    return
            try:
                self._write_some()
                self.error, delay = None, _FIRST_RETRY_SECONDS
            except OSError as error:
                if not self.error:
                    self._shared.warn(f"Cannot write {self.name} ({error}). The writes are kept, and tried again")
                self.error = error
            with changed:
                changed.notify_all()
                self._shared.on_progress()
            if self.error:
                time.sleep(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)


class Piece(NamedTuple):
    ticket: int
    path: str
    data: bytes
    number: int = 0
    first: int = 0
    last: bool = False
    rest: queue.SimpleQueue[bytes] | None = None
    """Gets the fields that an incomplete line lacks."""


class Log(Destination):
    """A file that is appended to."""

    def __init__(self, name: str, shared: Shared) -> None:
        super().__init__(name, shared)
        self.size = 0
        """The memory that its waiting pieces take."""
        self._waiting: collections.deque[Piece] = collections.deque()
        self._batch: list[Piece] = []
        self._append: files.Append | None = None

    @property
    def oldest(self) -> float:
        return (self._batch or self._waiting)[0].ticket if self._batch or self._waiting else math.inf

    def add(self, piece: Piece) -> None:
        self._waiting.append(piece)
        self.size += len(piece.data) + _OVERHEAD_BYTES
        self._wake()

    def take_oldest(self) -> Piece:
        piece = self._waiting.popleft()
        self.size -= len(piece.data) + _OVERHEAD_BYTES
        return piece

    def drop_oldest(self) -> None:
        self.take_oldest()

    def _write_some(self) -> None:
        with self._shared.changed:
            if not self._batch:
                self._fill_batch()
        if self._batch:
            self._write(self._batch)
        with self._shared.changed:
            self._batch = []

    def _fill_batch(self) -> None:
        enough = self.size - _BATCH_BYTES
        while self._waiting and self.size > enough:
            if self._batch and self._batch[0].path != self._waiting[0].path:
                break
            self._batch.append(self.take_oldest())

    def _write(self, batch: list[Piece]) -> None:
        self._append = self._append or files.Append(Path(batch[0].path), self._joined(batch))
        self._append.attempt()
        self._append = None

    def _joined(self, batch: list[Piece]) -> bytes:
        return b"".join(piece.data for piece in batch)


class Output(Log):
    """What a process prints. It goes to a path, or to the descriptor that was its stdout or stderr."""

    def __init__(self, name: str, shared: Shared, descriptor: int | None = None) -> None:
        super().__init__(name, shared)
        self._descriptor = descriptor
        self._left: bytes | None = None
        self._dropped = 0

    def drop_oldest(self) -> None:
        self._dropped += len(self.take_oldest().data)

    def _fill_batch(self) -> None:
        super()._fill_batch()
        if self._dropped and self._batch:
            note = f"\n[{self._dropped} bytes of output were dropped while they could not be written]\n"
            self._batch.insert(0, self._batch[0]._replace(data=note.encode(), last=False))
            self._dropped = 0

    def _write(self, batch: list[Piece]) -> None:
        if self._descriptor is None:
            if batch[0].path:
                super()._write(batch)
            return
        self._left = self._joined(batch) if self._left is None else self._left
        try:
            while self._left:
                self._left = self._left[os.write(self._descriptor, self._left) :]
        except BlockingIOError:
            time.sleep(_FIRST_RETRY_SECONDS)
            raise
        except OSError as error:
            if error.errno == errno.ESTALE:
                self._reopen(self._descriptor)
            if error.errno not in (errno.EPIPE, errno.EBADF, errno.ECONNRESET):  # Else nobody will ever read it.
                raise
        self._left = None
        if batch[-1].last:  # At once, since the reader of a pipe waits for this.
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _reopen(self, stale: int) -> None:
        path = os.readlink(f"/proc/self/fd/{stale}").removesuffix(" (deleted)")
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        with contextlib.suppress(OSError):
            os.close(stale)


class History(Log):
    """One process's history. The line after a gap in the numbers gets `lost_lines`, whoever dropped the others."""

    def __init__(self, name: str, shared: Shared, run_dir: str) -> None:
        super().__init__(name, shared)
        self.run_dir = run_dir
        self.compressions: list[threading.Thread] = []
        self._next: int | None = None

    def _write(self, batch: list[Piece]) -> None:
        super()._write(batch)
        if batch[-1].last:
            thread = threading.Thread(target=files.compress, args=(Path(batch[0].path),), daemon=True)
            thread.start()
            self.compressions = [*filter(threading.Thread.is_alive, self.compressions), thread]

    def _joined(self, batch: list[Piece]) -> bytes:
        if self._next is None:
            self._next = batch[0].first + _lines_in(batch[0].path) if batch[0].number else 0
        lines = []
        for piece in batch:
            lost, self._next = piece.number - self._next, piece.number + 1
            rest = _rest_of(piece) + (b',"lost_lines":%d' % lost if lost > 0 else b"")
            lines.append(piece.data[:-2] + rest + b"}\n" if rest else piece.data)
        return b"".join(lines)


def _rest_of(piece: Piece) -> bytes:
    with contextlib.suppress(queue.Empty):  # Its process is frozen.
        return piece.rest.get(timeout=_REST_SECONDS) if piece.rest else b""
    return b""


def _lines_in(path: str) -> int:
    """Counts the lines that an earlier writer wrote or declared lost, and cuts off one that it left torn."""
    count = size = 0
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        for line in file:
            if not line.endswith(b"\n"):
                file.truncate(size)
                break
            count += 1 + (int(lost[1]) if (lost := _LOST.search(line)) else 0)
            size += len(line)
    return count


class Change(NamedTuple):
    ticket: int
    kind: str
    data: bytes
    mode: int
    after: list[History]
    """The histories whose earlier lines must be written first."""


class Folder(Destination):
    """Files that are replaced or removed, in the order of the calls. One that fails does not hold up the others."""

    def __init__(self, name: str, shared: Shared) -> None:
        super().__init__(name, shared)
        self.changes: dict[str, Change] = {}
        self._since: dict[str, int] = {}

    @property
    def oldest(self) -> float:
        return min(self._since.values(), default=math.inf)

    def add(self, path: str, change: Change) -> None:
        self.changes.pop(path, None)
        self.changes[path] = change
        self._since.setdefault(path, change.ticket)
        self._wake()

    def _write_some(self) -> None:
        with self._shared.changed:
            changes = list(self.changes.items())
        errors = []
        for path, change in changes:
            try:
                self._wait_for_history(change)
                _apply(Path(path), change)
            except OSError as error:
                errors.append(error)
                continue
            with self._shared.changed:
                self._since[path] = self.changes[path].ticket
                if self.changes[path] is change:
                    del self.changes[path], self._since[path]
        if errors:
            raise errors[0]

    def _wait_for_history(self, change: Change) -> None:
        """Waits for the lines that came before a change. Raises the error that keeps them from being written.

        A full disk may stay so for days, and the roster must go on saying who is ahead. So what needs no space passes.
        """
        with self._shared.changed:
            for history in change.after:
                while history.oldest < change.ticket and not history.error:
                    self._shared.changed.wait()
                if history.oldest < change.ticket and (error := history.error):
                    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                    if not is_full or change.kind == "replace":
                        raise OSError(error.errno, error.strerror)


def _apply(path: Path, change: Change) -> None:
    if change.kind == "replace":
        files.write_whole(path, change.data, change.mode, durable=True)
    elif change.kind == "update":
        files.update(path, change.data)
    else:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
