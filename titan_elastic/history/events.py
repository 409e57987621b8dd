"""The names of events. docs/history.md lists their fields."""

from typing import Any, Literal

import msgspec

FORMAT_VERSION = 1
Event = dict[str, Any]

REPLICA_STARTED = "replica.started"
REPLICA_READY = "replica.ready"
REPLICA_JOINED = "replica.joined"
REPLICA_DROPPED = "replica.dropped"
REPLICA_LEFT = "replica.left"
REPLICA_HEALED = "replica.healed"
REPLICA_REFUSED = "replica.refused"
REPLICA_RESTARTED = "replica.restarted"
REPLICA_SLOW = "replica.slow"
REPLICA_DIVERGED = "replica.diverged"
REPLICA_CORRUPT = "replica.corrupt"
CROSS_CHECK_PASSED = "cross_check.passed"
CROSS_CHECK_FAILED = "cross_check.failed"
SPARE_READY = "spare.ready"
SPARE_PROMOTED = "spare.promoted"
RANK_FAILED = "rank.failed"
RANK_HUNG = "rank.hung"
RANK_SUSPECT = "rank.suspect"
GUARD_TRIPPED = "guard.tripped"
DATA_SKIPPED = "data.skipped"
HEAL_SERVED = "heal.served"
HEAL_FAILED = "heal.failed"
QUORUM_WAITING = "quorum.waiting"
STEP_COMMITTED = "step.committed"
SYNC_INTERVAL_PROGRESSED = "leg.progressed"
REST_LOST = "sync.rest_lost"
STEP_REJECTED = "step.rejected"
STATE_COMPARED = "state.compared"
VALIDATION_FINISHED = "validation.finished"
CHECKPOINT_SAVED = "checkpoint.saved"
CHECKPOINT_FAILED = "checkpoint.failed"
CHECKPOINT_LOADED = "checkpoint.loaded"
CHECKPOINT_DAMAGED = "checkpoint.damaged"
CHECKPOINT_SET_ASIDE = "checkpoint.set_aside"
CHECKPOINT_DELETED = "checkpoint.deleted"
CHECKPOINT_INTERVAL = "checkpoint.interval"
DATA_RETRIED = "data.retried"
DATA_RESTARTED = "data.restarted"
DATA_CHANGED = "data.changed"
DATA_READ = "data.read"
INSPECTOR_STARTED = "inspector.started"
COMMAND_AGREED = "command.agreed"
FAULT_INJECTED = "fault.injected"
TRACE_REPLAYED = "trace.replayed"
RUN_ROLLED_BACK = "run.rolled_back"
RUN_WARNING = "run.warning"
RUN_EXITED = "run.exited"

TAKE_STATE = (REPLICA_HEALED, CHECKPOINT_LOADED, SPARE_PROMOTED)
"""The events by which a process holds a state that it did not commit."""
PLANNED_OUTCOMES = ("finished", "interrupted", "stopped")
"""The outcomes of a replica that ends in good order."""
BY_COMMAND = ("stop", "drain")
"""The reasons of the outcome `stopped`, which the members also give in `replica.left`."""


class DealFields(msgspec.Struct, gc=False):
    streams: int
    readers: int
    order: int
    restarts: int
    first: int = 0


class Remainder(msgspec.Struct, gc=False):
    """What the checker needs of `data.read` and `data.changed`."""

    restarts: int
    parts: list[int | None]
    epochs: list[tuple[int, int, int]]
    left: list[tuple[int, int, int, int, int, int]]


class CommitLine(msgspec.Struct, gc=False):
    """What the checker needs of `step.committed`. Nearly every line is one, and a dict is several times as slow."""

    event: Literal["step.committed"]
    time: float
    replica: int
    rank: int
    step: int
    lineage: str
    parent: str
    members: list[int]
    loss: float | str
    tokens: int
    total_tokens: int
    lr: float
    schedule: int
    microbatches: int
    deal: DealFields
    reads: list[tuple[int, int, int, int]]
    batches: list[str]
    spans: list[tuple[int, int, int, int, int, int, bool]] = []
    seconds: float = 0.0
    phases: dict[str, float] = {}
    steps: int = 1
    digest: str | None = None
    lost_lines: int = 0
    generation: int = 0
    grad_norm: float | str | None = None
    mfu: float | str | None = None
    owners: tuple[int, ...] | None = None
    spares: tuple[int, ...] = ()
    measures: str | None = None
    shares: tuple[int, ...] = ()


def work_seconds(seconds: float, phases: dict[str, float]) -> float:
    """Gives the seconds that went into a commit, with no wait and no failed attempt."""
    return phases["compute"] + phases["reduce"] + phases["apply"] if phases else seconds
