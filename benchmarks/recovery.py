"""What a fault costs, under the launcher, with the demo config as it ships."""

import collections
import itertools
import statistics

from benchmarks.figures import named
from tests.launching import Launch
from titan_elastic.history.verify import examine


def after_faults(scratch):
    found = {}
    for replicas in (2, 3):
        kills = [f"kill:{n % replicas}@{20 + 8 * n}" for n in range(5)]
        hangs = [f"{kind}:1@{step}" for kind, step in (("hang", 64), ("freeze", 84)) if replicas == 2]
        faults = [f"--fault={fault}" for fault in kills + hangs]
        settings = {"training.steps": 94 if hangs else 62, "checkpoint.interval": 1000}
        with Launch(scratch / f"run-{replicas}", "--replicas", str(replicas), *faults, settings=settings) as launch:
            assert launch.process.wait() == 0, launch.log.read_text()
        tree, verdict = examine(launch.folder)
        run, costs = tree.surviving(), collections.defaultdict(list)
        for fault in launch.events("fault.injected"):
            later = [commit for commit in run if commit.time > fault["time"]]
            back = next(commit for commit in later if fault["replica"] in commit.members)
            costs[f"{fault['kind']}.next_commit"].append(later[0].time - fault["time"])
            costs[f"{fault['kind']}.victim_back"].append(back.time - fault["time"])
        steps = [after.time - before.time for before, after in itertools.pairwise(run[4:18])]
        found |= named(replicas, {"verdict": verdict.word, "step": statistics.median(steps), **costs})
    return found
