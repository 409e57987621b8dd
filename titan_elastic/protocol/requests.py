"""What rank 0 alone does for the protocol, in the background, and what comes of it. `effects.Await` carries them.

Any request may give a `Failure` in place of its result.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.stored import Rewind as Rewind
from titan_elastic.protocol.stored import RosterEntry as RosterEntry

GUEST_SILENCE_SECONDS = 3.0


class Failure(NamedTuple):
    kind: Literal["peer", "dead", "unreachable", "storage", "damaged", "bad_input", "fenced"]
    """`dead`: the peer's host answers, and says that the process is gone. `unreachable`: the host does not answer."""
    message: str
    """With `fenced`, the newer generation."""


class Stage(IntEnum):
    """How far a replica is in its round."""

    ASKING = 0
    WORKING = 1
    SENDING = 2
    """Its outer gradient is ready, and it still takes inner steps."""
    DONE = 3


class Presence(Struct, frozen=True, gc=False):
    """What a replica's peer server says of it, whatever its training thread is busy with."""

    incarnation: str
    round: int
    stage: Stage
    sound: bool
    """It has the job's state, and knows of nothing wrong with it."""
    era: int
    step: int
    generation: str
    in_interval: bool
    """It is taking inner steps, and comes to the lighthouse only after them."""
    stepped_at: float | None
    """When it last began an interval or took an inner step, by its own clock."""
    view: tuple[str, ...] = ()
    """The incarnations with which it takes its next round, the leader first."""
    passed_over: tuple[str, ...] = ()
    """Those of them that it has stopped waiting for."""
    asks_lighthouse: bool = False
    """Its direct round has failed."""
    now: float = 0.0
    """When it answered, by its own clock."""

    @property
    def idle(self) -> float:
        return float("inf") if self.stepped_at is None else self.now - self.stepped_at


class Peer(NamedTuple):
    incarnation: str
    address: str
    until: tuple[int, Stage] = (0, Stage.ASKING)
    """The round and stage that its answer waits for."""


class Quorum(NamedTuple):
    name: str
    """Changes whenever the participants do."""
    states: list[MemberState]
    number: int = 0
    """The lighthouse raises it by one with each such change, and starts again at 1 when it restarts."""


class Found(NamedTuple):
    """A checkpoint, as far as its manifest tells."""

    step: int
    path: str
    condition: Literal["whole", "leftover", "damaged"]
    era: int = 0
    model_only: bool = False
    problem: str = ""


class Survey(NamedTuple):
    location: str
    found: list[Found]
    """By step."""
    rewind: Rewind
    generation: str
    job: str = ""
    """The job that claimed the directory last."""


class Request:
    """Two requests are the same only if they are one object, so that a late result never passes for a later one's."""


@dataclass(eq=False)
class AskLighthouse(Request):
    """Gives a `Quorum`. It is tried until it succeeds: the protocol holds the deadline."""

    state: MemberState
    batches_committed: int


@dataclass(eq=False)
class Attend(Request):
    """Leaves a state with a leader, in place of any left before, and gives the `Quorum` that it announces."""

    leader: Peer
    state: MemberState


@dataclass(eq=False)
class Gather(Request):
    """Gives the states that wait at this replica, as soon as those incarnations' are there, or after `seconds`.

    It leaves out a guest that has been silent for `GUEST_SILENCE_SECONDS`. Its state may have waited for minutes.
    """

    awaited: list[str]
    seconds: float


@dataclass(eq=False)
class Probe(Request):
    """Gives each peer's `Presence` or a `Failure`. A peer holds its answer back for up to `hold` seconds."""

    peers: list[Peer]
    timeout: float
    hold: float = 0.0
    reach: float = math.inf
    """The shorter time in which the peer's host has to answer, whatever its process does."""
    caller: str = ""
    """The asking incarnation, if it has taken all inner steps of its sync interval, and so calls for the sync."""


@dataclass(eq=False)
class SayFarewell(Request):
    """Tells the members of an interval why this replica leaves it."""

    peers: list[Peer]
    reason: str


@dataclass(eq=False)
class ReadRoster(Request):
    """Gives the `RosterEntry` of every other process."""


@dataclass(eq=False)
class ReadPeers(Request):
    """Gives what other processes have stored in this run folder by `NotePeers`."""


@dataclass(eq=False)
class ReadCommands(Request):
    """Gives the latest of the commands that `NoteCommands` has stored in this run folder."""


@dataclass(eq=False)
class ReadFinished(Request):
    """Gives the step at which the run has already ended, or None."""


@dataclass(eq=False)
class SurveyCheckpoints(Request):
    """Gives a `Survey`. After it, `Report.location` names the directory, if that can be named."""


@dataclass(eq=False)
class ClaimGeneration(Request):
    """Keeps older generations from publishing checkpoints."""

    generation: str
    job: str = ""


@dataclass(eq=False)
class NoteRewind(Request):
    rewind: Rewind


@dataclass(eq=False)
class SetAside(Request):
    """Moves a checkpoint out of the way, and gives its new path, or None if it has gone."""

    step: int


@dataclass(eq=False)
class DeleteLeftover(Request):
    step: int
