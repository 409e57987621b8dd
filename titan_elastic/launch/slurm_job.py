"""Asks Slurm about the job in which this process runs, and has it requeued."""

import functools
import os
import re
import signal
import subprocess
import time

_SECONDS_IN = (1, 60, 3600, 86400)
_CONTROLLER_SECONDS = 1800.0
"""The wait for a controller that is away. It starts no other job on these nodes meanwhile."""
_ASK_AGAIN_SECONDS = 2.0
_OUT_OF_SERVICE = ("down", "drain", "fail", "future", "inval", "unknown")
"""How such states begin in sinfo. It puts `*` after the state of a node that does not answer."""
_RESERVED = ("reserved", "maint")
_FAILED = r"attempts (\d+) to (\d+) failed"
_NO_START = r"no start up to attempt (\d+)(?:, faults on (\S+))?"
_REPEATED = r"a failure repeated at step (\d+)"


def say(text: str) -> None:
    print(f"[slurm] {text}", flush=True)


def _ask(*command: str) -> str:
    return _run(*command) or ""


def _run(*command: str) -> str | None:
    """Runs a Slurm command with SIGTERM blocked, and gives its output, or None if it fails.

    A requeue may signal every process of the job, and this one must get to its end.
    """
    # With the user's own defaults, such as SQUEUE_PARTITION, an answer may leave this job out.
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
    try:
        done = subprocess.run(command, env=environ, capture_output=True, text=True, check=True, timeout=120)
        return done.stdout.strip()
    except (OSError, subprocess.SubprocessError) as error:
        say(f"`{' '.join(command)}` failed: {str(getattr(error, 'stderr', None) or error).strip()}")
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _expand(hostlist: str) -> list[str]:
    return _ask("scontrol", "show", "hostnames", hostlist).split() if hostlist else []


def _find_note(pattern: str, comment: str) -> re.Match[str] | None:
    return re.search(rf" ?\[titan-elastic: {pattern}\]", comment)


def own_job_name() -> str:
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # An array's last task has the id of the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


