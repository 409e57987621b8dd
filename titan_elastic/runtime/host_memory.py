"""Tensors in host memory that stand for tensors on a device. With the CPU as the device, nothing is pinned or moved."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import torch

from titan_elastic.runtime.devices import Event, host_buffer

K = TypeVar("K")
Layout = tuple[Sequence[int], torch.dtype]
_ALIGNMENT = 512
_HUGE_PAGE_BYTES = 2 << 20


def host_tensors(layouts: Mapping[K, Layout], device: torch.device) -> dict[K, torch.Tensor]:
    """Allocates tensors, with no values yet, that `device` can copy to and from while the host goes on.

    torch rounds each pinned allocation up to a power of two, so the tensors are views of a few of such sizes.
    """
    sizes = {key: math.prod(shape) * dtype.itemsize for key, (shape, dtype) in layouts.items()}
    tensors = {}
    for capacity, starts in _pack({key: size for key, size in sizes.items() if size and device.type != "cpu"}):
        slab = host_buffer(capacity, torch.uint8, device)
        for key, start in starts.items():
            shape, dtype = layouts[key]
            tensors[key] = slab[start : start + sizes[key]].view(dtype).view(shape)
    return {
        key: tensors[key] if key in tensors else torch.empty(shape, dtype=dtype, device="cpu")
        for key, (shape, dtype) in layouts.items()
    }


def _pack(sizes: Mapping[K, int]) -> list[tuple[int, dict[K, int]]]:
    """Gives the size of each allocation, which is a power of two, and where its tensors start."""
    left = sorted(((-(-size // _ALIGNMENT) * _ALIGNMENT, key) for key, size in sizes.items()), key=lambda x: -x[0])
    slabs = []
    while left:
        total, largest = sum(size for size, _ in left), left[0][0]
        capacity = max(1 << (total.bit_length() - 1), 1 << (largest - 1).bit_length())
        starts, used = {}, 0
        for size, key in left:
            if used + size <= capacity:
                starts[key], used = used, used + size
        slabs.append((capacity, starts))
        left = [(size, key) for size, key in left if key not in starts]
    return slabs


def passing_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor into host memory that is not pinned, and that the system gets back when the copy is dropped.

    A large one is given huge pages, since page faults would take several times as long as the copying.
    """
    if tensor.nbytes < _HUGE_PAGE_BYTES:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    memory = mmap.mmap(-1, -(-tensor.nbytes // _HUGE_PAGE_BYTES) * _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, 0, tensor.nbytes // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES)
    return torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel()).view(tensor.shape).copy_(tensor)


def fetch(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Starts copying a tensor to `device`, on the current stream. Gives the tensor itself if it is there already."""
    return tensor.to(device, non_blocking=True)


def put(target: torch.Tensor, values: torch.Tensor) -> None:
    """Starts copying `values` into `target`, unless `fetch` had given `target` itself."""
    if values is not target:
        target.copy_(values, non_blocking=True)


@torch.no_grad()
def copy_and_wait(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], device: torch.device) -> None:
    """Copies the second tensor of each pair into the first, and waits for the device once."""
    for target, values in pairs:
        put(target, values)
    Event(device).synchronize()
