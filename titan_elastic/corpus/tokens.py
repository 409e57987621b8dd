"""Reads files of token ids: Megatron's .bin and .idx, and NumPy's .npy."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.files import opened, parts_of, read_at, stamp_of
from titan_elastic.corpus.reader import Reader
from titan_elastic.corpus.values import Row

FLAT_DOCUMENT_TOKENS = 8192
"""The next-token pairs in each document of a flat array. Data positions depend on it, so it can never change."""
_CHUNK = 1 << 22
_MEGATRON_START = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


class _Array(NamedTuple):
    """A flat array that stays in its file."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    length: int

    def read(self, start: int, stop: int) -> Any:
        with opened(self.path) as file:
            return self.read_from(file, start, stop)

    def read_from(self, file: IO[bytes], start: int, stop: int) -> Any:
        stop, width = min(stop, self.length), self.dtype.itemsize
        return np.frombuffer(read_at(file, self.offset + start * width, (stop - start) * width), self.dtype)

    def pick(self, indices: range) -> Any:
        width = self.dtype.itemsize
        with opened(self.path) as file:
            return np.frombuffer(b"".join(read_at(file, self.offset + at * width, width) for at in indices), self.dtype)

    def last(self) -> int:
        return int(self.read(self.length - 1, self.length)[0])

    def chunks(self) -> Iterator[tuple[int, Any]]:
        return ((start, self.read(start, start + _CHUNK)) for start in range(0, self.length, _CHUNK))


class TokenReader(Reader):
    _tokens: _Array

    def largest_token(self) -> int:
        """Reads the whole file, and refuses a number that is no token id."""
        largest = 0
        for start, chunk in self._tokens.chunks():
            wrong = (
                chunk < 0 if chunk.dtype.kind != "f" else ~((chunk >= 0) & (chunk < 2**63) & (chunk == chunk.round()))
            )
            if wrong.any():
                at = int(wrong.argmax())
                raise BadInput(f"{self.path}, token {start + at + 1}: {chunk[at]} is no token id")
            largest = max(largest, int(chunk.max()))
        return largest


