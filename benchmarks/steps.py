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
from benchmarks.figures import REPEATS, by_name, paired
from benchmarks.slow_link import SlowLink
from benchmarks.turns import mean_step_in_a_turn
from tests.collector import Collector
from tests.harness import wait_until

WARM_UP, MEASURED = 4, 30  # One checkpoint interval.
_WATCHERS = {"history": "emit", "monitor": "_switch", "norms": "measure", "verdict": "judge"}
"""The function that `time_the_watchers` times for each."""


def step_seconds(system, count=MEASURED):
    wait_until(
        lambda: sum(step.members == 2 for step in system.steps()) > WARM_UP + count or system.crashed, "steps", 300, 0.5
    )
    steps = [step for step in system.steps() if step.members == 2][WARM_UP : WARM_UP + count + 1]
    return None if system.crashed else (steps[-1].time - steps[0].time) / count


def compare(scratch, kinds, repeats, place=None, count=MEASURED):
    """Gives each kind's step in each repeat, and the ratio of ours to each other kind's."""
    seconds = {kind: [] for kind in kinds}
    for repeat in range(repeats):
        for kind in kinds[:: -1 if repeat % 2 else 1]:
            with systems.start(kind, scratch / f"{kind}-{repeat}", place) as system:
                seconds[kind].append(step_seconds(system, count))
        print(f"repeat {repeat + 1} of {repeats} is done", flush=True)
    return seconds | {f"{kind}.ratio": paired(seconds["ours"], seconds[kind]) for kind in kinds if kind != "ours"}


def without_faults(scratch):
    """`untouched` is stock with its heal before the first step. It is run to count how often that crashes."""
    found = compare(scratch, ["ours", *systems.PEERS, "untouched"], REPEATS + 2)
    return found | {"untouched.crashed": [seconds is None for seconds in found["untouched"]]}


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
    mine, theirs = zip(*turns, strict=True)
    return {"ours": mine, "plain": theirs, "ratio": paired(mine, theirs)}


def _signal(system, number):
    for process in system.processes():
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _turn(system):
    return mean_step_in_a_turn(functools.partial(_signal, system), lambda: [step.time for step in system.steps()])


def over_a_slow_link(scratch):
    with SlowLink(scratch, 0.02) as link:
        found = {"round_trip": link.round_trip()}
        return found | compare(scratch, ["ours", "stock", "tuned"], REPEATS, link, count=5)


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
    collector, runs = Collector("http/protobuf"), []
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
        lines = [json.loads(line) for line in log.read_text().splitlines()][WARM_UP:]
        parts = {name: statistics.fmean(line.get(key, 0) for line in lines) for name, key in _WATCHERS.items()}
        runs.append(parts | {"beside": beside, "share": (sum(parts.values()) + beside) / step})
    return by_name(runs)
