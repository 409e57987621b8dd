"""Measures a replica's loss and gradient norm, for the guards: one device synchronisation, and one small collective."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.protocol.guards import Measure, Origin
from titan_elastic.runtime.ranks import Ranks


def _copies(gradient: torch.Tensor) -> int:
    """Counts the ranks that hold the same part of a gradient."""
    if not isinstance(gradient, DTensor):
        return 1
    return math.prod(gradient.device_mesh.size(axis) for axis, p in enumerate(gradient.placements) if p.is_replicate())


def _worst(value: float) -> float:
    return value if math.isfinite(value) else math.inf


class Measured(NamedTuple):
    measure: Measure
    loss_part: float
    """This rank's part of the loss."""
    max_loss: float
    """The highest finite mean loss of a rank, among those with a counted label."""
    others: list[list[Any]]
    """The values of the other tensors that were read."""


def _read(tensors: Sequence[torch.Tensor], device: torch.device) -> list[Any]:
    """Gives each tensor's `tolist()`, with one copy to the host for all."""
    flat = torch.cat([tensor.flatten().to(device, torch.float64) for tensor in tensors if tensor.numel()]).cpu()
    parts = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
    return [part.view(tensor.shape).to(tensor.dtype).tolist() for part, tensor in parts]


class Measurer:
    def __init__(self, engine: Any, ranks: Ranks, replica: int) -> None:
        self._engine = engine
        self._ranks = ranks
        self._replica = replica
        self._shares, self._used = torch.empty(0), list[bool]()
        """How much of each gradient's norm this rank counts, while the same parameters have one."""
        # Under TP several ranks hold the same part of the loss, and under PP most hold none.
        self._loss_weight = 1 / engine.parallelism_context.tp if engine.pp_has_last_stage else 0.0

    @torch.no_grad()
    def measure(self, loss: torch.Tensor, tokens: torch.Tensor, me: Origin, others: Sequence[torch.Tensor]) -> Measured:
        """Measures the passes that just ran, and reads `others` too. Every rank must call it.

        `tokens` are the replica's counted labels.
        """
        gradients = [p.grad for p in self._engine.optim.parameters if p.grad is not None]
        if (used := [p.grad is not None for p in self._engine.optim.parameters]) != self._used:
            self._used = used
            self._shares = torch.tensor([1 / _copies(g) for g in gradients], dtype=torch.float64, device=loss.device)
        norms = torch._foreach_norm([get_local_tensor(gradient) for gradient in gradients], 2, dtype=torch.float32)
        squares = (torch.stack(norms).to(loss.device).double().square() * self._shares).sum()
        numbers = [loss.double().sum(), squares, tokens.flatten()[0], *others]
        part, own_squares, count, *values = _read(numbers, loss.device)
        own = self._engine.own_labels
        mean = part * count / own if own and self._loss_weight and math.isfinite(part) else 0.0
        ranks = self._ranks.gather((part * self._loss_weight if self._loss_weight else 0.0, own_squares, me, mean))
        measure = Measure(
            replica=self._replica,
            loss=sum(rank[0] for rank in ranks),
            grad_norm=math.sqrt(sum(rank[1] for rank in ranks)),
            loss_origin=max(ranks, key=lambda rank: _worst(rank[0]))[2],
            grad_origin=max(ranks, key=lambda rank: _worst(rank[1]))[2],
            tokens=int(count),
        )
        return Measured(measure, part, max(rank[3] for rank in ranks), values)
