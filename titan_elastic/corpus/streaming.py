"""Says which files `dataloader.streaming` applies to, and checks what can be checked of them without an index."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus import index
from titan_elastic.corpus.files import format_of, stamp_of
from titan_elastic.corpus.opening import open_reader

_MARKED_DOCUMENTS = 8
_READ_IN_PLACE = {"arrow", "megatron", "npy"}


def is_streamed(paths: Sequence[Path]) -> bool:
    """Says whether streaming applies to these files.

    Arrow and token files are made for random access, and so are never streamed.
    """
    return not {format_of(path) for path in paths} <= _READ_IN_PLACE


def require_one_format(dataset_path: str, paths: Sequence[Path]) -> None:
    if len(formats := {format_of(path) for path in paths}) > 1:
        raise BadInput(f"dataloader.streaming reads one format, and {dataset_path} has {' and '.join(sorted(formats))}")


def peek_at_stream(paths: Sequence[Path], field: str) -> list[index.DataFile]:
    """Describes each file by its first few documents."""
    return [_with_more_marks(index.peek(path, field)) for path in paths]


def _with_more_marks(file: index.DataFile) -> index.DataFile:
    rows = itertools.islice(open_reader(file.path, file.field).rows(), _MARKED_DOCUMENTS)
    return replace(file, marks=index.marks_of([row.value for row in rows]))


def is_small(paths: Sequence[Path]) -> bool:
    return sum(stamp_of(path).size for path in paths) <= index.CHECKED_AT_START_BYTES
