"""Takes a rank's digests, at once or in a thread beside the passes."""

from concurrent.futures import Future, wait

import torch

from titan_elastic.job.background import in_kept_thread
from titan_elastic.runtime.devices import SideStream
from titan_elastic.runtime.state import State, all_finite


class Examiner:
    """Its results are a hash of the rank's state, or None if that is not finite."""

    def __init__(self, state: State, device: torch.device) -> None:
        self._state = state
        self._stream = SideStream(device)
        self._begun: Future[str | None] | None = None

    def begin(self) -> Future[str | None]:
        """Begins a digest, unless one has begun. `finish` or `forget` must follow before the state changes."""
        if self._begun:
            return self._begun
        tensors = self._state.steady_tensors()
        self._stream.follow()

        def examine() -> str | None:
            with self._stream.current():  # Reading the result waits for the stream.
                return self._examine(tensors)

        self._begun = in_kept_thread(examine, "digest")
        return self._begun

    def finish(self) -> str | None:
        """Gives the digest that has begun, or else takes one."""
        begun, self._begun = self._begun, None
        if begun and not begun.exception():  # Beside the passes it may have run out of memory.
            return begun.result()
        return self._examine(self._state.steady_tensors())

    def forget(self) -> None:
        if self._begun:
            wait([self._begun])
        self._begun = None

    def _examine(self, tensors: dict[str, torch.Tensor]) -> str | None:
        return self._state.digest(tensors) if all_finite(tensors.values(), device=self._stream.device) else None
