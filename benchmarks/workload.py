"""The model, the schedule and the text on which the methods are compared."""

import json
import sysconfig
from pathlib import Path

import numpy

from tests.harness import NO_CHECKPOINTS

STEPS = 1920
SEQUENCE_LENGTH = 128
SEQUENCES_A_STEP = 8
"""Of all replicas together."""
HELD_OUT_TOKENS = 1 << 18
_HELD_OUT_BATCH = 16


def write_corpus(folder):
    """Writes Python's standard library in shuffled paragraphs, as three texts that share no module.

    Settings are chosen on `tuning`, and judged on `reported`. Each has a tenth of the modules, and `training` the rest.
    """
    texts = {"training": [], "tuning": [], "reported": []}
    for number, module in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        paragraphs = [each for each in module.read_text(errors="replace").split("\n\n") if each.strip()]
        texts[{0: "reported", 5: "tuning"}.get(number % 10, "training")] += paragraphs
    for name, paragraphs in texts.items():
        numpy.random.default_rng(0).shuffle(paragraphs)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in paragraphs))


def training_settings(seed, replicas=2):
    """Gives the settings of a synchronous run, but for its paths. The seed decides the weights and the data's order."""
    return NO_CHECKPOINTS | {
        "model.flavor": "small",
        "training.steps": STEPS,
        "training.seq_len": SEQUENCE_LENGTH,
        "training.local_batch_size": SEQUENCES_A_STEP // replicas,
        "optimizer.lr": 3e-3,
        "lr_scheduler.warmup_steps": 60,
        "debug.seed": seed,
        "dataloader.seed": seed,
        "metrics.log_freq": 120,
        "fault_tolerance.group_size": replicas,
        # These four undo the harness's choices, which are made for tests.
        "fault_tolerance.digest_interval": 100,
        "fault_tolerance.heartbeat_timeout_ms": 5000,
        "resilience.check_for_spiky_loss": True,
        "resilience.check_for_large_grads": True,
    }


def text_paths(corpus, held_out):
    return {"training.dataset_path": corpus / "training.jsonl", "validation.dataset_path": corpus / f"{held_out}.jsonl"}


def validation_settings():
    """Gives the settings that validate on the first `HELD_OUT_TOKENS` of a text, but for its path."""
    return {
        "validation.enable": True,
        "validation.local_batch_size": _HELD_OUT_BATCH,
        "validation.steps": HELD_OUT_TOKENS // (_HELD_OUT_BATCH * SEQUENCE_LENGTH),
    }
