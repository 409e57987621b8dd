"""Every method through a storm of all kinds of fault, with a spare, resizes and commands. SOAK_SEED gives others."""

import collections
import itertools
import os
import random
import re
import time

import pytest

from tests.harness import FOREVER, semi_sync, wait_until
from tests.soak.cluster import SPARE, Cluster
from tests.soak.storm import Storm
from titan_elastic.config.schema import Settings
from titan_elastic.history.compare import compare_folders
from titan_elastic.history.verify import examine
from titan_elastic.protocol.chaos import plan_chaos
from titan_elastic.protocol.faults import OF_STORAGE

pytestmark = pytest.mark.soak
SEED = int(os.environ.get("SOAK_SEED", 0))
FAULTS = int(os.environ.get("SOAK_FAULTS", 130))
_PATIENCE = 150

# The rest is configs/demo.toml, with its monitor, guards, async saves and restarts in the process.
SETTINGS = {
    "model.flavor": "tiny",
    "training.seq_len": 64,
    "training.steps": FOREVER,
    "lr_scheduler.total_steps": FOREVER,
    "optimizer.lr": 0.003,
    "metrics.log_freq": 100,
    "checkpoint.interval": 48,
    "fault_tolerance.digest_interval": 12,
    "monitor.step_timeout_seconds": 7,
    # These tell bad hardware and bugs from bad luck. `launch --chaos` lifts them too.
    "guards.max_transient_faults": 0,
    "resilience.max_restarts": 100,
    "resilience.max_identical_failures": 100,
}
SHORT_TIMEOUTS = {"fault_tolerance.timeout": "2s", "fault_tolerance.heartbeat_timeout_ms": 400}
EXACT = {"fault_tolerance.global_batch": "exact", "debug.deterministic": True, "training.global_batch_size": 8}
METHODS = {
    "elastic": {},
    "fixed": {"fault_tolerance.global_batch": "fixed", "training.global_batch_size": 24} | SHORT_TIMEOUTS,
    "exact": EXACT,
    "checked": EXACT | {"guards.cross_check_interval": 15, "checkpoint.async_mode": "disabled"} | SHORT_TIMEOUTS,
    "sharded": SHORT_TIMEOUTS,
    "diloco": semi_sync(sync_steps=6, num_fragments=2, fragment_sync_delay=1, should_quantize=True),
    "local_sgd": semi_sync("local_sgd") | SHORT_TIMEOUTS,
    "sparse": semi_sync(sync_steps=6, sync_density=1 / 16, should_quantize=True, sync_bits=2, wait_for_slowest=False),
}


def inner_faults(seed, is_exact):
    """Gives faults that a trainer fires itself: hangs, bad numbers, and deaths in a heal, a save or a start."""
    settings = Settings().replace("fault_tolerance", group_size=SPARE + 1).replace("training", steps=20_000)
    left_out = (*OF_STORAGE, *("spike", "poison") * is_exact)
    return [str(fault) for fault in plan_chaos(seed, settings, every=70) if fault.kind not in left_out]


def wait_for_steps(cluster, *, of_all):
    """Waits until the job trains again. With `of_all`, every place must be taken, and a spare be current."""
    since, job = time.time(), cluster.job

    def trains():
        cluster.tend()
        commits = job.events("step.committed", time=lambda at: at > since)
        if not of_all:
            return len({commit["step"] for commit in commits}) >= 5
        # The history shows a resize late, if its storage was away then.
        if not commits or len(members := commits[-1]["members"]) != cluster.size:
            return False
        return all(
            job.events("spare.ready", replica=spare, time=lambda at, spare=spare: at > last_start(job, spare))
            for spare in cluster.wanted - {*members}
        )

    wait_until(trains, f"steps of {'the whole job' if of_all else 'anyone'} after {since}", _PATIENCE, 0.1)


def last_start(job, replica):
    return max((event["time"] for event in job.events("replica.started", replica=replica)), default=0)


def finish(cluster):
    """Ends the run a little further on, and gives its last step."""
    steps = (cluster.job.events("step.committed")[-1]["step"] // 12 + 10) * 12
    command = cluster.ctl("set", "training.steps", steps)

    def has_finished():
        cluster.is_scheduling = not cluster.job.events("run.exited", outcome="finished")
        cluster.tend()
        assert not command.poll()
        return not cluster.is_scheduling and not any(replica.alive for replica in cluster.replicas.values())

    wait_until(has_finished, "the end of the run", _PATIENCE, 0.1)
    return steps


def assert_valid_but_for_lost_lines(cluster):
    """`verify` may miss only the lines that a loss of power took. Says whether it does."""
    verdict = examine(cluster.job.folder)[1]
    doubts = [doubt for of_a_rule in verdict.doubts.values() for doubt in of_a_rule]
    print("verify:", verdict.word, doubts)
    assert not verdict.violations and not verdict.unread, "\n".join(verdict.lines())
    for doubt in doubts:
        named = {int(replica) for replica in re.findall(r"replica[ -](\d+)", doubt)}
        assert doubt.endswith("history is missing") and named & cluster.lost_lines, "\n".join(verdict.lines())
    return bool(doubts)


@pytest.mark.parametrize("method", METHODS)
def test_a_job_comes_through_a_storm_and_verifies(tmp_path, new_job, method):
    seed, settings = SEED * len(METHODS) + list(METHODS).index(method), SETTINGS | METHODS[method]
    is_exact = EXACT.items() <= settings.items()
    with Cluster(tmp_path, settings, 1 + (method == "sharded"), inner_faults(seed, is_exact)) as cluster:
        job, storm = cluster.job, Storm(cluster, random.Random(seed), tmp_path / "storm.jsonl")
        for bursts in itertools.count():
            if storm.has_done_everything and storm.struck.total() + len(job.events("fault.injected")) >= FAULTS:
                break
            assert bursts < FAULTS, f"Some command is never done: {storm.done}"
            wait_for_steps(cluster, of_all=bursts % 3 == 0)
            storm.burst()
        wait_for_steps(cluster, of_all=True)
        steps = finish(cluster)
    inner = collections.Counter(event["kind"] for event in job.events("fault.injected"))
    print(method, f"{steps} steps, {storm.struck.total()} + {inner.total()} faults", dict(inner), dict(+storm.done))
    print(collections.Counter((event["outcome"], event["reason"]) for event in job.events("run.exited")))
    assert job.checkpoints()[-1] == steps
    assert not job.events("checkpoint.damaged") and not job.events("replica.diverged")
    assert not job.events("cross_check.failed") and not job.events("run.exited", outcome="fatal")
    has_gaps = assert_valid_but_for_lost_lines(cluster)
    if is_exact:
        clean = new_job("clean", size=1)
        clean.settings = job.settings | {"training.steps": steps, "fault_tolerance.group_size": 1}
        clean.start().finish(120 + steps)
        _, comparison = compare_folders([job.folder], [clean.folder])
        words = ("same", "cannot tell") if has_gaps else ("same",)
        assert comparison.equal_step == steps and comparison.word in words, "\n".join(comparison.lines())
