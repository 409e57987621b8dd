"""What a collector that fails costs: the watcher's memory once its queues are full, and the delay of an exit."""

import contextlib
import time

import psutil

from tests.collector import Collector
from tests.harness import FOREVER, Job

QUEUES_FULL, STEPS = 600, (8000, 16000, 24000)
"""Each stretch must be longer than the time between two of Python's full collections in the watcher."""
QUEUES = {"OTEL_BSP_MAX_QUEUE_SIZE": "512", "OTEL_BLRP_MAX_QUEUE_SIZE": "512"}  # So that they fill soon.


def that_fail(scratch):
    found = {}
    for name, protocol, manner in (("grpc", "grpc", "slow"), ("http", "http/protobuf", "rejecting")):
        with contextlib.closing(Collector(protocol, manner)) as collector:
            settings = {"telemetry.endpoint": collector.url, "telemetry.protocol": protocol, "training.steps": FOREVER}
            settings |= {"telemetry.step_interval": 1, "fault_tolerance.digest_interval": 100}
            with contextlib.closing(Job(scratch / manner, settings=settings)) as job:
                replica = job.start(environ=QUEUES)
                job.wait_for("step.committed", step=QUEUES_FULL, patience=300)
                (watcher,) = psutil.Process(replica.processes[0].pid).children()
                for step in STEPS:
                    sizes = []
                    while not job.events("step.committed", step=step):
                        assert replica.alive, replica.output
                        sizes.append(watcher.memory_info().rss)
                        time.sleep(1)
                    found[f"{name}.until_{step}"] = [min(sizes), max(sizes)]
                job.stop()
                found[f"{name}.exit"] = time.time() - job.events("run.exited")[-1]["time"]
            assert collector.received["logs"]
    return found
