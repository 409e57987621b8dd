"""What an exact batch and cross-checks cost, and how far shares that follow pace make up for a slow member."""

import contextlib
import functools
import itertools
import signal
import statistics
import time

from benchmarks.figures import DEMO_MODEL, REPEATS, paired
from benchmarks.turns import mean_step_in_a_turn
from tests.harness import FOREVER, Job

_SETTINGS = DEMO_MODEL | {"training.steps": FOREVER, "debug.deterministic": True}
_BATCH = "fault_tolerance.global_batch"
_SHARE_SECONDS = 0.25


def _gaps(job, first, last):
    """Gives the seconds from each of replica 0's commits to the next, by the later one's step."""
    job.wait_for("step.committed", replica=0, step=last, patience=900)
    commits = job.events("step.committed", replica=0, step=lambda step: first <= step <= last)
    return {later["step"]: later["time"] - earlier["time"] for earlier, later in itertools.pairwise(commits)}


def _signal(job, number):
    for replica in job.replicas:
        replica.signal(number)


def _turn(job):
    def times():
        return [event["time"] for event in job.events("step.committed", replica=0)]

    return mean_step_in_a_turn(functools.partial(_signal, job), times)


def against_fixed(scratch):
    """One share a replica. Both jobs stay alive, and one is stopped while the other runs."""
    found = {}
    for size in (2, 3):
        with contextlib.ExitStack() as stack:
            jobs = []
            for batch in ("exact", "fixed"):
                job = Job(scratch / f"{batch}-{size}", size=size, settings=_SETTINGS | {_BATCH: batch})
                jobs.append(stack.enter_context(contextlib.closing(job)))
                job.start_all()
                _gaps(job, 1, 4)
                _signal(job, signal.SIGSTOP)
            turns = [[_turn(job) for job in jobs] for _ in range(6 * REPEATS)]
            assert not any(job.events("step.rejected") for job in jobs)
        exact, fixed = zip(*turns, strict=True)
        found |= {f"{size}.ratio": paired(exact, fixed), f"{size}.fixed_step": statistics.median(fixed)}
    return found


def sleep_in_each_pass(seconds):
    """A hook. The replicas share two cores, so a sleep stands for the device's time."""
    from torchtitan.training_engine import TrainingEngine

    original = TrainingEngine._non_pp_forward_backward_microbatch

    def slowed(*arguments, **named):
        time.sleep(seconds)
        return original(*arguments, **named)

    TrainingEngine._non_pp_forward_backward_microbatch = slowed


def _paced_step(folder, batch, slowdown):
    settings = {"training.steps": FOREVER, "debug.deterministic": True, "training.global_batch_size": 24, _BATCH: batch}
    with contextlib.closing(Job(folder, size=3, settings=settings)) as job:
        for replica, factor in enumerate((1, slowdown, 1)):
            job.start(replica, hooks=[(sleep_in_each_pass, factor * _SHARE_SECONDS)])
        return statistics.median(_gaps(job, 3, 8).values())


def with_a_slow_member(scratch):
    """12 shares on 3 replicas, of which one is four times slower. Gives a step in healthy steps."""
    found = {}
    for batch in ("exact", "fixed"):
        runs = [[_paced_step(scratch / f"{batch}-{n}-{by}", batch, by) for by in (1, 4)] for n in range(REPEATS)]
        found[batch] = [slow / healthy for healthy, slow in runs]
    return found


def cross_checks(scratch):
    """A hundredth of a step is too little to show between runs, so checked steps are compared with their neighbours."""
    interval, found = 8, {}
    for title, size, spares, batch in (
        ("members", 2, 0, "elastic"),
        ("exact", 2, 0, "exact"),
        ("spare", 1, 1, "elastic"),
    ):
        settings = _SETTINGS | {"guards.cross_check_interval": interval, _BATCH: batch}
        with contextlib.closing(Job(scratch / title, size=size, settings=settings)) as job:
            job.start_all()
            for spare in range(size, size + spares):
                job.start(spare, settings={"fault_tolerance.spare": True})
            checked = range(2 * interval + 1, (4 * REPEATS + 2) * interval, interval)
            gaps = _gaps(job, interval, checked[-1] + interval)
            passed = job.events("cross_check.passed", step=lambda step, checked=checked: step in checked)
            assert [event["replicas"] for event in passed] == [[0, 1]] * len(checked)
        # The steps after a check count too: a spare has fallen behind, and the next batch may not have been read.
        found[title] = [
            sum(gaps[step + n] for n in range(3)) / statistics.median(gaps[step + n] for n in range(3, interval)) - 3
            for step in checked
        ]
    return found
