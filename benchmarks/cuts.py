"""What a cut link costs three replicas of the demo config, each on a host of its own. It needs root."""

import contextlib
import time

from benchmarks.figures import paired
from tests.harness import FOREVER, ROOT, Job
from tests.hosts import Network
from tests.launching import BIN
from tests.programs import running

_SETTLE_SECONDS, _WINDOW_SECONDS = 20, 25


def one_link(scratch):
    with Network(scratch) as network:
        hosts = [network.add(name) for name in ("head", "second", "third")]
        lighthouse = [*hosts[0].prefix, BIN / "titan-elastic", "lighthouse", "--bind=0.0.0.0:29510"]
        job = Job(scratch / "run", size=3, lighthouse="http://head:29510")
        job.settings = {"fault_tolerance.group_size": 3, "training.steps": FOREVER, "fault_tolerance.timeout": "3s"}
        with running(lighthouse, scratch / "lighthouse.log", cwd=ROOT), contextlib.closing(job):
            for number, host in enumerate(hosts):
                job.start(number, hooks=[host.hook])
            job.wait_for("step.committed", step=5, members=[0, 1, 2])
            before, during, stalls, returns = zip(
                *(_cut(job, hosts[one], hosts[other]) for one, other in ((0, 1), (1, 2), (0, 2))), strict=True
            )
            job.stop()
        job.assert_valid()
    return {"before": before, "pace": paired(during, before), "next_commit": stalls, "whole_again": returns}


def _cut(job, one, other):
    before, cut_at = _pace(job), time.time()
    one.block(f"ip saddr {other.address}")
    other.block(f"ip saddr {one.address}")
    time.sleep(_SETTLE_SECONDS)
    during = _pace(job)
    stall = job.wait_for("step.committed", time=lambda t: t > cut_at, members=lambda them: len(them) == 2)["time"]
    one.block(), other.block()
    mended_at = time.time()
    return before, during, stall - cut_at, job.wait_for_members([0, 1, 2])["time"] - mended_at


def _pace(job):
    began = time.time()
    time.sleep(_WINDOW_SECONDS)
    commits = job.events("step.committed", time=lambda t: began < t <= began + _WINDOW_SECONDS)
    return len({event["step"] for event in commits}) / _WINDOW_SECONDS
