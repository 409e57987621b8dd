"""The time of a step with no faults, against the peers, in short runs that take turns."""

import atexit
import contextlib
import functools
import json
import signal
import statistics
import time

import psutil

from benchmarks import systems
from benchmarks.figures import REPEATS, paired, spread, with_interval
from benchmarks.slow_link import SlowLink
from benchmarks.turns import mean_step_in_a_turn
from tests.collector import Collector
from tests.harness import wait_until

WARM_UP, MEASURED = 4, 30  # One checkpoint interval.


def step_seconds(system, count=MEASURED):
    wait_until(
        lambda: sum(step.members == 2 for step in system.steps()) > WARM_UP + count or system.crashed, "steps", 300, 0.5
    )
    steps = [step for step in system.steps() if step.members == 2][WARM_UP : WARM_UP + count + 1]
    return None if system.crashed else (steps[-1].time - steps[0].time) / count


def compare(scratch, kinds, repeats, place=None, count=MEASURED):
    seconds = {kind: [] for kind in kinds}
    for repeat in range(repeats):
        for kind in kinds[:: -1 if repeat % 2 else 1]:
            with systems.start(kind, scratch / f"{kind}-{repeat}", place) as system:
                seconds[kind].append(step_seconds(system, count))
    for kind, found in seconds.items():
        print(
            f"{kind}: {spread(found)}"
            + (f"; ours / {kind}: {paired(seconds['ours'], found)}" if kind != "ours" else "")
        )


def without_faults(scratch):
    compare(scratch, ["ours", *systems.PEERS, "untouched"], REPEATS + 2)


def taking_turns(scratch):
    """Both jobs stay alive, and one is stopped while the other runs. So each pair of turns sees the same machine."""
    with systems.start("ours", scratch / "ours") as ours, contextlib.ExitStack() as stack:
        step_seconds(ours, 1)
        _signal(ours, signal.SIGSTOP)
        plain = stack.enter_context(systems.start("plain, unchunked", scratch / "plain"))
        step_seconds(plain, 1)
        _signal(plain, signal.SIGSTOP)
        turns = [[_turn(system) for system in (ours, plain)] for _ in range(8 * REPEATS)]
        assert not ours.job.events("step.rejected") and not ours.crashed
    print(f"ours: {spread([mine for mine, _ in turns])}; plain, unchunked: {spread([theirs for _, theirs in turns])}")
    print(f"ours / plain: {with_interval([mine / theirs for mine, theirs in turns])}")


def _signal(system, number):
    for process in system.processes():
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _turn(system):
    return mean_step_in_a_turn(functools.partial(_signal, system), lambda: [step.time for step in system.steps()])


def over_a_slow_link(scratch):
    with SlowLink(scratch, 0.02) as link:
        print(f"round trip: {link.round_trip() * 1000:.0f} ms")
        compare(scratch, ["ours", "stock", "tuned"], REPEATS, link, count=5)


def time_the_watchers(path):
    """A hook. It adds up the processor time that the trainer's thread spends on history, monitor and guards."""
    from titan_elastic.history.writer import HistoryWriter
    from titan_elastic.job.monitor import Monitor
    from titan_elastic.protocol import guards
    from titan_elastic.titan.measuring import Measurer

    spent = {}

    def timed(owner, name):
        original = getattr(owner, name)

        def call(*arguments, **named):
            began = time.thread_time()
            try:
                return original(*arguments, **named)
            finally:
                spent[name] = spent.get(name, 0) + time.thread_time() - began
                if name == "emit" and named.get("members") and "lineage" in named:
                    with open(path, "a") as file:
                        print(json.dumps(spent), file=file)
                    spent.clear()

        setattr(owner, name, call)

    for owner, name in ((HistoryWriter, "emit"), (Monitor, "_switch"), (Measurer, "measure"), (guards, "judge")):
        timed(owner, name)


def cost_of_watching(scratch):
    """Too small to show in a difference of step times, so it is counted directly."""
    collector, shares, parts = Collector("http/protobuf"), [], []
    atexit.register(collector.close)
    for repeat in range(REPEATS):
        hooks = [(time_the_watchers, log := scratch / f"spent-{repeat}")]
        with systems.start(
            "ours", scratch / str(repeat), settings={"telemetry.endpoint": collector.url}, hooks=hooks
        ) as ours:
            step_seconds(ours, 1)
            supervisor = psutil.Process(ours.job.replicas[0].processes[0].pid)
            (watcher,) = (p for p in supervisor.children() if "titan_elastic.observe.watching" in p.cmdline())
            helpers, requests = [supervisor, watcher], len(collector.received["metrics"])
            before, first = sum(sum(p.cpu_times()[:2]) for p in helpers), len(ours.steps())
            step = step_seconds(ours, 65)
            beside = (sum(sum(p.cpu_times()[:2]) for p in helpers) - before) / (len(ours.steps()) - first)
            assert len(collector.received["metrics"]) > requests
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        parts.append(
            {name: statistics.fmean(line.get(name, 0) for line in lines[WARM_UP:]) for name in lines[-1]}
            | {"beside": beside}
        )
        shares.append(sum(parts[-1].values()) / step)
    print(f"of a step: {spread([100 * share for share in shares], '%')}")
    print({name: f"{1000 * statistics.median(part[name] for part in parts):.2f} ms" for name in parts[0]})
