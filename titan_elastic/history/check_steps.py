"""Checks guarantees 1 and 2, and the half of 3 that concerns one process, by following each through its own file."""

import struct
from collections.abc import Iterable
from typing import Any

import msgspec

from titan_elastic.history import events
from titan_elastic.history.clocks import NOISE_SECONDS
from titan_elastic.history.commits import READ, Commit, Log, Tree, pack_spans
from titan_elastic.history.events import CommitLine, Event, work_seconds
from titan_elastic.history.reader import UNREADABLE
from titan_elastic.history.verdict import Verdict

_ALIKE = ("step", "parent", "members", "lr", "loss", "tokens", "total_tokens")
_SKEW_SAMPLES = 25
_STATE: dict[str, type] = {"step": int, "lineage": str}
_ABSENCE: dict[str, type] = {"step": int, "subject": int, "subject_incarnation": str, "reason": str}
_FAILURE: dict[str, type] = {"replica": int, "reason": str}
_NEEDED: dict[str, dict[str, type]] = {
    events.REPLICA_STARTED: _STATE | {"replica": int, "rank": int, "incarnation": str},
    events.REPLICA_HEALED: _STATE,
    events.CHECKPOINT_LOADED: _STATE,
    events.SPARE_PROMOTED: _STATE,
    events.STATE_COMPARED: {"step": int, "group": str, "digest": str},
    events.CHECKPOINT_SAVED: {"step": int},
    events.RUN_ROLLED_BACK: {"step": int, "from_step": int},
    events.REPLICA_DROPPED: _ABSENCE,
    events.REPLICA_LEFT: _ABSENCE,
    events.RANK_FAILED: _FAILURE,
    events.RANK_HUNG: _FAILURE,
    events.FAULT_INJECTED: {"step": int, "kind": str, "fault": str},
    events.RUN_EXITED: {"step": int, "outcome": str, "message": str},
}
"""The fields on which readers of the tree rely."""


