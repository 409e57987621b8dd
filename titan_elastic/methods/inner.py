"""What a replica knows of its own inner steps under DiLoCo and LocalSGD. It is saved with its own weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from titan_elastic.protocol.guards import Memory
from titan_elastic.protocol.intervals import Interval


class Rest(NamedTuple):
    """What a replica's last packed gradient of a fragment left in its own weights."""

    travel: float
    """The share of the travel that it stands for."""
    norm: float


class Sent(NamedTuple):
    """An outer gradient that was taken, and the counts of its fragments at that moment."""

    length: float
    """Per weight and unit of travel, so that any two compare."""
    travel: dict[int, float]
    tokens: dict[int, int]
    rest: Rest


class Inner(BaseModel):
    guards: Memory = Memory()
    travel: dict[int, float] = {}
    """By fragment, the sum of the learning rates since its last sync. An outer gradient's length grows with it."""
    tokens: dict[int, int] = {}
    """By fragment, since its last outer gradient."""
    rests: dict[int, Rest] = {}
    """By fragment."""
    rests_of_members: dict[int, float] = {}
    """By replica, the norm of its whole rest after the last sync."""

    @property
    def has_own_weights(self) -> bool:
        return any(self.travel.values()) or bool(self.rests)

    def norm_of_rest_after(self, interval: Interval, sent: Sent) -> float:
        others = (rest.norm for fragment, rest in self.rests.items() if fragment not in interval.fragments)
        return math.hypot(sent.rest.norm, *others)

    def count(self, fragments: int, travel: float, tokens: int) -> None:
        for fragment in range(fragments):
            self.travel[fragment] = self.travel.get(fragment, 0.0) + travel
            self.tokens[fragment] = self.tokens.get(fragment, 0) + tokens

    def tokens_behind(self, fragments: Sequence[int]) -> int:
        return max(self.tokens.get(fragment, 0) for fragment in fragments)

    def measure(self, fragments: Sequence[int], size: int, squares: float, unsent_squares: float) -> Sent:
        """Describes an outer gradient of `size` values, from the sums of its squares over all ranks."""
        travel = max(map(self._travel_with_rest, fragments))
        return Sent(
            math.sqrt(squares / max(size, 1)) / travel if travel else 0.0,
            {fragment: self.travel.get(fragment, 0.0) for fragment in fragments},
            {fragment: self.tokens.get(fragment, 0) for fragment in fragments},
            Rest(travel * math.sqrt(unsent_squares / squares) if squares else 0.0, math.sqrt(unsent_squares)),
        )

    def count_sync(self, interval: Interval, sent: Sent) -> None:
        for fragment in interval.fragments:
            self.tokens[fragment] -= sent.tokens[fragment]
            if interval.packed:
                self.travel[fragment] -= (1 - interval.alpha) * sent.travel[fragment]
                self.rests[fragment] = sent.rest
            else:
                self.travel[fragment] = self._travel_with_rest(fragment) * interval.alpha
                self.rests.pop(fragment, None)

    def lost_rests(self, holders: Sequence[int]) -> Mapping[int, float]:
        """Gives the norm of each rest that is gone, if only those replicas have brought theirs to this sync."""
        return {replica: norm for replica, norm in self.rests_of_members.items() if replica not in holders}

    def _travel_with_rest(self, fragment: int) -> float:
        """Adds the rest's travel as if it were at right angles to the new steps.

        An outer gradient's length then stays level while a rest builds up, or rises slowly if the steps agree. So the
        guards' limit is never too low for a replica that has just healed, and has no rest.
        """
        rest = self.rests.get(fragment)
        return math.hypot(self.travel.get(fragment, 0.0), rest.travel if rest else 0.0)
