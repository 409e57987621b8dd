"""Finds the files that a `dataset_path` names, and the format of each, and reads parts of them.

No data file is mapped into memory. A page fault holds the GIL, so a mount that hangs would stop every thread, and a
file that is cut short or gives an error would end the process with SIGBUS.
"""

import contextlib
import errno
import functools
import glob
import io
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.locations import is_url

Format = Literal["json", "text", "parquet", "arrow", "megatron", "npy"]
_FORMATS: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".txt": "text",
    ".text": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".bin": "megatron",
    ".idx": "megatron",
    ".npy": "npy",
}
LINES = ("json", "text")
TOKENS = ("megatron", "npy")
_MEGATRON_PAIR = (".bin", ".idx")
_COMPRESSIONS = (".gz", ".zst", ".zstd")
_OTHER_COMPRESSIONS = (".bz2", ".xz")
_WRONG_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG)

logger = logging.getLogger(__name__)


class Unreadable(BadInput):
    """A data file could not be read. That is bad input if the run has never read it, and otherwise an outage."""


class Outage(Unreadable):
    """Data is away for now: the run has read it before, or its storage gave an error such as EIO."""


def is_storage_failure(error: OSError) -> bool:
    return error.errno is not None and error.errno not in _WRONG_PATH


def unreadable(path: str | Path, error: OSError) -> Unreadable:
    kind = Outage if is_storage_failure(error) else Unreadable
    return kind(f"Cannot read the data file {error.filename or path}: {error.strerror or error}")


def changed(path: Path) -> Unreadable:
    return Unreadable(f"The data file {path} has changed since this run began to read it")


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turns an error of the file system into Unreadable."""
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from None


class _SizedFile(io.FileIO):
    """Raises EIO where a read finds the end of the file before the size that it had when it was opened."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._size = os.fstat(self.fileno()).st_size

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if not count and len(buffer) and self.tell() < self._size:
            raise OSError(errno.EIO, f"a read ended at byte {self.tell()} of {self._size}")
        return count

    def readall(self) -> bytes:
        return io.RawIOBase.readall(self)  # FileIO's own does not go through `readinto`.

    def read(self, size: int | None = -1) -> bytes:
        return io.RawIOBase.read(self, -1 if size is None else size) or b""


def open_whole(path: Path) -> io.BufferedReader:
    """Opens a data file whose reads never take an early end for the real one. Raises OSError."""
    return io.BufferedReader(_SizedFile(path))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    """Opens a data file. None is kept open: a handle goes stale, and closing it can hang whoever drops it."""
    with reading(path), open_whole(path) as file:
        yield file


def read_at(file: IO[bytes], offset: int, length: int) -> bytes:
    """Gives exactly those bytes, or raises Unreadable."""
    content = b""
    while len(content) < length:
        if not (more := os.pread(file.fileno(), length - len(content), offset + len(content))):
            raise Unreadable(f"The data file {file.name} is cut short: it ends before byte {offset + length}")
        content += more
    return content


def check_storage(path: str | Path) -> None:
    """Raises Outage for the errors that `os.path.exists` and `glob` take for a missing file."""
    try:
        os.stat(path)
    except OSError as error:
        if is_storage_failure(error):
            raise unreadable(path, error) from None


class Stamp(NamedTuple):
    """What the file system says of a data file. A Megatron pair has the sums for its two parts."""

    size: int
    modified: int


def stamp_of(path: Path) -> Stamp:
    name = str(path)
    try:
        if name.endswith(_MEGATRON_PAIR):
            data, index = map(os.stat, parts_of(path))
            return Stamp(data.st_size + index.st_size, data.st_mtime_ns + index.st_mtime_ns)
        status = os.stat(name)
    except OSError as error:
        raise unreadable(path, error) from None
    return Stamp(status.st_size, status.st_mtime_ns)


def parts_of(path: Path) -> tuple[Path, ...]:
    """Gives the files on disk that hold this data: the .bin and the .idx of a Megatron pair, or else the file alone."""
    return tuple(map(path.with_suffix, _MEGATRON_PAIR)) if path.name.endswith(_MEGATRON_PAIR) else (path,)


def is_compressed(path: str | Path) -> bool:
    return str(path).lower().endswith(_COMPRESSIONS)


def format_of(path: str | Path) -> Format:
    """Gives the format that a file's name tells, looking through .gz and .zst."""
    found, compression = _endings(str(path))
    if found is None:
        raise BadInput(f"Cannot tell the format of the data file {path}. Its name should end in {', '.join(_FORMATS)}")
    if compression and (compression in _OTHER_COMPRESSIONS or found not in LINES):
        raise BadInput(
            f"The data file {path} cannot be read: only JSONL and text may be compressed, with gzip or zstd. "
            "Unpack or convert it, or name the others by a glob"
        )
    return found


def format_read_as(path: Path, field: str | None) -> Format:
    """Gives the format in which a file is read.

    Whole rows are read for TorchTitan's `IndexedJsonlSource`, to which any file is JSONL, whatever its name.
    """
    return "json" if field is None else format_of(path)


def _endings(name: str) -> tuple[Format | None, str]:
    """Gives a name's format, if it has one, and the ending of its compression."""
    dot = name.rfind(".")
    ending = name[dot:].lower()
    if ending in _FORMATS:
        return _FORMATS[ending], ""
    if ending in _COMPRESSIONS + _OTHER_COMPRESSIONS:
        return _FORMATS.get(name[name.rfind(".", 0, dot) : dot].lower()), ending
    return None, ""


