"""Checks a run's history against the guarantees."""

import contextlib
import gc
import re
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from titan_elastic.history.check_checkpoints import check_checkpoints
from titan_elastic.history.check_data import check_data
from titan_elastic.history.check_gaps import check_gaps
from titan_elastic.history.check_progress import check_progress
from titan_elastic.history.check_steps import Follower, check_steps
from titan_elastic.history.clocks import align_clocks
from titan_elastic.history.commits import Tree
from titan_elastic.history.events import CommitLine, Event
from titan_elastic.history.reader import read_compactly, segments, unreadable
from titan_elastic.history.traces import Trace, read_traces
from titan_elastic.history.verdict import Verdict


def check(
    processes: Iterable[Iterable[Event | CommitLine]],
    traces: Iterable[Trace] = (),
    *,
    growing: Container[object] = (),
    name: str = "the history",
) -> tuple[Tree, Verdict]:
    """Checks the lines of every process, each in the order of its writing. It reads no file, and changes no line.

    `traces` is what the run left elsewhere. `growing` holds the replicas that wrote while their lines were read, and
    is looked at only after the last line.
    """
    tree, verdict = Tree(), Verdict()
    for lines in processes:
        Follower(tree, verdict).follow(lines)
    align_clocks(tree)
    if not tree.commits:
        if not verdict.unread:
            verdict.doubted(0, f"{name} records no committed step")
        return tree, verdict
    surviving = tree.surviving()
    check_gaps(tree, traces, growing, verdict)
    check_steps(tree, verdict)
    check_progress(tree, surviving, verdict)
    check_data(tree, surviving, verdict)
    check_checkpoints(tree, verdict)
    return tree, verdict


def examine(run_dir: Path) -> tuple[Tree, Verdict]:
    """Checks the run in a folder, which may still be running."""
    growing: set[int] = set()
    tree, verdict = _examine(run_dir, growing)
    if growing and verdict.word != "valid":  # The line that explains a finding may have come after its file was read.
        del tree
        return _examine(run_dir, set())
    return tree, verdict


def _examine(run_dir: Path, growing: set[int]) -> tuple[Tree, Verdict]:
    traces = read_traces(run_dir)  # Before the history, so that a live run's history is the newer of the two.
    collecting = gc.isenabled()
    gc.disable()  # Millions of objects, and no garbage among them.
    try:
        return check(_processes(run_dir, growing), traces, growing=growing, name=str(run_dir / "history"))
    finally:
        if collecting:
            gc.enable()


def _processes(run_dir: Path, growing: set[int]) -> Iterator[Iterator[Event | CommitLine]]:
    """Gives each process's lines, and then adds to `growing` the replicas whose files changed meanwhile."""
    before = _sizes(run_dir)
    try:
        yield from map(read_compactly, segments(run_dir).values())
    except OSError as error:
        yield iter([unreadable(run_dir / "history", error)])
    changed = (re.match(r"replica-(\d+)-", name) for name, _ in _sizes(run_dir) - before)
    growing.update(int(match[1]) for match in changed if match)


def _sizes(run_dir: Path) -> set[tuple[str, int]]:
    sizes = set()
    with contextlib.suppress(OSError):
        for path in (run_dir / "history").glob("*.jsonl*"):
            with contextlib.suppress(OSError):
                sizes.add((path.name, path.stat().st_size))
    return sizes
