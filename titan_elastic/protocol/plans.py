"""Plans a round. Every replica gets the same member states, and so reaches the same plan with no further talk."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from titan_elastic.protocol import copies, saves
from titan_elastic.protocol.evidence import Result
from titan_elastic.protocol.exits import STOPPED, Exit, save_failed
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.saves import Saved
from titan_elastic.protocol.selection import (
    connected,
    donors_of_spare,
    donors_to_follow,
    is_cut,
    is_outside,
    joining_among,
    pair_with_donors,
    surplus_among,
    without_suspects,
)
from titan_elastic.protocol.shares import Size

Action = Literal[
    "wait",
    "audit",
    "digest",
    "rollback",
    "heal",
    "takeover",
    "save",
    "drain",
    "command",
    "paused",
    "train",
    "judge",
    "end",
]
Role = Literal[
    "train",
    "judge",
    "audit",
    "digest",
    "rollback",
    "catch_up",
    "follow",
    "passenger",
    "spare",
    "serve",
    "save",
    "drain",
    "stand_by",
    "leave",
]
Cause = Literal["", "start", "unread", "too_few", "all_left", "guard", "unsound", "disputed"]
"""Why a plan is to wait, or to roll back. Cross-checks are among the guards."""
States = tuple[MemberState, ...]


class Rules(Struct, frozen=True, kw_only=True):
    size: Size
    min_members: int
    interval: int | Literal["auto"] | None = None
    """None where there are no checkpoints."""
    milestone_interval: int | None = None
    save_last: bool = True
    stride: int = 1
    """The steps in one commit."""
    has_intervals: bool = False
    """The members take inner steps alone, and meet only for a sync."""
    delays_syncs: bool = False
    paused: bool = False
    stopped: bool = False
    save_at: int = 0
    """The step of which an operator last wanted a checkpoint."""


class Ruling(NamedTuple):
    """On a cross-check whose results differ."""

    suspects: tuple[Result, ...]
    """One result of each replica that is wrong, or where nothing has decided, that may be."""
    decided_by: Literal["", "majority", "replay"] = ""
    stops_the_job: bool = False
    """Nothing has decided, and nobody is left to ask."""

    @property
    def culprits(self) -> tuple[Result, ...]:
        return self.suspects if self.decided_by else ()


class Check(NamedTuple):
    """The cross-check of a step. With no checkers and no ruling it has passed, unless it has no results either."""

    subject: int
    results: tuple[Result, ...] = ()
    checkers: States = ()
    """Those that do the subject's work in this round, which then ends with no reduction. The subject may be one."""
    ruling: Ruling | None = None


class Plan(Struct, frozen=True):
    action: Action
    cause: Cause = ""
    message: str = ""
    holders: States = ()
    """Those with the job's state, less the leavers."""
    busy: States = ()
    """Those that carry out the action. In a `train` plan they are the members; otherwise all wait for them."""
    donors: dict[str, MemberState] = {}
    """By the incarnation of the replica that heals."""
    followers: dict[str, States] = {}
    """By the incarnation of a replica that heals with no pause, its donors. Nobody waits for it."""
    passengers: States = ()
    """The followers that lack at most the last step. They join this step's reduction, and add nothing to it."""
    spares: States = ()
    """Those for whom the group has no room. They are among the followers, unless they cannot follow just now."""
    surplus: States = ()
    """Those that would be holders if it had."""
    boarding: bool = False
    """The members hold another round at the end of their sync interval, so that followers can be its passengers."""
    writers: States = ()
    """The members that save the state which this step begins from."""
    leavers: States = ()
    saved: dict[str, Saved] = {}
    """The newest checkpoint of each directory that a holder uses."""
    final: bool = False
    """The save is the last thing before an exit."""
    last: bool = False
    """And the run is finished, because its steps or its data are used up."""
    exit: Exit | None = None
    audited: bool = False
    deviants: States = ()
    """Those whose state cannot be trusted."""
    check: Check | None = None

    def role_of(self, state: MemberState) -> Role:
        if self.action == "end" or state in self.leavers:
            return "leave"
        if state in self.busy and self.action not in ("wait", "takeover", "command", "paused"):
            return "catch_up" if self.action == "heal" else self.action
        if state.incarnation in self.followers:
            if state.trails or state in self.spares or state in self.surplus:
                return "spare"
            return "passenger" if state in self.passengers else "follow"
        return "serve" if state in self.donors.values() else "stand_by"

    @property
    def awaits_check(self) -> bool:
        return bool(self.check and self.check.checkers)

    @property
    def examines(self) -> bool:
        """Says whether the members compare digests of the state that this step begins from, before they take it."""
        is_asked = any(state.examines for state in self.busy) or any(state.whole_at >= 0 for state in self.spares)
        return bool(self.writers or self.passengers or self.boarding) or is_asked

    @property
    def in_group(self) -> States:
        """Gives those that take part in the step's collectives, in their order."""
        return tuple(sorted(self.busy + self.passengers, key=lambda s: s.replica)) if self.passengers else self.busy

    @property
    def group(self) -> str:
        """Names their connection: the one they all hold, or else a new one."""
        members = fingerprint([state.incarnation for state in self.in_group])
        held = {state.group for state in self.in_group}
        if len(held) == 1 and (group := held.pop()) and group.startswith(members):
            return group
        return members + fingerprint([state.round for state in self.in_group])


