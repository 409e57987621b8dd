"""A folder on a file system or an object store, with the few operations that checkpoints need.

FileNotFoundError always means that a file is absent. Any other error may be an outage, and is never taken for damage.
So is a read that ends before the size that the storage itself gives.
"""

import contextlib
import errno
import importlib.util
import itertools
import os
import posixpath
import re
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import IO, Any

import xxhash

from titan_elastic.config.errors import BadInput
from titan_elastic.storage import transfer
from titan_elastic.storage.manifest import Part

_MOST_HELD = 768  # A process may usually have 1024 files open.
_CANNOT_RENAME = (errno.EXDEV, errno.ENOSYS, errno.ENOTSUP, errno.EMFILE)
"""What overlays and mounted buckets answer. EMFILE is gcsfuse's answer for a folder."""
_S3_OPTIONS = {
    "use_listings_cache": False,
    "skip_instance_cache": True,
    "config_kwargs": {
        "connect_timeout": 5,
        "read_timeout": 60,
        "retries": {"mode": "standard"},
        "max_pool_connections": 2 * transfer.PARTS_AT_ONCE,
    },
}


def check_location(key: str, location: str) -> None:
    if "://" not in location:
        return
    if location.startswith(("gs://", "gcs://", "az://", "abfs://", "abfss://")):
        raise BadInput(
            f"{key} is {location!r}, and the only object store that is supported is S3. "
            "Mount the bucket and give its path, or give s3://BUCKET/PREFIX"
        )
    if not location.startswith("s3://") or not location.removeprefix("s3://").strip("/"):
        raise BadInput(f"{key} is {location!r}, and should be a path or s3://BUCKET/PREFIX")
    if importlib.util.find_spec("s3fs") is None:
        raise BadInput(f"{key} is on S3, which needs the `s3` extra of titan-elastic: pip install s3fs")


def without_draft_suffix(name: str) -> str:
    """Gives the name that a draft of `Store.replace` was meant to get."""
    return re.sub(r"\.[0-9a-f]{8}\.new$", "", name)


