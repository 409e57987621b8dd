"""The small files in the run folder that make several processes one job."""

import contextlib
import errno
import json
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from titan_elastic import spool
from titan_elastic.config.resolve import shared_settings
from titan_elastic.config.schema import Settings
from titan_elastic.spool.files import write_whole

__all__ = ["OWN_WRITE_SECONDS", "RunFolder", "damaged", "write_whole"]

OWN_WRITE_SECONDS = 0.2
"""How long a reader waits for this process's own writes, before it goes by what they will leave."""
_ABSENT = (FileNotFoundError, NotADirectoryError)
_waiting_marks: dict[Path, str] = {}
"""The finished marks that this process has handed to the spool; empty for one that it removes."""


def damaged(path: Path) -> OSError:
    """Gives the error for a file that exists and cannot be parsed. What it said is unknown, which is not absent."""
    return OSError(errno.EIO, "This file is damaged. If it stays so, delete it", str(path))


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
        """Says whether a replica has ever been a member of this run. Raises OSError where that is unknown."""
        with contextlib.suppress(*_ABSENT):
            return stat.S_ISDIR(self._member.parent.stat().st_mode)
        return False

    def last_member(self) -> str:
        """Gives the incarnation in which this replica last joined the job. Raises OSError where that is unknown."""
        with contextlib.suppress(*_ABSENT, ValueError):
            return self._member.read_text()
        return ""

    def note_member(self, incarnation: str) -> None:
        spool.replace(self._member, incarnation)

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
        _waiting_marks[self._finished] = json.dumps({"step": step, "data": self.data_in_use(), **self._intent()})
        spool.replace(self._finished, _waiting_marks[self._finished])

    def unmark_finished(self) -> None:
        _waiting_marks[self._finished] = ""
        spool.remove(self._finished)

    def finished_at(self) -> int | None:
        """Gives the last step, if the run has already done what these settings ask for.

        Raises OSError where the mark cannot be read.
        """
        try:
            if self._finished in _waiting_marks and not spool.flush(OWN_WRITE_SECONDS):
                text = _waiting_marks[self._finished]
                return self._last_step(json.loads(text)) if text else None
            _waiting_marks.pop(self._finished, None)
            return self._last_step(json.loads(self._finished.read_text()))
        except _ABSENT:
            return None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise damaged(self._finished) from None

    def _last_step(self, mark: dict[str, Any]) -> int | None:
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
