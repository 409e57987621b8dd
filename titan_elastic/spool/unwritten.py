"""Tells a launcher whether any writer below it still holds history or marks. Each that does holds a shared lock."""

import contextlib
import fcntl
import os

from titan_elastic.spool import memory_files

_VARIABLE = "_TITAN_ELASTIC_UNWRITTEN"
_LABEL = "titan-elastic-unwritten"


class Unwritten:
    """The launcher's end."""

    def __init__(self) -> None:
        name = memory_files.create(_LABEL)
        self._descriptor = memory_files.open_file(name, _LABEL)
        self.environ = {_VARIABLE: name}
        """What the launcher adds to its children's environment."""

    @property
    def any(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return False


class UnwrittenFlag:
    """A writer's end. With no launcher, it does nothing."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._is_set = False
        with contextlib.suppress(OSError, KeyError):
            self._descriptor = memory_files.open_file(os.environ[_VARIABLE], _LABEL)

    def set(self, value: bool) -> None:
        if self._descriptor is not None and value != self._is_set:
            with contextlib.suppress(BlockingIOError):  # The launcher is looking. The next call tries again.
                fcntl.flock(self._descriptor, (fcntl.LOCK_SH if value else fcntl.LOCK_UN) | fcntl.LOCK_NB)
                self._is_set = value
