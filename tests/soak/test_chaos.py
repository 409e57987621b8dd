"""`titan-elastic launch --chaos`, on three replicas of the two-layer model."""

import collections
import contextlib
import re
import statistics
import time

import psutil
import pytest

from tests.harness import DEMO, semi_sync
from tests.launching import Launch

MODES = {
    "synchronous": {},
    "fixed": {"fault_tolerance.global_batch": "fixed", "checkpoint.async_mode": "disabled"},
    "diloco": semi_sync(sync_steps=6, num_fragments=2, fragment_sync_delay=1, should_quantize=True),
}
SETTINGS = {
    "checkpoint.interval": 12,
    "fault_tolerance.timeout": "2s",
    "fault_tolerance.digest_interval": 5,
    "monitor.step_timeout_seconds": 3,
    "monitor.min_timeout_seconds": 3,
    "metrics.log_freq": 100,
    "model.hf_assets_path": "none",
    "training.seq_len": 64,
}


def largest_process(launch):
    sizes = [0]
    for process in launch.descendants():
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return max(sizes)


@pytest.mark.parametrize(
    ("mode", "seed", "steps"),
    [
        pytest.param("synchronous", 1, 160, marks=pytest.mark.system),
        *(pytest.param(mode, seed, 1300, marks=pytest.mark.soak) for seed, mode in enumerate(MODES, 2)),
    ],
)
def test_a_job_finishes_and_verifies_under_chaos(tmp_path, mode, seed, steps):
    settings, sizes = SETTINGS | MODES[mode] | {"training.steps": steps}, []
    arguments = ["--replicas=3", f"--chaos={seed}", "--chaos-every=10", "--module=tests.tiny_model", "--config=recipe"]
    config = tmp_path / "demo-without-its-model.toml"
    config.write_text(re.sub(r"(?s)\[model\].*?(?=\[lr_scheduler)", "", DEMO.read_text()))
    with Launch(tmp_path / "run", *arguments, settings=settings, config=config) as launch:
        deadline = time.monotonic() + 120 + steps
        while launch.process.poll() is None:
            assert time.monotonic() < deadline, launch.output[-5000:]
            sizes.append(largest_process(launch))
            time.sleep(1)
    assert launch.process.returncode == 0, launch.output[-5000:]
    assert f"--chaos {seed} --chaos-every 10" in launch.output
    faults = launch.events("fault.injected")
    moments = collections.Counter(m if m.isalpha() else "timed" for e in faults for m in e["fault"].split("+")[1:])
    middle, late = (statistics.median(sizes[len(sizes) * n // 4 : len(sizes) * (n + 1) // 4]) for n in (1, 3))
    print(
        mode,
        len(faults),
        dict(collections.Counter(e["kind"] for e in faults)),
        dict(moments),
        f"memory {late / middle:.3f}",
    )
    assert len(faults) >= steps / 13
    assert launch.events("checkpoint.saved")[-1]["step"] == steps
    assert not launch.events("checkpoint.damaged") and not launch.events("replica.diverged")
    assert [
        e for e in launch.events("rank.failed") if "--fault" not in e["reason"] and "SIGKILL" not in e["reason"]
    ] == []
    assert steps < 1000 or late < 1.05 * middle
    launch.assert_valid()
