"""Guarantee 4, on the surviving run."""

import itertools
import math
from collections import defaultdict

from titan_elastic.history import events
from titan_elastic.history.commits import Commit, Tree
from titan_elastic.history.verdict import Verdict


def _reader_of(stream: int, index: int, streams: int, readers: int) -> int:
    """The rule in docs/data.md, stated again so that the checker does not depend on the code that it checks."""
    parts = readers // math.gcd(streams, readers)
    return (stream * parts + index % parts) * readers // (streams * parts)


def _passed_over(tree: Tree, surviving: list[Commit]) -> tuple[set[tuple[int, int, int, int]], int]:
    """The batches that guards left out, and how many more of them nobody recorded."""
    skipped, unrecorded, seen = set(tree.skipped), 0, {commit.lineage for commit in surviving}
    for event in tree.named(events.RUN_ROLLED_BACK):
        tip = tree.commits.get(event.get("lineage", "")) if event.get("cause") == "guard" else None
        for commit in itertools.takewhile(lambda commit: commit.lineage not in seen, tree.ancestry(tip)):
            seen.add(commit.lineage)
            skipped |= {(commit.deal[2], *key) for key in commit.reads}
            unrecorded += max(commit.microbatches - len(commit.reads), 0)
    return skipped, unrecorded


def check_data(tree: Tree, surviving: list[Commit], verdict: Verdict) -> None:
    started = tree.named(events.REPLICA_STARTED)
    if any(not event.get("group_size") for event in started):
        verdict.doubted(
            4, "the group size was not known, so each replica read all the data; set fault_tolerance.group_size"
        )
    if any(event.get("rank_interval", 1) > 1 and event.get("rank") for event in started):
        verdict.doubted(4, "history.rank_interval left out the batches of ranks above 0")

    used: dict[tuple[int, int, int], dict[int, int]] = defaultdict(dict)
    contents: dict[tuple[int, int, int, str], int] = {}
    checked: dict[tuple[object, ...], int] = defaultdict(int)
    # A member can die between adding its gradients and writing its line. Only such batches may be missing.
    skipped, unrecorded = _passed_over(tree, surviving)
    total = 0
    from_start = bool(surviving) and surviving[0].step == 1
    for commit in surviving:
        streams, readers, restarts = commit.deal
        unrecorded += max(commit.microbatches - len(commit.reads), 0)
        total += len(commit.reads)
        for (order, stream, index), (epoch, reader, content) in sorted(commit.reads.items()):
            steps = used[restarts, order, stream]
            if index in steps:
                verdict.violated(4, f"batch {index} of stream {stream} is in steps {steps[index]} and {commit.step}")
            elif (earlier := contents.get((restarts, order, epoch, content))) is not None:
                verdict.violated(4, f"steps {earlier} and {commit.step} hold the same batch, {content}, in one epoch")
            steps[index] = contents[restarts, order, epoch, content] = commit.step
            lane = (restarts, order, stream, readers, reader)
            for before in range(checked[lane], index) if from_start else ():
                owed = _reader_of(stream, before, streams, readers) == reader
                if owed and before not in steps and (restarts, order, stream, before) not in skipped:
                    steps[before] = commit.step
                    if (unrecorded := unrecorded - 1) < 0:
                        verdict.violated(4, f"step {commit.step} skips batch {before} of stream {stream}")
                        unrecorded = 0
            checked[lane] = max(checked[lane], index + 1)
    verdict.evidence[4] = f"{total} batches" + (f", {len(skipped)} skipped on purpose" if skipped else "")
