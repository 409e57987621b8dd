"""What a spare costs the members while it stands by, and how long its takeover lasts."""

import contextlib
import itertools
import signal
import statistics
import time

from benchmarks.figures import DEMO_MODEL, REPEATS, named
from tests.harness import FOREVER, Job

_SPARE = {"fault_tolerance.spare": True}
_SETTINGS = DEMO_MODEL | {"training.steps": FOREVER}
_STEPS = 8


def _from_now(job, **fields):
    now = time.time()
    return job.wait_for("step.committed", time=lambda at: at > now, **fields)["step"]


def _gaps(job, replica, first, **fields):
    """Gives the seconds between that replica's commits, for some steps after `first`."""
    job.wait_for("step.committed", replica=replica, step=first + _STEPS, **fields)
    commits = job.events("step.committed", replica=replica, step=lambda step: first <= step <= first + _STEPS)
    return [later["time"] - earlier["time"] for earlier, later in itertools.pairwise(commits)]


def _standing_by(scratch):
    """One member, so that it and its spare have a core each. The spare is frozen and woken in turns."""
    ratios, longest = [], []
    with contextlib.closing(Job(scratch / "idle", size=1, settings=_SETTINGS)) as job:
        job.start(0)
        spare = job.start(1, settings=_SPARE)
        for _ in range(2 * REPEATS):
            beside = statistics.median(_gaps(job, 0, _from_now(job, spares=[1])))
            spare.signal(signal.SIGSTOP)
            longest.append(max(_gaps(job, 0, _from_now(job) - 1)) / beside)
            ratios.append(beside / statistics.median(_gaps(job, 0, _from_now(job))))
            spare.signal(signal.SIGCONT)
    return {"standing_by": ratios, "frozen": longest}


def _taking_over(scratch, title, number):
    longest, short = [], []
    with contextlib.closing(Job(scratch / title, size=2, settings=_SETTINGS)) as job:
        replicas, member, spare = [*job.start_all(), job.start(2, settings=_SPARE)], 1, 2
        for _ in range(REPEATS):
            usual = statistics.median(_gaps(job, 0, _from_now(job, spares=[spare])))
            first = _from_now(job, replica=0)
            time.sleep(usual / 2)
            replicas[member].signal(number)
            longest.append(max(_gaps(job, 0, first)) / usual)
            short.append(len(job.events("step.committed", members=[0], step=lambda step, first=first: step > first)))
            replicas[member].wait()
            replicas[member], member, spare = job.start(member, settings=_SPARE), spare, member
    return named(title, {"longest": longest, "short": short})


def costs(scratch):
    """Gives the members' steps in units of their usual one, and the number of steps that had a short batch."""
    found = _standing_by(scratch)
    return found | _taking_over(scratch, "kill", signal.SIGKILL) | _taking_over(scratch, "term", signal.SIGTERM)
