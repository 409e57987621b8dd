"""What a run folder and a checkpoint directory hold, in the form in which replicas tell one another of it."""

from typing import NamedTuple

from msgspec import Struct


class Location(NamedTuple):
    """Names where a replica stores things. Two replicas share a run folder, or a directory, if its name is the same."""

    folder: str = ""
    directory: str = ""
    """Of its checkpoints. Empty while that cannot be reached."""


class RosterEntry(NamedTuple):
    replica: int
    incarnation: str
    address: str
    lighthouse: str
    era: int
    step: int
    generation: str
    idle_round: int = 0
    """Rises while the job is paused, as the step does while it trains."""


class Rewind(NamedTuple):
    """The last time that the run went back on purpose."""

    load_step: int | None = None
    """The setting that asked for it, while that is still set. It must not rewind again at the next launch."""
    step: int = 0
    era: int = 0
    cleared: int = 0
    """No cross-check takes the job back beyond this step.

    The marks in the checkpoint that it went back to are old, and may name checkpoints that are gone.
    """

    def undid(self, era: int, step: int) -> bool:
        """Whether a checkpoint of that era and step is part of what was given up."""
        return era < self.era and step > self.step


class Inventory(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a replica with no state has found in its own storage, which the others may not be able to read."""

    unreadable: bool = False
    retrying: bool = False
    """It is unreadable, and has not been so for `checkpoint.retry_timeout_seconds` yet."""
    may_hold: int = 0
    """Where its checkpoints cannot be read, the highest step that they may have."""
    job: str = ""
    """The job whose checkpoints they are, if that is known."""
    entries: tuple[RosterEntry, ...] = ()
    """The furthest processes in its roster, and some peers that its last incarnation knew."""
    generation: str = ""
    """The newest that its roster or its directory shows."""
    has_checkpoints: bool = False
    checkpoints: tuple[tuple[int, int], ...] = ()
    """The era and the step of some that it could resume from: the newest, and those that a rewind names."""
    rewind: Rewind = Rewind()
    load_step: int | None = None
