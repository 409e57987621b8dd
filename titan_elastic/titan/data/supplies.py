"""Gives one reader the tokens of one part, from the place that its bookmark names."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy
from torchtitan.components.data.dataset import TextSequence

from titan_elastic.protocol.dealing import Cursor, Deal
from titan_elastic.protocol.positions import Bookmark, Part, Range, Rest, Span, slice_of
from titan_elastic.titan.data.blocks import CutLane
from titan_elastic.titan.data.lanes import Lane

NOTHING = TextSequence(input_ids=numpy.zeros(0, numpy.int64), labels=numpy.zeros(0, numpy.int64))


class Head(NamedTuple):
    """What a reader stands in: a document, a loader's batch, or a block of a stream's rows."""

    sequence: TextSequence
    """The head's tokens, which are empty for a document that a filter or the processor rejects."""
    token: int
    """The index of the first unread token."""
    is_document: bool = True


class Supply(Protocol):
    def head(self, mark: Bookmark) -> Head | None:
        """Gives the next unread tokens, or None at the end of the data."""

    def consume(self, mark: Bookmark, upto: int | None) -> Span:
        """Moves the bookmark to that token of the head, or with None past its end."""

    def is_midway(self, mark: Bookmark) -> bool:
        """Says whether the head was begun."""

    def epochs(self, mark: Bookmark) -> float: ...

    def progress(self, mark: Bookmark) -> tuple[float, float]:
        """Orders the parts of a source: the least goes next, so that all end their epoch together."""

    def close(self) -> None: ...


class IndexedSupply:
    """Reads ranges of documents, in the order in which TorchTitan shuffles the part."""

    def __init__(
        self, number: int, part: Part, documents: Any, reader: int, readers: int, read_options: Any, *, repeat: bool
    ) -> None:
        """`documents` is the whole part as a Grain `MapDataset`, epoch after epoch."""
        self._number, self._part, self._documents, self._count = number, part, documents, part.documents
        self._start, self._stop = slice_of(self._count, reader, readers)
        self._read_options, self._repeat = read_options, repeat
        self._iterator: Any = None
        self._at = self._end = -1
        """The number of the document that is held, and where the iterator ends."""
        self._held = NOTHING

    def head(self, mark: Bookmark) -> Head | None:
        if not mark.ranges and self._start < self._stop and (self._repeat or not mark.epochs_dealt):
            mark.ranges.append(Range(mark.epochs_dealt, self._start, self._stop))
            mark.epochs_dealt += 1
        if not mark.ranges or (mark.ranges[0].epoch and not self._repeat):
            return None
        first = mark.ranges[0]
        if (wanted := first.epoch * self._count + first.at) != self._at:
            self._fetch(wanted, first.epoch * self._count + first.stop)
        return Head(self._held, first.token)

    def consume(self, mark: Bookmark, upto: int | None) -> Span:
        first = mark.ranges[0]
        left = Range(first.epoch, first.at + (upto is None), first.stop, upto or 0, begun=True)
        mark.ranges[:1] = [left] if left.at < left.stop else []
        continues = first.begun or first.token > 0
        return Span(self._number, first.epoch, first.at, first.token, left.at, left.token, continues)

    def is_midway(self, mark: Bookmark) -> bool:
        return bool(mark.ranges and mark.ranges[0].token)

    def epochs(self, mark: Bookmark) -> float:
        return mark.epochs(self._stop - self._start)

    def progress(self, mark: Bookmark) -> tuple[float, float]:
        return self._part.on_source_scale(self.epochs(mark), mark), 0.0

    def close(self) -> None:
        iterator, self._iterator, self._at, self._end = self._iterator, None, -1, -1
        if iterator is not None:
            iterator.close()

    def _fetch(self, wanted: int, end: int) -> None:
        try:
            if wanted != self._at + 1 or wanted >= self._end:
                self.close()
                ahead = self._documents[wanted:end].to_iter_dataset(self._read_options, allow_nones=True)
                self._iterator, self._end = iter(ahead), end
            self._held, self._at = next(self._iterator) or NOTHING, wanted
        except BaseException:
            self.close()
            raise


