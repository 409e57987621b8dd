"""The checkpoints of a run. One protocol serves file systems and object stores, so none of it relies on a rename.

A writer puts a marker in `step-N/`, then its data files, then the manifest and DCP's `.metadata`, and at last removes
the marker. A checkpoint is whole when it has a manifest and that manifest's writer has no marker.

A file in `.generation/` is named after the newest generation, and holds the job's id. No older one may set aside,
publish or delete.

Only files that this run wrote are ever changed. Where `step-N/` is another's, the run uses `step-N.1/` in its place.
"""

import contextlib
import functools
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from titan_elastic import spool
from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.reader import read_compactly, segments
from titan_elastic.job.folder import RunFolder
from titan_elastic.protocol import requests
from titan_elastic.protocol.effects import Save
from titan_elastic.protocol.requests import Failure, Found, Rewind, Survey
from titan_elastic.storage import manifest as manifests
from titan_elastic.storage.manifest import Manifest, Part
from titan_elastic.storage.step_folder import (
    ASIDE,
    DCP_METADATA,
    EXPORT_LIST,
    MARKER,
    Condition,
    StepFolder,
    job_mark,
    mark_in,
    read_folder,
    writer_of,
)
from titan_elastic.storage.store import Store

DATA_NOTE = ".data-in"
"""In the folder of a checkpoint that is set aside, the name of the step's folder in which its data stayed."""
_STAND_IN = ".stands-in"
_DELETER = "delete"
_GENERATIONS = ".generation"
_INHERITED = f"{_GENERATIONS}/inherited.json"
_REWIND = "rewound.json"
_FOLDER_NOTE = "job/checkpoint-folder"
_NOT_FOLLOWED = "it is from a history that the job did not follow"


class Checkpoint(NamedTuple):
    step: int
    condition: Condition
    manifest: Manifest | None = None
    problem: str = ""
    foreign: bool = False
    """This run did not write it. It may be loaded, and is never changed."""

    def is_undone_by(self, rewind: Rewind) -> bool:
        return self.manifest is not None and rewind.undid(self.manifest.era, self.step)


class Fenced(Exception):
    """A newer generation of the job, which its argument names, has claimed the directory."""

    def __str__(self) -> str:
        return "the job was founded again since this replica got its state, so only the newer generation may save"


class GivenUp(Exception):
    """The replica has stopped waiting for this save or this pruning, and the job may have gone on without it."""


def folder_of(step: int) -> str:
    return f"step-{step}"


def checkpoint_location(settings: Settings) -> str:
    folder = settings.checkpoint.folder
    return folder if "://" in folder else os.path.normpath(RunFolder(settings).path / os.path.expanduser(folder))


def note_folder(settings: Settings) -> None:
    """Tells readers of the run folder where its checkpoints are."""
    spool.replace(RunFolder(settings).path / _FOLDER_NOTE, settings.checkpoint.folder)


