"""What the history of a job means when its replicas have run folders of their own.

Whoever takes the job on after a loss knows of the lost steps only as far as its folder shows them.
"""

from collections.abc import Iterator, Sequence

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Log, Tree


def known_part(tree: Tree, branch: list[Commit], rivals: Sequence[Commit]) -> list[Commit]:
    """Gives the beginning of a lost branch that was surely known when the job went on without it.

    `rivals` are the surviving commits after the fork.
    """
    known = 0
    for commit in _beginnings(rivals):
        # Of several replicas that held the parent, any one may have made the audit.
        shown = (_shown(tree, log.folder, branch, commit) for log in _began(tree, commit))
        known = max(known, min(shown, default=0))
    return branch[:known]


def _beginnings(commits: Sequence[Commit]) -> Iterator[Commit]:
    """Gives the first commit, and the first of each later generation."""
    generation = None
    for commit in commits:
        if commit.generation != generation:
            generation = commit.generation
            yield commit


def _began(tree: Tree, commit: Commit) -> Iterator[Log]:
    """Gives the members of a commit that had its parent with no heal. One that healed may have come after the audit."""
    for log in tree.leaders.values():
        healed = any(heal["lineage"] == commit.parent for heal in _heals(log))
        if not healed and any(each is commit for each in log.commits):
            yield log


def _shown(tree: Tree, folder: str | None, branch: list[Commit], beginning: Commit) -> int:
    """Counts the commits of a branch that a folder showed before the job went on with `beginning`."""
    places = {commit.lineage: n for n, commit in enumerate(branch, 1) if commit.generation <= beginning.generation}
    logs = [log for log in tree.leaders.values() if log.folder == folder]
    forgotten: set[Log] = set()
    """The processes whose replica has since taken the job's state, which replaces what the folder shows of it."""
    for log in logs:
        for heal in _heals(log):
            if heal["step"] < beginning.step and heal["lineage"] not in places:
                if heal.get("replaced") in places:
                    forgotten.add(log)
                forgotten.update(tree.predecessors(log))
    shown = (places.get(commit.lineage, 0) for log in logs if log not in forgotten for commit in log.commits)
    return max(shown, default=0)


def _heals(log: Log) -> Iterator[events.Event]:
    return (event for event in log.events if event["event"] == events.REPLICA_HEALED)
