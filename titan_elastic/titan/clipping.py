"""Clips gradients by a norm that has the same bits in every replica.

TorchTitan adds up the ranks' parts of the norm with all-reduces. NCCL chooses their order by the host's topology, so
replicas on unlike hosts could differ in the last bit, take different steps, and be healed again and again.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torchtitan.components.optim import GradientClipper
from torchtitan.distributed.utils import get_local_tensor


class RankOrderClipper(GradientClipper):
    """Gathers the ranks' sums of squares, and adds them in an order that depends only on the ranks' numbers."""

    @dataclass(kw_only=True, slots=True)
    class Config(GradientClipper.Config):
        pass

    @torch.no_grad()
    def clip_grad_norm_(
        self, parameters: list[torch.nn.Parameter], max_norm: float, *, parallelism_context: Any
    ) -> torch.Tensor:
        """Gives the L2 norm before clipping. A collective of all ranks, which does not wait for the device."""
        ranks = dist.get_world_size()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if ranks == 1 and len({gradient.dtype for gradient in gradients}) == 1:
            # The same bits as TorchTitan's. Working out DTensors' shardings would take most of a small model's warm-up.
            norm = torch.nn.utils.get_total_norm([get_local_tensor(each) for each in gradients], foreach=True)
            return _clip(gradients, norm, max_norm)
        if ranks <= 2:  # Two numbers have the same sum in either order, so TorchTitan's own bits serve.
            return super().clip_grad_norm_(parameters, max_norm, parallelism_context=parallelism_context)  # type: ignore[no-any-return]
        device = get_local_tensor(parameters[0]).device
        own = _sum_of_squares(gradients, ranks // parallelism_context.pp, device)
        dist.all_gather_single(sums := own.new_empty(ranks), own)  # type: ignore[attr-defined,unused-ignore]
        return _clip(gradients, _sum_in_order(sums).sqrt().float().squeeze(0), max_norm)


def _clip(gradients: list[torch.Tensor], norm: torch.Tensor, max_norm: float) -> torch.Tensor:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    by_type = defaultdict(list)
    for gradient in gradients:
        by_type[gradient.dtype].append(get_local_tensor(gradient))
    for dtype, shards in by_type.items():
        torch._foreach_mul_(shards, factor.to(dtype))
    return norm


def _sum_of_squares(gradients: list[torch.Tensor], ranks_of_stage: int, device: torch.device) -> torch.Tensor:
    """Gives this rank's part of the squared norm. Ranks that hold the same shard each count a share of it."""
    groups = defaultdict(list)
    for gradient in gradients:
        shard, shards = _shard_of(gradient)
        groups[shards / ranks_of_stage, shard.dtype].append(shard)
    squares = [
        torch.stack(torch._foreach_norm(shards, 2, dtype=torch.float32)).double().square() * share
        for (share, _), shards in groups.items()
    ]
    return _sum_in_order(torch.cat([*squares, torch.zeros(1, dtype=torch.float64, device=device)]))


def _shard_of(gradient: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Gives this rank's shard of a gradient, and the number of different shards."""
    if not isinstance(gradient, DTensor):
        return gradient, 1
    placements = [Replicate() if placement.is_partial() else placement for placement in gradient.placements]
    if tuple(placements) != gradient.placements:
        gradient = gradient.redistribute(placements=placements)
    sizes = (gradient.device_mesh.size(axis) for axis, each in enumerate(placements) if not each.is_replicate())
    return get_local_tensor(gradient), math.prod(sizes)


def _sum_in_order(values: torch.Tensor) -> torch.Tensor:
    """Adds neighbours, then neighbouring pairs, and so on. `torch.sum` would choose an order to suit the device."""
    values = torch.nn.functional.pad(values, (0, (1 << (len(values) - 1).bit_length()) - len(values)))
    while len(values) > 1:
        values = values[::2] + values[1::2]
    return values
