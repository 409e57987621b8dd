"""What a launch finds of the data: weighted sources, each with its files and TorchTitan's config for reading them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchtitan.components.data import ConcatThenSplitPackingConfig, FirstFitPackingConfig

from titan_elastic.config.errors import BadInput
from titan_elastic.corpus.index import DataFile
from titan_elastic.job.known_inputs import Input
from titan_elastic.protocol.data_changes import signature
from titan_elastic.protocol.positions import File, Loading, Part
from titan_elastic.titan.data.hub_revisions import HubData, at_commits, commit_of

_UNEVEN = 1.1
"""Streams whose files differ in size by more than this factor take rows in turn."""


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    files: list[File]
    dataset: Callable[[Sequence[int], Loading | None], Any]
    """Gives TorchTitan's config for the files with those numbers."""
    access: Literal["indexed", "streamed", "packed"]
    """Whether that config gives documents by their number, documents in a stream, or whole microbatches."""
    weight: float = 1.0
    grows: bool = False
    """Whether some of its files can be read apart from the others."""
    whole_documents: bool = False
    """Whether a document is never split between two microbatches."""
    counted: bool = True
    """Whether its loader passes over the files' documents once in an epoch."""
    divisible: bool = True
    """Whether its loader's streams can be dealt out in blocks of rows."""
    is_lines_of_text: bool = False
    """Whether the files are plain lines of text.

    Streamed, `datasets` would deal out its blank lines too, and one stream might get nothing else.
    """
    steps: Sequence[str] = ()
    """The steps of a recipe's pipeline, with the settings that decide which documents go into which batch."""
    most_documents: int | None = None
    """The most documents in a microbatch, where a recipe limits that."""
    processed: Callable[[Sequence[int]], Any] | None = None
    """Gives the config of those files' documents, where a recipe's own code makes the tokens."""
    name_in_format_1: Callable[[], str] = lambda: ""
    """Gives what a checkpoint of format 1 calls this data."""
    problem: BadInput | None = None
    """What is wrong with a file that was left out. Only a replica that rejoins a job may do without it."""
    explain_failure: Callable[[], None] = lambda: None
    """Raises BadInput if a streamed file is broken: Hugging Face's own errors do not say where."""
    hub: Mapping[File, HubData] = field(default_factory=dict)
    """Those of its files that are streamed from the Hub. They have no digest: in the positions, that is their pin."""
    weight_in_file: float | None = None
    """Of a source whose weight was changed while the job ran."""

    @property
    def outline(self) -> str:
        """Says how TorchTitan's loader packs it. A state of that loader means something else under another outline."""
        limit = [f"max_num_documents={self.most_documents}"] if self.most_documents else []
        return ", ".join([*self.steps, *limit])

    @property
    def packs_by_context(self) -> bool:
        """Says whether the longest sequence decides where the batches of TorchTitan's loader end."""
        return self.whole_documents or self.most_documents is not None

    def packed(self, files: Sequence[int] | None = None, loading: Loading | None = None) -> Any:
        """Gives the config with which TorchTitan's loader makes microbatches of those files, or of all."""
        dataset = self.dataset(range(len(self.files)) if files is None else files, loading)
        if self.access == "packed":
            return dataset
        return (FirstFitPackingConfig if self.whole_documents else ConcatThenSplitPackingConfig)(dataset=dataset)

    def on_hub(self, file: File) -> HubData | None:
        return self.hub.get(file._replace(digest="")) if self.hub else None

    def pinned(self, stored: Sequence[File]) -> "Source":
        """Gives this source with a pin on each file from the Hub: that of the job's `stored` files, or a new one."""
        if not self.hub:
            return self
        pins = {file._replace(digest=""): file.digest for file in stored}
        files = [
            file._replace(digest=self.hub[file].pin(pins.get(file, ""))) if file in self.hub else file
            for file in self.files
        ]
        return replace(self, files=files)

    def packed_as_stored(self, files: Sequence[int], part: Part) -> Any:
        """Gives the config that reads a part as the job does: with its loading, and at its commits on the Hub."""
        pins = ((self.on_hub(file), file.digest) for file in part.files)
        commits = {(data.name, data.revision): commit_of(pin) for data, pin in pins if data}
        dataset = self.packed(files, part.loading)
        return at_commits(dataset, lambda source: commits.get((source.path, source.revision))) if commits else dataset

    def loading(self, files: Sequence[int], readers: int, tokens: int, context: int, *, repeat: bool) -> Loading | None:
        """Says how TorchTitan's loader would read those files, or None where they need no loader."""
        if self.access == "indexed":
            return None
        sizes = [self.files[number].size for number in files]
        shares = [sum(sizes[stream::readers]) for stream in range(readers)]
        return Loading(
            tokens=tokens,
            outline=self.outline,
            context=context if self.packs_by_context else None,
            by_rows=self.is_lines_of_text if len(sizes) % readers else max(shares) > _UNEVEN * min(shares),
            pads=not repeat and self.access == "streamed" and not self.whole_documents,
            divisible=self.divisible,
            # A recipe's own stream might ignore its rank. Equal hashes in all streams would then show it.
            hashed_with="index" if self.access == "packed" else "stream",
        )


class Corpus:
    """All sources of a launch. They are looked for when they are first needed."""

    def __init__(
        self,
        find: Callable[[], list[Source]],
        inputs: Callable[[], list[Input]],
        undivided: Callable[[], Source] | None = None,
    ) -> None:
        """`inputs` gives the paths that are read. A recipe also gives `undivided`: its whole pipeline as one source."""
        self._find, self.inputs = find, inputs
        self._undivided = functools.cache(undivided) if undivided else None
        self._sources: list[Source] | None = None
        self._weights: Sequence[float] = ()
        self.of_recipe = undivided is not None

    @property
    def sources(self) -> list[Source]:
        return self.find()

    def find(self) -> list[Source]:
        """Looks for the sources, unless they were found before."""
        if self._sources is None:
            self._sources = self._weighed(self._find())
        return self._sources

    def reweigh(self, weights: Sequence[float]) -> None:
        """Gives the sources these weights from now on."""
        self._weights = weights
        self._sources = self._weighed(self.sources)

    def _weighed(self, sources: list[Source]) -> list[Source]:
        return [
            replace(
                each, weight=new, weight_in_file=each.weight if each.weight_in_file is None else each.weight_in_file
            )
            for each, new in zip(sources, self._weights, strict=False)
        ] or sources

    def offers(self, *, undivided: bool) -> list[Source]:
        return [self._undivided()] if undivided and self._undivided and len(self.sources) > 1 else self.sources

    def look_again(self) -> None:
        self._sources = self._weighed(self._find())
        if self._undivided:
            self._undivided.cache_clear()

    @property
    def problem(self) -> BadInput | None:
        return next((source.problem for source in self.sources if source.problem), None)

    @property
    def weights(self) -> list[float]:
        return [source.weight for source in self.sources]

    @property
    def signature(self) -> str:
        return signature((source.weight, source.files) for source in self.sources)

    def __repr__(self) -> str:
        return "Corpus()"


def identify(file: DataFile) -> File:
    name = file.path.name.encode(errors="replace").decode()
    return File(name, file.documents, file.marks, file.digest, file.size)
