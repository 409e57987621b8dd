"""What kills cost, against the peers: the time to go on, the time to be back, and goodput."""

import collections
import contextlib
import time

import numpy

from benchmarks import systems
from benchmarks.figures import REPEATS
from benchmarks.steps import step_seconds
from tests.harness import wait_until

WINDOW_SECONDS = 15
_TURN_SECONDS = 5
_RETURN = {"to_trainer": "replica.started", "to_heal": "replica.healed", "to_commit": "step.committed"}
KINDS = ["ours", *systems.PEERS]


def clean_rate(folder):
    """Batches a second, with the saves."""
    with systems.start("ours", folder) as ours:
        step_seconds(ours, 31)
        steps = ours.steps()[4:35]
    return 2 * (len(steps) - 1) / (steps[-1].time - steps[0].time)


def under_kills(kind, folder, period):
    """One window, which begins with a kill. None stands for a crash."""
    with systems.start(kind, folder) as system:
        step_seconds(system, 1)
        began = time.time()
        for number in range(WINDOW_SECONDS // period):
            system.kill()
            time.sleep(began + (number + 1) * period - time.time())
        found = {"batches": system.batches(began, began + WINDOW_SECONDS)}

        def first(replica):
            # A step that was under way may have had the victim's gradients already.
            steps = (s for s in system.steps(replica) if s.time > began + (0.5 if replica or kind == "plain" else 0))
            return next(
                (s.time - began for s in steps if replica or kind == "plain" or s.members == 1 or s.time > began + 0.5),
                None,
            )

        if period == WINDOW_SECONDS:
            with contextlib.suppress(AssertionError):
                wait_until(lambda: system.crashed or first(1), "the victim", 45, 0.2)
            found |= {"next_commit": first(0), "victim_back": None if system.crashed else first(1)}
        return found | {"crashed": system.crashed}


def _batches_by(steps, moments):
    """Counts the batches committed, and the part of the step under way that has passed."""
    return numpy.interp(moments, [step.time for step in steps], numpy.cumsum([step.members for step in steps]))


def taking_turns(scratch):
    """One job has windows with a kill and windows with none in turn, so that each is compared with its neighbours."""
    kills = []
    with systems.start("ours", scratch / "ours") as ours:
        step_seconds(ours, 1)
        for _ in range(8 * REPEATS):
            time.sleep(_TURN_SECONDS)
            kills.append(time.time())
            ours.kill()
            time.sleep(_TURN_SECONDS)
        time.sleep(_TURN_SECONDS + 1)
        steps, events = ours.steps(), {name: ours.job.events(event, replica=1) for name, event in _RETURN.items()}
    shares = []
    for at in kills:
        before, during, after = numpy.diff(_batches_by(steps, at + _TURN_SECONDS * numpy.arange(-1, 3)))
        shares.append(2 * during / (before + after))
    found = {"every_5": shares, "every_15": [(share + 2) / 3 for share in shares]}  # With two clean windows after each.
    for name, moments in events.items():
        found[name] = [min(each["time"] - at for each in moments if each["time"] > at + 0.1) for at in kills]
    return found


def against_peers(scratch):
    found = collections.defaultdict(list)
    for repeat in range(REPEATS):
        clean = WINDOW_SECONDS * clean_rate(scratch / f"clean-{repeat}")
        for period in (15, 5):
            for kind in (KINDS + ["ours, cold"] * (period == WINDOW_SECONDS))[:: -1 if repeat % 2 else 1]:
                window = under_kills(kind, scratch / f"{kind}-{period}-{repeat}", period)
                print(f"{kind}, every {period} s: {window}", flush=True)
                window[f"goodput_{period}"] = window.pop("batches") / clean
                window[f"crashed_{period}"] = window.pop("crashed")
                for name, value in window.items():
                    found[f"{kind.removeprefix('ours, ')}.{name}"].append(value)
    return dict(sorted(found.items()))
