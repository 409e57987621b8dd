"""Checks of the files and services that the settings name. They need no torch, and write nothing of the run."""

import contextlib
import os
from pathlib import Path

from titan_elastic.config import otlp
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import continues
from titan_elastic.config.schema import Settings
from titan_elastic.config.versions import check_versions
from titan_elastic.job import pretrained
from titan_elastic.job.autoresume import find_autoresume
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.identity import secret_from_environment
from titan_elastic.launch.data_checks import check_data
from titan_elastic.protocol.exits import Stop
from titan_elastic.protocol.restoring import refusal_to_continue
from titan_elastic.storage.directory import CheckpointDirectory, checkpoint_location
from titan_elastic.storage.store import check_location


def preflight(settings: Settings) -> None:
    check_files(settings)
    with contextlib.suppress(Stop):  # The trainer meets an outage of the Hub again, and is restarted for it.
        pretrained.pretrained_config(settings)
        pretrained.fetch(settings)


def check_files(settings: Settings) -> None:
    """Checks all but the model, which may take a download."""
    check_versions()
    otlp.targets(settings.telemetry)
    check_writable("job.dump_folder", RunFolder(settings).path)
    secret_from_environment()
    check_data(settings)
    if settings.resilience.adlr_autoresume:
        find_autoresume()
    if settings.checkpoint.enable:
        _check_checkpoints(settings)


def check_writable(key: str, folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"{key} is {folder}, and {existing} is not a folder that can be written")


def _check_checkpoints(settings: Settings) -> None:
    location = checkpoint_location(settings)
    check_location("checkpoint.folder", location)
    check_location("checkpoint.initial_load_path", settings.checkpoint.initial_load_path or "")
    if "://" not in location:  # An object store is asked later, where an outage can be waited out.
        check_writable("checkpoint.folder", Path(location))
        with contextlib.suppress(OSError):
            found = [] if continues(settings) else CheckpointDirectory(location).survey()
            if steps := [checkpoint.step for checkpoint in found if checkpoint.condition != "leftover"]:
                raise BadInput(refusal_to_continue(location, max(steps)))
