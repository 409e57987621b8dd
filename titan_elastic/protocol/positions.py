"""How far a job has read its data.

The data is one or more weighted *sources*. The files that joined a source together are a *part*, and each epoch of a
part is one seeded order of its documents. What is still unread is kept as *ranges* of that order, down to the token,
so it means the same whatever the size of a microbatch. Each *reader* (one data rank of one replica) is dealt some of
the ranges. Its *place* is all that anyone needs in order to make its next microbatch.

A part whose documents cannot be addressed (a stream, a recipe's own pipeline, or any data of checkpoint format 1) is
read through TorchTitan's loader instead, and counted in that loader's batches and their tokens: see `dealing`.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from pydantic import BaseModel, PlainSerializer, PlainValidator

from titan_elastic.protocol.dealing import Cursor, Deal, lane

NO_MARK = "----"
"""Stands in for the mark of a document that a filter rejects."""


class File(NamedTuple):
    """What tells a data file from another, wherever it lies."""

    name: str
    documents: int = 0
    """The number of documents, or 0 where the file is streamed."""
    marks: str = ""
    """Four hex digits for each of a few evenly spaced documents."""
    digest: str = ""
    """A hash that changes when the file is edited."""
    size: int = 0


def _decoded(files: str | list[File]) -> list[File]:
    return msgspec.json.decode(files, type=list[File]) if isinstance(files, str) else files


Files = Annotated[
    list[File], PlainValidator(_decoded), PlainSerializer(lambda files: msgspec.json.encode(files).decode())
]
"""A list of files that is stored as one string of JSON.

There may be many thousands, and a rejoin passes them on several times.
"""


class Range(NamedTuple):
    """The documents from `at` up to `stop` in one epoch's order, less the first `token` tokens."""

    epoch: int
    at: int
    stop: int
    token: int = 0
    begun: bool = False
    """Whether the range's present reader has read from it."""


class Rest(NamedTuple):
    """A loader's batch, less the first `token` tokens."""

    stream: int
    batch: int
    before: Cursor
    token: int


class Span(NamedTuple):
    """What was read of a part: from a token of one document (or loader's batch) up to a token of another."""

    part: int
    sequence: int
    """The epoch, or the loader's stream."""
    at: int
    token: int
    end: int
    end_token: int
    continues: bool
    """Whether this span must begin where an earlier one ended."""


class Bookmark(BaseModel):
    """Where one reader stands in one part."""

    ranges: list[Range] = []
    epochs_dealt: int = 0
    joined: float | None = None
    """How many epochs of the source this reader had read when the part joined it."""
    cursors: dict[int, Cursor] = {}
    """The reader's place in each of the loader's streams, by stream."""
    rests: list[Rest] = []
    tokens: int = 0
    dropped: int = 0
    """Tokens read and documents found unusable, since the data last changed."""

    def epochs(self, documents: int) -> float:
        """Gives how far it has come, where it is dealt that many documents in each epoch."""
        return max(self.epochs_dealt - sum(each.stop - each.at for each in self.ranges) / max(documents, 1), 0.0)


class Place(BaseModel):
    batches: int = 0
    """The microbatches made since `Positions.first_index` was set."""
    turn: int = 0
    """The reader's turn in TorchTitan's mixer."""
    bookmarks: dict[int, Bookmark] = {}
    """The reader's bookmarks, by part."""

    def bookmark(self, part: int) -> Bookmark:
        if part not in self.bookmarks:
            self.bookmarks[part] = Bookmark()
        return self.bookmarks[part]

    def clone(self) -> Self:
        """Gives a place that can move on while this one stays."""
        return self.model_validate(self.model_dump())


class Loading(BaseModel):
    """How TorchTitan's loader was first built for a part. Its saved states fit no other."""

    tokens: int
    context: int | None = None
    """The longest sequence, where the loader's states depend on it."""
    outline: str = ""
    """The steps of a recipe's pipeline."""
    by_rows: bool = False
    """Whether the streams take rows in turn, and not whole files."""
    pads: bool = False
    """Whether padding fills the last batch of each stream's first epoch, which TorchTitan would drop."""
    divisible: bool = False
    """Whether readers that come to share a stream can be dealt its rows, in place of its batches."""
    hashed_with: Literal["state", "index", "stream"] = "stream"
    """What goes into a batch's hash beside its tokens. Format 1 knew only the first two."""


class Part(BaseModel):
    source: int
    files: Files
    joined: float = 0.0
    """How many epochs of its source had been read by then."""
    loading: Loading | None = None
    processed: str = ""
    """Marks of the tokens that a recipe's processor makes of a few documents."""
    tokens: int = 0
    dropped: int = 0
    """`tokens` and `dropped` are the sums of the bookmarks' counts, up to the last change of the data."""

    @property
    def documents(self) -> int:
        return sum(file.documents for file in self.files)

    def on_source_scale(self, epochs: float, mark: Bookmark | None = None) -> float:
        """Converts its own epochs to its source's, so that its first one ends with the epoch in which it joined."""
        joined = self.joined if mark is None or mark.joined is None else mark.joined
        whole = math.floor(joined)
        return joined + epochs * (whole + 1 - joined) if epochs < 1 else whole + epochs


