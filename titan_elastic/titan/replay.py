"""Takes the members' optimizer steps with TorchTitan's optimizers, on a replica that follows them."""

from collections import defaultdict
from typing import Any

import torch

from titan_elastic.methods.replay import GradientReplayer, Pieces
from titan_elastic.runtime.reduction import Reduction
from titan_elastic.runtime.state import local_part
from titan_elastic.titan import upstream
from titan_elastic.titan.models.routing import Routing
from titan_elastic.titan.random_state import Seeder
from titan_elastic.titan.state import RANDOM, TrainingState


class Replayer(GradientReplayer):
    def __init__(self, state: TrainingState, routing: Routing, reduction: Reduction, seeder: Seeder) -> None:
        named = (each for part in state.engine.model_parts for each in part.named_parameters())
        super().__init__({name: each for name, each in named if each.requires_grad}, pieces_of(state), reduction)
        self._state = state
        self._optim = state.engine.optim
        self._routing = routing
        self._seeder = seeder

    def note(self, *, alone: bool) -> Any:
        return [each.extra["routing"] for each in self._reduction.contributions(alone=alone)]

    def clip(self) -> None:
        upstream.clip_gradients(self._optim)

    def clip_ahead(self) -> None:
        upstream.clip_ahead_of_step(self._optim)

    def step(self, step: int, note: Any) -> None:
        self._state.set_step(step - 1)
        self._routing.reset()
        self._routing.combine(note)
        self._seeder.before_update(step)
        upstream.step_optimizers(self._optim, step)

    def reset(self) -> None:
        self._state.set_step(self._state.progress.step)


def pieces_of(state: TrainingState) -> Pieces:
    """Finds each tensor's parameter or buffer by its memory, since a state dict may name or split it otherwise."""
    optim, parts = state.engine.optim, state.engine.model_parts
    optimizers = [*optim.optimizers.optimizers, *(optim.ema.optimizers if optim.ema else ())]
    owners = {
        _memory_of(tensor): name
        for name, owner in (each for part in parts for each in (*part.named_parameters(), *part.named_buffers()))
        for tensor in (owner, *(kept for each in optimizers for kept in _tensors_in(each.state.get(owner, {}))))
    }
    pieces = defaultdict(list)
    for name, tensor in state.live().items():
        if not name.startswith(RANDOM):
            pieces[owners.get(_memory_of(tensor), name) if local_part(tensor).numel() else name].append(name)
    return dict(pieces)


def _memory_of(tensor: torch.Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def _tensors_in(state: Any) -> list[torch.Tensor]:
    if isinstance(state, dict):
        return [tensor for value in state.values() for tensor in _tensors_in(value)]
    return [state] if isinstance(state, torch.Tensor) else []
