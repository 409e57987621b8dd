"""Why a replica stops, and when it must stop to be out in time."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from titan_elastic.history.events import PLANNED_OUTCOMES

Outcome = Literal["finished", "stopped", "interrupted", "failed", "fatal"]
"""`interrupted` and `failed` are worth a relaunch. `fatal` would only happen again. `stopped` is an operator's wish."""

Reason = Literal[
    "finished",
    "data_exhausted",
    "signal",
    "autoresume",
    "exit_duration",
    "exit_interval",
    "stop",
    "drain",
    "bad_data",
    "bad_input",
    "refused",
    "guard",
    "diverged",
    "corrupt",
    "evicted",
    "heal_failed",
    "no_quorum",
    "save_failed",
    "no_checkpoint_loads",
    "storage_unavailable",
    "data_unavailable",
    "host_fault",
    "error",
    "killed",
    "crashed",
    "hung",
    "repeated_failure",
    "restart_limit",
    "unknown",
]
"""Why a replica stopped, in one word for programs."""

Refusal = Literal[
    "duplicate",  # A live process has its id.
    "other_job",
    "secret",  # Its next start may find the job's secret in the run folder.
    "secret_or_job",  # It has a folder of its own, so nothing tells which.
    "protocol",
    "settings",
    "settings_or_ranks",  # Its settings differ, and another number of ranks could explain all that is known of that.
    "more_ranks",  # Its host has found more GPUs than that of a running replica, which is the likelier to be faulty.
    "data",
    "hardware",  # It could not compute the same bits as the running replicas.
    "superseded",  # The job was launched again without it.
]
"""Why a process may not join."""

TORCHRUN_GRACE_SECONDS = 30
_SAFETY = 1.5
_TEARDOWN_SECONDS = 3.0


@dataclass(frozen=True, kw_only=True)
class Exit:
    outcome: Outcome
    reason: Reason
    message: str = ""
    refused_for: Refusal | None = None
    failed_step: int = 0
    """The step of a `repeated_failure`."""
    peer_ranks: int = 0
    """Of a refusal that the number of ranks alone explains: the running replica's number. 0 where that is unknown."""

    @property
    def code(self) -> int:
        if self.reason in ("bad_input", "refused"):
            return 2
        return 0 if self.is_orderly else 1

    @property
    def is_orderly(self) -> bool:
        return self.outcome in PLANNED_OUTCOMES


FINISHED = Exit(outcome="finished", reason="finished")
STOPPED = Exit(outcome="stopped", reason="stop", message="`ctl stop` has ended the job. Launch it again to go on")
DRAINED = Exit(
    outcome="stopped", reason="drain", message="`ctl drain` has sent it away. Start it again to bring it back"
)


def sent_away(size: int) -> Exit:
    return Exit(outcome="stopped", reason="drain", message=f"`ctl resize {size}` has left no place for it")


def size_in(message: str) -> int | None:
    """Gives the job's size, from the message of `sent_away`. A pod's status keeps only that text."""
    return int(found[1]) if (found := re.match(r"`ctl resize (\d+)`", message)) else None


def already_finished(step: int) -> Exit:
    message = f"This run already ended, at step {step}. Raise training.steps to go on, or set another job.dump_folder"
    return Exit(outcome="finished", reason="finished", message=message)


def is_already_finished(why: Exit) -> bool:
    """Says whether this replica only found the run finished, and had no part in its last step."""
    return why.reason == FINISHED.reason and why != FINISHED


class Objection(NamedTuple):
    kind: Refusal
    message: str
    peer_ranks: int = 0


def refusal(replica: int, objection: Objection) -> Exit:
    """Gives the exit of a process that may not join.

    Only other settings are fatal. Whoever holds its id may be about to end, and another secret, job, release or copy
    of the data may be this host's alone.
    """
    outcome: Outcome = "fatal" if objection.kind in ("settings", "settings_or_ranks") else "failed"
    message = f"Replica {replica} is turned away: {objection.message}"
    return Exit(
        outcome=outcome, reason="refused", message=message, refused_for=objection.kind, peer_ranks=objection.peer_ranks
    )


def host_fault(message: str) -> Exit:
    """Gives the exit of a host that lacks something which the job's other hosts may well have."""
    return Exit(outcome="failed", reason="host_fault", message=message)


def save_failed(step: int) -> Exit:
    message = f"Step {step} could not be saved within checkpoint.retry_timeout_seconds"
    return Exit(outcome="failed", reason="save_failed", message=message)


def diverged(step: int) -> Exit:
    message = f"No replica's state after step {step} can be trusted, and there is no checkpoint to go back to"
    return Exit(outcome="failed", reason="diverged", message=message)


class Stop(BaseException):
    """Ends training at a step boundary. Not an Exception, so that no handler upstream takes it for a crash."""

    def __init__(self, why: Exit, *, job_over: bool = False) -> None:
        """`job_over` says that no replica trains on."""
        super().__init__(why.message or why.reason)
        self.why = why
        self.job_over = job_over


def seconds_to_exit(step_seconds: float, save_seconds: float) -> float:
    """Gives the time from a decision to go on to being out: one more step, the save, and the teardown."""
    return _SAFETY * (step_seconds + save_seconds) + _TEARDOWN_SECONDS


def out_of_time(minutes: float) -> Exit:
    message = f"Another step and a save would not fit resilience.exit_duration_in_mins = {minutes:g}"
    return Exit(outcome="interrupted", reason="exit_duration", message=message)


def shutdown_timeout(save_seconds: float | None) -> int:
    """Gives torchrun's grace period. Only a slow save ever uses it up, so it errs on the long side."""
    return max(600, round(4 * (save_seconds or 0)))


def backoff(failures: int, first: float, longest: float) -> float:
    """Gives the seconds to hold back after that many failures in a row."""
    return float(min(first * 2 ** min(failures - 1, 30), longest)) if failures else 0.0
