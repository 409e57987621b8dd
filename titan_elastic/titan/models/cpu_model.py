"""Replaces the parts of a TorchTitan model that need a GPU."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention
from torchtitan.models.common.linear import Linear

from titan_elastic.config.errors import BadInput


class DocumentAttention(VarlenInnerAttention):
    """Causal attention inside each packed document. Sharding rules find the arguments by these names."""

    @dataclass(kw_only=True, slots=True)
    class Config(VarlenInnerAttention.Config):
        pass

    def forward(
        self,
        q_THK: torch.Tensor,
        k_THK: torch.Tensor,
        v_THV: torch.Tensor,
        *,
        attention_metadata: Any,
        scale: float | None = None,
        enable_gqa: bool = False,
        out_transform: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
        **_: Any,
    ) -> torch.Tensor:
        lengths = [end - start for start, end in itertools.pairwise(attention_metadata.cu_seq_q.tolist())]
        documents = zip(*(x.transpose(0, 1)[None].split(lengths, dim=2) for x in (q_THK, k_THK, v_THV)), strict=True)
        if out_transform or self.window_size != (-1, 0):
            parts = zip(*(self._by_hand(q, k, v, scale) for q, k, v in documents), strict=True)
            out, log_sums = (torch.cat(part, dim=2)[0].transpose(0, 1) for part in parts)
            return out_transform(out, log_sums) if out_transform else out
        attended = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa)
            for q, k, v in documents
        ]
        return torch.cat(attended, dim=2)[0].transpose(0, 1)

    def _by_hand(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Computes attention with a window, and the logarithm of each row's sum, which attention sinks need."""
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        scores = (q @ k.mT).float() * (scale or q.shape[-1] ** -0.5)
        behind, ahead = (reach if reach >= 0 else q.shape[2] for reach in self.window_size)
        visible = torch.ones(scores.shape[2:], dtype=torch.bool).tril(ahead).triu(-behind)
        scores = scores.masked_fill(~visible, -torch.inf)
        return scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)


def adapt_config(config: Any) -> None:
    """Changes a `Trainer.Config` in place, so that it runs on a CPU. Raises BadInput."""
    needs_gpu = {
        "parallelism.context_parallel_degree": config.parallelism.context_parallel_degree > 1,
        "parallelism.expert_parallel_degree": config.parallelism.expert_parallel_degree > 1,
        "profiling.enable_memory_snapshot": config.profiler.enable_memory_snapshot,
        "training.enable_cpu_offload": config.training.enable_cpu_offload,
        "This model's FlexAttention": any(config.model.traverse(FlexInnerAttention.Config)),
    }
    if what := next((what for what, needed in needs_gpu.items() if needed), None):
        raise BadInput(f"{what} needs a GPU, and this machine has none")
    config.model.local_compile_regions = []
    config.training.disable_cuda_graphs, config.training.cuda_graph_per_microbatch_group = True, False
    config.comm.trace_buf_size = 0
    for _, attention, parent, name in list(config.model.traverse(VarlenInnerAttention.Config)):
        values = {field.name: getattr(attention, field.name) for field in fields(attention) if field.init}
        setattr(parent, name, DocumentAttention.Config(**values))
    if config.training.mixed_precision_param != "float32":
        for _, linear, _, _ in config.model.traverse(Linear.Config):
            linear.inplace_wgrad_accum = False  # It needs `torch.mm(out_dtype=)`.


def adapt_model(model_parts: list[torch.nn.Module]) -> None:
    for module in itertools.chain.from_iterable(part.modules() for part in model_parts):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM.
