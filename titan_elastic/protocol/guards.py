"""Decides whether a step's numbers may reach the weights. Every rank of every member judges the same measures."""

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
_FEWEST_LABELS = 32
"""A window with fewer labels says nothing of the level: single labels' losses differ by orders of magnitude."""
MOST_EMPTY_STEPS = 100
"""After this many attempts in a row with no counted label, the data is taken to have none."""


class Origin(NamedTuple):
    rank: int
    host: str
    device: str
    batches: list[str]


def places_of(ranks: Sequence[Origin]) -> tuple[str, str]:
    """Names the hosts and the devices of a replica's ranks."""
    return ", ".join(dict.fromkeys(r.host for r in ranks)), ", ".join(dict.fromkeys(r.device for r in ranks))


class Measure(NamedTuple):
    """The loss and gradient norm of one replica's own batches, before any reduction between replicas.

    So membership does not move it.
    """

    replica: int
    loss: float
    grad_norm: float
    loss_origin: Origin
    """The rank with the highest loss, a non-finite one first."""
    grad_origin: Origin
    shares: int = 1
    """The shares that the replica computed: more than one where it stands in for an absent replica."""
    tokens: int = _FEWEST_LABELS
    """The labels that the loss counts. Outer steps leave it out: their limits do not depend on it."""
    is_typical: bool = True
    """Otherwise it is of a sync interval that was cut short. It is judged, and sets no limit for others."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def origin_of_non_finite(self) -> Origin:
        return self.grad_origin if math.isfinite(self.loss) else self.loss_origin


class Memory(BaseModel, frozen=True):
    """What the guards remember of earlier steps. It is part of the training state."""

    losses: tuple[float, ...] = ()
    grad_norms: tuple[float, ...] = ()
    tokens: tuple[int, ...] = ()
    """The counted labels behind each of `losses`."""
    shares: int = 1
    """The most shares that a member computed. The mean gradient of more batches is shorter, so norms depend on it."""
    skips_in_a_row: int = 0
    outliers_in_a_row: int = 0
    empty_in_a_row: int = 0
    rollbacks: int = 0
    """The rollbacks since the run last got past `rolled_back_from`."""
    rolled_back_from: int = 0


class Trip(NamedTuple):
    reason: Literal["nan", "spiky_loss", "large_grads", "no_labels"]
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
    empty: frozenset[int] = frozenset()
    """All the members, where none of them had a counted label."""
    shares: frozenset[int] = frozenset()
    """With an exact batch, the shares that are passed over. The culprits use their other shares again."""

    @property
    def culprits(self) -> set[int]:
        """Gives the replicas whose batches are passed over."""
        return {trip.replica for trip in self.trips if trip.action != "warn"} | self.empty


class _Window:
    """The recent values of one quantity, each weighted by the counted labels that it was measured on."""

    def __init__(self, values: Sequence[float], tokens: Sequence[int], settings: Guards) -> None:
        weights = tokens[len(tokens) - len(values) :]
        self._tokens, self._length = sum(weights), len(values)
        self._mean = self._limit = 0.0
        if not values:
            return
        self._mean = mean = statistics.fmean(values, weights)
        if len(values) < settings.warmup_steps:
            self._limit = _WARMUP_FACTOR * max(values)
        else:
            deviation = math.sqrt(statistics.fmean([(value - mean) ** 2 for value in values], weights))
            self._limit = max(mean + settings.threshold_sigmas * deviation, _LEAST_FACTOR * mean)

    def loss_limit(self, tokens: int) -> float | None:
        """Gives the loss at which that many labels would lift a usual batch to the threshold."""
        scale = self._scale(tokens)
        return scale and self._limit + (self._limit - self._mean) * (scale - 1)

    def norm_limit(self, tokens: int) -> float | None:
        """Gives the gradient norm at which that many labels would add the threshold to a usual batch's gradient."""
        scale = self._scale(tokens)
        return scale and self._limit * scale

    def _scale(self, tokens: int) -> float | None:
        """Gives how many times more labels a usual batch has. None where the window has seen too few to judge by."""
        if not tokens or self._tokens < max(tokens / 2, _FEWEST_LABELS):
            return None
        return max(self._tokens / self._length / tokens, 1)


