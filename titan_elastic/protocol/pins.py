"""What the bits of a gradient depend on, beside the state, the data and the config.

A job that needs the same bits from every replica takes these from its first members, and keeps them in its state.
"""

from typing import NamedTuple


class Pins(NamedTuple):
    """Is stored in checkpoints, as a list in this order."""

    shares: int
    """Of each step, with `global_batch = "exact"`. Otherwise 0."""
    threads: int
    """Of a rank that computes on the CPU. Otherwise 0."""
    seed: int
    """From which the random numbers of each share follow."""
    hardware: str
    """The kind of device, the ranks and the libraries of a replica, in words."""


def in_force(stored: Pins | None, own: Pins | None) -> Pins | None:
    """Gives the pins of a replica, from those of its state and those that it has had so far."""
    if not (stored and own) or bool(stored.shares) != bool(own.shares):
        return own
    keeps_threads = stored.shares and stored.threads and own.threads  # Cross-checks need them alike only in one launch.
    return stored._replace(threads=stored.threads if keeps_threads else own.threads, hardware=own.hardware)
