"""Shared memory in which a trainer says what it is doing. Its supervisor reads it, whatever state the trainer is in."""

import mmap
import os
import struct
from typing import NamedTuple

_LAYOUT = struct.Struct("=Qqqdd?16s48s16s")


class Pulse(NamedTuple):
    beats: int = 0
    """Rises with every sign of life."""
    step: int = 0
    """The one that it is working on."""
    committed: int = 0
    """The last step that this process committed."""
    limit: float = 0.0
    """Seconds until the next sign is due; 0 for no limit."""
    stopped_limit: float = 0.0
    """The same for a process that is stopped, which no section is an excuse for."""
    collecting: bool = False
    section: str = ""
    setting: str = ""
    device: str = ""


class Beacon:
    def __init__(self, descriptor: int | None = None) -> None:
        """With the `descriptor` of another, it is the same one."""
        self.descriptor = os.memfd_create("beacon") if descriptor is None else descriptor
        os.ftruncate(self.descriptor, _LAYOUT.size)
        self._memory = mmap.mmap(self.descriptor, _LAYOUT.size)

    def write(self, pulse: Pulse) -> None:
        self._memory[:] = _LAYOUT.pack(*(value.encode() if isinstance(value, str) else value for value in pulse))

    def read(self) -> Pulse:
        values = _LAYOUT.unpack(self._memory[:])
        return Pulse._make(v.rstrip(b"\0").decode(errors="replace") if isinstance(v, bytes) else v for v in values)
