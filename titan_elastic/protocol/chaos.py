"""Plans random faults. The seed fixes the plan; where each lands among the other replicas' work is up to timing."""

import random

from titan_elastic.config.exactness import is_exact
from titan_elastic.config.schema import Settings
from titan_elastic.protocol.faults import LIGHTHOUSE, OF_STORAGE, SUDDEN, Fault

# A replica that is told to stop has to do its imports again, so that is rare.
_WEIGHTS = {"kill": 30, "raise": 10, "freeze": 7, "hang": 6, "term": 3, "slow": 4, "spike": 10, "nan": 10, "poison": 10}
_LIGHTHOUSE_SHARE = 0.05
_STORAGE_SHARE = 0.1
_OVERLAP_SHARE = 0.2
_QUIET_STEPS = 20
"""The first steps have no fault, so that the monitor can learn its deadlines, and the guards fill their window."""


def plan_chaos(seed: int, settings: Settings, every: int) -> list[Fault]:
    """Plans a fault in about one of `every` steps."""
    rng, replicas, faults = random.Random(seed), settings.fault_tolerance.group_size, []
    step = min(_QUIET_STEPS, settings.training.steps // 4) + 1
    while step <= settings.training.steps:
        (kind,) = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        moments = ["heal", "save", "start", *(f"{rng.random():.2f}" for _ in range(3))] if kind in SUDDEN else []
        if settings.fault_tolerance.enable and rng.random() < _LIGHTHOUSE_SHARE:
            faults.append(Fault(LIGHTHOUSE, None, step))
        else:
            replica, moment = rng.randrange(replicas), rng.choice([*moments, "warm"])
            faults.append(Fault(kind, 0 if moment == "save" else replica, step, moment))  # The first member writes.
        step += 0 if rng.random() < _OVERLAP_SHARE else rng.randint(1, round(2 * every / (1 - _OVERLAP_SHARE)) - 1)
    faults += _plan_outages(seed, faults, replicas, every)
    if is_exact(settings):  # These stand for other data, so the run could not be compared with a clean one.
        faults = [fault for fault in faults if fault.kind not in ("spike", "poison")]
    return list(dict.fromkeys(sorted(faults, key=lambda fault: fault.step)))


def _plan_outages(seed: int, others: list[Fault], replicas: int, every: int) -> list[Fault]:
    """Plans faults of storage, each shortly before another fault, which then often strikes during it.

    They have their own generator, so that they do not change which other faults a seed gives.
    """
    rng, outages = random.Random(f"storage {seed}"), []
    for other in others:
        if rng.random() < _STORAGE_SHARE:
            step = max(other.step - rng.randrange(every), others[0].step)
            outages.append(Fault(rng.choice(OF_STORAGE), rng.choice([None, rng.randrange(replicas)]), step))
    return outages
