"""Counts and checks the documents of data files, once for each file and not at every start."""

import dataclasses
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from titan_elastic.corpus.blocks import DamagedTable
from titan_elastic.corpus.cache import Cache
from titan_elastic.corpus.files import TOKENS, Stamp, Unreadable, format_read_as, stamp_of
from titan_elastic.corpus.opening import attach_table, digest_of, entry_name, open_reader
from titan_elastic.corpus.reader import Reader
from titan_elastic.corpus.values import Kind, checked, kind_of, marks_of

__all__ = ["CHECKED_AT_START_BYTES", "DataFile", "check_file", "first_value", "index_files", "marks_of", "peek"]

CHECKED_AT_START_BYTES = 64 << 20
"""Data of up to this size has every row checked when it is indexed."""
_PATIENCE_SECONDS = 10
_SLOWEST_BYTES_PER_SECOND = 5 << 20


@dataclasses.dataclass(frozen=True)
class DataFile:
    path: Path
    size: int
    kind: Kind
    field: str | None
    """The field that is read, which for chats may not be the one that was asked for."""
    documents: int
    marks: str
    """Marks of a few documents, which are the same for the same documents in any format. See `marks_of`."""
    digest: str
    """A hash of the file's bytes."""
    largest_token: int | None
    """The largest token id.

    None for text and chats, and for lists of ids in data too large to be checked at the start.
    """
    modified: int = dataclasses.field(default=0, compare=False, repr=False)
    """The file's time when it had that digest."""


_described: dict[tuple[str, str, Path | None], list[DataFile]] = {}
"""What this process has found, by the files' names, sizes and times. A restarted trainer inherits it."""


class _Facts(NamedTuple):
    """The part of a DataFile that takes reading the file to learn."""

    kind: Kind
    field: str | None
    documents: int
    marks: str
    digest: str
    largest_token: int | None


class _Pending(NamedTuple):
    path: Path
    stamp: Stamp
    first: DataFile
    largest_token: int | None


def index_files(paths: Sequence[Path], field: str | None, folder: Path | None) -> list[DataFile]:
    """Describes each file, from the cache in `folder` where it can. With `field` None, a document is a whole row."""
    cache, here = Cache(folder), os.getcwd()
    stamps = [stamp_of(path) for path in paths]
    names = [name if name[0] == os.sep else os.path.join(here, name) for name in map(str, paths)]
    catalog = entry_name("catalog", field, "\0".join(names), stamps)
    if (key := (catalog, here, folder)) not in _described:
        if (facts := cache.load(catalog, list[_Facts])) is None:
            entries = [entry_name("facts", field, *each) for each in zip(names, stamps, strict=True)]
            facts = _gather(paths, stamps, entries, field, cache)
            cache.store(catalog, facts)
        described = zip(paths, stamps, facts, strict=True)
        _described[key] = [DataFile(path, stamp.size, *each, stamp.modified) for path, stamp, each in described]
    return list(_described[key])


def _gather(
    paths: Sequence[Path], stamps: list[Stamp], names: list[str], field: str | None, cache: Cache
) -> list[_Facts]:
    """Checks all the files that the cache does not know, and only then indexes them."""
    is_small = sum(stamp.size for stamp in stamps) <= CHECKED_AT_START_BYTES
    known: dict[str, _Facts] = {}
    pending: dict[str, _Pending] = {}
    for path, stamp, name in zip(paths, stamps, names, strict=True):
        if facts := cache.load(name, _Facts):
            known[name] = facts
        else:
            first = peek(path, field)
            pending[name] = _Pending(path, stamp, first, _check_rows(first) if is_small else None)
    known.update(_share_out(pending, cache, is_checked=is_small))
    return [known[name] for name in names]


def _share_out(pending: dict[str, _Pending], cache: Cache, *, is_checked: bool) -> Iterator[tuple[str, _Facts]]:
    """Indexes the files that no other process is at, and waits for the rest, unless that process seems stuck."""
    last_progress = time.monotonic()
    while pending:
        for name, file in list(pending.items()):
            patience = _PATIENCE_SECONDS + file.stamp.size / _SLOWEST_BYTES_PER_SECOND
            with cache.claim(name) as free:
                facts = cache.load(name, _Facts)
                if facts is None and (free or time.monotonic() - last_progress > patience):
                    facts = _index(file, cache, is_checked=is_checked)
                    cache.store(name, facts)
            if facts is not None:
                del pending[name]
                last_progress = time.monotonic()
                yield name, facts
        if pending:
            time.sleep(0.05)


def _index(file: _Pending, cache: Cache, *, is_checked: bool) -> _Facts:
    first, digest, largest = file.first, digest_of(file.path), file.largest_token
    if not is_checked and format_read_as(file.path, first.field) in TOKENS:
        largest = _check_rows(first)
    reader = open_reader(file.path, first.field)
    try:
        attach_table(reader, digest, file.stamp, cache, anew=True)
        values = _Values(reader, first.kind)
        facts = _Facts(first.kind, first.field, len(values), marks_of(values), digest, largest)
    except DamagedTable:
        facts = None
    if facts is None or stamp_of(file.path) != file.stamp:
        raise Unreadable(f"The data file {file.path} changed while it was indexed. Start again once it is whole")
    return facts


class _Values(Sequence[Any]):
    def __init__(self, reader: Reader, kind: Kind) -> None:
        self._reader, self._kind, self._length = reader, kind, len(reader)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        row = self._reader[index]
        return checked(row.value, self._reader.field, row.where, self._kind)


def peek(path: Path, field: str | None) -> DataFile:
    """Describes a file by its first document alone: the documents are not counted, and there is no digest."""
    stamp = stamp_of(path)
    value, field = _first(path, field)
    kind = cast(Kind, kind_of(value, field))
    return DataFile(path, stamp.size, kind, field, 0, marks_of([value]), "", None, stamp.modified)


def first_value(path: Path, field: str | None) -> Any:
    return _first(path, field)[0]


def _first(path: Path, field: str | None) -> tuple[Any, str | None]:
    """Gives the first document's value, and the field that it is from."""
    if not stamp_of(path).size:
        raise Unreadable(f"The data file {path} is empty")
    reader = open_reader(path, field)
    reader.field = reader.chosen_field()
    if (row := next(reader.rows(), None)) is None:
        raise Unreadable(f"The data file {path} is empty")
    return checked(row.value, reader.field, row.where), reader.field


def check_file(path: Path, field: str | None) -> int | None:
    """Reads a whole file, and gives its largest token id, if it holds ids. Raises BadInput with the line or row."""
    return _check_rows(peek(path, field))


def _check_rows(file: DataFile) -> int | None:
    """Checks every document, and returns the largest token id if the file holds ids."""
    reader = open_reader(file.path, file.field)
    if hasattr(reader, "largest_token"):
        return int(reader.largest_token())
    largest = 0
    for row in reader.rows():
        value = checked(row.value, file.field, row.where, file.kind)
        if file.kind == "tokens":
            largest = max(largest, max(value, default=0))
    return largest if file.kind == "tokens" else None