class Follower:
    """Adds one process's events to the tree."""

    def __init__(self, tree: Tree, verdict: Verdict) -> None:
        self._tree = tree
        self._verdict = verdict
        self._log = Log()
        self._state: tuple[int, str] | None = None
        """The step and lineage that the process holds, where its lines leave no gap."""
        self._thinned = False
        self._stride = 1
        self._shared: dict[Any, Any] = {}
        self._members: list[int] = []
        tree.logs.append(self._log)

    def follow(self, lines: Iterable[Event | CommitLine]) -> None:
        for line in lines:
            try:
                if isinstance(line, CommitLine):
                    self._commit(line)
                elif line["event"] == events.STEP_COMMITTED:
                    self._commit(msgspec.convert(line, CommitLine))
                else:
                    self._other(dict(line))  # A copy, since its fields are converted and its time is moved.
            except (KeyError, TypeError, ValueError, struct.error) as error:
                name, step = (
                    (line.event, line.step) if isinstance(line, CommitLine) else (line["event"], line.get("step"))
                )
                self._gap(f"a {name} line at step {step} is incomplete ({error!r})")

    def _gap(self, why: str = "a process could not write some lines: history is missing") -> None:
        self._verdict.doubted(0, why)
        self._state = None

    def _other(self, event: Event) -> None:
        name = event["event"]
        if name == UNREADABLE and event.get("storage"):
            self._verdict.could_not_read(event["where"])
            self._state = None
            return
        if name == UNREADABLE:
            self._gap(f"{event['where']}: history is missing")
            return
        if event.get("lost_lines"):
            self._gap()
        for key, kind in _NEEDED.get(name, {}).items():
            event[key] = kind(event[key])
        if name == events.REPLICA_STARTED:
            if event["format"] > events.FORMAT_VERSION:
                self._verdict.doubted(0, f"the history has format {event['format']}, which is newer than this release")
            event["ranks"] = int(event.get("ranks", 1))
            event |= {key: int(event[key]) for key in ("group_size", "max_replica_size") if event.get(key)}
            self._state, self._log.started = (0, event["lineage"]), event
            self._stride = int(event.get("stride", 1))
            self._thinned = event["rank"] > 0 and event["rank_interval"] > 1
        elif name == events.SPARE_READY:
            self._log.stands_by = True
        elif name in events.TAKE_STATE:
            self._state, self._log.stands_by = (event["step"], event["lineage"]), False
            self._log.furthest = max(self._log.furthest, event["step"])
        elif name == events.STEP_REJECTED and self._state and self._log.started and not self._thinned:
            if event["parent"] != self._state[1] or not 0 < event["step"] - self._state[0] <= self._stride:
                who = f"replica {event['replica']} rank {event['rank']}"
                self._verdict.violated(2, f"{who} held step {self._state[0]}, and rejected step {event['step']}")
        elif name == events.DATA_SKIPPED:
            restarts, order = int(event["deal"]["restarts"]), int(event["deal"]["order"])
            self._tree.skipped |= {(restarts, order, int(stream), int(index)) for stream, index, *_ in event["reads"]}
            pack_spans(restarts, order, event.get("spans", ()))  # A line whose spans are damaged is left out.
        elif name in (events.DATA_READ, events.DATA_CHANGED) and event.get("left") is not None:
            msgspec.convert(event, events.Remainder)
        self._log.events.append(event)
        self._log.places.append(self._log.count)

    def _commit(self, line: CommitLine) -> None:
        if line.lost_lines:
            self._gap()
        log, held, order, packed = self._log, self._state, line.deal.order, b""
        for read, content in zip(line.reads, line.batches, strict=True):
            packed += READ.pack(order, *read, content.encode())
        spans = pack_spans(line.deal.restarts, order, line.spans)
        commit = self._tree.commits.get(line.lineage)
        if commit is None:
            commit = self._tree.commits[line.lineage] = self._new_commit(line, packed)
        else:
            self._compare(line, commit)
            if packed not in commit.packed:
                commit.packed += packed
        if line.spares and line.spares != commit.spares:
            spares = tuple(sorted({*commit.spares, *line.spares}))
            commit.spares = self._shared.setdefault(spares, spares)
        if spans not in commit.spans:
            commit.spans += spans
        if line.replica not in commit.members:
            self._verdict.violated(1, f"step {commit.step}: {_who(line)} committed it, and is not among its members")
        if line.schedule != line.step:
            self._verdict.violated(2, f"step {line.step}: the schedule of {_who(line)} is at {line.schedule}")
        if line.digest is not None:
            commit.digests = commit.digests or {}
            commit.digests.setdefault(line.rank, {})[line.replica] = line.digest
        if held and held != (line.step - line.steps, line.parent) and not self._thinned:
            self._broken_succession(line, held)
        self._state = (line.step, commit.lineage)
        if line.generation > commit.generation:
            commit.generation = line.generation
        if log.last and log.last.lineage != line.parent and not self._thinned:
            log.left.append(log.last)
        if line.step > log.furthest:
            log.furthest = line.step
        log.last, log.count = commit, log.count + 1
        if not line.rank:
            writers = commit.writers | self._tree.bit(line.replica)
            commit.writers = self._shared.setdefault(writers, writers)
            commit.measures = commit.measures or line.measures
            log.commits.append(commit)
            log.last_line = line
            log.times.append(line.time)
            log.work.append(work_seconds(line.seconds, line.phases))

    def _new_commit(self, line: CommitLine, packed: bytes) -> Commit:
        held, share, deal = self._state, self._shared.setdefault, line.deal
        if line.members != self._members:
            self._members = line.members
        layout = (deal.streams, deal.readers, deal.restarts, deal.first)
        return Commit(
            line.lineage,
            held[1] if held and held[1] == line.parent else line.parent,
            line.step,
            line.steps,
            line.time,
            self._members,
            float(line.loss),
            share(line.tokens, line.tokens),
            line.total_tokens,
            line.lr,
            line.microbatches,
            share(layout, layout),
            self._log,
            packed,
            owners=share(line.owners, line.owners),
            shares=share(line.shares, line.shares),
        )

    def _compare(self, line: CommitLine, commit: Commit) -> None:
        ahead, samples = line.time - commit.time, self._log.ahead_of.setdefault(commit.source, [])
        if len(samples) < _SKEW_SAMPLES:
            samples.append(ahead)
        if -NOISE_SECONDS < ahead < 0:
            commit.time = line.time
        ours = (line.step, line.parent, line.members, line.lr, float(line.loss), line.tokens, line.total_tokens)
        theirs = (
            commit.step,
            commit.parent,
            commit.members,
            commit.lr,
            commit.loss,
            commit.tokens,
            commit.total_tokens,
        )
        for name, own, other in zip(_ALIKE, ours, theirs, strict=True) if ours != theirs else ():
            if str(own) != str(other):  # A loss may be NaN in both.
                self._verdict.violated(
                    1, f"step {commit.step}: {_who(line)} has {name} {own}, and another member {other}"
                )

    def _broken_succession(self, line: CommitLine, held: tuple[int, str]) -> None:
        if line.step != held[0] + line.steps:
            how = f"{_who(line)} held step {held[0]} and committed step {line.step}, with no heal or load between"
            self._verdict.violated(2 if line.parent == held[1] else 3, how)
        else:
            self._verdict.violated(1, f"{_who(line)} built step {line.step} on a state that it never held")


