"""Takes the members' optimizer steps with TorchTitan's optimizers, on a replica that follows them."""

from collections import defaultdict
from typing import Any

import torch

from titan_elastic.runtime.reduction import Reduction
from titan_elastic.runtime.state import local_part
from titan_elastic.titan import upstream
from titan_elastic.titan.models.routing import Routing
from titan_elastic.titan.state import RANDOM, TrainingState


class Replayer:
    def __init__(self, state: TrainingState, routing: Routing, reduction: Reduction) -> None:
        self._state = state
        self._engine = state.engine
        self._routing = routing
        self._reduction = reduction
        self.routing_notes: list[Any] = []
        """Those of the members, in the last step that this replica took."""

    def parameters(self) -> dict[str, torch.Tensor]:
        named = (each for part in self._engine.model_parts for each in part.named_parameters())
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def pieces(self, tensors: dict[str, torch.Tensor]) -> dict[str, list[str]]:
        """Finds each tensor's parameter or buffer by its memory, since a state dict may name or split it otherwise."""
        optim, parts = self._engine.optim, self._engine.model_parts
        optimizers = [*optim.optimizers.optimizers, *(optim.ema.optimizers if optim.ema else ())]
        owners = {
            _memory_of(tensor): name
            for name, owner in (each for part in parts for each in (*part.named_parameters(), *part.named_buffers()))
            for tensor in (owner, *(kept for each in optimizers for kept in _tensors_in(each.state.get(owner, {}))))
        }
        pieces = defaultdict(list)
        for name, tensor in tensors.items():
            if not name.startswith(RANDOM):
                pieces[owners.get(_memory_of(tensor), name) if tensor.numel() else name].append(name)
        return pieces

    def note(self) -> Any:
        return self.routing_notes

    def replay(self, step: int, note: Any) -> None:
        self._state.set_step(step - 1)
        self._routing.reset()
        if note is None:
            upstream.clip_gradients(self._engine.optim)
            note = [each.extra["routing"] for each in self._reduction.contributions(alone=False)]
        self._routing.combine(note)
        upstream.step_optimizers(self._engine.optim, step)


def _memory_of(tensor: torch.Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def _tensors_in(state: Any) -> list[torch.Tensor]:
    if isinstance(state, dict):
        return [tensor for value in state.values() for tensor in _tensors_in(value)]
    return [state] if isinstance(state, torch.Tensor) else []
