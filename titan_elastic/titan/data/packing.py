"""Fills one reader's microbatches from its sources.

It packs as TorchTitan's `ConcatThenSplitPackingConfig` does. The difference is that all its state is in the reader's
place, in documents and tokens, so that a microbatch of any size can begin where the last one ended.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import numpy
from torchtitan.components.data.dataset import TextSequence

from titan_elastic.protocol.positions import Place, Span, extend_spans
from titan_elastic.titan.data.outages import bad_data
from titan_elastic.titan.data.supplies import Head, Supply

_STREAMED_UNUSABLE = 1000


class Stock(NamedTuple):
    """A source, as one reader has it."""

    name: str
    weight: float
    whole_documents: bool
    supplies: dict[int, Supply]
    """The reader's supply of each part of the source, by part."""


class Packed(NamedTuple):
    segments: list[TextSequence]
    spans: list[Span]
    epoch: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    tokens: int
    context: int
    most_documents: int | None


class Packer:
    def __init__(self, stocks: Sequence[Stock], shape: Shape, documents: int, *, by_documents: bool) -> None:
        """The weights share out tokens. With `by_documents` they share out documents, by TorchTitan's mixer."""
        self._stocks = [stock for stock in stocks if stock.weight]
        self._shape = shape
        self._most_unusable = 2 * documents + _STREAMED_UNUSABLE
        """The most unusable documents that may come in a row. So many include a whole epoch."""
        self._turns: Any = None
        if by_documents and len(self._stocks) > 1:
            numbers = [grain.MapDataset.source([number]).repeat() for number in range(len(self._stocks))]
            self._turns = grain.MapDataset.mix(numbers, weights=[stock.weight for stock in self._stocks])
        self._pads = shape.most_documents is not None or any(stock.whole_documents for stock in self._stocks)
        self.exhausted = ""
        """The source whose end `pack` last met."""

    def pack(self, place: Place) -> Packed | None:
        """Gives the next microbatch, and moves `place` past it. At the end of the data, `place` is spoiled."""
        segments: list[TextSequence] = []
        spans: list[Span] = []
        room, unusable, epoch = self._shape.tokens, 0, 0
        while room and len(segments) != self._shape.most_documents:
            stock, midway = self._next_source(place)
            if not (found := self._next_head(stock, place, midway)):
                self.exhausted = stock.name
                return Packed(segments, spans, epoch) if segments and self._pads else None
            part, head = found
            supply, mark, length = stock.supplies[part], place.bookmark(part), len(head.sequence.input_ids)
            end = self._segment_end(head)
            if stock.whole_documents and segments and end - head.token > room:
                break
            end = min(end, head.token + room)
            if end > head.token:
                segments.append(_segment(head, end))
                room, mark.tokens, unusable = room - (end - head.token), mark.tokens + end - head.token, 0
            elif (unusable := unusable + head.is_document) < self._most_unusable:
                mark.dropped += head.is_document and not length
            else:
                raise bad_data(
                    f"A reader's documents of {stock.name} are all of no use: they are empty, a filter rejects "
                    "them, or they are chats longer than training.seq_len"
                )
            place.turn += midway is None
            extend_spans(spans, [supply.consume(mark, end if end < length else None)])
            epoch = int(supply.epochs(mark))
        return Packed(segments, spans, epoch)

    def close(self) -> None:
        for stock in self._stocks:
            for supply in stock.supplies.values():
                supply.close()

    def _next_source(self, place: Place) -> tuple[Stock, int | None]:
        """Chooses the source to read next.

        A document that was begun is finished first, and its part is then given too.
        """
        for stock in self._stocks:
            for part, supply in stock.supplies.items():
                if supply.is_midway(place.bookmark(part)):
                    return stock, part
        if self._turns is not None:
            return self._stocks[self._turns[place.turn]], None
        return min(self._stocks, key=lambda s: sum(place.bookmark(part).tokens for part in s.supplies) / s.weight), None

    def _next_head(self, stock: Stock, place: Place, midway: int | None) -> tuple[int, Head] | None:
        supplies = stock.supplies
        for part in sorted(supplies, key=lambda part: (part != midway, supplies[part].progress(place.bookmark(part)))):
            if head := supplies[part].head(place.bookmark(part)):
                return part, head
        return None

    def _segment_end(self, head: Head) -> int:
        """Says where the positions start again: with the next document, or after a whole context."""
        sequence, token, context = head.sequence, head.token, self._shape.context
        end = min(token + context, len(sequence.input_ids))
        if sequence.positions is not None:
            starts = numpy.flatnonzero(sequence.positions[token + 1 : end] == 0)
            return token + 1 + int(starts[0]) if starts.size else end
        return end if self._shape.most_documents else min(end, token - token % context + context)


def _segment(head: Head, end: int) -> TextSequence:
    sequence, tokens = head.sequence, slice(head.token, end)
    return TextSequence(
        input_ids=numpy.array(sequence.input_ids[tokens], numpy.int64),
        labels=numpy.array(sequence.labels[tokens], numpy.int64),
        padding_mask=None if sequence.padding_mask is None else numpy.array(sequence.padding_mask[tokens]),
    )
