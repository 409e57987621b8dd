"""Holds a streamed file to the content that it had at the start. A stream has no index that would."""

import io
import os
from pathlib import Path
from typing import Any

import xxhash

from titan_elastic.corpus.files import Stamp, Unreadable, changed, opened, read_at, stamp_of
from titan_elastic.corpus.opening import digest_of

_SAMPLES = 8
_SAMPLE_BYTES = 4096


class PinnedFile:
    """A local file whose reads raise Unreadable while it is shorter, longer or other than it was."""

    def __init__(self, path: Path, stamp: Stamp, *, whole: bool) -> None:
        """Its content is known by all its bytes if `whole`, and otherwise by a few samples."""
        self.path, self.size, self._whole = path, stamp.size, whole
        self._modified, self._digest = stamp.modified, self._hash(stamp.modified)

    def check(self) -> int:
        """Checks that the file is as it was, and gives its time. It is hashed only when that is new."""
        size, modified = stamp_of(self.path)
        if size != self.size:
            raise Unreadable(f"The data file {self.path} has {size} bytes, and had {self.size} at the start")
        if modified != self._modified and self._hash(modified) != self._digest:
            raise changed(self.path)
        self._modified = modified
        return modified

    def read(self, offset: int, length: int) -> bytes:
        modified = self.check()
        with opened(self.path) as file:
            content = read_at(file, offset, min(length, self.size - offset))
        self._require_unchanged(modified)
        return content

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), 1 << 18)

    def _hash(self, modified: int) -> str:
        if self._whole:
            digest = digest_of(self.path)
        else:
            length = min(_SAMPLE_BYTES, self.size)
            offsets = {(self.size - length) * number // (_SAMPLES - 1) for number in range(_SAMPLES)}
            with opened(self.path) as file:
                digest = xxhash.xxh3_64_hexdigest(b"".join(read_at(file, at, length) for at in sorted(offsets)))
        self._require_unchanged(modified)
        return digest

    def _require_unchanged(self, modified: int) -> None:
        if stamp_of(self.path) != (self.size, modified):
            raise changed(self.path)


class _Stream(io.RawIOBase):
    def __init__(self, file: PinnedFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._file.size}[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(self._at, len(buffer)) if self._at < self._file.size else b""
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)
