"""Tells an empty mount point from a new folder, so that a run does not start again from step 0 below a missing mount.

Two sources say that a mount belongs above a folder: /etc/fstab, and a note of where the folder lay at an earlier
start. A note cannot be kept on the mount itself, so it goes in the user's state folder, and in the run folder.
"""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import wait
from pathlib import Path

import psutil

from titan_elastic.config.schema import Settings
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder, write_whole
from titan_elastic.job.known_inputs import Missing
from titan_elastic.storage.directory import checkpoint_location

FSTAB = Path("/etc/fstab")
_NOTE_SECONDS = 2.0


class Unwritable(Missing):
    """The folder that `key` names cannot be written, or must not be, since its mount is missing."""

    def __init__(self, key: str, folder: Path, trouble: str, *, surely: bool) -> None:
        super().__init__(f"{key} is {folder}, and {trouble}")
        self.key, self.surely = key, surely


def check_mounts(settings: Settings) -> None:
    """Raises Unwritable if the run folder or the checkpoint directory holds no run, and a mount above it is missing."""
    run = RunFolder(settings)
    for key, folder in _folders(settings).items():
        real = Path(os.path.realpath(folder))
        below = _mount_point_of(real)
        for point, source in _expected(folder, real, run):
            is_missing = real.is_relative_to(point) and not below.is_relative_to(point)
            if is_missing and not (run.has_run if folder == run.path else _has_checkpoints(folder)):
                raise Unwritable(key, folder, f"nothing is mounted at {point}. Mount it, or {source}", surely=True)


def note_mounts(settings: Settings) -> None:
    """Notes the mount on which each folder lies. A thread does that, and its errors cost only the note."""

    def note() -> None:
        for folder in _folders(settings).values():
            point = _mount_point_of(Path(os.path.realpath(folder)))
            for path in _notes(folder, RunFolder(settings)) if point != point.parent else ():
                with contextlib.suppress(OSError):
                    if _read(path) != str(point):
                        write_whole(path, str(point))

    in_background(note, "mounts")


def _folders(settings: Settings) -> dict[str, Path]:
    folders = {"job.dump_folder": RunFolder(settings).path}
    if settings.checkpoint.enable and "://" not in (location := checkpoint_location(settings)):
        folders["checkpoint.folder"] = Path(location)
    return folders


def _mount_point_of(real: Path) -> Path:
    """Reads the kernel's table, and so touches no mount that may hang."""
    points = {Path(each.mountpoint) for each in psutil.disk_partitions(all=True)}
    return next((path for path in (real, *real.parents) if path in points), Path("/"))


def _expected(folder: Path, real: Path, run: RunFolder) -> Iterator[tuple[Path, str]]:
    """Gives each mount point that may belong above a folder, and how to say that it does not."""
    reads = {path: in_background(functools.partial(_read, path), "mounts") for path in _notes(folder, run)}
    wait(reads.values(), _NOTE_SECONDS)
    notes = {path: read.result() for path, read in reads.items() if read.done() and read.result()}
    for point in notes.values():
        yield Path(point), f"delete {' and '.join(map(str, notes))} to start without the mount that this run has used"
    for point in map(str, _listed()):
        # An entry may be stale. Other files at its mount point show that the place is used without it.
        if real.is_relative_to(point) and set(_names(Path(point))) <= set(real.relative_to(point).parts[:1]):
            yield Path(point), f"take it out of {FSTAB}"


def _listed() -> Iterator[Path]:
    """Gives the mount points that this host mounts when it boots."""
    for fields in map(str.split, _read(FSTAB).splitlines()):
        if len(fields) >= 3 and not fields[0].startswith("#") and fields[1].startswith("/"):
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), fields[1])
            if "noauto" not in "".join(fields[3:4]).split(","):
                yield Path(point)


def _notes(folder: Path, run: RunFolder) -> list[Path]:
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    homes = [state / "titan-elastic", *[run.path / "job"] * (folder != run.path)]
    return [home / "mounts" / name for home in homes if home.is_absolute()]


def _has_checkpoints(folder: Path) -> bool:
    return any(name.startswith("step-") for name in _names(folder))


def _names(folder: Path) -> list[str]:
    """Lists a folder. Raises OSError where its storage fails."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return os.listdir(folder)
    return []


def _read(path: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text()
    return ""
