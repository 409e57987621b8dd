"""Where telemetry goes: `[telemetry]` first, then the standard `OTEL_*` variables."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from titan_elastic.config.schema import Telemetry

_OTLP = r"OTEL_EXPORTER_OTLP_((TRACES|METRICS|LOGS)_)?"
_PROTOCOL = _OTLP + "PROTOCOL"
_EXEMPLARS = "OTEL_METRICS_EXEMPLAR_FILTER"
_QUEUE_SIZE, _BATCH_SIZE = 2048, 512  # OpenTelemetry's defaults.
_ABOVE_ZERO = r"(?=.*[1-9])"
_USABLE = {
    _PROTOCOL: r"grpc|http/protobuf",
    _OTLP + "COMPRESSION": r"gzip|deflate",
    _OTLP + "TIMEOUT": r"\d+(\.\d*)?",
    r"OTEL_((SPAN|EVENT|LINK|LOGRECORD)_)?(ATTRIBUTE|EVENT|LINK)_(COUNT|VALUE_LENGTH)_LIMIT": r"\d*",
    r"OTEL_(BSP|BLRP)_(SCHEDULE_DELAY|MAX_QUEUE_SIZE|MAX_EXPORT_BATCH_SIZE)": _ABOVE_ZERO + r"\d{1,18}",
    r"OTEL_METRIC_EXPORT_INTERVAL": _ABOVE_ZERO + r"\d+(\.\d*)?|inf(inity)?",
    _EXEMPLARS: r"always_on|always_off|trace_based",
}
"""The values that Python's SDK takes, by variable. Other SDKs take more, such as `http/json`, `zstd` and `10s`."""


class Target(NamedTuple):
    grpc: bool
    endpoint: str | None
    """The URL to export to, or None where the exporter finds it in the environment."""


def targets(settings: Telemetry, warn: Callable[[str], None] = lambda _: None) -> dict[str, Target]:
    """Gives the target of each of `traces`, `metrics` and `logs` that is exported.

    It first sets aside the variables that the SDK would fail on, for this process and its children. So it has to be
    called before torchft is imported: that imports the SDK, which reads some of them at once. Only the first
    call finds any to `warn` of.
    """
    warnings = [*_set_aside_unusable(), *_fit_batches_to_queues()]
    found = _targets(settings)
    if found and os.environ.get("LOCAL_RANK", "0") == "0":
        for warning in warnings:
            warn(warning)
    return found


def _set_aside_unusable() -> list[str]:
    """Puts the default in place of each unusable value, and gives a warning for each that this changes.

    A cluster sets these variables for all its programs, so no value of theirs is a reason not to train.
    """
    warnings = []
    for name, given in sorted(os.environ.items()):
        usable = next((values for names, values in _USABLE.items() if re.fullmatch(names, name)), None)
        if usable is None or re.fullmatch(usable, value := given.strip().lower(), re.ASCII):
            continue
        del os.environ[name]
        if value and re.fullmatch(_PROTOCOL, name):
            # OTLP over HTTP has one port and one path for JSON and protobuf. Unset, a wider `grpc` might apply.
            os.environ[name] = "http/protobuf"
        if value not in ("", "none"):
            instead = os.environ.get(name, "the default")
            warnings.append(f"{name} is {given!r}, which Python's OpenTelemetry cannot use. Telemetry uses {instead}")
    if _EXEMPLARS in os.environ:  # The SDK takes any letter case in the other variables, and not in this one.
        os.environ[_EXEMPLARS] = os.environ[_EXEMPLARS].strip().lower()
    return warnings


def _fit_batches_to_queues() -> list[str]:
    """Lowers the size of a batch that is larger than its queue, which the SDK refuses, and gives a warning for each."""
    warnings = []
    for processor in ("BSP", "BLRP"):
        queue, batch = f"OTEL_{processor}_MAX_QUEUE_SIZE", f"OTEL_{processor}_MAX_EXPORT_BATCH_SIZE"
        if int(os.environ.get(batch, _BATCH_SIZE)) > (room := int(os.environ.get(queue, _QUEUE_SIZE))):
            os.environ[batch] = str(room)
            warnings.append(f"{batch} may not exceed {queue}. Telemetry uses {room} for both")
    return warnings


def _targets(settings: Telemetry) -> dict[str, Target]:
    if settings.enable is False or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return {}
    found = {}
    for signal in ("traces", "metrics", "logs"):
        exporters = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").lower().replace(",", " ").split()
        wanted = settings.enable or settings.endpoint or _variable(signal, "ENDPOINT")
        if "otlp" in exporters or (wanted and not exporters):
            protocol = settings.protocol or _variable(signal, "PROTOCOL").lower() or "http/protobuf"
            base, grpc = settings.endpoint, protocol == "grpc"
            found[signal] = Target(grpc, base if grpc or not base else f"{base.rstrip('/')}/v1/{signal}")
    return found


def _variable(signal: str, name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return (specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")).strip()
