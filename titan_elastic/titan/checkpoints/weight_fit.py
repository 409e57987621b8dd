"""Compares the tensors of a DCP checkpoint with those of the model that is to load them."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from titan_elastic.config.errors import BadInput
from titan_elastic.job.background import brief
from titan_elastic.storage import manifest as manifests
from titan_elastic.storage.manifest import Blueprint, Manifest
from titan_elastic.storage.store import Store
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.models import hf_config
from titan_elastic.titan.models.hf_match import check_untied

_SIZES = {
    "n_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
"""The keys of `[model]`, and their fields in the config.json that a checkpoint holds."""


def check_sizes(model: Any, stored: Blueprint | None, checkpoint: str) -> None:
    """Refuses the checkpoint of a Llama 3 or a Qwen3 with other sizes.

    The tensors would not always tell: a Llama's have the same shapes, however many heads they are split into.
    """
    if not (stored and (there := stored.config) and (here := hf_config.describe(model))):
        return
    sizes = ((key, there[field], here[field]) for key, field in _SIZES.items())
    if told := [f"model.{key} is {theirs} there and {ours} here" for key, theirs, ours in sizes if theirs != ours]:
        raise BadInput(
            f"The checkpoint {checkpoint} is of another model: {'; '.join(told)}. Its weights fit only its own sizes"
        )


def misfit(tensors: Mapping[str, torch.Tensor], stored: Mapping[str, tuple[int, ...]]) -> str | None:
    """Finds a tensor that the checkpoint lacks, or has in another size."""
    name = next((name for name, tensor in tensors.items() if stored.get(name) != tuple(tensor.shape)), None)
    return name and f"{name} is {stored.get(name, 'absent')} there and {tuple(tensors[name].shape)} here"


def surplus(weights: Collection[str], stored: Iterable[str]) -> str | None:
    """Finds a weight that a load would drop, such as a LoRA adapter or a further layer."""
    modules = {name.partition(".")[0] for name in weights}  # The rest is the optimizer's, the loader's and so on.
    name = min((name for name in stored if name not in weights and name.partition(".")[0] in modules), default=None)
    hint = ". `titan-elastic export` merges LoRA adapters" if name and ".lora_" in name else ""
    return name and f"{name} is there, and has no place here{hint}"


def store_at(path: str) -> Store:
    return Store(path if "://" in path else os.path.abspath(os.path.expanduser(path)))


def rehearse(model: Any, path: str) -> int:
    """Checks `checkpoint.initial_load_path` against a model's config, and counts the weights.

    None is held in memory.
    """
    try:
        stored = dcp.shapes(store := store_at(path), "")
        ours = Manifest.decode(store.read(manifests.NAME), path) if manifests.NAME in store.list() else None
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"checkpoint.initial_load_path {path} is no whole checkpoint: {brief(error)}") from None
    with torch.device("meta"):
        weights = model.build().state_dict()
    if problem := misfit(weights, stored) or surplus(weights, stored):
        raise BadInput(f"The checkpoint {path} is of another model: {problem}")
    check_untied(model, ours.model if ours else None, path)
    check_sizes(model, ours.model if ours else None, path)
    return len(weights)
