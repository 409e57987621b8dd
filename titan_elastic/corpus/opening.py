"""Opens a data file with the reader of its format."""

import os
from pathlib import Path
from typing import IO

import msgspec
import xxhash

from titan_elastic.corpus.cache import Cache
from titan_elastic.corpus.files import LINES, Stamp, changed, format_read_as, is_compressed, opened, parts_of, stamp_of
from titan_elastic.corpus.lines import LineReader
from titan_elastic.corpus.reader import Reader

INDEX_VERSION = 1
"""Part of every name in the cache. Raise it when an entry's layout or meaning changes."""


def open_reader(path: Path, field: str | None) -> Reader:
    """Opens a data file with the reader of its format.

    Imports NumPy or pyarrow only for a format that needs it, so that the launcher's checks stay quick.
    """
    found = format_read_as(path, field)
    if found in LINES:
        return LineReader(path, field)
    if found in ("parquet", "arrow"):
        from titan_elastic.corpus.columns import ArrowReader, ParquetReader

        return (ParquetReader if found == "parquet" else ArrowReader)(path, field)
    from titan_elastic.corpus.tokens import MegatronReader, NpyReader

    return (MegatronReader if found == "megatron" else NpyReader)(path, field)


def digest_of(path: Path) -> str:
    """Hashes all the bytes of a data file."""
    digest = xxhash.xxh3_64()
    for part in parts_of(path):
        with opened(part) as stream:
            while chunk := stream.read(1 << 18):
                digest.update(chunk)
    return digest.hexdigest()


def entry_name(ending: str, *key: object) -> str:
    """Gives the name in the cache for a key, whose strings may be file names that are not UTF-8."""
    parts = [os.fsencode(part) if isinstance(part, str) else part for part in key]
    return f"{xxhash.xxh3_128_hexdigest(msgspec.json.encode([INDEX_VERSION, parts]))}.{ending}"


def table_name(path: Path, field: str | None, digest: str) -> str:
    return entry_name("blocks", digest, field, format_read_as(path, field), is_compressed(path))


def attach_table(reader: Reader, digest: str, stamp: Stamp, cache: Cache, *, anew: bool = False) -> None:
    """Readies a reader for random access, with the cached table for this content or a new one. Raises DamagedTable.

    `stamp` is the file's when it had that digest.
    """

    def write(out: IO[bytes]) -> None:
        reader.write_table(out)
        if stamp_of(reader.path) != stamp:  # The table of half a file must not be stored as that of the whole.
            raise changed(reader.path)

    if reader.needs_table:
        name = table_name(reader.path, reader.field, digest)
        if anew:
            cache.write(name, write)
        reader.use_table(cache.entry(name))
