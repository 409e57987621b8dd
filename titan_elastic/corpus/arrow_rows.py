"""Reads single rows of an Arrow file where they lie, by plain reads of the few bytes that each takes.

pyarrow reads either a whole record batch or a mapped file. So it is shown the batches' headers in a blank buffer of the
file's size, and the addresses of its arrays then tell where the values are.
"""

import functools
import itertools
import mmap
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
from pyarrow import types

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.files import Stamp, opened, read_at

FILE_START = b"ARROW1"
_MESSAGE_START = b"\xff" * 4
_PREFIX_BYTES = 8
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class Column(NamedTuple):
    """Where one array of one record batch lies in the file."""

    type: Any
    length: int
    buffers: list[range]
    children: list["Column"]


class _NotInPlace(Exception):
    """The values are compressed, or of a type that only pyarrow can decode."""


@functools.lru_cache(maxsize=512)
def locate(path: Path, stamp: Stamp, field: str | None) -> list[Column] | None:
    """Gives the field's column in each record batch, or None if its rows cannot be read one by one."""
    blank = mmap.mmap(-1, stamp.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    whole, columns, schema = pyarrow.py_buffer(blank), [], None
    messages = pyarrow.BufferReader(whole)
    with opened(path) as file:
        messages.seek(_PREFIX_BYTES if read_at(file, 0, len(FILE_START)) == FILE_START else 0)
        try:
            while header := _header(file, at := messages.tell(), stamp.size):
                blank[at : at + len(header)] = header
                message = pyarrow.ipc.read_message(messages)
                if schema is None:
                    schema = pyarrow.ipc.read_schema(message)
                else:
                    columns.append(_column(pyarrow.ipc.read_record_batch(message, schema)[field], whole))
                blank.madvise(mmap.MADV_DONTNEED)
        except (_NotInPlace, pyarrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            return None
    return columns


def _header(file: IO[bytes], at: int, size: int) -> bytes:
    """Gives a message without its body, or nothing at the end of the stream."""
    prefix = read_at(file, at, _PREFIX_BYTES) if at + _PREFIX_BYTES <= size else b""
    length = int.from_bytes(prefix[4:], "little")
    if not prefix.startswith(_MESSAGE_START) or at + _PREFIX_BYTES + length > size:
        raise _NotInPlace
    return prefix + read_at(file, at + _PREFIX_BYTES, length) if length else b""


def _column(array: Any, whole: Any) -> Column:
    kind = array.type
    if types.is_struct(kind):
        children = [array.field(number) for number in range(kind.num_fields)]
    elif types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        children = [array.values]
    elif types.is_string(kind) or types.is_large_string(kind) or types.is_integer(kind) or types.is_null(kind):
        children = []
    else:
        raise _NotInPlace
    buffers = []
    for buffer in array.buffers()[: kind.num_buffers]:
        start, size = (buffer.address - whole.address, buffer.size) if buffer and buffer.size else (0, 0)
        if not 0 <= start <= whole.size - size:
            raise _NotInPlace
        buffers.append(range(start, start + size))
    return Column(kind, len(array), buffers, [_column(child, whole) for child in children])


def read_values(file: IO[bytes], column: Column, start: int, stop: int) -> list[Any]:
    """Gives those rows of a column, as pyarrow's `to_pylist` would. Raises BadInput and UnicodeDecodeError."""
    kind, count = column.type, stop - start
    if not 0 <= start <= stop <= column.length:
        raise _damaged(file)
    if types.is_null(kind) or not count:
        return [None] * count
    values: list[Any]
    if types.is_integer(kind):
        letter = "i" if types.is_signed_integer(kind) else "u"
        values = _numbers(file, column.buffers[1], f"<{letter}{kind.byte_width}", start, stop).tolist()
    elif types.is_struct(kind):
        names, fields = [each.name for each in kind], [read_values(file, c, start, stop) for c in column.children]
        values = [{name: field[row] for name, field in zip(names, fields, strict=True)} for row in range(count)]
    else:
        values = _sequences(file, column, start, stop)
    if not column.buffers[0]:
        return values
    bits = np.unpackbits(_numbers(file, column.buffers[0], "u1", start // 8, -(-stop // 8)), bitorder="little")
    return [value if is_valid else None for value, is_valid in zip(values, bits[start % 8 :], strict=False)]


def _sequences(file: IO[bytes], column: Column, start: int, stop: int) -> list[Any]:
    """Gives rows that are strings or lists."""
    kind = column.type
    if types.is_fixed_size_list(kind):
        bounds = [row * kind.list_size for row in range(start, stop + 1)]
    else:
        is_large = types.is_large_string(kind) or types.is_large_list(kind)
        bounds = _numbers(file, column.buffers[1], "<i8" if is_large else "<i4", start, stop + 1).tolist()
    if bounds != sorted(bounds):
        raise _damaged(file)
    rows = [slice(a - bounds[0], b - bounds[0]) for a, b in itertools.pairwise(bounds)]
    if column.children:
        items = read_values(file, column.children[0], bounds[0], bounds[-1])
        return [items[row] for row in rows]
    text = _numbers(file, column.buffers[2], "u1", bounds[0], bounds[-1]).tobytes()
    return [text[row].decode() for row in rows]


def _numbers(file: IO[bytes], buffer: range, dtype: str, start: int, stop: int) -> Any:
    width = np.dtype(dtype).itemsize
    if not 0 <= start <= stop <= len(buffer) // width:
        raise _damaged(file)
    return np.frombuffer(read_at(file, buffer.start + start * width, (stop - start) * width), dtype)


def _damaged(file: IO[bytes]) -> BadInput:
    return BadInput(f"Cannot read the data file {file.name} as Arrow (an offset points outside its array)")
