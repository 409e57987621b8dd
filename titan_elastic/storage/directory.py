"""The checkpoints of a run. One protocol serves file systems and object stores, so none of it relies on a rename.

A writer puts a marker in `step-N/`, then its data files, then the manifest and DCP's `.metadata`, and at last removes
the marker. A checkpoint is whole when it has a manifest and that manifest's writer has no marker.

A file in `.generation/` is named after the newest generation, and holds the job's id. No older one may set aside,
publish or delete.
"""

import contextlib
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.job.folder import RunFolder, write_whole
from titan_elastic.protocol import requests
from titan_elastic.protocol.effects import Save
from titan_elastic.protocol.requests import Failure, Found, Rewind, Survey
from titan_elastic.storage import manifest as manifests
from titan_elastic.storage.manifest import Manifest, Part
from titan_elastic.storage.store import Store

DCP_METADATA = ".metadata"
_MARKER = ".writing-"
_GENERATIONS = ".generation"
_REWIND = "rewound.json"
_FOLDER_NOTE = "job/checkpoint-folder"
_NOT_FOLLOWED = "it is from a history that the job did not follow"


class Checkpoint(NamedTuple):
    step: int
    condition: Literal["whole", "leftover", "damaged"]
    manifest: Manifest | None = None
    problem: str = ""

    def is_undone_by(self, rewind: Rewind) -> bool:
        return self.manifest is not None and rewind.undid(self.manifest.era, self.step)


class Fenced(Exception):
    """A newer generation of the job, which its argument names, has claimed the directory."""

    def __str__(self) -> str:
        return "the job was founded again since this replica got its state, so only the newer generation may save"


def folder_of(step: int) -> str:
    return f"step-{step}"


def checkpoint_location(settings: Settings) -> str:
    folder = settings.checkpoint.folder
    return folder if "://" in folder else os.path.normpath(RunFolder(settings).path / os.path.expanduser(folder))


def note_folder(settings: Settings) -> None:
    """Tells readers of the run folder where its checkpoints are."""
    run_dir, folder = RunFolder(settings).path, settings.checkpoint.folder
    if noted_folder(run_dir) != folder:
        with contextlib.suppress(OSError):
            write_whole(run_dir / _FOLDER_NOTE, folder)


