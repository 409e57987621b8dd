"""Finds this machine's GPUs and cores without torch, and divides them among the replicas."""

import contextlib
import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from titan_elastic.config.errors import BadInput

ROOT = Path("/")
"""Where /dev and /sys are."""
_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_GRANTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_NONE = ("", "-1", "NoDevFiles")
"""Older releases of Slurm set the last in a job that has no GPU."""
_PCI_CLASSES = {"0x10de": ("0x0300", "0x0302"), "0x1002": ("0x0380", "0x1200")}
"""By vendor: NVIDIA's display and 3D controllers, and AMD's other display controllers and accelerators."""


def visible_gpus() -> list[str]:
    """Gives the GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    amd = _amd_gpus()
    for name in _masks(amd):
        if (mask := os.environ.get(name)) is not None:
            named = [gpu.strip() for gpu in mask.split(",") if gpu.strip() not in _NONE]
            # The other masks count within what ROCR_VISIBLE_DEVICES leaves.
            return [str(index) for index in range(len(named))] if name == _ROCR else named
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return [str(index) for index in range(sum(map(_is_usable, _nvidia_nodes())) or amd)]


def signs_of_a_gpu() -> str | None:
    """Names something that shows a GPU on this host, whether or not it has a driver that works."""
    if nodes := _nvidia_nodes():
        return str(nodes[0])
    if _amd_render_nodes():
        return str(ROOT / "dev" / "kfd")
    for device in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        if _is_for_compute(device):
            return f"PCI device {device.name}"
    return _grant()


def cpu_was_asked(*, scheduled: bool = False) -> bool:
    """Says whether the GPUs are hidden on purpose.

    Where a scheduler has granted GPUs, an empty mask is the site's mistake, so only -1 counts.
    """
    masks = [os.environ[name].strip() for name in _masks(len(_amd_render_nodes())) if name in os.environ]
    return "-1" in masks or ("" in masks and not (scheduled and _grant()))


def _masks(amd_gpus: int) -> tuple[str, ...]:
    """Gives the variables that hide GPUs, the one that prevails first."""
    return (_HIP, _CUDA, _ROCR) if amd_gpus else (_CUDA,)


def _grant() -> str | None:
    return next((f"{name}={os.environ[name]}" for name in _GRANTS if os.environ.get(name)), None)


def _nvidia_nodes() -> list[Path]:
    return sorted(ROOT.glob("dev/nvidia[0-9]*"))


def _amd_gpus() -> int:
    """Counts the AMD GPUs that this process may open."""
    return sum(map(_is_usable, _amd_render_nodes()))


def _amd_render_nodes() -> list[Path]:
    """Gives each AMD GPU's render node, which may be absent. Beside an NVIDIA GPU, one is taken for a display adapter.

    So is one that is no accelerator, such as a laptop's integrated graphics, unless torch was built for ROCm.
    """
    if _nvidia_nodes() or not (ROOT / "dev" / "kfd").exists():
        return []
    renders = []
    for path in ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        node = dict(line.partition(" ")[::2] for line in _read(path).splitlines())
        if node.get("simd_count", "0") != "0" and (_is_for_compute(_pci_device(node)) or _torch_is_for_rocm()):
            renders.append(ROOT / "dev" / "dri" / f"renderD{node.get('drm_render_minor')}")
    return renders


def _pci_device(node: dict[str, str]) -> Path:
    """Gives the device of a node of /dev/kfd. The location's other bits number the partitions of one device."""
    domain, location = int(node.get("domain", 0)), int(node.get("location_id", 0))
    return ROOT / "sys/bus/pci/devices" / f"{domain:04x}:{location >> 8 & 255:02x}:{location >> 3 & 31:02x}.0"


def _is_for_compute(device: Path) -> bool:
    return _read(device / "class").startswith(_PCI_CLASSES.get(_read(device / "vendor"), ()))


def _torch_is_for_rocm() -> bool:
    """Reads `torch.version.hip` from its file, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    text = _read(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    return bool(re.search(r"""^hip\b.*= *['"]\d""", text, re.MULTILINE))


def _is_usable(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Machine(NamedTuple):
    """The GPUs and cores that replicas of so many ranks share."""

    gpus: list[str]
    cores: int
    ranks: int

    @property
    def places(self) -> int | None:
        """Gives the number of replicas that fit. On the CPU, any number does."""
        return len(self.gpus) // self.ranks if self.gpus else None

    def require_room(self, replicas: int) -> None:
        if self.places is not None and self.places < replicas:
            raise BadInput(
                f"{replicas} replicas of {self.ranks} ranks need {replicas * self.ranks} GPUs, and this machine shows "
                f'{len(self.gpus)}. To train on the CPU, set CUDA_VISIBLE_DEVICES=""'
            )

    def part(self, place: int, replicas: int, threads: int | None = None) -> dict[str, str]:
        """Builds the environment that gives one of so many replicas its part. The user's number of threads wins."""
        threads = threads or max(self.cores // (replicas * self.ranks), 1)
        own = ",".join(self.gpus[place * self.ranks : (place + 1) * self.ranks])
        masks = [name for name in (_CUDA, _HIP) if self.gpus and name in _masks(_amd_gpus())]
        return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)} | dict.fromkeys(masks, own)
