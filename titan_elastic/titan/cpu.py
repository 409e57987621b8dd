"""Lets TorchTitan, which has no CPU mode, find a device on a machine with no accelerator."""

import os
import platform
import sys
from types import SimpleNamespace

import psutil
import torch


def _has_accelerator() -> bool:
    # Asking through NVML leaves CUDA uninitialised, so that this process can still fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return torch.accelerator.is_available()


def _memory_stats(device: object = None) -> dict[str, int]:
    used = psutil.Process().memory_info().rss
    return {"active_bytes.all.peak": used, "reserved_bytes.all.peak": used, "num_alloc_retries": 0, "num_ooms": 0}


def install_if_needed() -> bool:
    if _has_accelerator():
        return False
    from torchtitan.tools import utils

    def nothing(*_: object) -> None:
        return None

    former = {name: getattr(utils, name) for name in ("device_type", "device_module", "get_local_device")}
    utils.device_type = "cpu"
    utils.get_local_device = lambda: torch.device("cpu")
    utils.device_module = SimpleNamespace(
        set_device=nothing,
        synchronize=nothing,
        empty_cache=nothing,
        reset_peak_memory_stats=nothing,
        memory_stats=_memory_stats,
        get_device_name=lambda device=None: platform.machine() or "cpu",
        get_device_properties=lambda device=None: SimpleNamespace(total_memory=psutil.virtual_memory().total),
        current_device=lambda: 0,
        device_count=lambda: 1,
    )
    # Under `torchtitan.train`, its modules have bound these names before any recipe runs.
    for module in [module for name, module in sys.modules.items() if name.startswith("torchtitan.")]:
        for name, value in former.items():
            if vars(module).get(name) is value:
                setattr(module, name, getattr(utils, name))
    return True
