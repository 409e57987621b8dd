"""Values of `OTEL_*` that a cluster sets for other programs, and that Python's SDK fails on."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest

from tests.harness import wait_until
from titan_elastic.config import otlp
from titan_elastic.config.schema import Settings
from titan_elastic.launch.preflight import check_files
from titan_elastic.observe.telemetry import Telemetry

READ_ON_IMPORT = {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "-1", "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "4k"}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


def export_a_span(receiver):
    telemetry = Telemetry(Settings(), otlp.targets(Settings().telemetry, lambda text: print(text, file=sys.stderr)))
    telemetry.tracer.start_span("step").end()
    for provider in telemetry._providers:
        provider.shutdown()
    wait_until(lambda: receiver.spans("step"), "the span")


@pytest.mark.parametrize(
    ("protocol", "name", "value"),
    [
        ("http/protobuf", "OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("http/protobuf", "OTEL_EXPORTER_OTLP_PROTOCOL", "http"),
        ("grpc", "OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("grpc", "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "10s"),
        ("http/protobuf", "OTEL_SPAN_EVENT_COUNT_LIMIT", "-1"),
        ("http/protobuf", "OTEL_BSP_SCHEDULE_DELAY", "0"),
        ("http/protobuf", "OTEL_METRIC_EXPORT_INTERVAL", "0"),
        ("http/protobuf", "OTEL_METRICS_EXEMPLAR_FILTER", "with_sampled_trace"),
    ],
)
def test_telemetry_still_arrives_after_one_warning(collector, tmp_path, capsys, protocol, name, value):
    receiver = collector(protocol)
    os.environ.update({"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol})
    os.environ[name] = value
    check_files(Settings().replace("job", dump_folder=str(tmp_path)))
    export_a_span(receiver)
    line = rf"^\[elastic] [-\d]+ [:,\d]+ - WARNING - {name} is {value!r}"
    assert len(re.findall(line, capsys.readouterr().err, re.MULTILINE)) == 1


@pytest.mark.parametrize(
    ("name", "value", "warnings"),
    [
        ("OTEL_METRICS_EXEMPLAR_FILTER", "ALWAYS_ON", 0),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "100", 1),
        ("OTEL_BLRP_MAX_EXPORT_BATCH_SIZE", "9999", 1),
    ],
)
def test_a_value_that_the_sdk_takes_only_once_adjusted_costs_no_telemetry(collector, capsys, name, value, warnings):
    receiver = collector("http/protobuf")
    os.environ.update({"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url, name: value})
    export_a_span(receiver)
    assert capsys.readouterr().err.count("may not exceed") == warnings


def test_json_for_one_signal_does_not_become_the_others_grpc():
    os.environ.update(OTEL_EXPORTER_OTLP_PROTOCOL="grpc", OTEL_EXPORTER_OTLP_LOGS_PROTOCOL="http/json")
    found = otlp.targets(Settings().replace("telemetry", enable=True).telemetry)
    assert {signal: target.grpc for signal, target in found.items()} == {"traces": True, "metrics": True, "logs": False}


def test_usable_values_stay_and_no_compression_needs_no_warning(collector, capsys):
    receiver = collector("grpc")
    usable = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": " GRPC",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "20.5",
        "OTEL_EXPORTER_OTLP_LOGS_COMPRESSION": "gzip",
        "OTEL_ATTRIBUTE_COUNT_LIMIT": "",
        "OTEL_SPAN_LINK_COUNT_LIMIT": "0",
        "OTEL_BSP_MAX_QUEUE_SIZE": "4096",
        "OTEL_PROPAGATORS": "xray",
    }
    os.environ.update(usable, OTEL_EXPORTER_OTLP_COMPRESSION="none")
    export_a_span(receiver)
    assert usable.items() <= os.environ.items() and "Telemetry uses" not in capsys.readouterr().err


def test_the_sdk_can_be_imported_after_the_checks_of_a_job_that_exports_nothing(tmp_path, capsys):
    os.environ.update(READ_ON_IMPORT)
    command = [sys.executable, "-c", "import opentelemetry.sdk.trace"]
    assert "must be a non-negative integer" in subprocess.run(command, capture_output=True, text=True).stderr
    check_files(Settings().replace("job", dump_folder=str(tmp_path)))
    assert subprocess.run(command).returncode == 0 and not capsys.readouterr().err
