"""The same model on the same tokens, by each method: held-out loss against tokens, and against bytes sent."""

import contextlib
import json
import sysconfig
import time
from pathlib import Path

import numpy
import psutil

from benchmarks.figures import new_figure, save_figure
from tests.harness import NO_CHECKPOINTS, Job, semi_sync

STEPS = 1920
STREAMING = {"should_quantize": True, "num_fragments": 2, "fragment_sync_delay": 1, "fragment_update_alpha": 0.5}
GENTLE = {"outer_lr": 1.0, "outer_momentum": 0.5}
METHODS = {
    "synchronous": {},
    "LocalSGD, 120 steps": semi_sync("local_sgd", sync_steps=120),
    "DiLoCo, 120 steps": semi_sync(sync_steps=120),
    "DiLoCo, 30 steps, 8 bits, momentum 0.5": semi_sync(sync_steps=30, should_quantize=True, **GENTLE),
    "Streaming DiLoCo, 30 steps, 8 bits": semi_sync(sync_steps=30, **STREAMING),
    "Streaming DiLoCo, 30 steps, 8 bits, momentum 0.5": semi_sync(sync_steps=30, **STREAMING, **GENTLE),
}


def write_corpus(folder):
    """Python's standard library, in paragraphs. Every tenth module is held out."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for name, chosen in (("train", [m for n, m in enumerate(modules) if n % 10]), ("held-out", modules[::10])):
        paragraphs = [p for module in chosen for p in module.read_text(errors="replace").split("\n\n") if p.strip()]
        numpy.random.default_rng(0).shuffle(paragraphs)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": p}) + "\n" for p in paragraphs))


def loopback_bytes():
    """The kernel's count, so with every header, heartbeat and quorum."""
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def train(scratch, name, more):
    settings = {
        "model.flavor": "small",
        "training.dataset_path": scratch / "train.jsonl",
        "training.steps": STEPS,
        "training.seq_len": 128,
        "training.local_batch_size": 4,
        "optimizer.lr": 3e-3,
        "lr_scheduler.warmup_steps": 60,
        "metrics.log_freq": 120,
        "validation.enable": True,
        "validation.dataset_path": scratch / "held-out.jsonl",
        "validation.freq": 240,
        "validation.steps": 60,
        "fault_tolerance.digest_interval": 240,
        "fault_tolerance.heartbeat_timeout_ms": 5000,
    }
    with contextlib.closing(Job(scratch / name, size=2, settings=settings | NO_CHECKPOINTS | more)) as job:
        before, samples, replicas = loopback_bytes(), [], job.start_all()
        while any(replica.alive for replica in replicas):
            time.sleep(0.05)
            samples.append((time.time(), loopback_bytes() - before))
        job.assert_valid()
        tokens, points = {c.step: c.total_tokens for c in job.surviving()}, job.events("validation.finished", replica=0)
        return [
            (tokens[e["step"]], numpy.interp(e["time"], *zip(*samples, strict=True)), e["loss"]) for e in points[1:]
        ]


def loss_against_bytes(scratch):
    write_corpus(scratch)
    figure, (by_tokens, by_bytes) = new_figure(2, sharey=True)
    for number, (name, more) in enumerate(METHODS.items()):
        tokens, sent, losses = zip(*train(scratch, f"run-{number}", more), strict=True)
        if not more:
            full_bytes, full_loss = sent[-1], losses[-1]
        figures = f"loss {losses[-1]:.4f} ({losses[-1] / full_loss - 1:+.1%}), {sent[-1] / 1e6:.1f} MB"
        print(f"{name}: {tokens[-1]} tokens, {figures} (1/{full_bytes / sent[-1]:.0f})", flush=True)
        by_tokens.plot(numpy.array(tokens) / 1e6, losses, marker=".", label=name)
        by_bytes.semilogx(numpy.array(sent) / 1e6, losses, marker=".")
    by_tokens.set(xlabel="tokens (millions)", ylabel="held-out loss")
    by_bytes.set(xlabel="sent (MB)")
    by_tokens.legend(frameon=False, fontsize="small")
    save_figure(figure, "methods")
