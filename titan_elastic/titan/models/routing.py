"""What forward passes leave behind for hooks on the optimizer, such as the counts behind a mixture's expert bias.

TorchTitan combines these inside a replica only, so each replica's bias would go its own way.
"""

from collections.abc import Sequence
from typing import Any

import torch

from titan_elastic.titan import upstream


class Routing:
    def __init__(self, model_parts: Sequence[torch.nn.Module]) -> None:
        modules = [module for part in model_parts for module in part.modules()]
        self._counts = upstream.routing_counts(modules)
        self._logits = upstream.largest_logits(modules)
        self._like = torch.empty(0, device=next(model_parts[0].parameters()).device)
        """Has the type and the device of the logits."""
        self._resets = upstream.auxiliary_loss_resets(modules)

    def reset(self) -> None:
        """Clears what the passes left, before each attempt at a step: one that did not commit must leave nothing."""
        for count in self._counts:
            count.zero_()
        for logits in self._logits:
            logits.clear()
        for reset in self._resets:
            reset()

    def tensors(self) -> list[torch.Tensor]:
        """Gives what the passes left, on the device, so that the caller can read it along with its other numbers."""
        self._like = next((logits[0].new_empty(0) for logits in self._logits if logits), self._like)
        largest = [torch.stack(logits).amax(0) if logits else torch.empty(0) for logits in self._logits]
        return [*(count.long() for count in self._counts), *largest]

    def note(self, values: Sequence[list[Any]]) -> Any:
        """Gives the note for the other members, from the values of `tensors`."""
        return [values[: len(self._counts)], values[len(self._counts) :]]

    @staticmethod
    def joined(notes: Sequence[Any]) -> Any:
        """Gives one note for those of several passes. Sums of integers, and maxima, are the same in any order."""
        counts, largest = (zip(*each, strict=True) for each in zip(*notes, strict=True))
        return [
            [torch.tensor(each).sum(0).tolist() for each in counts],
            [torch.tensor(each, dtype=torch.float64).amax(0).tolist() for each in largest],
        ]

    def combine(self, notes: Sequence[Any]) -> None:
        """Combines every member's notes, in one order, so that all get the same bits."""
        for count, each in zip(self._counts, zip(*(counts for counts, _ in notes), strict=True), strict=True):
            count.copy_(torch.tensor(each).sum(0), non_blocking=True)
        for logits, each in zip(self._logits, zip(*(largest for _, largest in notes), strict=True), strict=True):
            if all(each):  # A replica that follows the members has made no pass, apart from its warm-up.
                largest = torch.tensor(each, dtype=self._like.dtype).amax(0)
                logits[:] = [largest.to(self._like.device, non_blocking=True)]