class Store:
    def __init__(self, location: str) -> None:
        import fsspec  # Not at the top: commands that touch no checkpoint should start at once.

        self.location = location.rstrip("/")
        self._local = "://" not in location
        self._fs: Any = fsspec.filesystem("file") if self._local else fsspec.filesystem("s3", **_S3_OPTIONS)
        self._root = self.location.removeprefix("s3://")
        self._held: dict[str, int] = {}
        self._part_bytes = transfer.PART_BYTES
        self.removed_at = 0.0
        """The monotonic time of the last removal, which tells a long delete from one that hangs."""

    @contextlib.contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        """Keeps local files readable even if they are deleted."""
        try:
            for name in itertools.islice(names, _MOST_HELD if self._local else 0):
                self._held[name] = os.open(self._path(name), os.O_RDONLY)
            yield
        finally:
            while self._held:
                os.close(self._held.popitem()[1])

    def url(self, name: str) -> str:
        return f"{self.location}/{name}"

    def list(self, folder: str = "") -> list[str]:
        try:
            paths = self._fs.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            if not self._local and not folder:
                self._check_bucket()
            return []
        own = self._path(folder).rstrip("/")
        return sorted(posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != own)

    def irregular(self, folder: str) -> set[str]:
        """Gives the names in a folder that are not plain files, and "" if the folder is a link or no folder."""
        if not self._local:
            return set()
        try:
            itself = set() if stat.S_ISDIR(os.lstat(self._path(folder)).st_mode) else {""}
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._path(folder)) as entries:
                return itself | {entry.name for entry in entries if not entry.is_file(follow_symlinks=False)}
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return itself

    def size(self, name: str) -> int:
        if not self._local:
            return int(self._fs.call_s3("head_object", **self._address(name))["ContentLength"])
        return os.stat(self._held.get(name, self._path(name))).st_size

    def read(self, name: str) -> bytes:
        if not self._local:
            return bytes(self._fs.cat_file(self._path(name)))
        with self._descriptor(name) as descriptor:
            return _read_exactly(descriptor, name, 0, os.fstat(descriptor).st_size)

    def fetch(self, name: str, spans: Iterable[transfer.Span]) -> Iterator[tuple[int, Future[bytes]]]:
        """Reads ahead, in other threads. The calling thread never touches the storage."""
        return transfer.download(partial(self._read_span, name), spans)

    def measure(self, name: str, size: int | None = None) -> Part:
        """Hashes a file, or its first `size` bytes."""
        hasher, size = xxhash.xxh3_128(), self.size(name) if size is None else size
        for _, part in self.fetch(name, [(0, size)]):
            hasher.update(part.result())
        return Part(size=size, xxh3=hasher.hexdigest())

    def allow_files_of(self, size: int) -> None:
        """Makes the parts of an upload large enough for a file of about that size."""
        self._part_bytes = max(transfer.PART_BYTES, 2 * size // transfer.MOST_PARTS)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes] | transfer.Upload]:
        """Opens a new file for writing. It is durable once the block ends."""
        if not self._local:
            upload = transfer.Upload(self._fs, self._path(name), self._part_bytes)
            try:
                yield upload
                upload.finish()
            except BaseException:
                upload.abort()
                raise
            return
        with open(self._path(name), "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """Writes a file durably. With `exclusive`, raises FileExistsError unless this call made the file."""
        if not self._local:
            self._put(name, data, exclusive=exclusive)
            return
        path = Path(self._path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb" if exclusive else "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        self.sync(posixpath.dirname(name))

    def replace(self, name: str, data: bytes) -> None:
        """Replaces a file all at once, as a put to an object store does."""
        if not self._local:
            self.write(name, data)
            return
        draft = f"{name}.{uuid.uuid4().hex[:8]}.new"  # Another replica may be replacing the same file.
        try:
            self.write(draft, data)
            os.replace(self._path(draft), self._path(name))
        except OSError:
            self.remove(draft)
            raise
        self.sync(posixpath.dirname(name))

    def sync(self, folder: str) -> None:
        """Makes the names in a folder durable, or the contents of a file."""
        if self._local:
            descriptor = os.open(self._path(folder), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise
            finally:
                os.close(descriptor)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        self.removed_at = time.monotonic()

    def remove_all(self) -> None:
        """Removes the location itself, with all that it holds."""
        self._fs.rm(self._root, recursive=True)

    def remove_if_empty(self, folder: str) -> None:
        if self._local:
            with contextlib.suppress(OSError):
                os.rmdir(self._path(folder))
        elif not self.list(folder):  # Some object stores keep real folders.
            self._fs.call_s3("delete_object", **self._address(f"{folder}/"))

    def rename(self, name: str, target: str) -> bool:
        """Renames a file or a folder. Gives False where the storage cannot, as an object store never can."""
        if not self._local:
            return False
        Path(self._path(target)).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.rename(self._path(name), self._path(target))
        except OSError as error:
            if error.errno not in _CANNOT_RENAME:
                raise
            return False
        return True

    def _put(self, name: str, data: bytes, *, exclusive: bool) -> None:
        if not exclusive:
            with self.create(name) as stream:
                stream.write(data)
            return
        try:
            self._fs.pipe_file(self._path(name), data, mode="create")
        except OSError as error:
            # A put whose reply was lost is tried again, and then meets its own file.
            refused = isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__)
            if not refused:
                raise
            if self.read(name) != data:
                raise FileExistsError(f"another writer has made {self.url(name)}") from None

    def _read_span(self, name: str, start: int, end: int) -> bytes:
        if self._local:
            with self._descriptor(name) as descriptor:
                return _read_exactly(descriptor, name, start, end)
        data: bytes = self._fs.cat_file(self._path(name), start=start, end=end)
        if len(data) != end - start:
            raise _short_read(name)
        return data

    @contextlib.contextmanager
    def _descriptor(self, name: str) -> Iterator[int]:
        descriptor = os.dup(self._held[name]) if name in self._held else os.open(self._path(name), os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _address(self, name: str) -> dict[str, str]:
        bucket, _, key = self._path(name).partition("/")
        return {"Bucket": bucket, "Key": key}

    def _check_bucket(self) -> None:
        bucket = self._root.split("/")[0]
        try:
            self._fs.call_s3("head_bucket", Bucket=bucket)
        except FileNotFoundError:
            raise BadInput(f"The bucket of {self.location} does not exist") from None
        except PermissionError:
            pass  # Keys that are limited to a prefix may not ask about the bucket.

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root


def _read_exactly(descriptor: int, name: str, start: int, end: int) -> bytes:
    pieces = []
    while start < end:
        pieces.append(os.pread(descriptor, end - start, start))
        if not pieces[-1]:
            raise _short_read(name)
        start += len(pieces[-1])
    return b"".join(pieces)


def _short_read(name: str) -> OSError:
    return OSError(errno.EIO, f"a read of {posixpath.basename(name)} ended early")
