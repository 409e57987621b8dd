"""The time to a given held-out loss between two hosts on a poor link, by our methods and by stock torchft's DiLoCo.

The target is the loss of synchronous training after `TARGET_STEP` steps of the workload's schedule. It needs root.
"""

import contextlib
import functools
import itertools
import math
import tempfile
from pathlib import Path

from benchmarks import methods, snapshots, stock_diloco, workload
from benchmarks.figures import named, paired
from benchmarks.kept import kept_or_measured
from benchmarks.slow_link import SlowLink
from benchmarks.systems import PlacedLighthouse
from tests.harness import Job, wait_until

MEGABITS = 10
ONE_WAY_SECONDS = 0.05
TARGET_STEP = 360
LAST_STEP = 900
"""Where the other runs are ended. Losses are not known until then, since validations would take the run's cores."""

OURS = {
    "streaming": methods.STREAMING | {"fault_tolerance.fragment_sync_delay": 7},
    "sparse": methods.SPARSE,
    "delayed": methods.sparse(30, 1 / 4, fragment_sync_delay=7),
}
_STREAMING = {"num_fragments": 2, "fragment_update_alpha": 0.5}
_GENTLE = {"outer_lr": 1.0, "outer_momentum": 0.5}
_DELAYED = _STREAMING | {"fragment_sync_delay": 14}
STOCK = {  # The docs show the name of the fastest.
    "not streaming, 30 steps, rate 1, momentum 0.5": _GENTLE | {"sync_steps": 30},
    "streaming, 30 steps, a delay of 14": _DELAYED | {"sync_steps": 30},
    "streaming, 30 steps, a delay of 14, rate 1, momentum 0.5": _DELAYED | _GENTLE | {"sync_steps": 30},
    "streaming, 60 steps, a delay of 14, rate 1, momentum 0.5": _DELAYED | _GENTLE | {"sync_steps": 60},
}


def _start_ours(job, link, copies):
    for replica in range(2):
        job.start(replica, hooks=[*link.hooks(replica), (snapshots.in_place_of_validations, copies, replica)])


def _start_stock(job, link, copies, settings, recipe):
    for replica in range(2):
        entry = functools.partial(stock_diloco.train, settings, recipe, job.scratch, replica, copies)
        environ = link.environ(replica) | {"TORCHFT_LIGHTHOUSE": f"http://{job.address}"}
        job.start(replica, hooks=link.hooks(replica), environ=environ, entry=entry)


def _train(folder, settings, stock, last_step):
    """Runs our trainer, or else the recipe `stock`, until there is a snapshot of that step. Gives all snapshots."""
    copies = snapshots.Snapshots(folder)
    with SlowLink(folder, ONE_WAY_SECONDS, MEGABITS) as link:
        lighthouse = PlacedLighthouse(link, settings["fault_tolerance.heartbeat_timeout_ms"], tick_ms=10)
        link.callback(lighthouse.shutdown)
        job = Job(folder / "run", size=2, settings=settings, lighthouse=lighthouse.address)
        link.enter_context(contextlib.closing(job))
        if stock:
            _start_stock(job, link, copies, settings, stock)
        else:
            _start_ours(job, link, copies)

        def is_done():
            failed = [replica for replica in job.replicas if replica.processes[0].exitcode]
            assert not failed, failed[0].output[-4000:]
            return any(step >= last_step for step, _, _ in copies.taken())

        wait_until(is_done, f"step {last_step}", patience=3600, every=0.5)
        assert not job.events("step.committed", members=lambda members: len(members) < 2), "a replica missed a step"
    return copies


def _curve(corpus, last_step, target=0.0, ours=None, stock=None):
    """Gives a run's points, up to the first that reaches the target."""
    settings = workload.training_settings(methods.SEEDS[0]) | workload.validation_settings() | (ours or {})
    settings["validation.freq"] = snapshots.INTERVAL
    paths = workload.text_paths(corpus, "reported")

    def measure():
        with tempfile.TemporaryDirectory() as scratch:
            return _train(Path(scratch), settings | paths, stock, last_step).validate(paths, until=target)

    key = settings | {"link": [MEGABITS, ONE_WAY_SECONDS], "stock": stock, "last_step": last_step, "target": target}
    return [snapshots.Point(*point) for point in kept_or_measured(key, measure)]


def _crossing(curve, target):
    """Gives the point at which the loss first falls to the target, on the line between two snapshots, or else None."""
    if curve[0].loss <= target:
        return curve[0]
    for before, after in itertools.pairwise(curve):
        if after.loss <= target:
            share = (before.loss - target) / (before.loss - after.loss)
            return snapshots.Point(*(a + share * (b - a) for a, b in zip(before, after, strict=True)))
    return None


def _reached(name, curve, target):
    """Gives the step and the seconds at which the run reached the target. Both are None if it did not."""
    point = _crossing(curve, target)
    print(f"{name}: {point or f'not reached, and ended at {curve[-1]}'}", flush=True)
    return {"steps": point and point.step, "seconds": point and point.seconds}


def time_to_a_loss(scratch):
    workload.write_corpus(scratch)
    curve = _curve(scratch, TARGET_STEP)
    target = curve[-1].loss
    runs = {"sync": _reached("sync", curve, target)}
    for name, method in OURS.items():
        runs[name] = _reached(name, _curve(scratch, LAST_STEP, target, ours=method), target)
    stock = {name: _reached(name, _curve(scratch, LAST_STEP, target, stock=STOCK[name]), target) for name in STOCK}
    best = min(stock, key=lambda name: stock[name]["seconds"] or math.inf)
    runs["stock"] = stock[best]
    found = {"target": target, "stock.recipe": best, "stock.all_seconds": [run["seconds"] for run in stock.values()]}
    for name, run in runs.items():
        found |= named(name, run | {"ratio": paired([run["seconds"]], [stock[best]["seconds"]])})
    return found
