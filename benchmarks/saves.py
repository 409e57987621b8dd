"""How long a save holds training up."""

import contextlib
import statistics

from benchmarks.figures import DEMO_MODEL
from tests.harness import Job

INTERVAL = 5


def pauses(folder, mode):
    """What the step after each saved one takes beyond the usual: the digest, the rounds and the save itself."""
    settings = DEMO_MODEL | {"checkpoint.async_mode": mode, "checkpoint.interval": INTERVAL, "training.steps": 31}
    with contextlib.closing(Job(folder, settings=settings)) as job:
        steps = {event["step"]: event for event in job.run().events("step.committed")}
        saved = [event["step"] for event in job.events("checkpoint.saved") if event["step"] + 1 in steps]
    gaps = {step: steps[step + 1]["time"] - steps[step]["time"] for step in steps if step + 1 in steps}
    return [gaps[step] - gaps[step - 1] for step in saved]


def blocking_against_async(scratch):
    seconds = {"disabled": [], "async": []}
    for repeat in range(3):
        for mode, found in seconds.items():
            found += pauses(scratch / f"{mode}-{repeat}", mode)
    return seconds | {"ratio": statistics.median(seconds["async"]) / statistics.median(seconds["disabled"])}
