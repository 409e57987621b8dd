"""Compares the surviving commits of two runs, and finds the first step at which they part.

Nothing that depends on who was a member is compared: not the members, the lineages, the owners or the times.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from titan_elastic.history import events
from titan_elastic.history.check_progress import origins
from titan_elastic.history.commits import READ, Commit, Tree
from titan_elastic.history.verdict import Verdict
from titan_elastic.history.verify import examine

_NOT_FINITE = "non-finite"
"""What a line has in place of the digest of a state that is not finite. Two such states need not be equal."""


@dataclass
class Parting:
    """The first step whose records differ between two runs."""

    step: int
    earliest: int
    """The first step at which they may have parted. It is before `step` where the steps between show nothing."""
    differences: dict[str, str]
    """How they differ, by what: data, tokens, total tokens, learning rate, loss, measures or digest."""
    members: tuple[list[int], list[int]]
    shares: tuple[tuple[int, ...], tuple[int, ...]]
    """How many shares each of the members computed. Only exact runs record that."""

    def lines(self) -> list[str]:
        when = f"at step {self.step}"
        if self.earliest < self.step:
            when = f"at one of steps {self.earliest} to {self.step}, and it first shows in step {self.step}"
        ours, theirs = (
            f"{members}" + (f" with shares {list(shares)}" if shares else "")
            for members, shares in zip(self.members, self.shares, strict=True)
        )
        return [
            f"The runs part {when}:",
            *(f"   {what}: {how}" for what, how in self.differences.items()),
            f"Members of step {self.step}: {ours} in this run, {theirs} in the other",
        ]


@dataclass
class Comparison:
    """What the histories of two runs say about whether the runs are the same."""

    parting: Parting | None = None
    equal_step: int | None = None
    """The last step, before any parting, after which digests show the same state."""
    equal_digest: str | None = None
    """The digest of that state, or its ranks' digests."""
    alike_step: int | None = None
    """The last step, before any parting, in which nothing that both runs recorded differs."""
    uncertain: list[str] = field(default_factory=list)
    """Why the commits that were compared may not be those that count. Then not even a parting is sure."""
    doubts: list[str] = field(default_factory=list)
    """Why runs that show no difference may still differ."""
    notes: list[str] = field(default_factory=list)

    @property
    def word(self) -> str:
        if self.parting and not self.uncertain:
            return "different"
        return "cannot tell" if self.uncertain or self.doubts else "same"

    @property
    def code(self) -> int:
        return {"same": 0, "different": 1, "cannot tell": 3}[self.word]

    def lines(self, most: int = 5) -> list[str]:
        lines = self.parting.lines() if self.parting else []
        if self.equal_step is not None:
            lines.append(f"Same to the bit through step {self.equal_step} (digest {self.equal_digest})")
        if self.alike_step != self.equal_step:
            lines.append(f"The records agree through step {self.alike_step}, where no digest shows equal state")
        elif self.parting and self.equal_step is None:
            lines.append("No step is known to be equal")
        lines += [f"Cannot tell: {why}" for why in [*self.uncertain[:most], *self.doubts]]
        return [*lines, *(f"Note: {note}" for note in self.notes), f"Comparison: {self.word}"]


def compare(first: tuple[Tree, Verdict], second: tuple[Tree, Verdict]) -> Comparison:
    """Compares two runs, each as `examine` or `check` gave it. Messages call them "this run" and "the other run"."""
    ours, theirs = _Run("this run", *first), _Run("the other run", *second)
    comparison = Comparison(uncertain=[*ours.gaps(), *theirs.gaps()])
    if not (ours.commits and theirs.commits):
        return comparison
    _follow(ours, theirs, comparison)
    if not comparison.parting:
        comparison.doubts = list(_doubts(ours, theirs, comparison))
    comparison.notes += [*ours.notes(), *theirs.notes()]
    return comparison


def compare_folders(run_dirs: Sequence[Path], other_dirs: Sequence[Path]) -> tuple[Verdict, Comparison]:
    """Checks the run in `run_dirs`, and compares it with the run in `other_dirs`. Each side is one job's folders."""
    tree, verdict = examine(*run_dirs)
    for run_dir, other_dir in itertools.product(run_dirs, other_dirs):
        with contextlib.suppress(OSError):  # The readers tell of an error of storage.
            if (run_dir / "history").samefile(other_dir / "history"):
                why = f"{other_dir} is on both sides. Name another run after --against"
                return verdict, Comparison(uncertain=[why])
    return verdict, compare((tree, verdict), examine(*other_dirs))


