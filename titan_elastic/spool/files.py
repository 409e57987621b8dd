"""Changes to files that are safe to try again. Each blocks, and raises OSError."""

import contextlib
import gzip
import os
import shutil
from pathlib import Path


def write_whole(path: Path, text: str | bytes, mode: int = 0o666, *, durable: bool = False) -> None:
    """Replaces a file atomically: a reader sees the old content or the new, never a part.

    Unless it is `durable`, a power loss may leave it empty.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(16).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(text.encode() if isinstance(text, str) else text)
            if durable:
                file.flush()
                os.fsync(file)
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def update(path: Path, text: bytes) -> None:
    """Overwrites a file's first line, and replaces the file only if the rest differs."""
    first_line, newline, rest = text.partition(b"\n")
    with contextlib.suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
        file.write(first_line + newline)
        if file.read() == rest:
            return
    write_whole(path, text, durable=True)


def compress(path: Path) -> None:
    """Replaces a file with its `.gz`. After an error, the file stays as it is."""
    partial = path.with_suffix(".partial")
    try:
        with path.open("rb") as plain, gzip.open(partial, "wb", compresslevel=4) as packed:
            shutil.copyfileobj(plain, packed)
        partial.rename(f"{path}.gz")
        path.unlink()
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


class Append:
    """Appends some bytes exactly once, however many attempts that takes.

    Each attempt opens and closes the file. That gets past a stale handle, and on a network file system it is the close
    that shows the bytes to other hosts, or reports that they were lost.
    """

    def __init__(self, path: Path, data: bytes) -> None:
        self._path = path
        self._data = data
        self._start: int | None = None

    def attempt(self) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
        try:
            descriptor = os.open(self._path, flags, 0o644)
        except FileNotFoundError:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, flags, 0o644)
        try:
            if self._start is not None:  # A write that failed may have been carried out, in whole or in part.
                self._data = self._data.removeprefix(os.pread(descriptor, len(self._data), self._start))
                self._start = None
            self._start, left = os.fstat(descriptor).st_size, self._data
            while left:
                left = left[os.write(descriptor, left) :]
        finally:
            os.close(descriptor)