def plan_round(states: Sequence[MemberState], quorum: str, rules: Rules) -> Plan:
    """`states` are the admitted ones, by replica. `quorum` changes whenever the participants do."""
    unsound = tuple(state for state in states if state.digest == UNSOUND)
    if not any(state.has_state for state in states):
        return Plan("end", exit=STOPPED) if rules.stopped else _start(states, rules)
    states = [state for state in states if not copies.may_be_ahead(state, states, rules.stride)]
    if not (newest := _newest(states)):
        return _roll_back_deviants(states, unsound, "unsound")
    if len({state.digest for state in newest} - {None}) < 2 and not any(state.disputed for state in newest):
        plan = _with_followers(_examined_first(_proceed(states, newest, quorum, rules)), states, rules)
        return replace(plan, deviants=unsound) if unsound else plan
    if unexamined := tuple(state for state in newest if state.digest is None):
        return Plan("digest", busy=unexamined)
    majority = _majority(newest)
    deviants = tuple(state for state in newest if state not in majority) + unsound
    if majority:
        return replace(_proceed(states, majority, quorum, rules), deviants=deviants)
    return _roll_back_deviants(states, deviants, "disputed")


def _majority(newest: States) -> States:
    """Gives those whose digest wins. Where there is no majority of all, those on trial have no vote.

    They have all replayed their last step, and may have erred alike. So by themselves they only outvote one another.
    """
    tried = tuple(state for state in newest if not state.on_trial)
    winner = _most_held(newest, 2)
    if tried and all(state.digest != winner for state in tried):
        is_unchallenged = not winner and len(tried) == 1 < len(newest) and not tried[0].disputed
        winner = _most_held(tried, 1 if is_unchallenged else 2)
    return tuple(state for state in newest if state.digest == winner)


