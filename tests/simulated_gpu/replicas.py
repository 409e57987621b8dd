"""TorchTitan's whole trainer on the simulated device, in the replicas of tests/harness.py.

    job = new_job(size=2, hooks=[(on_simulated_gpu,)], settings={"fault_tolerance.process_group": "nccl"}).run()
    assert not faults_of(job) and not steps_of(job)[-1]["threads"]

The card is an A100 that compiles nothing. Among a replica's own ranks, gloo does the work of NCCL.
"""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.simulated_gpu.patches import simulated_gpu
from titan_elastic.config import environment

_BACKEND = "simulated_nccl"
_for_good = contextlib.ExitStack()


def faults_of(job):
    return _read(job.scratch / "gpu-faults")


def steps_of(job):
    """Gives each committed step's `Counts` as a dict, with its `replica`, `rank` and `step`."""
    return _read(job.scratch / "gpu-steps")


def on_simulated_gpu():
    """A hook for the harness. The simulation lasts as long as the process."""
    from titan_elastic.titan.trainer import ElasticTrainer

    gpu = _for_good.enter_context(simulated_gpu())
    gpu.thread.device = None
    gpu.on_fault = lambda fault: _append("gpu-faults", fault)
    _forget_the_cpu()
    _replace_kernels()
    _replace_own_nccl()

    def train_step(trainer, batches, real=ElasticTrainer.train_step):
        with gpu.counting() as counts:
            real(trainer, batches)
        who = {"replica": trainer._process.replica, "rank": dist.get_rank(), "step": trainer.state.progress.step}
        _append("gpu-steps", who | {field.name: getattr(counts, field.name) for field in dataclasses.fields(counts)})

    ElasticTrainer.train_step = train_step


def _append(name, record):
    with (Path(os.environ[environment.LAUNCH_FOLDER]) / name).open("ab", buffering=0) as file:
        file.write(json.dumps(record).encode() + b"\n")


def _read(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _forget_the_cpu():
    """The fork server imported TorchTitan and the product, which bound these names, when there was no GPU."""
    from torchtitan.tools import utils

    names = {
        "device_type": (utils.device_type, "cuda"),
        "device_module": (utils.device_module, torch.cuda),
        "get_local_device": (utils.get_local_device, lambda: torch.device("cuda", int(os.environ["LOCAL_RANK"]))),
        "ON_CPU": (True, False),
    }
    for module in [module for name, module in sys.modules.items() if name.startswith(("torchtitan", "titan_elastic"))]:
        for name, (was, now) in names.items():
            if vars(module).get(name) is was:
                setattr(module, name, now)


def _replace_kernels():
    import torch_remat._api
    from torchtitan.models.common.attention import attention

    def varlen_attn(query, key, value, starts, *_, scale=None, enable_gqa=False, **options):
        positions = torch.arange(len(query), device=query.device)
        documents = torch.searchsorted(starts, positions, right=True)
        visible = (documents[:, None] == documents) & (positions[:, None] >= positions)
        heads = (tensor.transpose(0, 1)[None].float() for tensor in (query, key, value))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=enable_gqa)
        return attended[0].transpose(0, 1).to(value.dtype)

    def addmm(start, left, right, dtype, **options):
        return torch.addmm(start, left.to(dtype), right.to(dtype), **options)

    def placeholder(metadata, message, *, requires_grad=False):  # The real one has a storage of CUDA's, with no memory.
        made = torch.empty_strided(metadata.shape, metadata.stride, dtype=metadata.dtype, device=metadata.device)
        return made.requires_grad_(requires_grad)

    attention.varlen_attn = varlen_attn
    torch_remat._api._make_placeholder_tensor = placeholder
    torch.compiler.set_stance("force_eager")
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", lambda left, right, dtype: left.to(dtype) @ right.to(dtype), "CPU")
    library.impl("addmm.dtype_out", addmm, "CPU")
    _for_good.callback(library._destroy)


def _replace_own_nccl():
    """Gives the replica's own groups a backend that is gloo, and takes no host tensors."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    def device_types(group, real=dist.ProcessGroup._device_types.fget):
        only_nccl = dist.distributed_c10d._world.pg_map.get(group, [None])[0] == _BACKEND
        return [torch.device("cuda")] if only_nccl else real(group)

    dist.Backend.register_backend(_BACKEND, dist.ProcessGroupGloo, devices=["cpu", "cuda"])
    dist.Backend.default_device_backend_map["cuda"] = _BACKEND
    dist.ProcessGroup._device_types = property(device_types)
    # Gloo has no PREMUL_SUM.
    FSDPParamGroup.force_sum_reduction_for_comms = property(lambda _: True, lambda _, value: None)
