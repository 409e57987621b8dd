"""What the protocol asks of a replica's ranks, and what they answer.

Every rank carries out each `Effect`, and the node gets a `Report` from each. A `Notice` needs no answer, and is
carried out before the effect that it travels with.
"""

from collections.abc import Generator
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

from msgspec import Struct

from titan_elastic.config.live import Value
from titan_elastic.protocol.commands import Commands
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.guards import Measure, Origin, Trip, Verdict
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure, Peer, Quorum, Request
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.shares import Portion
from titan_elastic.protocol.stored import Location, Rewind, RosterEntry

T = TypeVar("T")


class SaveOutcome(NamedTuple):
    """How a save ended. With neither `saved` nor `fenced_by`, it failed."""

    era: int
    saved: Saved | None = None
    fenced_by: str = ""


class Report(Struct, gc=False):
    """A rank's answer to an effect, and what else it has noticed."""

    answer: Any = None
    stop: Exit | None = None
    """A signal, or the site's hook, asks the replica to stop."""
    linked: bool = False
    """It is connected to its group, and no member has died or given the group up."""
    died: frozenset[str] = frozenset()
    """The members of its last group whose liveness connections closed, though they had not given the group up."""
    reached: frozenset[str] = frozenset()
    """The watched incarnations that have answered."""
    saving: bool = False
    save_outcomes: tuple[SaveOutcome, ...] = ()
    """Each is reported once."""
    farewells: tuple[tuple[str, str], ...] = ()
    """The incarnation and the reason of each member that said one. Each is reported once."""
    lighthouse_trouble: str = ""
    """Why the last attempt to reach the lighthouse failed."""
    location: Location = Location()
    requests: int = 0
    """How often it has been asked for its state or its gradients."""
    sending: int | None = None
    """The earliest step of which it is sending either."""
    proposals: Commands = ()
    """The commands whose senders wait for an `Answer`."""
    callers: frozenset[str] = frozenset()
    """The incarnations that have taken all inner steps of the present round, and call for the sync."""


class Effect(Struct, frozen=True):
    pass


Procedure: TypeAlias = Generator[Effect, list[Any], T]
"""A part of the protocol. It yields effects, and gets back each rank's answer."""


class Await(Effect, frozen=True):
    """Starts the request, unless it runs already, and waits for it. Rank 0 answers with a `Reply`, or None.

    The wait ends after `seconds` at the latest, and soon after a rank gets a reason to stop.
    """

    request: Request | None
    seconds: float


class Reply(NamedTuple):
    result: Any


class End(Effect, frozen=True):
    """The node's last effect."""

    why: Exit
    job_over: bool


class Compute(Effect, frozen=True):
    """Runs the passes over that part of the data. Answers with `Computed`, or an `Exit` if there is no batch."""

    portion: Portion
    overlap: bool
    """The members have equal work, so the reduction may begin during the backward pass."""
    seconds_left: float
    """Before the time limit ends a wait for the data."""
    seed: str = ""
    """With it, the random numbers follow from this and the first share. Each share of an exact batch has its own."""
    check: Literal["", "own", "other"] = ""
    """The offer is to have a digest. `other` is work for a cross-check alone, which moves no data and is not kept."""


class InnerStep(Effect, frozen=True):
    """Takes one inner step. Answers with `Stepped`, after the interval's last with `Computed`, or with an `Exit`."""

    portion: Portion
    first: bool
    """It begins an interval, from the committed state."""
    overlap: bool
    """The outer gradient may be reduced during the last inner steps."""
    seconds_left: float


class CutShort(Effect, frozen=True):
    """Takes the outer gradient after fewer inner steps than the interval has, unless that has been taken.

    If the interval `ends` here, it answers with `Computed`, and else with `Stepped`.
    """

    overlap: bool
    ends: bool


class Offer(NamedTuple):
    """What a member brings to a step, less its gradients."""

    tokens: int
    measure: Measure
    seconds: float
    """What one share took to compute."""
    trip: Trip | None = None
    """Of an inner step, where the whole job has to act on it."""
    shares: tuple[Measure, ...] = ()
    """With an exact batch, the measure of each share, in their order."""
    digest: str = ""
    """For a cross-check: of all ranks' loss and gradients. With an exact batch, of the first share's."""
    weight: float = 1.0
    """Of an outer gradient, in the members' mean."""


class Computed(NamedTuple):
    offer: Offer
    transient: Origin | None = None
    """Where a result was not finite at the first try, and finite at the second."""


class Stepped(NamedTuple):
    step: int
    seconds: float
    sent: bool
    """The outer gradient has been taken."""
    transient: Origin | None = None


class Exchange(Effect, frozen=True):
    """Swaps offers with the members, and reduces what may be reduced before the verdict.

    Answers with `Exchanged`, or a `Failure`.
    """

    state: str
    """Names the state that the offer was computed from."""
    abstain: bool


