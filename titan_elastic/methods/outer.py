"""The outer gradient and the outer step of DiLoCo and LocalSGD, on this rank's shards.

Their state lies in host memory, and passes through the device a bucket at a time.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from titan_elastic.config.schema import FaultTolerance
from titan_elastic.methods.codec import Codec
from titan_elastic.methods.flat import Flat, Piece, divide_, with_gaps
from titan_elastic.methods.packed import Bucket, Packed, PackedMean, buckets_of, room_for_packed
from titan_elastic.methods.quantized import BLOCK
from titan_elastic.runtime.devices import Event
from titan_elastic.runtime.host_memory import fetch, put

Tensors = Mapping[str, torch.Tensor]


class Sharding(NamedTuple):
    """How a weight is spread over the replica's ranks."""

    kind: str
    longest: int
    """The values in the largest of its shards."""


class Gradient(NamedTuple):
    values: Flat | Packed
    size: int
    squares: float
    """The sum of the squares of the whole outer gradient, before any weight."""
    unsent_squares: float = 0.0
    """And of what packing left out."""


class Mean(NamedTuple):
    """The mean of the members' outer gradients. The outer step does the division."""

    total: Flat
    weight: float = 1
    """Of all members together."""
    error: Flat | None = None
    """What quantising left out, for this replica to send next time."""


