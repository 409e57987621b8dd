"""What each replica tells the others in every round, and who among them belongs to the job."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Struct, field

from titan_elastic.config.live import LIVE_KEYS, Value
from titan_elastic.protocol.commands import Commands
from titan_elastic.protocol.evidence import Checking
from titan_elastic.protocol.exits import Exit, Objection
from titan_elastic.protocol.pins import Pins
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.shares import Assignment
from titan_elastic.protocol.stored import Inventory, Location, Rewind

VERSION = 11
"""Of the protocol. Raise it with any change after which two releases could plan differently from the same states, or
compute unlike digests."""
UNSOUND = "unsound"
"""In place of a digest: the state is not finite, or a majority has another."""
_OTHER_SECRET = (
    "its secret is not the job's. Give all replicas one TITAN_ELASTIC_SECRET. If job/secret was lost from the run "
    "folder, the running replicas have now put it back"
)
_OTHER_SECRET_OR_JOB = (
    "this lighthouse serves another job, or the same with another secret. Replicas that share no job.dump_folder "
    "need one TITAN_ELASTIC_SECRET, and each job needs a lighthouse of its own"
)


class Identity(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The part of a member state that every version of the protocol can read, so that each can refuse the others."""

    protocol: int = 1
    replica: int
    incarnation: str
    """Tells one process of a replica from the next."""
    job: str = ""
    """Empty while its run folder has no job yet."""
    secret: str = ""
    """A one-way mark of the secret."""
    settings: str = ""
    """A hash of the settings that replicas must share, less those that can change live."""
    seniority: int = 0
    """Whole seconds since it was first admitted."""
    has_state: bool = field(default=False, name="settled")
    """Its state is the job's, not merely what the process was built with."""
    generation: str = ""
    """Of the job, as this replica knows it. Each founding from a checkpoint or from older state begins a new one."""
    era: int = 0
    step: int = 0


