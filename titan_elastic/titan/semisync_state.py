"""The training state under DiLoCo and LocalSGD: TorchTitan's model and optimizer, over a `CommittedState`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.config.schema import FaultTolerance
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.inner import Inner, Sent
from titan_elastic.methods.outer import Gradient, Mean, Sharding
from titan_elastic.methods.packed import PackedMean
from titan_elastic.protocol.intervals import Interval, assign_fragments
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.state import all_finite
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.data.streams import Streams
from titan_elastic.titan.state import OPTIMIZER, OUTER, TrainingState, local

_MOMENTUM = f"{OUTER}momentum."
_ERROR = f"{OUTER}error."


class SemiSyncState(TrainingState):
    not_compared = (*TrainingState.not_compared, OPTIMIZER)

    def __init__(self, engine: Any, streams: Streams, metrics: Any, ranks: Ranks, settings: FaultTolerance) -> None:
        self.inner = self._kept_inner = Inner()
        self._settings = settings
        super().__init__(engine, streams, metrics, ranks)

    def prepare(self) -> None:
        settings, weights = self._settings, local(self.live_weights())
        lengths = self._ranks.gather({name: shard.numel() for name, shard in weights.items()})
        everything = list(dict.fromkeys(name for of_rank in lengths for name in of_rank))
        fragments = assign_fragments(everything, settings.num_fragments, settings.module_fqns_per_model_fragment)
        parts, device = self.engine.model_parts, self.engine.device
        buffers = _names_of(weights, (each for part in parts for each in part.buffers()))
        untrained = _names_of(weights, (each for part in parts for each in part.parameters() if not each.requires_grad))
        self._sharding = self.live()
        live, longest = local(self._sharding), {name: max(each.get(name, 0) for each in lengths) for name in weights}
        shardings = {name: Sharding(_sharding_of(self._sharding[name]), longest[name]) for name in weights}
        self.committed = CommittedState(settings, live, fragments, buffers, device, untrained, shardings)

    def weights_initialised(self) -> None:
        super().weights_initialised()
        self.committed.start_from(local(self.live()))
        self.restart_own(Inner())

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
        tensors = self.committed.own_to_load(weights_differ=inner.has_own_weights)
        return self._sharded(tensors) | self._sharded(self.committed.errors, _ERROR)

    def frozen(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Gives copies of some of this state's tensors, which no outer step changes."""
        return {name: dcp.sharded_like(self.committed.frozen(get_local_tensor(t)), t) for name, t in tensors.items()}

    def record(self) -> dict[str, Any]:
        return super().record() | {"schedule": self.progress.step, "inner": self._kept_inner.model_dump(mode="json")}

    def load_record(self, record: dict[str, Any]) -> None:
        super().load_record(record)
        self.restart_own(Inner.model_validate(record.get("inner", {})))

    def start_lineage(self) -> None:
        super().start_lineage()
        self.restart_own(Inner())

    def start_from_model(self) -> None:
        self.committed.share_weights_of(local(self.live_weights()))
        super().start_from_model()

    def restart_own(self, other: Inner) -> None:
        """Restarts this replica's own state from the shared weights, with what `other` knows of the job."""
        self.committed.restart_own()
        self.adopt(Inner(guards=other.guards, rests_of_members=other.rests_of_members))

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
        self.inner = self._kept_inner.model_copy(update={"guards": guards}, deep=True)
        self.set_step(self.progress.step)

    def live_is_finite(self) -> bool:
        return all_finite(local(self.live()).values())

    def outer_gradient(self, interval: Interval, weight: float) -> Gradient:
        return self.committed.outer_gradient(interval, local(self.live_weights()), weight)

    def outer_step(self, interval: Interval, mean: Mean | PackedMean, sent: Sent, rests: dict[int, float]) -> None:
        """`rests` has the norm of each member's rest after this sync."""
        self.committed.outer_step(interval, mean, local(self.live()))
        self.inner.count_sync(interval, sent)
        self.inner.rests_of_members = rests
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


def _sharding_of(tensor: torch.Tensor) -> str:
    """Names the dimensions of the mesh along which ranks hold different parts of a tensor."""
    if not isinstance(tensor, DTensor):
        return ""
    mesh = tensor.device_mesh
    dimensions = zip(mesh.mesh_dim_names or range(mesh.ndim), mesh.shape, tensor.placements, strict=True)
    return " ".join(str(name) for name, ranks, placement in dimensions if ranks > 1 and not placement.is_replicate())


def _names_of(weights: Mapping[str, torch.Tensor], tensors: Iterable[torch.Tensor]) -> set[str]:
    places = {get_local_tensor(tensor).data_ptr() for tensor in tensors} - {0}
    return {name for name, weight in weights.items() if weight.data_ptr() in places}
