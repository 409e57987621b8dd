"""TorchTitan's configs for data that Hugging Face `datasets` reads front to back."""

import codecs
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import fsspec
import grain
import numpy
from torchtitan.components.data import HuggingFaceStreamingSource, SingleDatasetConfig
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.loss import IGNORE_INDEX

from titan_elastic.corpus.documents import Row, checked
from titan_elastic.corpus.files import format_of
from titan_elastic.corpus.pinned import PinnedFile
from titan_elastic.protocol.positions import Loading
from titan_elastic.titan.data.pinned_files import Pinned, url_of
from titan_elastic.titan.data.processors import RowProcessor

_LOADERS_CHUNK_BYTES = 11 << 20


def at_urls(first: str, files: Sequence[Pinned | str]) -> Any:
    """Gives the source for remote files. `first` is the URL of one, and tells their format."""
    return _source(format_of(first), {"data_files": [url_of(file) for file in files]})


def of_files(files: Sequence[PinnedFile]) -> Any:
    options: dict[str, Any] = {"data_files": [url_of(file) for file in files]}
    if (kind := format_of(files[0].path)) == "json":
        with files[0].open() as raw:
            unpack = fsspec.compression.compr[fsspec.utils.infer_compression(files[0].path.name)]
            lines = unpack(raw, mode="rb").read(_LOADERS_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8).splitlines()
        # The loader looks through its first chunk for fields of mixed types, and fails at a blank line.
        if not all(line.strip() for line in lines):
            options["on_mixed_types"] = None
    return _source(kind, options)


def _source(kind: str, options: dict[str, Any]) -> Any:
    options |= {} if kind == "parquet" else {"encoding": "utf-8-sig"}
    return HuggingFaceStreamingSource.Config(path=kind, split="train", load_dataset_kwargs=options)


def dataset(source: Any, field: str, where: str, vocabulary: int, loading: Loading | None) -> Any:
    """Gives the documents of a stream. The stored states of a loader fit only the chain of steps that it had."""

    def is_kept(row: dict[str, Any]) -> bool:
        return not isinstance(value := row.get(field), str) or bool(value.strip())

    documents = SingleDatasetConfig(
        source=_RowsInTurn(source, is_kept) if loading and loading.by_rows else source,
        pre_filters=(is_kept,),
        processor=_FieldProcessor.Config(vocabulary=vocabulary, field=field, where=where),
        post_filters=(lambda sample: sample is not None,),
    )
    return EpochByEpoch(documents, loading.pads) if loading and loading.hashed_with == "stream" else documents


class _FieldProcessor(RowProcessor):
    """Processes a whole row of a stream, of which it reads one field."""

    @dataclass(kw_only=True, slots=True)
    class Config(RowProcessor.Config):
        field: str
        where: str

    def __init__(self, config: Config, *, context: Any) -> None:
        super().__init__(config, context=context)
        self._field, self._where = config.field, config.where

    def __call__(self, sample: Any, rng: Any) -> Any:
        field = "messages" if self._field == "text" and "text" not in sample and "messages" in sample else self._field
        return super().__call__(Row(checked(sample.get(field), field, self._where), self._where), rng)


@dataclass(frozen=True)
class _RowsInTurn:
    """Gives each stream every nth row. Left alone, `datasets` deals out whole files, however unequal they are."""

    source: Any
    is_kept: Callable[[dict[str, Any]], bool]

    def build(self) -> "_RowsInTurn":
        return self

    def build_iter_dataset(self, *, dataset_iteration_policy: Any) -> Any:
        stream, streams = dataset_iteration_policy.dp_rank, dataset_iteration_policy.dp_world_size
        whole = replace(dataset_iteration_policy, dp_rank=0, dp_world_size=1)
        rows = self.source.build().build_iter_dataset(dataset_iteration_policy=whole).filter(self.is_kept)
        turns = rows.batch(streams, batch_fn=lambda turn: turn[stream] if stream < len(turn) else None)
        return turns.filter(lambda row: row is not None)


@dataclass(frozen=True)
class EpochByEpoch:
    """Ends one epoch before the next begins. TorchTitan shuffles across their border, and so repeats rows early."""

    dataset: Any
    pads: bool

    def build(self, *, context: Any, dataset_iteration_policy: Any) -> Any:
        policy = dataset_iteration_policy

        def epoch(number: int) -> Any:
            once = replace(policy, repeat=False, seed=policy.seed + number)
            return iter(self.dataset.build(context=context, dataset_iteration_policy=once))

        filler = padding(context) if self.pads else None
        return IteratedBy(functools.partial(_EpochIterator, epoch, filler, repeat=policy.repeat))


def padding(context: Any) -> TextSequence:
    """Gives enough padding to fill any batch that was begun, and too little for one of its own."""
    tokens = context.num_tokens_per_microbatch - 1
    return TextSequence(
        input_ids=numpy.zeros(tokens, numpy.int64),
        labels=numpy.full(tokens, IGNORE_INDEX),
        positions=numpy.arange(tokens) % context.max_context_length,
        padding_mask=numpy.ones(tokens, bool),
    )


class IteratedBy(grain.IterDataset):
    def __init__(self, iterator: Callable[[], Any]) -> None:
        super().__init__()
        self._iterator = iterator

    def __iter__(self) -> Any:
        return self._iterator()


class _EpochIterator(grain.DatasetIterator):
    def __init__(self, open_epoch: Callable[[int], Any], padding: TextSequence | None, *, repeat: bool) -> None:
        super().__init__()
        self._open_epoch, self._padding, self._repeat = open_epoch, padding, repeat
        self._epoch, self._documents = 0, open_epoch(0)

    def __next__(self) -> Any:
        if not self._repeat and self._epoch:
            raise StopIteration
        with contextlib.suppress(StopIteration):
            return next(self._documents)
        self._epoch, self._documents = self._epoch + 1, self._open_epoch(self._epoch + 1)
        if self._epoch == 1 and self._padding:
            return self._padding
        if not self._repeat:
            raise StopIteration
        return next(self._documents)

    def get_state(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "documents": self._documents.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        if state["epoch"] != self._epoch:
            self._epoch, self._documents = state["epoch"], self._open_epoch(state["epoch"])
        self._documents.set_state(state["documents"])
