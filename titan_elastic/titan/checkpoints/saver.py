"""Writes checkpoints. A save that fails is reported, and training goes on."""

import contextlib
import functools
import time
import uuid
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import torch

from titan_elastic.config.resolve import stride
from titan_elastic.history import events
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.cadence import Cadence
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import Save, SaveOutcome
from titan_elastic.protocol.positions import merged
from titan_elastic.protocol.progress import Progress, fingerprint, generation_number
from titan_elastic.protocol.saves import Saved, optimal_steps
from titan_elastic.runtime.devices import SideStream
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.state import DIGEST_VERSION
from titan_elastic.storage.directory import CheckpointDirectory, Fenced, GivenUp, note_folder
from titan_elastic.storage.manifest import Blueprint, Manifest, Part
from titan_elastic.storage.step_folder import MARKER, writer_name
from titan_elastic.titan import ON_CPU
from titan_elastic.titan.checkpoints import dcp, hf_assets
from titan_elastic.titan.checkpoints.hf_export import Export
from titan_elastic.titan.checkpoints.preparation import Preparation
from titan_elastic.titan.models.hf_convert import INDEX, Tensors
from titan_elastic.titan.state import RANDOM, TrainingState

_SIDE_WORK_SECONDS = 5.0
"""For how long a whole checkpoint waits for pruning that makes no progress, or for the choice of the next interval."""
_NO_TIMEOUT_SECONDS = 1e8


def stored_name(name: str, rank: int) -> str:
    """Gives a tensor's name in a checkpoint.

    DCP would keep one rank's copy of a tensor that is not sharded, and each rank has a random state of its own.
    """
    return f"{name}.rank-{rank}" if name.startswith(RANDOM) else name


@dataclass
class _Attempt:
    manifest: Manifest
    began: float
    order: Save
    blocked: float | None = None
    """How long training waited for the save; None where it waits for all of it."""
    shards: dict[str, Tensors] = field(default_factory=dict)
    """This rank's part of the export."""
    weights: frozenset[str] = frozenset()
    """The names of the model's own tensors."""
    digest: str | None = None
    """Of this rank's tensors, or None where the saving thread is to compute it."""
    problem: str = ""
    """Why this rank has nothing to write."""
    abandoned: bool = False
    whole: bool = False
    future: Future[None] | None = None


