"""Builds the configs of one of TorchTitan's models, and of its layout, from settings."""

import importlib
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat as remat
from torchtitan.distributed import context_parallel
from torchtitan.models.common import attention, moe

from titan_elastic.config.errors import BadInput
from titan_elastic.config.models import FORMER_NAMES, RENAMED_MODULES, split_flavor
from titan_elastic.config.schema import Settings
from titan_elastic.config.titan_sections import ActivationCheckpoint
from titan_elastic.job.pretrained import pretrained_config
from titan_elastic.titan import ON_CPU
from titan_elastic.titan.models import hf_config, reshaping

_BALANCERS = {"headtail": "HeadTailCPLoadBalancer", "ptrr": "PTRRFlexAttentionCPLoadBalancer"}


def microbatch_sequences(settings: Settings) -> int:
    p = settings.parallelism
    return p.pipeline_parallel_microbatch_size if p.pipeline_parallel_degree > 1 else settings.training.local_batch_size


def build_parallelism(settings: Settings) -> Any:
    p = settings.parallelism
    same = {field.name for field in fields(ParallelismConfig)} - {"context_parallel_load_balancer"}
    stages = [[RENAMED_MODULES.get(name, name) for name in stage] for stage in p.module_fqns_per_model_part or ()]
    balancer = p.context_parallel_load_balancer if _gathers_context(settings) else None
    return ParallelismConfig(
        **p.model_dump(include=same, exclude_none=True),
        pipeline_parallel_module_fqns_per_model_part=stages or None,
        context_parallel_load_balancer=balancer and getattr(context_parallel, _BALANCERS[balancer]).Config(),
        num_pp_microbatches=settings.training.local_batch_size // microbatch_sequences(settings),
    )


def build_model(settings: Settings, parallelism: Any) -> Any:
    flavor, backend = split_flavor(settings.model.flavor)
    backend = "flex" if _gathers_context(settings) else backend
    more = {"attn_backend": backend} if backend else {}
    if config_json := pretrained_config(settings):
        model = hf_config.model_config(config_json, parallelism=parallelism, seq_len=settings.training.seq_len, **more)
    else:
        name = FORMER_NAMES.get(settings.model.name, settings.model.name)
        family = importlib.import_module(f"torchtitan.models.{name}")
        build = partial(family.build_model_config, flavor, parallelism=parallelism, seq_len=settings.training.seq_len)
        model = reshaping.reshaped(name, partial(build, **more), settings.model.shape_changes)
    if size := settings.model.vocab_size:
        embedding = getattr(model.tok_embeddings, "embedding", model.tok_embeddings)  # Some come with a norm.
        model.vocab_size = embedding.num_embeddings = model.lm_head.out_features = size
    wanted = settings.compile.components if settings.compile.enable is not False else []
    model.local_compile_regions = [r for r in model.local_compile_regions if (r if r == "loss" else "model") in wanted]
    if settings.debug.moe_force_load_balance:
        for _, router, parent, name in list(model.traverse(moe.TokenChoiceTopKRouter.Config)):
            values = {field.name: getattr(router, field.name) for field in fields(moe.TokenChoiceTopKRouter.Config)}
            setattr(parent, name, moe.RoundRobinTokenChoiceTopKRouter.Config(**values))
    return _transformed(model, settings)


@dataclass(kw_only=True, slots=True)
class EveryNthLayer(remat.FullActivationRematConfig):
    """TorchTitan 0.2's selective checkpointing by layer."""

    every: int

    def apply(self, model: Any, **options: Any) -> None:
        blocks = list(model.get_submodule("layers").named_children())[self.every - 1 :: self.every]
        chosen = torch.nn.ModuleDict({"layers": torch.nn.ModuleDict(dict(blocks))})
        remat.FullActivationRematConfig.apply(self, chosen, **options)


def build_remat(given: ActivationCheckpoint) -> Any:
    check = {"determinism_check": given.determinism_check}
    if given.mode == "none" or (given.mode is None and ON_CPU):
        return None
    if given.mode == "full":
        return remat.FullActivationRematConfig(**check)
    if given.selective_ac_option.isdecimal():
        return EveryNthLayer(every=int(given.selective_ac_option), **check)
    return remat.DefaultActivationRematConfig(**check)


def _gathers_context(settings: Settings) -> bool:
    p = settings.parallelism
    return p.context_parallel_degree > 1 and p.context_parallel_rotate_method == "allgather"


def _transformed(model: Any, settings: Settings) -> Any:
    p = settings.parallelism
    overlaps = p.enable_async_tensor_parallel and p.tensor_parallel_degree > 1
    if p.context_parallel_degree == 1 and not overlaps:
        return model
    if overlaps and ON_CPU:
        raise BadInput("parallelism.enable_async_tensor_parallel needs a GPU, and this machine has none")
    from torchtitan.config import transform
    from torchtitan.models.common.attention import cp_attention, cp_mla

    gathering = {
        attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
        attention.SlidingWindowFlexInnerAttention: cp_attention.AllGatherKVSlidingWindowFlexInnerAttention,
        attention.MLAAttention: cp_mla.AllGatherKVMLAFlexAttention,
    }
    ulysses = {
        attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
        attention.MLAAttention: cp_mla.UlyssesMLAAttention,
    }
    transforms = []
    if p.context_parallel_degree > 1:
        replacements = gathering if _gathers_context(settings) else ulysses
        transforms.append(transform.ContextParallelTransform(inner_attention_map=replacements))
    if overlaps:
        transforms.append(
            transform.AsyncTensorParallelTransform(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)
        )
    return transform.transform_model_config_(model, transforms)
