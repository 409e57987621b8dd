"""OpenTelemetry's providers and exporters. They are this process's own, not the global ones."""

import importlib
import logging
import os
import threading
import time
from concurrent.futures import wait
from typing import Any

import prometheus_client
from opentelemetry._logs import SeverityNumber
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from titan_elastic.config.otlp import Target
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.observe.narration import narrate
from titan_elastic.spool.console import say

_SCOPE = "titan_elastic"
_FLUSH_SECONDS = 1.4
_COMPLAINT_SECONDS = 300
_DATA = ("reads", "spans", "batches", "deal", "streams", "sources", "parts", "epochs", "left")
_BULK = ("event", "time", "pid", "phases", *_DATA)
_EXPORTERS = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "logs": ("_log_exporter", "OTLPLogExporter"),
}


def attributes(event: Event) -> dict[str, Any]:
    fields = {f"titan_elastic.{key}": value for key, value in event.items() if key not in _BULK and value is not None}
    return fields | {"process.pid": event["pid"]} | ({"host.name": event["host"]} if "host" in event else {})


class Ids(RandomIdGenerator):
    """Lets the next span take ids that other processes can work out too."""

    trace: int | None = None
    span: int | None = None

    def generate_trace_id(self) -> int:
        return self.trace or super().generate_trace_id()

    def generate_span_id(self) -> int:
        return self.span or super().generate_span_id()


class _Seldom(logging.StreamHandler):  # type: ignore[type-arg]
    """A log handler that seldom writes, since a collector that is down for a week must not fill the log."""

    _next = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() >= self._next:
            self._next = time.monotonic() + _COMPLAINT_SECONDS
            say("WARNING", f"Telemetry is being lost: {record.getMessage()[:300]}", self.stream)


class Telemetry:
    def __init__(self, settings: Settings, targets: dict[str, Target]) -> None:
        logging.getLogger("opentelemetry").addHandler(_Seldom())
        # Nothing here changes when a replica restarts, so a restart makes no new series.
        instance = f"{RunFolder(settings).name}/replica-{settings.fault_tolerance.replica_id}"
        resource = Resource.create({"service.name": "titan-elastic", "service.instance.id": instance})
        resource = resource.merge(OTELResourceDetector().detect())
        exporters = {signal: _exporter(signal, target) for signal, target in targets.items()}
        self.exports_traces, self._exports_logs = "traces" in targets, "logs" in targets

        self.ids = Ids()
        traces, logs = TracerProvider(resource=resource, id_generator=self.ids), LoggerProvider(resource)
        if self.exports_traces:
            traces.add_span_processor(BatchSpanProcessor(exporters["traces"]))
        if self._exports_logs:
            logs.add_log_record_processor(BatchLogRecordProcessor(exporters["logs"]))
        self._registry, self._scraping = prometheus_client.CollectorRegistry(), threading.Lock()
        readers: list[MetricReader] = [PrometheusMetricReader(scope_info_enabled=False, registry=self._registry)]
        if "metrics" in exporters:
            seconds = settings.telemetry.export_interval_seconds
            seconds = seconds or (None if os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") else 10)
            readers.append(PeriodicExportingMetricReader(exporters["metrics"], seconds and 1000 * seconds))
        metrics = MeterProvider(readers, resource)
        self.tracer, self.meter, self._logger = (
            traces.get_tracer(_SCOPE),
            metrics.get_meter(_SCOPE),
            logs.get_logger(_SCOPE),
        )
        self._providers = (traces, logs, metrics)

    def log(self, event: Event) -> None:
        if not self._exports_logs or (event["event"] == events.STEP_COMMITTED and event["rank"]):
            return
        line = narrate(event)
        severity = SeverityNumber.WARN if line and line.alarming else SeverityNumber.INFO
        self._logger.emit(
            timestamp=int(event["time"] * 1e9),
            event_name=f"titan_elastic.{event['event']}",
            severity_number=severity,
            severity_text=severity.name,
            body=line.text if line else event["event"],
            attributes=attributes(event),
        )

    def scrape(self) -> bytes:
        with self._scraping:
            return prometheus_client.generate_latest(self._registry)

    def flush(self) -> None:
        """Flushes every provider, for a limited time.

        `force_flush` ignores its timeout, so it runs in a thread that is left behind.
        """
        wait([in_background(provider.force_flush, "flush") for provider in self._providers], _FLUSH_SECONDS)


def _exporter(signal: str, target: Target) -> Any:
    module, name = _EXPORTERS[signal]
    package = f"opentelemetry.exporter.otlp.proto.{'grpc' if target.grpc else 'http'}"
    return getattr(importlib.import_module(f"{package}.{module}"), name)(endpoint=target.endpoint)
