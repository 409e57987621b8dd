"""Decides what a scheduler should do with a replica, or a job, that has ended."""

from collections.abc import Sequence
from enum import IntEnum

from pydantic import BaseModel

from titan_elastic.protocol.exits import Exit

_FAILURES_IN_A_ROW = 5
_FAILURES_TO_EXCLUDE = 2
_OF_THE_HOST = ("error", "killed", "crashed", "hung", "restart_limit", "evicted")


class Code(IntEnum):
    """Exit codes. A scheduler takes 0 for done, so a clean stop that wants a resume needs one of its own."""

    FINISHED = 0
    RETRY = 1
    RESUME = 75
    FATAL = 78


def code_of(why: Exit) -> Code:
    return {"finished": Code.FINISHED, "interrupted": Code.RESUME, "failed": Code.RETRY, "fatal": Code.FATAL}[
        why.outcome
    ]


def exit_of(code: int) -> Exit | None:
    """Gives what an exit code alone tells. Anything that crashes may exit 1, so that tells nothing."""
    message = f"Not every task reported, and the highest exit code is {code}"
    exits: dict[int, Exit] = {
        Code.FINISHED: Exit(outcome="finished", reason="finished", message=message),
        Code.RESUME: Exit(outcome="interrupted", reason="unknown", message=message),
        Code.FATAL: Exit(outcome="fatal", reason="unknown", message=message),
    }
    return exits.get(code)


def gravest(exits: Sequence[Exit]) -> Exit:
    """Gives the gravest of the exits of a job's replicas, which come in the order in which they ended."""
    return min(exits, key=lambda why: [Code.FINISHED, Code.FATAL, Code.RETRY, Code.RESUME].index(code_of(why)))


class Record(BaseModel):
    """The failures of one scheduler job, across its requeues."""

    failures_in_a_row: int = 0
    """Failures in a row with no step committed."""
    failures_by_host: dict[str, int] = {}

    def note(self, why: Exit, *, progressed: bool, hosts: Sequence[str], blamed: str | None) -> None:
        failed = code_of(why) == Code.RETRY
        self.failures_in_a_row = 0 if progressed else self.failures_in_a_row + failed
        if failed and blamed and why.reason in _OF_THE_HOST:
            weight = _FAILURES_TO_EXCLUDE if why.reason == "evicted" else 1
            self.failures_by_host[blamed] = self.failures_by_host.get(blamed, 0) + weight
        elif progressed and not failed:
            self.failures_by_host = {host: count for host, count in self.failures_by_host.items() if host not in hosts}

    @property
    def bad_hosts(self) -> list[str]:
        return [host for host, count in self.failures_by_host.items() if count >= _FAILURES_TO_EXCLUDE]

    def objection(self, requeues: int, limit: int) -> str | None:
        """Says why the job is not requeued once more."""
        if requeues >= limit:
            return f"it was requeued {requeues} times, which is all that --max-requeues allows"
        if self.failures_in_a_row >= _FAILURES_IN_A_ROW:
            return f"it failed {self.failures_in_a_row} times in a row with no step"
        return None
