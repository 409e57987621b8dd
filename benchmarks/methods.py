"""The same model on the same tokens, by each method: held-out loss and bytes sent, against synchronous training.

`python -m benchmarks.methods sync_steps=8 optimizer.name=Muon group_size=4` tries one DiLoCo recipe on the tuning text.
A key without a section is in `fault_tolerance`.
"""

import functools
import importlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.counted_run import REPLICAS, counted_run
from benchmarks.figures import new_figure, save_figure
from benchmarks.workload import write_corpus
from tests.harness import semi_sync

SEEDS = (1, 2, 3)
TUNING_SEED = 0
_POINTS_OF_A_CURVE = 6


def sparse(sync_steps, density, **more):
    recipe = {"should_quantize": True, "sync_bits": 2}
    return semi_sync(sync_steps=sync_steps, sync_density=density, **recipe | more)


STREAMING = semi_sync(
    sync_steps=30,
    should_quantize=True,
    num_fragments=2,
    fragment_sync_delay=1,
    fragment_update_alpha=0.5,
    outer_lr=1.0,
    outer_momentum=0.5,
)
SPARSE = sparse(8, 1 / 16)
OFTEN = sparse(3, 1 / 8, outer_lr=1.4)
MUON = {"optimizer.name": "Muon"}
FOUR_REPLICAS = {REPLICAS: 4}

METHODS = {
    "Synchronous": {},
    "Sparse, 3 steps": OFTEN,
    "Sparse": SPARSE,
    "Streaming, 8 bits": STREAMING,
    "Synchronous, Muon": MUON,
    "Sparse, Muon": SPARSE | MUON,
    "Synchronous, 4 replicas": FOUR_REPLICAS,
    "Sparse, 4 replicas": SPARSE | FOUR_REPLICAS,
}
CANDIDATES = {
    "2 steps, 1/16": sparse(2, 1 / 16),
    "3 steps, 1/8": sparse(3, 1 / 8),
    "3 steps, 1/8, rate 1.4": OFTEN,
    "8 steps, 1/16": sparse(8, 1 / 16),
    "8 steps, 1/16, momentum 0.5": sparse(8, 1 / 16, outer_momentum=0.5),
    "8 steps, 1/16, rate 0.7, momentum 0.9": sparse(8, 1 / 16, outer_lr=0.7, outer_momentum=0.9),
    "16 steps, 1/8": sparse(16, 1 / 8),
}


def synchronous_peer(method):
    """Gives the settings of the synchronous run that has this method's optimizer and replicas."""
    return {key: value for key, value in method.items() if key == REPLICAS or not key.startswith("fault_tolerance.")}


def _mean_and_range(values, form):
    mean = form.format(statistics.fmean(values))
    return f"{mean} ({form.format(min(values))} to {form.format(max(values))})" if len(values) > 1 else mean


def _summary(ends, peers):
    """Describes a method by the last point of each seed's run, and of the synchronous run of the same seed."""
    loss = _mean_and_range([end.loss for end in ends], "{:.4f}")
    line = f"loss {loss}, {_mean_and_range([end.sent / 1e6 for end in ends], '{:.1f}')} MB"
    if ends == peers:
        return line
    pairs = list(zip(ends, peers, strict=True))
    excess = _mean_and_range([end.loss / peer.loss - 1 for end, peer in pairs], "{:+.2%}")
    share = _mean_and_range([peer.sent / end.sent for end, peer in pairs], "1/{:.0f}")
    tokens = _mean_and_range([end.tokens / peer.tokens for end, peer in pairs], "{:.1%}")
    return f"{line}\n  against synchronous: loss {excess}, bytes {share}, tokens {tokens}"


def _compare(scratch, methods, text, seeds, points=1):
    """Prints each method's summary, and gives its curve for the first seed."""
    write_corpus(scratch)

    @functools.cache
    def runs(items):
        return [counted_run(scratch, dict(items), text, seed, points if seed == seeds[0] else 1) for seed in seeds]

    curves = {}
    for name, method in methods.items():
        peers, own = (runs(frozenset(each.items())) for each in (synchronous_peer(method), method))
        print(f"{name}: {_summary([run[-1] for run in own], [run[-1] for run in peers])}", flush=True)
        curves[name] = own[0]
    return curves


def _draw(curves):
    """Draws the runs that differ from the first in their method alone, since more would hide each other."""
    figure, (by_tokens, by_bytes) = new_figure(2, sharey=True)
    for name, curve in curves.items():
        if not synchronous_peer(METHODS[name]):
            losses = [point.loss for point in curve]
            by_tokens.plot([point.tokens / 1e6 for point in curve], losses, marker=".", label=name)
            by_bytes.semilogx([point.sent / 1e6 for point in curve], losses, marker=".")
    by_tokens.set(xlabel="tokens (millions)", ylabel="held-out loss")
    by_bytes.set(xlabel="sent (MB)")
    by_tokens.legend(frameon=False, fontsize="small")
    save_figure(figure, "methods")


def loss_against_bytes(scratch):
    _draw(_compare(scratch, METHODS, "reported", SEEDS, _POINTS_OF_A_CURVE))


def on_the_tuning_text(scratch, candidates=CANDIDATES):
    _compare(scratch, candidates, "tuning", [TUNING_SEED])


def _setting(word):
    key, text = word.split("=", 1)
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    return (key if "." in key else f"fault_tolerance.{key}"), value


if __name__ == "__main__":
    importlib.import_module("tests.conftest")  # The same environment as the tests have.
    with tempfile.TemporaryDirectory() as folder:
        on_the_tuning_text(Path(folder), {" ".join(sys.argv[1:]): semi_sync() | dict(map(_setting, sys.argv[1:]))})
