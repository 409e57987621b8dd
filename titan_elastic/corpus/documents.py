"""Random access to the documents of indexed files."""

import bisect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.blocks import DamagedTable
from titan_elastic.corpus.cache import Cache
from titan_elastic.corpus.files import TOKENS, Stamp, Unreadable, changed, format_read_as, stamp_of
from titan_elastic.corpus.index import DataFile
from titan_elastic.corpus.opening import attach_table, digest_of, open_reader, table_name
from titan_elastic.corpus.reader import Reader
from titan_elastic.corpus.values import Row, checked

__all__ = ["Documents", "Row", "checked"]

_KEPT_READERS = 32


class Documents:
    """The documents of several files, one file after another. It is its own source config for TorchTitan.

    A file that no longer holds what was indexed raises Unreadable, until it does again. The block tables
    are copied out of `folder` in the background, so that reading goes on while that folder is away.
    """

    def __init__(self, files: Sequence[DataFile], folder: Path | None) -> None:
        self._files, self._folder, self._cache = list(files), folder, Cache(folder)
        self._starts = [0, *itertools.accumulate(file.documents for file in files)]
        self._lock = threading.Lock()
        self._readers: OrderedDict[tuple[int, int], Reader] = OrderedDict()
        self._found_sound_at: dict[int, int] = {}
        """By file, its time when it last had the right digest. A wrong one may be mended within one tick of that."""
        self._copying: threading.Thread | None = None

    def build(self) -> "Documents":
        return self

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        return f"Documents({len(self)} in {len(self._files)} files)"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the list of files only, so that a copy opens them for itself."""
        return Documents, (self._files, self._folder)

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        number = bisect.bisect_right(self._starts, index) - 1
        file = self._files[number]
        with self._lock:
            if not self._copying:
                self._copying = threading.Thread(target=self._copy_tables, name="index-copy", daemon=True)
                self._copying.start()
            modified = self._verify(number)
            try:
                row = self._read(number, modified, index - self._starts[number])
            except BadInput:
                self._require_unchanged(file, modified)
                raise
            self._require_unchanged(file, modified)
        return Row(checked(row.value, file.field, row.where, file.kind), row.where)

    def _copy_tables(self) -> None:
        files = (file for file in self._files if format_read_as(file.path, file.field) not in TOKENS)
        smallest_first = sorted(files, key=lambda file: file.size)
        self._cache.copy_locally(table_name(file.path, file.field, file.digest) for file in smallest_first)

    def _verify(self, number: int) -> int:
        """Checks that a file holds what was indexed, and returns its time. It is hashed only when that is new."""
        file = self._files[number]
        size, modified = stamp_of(file.path)
        if size != file.size:
            raise Unreadable(f"The data file {file.path} has {size} bytes, and had {file.size} when it was indexed")
        if self._found_sound_at.get(number, file.modified) != modified:
            if digest_of(file.path) != file.digest:
                raise changed(file.path)
            self._require_unchanged(file, modified)
            self._found_sound_at[number] = modified
        return modified

    def _require_unchanged(self, file: DataFile, modified: int) -> None:
        if stamp_of(file.path) != (file.size, modified):
            raise changed(file.path)

    def _read(self, number: int, modified: int, index: int) -> Row:
        file = self._files[number]
        try:
            return self._reader(number, modified, anew=False)[index]
        except DamagedTable:
            if digest_of(file.path) != file.digest:
                raise changed(file.path) from None
        try:
            return self._reader(number, modified, anew=True)[index]
        except DamagedTable:
            raise changed(file.path) from None

    def _reader(self, number: int, modified: int, *, anew: bool) -> Reader:
        file, reader = self._files[number], self._readers.pop((number, modified), None)
        if reader is None or anew:
            reader = open_reader(file.path, file.field)
            attach_table(reader, file.digest, Stamp(file.size, modified), self._cache, anew=anew)
            if anew:
                self._cache.copy_locally([table_name(file.path, file.field, file.digest)])
        self._readers[number, modified] = reader
        if len(self._readers) > _KEPT_READERS:
            self._readers.popitem(last=False)
        return reader
