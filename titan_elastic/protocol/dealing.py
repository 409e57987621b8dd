"""Decides who reads which batch, of data that only TorchTitan's loader can find its way in.

Such data is cut into *streams* once, when it joins the job: one for each *reader*, which is one data rank of one
replica. While the layout stays, each reader has its own stream. Under another layout the same streams are dealt out
again, batch by batch, so that a change of size never repeats or skips a batch, whatever the source.

To reach its own batch, a reader has to make all those before it. So streams that readers come to share are *cut* where
the source allows it: from there on a "batch" is a block of rows, which the other readers pass over unprocessed.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

from pydantic import BaseModel


class Cursor(BaseModel):
    """A place in a stream."""

    at: int = 0
    """The number of the stream's batches that lie before this place."""
    state: Any = None
    """The loader's state there; None at the start."""
    epochs: float = 0.0


class Layout(BaseModel):
    """A former number of readers, and where each of them stopped, by `lane`."""

    readers: int
    stops: dict[str, int]


class Cut(BaseModel):
    """Where a stream's batches give way to blocks of rows."""

    at: int
    before: Cursor
    """The nearest cursor that is not past the cut."""


def lane(reader: int, stream: int) -> str:
    return f"{reader}/{stream}"


def reader_of(stream: int, index: int, streams: int, readers: int) -> int:
    """Gives the reader of a batch. Every reader gets an equal part of the data, from as few streams as can be."""
    common = math.gcd(streams, readers)
    parts = readers // common
    return (stream * parts + index % parts) // (streams // common)


class Deal(BaseModel):
    streams: int
    readers: int
    cursors: dict[str, Cursor] = {}
    """Where each reader stands in each stream, by `lane`.

    A lane that has none is at its stream's origin, or else at its start.
    """
    origins: dict[int, Cursor] = {}
    former: list[Layout] = []
    cuts: dict[int, Cut] = {}
    """By stream. A cut is for good."""

    def streams_of(self, reader: int) -> range:
        return range(reader * self.streams // self.readers, -(-(reader + 1) * self.streams // self.readers))

    def readers_of(self, stream: int) -> range:
        return range(stream * self.readers // self.streams, -(-(stream + 1) * self.readers // self.streams))

    def cursor(self, reader: int, stream: int) -> Cursor:
        return self.cursors.get(lane(reader, stream)) or self.origins.get(stream) or Cursor()

    def next_index(self, reader: int, stream: int, at: int) -> int:
        """Gives the reader's first batch in that stream, from `at` on, that no former layout used."""
        return next(
            index
            for index in itertools.count(at)
            if reader_of(stream, index, self.streams, self.readers) == reader and not self._used_before(stream, index)
        )

    def advance(self, cursors: dict[str, Cursor]) -> None:
        for key, cursor in cursors.items():
            if key not in self.cursors or cursor.at > self.cursors[key].at:
                self.cursors[key] = cursor

    def is_shared_by(self, readers: int) -> bool:
        """Says whether that many readers would share streams."""
        return self.streams % readers != 0

    def resized(self, readers: int, *, divisible: bool = False) -> Self:
        """Gives the deal of the same unread batches to that many readers. `divisible` lets it cut the streams."""
        if readers == self.readers:
            return self
        new = type(self)(streams=self.streams, readers=readers, cuts=self.cuts)
        # A stop says that its lane was read up to there, so layouts of one size are one layout.
        stops: dict[int, dict[str, int]] = collections.defaultdict(dict)
        for layout in [*self.former, self._layout()]:
            for key, at in layout.stops.items():
                stops[layout.readers][key] = max(at, stops[layout.readers].get(key, 0))
        origins = {}
        for stream in range(self.streams):
            known, furthest = [self.cursor(r, stream) for r in self.readers_of(stream)], self.furthest(stream)
            if divisible and self.is_shared_by(readers) and stream not in self.cuts:
                new.cuts[stream] = Cut(at=furthest, before=_nearest(known, furthest))
            # One reader that was long away must not send the others back through all that they read meanwhile.
            firsts = {reader_of(stream, i, self.streams, readers): i for i in reversed(self.passed_over(stream))}
            starts = {lane(r, stream): _nearest(known, firsts.get(r, furthest)) for r in new.readers_of(stream)}
            new.cursors |= starts
            origins[stream] = min(cursor.at for cursor in starts.values())
        for size, ats in stops.items():
            if ahead := {key: at for key, at in ats.items() if at > origins[int(key.split("/")[1])]}:
                new.former.append(Layout(readers=size, stops=ahead))
        return new

    def batches_read(self, stream: int) -> int:
        return self.furthest(stream) - len(self.passed_over(stream))

    def passed_over(self, stream: int) -> list[int]:
        """Gives the unread batches that lie before the furthest one that was read."""
        ats = {reader: self.cursor(reader, stream).at for reader in self.readers_of(stream)}
        return [
            index
            for index in range(min(ats.values()), self.furthest(stream))
            if index >= ats[reader_of(stream, index, self.streams, self.readers)]
            and not self._used_before(stream, index)
        ]

    def epochs(self, stream: int) -> float:
        return max(self.cursor(reader, stream).epochs for reader in self.readers_of(stream))

    def furthest(self, stream: int) -> int:
        stops = (at for layout in self.former for key, at in layout.stops.items() if key.endswith(f"/{stream}"))
        return max([*(self.cursor(reader, stream).at for reader in self.readers_of(stream)), *stops])

    def _layout(self) -> Layout:
        stops = {lane(r, s): self.cursor(r, s).at for s in range(self.streams) for r in self.readers_of(s)}
        return Layout(readers=self.readers, stops=stops)

    def _used_before(self, stream: int, index: int) -> bool:
        return any(
            index < layout.stops.get(lane(reader_of(stream, index, self.streams, layout.readers), stream), 0)
            for layout in self.former
        )


def _nearest(cursors: Iterable[Cursor], index: int) -> Cursor:
    return max((cursor for cursor in cursors if cursor.at <= index), key=lambda cursor: cursor.at)


def deal_shares(members: Sequence[int], group_size: int, *, fixed: bool) -> dict[int, list[int]]:
    """Gives the shares that each member computes: its own, and with a fixed batch an even part of the absent ones'."""
    shares = {member: [member] for member in sorted(members)}
    absent: Iterable[int] = sorted(set(range(group_size)) - set(members)) if fixed else ()
    for share, member in zip(absent, itertools.cycle(list(shares)), strict=False):
        shares[member].append(share)
    return shares
