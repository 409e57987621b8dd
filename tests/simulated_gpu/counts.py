"""What a stretch of code cost."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Synchronisation(NamedTuple):
    thread: str
    what: str
    where: str


class Collective(NamedTuple):
    backend: str
    """Either "nccl", for the stand-in, or the name of the process group's backend, such as "gloo" or "fake"."""
    name: str
    bytes: int


@dataclass
class Counts:
    device: int | None = None
    """If given, only what the threads that took this device do is counted: one member of several."""
    synchronisations: list[Synchronisation] = field(default_factory=list)
    """Each time that a thread waited for the device, by `synchronize`, `.item()`, a blocking copy or the like."""
    to_host: Counter = field(default_factory=Counter)
    """Bytes, by the host's side of the copy: "pinned" or "pageable"."""
    to_device: Counter = field(default_factory=Counter)
    threads: list[str] = field(default_factory=list)
    """The names of those started."""
    collectives: list[Collective] = field(default_factory=list)
    host_arithmetic: int = 0
    """Elements of host tensors that were computed with or converted. Plain copies and fills do not count."""
    peak: Counter = field(default_factory=Counter)
    """The most bytes alive at once, of all allocated since the simulation began.

    The keys are "device", "pinned" (rounded up to powers of two, as torch does), "pageable", and "host" for both.
    """
