"""The folder that keeps what was learned of data files. Many processes share it, and any may die at any moment."""

import contextlib
import fcntl
import functools
import os
import tempfile
import threading
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import msgspec
import xxhash

T = TypeVar("T")
Producer = Callable[[IO[bytes]], object]
_Key = tuple[Path | None, str]
LOCAL_COPIES_BYTES = 1 << 30
"""How much of the folder one process copies to its own disk."""
_CHUNK_BYTES = 1 << 20


class _Spill:
    """Holds entries outside the folder, in one temporary file with no name, which ends with its process."""

    def __init__(self) -> None:
        self.places: dict[_Key, range] = {}
        self._lock = threading.Lock()
        self._copied = 0

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def read(self, place: range, offset: int, length: int) -> bytes:
        part = place[offset : offset + length]
        return os.pread(self._file.fileno(), len(part), part.start)

    def write(self, key: _Key, produce: Producer) -> None:
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            try:
                produce(self._file)
            finally:
                self._file.flush()
            self.places[key] = range(start, self._file.tell())

    def copy(self, key: _Key, path: Path) -> None:
        """Copies a file in, if there is room. The lock is not held while it is read, since that may hang."""
        with open(path, "rb") as source:
            size = os.fstat(source.fileno()).st_size
            with self._lock:
                if self._copied + size > LOCAL_COPIES_BYTES:
                    return
                self._copied += size
                start = self._file.seek(0, os.SEEK_END)
                self._file.truncate(start + size)
            for offset in range(0, size, _CHUNK_BYTES):
                length = min(_CHUNK_BYTES, size - offset)
                if os.pwrite(self._file.fileno(), source.read(length), start + offset) < length:
                    return
        self.places.setdefault(key, range(start, start + size))


_spills: dict[int, _Spill] = {}


def _spill() -> _Spill:
    """Gives this process's own spill file: a forked child that wrote to its parent's would overwrite entries."""
    return _spills.setdefault(os.getpid(), _Spill())


class Entry:
    """An entry that is read in parts: from this process's copy once there is one, and until then from the folder."""

    def __init__(self, folder: Path | None, name: str) -> None:
        self._folder, self._name, self._size = folder, name, 0
        if place := _spill().places.get((folder, name)):
            self._size = len(place)
        elif folder:
            with contextlib.suppress(OSError):
                self._size = (folder / name).stat().st_size

    def __len__(self) -> int:
        """Gives the size, which is 0 for an entry that is absent or unreadable."""
        return self._size

    def read(self, offset: int, length: int) -> bytes:
        """Gives those bytes, or fewer if they cannot be had."""
        with contextlib.suppress(OSError):
            if place := _spill().places.get((self._folder, self._name)):
                return _spill().read(place, offset, length)
            if self._folder and length:
                with open(self._folder / self._name, "rb") as file:
                    file.seek(offset)
                    return file.read(length)
        return b""


class Cache:
    """Stores named entries, each of which is whole or absent.

    With no folder, or one that takes no writes, they last for this process.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def entry(self, name: str) -> Entry:
        return Entry(self._folder, name)

    def copy_locally(self, names: Iterable[str]) -> None:
        """Copies entries to this host's disk, as far as they fit, so that reading them no longer needs the folder."""
        for name in names:
            if self._folder and (self._folder, name) not in _spill().places:
                with contextlib.suppress(OSError):
                    _spill().copy((self._folder, name), self._folder / name)

    def write(self, name: str, produce: Producer) -> None:
        if self._folder is not None:
            _spill().places.pop((self._folder, name), None)
            with contextlib.suppress(OSError):
                return _write_whole(self._folder, name, produce)
        return _spill().write((self._folder, name), produce)

    def load(self, name: str, kind: type[T]) -> T | None:
        """Gives the value that `store` was given, or None if the entry is absent or damaged."""
        entry = self.entry(name)
        content = entry.read(0, len(entry))
        if xxhash.xxh3_64_digest(content[8:]) != content[:8]:
            return None
        return msgspec.msgpack.decode(content[8:], type=kind)

    def store(self, name: str, value: object) -> None:
        content = msgspec.msgpack.encode(value)
        self.write(name, lambda out: out.write(xxhash.xxh3_64_digest(content) + content))

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """Yields False while another process works on this entry. It only saves work, so it may fail to say so."""
        with contextlib.ExitStack() as stack:
            free = True
            if self._folder is not None:
                with contextlib.suppress(OSError):
                    self._folder.mkdir(parents=True, exist_ok=True)
                    file = stack.enter_context(open(self._folder / "claims", "ab"))
                    try:
                        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(name.encode()) >> 1)
                    except (BlockingIOError, PermissionError):
                        free = False
            yield free


def _write_whole(folder: Path, name: str, produce: Producer) -> None:
    (unfinished := folder / "unfinished").mkdir(parents=True, exist_ok=True)
    draft = unfinished / f"{name}.{uuid.uuid4().hex}"
    try:
        with draft.open("wb") as out:
            produce(out)
        try:
            draft.replace(folder / name)
        except FileNotFoundError:
            (folder / name).stat()  # Another writer finished first, and removed this draft.
    finally:
        draft.unlink(missing_ok=True)
    for other in os.listdir(unfinished):
        if other.startswith(name):
            (unfinished / other).unlink(missing_ok=True)