class Saver:
    def __init__(self, process: Process, state: TrainingState, ranks: Ranks, directory: CheckpointDirectory) -> None:
        self._process = process
        self._settings = settings = process.settings.checkpoint
        self._state = state
        self._ranks = ranks
        # A group of its own, because the saving thread runs beside the training thread. A collective that timed out
        # would break it for good, so the threads wait for a sibling that is stuck, and no save begins until they end.
        self._writers = Ranks(_NO_TIMEOUT_SECONDS, "checkpoint.timeout_seconds", process.monitor)
        self.directory = directory
        self._stage = dcp.Stage(pinned=settings.async_mode == "async_with_pinned_mem" and not ON_CPU)
        self._stream = SideStream(state.engine.device)
        """On it the saving thread reads the tensors that were not staged, while training waits."""
        self._cadence = Cadence(process)
        self._prepared: Preparation | None = None
        self._attempt: _Attempt | None = None
        self._timing: Future[int] | None = None
        self._pruning: Future[None] | None = None
        self._pruning_since = 0.0
        self._may_prune = True
        self._has_noted_folder = False
        self._outcomes: deque[SaveOutcome] = deque()
        self._blueprint: Blueprint | None = None
        self._assets: hf_assets.Files = {}
        self._export: Export | None = None
        self._prepare_exports()

    def status(self) -> tuple[bool, tuple[SaveOutcome, ...]]:
        self._wait(0)
        # In this order, since a save may end in between.
        saving = (self._under_way() and not (self._attempt and self._attempt.abandoned)) or self._is_pruning()
        return saving, tuple(self._outcomes.popleft() for _ in range(len(self._outcomes)))

    def prepare(self, digest: Future[str | None]) -> None:
        self._wait_for_copy()
        self._prepared = Preparation(self._state.steady(), digest, self._stream, self._stage)

    def finish_copying(self) -> None:
        self._wait_for_copy()
        self._prepared = None

    def drain(self) -> None:
        deadline = time.monotonic() + self._settings.timeout_seconds
        self._wait(self._settings.timeout_seconds)
        while self._pruning and self._is_pruning() and time.monotonic() < deadline:
            wait([self._pruning], 0.1)
        self._ranks.gather(None, self._settings.timeout_seconds)

    def save(self, order: Save) -> None:
        self._wait_for_copy()
        self.drain()
        if any(self._ranks.gather(self._under_way())):
            self._failed(self._state.progress, "an earlier save is still stuck in the storage")
        else:
            self._begin(order)

    def stop_pruning(self) -> None:
        """Keeps pruning that hangs from going on later, when the job may have gone back to an older checkpoint."""
        self._may_prune = False

    def _wait_for_copy(self) -> None:
        if self._prepared:
            began = time.monotonic()
            wait([self._prepared.copy])
            self._prepared.seconds += time.monotonic() - began

    def _prepare_exports(self) -> None:
        """Takes the tokenizer's files as they are now, when the run has just read them."""
        config = self._state.engine.config
        self._blueprint = hf_assets.blueprint_of(config, self._process.settings)
        self._assets = hf_assets.read_assets(config.hf_assets_path if self._ranks.leads else None)
        if self._settings.last_save_in_hf:
            self._export = Export(self._state, self._ranks, self._blueprint, self._assets, self._warn)

    @functools.cached_property
    def _archive(self) -> bytes:
        return hf_assets.pack(self._assets)

    def _begin(self, order: Save) -> None:
        began, state, progress = time.monotonic(), self._state, self._state.progress
        background, last = order.background, order.last
        model_only, prepared = last and self._settings.last_save_model_only, self._prepared
        if order.staged:
            assert prepared
            began, tensors = began - prepared.seconds, prepared.copy.result()
            digest = self._digest_now(self._contents()) if prepared.digest.exception() else prepared.digest.result()
        else:
            tensors = self._weights_to_export() if model_only else self._contents()
            digest = self._digest_now(tensors)
            tensors = self._copy(tensors) if background and not model_only else tensors
        manifest = Manifest(
            writer=self._ranks.broadcast(writer_name(uuid.uuid4().hex[:8], order.job)),
            **progress.model_dump(include={"era", "step", "lineage"}),
            model_only=model_only,
            milestone=order.milestone,
            ranks=self._ranks.size,
            digest_version=DIGEST_VERSION,
            model=self._blueprint,
            record=state.record(),
        )
        weights = frozenset(() if model_only else state.weights())
        blocked = time.monotonic() - began if background else None
        attempt = self._attempt = _Attempt(manifest, began, order, blocked, weights=weights, digest=digest)
        if last and self._export:
            attempt.shards = self._export.gather()
        self._stream.follow()
        attempt.future = self._start(attempt, tensors)
        if not background:
            self.drain()

    def _start(self, attempt: _Attempt, tensors: dict[str, torch.Tensor]) -> Future[None]:
        return in_background(functools.partial(self._run, attempt, tensors), "checkpoint")

    def _weights_to_export(self) -> dict[str, torch.Tensor]:
        dtype = getattr(torch, self._settings.export_dtype)
        return {name: t.to(dtype) if t.is_floating_point() else t for name, t in self._state.weights().items()}

    def _contents(self) -> dict[str, torch.Tensor]:
        return self._state.distributed()

    def _copy(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return self._stage.copy(tensors)

    def _digest_now(self, tensors: dict[str, torch.Tensor]) -> str | None:
        """Takes the digest on the GPU, which the saving thread must leave alone. With no GPU that thread takes it."""
        return None if self._state.engine.device.type == "cpu" else self._state.digest(tensors)

    def _time_save(self, attempt: _Attempt, blocked: float, seconds: float) -> int:
        """Gives the steps until the next save. The cadence reads the run folder, which may hang or fail."""
        step, commit_seconds = attempt.manifest.step, attempt.order.step_seconds
        if not self._timing or self._timing.done():
            choose = functools.partial(self._cadence.after_save, step, blocked, seconds, commit_seconds)
            self._timing = in_background(choose, "cadence")
            with contextlib.suppress(OSError):  # TimeoutError is one.
                return self._timing.result(min(_SIDE_WORK_SECONDS, self._settings.timeout_seconds / 2))
        step_seconds, mtbf = commit_seconds / stride(self._process.settings), self._settings.mtbf_hours * 3600
        return optimal_steps(blocked, seconds, step_seconds, mtbf) if step_seconds else 0

    def _is_pruning(self) -> bool:
        """Says whether pruning runs and gets on."""
        silence = time.monotonic() - max(self._pruning_since, self.directory.store.removed_at)
        return bool(self._pruning and not self._pruning.done() and silence < _SIDE_WORK_SECONDS)

    def _under_way(self) -> bool:
        return bool(self._attempt and self._attempt.future and not self._attempt.future.done())

    def _wait(self, seconds: float) -> None:
        attempt = self._attempt
        if attempt and attempt.future and not attempt.abandoned:
            left = attempt.began + self._settings.timeout_seconds - time.monotonic()
            done = wait([attempt.future], max(min(seconds, left), 0)).done
            if not done and left <= seconds and not attempt.whole:
                attempt.abandoned = True
                self._failed(attempt.manifest, "it outlasted checkpoint.timeout_seconds")

    def _run(self, attempt: _Attempt, tensors: dict[str, torch.Tensor]) -> None:
        manifest, writers = attempt.manifest, self._writers
        try:
            if problem := writers.first(attempt.problem or None):
                raise OSError(problem)
            theirs, folder = writers.decide(lambda: self._open(attempt))
            if theirs:
                if _lacks_export(theirs, manifest):
                    self._write_export(attempt, folder)
                saved = Saved(step=manifest.step, time=time.time(), last=attempt.order.last)
                self._outcomes.append(SaveOutcome(manifest.era, saved))
                return
            with self._stream.current():
                fields = self._write(attempt, tensors, folder)
        except Exception as error:
            if writers.leads:
                with contextlib.suppress(Exception):
                    self.directory.discard(manifest.step, manifest.writer)
            if not attempt.abandoned:
                reason = str(error) if type(error) in (OSError, Fenced) else brief(error)
                fenced_by = error.args[0] if isinstance(error, Fenced) else ""
                overtaken = writers.leads and not fenced_by and self._was_overtaken(manifest, error)
                if not attempt.abandoned:  # Storage may have stalled meanwhile.
                    self._failed(manifest, reason, fenced_by, overtaken=overtaken)
            return
        if writers.leads:
            self._succeeded(attempt, fields)

    def _was_overtaken(self, ours: Manifest, error: Exception) -> bool:
        """Says whether a save failed only because another replica has saved the same step, or is finishing that."""
        with contextlib.suppress(Exception):
            if isinstance(error, FileExistsError):
                names = self.directory.store.list(self.directory.folder(ours.step))
                if any(name.startswith(MARKER) and name != MARKER + ours.writer for name in names):
                    return True
            theirs = self.directory.inspect(ours.step).manifest
            return bool(theirs and theirs.writer != ours.writer and theirs.lineage == ours.lineage)
        return False

    def _open(self, attempt: _Attempt) -> tuple[Manifest | None, str]:
        """Gives the checkpoint that is there already and serves, if any, and the name of the folder."""

        def tell(step: int, target: str, reason: str) -> None:
            self._emit(events.CHECKPOINT_SET_ASIDE, step, to=target, reason=reason)

        if not self._has_noted_folder:
            self._has_noted_folder = True
            note_folder(self._process.settings)
        manifest, exports = attempt.manifest, self._export.names if attempt.order.last and self._export else []
        theirs = self.directory.open_save(manifest, attempt.order, tell, exports, lambda: attempt.abandoned)
        if exports and (not theirs or _lacks_export(theirs, manifest)):
            self.directory.begin_export(manifest.step, manifest.writer, exports)
        return theirs, self.directory.folder(manifest.step)

    def _write_export(self, attempt: _Attempt, folder: str) -> dict[str, Part]:
        if not (attempt.order.last and self._export):
            return {}
        return self._export.write(attempt.shards, self.directory.store, folder, self._writers)

    def _write(self, attempt: _Attempt, tensors: dict[str, torch.Tensor], folder: str) -> dict[str, Any]:
        manifest, writers = attempt.manifest, self._writers
        stored = {stored_name(name, writers.rank): tensor for name, tensor in tensors.items()}
        parts, metadata = dcp.write(stored, self.directory.store, folder, manifest.writer, writers, attempt.weights)
        self._process.injector.at("save", lambda: manifest.step)
        parts |= self._write_export(attempt, folder)
        own_digest = self._state.digest(tensors) if attempt.digest is None else attempt.digest
        written = writers.gather((parts, manifest.record["data"], own_digest, attempt.abandoned))
        if any(abandoned for *_, abandoned in written):
            raise TimeoutError("training has gone on, and changed the tensors")
        manifest.files = {name: part for parts, *_ in written for name, part in parts.items()}
        if writers.leads:
            manifest.record["data"] = merged([data for _, data, *_ in written])
            if self._assets:
                self.directory.store.write(f"{folder}/{manifest.assets}", self._archive)
                manifest.files[manifest.assets] = Part.of(self._archive)
            manifest.time = round(time.time(), 3)
            self.directory.publish(manifest, metadata)
        layout = self._process.layout(DIGEST_VERSION)
        return {"digest": fingerprint([digest for _, _, digest, _ in written]), "layout": layout}

    def _succeeded(self, attempt: _Attempt, fields: dict[str, Any]) -> None:
        attempt.whole = True
        manifest, seconds = attempt.manifest, time.monotonic() - attempt.began
        blocked = seconds if attempt.blocked is None else attempt.blocked
        self._emit(
            events.CHECKPOINT_SAVED,
            manifest.step,
            lineage=manifest.lineage,
            generation=generation_number(attempt.order.generation),
            model_only=manifest.model_only,
            bytes=sum(part.size for part in manifest.files.values()),
            seconds=round(seconds, 4),
            blocked_seconds=round(blocked, 4),
            **fields,
        )
        saved = Saved(
            manifest.step, seconds, self._time_save(attempt, blocked, seconds), time.time(), attempt.order.last
        )
        self._outcomes.append(SaveOutcome(manifest.era, saved))
        if not self._pruning or self._pruning.done():
            self._pruning_since, self._may_prune = time.monotonic(), not attempt.abandoned
            self._pruning = in_background(functools.partial(self._prune, manifest.step, attempt.order.keeps), "pruning")

    def _prune(self, newest: int, back_to: tuple[int, ...]) -> None:
        keep = self._settings.keep_latest_k
        try:
            for step, reason in self.directory.prune(newest, keep, lambda: not self._may_prune, back_to=back_to):
                self._emit(events.CHECKPOINT_DELETED, step, reason=reason)
        except GivenUp:
            pass
        except Exception as error:
            self._warn(f"Old checkpoints stay for now: {brief(error)}")

    def _warn(self, message: str) -> None:
        self._process.history.emit(events.RUN_WARNING, message=message)

    def _failed(self, what: Manifest | Progress, reason: str, fenced_by: str = "", *, overtaken: bool = False) -> None:
        self._outcomes.append(SaveOutcome(what.era, fenced_by=fenced_by))
        if self._ranks.leads:
            self._emit(events.CHECKPOINT_FAILED, what.step, reason=reason, overtaken=overtaken)

    def _emit(self, event: str, step: int, **fields: Any) -> None:
        where = {"path": self.directory.url(step), "directory": self._process.location.directory}
        self._process.history.emit(event, step=step, **where, **fields)


def _lacks_export(theirs: Manifest, ours: Manifest) -> bool:
    return theirs.lineage == ours.lineage and INDEX not in theirs.files
