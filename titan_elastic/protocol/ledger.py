"""All that the protocol knows on one replica. Nothing outside `protocol/` reads or writes it."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from titan_elastic.config.live import LIVE_KEYS, MIX, RATE, Value, live_values, with_values
from titan_elastic.config.resolve import (
    connect_timeout,
    heartbeat_timeout,
    liveness_timeout,
    rolls_back,
    stride,
)
from titan_elastic.config.schema import Settings
from titan_elastic.protocol import exits, members, saves
from titan_elastic.protocol.commands import RUN, SAVE, Commands, drain_key, latest_on, of_settings, values_of
from titan_elastic.protocol.effects import (
    Adopt,
    LeaveGroup,
    NoteJob,
    Notice,
    Record,
    Report,
    Retune,
    StopForwarding,
    UseThreads,
)
from titan_elastic.protocol.eviction import EvictionPolicy
from titan_elastic.protocol.evidence import Checking, Result
from titan_elastic.protocol.exits import DRAINED, FINISHED, STOPPED, Exit
from titan_elastic.protocol.guards import Origin, places_of
from titan_elastic.protocol.links import Links
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.membership import Membership
from titan_elastic.protocol.pins import Pins, in_force
from titan_elastic.protocol.plans import Rules
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.requests import AskLighthouse, Presence, ReadFinished, ReadRoster, Request, Stage
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.shares import Assignment, rate_factor, size_of
from titan_elastic.protocol.stored import Inventory, Location, Rewind, RosterEntry
from titan_elastic.protocol.views import View

_FIRST_STEPS = 4
"""In these a CUDA graph may be captured, and no other thread may use the GPU meanwhile."""


class Setup(NamedTuple):
    """What a node is born with."""

    settings: Settings
    incarnation: str
    follows: str
    job: str
    """Empty where the run folder has none yet."""
    secret: str
    """A one-way mark of it."""
    shared_settings: str
    """A hash of them."""
    address: str
    store: str
    lighthouse: str
    ranks: list[Origin]
    progress: Progress
    continues: bool
    """This launch may take up the checkpoints that it finds."""
    allocation_age: float
    """Seconds of the time limit that have passed."""
    can_follow: bool = False
    """Its trainer can forward a step's gradients, and replay those of others."""
    captures: bool = False
    """Its trainer captures its passes in a CUDA graph."""
    commands: Commands = ()
    """Those that it found in the run folder."""
    restarted: bool = False
    """It replaces a process that failed. Nobody has asked for it anew."""
    room_for_shares: int = 0
    same_passes: bool = False
    """`MemberState` explains this field and the last."""
    pins: Pins | None = None
    """Those that a job would have which began with it, if its settings need any."""


@dataclass
class Saves:
    saved: Saved = field(default_factory=Saved)
    """In this replica's directory."""
    elsewhere: int = 0
    """The newest step in any directory, when this replica got its state."""
    in_flight: bool = False
    failures: int = 0
    backoff_until: float = -math.inf
    final_since: float | None = None
    """When the save before an exit first failed."""
    overdue: bool = False
    hopeless: bool = False
    seconds_before_exit: float = 0.0

    @property
    def newest_step(self) -> int:
        return max(self.saved.step, self.elsewhere)


@dataclass
class Hearsay:
    """What stands in for the parts of the roster that lie in other run folders."""

    met: dict[tuple[int, bool], MemberState] = field(default_factory=dict)
    """Of each replica, the last that this one saw of it with state, and without."""
    noted: list[str] = field(default_factory=list)
    own_entries: list[RosterEntry] = field(default_factory=list)
    inventory_at: float = -math.inf
    reading: dict[type[Request], Request] = field(default_factory=dict)
    """The requests of an inventory that storage has yet to answer."""
    read: dict[type[Request], Any] = field(default_factory=dict)
    """The last answer to each that was no outage."""
    unread_since: float = math.inf
    tried: set[int] = field(default_factory=set)
    """The steps that did not load from this replica's directory."""
    saw_founding: bool = False


