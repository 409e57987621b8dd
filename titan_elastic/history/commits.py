"""A run's commits as a tree. A fork is a step that was done twice: after a rollback, or by replicas that were apart."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from titan_elastic.history import events
from titan_elastic.history.events import Event


@dataclass(slots=True)
class Commit:
    lineage: str
    parent: str
    step: int
    time: float
    members: list[int]
    loss: float
    tokens: int
    total_tokens: int
    lr: float
    microbatches: int
    deal: tuple[int, ...]
    """Streams, readers, and restarts of the data."""
    digests: dict[int, dict[int, str]] | None = None
    """By rank, then by replica."""
    reads: dict[tuple[int, int, int], tuple[int, int, str]] = field(default_factory=dict)
    """From (order, stream, index) to (epoch, reader, hash)."""

    @classmethod
    def of(cls, event: Event) -> "Commit":
        deal = event["deal"]
        return cls(
            lineage=str(event["lineage"]),
            parent=str(event["parent"]),
            step=int(event["step"]),
            time=event["time"],
            members=list(event["members"]),
            loss=float(event["loss"]),
            tokens=int(event["tokens"]),
            total_tokens=int(event["total_tokens"]),
            lr=float(event["lr"]),
            microbatches=int(event["microbatches"]),
            deal=(int(deal["streams"]), int(deal["readers"]), int(deal["restarts"])),
        )


class Tree:
    def __init__(self) -> None:
        self.commits: dict[str, Commit] = {}
        self.skipped: set[tuple[int, int, int, int]] = set()
        """Batches that a guard passed over, as (restarts, order, stream, index)."""
        self.others: list[Event] = []
        """Every event but the commits."""

    def named(self, name: str) -> list[Event]:
        return sorted((event for event in self.others if event["event"] == name), key=lambda event: event["time"])

    def children(self) -> dict[str, list[Commit]]:
        children = defaultdict(list)
        for commit in self.commits.values():
            children[commit.parent].append(commit)
        return children

    def ancestry(self, commit: Commit | None) -> Iterator[Commit]:
        """From `commit` back to the start, or to where the history is missing."""
        while commit:
            yield commit
            parent = self.commits.get(commit.parent)
            commit = parent if parent and parent.step < commit.step else None

    def tips(self) -> list[Commit]:
        parents = {commit.parent for commit in self.commits.values()}
        return [commit for commit in self.commits.values() if commit.lineage not in parents]

    def surviving(self) -> list[Commit]:
        """The run that counts, from its first step: the line that was last added to, unless that was given up."""
        tips = self.tips()
        replaced = {event.get("replaced") for event in self.named(events.REPLICA_HEALED)}
        ended = {e.get("lineage"): e["time"] for e in self.named(events.RUN_EXITED) if e.get("job_over")}
        kept = [tip for tip in tips if tip.lineage not in replaced] or tips
        head = max(kept, key=lambda tip: (ended.get(tip.lineage, tip.time), tip.step), default=None)
        return list(self.ancestry(head))[::-1]
