"""Makes one reader's microbatches: by packing its sources' documents, or as TorchTitan's loader hands them over."""

import dataclasses
import json
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torchtitan.components.data.types import DatasetBuildContext, DatasetIterationPolicy

from titan_elastic.protocol.data_changes import locate
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.positions import Order, Place, Positions, Span
from titan_elastic.runtime.state import xxh3_of
from titan_elastic.titan.data.blocks import CutLane
from titan_elastic.titan.data.lanes import Lane
from titan_elastic.titan.data.outages import NoBatch, bad_data
from titan_elastic.titan.data.packing import Packer, Shape, Stock
from titan_elastic.titan.data.sources import Corpus
from titan_elastic.titan.data.supplies import IndexedSupply, LoaderSupply, Supply


class Microbatch(NamedTuple):
    batch: Any
    read: list[int]
    """The microbatch's stream, its index there, its epoch, and its reader."""
    spans: list[Span]
    hash: str
    after: Place


def batch_hash(batch: Any, place: Any = None) -> str:
    """Hashes a batch.

    With the loader's own `place` in it, a loader that goes back repeats a hash, and repetitive text does not.
    """
    tensors = ((name, value) for name, value in batch.as_input_dict().items() if isinstance(value, torch.Tensor))
    return xxh3_of(tensors, json.dumps(place, sort_keys=True))


def build_context(loader: Any, arguments: dict[str, Any]) -> Any:
    return DatasetBuildContext(
        **arguments,
        read_options=loader.read_options,
        max_num_documents=loader.max_num_documents,
        num_mtp_layers=loader.num_mtp_layers,
    )


def whole_data(seed: int, *, shuffle: bool, repeat: bool) -> Any:
    """Gives the policy under which TorchTitan builds a data set with random access whole, for no rank in particular."""
    return DatasetIterationPolicy(
        seed=seed, shuffle=shuffle, repeat=repeat, dp_rank=0, dp_world_size=1, streaming_shuffle_buffer_size=1
    )


class Pipelines:
    """Builds TorchTitan's pipelines for the parts of the job's data, over this launch's files. Raises Misfit."""

    def __init__(self, positions: Positions, corpus: Corpus, loader: Any, arguments: dict[str, Any]) -> None:
        self.positions, self.by_documents = positions, corpus.of_recipe
        self._loader, self._arguments = loader, arguments
        offers = corpus.offers(undivided=positions.undivided)
        self.found = {part: (offers[offer], files) for part, (offer, files) in locate(positions, offers).items()}
        self.context = build_context(loader, arguments)
        self._documents: dict[int, Any] = {}

    def supply(self, number: int, order: Order, reader: int) -> Supply:
        if self.positions.parts[number].loading:
            return self.loader_supply(number, order, reader)
        if number not in self._documents:
            self._documents[number] = self._build_documents(number)
        part, loader = self.positions.parts[number], self._loader
        return IndexedSupply(
            number, part, self._documents[number], reader, order.readers, loader.read_options, repeat=loader.repeat
        )

    def loader_supply(self, number: int, order: Order, reader: int) -> LoaderSupply:
        (source, files), part, deal = self.found[number], self.positions.parts[number], order.deal(number)
        assert part.loading
        loader = replace(self._loader, dataset=source.packed_as_stored(files, part), seed=self._seed(number))
        arguments = self._arguments | {"num_tokens_per_microbatch": part.loading.tokens}
        samples = part.documents if source.counted and part.documents else None

        def lane(stream: int) -> Lane | CutLane:
            batches = Lane(loader, arguments, stream, deal.streams, samples)
            if stream not in deal.cuts:
                return batches
            return CutLane(batches, deal.cuts[stream], loader, build_context(loader, arguments), stream, deal.streams)

        return LoaderSupply(number, part, deal, reader, lane)

    def _build_documents(self, number: int) -> Any:
        source, files = self.found[number]
        policy = whole_data(self._seed(number), shuffle=self._loader.shuffle, repeat=True)
        return source.dataset(files, None).build(context=self.context, dataset_iteration_policy=policy)

    def _seed(self, number: int) -> int:
        """Gives a part's seed, which is the one that TorchTitan's mixer would give its source."""
        return int(self._loader.seed + self.positions.parts[number].source)

    def collator(self, **changes: Any) -> Any:
        return self._loader.collator.build(context=dataclasses.replace(self.context, **changes))


class PackingReader:
    def __init__(self, pipelines: Pipelines, order: Order, reader: int) -> None:
        positions, context = pipelines.positions, pipelines.context
        stocks: dict[int, Stock] = {}
        for number, (source, _) in sorted(pipelines.found.items()):
            place = positions.parts[number].source
            if weight := positions.weights[place]:
                stock = stocks.setdefault(place, Stock(source.name, weight, source.whole_documents, {}))
                stock.supplies[number] = pipelines.supply(number, order, reader)
        shape = Shape(
            tokens=context.num_tokens_per_microbatch,
            context=context.max_context_length,
            most_documents=context.max_num_documents,
        )
        documents = sum(part.documents for part in positions.parts)
        ordered = [stocks[place] for place in sorted(stocks)]
        self._packer = Packer(ordered, shape, documents, by_documents=pipelines.by_documents)
        self._collate = pipelines.collator()
        self._positions, self._reader, self._readers = positions, reader, order.readers

    def read(self, place: Place) -> Microbatch:
        """Gives the microbatch that begins at `place`. Raises NoBatch."""
        after, index = place.clone(), self._positions.first_index + place.batches
        if not (packed := self._packer.pack(after)):
            raise _no_more(self._reader, self._readers, self._packer.exhausted, began=index > 0)
        after.batches += 1
        batch = self._collate(packed.segments)
        read = [self._reader, index, packed.epoch, self._reader]
        return Microbatch(batch, read, packed.spans, batch_hash(batch, [span[:-1] for span in packed.spans]), after)

    def close(self) -> None:
        self._packer.close()


class LoaderReader:
    """Serves a job whose only part is read by a loader, while the microbatches keep their first size."""

    def __init__(self, pipelines: Pipelines, order: Order, reader: int) -> None:
        self._supply = pipelines.loader_supply(0, order, reader)
        self._loading, self._name = pipelines.positions.parts[0].loading, pipelines.found[0][0].name
        self._reader, self._deal = reader, order.deal(0)

    def read(self, place: Place) -> Microbatch:
        """Gives the microbatch that begins at `place`. Raises NoBatch."""
        after = place.clone()
        if not (loaded := self._supply.next_batch(mark := after.bookmark(0))):
            stream = self._deal.streams_of(self._reader)[0]
            raise _no_more(stream, self._deal.streams, self._name, began=self._supply.has_begun(mark))
        after.batches += 1
        mark.tokens += loaded.batch.labels.numel()
        cursor = mark.cursors[loaded.stream]
        assert self._loading
        # A streaming source describes one place in several ways, depending on where it was resumed.
        salts = {"state": cursor.state, "index": loaded.number, "stream": [loaded.stream, loaded.number]}
        read = [loaded.stream, loaded.number, int(cursor.epochs), self._reader]
        return Microbatch(loaded.batch, read, [], batch_hash(loaded.batch, salts[self._loading.hashed_with]), after)

    def close(self) -> None:
        self._supply.close()


def _no_more(stream: int, streams: int, source: str, *, began: bool) -> NoBatch:
    if not began:
        return bad_data(f"The data is too small: stream {stream} of {streams} does not fill one batch from {source}")
    message = f"Stream {stream} has no more data in {source}, and dataloader.repeat is false"
    return NoBatch(Exit(outcome="finished", reason="data_exhausted", message=message))
