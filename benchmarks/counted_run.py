"""One run of the workload, in a network namespace of its own in which the kernel counts its bytes. It needs root."""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy

from benchmarks import workload
from benchmarks.kept import kept_or_measured
from benchmarks.slow_link import inside
from benchmarks.sync_bytes import AS_ETHERNET
from tests.harness import Job
from tests.hosts import Network

REPLICAS = "fault_tolerance.group_size"


class Point(NamedTuple):
    tokens: int
    sent: float
    """Bytes, since the start of the run."""
    loss: float


def counted_run(corpus, method, text, seed, validations=1):
    """Trains with the settings `method`, and gives a point for each validation on `text`. The last is the run's end."""
    settings = workload.training_settings(seed, method.get(REPLICAS, 2)) | workload.validation_settings() | method
    settings["validation.freq"] = settings["training.steps"] // validations

    def measure():
        with tempfile.TemporaryDirectory() as scratch:
            return _train(Path(scratch), settings | workload.text_paths(corpus, text))

    return [Point(*point) for point in kept_or_measured(settings | {"text": text}, measure)]


def validate_sparingly(replica):
    """A hook. All replicas would find the same loss, so only the first validates, and not after the first step."""
    from titan_elastic.protocol.intervals import crosses
    from titan_elastic.titan.validation import MonitoredValidator

    def should_validate(self, step):
        return replica == 0 and crosses(self.previous, step, self.config.freq)

    MonitoredValidator.should_validate = should_validate


def _bytes_sent(host):
    """Gives the kernel's count for the host's loopback, which has every header, heartbeat and quorum."""
    with inside(host):
        devices = dict(
            line.strip().split(":") for line in Path("/proc/thread-self/net/dev").read_text().splitlines()[2:]
        )
    return int(devices["lo"].split()[8])


def _train(folder, settings):
    with Network(folder) as network:
        host = network.add("alone")
        host.run("ip", "link", "set", "lo", *AS_ETHERNET)
        with inside(host):  # The job starts its lighthouse.
            job = Job(folder / "run", size=settings[REPLICAS], settings=settings, hooks=[host.hook])
        network.enter_context(contextlib.closing(job))
        replicas = [job.start(replica, hooks=[(validate_sparingly, replica)]) for replica in range(job.size)]
        samples = []
        while any(replica.alive for replica in replicas) and not any(r.processes[0].exitcode for r in replicas):
            time.sleep(0.2)
            samples.append((time.time(), _bytes_sent(host)))
        for replica in sorted(replicas, key=lambda each: each.alive):  # One that failed comes first.
            replica.finish()
        total = _bytes_sent(host)
        job.assert_valid()
        short = job.events("step.committed", members=lambda members: len(members) < job.size)
        assert not short, f"a replica missed step {short[0]['step']}, so this run cannot be compared with others"
        tokens = {commit.step: commit.total_tokens for commit in job.surviving()}
        *earlier, last = job.events("validation.finished", replica=0)
        assert last["step"] == settings["training.steps"], "the last step was not validated"
    times, counts = zip(*samples, strict=True)
    points = [Point(tokens[e["step"]], float(numpy.interp(e["time"], times, counts)), e["loss"]) for e in earlier]
    return [*points, Point(tokens[last["step"]], total, last["loss"])]
