"""Has attention use a kernel that is installed. TorchTitan picks one by the card alone, and fails if it is absent."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl
from torchtitan.models.common.attention import FlexInnerAttention, LinearAttention, VarlenInnerAttention, attention
from torchtitan.tools import utils

from titan_elastic.config.errors import BadInput
from titan_elastic.job.background import brief

_PACKAGES = {"FA3": "flash-attn-3", "FA4": "flash-attn-4[cu13]"}
_by_the_card = utils.get_cuda_flash_attention_impl


class _Choice(NamedTuple):
    name: str | None
    """None stands for torch's own FlashAttention 2."""
    warning: str | None = None


def install() -> None:
    """Puts the fallback into TorchTitan. It asks nothing of the card yet, so that this process can still fork."""
    utils.get_cuda_flash_attention_impl = lambda: _flash_attention().name
    attention.varlen_attn = _for_narrow_values(attention.varlen_attn)
    attention.varlen_attn_with_lse = _for_narrow_values(attention.varlen_attn_with_lse)


def fit_to_card(model: Any) -> list[str]:
    """Changes a model's config in place, and gives a warning for each kernel that is missing. Raises BadInput."""
    if torch.version.hip and any(_is_stock(part) for part in _parts(model, LinearAttention)):
        raise BadInput("TorchTitan's linear attention has kernels for NVIDIA GPUs only. Choose another model")
    warnings = [_flash_attention().warning] if _parts(model, VarlenInnerAttention) else []
    flash = [part for part in _parts(model, FlexInnerAttention) if part.kernel_options.get("BACKEND") == "FLASH"]
    if flash and not _flex_has_flash():
        for part in flash:
            part.kernel_options = {key: value for key, value in part.kernel_options.items() if key != "BACKEND"}
        warnings.append(
            f"FlexAttention's FLASH backend is not installed, so it runs on Triton. Install {_PACKAGES['FA4']}"
        )
    return [warning for warning in warnings if warning]


@functools.cache
def _flash_attention() -> _Choice:
    name = _by_the_card()
    # TorchTitan asks for FA4 on every card after Hopper, and torch runs it on none after the B300.
    if name is None or torch.cuda.get_device_capability()[0] > 10:
        return _Choice(None)
    try:
        activate_flash_attention_impl(name)
    except Exception as error:  # A build for another torch or CUDA fails in many ways.
        return _Choice(
            None,
            f"FlashAttention {name[-1]} cannot be loaded ({brief(error)}), so attention runs on torch's own "
            f"FlashAttention 2, which is slower on this card. Install {_PACKAGES[name]}",
        )
    return _Choice(name)


def _for_narrow_values(attend: Callable[..., Any]) -> Callable[..., Any]:
    """Pads the values with zeros to the width of the keys, which FlashAttention 2 needs, and cuts the result back.

    Latent attention, as in DeepSeek-V3, has keys of 192 and values of 128.
    """

    def padded(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *more: Any, **options: Any) -> Any:
        width = value.shape[-1]
        if width >= key.shape[-1] or current_flash_attention_impl() in _PACKAGES:
            return attend(query, key, value, *more, **options)
        result = attend(query, key, torch.nn.functional.pad(value, (0, key.shape[-1] - width)), *more, **options)
        return result[..., :width] if isinstance(result, torch.Tensor) else (result[0][..., :width], *result[1:])

    return padded


def _flex_has_flash() -> bool:
    from torch._inductor.kernel.flex.flex_flash_attention import ensure_flash_available  # It is slow to import.

    return ensure_flash_available()


def _parts(model: Any, kind: Any) -> list[Any]:
    return [part for _, part, _, _ in model.traverse(kind.Config)]


def _is_stock(config: Any) -> bool:
    """Says whether the config is of TorchTitan's own class. A recipe's subclass may bring its own kernels."""
    return type(config).__module__.startswith("torchtitan.")