class Loaded(NamedTuple):
    stream: int
    number: int
    before: Cursor
    batch: Any


class LoaderSupply:
    """Reads the batches that TorchTitan's loader makes of the part's streams, and past a cut their blocks."""

    def __init__(
        self, number: int, part: Part, deal: Deal, reader: int, open_lane: Callable[[int], Lane | CutLane]
    ) -> None:
        self._number, self._part, self._deal, self._reader = number, part, deal, reader
        self._counted = bool(part.documents)
        self._size = max(sum(file.size for file in part.files), 1)
        self._open_lane = open_lane
        self._lanes: dict[int, Lane | CutLane] = {}
        self._held: tuple[int, int, TextSequence] | None = None
        self._ends: set[tuple[int, int]] = set()
        """The batches that lie past the end of their stream. To look again would be to open the stream again."""

    def next_batch(self, mark: Bookmark) -> Loaded | None:
        """Gives the reader's next batch as the loader made it, and moves the bookmark past it."""
        cursors = dict(self._cursors(mark))
        for index, stream in sorted((self._deal.next_index(self._reader, s, c.at), s) for s, c in cursors.items()):
            if (stream, index) in self._ends:
                continue
            if found := self._lane(stream).read(cursors[stream], index):
                batch, mark.cursors[stream] = found
                return Loaded(stream, index, cursors[stream], batch)
            self._ends.add((stream, index))
        return None

    def head(self, mark: Bookmark) -> Head | None:
        if not mark.rests:
            if not (loaded := self.next_batch(mark)):
                return None
            mark.rests.append(Rest(loaded.stream, loaded.number, loaded.before, 0))
            self._held = (loaded.stream, loaded.number, _unpadded(loaded.batch))
        rest = mark.rests[0]
        if not self._held or self._held[:2] != (rest.stream, rest.batch):
            if not (found := self._lane(rest.stream).read(rest.before, rest.batch)):
                return None
            self._held = (rest.stream, rest.batch, _unpadded(found[0]))
        return Head(self._held[2], rest.token, is_document=False)

    def consume(self, mark: Bookmark, upto: int | None) -> Span:
        rest = mark.rests[0]
        mark.rests[:1] = [] if upto is None else [rest._replace(token=upto)]
        end = rest.batch + (upto is None)
        return Span(self._number, rest.stream, rest.batch, rest.token, end, upto or 0, rest.token > 0)

    def is_midway(self, mark: Bookmark) -> bool:
        return bool(mark.rests)

    def epochs(self, mark: Bookmark) -> float:
        return min(cursor.epochs for _, cursor in self._cursors(mark))

    def progress(self, mark: Bookmark) -> tuple[float, float]:
        """Gives the key that orders the parts of a source.

        Inside an epoch of a stream there is no measure, so its parts are read in proportion to their sizes.
        """
        epochs = self._part.on_source_scale(self.epochs(mark), mark)
        return (epochs, 0.0) if self._counted else (math.floor(epochs), mark.tokens / self._size)

    def has_begun(self, mark: Bookmark) -> bool:
        return any(cursor.at for _, cursor in self._cursors(mark))

    def close(self) -> None:
        while self._lanes:
            self._lanes.popitem()[1].close()

    def _cursors(self, mark: Bookmark) -> Iterator[tuple[int, Cursor]]:
        for stream in self._deal.streams_of(self._reader):
            yield stream, mark.cursors.get(stream) or self._deal.cursor(self._reader, stream)

    def _lane(self, stream: int) -> Lane | CutLane:
        if stream not in self._lanes:
            self._lanes[stream] = self._open_lane(stream)
        return self._lanes[stream]


def _unpadded(batch: Any) -> TextSequence:
    if isinstance(batch, TextSequence):
        return batch
    padding = batch.padding_mask.numpy()
    end = int(numpy.flatnonzero(~padding).max(initial=-1)) + 1
    return TextSequence(
        input_ids=batch.input.numpy()[:end],
        labels=batch.labels.numpy()[:end],
        positions=batch.positions.numpy()[:end],
        padding_mask=padding[:end],
    )
