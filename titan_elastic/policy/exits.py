"""Why a replica stops, and when it must stop to be out in time."""

from typing import Literal

from pydantic import BaseModel

Outcome = Literal["finished", "interrupted", "failed", "fatal"]
"""`interrupted` and `failed` are worth a relaunch. `fatal` would only happen again."""

TORCHRUN_GRACE_SECONDS = 30
_SAFETY = 1.5
_TEARDOWN_SECONDS = 3.0


class Exit(BaseModel, frozen=True):
    outcome: Outcome
    reason: str
    """One word for programs, such as `signal`."""
    message: str = ""

    @property
    def code(self) -> int:
        if self.reason in ("bad_input", "refused"):
            return 2
        return 0 if self.outcome in ("finished", "interrupted") else 1


FINISHED = Exit(outcome="finished", reason="finished")


def already_finished(step: int) -> Exit:
    message = f"This run already ended, at step {step}. Raise training.steps to go on, or set another job.dump_folder"
    return Exit(outcome="finished", reason="finished", message=message)


def save_failed(step: int) -> Exit:
    message = f"Step {step} could not be saved within checkpoint.retry_timeout_seconds"
    return Exit(outcome="failed", reason="save_failed", message=message)


def diverged(step: int) -> Exit:
    message = f"No replica's state after step {step} can be trusted, and there is no checkpoint to go back to"
    return Exit(outcome="failed", reason="diverged", message=message)


class Stop(BaseException):
    """Ends training at a step boundary. Not an Exception, so that no handler upstream takes it for a crash."""

    def __init__(self, why: Exit, *, job_over: bool = False) -> None:
        """`job_over`: no replica trains on."""
        super().__init__(why.message or why.reason)
        self.why = why
        self.job_over = job_over


def seconds_to_exit(step_seconds: float, save_seconds: float) -> float:
    """From a decision to go on, to being out: one more step, the save, and the teardown."""
    return _SAFETY * (step_seconds + save_seconds) + _TEARDOWN_SECONDS


def out_of_time(elapsed: float, limit: float, step_seconds: float, save_seconds: float) -> bool:
    return elapsed + seconds_to_exit(step_seconds, save_seconds) >= limit


def shutdown_timeout(save_seconds: float | None) -> int:
    """What the launcher gives torchrun. It is only ever used up by a save that is slow, so it errs on the long side."""
    return max(600, round(4 * (save_seconds or 0)))


def backoff(failures: int, first: float, longest: float) -> float:
    """Seconds to hold back after that many failures in a row."""
    return float(min(first * 2 ** min(failures - 1, 30), longest)) if failures else 0.0
