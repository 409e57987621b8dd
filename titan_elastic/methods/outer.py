"""The outer gradient and the outer step of DiLoCo and LocalSGD, on this rank's shards.

Their state lies in host memory, and passes through the device a bucket at a time.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from titan_elastic.config.schema import FaultTolerance
from titan_elastic.methods.flat import Flat, Piece, divide_
from titan_elastic.runtime.devices import Event
from titan_elastic.runtime.host_memory import fetch, put

Tensors = Mapping[str, torch.Tensor]


class Gradient(NamedTuple):
    values: Flat
    squares: float
    """The sum of the values' squares."""


class Mean(NamedTuple):
    """The mean of the members' outer gradients. The outer step does the division."""

    total: Flat
    members: int = 1
    error: Flat | None = None
    """What quantising left out, for this replica to send next time."""


class OuterOptimizer:
    """Applies SGD to the shared weights.

    Those with no momentum, which are buffers and all of LocalSGD's, are averaged. Each method works on the thread's
    current stream, and waits for that once, at its end.
    """

    def __init__(
        self, settings: FaultTolerance, shared: Tensors, momentum: Tensors, errors: Tensors, device: torch.device
    ) -> None:
        self._settings = settings
        self._shared, self._momentum, self._errors = (
            {name: tensor.view(-1) for name, tensor in tensors.items()} for tensors in (shared, momentum, errors)
        )
        self._device = device

    @torch.no_grad()
    def gradient(self, names: Sequence[str], own: Tensors) -> Gradient:
        device, sizes = self._device, self.sizes(names)
        flat, own, norms = Flat(sum(sizes.values()), device), _flattened(names, own), []
        for block, pieces in zip(flat.blocks, flat.pieces(sizes), strict=True):
            values = block if device.type == "cpu" else torch.empty(len(block), dtype=block.dtype, device=device)
            for name, where, in_block in pieces:
                part = values[in_block].copy_(fetch(self._shared[name][where], device))
                part.sub_(fetch(own[name][where], device))
                if name in self._errors:
                    part.add_(fetch(self._errors[name][where], device))
            norms.append(values.norm())
            put(block, values)
        # Reading the norms waits for the stream, and so for the blocks too.
        return Gradient(flat, sum(norm**2 for norm in torch.stack(norms).tolist()) if norms else 0.0)

    @torch.no_grad()
    def step(self, names: Sequence[str], mean: Mean, own: Tensors, alpha: float) -> None:
        """Applies the mean to the shared weights, and moves this replica's own towards them. The mean is used up."""
        device, flattened = self._device, _flattened(names, own)
        for number, pieces in enumerate(mean.total.pieces(self.sizes(names))):
            updates = self._divided(mean, number)
            error = fetch(mean.error.blocks[number], device) if mean.error else None
            for piece in pieces:
                shared, weights = self._descend(piece, updates[piece.in_block]), flattened[piece.name][piece.in_tensor]
                # Only this may round differently on another device, and no other member holds these weights.
                put(weights, shared.lerp(fetch(weights, device), alpha) if alpha else shared)
                if piece.name in self._errors:
                    self._keep_error(piece, error)
        Event(device).synchronize()
        for name in names:
            if not own[name].is_contiguous():
                own[name].copy_(flattened[name].view(own[name].shape))

    @torch.no_grad()
    def step_shared(self, names: Sequence[str], mean: Mean) -> None:
        """Does to the shared weights and the momentum what `step` does, and leaves this replica's own state alone."""
        for number, pieces in enumerate(mean.total.pieces(self.sizes(names))):
            updates = self._divided(mean, number)
            for piece in pieces:
                self._descend(piece, updates[piece.in_block])
        Event(self._device).synchronize()

    def sizes(self, names: Sequence[str]) -> dict[str, int]:
        return {name: len(self._shared[name]) for name in names}

    def _divided(self, mean: Mean, block: int) -> torch.Tensor:
        updates = fetch(mean.total.blocks[block], self._device)
        return divide_(updates, mean.members) if mean.members > 1 else updates

    def _descend(self, piece: Piece, update: torch.Tensor) -> torch.Tensor:
        """Updates a piece of the shared weights, and gives it, on the device.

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
        stored = self._shared[name][where]
        shared = fetch(stored, self._device).sub_(update)
        put(stored, shared)
        return shared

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
