"""Finds out, and where it can sets, what the bits of this replica's gradients depend on."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from titan_elastic.config.exactness import is_exact, needs_same_bits
from titan_elastic.config.resolve import first_shares
from titan_elastic.config.schema import Settings
from titan_elastic.protocol.pins import Pins
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.titan import ON_CPU


def choose_threads(settings: Settings) -> None:
    """Has an exact run use one thread, unless the user names a number. torch's own choice follows the host's cores."""
    if is_exact(settings) and _uses_the_cpu(settings) and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(1)


def own_pins(settings: Settings, engine: Any, ranks: Ranks, seed: int) -> Pins | None:
    """Gives those of a job that would begin with this replica, if its settings need any. A collective of all ranks."""
    if not needs_same_bits(settings):
        return None
    device, uses_the_cpu = engine.device, _uses_the_cpu(settings)
    kinds = [*([] if device.type == "cpu" else [_gpu(device)]), *([_cpu()] if uses_the_cpu else [])]
    lacks = f", lacking {len(engine.missing_kernels)} of its attention kernels" if engine.missing_kernels else ""
    kind = " and ".join(dict.fromkeys(ranks.gather(f"{' with '.join(kinds)} under torch {torch.__version__}{lacks}")))
    on_a_host = int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))  # NCCL orders a replica's sums by its hosts.
    layout = f"{ranks.size} rank{'s' * (ranks.size > 1)}{f', {on_a_host} on a host,' * (on_a_host < ranks.size)}"
    shares, threads = first_shares(settings) * is_exact(settings), torch.get_num_threads() * uses_the_cpu
    pins = ranks.broadcast(Pins(shares, threads, seed, f"{layout} on {kind}"))
    if pins.threads:
        torch.set_num_threads(pins.threads)
    return pins


def _uses_the_cpu(settings: Settings) -> bool:
    return ON_CPU or settings.training.enable_cpu_offload


def _gpu(device: torch.device) -> str:
    """Libraries split their sums by the number of processors, which a part of a card has fewer of."""
    card = torch.get_device_module(device).get_device_properties(device)
    return f"{card.name} ({card.multi_processor_count} processors)"


def _cpu() -> str:
    """Libraries choose their kernels by the maker and the model, and torch by the instructions."""
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1].strip() if model else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
