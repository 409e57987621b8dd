"""`titan-elastic launch --chaos`, on three replicas of the two-layer model."""

import collections
import contextlib
import statistics
import time

import psutil
import pytest

from tests.harness import semi_sync
from tests.launching import TINY_RECIPE, Launch, config_without_a_model
from titan_elastic.history.compare import compare_folders
from titan_elastic.protocol.faults import KINDS, LIGHTHOUSE, PLACES

MODES = {
    "synchronous": {},
    "fixed": {"fault_tolerance.global_batch": "fixed", "checkpoint.async_mode": "disabled"},
    "diloco": semi_sync(sync_steps=6, num_fragments=2, fragment_sync_delay=1, should_quantize=True),
    "sparse": semi_sync(sync_steps=6, sync_density=1 / 16, should_quantize=True, sync_bits=2, wait_for_slowest=False),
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


def note_memory(launch, sizes):
    with contextlib.suppress(psutil.Error):
        for process in [psutil.Process(launch.process.pid), *launch.descendants()]:
            if rss := process.memory_info().rss:
                sizes[process.pid].append(rss)


def growth(samples):
    """From the second quarter of a process's life to the last."""
    middle, late = (statistics.median(samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4]) for n in (1, 3))
    return late / middle


@pytest.mark.parametrize(
    ("mode", "seed", "steps"),
    [
        pytest.param("synchronous", 1081, 160, marks=pytest.mark.system),
        *(pytest.param(mode, seed, 1300, marks=pytest.mark.soak) for seed, mode in enumerate(MODES, 2)),
    ],
)
def test_a_job_finishes_and_verifies_under_chaos(tmp_path, mode, seed, steps):
    settings, sizes = SETTINGS | MODES[mode] | {"training.steps": steps}, collections.defaultdict(list)
    arguments = ["--replicas=3", f"--chaos={seed}", "--chaos-every=10", *TINY_RECIPE]
    with Launch(tmp_path / "run", *arguments, settings=settings, config=config_without_a_model(tmp_path)) as launch:
        deadline = time.monotonic() + 120 + steps
        while launch.process.poll() is None:
            assert time.monotonic() < deadline, launch.output[-5000:]
            note_memory(launch, sizes)
            time.sleep(1)
    assert launch.process.returncode == 0, launch.output[-5000:]
    assert f"--chaos {seed} --chaos-every 10" in launch.output
    faults = launch.events("fault.injected")
    moments = collections.Counter(m if m.isalpha() else "timed" for e in faults for m in e["fault"].split("+")[1:])
    kinds = collections.Counter(event["kind"] for event in faults)
    # The launcher, torchrun, the supervisors and the watchers. test_long_runs has a trainer that lives as long.
    growths = [growth(samples) for samples in sizes.values() if len(samples) >= 60]
    print(
        mode, len(faults), dict(kinds), dict(moments), f"{len(growths)} grew by at most {max(growths, default=0):.3f}"
    )
    # A fault strikes only once its replica is back, and a quick machine ends the short run within one outage of 5 s.
    # The kill of replica 1 and the hang of replica 2 are the first that take those away, so they strike at any pace.
    assert set(kinds) >= {"stall", "kill", "hang"} and launch.events("replica.restarted")
    assert launch.events("checkpoint.saved")[-1]["step"] == steps
    assert not launch.events("checkpoint.damaged") and not launch.events("replica.diverged")
    assert [
        e for e in launch.events("rank.failed") if "--fault" not in e["reason"] and "SIGKILL" not in e["reason"]
    ] == []
    if steps > 1000:
        assert set(moments) >= set(PLACES) and set(kinds) == {*KINDS, LIGHTHOUSE} - {"corrupt"}
        assert len(faults) >= steps / 13 and max(growths) < 1.05
    launch.assert_valid()


@pytest.mark.soak
@pytest.mark.parametrize(("seed", "replicas", "corrupt"), [(5, 3, False), (6, 4, True)], ids=["sound", "corrupt"])
def test_an_exact_job_under_chaos_ends_in_the_bits_of_a_clean_one(tmp_path, seed, replicas, corrupt):
    steps, config = 600, config_without_a_model(tmp_path)
    exact = {"fault_tolerance.global_batch": "exact", "debug.deterministic": True, "training.global_batch_size": 14}
    settings = SETTINGS | exact | {"training.steps": steps}
    checks = {"guards.cross_check_interval": 15} if corrupt else {}
    arguments = [f"--replicas={replicas}", f"--chaos={seed}", "--chaos-every=10", *["--fault=corrupt:2@300"] * corrupt]
    with Launch(tmp_path / "clean", "--replicas=1", *TINY_RECIPE, settings=settings, config=config) as clean:
        assert clean.process.wait(120 + steps) == 0, clean.output[-5000:]
    with Launch(tmp_path / "run", *arguments, *TINY_RECIPE, settings=settings | checks, config=config) as launch:
        assert launch.process.wait(120 + steps) == 0, launch.output[-5000:]
    kinds = collections.Counter(event["kind"] for event in launch.events("fault.injected"))
    print(dict(kinds))
    assert set(kinds) >= {"kill", "freeze", "hang", "raise", "nan"} and kinds.total() >= steps / 20
    assert {event["subject"] for event in launch.events("replica.corrupt")} == ({2} if corrupt else set())
    launch.assert_valid()
    _, comparison = compare_folders([tmp_path / "run"], [tmp_path / "clean"])
    assert (comparison.word, comparison.equal_step) == ("same", steps), "\n".join(comparison.lines())
