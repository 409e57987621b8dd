"""Moves tensors between host memory and a device in pieces, through two pinned buffers.

While the device copies one buffer, the host fills or empties the other. Copies go to the thread's current stream.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from titan_elastic.runtime.devices import Event, host_buffer

PIECE_BYTES = 1 << 25


def byte_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Gives a tensor's bytes in order, in pieces of `PIECE_BYTES`: views if it is contiguous, and else copies."""
    tensor = tensor.detach()
    count, step = tensor.numel(), PIECE_BYTES // tensor.itemsize
    for start in range(0, count, step):
        yield _elements(tensor, start, min(step, count - start)).view(torch.uint8)


def _elements(tensor: torch.Tensor, start: int, count: int) -> torch.Tensor:
    if not tensor.is_contiguous():
        row = tensor.numel() // len(tensor)
        tensor, start = tensor[start // row : -(-(start + count) // row)].contiguous(), start % row
    # A view of one element may have any stride, and only a stride of 1 can be seen as bytes.
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + start)


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Gives the device of those tensors that are not in host memory, or else the CPU."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


@torch.no_grad()
def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies tensors into others of their shape and type. What goes to a device may still be under way afterwards."""
    buffers = PinnedBuffers(device_of(targets))
    for target, source in zip(targets, sources, strict=True):
        if source.is_cpu and not target.is_cpu and target.is_contiguous():
            for piece, place in zip(byte_pieces(source), byte_pieces(target), strict=True):
                with buffers.bound_for(place) as buffer:
                    buffer.copy_(piece)
        else:
            target.copy_(source)


class PinnedBuffers:
    """Two buffers that one thread uses in turn. Each is allocated at its first turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._used: list[tuple[torch.Tensor, Event]] = []
        """The buffers, the older first, each with the end of its last copy."""

    @contextlib.contextmanager
    def bound_for(self, target: torch.Tensor) -> Iterator[torch.Tensor]:
        """Gives a buffer to fill, and then starts copying it into `target`, a piece on the device."""
        buffer = self._take()
        yield buffer[: len(target)]
        target.copy_(buffer[: len(target)], non_blocking=True)
        self._used.append((buffer, Event(self._device)))

    def upload(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Starts copying a piece to the device. One that is pinned already must stay as it is until that is done."""
        if source.is_pinned():
            target.copy_(source, non_blocking=True)
            return
        with self.bound_for(target) as buffer:
            buffer.copy_(source)

    def download(self, source: torch.Tensor) -> tuple[torch.Tensor, Event]:
        """Starts copying a piece from the device. The copy is whole at the event, and lasts until the next but one."""
        buffer = self._take()
        buffer[: len(source)].copy_(source, non_blocking=True)
        self._used.append((buffer, copied := Event(self._device)))
        return buffer[: len(source)], copied

    def _take(self) -> torch.Tensor:
        if len(self._used) < 2:
            return host_buffer(PIECE_BYTES, torch.uint8, self._device)
        buffer, copied = self._used.pop(0)
        if not copied.has_passed():
            copied.synchronize()
        return buffer
