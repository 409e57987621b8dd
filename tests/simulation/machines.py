"""A model of the hardware under a replica. It outlives the replica's processes."""

from dataclasses import dataclass


@dataclass(eq=False)
class Machine:
    host: str
    threads: int
    """That a job would pin which began on it."""
    kind: str = "cpu"
    slowdown: float = 1.0
    error: int = 0
    """What it adds to every gradient, once it is corrupt. No two machines add the same."""
    errs_once: str = ""
    """In its next `check`, or its next `work` of any kind."""
    returns: int = 0
    """How often a scheduler starts a replica on it again after an eviction."""
    seconds_to_replace: float = 0.0
