"""Guarantees 1 and 2, and the half of 3 that concerns one process: it follows each through its own file."""

from collections.abc import Iterable

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Tree
from titan_elastic.history.events import Event
from titan_elastic.history.reader import UNREADABLE
from titan_elastic.history.verdict import Verdict

_ALIKE = ("step", "parent", "members", "lr", "loss", "tokens", "total_tokens")


class _Process:
    def __init__(self) -> None:
        self.state: tuple[int, str] | None = None
        """The step and lineage that it holds, where its lines leave no gap."""
        self.thinned = False


def follow(lines: Iterable[Event], tree: Tree, verdict: Verdict) -> None:
    """Adds one process's events to the tree."""
    process = _Process()
    for event in lines:
        if event["event"] == UNREADABLE or event.get("lost_lines"):
            verdict.doubted(0, f"{event.get('where', 'a process could not write some lines')}: history is missing")
            process.state = None
        try:
            _follow(event, process, tree, verdict)
        except (KeyError, TypeError, ValueError) as error:
            verdict.doubted(0, f"a {event['event']} line at step {event.get('step')} is incomplete ({error!r})")
            process.state = None


def _follow(event: Event, process: _Process, tree: Tree, verdict: Verdict) -> None:
    name = event["event"]
    if name == events.STEP_COMMITTED:
        _add_commit(event, tree, verdict)
        if process.state and not process.thinned:
            _check_succession(event, process.state, verdict)
        process.state = (event["step"], event["lineage"])
        return
    if name == events.REPLICA_STARTED:
        if event["format"] > events.FORMAT_VERSION:
            verdict.doubted(0, f"the history has format {event['format']}, which is newer than this release")
        process.state = (0, event["lineage"])
        process.thinned = event["rank"] > 0 and event["rank_interval"] > 1
    elif name in (events.REPLICA_HEALED, events.CHECKPOINT_LOADED):
        process.state = (int(event["step"]), str(event["lineage"]))
    elif name == events.STEP_REJECTED and process.state and not process.thinned:
        if (event["step"] - 1, event["parent"]) != process.state:
            verdict.violated(2, f"{_who(event)} held step {process.state[0]}, and rejected step {event['step']}")
    elif name == events.DATA_SKIPPED:
        deal = event["deal"]
        tree.skipped |= {(int(deal["restarts"]), int(deal["order"]), int(s), int(i)) for s, i, *_ in event["reads"]}
    elif name in (events.CHECKPOINT_SAVED, events.RUN_ROLLED_BACK):
        event |= {
            key: int(event[key]) for key in ("step", "from_step") if key == "step" or name == events.RUN_ROLLED_BACK
        }
    tree.others.append(event)


def _who(event: Event) -> str:
    return f"replica {event['replica']} rank {event['rank']}"


def _check_succession(event: Event, held: tuple[int, str], verdict: Verdict) -> None:
    if event["step"] != held[0] + 1:
        how = f"{_who(event)} held step {held[0]} and committed step {event['step']}, with no heal or load between"
        verdict.violated(2 if event["parent"] == held[1] else 3, how)
    elif event["parent"] != held[1]:
        verdict.violated(1, f"{_who(event)} built step {event['step']} on a state that it never held")


def _add_commit(event: Event, tree: Tree, verdict: Verdict) -> None:
    mine = Commit.of(event)
    commit = tree.commits.setdefault(mine.lineage, mine)
    commit.time = min(commit.time, mine.time)
    for name in _ALIKE:
        if (ours := getattr(mine, name)) != (theirs := getattr(commit, name)):
            verdict.violated(1, f"step {commit.step}: {_who(event)} has {name} {ours}, and another member {theirs}")
    if event["replica"] not in commit.members:
        verdict.violated(1, f"step {commit.step}: {_who(event)} committed it, and is not among its members")
    if event["schedule"] != mine.step:
        verdict.violated(2, f"step {mine.step}: the schedule of {_who(event)} is at {event['schedule']}")
    if "digest" in event:
        commit.digests = commit.digests or {}
        commit.digests.setdefault(event["rank"], {})[event["replica"]] = event["digest"]
    for (stream, index, epoch, reader), content in zip(event["reads"], event["batches"], strict=True):
        read = (int(epoch), int(reader), str(content))
        if commit.reads.setdefault((int(event["deal"]["order"]), int(stream), int(index)), read) != read:
            verdict.violated(4, f"step {commit.step}: ranks disagree on batch {index} of stream {stream}")


def check_steps(tree: Tree, verdict: Verdict) -> None:
    compared = 0
    # A bit can flip in memory. The guarantee is then that the job notices, and does not go on from that state.
    noticed = {event.get("lineage") for event in tree.named(events.REPLICA_DIVERGED)}
    for commit in tree.commits.values():
        for rank, digests in (commit.digests or {}).items():
            if len(set(digests.values())) > 1 and commit.lineage not in noticed:
                verdict.violated(1, f"step {commit.step}: rank {rank} has different state in the members: {digests}")
        compared += any(len(digests) > 1 for digests in (commit.digests or {}).values())
        parent = tree.commits.get(commit.parent)
        if parent and commit.step != parent.step + 1:
            verdict.violated(2, f"step {commit.step} follows step {parent.step}")
        before = parent.total_tokens if parent else 0 if commit.step == 1 else None
        if before is not None and commit.total_tokens != before + commit.tokens:
            verdict.violated(
                2,
                f"step {commit.step} has {commit.tokens} tokens, and the count rose by {commit.total_tokens - before}",
            )
    rejections = tree.named(events.STEP_REJECTED)
    for event in rejections:
        parent = tree.commits.get(event.get("parent", ""))
        if parent and event.get("total_tokens") != parent.total_tokens:
            verdict.violated(2, f"the token count moved in rejected step {event.get('step')}")
    shared = sum(len(commit.members) > 1 for commit in tree.commits.values())
    if shared and not compared:
        verdict.doubted(1, "no two members recorded a digest of the same step; see fault_tolerance.digest_interval")
    verdict.evidence[1] = f"{len(tree.commits)} commits, digests compared at {compared}"
    if noticed:
        verdict.evidence[1] += f", {len(noticed)} divergences found and dealt with"
    verdict.evidence[2] = f"{sum(event.get('rank') == 0 for event in rejections)} rejections"
