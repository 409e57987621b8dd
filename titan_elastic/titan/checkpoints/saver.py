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

from titan_elastic.history import events
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.cadence import Cadence
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import Save, SaveOutcome
from titan_elastic.protocol.positions import merged
from titan_elastic.protocol.progress import Progress, fingerprint, generation_number
from titan_elastic.protocol.saves import Saved
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.storage.directory import CheckpointDirectory, Fenced, folder_of, note_folder
from titan_elastic.storage.manifest import Blueprint, Manifest, Part
from titan_elastic.titan import ON_CPU
from titan_elastic.titan.checkpoints import dcp, hf_assets
from titan_elastic.titan.checkpoints.hf_export import Export
from titan_elastic.titan.models.hf_convert import INDEX, Tensors
from titan_elastic.titan.state import RANDOM, TrainingState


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
    abandoned: bool = False
    future: Future[None] | None = None


class Saver:
    def __init__(self, process: Process, state: TrainingState, ranks: Ranks, directory: CheckpointDirectory) -> None:
        self._process = process
        self._settings = settings = process.settings.checkpoint
        self._state = state
        self._ranks = ranks
        # A group of its own, because the saving thread runs beside the training thread.
        self._writers = Ranks(settings.timeout_seconds, "checkpoint.timeout_seconds", process.monitor)
        self.directory = directory
        self._stage = dcp.Stage(pinned=settings.async_mode == "async_with_pinned_mem" and not ON_CPU)
        self._cadence = Cadence(process)
        self._attempt: _Attempt | None = None
        self._outcomes: deque[SaveOutcome] = deque()
        self._blueprint: Blueprint | None = None
        self._assets: hf_assets.Files = {}
        self._export: Export | None = None
        self._prepare_exports()

    def status(self) -> tuple[bool, tuple[SaveOutcome, ...]]:
        self._wait(0)
        # In this order, since a save may end in between.
        saving = self._under_way() and not (self._attempt and self._attempt.abandoned)
        return saving, tuple(self._outcomes.popleft() for _ in range(len(self._outcomes)))

    def drain(self) -> None:
        self._wait(self._settings.timeout_seconds)
        self._ranks.gather(None, self._settings.timeout_seconds)

    def save(self, order: Save) -> None:
        self.drain()
        if any(self._ranks.gather(self._under_way())):
            self._failed(self._state.progress, "an earlier save is still stuck in the storage")
        else:
            self._begin(order)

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
        if model_only := last and self._settings.last_save_model_only:
            dtype = getattr(torch, self._settings.export_dtype)
            tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in state.weights().items()}
        else:
            tensors = self._stage.copy(self._contents()) if background else self._contents()
        manifest = Manifest(
            writer=self._ranks.broadcast(uuid.uuid4().hex[:8]),
            **progress.model_dump(include={"era", "step", "lineage"}),
            model_only=model_only,
            milestone=order.milestone,
            ranks=self._ranks.size,
            model=self._blueprint,
            record=state.record(),
        )
        blocked = time.monotonic() - began if background else None
        attempt = self._attempt = _Attempt(manifest, began, order, blocked)
        if last and self._export:
            attempt.shards = self._export.gather()
        attempt.future = in_background(functools.partial(self._run, attempt, tensors), "checkpoint")
        if not background:
            self.drain()

    def _contents(self) -> dict[str, torch.Tensor]:
        return self._state.distributed()

    def _time_save(self, attempt: _Attempt, blocked: float, seconds: float) -> int:
        return self._cadence.after_save(attempt.manifest.step, blocked, seconds, attempt.order.step_seconds)

    def _under_way(self) -> bool:
        return bool(self._attempt and self._attempt.future and not self._attempt.future.done())

    def _wait(self, seconds: float) -> None:
        attempt = self._attempt
        if attempt and attempt.future and not attempt.abandoned:
            left = attempt.began + self._settings.timeout_seconds - time.monotonic()
            if not wait([attempt.future], max(min(seconds, left), 0)).done and left <= seconds:
                attempt.abandoned = True
                self._failed(attempt.manifest, "it outlasted checkpoint.timeout_seconds")

    def _run(self, attempt: _Attempt, tensors: dict[str, torch.Tensor]) -> None:
        manifest, writers = attempt.manifest, self._writers
        try:
            if theirs := writers.decide(lambda: self._open(attempt)):
                if theirs.lineage == manifest.lineage and INDEX not in theirs.files:
                    self._write_export(attempt)
                saved = Saved(step=manifest.step, time=time.time(), last=attempt.order.last)
                self._outcomes.append(SaveOutcome(manifest.era, saved))
                return
            fields = self._write(attempt, tensors)
        except Exception as error:
            if writers.leads:
                with contextlib.suppress(Exception):
                    self.directory.discard(manifest.step, manifest.writer)
            if not attempt.abandoned:
                reason = str(error) if type(error) in (OSError, Fenced) else brief(error)
                self._failed(manifest, reason, fenced_by=error.args[0] if isinstance(error, Fenced) else "")
            return
        if writers.leads:
            self._succeeded(attempt, fields)

    def _open(self, attempt: _Attempt) -> Manifest | None:
        def tell(step: int, target: str, reason: str) -> None:
            self._emit(events.CHECKPOINT_SET_ASIDE, step, to=target, reason=reason)

        note_folder(self._process.settings)
        return self.directory.open_save(attempt.manifest, attempt.order, tell)

    def _write_export(self, attempt: _Attempt) -> dict[str, Part]:
        if not (attempt.order.last and self._export):
            return {}
        return self._export.write(attempt.shards, self.directory.store, folder_of(attempt.manifest.step), self._writers)

    def _write(self, attempt: _Attempt, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        manifest, writers = attempt.manifest, self._writers
        stored = {stored_name(name, writers.rank): tensor for name, tensor in tensors.items()}
        parts, metadata = dcp.write(stored, self.directory.store, folder_of(manifest.step), manifest.writer, writers)
        self._process.injector.at("save", lambda: manifest.step)
        parts |= self._write_export(attempt)
        written = writers.gather((parts, manifest.record["data"], self._state.digest(tensors), attempt.abandoned))
        if any(abandoned for *_, abandoned in written):
            raise TimeoutError("training has gone on, and changed the tensors")
        manifest.files = {name: part for parts, *_ in written for name, part in parts.items()}
        if writers.leads:
            manifest.record["data"] = merged([data for _, data, *_ in written])
            if self._assets:
                self.directory.store.write(f"{folder_of(manifest.step)}/{manifest.assets}", self._archive)
                manifest.files[manifest.assets] = Part.of(self._archive)
            self.directory.publish(manifest, metadata)
        return {"digest": fingerprint([digest for _, _, digest, _ in written]), "layout": self._process.layout}

    def _succeeded(self, attempt: _Attempt, fields: dict[str, Any]) -> None:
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
        try:
            for step, reason in self.directory.prune(manifest.step, self._settings.keep_latest_k):
                self._emit(events.CHECKPOINT_DELETED, step, reason=reason)
        except Exception as error:
            self._warn(f"Old checkpoints stay for now: {brief(error)}")

    def _warn(self, message: str) -> None:
        self._process.history.emit(events.RUN_WARNING, message=message)

    def _failed(self, what: Manifest | Progress, reason: str, fenced_by: str = "") -> None:
        self._outcomes.append(SaveOutcome(what.era, fenced_by=fenced_by))
        if self._ranks.leads:
            self._emit(events.CHECKPOINT_FAILED, what.step, reason=reason)

    def _emit(self, event: str, step: int, **fields: Any) -> None:
        self._process.history.emit(event, step=step, path=self.directory.url(step), **fields)
