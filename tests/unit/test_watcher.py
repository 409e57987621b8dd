"""A real watcher, beside a history that the test writes."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from tests.collector import fields
from tests.harness import free_port, wait_until
from tests.histories import read_history
from tests.programs import get
from titan_elastic import spool
from titan_elastic.config.schema import Settings
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.watchdog_state import Activity, WatchdogState
from titan_elastic.launch.watcher import start_watcher
from titan_elastic.observe.inspector import Inspector
from titan_elastic.observe.status import Status


@pytest.fixture
def watch(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "OTEL_BSP_SCHEDULE_DELAY": "10"}.items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:

        def start(folder, state=None, port=0):
            settings = Settings().replace("job", dump_folder=str(folder)).replace("telemetry", step_interval=1)
            settings = settings.replace("resilience", run_workload_inspector_server=True)
            watcher = start_watcher(settings.replace("inspector", port=port), state or WatchdogState())
            stack.callback(watcher.stop)
            return watcher

        yield start


def commit(folder, *steps, name="replica-0-rank-0"):
    history = HistoryWriter(folder, name, replica=0, rank=0)
    for step in steps:
        history.emit("step.committed", step=step, members=[0], loss=1.0, tokens=8, seconds=0.1, phases={})
    assert spool.flush(60)


def committed(url):
    return re.findall(r"^titan_elastic_steps_committed_total\S* (\S+)", get(f"{url}/metrics")[1], re.MULTILINE)


def test_a_killed_watcher_comes_back_on_its_port_with_its_counts_and_repeats_no_span(
    watch, tmp_path, collector, monkeypatch
):
    receiver = collector("http/protobuf")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    commit(tmp_path, 100)
    watcher = watch(tmp_path)
    url = wait_until(lambda: [e["url"] for e in read_history(tmp_path) if "url" in e], "the inspector")[0]
    commit(tmp_path, 1, 2)
    notes = Path(f"/proc/self/fd/{watcher._descriptors['notes']}")
    wait_until(
        lambda: len(receiver.spans("step")) == 2 and len(json.loads(notes.read_text())["exported"]) == 2, "spans"
    )
    watcher._process.kill()
    commit(tmp_path, 3)
    wait_until(lambda: len(receiver.spans("step")) >= 3, "the next watcher")
    assert committed(url) == ["3.0"]
    wait_until(lambda: any("lost its watcher" in e.get("message", "") for e in read_history(tmp_path)), "a warning")
    watcher.stop()
    assert [fields(span)["step"] for span in receiver.spans("step")] == [1, 2, 3]
    assert get(f"{url}/healthz")[0] == 0


def test_a_member_counts_as_training_only_once_its_present_process_has_taken_a_step(tmp_path):
    status, state = Status(), WatchdogState()
    inspector = Inspector(Settings().replace("job", dump_folder=str(tmp_path)), 0, status, state, lambda: None)

    def probes_after(name, **fields):
        own = {"replica": 0, "rank": 0, "pid": 1, "host": "a", "time": 0, "step": 4, "members": [0]}
        status.observe({"event": name, **own, **fields})
        return [get(f"{inspector.url}/{probe}")[0] for probe in ("readyz", "trainz")]

    with contextlib.closing(inspector):
        for first_step, its_fields in (("step.committed", {"step": 5}), ("leg.progressed", {"inner_step": 5})):
            assert probes_after("replica.started") == [503, 503]
            assert probes_after("replica.joined", subject=0, reason="healed") == [200, 503]
            assert probes_after("leg.progressed", inner_step=4) == [200, 503]
            assert probes_after(first_step, **its_fields) == [200, 200]
            assert probes_after("quorum.waiting", reason="No lighthouse") == [503, 503]
        assert probes_after("replica.started") == [503, 503]
        state.write(Activity(committed=6))  # The history is behind.
        assert get(f"{inspector.url}/trainz")[0] == 200


@pytest.mark.system
@pytest.mark.parametrize("trouble", ["ESTALE", "hang"])
def test_a_watcher_that_starts_during_an_outage_answers_its_probes_and_catches_up(watch, mount, trouble):
    disk, state, port = mount(), WatchdogState(), free_port()
    url = f"http://127.0.0.1:{port}"
    commit(disk.behind, 100)
    with disk.failing(trouble):
        watcher = watch(disk.path, state, port)
        first = watcher._process
        wait_until(lambda: get(f"{url}/healthz") == (200, "ok\n"), "the probe")
        assert get(f"{url}/readyz") == (503, "starting\n")
        commit(disk.behind, 1, 2)
        state.write(Activity(beats=1, step=3, committed=2))
        assert get(f"{url}/readyz")[0] == 200
        assert json.loads(get(f"{url}/status")[1])["trainer"]["step"] == 3
        state.write(Activity(beats=2, limit=0.1, section="step"))
        wait_until(lambda: get(f"{url}/healthz")[0] == 503, "the probe to notice a hung trainer")
    wait_until(lambda: committed(url) == ["2.0"], "the history")
    assert watcher._process is first
