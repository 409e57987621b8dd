"""The small files in the run folder that make several processes one job."""

import contextlib
import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from titan_elastic.config.resolve import shared_settings
from titan_elastic.config.schema import Settings


def write_whole(path: Path, text: str, mode: int = 0o666) -> None:
    """Replaces a file atomically: a reader sees the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "w") as file:
            file.write(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class RunFolder:
    def __init__(self, settings: Settings) -> None:
        self.path = Path(settings.job.dump_folder).expanduser().absolute()
        self.name = settings.telemetry.run_name or self.path.name
        self.data_index = self.path / "data-index"
        self.data_found: str | None = None
        """A hash of the data that this launch found, once it has looked."""
        self.data_in_use: Callable[[], str | None] = lambda: None
        """Gives the same kind of hash for the data that the job reads."""
        self._settings = settings
        self._finished = self.path / "job" / "finished.json"
        self._member = self.path / "job" / "members" / f"replica-{settings.fault_tolerance.replica_id}"

    @property
    def has_run(self) -> bool:
        """Says whether a replica has ever been a member of this run."""
        return os.path.isdir(self._member.parent)

    def last_member(self) -> str:
        """Gives the incarnation in which this replica last joined the job."""
        with contextlib.suppress(OSError, ValueError):
            return self._member.read_text()
        return ""

    def note_member(self, incarnation: str) -> None:
        with contextlib.suppress(OSError):
            write_whole(self._member, incarnation)

    def claim(self, name: str) -> bool:
        """Says whether this process is the first to claim `name`. Where the folder cannot tell, every process is."""
        path = self.path / "job" / "claims" / name
        try:
            path.parent.mkdir(exist_ok=True)
            path.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def mark_finished(self, step: int) -> None:
        with contextlib.suppress(OSError):
            write_whole(self._finished, json.dumps({"step": step, "data": self.data_in_use(), **self._intent()}))

    def unmark_finished(self) -> None:
        with contextlib.suppress(OSError):
            self._finished.unlink()

    def finished_at(self) -> int | None:
        """Gives the last step, if the run has already done what these settings ask for."""
        try:
            mark = json.loads(self._finished.read_text())
        except (OSError, ValueError):
            return None
        intent = self._intent()
        if intent["load_step"] not in (-1, mark["load_step"]):
            return None
        # By the keys that the mark has: a later release has more.
        unchanged = all(intent["settings"].get(key) == value for key, value in mark["settings"].items())
        unchanged = unchanged and mark.get("data") in (None, self.data_found)
        done = mark["step"] >= self._settings.training.steps or unchanged
        return int(mark["step"]) if done else None

    def _intent(self) -> dict[str, Any]:
        load_step = self._settings.checkpoint.load_step
        settings = shared_settings(self._settings) | {"training.dataset_path": self._settings.training.dataset_path}
        return {"settings": settings, "load_step": -1 if load_step is None else load_step}