class _Run:
    """The commits that lead to a run's final state, and what is known of the state after each."""

    def __init__(self, name: str, tree: Tree, verdict: Verdict) -> None:
        self.name = name
        self.verdict = verdict
        self._tree = tree
        self.commits = _without_a_lost_end(tree)
        self._outvoted: dict[str, set[int]] = defaultdict(set)
        for event in tree.named(events.REPLICA_DIVERGED):
            if isinstance(subjects := event.get("subjects"), list):
                self._outvoted[str(event.get("lineage"))].update(each for each in subjects if isinstance(each, int))
        self._whole_digests: dict[str, set[str]] = defaultdict(set)
        for event in tree.named(events.STATE_COMPARED):
            self._whole_digests[str(event.get("lineage"))].add(event["digest"])
        self._layouts: dict[str | None, set[str]] = defaultdict(set)
        # A load has the layout of the digest's version at the save, which need not be that of the commits after it.
        for save in tree.moments(events.CHECKPOINT_SAVED):
            if layout := save.event.get("layout"):
                self._layouts[save.log.incarnation].add(str(layout))
        self._all_layouts = set().union(*self._layouts.values())

    def gaps(self) -> Iterator[str]:
        """Gives the checker's doubts about which commits there were, and which of them survived."""
        doubts = dict.fromkeys([*self.verdict.doubts.get(0, []), *self.verdict.doubts.get(3, [])])
        yield from (f"in {self.name}, {why}" for why in doubts)
        if not (self.commits or doubts):
            yield f"{self.name} gave up every step that it committed"

    def notes(self) -> Iterator[str]:
        if not all(commit.measures for commit in self.commits if commit.writers):
            yield f'{self.name} did not have fault_tolerance.global_batch = "exact" throughout, so faults can change it'
        if (first := self.commits[0]).step > first.steps:
            how = "begins with a checkpoint" if first.parent in origins(self._tree) else "has no history"
            yield f"{self.name} {how} up to step {first.step - first.steps}, so those steps are not compared"

    def digests(self, commit: Commit) -> dict[int, str]:
        """Gives each rank's digest of the state that the job went on from, where the history shows it."""
        outvoted = self._outvoted.get(commit.lineage, ())
        found = {}
        for rank, by_replica in sorted((commit.digests or {}).items()):
            if len(kept := {digest for replica, digest in by_replica.items() if replica not in outvoted}) == 1:
                found[rank] = kept.pop()
        return found

    def whole_digest(self, commit: Commit) -> str | None:
        """Gives the digest of all ranks together, which a run records where its data ends."""
        digests = self._whole_digests.get(commit.lineage, ())
        return next(iter(digests)) if len(digests) == 1 else None

    def layouts(self, commit: Commit) -> set[str]:
        """Gives the layouts that a commit's digests may have. Only the events of checkpoints name one."""
        return self._layouts.get(commit.source.incarnation) or self._all_layouts


def _without_a_lost_end(tree: Tree) -> list[Commit]:
    """Gives the surviving commits, less those that the job rolled back with no commit since.

    The tree has no other branch to prefer to them until a step is trained again.
    """
    if not (commits := tree.surviving()):
        return commits
    head = commits[-1]
    if any(commit.step == head.step and commit is not head for commit in tree.commits.values()):
        return commits
    finished = any(
        e["outcome"] == "finished" and e.get("lineage") == head.lineage for e in tree.named(events.RUN_EXITED)
    )
    kept = min(
        (
            rollback.event["step"]
            for rollback in tree.moments(events.RUN_ROLLED_BACK)
            if rollback.event["from_step"] == head.step
            and not rollback.next_commit
            and (rollback.event.get("cause") == "rewind" or not finished)
        ),
        default=head.step,
    )
    return [commit for commit in commits if commit.step <= kept]


def _common_steps(ours: _Run, theirs: _Run) -> Iterator[tuple[Commit, Commit]]:
    others = iter(theirs.commits)
    other = next(others, None)
    for own in ours.commits:
        while other and other.step < own.step:
            other = next(others, None)
        if other and other.step == own.step:
            yield own, other


def _follow(ours: _Run, theirs: _Run, comparison: Comparison) -> None:
    """Goes through the steps of both runs up to the first that differs, and records in `comparison` how far it got."""
    for own, other in _common_steps(ours, theirs):
        differences = dict(_differences(own, other))
        digests = _comparable_digests(ours, own, theirs, other)
        if digests and digests[0] != digests[1]:
            differences["digest"] = _against(*digests)
        if differences:
            earliest = own.step - own.steps + 1
            if list(differences) == ["digest"] or comparison.alike_step is None:
                earliest = (comparison.equal_step or 0) + 1
            members, shares = (own.members, other.members), (own.shares, other.shares)
            comparison.parting = Parting(own.step, earliest, differences, members, shares)
            layouts_are_known = ours.layouts(own) and theirs.layouts(other)
            if list(differences) == ["digest"] and comparison.equal_step is None and not layouts_are_known:
                comparison.notes.append("a run saved no checkpoint, so nothing shows that the layouts are the same")
            return
        comparison.alike_step = own.step
        if digests:
            comparison.equal_step, comparison.equal_digest = own.step, digests[0]


