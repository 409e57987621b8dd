"""Reads Parquet and Arrow files: a document in each row."""

import bisect
import contextlib
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus import arrow_rows
from titan_elastic.corpus.blocks import BLOCK_BYTES, Block, BlockReader, write_table
from titan_elastic.corpus.cache import Entry
from titan_elastic.corpus.files import Stamp, open_whole, opened, stamp_of, unreadable
from titan_elastic.corpus.reader import Reader
from titan_elastic.corpus.values import Row, choose_field

LARGEST_ROW_GROUP_BYTES = 8 << 20
"""The largest row group that is read where it lies.

A row group is decoded whole for each document, so a file with larger ones is copied into blocks.
"""
_ARROW_STREAM_END = b"\xff\xff\xff\xff\0\0\0\0"


@contextlib.contextmanager
def _open(path: Path, problem: str) -> Iterator[IO[bytes]]:
    """Opens a file for pyarrow, and explains its errors. Python's own file lets go of the GIL in every call."""
    try:
        with open_whole(path) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:  # pyarrow reports a damaged page as an OSError with no number.
            raise unreadable(path, error) from None
        raise BadInput(f"{problem} ({error})") from None


class _ColumnReader(Reader):
    """Reads rows where they lie if that is cheap, and otherwise from the copies in a block table."""

    _names: list[str]

    def chosen_field(self) -> str | None:
        field = choose_field(self._names, self.field)
        if field not in self._names:
            raise BadInput(f'{self.path}: no "{field}" column (it has {", ".join(self._names) or "none"})')
        if self._names.count(field or "") > 1:
            raise BadInput(f'{self.path}: two "{field}" columns')
        return field

    def rows(self) -> Iterator[Row]:
        numbers = itertools.count(1)
        return (self._row(batch, at, next(numbers)) for batch in self._batches() for at in range(len(batch)))

    def write_table(self, out: IO[bytes]) -> None:
        write_table(self._blocks(), out, copy=True)

    def use_table(self, table: Entry) -> None:
        self._copies = BlockReader(table, None, _split)

    def __len__(self) -> int:
        return len(self._copies) if self.needs_table else self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        if self.needs_table:
            batch, at = self._copies[index]
            return self._row(batch, at, index + 1)
        part = bisect.bisect_right(self._starts, index) - 1
        return self._row_in_place(part, index - self._starts[part], index + 1)

    @abstractmethod
    def _batches(self) -> Iterator[Any]:
        """Gives the rows front to back, in record batches that have only the columns to read."""

    @abstractmethod
    def _lengths(self) -> list[int]:
        """Gives the number of rows in each part of the file."""

    @abstractmethod
    def _row_in_place(self, part: int, at: int, number: int) -> Row: ...

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self._lengths())]

    def _row(self, batch: Any, at: int, number: int) -> Row:
        return self._decoded(lambda: batch[self.field][at].as_py(), number)

    def _decoded(self, decode: Callable[[], Any], number: int) -> Row:
        where = f"{self.path}, row {number}"
        try:
            value = decode()
        except UnicodeDecodeError:
            raise BadInput(f"{where}: not UTF-8 text") from None
        return Row(value, where)

    def _blocks(self) -> Iterator[Block]:
        number = 1
        for whole in self._batches():
            # Each block would otherwise carry the schema's metadata, and all of a column's dictionary.
            columns = [c.dictionary_decode() if pyarrow.types.is_dictionary(c.type) else c for c in whole.columns]
            batch = pyarrow.record_batch(columns, names=whole.schema.names)
            step = max(len(batch) * BLOCK_BYTES // max(batch.nbytes, 1), 1)
            for start in range(0, len(batch), step):
                piece, sink = batch.slice(start, step), pyarrow.BufferOutputStream()
                with pyarrow.ipc.new_stream(sink, piece.schema) as writer:
                    writer.write_batch(piece)
                yield Block(sink.getvalue().to_pybytes(), len(piece), number)
                number += len(piece)


def _split(content: bytes, first_number: int) -> list[tuple[Any, int]]:
    batch = pyarrow.ipc.open_stream(content).read_next_batch()
    return [(batch, at) for at in range(len(batch))]


class ParquetReader(_ColumnReader):
    def __init__(self, path: Path, field: str | None) -> None:
        super().__init__(path, field)
        self._stamp = stamp_of(path)
        with _open(path, f"Cannot read the data file {path} as Parquet") as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            self._metadata, self._names = file.metadata, file.schema_arrow.names
        self._groups = [self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)]
        self.needs_table = any(group.total_byte_size > LARGEST_ROW_GROUP_BYTES for group in self._groups)

    def _batches(self) -> Iterator[Any]:
        for group in range(len(self._groups)):
            with _open(self.path, f"{self.path}, row group {group}: not valid Parquet") as raw:
                file = pyarrow.parquet.ParquetFile(raw, metadata=self._metadata, buffer_size=1 << 20, pre_buffer=False)
                yield from file.iter_batches(256, [group], [self.field], use_threads=False)

    def _lengths(self) -> list[int]:
        return [group.num_rows for group in self._groups]

    def _row_in_place(self, part: int, at: int, number: int) -> Row:
        return self._row(_row_group(self.path, self._stamp, self.field, part), at, number)


@functools.lru_cache(maxsize=16)
def _row_group(path: Path, stamp: Stamp, field: str | None, group: int) -> Any:
    """Decodes a row group. With the stamp in the cache's key, a file that was written again is read again."""
    with _open(path, f"{path}, row group {group}: not valid Parquet") as raw:
        return pyarrow.parquet.ParquetFile(raw, pre_buffer=False).read_row_group(group, [field], use_threads=False)


class ArrowReader(_ColumnReader):
    """Reads Arrow's stream format, which `datasets` writes, or its file format."""

    def __init__(self, path: Path, field: str | None) -> None:
        super().__init__(path, field)
        self._stamp = stamp_of(path)
        with self._opened() as (schema, _):
            self._names = schema.names

    @functools.cached_property
    def needs_table(self) -> bool:  # type: ignore[override]
        return self._columns is None

    @functools.cached_property
    def _columns(self) -> list[arrow_rows.Column] | None:
        return arrow_rows.locate(self.path, self._stamp, self.field)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Iterator[Any]]]:
        """Yields the file's schema and its record batches."""
        with _open(self.path, f"Cannot read the data file {self.path} as Arrow") as file:
            if file.read(len(arrow_rows.FILE_START)) == arrow_rows.FILE_START:
                batches = pyarrow.ipc.open_file(file)
                yield batches.schema, map(batches.get_batch, range(batches.num_record_batches))
                return
            file.seek(max(self._stamp.size - len(_ARROW_STREAM_END), 0))
            if file.read() != _ARROW_STREAM_END:  # pyarrow takes a stream that is cut between two batches for whole.
                raise BadInput(f"The data file {self.path} is cut short, or is no Arrow file")
            file.seek(0)
            stream = pyarrow.ipc.open_stream(file)
            yield stream.schema, stream

    def _batches(self) -> Iterator[Any]:
        with self._opened() as (_, batches):
            for whole in batches:
                batch = whole.select([self.field])
                batch.validate(full=True)  # Arrow trusts the offsets in a file, so damaged ones would crash it.
                yield batch

    def _lengths(self) -> list[int]:
        return [column.length for column in self._columns or ()]

    def _row_in_place(self, part: int, at: int, number: int) -> Row:
        assert self._columns
        column = self._columns[part]
        with opened(self.path) as file:
            return self._decoded(lambda: arrow_rows.read_values(file, column, at, at + 1)[0], number)
