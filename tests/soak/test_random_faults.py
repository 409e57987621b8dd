"""Faults at random moments, so also during heals, saves and start-up. The plan is seeded; the timing cannot be."""

import contextlib
import random
import signal
import time

import psutil
import pytest

from tests.harness import FOREVER, wait_until
from tests.launching import send

pytestmark = pytest.mark.soak
SETTINGS = {
    "training.steps": FOREVER,
    "checkpoint.interval": 4,
    "fault_tolerance.timeout": "2s",
    "fault_tolerance.start_timeout_seconds": 2,
    "fault_tolerance.digest_interval": 3,
    "resilience.inprocess_restart": True,
    "resilience.max_restarts": 100,
}


def trainers(replica):
    with contextlib.suppress(psutil.Error):
        return [child for p in replica.processes if p.is_alive() for child in psutil.Process(p.pid).children()]
    return []


@pytest.mark.parametrize(
    ("seed", "ranks", "batch", "mode"),
    [(1, 1, "elastic", "async"), (2, 1, "fixed", "disabled"), (3, 2, "elastic", "async")],
)
def test_a_job_comes_through_random_faults_and_verifies(new_job, seed, ranks, batch, mode):
    rng = random.Random(seed)
    job = new_job(
        size=3, ranks=ranks, settings=SETTINGS | {"fault_tolerance.global_batch": batch, "checkpoint.async_mode": mode}
    )
    replicas, frozen = job.start_all(), []
    job.wait_for_members([0, 1, 2])
    for _ in range(40):
        kind = rng.choice(["rank", "rank", "replica", "term", "freeze", "lighthouse", "all"])
        victim = replicas[rng.randrange(3)]
        if kind == "rank":
            send(trainers(victim)[rng.randrange(ranks) :][:1], signal.SIGKILL)
        elif kind == "replica":
            victim.kill()
        elif kind == "term":
            victim.signal(signal.SIGTERM)
        elif kind == "freeze":
            send(stopped := trainers(victim), signal.SIGSTOP)
            frozen.append((time.monotonic() + rng.uniform(0.2, 6), stopped))
        elif kind == "lighthouse":
            job.lighthouse.kill(stay_down=rng.uniform(0, 1))
        else:
            send([trainer for replica in replicas for trainer in trainers(replica)], signal.SIGKILL)
        until = time.monotonic() + rng.choice([0.05, 0.5, 1.5, 3, 4]) * ranks
        while time.monotonic() < until:
            time.sleep(0.05)
            job.lighthouse.revive()
            send([p for wake, stopped in frozen if wake < time.monotonic() for p in stopped], signal.SIGCONT)
            frozen = [(wake, stopped) for wake, stopped in frozen if wake >= time.monotonic() - 0.2]
            replicas = [replica if replica.alive else job.start(n) for n, replica in enumerate(replicas)]
    send([process for _, stopped in frozen for process in stopped], signal.SIGCONT)

    def whole_again(since):
        job.lighthouse.revive()
        replicas[:] = [replica if replica.alive else job.start(n) for n, replica in enumerate(replicas)]
        return len(job.events("step.committed", members=[0, 1, 2], time=lambda t: t > since)) > 30

    since = time.time()
    wait_until(lambda: whole_again(since), "the whole group")
    job.stop()
    print(
        {
            name: len(job.events(name))
            for name in ("replica.healed", "step.rejected", "run.rolled_back", "checkpoint.saved")
        }
    )
    assert job.checkpoints()[-1] == job.surviving()[-1].step
    assert not job.events("checkpoint.damaged") and not job.events("replica.diverged")
    exits = job.events("run.exited", rank=lambda _: True)
    assert not [event for event in exits if event["reason"] not in ("signal", "killed", "error")]
    # All that may fail a rank is the death of its sibling.
    assert ranks > 1 or not [event for event in exits if event["reason"] == "error"]
    job.assert_valid()