@dataclass
class PartialCopy:
    """How much of the job's state lies in this replica's tensors, during a heal."""

    step: int
    lineage: str
    bytes: list[int]
    """Received by each rank."""
    progress: Progress | None = None
    """Known after a step that a donor forwarded."""
    donors: tuple[MemberState, ...] = ()
    """Those that it follows."""
    held: frozenset[str] = frozenset()
    whole: bool = False
    replayed: int = 0

    def move_to(self, progress: Progress) -> None:
        self.progress, self.step, self.lineage = progress, progress.step, progress.lineage
        self.replayed += bool(self.held)


@dataclass
class Heals:
    copy: PartialCopy | None = None
    began: float | None = None
    overwritten: bool = False
    """The tensors are not those of `Ledger.progress`."""
    stashed: bool = False
    """But those lie to the side."""
    setbacks: int = 0
    """In following the members, since its last heal."""
    fruitless: int = 0
    """The steps in a row that it followed, and got no nearer."""
    failures: int = 0
    failed_donors: tuple[str, ...] = ()
    backoff_until: float = -math.inf
    suspicion: int = 0
    left_out_at: int | None = None
    """The version of its state at which a step went ahead without it, to see whether it was to blame."""
    commits: int = 0
    """Since its last heal."""
    trails: bool = False
    """It is a spare that takes each of the members' commits."""
    late_rounds: int = 0
    """In a row, which it needed to draw level with them."""
    refreshed_at: int = 0
    """The step of the inner optimizer's state that it last got, or tried to."""
    stands_by: bool = False
    """Its history says so, and does not show the commits that it has taken since."""

    def clear_copy(self) -> None:
        """Notes that the tensors are the replica's state again, or have become that."""
        self.copy, self.began, self.overwritten, self.stashed = None, None, False, False

    @property
    def needs_pause(self) -> bool:
        """Says whether the link, or this replica, has turned out too slow or too unreliable to follow the members."""
        return self.setbacks >= 2 or self.fruitless >= 4


class SeenSpare(NamedTuple):
    """A spare in the last round that it came to."""

    state: MemberState
    step: int
    time: float


@dataclass
class Serving:
    offered: int | None = None
    """The version of the state that is on offer."""
    followers: set[str] = field(default_factory=set)
    expected: dict[int, str] = field(default_factory=dict)
    """By replica, the incarnation that follows any member, and so attends few rounds."""
    spares: dict[str, SeenSpare] = field(default_factory=dict)
    """Those that are current, by incarnation."""
    heard_at: int = 0
    """The step at which it last heard from one of them."""
    awaits_passenger: bool = False
    requests: int = 0
    sent_at: float = -math.inf
    """When some rank was last seen sending state, or the gradients of a committed step."""
    is_sending: bool = False
    committed_at: float = -math.inf
    most_members: int = 0
    fullest_steps: deque[float] = field(default_factory=lambda: deque(maxlen=9))
    """The seconds of the last steps that had that many."""

    @property
    def ids_of_spares(self) -> tuple[int, ...]:
        return tuple(sorted(seen.state.replica for seen in self.spares.values()))


