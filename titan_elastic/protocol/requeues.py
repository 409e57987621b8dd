"""Decides what a scheduler should do with a replica, or a job, that has ended."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from enum import IntEnum

from pydantic import BaseModel

from titan_elastic.protocol.exits import Exit, backoff

_FAILURES_IN_A_ROW = 5
_FAILURES_TO_EXCLUDE = 2
_OF_THE_HOST = ("error", "killed", "crashed", "hung", "restart_limit")
_CONDEMNS_THE_HOST = ("evicted", "host_fault")
_RESTARTS_IN_A_ROW = 3
_STEADY_SECONDS = 3600.0


class Code(IntEnum):
    """Exit codes. A scheduler takes 0 for done, so a clean stop that wants a resume needs one of its own."""

    FINISHED = 0
    RETRY = 1
    RESUME = 75
    FATAL = 78


def code_of(why: Exit) -> Code:
    return {"interrupted": Code.RESUME, "failed": Code.RETRY, "fatal": Code.FATAL}.get(why.outcome, Code.FINISHED)


def exit_of(code: int | None) -> Exit | None:
    """Gives what an exit code alone tells.

    Anything that crashes may exit 1, and srun may exit 0 for tasks whose node has died, so those tell nothing.
    """
    message = f"Not every task reported, and the highest exit code is {code}"
    exits: dict[int | None, Exit] = {
        Code.RESUME: Exit(outcome="interrupted", reason="unknown", message=message),
        Code.FATAL: Exit(outcome="fatal", reason="unknown", message=message),
    }
    return exits.get(code)


def gravest(exits: Sequence[Exit]) -> Exit:
    """Gives the gravest of the exits of a job's replicas, which come in the order in which they ended.

    A host's fault explains the failures of its replica's other hosts, which may well have ended first. A drain says
    nothing of the other replicas.
    """
    gravity = [Code.FINISHED, Code.FATAL, Code.RETRY, Code.RESUME]
    return min(
        exits,
        key=lambda why: (why.reason == "drain", gravity.index(code_of(why)), why.reason not in _CONDEMNS_THE_HOST),
    )


def deserves_another_node(exits: Sequence[Exit], repeated_at: int) -> bool:
    """Says whether a job's only fatal exits are repeated failures that a node may have caused.

    `repeated_at` is the step of an earlier attempt's repeated failure, or 0. One that gets no further is the job's own.
    So is one that two of `exits`, which come from different nodes, have at the same step.
    """
    fatal = [why for why in exits if why.outcome == "fatal"]
    each_its_own = 0 < len({why.failed_step for why in fatal}) == len(fatal)
    return each_its_own and all(why.reason == "repeated_failure" and why.failed_step > repeated_at for why in fatal)


def split_by_node(task_nodes: Sequence[str], tasks_per_replica: int) -> list[range]:
    """Splits a job's tasks into the smallest runs that hold whole replicas, and share no node with another run."""
    ends = [
        end
        for end in range(tasks_per_replica, len(task_nodes) + 1, tasks_per_replica)
        if end == len(task_nodes) or task_nodes[end] != task_nodes[end - 1]
    ]
    return [range(start, end) for start, end in itertools.pairwise([0, *ends])]


def is_for_more_ranks(why: Exit) -> bool:
    """Says whether a replica was refused by one that has fewer GPUs. That is no failure of its own."""
    return why.refused_for == "more_ranks"


def short_of_gpus(counted: Mapping[str, int]) -> list[str]:
    """Gives the nodes that have counted fewer ranks than at least half of them have."""
    return [node for node, ranks in counted.items() if ranks < statistics.median_high(counted.values())]


def is_steady(ran_seconds: float) -> bool:
    """Says whether a run has lasted so long that the failures before it no longer count."""
    return ran_seconds > _STEADY_SECONDS


class StepRestarts:
    """Decides whether replicas that have ended start again on their nodes, while the rest of their job trains on."""

    def __init__(self) -> None:
        self._in_a_row = self._refusals = 0

    def delay(self, why: Exit, ran_seconds: float, stop_seconds: float) -> float | None:
        """Gives the seconds until they do, or None for never. A stop of the whole job takes up to `stop_seconds`."""
        if why.outcome == "interrupted":
            return stop_seconds  # The others may have been told to stop too, and a restart would outlive them.
        if is_for_more_ranks(why):
            self._refusals += 1
            return backoff(self._refusals, first=2, longest=60)
        self._in_a_row = 1 if is_steady(ran_seconds) else self._in_a_row + 1
        if why.reason in _CONDEMNS_THE_HOST or self._in_a_row > _RESTARTS_IN_A_ROW:
            return None
        return backoff(self._in_a_row, first=2, longest=60)


class Record(BaseModel):
    """The failures of one scheduler job, across its requeues."""

    failures_in_a_row: int = 0
    """Failures in a row with no step committed."""
    failures_by_host: dict[str, int] = {}
    ready_for: int = 0
    """The furthest step that one of its replicas was ready to take as a spare."""

    def note(self, why: Exit, *, progressed: bool, hosts: Sequence[str], ready_for: int = 0) -> None:
        """Notes how an attempt ended. A good one clears its hosts of earlier failures.

        A spare commits nothing, so it has progressed if it became ready for a later step than before.
        """
        progressed, self.ready_for = progressed or ready_for > self.ready_for, max(ready_for, self.ready_for)
        failed = code_of(why) == Code.RETRY
        self.failures_in_a_row = 0 if progressed else self.failures_in_a_row + (failed and not is_for_more_ranks(why))
        if progressed and not failed:
            self.clear(hosts)

    def clear(self, hosts: Sequence[str]) -> None:
        """Forgets the failures of hosts that have since had a good run."""
        self.failures_by_host = {host: count for host, count in self.failures_by_host.items() if host not in hosts}

    def blame(self, host: str, why: Exit) -> None:
        """Counts a failure that began on this host against it, if the host may be the cause."""
        repeated = why.reason == "repeated_failure"
        if repeated or (why.outcome == "failed" and why.reason in (*_OF_THE_HOST, *_CONDEMNS_THE_HOST)):
            weight = _FAILURES_TO_EXCLUDE if repeated or why.reason in _CONDEMNS_THE_HOST else 1
            self.failures_by_host[host] = self.failures_by_host.get(host, 0) + weight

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
