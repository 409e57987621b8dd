"""A run's commits as a tree. A fork is a step that was done twice: after a rollback, or by replicas that were apart."""

import functools
import struct
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from titan_elastic.history import events
from titan_elastic.history.events import CommitLine, Event

READ = struct.Struct("<IIqII16s")
"""The packed form of a batch: its order, stream, index, epoch, reader and hash."""
SPAN = struct.Struct("<IIIIqqqq?")
"""The packed form of a span of tokens: the restarts of the data, the order, and the fields in docs/history.md."""


def pack_spans(restarts: int, order: int, spans: Iterable[Sequence[int]]) -> bytes:
    return b"".join(SPAN.pack(restarts, order, *span) for span in spans)


class Commit(msgspec.Struct, gc=False):
    """One committed step. A month has millions of commits, so they share what objects they can."""

    lineage: str
    parent: str
    step: int
    steps: int
    """The optimizer steps in this commit: more than one where it is an outer step."""
    time: float
    members: list[int]
    loss: float
    tokens: int
    total_tokens: int
    lr: float
    microbatches: int
    deal: tuple[int, int, int, int]
    """Streams, readers, restarts of the data, and the index from which the readers number their batches."""
    source: "Log"
    """The log by whose clock `time` was taken."""
    packed: bytes = b""
    spans: bytes = b""
    digests: dict[int, dict[int, str]] | None = None
    """The digests of the state, by rank and then by replica."""
    survives: bool = False
    generation: int = 0
    writers: int = 0
    """The replicas whose rank 0 recorded it, as a sum of `Tree.bit`."""
    owners: tuple[int, ...] | None = None
    spares: tuple[int, ...] = ()
    """Those that any member has lately seen current."""
    measures: str | None = None
    """In an exact run, a hash of every share's loss and gradient norm."""
    shares: tuple[int, ...] = ()
    """In an exact run, how many shares each of `members` computed."""

    @property
    def reads(self) -> dict[tuple[int, int, int], tuple[int, int, str]]:
        """Gives the commit's batches, as a map from (order, stream, index) to (epoch, reader, hash)."""
        return {read[:3]: (*read[3:5], read[5].rstrip(b"\0").decode()) for read in READ.iter_unpack(self.packed)}


@dataclass(eq=False)
class Log:
    """One process's part of the history."""

    events: list[Event] = field(default_factory=list)
    """All the process's events but its commits."""
    started: Event | None = None
    commits: list[Commit] = field(default_factory=list)
    """The commits that the process recorded. They are kept for rank 0 only, as are `times` and `work`."""
    times: "array[float]" = field(default_factory=lambda: array("d"))
    work: "array[float]" = field(default_factory=lambda: array("f"))
    """The seconds that went into each commit, with no wait and no failed attempt."""
    ahead_of: dict["Log", list[float]] = field(default_factory=dict)
    """By how much its clock was ahead of another's, at some commits that both recorded."""
    places: list[int] = field(default_factory=list)
    """For each of `events`, how many commits it had recorded by then."""
    count: int = 0
    """The number of commits that the process recorded, whatever its rank."""
    last: Commit | None = None
    last_line: CommitLine | None = None
    """The record of its last commit, for rank 0."""
    left: list[Commit] = field(default_factory=list)
    """The commits after which its next was on another branch."""
    furthest: int = 0
    """The highest step that it held."""
    stands_by: bool = False
    """Whether it ended as a spare, which takes commits beyond `furthest` and records none."""

    @property
    def incarnation(self) -> str | None:
        return self.started["incarnation"] if self.started else None

    @property
    def is_admitted(self) -> bool:
        """Says whether the process started, and was not turned away."""
        return bool(self.started) and self.events[-1]["event"] != events.REPLICA_REFUSED

    @property
    def folder(self) -> str | None:
        """Names the process's run folder. Older histories do not, and have only one."""
        return str(self.started["folder"]) if self.started and self.started.get("folder") else None


