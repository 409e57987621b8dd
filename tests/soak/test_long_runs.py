"""`make soak`. All use the demo config as it ships, under the launcher."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.harness import FOREVER
from tests.launching import Launch
from titan_elastic.history.verify import examine
from titan_elastic.launch.hardware import usable_cores

pytestmark = pytest.mark.soak


def test_ten_minutes_with_every_core_saturated_drop_no_one(tmp_path):
    with Launch(tmp_path / "run", "--replicas", "2", settings={"training.steps": FOREVER}) as launch:
        launch.wait_for("step.committed", step=25)  # The deadlines are learned on an idle machine.
        spin = [sys.executable, "-c", "import time\nend = time.time() + 600\nwhile time.time() < end: pass"]
        burners = [subprocess.Popen(spin) for _ in range(2 * usable_cores())]
        try:
            for burner in burners:
                burner.wait()
        finally:
            for burner in burners:
                burner.kill()
        steps = launch.events("step.committed")
        launch.process.send_signal(signal.SIGTERM)
        assert launch.process.wait(300) == 0
    print(f"{len(steps) // 2} steps; the longest took {max(event['seconds'] for event in steps):.1f} s")
    assert steps[-1]["time"] > time.time() - 120 and {tuple(event["members"]) for event in steps} == {(0, 1)}
    assert not [name for name in ("replica.dropped", "step.rejected", "rank.hung") if launch.events(name)]


def footprint(process):
    return process.memory_info().rss, process.num_fds(), process.num_threads(), len(process.net_connections())


def test_fifty_restarts_leak_nothing(tmp_path):
    with Launch(tmp_path / "run", "--replicas", "2", settings={"training.steps": FOREVER}) as launch:
        samples = []
        for restart in range(51):
            pid = launch.wait_for("replica.started", count=restart + 1, replica=1)["pid"]
            launch.wait_for("step.committed", count=2, pid=pid)
            victim, donor = psutil.Process(pid), psutil.Process(launch.events("replica.started", replica=0)[0]["pid"])
            samples.append([footprint(victim.parent()), footprint(donor), (0, len(launch.descendants()), 0, 0)])
            if restart < 50:
                victim.kill()
        launch.process.send_signal(signal.SIGTERM)
        assert launch.process.wait(300) == 0
    # The least of ten samples, since a save or a heal may be under way in any one.
    for who, name in enumerate(("supervisor", "donor", "process count")):
        early, late = ([min(s[who][i] for s in part) for i in range(4)] for part in (samples[15:25], samples[-10:]))
        print(f"{name} (bytes, descriptors, threads, sockets): {early} -> {late}")
        assert late[0] <= early[0] * 1.05 and all(
            after <= before for before, after in zip(early[1:], late[1:], strict=True)
        )
    assert len(launch.events("replica.restarted", in_process=True)) == 50
    assert examine(launch.folder)[1].word == "valid"


def test_a_clean_run_with_all_guards_on_skips_at_most_one_step_in_a_hundred_and_every_spike_is_caught(tmp_path):
    spikes = range(510, 560, 5)
    faults = [f"--fault=spike:{step % 2}@{step}" for step in spikes]
    with Launch(tmp_path / "run", "--replicas", "2", *faults, settings={"training.steps": 560}) as launch:
        assert launch.process.wait(1800) == 0
    skipped = [event["step"] for event in launch.events("data.skipped", replica=0)]
    print(f"skipped in the 500 clean steps: {[step for step in skipped if step <= 500]}")
    assert sum(step <= 500 for step in skipped) <= 5
    assert set(spikes) <= set(skipped)
    assert examine(launch.folder)[1].word == "valid"
