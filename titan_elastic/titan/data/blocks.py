"""Reads a stream in blocks of rows, so that a reader runs the processor on its own rows only.

Up to its *cut* a stream consists of the batches of TorchTitan's loader. The item at the cut is all that the loader's
packing still holds there. Each later item is a block of the rows that follow, and is numbered on as a batch would be.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import grain
import numpy
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    DatasetConcatConfig,
    DatasetMixConfig,
    FirstFitPackingConfig,
    SingleDatasetConfig,
)
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.types import DatasetIterationPolicy

from titan_elastic.protocol.dealing import Cursor, Cut
from titan_elastic.titan import upstream
from titan_elastic.titan.data import streaming
from titan_elastic.titan.data.config_trees import nodes_of, with_nodes
from titan_elastic.titan.data.lanes import Lane

BLOCK_ROWS = 16
"""Stored positions count in these, so it cannot change. With single rows, the history would get a span for each."""


def is_divisible(loader: Any) -> bool:
    """Says whether a recipe's rows can be counted without processing them, and packed by this plugin."""
    is_packed = type(loader.dataset) in (ConcatThenSplitPackingConfig, FirstFitPackingConfig)
    return is_packed and type(loader.collator) is TextCollator.Config and _is_row_by_row(loader.dataset.dataset)


def _is_row_by_row(node: Any, *, mixed: bool = False) -> bool:
    if type(node) is DatasetMixConfig:
        return all(_is_row_by_row(each.dataset, mixed=True) for each in node.datasets)
    if type(node) is DatasetConcatConfig:
        return all(_is_row_by_row(each, mixed=mixed) for each in node.datasets)
    if type(node) is not SingleDatasetConfig or node.processor is None:
        return False
    # A mix's weights share out the rows that pass the filters, and only a row's reader would know which do.
    return not (mixed and (node.pre_filters or node.post_filters))


class _Drained(NamedTuple):
    held: TextSequence
    """The tokens that the packing had taken in and not given out."""
    rows: Any
    """The position of the rows behind those."""


class CutLane:
    """Reads one stream that has a cut: batches from its `Lane` before that, and `TextSequence`s from there on."""

    def __init__(self, batches: Lane, cut: Cut, loader: Any, context: Any, stream: int, streams: int) -> None:
        self._batches, self._cut, self._packing, self._context = batches, cut, loader.dataset, context
        self._policy = DatasetIterationPolicy(
            seed=loader.seed,
            shuffle=loader.shuffle,
            repeat=loader.repeat,
            dp_rank=stream,
            dp_world_size=streams,
            streaming_shuffle_buffer_size=loader.streaming_shuffle_buffer_size,
        )
        self._rows: Any = None
        self._row = 0
        """The number of the row that `_rows` gives next, counted from the cut."""
        # Python 3.11's cached_property has one lock for all lanes, which a read that hangs would keep.
        self._drained = functools.cache(self._drain)

    def read(self, cursor: Cursor, index: int) -> tuple[Any, Cursor] | None:
        """Gives item `index`, which is at or after `cursor`, and the cursor behind it.

        At the end of the data it gives None.
        """
        if index < self._cut.at:
            return self._batches.read(cursor, index)
        if not self._policy.repeat and cursor.epochs > 1:
            return None
        # Where the data ends inside the cut, what the packing holds depends on dataloader.repeat. So the position of
        # row 0 is never stored: all readers find the same one under the setting of their launch.
        place = cursor.state if cursor.at > self._cut.at else {"row": 0}
        try:
            if index == self._cut.at:
                return self._drained().held, self._batches.cursor(index + 1, place, self._drained().rows)
            return self._block(place, index)
        except BaseException as error:
            self.close()
            if isinstance(error, StopIteration):
                return None
            raise

    def close(self) -> None:
        self._batches.close()
        rows, self._rows = self._rows, None
        if rows is not None:
            rows.close()

    def _block(self, place: dict[str, Any], index: int) -> tuple[TextSequence, Cursor]:
        first = (index - self._cut.at - 1) * BLOCK_ROWS
        if self._rows is None or not place["row"] <= self._row <= first:
            self.close()
            position = place["rows"] if place["row"] else self._drained().rows
            self._rows, self._row = self._open(_deferring(self._packing.dataset), self._context), place["row"]
            upstream.seek_iterator(self._rows, position)
        while self._row < first:
            self._next_row()
        rows = [self._next_row()]
        with contextlib.suppress(StopIteration):
            while self._row < first + BLOCK_ROWS:
                rows.append(self._next_row())
        position = upstream.iterator_position(self._rows)
        if self._row == first + BLOCK_ROWS:
            place = {"row": self._row, "rows": position}
        else:  # An iterator that has ended might stay so, even once the data repeats.
            self.close()
        documents = [document for row in rows if (document := row()) is not None]
        return _concatenated(documents), self._batches.cursor(index + 1, place, position)

    def _next_row(self) -> Callable[[], TextSequence | None]:
        if isinstance(row := next(self._rows), TextSequence):
            # The padding behind the first epoch. It ends its block, which is then the same whether the data repeats.
            self._row += BLOCK_ROWS - self._row % BLOCK_ROWS
            return lambda: None
        self._row += 1
        return row  # type: ignore[no-any-return]

    def _drain(self) -> _Drained:
        """Packs up to the cut, and then lets the packing run dry. Raises StopIteration if the data ends before."""
        context, before = replace(self._context, read_options=grain.ReadOptions(0, 0)), self._cut.before
        with contextlib.closing(self._open(self._packing.dataset, context)) as documents:
            gate = _Gate(documents)
            batches = iter(
                replace(self._packing, dataset=gate).build(context=context, dataset_iteration_policy=self._policy)
            )
            if before.state is not None:
                upstream.seek_iterator(batches, before.state)
            # The batch at the cut is made as ever: a packing may take in its former rows only when it is next asked.
            first = next(itertools.islice(batches, self._cut.at - before.at, None))
            gate.instead = iter([streaming.padding(context)])
            return _Drained(_concatenated([first, *batches]), upstream.iterator_position(documents))

    def _open(self, documents: Any, context: Any) -> Any:
        dataset = documents.build(context=context, dataset_iteration_policy=self._policy)
        return iter(dataset.to_iter_dataset(context.read_options) if isinstance(dataset, grain.MapDataset) else dataset)


