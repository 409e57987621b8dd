"""What a collector that fails costs: the watcher's memory once its queues are full, and the delay of an exit."""

import contextlib
import time

import psutil

from tests.collector import Collector
from tests.harness import FOREVER, Job

STEPS = (1500, 3000)
QUEUES = {"OTEL_BSP_MAX_QUEUE_SIZE": "512", "OTEL_BLRP_MAX_QUEUE_SIZE": "512"}  # So that they fill soon.


def that_fail(scratch):
    for protocol, manner in (("grpc", "slow"), ("http/protobuf", "rejecting")):
        with contextlib.closing(Collector(protocol, manner)) as collector:
            settings = {"telemetry.endpoint": collector.url, "telemetry.protocol": protocol, "training.steps": FOREVER}
            settings |= {"telemetry.step_interval": 1, "fault_tolerance.digest_interval": 100}
            with contextlib.closing(Job(scratch / manner, settings=settings)) as job:
                replica, sizes = job.start(environ=QUEUES), []
                for step in STEPS:
                    while not job.events("step.committed", step=step):
                        assert replica.alive, replica.output
                        time.sleep(1)
                    (watcher,) = psutil.Process(replica.processes[0].pid).children()
                    sizes.append(f"{watcher.memory_info().rss / 1e6:.1f} MB at step {step}")
                job.stop()
                delay = time.time() - job.events("run.exited")[-1]["time"]
            assert collector.received["logs"]
        print(f"{protocol}, {manner}: the watcher has {' and '.join(sizes)}; the exit took {delay:.2f} s")
