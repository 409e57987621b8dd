"""The token-weighted mean of the members' gradients."""

from collections.abc import Iterator, Sequence

import torch

from titan_elastic.replication.peers import PeerFailure, Peers

BUCKET_ELEMENTS = 16 << 20


class GradientMean:
    """With `keep`, reduces a copy, so that after a failure the gradients are still there to be reduced again.

    Without, it needs memory for one bucket, and a failure spoils them.
    """

    def __init__(self, peers: Peers, *, keep: bool) -> None:
        self.keep = keep
        self._peers = peers
        self._buffer: torch.Tensor | None = None

    def reduce(self, gradients: Sequence[torch.Tensor], weight: float) -> None:
        if self.keep:
            self._reduce(gradients, weight)
            return
        for bucket in _buckets(gradients):
            self._reduce(bucket, weight)
            self._copy_back(bucket)

    def hand_back(self, gradients: Sequence[torch.Tensor]) -> None:
        if self.keep:
            self._copy_back(gradients)

    @torch.no_grad()
    def _reduce(self, gradients: Sequence[torch.Tensor], weight: float) -> None:
        size = sum(gradient.numel() for gradient in gradients)
        if self._buffer is None or self._buffer.numel() < size:
            self._buffer = torch.empty(size, dtype=torch.float32, device=self._peers.device)
        for gradient, part in zip(gradients, self._parts(gradients), strict=True):
            if (gradient.dtype, gradient.device) == (part.dtype, part.device):
                torch.mul(gradient, weight, out=part)
            else:
                part.copy_(gradient).mul_(weight)
        try:
            # The deadline is for each bucket, so that it need not grow with the model.
            for bucket in self._buffer[:size].split(BUCKET_ELEMENTS):
                self._peers.add_up(bucket)
        except PeerFailure:
            self._buffer = None
            raise

    @torch.no_grad()
    def _copy_back(self, gradients: Sequence[torch.Tensor]) -> None:
        for gradient, part in zip(gradients, self._parts(gradients), strict=True):
            gradient.copy_(part)

    def _parts(self, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        assert self._buffer is not None
        sizes = [gradient.numel() for gradient in gradients]
        parts = self._buffer[: sum(sizes)].split(sizes)
        return [part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]


def _buckets(gradients: Sequence[torch.Tensor]) -> Iterator[Sequence[torch.Tensor]]:
    start = size = 0
    for end, gradient in enumerate(gradients, 1):
        size += gradient.numel()
        if size >= BUCKET_ELEMENTS or end == len(gradients):
            yield gradients[start:end]
            start, size = end, 0