def _differences(own: Commit, other: Commit) -> Iterator[tuple[str, str]]:
    """Gives what differs in two commits of one step, apart from the digests. Causes come before their effects."""
    if own.steps != other.steps:  # Their figures cover different steps.
        yield "steps in the commit", _against(own.steps, other.steps)
        return
    if own.packed != other.packed:
        ours, theirs = _batches(own), _batches(other)
        if ours and theirs and ours != theirs:
            yield "data", f"{len(ours)} batches in this run, {len(theirs)} in the other, {len(ours & theirs)} in both"
    if own.tokens != other.tokens:
        yield "tokens", _against(own.tokens, other.tokens)
    elif own.total_tokens != other.total_tokens:
        yield "total tokens", _against(own.total_tokens, other.total_tokens)
    if own.lr != other.lr:
        yield "learning rate", _against(own.lr, other.lr)
    if own.loss != other.loss and str(own.loss) != str(other.loss):  # It may be NaN in both.
        yield "loss", _against(own.loss, other.loss)
    if own.measures and other.measures and own.measures != other.measures:
        yield "measures", _against(own.measures, other.measures)


def _against(own: object, other: object) -> str:
    return f"{own} in this run, {other} in the other"


def _batches(commit: Commit) -> set[bytes] | None:
    """Gives the hashes of a step's batches over all members and ranks, or None if the history lacks some."""
    reads = set(READ.iter_unpack(commit.packed))
    return {read[-1] for read in reads} if len(reads) >= commit.microbatches else None


def _ranks(commit: Commit) -> int:
    return int(commit.source.started["ranks"]) if commit.source.started else 0


def _unlike_layouts(ours: _Run, own: Commit, theirs: _Run, other: Commit) -> str | None:
    """Says why equal states may have different digests in these two commits, if they may."""
    if _ranks(own) != _ranks(other):
        return f"the ranks of a replica are {_against(_ranks(own), _ranks(other))}"
    if len(ours.layouts(own) | theirs.layouts(other)) > 1:
        return "the runs' checkpoints show different layouts (the parallelism, the dtype or the digest's version)"
    return None


def _comparable_digests(ours: _Run, own: Commit, theirs: _Run, other: Commit) -> tuple[str, str] | None:
    """Gives two digests that are equal just if the states after the commits are, or None where none show that.

    One rank can show that the states differ, and it takes all to show that they are equal.
    """
    pairs = []
    if own.digests and other.digests and _ranks(own) == _ranks(other):
        own_digests, other_digests = ours.digests(own), theirs.digests(other)
        ranks = [rank for rank in own_digests if rank in other_digests]
        unequal = [rank for rank in ranks if own_digests[rank] != other_digests[rank]]
        if unequal:
            which = f"rank {unequal[0]} has " if _ranks(own) > 1 else ""
            pairs.append((which + own_digests[unequal[0]], other_digests[unequal[0]]))
        elif ranks and len(ranks) == _ranks(own) and _NOT_FINITE not in own_digests.values():
            return (", ".join(own_digests.values()),) * 2
    if (own_whole := ours.whole_digest(own)) and (other_whole := theirs.whole_digest(other)):
        pairs.append((own_whole, other_whole))
    if not pairs or (pairs[0][0] != pairs[0][1] and _unlike_layouts(ours, own, theirs, other)):
        return None
    return pairs[0]


def _doubts(ours: _Run, theirs: _Run, comparison: Comparison) -> Iterator[str]:
    """Gives the reasons why two runs that show no difference are not known to be the same."""
    for run in (ours, theirs):
        if run.verdict.violations:
            yield f"{run.name} violates guarantee {min(run.verdict.violations)}, so its history cannot be relied on"
    own, other = ours.commits[-1], theirs.commits[-1]
    if own.step != other.step:
        yield f"the last step is {_against(own.step, other.step)}"
    elif comparison.equal_step != own.step:
        why = _unlike_layouts(ours, own, theirs, other) or "a run has no digest of it that is finite, for every rank"
        yield f"the states after the last step, {own.step}, cannot be compared: {why}"
