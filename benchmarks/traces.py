"""Goodput and held-out loss through a busy stretch of two public failure traces, and what `plan` predicts of them.

`BENCH_TRACES` names the folder that has them. `python -m benchmarks.traces TRACE SYSTEM` makes one run.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks import paced, trace_peers, workload
from benchmarks.catalog import CannotRun
from benchmarks.kept import kept_or_measured
from benchmarks.snapshots import Snapshots
from tests.harness import flags, wait_until
from tests.launching import BIN, Launch, config_without_a_model
from titan_elastic.history.verify import examine
from titan_elastic.planning.measured import usual_step
from titan_elastic.planning.pool import Move, Schedule, deal_nodes
from titan_elastic.planning.traces import read_trace


class Stretch(NamedTuple):
    file: str
    begin: int
    end: int
    """These two are in seconds, by the file's clock."""
    nodes_per_replica: int
    speed: int
    nodes: int | None = None

    @property
    def path(self):
        return Path(os.environ["BENCH_TRACES"]) / self.file

    def flags(self, spares):
        given = {"trace": self.path, "trace-from": f"{self.begin}s", "trace-until": f"{self.end}s"}
        given |= {"trace-speed": self.speed, "nodes-per-replica": self.nodes_per_replica, "nodes": self.nodes}
        return flags(
            {key: value for key, value in given.items() if value} | {"replicas": paced.MEMBERS, "spares": spares}
        )

    def schedule(self, spares):
        trace = read_trace(self.path, self.begin, self.end, self.nodes)
        return deal_nodes(trace, paced.MEMBERS + spares, self.nodes_per_replica).faster(self.speed)


STRETCHES = {
    "bamboo": Stretch("bamboo/p3-trace.csv", 396 * 60, 475 * 60, 8, 12),
    "infinitehbd": Stretch("infinitehbd/fault_trace.json", 5_200_416, 5_332_608, 96, 300, nodes=400),
}

_START_TIMEOUT_SECONDS = 0
"""After the loss of all replicas, the first that is back goes on, as with the peers."""


def _held_out_loss(folder, corpus):
    (point,) = Snapshots(folder / "last").validate(workload.text_paths(corpus, "reported"), until=0)
    return point.loss


def _warm_capacity(launch, schedule, began):
    """Gives the share of the members that had nodes and had ended their cold start, by this run's own times."""
    ready = [(event["time"] - began, event["replica"]) for event in launch.events("replica.ready")]
    moves, is_warm = [], [True] * schedule.replicas
    kills = [move for move in schedule.moves if move.action == "kill"]
    for move in sorted([*kills, *(Move(at, "start", replica) for at, replica in ready if 0 < at < schedule.seconds)]):
        if is_warm[move.replica] != (move.action == "start"):
            is_warm[move.replica] = move.action == "start"
            moves.append(move)
    return Schedule(schedule.replicas, moves, schedule.seconds).capacity(paced.MEMBERS)


