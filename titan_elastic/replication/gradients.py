"""The token-weighted mean of the members' gradients."""

from collections.abc import Sequence

import torch

from titan_elastic.replication.peers import PeerFailure, Peers

_BUCKET_ELEMENTS = 16 << 20


class GradientMean:
    """Reduces a copy, so that after a failure the gradients are still there to be reduced again."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._buffer: torch.Tensor | None = None

    @torch.no_grad()
    def reduce(self, gradients: Sequence[torch.Tensor], weight: float) -> None:
        size = sum(gradient.numel() for gradient in gradients)
        if self._buffer is None or self._buffer.numel() != size:
            self._buffer = torch.empty(size, dtype=torch.float32, device=self._peers.device)
        for gradient, part in zip(gradients, self._parts(gradients), strict=True):
            if (gradient.dtype, gradient.device) == (part.dtype, part.device):
                torch.mul(gradient, weight, out=part)
            else:
                part.copy_(gradient).mul_(weight)
        try:
            # The deadline is for each bucket, so that it need not grow with the model.
            for bucket in self._buffer.split(_BUCKET_ELEMENTS):
                self._peers.add_up(bucket)
        except PeerFailure:
            self._buffer = None
            raise

    @torch.no_grad()
    def hand_back(self, gradients: Sequence[torch.Tensor]) -> None:
        for gradient, part in zip(gradients, self._parts(gradients), strict=True):
            gradient.copy_(part)

    def _parts(self, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        assert self._buffer is not None
        parts = self._buffer.split([gradient.numel() for gradient in gradients])
        return [part.view(gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]
