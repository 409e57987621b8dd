"""Finds the sources in a recipe's pipeline.

A plain pipeline is one data set with random access, or a mix of such, packed by `ConcatThenSplitPackingConfig` and
collated as text. Its documents are addressed as those of a TOML file's data are. Any other pipeline is left whole,
to TorchTitan's loader, and is only looked into to tell it from other data.
"""

import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    DatasetMixConfig,
    FirstFitPackingConfig,
    SingleDatasetConfig,
)
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.sources import HuggingFaceStreamingSource, IndexedJsonlSource, RandomAccessDataSource

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.documents import Documents
from titan_elastic.corpus.files import Outage, check_storage
from titan_elastic.corpus.index import index_files, marks_of
from titan_elastic.corpus.newcomers import sound_files
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Input, KnownInputs
from titan_elastic.protocol.positions import File
from titan_elastic.titan.data.blocks import is_divisible
from titan_elastic.titan.data.config_trees import children_of, nodes_of, with_nodes
from titan_elastic.titan.data.hub_revisions import HubData, at_folders_commits, hub_data
from titan_elastic.titan.data.identities import describe, marks_of_source, resolve, words_of
from titan_elastic.titan.data.outages import blaming_the_recipe
from titan_elastic.titan.data.pinned_files import pin, url_of
from titan_elastic.titan.data.sources import Corpus, Source, identify

NAME_IN_FORMAT_1 = "the recipe's"
_FILE_LOADERS = ("json", "text", "csv", "parquet", "arrow")


class _Leaf(NamedTuple):
    name: str
    files: list[File]
    source: Callable[[Sequence[int]], Any]
    """Gives a source's config for the files with those numbers."""
    grows: bool = False
    problem: BadInput | None = None
    hub: HubData | None = None
    """The data set on the Hub that it streams."""


def recipe_corpus(loader: Any, folder: RunFolder) -> Corpus:
    @blaming_the_recipe()
    def find() -> list[Source]:
        plain = type(loader.dataset) is ConcatThenSplitPackingConfig and type(loader.collator) is TextCollator.Config
        children = _children(loader.dataset.dataset) if plain else []
        leaves = {id(child): _leaf(child.source, folder) for child in _datasets_in(loader.dataset)}
        if not children or not all(leaves[id(child)].files[0].documents for child, _ in children):
            return [_undivided(loader, leaves)]
        return [_indexed(child, weight, leaves[id(child)], loader.max_num_documents) for child, weight in children]

    @blaming_the_recipe()
    def undivided() -> Source:
        return _undivided(loader, {id(each): _leaf(each.source, folder) for each in _datasets_in(loader.dataset)})

    def inputs() -> list[Input]:
        named = (each for dataset in _datasets_in(loader.dataset) for each in _words(dataset.source))
        return [each for each in named if "://" in each.path or _is_there(each.path)]

    return Corpus(find, inputs, undivided)


def _words(config: Any) -> list[Input]:
    """Gives the words of a source's config, any of which may be a path or a glob."""
    return [Input(os.fspath(word)) for word in words_of(config)]


def _is_there(word: str) -> bool:
    """Says whether a word names files. A bare one such as `train` may equal a folder's name by chance."""
    found = glob.iglob(word, recursive=True)
    return any(os.path.isfile(path) or (os.sep in word and os.path.isdir(path) and os.listdir(path)) for path in found)


def _children(dataset: Any) -> list[tuple[Any, float]]:
    is_mix = type(dataset) is DatasetMixConfig
    children = [(each.dataset, float(each.weight)) for each in dataset.datasets] if is_mix else [(dataset, 1.0)]
    if not any(weight for _, weight in children) or not all(0 <= weight < float("inf") for _, weight in children):
        raise BadInput(
            f"The recipe's mix has the weights {[weight for _, weight in children]}, which share nothing out"
        )
    return children if all(type(child) is SingleDatasetConfig for child, _ in children) else []


def _indexed(dataset: Any, weight: float, leaf: _Leaf, most_documents: int | None) -> Source:
    return Source(
        name=leaf.name,
        files=leaf.files,
        dataset=lambda numbers, _: replace(dataset, source=leaf.source(numbers)),
        access="indexed",
        weight=weight,
        grows=leaf.grows,
        most_documents=most_documents,
        processed=lambda numbers: replace(dataset, source=leaf.source(numbers)),
        problem=leaf.problem,
        name_in_format_1=lambda: NAME_IN_FORMAT_1,
    )


def _undivided(loader: Any, leaves: dict[int, _Leaf]) -> Source:
    pipeline, steps = loader.dataset, _outline(loader.dataset)
    if loader.shuffle and not all(leaf.files[0].documents for leaf in leaves.values()):
        steps.append(f"streaming_shuffle_buffer_size={loader.streaming_shuffle_buffer_size}")
    mixes = [
        [float(each.weight) for each in node.datasets] for node in nodes_of(pipeline) if type(node) is DatasetMixConfig
    ]
    alone = next(iter(leaves.values())) if len(leaves) == 1 and not mixes else None
    files = [file for leaf in leaves.values() for file in leaf.files]
    files += [File(f"a mix with the weights {weights}", marks=marks_of([str(weights)])) for weights in mixes]

    def dataset(numbers: Sequence[int], _: object) -> Any:
        return _with_sources(
            pipeline, {key: leaf.source(numbers if alone else range(len(leaf.files))) for key, leaf in leaves.items()}
        )

    def processed(numbers: Sequence[int]) -> Any:
        assert alone
        return replace(_datasets_in(pipeline)[0], source=alone.source(numbers))

    return Source(
        name=alone.name if alone else "the recipe's data",
        files=files or [describe(pipeline)],
        dataset=dataset,
        access="packed",
        grows=bool(alone and alone.grows),
        whole_documents=type(pipeline) is not ConcatThenSplitPackingConfig,
        counted=bool(alone),
        divisible=is_divisible(loader),
        steps=steps,
        hub={leaf.files[0]: leaf.hub for leaf in leaves.values() if leaf.hub},
        most_documents=loader.max_num_documents,
        processed=processed if alone and files[0].documents else None,
        problem=next((leaf.problem for leaf in leaves.values() if leaf.problem), None),
        name_in_format_1=lambda: NAME_IN_FORMAT_1,
    )


