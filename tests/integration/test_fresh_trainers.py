"""Where a fork cannot use the device, a supervisor starts each trainer as a new interpreter."""

import subprocess
import sys

import pytest

from tests.harness import ROOT, assert_valid, wait_until
from titan_elastic.config import environment
from titan_elastic.history.reader import HistoryTail
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.launch.trainer_process import Afresh, TrainerProcess
from titan_elastic.spool import flush

TRAINER = """
import time
from titan_elastic.launch import trainer_process as t
started, state, report = t.handed_over()
assert t.handed_over() is None
report(t.Report(why=t.Exit(outcome="failed", reason="error", message=f"{started} {t.os.environ['ATTEMPT']}")))
def stands_still():
    state.write(t.Activity(beats=1, step=7))
    time.sleep(600)
stands_still()
"""


def test_a_new_interpreter_reports_to_its_supervisor_as_a_fork_does(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", TRAINER])
    process = TrainerProcess(Afresh(12.5), WatchdogState(), {"ATTEMPT": "second"}, tmp_path / "stacks")
    wait_until(lambda: process.activity.beats or process.over(), "the trainer's first sign")
    ended = process.end(dump=True)
    assert (ended.step, ended.report.why.message) == (7, "12.5 second")
    assert flush(30) and "stands_still" in (tmp_path / "stacks").read_text()


@pytest.mark.soak
@pytest.mark.parametrize("entry", ["titan_elastic.train", "torchtitan.train"])
def test_a_recipe_that_spoils_every_fork_trains_and_is_restarted(tmp_path, monkeypatch, entry):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv(environment.FAULTS, "kill:0@7")
    monkeypatch.setenv(environment.LAUNCH_FOLDER, str(tmp_path))
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", entry, "--module", "tests.spoilt_forks", "--config", "elastic"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0 and done.stdout.count("A fork cannot use the GPU") == 1, done.stdout[-4000:]
    folder = tmp_path / "outputs" / "recipe"
    events = HistoryTail(folder).poll()
    assert [event["event"] for event in events].count("replica.restarted") == 1
    assert max(event["step"] for event in events if event["event"] == "step.committed") == 10
    assert_valid(folder)
