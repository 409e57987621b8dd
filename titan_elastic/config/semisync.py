"""The combinations of settings that DiLoCo and LocalSGD can work with."""

from collections.abc import Callable

from titan_elastic.config.errors import BadInput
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
KEYS = ("semi_sync_method", "sync_steps", "should_quantize", *_DILOCO_KEYS)


def resolve(settings: Settings, warn: Callable[[str], None]) -> Settings:
    ft = settings.fault_tolerance
    given = [key for key in KEYS if getattr(ft, key) != FaultTolerance.model_fields[key].default]
    if not ft.semi_sync_method:
        for key in given:
            warn(f"fault_tolerance.{key} has no effect: fault_tolerance.semi_sync_method is not set")
        return settings
    method = f'fault_tolerance.semi_sync_method = "{ft.semi_sync_method}"'
    if not ft.enable:
        raise BadInput(f"{method} needs fault_tolerance.enable = true")
    if ft.semi_sync_method == "local_sgd" and (misfits := [key for key in given if key in _DILOCO_KEYS]):
        raise BadInput(f'fault_tolerance.{misfits[0]} is for "diloco", and {method} only averages the whole model')
    if ft.global_batch == "fixed":
        raise BadInput(
            f'{method} cannot keep fault_tolerance.global_batch = "fixed": a replica learns only at the sync that '
            'another has died. Use "elastic"'
        )
    if not settings.dataloader.repeat:
        raise BadInput(
            f"{method} needs dataloader.repeat = true: the replicas would run out at different inner steps. "
            "Set training.steps to what the data holds"
        )
    if settings.ema.decays:
        raise BadInput(f"{method} cannot keep ema.decays: each replica would average its own weights")
    count = len(ft.module_fqns_per_model_fragment) or ft.num_fragments
    if ft.num_fragments not in (1, count):
        raise BadInput(
            f"fault_tolerance.num_fragments is {ft.num_fragments}, and "
            f"fault_tolerance.module_fqns_per_model_fragment lists {count} fragments"
        )
    if ft.sync_steps % count:
        raise BadInput(f"fault_tolerance.sync_steps ({ft.sync_steps}) must be a multiple of the {count} fragments")
    if ft.fragment_sync_delay >= ft.sync_steps // count:
        raise BadInput(
            f"fault_tolerance.fragment_sync_delay ({ft.fragment_sync_delay}) must be below the "
            f"{ft.sync_steps // count} steps between two fragments' syncs"
        )
    if ft.fragment_update_alpha == 1:
        raise BadInput("With fault_tolerance.fragment_update_alpha = 1 the replicas would never take the shared model")
    return settings.replace("fault_tolerance", num_fragments=count)
