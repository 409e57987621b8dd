"""Shared memory in which a trainer says what it is doing. Its supervisor reads it, whatever state the trainer is in."""

import mmap
import os
import struct
from typing import NamedTuple

from titan_elastic.spool.memory_files import new_descriptor

_LAYOUT = struct.Struct("=Qqqdd?16s48s16s")
_EXCUSES = struct.Struct("=Q")


class Activity(NamedTuple):
    beats: int = 0
    """A count that rises with every sign of progress."""
    step: int = 0
    """The step that the trainer is working on."""
    committed: int = 0
    """The last step that this process committed."""
    limit: float = 0.0
    """Seconds until the next sign is due; 0 for no limit."""
    stopped_limit: float = 0.0
    """The limit for a process that a signal has stopped, which no section is an excuse for."""
    collecting: bool = False
    section: str = ""
    setting: str = ""
    device: str = ""


class WatchdogState:
    def __init__(self, descriptor: int | None = None) -> None:
        """Makes new shared memory, or with the `descriptor` of another WatchdogState maps the same."""
        self.descriptor = new_descriptor("watchdog_state") if descriptor is None else descriptor
        os.ftruncate(self.descriptor, _LAYOUT.size + _EXCUSES.size)
        self._memory = mmap.mmap(self.descriptor, _LAYOUT.size + _EXCUSES.size)

    @property
    def signs_of_life(self) -> tuple[int, int]:
        """Gives a value that changes for as long as the trainer moves, or its supervisor excuses its silence."""
        return self.read().beats, _EXCUSES.unpack_from(self._memory, _LAYOUT.size)[0]

    def excuse(self, count: int) -> None:
        _EXCUSES.pack_into(self._memory, _LAYOUT.size, count)

    def write(self, activity: Activity) -> None:
        self._memory[: _LAYOUT.size] = _LAYOUT.pack(
            *(value.encode() if isinstance(value, str) else value for value in activity)
        )

    def read(self) -> Activity:
        values = _LAYOUT.unpack(self._memory[: _LAYOUT.size])
        return Activity._make(v.rstrip(b"\0").decode(errors="replace") if isinstance(v, bytes) else v for v in values)
