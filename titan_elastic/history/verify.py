"""Checks a run's history against the guarantees."""

import contextlib
import gc
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path

from titan_elastic.history.check_checkpoints import check_checkpoints
from titan_elastic.history.check_commands import check_commands
from titan_elastic.history.check_data import check_data
from titan_elastic.history.check_gaps import check_gaps
from titan_elastic.history.check_progress import check_progress
from titan_elastic.history.check_steps import Follower, check_steps
from titan_elastic.history.clocks import align_clocks
from titan_elastic.history.commits import Tree
from titan_elastic.history.events import CommitLine, Event
from titan_elastic.history.reader import read_compactly, segments_of_all, unreadable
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
    traces = list(traces)
    tree.stored = {trace.lineage for trace in traces if trace.lineage}
    for trace in traces if not verdict.unread else ():
        if trace.unread:
            verdict.could_not_read(trace.where)
    if not tree.commits:
        if not verdict.unread:
            verdict.doubted(0, f"{name} records no committed step")
        return tree, verdict
    surviving = tree.surviving()
    check_gaps(tree, traces, growing, verdict)
    check_steps(tree, verdict)
    check_commands(tree, verdict)
    check_progress(tree, surviving, verdict)
    check_data(tree, surviving, verdict)
    check_checkpoints(tree, verdict)
    return tree, verdict


def examine(*run_dirs: Path) -> tuple[Tree, Verdict]:
    """Checks the run in a folder, or in several of one job. It may still be running."""
    growing: set[int] = set()
    tree, verdict = _examine(run_dirs, growing)
    if growing and verdict.word != "valid":  # The line that explains a finding may have come after its file was read.
        del tree
        return _examine(run_dirs, set())
    return tree, verdict


def _examine(run_dirs: Sequence[Path], growing: set[int]) -> tuple[Tree, Verdict]:
    # Before the history, so that a live run's history is the newer of the two.
    traces = [trace for run_dir in run_dirs for trace in read_traces(run_dir)]
    name = " with ".join(str(run_dir / "history") for run_dir in run_dirs)
    collecting = gc.isenabled()
    gc.disable()  # Millions of objects, and no garbage among them.
    try:
        return check(_processes(run_dirs, growing), traces, growing=growing, name=name)
    finally:
        if collecting:
            gc.enable()


def _processes(run_dirs: Sequence[Path], growing: set[int]) -> Iterator[Iterator[Event | CommitLine]]:
    """Gives each process's lines, and then adds to `growing` the replicas whose files changed meanwhile."""
    before = _sizes(run_dirs)
    processes, errors = segments_of_all(run_dirs)
    yield from (iter([unreadable(path, error)]) for path, error in errors.items())
    yield from map(read_compactly, processes.values())
    changed = (re.match(r"replica-(\d+)-", path.name) for path, _ in _sizes(run_dirs) - before)
    growing.update(int(match[1]) for match in changed if match)


def _sizes(run_dirs: Sequence[Path]) -> set[tuple[Path, int]]:
    sizes = set()
    for files in segments_of_all(run_dirs)[0].values():
        for path in files:
            with contextlib.suppress(OSError):  # A file that is compressed grows no more.
                sizes.add((path, path.stat().st_size))
    return sizes
