"""Under DiLoCo and LocalSGD each replica has state of its own, which it keeps beside the job's checkpoints."""

import threading
import time
from concurrent.futures import Future
from typing import Any

import torch

from titan_elastic.config.errors import BadInput
from titan_elastic.history import events
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.process import Process
from titan_elastic.methods.inner import Inner
from titan_elastic.protocol.effects import Save, SaveOwn
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.checkpoints.checkpointer import Checkpoints
from titan_elastic.titan.checkpoints.reader import Reader
from titan_elastic.titan.checkpoints.saver import stored_name
from titan_elastic.titan.checkpoints.waiting import Damage, Outage, StorageWait
from titan_elastic.titan.semisync_state import SemiSyncState

_LONGEST_SILENCE_SECONDS = 10.0
"""For how long a load of this state waits for one answer. The other members wait meanwhile."""
_SHORTEST_WAIT_SECONDS = 2.0


class _OfCommittedState(Checkpoints):
    """Saves state that lies in host memory already, and that stays as it is through the next sync interval.

    So an async save begins at once, and its own thread makes the copy. The job's checkpoint and the replica's own share
    one, which is freed after both.
    """

    _state: SemiSyncState
    _copied: threading.Event | None = None

    def finish_copying(self) -> None:
        if self._copied:
            self._copied.wait()

    def _copy(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return tensors

    def _start(self, attempt: Any, tensors: dict[str, torch.Tensor]) -> Future[None]:
        if not attempt.order.background:
            return super()._start(attempt, tensors)
        self._copied = copied = threading.Event()

        def copy_and_run() -> None:
            try:
                copies = self._state.frozen(tensors)
            except Exception as error:  # Its siblings wait for this rank, so the save has to fail among them.
                copies, attempt.problem = {}, f"there is no room for a copy of the state: {brief(error)}"
            copied.set()
            self._run(attempt, copies)

        return in_background(copy_and_run, "checkpoint")

    def _write(self, attempt: Any, tensors: dict[str, torch.Tensor], folder: str) -> dict[str, Any]:
        return super()._write(attempt, dcp.with_own_storages(tensors), folder)


class _OwnParts(_OfCommittedState):
    """Saves and loads a replica's own state. Only an exact resume needs that, so every problem is a warning."""

    _usual_seconds = 0.0

    def save_part(self, order: SaveOwn) -> None:
        background = self._settings.async_mode != "disabled" and not order.final
        if background and self._is_stuck():
            if self._ranks.leads:
                self._emit(events.CHECKPOINT_FAILED, self._state.progress.step, reason="an earlier save is not done")
            return
        self.save(Save("", background, False, order.milestone, False, take_over=True, step_seconds=0.0, job=order.job))
        self._outcomes.clear()

    def restore_part(self) -> None:
        state, store = self._state, self.directory.store
        waits = StorageWait(self._process, self._ranks, _LONGEST_SILENCE_SECONDS)
        found, folder = self._find(state.progress.step, waits)
        if found.condition == "damaged":
            raise Damage(found.problem)
        if (manifest := found.manifest) and manifest.lineage == state.progress.lineage:
            inner, rank = Inner.model_validate(manifest.record["inner"]), self._ranks.rank % manifest.ranks
            tensors = {stored_name(name, rank): tensor for name, tensor in state.own_to_load(inner).items()}
            reader = Reader(waits, store, folder, manifest)
            self._read(reader, reader.read_index(), store.url(folder), tensors)
            state.adopt(inner)

    def _is_stuck(self) -> bool:
        """Waits for the save in flight until it has taken twice the usual time, and says whether it still runs."""
        patience = max(2 * self._usual_seconds, _SHORTEST_WAIT_SECONDS)
        self._wait(self._attempt.began + patience - time.monotonic() if self._attempt else 0)
        return any(self._ranks.gather(self._under_way(), self._settings.timeout_seconds))

    def _contents(self) -> dict[str, torch.Tensor]:
        return self._state.own()

    def _digest_now(self, tensors: dict[str, torch.Tensor]) -> str:
        """Takes none: no event records these saves."""
        return ""

    def _prepare_exports(self) -> None:
        """Does nothing: only the job's checkpoints are exported."""

    def _time_save(self, attempt: Any, blocked: float, seconds: float) -> int:
        self._usual_seconds = min(seconds, self._usual_seconds or seconds)  # One that was stuck is no measure.
        return 0

    def _emit(self, event: str, step: int, **fields: Any) -> None:
        if event == events.CHECKPOINT_FAILED:
            message = f"Could not save {self.directory.url(step)}, so a resume would not be exact: {fields['reason']}"
            self._process.history.emit(events.RUN_WARNING, message=message)


class SemiSyncCheckpoints(_OfCommittedState):
    def __init__(self, process: Process, state: SemiSyncState, ranks: Ranks) -> None:
        super().__init__(process, state, ranks)
        self._parts = _OwnParts(process, state, ranks, f"inner/replica-{process.replica}")

    def finish_copying(self) -> None:
        super().finish_copying()
        self._parts.finish_copying()

    def save_own(self, order: SaveOwn) -> None:
        if not (order.last and self._settings.last_save_model_only):
            self._parts.save_part(order)

    def restore_own(self) -> None:
        try:
            self._parts.restore_part()
        except (BadInput, Damage, Outage) as error:
            self._state.restart_own(self._state.inner)
            if self._ranks.leads:
                message = f"Replica {self._process.replica} goes on with another's inner optimizer state: {error}"
                self._process.history.emit(events.RUN_WARNING, message=message)
