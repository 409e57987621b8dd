"""The speed of a save and a load on S3, against plain parallel transfers of as many bytes."""

import contextlib
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import s3fs
import torch

from benchmarks.figures import by_name, paired
from tests.alone import ALONE, storage_wait
from tests.s3 import S3
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.storage.manifest import Manifest
from titan_elastic.storage.transfer import PART_BYTES, PARTS_AT_ONCE
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.checkpoints.reader import Reader

REPEATS = 3
COMPARED = {
    "save_ratio": ("save", "upload"),
    "load_ratio": ("load", "download"),
    "staged_ratio": ("staged", "download"),
    "staged_kept_ratio": ("staged", "kept_download"),
}
LAYER = [(1024,), (1024,), *[(1024, 1024)] * 4, *[(4096, 1024)] * 3]
"""The tensors of a transformer's layer: 67 MB."""


def save(directory, tensors):
    directory.begin(1, "w", take_over=True)
    files, metadata = dcp.write(tensors, directory.store, "step-1", "w", ALONE)
    directory.publish(Manifest(writer="w", era=0, step=1, lineage="", ranks=1, files=files), metadata)


def load(directory, tensors, staged):
    reader = Reader(storage_wait(), directory.store, "step-1", directory.inspect(1).manifest)
    reader.read(reader.read_index(), tensors, staged=staged)


def download(fs, size, keep=False):
    """Drops each part as it comes, unless it is to keep all in memory."""
    kept = []

    def fetch(at):
        part = fs.cat_file("bucket/plain", start=at, end=at + PART_BYTES)
        if keep:
            kept.append(part)
        return len(part)

    with ThreadPoolExecutor(PARTS_AT_ONCE) as pool:
        assert sum(pool.map(fetch, range(0, size, PART_BYTES))) == size


def timed(call, *arguments, **named):
    began = time.monotonic()
    call(*arguments, **named)
    return time.monotonic() - began


def against_plain_transfers(scratch, layers=15):
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    tensors = {f"{layer}.{n}": torch.randn(shape) for layer in range(layers) for n, shape in enumerate(LAYER)}
    loaded = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    data = b"".join(tensor.numpy().tobytes() for tensor in tensors.values())
    with contextlib.closing(S3(scratch, volume_megabytes=1024)) as s3:
        s3.up()
        os.environ.update(s3.environ)
        fs, runs = s3fs.S3FileSystem(skip_instance_cache=True), []
        for repeat in range(REPEATS):
            directory = CheckpointDirectory(f"s3://bucket/run-{repeat}")
            directory.look()
            seconds = {
                "upload": timed(
                    fs.pipe_file, "bucket/plain", data, chunksize=PART_BYTES, max_concurrency=PARTS_AT_ONCE
                ),
                "save": timed(save, directory, tensors),
                "download": timed(download, fs, len(data)),
                "load": timed(load, directory, loaded, staged=False),
                "staged": timed(load, directory, loaded, staged=True),
                "kept_download": timed(download, fs, len(data), keep=True),
            }
            assert all(torch.equal(loaded[name], tensor) for name, tensor in tensors.items())
            runs.append({way: len(data) / taken for way, taken in seconds.items()})
    speeds = by_name(runs)
    ratios = {name: paired(speeds[ours], speeds[plain]) for name, (ours, plain) in COMPARED.items()}
    return {"size": len(data), **speeds, **ratios}