class Exchanged(NamedTuple):
    offers: list[tuple[str, Offer | None]]
    """Each member's state and offer."""
    reduced: bool
    """Otherwise a `Reduce` has to follow a verdict to apply."""


class Reduce(Effect, frozen=True):
    """Answers with None, or a `Failure`."""


class Apply(Effect, frozen=True):
    """Runs the optimizer, adopts `progress`, enters it in the roster, and records the commit with `fields`.

    The record gets any `digest`. For one that is taken "now" it answers as `Digest` does, and for one "beside" the next
    passes it goes on as `Examine` does.
    """

    progress: Progress
    fields: dict[str, Any]
    digest: Literal["", "now", "beside"]
    recorded_by_all: bool
    """Otherwise rank 0 alone records it."""
    alone: bool
    """No other replica took part in the reduction."""


class Skip(Effect, frozen=True):
    """Moves the data of the verdict's culprits past their batches."""

    verdict: Verdict
    alone: bool


class Digest(Effect, frozen=True):
    """Answers with a hash of the rank's state, or None if that is not finite."""


class Examine(Effect, frozen=True):
    """Begins a digest that goes on beside the next passes, unless one has begun. The next `Digest` gives it."""


class PrepareSave(Effect, frozen=True):
    """Begins to copy the state beside the next passes, for a `Save` that is `staged`."""


class CheckLinks(Effect, frozen=True):
    """Dials each peer's rank of the same number. Answers with the problem, by incarnation, of each that failed."""

    peers: list[Peer]
    timeout: float


class Connect(Effect, frozen=True):
    """Connects the group before the passes. Answers with None, or a `Failure`."""


class HealEffect(Effect, frozen=True):
    """A part of either side of a heal."""


class Serve(HealEffect, frozen=True):
    """Offers the state where it lies, until `StopServing`."""


class Forward(HealEffect, frozen=True):
    """Offers the gradients of the `Apply` that must follow, and those of the last few, until `StopForwarding`."""

    progress: Progress
    alone: bool
    digest: str | None = None
    """Of the state that the step begins from, where one was taken."""


class Stash(HealEffect, frozen=True):
    """Copies the state into host memory, before a heal overwrites it. Answers with None, or a `Failure`."""


class Unstash(HealEffect, frozen=True):
    """Puts the state back that `Stash` copied."""


class FetchPieces(HealEffect, frozen=True):
    """Overwrites the pieces of the state that are not `held`, until the donors move on. Answers with `Pieces`.

    A piece is a parameter's shard, with all that the optimizer keeps for it.
    """

    donors: tuple[MemberState, ...]
    step: int
    lineage: str
    held: frozenset[str]
    patience: float
    """For how long a donor may take to offer that step."""


class Pieces(NamedTuple):
    got: frozenset[str]
    lacking: frozenset[str]
    bytes: int
    problem: str = ""


class FetchUpdate(HealEffect, frozen=True):
    """Gets the gradients of the `held` pieces, for the step after `lineage`, from the first donor that has them.

    Answers with the `Progress` after that step, with None if no donor has taken it yet, or with a `Failure`.
    """

    donors: tuple[MemberState, ...]
    step: int
    lineage: str
    held: frozenset[str]
    patience: float


class FetchCommit(HealEffect, frozen=True):
    """Gets all of the step after `lineage`, for a `Replay` and an `Install`, if a donor has committed that already.

    Answers with a `Commit`, with None, or with a `Failure`.
    """

    donors: tuple[MemberState, ...]
    step: int
    lineage: str


class Commit(NamedTuple):
    progress: Progress
    digest: str | None
    """Of the state before it, where the members took one."""


class FetchOwn(HealEffect, frozen=True):
    """Takes the donor's values for the tensors that members need not hold alike: all of them, or none."""

    donor: MemberState
    step: int
    lineage: str


class FetchAhead(HealEffect, frozen=True):
    """Begins that fetch in the background. The next `FetchUpdate` takes it over, and any other work ends it."""

    update: FetchUpdate


class Replay(HealEffect, frozen=True):
    """Runs the optimizer for the commit that follows step `after`, and that this replica did not compute."""

    after: int
    reduced: bool
    """The gradients are those of the last `Exchange`, and not of `FetchUpdate`."""


class Board(HealEffect, frozen=True):
    """Makes ready to join the reduction that follows step `after`, with nothing to add."""

    after: int


class FetchRecord(HealEffect, frozen=True):
    """Gets what the pieces leave out of a state. Answers with its `Progress`, or a `Failure`."""

    donor: MemberState
    step: int
    state: str
    """Its lineage and detour."""
    patience: float


class Install(HealEffect, frozen=True):
    """Completes the state with what `FetchRecord` or `FetchCommit` got, and drops any stash.

    Answers with its `Progress`.
    """


class Load(Effect, frozen=True):
    """Loads a checkpoint into an era no older than `era`. Answers with `Loaded`."""

    step: int
    era: int
    keep_data: bool
    fallback: bool