def _most_held(voters: States, least: int) -> str | None:
    digest, votes = Counter(state.digest for state in voters).most_common(1)[0]
    return digest if votes >= max(len(voters) // 2 + 1, least) else None


def _start(states: Sequence[MemberState], rules: Rules) -> Plan:
    staying = [state for state in states if not state.replica_exit]
    leavers = tuple(state for state in states if state.replica_exit)
    impatient = any(state.impatient for state in staying)
    is_short = not {state.replica for state in staying}.issuperset(range(rules.size.expected))
    if not staying or (is_short and not impatient):
        message = f"the first step waits for {_absent(staying, rules)}, up to fault_tolerance.start_timeout_seconds"
        if outside := [str(state.replica) for state in states if is_outside(state, rules.size)]:
            message += f". Replica {', '.join(outside)} lies outside the group, and is no spare"
    elif is_short and any(s.suspects_members for s in staying) and not staying[0].job:
        message = "the lighthouse hears from a replica that has not asked it yet, and that may hold the job's state"
    elif unread := copies.with_unread_storage(staying):
        message = f"replica {unread.replica} cannot read its storage, which may hold the best checkpoint"
        return Plan("wait", "unread", message, leavers=leavers)
    else:
        founder = copies.founder_among(sorted(staying, key=lambda state: (is_outside(state, rules.size), state.spare)))
        return Plan("audit", busy=(founder,), leavers=leavers)
    return Plan("wait", "start", message, leavers=leavers)


def _newest(states: Sequence[MemberState]) -> States:
    """Gives those with the newest sound state. Of two equally long histories, the one that saw more tokens wins.

    A state that was rewound on purpose does not come back because the replicas of the new era have gone bad.
    """
    era = max(state.era for state in states if state.has_state)
    sound = [state for state in states if state.digest != UNSOUND and state.era == era]
    if not (holders := [state for state in sound if state.has_state]):
        return ()
    copies = Counter(state.lineage for state in holders)
    best = max(holders, key=lambda s: (s.step, s.tokens, s.skips, s.generation, copies[s.lineage], -s.replica))
    return tuple(s for s in sound if s.lineage == best.lineage and s.detour == best.detour and s.step == best.step)


def _roll_back_deviants(states: Sequence[MemberState], deviants: States, cause: Cause) -> Plan:
    """Plans for a quorum in which no state can be trusted."""
    leavers = tuple(state for state in states if state.is_leaving)
    staying = [state for state in _loaders_among(deviants) if state not in leavers]
    if not staying and (why := _failed_rollback(deviants)):
        return Plan("end", exit=why, deviants=deviants)
    base = Plan("wait", "all_left", "every holder of the state has left", leavers=leavers, deviants=deviants)
    saved = copies.newest_saved(deviants)
    loader = max(staying, key=lambda s: (s.era, s.step, copies.saved_for(s, saved).step, -s.blind_audits), default=None)
    return _rollback(base, states, loader, cause) if loader else base


def _failed_rollback(states: States) -> Exit | None:
    return next((s.job_exit for s in states if s.job_exit and s.job_exit.reason == "diverged"), None)


def _loaders_among(holders: States) -> States:
    """Gives those whose directory has not been tried. A newcomer's may lack a checkpoint that is early enough."""
    tried = {state.location.directory for state in holders if _failed_rollback((state,))}
    trusted = tuple(state for state in holders if not state.is_evicted) or holders
    return tuple(state for state in trusted if state.location.directory not in tried)


def _rollback(base: Plan, states: Sequence[MemberState], loader: MemberState, cause: Cause) -> Plan:
    """Lets a save in flight end first: finishing later, it would delete the checkpoint that the job went back to."""
    if writing := tuple(state for state in states if state.saving):
        return replace(base, action="drain", cause=cause, busy=writing)
    return replace(base, action="rollback", cause=cause, busy=(loader,))


def _with_followers(plan: Plan, states: Sequence[MemberState], rules: Rules) -> Plan:
    """Gives donors to those who can heal beside the plan's work."""
    if len(plan.holders) == len(states) and not any(state.awaits_passenger for state in states):
        return plan
    if plan.action in ("wait", "rollback", "end") or plan.final or any(state.job_exit for state in plan.holders):
        return plan
    members = plan.busy if plan.action == "train" else connected(plan.holders)
    others = [state for state in states if state not in (*plan.holders, *plan.busy, *plan.leavers)]
    others = [state for state in others if not _is_awaited_by_the_audit(state, plan)]
    healers, taken = _healers(others, members, rules), (*members, *(plan.busy if plan.action == "heal" else ()))
    joining = joining_among([state for state in healers if state not in plan.surplus], taken, rules.size)
    followers = [state for state in joining if not state.trails and _can_follow(state, members, rules)]
    donors = {state.incarnation: donors_to_follow(place, members) for place, state in enumerate(followers)}
    donors |= {s.incarnation: donors_of_spare(s, members) for s in healers if s.trails or s not in joining}
    is_full = rules.size.room_beside(sum(not state.is_leaving for state in taken) + len(joining)) == 0
    spares = tuple(state for state in others if state not in joining and (is_full or state in healers))
    plan = replace(plan, followers=donors, spares=spares)
    if plan.action != "train" or plan.writers or any(state.rejections or state.skips for state in plan.holders):
        return plan
    if rules.has_intervals and not all(state.ready for state in members):
        awaited = any(state.awaits_passenger for state in members) or any(may_board(s, rules) for s in followers)
        return replace(plan, boarding=awaited)
    level = members[0].step if rules.has_intervals else members[0].step - 1
    return replace(plan, passengers=connected(tuple(state for state in followers if 0 <= state.whole_at == level)))


def _is_awaited_by_the_audit(state: MemberState, plan: Plan) -> bool:
    """An audit needs all of a newer generation in one round. Rounds do not wait for followers, who would take turns."""
    return plan.action == "audit" and all(state.generation > holder.generation for holder in plan.holders)


def may_board(follower: MemberState, rules: Rules) -> bool:
    """Says whether a follower is worth another round at the barrier. A delayed sync has to wait for that round."""
    return rules.has_intervals and (follower.whole_at >= 0 or not rules.delays_syncs)


def _healers(behind: Sequence[MemberState], members: States, rules: Rules) -> list[MemberState]:
    """Gives those that want to heal. One that could not train with all the members would only fall behind again."""
    willing = (
        state for state in behind if not (state.replica_exit or state.heal_backoff or is_outside(state, rules.size))
    )
    return [state for state in willing if not any(is_cut(state, member) for member in members)]


def _can_follow(state: MemberState, members: States, rules: Rules) -> bool:
    """Members that are too few, paused, or have yet to take a step, lose nothing by a pause, and that heals faster."""
    are_training = len(members) >= rules.min_members and not rules.paused and any(s.step_seconds for s in members)
    return state.can_follow and are_training


def _examined_first(plan: Plan) -> Plan:
    """Has the holders find their state finite, and alike, before it is saved, served or called finished."""
    finishes = plan.exit is not None and plan.exit.reason == "data_exhausted"  # The last step takes its own digest.
    if (finishes or plan.action in ("heal", "save")) and (
        unexamined := tuple(state for state in plan.holders if state.digest is None)
    ):
        return Plan(
            "digest",
            holders=plan.holders,
            busy=unexamined,
            surplus=plan.surplus,
            saved=plan.saved,
            audited=plan.audited,
        )
    return plan


def _proceed(states: Sequence[MemberState], holders: States, quorum: str, rules: Rules) -> Plan:
    behind = [state for state in states if state not in holders] if len(holders) < len(states) else []
    if surplus := surplus_among(holders, rules.size, rules.min_members):
        holders = tuple(state for state in holders if state not in surplus)
    saved, staying = copies.newest_saved(holders), tuple(state for state in holders if not state.replica_exit)
    leavers = tuple(state for state in behind if state.replica_exit)
    base = Plan("wait", holders=holders, surplus=surplus, saved=saved, leavers=leavers)

    # At step 0, those with no state count as holders, since their initial weights are the same.
    with_state = tuple(state for state in holders if state.has_state)
    if staying and (founder := copies.ahead_on_disk(states, with_state, rules.stride)):
        return replace(_without_leavers(replace(base, holders=with_state)), action="audit", busy=(founder,))
    fenced = max(state.fenced_by for state in holders) > max(state.generation for state in holders)
    if staying and (fenced or not any(state.audited == quorum for state in holders)):
        return _audit(base, staying)
    if fenced and not any(state.audit_waits for state in holders):
        return _audit(base, staying)  # Whoever fenced the last holders may be dead, and then they have to save.
    base = replace(base, audited=bool(staying))
    if holders[0].wants_rollback and not fenced:
        if not (loaders := _loaders_among(holders)):
            return replace(base, action="end", exit=_failed_rollback(holders))
        loader = max(loaders, key=lambda state: (-state.blind_audits, copies.saved_for(state, saved).step))
        return _rollback(base, states, loader, "guard")
    job_exit = next((state.job_exit for state in holders if state.job_exit), None)
    if fenced:  # Those that leave may not save, and the job goes on without them.
        return replace(base, cause="too_few", holders=(), leavers=base.leavers + holders)
    if not job_exit and _may_be_preempted(holders) and (saving := _finish(base, None, rules)).final:
        return saving
    if not (job_exit or staying) and sum(s.trails for s in _healers(behind, holders, rules)) >= rules.min_members:
        return replace(base, action="takeover")  # The last members stay until a spare has their state.
    if job_exit or not staying:
        return _finish(base, job_exit, rules)
    # Finished intervals are committed first. Whoever joined in would keep them waiting for a whole interval more.
    if len(ready := connected(tuple(state for state in staying if state.ready))) >= rules.min_members:
        return replace(base, action="train", busy=without_suspects(ready, rules.min_members))
    writers = rules.interval and copies.periodic_writers(
        holders, saved, rules.interval, rules.milestone_interval, rules.save_at
    )
    plan = _heal_or_train(_without_leavers(base), behind, rules)
    if not writers:
        return plan
    all_train = plan.action == "train" and plan.busy == holders and not any(state.rejections for state in holders)
    if all_train and all(state.saves_beside for state in writers):
        return replace(plan, writers=writers)
    return replace(base, action="save", busy=writers)


def _may_be_preempted(holders: States) -> bool:
    """Says whether all members have had a signal. They then save before a spare takes over, whose own may be due."""
    members = [state for state in holders if not state.on_trial]
    return bool(members) and all(state.hurried and not state.save_failures for state in members)


def _without_leavers(plan: Plan) -> Plan:
    leavers = tuple(state for state in plan.holders if state.is_leaving)
    if not leavers:
        return plan
    return replace(plan, holders=tuple(s for s in plan.holders if s not in leavers), leavers=plan.leavers + leavers)


def _audit(base: Plan, staying: States) -> Plan:
    """An audit may have to wait for long, so those that want to leave go first, if another has the state."""
    if any(state.has_state for state in staying):
        base = _without_leavers(base)
    auditor = max(base.holders, key=lambda s: (s.has_state, s.fenced_by, -s.blind_audits, -s.replica))
    return replace(base, action="audit", busy=(auditor,))


def _heal_or_train(base: Plan, behind: Sequence[MemberState], rules: Rules) -> Plan:
    members = connected(base.holders)
    enough = len(members) >= rules.min_members
    joining = joining_among(_healers(behind, members if enough else (), rules), members, rules.size)
    is_expected = base.leavers and rules.size.room_beside(len(members)) and any(s.current_spares for s in members)
    if is_expected or any(state.trails for state in _healers(joining, members, rules)):
        return replace(base, action="takeover")
    # An eviction may follow a rollback, and the one that has loaded the checkpoint would then train alone.
    is_put_off = enough and not all(state.is_evicted for state in base.leavers)
    healers = [] if is_put_off else [s for s in joining if not _can_follow(s, members, rules)]
    if donors := pair_with_donors(healers, members if enough else base.holders):
        return replace(base, action="heal", busy=tuple(h for h in healers if h.incarnation in donors), donors=donors)
    if rules.paused:
        return replace(base, action="paused")
    if not enough:
        message = f"{len(members)} of the {rules.min_members} members that fault_tolerance.min_replica_size asks for"
        return replace(base, cause="too_few", message=f"{message} are here; waiting for {_absent(members, rules)}")
    return replace(base, action="train", busy=without_suspects(members, rules.min_members))


def _finish(base: Plan, job_exit: Exit | None, rules: Rules) -> Plan:
    holders = base.holders
    skip_last = job_exit is not None and job_exit.reason == "finished" and not rules.save_last
    last = job_exit is not None and job_exit.outcome == "finished"
    exports = last and any(state.exports for state in holders)
    groups = copies.by_directory(holders)
    owed = [name for name in groups if saves.is_owed(holders[0].step, base.saved[name], exports=exports)]
    owed = owed if rules.interval is not None and not skip_last else []
    hurried = all(state.hurried for state in holders) or len(owed) < len(groups)
    writers = tuple(
        copies.writer_among(group)
        for name, group in groups.items()
        if any(s.saving for s in group)
        or (name in owed and not any(s.save_hopeless or (hurried and s.save_overdue) for s in group))
    )
    if writers:
        return replace(base, action="save" if owed else "drain", busy=writers, final=True, last=last)
    if len(owed) == len(groups):
        return replace(base, action="end", exit=save_failed(holders[0].step))
    if job_exit:
        return replace(base, action="end", exit=job_exit)
    message = "every holder of the state has left"
    return replace(base, cause="all_left", message=message, holders=(), leavers=base.leavers + holders)


def _absent(present: Sequence[MemberState], rules: Rules) -> str:
    absent = sorted(set(range(rules.size.expected)) - {state.replica for state in present})
    if not absent:
        return "more replicas"
    return f"replica{'s' if len(absent) > 1 else ''} {', '.join(map(str, absent))}"
