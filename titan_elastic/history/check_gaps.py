"""Finds history that is missing: a process, a rank or the end of a file, of which something else gives proof."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.commits import Log, Tree
from titan_elastic.history.traces import Trace
from titan_elastic.history.verdict import Verdict

_STATES = (events.REPLICA_STARTED, *events.TAKE_STATE)


class _Gap(NamedTuple):
    replica: object
    proof: str


def check_gaps(tree: Tree, traces: Iterable[Trace], growing: Container[object], verdict: Verdict) -> None:
    """Records a doubt for each piece of history that is missing.

    `growing` are the replicas that wrote while their files were read, so that others may know more of them.
    """
    traces = list(traces)
    for replica in absent_replicas(tree):
        if replica not in growing and any(log.folder for log in tree.logs):
            verdict.doubted(0, f"replica {replica} was a member, and has no history here: name its run folder too")
    for gap in [*_absent_processes(tree, traces), *_absent_commits(tree)]:
        if gap.replica not in growing:
            verdict.doubted(0, f"{gap.proof}: history is missing")
    for proof in _beyond_the_history(tree, traces):
        verdict.doubted(0, f"{proof}: history is missing")


def absent_replicas(tree: Tree) -> list[int]:
    """Gives the replicas that others name as members, and of which there is no process at all."""
    subjects = (event.get("subject") for event in tree.others if "subject_incarnation" in event)
    named = {subject for subject in subjects if isinstance(subject, int)}
    named.update(*{id(commit.members): commit.members for commit in tree.commits.values()}.values())
    present = {log.started["replica"] for log in tree.logs if log.started}
    return sorted(named - present)


def _absent_processes(tree: Tree, traces: list[Trace]) -> Iterator[_Gap]:
    """Finds the ranks of members that have no history.

    Every rank writes `replica.started` before its replica meets another, so a member has a file for each.
    """
    members: dict[str, object] = {trace.incarnation: trace.replica for trace in traces if trace.incarnation}
    had_files = set(members)
    """The members from before the files were listed, for which a replica that writes on is no excuse."""
    ranks: dict[str, dict[int, Log]] = defaultdict(dict)
    for log in tree.logs:
        members |= {str(e["subject_incarnation"]): e.get("subject") for e in log.events if "subject_incarnation" in e}
        if started := log.started:
            ranks[started["incarnation"]][started["rank"]] = log
            if started.get("follows"):
                members[str(started["follows"])] = started["replica"]
                had_files.add(str(started["follows"]))
            if log.count:
                members[started["incarnation"]] = started["replica"]
        elif log.last:
            yield _Gap(None, f"a process that committed step {log.last.step} has no replica.started")
    for incarnation, named in members.items():
        if not (logs := ranks.get(incarnation)):
            replica = named if isinstance(named, int) and incarnation not in had_files else None
            yield _Gap(replica, f"process {incarnation} of replica {named} was a member, and has no file")
            continue
        furthest = max(logs.values(), key=lambda log: log.count)
        assert furthest.started
        replica, who = furthest.started["replica"], f"process {incarnation} of replica {furthest.started['replica']}"
        if (absent := min(set(range(len(logs) + 1)) - logs.keys())) < furthest.started["ranks"]:
            yield _Gap(None if incarnation in had_files else replica, f"{who} has no file of rank {absent}")
        for rank, log in logs.items():
            thinned = rank and furthest.started.get("rank_interval", 1) != 1
            if log.count < furthest.count - 1 and not thinned:  # A kill may come between the ranks' lines.
                yield _Gap(replica, f"rank {rank} of {who} has {log.count} commits, and another {furthest.count}")


def _absent_commits(tree: Tree) -> Iterator[_Gap]:
    """Finds the members whose history lacks commits that they took part in.

    A member may die before it records a commit, but it has recorded how it came to hold the parent.
    """
    taken: dict[str, int] = defaultdict(int)
    for log in tree.logs:
        for event in log.events:
            if event["event"] in _STATES and event.get("rank") == 0 and isinstance(event.get("replica"), int):
                taken[event["lineage"]] |= tree.bit(event["replica"])
    members: list[int] = []
    needed = found = 0
    for commit in tree.commits.values():
        if commit.members is not members:
            members, needed = commit.members, sum(map(tree.bit, set(commit.members)))
        parent = tree.commits.get(commit.parent)
        if lacking := needed & ~(found | (parent.writers if parent else 0) | taken.get(commit.parent, 0)):
            found |= lacking
            for replica in (replica for replica in members if tree.bit(replica) & lacking):
                proof = f"replica {replica} is a member of step {commit.step}, and has no line of the state before it"
                yield _Gap(replica, proof)


def _beyond_the_history(tree: Tree, traces: list[Trace]) -> Iterator[str]:
    if not traces:
        return
    furthest = max((log.furthest for log in tree.logs), default=0)
    states = {moment.event["lineage"] for moment in tree.moments(*_STATES)}
    exits = [(event.get("replica"), event["outcome"]) for event in tree.named(events.RUN_EXITED)]
    for trace in traces:
        if trace.incarnation:
            log = tree.leaders.get(trace.incarnation)
            reached = furthest if log and log.stands_by else log.furthest if log else 0
            if log and log.started and trace.step > reached + int(log.started.get("stride", 1)):
                yield f"{trace.where} shows step {trace.step}, and the file of that process ends at step {log.furthest}"
        elif trace.step > furthest:
            yield f"{trace.where} shows step {trace.step}, and the history ends at step {furthest}"
        elif trace.lineage and trace.lineage not in tree.commits and trace.lineage not in states:
            yield f"{trace.where} holds a state that no line names"
        elif trace.outcome and (trace.replica, trace.outcome) not in exits:
            yield f"{trace.where} says {trace.outcome}, and no run.exited of that replica does"
