import json
import re
import socket

import pytest

from tests.harness import FOREVER, wait_until
from tests.programs import get
from titan_elastic.cli import main
from titan_elastic.config.environment import split_address

INSPECTED = {"resilience.run_workload_inspector_server": True, "training.steps": FOREVER}


def test_it_follows_a_replica_from_waiting_to_training_and_changes_nothing(new_job, capsys):
    settings = INSPECTED | {"checkpoint.interval": 5, "fault_tolerance.absence_steps": FOREVER}
    job = new_job(size=2, settings=settings, faults=["kill:1@8"])
    job.start(0)
    url = job.wait_for("inspector.started")["url"]
    assert url.startswith("http://127.0.0.1:")
    wait_until(lambda: get(f"{url}/readyz") == (503, "waiting\n"), "it to wait")
    assert get(f"{url}/healthz")[0] == 200
    idle = [socket.create_connection(split_address(url)) for _ in range(100)]
    job.start(1)
    wait_until(lambda: json.loads(get(f"{url}/status")[1])["step"] > 14, "steps")
    status = json.loads(get(f"{url}/status")[1])
    assert (status["members"], status["healthy"], get(f"{url}/readyz")[0]) == ([0], True, 200)
    assert [incident["event"] for incident in status["incidents"]] == ["replica.dropped"]
    assert 'titan_elastic_member{replica="0",run="run",subject="1"} 0.0' in get(f"{url}/metrics")[1]
    logged = job.wait_for("step.committed", step=7)["grad_norm"]
    assert f"grad_norm: {logged:7.4f}" in job.replicas[0].output and status["grad_norm"] > 0 and status["mfu"] is None
    assert status["tokens_per_second"] > 0 and status["seconds_remaining"] > 0
    assert "Thread MainThread" in get(f"{url}/stacks")[1]
    assert [get(f"{url}/status", method=verb)[0] for verb in ("POST", "PUT", "DELETE")] == [501] * 3
    assert get(f"{url}/../job/secret")[0] == 404

    assert main(["status", str(job.folder)]) == 0
    screen = " ".join(capsys.readouterr().out.split())
    assert all(part in screen for part in ("Members: 0 Size: 2; missing: 1", "0 training", "1 down 7", "1 dropped"))
    assert "Last checkpoint: step" in screen
    job.stop()
    output = job.replicas[0].output
    assert re.search(r"step:  7 .* members: \[0, 1\]\n(?s:.*)step: 14 .* members: \[0\]\n", output)
    assert "\x1b" not in output and re.search(
        r"^\[elastic\] \d{4}-\S+ \S+ - INFO - Replica 0 interrupted", output, re.M
    )
    assert get(f"{url}/healthz")[0] == 0
    [connection.close() for connection in idle]


@pytest.mark.parametrize("how", ["gil", pytest.param("sleep", marks=pytest.mark.soak)])
def test_it_answers_while_the_trainer_hangs_and_shows_where(new_job, how):
    job = new_job(size=1, settings=INSPECTED | {"monitor.step_timeout_seconds": 1}, hooks=[("stick", 3, how)])
    job.start()
    url = job.wait_for("inspector.started")["url"]
    wait_until(lambda: get(f"{url}/healthz")[0] == 503, "the probe to fail")
    assert "monitor.step_timeout_seconds" in get(f"{url}/healthz")[1]
    assert get(f"{url}/readyz")[0] == 503
    assert json.loads(get(f"{url}/status")[1])["trainer"]["step"] == 3
    assert "in act" in get(f"{url}/stacks")[1]


def test_a_port_that_is_taken_or_a_bad_variable_costs_only_a_warning(new_job):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = new_job(size=1, settings=INSPECTED | {"inspector.port": taken.getsockname()[1]})
        job.start(
            environ={
                "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
                "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "absent",
            }
        )
        assert "OTEL_" in job.wait_for("run.warning")["message"]
        assert "inspector.port" in job.wait_for("run.warning", count=2)["message"]
        job.wait_for_members([0])
