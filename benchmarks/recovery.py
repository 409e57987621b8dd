"""What a fault costs, under the launcher, with the demo config as it ships."""

import collections
import itertools
import statistics

from benchmarks.figures import named
from tests.launching import Launch
from titan_elastic.history.verify import examine

_FIRST_STEP, _STEPS_APART = 20, 50
"""The survivors train on while a victim restarts. It must be back before the next fault, and before the run's end."""
_PATIENCE = 900


def costs_of(fault, run, replicas):
    """Gives the seconds to the next commit and to the victim's. Both are None if the group was not whole."""
    before = [commit for commit in run if commit.time <= fault["time"]]
    later = run[len(before) :]
    if not before or not later or len(before[-1].members) < replicas:
        return {"next_commit": None, "victim_back": None}
    back = (commit.time - fault["time"] for commit in later if fault["replica"] in commit.members)
    return {"next_commit": later[0].time - fault["time"], "victim_back": next(back, None)}


def after_faults(scratch):
    found = {}
    for replicas in (2, 3):
        strikes = [f"kill:{n % replicas}" for n in range(5)] + ["hang:1", "freeze:1"] * (replicas == 2)
        faults = [f"--fault={strike}@{_FIRST_STEP + _STEPS_APART * n}" for n, strike in enumerate(strikes)]
        settings = {"training.steps": _FIRST_STEP + _STEPS_APART * len(strikes), "checkpoint.interval": 1000}
        with Launch(scratch / f"run-{replicas}", "--replicas", str(replicas), *faults, settings=settings) as launch:
            assert launch.process.wait(_PATIENCE) == 0, launch.log.read_text()
        tree, verdict = examine(launch.folder)
        run, costs = tree.surviving(), collections.defaultdict(list)
        for fault in launch.events("fault.injected"):
            for name, seconds in named(fault["kind"], costs_of(fault, run, replicas)).items():
                costs[name].append(seconds)
        steps = [after.time - before.time for before, after in itertools.pairwise(run[4:18])]
        found |= named(replicas, {"verdict": verdict.word, "step": statistics.median(steps), **costs})
    return found
