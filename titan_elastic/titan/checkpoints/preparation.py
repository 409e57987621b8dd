"""Examines the state and copies it for a save, in threads beside the passes, which do not change it."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from titan_elastic.job.background import in_kept_thread
from titan_elastic.runtime.devices import SideStream
from titan_elastic.runtime.state import all_finite, local_part
from titan_elastic.titan.checkpoints.dcp import Stage
from titan_elastic.titan.state import TrainingState, local

T = TypeVar("T")


class Preparation:
    """The threads work on `stream`, and wait for it. So the state may change once the futures are done."""

    def __init__(self, state: TrainingState, stream: SideStream, stage: Stage | None) -> None:
        began, tensors = time.monotonic(), state.distributed()
        # A forward pass may write to a buffer, as running statistics do.
        parts = state.engine.model_parts
        buffers = {local_part(buffer).data_ptr() for part in parts for buffer in part.buffers()}
        tensors |= {name: each.clone() for name, each in tensors.items() if local_part(each).data_ptr() in buffers}
        shards = local(tensors)
        self._stream = stream
        if stage:
            stage.allocate(tensors)
        stream.follow()

        def examine() -> str | None:
            return state.digest(shards) if all_finite(shards.values(), device=state.engine.device) else None

        self.digest = self._beside(examine)
        self.copy: Future[dict[str, torch.Tensor]] | None = self._beside(lambda: stage.copy(tensors)) if stage else None
        self.seconds = time.monotonic() - began
        """For which the training thread was held up."""

    def _beside(self, call: Callable[[], T]) -> Future[T]:
        def run() -> T:
            with self._stream.current():
                return call()

        return in_kept_thread(run, "prepare-save")
