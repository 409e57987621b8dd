"""Checks guarantees 5 and 6, and the part of 3 that concerns checkpoints.

A finding needs an order that no clock gave.
"""

import posixpath
from collections import defaultdict
from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.check_progress import origins
from titan_elastic.history.commits import Commit, Log, Moment, Tree
from titan_elastic.history.verdict import Verdict

_REMOVALS = (events.CHECKPOINT_DAMAGED, events.CHECKPOINT_SET_ASIDE, events.CHECKPOINT_DELETED)
_ON_PURPOSE = ("rewind", "corrupt")
"""The causes of the rollbacks that are meant to pass over newer checkpoints."""


def check_checkpoints(tree: Tree, verdict: Verdict) -> None:
    known, saves, loads = (
        _Checkpoints(tree),
        tree.named(events.CHECKPOINT_SAVED),
        tree.moments(events.CHECKPOINT_LOADED),
    )
    # A checkpoint that was copied into the folder is in no commit either. `check_progress` has its doubts about that.
    outside = {load.event["lineage"]: load.event["step"] for load in loads} | origins(tree)
    for event in saves:
        commit = tree.commits.get(lineage := str(event.get("lineage")))
        if (commit.step if commit else outside.get(lineage)) != event["step"]:
            verdict.lacks_a_line(6, f"{event.get('path')} holds a state that step {event['step']} did not commit")

    resumes = 0
    for load in loads:
        if load.event.get("rank") == 0 and not load.event.get("initial"):
            digests = known.digests_for(load)
            resumes += bool(digests)
            if digests and load.event.get("digest") not in digests:
                verdict.lacks_a_line(5, f"the state loaded from {_path(load)} is not the one that was saved")

    for deletion in known.deletions_with_no_own_spare():
        if known.was_the_last(deletion):
            verdict.lacks_a_line(6, f"{_path(deletion)} was deleted, and was the last good checkpoint")

    rollbacks = [each for each in tree.moments(events.RUN_ROLLED_BACK) if each.event.get("cause") not in _ON_PURPOSE]
    stride = max(commit.steps for commit in tree.commits.values()) if rollbacks else 1
    for rollback in rollbacks:
        if step := known.passed_over(rollback, stride):
            # Whether the job passed it over, or someone removed it, is not in the history.
            verdict.doubted(3, f"the run went back to step {rollback.event['step']}, though step {step} had been saved")
    verdict.evidence[5] = f"{resumes} resumes compared with what was saved"
    verdict.evidence[6] = f"{len(saves)} checkpoints"
    if len(directories := {event.get("directory") for event in saves} - {None}) > 1:
        states = {str(event.get("lineage")) for event in saves}
        verdict.evidence[6] = f"{len(states)} checkpoints, as {len(saves)} copies in {len(directories)} directories"


def _path(moment: Moment) -> str:
    return str(moment.event.get("path"))


class _Place(NamedTuple):
    """Where a checkpoint lies. One path may stand for a different directory on each host."""

    directory: str | None
    path: str


def _directories(tree: Tree) -> dict[Log, str | None]:
    """Gives each process's checkpoint directory, or None where nothing shows which it is.

    A process that names none has that of the others, if they all have one and the same, and one run folder.
    """
    named = {log: str(event["directory"]) for log in tree.logs for event in log.events if event.get("directory")}
    distinct = set(named.values())
    common = distinct.pop() if len(distinct) == 1 and not tree.has_several_folders else None
    return {log: named.get(log, common) for log in tree.logs}


def _full_paths(tree: Tree) -> dict[str, str]:
    """Maps the relative paths that release 1 recorded to the absolute paths that end with them, where just one does."""
    paths = {_path(each) for each in tree.moments(events.CHECKPOINT_SAVED, events.CHECKPOINT_LOADED, *_REMOVALS)}
    absolute: dict[str, list[str]] = defaultdict(list)
    for path in filter(posixpath.isabs, paths):
        absolute[posixpath.basename(path)].append(path)
    found = {}
    for path in (path for path in paths if not posixpath.isabs(path)):
        ending = posixpath.normpath(f"/{path}")  # Without any leading `..`.
        candidates = [each for each in absolute.get(posixpath.basename(path), ()) if each.endswith(ending)]
        if len(candidates) == 1:
            found[path] = candidates[0]
    return found


