"""Tells data from other data where no index does: streams, a recipe's own sources, and what a processor makes."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets import DownloadConfig
from datasets.data_files import resolve_pattern

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.files import open_whole
from titan_elastic.corpus.index import marks_of
from titan_elastic.protocol.positions import NO_MARK, File
from titan_elastic.titan.data.config_trees import children_of

_MARKED_BYTES = 4096
_MARKED_DOCUMENTS = 8
_MARKED_TOKENS = 16
_REREADS = 3
_CREDENTIAL = re.compile(
    r"token(?!s|iz|_files)|(?<!text_)key(?!word)|secret|password|credential|auth(?!ors?$)|header|storage_options",
    re.IGNORECASE,
)
"""Names of fields that may hold a secret, less those that as a rule name data, such as `tokenized_path`."""


def without_credentials(location: str) -> str:
    """Strips the credentials and the query from a URL, since names end up in the history and in checkpoints."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", location) if "://" in location else location


def resolve(patterns: Sequence[str], options: Mapping[str, Any]) -> list[tuple[str, File]]:
    """Gives the files that `load_dataset` would read under those options, each as it has to be named to it."""
    base = os.path.abspath(os.path.expanduser(options.get("data_dir") or ""))
    access = DownloadConfig(token=options.get("token"), storage_options=options.get("storage_options") or {})
    found: list[str] = []
    for pattern in patterns:
        try:
            found += [pattern] if _is_one_url(pattern) else map(_escaped, resolve_pattern(pattern, base, None, access))
        except FileNotFoundError:
            raise BadInput(f"{without_credentials(pattern)} matches no file") from None
    return [(each, _file_at(each)) for each in found]


def _is_one_url(pattern: str) -> bool:
    """Says whether a pattern is one URL and no glob. Over HTTP, a question mark begins the query."""
    is_glob = "*" in pattern if pattern.startswith("http") else glob.has_magic(pattern)
    return "://" in pattern and not is_glob


def _escaped(location: str) -> str:
    return location if "://" in location else glob.escape(location)


def _file_at(location: str) -> File:
    """Describes the file at a path or a URL.

    A local file is known by its size and its first bytes, and a remote one by its name.
    """
    if local := [path for path in glob.glob(location.removeprefix("file://")) if os.path.isfile(path)]:
        with open_whole(Path(local[0])) as file:
            start = file.read(_MARKED_BYTES)
        return File(os.path.basename(local[0]), marks=marks_of([start]), size=os.path.getsize(local[0]))
    # The whole URL tells `en/part-0` from `de/part-0`. The marks leave the folder out, so that a file may move.
    url = without_credentials(location)
    return File(url, marks=marks_of([os.path.basename(url)]))


def describe(config: Any) -> File:
    """Tells a source by its class, the words in its config, and the local files that those name."""
    words = [without_credentials(os.fspath(word)) for word in words_of(config)]
    kind = type(config).__qualname__.removesuffix(".Config")
    named = [
        [_file_at(glob.escape(path)) for path in sorted(glob.glob(word)) if os.path.isfile(path)] for word in words
    ]
    content = [files or os.path.basename(word) for files, word in zip(named, words, strict=True)]
    return File(f"{kind}({os.path.basename(words[0]) if words else ''})", marks=marks_of([repr([kind, content])]))


def words_of(node: Any) -> Iterator[Any]:
    """Gives the strings and paths in a config, but for those that may be secrets."""
    if isinstance(node, str | os.PathLike):
        yield node
    for name, child in children_of(node):
        if not _CREDENTIAL.search(str(name)):
            yield from words_of(child)


def processed_marks(documents: Any) -> str:
    """Marks the first tokens of a few evenly spaced documents of a Grain `MapDataset`."""

    def mark(number: int) -> str:
        tokens = getattr(documents[number], "input_ids", None)
        return NO_MARK if tokens is None else marks_of([tokens[:_MARKED_TOKENS]])

    count = min(len(documents), _MARKED_DOCUMENTS)
    numbers = [number * (len(documents) - 1) // max(count - 1, 1) for number in range(count)]
    return _steady(lambda: "".join(map(mark, numbers))) or NO_MARK * count


def marks_of_source(rows: Any, described: File) -> str:
    """Marks a source's rows, or its config if the rows are random.

    Rows that seldom vary may pass for steady at one start and not at the next, so neither form contradicts the other.
    The config's mark is there twice, since one mark may differ.
    """
    if marks := _steady(lambda: marks_of(rows)):
        return marks + NO_MARK * 2
    return NO_MARK * min(len(rows), _MARKED_DOCUMENTS) + described.marks * 2


def _steady(marks: Callable[[], str]) -> str | None:
    """Gives the marks, unless they vary. Where one document is random, the others may agree by mere chance."""
    first = marks()
    return first if all(marks() == first for _ in range(_REREADS)) else None