class Order(BaseModel):
    """The readers that share one order of the data."""

    readers: int
    places: dict[int, Place] = {}
    deals: dict[int, Deal] = {}
    """The deal of each part that a loader reads, by part. The cursors that have moved since are in the places."""
    earlier_batches: int = 0
    """The batches that were read before `Positions.first_index` was set."""

    def place(self, reader: int) -> Place:
        return self.places.get(reader) or Place()

    def bookmarks(self, part: int) -> list[Bookmark]:
        return [self.place(reader).bookmarks.get(part) or Bookmark() for reader in range(self.readers)]

    def deal(self, part: int) -> Deal:
        return self.deals.get(part) or Deal(streams=self.readers, readers=self.readers)

    def deal_with_cursors(self, part: int) -> Deal:
        marks = enumerate(self.bookmarks(part))
        cursors = {lane(reader, stream): cursor for reader, mark in marks for stream, cursor in mark.cursors.items()}
        deal = self.deal(part)
        return deal.model_copy(update={"cursors": deal.cursors | cursors})

    def advance(self, places: dict[int, Place]) -> None:
        self.places |= {reader: new for reader, new in places.items() if new.batches > self.place(reader).batches}

    def unread(self, part: int, documents: int) -> list[Range]:
        """Gives all that is left of the epochs that any reader has begun."""
        marks = self.bookmarks(part)
        epochs = max(mark.epochs_dealt for mark in marks)
        ranges = [each for mark in marks for each in mark.ranges]
        for reader, mark in enumerate(marks):
            ranges += [Range(e, *slice_of(documents, reader, self.readers)) for e in range(mark.epochs_dealt, epochs)]
        return _joined(sorted(each._replace(begun=False) for each in ranges if each.at < each.stop))

    def epochs(self, part: int, documents: int) -> float:
        """Gives how often the part has been read, on average over its documents."""
        dealt = max(mark.epochs_dealt for mark in self.bookmarks(part))
        return dealt - sum(each.stop - each.at for each in self.unread(part, documents)) / documents

    def progress(self, number: int, part: Part) -> list[float]:
        """Gives how far each reader has come in a part, in epochs of its source."""
        deal, documents, found = self.deal_with_cursors(number), part.documents, []
        for reader, mark in enumerate(self.bookmarks(number)):
            start, stop = slice_of(documents, reader, self.readers)
            if part.loading:
                epochs = min(deal.cursor(reader, stream).epochs for stream in deal.streams_of(reader))
            else:
                epochs = mark.epochs(stop - start) if start < stop else math.inf
            found.append(part.on_source_scale(epochs, mark))
        return found

    def never_read(self, number: int, part: Part) -> int:
        """Counts the part's documents that are left of its first epoch."""
        if part.loading:
            deal = self.deal_with_cursors(number)
            left = [max(1 - deal.epochs(stream), 0) for stream in range(deal.streams)]
            return round(part.documents * sum(left) / len(left))
        if not any(mark.epochs_dealt for mark in self.bookmarks(number)):
            return part.documents
        return sum(each.stop - each.at for each in self.unread(number, part.documents) if not each.epoch)

    def dealt_to(self, readers: int, parts: Sequence[Part]) -> Self:
        """Gives the same unread data, shared evenly among that many readers."""
        places, deals = {reader: Place() for reader in range(readers)}, {}
        for number, part in enumerate(parts):
            marks = self.bookmarks(number)
            if part.loading:
                deals[number] = self.deal_with_cursors(number).resized(readers, divisible=part.loading.divisible)
                for turn, rest in enumerate(rest for mark in marks for rest in mark.rests):
                    places[turn % readers].bookmark(number).rests.append(rest)
                continue
            epochs = max(mark.epochs_dealt for mark in marks)
            for reader, ranges in enumerate(_shared_out(self.unread(number, part.documents), readers)):
                places[reader].bookmarks[number] = Bookmark(ranges=ranges, epochs_dealt=epochs)
        batches = self.earlier_batches + sum(place.batches for place in self.places.values())
        return type(self)(readers=readers, places=places, deals=deals, earlier_batches=batches)