def _leaf(config: Any, folder: RunFolder) -> _Leaf:
    """Looks at one source of a recipe. Raises Outage if files are away that the run has read."""
    known = KnownInputs(folder)
    read = [word for word in _words(config) if known.has(word)]
    if away := next((path for path, _ in read if "://" not in path and not _is_there(path)), None):
        raise Outage(f"The recipe's {away!r} matches no file")
    with known.reading(*(_words(config) if type(config) is IndexedJsonlSource.Config else read)):
        return _look_at(config, folder)


def _look_at(config: Any, folder: RunFolder) -> _Leaf:
    if type(config) is IndexedJsonlSource.Config:
        index = folder.data_index
        look = functools.partial(index_files, field=None, folder=index)
        files, problem = sound_files(look, _matched(config.patterns), run_exists=folder.has_run)
        name, identities = ", ".join(config.patterns), [identify(file) for file in files]
        return _Leaf(name, identities, lambda numbers: _Rows(index, [files[n] for n in numbers]), True, problem)
    if type(config) is HuggingFaceStreamingSource.Config and (streamed := _streamed_files(config)):
        return streamed
    described = describe(config)
    # Building a stream of Hugging Face's asks the network, where an outage has to be waited out.
    if type(config) is HuggingFaceStreamingSource.Config:
        return _Leaf(described.name, [described], lambda _: config, hub=hub_data(config, folder))
    source = at_folders_commits(config, folder).build()
    if not isinstance(source, RandomAccessDataSource):
        return _Leaf(described.name, [described], lambda _: config)
    if not len(source):
        raise BadInput(f"The recipe's source {described.name} is empty")
    file = File(described.name, len(source), marks_of_source(source, described))
    return _Leaf(described.name, [file], lambda _: _Built(source))


def _streamed_files(config: Any) -> _Leaf | None:
    """Gives the files of a stream that names them, so that a glob cannot take in others unnoticed."""
    options = config.load_dataset_kwargs
    named = options.get("data_files")
    named = named.get(config.split) if isinstance(named, dict) else named
    if not named or config.path not in _FILE_LOADERS:
        return None
    patterns = [os.fspath(each) for each in ([named] if isinstance(named, str | os.PathLike) else named)]
    found = resolve(patterns, options)
    pinned = pin([location for location, _ in found], options)

    def source(numbers: Sequence[int]) -> Any:
        files = [url_of(pinned[number]) for number in numbers]
        chosen = {config.split: files} if isinstance(options["data_files"], dict) else files
        return replace(config, load_dataset_kwargs=options | {"data_files": chosen})

    return _Leaf(f"the recipe's {config.path} files", [file for _, file in found], source, grows=True)


def _matched(patterns: Sequence[str]) -> list[Path]:
    """Gives the files of an `IndexedJsonlSource`, in its order."""
    paths = []
    for pattern in patterns:
        check_storage(pattern)
        if not (matches := sorted(glob.glob(pattern))):
            raise BadInput(f"The recipe's pattern {pattern!r} matches no file")
        paths += [Path(match) for match in matches if os.path.getsize(match)]
    if not paths:
        raise BadInput(f"The recipe's files {', '.join(patterns)} are empty")
    if len({os.path.realpath(path) for path in paths}) < len(paths):
        raise BadInput(f"The recipe's patterns {', '.join(patterns)} match one file twice")
    return paths


def _outline(node: Any) -> list[str]:
    """Names the steps of a pipeline on which the meaning of its loader's state depends."""
    if isinstance(node, SingleDatasetConfig):
        return []
    own = [type(node).__qualname__] if dataclasses.is_dataclass(node) else []
    if isinstance(node, FirstFitPackingConfig):
        own.append(f"num_packing_bins={node.num_packing_bins}")
    return own + [step for _, child in children_of(node) for step in _outline(child)]


def _datasets_in(pipeline: Any) -> list[Any]:
    return [node for node in nodes_of(pipeline) if isinstance(node, SingleDatasetConfig)]


def _with_sources(pipeline: Any, sources: dict[int, Any]) -> Any:
    """Gives a copy of a pipeline in which the data sets with those ids read those sources."""
    return with_nodes(pipeline, {id(each): replace(each, source=sources[id(each)]) for each in _datasets_in(pipeline)})


@dataclass(frozen=True)
class _Built:
    """A source that is built already, so that all its readers share it."""

    source: Any

    def build(self) -> Any:
        return self.source


class _Rows:
    """What an `IndexedJsonlSource` gives, from an index that outlasts the process."""

    def __init__(self, index: Path, files: Sequence[Any]) -> None:
        self._documents = Documents(files, index)

    def build(self) -> "_Rows":
        return self

    def __len__(self) -> int:
        return len(self._documents)

    def __getitem__(self, number: int) -> Any:
        return self._documents[number].value
