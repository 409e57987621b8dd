"""Checks of the files and services that the settings name. They need no torch, and write nothing of the run."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path

from titan_elastic.config import otlp
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import continues
from titan_elastic.config.schema import Settings
from titan_elastic.config.versions import check_versions
from titan_elastic.corpus.files import Outage, is_storage_failure
from titan_elastic.job import pretrained
from titan_elastic.job.autoresume import find_autoresume
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.identity import secret_from_environment
from titan_elastic.job.known_inputs import Missing
from titan_elastic.launch.data_checks import check_data
from titan_elastic.launch.mounts import Unwritable, check_mounts
from titan_elastic.protocol.exits import Stop
from titan_elastic.protocol.restoring import refusal_to_continue
from titan_elastic.spool.console import say
from titan_elastic.storage.directory import CheckpointDirectory, checkpoint_location, noted_folder
from titan_elastic.storage.store import check_location


def preflight(settings: Settings) -> None:
    """Refuses bad input. Raises OSError if the run folder fails, which says nothing of the input.

    It does not touch data or a model that the run has read before. If those are away, the trainer waits for them.
    """
    check_files(settings, only_new=True)
    if not pretrained.has_read_its_folders(settings):
        with contextlib.suppress(Stop, Outage):  # The trainer meets an outage again.
            pretrained.pretrained_config(settings)
            pretrained.fetch(settings)


def check_files(settings: Settings, *, only_new: bool = False) -> None:
    """Checks all but the model, which may take a download."""
    _require(check_versions)
    otlp.targets(settings.telemetry, lambda text: say("WARNING", text, sys.stderr))
    run = RunFolder(settings)
    with contextlib.suppress(OSError):  # Storage that fails is mounted.
        check_mounts(settings)
    check_writable("job.dump_folder", run.path, run if only_new else None)
    secret_from_environment()
    check_data(settings, only_new=only_new)
    if settings.resilience.adlr_autoresume:
        _require(find_autoresume)
    if settings.checkpoint.enable:
        _check_checkpoints(settings, run if only_new else None)


def _require(find: Callable[[], object]) -> None:
    """Raises Missing if software is refused. Another host may have it."""
    try:
        find()
    except BadInput as error:
        raise Missing(str(error)) from None


def check_writable(key: str, folder: Path, run: RunFolder | None = None, *, was_written: bool = False) -> None:
    """Raises Unwritable for a folder that cannot be made or written, and OSError if its storage fails.

    Once `run` has begun, a read-only file system is one that has failed: many remount themselves so after an error.
    """
    existing, mode = next((path, mode) for path in (folder, *folder.parents) if (mode := _mode_of(path)))
    if not stat.S_ISDIR(mode) or not os.access(existing, os.W_OK | os.X_OK):
        _mode_of(existing)  # `access` says no for EIO too.
        if run and os.statvfs(existing).f_flag & os.ST_RDONLY and run.has_run:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(existing))
        with contextlib.suppress(PermissionError):
            was_written = was_written or bool(run and folder == run.path and run.has_run)
        trouble = f"{existing} is not a folder that can be written" + ". This run has written there" * was_written
        raise Unwritable(key, folder, trouble, surely=was_written)


def _mode_of(path: Path) -> int | None:
    try:
        return os.stat(path).st_mode
    except OSError as error:
        if is_storage_failure(error):
            raise
        return None


def _check_checkpoints(settings: Settings, run: RunFolder | None) -> None:
    location = checkpoint_location(settings)
    check_location("checkpoint.folder", location)
    check_location("checkpoint.initial_load_path", settings.checkpoint.initial_load_path or "")
    if "://" not in location:  # An object store is asked later, where an outage can be waited out.
        with contextlib.suppress(OSError):  # So is a folder that fails.
            saved_there = bool(run and noted_folder(run.path) == settings.checkpoint.folder)
            check_writable("checkpoint.folder", Path(location), run, was_written=saved_there)
            found = [] if continues(settings) else CheckpointDirectory(location).survey()
            if steps := [checkpoint.step for checkpoint in found if checkpoint.condition != "leftover"]:
                raise BadInput(refusal_to_continue(location, max(steps)))
