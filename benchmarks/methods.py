"""The same model on the same tokens, by each method: held-out loss and bytes sent, against synchronous training.

`python -m benchmarks.methods sync_steps=8 optimizer.name=Muon group_size=4` tries one DiLoCo recipe on the tuning text.
A key without a section is in `fault_tolerance`.
"""

import functools
import importlib
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.counted_run import REPLICAS, counted_run
from benchmarks.figures import named, new_figure, paired, save_figure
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
    "sync": {},
    "often": OFTEN,
    "sparse": SPARSE,
    "streaming": STREAMING,
    "sync_muon": MUON,
    "sparse_muon": SPARSE | MUON,
    "sync_4": FOUR_REPLICAS,
    "sparse_4": SPARSE | FOUR_REPLICAS,
}
_PLOTTED = {"sync": "Synchronous", "often": "Sparse, 3 steps", "sparse": "Sparse", "streaming": "Streaming, 8 bits"}
"""The runs that differ from the first in their method alone, with their labels. More would hide each other."""
CANDIDATES = {
    "every_2": sparse(2, 1 / 16),
    "every_3": sparse(3, 1 / 8),
    "every_3_faster": OFTEN,
    "every_8": sparse(8, 1 / 16),
    "every_8_momentum": sparse(8, 1 / 16, outer_momentum=0.5),
    "every_8_diloco": sparse(8, 1 / 16, outer_lr=0.7, outer_momentum=0.9),
    "every_16": sparse(16, 1 / 8),
}


def synchronous_peer(method):
    """Gives the settings of the synchronous run that has this method's optimizer and replicas."""
    return {key: value for key, value in method.items() if key == REPLICAS or not key.startswith("fault_tolerance.")}


def _measurements(ends, peers):
    """Describes a method by the last point of each seed's run, and of the synchronous run of the same seed."""
    (tokens, sent, losses), (peer_tokens, peer_sent, peer_losses) = (zip(*each, strict=True) for each in (ends, peers))
    found = {"loss": losses, "sent": sent}
    if ends == peers:
        return found
    excess = [ratio - 1 for ratio in paired(losses, peer_losses)]
    return found | {"excess": excess, "share": paired(sent, peer_sent), "tokens": paired(tokens, peer_tokens)}


def _compare(scratch, methods, text, seeds, points=1):
    """Gives the methods' measurements, and each one's curve for the first seed."""
    write_corpus(scratch)

    @functools.cache
    def runs(items):
        return [counted_run(scratch, dict(items), text, seed, points if seed == seeds[0] else 1) for seed in seeds]

    found, curves = {}, {}
    for name, method in methods.items():
        print(name, flush=True)
        peers, own = (runs(frozenset(each.items())) for each in (synchronous_peer(method), method))
        found |= named(name, _measurements([run[-1] for run in own], [run[-1] for run in peers]))
        curves[name] = own[0]
    return found, curves


def _draw(curves):
    figure, (by_tokens, by_bytes) = new_figure(2, sharey=True)
    for name, label in _PLOTTED.items():
        losses = [point.loss for point in curves[name]]
        by_tokens.plot([point.tokens / 1e6 for point in curves[name]], losses, marker=".", label=label)
        by_bytes.semilogx([point.sent / 1e6 for point in curves[name]], losses, marker=".")
    by_tokens.set(xlabel="tokens (millions)", ylabel="held-out loss")
    by_bytes.set(xlabel="sent (MB)")
    by_tokens.legend(frameon=False, fontsize="small")
    save_figure(figure, "methods")


def loss_against_bytes(scratch):
    found, curves = _compare(scratch, METHODS, "reported", SEEDS, _POINTS_OF_A_CURVE)
    _draw(curves)
    return found


def on_the_tuning_text(scratch, candidates=CANDIDATES):
    return _compare(scratch, candidates, "tuning", [TUNING_SEED])[0]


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
        tried = on_the_tuning_text(Path(folder), {"recipe": semi_sync() | dict(map(_setting, sys.argv[1:]))})
    for name, (value,) in tried.items():
        print(f"{name}: {value:.5g}")
