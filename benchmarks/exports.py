"""The peak memory of an export, against the model's size and against converting the whole model at once."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch

from benchmarks.figures import named
from tests.harness import ROOT
from titan_elastic.cli import main
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.storage.manifest import Blueprint, Manifest
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.models import hf_config

LAYERS = (1, 20, 40, 80)
SHAPE = {
    "model_type": "llama",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "intermediate_size": 7168,
    "num_attention_heads": 8,
}


def outline(config):
    with torch.device("meta"):
        return config.build().state_dict()


def write_checkpoint(run, layers):
    """Writes random weights as a run would, and gives their size. Those of one shape are one tensor."""
    config = hf_config.model_config(SHAPE | {"num_hidden_layers": layers}, seq_len=64)
    shapes = {name: tensor.shape for name, tensor in outline(config).items()}
    random = {shape: torch.randn(shape) for shape in set(shapes.values())}
    weights = {name: random[shape] for name, shape in shapes.items()}
    directory = CheckpointDirectory(str(run / "checkpoint"))
    directory.begin(1, "w", take_over=False)
    files, metadata = dcp.write(weights, directory.store, "step-1", "w", SimpleNamespace(group=None, size=1))
    model = Blueprint(config=hf_config.describe(config), tokenizer="bytes", dtype="float32")
    directory.publish(Manifest(writer="w", era=0, step=1, lineage="", ranks=1, files=files, model=model), metadata)
    return sum(tensor.nbytes for tensor in weights.values())


def in_shards(run, out):
    assert main(["export", run, out]) == 0


def at_once(run, out):
    """With DCP and TorchTitan's adapter alone."""
    config = hf_config.model_config(
        CheckpointDirectory(f"{run}/checkpoint").inspect(1).manifest.model.config, seq_len=64
    )
    weights = {name: torch.empty_like(tensor, device="cpu") for name, tensor in outline(config).items()}
    torch.distributed.checkpoint.load(weights, checkpoint_id=f"{run}/checkpoint/step-1", no_dist=True)
    Path(out).mkdir()
    converted = config._owner.state_dict_adapter_cls(config, None).to_hf(weights)
    safetensors.torch.save_file(converted, f"{out}/model.safetensors")


def measure(way, run, out):
    """Gives the peak resident memory of a new process, and its seconds."""
    began = time.monotonic()
    command = [sys.executable, "-m", __name__, way.__name__, run, out]
    status = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    seconds = time.monotonic() - began
    shutil.rmtree(out)
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10, seconds


def memory_against_size(scratch):
    found = {}
    for layers in LAYERS:
        size = write_checkpoint(run := scratch / "run", layers)
        (ours, seconds), (peer, peer_seconds) = (measure(way, run, scratch / "out") for way in (in_shards, at_once))
        shutil.rmtree(run)
        found |= named(layers, {"model": size, "peak": ours, "of_model": ours / size, "of_at_once": ours / peer})
        found[f"{layers}.time_ratio"] = seconds / peer_seconds
    return found


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print(Path("/proc/self/status").read_text())