class _Gate(grain.DatasetIterator):
    """Passes documents and their state on to a packing, until it is given something else to end with."""

    instead: Iterator[TextSequence] | None = None

    def build(self, **_: Any) -> Any:
        return streaming.IteratedBy(lambda: self)

    def __next__(self) -> Any:
        return next(self.instead or self._parent)

    def get_state(self) -> Any:
        return self._parent.get_state()

    def set_state(self, state: Any) -> None:
        self._parent.set_state(state)


def _deferring(documents: Any) -> Any:
    """Gives the config that has the same states as `documents`, and gives for each row a call that processes it."""
    leaves = [node for node in nodes_of(documents) if isinstance(node, SingleDatasetConfig)]
    documents = with_nodes(
        documents, {id(each): replace(each, pre_filters=(), processor=_Later(each), post_filters=()) for each in leaves}
    )
    return replace(documents, pads=True) if isinstance(documents, streaming.EpochByEpoch) else documents


@dataclass(frozen=True)
class _Later:
    """The config of a processor that puts off a data set's filters and its own processor."""

    dataset: Any

    def build(self, *, context: Any) -> Any:
        processor, rng = self.dataset.processor.build(context=context), numpy.random.Generator(numpy.random.Philox(0))

        def process(row: Any, state: Any) -> Any:
            if not all(keeps(row) for keeps in self.dataset.pre_filters):
                return None
            rng.bit_generator.state = state
            document = processor(row, rng)
            return document if document is None or all(keeps(document) for keeps in self.dataset.post_filters) else None

        # Grain uses its generator again for the next row.
        return lambda row, grains: functools.partial(process, row, grains.bit_generator.state)


def _concatenated(documents: Sequence[TextSequence]) -> TextSequence:
    """Joins documents, less their padding. The positions tell where each begins."""
    columns = [numpy.zeros((3, 0), numpy.int64)]
    for each in documents:
        positions = numpy.arange(len(each.input_ids)) if each.positions is None else each.positions
        kept = slice(None) if each.padding_mask is None else ~numpy.asarray(each.padding_mask, bool)
        columns.append(numpy.array([each.input_ids, each.labels, positions], numpy.int64)[:, kept])
    inputs, labels, positions = numpy.concatenate(columns, axis=1)
    return TextSequence(input_ids=inputs, labels=labels, positions=positions)
