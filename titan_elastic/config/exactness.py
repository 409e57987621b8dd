"""Checks the settings of the two features that need every replica to compute the same bits.

Those are `global_batch = "exact"` and cross-checks.
"""

from collections.abc import Iterator

from titan_elastic.config.schema import Settings

EXACT = 'fault_tolerance.global_batch = "exact"'
CROSS_CHECKS = "guards.cross_check_interval"
SHARED_SECTIONS = ("debug.", "compile.", "activation_checkpoint.")
"""These choose kernels, and so replicas that need the same bits must agree on them too."""


def is_exact(settings: Settings) -> bool:
    return settings.fault_tolerance.global_batch == "exact"


def needs_same_bits(settings: Settings) -> str | None:
    """Names a setting that needs them, if one does."""
    return EXACT if is_exact(settings) else CROSS_CHECKS if settings.guards.cross_check_interval else None


def problems(settings: Settings, guard_that_rolls_back: str | None) -> Iterator[str]:
    ft, debug = settings.fault_tolerance, settings.debug
    key = needs_same_bits(settings) or (settings.guards.replay_steps and "guards.replay_steps")
    if key and not debug.deterministic:
        yield f"{key} needs kernels that give the same bits each time. Set debug.deterministic = true"
    elif key and debug.deterministic_warn_only:
        yield f"{key} needs debug.deterministic_warn_only = false, or a kernel could give other bits each time"
    if is_exact(settings) and not ft.keep_gradients:
        yield f"{EXACT} adds up copies of the gradients, so it needs fault_tolerance.keep_gradients = true"
    if is_exact(settings) and guard_that_rolls_back:
        yield (
            f'guards.{guard_that_rolls_back} = "rollback" would break {EXACT}: the batches that it passes over depend '
            'on when the last checkpoint was saved. Use "skip" or "abort"'
        )
    if not settings.guards.cross_check_interval:
        return
    if not ft.enable:
        yield f"{CROSS_CHECKS} needs other replicas, and so fault_tolerance.enable = true"
    if not settings.checkpoint.enable:
        yield f"{CROSS_CHECKS} needs checkpoint.enable = true, to go back to before a replica's wrong steps"
    if ft.semi_sync_method:
        yield (
            f"{CROSS_CHECKS} cannot be used with fault_tolerance.semi_sync_method: between syncs, no other replica "
            "has the weights that a member computes with"
        )


def warnings(settings: Settings) -> Iterator[str]:
    if is_exact(settings) and settings.debug.seed is None:
        yield f"debug.seed is not set, so this run draws one. With {EXACT}, another run needs the same to end alike"
