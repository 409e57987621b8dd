"""The parts of a throwaway step, which a replica takes before it first asks the lighthouse.

A process's first step compiles, connects its ranks and works out shardings. Every member would wait for that.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.config import environment
from titan_elastic.config.resolve import group_size
from titan_elastic.job.process import Process
from titan_elastic.runtime.state import gradients_of
from titan_elastic.titan import ON_CPU, upstream

_FEW_TOKENS = 16


def is_worthwhile(process: Process) -> bool:
    """Says whether other replicas could be training while this one starts. Only rank 0 knows."""
    ft, size = process.settings.fault_tolerance, group_size(process.settings)
    if not (process.lighthouse and ft.warm_up) or environment.starts_cold():
        return False
    if ft.min_replica_size < size or ft.replica_id >= size or ft.spare or ft.max_replica_size:
        return True
    trained = {entry.replica for entry in (process.roster.others() if process.roster else ()) if entry.step}
    return len(trained - {ft.replica_id}) >= ft.min_replica_size  # A spare, or a job that has grown.


def tokens_needed(engine: Any) -> int | None:
    """Gives the size of a throwaway batch, or None where it must be the real one's.

    Compiled code, a pipeline's buffers and the shardings of activations depend on that size. A CPU with none does not.
    """
    context = engine.parallelism_context
    if not ON_CPU or engine.config.model.local_compile_regions or context.pp_enabled or context.tp_enabled:
        return None
    return math.lcm(_FEW_TOKENS, getattr(engine.config.loss, "num_chunks", 1))


def prepare_for_forks() -> None:
    """Does, in a supervisor, the part of a first compilation that needs neither the device nor the model.

    The compiler names its caches by hashes of torch's sources and of Triton's library. A process takes each once.
    """
    if not ON_CPU:
        with contextlib.suppress(Exception):  # A trainer that compiles meets the error again, and reports it.
            from torch._inductor import codecache

            codecache.torch_key()
            codecache.triton_key()


@contextlib.contextmanager
def buffers_put_back(model_parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Undoes what the block does to the model's buffers, in place. Their copies wait in host memory."""

    def buffers() -> dict[tuple[int, str], torch.Tensor]:
        named = ((number, *each) for number, part in enumerate(model_parts) for each in part.named_buffers())
        return {(number, name): get_local_tensor(buffer).detach() for number, name, buffer in named}

    kept = {key: buffer.to("cpu", copy=True) for key, buffer in buffers().items()}
    yield
    for key, buffer in buffers().items():
        if key in kept and kept[key].shape == buffer.shape:  # Else it is a cache that the passes have filled.
            buffer.copy_(kept[key])


@torch.no_grad()
def rehearse_update(optim: Any, loss: torch.Tensor) -> None:
    """Runs what surrounds the optimizers' step, on gradients of zero. A collective of all ranks.

    The optimizers themselves have taken a step already, at a rate of 0, when TorchTitan built their state. Another
    would count, and so would the hooks on them, which change weights.
    """
    torch._foreach_zero_(gradients_of(optim.parameters))  # TorchTitan ends a process whose numbers are not finite.
    upstream.update_without_step(optim, torch.zeros_like(loss))
    trained = [parameter for parameter in optim.parameters if parameter.grad is not None]
    if optim.ema is not None and all(_placements(each) == _placements(each.grad) for each in trained):
        torch._foreach_lerp_([each.grad for each in trained], trained, 0.5)  # The gradients stand in for the averages.


def _placements(tensor: torch.Tensor) -> object:
    return getattr(tensor, "placements", None)