class NpyReader(TokenReader):
    """Reads token ids from a NumPy array.

    A matrix has a document in each row. A flat array is cut into documents that share one token with the next.
    """

    def __init__(self, path: Path, field: str | None) -> None:
        super().__init__(path, field)
        try:
            with opened(path) as file:
                is_first_version = np.lib.format.read_magic(file) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
                self._shape, self._by_columns, dtype = read(file)
                self._tokens = _Array(path, file.tell(), dtype, math.prod(self._shape))
            if dtype.hasobject:
                raise ValueError("it holds Python objects")
            if min(self._shape, default=0) < 0:
                raise ValueError("its shape is negative")
            if stamp_of(path).size < self._tokens.offset + self._tokens.length * dtype.itemsize:
                raise ValueError("it is cut short")
        except Exception as error:
            if isinstance(error, BadInput):
                raise
            # NumPy parses the header as Python, so a damaged one fails in many ways.
            raise BadInput(f"Cannot read the data file {path} as a whole array from numpy.save ({error})") from None
        if dtype.kind not in "iu" or len(self._shape) not in (1, 2):
            found = f"{dtype} in the shape {self._shape}"
            raise BadInput(f"{path} holds {found}. Token ids are integers, in one or two dimensions")

    def __len__(self) -> int:
        if len(self._shape) == 1:
            return -(-max(self._tokens.length - 1, 0) // FLAT_DOCUMENT_TOKENS)
        return self._shape[0] if self._tokens.length else 0

    def __getitem__(self, index: int) -> Row:
        if len(self._shape) == 2:
            rows, width = self._shape
            if self._by_columns:
                tokens = self._tokens.pick(range(index, rows * width, rows))
            else:
                tokens = self._tokens.read(index * width, (index + 1) * width)
            return Row(tokens.astype(np.int64), f"{self.path}, row {index + 1}")
        start = index * FLAT_DOCUMENT_TOKENS
        tokens = self._tokens.read(start, start + FLAT_DOCUMENT_TOKENS + 1).astype(np.int64)
        return Row(tokens, f"{self.path}, tokens {start + 1} to {start + len(tokens)}")


class MegatronReader(TokenReader):
    """Reads Megatron's pair of files.

    The .bin holds sequences of tokens. The .idx says where each lies, and at which of them each document starts.
    """

    def __init__(self, path: Path, field: str | None) -> None:
        super().__init__(path, field)
        self._bin, self._idx = parts_of(path)
        with opened(self._idx) as file:
            header, index_size = file.read(_MEGATRON_HEADER.size), file.seek(0, 2)
        if len(header) < _MEGATRON_HEADER.size or not header.startswith(_MEGATRON_START):
            raise BadInput(f"{self._idx} is not the index of a Megatron data set: it does not start with MMIDIDX")
        _, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(header)
        if version != 1 or code not in _MEGATRON_TYPES:
            raise BadInput(f"{self._idx} has version {version} and type {code}. Known are version 1 and types 1 to 8")
        if index_size < _MEGATRON_HEADER.size + 12 * sequences + 8 * bounds or not bounds:
            raise BadInput(f"{self._idx} is cut short: it should list {sequences} sequences")
        self._lengths = _Array(self._idx, _MEGATRON_HEADER.size, np.dtype("<i4"), sequences)
        self._offsets = _Array(self._idx, _MEGATRON_HEADER.size + 4 * sequences, np.dtype("<i8"), sequences)
        self._bounds = _Array(self._idx, _MEGATRON_HEADER.size + 12 * sequences, np.dtype("<i8"), bounds)
        size, kind = stamp_of(path).size - index_size, np.dtype(_MEGATRON_TYPES[code])
        expected = self._offsets.last() + self._lengths.last() * kind.itemsize if sequences else 0
        if size != expected or expected % kind.itemsize:
            raise BadInput(f"{self._bin} has {size} bytes, and {self._idx} describes {expected}")
        self._tokens = _Array(self._bin, 0, kind, size // kind.itemsize)
        self._last_bound = self._bounds.last()
        if self._bounds.read(0, 1)[0] != 0 or not 0 <= self._last_bound <= sequences:
            raise self._damaged()

    def largest_token(self) -> int:
        for start in range(0, max(self._lengths.length, self._bounds.length), _CHUNK):
            lengths, offsets, bounds = (
                a.read(start, start + _CHUNK + 1) for a in (self._lengths, self._offsets, self._bounds)
            )
            sizes = lengths[:-1].astype(np.int64) * self._tokens.dtype.itemsize
            if (lengths < 0).any() or (np.diff(offsets) != sizes).any() or (np.diff(bounds) < 0).any():
                raise self._damaged()
        return super().largest_token()

    def __len__(self) -> int:
        """Counts the documents.

        Each sequence after the last document's end counts as a document: some writers end none.
        """
        return self._bounds.length - 1 + self._lengths.length - self._last_bound

    def __getitem__(self, index: int) -> Row:
        with opened(self._idx) as file:
            if (beyond := index - (self._bounds.length - 1)) < 0:
                first, end = self._bounds.read_from(file, index, index + 2).tolist()
            else:
                first, end = self._last_bound + beyond, self._last_bound + beyond + 1
            has_tokens = 0 <= first < end <= self._offsets.length
            offset = int(self._offsets.read_from(file, first, first + 1)[0]) if has_tokens else 0
            if min(first, offset) < 0:
                raise self._damaged()
            length = int(self._lengths.read_from(file, first, end).sum())
        start = offset // self._tokens.dtype.itemsize
        tokens = self._tokens.read(start, start + length)
        return Row(tokens.astype(np.int64), f"{self.path}, document {index + 1}")

    def _damaged(self) -> BadInput:
        return BadInput(f"{self._idx} is damaged: its sequences and documents do not follow one another")
