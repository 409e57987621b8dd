"""Moves tensors between host memory and a device in pieces, through two pinned buffers.

While the device copies one buffer, the host fills or empties the other. Copies go to the thread's current stream.
"""

from collections.abc import Iterable, Iterator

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


class PinnedBuffers:
    """Two buffers that are used in turn, by one thread. Each is allocated at its first turn."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._used: list[tuple[torch.Tensor, Event]] = []
        """The buffers, the older first, each with the end of its last copy."""

    def filling(self, targets: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        """Gives a buffer for each piece on the device, and copies it there once the caller has filled it."""
        for target in targets:
            buffer = self._take()
            yield buffer[: len(target)]
            target.copy_(buffer[: len(target)], non_blocking=True)
            self._used.append((buffer, Event(self._device)))

    def upload(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Starts copying a piece to the device. One that is pinned already must stay as it is until that is done."""
        if source.is_pinned():
            target.copy_(source, non_blocking=True)
            return
        for buffer in self.filling([target]):
            buffer.copy_(source)

    def _take(self) -> torch.Tensor:
        if len(self._used) < 2:
            return host_buffer(PIECE_BYTES, torch.uint8, self._device)
        buffer, copied = self._used.pop(0)
        if not copied.has_passed():
            copied.synchronize()
        return buffer
