"""Builds one of TorchTitan's flavors with other sizes, such as fewer layers.

A flavor is a function with its sizes written in, which hands them to its family's builder of layers. Changing them on
that way keeps all else as the flavor has it, also the initial weights that depend on the depth.
"""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from titan_elastic.config.errors import refuse

_LAYER_BUILDERS = {
    "llama3": ("_build_llama3_layers",),
    "qwen3": ("_build_qwen3_layers", "_build_qwen3_moe_layers"),
    "deepseek_v3": ("_build_dsv3_layers",),
    "gpt_oss": ("_build_gptoss_layers",),
}
_FUNCTIONS_OF_WIDTH = ("compute_ffn_hidden_dim", "_output_linear_init")
_BUILDING = threading.Lock()


def reshaped(family: str, build: Callable[[], Any], changes: Mapping[str, int]) -> Any:
    """Calls `build`, which gives a flavor's config, with `changes` to its shape. Raises BadInput if they do not fit."""
    with _BUILDING, contextlib.ExitStack() as stack:
        if not changes:
            return build()
        flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
        for name in _LAYER_BUILDERS[family]:
            stack.enter_context(_wrapped(flavors, name, partial(_build_layers, family, changes)))
        for name in (name for name in _FUNCTIONS_OF_WIDTH if "dim" in changes and hasattr(flavors, name)):
            stack.enter_context(_wrapped(flavors, name, lambda own, _, **more: own(changes["dim"], **more)))
        model = build()
    if dim := changes.get("dim"):
        model.dim = model.tok_embeddings.embedding_dim = model.norm.normalized_shape = model.lm_head.in_features = dim
    return model


@contextlib.contextmanager
def _wrapped(module: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    own = getattr(module, name)
    setattr(module, name, partial(wrapper, own))
    try:
        yield
    finally:
        setattr(module, name, own)


def _build_layers(family: str, changes: Mapping[str, int], own: Callable[..., Any], **sizes: Any) -> Any:
    sizes |= changes
    refuse(_misfits(family, sizes))
    if family in ("llama3", "qwen3"):
        sizes["rope"] = replace(sizes["rope"], dim=sizes.get("head_dim") or sizes["dim"] // sizes["n_heads"])
    return own(**sizes)


def _misfits(family: str, sizes: Mapping[str, Any]) -> Iterator[str]:
    heads = sizes.get("n_heads", 1)
    if heads % (sizes.get("n_kv_heads") or heads):
        yield f"model.n_kv_heads ({sizes['n_kv_heads']}) must divide model.n_heads ({heads})"
    if family == "llama3" and sizes["dim"] % (2 * heads):
        yield f"model.dim ({sizes['dim']}) must be an even multiple of model.n_heads ({heads}), since RoPE turns pairs"
    if sizes.get("head_dim", 0) % 2:
        yield f"model.head_dim ({sizes['head_dim']}) must be even, since RoPE turns pairs"
