"""The training state under DiLoCo and LocalSGD: TorchTitan's model and optimizer, over a `CommittedState`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import BaseModel
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.config.schema import FaultTolerance
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.outer import Gradient, Mean
from titan_elastic.protocol.guards import Memory
from titan_elastic.protocol.intervals import Interval, assign_fragments
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.state import all_finite
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.data.streams import Streams
from titan_elastic.titan.state import OPTIMIZER, OUTER, TrainingState, local

_MOMENTUM = f"{OUTER}momentum."
_ERROR = f"{OUTER}error."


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
        super().__init__(engine, streams, metrics, ranks)

    def prepare(self) -> None:
        settings, weights = self._settings, local(self.live_weights())
        everything = list(dict.fromkeys(name for names in self._ranks.gather(list(weights)) for name in names))
        fragments = assign_fragments(everything, settings.num_fragments, settings.module_fqns_per_model_fragment)
        places = {get_local_tensor(b).data_ptr() for part in self.engine.model_parts for b in part.buffers()} - {0}
        buffers = {name for name, tensor in weights.items() if tensor.data_ptr() in places}
        self._sharding = self.live()
        self.committed = CommittedState(settings, local(self._sharding), fragments, buffers, self.engine.device)

    def weights_initialised(self) -> None:
        super().weights_initialised()
        self.committed.start_from(local(self.live()))
        self.restart_own(Memory())

    def weights(self) -> dict[str, torch.Tensor]:
        return self._sharded(self.committed.shared)

    def distributed(self) -> dict[str, torch.Tensor]:
        """Gives every tensor of the state.

        This replica's inner optimizer is among them, for a replica that has none of its own.
        """
        committed = self.committed
        return self._sharded(committed.own() | committed.shared) | self._sharded(committed.momentum, _MOMENTUM)

    def with_momentum(self, names: list[str]) -> list[str]:
        """Adds to names of the working copy those of their outer momentum."""
        return names + [_MOMENTUM + name for name in names if name in self.committed.momentum]

    def own(self) -> dict[str, torch.Tensor]:
        """Gives what differs from one replica to another."""
        return self._sharded(self.committed.own()) | self._sharded(self.committed.errors, _ERROR)

    def own_to_load(self, inner: Inner) -> dict[str, torch.Tensor]:
        """Gives the tensors to fill from an `own` that was stored with `inner`. Call `adopt` afterwards."""
        tensors = self.committed.own_to_load(weights_differ=any(inner.travel.values()))
        return self._sharded(tensors) | self._sharded(self.committed.errors, _ERROR)

    def frozen(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Gives copies of some of this state's tensors, which no outer step changes."""
        return {name: dcp.sharded_like(self.committed.frozen(get_local_tensor(t)), t) for name, t in tensors.items()}

    def record(self) -> dict[str, Any]:
        return super().record() | {"schedule": self.progress.step, "inner": self._kept_inner.model_dump(mode="json")}

    def load_record(self, record: dict[str, Any]) -> None:
        super().load_record(record)
        self.restart_own(Inner.model_validate(record.get("inner", {})).guards)

    def start_lineage(self) -> None:
        super().start_lineage()
        self.restart_own(Memory())

    def start_from_model(self) -> None:
        self.committed.share_weights_of(local(self.live_weights()))
        super().start_from_model()

    def restart_own(self, guards: Memory) -> None:
        """Restarts this replica's own state from the shared weights."""
        self.committed.restart_own()
        self.adopt(Inner(guards=guards))

    def adopt(self, inner: Inner) -> None:
        """Takes over `inner`, and resets the working copy, after the tensors of `own` were replaced."""
        self._kept_inner = inner
        self.rewind()

    def rewind(self) -> None:
        """Resets the working copy to the last outer step.

        Outliers still count, or a level that has shifted would never be accepted.
        """
        self.committed.rewind(local(self.live()))
        guards = self._kept_inner.guards.model_copy(update={"outliers_in_a_row": self.inner.guards.outliers_in_a_row})
        self.inner = Inner(guards=guards, travel=dict(self._kept_inner.travel))
        self.set_step(self.progress.step)

    def live_is_finite(self) -> bool:
        return all_finite(local(self.live()).values())

    def outer_gradient(self, interval: Interval) -> Gradient:
        return self.committed.outer_gradient(interval, local(self.live_weights()))

    def outer_step(self, interval: Interval, mean: Mean) -> None:
        self.committed.outer_step(interval, mean, local(self.live()))
        for fragment in interval.fragments:
            self.inner.travel[fragment] *= interval.alpha
        self._kept_inner = self.inner.model_copy(deep=True)

    @contextlib.contextmanager
    def shared_model(self) -> Iterator[None]:
        """Puts the shared weights into the model for the time of the block. Use it only between two sync intervals."""
        self.committed.show_shared(local(self.live_weights()))
        try:
            yield
        finally:
            self.rewind()

    def _sharded(self, shards: Mapping[str, torch.Tensor], prefix: str = "") -> dict[str, torch.Tensor]:
        return {prefix + name: dcp.sharded_like(shard, self._sharding[name]) for name, shard in shards.items()}
