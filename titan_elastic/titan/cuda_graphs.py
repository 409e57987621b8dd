"""Turns TorchTitan's CUDA graphs off where a replay would be wrong, and otherwise leaves its setting as it is."""

from typing import Any

from torchtitan.models.common.attention import FlexInnerAttention, InnerAttention, MLAAttention
from torchtitan.models.common.moe.token_dispatcher import HybridEPTokenDispatcher, LocalTokenDispatcher

from titan_elastic.config.schema import Settings
from titan_elastic.titan import upstream


def restrict(config: Any, settings: Settings) -> list[str]:
    """Changes a `Trainer.Config` in place, and gives a line for the log about each graph that it turns off."""
    training, lines = config.training, []
    if not training.disable_cuda_graphs and (why := _objection(config, settings)):
        training.disable_cuda_graphs, training.cuda_graph_per_microbatch_group = True, False
        lines.append(f"CUDA graphs are off, since {why}")
    if config.optim.enable_cuda_graph:
        config.optim.enable_cuda_graph = False
        lines.append("The optimizer's CUDA graph is off, since it would not follow the learning rate after a heal")
    return lines


def _objection(config: Any, settings: Settings) -> str | None:
    ft, model = settings.fault_tolerance, config.model
    attentions = [part for _, part, _, _ in model.traverse(InnerAttention.Config, recurse=True)]
    stands_in = (
        ft.enable and ft.global_batch == "fixed" and ft.min_replica_size < (ft.max_replica_size or ft.group_size)
    )
    objections = {
        "compile.cuda_graphs is false": not settings.compile.cuda_graphs,
        'the number of passes in a step changes under fault_tolerance.global_batch = "fixed"': (
            stands_in and not config.training.cuda_graph_per_microbatch_group
        ),
        "the number of documents in a batch has no bound. A recipe sets one in dataloader.max_num_documents": (
            config.dataloader.max_num_documents is None
            and not all(isinstance(part, FlexInnerAttention.Config | MLAAttention.Config) for part in attentions)
        ),
        "TorchTitan would validate after each of a process's first steps, and a replica that restarts must not": (
            config.validator is not None
        ),
        "fault_tolerance.fragment_sync_delay has another thread use the GPU during the passes": bool(
            ft.semi_sync_method and ft.fragment_sync_delay
        ),
        "training.enable_cpu_offload keeps the gradients on the host": config.training.enable_cpu_offload,
        "this model's dispatch of tokens to the experts waits for the host": (
            config.parallelism.expert_parallel_degree > 1 and _dispatch_waits(model)
        ),
        "a replay would not record the attention's largest logits": any(map(upstream.records_logits, attentions)),
    }
    return next((why for why, applies in objections.items() if applies), None)


def _dispatch_waits(model: Any) -> bool:
    return not all(
        isinstance(part, HybridEPTokenDispatcher.Config) and part.non_blocking_capacity_factor is not None
        for _, part, _, _ in model.traverse(LocalTokenDispatcher.Config)
    )
