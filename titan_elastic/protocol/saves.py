"""Decides when to save."""

import math
from typing import Literal

from msgspec import Struct

from titan_elastic.protocol.intervals import crosses

_LEAST_COST = 0.1
"""The part of its time that any save takes from training. Its threads compete with the steps for the GIL and memory."""


class Saved(Struct, frozen=True, omit_defaults=True, gc=False):
    """The newest whole checkpoint that a replica knows of."""

    step: int = 0
    seconds: float = 0.0
    """The time that the checkpoint took to write; 0 where that was not measured."""
    auto_steps: int = 0
    """The interval that its writer chose, for `checkpoint.interval = "auto"`."""
    time: float = 0.0
    """When the checkpoint was written, or else loaded."""
    last: bool = False
    """Whether the checkpoint was saved as the run's last, and so has the export, if one is wanted."""

    @property
    def order(self) -> tuple[int, bool, float]:
        """Gives a key by which, of two records, the greater says more."""
        return self.step, self.last, self.seconds


def is_due(step: int, saved: int, interval: int | Literal["auto"], auto_steps: int) -> bool:
    """Says whether a save is due. It counts from the last whole checkpoint, so a save that failed stays due."""
    if interval == "auto":
        return step - saved >= max(auto_steps, 1)
    return crosses(saved, step, interval)


def is_milestone(step: int, saved: int, milestone_interval: int | None) -> bool:
    """Says whether a checkpoint would be the first at or after a multiple of the milestone interval."""
    return milestone_interval is not None and crosses(saved, step, milestone_interval)


def is_owed(step: int, saved: Saved, *, exports: bool) -> bool:
    """Says whether a job that stops at `step` has yet to save.

    A checkpoint from before it knew that lacks the export.
    """
    return saved.step < step or (exports and step > 0 and saved.step == step and not saved.last)


def seconds_before_exit(save_seconds: float, async_mode: str) -> float:
    """Gives the time that saving may take before an exit.

    An async save may have just begun, and must end before the last one can.
    """
    return save_seconds if async_mode == "disabled" else 2 * save_seconds


def mean_time_between_failures(prior_seconds: float, trained_seconds: float, failures: int) -> float:
    """Estimates the mean time between failures.

    The setting counts as one observed gap, and so weighs less with each failure.
    """
    return (prior_seconds + trained_seconds) / (1 + failures)


def optimal_period(cost_seconds: float, mtbf_seconds: float) -> float:
    """Gives the seconds of training between saves: Young's square root, with Daly's terms for long saves."""
    if cost_seconds >= 2 * mtbf_seconds:
        return mtbf_seconds
    ratio = cost_seconds / (2 * mtbf_seconds)
    return math.sqrt(2 * cost_seconds * mtbf_seconds) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost_seconds


def optimal_steps(blocked_seconds: float, save_seconds: float, step_seconds: float, mtbf_seconds: float) -> int:
    """Gives the best number of steps between saves.

    Even a save that hardly blocks training slows it, and the next cannot begin before it is written.
    """
    cost = max(blocked_seconds, _LEAST_COST * save_seconds)
    period = max(optimal_period(cost, mtbf_seconds), save_seconds - blocked_seconds)
    return max(round(period / step_seconds), 1)