def noted_folder(run_dir: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return (run_dir / _FOLDER_NOTE).read_text()
    return None


def directory_of_run(settings: Settings, below: str = "") -> "CheckpointDirectory":
    """Gives the run's checkpoint directory, or one below it.

    In the run's own folder, a checkpoint that names no job is the run's only if its history says so. A directory
    elsewhere is taken over as a whole.
    """
    run_dir, location = RunFolder(settings).path, checkpoint_location(settings)
    saved_here = functools.partial(_saved_lineages, run_dir) if Path(location).is_relative_to(run_dir) else None
    return CheckpointDirectory(f"{location.rstrip('/')}/{below}", saved_here)


def _saved_lineages(run_dir: Path) -> set[str]:
    lineages = set()
    for event in (event for files in segments(run_dir).values() for event in read_compactly(files)):
        if isinstance(event, dict) and event.get("storage"):
            raise OSError(f"cannot read {event['where']}")
        if isinstance(event, dict) and event["event"] == events.CHECKPOINT_SAVED:
            lineages.add(str(event.get("lineage")))
    return lineages


class CheckpointDirectory:
    def __init__(self, location: str | Store, saved_here: Callable[[], Collection[str]] | None = None) -> None:
        """`saved_here` gives the lineages that the run's history knows, for checkpoints that name no job."""
        self.store = Store(location) if isinstance(location, str) else location
        self._saved_here = saved_here
        self._generation = self._job = ""
        """Of the last claim or save."""
        self._named = ""
        """The generation whose claim is known to hold the job's id."""
        self._inherited: set[str] | None = None
        """The writers that are this run's, though they name no job."""
        self._suffixes: dict[int, int] = {}
        """By step, the number after the dot in its folder's name, as last seen."""
        self._resumable: dict[int, bool] = {}
        """By step, whether it is a milestone."""
        self._left_alone: set[int] = set()
        """The steps whose folders hold nothing to prune."""
        self._left_alone_in = "", Rewind()
        """The generation and the rewind for which that holds. After another, a step may be saved anew."""

    def folder(self, step: int) -> str:
        """Gives the step's folder as of the last call of `steps`. It does not ask the storage."""
        return folder_of(step) + (f".{suffix}" if (suffix := self._suffixes.get(step)) else "")

    def url(self, step: int) -> str:
        return self.store.url(self.folder(step))

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(0|[1-9]\d*)(?:\.([1-9]\d?))?", name) for name in self.store.list())
        found = dict(sorted((int(match[1]), int(match[2] or 0)) for match in matches if match))
        for step, suffix in found.items():
            if suffix > self._suffixes.get(step, 0):  # Never back: this listing may be older than a save's.
                self._suffixes[step] = suffix
        return list(found)

    def inspect(self, step: int) -> Checkpoint:
        """Judges a checkpoint by its manifest alone. `damage` reads the data."""
        found = self._read(step)
        manifest = found.manifest if found.condition == "whole" else None
        return Checkpoint(step, found.condition, manifest, found.problem, found.foreign)

    def confirm_loss(self, step: int) -> None:
        """Raises OSError unless a checkpoint has really lost a file. A mount that is away has no files either."""
        if not self.steps():
            raise OSError(f"{self.store.location} had checkpoints a moment ago, and has none now")
        if manifest := self.inspect(step).manifest:
            try:
                for name in manifest.files:
                    self.store.size(f"{self.folder(step)}/{name}")
            except FileNotFoundError:
                return
            raise OSError(f"a file of {self.url(step)} was missing for a moment, or is missing on one host")

    def survey(self) -> list[Checkpoint]:
        return [found for step in self.steps() if (found := self.inspect(step)).condition != "absent"]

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
            match request:
                case requests.SetAside() if request.step in self.steps():
                    return self.set_aside(request.step)
                case requests.NoteRewind():
                    self.note_rewind(request.rewind)
                case requests.DeleteLeftover():
                    self.delete(request.step)
        except Fenced as fenced:
            return Failure("fenced", fenced.args[0])
        return None

    def look(self) -> Survey:
        """Gives all that the protocol needs to choose a checkpoint."""
        found = [
            Found(step, self.url(step), condition, manifest.era, manifest.model_only)
            if manifest
            else Found(step, self.url(step), condition, problem=problem)
            for step, condition, manifest, problem, _ in self.survey()
            if condition != "absent"
        ]
        claims, job = self._claims(), ""
        for claim in reversed(claims):
            with contextlib.suppress(FileNotFoundError, ValueError):  # A newer claim may just have replaced it.
                job = job or self.store.read(f"{_GENERATIONS}/{claim}").decode()
        return Survey(self.store.location, found, self.last_rewind(), max(claims, default=""), job)

    def generation(self) -> str:
        """Gives the newest that has claimed the directory."""
        return max(self._claims(), default="")

    def claim(self, generation: str) -> None:
        """Makes sure that the directory is this generation's. Raises Fenced."""
        claims = self._check_fence(generation)
        if self._job and self._inherited is None:
            self._inherited = self._inherit()
        own = f"{_GENERATIONS}/{generation}"
        if max(claims, default="") < generation:
            self.store.write(own, self._job.encode())
            for older in claims:
                self.store.remove(f"{_GENERATIONS}/{older}")
        elif generation and self._job and self._named != generation and not self.store.read(own):
            self.store.write(own, self._job.encode())  # It was claimed before the job had an id.
        self._named = generation if self._job else ""

    def open_save(
        self,
        manifest: Manifest,
        order: Save,
        tell: Callable[[int, str, str], None],
        exports: Collection[str] = (),
        given_up: Callable[[], bool] = lambda: False,
    ) -> Manifest | None:
        """Makes room for a checkpoint, or gives the one that is there already and serves in its place. Raises Fenced.

        `tell` gets the step and the new path of a checkpoint that is set aside, and the reason. `exports` names the
        files of the export that goes with the checkpoint. A save that is `given_up` takes nothing from another.
        """
        self._generation, self._job = order.generation, order.job
        if order.rewind is not None:
            self._catch_up(manifest, order.rewind, tell, given_up)
        self.claim(order.generation)
        self.steps()
        found = self._read(manifest.step)
        others = set(found.names) - found.exported if exports else set()
        if found.foreign or any(name in exports or name.endswith(".safetensors") for name in others):
            self._step_aside(manifest.step)
            found = self._read(manifest.step)
        theirs = found.manifest if found.condition == "whole" else None
        serves = theirs and theirs.lineage == manifest.lineage and (manifest.model_only or not theirs.model_only)
        if theirs and (order.alone or serves):
            return theirs
        if found.condition in ("whole", "damaged") and (target := self.set_aside(manifest.step, given_up)):
            tell(manifest.step, target, found.problem or _NOT_FOLLOWED)
        self.begin(manifest.step, manifest.writer, take_over=order.take_over, given_up=given_up)
        return None

    def begin_export(self, step: int, writer: str, names: Collection[str]) -> None:
        """Lists an export's files as this run's, before they are written."""
        folder = self.folder(step)
        self.store.write(f"{folder}/{writer}{EXPORT_LIST}", json.dumps(sorted(names)).encode())
        for name in sorted(self._read(step).exported - set(names)):
            if name.endswith(".safetensors"):  # Of an export that was cut short, under another layout.
                self.store.remove(f"{folder}/{name}")

    def prune(
        self, newest: int, keep: int, given_up: Callable[[], bool] = lambda: False, *, back_to: Collection[int] = ()
    ) -> Iterator[tuple[int, str]]:
        """Deletes what the whole checkpoint `newest` has made useless, and says what and why. Raises GivenUp.

        For each step in `back_to`, it keeps the newest checkpoint that is not beyond that.
        """
        self.claim(self._generation)
        rewind, own = self.last_rewind(), self.inspect(newest)
        if not own.manifest or own.is_undone_by(rewind):
            return
        if self._left_alone_in != (self._generation, rewind):
            self._left_alone, self._left_alone_in = set(), (self._generation, rewind)
        steps = [step for step in self.steps() if step <= newest]
        self._resumable = {step: self._resumable[step] for step in self._resumable.keys() & set(steps) - {newest}}
        for step in sorted(set(steps) - self._resumable.keys() - self._left_alone):
            found = self.inspect(step)
            if found.foreign or found.condition == "absent":
                self._left_alone.add(step)
            elif found.manifest and not found.manifest.model_only and not found.is_undone_by(rewind):
                self._resumable[step] = found.manifest.milestone
            elif found.condition == "leftover" and step < newest:
                self.delete(step, given_up)
                yield step, "leftover"
        needed = {max((step for step in self._resumable if step <= each), default=0) for each in back_to}
        for step in sorted(self._resumable)[:-keep] if keep else ():
            # Another replica may have written this step anew since it was read, after a rewind.
            old = None if self._resumable[step] or step in needed else self.inspect(step)
            if old and not old.foreign and not (old.manifest and old.manifest.milestone):
                self.delete(step, given_up)
                del self._resumable[step]
                yield step, "checkpoint.keep_latest_k"

    def begin(self, step: int, writer: str, *, take_over: bool, given_up: Callable[[], bool] = lambda: False) -> None:
        """Taking over removes an earlier writer's marker, so that one cannot finish if it was only frozen."""
        self.store.write(f"{self.folder(step)}/{MARKER}{writer}", b"")
        if take_over:
            if (found := self._read(step)).condition == "whole":  # The marker's write may have stalled for long.
                raise FileExistsError(f"another replica has saved step {step} meanwhile")
            if earlier := found.own - {MARKER + writer}:
                self._check_still_wanted(given_up)
                self._remove(step, earlier)

    def publish(self, manifest: Manifest, metadata: bytes) -> None:
        folder, marker = self.folder(manifest.step), MARKER + manifest.writer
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
        found = self._read(step)
        # The export's files may be another writer's too, so they stay, and their list with them.
        names = {name for name in found.names if writer_of(name) == writer} - {writer + EXPORT_LIST}
        if found.manifest and found.manifest.writer == writer:
            if found.condition == "whole":
                return  # It failed after it was whole.
            self.store.remove(f"{self.folder(step)}/{DCP_METADATA}")
            names.add(manifests.NAME)
        elif found.condition == "leftover" and [n for n in found.names if n.startswith(MARKER)] == [MARKER + writer]:
            names |= found.own
        self._remove(step, names)
        self.store.remove_if_empty(self.folder(step))

    def delete(self, step: int, given_up: Callable[[], bool] = lambda: False) -> None:
        """Deletes this run's files under a marker, so that a delete that is cut short leaves a leftover, not damage."""
        names, marker = self._read(step).own, f"{self.folder(step)}/{MARKER}{_DELETER}"
        self._check_still_wanted(given_up)
        if names and not any(name.startswith(MARKER) for name in names):
            self.store.write(marker, b"")
            names.add(MARKER + _DELETER)
            try:
                self._check_still_wanted(given_up)
            except (Fenced, GivenUp):  # The marker's write has stalled.
                self.store.remove(marker)
                raise
        self._remove(step, names)
        self.store.remove_if_empty(self.folder(step))

    def set_aside(self, step: int, given_up: Callable[[], bool] = lambda: False) -> str | None:
        """Takes a checkpoint out of use, and gives its new path. Another's stays where it is, and is passed over."""
        found, folder = self._read(step), self.folder(step)
        self._check_still_wanted(given_up)
        if found.foreign:
            self._step_aside(step)
        if not found.own:
            return None
        target = f"set-aside/{folder_of(step)}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:4]}"
        if found.own != set(found.names) or not self.store.rename(folder, target):
            self._set_files_aside(step, found, target, given_up)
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

    def _catch_up(
        self, new: Manifest, rewind: Rewind, tell: Callable[[int, str, str], None], given_up: Callable[[], bool]
    ) -> None:
        """Brings the directory of a replica that was away into line with the job, which is about to save `new`."""
        missed_a_founding = max(self._check_fence(self._generation), default="") < self._generation
        if (own := self.last_rewind()) != rewind and (missed_a_founding or own.era <= rewind.era):
            self.note_rewind(rewind)
        for found in self.survey() if missed_a_founding else ():
            of_another_era = found.manifest and (found.manifest.era > new.era or found.is_undone_by(rewind))
            astray = found.condition != "leftover" and (found.step > new.step or of_another_era)
            if astray and (target := self.set_aside(found.step, given_up)):
                tell(found.step, target, _NOT_FOLLOWED)

    def _claims(self) -> list[str]:
        """Leaves out what file servers and copying tools put into a folder."""
        return [name for name in self.store.list(_GENERATIONS) if re.fullmatch(r"[0-9]{8}-\w+", name)]

    def _check_fence(self, generation: str) -> list[str]:
        """Gives the claims. Raises Fenced if one is newer."""
        claims = self._claims() if generation else []
        if (newest := max(claims, default="")) > generation:
            raise Fenced(newest)
        return claims

    def _check_still_wanted(self, given_up: Callable[[], bool]) -> None:
        """Comes right before a removal, since any earlier call may have stalled while the job went on."""
        self._check_fence(self._generation)
        if given_up():
            raise GivenUp

    def _read(self, step: int) -> StepFolder:
        """Looks twice before it says `damaged`: another replica may have saved between the listing and the read."""
        read = functools.partial(read_folder, self.store, self.folder(step), step, self._owns)
        return read() if (found := read()).condition == "damaged" else found

    def _owns(self, writer: str) -> bool:
        if not self._job or writer == _DELETER:
            return True
        if mark := mark_in(writer):
            return mark == job_mark(self._job)
        return self._inherited is None or writer in self._inherited

    def _inherit(self) -> set[str]:
        """Gives the writers of earlier releases that are this run's. They are listed once, so a later copy is not."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return set(json.loads(self.store.read(_INHERITED)))
        folders = [self._read(step) for step in self.steps()]
        unmarked = any(each.manifest and not mark_in(each.manifest.writer) for each in folders)
        known = self._saved_here() if unmarked and self._saved_here else None
        folders = [each for each in folders if known is None or not each.manifest or each.manifest.lineage in known]
        writers = {writer for each in folders for name in each.own if (writer := writer_of(name))}
        self.store.replace(_INHERITED, json.dumps(sorted(writers)).encode())
        return writers

    def _step_aside(self, step: int) -> None:
        """Turns to the step's next folder, since this one is another's."""
        suffix = self._suffixes.get(step, 0) + 1
        note = f"The run uses this folder in place of {self.folder(step)}, which has files that it did not write.\n"
        self.store.write(f"{folder_of(step)}.{suffix}/{_STAND_IN}", note.encode())
        self._suffixes[step] = suffix

    def _set_files_aside(self, step: int, found: StepFolder, target: str, given_up: Callable[[], bool]) -> None:
        """Moves the small files. The data moves only where that takes no copy, and else stays under a marker."""
        store, folder = self.store, self.folder(step)
        unfinished = {writer_of(name) for name in found.own if name.startswith(MARKER)}
        data = {name for name in found.own if (writer := writer_of(name)) and writer not in unfinished}
        writers = {str(writer_of(name)) for name in data} | ({found.manifest.writer} if found.manifest else set())
        shards = {name for name in found.own & found.exported if name.endswith(".safetensors")}
        small = {name for name in found.own - shards if writer_of(name) is None}
        for name in sorted(small):
            store.write(f"{target}/{name}", store.read(f"{folder}/{name}"))
        store.write(f"{target}/{DATA_NOTE}", folder.encode())
        for writer in sorted(writers):
            store.write(f"{folder}/{ASIDE}{writer}", target.encode())
        self._check_still_wanted(given_up)
        self._remove(step, small)
        if all(store.rename(f"{folder}/{name}", f"{target}/{name}") for name in sorted(data | shards)):
            store.remove(f"{target}/{DATA_NOTE}")
            self._remove(step, {ASIDE + writer for writer in writers})
        elif shards:  # A later export of this step may replace them.
            store.write(f"{folder}/{min(writers)}{EXPORT_LIST}", json.dumps(sorted(shards)).encode())
        self.delete(step, given_up)

    def _remove(self, step: int, names: Collection[str]) -> None:
        # The manifest goes first and the markers last, so that no state in between passes for whole.
        # An export's list outlasts its files.
        def rank(name: str) -> tuple[bool, bool, bool, str]:
            return name != manifests.NAME, name.startswith(MARKER), name.endswith(EXPORT_LIST), name

        for name in sorted(names, key=rank):
            self.store.remove(f"{self.folder(step)}/{name}")


def damage(store: Store, name: str, expected: Part, *, weights_only: bool = False) -> str | None:
    """Says what is wrong with a file. `weights_only` reads just the weights, where they have a checksum."""
    try:
        if weights_only and expected.weights and store.size(name) == expected.size:
            expected = expected.weights
            found = store.measure(name, expected.size)
        else:
            found = store.measure(name)
    except FileNotFoundError:
        return f"{os.path.basename(name)} is missing"
    if found.size != expected.size:
        return f"{os.path.basename(name)} has {found.size} bytes, not {expected.size}"
    return None if found.xxh3 == expected.xxh3 else f"{os.path.basename(name)} was altered"