def _who(line: CommitLine) -> str:
    return f"replica {line.replica} rank {line.rank}"


def check_steps(tree: Tree, verdict: Verdict) -> None:
    compared = 0
    # A bit can flip in memory. The guarantee is then that the job notices, and does not go on from that state.
    noticed = {event.get("lineage") for event in tree.named(events.REPLICA_DIVERGED)}
    for commit in tree.commits.values():
        if commit.digests:
            for rank, digests in commit.digests.items():
                if len(set(digests.values())) > 1 and commit.lineage not in noticed:
                    verdict.lacks_a_line(
                        1, f"step {commit.step}: rank {rank} has different state in the members: {digests}"
                    )
            compared += any(len(digests) > 1 for digests in commit.digests.values())
        parent = tree.commits.get(commit.parent)
        if parent and commit.step != parent.step + commit.steps:
            verdict.violated(2, f"step {commit.step} follows step {parent.step}")
        before = parent.total_tokens if parent else 0 if commit.step == commit.steps else None
        if before is not None and commit.total_tokens != before + commit.tokens:
            verdict.violated(
                2,
                f"step {commit.step} has {commit.tokens} tokens, and the count rose by {commit.total_tokens - before}",
            )
    at_the_end: dict[str, list[str]] = {}
    for event in tree.named(events.STATE_COMPARED):
        at_the_end.setdefault(event["group"], []).append(event["digest"])
        if event["digest"] != at_the_end[event["group"]][0]:
            verdict.violated(1, f"step {event['step']}: the members ended with different state")
    compared += sum(len(digests) > 1 for digests in at_the_end.values())
    rejections = tree.named(events.STEP_REJECTED)
    for event in rejections:
        parent = tree.commits.get(event.get("parent", ""))
        if parent and event.get("total_tokens") != parent.total_tokens:
            verdict.violated(2, f"the token count moved in rejected step {event.get('step')}")
    shared = any(len(commit.members) > 1 for commit in tree.commits.values())
    if shared and not compared:
        verdict.doubted(1, "no two members recorded a digest of the same step; see fault_tolerance.digest_interval")
    verdict.evidence[1] = f"{len(tree.commits)} commits, digests compared at {compared}"
    if noticed:
        verdict.evidence[1] += f", {len(noticed)} divergences found and dealt with"
    verdict.evidence[2] = f"{sum(event.get('rank') == 0 for event in rejections)} rejections"
