"""Replaces the parts of a TorchTitan model that need a GPU."""

import itertools
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.models.common.attention import VarlenInnerAttention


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
        **_: Any,
    ) -> torch.Tensor:
        lengths = [end - start for start, end in itertools.pairwise(attention_metadata.cu_seq_q.tolist())]
        documents = zip(*(x.transpose(0, 1)[None].split(lengths, dim=2) for x in (q_THK, k_THK, v_THV)), strict=True)
        attended = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa)
            for q, k, v in documents
        ]
        return torch.cat(attended, dim=2)[0].transpose(0, 1)


def adapt_config(config: Any) -> None:
    """In place, on a `Trainer.Config`."""
    config.model.local_compile_regions = []
    config.activation_remat = None
    for _, attention, parent, name in list(config.model.traverse(VarlenInnerAttention.Config)):
        values = {field.name: getattr(attention, field.name) for field in fields(attention) if field.init}
        setattr(parent, name, DocumentAttention.Config(**values))


def adapt_model(model_parts: list[torch.nn.Module]) -> None:
    for module in itertools.chain.from_iterable(part.modules() for part in model_parts):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM.