@dataclass
class Waits:
    since: float
    """When a step was last possible."""
    told: str | None = None
    impatient_at: float | None = None
    """When the wait for the whole group ends."""
    suspects_members_until: float = -math.inf
    failed_wait_began: float | None = None
    """Of a wait for peers that has failed since the last round. Their silence counts from then."""
    absent: dict[str, str] = field(default_factory=dict)
    """By incarnation, why a replica is no longer waited for, in the attempt at a direct round that is under way."""
    asks_lighthouse: bool = False
    lighthouse_trouble: str = ""
    finished_request: ReadFinished | None = None
    """One that storage has yet to answer."""
    roster_request: ReadRoster | None = None
    roster_due: float = -math.inf
    step_elsewhere: int | None = None
    """The step of a holder at another lighthouse, when this replica had waited `start_timeout_seconds` for it."""
    silent_generation: tuple[object, float] | None = None
    """The roster entries of a newer generation that do not answer, and since when they have not changed."""
    roster_seen: dict[str, tuple[RosterEntry, float]] = field(default_factory=dict)
    watched: dict[str, RosterEntry] = field(default_factory=dict)
    """The entries of absent members as an audit first found them, since this replica last saw a step planned."""

    def unchanged_since(self, entry: RosterEntry, now: float) -> float:
        """Notes a roster entry, and gives the time at which this replica first saw it as it is."""
        if self.roster_seen.get(entry.incarnation, (None,))[0] != entry:
            self.roster_seen[entry.incarnation] = entry, now
        return self.roster_seen[entry.incarnation][1]


@dataclass
class Admissions:
    """This replica's dealings with the lighthouse."""

    request: AskLighthouse | None = None
    """The one that is open."""
    asked_at: float = -math.inf
    name: str = ""
    number: int = 0
    """This field and the last are of its latest quorum."""
    saw_rival: bool = False
    """That quorum objected to this replica, or showed a better rival."""
    needs_lighthouse: bool = False
    """So did the one before it, and the next round is to be the lighthouse's."""
    warnings: tuple[str, ...] = ()
    """The reasons that it has given for the present outage."""


@dataclass
class Steering:
    before_its_launch: set[str]
    """The ids of the commands that were given before someone started this replica."""
    proposals: Commands = ()
    confirmed: Commands = ()
    """The commands that it last saw every holder have."""
    read: Commands = ()
    """Those that an audit last found in the run folder."""
    tuned: dict[str, Value] = field(default_factory=dict)
    """The live settings that its ranks use."""
    members: int = 0
    """Of the step for which the learning rate is scaled."""
    heard: bool = False
    """It has taken part in a round."""
    noted_idle_at: float = -math.inf


def _rules(settings: Settings, commands: Commands) -> Rules:
    ft, run = settings.fault_tolerance, latest_on(commands, RUN).value
    return Rules(
        size=size_of(settings, commands),
        min_members=ft.min_replica_size if ft.enable else 1,
        interval=settings.checkpoint.interval if settings.checkpoint.enable else None,
        milestone_interval=settings.checkpoint.milestone_interval,
        save_last=not settings.resilience.disable_last_saving,
        stride=stride(settings),
        has_intervals=bool(ft.semi_sync_method),
        delays_syncs=ft.fragment_sync_delay > 0,
        paused=run == "pause",
        stopped=run == "stop",
        save_at=latest_on(commands, SAVE).step,
    )