class MemberState(Identity, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    address: str = ""
    """Of its rank 0's peer server."""
    store: str = ""
    """Where a group that it leads can meet."""
    follows: str = ""
    """The replica's last incarnation that was a member. It names the incident that this one's return ends."""
    round: int = 0
    """Counts this process's rounds."""
    location: Location = Location()
    inventory: Inventory | None = None
    """Only while it has no state."""

    lineage: str = ""
    tokens: int = 0
    skips: int = 0
    detour: str = ""
    wants_rollback: bool = False
    rewind: Rewind = Rewind()
    digest: str | None = None
    examines: bool = False
    """A digest of its last commit is under way, or has yet to be compared."""
    disputed: bool = False
    """Its digest was one of several with no majority, so it is trusted only once another replica confirms it."""
    healed: bool = False
    """It healed since its last commit."""
    on_trial: bool = False
    """It took its last step as a passenger, and the result has yet to be compared."""
    fenced_by: str = ""
    """A newer generation, which it found in the checkpoint directory."""

    ready: bool = False
    """It has finished the inner steps of a sync interval, and only lacks the sync."""
    assignment: Assignment | None = None
    """By which it took those inner steps."""
    ran_out: bool = False
    """Its share of the data is used up, and that of an absent replica may not be."""
    impatient: bool = False
    """It has waited long enough for the whole group."""
    suspects_members: bool = False
    """The lighthouse seems to hear from replicas that have not asked it yet, as those inside a sync interval."""
    audited: str | None = None
    """The quorum for which it knows that no newer state is to be had."""
    blind_audits: int = 0
    """Its audits in a row that could not read the run folder."""
    audit_waits: bool = False
    """Its last audit found a reason to wait."""

    group: str | None = None
    """The connection to its peers that it holds."""
    quorum: str = ""
    """That of its last round."""
    in_view: bool = False
    leads: bool = False
    in_background: bool = False
    """It takes direct rounds, and does not wait for this quorum of the lighthouse. So nobody can plan from it."""
    rejections: int = 0
    """Of the present step."""
    returning: tuple[tuple[int, str], ...] = ()
    """The replicas that are on their way back, each with the incarnation that this one saw go. No plan rests on it."""
    cut_from: tuple[str, ...] = ()
    """The incarnations that it cannot reach."""
    suspicion: int = 0
    """Times lately that a step failed with it, and then succeeded without it."""
    can_follow: bool = False
    """It can heal while the members train."""
    whole_at: int = -1
    """The step at which it has all the pieces of their state, if it follows them and has."""
    awaits_passenger: bool = False
    """A replica that follows it could be a passenger of the next sync."""
    step_seconds: float = 0.0
    """Its usual step or a much longer last one, once it has committed with its present state and can be followed."""
    heal_backoff: bool = False
    """It lets the others train before it tries to heal again."""
    failed_donors: tuple[str, ...] = ()
    """The incarnations from which it failed to heal, the latest last."""

    spare: bool = False
    """Its settings make it the last to become a member."""
    is_member: bool = False
    """This process was one in the last step."""
    trails: bool = False
    """It keeps its state current with the members' commits, and can take over a share once it has the last."""
    current_spares: tuple[int, ...] = ()
    """The replicas that it has lately seen do so."""
    others_outside: tuple[int, ...] = ()
    """The ids beyond the group that it has seen follow the members."""
    room_for_shares: int = 0
    """The most that its data can be dealt into. 0 where it knows of no limit."""
    same_passes: bool = False
    """Its trainer cannot change the number of passes in a step."""

    pins: Pins | None = None
    share_seconds: float = 0.0
    """What one share of an exact batch takes it, or one inner step where no sync waits for the slowest. 0: unknown."""
    shares_held: int = 0
    """How many shares of an exact batch it last had."""
    checking: Checking | None = None

    saved: Saved = Saved()
    saves_early: bool = False
    """It wants a checkpoint at once: to time a save, or to have one to roll back to."""
    saves_beside: bool = False
    """It can copy its state for a save during its passes."""
    exports: bool = False
    """It wants the run's last checkpoint in Hugging Face's format too."""
    saving: bool = False
    save_failures: int = 0
    save_backoff: bool = False
    save_overdue: bool = False
    """The save before its exit has failed for as long as a hurried replica tries."""
    save_hopeless: bool = False
    """And for as long as any replica tries."""

    in_file: tuple[Value, ...] = ()
    """What its config gives the settings that can change live."""
    commands: Commands = ()
    unconfirmed: tuple[str, ...] = ()
    """The ids of the edits among them that no job has been founded with."""
    proposals: Commands = ()
    """The commands that it has received, and has yet to answer."""
    launched_after: tuple[str, ...] = ()
    """The ids of the settings, of a stop, and of its own drain, that were given before someone started it anew."""

    replica_exit: Exit | None = None
    """It stops, whatever the others do."""
    hurried: bool = False
    """It has had a signal, or reached its time limit."""
    job_exit: Exit | None = None
    """The whole job stops at this step."""

    @property
    def is_leaving(self) -> bool:
        """A holder that is writing a checkpoint stays, and trains, until that is whole."""
        return self.replica_exit is not None and not self.saving

    @property
    def is_evicted(self) -> bool:
        return self.replica_exit is not None and self.replica_exit.reason == "evicted"


_DECODE_STATE = msgspec.json.Decoder(MemberState).decode
_DECODE_IDENTITY = msgspec.json.Decoder(Identity).decode


def encode(state: MemberState) -> str:
    return msgspec.json.encode(state).decode()


def decode(texts: Iterable[str]) -> list[MemberState]:
    """Reads a quorum's texts. Of another version it reads the identity, and of another program nothing."""
    states = []
    for text in texts:
        try:
            identity = _DECODE_IDENTITY(text)
            alike = identity.protocol == VERSION
            states.append(_DECODE_STATE(text) if alike else MemberState(**msgspec.structs.asdict(identity)))
        except msgspec.DecodeError:
            continue
    return states


def admit(states: Sequence[MemberState]) -> tuple[list[MemberState], dict[str, Objection]]:
    """Gives the job's states by replica, and by incarnation the objection to each of the rest.

    The job is that of a replica with state, and among those of the one that has been here longest, so a newcomer can
    never displace it. Within a job the newest generation counts, so neither can a replica from before a relaunch.
    A replica with no job yet fits any job that has its secret and its settings.
    """
    first = min(states, key=_seniority)
    with_a_job = [first] if first.job else [state for state in states if state.job and not _misfit(first, state)]
    job = min(with_a_job, key=_seniority).job if with_a_job else ""
    ours = [state for state in states if state.job == job and (job or state.secret == first.secret)]
    newest = max(state.generation for state in ours)
    senior = min((state for state in ours if state.generation == newest), key=_seniority)
    senior = _with_the_first_secret(ours, senior)
    set_live = {command.key for commands in {state.commands for state in ours} for command in commands}
    admitted: dict[int, MemberState] = {}
    objections: dict[str, Objection] = {}
    for state in sorted(states, key=lambda s: ("" < s.generation < newest, -s.era, -s.step, *_seniority(s))):
        if objection := _misfit(state, senior) or _other_values(state, senior, set_live):
            objections[state.incarnation] = objection
        elif state.replica in admitted:
            message = "another live process has the same fault_tolerance.replica_id"
            objections[state.incarnation] = Objection("duplicate", message)
        else:
            admitted[state.replica] = state
    return [admitted[replica] for replica in sorted(admitted)], objections


def _with_the_first_secret(ours: Sequence[MemberState], senior: MemberState) -> MemberState:
    """Gives a replica that is further than all who have the senior's secret, and fits but for that, or the senior.

    If `job/secret` was lost while its holders were frozen, a replica has made another and gone on from a checkpoint.
    """
    reached = max((state.era, state.step) for state in ours if state.secret == senior.secret)
    further = [
        state
        for state in ours
        if state.has_state and (state.era, state.step) > reached and state.location.folder == senior.location.folder
        if state.digest != UNSOUND and not state.disputed
        if not _misfit(msgspec.structs.replace(state, secret=senior.secret), senior)
    ]
    return max(further, key=lambda state: (state.era, state.step, state.incarnation), default=senior)


def _seniority(state: MemberState) -> tuple[bool, int, int, str]:
    return not state.has_state, -state.seniority, state.replica, state.incarnation


def _misfit(state: MemberState, senior: MemberState) -> Objection | None:
    if state.job and state.job != senior.job:
        return Objection(
            "other_job",
            "this lighthouse serves another job than the one in its job.dump_folder. Each job needs a lighthouse of "
            "its own, and a replica joins a running job from that job's folder, or from a new one",
        )
    if state.protocol != senior.protocol:
        return Objection(
            "protocol",
            f"it speaks version {state.protocol} of the protocol, and the running job version {senior.protocol}. "
            "Stop the job, and start all replicas with one release of titan-elastic",
        )
    if state.secret != senior.secret:
        if state.job or state.location.folder == senior.location.folder:
            return Objection("secret", _OTHER_SECRET)
        return Objection("secret_or_job", _OTHER_SECRET_OR_JOB)
    if state.settings != senior.settings:
        return Objection("settings_or_ranks", "its settings differ from those of the running job")
    if state.pins and senior.pins and state.pins.hardware != senior.pins.hardware:
        return Objection(
            "hardware",
            f"it has {state.pins.hardware}, and the running job {senior.pins.hardware}. An exact global batch and "
            "cross-checks need replicas that compute the same bits",
        )
    return None


def _other_values(state: MemberState, senior: MemberState, set_live: set[str]) -> Objection | None:
    """Compares the settings that can change live. Once one has, it does not matter what a config says of it."""
    pairs = zip(LIVE_KEYS, state.in_file, senior.in_file, strict=True) if state.in_file != senior.in_file else ()
    for key, own, theirs in pairs:
        if own != theirs and key not in set_live:
            return Objection(
                "settings",
                f"its settings differ from those of the running job: {key} is {own!r} here and {theirs!r} there",
            )
    return None