def judge_outer(
    step: int, measures: Sequence[Measure], reported: Sequence[Trip], memory: Memory, settings: Settings
) -> Verdict:
    """Judges the members' outer gradients.

    Outer steps are few and a skip costs a sync interval, so only several times the largest seen is an outlier.
    """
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
    """Gives the guards' verdict on a step.

    `reported` are the trips in members' inner steps that the whole job has to act on.
    """
    if (shares := max(measure.shares for measure in measures)) != memory.shares:
        memory = memory.model_copy(update={"grad_norms": (), "shares": shares})
    if len(memory.tokens) != len(memory.losses):  # Release 1 stored no counts.
        memory = memory.model_copy(update={"tokens": (max(1, *(m.tokens for m in measures)),) * len(memory.losses)})
    trips = [*_trips(measures, memory, checks, settings), *reported]
    if not trips and not any(measure.tokens for measure in measures):
        return _pass_over(measures, memory)
    outliers_only = bool(trips) and not reported and all(trip.reason != "nan" for trip in trips)
    reason = ""
    if outliers_only and memory.outliers_in_a_row >= min(settings.shift_steps, settings.max_skips_in_a_row):
        reason = "the level has shifted, so the window starts again"
        trips = [trip._replace(action="warn") if trip.action != "abort" else trip for trip in trips]
        memory = memory.model_copy(update={"losses": (), "grad_norms": (), "tokens": (), "outliers_in_a_row": -1})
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


def _pass_over(measures: Sequence[Measure], memory: Memory) -> Verdict:
    """Skips a step with no counted label. Momentum and weight decay alone would move the weights."""
    count = memory.empty_in_a_row + 1
    if count < MOST_EMPTY_STEPS:
        members = frozenset(measure.replica for measure in measures)
        return Verdict("skip", [], memory.model_copy(update={"empty_in_a_row": count}), empty=members)
    trip = Trip("no_labels", measures[0].replica, measures[0].loss_origin, "tokens", 0, None, "abort")
    reason = f"every label was masked in {count} batches in a row, so check how the data's labels are made"
    return Verdict("abort", [trip], memory.model_copy(update={"empty_in_a_row": 0}), reason)


def _trips(measures: Sequence[Measure], memory: Memory, checks: Resilience, settings: Guards) -> list[Trip]:
    losses = _Window(memory.losses if checks.check_for_spiky_loss else (), memory.tokens, settings)
    norms = _Window(memory.grad_norms if checks.check_for_large_grads else (), memory.tokens, settings)
    trips = []
    for m in measures:
        loss, grad = (m.replica, m.loss_origin, "loss", m.loss), (m.replica, m.grad_origin, "grad_norm", m.grad_norm)
        if not m.finite:
            if checks.check_for_nan_in_loss_and_grad:
                trips.append(Trip("nan", *(grad if math.isfinite(m.loss) else loss), None, settings.nan_action))
            continue
        if (loss_limit := losses.loss_limit(m.tokens)) and m.loss > loss_limit:
            trips.append(Trip("spiky_loss", *loss, loss_limit, settings.spiky_loss_action))
        if (grad_limit := norms.norm_limit(m.tokens)) and m.grad_norm > grad_limit:
            trips.append(Trip("large_grads", *grad, grad_limit, settings.large_grads_action))
    return trips


def _remember(
    step: int, measures: Sequence[Measure], trips: list[Trip], memory: Memory, settings: Guards, outliers: int
) -> Memory:
    """Gives the memory after a step.

    The window takes one member's values a step, in turn: a mean would vary less than the values that are judged against
    it.
    """
    update: dict[str, object] = {"skips_in_a_row": 0, "outliers_in_a_row": outliers, "empty_in_a_row": 0}
    if step >= memory.rolled_back_from:
        update["rollbacks"] = 0
    tripped = {trip.replica for trip in trips}
    measured = [m for m in measures if m.finite and m.tokens]
    if memory.losses:
        usual = [m for m in measured if m.replica not in tripped and m.is_typical]
    else:
        usual = [m for m in measured if m.replica in tripped or (not tripped and m.is_typical)]
    if usual:
        chosen = usual[step % len(usual)]
        update["losses"] = (*memory.losses, chosen.loss)[-settings.window_steps :]
        update["grad_norms"] = (*memory.grad_norms, chosen.grad_norm)[-settings.window_steps :]
        update["tokens"] = (*memory.tokens, chosen.tokens)[-settings.window_steps :]
    return memory.model_copy(update=update)
