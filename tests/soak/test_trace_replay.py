"""`titan-elastic launch --trace`, on two replicas of the two-layer model."""

import json
import subprocess

import pytest

from tests.harness import FOREVER
from tests.launching import BIN, TINY_RECIPE, Launch, all_gone, config_without_a_model

pytestmark = pytest.mark.soak

# At 60 times its speed, a minute is a second. One replica is lost, and later both.
POOL = [(0, "add", "a"), (0, "add", "b"), (12, "remove", "a"), (14, "add", "c")]
POOL += [(70, "remove", "b"), (70, "remove", "c"), (73, "add", "d")]


@pytest.mark.parametrize("notice", [0, 8], ids=["with no notice", "with a notice"])
def test_whole_replicas_die_and_come_back_and_the_run_verifies(tmp_path, notice):
    trace = tmp_path / "pool.csv"
    trace.write_text("".join(f"{60_000 * minute},{action},{node}\n" for minute, action, node in POOL))
    replayed = ["--replicas=2", f"--trace={trace}", "--trace-speed=60", f"--notice-seconds={notice}"]
    settings = {"training.steps": FOREVER, "model.hf_assets_path": "none", "checkpoint.interval": 97}
    config = config_without_a_model(tmp_path)
    with Launch(
        tmp_path / "run", *replayed, "--max-restarts=0", *TINY_RECIPE, settings=settings, config=config
    ) as launch:
        launch.wait_for("trace.replayed", action="begin")
        first_trees = [each for each in launch.descendants() if "titan_elastic.train" in each.cmdline()]
        loaded = launch.wait_for("checkpoint.loaded")
        assert len(first_trees) >= 6 and all_gone(first_trees)
        launch.wait_for("step.committed", step=loaded["step"] + 200, members=[0, 1])
        launch.process.terminate()
        assert launch.process.wait(120) == 0, launch.output[-5000:]
    assert "Trace:    3 of 3 losses in 73 s" in launch.output
    assert any(event["time"] < loaded["time"] for event in launch.events("replica.healed") if event["step"])
    assert bool(launch.events("replica.dropped")) == bool(launch.events("run.rolled_back")) == (not notice)
    launch.assert_valid()

    found = json.loads(
        subprocess.check_output([BIN / "titan-elastic", "plan", "--json", *replayed, "--history", launch.folder])
    )
    starts = launch.events("trace.replayed", action="start")
    ready = [e for e in launch.events("replica.ready") if e["time"] > starts[0]["time"]]
    assert ready[0]["began"] == pytest.approx(starts[0]["time"], abs=0.5)
    assert 0 < found["given"]["goodput"] < found["given"]["capacity"] == pytest.approx(1 - (2 + 2 * 3) / (2 * 73))
