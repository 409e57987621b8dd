"""Judges a simulated run: by the true state as it goes, and by the real `verify` at its end."""

import contextlib
import itertools
import math
import re
from collections import Counter, defaultdict, deque

from tests.simulation.storage import Link, MemoryStore, Outages
from titan_elastic.config.resolve import stride
from titan_elastic.history import events
from titan_elastic.history.traces import Trace
from titan_elastic.history.verify import check
from titan_elastic.protocol.members import UNSOUND
from titan_elastic.protocol.progress import generation_number
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.storage.manifest import NAME

_SETTLE_SECONDS = 150.0
"""After the last fault: a join timeout or a start timeout, a backoff, and a recovery."""
_PACE = 0.7
_SUPERSEDED_SECONDS = 15.0
_STOP_SECONDS = 30.0
_SPOILERS = ("nan_weights", "flip_bit", "bad_replay")
_ROSTER_TROUBLE = ("folder_error", "folder_full", "folder_hang", "lose_roster_entry", "slow_storage")
_CHECKPOINT_TROUBLE = ("checkpoint_error", "disk_full", "checkpoint_hang")
LIGHTHOUSE_TROUBLE = ("kill_lighthouse", "freeze_lighthouse", "cut_lighthouse")
_STALL_SECONDS = _SPARE_SECONDS = 2.0
_GLANCE_SECONDS = 0.5
"""For which the audit at a spare's arrival waits for a run folder that hangs or is slow."""
_FREEZES = ("freeze", "freeze_and_replace", "freeze_and_relaunch")
CUTS = ("cut", "isolate", "partition", "firewall", "slow_link")
_MOST_TRIES, _TRIES_SECONDS = 8, 30.0
"""Of one kind of heal, or a periodic save, that fails again and again. Ten failed heals end a replica."""
_MOST_PLANS, _PLANS_SECONDS = 200, 2.0
_EXCUSES = {
    "signal": ("signal", "signal_then_kill"),
    "diverged": (*_SPOILERS, "short_reads", "checkpoint_error", "lose_file"),
    "evicted": ("nan_once", *_SPOILERS),
    "heal_failed": ("bad_donor", "slow_link"),
    "save_failed": _CHECKPOINT_TROUBLE,
    "storage_unavailable": (*_CHECKPOINT_TROUBLE, "short_reads"),
    "data_unavailable": ("data_error",),
    "no_checkpoint_loads": ("lose_file", "short_reads"),
    "bad_input": ("rewind",),
    "stop": ("stop",),
    "drain": ("drain", "resize"),
    "refused": ("freeze_and_replace", "freeze_and_relaunch", "rival_job", "other_hardware"),
}
"""By the reason of an exit, the faults of which one must have struck."""


class Violation(AssertionError):
    def __init__(self, rule, how):
        super().__init__(f"{rule}: {how}")
        self.rule = rule


