"""Copies the state for a save, in a thread beside the passes, which do not change it."""

import time
from concurrent.futures import Future

import torch

from titan_elastic.job.background import in_kept_thread
from titan_elastic.runtime.devices import SideStream
from titan_elastic.titan.checkpoints.dcp import Stage


class Preparation:
    """The thread works on `stream`, and waits for it. So the state may change once `copy` is done."""

    def __init__(
        self, tensors: dict[str, torch.Tensor], digest: Future[str | None], stream: SideStream, stage: Stage
    ) -> None:
        began = time.monotonic()
        stage.allocate(tensors)
        stream.follow()

        def copy() -> dict[str, torch.Tensor]:
            with stream.current():
                return stage.copy(tensors)

        self.digest = digest
        self.copy = in_kept_thread(copy, "prepare-save")
        self.seconds = time.monotonic() - began
        """For which the training thread was held up."""
