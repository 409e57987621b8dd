"""What the members of a step swap, and what a training method must do to reduce their gradients."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from titan_elastic.config.schema import Settings
from titan_elastic.protocol.effects import Exchange, Exchanged, Offer
from titan_elastic.runtime.peers import Peers


class Contribution(NamedTuple):
    """What a rank tells the same rank of the other members, before they reduce."""

    offer: Offer
    extra: Any = None
    """Whatever else the trainer needs to know of each member, as JSON."""
    stale: bool = False
    """Whether the rank's gradients changed after some were sent."""
    unused: tuple[int, ...] = ()
    """With an exact batch, the parameters to which none of its shares gave a gradient, by their numbers."""


_NOTES: TypeAdapter[list[tuple[str, Contribution | None]]] = TypeAdapter(list[tuple[str, Contribution | None]])


class Reduction(ABC):
    """One rank's part in reducing a step's gradients.

    `exchange` and `reduce` are collectives between replicas, and raise PeerFailure.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.own: Contribution | None = None
        self.overlap = True
        """Whether `before_passes` may begin the reduction."""
        self.captured = False
        """Whether a CUDA graph replays the passes. It calls no hook, and writes to gradients that must not move."""
        self._swapped: list[Contribution] = []

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        """Gives a context for the throwaway passes of one share, in which nothing is sent."""
        return contextlib.nullcontext()

    def retune(self, settings: Settings) -> None:  # noqa: B027
        """Takes the job's settings, where they are not those of this replica's config."""

    def expect(self, shares: tuple[range, ...]) -> None:  # noqa: B027
        """Begins an attempt at a step. With an exact batch, `shares` are those of each replica in the group."""

    def before_passes(self, tokens: int, passes: int) -> None:  # noqa: B027
        """Lets the reduction begin during the passes."""

    def gradients_changed(self) -> None:  # noqa: B027
        """Notes that something other than the passes is about to change the gradients."""

    @abstractmethod
    def exchange(self, order: Exchange) -> Exchanged: ...

    @abstractmethod
    def reduce(self) -> None:
        """Reduces what `exchange` left, after a verdict to apply."""

    @abstractmethod
    def accept(self, *, alone: bool) -> None:
        """Hands the reduced gradients over, after the vote. A second call does nothing."""

    def settle(self) -> None:  # noqa: B027
        """Ends any work in the background, before the group is given up."""

    def contributions(self, *, alone: bool) -> list[Contribution]:
        """Gives every member's contribution to the step that has just been judged."""
        if not alone:
            return self._swapped
        assert self.own
        return [self.own]

    def _swap(self, state: str, contribution: Contribution | None) -> list[tuple[str, Offer | None]]:
        self._peers.connect()
        notes = _NOTES.validate_python(self._peers.swap([state, contribution]))
        self._swapped = [note for _, note in notes if note]
        return [(theirs, note.offer if note else None) for theirs, note in notes]