class Oracle:
    def __init__(self, world):
        self._world = world
        self._stride = stride(world.settings)
        self._states = {}
        """By lineage, the true state after that commit."""
        self._lineages, self._digested = set(), set()
        self._commits = []
        """The time and the number of members of each."""
        self._lately = []
        """The launch, the lineage and the parent of the last commits."""
        self._finishers = []
        self.tree = None
        """What `verify` made of the history."""
        self._donors_tried, self._decided = {}, {}
        self.ended_for_good = self._two_jobs = self._has_two_secrets = False
        self.cancelled_a_holder = False
        """The operator has ended a replica that missed the end of the run, and that was training the rest again."""
        self._on_purpose = False
        """A guard or a dispute has called for a rollback."""
        self._disturbed_at = 0.0
        self._spoiled_at, self._old_launch_seen_at = math.inf, -math.inf
        self._audited_at = -math.inf
        self._audited_blindly = False
        """An audit could not know of a loss, because the roster no longer had the entry that showed it."""
        self._disputed, self._ever_needed = set(), set()
        self.woke_at = Counter()
        self._took_over = defaultdict(str)
        """By launch, the last generation that it began while no later launch had a holder in reach."""
        self._begun_beside, self._made_way_at = set(), 0
        """The generations that an old launch began, and the furthest step that it gave up with no record of that."""
        self._foundings = defaultdict(set)
        """By founder, the disks of those who were in its quorum."""
        self._audits = {}
        """By auditor: the changes that the world had seen when it began, and the live replicas that were ahead."""
        self._planned_at, self._published = {}, {}
        """When each process last got a plan, and when each step was last saved."""
        self._rollbacks = defaultdict(list)
        """By the step that each went back to, its disk and when it was planned."""
        self._failures, self._superseded = defaultdict(list), defaultdict(list)
        self._commits_since_a_save = Counter()
        self._plans_since_a_commit = defaultdict(lambda: deque(maxlen=_MOST_PLANS))

    def whole_checkpoints(self, disks=None):
        """Gives the manifests on those disks, by step, or else on all that hosts have now."""
        return {found.step: found.manifest for found in self._whole(disks or self._world.storage.disk_of.values())}

    @staticmethod
    def _whole(disks):
        directories = (CheckpointDirectory(MemoryStore(disk.folders, Outages(), 0)) for disk in dict.fromkeys(disks))
        return [found for directory in directories for found in directory.survey() if found.manifest]

    def collective(self, kinds):
        if len(kinds) > 1:
            raise Violation("collectives", f"the members of a group entered different ones: {sorted(kinds)}")

    def planned(self, process, plan):
        (times := self._plans_since_a_commit[process]).append(self._world.scheduler.now)
        if len(times) == _MOST_PLANS and times[-1] < times[0] + _PLANS_SECONDS:
            raise Violation("spin", f"{process.name} has {_MOST_PLANS} rounds in {_PLANS_SECONDS:g} s, and no commit")
        self._on_purpose |= plan.action == "rollback" and plan.cause != "unsound"
        if plan.deviants or plan.action in ("rollback", "judge"):
            self._disturbed_at = self._world.scheduler.now  # A fault may show long after it struck.
        if self._world.retired and "another replica has to decide" in plan.message:
            self.disturbed()  # The job cannot know that its third replica is gone for good.
        # One that has replayed its last step has no vote against a lone member, even if that has a flipped bit.
        me = process.node._ledger.me
        if plan.cause == "disputed" or (me in plan.deviants and me.on_trial and len(plan.holders) <= 1):
            self._disputed.add(process)
        self._ever_needed.update(state.replica for state in (*plan.holders, *plan.in_group))
        if plan.action == "audit" and not plan.holders and process.storage is self._world.storage:
            self._foundings[plan.busy[0].incarnation].add(process.disk)
        self._audits.pop(process, None)
        self._planned_at[process] = self._world.scheduler.now
        if plan.action == "audit" and plan.busy[0].incarnation == process.incarnation:
            self._audited_at = self._world.scheduler.now
            self._audits[process] = self._world.changes, self._ahead_of(process)

    def _ahead_of(self, process):
        """Gives the healthy holders that the roster shows, and a dial would find, well ahead of a process."""
        world, own = self._world, process.trainer.progress
        return [
            other
            for other in world.living
            if (entry := process.folder.roster.get(other.incarnation))
            and entry not in process.struck  # Its loss is on record, and it has not moved since.
            and all(
                (each.era, each.step) > (own.era, own.step + self._stride) for each in (entry, other.trainer.progress)
            )
            and _is_healthy(other)
            and other not in self._disputed
            and world.network.dial(process, other) == "answered"
            and not world.network.slow
        ]

    def adopting(self, process):
        """Holds an audit to what it could have known: one during which no fault began or ended."""
        changes, ahead = self._audits.pop(process, (None, ()))
        if process.node.plan.action in ("audit", "rollback"):
            self._audited_blindly |= self._misses_an_entry(process)
            generation = process.node._ledger.generation
            if generation != process.generation and process.launch is not self._world.launch:
                self._begun_beside.add(generation)
            if generation != process.generation and not self._reaches_a_later_launch(process):
                self._took_over[process.launch] = generation
        if changes != self._world.changes:
            return
        if process.storage.outages.has("error", process.replica) and not process.holds_state:
            raise Violation("audit", f"{process.name} founds the job, though it cannot read the roster")
        # Only the roster shows another launch, and those who have missed no quorum do not wait for it to be read.
        is_blind = process.spool.is_stuck or process.storage.outages.has("slow", process.replica)
        if still := [
            other
            for other in self._ahead_of(process)
            if other in ahead and (other.launch is process.launch or not is_blind)
        ]:
            raise Violation("audit", f"{process.name} does not wait for {still[0].name}, which is ahead and in reach")
        if not self._world.faults.has(*_ROSTER_TROUBLE):
            self.resuming(process, process.trainer.progress.step + self._stride)

    def _reaches_a_later_launch(self, process):
        """Says whether a healthy holder of a launch after its own would answer it."""
        world = self._world
        later = world.launches[world.launches.index(process.launch) + 1 :] if process.launch in world.launches else []
        holders = [other for other in world.living if other.launch in later and _is_healthy(other)]
        return not later or any(world.network.dial(process, other) == "answered" for other in holders)

    def _misses_an_entry(self, process):
        """Says whether a process that got further than this one is missing from the roster."""
        lost = (self._world.processes[name].trainer.progress for name in process.folder.lost_entries)
        return any(other.step > process.trainer.progress.step for other in lost)

    def noted(self, process, line):
        """Holds that what fails is tried again with a backoff."""
        name, now = line["event"], self._world.scheduler.now
        if name == events.RUN_ROLLED_BACK:
            self._rollbacks[line["step"]].append((process.disk, self._planned_at[process]))
        elif name in (events.REPLICA_HEALED, events.CHECKPOINT_SAVED):
            self._failures.clear()
        elif name == events.HEAL_FAILED or (name == events.CHECKPOINT_FAILED and _saves_periodically(process)):
            is_paused = process.node.plan.action == "heal"
            (times := self._failures[process, name, is_paused]).append(now)
            if len(times) > _MOST_TRIES and now < times[-_MOST_TRIES - 1] + _TRIES_SECONDS:
                raise Violation(
                    "backoff", f"{process.name} has {name} over {_MOST_TRIES} times in {_TRIES_SECONDS:g} s"
                )

    def _check_an_old_launch_stops(self, process):
        world, address = self._world, process.launch.lighthouse.address
        roster = process.folder.roster.values()
        if world.faults.active or not any(
            e.generation > process.generation and e.lighthouse != address for e in roster
        ):
            self._superseded.pop(process.launch, None)
            return
        (times := self._superseded[process.launch]).append(world.scheduler.now)
        if len(times) > 3 and times[-3] > times[0] + _SUPERSEDED_SECONDS:
            raise Violation("fence", f"{process.name} trains on, long after the roster showed a newer launch")

    def saving(self, process):
        process.trainer.require_own_tensors()
        if process.storage is self._world.storage:
            self._commits_since_a_save.clear()

    def _check_saves_are_made(self, process, order):
        """Holds that no two intervals pass without an attempt at a checkpoint, unless the storage held it up."""
        world, interval = self._world, self._world.job.interval
        self._commits_since_a_save[process] += 1
        busy = any(other.checkpointer.saving for other in world.living) or process.node._ledger.me.save_backoff
        if busy or self._failures or world.storage.checkpoint_outages.counts:
            self._commits_since_a_save.clear()
        if interval and self._commits_since_a_save[process] * self._stride > 2 * (interval + self._stride):
            raise Violation("interval", f"{process.name} commits step {order.progress.step}, long after a save was due")

    def fetching(self, process, donor):
        """Holds that a healer does not go back to a broken donor, while a holder that it has not tried stands by."""
        plan, tried = process.node.plan, self._donors_tried.setdefault(process, [])
        idle = [state for state in plan.holders if plan.role_of(state) == "stand_by" and not state.replica_exit]
        untried = [state.replica for state in idle if state.incarnation not in tried]
        if untried and tried[-2:] == [donor.incarnation] * 2 and not any(s.cut_from for s in (*idle, *plan.busy)):
            raise Violation("donor", f"{process.name} tries {donor.name} a third time, and never replica {untried[0]}")
        tried.append(donor.incarnation)

    def overwriting(self, process, *, has_stash):
        if _is_healthy(process) and not has_stash and process.node._ledger.digest != UNSOUND:
            raise Violation("healthy", f"{process.name} writes over its state, and has kept no copy")

    def deciding(self, process, progress):
        """A donor has decided on a step once it forwards that."""
        if self._decided.get(process) is not progress and process.connection.sees_a_loss():
            raise Violation("late commit", f"{process.name} commits a step that it can see its members gave up")
        self._decided[process] = progress

    def applying(self, process, order, contributions, *, reduced):
        state, members = process.trainer.state, order.fields["members"]
        if not reduced or [each.offer.measure.replica for each in contributions] != members:
            raise Violation("one model", f"{process.name} applies gradients that are not the mean of {members}")
        if not order.alone:
            self.deciding(process, order.progress)
        if len(members) < self._world.job.min_members:
            raise Violation("members", f"{process.name} commits with {members}, below min_replica_size")
        self._check_portions(process, order, [each.portion for each in contributions])
        for each in contributions:
            if each.basis.weights != state.weights and not (each.basis.flipped or state.flipped):
                raise Violation("one model", f"{process.name} applies a gradient of other weights")
            if each.basis.weights != state.weights and order.fields["parent"] in self._digested:
                raise Violation("one model", f"{process.name} trains on with a member that had another digest")
            cursors = state.cursors if len(state.cursors) == each.portion.dealt else None
            if any(index < (cursors[share] if cursors else max(state.cursors)) for share, index in each.reads):
                raise Violation("data", f"{process.name} applies a batch that its state has had: {each.reads}")

    def _check_portions(self, process, order, portions):
        job, shares = self._world.job, sorted(share for each in portions for share in each.shares)
        if len({each[1:] for each in portions}) > 1 or len(set(shares)) < len(shares):
            raise Violation("data", f"the members of step {order.progress.step} do not read one deal: {portions}")
        if len(portions) > max(self._world.operator.sizes):
            raise Violation("members", f"{process.name} commits with {len(portions)} members, beyond the job's size")
        passes, dealt = portions[0].passes, portions[0].dealt
        if job.method == "exact" and shares != list(range(dealt)):
            raise Violation("data", f"{process.name} applies {portions} as an exact global batch")
        if job.method == "fixed" and (len(shares) != dealt or passes * dealt != job.size * (1 + job.later)):
            raise Violation("data", f"{process.name} applies {portions} as a fixed global batch")
        # Each share is read once in a commit, so one that rests falls behind the furthest by a batch an inner step.
        cursors = process.trainer.state.cursors
        skipped = len(self._world.bad_batches) or self._world.faults.has(*_SPOILERS, "blow_up")
        cut = self._world.intervals.shortfall  # So does one whose reader is cut short.
        unread = [at + cut[share] for share, at in enumerate(cursors) if share not in shares and len(cursors) == dealt]
        if unread and max(cursors) - min(unread) > job.absence_steps + 2 * self._stride and not skipped:
            raise Violation("data", f"step {order.progress.step} starves a share: {cursors}")

    def committed(self, process, order):
        state, lineage = process.trainer.state, order.progress.lineage
        if order.digest:
            self._digested.add(lineage)
        if lineage not in self._lineages:
            self._lineages.add(lineage)
            self._plans_since_a_commit.clear()
            self._check_pace(order)
            self._check_for_a_split(process, order)
            self._commits.append((self._world.scheduler.now, len(order.fields["members"])))
            self._check_an_old_launch_stops(process)
        if process.replica == order.fields["members"][0]:
            self._check_saves_are_made(process, order)
        if not state.flipped and None not in state.weights and self._states.setdefault(lineage, state) != state:
            raise Violation("one model", f"the members of step {order.progress.step} hold different state")

    def _check_pace(self, order):
        """Holds that a whole group keeps its pace and its members through faults that need not concern it."""
        world = self._world
        harmless = {*_ROSTER_TROUBLE, *LIGHTHOUSE_TROUBLE, "purge_identity", "set_rate", "set_steps"}
        harmless.update(_CHECKPOINT_TROUBLE if world.job.background_saves else ())
        others = [fault for fault in world.faults.struck if fault.kind not in harmless and not self._hit_a_spare(fault)]
        stall = sum(fault.seconds if fault.kind in ("cut", "isolate", "partition") else math.inf for fault in others)
        if not self._commits or self._disturbed_at or stall > _STALL_SECONDS or (stall and world.job.timeout < 5):
            return
        if world.job.follows and world.job.spares:  # They join as any replica does.
            return
        since, members = self._commits[-1]
        if world.job.spares and self._audited_at >= since and world.faults.has("folder_hang", "slow_storage"):
            stall += _GLANCE_SECONDS
        if members == world.wanted > len(order.fields["members"]):
            raise Violation("pace", f"step {order.progress.step} lacks a member, though none has failed")
        if members == world.wanted and (gap := world.scheduler.now - since) > self._commit_seconds() + stall:
            raise Violation("pace", f"a commit took {gap:.1f} s, though no member has failed")

    def _hit_a_spare(self, fault):
        """Says whether the fault struck a spare alone, and one that has never been needed."""
        is_its_own = fault.kind in ("kill", "power_loss", "hang", "freeze", "bad_replay", "nan_weights")
        return is_its_own and fault.replica >= self._world.first_spare and fault.replica not in self._ever_needed

    def _check_for_a_split(self, process, order):
        """Holds that two parts of a launch do not go on side by side, while both can see the other in the roster."""
        world, members = self._world, set(order.fields["members"])
        self._lately = [*self._lately[-5:], (process.launch, order.progress.lineage, order.fields["parent"])]
        blind = world.job.storage != "shared" or world.faults.has(*_ROSTER_TROUBLE, *_FREEZES)
        chains = []
        for launch, lineage, parent in self._lately:
            chain = next((chain for chain in chains if chain[-1] == parent), None)
            if launch is process.launch:
                chain.append(lineage) if chain else chains.append([lineage])
        order_of = [lineage for _, lineage, _ in self._lately]
        interleaved = len(chains) == 2 and order_of.index(chains[1][0]) < order_of.index(chains[0][-1])
        if interleaved and min(map(len, chains)) == 3 and not blind:
            raise Violation("split", f"{sorted(members)} and others have each taken three steps, side by side")

    def longest_gap(self):
        """Gives the most seconds between two commits."""
        return max((later - earlier for (earlier, _), (later, _) in itertools.pairwise(self._commits)), default=0.0)

    def replacing(self, process, progress, state, *, is_examined):
        old = process.trainer.progress
        self._donors_tried.pop(process, None)
        self._commits_since_a_save.pop(process, None)
        if None in state.weights and is_examined:
            raise Violation("finite", f"{process.name} takes weights that are not finite")
        healthy = _is_healthy(process)
        same = (progress.era, progress.lineage, progress.detour) == (old.era, old.lineage, old.detour)
        has_a_vote = not process.node._ledger.on_trial or len(process.node.plan.holders) > 1
        if healthy and state.flipped and same and has_a_vote and not self._has_two_copies(process, state):
            raise Violation("outvoted", f"{process.name} gives up healthy state for a corrupt copy with no majority")
        called_for = self._on_purpose or self._world.faults.has("rewind")
        condemned = (called_for and progress.era > old.era) or process in self._disputed
        self._disputed.discard(process)
        if not process.holds_state and process.node.plan.action == "heal":
            self._check_no_better_checkpoint_is_given_up(process, progress)
        if healthy and progress.era < old.era:
            raise Violation("backwards", f"{process.name} takes state from before a rollback")
        if healthy and progress.step < old.step and not condemned:
            raise Violation("backwards", f"{process.name} gives up a healthy step {old.step} for step {progress.step}")

    def took_commit(self, process, progress, state):
        """Holds that a spare has the state that the members have, data and all."""
        if progress.lineage not in self._lineages and process.storage is self._world.storage:
            raise Violation("one model", f"{process.name} takes step {progress.step}, which nobody has committed")
        theirs = self._states.get(progress.lineage, state)
        if theirs != state and not (state.flipped or None in state.weights or self._world.faults.has(*_SPOILERS)):
            raise Violation("one model", f"{process.name} has another step {progress.step} than the members")

    def _check_no_better_checkpoint_is_given_up(self, process, progress):
        """Holds that a short outage of its disk does not make a replica that comes back heal to an older step."""
        world = self._world
        outage = sum(fault.seconds for fault in world.faults.struck if fault.kind in _CHECKPOINT_TROUBLE)
        excuses = (*_ROSTER_TROUBLE, *_SPOILERS, "lose_file", "short_reads", "rewind", "freeze_and_relaunch")
        if world.job.storage != "disks" or not 0 < outage < 30 or self._on_purpose or world.faults.has(*excuses):
            return
        if (newest := max(self.whole_checkpoints([process.disk]), default=0)) > progress.step + self._stride:
            raise Violation("newest", f"{process.name} heals to step {progress.step}, and has {newest} on its disk")

    def _has_two_copies(self, process, state):
        return sum(other.trainer.state == state for other in self._world.processes.values() if other is not process) > 1

    def resuming(self, process, step):
        """Holds that a load or an audit passes over no checkpoint beyond `step`, unless one may be lost or undone."""
        world, whole = self._world, self.whole_checkpoints([process.disk])
        came_audited = process.node._ledger.me.audited
        if (
            self._on_purpose
            or world.faults.has("lose_file", "short_reads", "rewind")
            or (world.job.storage != "shared" and world.faults.has("freeze_and_relaunch") and process.holds_state)
            or process.storage is not world.storage
            # With no shared roster, one that was cut off or frozen has no sign of the others until it misses a quorum.
            or (world.job.storage != "shared" and world.faults.has(*CUTS, *_FREEZES) and came_audited)
        ):
            return
        if (newest := max(whole, default=0)) > step and self._published.get(
            (process.disk, newest), math.inf
        ) < self._planned_at[process]:
            raise Violation("newest", f"{process.name} goes on from before step {newest}, whose checkpoint is whole")

    def serving(self, process):
        if None in process.trainer.state.weights:
            raise Violation("finite", f"{process.name} serves weights that are not finite")

    def published(self, process, progress, state):
        if process.storage is self._world.storage:
            self._published[process.disk, progress.step] = self._world.scheduler.now
        if None in state.weights:
            raise Violation("finite", f"{process.name} saved weights that are not finite")

    @contextlib.contextmanager
    def watching_checkpoints(self, process):
        """Holds that no launch removes what a later launch saved, while that one still runs."""
        folders = process.disk.folders if process.storage is self._world.storage else {}
        before = {name: next(iter(files)) for name, files in folders.items() if NAME in files}
        writers = {name: [f for f in folders[name] if f.endswith(".distcp")] for name in before}
        yield
        launches = [launch for launch in self._world.launches if launch.storage is self._world.storage]
        if self._world.job.storage != "shared" and (self._world.faults.has(*CUTS, "replace_host") or len(launches) > 2):
            return  # Launches that share no roster know of one another only by a dial.
        for name, files in writers.items():
            if files and NAME not in folders.get(name, ()):
                writer = self._world.processes[files[0].partition(".")[0]]
                later = launches.index(writer.launch) > launches.index(process.launch)
                # With folders of their own, it has an address to dial only if that launch has had state on its host.
                hosts = [p for p in self._world.processes.values() if p.launch is writer.launch and p.generation]
                later &= any(p.folder is process.folder for p in hosts)
                later &= self._took_over[process.launch] <= writer.generation
                if later and any(p.holds_state and not p.frozen for p in self._world.of(-1, writer.launch)):
                    raise Violation("fence", f"{process.name}, of an old launch, removed {name} of the running one")

    def made_a_secret(self, process):
        """Notes a secret that was made since those who have the job's could not put it back."""
        world = self._world
        others = [p for p in world.living if p is not process and p.secret and p.folder is process.folder]
        able = [p for p in others if p.node and not p.frozen and world.scheduler.now > self.woke_at[p] + 5]
        if able and not world.faults.has(*_ROSTER_TROUBLE):
            raise Violation("secret", f"{process.name} makes a secret, though the job's could have been put back")
        self._has_two_secrets |= bool(others)

    def disturbed(self):
        self._disturbed_at = self._world.scheduler.now

    def exited(self, process, why):
        world = self._world
        if process.storage is not world.storage:
            return
        ran_out = why.reason == "data_exhausted" or process.trainer.progress.step >= min(world.operator.steps)
        if process.holds_state and ran_out and why.outcome in ("finished", "interrupted"):
            self._finishers.append(process)
        if why.outcome == "finished":
            # With no mark and no checkpoint, nothing tells a replica that comes late that the run is over.
            self.ended_for_good |= not world.job.interval and world.storage.finished_at is None
            return
        # A fetch that broke off may have written nothing, and the replica cannot tell.
        if why.reason == "heal_failed" and not process.holds_state and "initial weights" in why.message:
            return  # It had nothing to lose.
        if why.reason == "storage_unavailable" and _is_healthy(process) and not self._on_purpose:
            raise Violation("healthy", f"{process.name} throws its state away: {why.message}")
        if why.reason == "save_failed" and world.job.save_timeout > 1000 and self._nobody_hurries():
            raise Violation("healthy", f"{process.name} gives up a save, though nothing hurries it")
        jobs = {folder.job for folder in world.storage.folders} - {""}
        had_an_empty_host = world.faults.has("replace_host") or world.job.later or world.job.spares
        if why.reason == "refused" and len(jobs) > 1 and had_an_empty_host:
            world.reached["a second job was founded"] += 1  # By an empty host. It takes an operator to mend that.
            self.ended_for_good = self._two_jobs = True
            return
        went_on_unaware = world.job.storage != "shared" and process.generation in self._begun_beside
        if "launched again" in why.message and went_on_unaware:
            self._made_way_at = max(self._made_way_at, process.trainer.progress.step)
        if why.reason != "refused":
            self._disturbed_at = world.scheduler.now
        self.ended_for_good |= why.outcome == "fatal" and why.reason not in ("refused", "corrupt")
        if world.bits.explains(process, why):
            return
        outlasted = (
            sum(fault.seconds for fault in world.faults.struck if fault.seconds < math.inf) > world.job.quorum_timeout
        )
        launches = {process.launch, world.launch, *(p.launch for p in world.living if p.storage is world.storage)}
        other_launch = len(launches) > 1 or world.scheduler.now < self._old_launch_seen_at + 60
        kept_out = world.faults.lasting_cuts or other_launch or self._an_old_launch_has_the_job()
        kept_out = why.reason == "no_quorum" and (kept_out or outlasted or self._finished_apart())
        if "the ids of this job" in why.message:  # Only the job, or its own folder, can tell it of a larger size.
            met = [world.processes[state.incarnation] for state in process.node.plan.holders]
            told = any(other.node._ledger.rules.size.most > process.replica for other in met)
            alone = world.job.storage != "shared" and not told
            self.ended_for_good |= alone and bool(self._finishers)
            kept_out = alone or process.replica not in world.hosts_in_use
        timed_out = why.reason == "exit_duration" and world.job.time_limit
        if ("its secret" in why.message or "another job" in why.message) and self._has_two_secrets:
            kept_out = True
            self._check_the_refused_state_is_kept(process)
        if not (timed_out or kept_out) and not world.faults.has(*_EXCUSES.get(why.reason, ())):
            raise Violation("exit", f"{process.name} ends with {why.reason}: {why.message}")
        if why.reason == "diverged" and self._one_spoiler_ended_the_job(process):
            raise Violation("exit", f"{process.name} ends the job, which has a checkpoint to go back to: {why.message}")
        others = [p for p in world.living if p is not process and p.storage is world.storage and p.holds_state]
        if "another job" in why.message and process.holds_state and not self._rival_has_state():
            raise Violation("displaced", f"{process.name} is turned away for a job that has no state")
        if why.outcome in ("interrupted", "stopped") or why.reason == "no_quorum":
            self._check_nothing_is_lost(process, others)

    def _check_the_refused_state_is_kept(self, process):
        world, own = self._world, process.trainer.progress
        if not (world.job.interval and _is_healthy(process)) or self._on_purpose:
            return
        newer = [p for p in world.processes.values() if p.generation > process.generation and _is_healthy(p)]
        kept = [*(p.trainer.progress.step for p in newer), *self.whole_checkpoints()]
        if own.step > max(kept, default=0) + self._stride and not world.faults.has(*_CHECKPOINT_TROUBLE, "lose_file"):
            raise Violation("lost", f"{process.name} is refused for its secret, and nobody has its step {own.step}")

    def _nobody_hurries(self):
        return not (self._world.job.time_limit or self._world.faults.has(*_EXCUSES["signal"]))

    def _one_spoiler_ended_the_job(self, process):
        kinds = [fault.kind for fault in self._world.faults.struck if fault.kind in _EXCUSES["diverged"]]
        in_a_plan = process.node.plan.action == "end"
        saved_before = min(self._published.values(), default=math.inf) < self._spoiled_at
        disks = [self._world.processes[state.incarnation].disk for state in process.node.plan.deviants]
        in_reach = self._world.job.storage in ("shared", "bucket") or bool(self._whole(disks or [process.disk]))
        return in_a_plan and len(kinds) == 1 and kinds[0] in _SPOILERS and saved_before and in_reach

    def spoiled(self):
        self._spoiled_at = min(self._spoiled_at, self._world.scheduler.now)

    def _rival_has_state(self):
        return any(p.holds_state for p in self._world.processes.values() if p.storage is not self._world.storage)

    def _check_nothing_is_lost(self, process, others):
        world, step, state = self._world, process.trainer.progress.step, process.trainer.state
        if not (world.job.interval and process.holds_state) or None in state.weights or self._on_purpose:
            return
        plan, kinds = process.node.plan, {fault.kind for fault in world.faults.struck}
        if any(leaver.incarnation == process.incarnation for leaver in plan.leavers):
            # Another holder may be killed just after this one was let go, so only a run with no such loss tells.
            excused = kinds - _HARMLESS
        else:
            fenced = any(other.generation > process.generation for other in world.processes.values())
            excused = fenced or kinds & {*_SPOILERS, "lose_file", "rewind"}
        if excused:
            return
        kept = [*(other.trainer.progress.step for other in others), *self.whole_checkpoints()]
        if step > max(kept, default=0) + self._stride:
            raise Violation("lost", f"{process.name} stops in good order, and nobody has its step {step}")

    def _an_old_launch_has_the_job(self):
        """One that wakes before its successor has state keeps the job, with whichever replicas it has left."""
        world = self._world
        old = [p for p in world.living if p.launch is not world.launch and p.storage is world.storage]
        # Launches that share no roster make way only at the quorum's deadline.
        in_time = world.faults.active or world.scheduler.now < world.faults.calm_since + world.job.quorum_timeout + 60
        return any(p.holds_state or (world.job.storage != "shared" and in_time) for p in old)

    def _finished_apart(self):
        """A host that has a folder of its own may have seen another launch finish, and then stays away."""
        return self._world.job.storage != "shared" and self._finishers and len(self._world.launches) > 1

    def _quiet_since(self):
        world = self._world
        if self._an_old_launch_has_the_job():
            self._disturbed_at = self._old_launch_seen_at = world.scheduler.now
        return world.scheduler.now if world.faults.active else max(world.faults.calm_since, self._disturbed_at)

    def _commit_seconds(self):
        job = self._world.job
        shares = 2 if job.method == "fixed" and self._world.faults.lasting_cuts else 1
        shares *= 2 * job.size / self._world.wanted if job.method == "fixed" and job.size != self._world.wanted else 1
        shares *= 2 if job.method == "fixed" and job.follows else 1
        if job.method == "exact":
            members = max(self._full_group() if not job.follows else 1, 1)
            shares = math.ceil(job.first_shares / members) / math.ceil(job.first_shares / job.size)
        seconds = job.step_seconds * self._stride * shares
        if job.checks:  # A checker does the work of two, and a spare is waited for before and after its own.
            seconds += seconds + bool(job.spares) * (seconds + _SPARE_SECONDS)
        return (seconds + job.reduce_seconds + 0.1) / _PACE + 2 * bool(job.interval)

    def _full_group(self):
        world = self._world
        return world.wanted - len(world.faults.lasting_cuts) - len(world.retired)

    def watch_progress(self):
        """Holds that the job goes on, at its pace and with all its replicas, once the faults have ended."""
        world, allowed = self._world, self._commit_seconds
        while True:
            yield 20.0
            now, settled = world.scheduler.now, self._quiet_since() + _SETTLE_SECONDS + 3 * allowed()
            self._check_stops_are_heeded()
            if now > 4 * world.job.steps * allowed() + 3600:
                raise Violation("liveness", f"the job has not ended after {now:.0f} s")
            if now < settled + allowed() or self._finished_apart():
                continue
            recent = [members for time, members in self._commits if time > settled]
            if len(recent) < (now - settled) // allowed():
                raise Violation("liveness", f"{len(recent)} commits in the {now - settled:.0f} s since it had settled")
            if recent and min(recent) < self._full_group():
                raise Violation("liveness", f"a step has {min(recent)} members, long after the last fault")

    def _check_stops_are_heeded(self):
        """Holds that a replica ends soon after its signal or its time limit, unless a fault holds it up."""
        world, job = self._world, self._world.job
        for process in world.living:
            limit = process.launch.allocated_at[process.replica] + job.time_limit if job.time_limit else math.inf
            due = max(min(process.signalled_at, limit), world.faults.calm_since)
            if (
                not world.faults.active
                and world.scheduler.now > due + _STOP_SECONDS + 2 * job.step_seconds * job.replicas
            ):
                raise Violation("stop", f"{process.name} runs on, long after it had to stop")

    def _traces(self):
        """Gives what `verify` would find in the rest of the run folder."""
        for folder in self._world.storage.folders:
            entries = (entry for entry in folder.roster.values() if entry.step)
            yield from (Trace("roster", entry.step, None, entry.replica, entry.incarnation) for entry in entries)
            yield from (Trace("members", 0, None, *member) for member in folder.last_members.items())
            yield Trace("finished", folder.finished_at or 0)
        yield from (Trace("manifest", f.step, f.manifest.lineage) for f in self._whole(self._world.storage.disks))

    def _check_foreign_files(self):
        for disk in self._world.storage.disks:
            for folder, theirs in disk.foreign.items():
                now = disk.folders.get(folder, {})
                if now != theirs if type(now) is Link else not theirs.items() <= now.items():
                    raise Violation("foreign", f"the run changed files in {folder} that it did not write")

    def at_the_end(self):
        world = self._world
        self._check_foreign_files()
        self.tree, verdict = check(world.storage.logs, self._traces())
        if self._two_jobs:
            return
        founded_again = list(self._foundings.values())[1:]
        world.bits.at_the_end(self._finishers, founded_again[-1] if founded_again else set(world.storage.disks))
        world.intervals.at_the_end(self.tree)
        if self._finishers and not verdict.doubts and self.tree.surviving():
            ends = {process.trainer.progress.lineage for process in self._finishers}
            last = self.tree.surviving()[-1]
            # The history shows no generation in which nothing was committed or saved.
            unseen = any(generation_number(process.generation) > last.generation for process in self._finishers)
            saved = {
                event["lineage"]
                for event in self.tree.named(events.CHECKPOINT_SAVED)
                if event["generation"] > last.generation
            }
            unseen = unseen and not saved & ends
            if last.lineage not in ends and not (unseen or self.ended_for_good or self.cancelled_a_holder):
                raise Violation("verify", f"it takes {last.lineage} for the end of the run, and no finisher holds that")
        if world.faults.has(*_SPOILERS):
            # That is true where a member died before the digests were compared. `applying` holds the job to the rest.
            unnoticed = [how for how in verdict.violations.pop(1, []) if "has different state in" not in how]
            verdict.violations |= {1: unnoticed} if unnoticed else {}
        for findings in (verdict.violations, verdict.doubts):
            if others := [how for how in findings.pop(3, []) if not self._may_be_unrecorded(how)]:
                findings[3] = others
        if verdict.violations or (verdict.doubts and not self._may_doubt(verdict)):
            raise Violation("verify", "\n".join(line for line in verdict.lines() if "no violation" not in line))
        if self.ended_for_good:
            return
        if not self._finishers:
            raise Violation("liveness", "every process has ended, and none finished the run")
        last = max(process.trainer.progress.step for process in self._finishers)
        # A later launch that has no word of the end sets that checkpoint aside, and would have saved its own.
        if world.job.interval and last and not (world.faults.has("lose_file") or self.cancelled_a_holder):
            ends = {process.trainer.progress.lineage for process in self._finishers}
            last = world.storage.finished_at or last
            if not any(f.step == last and f.manifest.lineage in ends for f in self._whole(world.storage.disks)):
                raise Violation(
                    "last checkpoint", f"no checkpoint holds the state of step {last} that the run ended with"
                )

    def _may_be_unrecorded(self, finding):
        if not (found := re.match(r"steps \d+ to (\d+) were lost.* no run.rolled_back", finding)):
            return False
        is_blind = self._audited_blindly or (self._finished_apart() and self.cancelled_a_holder)
        # `verify` counts only what a folder showed, which may be less than the launch had.
        return is_blind or int(found[1]) <= self._made_way_at

    def _may_doubt(self, verdict):
        doubts = [doubt for doubts in verdict.doubts.values() for doubt in doubts]
        if self._world.faults.has("freeze_and_replace", "freeze_and_relaunch"):
            doubts = [doubt for doubt in doubts if not self._was_saved_later(doubt)]
        return self._world.lost_lines or all(doubt.startswith("no two members") for doubt in doubts)

    def _was_saved_later(self, doubt):
        """The history cannot order the save of one that woke and the rollback of a successor with no commit."""
        if not (found := re.fullmatch(r"the run went back to step (\d+), though step (\d+) had been saved", doubt)):
            return False
        back_to, saved = map(int, found.groups())
        return any(self._published.get((disk, saved), -math.inf) > time for disk, time in self._rollbacks[back_to])


def _is_healthy(process):
    state = process.trainer.state
    return process.holds_state and None not in state.weights and not state.flipped


def _saves_periodically(process):
    plan = process.node.plan
    return plan.action == "save" and not plan.final and process.beats


_HARMLESS = {
    "signal",
    "pause",
    "set_rate",
    "save",
    "drain",
    "resize",
    "join",
    "stop",
    "cut",
    "isolate",
    "partition",
    "bad_reductions",
    "firewall",
    "cut_lighthouse",
    "kill_lighthouse",
    "freeze_lighthouse",
    "freeze",
    "slow_link",
    "lose_quorum_reply",
    "lose_reduction",
    "lose_store_reply",
    "bad_donor",
    "wrong_clock",
    "data_error",
    "slow",
}
