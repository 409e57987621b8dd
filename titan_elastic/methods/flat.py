"""The values of one sync, as one flat run of float32 in host memory, and the arithmetic that all devices do alike."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from titan_elastic.runtime.devices import host_buffer

BUCKET_ELEMENTS = 16 << 20
"""What one collective carries. The order of the sums depends on it, so it is the same on every device."""
_GAP = "the gap after "


class Piece(NamedTuple):
    """The part of a tensor that lies in one block."""

    name: str
    in_tensor: slice
    """Its place in the flattened tensor."""
    in_block: slice

    @property
    def is_gap(self) -> bool:
        return self.name.startswith(_GAP)


class Flat:
    """For a GPU each bucket is a pinned *block* of its own, and the CPU has one block for all.

    Pinned blocks are all of one size, a power of two. So torch wastes nothing, and reuses them for any fragment.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.device = device
        """Where the arithmetic is done."""
        self.at_once = BUCKET_ELEMENTS
        """The most values that one collective is to carry."""
        step = max(size if device.type == "cpu" else min(size, BUCKET_ELEMENTS), 1)
        self.blocks = [host_buffer(step, torch.float32, device)[: size - start] for start in range(0, size, step)]

    def buckets(self) -> list[torch.Tensor]:
        return [bucket for block in self.blocks for bucket in block.split(BUCKET_ELEMENTS)]

    def cut(self, most: int) -> list[torch.Tensor]:
        """Gives the buckets, in parts of up to so many values."""
        return [part for bucket in self.buckets() for part in bucket.split(most)]

    def zero_(self) -> "Flat":
        for block in self.blocks:
            block.zero_()
        return self

    def pieces(self, sizes: Mapping[str, int]) -> Iterator[list[Piece]]:
        """Gives the pieces of each block, for tensors of these sizes that lie end to end."""
        return ([each for each in pieces if not each.is_gap] for pieces in _pieces(map(len, self.blocks), sizes))

    def parts(self, sizes: Mapping[str, int]) -> dict[tuple[str, int], torch.Tensor]:
        """Gives views of the values, by tensor and by their start in it. They are cut alike on every device."""
        buckets = self.buckets()
        found = zip(buckets, _pieces(map(len, buckets), sizes), strict=True)
        return {
            (each.name, each.in_tensor.start): bucket[each.in_block]
            for bucket, pieces in found
            for each in pieces
            if not each.is_gap
        }


def with_gaps(
    sizes: Mapping[str, int], kinds: Mapping[str, str], unit: int, room: Mapping[str, int] | None = None
) -> dict[str, int]:
    """Puts a gap between tensors of two kinds, so that each run of one kind begins at a multiple of `unit`.

    A tensor that is smaller than its `room` is followed by a gap too.
    """
    found: dict[str, int] = {}
    for _, run in itertools.groupby(sizes, kinds.get):
        if gap := -sum(found.values()) % unit:
            found[_GAP + next(reversed(found))] = gap
        for name in run:
            found[name] = sizes[name]
            if room and room[name] > sizes[name]:
                found[_GAP + name] = room[name] - sizes[name]
    return found


def pieces_of_buckets(sizes: Mapping[str, int]) -> list[list[Piece]]:
    """Gives the pieces of each bucket, for tensors of these sizes that lie end to end."""
    size = sum(sizes.values())
    return list(_pieces((min(size - start, BUCKET_ELEMENTS) for start in range(0, size, BUCKET_ELEMENTS)), sizes))


def _pieces(lengths: Iterable[int], sizes: Mapping[str, int]) -> Iterator[list[Piece]]:
    tensors, name, done, size = iter(sizes.items()), "", 0, 0
    for length in lengths:
        pieces, filled = [], 0
        while filled < length:
            if done == size:
                (name, size), done = next(tensors), 0
            count = min(size - done, length - filled)
            pieces.append(Piece(name, slice(done, done + count), slice(filled, filled + count)))
            done, filled = done + count, filled + count
        yield pieces


def divide_(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """Divides in place. Given a Python number, CUDA would multiply by its reciprocal, and get other bits."""
    return values.div_(torch.full((), divisor, dtype=values.dtype, device=values.device))
