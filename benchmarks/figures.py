"""What the benchmarks share: the number of repeats, the demo's model, ratios and plots."""

import os

from tests.harness import ROOT

REPEATS = int(os.environ.get("BENCH_REPEATS", 5))
DEMO_MODEL = {
    "model.flavor": "debugmodel",
    "training.seq_len": 128,
    "optimizer.lr": 8e-4,
    "fault_tolerance.digest_interval": 100,
}


def paired(ours, peers):
    """Gives the ratio within each repeat, since the machine's speed drifts. It is None if either run has no value."""
    return [None if None in pair else pair[0] / pair[1] for pair in zip(ours, peers, strict=True)]


def named(prefix, measurements):
    """Gives the measurements with `prefix` and a dot before each name."""
    return {f"{prefix}.{name}": value for name, value in measurements.items()}


def by_name(runs):
    """Turns a list of runs, each with a value by name, into a list of values for each name."""
    return {name: [run[name] for run in runs] for name in runs[0]}


def new_figure(*shape, **options):
    import matplotlib.figure  # Not at the top: the benchmark of a device runs where little is installed.

    figure = matplotlib.figure.Figure(figsize=(9, 3.8), layout="constrained")
    return figure, figure.subplots(*(shape if len(shape) > 1 else (1, *shape)), **options)


def save_figure(figure, name):
    figure.savefig(ROOT / "docs" / f"{name}.png", dpi=100)
