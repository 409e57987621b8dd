"""The geometry of the report's charts, as shares of their width and height. Their size does not grow with the run."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy

from titan_elastic.history.commits import Commit
from titan_elastic.history.goodput import Goodput, Span
from titan_elastic.history.incidents import Incident
from titan_elastic.observe.narration import duration

_COLUMNS = 1000
_STATES = ("down", "training", "waiting", "healing", "paused", "drained", "standby", "gone")


def _ticks(low: float, high: float, unit: float = 1.0) -> list[float]:
    """Chooses about six round values for an axis."""
    if not high > low:
        return [low]
    rough = (high - low) / unit / 6
    power = 10.0 ** math.floor(math.log10(rough))
    gap = unit * power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def lanes(goodput: Goodput, incidents: Sequence[Incident]) -> dict[str, Any]:
    wall = max(goodput.end - goodput.start, 1e-9)
    unit = next(unit for unit in (86400, 3600, 60, 1) if wall >= 4 * unit or unit == 1)
    return {
        "rows": {replica: _bars(spans, goodput.start, wall) for replica, spans in goodput.lanes.items()},
        "ticks": [(tick / wall, duration(tick)) for tick in _ticks(0, wall, unit)],
        "marks": [(min(max((each.time - goodput.start) / wall, 0), 1), each) for each in incidents],
    }


def _bars(spans: Sequence[Span], start: float, wall: float) -> list[tuple[str, float, float]]:
    """Turns a replica's spans into bars. A heal or an outage always gets a column, however short it was."""
    columns = numpy.zeros(_COLUMNS, dtype=int)
    lived = False
    for state, begins, ends in spans:
        first, last = (min(int((moment - start) / wall * _COLUMNS), _COLUMNS - 1) for moment in (begins, ends))
        follows_itself = lived and _STATES[columns[max(first - 1, 0)]] not in ("standby", "healing", "gone")
        columns[max(first, 0) : last + (state != "waiting" or first == last)] = _STATES.index(state)
        if state == "training":
            columns[first], lived = 0 if follows_itself else columns[first], True
    edges = [0, *(numpy.flatnonzero(numpy.diff(columns)) + 1), _COLUMNS]
    return [(_STATES[columns[a]], a / _COLUMNS, (b - a) / _COLUMNS) for a, b in itertools.pairwise(edges)]


def loss_curve(run: Sequence[Commit], incidents: Sequence[Incident]) -> dict[str, Any] | None:
    steps = numpy.fromiter((commit.step for commit in run), float)
    losses = numpy.fromiter((commit.loss for commit in run), float)
    steps, losses = steps[numpy.isfinite(losses)], losses[numpy.isfinite(losses)]
    if not len(losses):
        return None
    first, last = float(steps[0]), float(max(steps[-1], steps[0] + 1))
    margin = float(max(numpy.ptp(losses), 1e-6)) * 0.05
    low, high = float(losses.min()) - margin, float(losses.max()) + margin
    xs, ys = (steps - first) / (last - first), (high - losses) / (high - low)
    parts = [
        (x.mean(), y) for x, y in zip(*(numpy.array_split(v, min(len(v), _COLUMNS)) for v in (xs, ys)), strict=True)
    ]

    def points(pairs: Any) -> str:
        return " ".join(f"{1000 * x:.1f},{1000 * y:.1f}" for x, y in pairs)

    return {
        "line": points((x, y.mean()) for x, y in parts),
        "band": points([*((x, y.min()) for x, y in parts), *((x, y.max()) for x, y in reversed(parts))]),
        "steps": [((t - first) / (last - first), f"{t:,.0f}") for t in _ticks(first, last) if t == int(t)],
        "levels": [((high - tick) / (high - low), f"{tick:.4g}") for tick in _ticks(low, high)],
        "marks": [(min(max((each.step - first) / (last - first), 0), 1), each) for each in incidents],
    }
