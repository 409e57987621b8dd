"""The survivor's longest step through a fault, in units of its usual step with both replicas."""

import contextlib
import itertools
import statistics
import time

from benchmarks import systems
from benchmarks.figures import REPEATS, named
from benchmarks.narrow_link import NarrowLink
from benchmarks.steps import WARM_UP, step_seconds
from tests.harness import wait_until

_OUTAGE_SECONDS, _FIRST_PASS_SECONDS, _MEGABITS = 6, 20, 600
_USUAL_STEPS = 6


def slow_first_pass(once_there_is):
    """A hook. In a trainer that starts after that file is made, the first pass takes as long as a compilation."""
    from torchtitan.training_engine import TrainingEngine

    def forward_backward(engine, original=TrainingEngine.forward_backward, **arguments):
        TrainingEngine.forward_backward = original
        time.sleep(_FIRST_PASS_SECONDS * once_there_is.exists())
        return original(engine, **arguments)

    TrainingEngine.forward_backward = forward_backward


def _gaps(steps):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(steps)]


def _usual(system):
    step_seconds(system, _USUAL_STEPS)
    return statistics.median(_gaps([step for step in system.steps() if step.members == 2][WARM_UP:]))


def _steps_until(system, first, done):
    """Gives the survivor's steps from that place on, once `done` holds of them. None if it crashes or never does."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: system.crashed or done(system.steps()[first:]), "steps", 300, 0.2)
        return None if system.crashed else system.steps()[first:]
    return None


def _at_a_kill(system):
    first = len(system.steps()) - 1
    system.kill()
    steps = _steps_until(system, first, lambda steps: any(step.members == 1 for step in steps))
    return steps and steps[: [step.members for step in steps].index(1) + 1]


def _through_an_outage(system):
    first = len(system.steps()) - 1
    system.lighthouse.shutdown()
    time.sleep(_OUTAGE_SECONDS)
    system.lighthouse.start()
    back = time.time()
    return _steps_until(system, first, lambda steps: sum(step.time > back for step in steps) >= 4)


def _through_a_rejoin(system):
    """Counts from the first step alone, which has the cost of the kill, to the second with both."""
    first = len(system.steps()) + len(_at_a_kill(system) or ()) - 2
    steps = _steps_until(system, first, lambda steps: sum(step.members == 2 for step in steps) >= 3)
    return steps and list(itertools.dropwhile(lambda step: step.members == 2, steps))


def _compare(scratch, title, fault, variants, place=None, repeats=REPEATS):
    """`variants` has, by name, the kind of system and its options. Gives the longest step of each run, by that name."""
    found = {name: [] for name in variants}
    for repeat in range(repeats):
        for name, (kind, options) in variants.items():
            (scratch / "started").unlink(missing_ok=True)
            with systems.start(kind, scratch / f"{title}-{name}-{repeat}", place, **options) as system:
                usual = _usual(system)
                (scratch / "started").touch()
                steps = fault(system)
                found[name].append(max(_gaps(steps)) / usual if steps else None)
                healed = system.job.events("replica.healed") if kind == "ours" else []
                how = [(each["followed"], each["paused"]) for each in healed]
                print(
                    f"{name}: usual {usual:.2f} s, then {[round(gap, 2) for gap in _gaps(steps or [])]} {how}",
                    flush=True,
                )
    return found


def on_loopback(scratch):
    variants = {"ours": ("ours", {"by_hand": True}), "stock": ("stock", {}), "tuned": ("tuned", {})}
    kill = _compare(scratch, "kill", _at_a_kill, variants)
    return named("kill", kill) | named("outage", _compare(scratch, "outage", _through_an_outage, variants))


def at_a_rejoin(scratch):
    variants = {
        "ours": ("ours", {}),
        "slow_first_pass": ("ours", {"hooks": [(slow_first_pass, scratch / "started")]}),
        "tenfold_state": ("ours", {"settings": {"model.n_layers": 71}}),
        "tuned": ("tuned", {}),
    }
    with NarrowLink(scratch, _MEGABITS) as link:
        return _compare(scratch, "rejoin", _through_a_rejoin, variants, link)