class StartAfresh(Effect, frozen=True):
    """Loads the initial weights, if the settings name any. Answers with `Loaded`."""

    era: int


class Loaded(NamedTuple):
    progress: Progress | None
    time: float = 0.0
    failure: Failure | None = None
    spoiled: bool = False
    """It failed after it had begun to overwrite the state."""


class Save(Effect, frozen=True):
    """Begins a save, whose end is told in `Report.save_outcomes`. Unless `background`, it waits for that end."""

    generation: str
    background: bool
    last: bool
    """The run is finished."""
    milestone: bool
    alone: bool
    """No quorum chose this writer."""
    take_over: bool
    """What an unfinished save of this step has written is swept away."""
    step_seconds: float
    job: str = ""
    rewind: Rewind | None = None
    """The job's last, if the directory may have missed it, and may hold checkpoints that the job did not follow."""
    staged: bool = False
    """It writes the copy that `PrepareSave` made."""
    keeps: tuple[int, ...] = ()
    """For each of these steps, the newest checkpoint that is not beyond it is kept."""


class Drain(Effect, frozen=True):
    """Waits for the save in flight, for up to `checkpoint.timeout_seconds` from its beginning."""


class SaveOwn(Effect, frozen=True):
    """Saves the state that only this replica has."""

    final: bool
    last: bool
    milestone: bool
    job: str = ""


class RestoreOwn(Effect, frozen=True):
    """Loads what `SaveOwn` kept of the present step, if anything."""


class Notice(Struct, frozen=True):
    for_all_ranks: ClassVar[bool] = False


class Record(Notice, frozen=True):
    """Writes an event to the history of one rank, or with None of all."""

    for_all_ranks: ClassVar[bool] = True
    event: str
    fields: dict[str, Any]
    rank: int | None = 0


class Adopt(Notice, frozen=True):
    """The replica holds the job's state, at this progress. Rank 0 enters that in the roster."""

    for_all_ranks: ClassVar[bool] = True
    progress: Progress
    generation: str


class JoinGroup(Notice, frozen=True):
    """Names the members of the next step. A connection to another group is given up."""

    for_all_ranks: ClassVar[bool] = True
    group: str
    members: tuple[MemberState, ...]
    patience: float = 0.0
    """Is added to the deadlines of that step's collectives, in which a passenger waits out the members' passes."""
    shares: tuple[range, ...] = ()
    """With an exact batch, those of each."""


class LeaveGroup(Notice, frozen=True):
    for_all_ranks: ClassVar[bool] = True


class WatchLinks(Notice, frozen=True):
    """Dials these peers, in place of any watched before, until each has answered. See `Report.reached`."""

    for_all_ranks: ClassVar[bool] = True
    peers: list[Peer]


class StopServing(Notice, frozen=True):
    """Withdraws the state that was on offer. Transfers that are under way break off."""

    for_all_ranks: ClassVar[bool] = True


class StopForwarding(Notice, frozen=True):
    for_all_ranks: ClassVar[bool] = True


class Announce(Notice, frozen=True):
    """Answers the `Attend` of each replica whose state is in the quorum."""

    quorum: Quorum


class Withdraw(Notice, frozen=True):
    """Takes back the state that `Attend` left with a leader."""


class LeaveLighthouse(Notice, frozen=True):
    pass


class Strike(Notice, frozen=True):
    """Removes an entry from the roster, with the peers that its process noted, or with None this process's own."""

    entry: RosterEntry | None


class NoteMember(Notice, frozen=True):
    """Notes this incarnation as the replica's last that was a member."""


class NoteJob(Notice, frozen=True):
    """Makes the run folder that job's."""

    job: str


class NotePeers(Notice, frozen=True):
    """Stores whom this replica's next incarnation should ask, since they are in no roster that it can read."""

    peers: list[RosterEntry]


class RestoreSecret(Notice, frozen=True):
    """Puts the job's secret back into the run folder, if it came from there and another has taken its place."""


class Retune(Notice, frozen=True):
    """Has the ranks go on with the settings of their config, but for these."""

    for_all_ranks: ClassVar[bool] = True
    values: dict[str, Value]


class UseThreads(Notice, frozen=True):
    """Has the ranks compute on the CPU with so many threads."""

    for_all_ranks: ClassVar[bool] = True
    count: int


class Answer(Notice, frozen=True):
    """Tells the sender of a command, if it waits here, the step after which that takes effect, or why it does not."""

    id: str
    step: int
    refusal: str = ""


class NoteCommands(Notice, frozen=True):
    """Stores the commands in the run folder, where they outlive the job's processes."""

    commands: Commands


class NoteIdle(Notice, frozen=True):
    """Enters in the roster that this replica has taken a round of a paused job. The pause counts in no rate."""

    for_all_ranks: ClassVar[bool] = True
    round: int


class MarkFinished(Notice, frozen=True):
    """Notes that the run ended at that step, or with None that it goes on."""

    step: int | None
