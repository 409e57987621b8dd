import statistics

import matplotlib.figure

from tests.harness import ROOT

DEMO_MODEL = {
    "model.flavor": "debugmodel",
    "training.seq_len": 128,
    "optimizer.lr": 8e-4,
    "fault_tolerance.digest_interval": 100,
}


def spread(seconds):
    return f"{statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f}, n={len(seconds)})"


def ratio(ours, peers):
    return f"{statistics.median(ours) / statistics.median(peers):.2f}"


def new_figure(*shape, **options):
    figure = matplotlib.figure.Figure(figsize=(9, 3.8), layout="constrained")
    return figure, figure.subplots(*(shape if len(shape) > 1 else (1, *shape)), **options)


def save_figure(figure, name):
    (ROOT / "outputs").mkdir(exist_ok=True)
    figure.savefig(ROOT / "outputs" / f"{name}.png", dpi=100)
    print(f"plot: outputs/{name}.png")