class _Found(NamedTuple):
    path: Path
    format: Format


def find_files(dataset_path: str) -> list[Path]:
    """Gives the data files that a file, folder, glob or Megatron prefix names, in a fixed order. None is opened."""
    if is_url(dataset_path):
        raise BadInput(f"The dataset_path {dataset_path!r} is a URL, which needs dataloader.streaming = true")
    path = os.path.expanduser(Path(dataset_path))
    check_storage(path)
    if os.path.isdir(path):
        files = _text_or_tokens(path, list(_below(Path(path), ())))
    elif os.path.exists(path):
        files = [_Found(Path(path), format_of(path))]
    elif any(os.path.exists(path + ending) for ending in _MEGATRON_PAIR):
        files = [_Found(Path(f"{path}.bin"), "megatron")]
    else:
        names = sorted(glob.glob(path, recursive=True), key=lambda name: name.split(os.sep))
        _check_folders_searched(path)
        files = [_Found(Path(name), format_of(name)) for name in names if not os.path.isdir(name)]
    if not files:
        raise BadInput(
            f"The dataset_path {dataset_path!r} matches no JSONL, Parquet or text file, and no Arrow, Megatron or "
            ".npy file"
        )
    pairs = {_whole_pair(file) for file, found in files if found == "megatron"}
    return [file for file, found in files if found != "megatron"] + sorted(pairs)


def _check_folders_searched(pattern: str) -> None:
    """Raises Outage if a folder that a glob looks into gives errors. To `glob` it is empty."""
    parts = Path(pattern).parts
    for end in range(1, len(parts) + (parts[-1] == "**")):
        if not any(map(glob.has_magic, parts[: end + 1])):
            continue
        for folder in glob.iglob(os.path.join(*parts[:end]), recursive=True):
            try:
                os.listdir(folder)
                if end < len(parts) and not glob.has_magic(parts[end]):  # To `glob`, it is missing.
                    os.lstat(os.path.join(folder, parts[end]))
            except OSError as error:
                if is_storage_failure(error):
                    raise unreadable(folder, error) from None


def _whole_pair(file: Path) -> Path:
    """Gives the .bin of the Megatron pair that a file belongs to."""
    for part in map(file.with_suffix, _MEGATRON_PAIR):
        check_storage(part)
        if not os.path.exists(part):
            raise Unreadable(f"Cannot read the data file {file}: Megatron's data is a pair, and {part} is missing")
    return file.with_suffix(".bin")


def _below(folder: Path, above: tuple[str, ...]) -> Iterator[_Found]:
    """Gives every file of a known format, in order, but for hidden ones and packed copies of the file beside them."""
    if (real := os.path.realpath(folder)) in above:
        return
    with reading(folder), os.scandir(folder) as listing:
        is_folder = {entry.name: entry.is_dir() for entry in listing}
    if "dataset_dict.json" in is_folder:
        yield from _train_split(folder)
    elif "state.json" in is_folder and "dataset_info.json" in is_folder:
        yield from _saved_shards(folder)
    else:
        for entry in _entries(folder, tuple(is_folder), tuple(is_folder.values())):
            if isinstance(entry, _Found):
                yield entry
            else:
                yield from _below(entry, (*above, real))


@functools.lru_cache(maxsize=4096)
def _entries(folder: Path, names: tuple[str, ...], are_folders: tuple[bool, ...]) -> list[_Found | Path]:
    """Gives the data files and the folders of one listing. A restarted trainer inherits them from its supervisor."""
    entries: list[_Found | Path] = []
    is_folder = dict(zip(names, are_folders, strict=True))
    for name in sorted(name for name in names if name[0] != "."):
        found, compression = _endings(name)
        if is_folder[name]:
            entries.append(folder / name)
        elif found and not (compression and name[: -len(compression)] in is_folder):
            entries.append(_Found(folder / name, format_of(f"{folder}/{name}") if compression else found))
    return entries


def _text_or_tokens(folder: str, files: list[_Found]) -> list[_Found]:
    """Leaves out the token files that lie among text: as a rule they were made from it, and would repeat it."""
    tokens = [file for file in files if file.format in TOKENS]
    if not tokens:
        return files
    texts = [file for file in files if file.format not in TOKENS]
    if all(file.path.name.upper().startswith(("README", "LICENSE")) for file in texts):
        return tokens
    logger.warning(f"{folder} holds text, so {tokens[0].path} and its like are not read. To read them, use a glob")
    return texts


def _train_split(folder: Path) -> list[_Found]:
    """Gives the shards of the training split of a DatasetDict that `save_to_disk` wrote."""
    if not (folder / "train").is_dir():
        splits = sorted(path.name for path in folder.iterdir() if path.is_dir())
        raise BadInput(f"{folder} has no split train (it has {', '.join(splits) or 'none'}). Name a split's own folder")
    return _saved_shards(folder / "train")


def _saved_shards(folder: Path) -> list[_Found]:
    """Gives the shards of a Dataset that `save_to_disk` wrote. Other Arrow files there are the leftovers of `map`."""
    state = folder / "state.json"
    try:
        with opened(state) as file:
            shards = json.load(file)["_data_files"]
        return [_Found(folder / shard["filename"], "arrow") for shard in shards]
    except (ValueError, LookupError, TypeError):
        raise BadInput(f"{state} does not list the data set's shards, as save_to_disk does") from None
