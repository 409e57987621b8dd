"""Many replicas of `runtime/` alone, and many clients of a lighthouse."""

import asyncio
import contextlib
import itertools
import statistics
import time

import grpc
import psutil

from benchmarks.figures import REPEATS, named
from tests import bare
from tests.harness import FOREVER, NO_CHECKPOINTS, Job
from titan_elastic.launch.lighthouse import LocalLighthouse
from titan_elastic.protocol.members import MemberState, encode

HEARTBEAT_MS, LIGHT_HEARTBEAT_MS = 1000, 3000
SETTINGS = NO_CHECKPOINTS | {"training.steps": FOREVER, "fault_tolerance.digest_interval": 1000}
PATIENCE = 60
_SECONDS = 10


def _processor_seconds(replicas):
    return [sum(psutil.Process(each.processes[0].pid).cpu_times()[:2]) for each in replicas]


def real_replicas(folder, size):
    """A step's wait for its round, a whole step, each replica's processor time in it, and a kill to the next commit."""
    with contextlib.closing(
        Job(folder, size=size, settings=SETTINGS | {"fault_tolerance.heartbeat_timeout_ms": HEARTBEAT_MS})
    ) as job:
        *_, victim = replicas = job.start_all(entry=bare.train)
        job.wait_for("step.committed", count=5, replica=0, members=list(range(size)), patience=300)
        began, before = time.time(), _processor_seconds(replicas)
        time.sleep(_SECONDS)  # Reading the history meanwhile would take a share of the cores.
        ended, after = time.time(), _processor_seconds(replicas)
        commits, recoveries = job.events("step.committed", replica=0, time=lambda at: began < at < ended), []
        work = [(later - earlier) / len(commits) for earlier, later in zip(before, after, strict=True)]
        for _ in range(REPEATS):
            killed = time.time()
            victim.kill()
            # `kill` returns only once the victim's processes are gone, and the others may have committed by then.
            recoveries.append(job.wait_for_members(list(range(size - 1)), since=killed)["time"] - killed)
            victim = job.start(size - 1, entry=bare.train)
            job.wait_for_members(list(range(size)))
    steps = [after["time"] - before["time"] for before, after in itertools.pairwise(commits)]
    return {  # Medians, since there are up to thousands of steps.
        "step": statistics.median(steps),
        "round": statistics.median(event["phases"]["wait"] for event in commits),
        "leader": work[0],
        "other": statistics.median(work[1:]),
        "kill": recoveries,
    }


def _field(number, data):
    """Protobuf, for text or a message. torchft ships no Python stubs."""
    return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data


async def light_clients(folder, size):
    """A connection and a member state each. They leave the answers undecoded: on a cluster each has a host for that."""
    marks = {"job": "0" * 16, "secret": "0" * 8, "settings": "0" * 16, "lineage": "0" * 16, "group": "0" * 32}
    state = MemberState(replica=0, incarnation="0" * 12, address="10.0.0.1:40000", store="10.0.0.1:40001", **marks)
    text, alive = encode(state).encode(), list(range(size))

    def call(number, method, request):
        return channels[number].unary_unary(f"/torchft.LighthouseService/{method}")(
            request, timeout=PATIENCE, wait_for_ready=True
        )

    async def beat():
        await asyncio.gather(*(call(number, "Heartbeat", _field(1, b"%d" % number)) for number in alive))

    async def keep_beating():
        while True:
            await asyncio.gather(beat(), asyncio.sleep(LIGHT_HEARTBEAT_MS / 3000))

    async def ask(number):
        return (await call(number, "Quorum", _field(1, _field(1, b"%d" % number) + _field(2, text)))).count(text)

    async def one_round():
        began = time.monotonic()
        assert set(await asyncio.gather(*map(ask, alive))) == {len(alive)}
        return time.monotonic() - began

    with contextlib.closing(LocalLighthouse(LIGHT_HEARTBEAT_MS, folder / "lighthouse.log")) as lighthouse:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channels = [grpc.aio.insecure_channel(lighthouse.address, options) for _ in alive]
        await beat()
        await beat()
        beating = asyncio.create_task(keep_beating())
        quorums = [await one_round() for _ in range(REPEATS + 1)][1:]
        beating.cancel()
        await asyncio.gather(*(channel.close() for channel in channels))
    return quorums


def with_size(scratch):
    found = {}
    for size in (2, 4, 8, 16, 32):
        print(f"{size} replicas", flush=True)
        found |= named(size, real_replicas(scratch / str(size), size))
    for size in (10, 32, 100, 320, 1000):
        found[f"quorum.{size}"] = asyncio.run(light_clients(scratch, size))
    return found
