"""The protocol's part of the replicated state: what all holders agree on, and what heals and checkpoints carry."""

import hashlib
from typing import Self

from pydantic import BaseModel

from titan_elastic.protocol.commands import Commands
from titan_elastic.protocol.evidence import Checks
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.guards import Memory
from titan_elastic.protocol.pins import Pins
from titan_elastic.protocol.shares import Assignment


def fingerprint(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


class Progress(BaseModel, frozen=True):
    """How far a state has come, and by which way. It is stored in checkpoints under these names."""

    era: int = 0
    """Raised by each deliberate rewind, so that the rewound state beats any state from before it."""
    step: int = 0
    lineage: str = ""
    """A hash chained over the commits. At step 0, a hash of the initial state."""
    tokens: int = 0
    batches_committed: int = 0
    """torchft's counter: the members of every step, added up."""
    guards: Memory = Memory()
    skips: int = 0
    """Times since the last commit that a guard passed over batches, or that a cross-check failed."""
    detour: str = ""
    """A hash chained over those."""
    members: tuple[int, ...] = ()
    """The replicas that took the last step."""
    assignment: Assignment = Assignment()
    pins: Pins | None = None
    checks: Checks = Checks()
    wants_rollback: bool = False
    """The members agreed on this field and the next at this step, and have yet to carry them out."""
    job_exit: Exit | None = None
    live_settings: Commands = ()
    """Those that the last step was taken with, or any that have been set since."""

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def resumed(self, era: int) -> Self:
        """Gives a checkpoint's progress as it is after a load, in at least that era. What it called for was done."""
        return self.replace(era=max(self.era, era), wants_rollback=False, job_exit=None)


def next_generation(newest: str, founder: str) -> str:
    """Names the generation that the incarnation `founder` begins. Names sort by age, and no two founders share one."""
    return f"{generation_number(newest) + 1:08}-{founder}"


def generation_number(generation: str) -> int:
    return int(generation.partition("-")[0] or 0)
