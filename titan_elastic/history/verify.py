"""Checks a run's history against the guarantees."""

import gc
from pathlib import Path

from titan_elastic.history.check_data import check_data
from titan_elastic.history.check_progress import check_checkpoints, check_progress
from titan_elastic.history.check_steps import Follower, check_steps
from titan_elastic.history.clocks import align_clocks
from titan_elastic.history.commits import Tree
from titan_elastic.history.reader import read_compactly, segments
from titan_elastic.history.verdict import Verdict


def examine(run_dir: Path) -> tuple[Tree, Verdict]:
    collecting = gc.isenabled()
    gc.disable()  # Millions of objects, and no garbage among them.
    try:
        return _examine(run_dir)
    finally:
        if collecting:
            gc.enable()


def _examine(run_dir: Path) -> tuple[Tree, Verdict]:
    tree, verdict = Tree(), Verdict()
    for files in segments(run_dir).values():
        Follower(tree, verdict).follow(read_compactly(files))
    align_clocks(tree)
    if not tree.commits:
        verdict.doubted(0, f"{run_dir / 'history'} records no committed step")
        return tree, verdict
    surviving = tree.surviving()
    check_steps(tree, verdict)
    check_progress(tree, surviving, verdict)
    check_data(tree, surviving, verdict)
    check_checkpoints(tree, verdict)
    return tree, verdict
