"""Random access by blocks: runs of whole documents of about 32 kB, each with a checksum.

A block table lists a file's blocks. Where the file cannot be read from the middle, as when it is compressed, the table
also holds a copy of each block, compressed on its own. Its layout is: the copies, a record for each block, their count.
"""

import bisect
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash
import zstandard

from titan_elastic.corpus.cache import Entry
from titan_elastic.corpus.files import opened

BLOCK_BYTES = 32 << 10
_RECORD = struct.Struct("<5Q")
_PAGE_RECORDS = 1024
_COUNT = struct.Struct("<Q")


class Block(NamedTuple):
    content: bytes
    documents: int
    number: int
    """The number of the block's first line or row, from 1."""


class DamagedTable(Exception):
    """A block table does not match its file."""


def _checksum(stored: bytes, first: int, number: int) -> int:
    return xxhash.xxh3_64_intdigest(stored, seed=((first << 32) ^ number) % (1 << 64))


def write_table(blocks: Iterable[Block], out: IO[bytes], *, copy: bool) -> None:
    records, compressor = bytearray(), zstandard.ZstdCompressor(level=1)
    first = offset = 0
    for block in blocks:
        stored = compressor.compress(block.content) if copy else block.content
        if copy:
            out.write(stored)
        if block.documents:
            records += _RECORD.pack(first, block.number, offset, len(stored), _checksum(stored, first, block.number))
        first, offset = first + block.documents, offset + len(stored)
    out.write(records + _COUNT.pack(len(records) // _RECORD.size))


class BlockReader:
    """Finds a document's block, in the table's copies or else in `original`, and has `split` take it apart."""

    def __init__(self, table: Entry, original: Path | None, split: Callable[[bytes, int], Sequence[Any]]) -> None:
        self._table, self._original, self._split = table, original, split
        self._pages: dict[int, bytes] = {}
        self._blocks = _COUNT.unpack(self._bytes(len(table) - _COUNT.size, _COUNT.size))[0]
        self._records_at = len(table) - _COUNT.size - self._blocks * _RECORD.size
        self._latest: tuple[int, Sequence[Any]] = (0, ())
        if self._records_at < 0 or not self._blocks:
            raise DamagedTable

    def __len__(self) -> int:
        first, documents = self._read(self._blocks - 1)
        return first + len(documents)

    def __getitem__(self, index: int) -> Any:
        first, documents = self._latest
        if not 0 <= index - first < len(documents):
            after = bisect.bisect_right(range(self._blocks), index, key=lambda block: self._record(block)[0])
            first, documents = self._latest = self._read(max(after - 1, 0))
        if not 0 <= index - first < len(documents):
            raise DamagedTable
        return documents[index - first]

    def _record(self, block: int) -> tuple[int, ...]:
        page, within = divmod(block, _PAGE_RECORDS)
        if page not in self._pages:
            first = block - within
            count = min(_PAGE_RECORDS, self._blocks - first)
            self._pages[page] = self._bytes(self._records_at + first * _RECORD.size, count * _RECORD.size)
        return _RECORD.unpack_from(self._pages[page], within * _RECORD.size)

    def _bytes(self, offset: int, length: int) -> bytes:
        if not 0 <= offset <= len(self._table) - length or len(content := self._table.read(offset, length)) < length:
            raise DamagedTable
        return content

    def _read(self, block: int) -> tuple[int, Sequence[Any]]:
        first, number, offset, length, checksum = self._record(block)
        if self._original is None:
            stored = self._bytes(offset, length)
        else:
            with opened(self._original) as stream:
                if offset + length > stream.seek(0, 2):
                    raise DamagedTable
                stream.seek(offset)
                stored = stream.read(length)
        if _checksum(stored, first, number) != checksum:
            raise DamagedTable
        return first, self._split(stored if self._original else zstandard.decompress(stored), number)
