import statistics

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