class SlurmJob:
    def __init__(self, name: str) -> None:
        self.name = name
        self.requeues = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        self._away_since: float | None = None

    @functools.cached_property
    def task_nodes(self) -> list[str]:
        """Gives the node of each task, in the batch script. SLURM_TASKS_PER_NODE is like `2(x3),1`."""
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_TASKS_PER_NODE"])
        counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
        nodes = _expand(os.environ["SLURM_JOB_NODELIST"])
        return [node for node, count in zip(nodes, counts, strict=True) for _ in range(count)]

    def nodes(self) -> list[str]:
        """Gives the nodes that the job holds now, or none if Slurm does not say."""
        return _expand(self._field("%N"))

    def lost_nodes(self) -> set[str] | None:
        """Gives the nodes that Slurm has taken from the job, or None while the controller is away."""
        if (hostlist := self._query("%N")) is None:
            return None
        return set(self.task_nodes) - set(held) if (held := _expand(hostlist)) else set()

    def seconds_left(self) -> int | None:
        """Gives the time until the job's limit, or None if it has none or Slurm does not say."""
        if not re.fullmatch(r"(\d+-)?(\d+:)+\d+", left := self._field("%L")):
            return None
        return sum(int(part) * unit for part, unit in zip(reversed(re.split("[-:]", left)), _SECONDS_IN, strict=False))

    def has_timed_out(self) -> bool:
        return self._field("%r") == "TimeLimit"

    def is_ended_by_slurm(self) -> bool:
        """Says whether the job was cancelled or preempted, so that Slurm decides what becomes of it.

        The time limit does not count: Slurm never requeues a job for that. It waits for a controller that is away.
        """
        state, _, reason = (self._await("%T %r") or "").partition(" ")
        return state not in ("RUNNING", "") and reason != "TimeLimit"

    def count_failure_in_comment(self) -> int:
        """Counts this attempt as failed, and gives how many in a row are."""
        noted = self._read_note(_FAILED)
        first = int(noted[1]) if noted and int(noted[2]) == self.requeues - 1 else self.requeues
        self._write_note(_FAILED, f"attempts {first} to {self.requeues} failed")
        return self.requeues - first + 1

    def repeated_at(self) -> int:
        """Gives the step at which a failure last repeated itself, or 0."""
        return int(noted[1]) if (noted := self._read_note(_REPEATED)) else 0

    def note_repeated(self, step: int) -> bool:
        """Says whether Slurm has taken the note."""
        return self._write_note(_REPEATED, f"a failure repeated at step {step}")

    def has_started_before(self) -> bool:
        """Says whether an earlier attempt may have started replicas, as any may that left no note to the contrary."""
        noted = _find_note(_NO_START, self._field("%k")) if self.requeues else None
        return bool(self.requeues) and not (noted and int(noted[1]) == self.requeues - 1)

    def note_no_start(self, faulty_nodes: list[str]) -> None:
        """Notes that no attempt has started a replica yet, and on which nodes that was for a fault."""
        nodes = ",".join(dict.fromkeys([*self._suspects(), *faulty_nodes]))
        self._write_note(_NO_START, f"no start up to attempt {self.requeues}" + f", faults on {nodes}" * bool(nodes))

    def readmit_suspects(self) -> None:
        """Lifts the exclusions from before the first start, when a typo in a path looks like a fault of each node."""
        if self.requeues and (nodes := self._suspects()) and (hostlist := self._query("%x")) is not None:
            say(f"No longer excluding {', '.join(nodes)}, which failed before any replica had started")
            if self._set_excluded(set(_expand(hostlist)) - set(nodes)):
                self._write_note(_NO_START, "")

    def _suspects(self) -> list[str]:
        noted = self._read_note(_NO_START)
        return noted[2].split(",") if noted and noted[2] else []

    def _read_note(self, pattern: str) -> re.Match[str] | None:
        return _find_note(pattern, self._await("%k") or "")

    def _write_note(self, pattern: str, text: str) -> bool:
        """Replaces the note of that pattern in the job's comment, and says whether Slurm has taken it.

        The comment outlives a requeue, and every node can reach it, which is not so for the run folder.
        """
        if (comment := self._await("%k")) is None:
            return False
        comment = comment.replace(noted[0], "") if (noted := _find_note(pattern, comment)) else comment
        comment = comment.removesuffix("(null)") + f" [titan-elastic: {text}]" * bool(text)
        return _run("scontrol", "update", f"JobId={self.name}", f"Comment={comment.strip()}") is not None

    def requeue(self) -> bool:
        """Says whether Slurm has taken the request."""
        return _run("scontrol", "requeue", self.name) is not None

    def exclude(self, nodes: list[str]) -> None:
        """Keeps the job off as many of these nodes as it can spare.

        Slurm takes this only for a job that is pending, so it comes after the requeue.
        """
        if not nodes:
            return
        if named := sorted(set(nodes) & set(_expand(self._field("%n")))):  # The job would never start again.
            say(f"{', '.join(named)} keeps failing, and is not excluded, since --nodelist asks for it")
            if not (nodes := [node for node in nodes if node not in named]):
                return
        before = set(_expand(self._field("%x")))
        excluded, usable = set(before), self._usable_nodes()
        for node in (node for node in nodes if node not in before):
            if len(usable - excluded - {node}) < len(set(self.task_nodes)):
                say(f"{node} keeps failing, and the job could use too few other nodes to exclude it")
            else:
                say(f"Excluding {node}, which keeps failing")
                excluded.add(node)
        if excluded != before:
            self._set_excluded(excluded)

    def can_spare_a_node(self) -> bool:
        """Says whether a requeue could leave one of the job's nodes out."""
        others = self._usable_nodes() - set(_expand(self._field("%x"))) - set(self.task_nodes)
        return bool(others) and not _expand(self._field("%n"))

    def _set_excluded(self, nodes: set[str]) -> bool:
        return _run("scontrol", "update", f"JobId={self.name}", f"ExcNodeList={','.join(sorted(nodes))}") is not None

    def _usable_nodes(self) -> set[str]:
        """Gives the nodes of the job's partition, and of its reservation, that are in service."""
        reservation = os.environ.get("SLURM_JOB_RESERVATION")
        unusable = _OUT_OF_SERVICE if reservation else (*_OUT_OF_SERVICE, *_RESERVED)
        partition = f"--partition={os.environ['SLURM_JOB_PARTITION']}"
        lines = _ask("sinfo", "--noheader", "--Node", partition, "--format=%N %T").splitlines()
        states = dict(line.partition(" ")[::2] for line in lines)
        nodes = {node for node, state in states.items() if not state.startswith(unusable) and "*" not in state}
        if reservation:
            found = re.search(r"\bNodes=(\S+)", _ask("scontrol", "show", "reservation", reservation))
            nodes &= set(_expand(found[1] if found else ""))
        return nodes

    def _field(self, layout: str) -> str:
        return self._query(layout) or ""

    def _await(self, layout: str) -> str | None:
        """Waits for a controller that is away. All calls during one absence share one deadline."""
        while (answer := self._query(layout)) is None:
            self._away_since = self._away_since or time.monotonic()
            if time.monotonic() > self._away_since + _CONTROLLER_SECONDS:
                return None
            time.sleep(_ASK_AGAIN_SECONDS)
        self._away_since = None
        return answer

    def _query(self, layout: str) -> str | None:
        return _run("squeue", "--noheader", "--states=all", f"--jobs={self.name}", f"--format={layout}")
