"""A schedule is a job and its faults. It is drawn from a seed, and can be written and read as text."""

import functools
import math
import random
from typing import Literal

import msgspec
from msgspec import Struct

from titan_elastic.config.resolve import resolve
from titan_elastic.config.schema import Settings

Phase = Literal["", "quorum", "exchange", "serve", "heal", "save", "load", "audit", "check", "mismatch", "ruling"]
_CHECK_PHASES = ("check", "mismatch", "ruling")


class Job(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What is not given has the product's default."""

    seed: int = 0
    replicas: int = 2
    """The hosts, each of which may run a replica."""
    spares: int = 0
    """The last hosts, which run spares."""
    later: int = 0
    """The hosts before those. They join once the job has grown, or after a few steps if it follows."""
    follows: bool = False
    absence_steps: int = 100
    scales_rate: bool = False
    ranks: int = 1
    steps: int = 30
    step_seconds: float = 1.0
    method: Literal["sync", "fixed", "exact", "local_sgd", "diloco", "streaming"] = "sync"
    sync_steps: int = 0
    """0 for the usual number of that method here: 3, 4, or 6 in two fragments."""
    waits_for_slowest: bool = True
    sparse: bool = False
    """It sends sparse outer gradients, and so closes with a dense sync."""
    shares: int = 0
    """Of an exact batch; 0 for one to each member of the first launch."""
    checks: int = 0
    """The steps between cross-checks; 0 for none."""
    one_host: bool = False
    """All replicas give the same host name, as under the launcher."""
    min_members: int = 1
    interval: int = 8
    """Between checkpoints; 0 for none."""
    keep: int = 2
    background_saves: bool = False
    storage: Literal["shared", "bucket", "disks", "sites"] = "shared"
    """`bucket`: a run folder each, and one checkpoint directory. `disks`: both each. `sites`: both for each pair."""
    reduce_seconds: float = 0.0
    """What a step takes longer with more than one replica."""
    heal_seconds: float = 1.0
    """For the whole state to pass from one donor."""
    save_timeout: float = 1800.0
    validates: bool = False
    digest_interval: int = 100
    digest_seconds: float = 0.01
    captures: bool = False
    """The trainer captures a CUDA graph in its first steps."""
    timeout: float = 10.0
    heartbeat_timeout: float = 0.4
    quorum_timeout: float = 900.0
    keep_gradients: bool = True
    nan_action: Literal["skip", "rollback"] = "skip"
    time_limit: float = 0.0
    """Seconds of each allocation; 0 for no limit."""
    batches: int = 0
    """In each share of the data; 0 where it has no end."""

    @property
    def size(self):
        """Gives `fault_tolerance.group_size`."""
        return self.replicas - self.spares - self.later

    @property
    def needs_same_bits(self):
        return self.method == "exact" or self.checks > 0

    @property
    def has_intervals(self):
        return self.method in ("local_sgd", "diloco", "streaming")

    @property
    def first_shares(self):
        return self.shares or self.size


class Fault(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    kind: str
    step: int = 0
    """It is due when the job first commits this step."""
    delay: float = 0.0
    during: Phase = ""
    """Once due, it waits for the replica to enter this phase, or for a few more steps."""
    replica: int = 0
    """-1 for all of them."""
    other: int = 0
    """The far end of a link."""
    rank: int = 0
    seconds: float = 0.0
    """For which it lasts."""


class Schedule(Struct, frozen=True):
    job: Job
    faults: tuple[Fault, ...]

    def __str__(self):
        lines = [("job", msgspec.to_builtins(self.job))]
        lines += [(fields.pop("kind"), fields) for fields in map(msgspec.to_builtins, self.faults)]
        return "\n".join(
            " ".join([name, *(f"{key}={value}" for key, value in fields.items())]) for name, fields in lines
        )


def parse(text):
    """Reads what `str` of a schedule gives. Comments and a scenario's expectations are passed over."""
    job, faults = Job(), []
    for name, *pairs in filter(None, (line.partition("#")[0].split() for line in text.splitlines())):
        if name not in ("expect", "never", "needs"):
            fields = dict(pair.split("=") for pair in pairs)
            if name == "job":
                job = msgspec.convert(fields, Job, strict=False)
            else:
                faults.append(msgspec.convert(fields | {"kind": name}, Fault, strict=False))
    return Schedule(job, tuple(faults))


_METHODS = {
    "sync": {},
    "fixed": {"global_batch": "fixed"},
    "local_sgd": {"semi_sync_method": "local_sgd", "sync_steps": 3},
    "diloco": {"semi_sync_method": "diloco", "sync_steps": 4},
    "streaming": {"semi_sync_method": "diloco", "sync_steps": 6, "num_fragments": 2, "fragment_sync_delay": 1},
}


_EXACT = {"global_batch": "exact"}
SAME_BITS_EVERY = 10
"""The last of every so many seeds has an exact batch, cross-checks, or both."""
_OF_MACHINES = {"corrupt": 6, "miscalculate": 2, "slow": 2, "other_hardware": 1, "relaunch": 1, "bad_batch": 1}


def settings_of(job):
    return _settings(
        msgspec.structs.replace(
            job,
            seed=0,
            heal_seconds=0.0,
            digest_seconds=0.0,
            captures=False,
            reduce_seconds=0.0,
            ranks=1,
            step_seconds=0.0,
            batches=0,
            storage="shared",
            validates=False,
            one_host=False,
        )
    )


@functools.lru_cache(maxsize=256)
def _settings(job):
    batch = (job.shares or -1) if job.method == "exact" else job.size * (1 + job.later)
    sections = {
        "training": {"steps": job.steps, "local_batch_size": 1, "global_batch_size": batch},
        "fault_tolerance": _METHODS.get(job.method, _EXACT)
        | (_of_intervals(job) if job.has_intervals else {})
        | {
            "enable": True,
            "group_size": job.size,
            "max_replica_size": job.size + job.later if job.follows else None,
            "absence_steps": job.absence_steps,
            "lr_scaling": "linear" if job.scales_rate else None,
            "min_replica_size": job.min_members,
            "digest_interval": job.digest_interval,
            "process_group_timeout_ms": int(job.timeout * 1000),
            "heartbeat_timeout_ms": int(job.heartbeat_timeout * 1000),
            "quorum_timeout_seconds": job.quorum_timeout,
            "keep_gradients": job.keep_gradients,
        },
        "checkpoint": {
            "enable": job.interval > 0,
            "interval": job.interval or 1,
            "keep_latest_k": job.keep,
            "timeout_seconds": job.save_timeout,
            "async_mode": "async" if job.background_saves else "disabled",
        },
        "resilience": {"exit_signal_handler": job.interval > 0, "exit_duration_in_mins": job.time_limit / 60 or None},
        "guards": {"nan_action": job.nan_action, "cross_check_interval": job.checks or None},
        "debug": {"deterministic": job.needs_same_bits},
    }
    return resolve(Settings.model_validate(sections), None, lambda warning: None)


def _of_intervals(job):
    keys = {"wait_for_slowest": job.waits_for_slowest, "sync_density": 0.1 if job.sparse else 1.0}
    return keys | ({"sync_steps": job.sync_steps} if job.sync_steps else {})


def draw(seed, kinds):
    """`kinds` gives the weight of each kind of fault."""
    rng = random.Random(seed)
    pick = rng.choice
    replicas, method = pick([2, 2, 2, 2, 3, 3, 3, 3, 3, 4, 4, 5, 6, pick([7, 8])]), pick(["sync", "sync", *_METHODS])
    interval, step_seconds = pick([pick([1, 4, 4]), 8, 8, 12, 12, 500, 500, 0]), pick([0.3, 1.0, 4.0, 4.0, 15.0, 40.0])
    job = Job(
        seed=seed,
        replicas=replicas,
        ranks=pick([1, 1, 2, 2, 3]),
        step_seconds=min(step_seconds, 4.0) if method == "fixed" else step_seconds,
        method=method,
        min_members=pick([1, 1, 1, 2, replicas // 2 + 1]),
        interval=interval,
        background_saves=rng.random() < 0.4,
        storage=pick(["shared", "shared", "shared", "bucket", "disks", "disks", "sites"]),
        save_timeout=pick([1800.0, 1800.0, 20.0]),
        validates=rng.random() < 0.3,
        digest_interval=pick([100, 100, 3]),
        timeout=pick([10.0, 10.0, 3.0]),
        heartbeat_timeout=pick([0.4, 5.0]),
        keep_gradients=rng.random() < 0.8,
        nan_action="rollback" if interval and rng.random() < 0.3 else "skip",
        time_limit=60 + 25 * step_seconds if interval and rng.random() < 0.05 else 0.0,
        reduce_seconds=pick([0.0, 0.0, 0.2 * min(step_seconds, 4.0)]),
        heal_seconds=pick([0.1, 1.0, 1.0, 2 * min(step_seconds, 4.0), 8.0]),
        batches=30 if rng.random() < 0.05 else 0,
        digest_seconds=pick([0.01, 0.01, 0.1]),
        captures=rng.random() < 0.2,
    )
    if rng.random() < 0.4:
        spares = min(pick([0, 1, 1, 1, 2]), replicas - 1)
        later = min(pick([0, 0, 1, 2] if spares else [1, 2, 4]), replicas - spares - 1)
        job = msgspec.structs.replace(
            job,
            spares=spares,
            later=later,
            follows=rng.random() < 0.3,
            min_members=min(job.min_members, replicas - spares - later),
            scales_rate=method == "sync" and rng.random() < 0.4,
        )
    job = msgspec.structs.replace(job, absence_steps=pick([100, 100, 2, 5]))
    faults, step, replica = [], 0, 0
    for kind in rng.choices(list(kinds), list(kinds.values()), k=pick([3, 3, 4, 4, 5, 6])):
        # Faults come in bursts: most bugs need a second fault in the recovery from a first.
        step = step if faults and rng.random() < 0.5 else rng.randrange(21)
        replica = replica if rng.random() < 0.25 else rng.randrange(replicas)
        fault = Fault(
            kind,
            step=step,
            delay=round(pick([0, 0.02, job.step_seconds, 3 * job.step_seconds]) * rng.random(), 3),
            during=pick(Phase.__args__[: -len(_CHECK_PHASES)]) if rng.random() < 0.4 else "",
            replica=-1 if rng.random() < 0.12 else replica,
            other=(replica + rng.randrange(1, replicas)) % replicas,
            rank=rng.randrange(job.ranks),
            seconds=pick([0.2, 1, 2, 5, 12, 25, 70, 150]) if rng.random() < 0.97 else math.inf,
        )
        faults.append(fault)
    if job.later:
        faults.append(Fault("join" if job.follows else "resize", step=rng.randrange(12), replica=-1))
    schedule = Schedule(job, tuple(faults))
    if seed % SAME_BITS_EVERY == SAME_BITS_EVERY - 1:
        return _with_same_bits(schedule, rng)
    return _with_no_waiting(schedule, rng) if job.has_intervals and rng.random() < 0.4 else schedule


def _with_no_waiting(schedule, rng):
    """Lets the job's syncs go ahead of slow members, and adds slow machines to its faults."""
    job, faults, pick = schedule.job, list(schedule.faults), rng.choice
    length = pick([3, 4, 4, 6, 8, 8])
    job = msgspec.structs.replace(
        job,
        waits_for_slowest=False,
        sparse=rng.random() < 0.3,
        sync_steps=length * (2 if job.method == "streaming" else 1),
        steps=pick([30, 48]),
        min_members=pick([job.min_members, job.min_members, rng.randint(1, job.size)]),
    )
    if rng.random() < 0.2:  # Some oracles hold only while slow machines are the only fault.
        job = msgspec.structs.replace(job, later=0, steps=48, step_seconds=min(job.step_seconds, 1.0))
        faults = [Fault("slow", replica=rng.randrange(job.size), seconds=math.inf)]
    elif rng.random() < 0.3:
        delay = round(length * job.step_seconds * rng.random(), 3)
        faults.append(Fault("blow_up", rng.randrange(21), delay, replica=rng.randrange(job.size)))
    for _ in range(pick([1, 1, 2])):
        step, delay = pick([0, rng.randrange(21)]), round(pick([0, length * job.step_seconds]) * rng.random(), 3)
        seconds = pick([round(3 * job.step_seconds, 3), round(20 * job.step_seconds, 3), math.inf])
        faults.append(Fault("slow", step, delay, replica=rng.randrange(job.size), seconds=seconds))
    return Schedule(job, tuple(faults))


def _with_same_bits(schedule, rng):
    """Gives the job an exact batch or cross-checks, and adds faults of its machines to those that it has."""
    job, faults, pick = schedule.job, list(schedule.faults), rng.choice
    method = pick(["exact", "exact", "exact", "fixed", "sync"])
    is_exact, most = method == "exact", job.size + job.later
    checks = pick([1, 2, 3, 5, 10, *[0] * is_exact])
    job = msgspec.structs.replace(
        job,
        method=method,
        shares=pick([most if job.later else 0, most + 1, 2 * most, 12]) if is_exact else 0,
        checks=checks,
        one_host=rng.random() < 0.2,
        interval=job.interval or (4 if checks else 0),
        keep=pick([1, 2]),
        step_seconds=job.step_seconds if method == "sync" else min(job.step_seconds, 4.0),
        keep_gradients=job.keep_gradients or is_exact,
        nan_action="skip" if is_exact else job.nan_action,
        scales_rate=job.scales_rate and method == "sync",
        time_limit=job.time_limit and job.time_limit + 60,
    )
    for kind in rng.choices(list(_OF_MACHINES), list(_OF_MACHINES.values()), k=pick([1, 2, 2, 3])):
        # Shortly before another fault, so that the check, the ruling or the rollback meets that.
        step = max(pick(faults).step - rng.randrange(2 * checks + 1), 0) if rng.random() < 0.7 else rng.randrange(28)
        replica, seconds = rng.randrange(job.replicas), pick([1, 12, 70, math.inf])
        delay = round(pick([0, job.step_seconds]) * rng.random(), 3)
        faults.append(Fault(kind, step, delay, replica=replica, other=rng.randrange(4), seconds=seconds))
        if kind in ("corrupt", "miscalculate") and rng.random() < 0.6:
            place = rng.randrange(len(schedule.faults) - bool(job.later))
            faults[place] = msgspec.structs.replace(faults[place], step=step, during=pick(_CHECK_PHASES))
    return Schedule(job, tuple(faults))