class Moment(NamedTuple):
    """An event, with its place in the file of its process."""

    event: Event
    log: Log
    line: int
    """The event's index in `log.events`."""

    @property
    def last_commit(self) -> Commit | None:
        place = self.log.places[self.line]
        return self.log.commits[place - 1] if 0 < place <= len(self.log.commits) else None

    @property
    def next_commit(self) -> Commit | None:
        place = self.log.places[self.line]
        return self.log.commits[place] if place < len(self.log.commits) else None


class Tree:
    def __init__(self) -> None:
        self.commits: dict[str, Commit] = {}
        self.skipped: set[tuple[int, int, int, int]] = set()
        """Batches that a guard passed over, as (restarts, order, stream, index)."""
        self.logs: list[Log] = []
        self.unrecorded: list[list[Commit]] = []
        """Of each lost branch, the commits that no `run.rolled_back` could count, for lack of a shared folder."""
        self.stored: set[str] = set()
        """The lineages of the checkpoints that lay in the run folders."""
        self._bits: dict[int, int] = {}

    def bit(self, replica: int) -> int:
        return self._bits.setdefault(replica, 1 << len(self._bits))

    @functools.cached_property
    def others(self) -> list[Event]:
        """Gives every event but the commits, sorted by time."""
        return sorted((event for log in self.logs for event in log.events), key=lambda event: event["time"])

    def named(self, name: str) -> list[Event]:
        return [event for event in self.others if event["event"] == name]

    def moments(self, *names: str) -> list[Moment]:
        """Gives the events of these names, process by process."""
        return [
            Moment(event, log, line)
            for log in self.logs
            for line, event in enumerate(log.events)
            if event["event"] in names
        ]

    @functools.cached_property
    def leaders(self) -> dict[str, Log]:
        """Gives the log of each incarnation's rank 0."""
        return {log.started["incarnation"]: log for log in self.logs if log.started and not log.started["rank"]}

    @functools.cached_property
    def has_several_folders(self) -> bool:
        return len({log.folder for log in self.logs} - {None}) > 1

    def predecessors(self, log: Log) -> Iterator[Log]:
        """Gives the leaders of the replica's earlier incarnations, the latest first."""
        seen = {log.incarnation}
        while log.started and (name := str(log.started.get("follows"))) in self.leaders and name not in seen:
            seen.add(name)
            yield (log := self.leaders[name])

    def leads_to(self, earlier: Commit | None, later: Commit | None) -> bool:
        """Says whether `earlier` is `later`, or one of its ancestors."""
        for commit in self.ancestry(later) if earlier else ():
            assert earlier
            if commit.step <= earlier.step:
                return commit is earlier
            if commit.survives:
                return earlier.survives
        return False

    def ancestry(self, commit: Commit | None) -> Iterator[Commit]:
        """Gives `commit` and its ancestors, back to the start or to where the history is missing."""
        while commit:
            yield commit
            parent = self.commits.get(commit.parent)
            commit = parent if parent and parent.step < commit.step else None

    @functools.cached_property
    def tips(self) -> list[Commit]:
        parents = {commit.parent for commit in self.commits.values()}
        return [commit for lineage, commit in self.commits.items() if lineage not in parents]

    def surviving(self) -> list[Commit]:
        """Gives the run that counts, from its first step: the branch that the job did not leave for another."""
        return self._surviving

    @functools.cached_property
    def _surviving(self) -> list[Commit]:
        run = list(self.ancestry(self._unless_given_up(self._head())))[::-1]
        for commit in run:
            commit.survives = True
        return run

    @functools.cached_property
    def _ends(self) -> set[str]:
        """The lineages on which the job exited."""
        return {str(event.get("lineage")) for event in self.named(events.RUN_EXITED) if event.get("job_over")}

    def _unless_given_up(self, tip: Commit | None) -> Commit | None:
        """Gives the commit that a job went back to from `tip`, if it ended there with no further step."""
        if not tip or tip.lineage in self._ends:
            return tip
        steps = {event["step"] for event in self.named(events.RUN_ROLLED_BACK) if event.get("lineage") == tip.lineage}
        earlier = self.ancestry(tip) if steps else ()
        return next((commit for commit in earlier if commit.step in steps and commit.lineage in self._ends), tip)

    def _head(self) -> Commit | None:
        """Chooses among the tips by the surest evidence first. A clock only breaks a tie that nothing depends on."""
        # A generation may commit nothing, and only save the state that it took over.
        for save in self.named(events.CHECKPOINT_SAVED):
            tip = self.commits.get(str(save.get("lineage")))
            if tip and isinstance(save.get("generation"), int) and any(tip is each for each in self.tips):
                tip.generation = max(tip.generation, save["generation"])
        if self.has_several_folders:
            return self._head_of_several_folders()
        newest = max((tip.generation for tip in self.tips), default=0)
        tips = [tip for tip in self.tips if tip.generation == newest]
        for given_up in (self._healed_away, self._left_behind, self._rolled_back):
            if len(tips) > 1:
                gone = given_up(tips)
                tips = [tip for tip in tips if tip.lineage not in gone] or tips
        return max(tips, key=lambda tip: (tip.lineage in self._ends, tip.step, tip.time), default=None)

    def _head_of_several_folders(self) -> Commit | None:
        """Chooses among the tips where a job may have gone on with no knowledge of a higher generation.

        Of two branches that no folder and no heal connects, only the clocks say which came later.
        """
        tips = self.tips
        finished = {str(e.get("lineage")) for e in self.named(events.RUN_EXITED) if e["outcome"] == "finished"}
        for tip in (tip for tip in tips if tip.lineage in finished):
            if all(other is tip or (other.generation < tip.generation) for other in tips):
                return tip
        for given_up in (self._healed_away, self._left_behind, self._fenced, self._rolled_back):
            if len(tips) > 1:
                gone = given_up(tips)
                tips = [tip for tip in tips if tip.lineage not in gone] or tips
        furthest = max((tip.step for tip in tips), default=0)
        return max(tips, key=lambda tip: (tip.lineage in finished and tip.step == furthest, tip.time), default=None)

    def _fenced(self, tips: list[Commit]) -> set[str]:
        """Finds the tips that lie in a folder with another of a higher generation."""
        folders = {tip.lineage: {log.folder for log in self.logs if log.last is tip} for tip in tips}
        return {
            tip.lineage
            for tip in tips
            for other in tips
            if other.generation > tip.generation and folders[tip.lineage] & folders[other.lineage]
        }

    def _healed_away(self, tips: list[Commit]) -> set[str]:
        """Finds the tips that a heal replaced with the state of another branch."""
        taken = {str(e.get("replaced")): self.commits.get(e["lineage"]) for e in self.named(events.REPLICA_HEALED)}
        return {tip.lineage for tip in tips if (other := taken.get(tip.lineage)) and not self.leads_to(other, tip)}

    def _left_behind(self, tips: list[Commit]) -> set[str]:
        """Finds the commits after which a process, or a later one of its replica, committed on another branch."""
        followed: set[str | None] = set()
        for log in self.logs:
            for earlier in self.predecessors(log) if log.last else ():
                if earlier.incarnation in followed:
                    break
                followed.add(earlier.incarnation)
        gone = {commit.lineage for log in self.logs for commit in log.left}
        return gone | {log.last.lineage for log in self.logs if log.last and log.incarnation in followed}

    def _rolled_back(self, tips: list[Commit]) -> set[str]:
        """Finds the tips at whose step a rollback began that led to another branch."""
        return {
            tip.lineage
            for rollback in self.moments(events.RUN_ROLLED_BACK)
            for tip in tips
            if rollback.event["step"] < tip.step == rollback.event["from_step"]
            and rollback.next_commit
            and (rollback.next_commit.generation > tip.generation or not self.has_several_folders)
            and not self.leads_to(rollback.next_commit, tip)
        }
