"""Many replicas of `runtime/` alone, many clients of a lighthouse, and a model of goodput at sizes beyond reach."""

import asyncio
import contextlib
import itertools
import math
import statistics
import time

import grpc
import numpy

from benchmarks.figures import REPEATS, new_figure, save_figure, spread
from tests import bare
from tests.harness import FOREVER, NO_CHECKPOINTS, Job
from titan_elastic.launch.lighthouse import LocalLighthouse
from titan_elastic.protocol.members import MemberState, encode
from titan_elastic.protocol.saves import optimal_period

HEARTBEAT_MS, LIGHT_HEARTBEAT_MS = 1000, 3000
SETTINGS = NO_CHECKPOINTS | {"training.steps": FOREVER, "fault_tolerance.digest_interval": 1000}
PATIENCE = 60


def real_replicas(folder, size):
    """A step's wait for its quorum, a whole step, and the time from a kill to the next commit."""
    with contextlib.closing(
        Job(folder, size=size, settings=SETTINGS | {"fault_tolerance.heartbeat_timeout_ms": HEARTBEAT_MS})
    ) as job:
        victim = job.start_all(entry=bare.train)[-1]
        job.wait_for("step.committed", count=25, replica=0, members=list(range(size)), patience=300)
        commits, recoveries = job.events("step.committed", replica=0)[5:25], []
        for _ in range(REPEATS):
            killed = time.time()
            victim.kill()
            recoveries.append(job.wait_for_members(list(range(size - 1)))["time"] - killed)
            victim = job.start(size - 1, entry=bare.train)
            job.wait_for_members(list(range(size)))
    steps = [after["time"] - before["time"] for before, after in itertools.pairwise(commits)]
    return [event["phases"]["wait"] for event in commits], steps, recoveries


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
        recoveries = [await one_round() for _ in range(REPEATS) if alive.pop()]
        beating.cancel()
        await asyncio.gather(*(channel.close() for channel in channels))
    return quorums, recoveries


def modelled(gpus, quorum, recovery):
    """Goodput with titan-elastic, and with checkpoint and restart. docs/performance.md lists the assumptions."""
    per_replica, step, save, restart, heal, away = 128, 10, 2, 600, 30, 600
    replicas, between = gpus / per_replica, 50_000 * 3600 / gpus
    period = optimal_period(save, between)
    # Daly's expected wall time for one period's work.
    restarting = period / (between * math.exp(restart / between) * math.expm1((period + save) / between))
    lost = recovery(replicas) + heal + (away + step) / replicas
    saving = 3600 / (3600 + save)
    return step / (step + quorum(replicas)) * saving * math.exp(-lost / between), restarting


def with_size(scratch):
    figure, (quorums, recoveries, model) = new_figure(3)
    measured = {}
    for name, sizes in (("real replicas", (2, 4, 8, 16, 32)), ("light clients", (10, 32, 100, 320, 1000))):
        for size in sizes:
            if name == "real replicas":
                quorum, step, recovery = real_replicas(scratch / str(size), size)
            else:
                (quorum, recovery), step = asyncio.run(light_clients(scratch, size)), None
            print(
                f"{size} {name}: quorum {spread(quorum)}; recovery {spread(recovery)}; step {step and spread(step)}",
                flush=True,
            )
            measured.setdefault(name, []).append((size, statistics.median(quorum), statistics.median(recovery)))
        sizes, quorum, recovery = zip(*measured[name], strict=True)
        quorums.loglog(sizes, quorum, marker="o", label=name)
        recoveries.semilogx(sizes, recovery, marker="o", label=f"{name}, {1 if 'real' in name else 3} s timeout")
    gpus = [1000, 3000, 10_000, 30_000, 100_000]
    sizes, quorum, recovery = zip(*measured["light clients"], strict=True)
    curves = [lambda n, values=values: numpy.interp(n, sizes, values) for values in (quorum, recovery)]
    ours, restarting = zip(*(modelled(count, *curves) for count in gpus), strict=True)
    for row in zip(gpus, ours, restarting, strict=True):
        print("model, {} GPUs: {:.1%} against {:.1%}".format(*row))
    model.semilogx(gpus, 100 * numpy.array(ours), color="C2", label="titan-elastic")
    model.semilogx(gpus, 100 * numpy.array(restarting), color="C3", label="checkpoint and restart")
    quorums.set(xlabel="replicas", ylabel="seconds", title="A quorum")
    recoveries.set(xlabel="replicas", ylabel="seconds", title="Recovery from a kill", ylim=0)
    model.set(xlabel="GPUs", ylabel="goodput (%)", title="A model, not a measurement", ylim=(0, 100))
    for axes in (quorums, recoveries, model):
        axes.legend(frameon=False, fontsize="small")
    save_figure(figure, "scale")
