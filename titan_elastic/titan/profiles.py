"""Has TorchTitan's profiler write to a local folder, from which a thread moves its files to the run folder."""

import dataclasses
import functools
import logging
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from titan_elastic import spool
from titan_elastic.job.background import SideWork

logger = logging.getLogger(__name__)
_FOLDER_KEYS = ("save_traces_folder", "save_memory_snapshot_folder")
_MOST_WAITING = 8
_RETRY_SECONDS = 1.0
_EXIT_SECONDS = 4 * spool.EXIT_SECONDS


class StagedProfiler:
    """Stands in for TorchTitan's `Profiler`, whose files are too large for the spool's memory."""

    def __init__(self, config: Any, step: int, run_dir: str) -> None:
        self._stage = Path(tempfile.mkdtemp(prefix="titan-elastic-profiles-"))
        self._targets = {self._stage / key: Path(run_dir, getattr(config, key)) for key in _FOLDER_KEYS}
        self._mover = SideWork("the profiler's output", _MOST_WAITING)
        staged = dataclasses.replace(config, **{key: str(self._stage / key) for key in _FOLDER_KEYS})
        self._profiler = staged.build(global_step=step).__enter__()
        logger.info("The profiler's files are then moved to %s", " and ".join(map(str, self._targets.values())))

    def step(self) -> None:
        self._collect(self._profiler.step)

    def __exit__(self, *error: object) -> None:
        self._collect(lambda: self._profiler.__exit__(*error))
        self._mover.wait(_EXIT_SECONDS)
        shutil.rmtree(self._stage, ignore_errors=True)

    def _collect(self, write: Callable[[], object]) -> None:
        try:
            write()
            for folder, target in self._targets.items():
                for made in list(folder.glob("*")):
                    taken = made.rename(self._stage / uuid.uuid4().hex)
                    if not self._mover.submit(functools.partial(_move, taken, target / made.name)):
                        shutil.rmtree(taken)
        except OSError as error:
            logger.warning("A profile is lost: %s. Training goes on", error)


def _move(folder: Path, target: Path) -> None:
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        copy = target / file.relative_to(folder)
        while file.exists():
            try:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
                break
            except OSError:
                time.sleep(_RETRY_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
