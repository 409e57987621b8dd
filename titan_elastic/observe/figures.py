"""The figures of training that `status`, the metrics and the report share."""

import math
from dataclasses import dataclass
from typing import Any

from titan_elastic.history import events
from titan_elastic.history.commands import Commands
from titan_elastic.history.commits import Log, Tree
from titan_elastic.history.reader import RECENT_COMMITS
from titan_elastic.observe.narration import duration
from titan_elastic.observe.pace import Mark, Pace


@dataclass
class Figures:
    """Each is None where the history does not have it, or it is not finite."""

    tokens_per_second: float | None = None
    steps_remaining: int | None = None
    seconds_remaining: float | None = None
    """The training that is left at the present pace, without pauses and failures."""
    lr: float | None = None
    grad_norm: float | None = None
    mfu: float | None = None
    """As a share of the devices' peak."""
    validation_loss: float | None = None
    validation_step: int | None = None


def finite(value: Any) -> float | None:
    """Reads an event's number. One that is not finite is a string there."""
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def describe(figures: dict[str, Any]) -> dict[str, str]:
    """Gives the known ones of a `Figures`, as text by their names for a person."""
    left, validated = figures["seconds_remaining"], figures["validation_step"]
    forms = {
        "tokens a second": ("{:,.0f}", figures["tokens_per_second"]),
        "time to the end": ("{}", duration(left) if left else None),
        "learning rate": ("{:.3g}", figures["lr"]),
        "gradient norm": ("{:.4g}", figures["grad_norm"]),
        "MFU": ("{:.1%}", figures["mfu"]),
        f"validation loss at step {validated}": ("{:.4f}", figures["validation_loss"]),
    }
    return {name: form.format(value) for name, (form, value) in forms.items() if value is not None}


def of_run(tree: Tree, commands: Commands, *, finished: bool) -> Figures:
    """Gives the figures at the end of the surviving run."""
    if not (run := tree.surviving()):
        return Figures()
    tip, figures = run[-1], Figures(lr=finite(run[-1].lr))
    members = [log for log in tree.logs if log.last is tip and log.started and log.last_line]
    if members:
        log = max(members, key=lambda each: len(each.commits))
        assert log.last_line
        starts = (each.started for each in tree.logs if each.started and each.is_admitted)
        steps = commands.last_step(max(starts, key=lambda event: event["time"], default={}).get("steps"))
        pace = _pace_of(log)
        figures.tokens_per_second = pace.tokens_per_second
        figures.steps_remaining = 0 if finished else steps and max(steps - tip.step, 0)
        figures.seconds_remaining = pace.seconds_for(figures.steps_remaining)
        figures.grad_norm, figures.mfu = finite(log.last_line.grad_norm), finite(log.last_line.mfu)
    for event in tree.named(events.VALIDATION_FINISHED):
        if (commit := tree.commits.get(str(event.get("lineage")))) and commit.survives:
            figures.validation_loss, figures.validation_step = finite(event.get("loss")), commit.step
    return figures


def _pace_of(log: Log) -> Pace:
    pace, first = Pace(), max(len(log.commits) - RECENT_COMMITS - 1, 0)
    recent = [(event, place) for event, place in zip(log.events, log.places, strict=True) if place >= first]
    for index in range(first, len(log.commits)):
        for event in (event for event, place in recent if place == index):
            pace.observe(event)
        commit = log.commits[index]
        mark = Mark(log.times[index], commit.step, commit.total_tokens, commit.members)
        pace.commit(mark, commit.steps, commit.tokens, log.work[index])
    return pace
