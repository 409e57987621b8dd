"""The settings that `titan-elastic ctl set` may change while a job runs."""

import contextlib
import itertools
import operator
from collections.abc import Mapping

from pydantic import ValidationError

from titan_elastic.config.errors import BadInput
from titan_elastic.config.explain import explain
from titan_elastic.config.schema import MOST_REPLICAS, Settings, keys
from titan_elastic.config.values import convert

Value = int | float | str
MIX = "training.dataset_mix"
"""Only its weights can change. Its value is a text that lists them, in the order of the sources."""
RATE, SIZE = "optimizer.lr", "fault_tolerance.group_size"
LIVE_KEYS = (
    RATE,
    "training.steps",
    MIX,
    "checkpoint.interval",
    "guards.threshold_sigmas",
    "guards.shift_steps",
    "guards.max_skips_in_a_row",
    "guards.max_transient_faults",
    "guards.suspect_steps",
    SIZE,
)
"""Member states list their values in this order, so a change needs a new version of the protocol."""
_LARGEST = 1e12
"""A value that overflowed in the trainer would end every member at once."""


def live_values(settings: Settings) -> tuple[Value, ...]:
    weights = ",".join(str(source.weight) for source in settings.training.dataset_mix)
    return tuple(weights if key == MIX else operator.attrgetter(key)(settings) for key in LIVE_KEYS)


def weights_in(value: Value) -> list[float]:
    return [float(word) for word in str(value).split(",") if word]


def with_values(settings: Settings, values: Mapping[str, Value]) -> Settings:
    for name, value in values.items():
        section, key = name.split(".")
        if name == MIX:
            pairs = zip(
                settings.training.dataset_mix, itertools.chain(weights_in(value), itertools.repeat(0.0)), strict=False
            )
            settings = settings.replace(
                section, dataset_mix=[each.model_copy(update={"weight": w}) for each, w in pairs]
            )
        else:
            settings = settings.replace(section, **{key: value})
    return settings


def parse_value(name: str, text: str) -> Value:
    """Gives the value that a flag with this text would. Raises BadInput."""
    if name not in LIVE_KEYS:
        why = "cannot change while the job runs" if name in keys() else "is no setting"
        raise BadInput(f"{name:.80} {why}. Those that can change are: {', '.join(LIVE_KEYS)}")
    if name == MIX:
        return _parse_weights(text)
    section, key = name.split(".")
    try:
        checked = Settings.model_validate({section: {key: convert(keys()[name].annotation, text)}})
    except ValidationError as error:
        raise BadInput(explain(error, {})[0][1]) from None
    value: Value = operator.attrgetter(name)(checked)
    if not isinstance(value, str) and value > (largest := MOST_REPLICAS if name == SIZE else _LARGEST):
        raise BadInput(f"{name} is {text:.80}, and should be at most {largest:g}")
    return value


def _parse_weights(text: str) -> str:
    with contextlib.suppress(ValueError):
        weights = [float(word) for word in text.strip("[] ").split(",")]
        if any(weights) and all(0 <= weight <= _LARGEST for weight in weights):
            return ",".join(map(str, weights))
    raise BadInput(f"{MIX} is {text!r:.80}, and should be a weight for each source, as in 0.7,0.3, and not all 0")
