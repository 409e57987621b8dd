"""The combinations of settings that DiLoCo and LocalSGD can work with."""

import math
from collections.abc import Callable, Iterator

from titan_elastic.config.schema import FaultTolerance, Settings

_DILOCO_KEYS = (
    "num_fragments",
    "module_fqns_per_model_fragment",
    "fragment_sync_delay",
    "fragment_update_alpha",
    "outer_lr",
    "outer_momentum",
    "outer_nesterov",
)
_COMMON_KEYS = ("semi_sync_method", "sync_steps", "should_quantize", "sync_bits", "sync_density", "wait_for_slowest")
KEYS = (*_COMMON_KEYS, *_DILOCO_KEYS)
_PACKED_DEFAULTS = {"outer_lr": 1.0, "outer_momentum": 0.0}
"""A rest spreads a step over several syncs, as momentum does. With DiLoCo's own on top, the weights overshoot."""


def packs(ft: FaultTolerance) -> bool:
    """Says whether outer gradients are sparse or have under 8 bits, so that each replica keeps a rest."""
    return ft.sync_density < 1 or (ft.should_quantize and ft.sync_bits < 8)


def _packed_share(ft: FaultTolerance) -> float:
    """Gives about how large a packed outer gradient is, as a share of a dense one in 8 bits or in 32."""
    bits, dense = (ft.sync_bits, 8) if ft.should_quantize else (32, 32)
    return min(ft.sync_density * (bits + 2 - math.log2(ft.sync_density)), bits) / dense


def resolve(settings: Settings, members: int, warn: Callable[[str], None]) -> Settings:
    """Fills in the number of fragments and the outer optimizer, for settings that have no `problems`."""
    ft = settings.fault_tolerance
    if ft.semi_sync_method:
        if packs(ft) and members * _packed_share(ft) > 2:
            warn(
                f"Each of {members} replicas gets the packed outer gradients of all others, which is more bytes than "
                "their dense sum. Lower fault_tolerance.sync_density, or leave it and sync_bits at their defaults"
            )
        outer = _PACKED_DEFAULTS if packs(ft) and ft.semi_sync_method == "diloco" else {}
        unset = {key: value for key, value in outer.items() if key not in ft.model_fields_set}
        return settings.replace("fault_tolerance", num_fragments=_fragments(ft), **unset)
    for key in _given(ft):
        warn(f"fault_tolerance.{key} has no effect: fault_tolerance.semi_sync_method is not set")
    return settings


def problems(settings: Settings) -> Iterator[str]:
    ft = settings.fault_tolerance
    if not ft.semi_sync_method:
        return
    method = f'fault_tolerance.semi_sync_method = "{ft.semi_sync_method}"'
    if not ft.enable:
        yield f"{method} needs fault_tolerance.enable = true"
    if ft.semi_sync_method == "local_sgd" and (misfits := [key for key in _given(ft) if key in _DILOCO_KEYS]):
        yield f'fault_tolerance.{misfits[0]} is for "diloco", and {method} only averages the whole model'
    if ft.global_batch != "elastic":
        yield (
            f'{method} cannot keep fault_tolerance.global_batch = "{ft.global_batch}": a replica learns only at the '
            'sync that another has died. Use "elastic"'
        )
    if not settings.dataloader.repeat:
        yield (
            f"{method} needs dataloader.repeat = true: the replicas would run out at different inner steps. "
            "Set training.steps to what the data holds"
        )
    if settings.ema.decays:
        yield f"{method} cannot keep ema.decays: each replica would average its own weights"
    count = _fragments(ft)
    if ft.num_fragments not in (1, count):
        yield (
            f"fault_tolerance.num_fragments is {ft.num_fragments}, and "
            f"fault_tolerance.module_fqns_per_model_fragment lists {count} fragments"
        )
    if ft.sync_steps % count:
        yield f"fault_tolerance.sync_steps ({ft.sync_steps}) must be a multiple of the {count} fragments"
    elif ft.fragment_sync_delay >= ft.sync_steps // count:
        yield (
            f"fault_tolerance.fragment_sync_delay ({ft.fragment_sync_delay}) must be below the "
            f"{ft.sync_steps // count} steps between two fragments' syncs"
        )
    if ft.sync_bits not in (2, 4, 8):
        yield f"fault_tolerance.sync_bits is {ft.sync_bits}, and must be 2, 4 or 8"
    elif ft.sync_bits != 8 and not ft.should_quantize:
        yield f"fault_tolerance.sync_bits = {ft.sync_bits} needs fault_tolerance.should_quantize = true"
    if ft.fragment_update_alpha == 1:
        yield "With fault_tolerance.fragment_update_alpha = 1 the replicas would never take the shared model"


def _given(ft: FaultTolerance) -> list[str]:
    return [key for key in KEYS if getattr(ft, key) != FaultTolerance.model_fields[key].default]


def _fragments(ft: FaultTolerance) -> int:
    return len(ft.module_fqns_per_model_fragment) or ft.num_fragments
