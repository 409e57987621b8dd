import math
import os
import statistics

from tests.harness import ROOT

REPEATS = int(os.environ.get("BENCH_REPEATS", 5))
DEMO_MODEL = {
    "model.flavor": "debugmodel",
    "training.seq_len": 128,
    "optimizer.lr": 8e-4,
    "fault_tolerance.digest_interval": 100,
}


def spread(values, unit="s"):
    """A None is a run that crashed, or never got there."""
    found = [value for value in values if value is not None]
    missing = f", none in {len(values) - len(found)} of {len(values)}" if len(found) < len(values) else ""
    if not found:
        return missing.removeprefix(", ")
    return f"{statistics.median(found):.3g} {unit} ({min(found):.3g} to {max(found):.3g}, n={len(found)}{missing})"


def paired(ours, peers):
    """Ratios within each repeat, since the machine's speed drifts."""
    return spread([None if None in pair else pair[0] / pair[1] for pair in zip(ours, peers, strict=True)], "x")


def with_interval(ratios):
    """The geometric mean of ratios that were each taken within a pair."""
    logs = [math.log(each) for each in ratios]
    mean, margin = statistics.fmean(logs), 1.96 * statistics.stdev(logs) / math.sqrt(len(logs))
    low, middle, high = (math.exp(mean + each) for each in (-margin, 0, margin))
    return f"{middle:.3f} (95% interval {low:.3f} to {high:.3f}, n={len(logs)})"


def ratio(ours, peers):
    return f"{statistics.median(ours) / statistics.median(peers):.2f}"


def new_figure(*shape, **options):
    import matplotlib.figure  # Not at the top: the benchmark of a device runs where little is installed.

    figure = matplotlib.figure.Figure(figsize=(9, 3.8), layout="constrained")
    return figure, figure.subplots(*(shape if len(shape) > 1 else (1, *shape)), **options)


def save_figure(figure, name):
    (ROOT / "outputs").mkdir(exist_ok=True)
    figure.savefig(ROOT / "outputs" / f"{name}.png", dpi=100)
    print(f"plot: outputs/{name}.png")