class OuterOptimizer:
    """Applies SGD to the shared weights.

    Those with no momentum, which are buffers and all of LocalSGD's, are averaged. Each method works on the thread's
    current stream, and waits for that once, at its end.
    """

    def __init__(
        self,
        settings: FaultTolerance,
        shared: Tensors,
        momentum: Tensors,
        errors: Tensors,
        shardings: Mapping[str, Sharding],
        buffers: Collection[str],
        device: torch.device,
    ) -> None:
        """`shardings` is needed where the replica has several ranks.

        Ranks that hold the same weight must round it alike, so it shares no scale with one that they hold different
        parts of. In 8 bits it must also lie at the same place, which decides the member that keeps its error. In a
        packed gradient a buffer shares no scale at all: it may be constant, and the levels have no zero.
        """
        self._shardings = {name: each.kind for name, each in shardings.items()}
        sent = {name for name, tensor in shared.items() if tensor.is_floating_point()}
        is_mixed = len({each.kind for name, each in shardings.items() if name in sent}) > 1
        self._room = {name: each.longest for name, each in shardings.items()} if is_mixed else None
        self._kinds = self._shardings | {name: name for name in buffers}
        self._settings = settings
        self._shared, self._momentum, self._errors = (
            {name: tensor.view(-1) for name, tensor in tensors.items()} for tensors in (shared, momentum, errors)
        )
        self._device = device
        self._codec = Codec.of(settings)

    @torch.no_grad()
    def gradient(self, names: Sequence[str], own: Tensors, weight: float) -> Gradient:
        """Gives this replica's term of the members' sum. The error of quantising is one of that sum too."""
        device, sizes = self._device, self.sizes(names)
        flat, own, norms = Flat(sum(sizes.values()), device), _flattened(names, own), []
        for block, pieces in zip(flat.blocks, flat.pieces(sizes), strict=True):
            values = block if device.type == "cpu" else torch.empty(len(block), dtype=block.dtype, device=device)
            if len(sizes) > len(names):  # It has gaps.
                values.zero_()
            self._fill_with_differences(values, pieces, own)
            if weight != 1:  # Against a small weight, the error would make the gradient seem far too long.
                norms.append(values.norm())
                values.mul_(weight)
            for name, where, in_block in pieces:
                if name in self._errors:
                    values[in_block].add_(fetch(self._errors[name][where], device))
            if weight == 1:
                norms.append(values.norm())
            put(block, values)
        # Reading the norms waits for the stream, and so for the blocks too.
        return Gradient(flat, sum(self._lengths(names).values()), _sum_of_squares(norms))

    @torch.no_grad()
    def packed_gradient(self, names: Sequence[str], own: Tensors) -> Gradient:
        device, sizes, own = self._device, self._lengths(names), _flattened(names, own)
        packed, norms, unsent = room_for_packed(self.packed_shape(names), device), [], []
        for bucket in self._buckets(names):
            chunks = bucket.zeros(device)
            self._fill_with_differences(chunks.view(-1), bucket.pieces, own)
            rows = self._codec.pack(chunks)
            put(packed.rows[bucket.chunks], rows)
            norms.append(chunks.norm())
            rest = self._codec.add_to(chunks, rows, -1.0).view(-1)
            for gap in bucket.gaps:
                rest[gap].zero_()
            unsent.append(rest.norm())
        return Gradient(packed, sum(sizes.values()), _sum_of_squares(norms), _sum_of_squares(unsent))

    @torch.no_grad()
    def step(self, names: Sequence[str], mean: Mean | PackedMean, own: Tensors, alpha: float) -> None:
        """Applies the mean to the shared weights, and moves this replica's own towards them. The mean is used up."""
        flattened = _flattened(names, own)
        if isinstance(mean, PackedMean):
            self._step_and_keep_the_rest(names, mean, flattened, alpha)
        else:
            self._step_and_keep_the_error(names, mean, flattened, alpha)
        Event(self._device).synchronize()
        for name in names:
            if not own[name].is_contiguous():
                own[name].copy_(flattened[name].view(own[name].shape))

    @torch.no_grad()
    def step_shared(self, names: Sequence[str], mean: Mean | PackedMean) -> None:
        """Does to the shared weights and the momentum what `step` does, and leaves this replica's own state alone."""
        if isinstance(mean, PackedMean):
            parts = ((bucket.pieces, self._unpacked(mean, bucket)) for bucket in self._buckets(names))
        else:
            sizes = self.sizes(names)
            parts = ((pieces, self._divided(mean, number)) for number, pieces in enumerate(mean.total.pieces(sizes)))
        for pieces, updates in parts:
            for piece in pieces:
                self._descend(piece, self._fetch_shared(piece), updates[piece.in_block])
        Event(self._device).synchronize()

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        """Gives what a dense outer gradient has, in its order."""
        lengths = self._lengths(names)
        return with_gaps(lengths, self._shardings, BLOCK, self._room) if self._settings.should_quantize else lengths

    def packed_shape(self, names: Sequence[str]) -> tuple[int, int]:
        return max((bucket.chunks.stop for bucket in self._buckets(names)), default=0), self._codec.row_bytes

    def _buckets(self, names: Sequence[str]) -> list[Bucket]:
        return buckets_of(self._lengths(names), self._kinds)

    def _lengths(self, names: Sequence[str]) -> dict[str, int]:
        return {name: len(self._shared[name]) for name in names}

    def _fill_with_differences(self, values: torch.Tensor, pieces: Sequence[Piece], own: Tensors) -> None:
        """Writes the shared weights less this replica's own into the pieces' places."""
        for piece in pieces:
            part = values[piece.in_block].copy_(self._fetch_shared(piece))
            part.sub_(fetch(own[piece.name][piece.in_tensor], self._device))

    def _step_and_keep_the_error(self, names: Sequence[str], mean: Mean, own: Tensors, alpha: float) -> None:
        device = self._device
        for number, pieces in enumerate(mean.total.pieces(self.sizes(names))):
            updates = self._divided(mean, number)
            error = fetch(mean.error.blocks[number], device) if mean.error else None
            for piece in pieces:
                shared, weights = self._fetch_shared(piece), own[piece.name][piece.in_tensor]
                self._descend(piece, shared, updates[piece.in_block])
                # Only this may round differently on another device, and no other member holds these weights.
                put(weights, shared.lerp(fetch(weights, device), alpha) if alpha else shared)
                if piece.name in self._errors:
                    self._keep_error(piece, error)

    def _step_and_keep_the_rest(self, names: Sequence[str], mean: PackedMean, own: Tensors, alpha: float) -> None:
        """Treats what this replica has sent as a dense step would. The rest stays in its own weights.

        The inner steps of a delay are a part of that rest.
        """
        assert mean.own
        device = self._device
        for bucket in self._buckets(names):
            updates = self._unpacked(mean, bucket)
            sent = self._codec.add_to(bucket.zeros(device), fetch(mean.own.rows[bucket.chunks], device)).view(-1)
            for piece in bucket.pieces:
                shared, weights = self._fetch_shared(piece), own[piece.name][piece.in_tensor]
                as_sent = shared - sent[piece.in_block]
                self._descend(piece, shared, updates[piece.in_block])
                synced = shared.to(as_sent.dtype).lerp(as_sent, alpha) if alpha else shared
                put(weights, (fetch(weights, device) - as_sent).add_(synced).to(weights.dtype))

    def _divided(self, mean: Mean, block: int) -> torch.Tensor:
        updates = fetch(mean.total.blocks[block], self._device)
        return divide_(updates, mean.weight) if mean.weight != 1 else updates

    def _unpacked(self, mean: PackedMean, bucket: Bucket) -> torch.Tensor:
        total = bucket.zeros(self._device)
        for rows, weight in zip(mean.rows, mean.weights, strict=True):
            if weight:
                self._codec.add_to(total, fetch(rows[bucket.chunks], self._device), weight)
        return divide_(total, math.fsum(mean.weights)).view(-1)

    def _fetch_shared(self, piece: Piece) -> torch.Tensor:
        return fetch(self._shared[piece.name][piece.in_tensor], self._device)

    def _descend(self, piece: Piece, shared: torch.Tensor, update: torch.Tensor) -> None:
        """Updates a piece of the shared weights, both on the device and where it is stored.

        Products and sums are taken apart: fused, they round differently from one processor to another.
        """
        settings, (name, where, _) = self._settings, piece
        if name in self._momentum:
            stored = self._momentum[name][where]
            momentum = fetch(stored, self._device).mul_(settings.outer_momentum).add_(update)
            put(stored, momentum)
            if settings.outer_nesterov:
                update = update.add_(momentum * settings.outer_momentum).mul_(settings.outer_lr)
            else:
                update = momentum * settings.outer_lr
        put(self._shared[name][where], shared.sub_(update))

    def _keep_error(self, piece: Piece, error: torch.Tensor | None) -> None:
        stored = self._errors[piece.name][piece.in_tensor]
        if error is not None:
            put(stored, error[piece.in_block])
        elif self._device.type == "cpu":
            stored.zero_()
        else:
            put(stored, torch.zeros(len(stored), dtype=stored.dtype, device=self._device))


def _flattened(names: Sequence[str], tensors: Tensors) -> dict[str, torch.Tensor]:
    """Gives views of the contiguous tensors, and copies of the others."""
    return {name: tensors[name].contiguous().view(-1) for name in names}


def _sum_of_squares(norms: list[torch.Tensor]) -> float:
    return sum(norm**2 for norm in torch.stack(norms).tolist()) if norms else 0.0