def noted_folder(run_dir: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return (run_dir / _FOLDER_NOTE).read_text()
    return None


class CheckpointDirectory:
    def __init__(self, location: str | Store) -> None:
        self.store = Store(location) if isinstance(location, str) else location
        self._generation = self._job = ""
        """Of the last claim or save."""
        self._resumable: dict[int, bool] = {}
        """By step, whether it is a milestone."""

    def url(self, step: int) -> str:
        return self.store.url(folder_of(step))

    def steps(self) -> list[int]:
        return sorted(
            int(match[1]) for name in self.store.list() if (match := re.fullmatch(r"step-(0|[1-9]\d*)", name))
        )

    def inspect(self, step: int) -> Checkpoint:
        """By its manifest alone. `damage` reads the data."""
        names = self.store.list(folder_of(step))
        unfinished = not names or any(name.startswith(_MARKER) for name in names)
        try:
            manifest = Manifest.decode(self.store.read(f"{folder_of(step)}/{manifests.NAME}"), self.url(step))
        except (FileNotFoundError, NotADirectoryError):
            problem = (
                f"it has no {manifests.NAME} (for a checkpoint of plain TorchTitan, use checkpoint.initial_load_path)"
            )
        except ValueError as error:
            problem = f"{manifests.NAME} is damaged: {str(error).splitlines()[0]}"
        else:
            if _MARKER + manifest.writer in names:
                return Checkpoint(step, "leftover")
            if manifest.step != step:
                return Checkpoint(step, "damaged", problem=f"its manifest is that of step {manifest.step}")
            if missing := sorted(set(manifest.files) - set(names)):
                return Checkpoint(step, "damaged", problem=f"{missing[0]} is missing")
            return Checkpoint(step, "whole", manifest)
        return Checkpoint(step, "leftover" if unfinished else "damaged", problem=problem)

    def survey(self) -> list[Checkpoint]:
        return [self.inspect(step) for step in self.steps()]

    def serve(self, request: requests.Request) -> Survey | Failure | str | None:
        """Does what the protocol asks of the directory."""
        if isinstance(request, requests.SurveyCheckpoints):
            return self.look()
        if isinstance(request, requests.ClaimGeneration):
            self._generation, self._job = request.generation, request.job
        try:
            if isinstance(request, requests.DeleteLeftover):  # With no write: it may be what fills the disk.
                self._check_fence(self._generation)
            else:
                self.claim(self._generation)
        except Fenced as fenced:
            return Failure("fenced", fenced.args[0])
        match request:
            case requests.SetAside() if request.step in self.steps():
                return self.set_aside(request.step)
            case requests.NoteRewind():
                self.note_rewind(request.rewind)
            case requests.DeleteLeftover():
                self.delete(request.step)
        return None

    def look(self) -> Survey:
        """Gives all that the protocol needs to choose a checkpoint."""
        found = [
            Found(step, self.url(step), condition, manifest.era, manifest.model_only)
            if manifest
            else Found(step, self.url(step), condition, problem=problem)
            for step, condition, manifest, problem in self.survey()
        ]
        claims, job = self._claims(), ""
        for claim in reversed(claims):
            with contextlib.suppress(FileNotFoundError, ValueError):  # A newer claim may just have replaced it.
                job = job or self.store.read(f"{_GENERATIONS}/{claim}").decode()
        return Survey(self.store.location, found, self.last_rewind(), max(claims, default=""), job)

    def claim(self, generation: str) -> None:
        """Makes sure that the directory is this generation's. Raises Fenced."""
        claims = self._check_fence(generation)
        if max(claims, default="") < generation:
            self.store.write(f"{_GENERATIONS}/{generation}", self._job.encode())
            for older in claims:
                self.store.remove(f"{_GENERATIONS}/{older}")

    def open_save(self, manifest: Manifest, order: Save, tell: Callable[[int, str, str], None]) -> Manifest | None:
        """Makes room for a checkpoint, or gives the one that is there already and serves in its place. Raises Fenced.

        `tell` gets the step and the new path of a checkpoint that is set aside, and the reason.
        """
        self._generation, self._job = order.generation, order.job
        if order.rewind is not None:
            self._catch_up(manifest.step, order.rewind, tell)
        self.claim(order.generation)
        found = self.inspect(manifest.step)
        theirs = found.manifest
        serves = theirs and theirs.lineage == manifest.lineage and (manifest.model_only or not theirs.model_only)
        if theirs and (order.alone or serves):
            return theirs
        if found.condition != "leftover":
            tell(manifest.step, self.set_aside(manifest.step), found.problem or _NOT_FOLLOWED)
        self.begin(manifest.step, manifest.writer, take_over=order.take_over)
        return None

    def prune(self, newest: int, keep: int) -> Iterator[tuple[int, str]]:
        """Deletes what the whole checkpoint `newest` has made useless, and says what and why."""
        self.claim(self._generation)
        rewind, own = self.last_rewind(), self.inspect(newest)
        if not own.manifest or own.is_undone_by(rewind):
            return
        steps = [step for step in self.steps() if step <= newest]
        self._resumable = {step: self._resumable[step] for step in self._resumable.keys() & set(steps) - {newest}}
        for step in set(steps) - self._resumable.keys():
            found = self.inspect(step)
            if found.manifest and not found.manifest.model_only and not found.is_undone_by(rewind):
                self._resumable[step] = found.manifest.milestone
            elif found.condition == "leftover" and step < newest:
                self.delete(step)
                yield step, "leftover"
        for step in sorted(self._resumable)[:-keep] if keep else ():
            # Another replica may have written this step anew since it was read, after a rewind.
            if not self._resumable[step] and not ((old := self.inspect(step).manifest) and old.milestone):
                self.delete(step)
                yield step, "checkpoint.keep_latest_k"

    def begin(self, step: int, writer: str, *, take_over: bool) -> None:
        """Taking over removes an earlier writer's marker, so that one cannot finish if it was only frozen."""
        self.store.write(f"{folder_of(step)}/{_MARKER}{writer}", b"")
        if take_over:
            self._empty(step, keep=_MARKER + writer)

    def publish(self, manifest: Manifest, metadata: bytes) -> None:
        folder, marker = folder_of(manifest.step), _MARKER + manifest.writer
        self.claim(self._generation)
        if marker not in self.store.list(folder):
            raise FileExistsError(f"another replica took over the save of step {manifest.step}")
        self.store.write(f"{folder}/{manifests.NAME}", manifest.encode(), exclusive=True)
        self.store.write(f"{folder}/{DCP_METADATA}", metadata, exclusive=True)
        self.store.remove(f"{folder}/{marker}")
        # It may have stalled after the first look, and been taken over since.
        if not (found := self.inspect(manifest.step).manifest) or found.writer != manifest.writer:
            raise FileExistsError(f"another replica took over the save of step {manifest.step}")
        self.store.sync(folder)
        self.store.sync("")

    def discard(self, step: int, writer: str) -> None:
        """Removes what a failed save wrote, and nothing of another writer's."""
        folder = folder_of(step)
        names = self.store.list(folder)
        found = self.inspect(step)
        if found.manifest and found.manifest.writer == writer:
            return  # It failed after it was whole.
        if self._writer_of(step) == writer:
            self.store.remove(f"{folder}/{DCP_METADATA}")
            self.store.remove(f"{folder}/{manifests.NAME}")
        elif found.condition == "leftover" and [n for n in names if n.startswith(_MARKER)] == [_MARKER + writer]:
            self._empty(step, keep=_MARKER + writer)
        for name in [*(name for name in names if name.startswith(writer)), _MARKER + writer]:
            self.store.remove(f"{folder}/{name}")
        self.store.remove_if_empty(folder)

    def delete(self, step: int) -> None:
        """Under a marker, so that a delete that is cut short leaves a leftover, not what looks like damage."""
        folder = folder_of(step)
        marker = next((name for name in self.store.list(folder) if name.startswith(_MARKER)), None)
        if marker is None:
            marker = _MARKER + "delete"
            self.store.write(f"{folder}/{marker}", b"")
        self._empty(step, keep=marker)
        self.store.remove(f"{folder}/{marker}")
        self.store.remove_if_empty(folder)

    def set_aside(self, step: int) -> str:
        target = f"set-aside/{folder_of(step)}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
        self.store.move_or_copy(folder_of(step), target)
        if self.store.list(folder_of(step)):
            self.delete(step)
        return self.store.url(target)

    def last_rewind(self) -> Rewind:
        try:
            return Rewind(**json.loads(self.store.read(_REWIND)))
        except FileNotFoundError:
            return Rewind()
        except (ValueError, TypeError):
            raise BadInput(f"{self.store.url(_REWIND)} is damaged. Delete it, and unset checkpoint.load_step") from None

    def note_rewind(self, rewind: Rewind) -> None:
        self.store.replace(_REWIND, json.dumps(rewind._asdict()).encode())

    def _catch_up(self, step: int, rewind: Rewind, tell: Callable[[int, str, str], None]) -> None:
        """Brings the directory of a replica that was away into line with the job, which is at `step`."""
        missed_a_founding = max(self._check_fence(self._generation), default="") < self._generation
        if (own := self.last_rewind()) != rewind and own.era <= rewind.era:
            self.note_rewind(rewind)
        for found in self.survey() if missed_a_founding else ():
            if found.condition != "leftover" and (found.step > step or found.is_undone_by(rewind)):
                tell(found.step, self.set_aside(found.step), _NOT_FOLLOWED)

    def _claims(self) -> list[str]:
        """Leaves out what file servers and copying tools put into a folder."""
        return [name for name in self.store.list(_GENERATIONS) if re.fullmatch(r"[0-9]{8}-\w+", name)]

    def _check_fence(self, generation: str) -> list[str]:
        """Gives the claims. Raises Fenced if one is newer."""
        claims = self._claims() if generation else []
        if (newest := max(claims, default="")) > generation:
            raise Fenced(newest)
        return claims

    def _writer_of(self, step: int) -> str | None:
        try:
            return Manifest.decode(self.store.read(f"{folder_of(step)}/{manifests.NAME}"), self.url(step)).writer
        except (FileNotFoundError, ValueError):
            return None

    def _empty(self, step: int, keep: str) -> None:
        folder = folder_of(step)
        # The manifest goes first and the markers last, so that no state in between passes for whole.
        for name in sorted(
            self.store.list(folder), key=lambda name: (name != manifests.NAME, name.startswith(_MARKER))
        ):
            if name != keep:
                self.store.remove(f"{folder}/{name}")


def damage(store: Store, name: str, expected: Part) -> str | None:
    try:
        found = store.measure(name)
    except FileNotFoundError:
        return f"{os.path.basename(name)} is missing"
    if found.size != expected.size:
        return f"{os.path.basename(name)} has {found.size} bytes, not {expected.size}"
    return None if found == expected else f"{os.path.basename(name)} was altered"
