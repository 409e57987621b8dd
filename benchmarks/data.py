"""Data through faults."""

import collections
import contextlib
import itertools
import json
import os
import signal
import statistics
import time

import zstandard

from benchmarks.figures import DEMO_MODEL, REPEATS, new_figure, paired, save_figure
from tests.corpora import texts
from tests.harness import FOREVER, Job
from titan_elastic.corpus.files import find_files
from titan_elastic.corpus.index import index_files


def rejoin_against_steps(scratch):
    """From the start of a rejoining replica's trainer to its first commit: the heal, the seek and one step."""
    seconds = {100: [], 1000: []}
    with contextlib.closing(Job(scratch / "run", size=2, settings={"training.steps": FOREVER})) as job:
        _, victim = job.start_all()
        for steps, found in seconds.items():
            job.wait_for("step.committed", step=steps, patience=900)
            for _ in range(7):
                victim.kill()
                victim = job.start(1)
                pid = victim.processes[0].pid
                found.append(
                    job.wait_for("step.committed", pid=pid)["time"] - job.wait_for("replica.started", pid=pid)["time"]
                )
    early, late = seconds.values()
    return {"after_100": early, "after_1000": late, "ratio": statistics.median(late) / statistics.median(early)}


def _write_corpora(scratch):
    lines = [json.dumps({"text": text}).encode() + b"\n" for text in texts(4000)]
    piece = b"".join(lines)
    files = {"small": "small.jsonl", "large": "1GB.jsonl", "zstd": "1GB.jsonl.zst", "files": "10000-files"}
    paths = {name: scratch / file for name, file in files.items()}
    paths["small"].write_bytes(piece)
    for name, content in (("large", piece), ("zstd", zstandard.compress(piece))):
        with paths[name].open("wb") as file:
            file.writelines(itertools.repeat(content, 10**9 // len(piece) + 1))
    paths["files"].mkdir()
    for number in range(10_000):
        (paths["files"] / f"{number:05}.jsonl").write_bytes(b"".join(lines[number % 3990 :][:10]))
    return paths


def _rejoins(job):
    """Seconds to the victim's next commit: after a kill of its trainer, and after a start with the imports done."""
    _, victim = job.start_all()
    pid = job.wait_for("step.committed", replica=1, patience=900)["pid"]

    def next_commit(began):
        event = job.wait_for("step.committed", replica=1, pid=lambda new: new != pid, time=lambda at: at > began)
        return event["pid"], event["time"] - began

    restarts, starts = [], []
    for _ in range(3):
        began = time.time()
        os.kill(pid, signal.SIGKILL)
        pid, seconds = next_commit(began)
        restarts.append(seconds)
        victim.kill()
        job.wait_for_members([0])
        began, victim = time.time(), job.start(1)
        pid, seconds = next_commit(began)
        starts.append(seconds)
    return {"restart": statistics.median(restarts), "start": statistics.median(starts)}


def rejoin_against_size(scratch):
    """A rejoin with 1 GB and with 10,000 files, against one with 1 MB. It includes finding and opening the data."""
    paths, found = _write_corpora(scratch), collections.defaultdict(list)
    for name, path in paths.items():
        began = time.time()
        index_files(find_files(str(path)), "text", scratch / f"index-{name}")
        found[f"{name}.index"].append(time.time() - began)
    for repeat, (name, path) in itertools.product(range(REPEATS), paths.items()):
        settings = {"training.steps": FOREVER, "training.dataset_path": path, "resilience.inprocess_restart": True}
        with contextlib.closing(Job(scratch / f"run-{name}-{repeat}", size=2, settings=settings)) as job:
            job.folder.mkdir()
            (job.folder / "data-index").symlink_to(scratch / f"index-{name}")
            for kind, seconds in _rejoins(job).items():
                found[f"{name}.{kind}"].append(seconds)
        print(f"repeat {repeat + 1} of {REPEATS}: {name}", flush=True)
    for name, kind in itertools.product(paths.keys() - {"small"}, ("restart", "start")):
        found[f"{name}.{kind}_ratio"] = paired(found[f"{name}.{kind}"], found[f"small.{kind}"])
    return dict(sorted(found.items()))


def fixed_batch_against_clean(scratch):
    settings = DEMO_MODEL | {"training.steps": 60, "fault_tolerance.global_batch": "fixed"}
    with contextlib.closing(Job(scratch / "clean", size=3, settings=settings)) as job:
        for replica in job.start_all():
            replica.finish(patience=900)
        clean = job.surviving()
    faults = ["kill:1@10", "kill:2@28", "kill:0@38"]
    with contextlib.closing(
        Job(scratch / "faulty", size=3, settings=settings, faults=faults, together={19: 3, 47: 2})
    ) as job:
        job.start_all()
        for step, victim in ((18, 1), (46, 0)):
            job.wait_for("step.committed", step=step, patience=900)
            last = job.start(victim)
        last.finish(patience=900)
        faulty = job.surviving()
    gaps = [abs(a.loss - b.loss) for a, b in zip(clean, faulty, strict=True)]
    same = sum(a.reads == b.reads for a, b in zip(clean, faulty, strict=True))
    _draw_losses(clean, faulty, max(gaps))
    return {"steps": len(clean), "same_batches": same, "loss_difference": max(gaps)}


def _draw_losses(clean, faulty, difference):
    figure, (losses, members) = new_figure(2, 1, sharex=True, height_ratios=(3, 1))
    steps = [commit.step for commit in clean]
    losses.plot(steps, [commit.loss for commit in clean], color="#9db7d5", linewidth=5, label="no faults")
    losses.plot(steps, [commit.loss for commit in faulty], color="#b3261e", linewidth=1.2, label="three kills")
    losses.set(ylabel="loss", title=f'global_batch = "fixed": the losses differ by at most {difference:.0e}')
    losses.legend(frameon=False)
    members.step(steps, [len(commit.members) for commit in faulty], where="mid", color="#b3261e")
    members.set(xlabel="step", ylabel="members", yticks=[1, 2, 3], ylim=(0.5, 3.5))
    save_figure(figure, "fixed-batch")
