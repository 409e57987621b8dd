"""Finds the sources that the settings name: files, a URL, or a data set by its name."""

import contextlib
import functools
import os
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from torchtitan.components.data import HuggingFaceStreamingSource, SingleDatasetConfig
from torchtitan.components.data.text_datasets import DATASETS

from titan_elastic.config.data_sections import MixedSource, name_and_revision
from titan_elastic.config.errors import BadInput
from titan_elastic.config.locations import is_url
from titan_elastic.config.schema import Settings
from titan_elastic.corpus.documents import Documents, Row
from titan_elastic.corpus.files import Stamp, Unreadable, find_files, format_of
from titan_elastic.corpus.index import DataFile, check_file, first_value, index_files, marks_of
from titan_elastic.corpus.newcomers import sound_files
from titan_elastic.corpus.pinned import PinnedFile
from titan_elastic.corpus.streaming import is_small, is_streamed, peek_at_stream, require_one_format
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Input, KnownInputs, Unsuitable
from titan_elastic.protocol.positions import File, Loading
from titan_elastic.titan.data import streaming
from titan_elastic.titan.data.hub_revisions import HubData, hub_data
from titan_elastic.titan.data.identities import resolve, without_credentials
from titan_elastic.titan.data.pinned_files import pin
from titan_elastic.titan.data.processors import RowProcessor
from titan_elastic.titan.data.sources import Source, identify


def find_sources(settings: Settings, vocabulary: int) -> list[Source]:
    """Finds the sources of the training data. `vocabulary` is the size of the model's."""
    training, folder = settings.training, RunFolder(settings)
    if training.file_sources:
        sources = []
        for each in training.file_sources:
            with KnownInputs(folder).reading(Input(each.path, each.field or "text")):
                found = _at_path(each, vocabulary, folder, streams=settings.dataloader.streaming)
            sources.append(replace(found, weight=each.weight))
        return sources
    name, revision = name_and_revision(training.dataset)
    if name == "pydoc":
        return [_pydoc()]
    if name in DATASETS:
        stock = replace(DATASETS[name], source=replace(DATASETS[name].source, revision=revision))
        return [_remote(name, name, lambda *_: stock, hub_data(stock.source, folder))]
    subset, split, field = training.dataset_subset, training.dataset_split, training.dataset_field
    source = HuggingFaceStreamingSource.Config(path=name, name=subset, split=split, revision=revision)
    reading = functools.partial(streaming.dataset, source, field, name, vocabulary)
    identity = f"{name} ({subset or 'default'}, {split})"
    return [_remote(name, identity, lambda _, loading: reading(loading), hub_data(source, folder), field)]


def _at_path(named: MixedSource, vocabulary: int, folder: RunFolder, *, streams: bool) -> Source:
    path, field = named.path, named.field or "text"
    if streams and is_url(path):
        return _at_url(path, field, vocabulary)
    paths = find_files(path)
    if streams and is_streamed(paths):
        require_one_format(path, paths)
        whole = is_small(paths)
        look = functools.partial(_peek, field=field, vocabulary=vocabulary, whole=whole)
        files, problem = sound_files(look, paths, run_exists=folder.has_run)
        return replace(_streamed(path, files, vocabulary, whole=whole), problem=problem)
    # A launch makes that folder. A mere check of the settings must not.
    index = folder.data_index if os.path.exists(folder.data_index) else None
    look = functools.partial(_index, field=field, index=index, vocabulary=vocabulary)
    files, problem = sound_files(look, paths, run_exists=folder.has_run)
    return Source(
        name=path,
        files=[identify(file) for file in files],
        dataset=lambda numbers, _: _processed(Documents([files[n] for n in numbers], index), vocabulary),
        access="indexed",
        grows=True,
        whole_documents=any(file.kind == "chat" for file in files),
        name_in_format_1=lambda: f"{len(files)} files ({sum(file.documents for file in files)} samples)",
        problem=problem,
    )


def _index(paths: Sequence[Path], field: str, index: Path | None, vocabulary: int) -> list[DataFile]:
    files = index_files(paths, field, index)
    for file in files:
        _check_tokens(file.path, file.largest_token, vocabulary)
    return files


