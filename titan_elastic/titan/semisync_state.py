"""The training state under DiLoCo and LocalSGD.

It lies in host memory, as of the last outer step, and the model is a working copy. So an interval can be given up, and
a heal or a save in the middle of one sees committed state only.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pydantic import BaseModel
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.config.schema import FaultTolerance
from titan_elastic.methods.outer import Mean, OuterOptimizer
from titan_elastic.protocol.guards import Memory
from titan_elastic.protocol.intervals import Interval, assign_fragments
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.state import all_finite
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.data.streams import Streams
from titan_elastic.titan.state import OPTIMIZER, OUTER, TrainingState, local


class Inner(BaseModel):
    """What a replica knows of its own inner steps."""

    guards: Memory = Memory()
    travel: dict[int, float] = {}
    """By fragment, the sum of the learning rates since its last sync. An outer gradient's length grows with it."""


class SemiSyncState(TrainingState):
    not_compared = (*TrainingState.not_compared, OPTIMIZER)

    def __init__(self, engine: Any, streams: Streams, metrics: Any, ranks: Ranks, settings: FaultTolerance) -> None:
        self.inner = self._kept_inner = Inner()
        self._settings = settings
        self._stage = dcp.Stage(pinned=False)
        super().__init__(engine, streams, metrics, ranks)

    def prepare(self) -> None:
        settings, weights = self._settings, self.live_weights()
        self._own = self._stage.copy(self.live())
        firsts = _first_names(local(weights))
        unique = {name: weights[name] for name in dict.fromkeys(firsts.values())}
        shared = dcp.Stage(pinned=False).copy(unique)
        self._shared = {name: shared[first] for name, first in firsts.items()}

        buffers = {get_local_tensor(b).data_ptr() for part in self.engine.model_parts for b in part.buffers()} - {0}
        floats = {name: tensor for name, tensor in unique.items() if tensor.is_floating_point()}
        trained = {name: t for name, t in floats.items() if get_local_tensor(t).data_ptr() not in buffers}
        self._momentum = dcp.zeros_like(trained if settings.semi_sync_method == "diloco" else {})
        self._errors = dcp.zeros_like(floats if settings.should_quantize else {})
        self.outer = OuterOptimizer(settings, local(shared), local(self._momentum), local(self._errors))

        everything = list(dict.fromkeys(name for names in self._ranks.gather(list(weights)) for name in names))
        fragments = assign_fragments(everything, settings.num_fragments, settings.module_fqns_per_model_fragment)
        self._fragments = {name: fragments[name] for name in floats}

    def weights(self) -> dict[str, torch.Tensor]:
        return dict(self._shared)

    def distributed(self) -> dict[str, torch.Tensor]:
        """Gives every tensor of the state.

        This replica's inner optimizer is among them, for a replica that has none of its own.
        """
        return self._own | self._shared | {f"{OUTER}momentum.{name}": t for name, t in self._momentum.items()}

    def own(self) -> dict[str, torch.Tensor]:
        """Gives what differs from one replica to another."""
        return self._own | {f"{OUTER}error.{name}": tensor for name, tensor in self._errors.items()}

    def record(self) -> dict[str, Any]:
        return super().record() | {"schedule": self.progress.step, "inner": self._kept_inner.model_dump(mode="json")}

    def load_record(self, record: dict[str, Any]) -> None:
        super().load_record(record)
        self.restart_own(Inner.model_validate(record.get("inner", {})).guards)

    def start_lineage(self) -> None:
        super().start_lineage()
        self.restart_own(Memory())

    @torch.no_grad()
    def start_from_model(self) -> None:
        shared = local(self._shared)
        for name, tensor in local(self.live_weights()).items():
            shared[name].copy_(tensor)
        super().start_from_model()

    @torch.no_grad()
    def restart_own(self, guards: Memory) -> None:
        """Restarts this replica's own state from the shared weights."""
        own = local(self._own)
        for name, tensor in local(self._shared).items():
            own[name].copy_(tensor)
        for error in local(self._errors).values():
            error.zero_()
        self.adopt(Inner(guards=guards))

    def adopt(self, inner: Inner) -> None:
        """Takes over `inner`, and resets the working copy, after the tensors of `own` were replaced."""
        self._kept_inner = inner
        self.rewind()

    @torch.no_grad()
    def rewind(self) -> None:
        """Resets the working copy to the last outer step.

        Outliers still count, or a level that has shifted would never be accepted.
        """
        own = local(self._own)
        for name, tensor in local(self.live()).items():
            tensor.copy_(own[name])
        guards = self._kept_inner.guards.model_copy(update={"outliers_in_a_row": self.inner.guards.outliers_in_a_row})
        self.inner = Inner(guards=guards, travel=dict(self._kept_inner.travel))
        self.set_step(self.progress.step)

    def live_is_finite(self) -> bool:
        return all_finite(local(self.live()).values())

    def outer_gradient(self, interval: Interval) -> torch.Tensor:
        return self.outer.gradient(self._names(interval.fragments), local(self.live_weights()))

    def outer_step(self, interval: Interval, mean: Mean) -> None:
        self.outer.step(self._names(interval.fragments), mean, local(self.live_weights()), interval.alpha)
        for fragment in interval.fragments:
            self.inner.travel[fragment] *= interval.alpha
        self._stage.copy(self.live())
        self._kept_inner = self.inner.model_copy(deep=True)

    @contextlib.contextmanager
    def shared_model(self) -> Iterator[None]:
        """Puts the shared weights into the model for the time of the block. Use it only between two sync intervals."""
        shared = local(self._shared)
        for name, tensor in local(self.live_weights()).items():
            tensor.copy_(shared[name])
        try:
            yield
        finally:
            self.rewind()

    def _names(self, fragments: Sequence[int]) -> list[str]:
        return [name for name, fragment in self._fragments.items() if fragment in fragments]


def _first_names(weights: dict[str, torch.Tensor]) -> dict[str, str]:
    """Maps each weight's name to its first name.

    Tied weights have several names, and are synchronised under the first.
    """
    seen: dict[object, str] = {}
    return {name: seen.setdefault(t.data_ptr() if t.numel() else name, name) for name, t in weights.items()}