class Ledger:
    def __init__(self, setup: Setup, now: float) -> None:
        self.setup = setup
        self.settings = settings = setup.settings
        self.ft = ft = settings.fault_tolerance
        self.replica = ft.replica_id
        self.commands: Commands = ()
        """`settings` and `rules` follow them."""
        self.rules = _rules(settings, ())
        self.steering = Steering(set() if setup.restarted else {command.id for command in setup.commands})
        self._in_file = live_values(settings)
        self.peer_timeout = ft.process_group_timeout_ms / 1000
        self.connect_timeout = connect_timeout(ft)
        self.heartbeat_timeout = heartbeat_timeout(ft)
        self.liveness_timeout = liveness_timeout(ft)
        self.now = now
        self.notices: list[Notice] = []

        self.job = setup.job
        self.location = self._reported_location = Location()
        self.inventory: Inventory | None = None
        self.rewind = Rewind()
        self.progress = setup.progress
        self.version = 0
        """Rises with each change of `progress`."""
        self.has_state = False
        self.generation = self.fenced_by = ""
        self.digest: str | None = None
        """Of the whole replica, where one was taken since its state last changed."""
        self.disputed = self.healed = self.ready = self.examines = self.on_trial = self.ran_out = False
        self.assignment = Assignment()
        """By which it last did its part of a step."""
        self.audited: str | None = None
        """The last quorum in which its state was audited, if it has been in every quorum since."""
        self.blind_audits, self.audit_waits = 0, False
        self.late_reads = 0
        """Those that an audit gave up on, since it last had one in time."""

        self.round, self.stage, self.quorum = 0, Stage.DONE, ""
        self.led_quorums: tuple[str, ...] = ()
        """The names that it has given as a leader, since a step last began or a member was last missing."""
        self.view: View | None = None
        """Of the last round. Where it lacks this replica, that is the leader's guest."""
        self.met_directly = False
        """That round was not the lighthouse's."""
        self.last_view: View | None = None
        """Has the voters of every view that this replica has left, until it trains again."""
        self.died_in_group: set[str] = set()
        """The incarnations of the view that cannot have gone on without this replica before they went."""
        self.admissions = Admissions()
        self.admitted_at: float | None = None
        self.objected = False
        self.group: str | None = None
        self.in_group: frozenset[str] = frozenset()
        """The incarnations of that group."""
        self.linked = False
        self.rejections, self.last_rejection = 0, ""
        self.in_interval = False
        self.callers: frozenset[str] = frozenset()
        self.stepped_at: float | None = None
        self.step_seconds: deque[float] = deque(maxlen=20)
        self.share_seconds: deque[float] = deque(maxlen=3)
        self.shares_held = 0
        self.pins = setup.pins
        """Those of the job, as the last round showed them."""
        self.hosts, self.devices = places_of(setup.ranks)
        self.results: tuple[Result, ...] = ()
        self.check_rounds = 0
        self.mismatch_since = math.inf
        """This field and the last two are of the cross-check of the next step."""
        self.has_told_of_no_check = False

        self.replica_exit: Exit | None = None
        """This replica's own reason to stop."""
        self.hurried = False
        """A signal or its time limit has come, whatever made it stop first."""
        self.job_exit: Exit | None = None
        """A reason for the whole job to stop, which this replica found by itself."""
        minutes = settings.resilience.exit_duration_in_mins
        self._time_limit = now - setup.allocation_age + 60 * minutes if minutes else math.inf

        self.saves, self.heals, self.waits, self.hearsay = Saves(), Heals(), Waits(now), Hearsay()
        self.serving = Serving()
        self.is_spare = False
        """That is its role in the present round."""
        self.running = False
        """It has committed since its state was last replaced."""
        self.links = Links(self.notices)
        self.membership = Membership(self.notices)
        self.eviction = EvictionPolicy(settings, setup.ranks, self.notices)
        may_go_back = rolls_back(settings) or settings.guards.cross_check_interval
        self._saves_early = settings.checkpoint.enable_first_step_checkpoint or bool(minutes or may_go_back)
        self._stages = settings.checkpoint.async_mode != "disabled" and not ft.semi_sync_method
        self.obey(setup.commands)
        self.me = self.member_state()
        """As the last quorum saw it."""

    @property
    def sound(self) -> bool:
        return self.has_state and self.digest != UNSOUND and not self.disputed

    @property
    def is_in_view(self) -> bool:
        return self.view is not None and self.setup.incarnation in self.view.incarnations

    @property
    def unconfirmed_edits(self) -> tuple[str, ...]:
        known = [(c.id, c.value) for c in (*self.setup.commands, *self.steering.confirmed, *self.steering.read)]
        return tuple(each.id for each in self.commands if each.is_an_edit and (each.id, each.value) not in known)

    @property
    def may_examine_beside(self) -> bool:
        return not self.setup.captures or len(self.step_seconds) >= _FIRST_STEPS

    @property
    def usual_step_seconds(self) -> float:
        return statistics.median(self.step_seconds) if self.step_seconds else 0.0

    @property
    def basis(self) -> str:
        """Names all that the next step's gradients follow from."""
        own, mix = self.progress, values_of(self.commands).get(MIX)
        return fingerprint(own.era, own.lineage, own.detour, mix, in_force(own.pins, self.pins))

    @property
    def step_seed(self) -> str:
        assert self.pins
        return fingerprint(self.pins.seed, self.progress.step)

    def remember_view(self) -> None:
        """Keeps it for the next audit, since a majority that has not heard of a newer one may go on by it."""
        if self.view:
            self.last_view = self.last_view.along_with(self.view) if self.last_view else self.view

    def give_up_view(self) -> None:
        self.remember_view()
        self.view = None

    def record(self, event: str, rank: int | None = 0, **fields: Any) -> None:
        self.notices.append(Record(event, fields, rank))

    def absorb(self, reports: list[Report], now: float) -> None:
        """Takes in what the ranks have noticed."""
        first, self.now, self.linked, self.serving.is_sending = reports[0], now, True, False
        for report in reports:
            self.linked &= report.linked
            self.died_in_group |= report.died
            if report.sending is not None:
                self.serving.is_sending = True
                self.serving.sent_at = now if report.sending <= self.progress.step else self.serving.sent_at
            self.replica_exit = self.replica_exit or report.stop
            self.hurried |= report.stop is not None
        self.saves.in_flight, self.waits.lighthouse_trouble = first.saving, first.lighthouse_trouble
        self._reported_location, self.steering.proposals = first.location, first.proposals
        self.callers = first.callers
        if first.reached:
            self.links.mended(frozenset.intersection(*(report.reached for report in reports)))
        if first.requests != self.serving.requests:
            self.serving.requests, self.serving.heard_at = first.requests, self.progress.step
        self.membership.farewells.update(first.farewells)
        for outcome in first.save_outcomes:
            if outcome.fenced_by:
                self.fenced_by = max(self.fenced_by, outcome.fenced_by)
            elif not outcome.saved:
                self.saves.failures += 1
                self.saves.backoff_until = now + exits.backoff(self.saves.failures, first=1, longest=120)
            elif outcome.era == self.progress.era:
                self.learn_of(outcome.saved)

    def update_location(self) -> None:
        """Takes the names that storage last gave. Called between rounds, so that a plan and its roles use the same."""
        if self._reported_location.directory != self.location.directory:
            self.saves.elsewhere = self.saves.newest_step
            self.learn_of(Saved(), replace=True)
        self.location = self._reported_location

    def join_job(self, job: str) -> None:
        if job and not self.job:
            self.job = job
            self.notices.append(NoteJob(job))

    def obey(self, commands: Commands) -> None:
        """Makes these the commands that hold. Work that was done under other settings is given up."""
        if commands == self.commands:
            return
        before, self.commands = self.commands, commands
        self.settings = self.eviction.settings = with_values(self.setup.settings, values_of(commands))
        self.rules = _rules(self.settings, commands)
        if values_of(before) != values_of(commands) or self.rules.paused:
            self.version, self.ready = self.version + 1, False
        self.tune(commands)
        drain = latest_on(commands, drain_key(self.replica))
        if drain.value and drain.id not in self.steering.before_its_launch:
            self.replica_exit = self.replica_exit or DRAINED

    def tune(self, commands: Commands, members: int = 0) -> None:
        """Has the ranks use those commands' settings, in a step of so many members or of as many as before."""
        values, self.steering.members = values_of(commands), members or self.steering.members
        if self.ft.lr_scaling:
            settings = with_values(self.setup.settings, values)
            values[RATE] = settings.optimizer.lr * rate_factor(settings, self.steering.members)
        if values != self.steering.tuned:
            self.steering.tuned = values
            self.notices.append(Retune(values))

    def pin(self, pins: Pins | None) -> None:
        """Makes these the job's pins. Work that was done under others is given up."""
        if pins and self.pins and pins != self.pins:
            if pins.threads != self.pins.threads:
                self.notices.append(UseThreads(pins.threads))
            self.pins, self.version = pins, self.version + 1

    def learn_of(self, saved: Saved, *, replace: bool = False) -> None:
        """Notes a checkpoint. With `replace`, what this replica knew belongs to a state that it no longer holds."""
        known = self.saves
        if replace or saved.order > known.saved.order:
            known.saved, known.failures, known.backoff_until = saved, 0, -math.inf
            seconds = saves.seconds_before_exit(saved.seconds, self.settings.checkpoint.async_mode)
            known.seconds_before_exit = max(known.seconds_before_exit, seconds)

    def move_to(self, progress: Progress) -> None:
        self.progress, self.rejections, self.ready, self.examines = progress, 0, False, False
        self.version, self.ran_out, self.results, self.check_rounds = self.version + 1, False, (), 0

    def replace_state(self, progress: Progress, digest: str | None = None) -> None:
        """Notes a heal or a load. What was known of the former state no longer holds."""
        self.move_to(progress)
        self.digest, self.disputed, self.job_exit, self.running, self.on_trial = digest, False, None, False, False
        self.heals.clear_copy()
        self.heals.trails = False
        if self.serving.followers:  # The steps that it has kept for them may be those that the job has given up.
            self.notices.append(StopForwarding())

    def adopt(self) -> None:
        """Tells the ranks and the roster that this replica holds the job's state."""
        self.has_state, self.inventory = True, None
        self.progress = self.progress.replace(live_settings=of_settings(self.commands))
        self.notices.append(Adopt(self.progress, self.generation))

    def leave_group(self) -> None:
        self.group, self.linked = None, False
        self.notices.append(LeaveGroup())

    def seconds_left(self, step_seconds: float | None = None) -> float:
        """Gives the time until the replica must decide to stop, if it cannot decide again for `step_seconds`."""
        if self._time_limit == math.inf:
            return math.inf
        step_seconds = max(self.step_seconds, default=0.0) if step_seconds is None else step_seconds
        return self._time_limit - self.now - exits.seconds_to_exit(step_seconds, self.saves.seconds_before_exit)

    def check_time_limit(self, step_seconds: float | None = None) -> None:
        if self.seconds_left(step_seconds) <= 0:
            minutes = self.settings.resilience.exit_duration_in_mins or 0
            self.replica_exit, self.hurried = self.replica_exit or exits.out_of_time(minutes), True

    def presence(self) -> Presence:
        progress = self.progress
        return Presence(
            self.setup.incarnation,
            self.round,
            self.stage,
            self.has_state and self.digest != UNSOUND,
            progress.era,
            progress.step,
            self.generation,
            self.in_interval,
            self.stepped_at,
            self.view.incarnations if self.view else (),
            tuple(self.waits.absent),
            self.waits.asks_lighthouse,
        )

    def member_state(self) -> MemberState:
        setup, progress, now, waits = self.setup, self.progress, self.now, self.waits
        finished = self.has_state and progress.step >= self.settings.training.steps
        job_exit = FINISHED if finished else self.job_exit or progress.job_exit
        own = (RUN, drain_key(self.replica))
        return MemberState(
            protocol=members.VERSION,
            replica=self.replica,
            incarnation=setup.incarnation,
            job=self.job,
            secret=setup.secret,
            settings=setup.shared_settings,
            seniority=0 if self.admitted_at is None else 1 + int(now - self.admitted_at),
            has_state=self.has_state,
            generation=self.generation,
            era=progress.era,
            step=progress.step,
            address=setup.address,
            store=setup.store,
            follows=setup.follows,
            round=self.round,
            location=self.location,
            inventory=self.inventory,
            lineage=progress.lineage,
            tokens=progress.tokens,
            skips=progress.skips,
            detour=progress.detour,
            wants_rollback=progress.wants_rollback,
            rewind=self.rewind,
            digest=self.digest,
            examines=self.examines,
            disputed=self.disputed,
            healed=self.healed,
            on_trial=self.on_trial,
            fenced_by=self.fenced_by if self.fenced_by > self.generation else "",
            ready=self.ready,
            assignment=self.assignment if self.ready else None,
            ran_out=self.ran_out,
            impatient=waits.impatient_at is not None and now >= waits.impatient_at,
            suspects_members=now < waits.suspects_members_until,
            audited=self.audited,
            blind_audits=self.blind_audits,
            audit_waits=self.audit_waits,
            group=self.group,
            quorum=self.quorum,
            in_view=self.is_in_view,
            leads=self.view is not None and self.view.states[0].incarnation == setup.incarnation,
            rejections=self.rejections,
            returning=self.membership.returning,
            cut_from=self.links.cut_from,
            suspicion=self.heals.suspicion,
            can_follow=setup.can_follow and not self.heals.needs_pause,
            whole_at=copy.step if (copy := self.heals.copy) and copy.whole else -1,
            awaits_passenger=self.serving.awaits_passenger,
            step_seconds=round(self._next_step_seconds(), 3) + 0.001 if self.running and setup.can_follow else 0.0,
            heal_backoff=now < self.heals.backoff_until,
            failed_donors=self.heals.failed_donors,
            spare=self.ft.spare,
            is_member=self.running and self.replica in progress.members,
            trails=self.heals.trails and self.sound,
            current_spares=self.serving.ids_of_spares,
            others_outside=tuple(replica for replica in self.serving.expected if replica >= self.rules.size.most),
            room_for_shares=setup.room_for_shares,
            same_passes=setup.same_passes,
            pins=in_force(progress.pins, self.pins),
            share_seconds=statistics.median_low(self.share_seconds) if len(self.share_seconds) > 1 else 0.0,
            shares_held=self.shares_held,
            checking=self._checking(),
            saved=self.saves.saved,
            saves_early=self._saves_early,
            saves_beside=self._stages and len(self.step_seconds) >= _FIRST_STEPS,
            exports=self.settings.checkpoint.last_save_in_hf,
            saving=self.saves.in_flight,
            save_failures=self.saves.failures,
            save_backoff=now < self.saves.backoff_until,
            save_overdue=self.saves.overdue,
            save_hopeless=self.saves.hopeless,
            in_file=self._in_file,
            commands=self.commands,
            unconfirmed=self.unconfirmed_edits,
            proposals=self.steering.proposals,
            launched_after=tuple(
                command.id
                for command in self.commands
                if command.key in LIVE_KEYS or (command.key in own and command.value in ("stop", "drain"))
                if command.id in self.steering.before_its_launch
            ),
            replica_exit=self.replica_exit,
            hurried=self.hurried,
            job_exit=job_exit or (STOPPED if self.rules.stopped else None) if self.sound else self.job_exit,
        )

    def _next_step_seconds(self) -> float:
        """Gives how long a step may take now. With fewer members, that of a fixed batch is far longer than usual."""
        last = self.step_seconds[-1] if self.step_seconds else 0.0
        return last if last > 2 * self.usual_step_seconds else self.usual_step_seconds

    def _checking(self) -> Checking | None:
        if not (interval := self.settings.guards.cross_check_interval):
            return None
        step, checks = self.progress.step, self.progress.checks
        own = [mark for mark in checks.marks if mark.who == (self.replica, self.hosts)]
        is_new = not any(mark.clean for mark in own)
        return Checking(
            self.basis,
            self.hosts,
            is_due=step % interval == 0,
            is_owed=is_new or step + 1 == self.settings.training.steps,
            has_unchecked_work=any(mark.last > mark.clean for mark in own),
            last_subject=checks.last_subject,
            rounds=self.check_rounds,
            results=self.results,
            evicted=checks.evicted,
            replicas=len({mark.replica for mark in checks.marks}),
            has_waited=self.now >= self.mismatch_since + self.ft.quorum_timeout_seconds / 2,
            followers=tuple(self.serving.expected) if self.mismatch_since < math.inf else (),
        )
