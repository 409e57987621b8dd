"""Runs schedules, and shrinks those that fail."""

import traceback
from collections import Counter

from msgspec.structs import replace

from tests.simulation.faults import WEIGHTS
from tests.simulation.oracle import Violation
from tests.simulation.schedules import Fault, Job, Schedule, draw
from tests.simulation.world import World, timeline_text


def run(schedule, *, narrate=False):
    """Gives the world at its end, and the violation if there was one. An exception in the protocol is one."""
    world = World(schedule, narrate=narrate)
    try:
        return world.run(), None
    except Violation as violation:
        return world, violation
    except Exception as error:
        return world, Violation(type(error).__name__, traceback.format_exc(limit=-3))


def search(seeds):
    """Gives what the seeds reached, as a count of schedules, and the seed and the text of each violation."""
    reached, failures = Counter(), []
    for seed in seeds:
        world, violation = run(draw(seed, WEIGHTS))
        reached.update(world.reached.keys())
        reached[f"method {world.job.method}"] += 1
        options = ("spares", "follows", "scales_rate", "checks", "sparse")
        reached.update(name for name in options if getattr(world.job, name))
        reached.update(["no waiting"] * (not world.job.waits_for_slowest))
        reached[f"replicas {world.job.replicas}"] += 1
        reached["schedules with 3 faults or more"] += len(world.faults.struck) >= 3
        if violation:
            failures.append((seed, str(violation)))
    return reached, failures


def shrink(schedule):
    """Gives a simpler schedule that breaks the same rule."""
    rule = run(schedule)[1].rule
    while True:
        for simpler in _simpler(schedule):
            if (violation := run(simpler)[1]) and violation.rule == rule:
                schedule = simpler
                break
        else:
            return schedule


def _simpler(schedule):
    job, faults = schedule.job, schedule.faults
    for place in range(len(faults)):
        yield Schedule(job, faults[:place] + faults[place + 1 :])
    if job.size > job.min_members and job.replicas > max([2, *(1 + max(f.replica, f.other) for f in faults)]):
        yield Schedule(replace(job, replicas=job.replicas - 1), faults)
    if job.ranks > 1:
        yield Schedule(replace(job, ranks=1), tuple(replace(fault, rank=0) for fault in faults))
    for name in Job.__struct_fields__:
        if name not in ("seed", "replicas", "ranks") and getattr(job, name) != getattr(Job(), name):
            simpler = replace(job, **{name: getattr(Job(), name)})
            yield Schedule(simpler, faults)
    for place, fault in enumerate(faults):
        for name in ("during", "delay", "other", "seconds"):
            if getattr(fault, name) != (default := getattr(Fault(""), name)):
                yield Schedule(job, (*faults[:place], replace(fault, **{name: default}), *faults[place + 1 :]))


def story(schedule):
    """Gives the schedule, its timeline and its verdict, as text."""
    world, violation = run(schedule, narrate=True)
    return f"{schedule}\n\n{timeline_text(world)}\n\n{violation or 'No violation'}"