class _Checkpoints:
    """What is known of each checkpoint, and of the order in which it happened."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._directories = _directories(tree)
        self._full_paths = _full_paths(tree)
        self._saves: dict[_Place, list[Moment]] = defaultdict(list)
        self._removals: dict[_Place, list[Moment]] = defaultdict(list)
        for save in tree.moments(events.CHECKPOINT_SAVED):
            self._saves[self._place(save)].append(save)
        for removal in tree.moments(*_REMOVALS):
            self._removals[self._place(removal)].append(removal)
        self._resumable = [s for saves in self._saves.values() for s in saves if not s.event.get("model_only")]

    def digests_for(self, load: Moment) -> list[object]:
        """Gives the digests that a load may have. None are known where another save may have taken the place.

        A writer may die between finishing a checkpoint and saying so, and a new layout changes every digest.
        """
        saves = [
            save
            for save in self._saves[self._place(load)]
            if all(save.event.get(key) == load.event.get(key) for key in ("lineage", "layout"))
            and not save.event.get("model_only")
            and not self._precedes(load, save)
        ]
        digests = [save.event.get("digest") for save in saves]
        return digests if load.event.get("digest") in digests or any(self._stays(s, load) for s in saves) else []

    def deletions_with_no_own_spare(self) -> list[Moment]:
        """Gives the few deletions after which the process had no checkpoint left that it wrote itself."""
        own: dict[Log, set[str]] = defaultdict(set)
        found = []
        for moment in self._tree.moments(events.CHECKPOINT_SAVED, *_REMOVALS):
            name, paths = moment.event["event"], own[moment.log]
            paths.discard(_path(moment))
            if name == events.CHECKPOINT_SAVED and not moment.event.get("model_only"):
                paths.add(_path(moment))
            elif name == events.CHECKPOINT_DELETED and not paths:
                found.append(moment)
        return found

    def was_the_last(self, deletion: Moment) -> bool:
        saves = self._saves[self._place(deletion)]
        if deletion.event.get("reason") == "leftover":  # It may be what remained of a later save of that step.
            saves = [save for save in saves if self._precedes(save, deletion) and self._stays(save, deletion)]
        if all(self._precedes(deletion, save) for save in saves):
            return False
        loads = [each for each in self._tree.moments(events.CHECKPOINT_LOADED) if not each.event.get("initial")]
        # A process counts only on checkpoints up to the step that it holds.
        states = (events.CHECKPOINT_SAVED, *events.TAKE_STATE)
        held = [event["step"] for event in deletion.log.events[: deletion.line] if event["event"] in states]
        reached = max([*held, deletion.last_commit.step if deletion.last_commit else 0])
        return not any(
            self._place(spare) != self._place(deletion)
            # A history from before directories had names may hold the spare.
            and self._directories[spare.log] in (self._directories[deletion.log], None)
            and spare.event["step"] <= reached
            and not self._precedes(deletion, spare)
            and not self._went_between(spare, deletion)
            for spare in [*loads, *reversed(self._resumable)]
        )

    def passed_over(self, rollback: Moment, stride: int) -> int | None:
        """Gives the newest step that was surely there, and that the rollback gave up."""
        lowest, highest = rollback.event["step"] + stride, rollback.event["from_step"]
        saves = (save for save in self._resumable if lowest < save.event["step"] <= highest)
        saves = (save for save in saves if not self._is_condemned(save))
        saves = (save for save in saves if self._directories[save.log] == self._directories[rollback.log])
        there = (save for save in saves if self._precedes(save, rollback) and self._stays(save, rollback))
        return max((int(save.event["step"]) for save in there), default=None)

    def _is_condemned(self, save: Moment) -> bool:
        """Says whether a failed cross-check gave it up. A replica that missed the rollback records another."""
        rulings = (each for each in self._tree.named(events.CROSS_CHECK_FAILED) if each.get("back_to") is not None)
        spans = [(each["back_to"], each["step"] - 1) for each in rulings]
        rollbacks = [each for each in self._tree.named(events.RUN_ROLLED_BACK) if each.get("cause") == "corrupt"]
        spans += [(each["step"], each["from_step"]) for each in rollbacks]
        saved, *given_up = (self._tree.commits.get(str(each.get("lineage"))) for each in (save.event, *rollbacks))
        is_built_on_one = any(self._tree.leads_to(commit, saved) for commit in given_up)
        return is_built_on_one or any(kept < save.event["step"] <= last for kept, last in spans)

    def _place(self, moment: Moment) -> _Place:
        return _Place(self._directories[moment.log], self._full_paths.get(_path(moment), _path(moment)))

    def _went_between(self, first: Moment, second: Moment) -> bool:
        """Says whether the checkpoint of `first` was surely removed between the two."""
        removals = self._removals[self._place(first)]
        return any(self._precedes(first, removal) and self._precedes(removal, second) for removal in removals)

    def _stays(self, save: Moment, until: Moment) -> bool:
        """Says whether no removal can have come between the two."""
        removals = (removal for removal in self._removals[self._place(save)] if removal.event is not until.event)
        return all(self._precedes(removal, save) or self._precedes(until, removal) for removal in removals)

    def _precedes(self, first: Moment, second: Moment) -> bool:
        """Says whether `first` surely came before `second`. Of two events, often neither did."""
        if first.log is second.log:
            return first.line < second.line
        if second.next_commit and first.event.get("generation", 0) > second.next_commit.generation:
            return False  # The job was taken back later, by a process that had been frozen.
        earlier = list(self._tree.predecessors(second.log))
        if first.log in earlier:
            # A process that was only frozen can wake, heal, and go on beside its successor.
            return not self._tree.leads_to(second.next_commit, first.last_commit)
        known: list[Commit | None] = [second.last_commit, next((log.last for log in earlier if log.last), None)]
        return any(self._tree.leads_to(first.next_commit, commit) for commit in known)
