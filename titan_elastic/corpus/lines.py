"""Reads JSONL and text files, plain or compressed: a document on each line that is not blank."""

import codecs
import functools
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.blocks import BLOCK_BYTES, Block, BlockReader, write_table
from titan_elastic.corpus.cache import Entry
from titan_elastic.corpus.files import format_read_as, is_compressed, opened
from titan_elastic.corpus.reader import Reader
from titan_elastic.corpus.values import Row, choose_field

LONGEST_LINE_BYTES = 256 << 20
_PACKED_STARTS = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd")


class LineReader(Reader):
    needs_table = True

    def __init__(self, path: Path, field: str | None) -> None:
        super().__init__(path, field)
        self._is_json = format_read_as(path, field) == "json"

    def chosen_field(self) -> str | None:
        first = next(LineReader(self.path, None).rows(), None) if self._is_json else None
        return choose_field(first.value, self.field) if first else self.field

    def rows(self) -> Iterator[Row]:
        for block in self._blocks():
            yield from map(self._parse, _split(block.content, block.number))

    def write_table(self, out: IO[bytes]) -> None:
        write_table(self._blocks(), out, copy=is_compressed(self.path))

    def use_table(self, table: Entry) -> None:
        self._lines = BlockReader(table, None if is_compressed(self.path) else self.path, _split)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Row:
        return self._parse(self._lines[index])

    def _blocks(self) -> Iterator[Block]:
        number = 1
        with opened(self.path) as file, _unpacked(self.path, file) as stream:
            while content := self._next_block(stream, number):
                yield Block(content, len(_split(content, number)), number)
                number += content.count(b"\n")

    def _next_block(self, stream: IO[bytes], number: int) -> bytes:
        try:
            start, rest = stream.read(BLOCK_BYTES), stream.readline(LONGEST_LINE_BYTES)
        except (OSError, EOFError, zlib.error) as error:
            if getattr(error, "errno", None):  # A decompressor's OSError has no number.
                raise
            raise BadInput(f"Cannot unpack the data file {self.path}: it is cut short or damaged ({error})") from None
        content = start + rest
        if number == 1 and content.startswith(_PACKED_STARTS):
            raise BadInput(
                f"The data file {self.path} holds compressed data. Add .gz or .zst to its name, or unpack it"
            )
        if number == 1 and b"\n" not in content.lstrip() and b"\r" in content.strip():
            raise BadInput(f"The lines of {self.path} end in CR alone. Save it with LF or CRLF")
        if len(rest) == LONGEST_LINE_BYTES:
            line = number + start.count(b"\n")
            raise BadInput(f"{self.path}, line {line}: longer than {LONGEST_LINE_BYTES >> 20} MB. Split it into lines")
        return content

    def _parse(self, numbered: tuple[int, bytes]) -> Row:
        where = f"{self.path}, line {numbered[0]}"
        try:
            text = numbered[1].decode("utf-8-sig").rstrip("\r")
        except UnicodeDecodeError:
            raise BadInput(f"{where}: not UTF-8 text") from None
        if "\0" in text:
            raise BadInput(f"{where}: holds a NUL byte. Save the file as UTF-8")
        if not self._is_json:
            return Row({"text": text} if self.field is None else text, where)
        try:
            row = json.loads(text, object_pairs_hook=functools.partial(_with_field_once, self.field, where))
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deeply" if isinstance(error, RecursionError) else error)
            raise BadInput(f"{where}: not valid JSON ({reason}). JSONL has one object on each line") from None
        if not isinstance(row, dict):
            raise BadInput(f"{where}: holds {row!r:.40}. JSONL has one object on each line")
        if self.field is not None and self.field not in row:
            raise BadInput(f'{where}: no "{self.field}" field (it has {", ".join(row) or "none"})')
        return Row(row if self.field is None else row[self.field], where)


def _unpacked(path: Path, file: IO[bytes]) -> Any:
    if not is_compressed(path):
        return file
    if path.suffix.lower() == ".gz":
        return gzip.open(file)
    import pyarrow  # The reader of `zstandard` takes a file that is cut short for a whole one.

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"), 1 << 18)


def _split(content: bytes, first_number: int) -> list[tuple[int, bytes]]:
    """Gives the lines that are not blank, with their numbers."""
    lines = enumerate(content.split(b"\n"), first_number)
    return [(number, line) for number, line in lines if line.removeprefix(codecs.BOM_UTF8).strip()]


def _with_field_once(field: str | None, where: str, pairs: list[tuple[str, object]]) -> dict[str, object]:
    row = dict(pairs)
    if len(row) < len(pairs) and sum(key == field for key, _ in pairs) > 1:
        raise BadInput(f'{where}: two "{field}" fields')
    return row
