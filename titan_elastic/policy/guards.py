"""Whether a step's numbers may reach the weights. Every rank of every member judges the same measures."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel

from titan_elastic.config.schema import Guards, Resilience, Settings

Action = Literal["apply", "skip", "rollback", "abort"]
_GRAVITY = ["warn", "skip", "rollback", "abort"]
_WARMUP_FACTOR = 5.0
_LEAST_FACTOR = 1.2


class Origin(NamedTuple):
    rank: int
    host: str
    device: str
    batches: list[str]


class Measure(NamedTuple):
    """Of one replica's own batches, before any reduction between replicas. So membership does not move it."""

    replica: int
    loss: float
    grad_norm: float
    loss_origin: Origin
    """The rank with the highest loss, a non-finite one first."""
    grad_origin: Origin
    shares: int = 1
    """More than its own, where it stands in for an absent replica."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def origin_of_non_finite(self) -> Origin:
        return self.grad_origin if math.isfinite(self.loss) else self.loss_origin


class Memory(BaseModel, frozen=True):
    """Part of the training state."""

    losses: tuple[float, ...] = ()
    grad_norms: tuple[float, ...] = ()
    shares: int = 1
    """The most that a member computed. The mean gradient of more batches is shorter, so norms depend on it."""
    skips_in_a_row: int = 0
    outliers_in_a_row: int = 0
    rollbacks: int = 0
    """Since the run last got past `rolled_back_from`."""
    rolled_back_from: int = 0


class Trip(NamedTuple):
    reason: Literal["nan", "spiky_loss", "large_grads"]
    replica: int
    origin: Origin
    quantity: str
    value: float
    threshold: float | None
    action: str


class Verdict(NamedTuple):
    action: Action
    trips: list[Trip]
    memory: Memory
    reason: str = ""

    @property
    def culprits(self) -> set[int]:
        return {trip.replica for trip in self.trips if trip.action != "warn"}


def threshold(window: Sequence[float], settings: Guards) -> float | None:
    if not window:
        return None
    if len(window) < settings.warmup_steps:
        return _WARMUP_FACTOR * max(window)
    mean = statistics.fmean(window)
    deviation = math.sqrt(statistics.fmean((value - mean) ** 2 for value in window))
    return max(mean + settings.threshold_sigmas * deviation, _LEAST_FACTOR * mean)


def judge_outer(
    step: int, measures: Sequence[Measure], reported: Sequence[Trip], memory: Memory, settings: Settings
) -> Verdict:
    """Outer steps are few and a skip costs a leg, so only what is several times the largest seen is an outlier."""
    wide = settings.guards.model_copy(update={"warmup_steps": settings.guards.window_steps + 1})
    return judge(step, measures, memory, settings.resilience, wide, reported)


def judge(
    step: int,
    measures: Sequence[Measure],
    memory: Memory,
    checks: Resilience,
    settings: Guards,
    reported: Sequence[Trip] = (),
) -> Verdict:
    """`reported` are the trips in members' inner steps that the whole job has to act on."""
    if (shares := max(measure.shares for measure in measures)) != memory.shares:
        memory = memory.model_copy(update={"grad_norms": (), "shares": shares})
    trips = [*_trips(measures, memory, checks, settings), *reported]
    outliers_only = bool(trips) and not reported and all(trip.reason != "nan" for trip in trips)
    reason = ""
    if outliers_only and memory.outliers_in_a_row >= min(settings.shift_steps, settings.max_skips_in_a_row):
        reason = "the level has shifted, so the window starts again"
        trips = [trip._replace(action="warn") if trip.action != "abort" else trip for trip in trips]
        memory = memory.model_copy(update={"losses": (), "grad_norms": (), "outliers_in_a_row": -1})
    gravest = max((trip.action for trip in trips), key=_GRAVITY.index, default="warn")
    outliers = memory.outliers_in_a_row + 1 if outliers_only else 0
    if gravest == "warn":
        return Verdict("apply", trips, _remember(step, measures, trips, memory, settings, outliers), reason)

    rollbacks = memory.rollbacks + (gravest == "rollback")
    if gravest == "abort":
        reason = "its action is abort"
    elif memory.skips_in_a_row >= settings.max_skips_in_a_row or rollbacks > settings.max_skips_in_a_row:
        reason = f"guards.max_skips_in_a_row = {settings.max_skips_in_a_row} was reached"
    else:
        update = {"skips_in_a_row": memory.skips_in_a_row + 1, "outliers_in_a_row": outliers, "rollbacks": rollbacks}
        update |= {"rolled_back_from": max(step, memory.rolled_back_from)} if gravest == "rollback" else {}
        return Verdict("skip" if gravest == "skip" else "rollback", trips, memory.model_copy(update=update))
    # Whoever relaunches after this has looked into it, and gets a fresh allowance.
    return Verdict("abort", trips, memory.model_copy(update={"skips_in_a_row": 0, "rollbacks": 0}), reason)


def _trips(measures: Sequence[Measure], memory: Memory, checks: Resilience, settings: Guards) -> list[Trip]:
    loss_limit = threshold(memory.losses, settings) if checks.check_for_spiky_loss else None
    grad_limit = threshold(memory.grad_norms, settings) if checks.check_for_large_grads else None
    trips = []
    for m in measures:
        loss, grad = (m.replica, m.loss_origin, "loss", m.loss), (m.replica, m.grad_origin, "grad_norm", m.grad_norm)
        if not m.finite:
            if checks.check_for_nan_in_loss_and_grad:
                trips.append(Trip("nan", *(grad if math.isfinite(m.loss) else loss), None, settings.nan_action))
            continue
        if loss_limit and m.loss > loss_limit:
            trips.append(Trip("spiky_loss", *loss, loss_limit, settings.spiky_loss_action))
        if grad_limit and m.grad_norm > grad_limit:
            trips.append(Trip("large_grads", *grad, grad_limit, settings.large_grads_action))
    return trips


def _remember(
    step: int, measures: Sequence[Measure], trips: list[Trip], memory: Memory, settings: Guards, outliers: int
) -> Memory:
    """One member's values a step, in turn: a mean would vary less than the values that are judged against it."""
    update: dict[str, object] = {"skips_in_a_row": 0, "outliers_in_a_row": outliers}
    if step >= memory.rolled_back_from:
        update["rollbacks"] = 0
    tripped = {trip.replica for trip in trips}
    if memory.losses:
        usual = [m for m in measures if m.finite and m.replica not in tripped]
    else:
        usual = [m for m in measures if m.finite and (m.replica in tripped or not tripped)]
    if usual:
        chosen = usual[step % len(usual)]
        update["losses"] = (*memory.losses, chosen.loss)[-settings.window_steps :]
        update["grad_norms"] = (*memory.grad_norms, chosen.grad_norm)[-settings.window_steps :]
    return memory.model_copy(update=update)
