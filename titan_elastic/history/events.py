"""The names of events. docs/history.md lists their fields."""

from typing import Any

FORMAT_VERSION = 1
Event = dict[str, Any]

REPLICA_STARTED = "replica.started"
REPLICA_JOINED = "replica.joined"
REPLICA_DROPPED = "replica.dropped"
REPLICA_LEFT = "replica.left"
REPLICA_HEALED = "replica.healed"
REPLICA_REFUSED = "replica.refused"
REPLICA_RESTARTED = "replica.restarted"
HEAL_FAILED = "heal.failed"
QUORUM_WAITING = "quorum.waiting"
STEP_COMMITTED = "step.committed"
STEP_REJECTED = "step.rejected"
CHECKPOINT_SAVED = "checkpoint.saved"
CHECKPOINT_FAILED = "checkpoint.failed"
CHECKPOINT_LOADED = "checkpoint.loaded"
CHECKPOINT_DAMAGED = "checkpoint.damaged"
CHECKPOINT_SET_ASIDE = "checkpoint.set_aside"
CHECKPOINT_DELETED = "checkpoint.deleted"
CHECKPOINT_INTERVAL = "checkpoint.interval"
DATA_RETRIED = "data.retried"
DATA_RESTARTED = "data.restarted"
DATA_READ = "data.read"
FAULT_INJECTED = "fault.injected"
RUN_ROLLED_BACK = "run.rolled_back"
RUN_WARNING = "run.warning"
RUN_EXITED = "run.exited"