def _ours(folder, corpus, stretch, spares):
    schedule = stretch.schedule(spares)
    mtbf_hours = schedule.seconds / max(trace_peers.whole_losses(schedule), 1) / 3600
    own = {"checkpoint.interval": "auto", "checkpoint.mtbf_hours": mtbf_hours, "model.hf_assets_path": "none"}
    own["fault_tolerance.start_timeout_seconds"] = _START_TIMEOUT_SECONDS
    # The demo config turns these on. They are off by default, and the peers have nothing like them.
    own |= {"resilience.check_for_spiky_loss": False, "resilience.check_for_large_grads": False}
    settings = {key: value for key, value in paced.settings(corpus).items() if key != "model.flavor"} | own
    arguments = [*stretch.flags(spares), "--module=benchmarks.paced", "--config=recipe"]
    os.environ[paced.FOLDER] = str(folder)
    with Launch(folder / "run", *arguments, settings=settings, config=config_without_a_model(folder)) as launch:
        began = launch.wait_for("trace.replayed", action="begin")["time"]
        wait_until(lambda: "The trace has ended" in launch.output, lambda: launch.output, schedule.seconds + 60, 0.1)
        (folder / "end").touch()
        ((last, _, _),) = wait_until(Snapshots(folder / "last").taken, "the last weights", 180, 0.1)
        launch.process.terminate()
        assert launch.process.wait(180) == 0, launch.output
    tree, verdict = examine(launch.folder)
    assert not verdict.violations, verdict.lines()
    run = [commit for commit in tree.surviving() if commit.time > began and commit.step <= last]
    interval = statistics.median_low(event["steps"] for event in launch.events("checkpoint.interval"))
    command = [BIN / "titan-elastic", "plan", "--json", *stretch.flags(spares), "--history", launch.folder]
    as_run = {"checkpoint.interval": interval, "fault_tolerance.start_timeout_seconds": _START_TIMEOUT_SECONDS}
    predicted = json.loads(subprocess.check_output([*command, *flags(as_run)]))
    return {
        "batches": sum(len(commit.members) for commit in run),
        "before": sum(len(commit.members) for commit in tree.surviving() if commit.time <= began),
        "step": usual_step(run, paced.MEMBERS),
        "interval": interval,
        "warm_capacity": _warm_capacity(launch, schedule, began),
        "predicted": predicted["given"]["goodput"],
        "inputs": predicted["inputs"],
    }


def _peer(kind, folder, corpus, stretch):
    before, step, interval = trace_peers.replay(kind, folder, paced.settings(corpus), stretch.schedule(spares=1))
    ((last, _, _),) = Snapshots(folder / "last").taken()
    return {"batches": last - before, "before": before, "step": step, "interval": interval}


SYSTEMS = {
    "ours": lambda *run: _ours(*run, spares=0),
    "spare": lambda *run: _ours(*run, spares=1),
    "plain": lambda *run: _peer(trace_peers.Plain, *run),
    "tuned": lambda *run: _peer(trace_peers.Tuned, *run),
}


def _run(scratch, trace, system):
    stretch, folder = STRETCHES[trace], scratch / f"{trace}-{system}"

    def measure():
        folder.mkdir()
        return SYSTEMS[system](folder, scratch, stretch) | {"loss": _held_out_loss(folder, scratch)}

    found = kept_or_measured({"stretch": stretch, "system": system}, measure)
    print(f"{trace}, {system}: {found}", flush=True)
    return found


def _compare(stretch, runs):
    """Counts every system's batches against the usual step of the fastest, so a slow step is a loss of goodput."""
    step, seconds = min(run["step"] for run in runs.values()), stretch.schedule(spares=0).seconds
    figures = {}
    for system, run in runs.items():
        goodput = run["batches"] * step / (paced.MEMBERS * seconds)
        own = {"goodput": goodput, "loss": run["loss"], "step": run["step"], "interval": run["interval"]}
        if "predicted" in run:
            predicted = run["predicted"] * step / run["step"]
            own |= {"predicted": predicted, "warm": run["warm_capacity"], "restart": run["inputs"]["restart_seconds"]}
            own["capacity"] = stretch.schedule(spares=int(system == "spare")).capacity(paced.MEMBERS)
        figures |= {f"{system}.{key}": value for key, value in own.items()}
    return figures


def against_peers(scratch):
    if "BENCH_TRACES" not in os.environ:
        raise CannotRun("BENCH_TRACES does not name the traces' folder. docs/performance.md says where they are from")
    workload.write_corpus(scratch)
    figures = {}
    for trace, stretch in STRETCHES.items():
        runs = {system: _run(scratch, trace, system) for system in SYSTEMS}
        figures |= {f"{trace}.{key}": value for key, value in _compare(stretch, runs).items()}
    return figures


if __name__ == "__main__":
    importlib.import_module("tests.conftest")  # The same environment as the tests have.
    with tempfile.TemporaryDirectory() as name:
        workload.write_corpus(Path(name))
        _run(Path(name), *sys.argv[1:])
