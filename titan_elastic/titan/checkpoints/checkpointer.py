"""Loads the checkpoint that the protocol has chosen, or the initial weights."""

import time
from typing import Any

import torch

from titan_elastic.config.errors import BadInput
from titan_elastic.config.weights import hf_weights, initial_weights
from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import Load, Loaded, SaveOwn, StartAfresh
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.state import DIGEST_VERSION
from titan_elastic.storage import manifest as manifests
from titan_elastic.storage.directory import DATA_NOTE, Checkpoint, directory_of_run
from titan_elastic.storage.manifest import Manifest
from titan_elastic.storage.step_folder import DCP_METADATA
from titan_elastic.storage.store import Store
from titan_elastic.titan.checkpoints import dcp, hf_load, weight_fit
from titan_elastic.titan.checkpoints.reader import Reader
from titan_elastic.titan.checkpoints.saver import Saver, stored_name
from titan_elastic.titan.checkpoints.waiting import Damage, Missing, Outage, StorageWait
from titan_elastic.titan.models.hf_match import check_resume, check_untied
from titan_elastic.titan.state import EMA, OUTER, RANDOM, TrainingState, local


class Checkpoints(Saver):
    _overwrote = False
    """Whether the load under way has begun to change the state."""

    def __init__(self, process: Process, state: TrainingState, ranks: Ranks, below: str = "") -> None:
        super().__init__(process, state, ranks, directory_of_run(process.settings, below))

    def save_own(self, order: SaveOwn) -> None:
        """Does nothing: in synchronous training no replica has state of its own."""

    def restore_own(self) -> None:
        pass

    def load(self, order: Load | StartAfresh) -> Loaded:
        self._overwrote, waits, saved_at = False, StorageWait(self._process, self._ranks), None
        self.stop_pruning()
        try:
            if isinstance(order, StartAfresh):
                self._start_afresh(order.era, waits)
            else:
                saved_at = self._load_step(order, waits).time
        except (Damage, Outage) as error:
            failure = Failure("damaged" if isinstance(error, Damage) else "storage", str(error))
            return Loaded(None, failure=failure, spoiled=self._overwrote)
        return Loaded(self._state.progress, saved_at or time.time())

    def _find(self, step: int, waits: StorageWait) -> tuple[Checkpoint, str]:
        """Gives the checkpoint of a step, and the name of its folder."""

        def find() -> tuple[Checkpoint, str]:
            self.directory.steps()
            return self.directory.inspect(step), self.directory.folder(step)

        return waits.on_leader(find)

    def _load_step(self, order: Load, waits: StorageWait) -> Manifest:
        try:
            return self._read_step(order, waits)
        except Missing:
            waits.on_leader(lambda: self.directory.confirm_loss(order.step))
            raise

    def _read_step(self, order: Load, waits: StorageWait) -> Manifest:
        began, (found, folder) = time.monotonic(), self._find(order.step, waits)
        if not (manifest := found.manifest):
            raise Missing(found.problem or "it has gone")
        url, reader = self.directory.store.url(folder), Reader(waits, self.directory.store, folder, manifest)
        check_resume(self._state.engine.config.model, manifest.model, self._process.settings, url)
        weight_fit.check_sizes(self._state.engine.config.model, manifest.model, url)
        data = self._state.streams.state_dict() if order.keep_data else None
        self._load(reader, reader.read_index(), url, manifest, order.era, data)
        self._loaded(url, began, manifest, fallback=order.fallback, saved_at=manifest.time)
        return manifest

    def _start_afresh(self, era: int, waits: StorageWait) -> None:
        state, began = self._state, time.monotonic()
        state.require_weights()  # Initial weights from elsewhere may leave some as they are.
        state.progress = state.progress.model_copy(update={"era": era})
        if not (path := initial_weights(self._process.settings)):
            return
        manifest = None
        if origin := hf_weights(self._process.settings):
            hf_load.load(state, origin, self._process.settings, waits)
        else:
            try:
                manifest = self._start_from(path, era, waits)
            except Damage as damage:
                raise BadInput(f"checkpoint.initial_load_path {path} is no whole checkpoint: {damage}") from None
        self._loaded(path, began, manifest, initial=True)

    def _start_from(self, path: str, era: int, waits: StorageWait) -> Manifest | None:
        """Loads another run's checkpoint. Gives its manifest if the whole state was taken, and not only the weights."""
        state, store = self._state, weight_fit.store_at(path)
        manifest, data_in = waits.on_leader(lambda: _initial_checkpoint(store))
        check_untied(state.engine.config.model, manifest.model if manifest else None, path)
        weight_fit.check_sizes(state.engine.config.model, manifest.model if manifest else None, path)
        reader = Reader(waits, Store(data_in), "", manifest)
        if self._settings.initial_load_model_only:
            self._read(reader, reader.read_index(store), path, state.weights())
            state.restart_averages()
            state.start_lineage()
            return None
        if not manifest or manifest.model_only:
            raise BadInput(f"Only the model can be taken from {path}. Set checkpoint.initial_load_model_only = true")
        self._load(reader, reader.read_index(store), path, manifest, era)
        return manifest

    def _load(self, reader: Reader, index: dcp.Index, url: str, manifest: Manifest, era: int, data: Any = None) -> None:
        """Replaces the training state with a checkpoint's. `data` are positions that stand in for the checkpoint's."""
        state = self._state
        tensors = {stored_name(name, self._ranks.rank % manifest.ranks): t for name, t in state.distributed().items()}
        absent = self._read(reader, index, url, tensors)
        stored = manifest.record["data"]
        resumed = Progress.model_validate(manifest.record["progress"]).resumed(era)
        fitted, progress = data or state.fitted_data(stored, self._process, resumed), resumed.model_dump()
        if fitted.get("change") != stored.get("change"):
            # Two replicas that adopted different new data must not pass for the same state.
            progress["detour"] = fingerprint(progress["detour"], fitted.get("change"))
        record = manifest.record | {"data": fitted, "progress": progress}
        if any(name.startswith(EMA) for name in absent):
            state.restart_averages()
        state.load_record(record)

    def _read(self, reader: Reader, index: dcp.Index, url: str, tensors: dict[str, torch.Tensor]) -> list[str]:
        """Reads the tensors, and gives the names that the checkpoint lacks.

        An average, a method or a device may be new, and a weight may not.
        """
        shapes = index.shapes
        absent = {
            name: t for name, t in tensors.items() if name not in shapes and name.startswith((EMA, OUTER, RANDOM))
        }
        tensors = {name: tensor for name, tensor in tensors.items() if name not in absent}
        weights = {name for names in self._ranks.gather(list(self._state.live_weights())) for name in names}
        if problem := self._ranks.first(weight_fit.misfit(tensors, shapes) or weight_fit.surplus(weights, shapes)):
            raise BadInput(f"The checkpoint {url} is of another model or optimizer: {problem}")
        try:  # A replica with no state has nothing to lose, and saves the memory.
            reader.read(index, tensors, staged=self._process.stops.signals.holds_state)
        finally:
            self._overwrote = reader.overwriting
        for name, tensor in local(absent).items():
            if name.startswith(OUTER):  # It may hold values of a heal or a load that broke off.
                tensor.zero_()
        return list(absent)

    def _loaded(self, path: str, began: float, manifest: Manifest | None, **fields: Any) -> None:
        """Records a load, with the kind of digest that the save recorded, so that `verify` can compare the two."""
        state, progress = self._state, self._state.progress
        version = 1 if manifest and manifest.digest_version == 1 else DIGEST_VERSION
        self._process.history.emit(
            events.CHECKPOINT_LOADED,
            step=progress.step,
            path=path,
            directory=self._process.location.directory,
            lineage=progress.lineage,
            digest=fingerprint(self._ranks.gather(state.digest_of_version_1() if version == 1 else state.digest())),
            layout=self._process.layout(version),
            seconds=round(time.monotonic() - began, 4),
            **fields,
        )


def _initial_checkpoint(store: Store) -> tuple[Manifest | None, str]:
    """Gives the manifest, if there is one, and the folder of the data, which is elsewhere for one set aside on S3."""
    names, data_in = store.list(), store.location
    if DCP_METADATA not in names:
        raise Damage(f"no {DCP_METADATA}")
    if DATA_NOTE in names:
        data_in = f"{store.location.rsplit('/', 2)[0]}/{store.read(DATA_NOTE).decode()}"
    try:
        return Manifest.decode(store.read(manifests.NAME), store.location) if manifests.NAME in names else None, data_in
    except ValueError as error:
        raise BadInput(f"checkpoint.initial_load_path {store.location}: its manifest is damaged ({error})") from None
