"""Finds the newest steps of a run that are in no checkpoint, and whether they are gone."""

from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.check_gaps import absent_replicas
from titan_elastic.history.commits import Log, Tree
from titan_elastic.history.goodput import logs_by_replica
from titan_elastic.history.verdict import Verdict
from titan_elastic.observe.processes import is_running
from titan_elastic.observe.status import Unsaved

_SEEN_BY_PEERS = (events.REPLICA_DROPPED, events.REPLICA_LEFT)
_SEEN_BY_SUPERVISOR = (events.RANK_FAILED, events.RANK_HUNG, events.RUN_EXITED)


class _Copy(NamedTuple):
    directory: str
    path: str


def find_unsaved(tree: Tree, verdict: Verdict) -> Unsaved | None:
    """Gives the steps after the newest checkpoint that no rollback has counted.

    A run that finished has none: if it saved nothing at its end, it was told not to.
    """
    if not (run := tree.surviving()):
        return None
    tip = run[-1]
    if any(e["outcome"] == "finished" and e.get("lineage") == tip.lineage for e in tree.named(events.RUN_EXITED)):
        return None
    saved = max(run[0].step - run[0].steps, _newest_saved(tree))
    first, last = saved + 1, tip.step
    for rollback in tree.moments(events.RUN_ROLLED_BACK):
        # A rollback after which nothing was committed leaves the steps that it gave up in the surviving run.
        if not rollback.next_commit and rollback.event["time"] > tip.time:
            if rollback.event["from_step"] >= last:
                last = min(last, rollback.event["step"])
            elif rollback.event["step"] < first:
                first = max(first, rollback.event["from_step"] + 1)
    if last < first:
        return None
    in_doubt = bool(verdict.unread or set(absent_replicas(tree)) & set(tip.members))
    return Unsaved(first, last, lost=not in_doubt and not _may_be_held(tree, saved))


def _newest_saved(tree: Tree) -> int:
    """Gives the last step of the surviving run that has a checkpoint which was neither deleted nor found damaged."""
    lineages: dict[_Copy, str] = {}
    gone: set[str] = set()
    for event in tree.others:
        copy = _Copy(str(event.get("directory")), str(event.get("path")))
        if event["event"] in (events.CHECKPOINT_SAVED, events.CHECKPOINT_LOADED):
            lineages[copy] = str(event.get("lineage"))
        elif event["event"] in (events.CHECKPOINT_DAMAGED, events.CHECKPOINT_DELETED) and copy in lineages:
            gone.add(lineages.pop(copy))
    # A writer may die between finishing a checkpoint and saying so.
    commits = map(tree.commits.get, {*lineages.values(), *(tree.stored - gone)})
    return max((commit.step for commit in commits if commit and commit.survives), default=0)


def _may_be_held(tree: Tree, saved: int) -> bool:
    """Says whether a process that holds a step after `saved` may be alive."""
    for logs in logs_by_replica(tree).values():
        for log in logs:
            assert log.started
            holds = log.furthest > saved or log.stands_by
            if holds and all(event["event"] != events.RUN_EXITED for event in log.events):
                running = is_running(log.started) if "host" in log.started and "pid" in log.started else None
                if running or (running is None and log is logs[-1] and not _was_seen_to_go(tree, log)):
                    return True
    return False


def _was_seen_to_go(tree: Tree, log: Log) -> bool:
    assert log.started
    since = log.times[-1] if log.times else log.started["time"]
    for event in (event for event in tree.others if event["time"] > since):
        if event["event"] in _SEEN_BY_PEERS and event["subject_incarnation"] == log.incarnation:
            return True
        # A process that was refused is a second one with the same id.
        own = event.get("replica") == log.started["replica"] and event.get("reason") != "refused"
        if event["event"] in _SEEN_BY_SUPERVISOR and own:
            return True
    return False
