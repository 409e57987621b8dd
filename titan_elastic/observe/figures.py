"""The figures of training that `status`, the metrics and the report share."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec

from titan_elastic.history import events
from titan_elastic.history.commands import Commands
from titan_elastic.history.commits import Log, Tree
from titan_elastic.history.events import Event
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

    @classmethod
    def at(cls, step: int, end: int | None, pace: Pace, commit: Event, validation: Event) -> "Figures":
        """Gives the figures of a run that is to end at step `end`, from its last commit and validation."""
        left = None if end is None else max(end - step, 0)
        return cls(
            tokens_per_second=pace.tokens_per_second,
            steps_remaining=left,
            seconds_remaining=pace.seconds_for(left),
            **{key: finite(commit.get(key)) for key in ("lr", "grad_norm", "mfu")},
            validation_loss=finite(validation.get("loss")),
            validation_step=validation.get("step"),
        )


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
    tip = run[-1]
    log = max((log for log in tree.logs if log.last is tip), key=lambda log: len(log.commits), default=Log())
    starts = (each.started for each in tree.logs if each.started and each.is_admitted)
    end = commands.last_step(max(starts, key=lambda event: event["time"], default={}).get("steps"))
    line = msgspec.structs.asdict(log.last_line) if log.last_line else {"lr": tip.lr}
    validation: Event = {}
    for event in tree.named(events.VALIDATION_FINISHED):
        if (commit := tree.commits.get(str(event.get("lineage")))) and commit.survives:
            validation = event | {"step": commit.step}
    return Figures.at(tip.step, tip.step if finished else end, _pace_of(log), line, validation)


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