class Positions(BaseModel):
    identity: dict[str, Any]
    """The settings under which alone these positions mean anything."""
    weights: list[float] = [1.0]
    names: list[str] = [""]
    """The name of each source. Like `weights`, it is indexed by source."""
    parts: list[Part] = []
    orders: dict[int, Order] = {}
    """The orders of the data, by number.

    A group of known size shares order 0. In any other, each replica has an order of its own.
    """
    sizeless: bool = False
    """Whether the group's size is not known.

    The orders do not show that while replica 0 is alone, nor does format 1.
    """
    packs: bool = True
    """Whether this plugin packs the microbatches. False while they are simply those of one part's loader."""
    tokens: int = 0
    """The tokens in a microbatch, at the last launch."""
    restarts: int = 0
    """Times that the user consented to start the data again."""
    first_index: int = 0
    """Each reader numbers its microbatches from here. A new deal raises it above every number that was used."""
    undivided: bool = False
    """Whether a recipe's mix is read as one source, as format 1 had it."""
    change: str = ""
    """A hash chained over the changes of the data."""

    @classmethod
    def of_format_1(cls, state: dict[str, Any], part: Part) -> Self:
        """Reads the positions of checkpoint format 1, which all belong to one part that a loader reads."""
        orders = {}
        for number, stored in state["deals"].items():
            deal = Deal.model_validate(stored)
            order = orders[int(number)] = Order(
                readers=deal.readers, deals={0: deal.model_copy(update={"cursors": {}})}
            )
            order.earlier_batches = sum(deal.batches_read(stream) for stream in range(deal.streams))
            for key, cursor in deal.cursors.items():
                reader, stream = map(int, key.split("/"))
                order.places.setdefault(reader, Place()).bookmark(0).cursors[stream] = cursor
        assert part.loading
        return cls(
            identity=state["identity"],
            parts=[part],
            orders=orders,
            packs=False,
            tokens=part.loading.tokens,
            restarts=state["restarts"],
        )

    @property
    def batches(self) -> int:
        orders = self.orders.values()
        return sum(order.earlier_batches + sum(place.batches for place in order.places.values()) for order in orders)

    @property
    def unused_index(self) -> int:
        if self.packs:
            made = [place.batches for order in self.orders.values() for place in order.places.values()]
            return self.first_index + max(made, default=0)
        deals = [order.deal_with_cursors(0) for order in self.orders.values()]
        return max((deal.furthest(stream) for deal in deals for stream in range(deal.streams)), default=0)

    def packs_for(self, readers: int) -> bool:
        """Says what `packs` has to be after a deal to that many readers. A block of rows is no microbatch."""
        divisible = [number for number, part in enumerate(self.parts) if part.loading and part.loading.divisible]
        orders = [order for order in self.orders.values() if order.readers != readers]
        return self.packs or any(order.deal(part).is_shared_by(readers) for order in orders for part in divisible)

    def epochs(self, part: int) -> float:
        """Gives how often a part has been read. Of a stream, only whole epochs are known."""
        found = []
        for order in self.orders.values():
            if self.parts[part].loading:
                deal = order.deal_with_cursors(part)
                found += [deal.epochs(stream) for stream in range(deal.streams)]
            else:
                found.append(order.epochs(part, self.parts[part].documents))
        return sum(found) / len(found) if found else 0.0


def slice_of(documents: int, reader: int, readers: int) -> tuple[int, int]:
    """Gives a reader's part of an epoch, as TorchTitan cuts it."""
    size, extra = divmod(documents, readers)
    start = reader * size + min(reader, extra)
    return start, start + size + (reader < extra)


def extend_spans(spans: list[Span], more: Iterable[Span]) -> None:
    """Appends `more` to `spans`, joining each to the span of its part that ends where it begins."""
    for span in more:
        last = next((at for at in reversed(range(len(spans))) if spans[at].part == span.part), None)
        if last is not None and (spans[last].sequence, spans[last].end, spans[last].end_token) == span[1:4]:
            spans[last] = spans[last]._replace(end=span.end, end_token=span.end_token)
        else:
            spans.append(span)


def merged(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Joins the positions of a replica's ranks, each of which follows only the readers of its own data rank."""
    positions = Positions.model_validate(states[0])
    for state in states[1:]:
        for number, stored in state["orders"].items():
            order = Order.model_validate(stored)
            positions.orders.setdefault(int(number), order).advance(order.places)
    return positions.model_dump(mode="json")


def _joined(ranges: list[Range]) -> list[Range]:
    joined: list[Range] = []
    for each in ranges:
        if joined and (joined[-1].epoch, joined[-1].stop, 0) == (each.epoch, each.at, each.token):
            joined[-1] = joined[-1]._replace(stop=each.stop)
        else:
            joined.append(each)
    return joined


def _shared_out(ranges: list[Range], readers: int) -> list[list[Range]]:
    """Cuts each epoch's ranges into equal shares. The odd documents go to the readers in turn."""
    shares: list[list[Range]] = [[] for _ in range(readers)]
    first = 0
    for _, group in itertools.groupby(ranges, key=lambda each: each.epoch):
        left = list(group)[::-1]
        documents = sum(each.stop - each.at for each in left)
        for turn in range(min(readers, documents)):
            start, stop = slice_of(documents, turn, readers)
            shares[(first + turn) % readers] += _cut(left, stop - start)
        first += documents
    return shares


def _cut(stack: list[Range], documents: int) -> Iterator[Range]:
    while documents:
        each = stack.pop()
        if (end := each.at + documents) < each.stop:
            stack.append(Range(each.epoch, end, each.stop))
            each = each._replace(stop=end)
        documents -= each.stop - each.at
        yield each