def _peek(paths: Sequence[Path], field: str, vocabulary: int, *, whole: bool) -> list[DataFile]:
    for path in paths if whole else ():
        _check_tokens(path, check_file(path, field), vocabulary)
    return peek_at_stream(paths, field)


def _check_tokens(path: Path, largest: int | None, vocabulary: int) -> None:
    if (largest or 0) >= vocabulary:
        raise Unsuitable(f"{path} holds the token id {largest}, and the model's vocabulary has {vocabulary}")


def _at_url(url: str, field: str, vocabulary: int) -> Source:
    found, name = resolve([url], {}), without_credentials(url)
    pinned = pin([location for location, _ in found], {})

    def dataset(numbers: Sequence[int], loading: Loading | None) -> Any:
        source = streaming.at_urls(found[numbers[0]][0], [pinned[number] for number in numbers])
        return streaming.dataset(source, field, name, vocabulary, loading)

    return Source(
        name=name,
        files=[file._replace(marks=marks_of([file.marks + field])) for _, file in found],
        dataset=dataset,
        access="streamed",
        grows=True,
        is_lines_of_text=format_of(url) == "text",
        whole_documents=field == "messages",
        name_in_format_1=lambda: f"{url.rsplit('/', 1)[-1]} (streamed)",
    )


def _streamed(path: str, files: list[DataFile], vocabulary: int, *, whole: bool) -> Source:
    pinned = [PinnedFile(file.path, Stamp(file.size, file.modified), whole=whole) for file in files]

    def dataset(numbers: Sequence[int], loading: Loading | None) -> Any:
        first = files[numbers[0]]
        field = "text" if format_of(first.path) == "text" else first.field or "text"
        return streaming.dataset(streaming.of_files([pinned[n] for n in numbers]), field, path, vocabulary, loading)

    def explain_failure() -> None:
        for file, held in zip(files, pinned, strict=True):
            with contextlib.suppress(Unreadable, OSError):
                modified = held.check()
                try:
                    _check_tokens(file.path, check_file(file.path, file.field), vocabulary)
                except BadInput:
                    if held.check() == modified:  # Otherwise it was being copied.
                        raise

    def name_in_format_1() -> str:
        names, first = " ".join(file.path.name for file in files), first_value(files[0].path, files[0].field)
        return f"{len(files)} files (streamed, {zlib.crc32(os.fsencode(names) + str(first).encode()):08x})"

    return Source(
        name=path,
        files=[identify(file) for file in files],
        dataset=dataset,
        access="streamed",
        grows=True,
        whole_documents=any(file.kind == "chat" for file in files),
        name_in_format_1=name_in_format_1,
        is_lines_of_text=format_of(files[0].path) == "text",
        explain_failure=explain_failure,
    )


def _remote(name: str, identity: str, dataset: Any, hub: HubData | None, field: str = "text") -> Source:
    """Describes a remote source. Its name is all that is known of it before it is read."""
    file = File(identity, marks=marks_of([f"{identity} {field}"]))
    return Source(
        name=name,
        files=[file],
        hub={file: hub} if hub else {},
        dataset=dataset,
        access="streamed",
        whole_documents=field == "messages",
        name_in_format_1=lambda: identity,
    )


class _Paragraphs:
    """The Python documentation. Its topics quote one another, so each paragraph is kept once."""

    def __init__(self) -> None:
        paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
        self.texts = list(dict.fromkeys(paragraph for paragraph in paragraphs if paragraph.strip()))

    def build(self) -> "_Paragraphs":
        return self

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Row:
        return Row(self.texts[index], "pydoc")

    def __repr__(self) -> str:
        return "pydoc"


def _pydoc() -> Source:
    paragraphs = _Paragraphs()
    return Source(
        name="pydoc",
        # No marks: a patch release of Python mends a few words, and the hosts of a job may differ in theirs.
        files=[File("pydoc", len(paragraphs))],
        dataset=lambda *_: _processed(paragraphs, None),
        access="indexed",
        name_in_format_1=lambda: f"pydoc ({len(paragraphs)} samples)",
    )


def _processed(rows: Any, vocabulary: int | None) -> Any:
    processor = RowProcessor.Config(vocabulary=vocabulary)
    return SingleDatasetConfig(source=rows, processor=processor, post_filters=(lambda sample: sample is not None,))
