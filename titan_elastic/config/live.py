"""The settings that `titan-elastic ctl set` may change while a job runs."""

import operator
from collections.abc import Mapping

from pydantic import ValidationError

from titan_elastic.config.errors import BadInput
from titan_elastic.config.explain import explain
from titan_elastic.config.schema import Settings, keys
from titan_elastic.config.values import convert

Value = int | float | str
LIVE_KEYS = (
    "optimizer.lr",
    "training.steps",
    "checkpoint.interval",
    "guards.threshold_sigmas",
    "guards.shift_steps",
    "guards.max_skips_in_a_row",
    "guards.max_transient_faults",
    "guards.suspect_steps",
)
"""Member states list their values in this order, so a change needs a new version of the protocol."""


def live_values(settings: Settings) -> tuple[Value, ...]:
    return tuple(operator.attrgetter(key)(settings) for key in LIVE_KEYS)


def with_values(settings: Settings, values: Mapping[str, Value]) -> Settings:
    for name, value in values.items():
        section, key = name.split(".")
        settings = settings.replace(section, **{key: value})
    return settings


def parse_value(name: str, text: str) -> Value:
    """Gives the value that a flag with this text would. Raises BadInput."""
    if name not in LIVE_KEYS:
        why = "cannot change while the job runs" if name in keys() else "is no setting"
        raise BadInput(f"{name:.80} {why}. Those that can change are: {', '.join(LIVE_KEYS)}")
    section, key = name.split(".")
    try:
        checked = Settings.model_validate({section: {key: convert(keys()[name].annotation, text)}})
    except ValidationError as error:
        raise BadInput(explain(error, {})[0][1]) from None
    value: Value = operator.attrgetter(name)(checked)
    return value
