"""DiLoCo with one of two replicas four times slower: the pace that the other keeps, and the work that is not lost."""

import collections
import contextlib
import itertools
import statistics
import time
from typing import NamedTuple

from benchmarks import workload
from benchmarks.figures import REPEATS
from tests.harness import Job, semi_sync

SLOWDOWN = 4
SYNC_STEPS = (8, 32)
STEPS = 256
_WARM_UP_STEPS = 64
_FAST, _SLOW = 0, 1


class Run(NamedTuple):
    pace: float
    """The fast replica's committed batches a second, after the warm-up."""
    step_seconds: float
    """The slow replica's inner step: the lower quartile, since many of its steps may have a sync before them."""
    committed: float
    """The share of the slow replica's batches that were committed, in the whole run. All have the same tokens."""


def slow_down_and_note(factor, path):
    """A hook, which makes each inner step take `factor` times as long, and notes when its computation ended.

    The fault `slow` stretches only the passes. This also stretches the optimizer, and the work between two steps.
    """
    from torchtitan.trainer import Trainer

    pauses, ended = collections.deque(maxlen=32), None

    def train_step(self, batches, original=Trainer.train_step):
        nonlocal ended
        began = time.monotonic()
        if ended:
            pauses.append(began - ended)
        try:
            original(self, batches)
        finally:  # A step that a guard skips was computed too.
            with path.open("a") as file:
                print(time.monotonic(), file=file)
            # The longer pauses have a sync in them.
            time.sleep((factor - 1) * (time.monotonic() - began + min(pauses, default=0.0)))
            ended = time.monotonic()

    Trainer.train_step = train_step


def _run(folder, method, slowdown):
    settings = workload.training_settings(seed=0) | method
    settings |= {"training.steps": STEPS, "training.dataset_path": folder.parent / "training.jsonl"}
    with contextlib.closing(Job(folder, size=2, settings=settings)) as job:
        for replica, factor in ((_FAST, 1), (_SLOW, slowdown)):
            job.start(replica, hooks=[(slow_down_and_note, factor, job.scratch / f"computed-{replica}")])
        for replica in job.replicas:
            replica.finish(patience=900)
        job.assert_valid()
        first, *later = job.events("step.committed", replica=_FAST, step=lambda step: step >= _WARM_UP_STEPS)
        brought = sum(len(commit["batches"]) for commit in job.events("step.committed", replica=_SLOW))
    computed = [float(line) for line in (job.scratch / f"computed-{_SLOW}").read_text().split()]
    return Run(
        pace=sum(len(commit["batches"]) for commit in later) / (later[-1]["time"] - first["time"]),
        step_seconds=statistics.quantiles([after - before for before, after in itertools.pairwise(computed)])[0],
        committed=brought / len(computed),
    )


def with_a_slow_replica(scratch):
    """Each ratio is to a healthy run of the same repeat, since the machine's speed drifts."""
    workload.write_corpus(scratch)
    found = collections.defaultdict(list)
    for sync_steps, repeat in itertools.product(SYNC_STEPS, range(REPEATS)):
        print(f"sync_steps {sync_steps}, repeat {repeat + 1} of {REPEATS}", flush=True)
        healthy = _run(scratch / f"{sync_steps}-{repeat}", semi_sync(sync_steps=sync_steps), slowdown=1)
        for name, waits in (("waiting", True), ("not_waiting", False)):
            method = semi_sync(sync_steps=sync_steps, wait_for_slowest=waits)
            run = _run(scratch / f"{sync_steps}-{repeat}-{name}", method, SLOWDOWN)
            found["slowdown"].append(run.step_seconds / healthy.step_seconds)
            found[f"{sync_steps}.{name}.pace"].append(run.pace / healthy.pace)
            found[f"{sync_steps}.{name}.committed"].append(run.committed)
    return found
