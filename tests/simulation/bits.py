"""The oracle for an exact batch and for cross-checks: it knows a clean run's bits, and whose work was wrong."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tests.simulation.oracle import Violation
from titan_elastic.history import events
from titan_elastic.protocol.pins import Pins
from titan_elastic.protocol.progress import fingerprint

_STEPS_TO_LEARN_A_PACE = 3
_SLACK = 1.15
"""What the deal allows itself, and the noise in a pace."""
_EXTRA_ROUNDS = 8
"""Of one check, beyond one for each replica: those that wait for a spare, and the replay."""
_LOSE_CHECKPOINTS = ("lose_file", "short_reads", "rewind", "replace_host", "freeze_and_relaunch", "freeze_and_replace")
_SPARE_NO_EXCUSE = {"slow_storage", "folder_error", "folder_full", "wrong_clock", "purge_identity", "corrupt"}


class Doubt(NamedTuple):
    """A corrupt machine's work in a state."""

    first: int
    last: int
    replica: int
    checks: int = 0
    peers: frozenset = frozenset()
    """The due checks that it has since been a member in without a break, and the members of those steps."""


class Past(NamedTuple):
    """What is true of the state of one lineage."""

    step: int = 0
    era: int = 0
    parent: str = ""
    pins: Pins | None = None
    """Those of its first step."""
    clean: tuple = ()
    """The weights and the data positions of a run with no fault, on one replica."""
    doubts: Mapping = MappingProxyType({})
    """By machine."""
    is_beyond_checks: bool = False
    """It holds wrong work that no later check could find."""
    paces: tuple = ()
    steady_for: int = 0
    """The members' true paces, and the steps that have had those."""


def gradient(weights, reads, seed, threads):
    return hash((weights, *reads, seed and int(seed, 16), threads))


class Bits:
    def __init__(self, world):
        self._world = world
        self._job = world.job
        self._pasts = {}
        self._furthest = 0
        self._erred = set()
        """The processes that gave a check a wrong result."""
        self._passed = set()
        """Each machine, with the lineage of each state from which it gave a check the right result."""
        self._known = set()
        """The ids and hosts that have been in a check, or in a step."""
        self._rounds = {}
        self._rulings = defaultdict(list)
        """By the lineage that was condemned, the processes that took the ruling into their state."""
        self._suspects = defaultdict(set)
        self._gone_back_from = set()
        self._saved = defaultdict(set)
        """By disk, the lineages that it has ever had a checkpoint of."""
        self._spares = {}
        """The step since which each has stood by."""
        self._back_to = {}

    def _judges(self, process):
        return self._job.needs_same_bits and process.storage is self._world.storage

    def computed(self, process, *, is_wrong):
        """Notes a result for a check."""
        self._known.add(_who(process))
        if is_wrong:
            self._erred.add(process)
        else:
            self._passed.add((process.machine, process.trainer.progress.lineage))

    def deciding(self, process, progress, contributions):
        """Notes a step, before anyone can have its state."""
        if not self._judges(process) or progress.lineage in self._pasts:
            return
        if not all(each.is_kept for each in contributions):
            raise Violation("one model", f"{process.name} applies work that was done for a check alone")
        members = [each.process for each in contributions]
        if len({member.hardware for member in members}) > 1:
            raise Violation("hardware", f"the members of step {progress.step} have unlike hardware")
        parent = process.trainer.progress.lineage
        before, self._furthest = self._pasts.get(parent, Past()), max(self._furthest, progress.step)
        past = before._replace(step=progress.step, era=progress.era, parent=parent, pins=before.pins or progress.pins)
        past = self._with_wrong_work(past, progress, contributions, is_new_era=before.era != progress.era)
        if self._job.method == "exact":
            past = self._with_paces(past, process, contributions)._replace(clean=self._clean_step(past, process))
        self._pasts[progress.lineage] = past
        self._known.update(map(_who, members))

    def _clean_step(self, past, process):
        """Takes nothing from the run but the pins of its first step, and the live settings of this one."""
        pins, settings, bad = past.pins, process.settings, self._world.bad_batches
        weights, cursors = past.clean or (tuple(range(self._job.ranks)), (0,) * pins.shares)
        rate = settings.optimizer.lr, settings.training.steps
        if rate != (self._world.settings.optimizer.lr, self._job.steps) and not self._world.faults.has(
            "set_rate", "set_steps", "edit_rate"
        ):
            raise Violation("exact", f"step {past.step} is taken with a rate that nobody has set")
        reads = []
        for share, index in enumerate(cursors):
            while (share, index) in bad:
                index += 1
            reads.append((share, index))
        seed = fingerprint(pins.seed, past.step - 1)
        update = hash(tuple(gradient(weights, [read], seed, pins.threads) for read in reads))
        return tuple(hash((old, update, rate)) for old in weights), tuple(index + 1 for _, index in reads)

    def _with_wrong_work(self, past, progress, contributions, *, is_new_era):
        """Holds that a corrupt member gets no further than its next check."""
        step, interval, members = past.step, self._job.checks, {each.process.machine: each for each in contributions}
        ids, doubts = frozenset(each.process.replica for each in contributions), dict(past.doubts)
        can_check = interval and len(members) > 1
        beyond = past.is_beyond_checks or any(each.error == "once" or each.basis.flipped for each in contributions)
        for machine, doubt in past.doubts.items():
            if interval and all(mark.who != (doubt.replica, machine.host) for mark in progress.checks.marks):
                if self._furthest <= doubt.last + self._job.absence_steps:
                    raise Violation("corrupt", f"step {step} forgets the wrong work of replica {doubt.replica}")
                beyond = bool(doubts.pop(machine))
            elif machine not in members or not can_check or is_new_era:
                doubts[machine] = doubt._replace(checks=0, peers=frozenset())
            elif step == members[machine].process.settings.training.steps:
                raise Violation("corrupt", f"the last step does not find that replica {doubt.replica} is corrupt")
            elif (step - 1) % interval == 0:
                doubt = doubts[machine] = doubt._replace(checks=doubt.checks + 1, peers=doubt.peers | ids)
                if doubt.checks >= len(doubt.peers):
                    raise Violation("corrupt", f"a whole turn of checks has missed replica {doubt.replica}")
        for machine, each in members.items():
            if each.error != "lasting":
                continue
            if can_check and _who(each.process) not in self._known:
                raise Violation("corrupt", f"step {step} takes the wrong work of a newcomer, {each.process.name}")
            if step == 1 and (machine, past.parent) in self._passed:
                beyond = True  # It went wrong within the step whose checkpoint stands in for that of step 0.
            else:
                doubt = doubts.get(machine, Doubt(step, step, each.process.replica))
                doubts[machine] = doubt._replace(last=step, peers=doubt.peers | ids)
        return past._replace(doubts=doubts, is_beyond_checks=beyond)

    def _with_paces(self, past, process, contributions):
        """Holds that the shares are those that the group was told of, and follow a pace that has held for a while."""
        counts = [len(each.portion.shares) for each in contributions]
        if [tuple(each) for each in process.shares if each] != [each.portion.shares for each in contributions]:
            raise Violation("exact", f"the members of step {past.step} offer other shares than {process.shares}")
        paces = tuple((each.process, each.slowdown) for each in contributions)
        steady_for = past.steady_for + 1 if paces == past.paces and not self._world.reached["step.rejected"] else 0
        seconds = max(count * pace for count, (_, pace) in zip(counts, paces, strict=True))
        ends = (pace * count for _, pace in paces for count in range(2, sum(counts) + 1))
        least = max([*(pace for _, pace in paces), *heapq.nsmallest(sum(counts) - len(counts), ends)])
        if steady_for >= _STEPS_TO_LEARN_A_PACE and seconds > _SLACK * least:
            raise Violation("shares", f"step {past.step} has the shares {counts}, which do not follow the pace")
        return past._replace(paces=paces, steady_for=steady_for)

    def committed(self, process, lineage):
        """Holds that an exact state with no wrong work in it is the clean run's."""
        if not self._judges(process):
            return
        past, state = self._pasts[lineage], process.trainer.state
        self._rounds.pop(process, None)
        is_sound = not (past.doubts or past.is_beyond_checks or state.flipped or None in state.weights)
        if past.clean and is_sound and (state.weights, state.cursors) != past.clean:
            raise Violation("exact", f"{process.name} has another step {past.step} than a clean run")

    def planned(self, process, plan):
        """Holds that a check ends, unless a fault begins or ends in it."""
        if not (plan.check and self._judges(process)):
            return
        world = self._world
        if ruling := plan.check.ruling:
            self._judged(process, plan, ruling)
        key = world.changes, len(world.processes), plan.busy[0].checking.basis
        last, rounds = self._rounds.get(process, (None, 0))
        self._rounds[process] = key, (rounds := rounds + 1 if last == key and plan.awaits_check else 0)
        if rounds > self._job.replicas + _EXTRA_ROUNDS and not world.faults.active:
            raise Violation("check", f"{process.name} has taken {rounds} rounds for one check")

    def _judged(self, process, plan, ruling):
        """Holds that an alarm has a cause, and that no ruling is against a replica that computed well."""
        processes, lineage = self._world.processes, plan.holders[0].lineage
        erred = {result.who for result in plan.check.results if processes[result.incarnation] in self._erred}
        suspects = {result.who for result in ruling.suspects}
        if not erred:
            raise Violation("false alarm", f"the check of step {plan.holders[0].step + 1} fails with no wrong result")
        if ruling.decided_by and suspects - erred:
            raise Violation("false alarm", f"{sorted(suspects - erred)} computed well, and is evicted")
        self._suspects[lineage].update(processes[result.incarnation].machine for result in ruling.suspects)

    def published(self, process, progress):
        self._saved[process.disk].add(progress.lineage)

    def noted(self, process, line):
        if not self._judges(process):
            return
        name = line["event"]
        if name == events.CROSS_CHECK_FAILED:
            self._rulings[line["lineage"]].append(process)
            self._back_to[line["lineage"]] = line["back_to"] or 0
        elif name == events.RUN_ROLLED_BACK and line["cause"] == "corrupt":
            self._gone_back(process, line["lineage"])
        elif name == events.RUN_ROLLED_BACK and line["cause"] == "rewind":
            self._vouch_for(process.trainer.progress.lineage)
        elif name == events.SPARE_READY:
            self._spares[process] = max(line["step"], self._furthest)
        elif name in (events.SPARE_PROMOTED, events.HEAL_FAILED):
            self._spares.pop(process, None)
        elif name == events.CROSS_CHECK_PASSED:
            self._check_a_spare_took_part(line)

    def _vouch_for(self, lineage):
        """A user who rewinds to a checkpoint trusts it, so no later ruling is about the work in it."""
        while past := self._pasts.get(lineage):
            if past.doubts:
                self._pasts[lineage] = past._replace(doubts={}, is_beyond_checks=True)
            lineage = past.parent

    def _gone_back(self, process, condemned):
        """Holds that a rollback leaves the suspects' work behind, and goes no further back than it has to."""
        self._gone_back_from.add(condemned)
        past = self._pasts[process.trainer.progress.lineage]
        if doubt := self._condemned_work(past, condemned):
            raise Violation(
                "corrupt", f"step {past.step}, which the job goes back to, has wrong work of {doubt.replica}"
            )
        # A job that resumes knows only of the clean checks that its checkpoint holds, and may go further back.
        is_resumed = self._world.reached["checkpoint.loaded"] > len(self._gone_back_from) > 1
        if (
            not is_resumed
            and (newest := self._newest_saved(condemned, [process.disk], self._back_to[condemned])) > past.step
        ):
            raise Violation("retention", f"the job goes back to step {past.step}, though it had saved step {newest}")

    def _newest_saved(self, lineage, disks, latest):
        """Gives the newest step on the way to that state, up to `latest`, whose checkpoint must still be there."""
        saved = set().union(*(self._saved[disk] for disk in disks))
        while (past := self._pasts.get(lineage)) and not self._world.faults.has(*_LOSE_CHECKPOINTS):
            if past.step <= latest and lineage in saved:
                return past.step
            lineage = past.parent
        return 0

    def _check_a_spare_took_part(self, line):
        job, step = self._job, line["step"]
        spares = [spare.replica for spare, since in self._spares.items() if since + 1 < step]
        is_calm = _SPARE_NO_EXCUSE.issuperset(fault.kind for fault in self._world.faults.struck) and not self._rulings
        is_routine = (step - 1) % job.checks == 0 and step < job.steps and not (job.follows or job.time_limit)
        has_a_spare = any(spare.replica in line["replicas"] for spare in self._spares)
        if spares and is_calm and is_routine and job.heal_seconds <= 1 and not has_a_spare:
            raise Violation("spare", f"the members check step {step} among themselves, while {spares} stand by")

    def explains(self, process, why):
        """Says whether a ruling is the cause of that exit."""
        if why.reason == "corrupt" or (why.reason == "evicted" and "cross-check" in why.message):
            return bool(self._suspects)
        if why.reason != "diverged" or "cross-check" not in why.message:
            return False
        own, holders = process.trainer.progress, process.node.plan.holders
        disks = [self._world.processes[state.incarnation].disk for state in holders if not state.is_evicted]
        if own.checks.back_to and (step := self._newest_saved(own.lineage, disks, own.checks.back_to)):
            raise Violation("retention", f"{process.name} finds nothing to go back to, though step {step} was saved")
        self._world.reached["no checkpoint is early enough"] += 1
        return True

    def is_left_to_the_operator(self, process, why):
        """Says whether that exit asks for `checkpoint.load_step`, and no replica went back. A relaunch would not do."""
        asks = self._judges(process) and "checkpoint.load_step" in why.message
        return asks and process.trainer.progress.lineage not in self._gone_back_from

    def at_the_end(self, finishers, founded_with):
        """Holds that a run ends with no work that a ruling has condemned, unless the ruling was lost.

        `founded_with` are the disks in the quorum that last founded the job. One that comes later undoes nothing.
        """
        for past in filter(None, (self._pasts.get(process.trainer.progress.lineage) for process in finishers)):
            for lineage in self._rulings:
                if doubt := self._condemned_work(past, lineage):
                    if not self._was_lost(lineage, past, {process.disk for process in finishers} & founded_with):
                        raise Violation("corrupt", f"the run ends with condemned work of replica {doubt.replica}")
                    self._world.reached["a ruling was lost"] += 1
            sound = "the clean bits" if past.clean else "no wrong work"
            ending = "unchecked wrong work" if past.doubts else "work beyond checks" if past.is_beyond_checks else sound
            self._world.reached[f"ends with {ending}"] += 1

    def _condemned_work(self, past, lineage):
        """Gives work in that state which a ruling on that lineage was about, and which the job had not forgotten."""
        judged, suspects = self._pasts.get(lineage, Past()).doubts, self._suspects[lineage]
        doubts = (past.doubts[each] for each in judged if each in suspects and each in past.doubts)
        doubts = (doubt for doubt in doubts if any(doubt.first == each.first for each in judged.values()))
        return next((doubt for doubt in doubts if self._share_a_step(past, lineage, doubt.first)), None)

    def _was_lost(self, lineage, end, disks):
        """Says whether a fault ended a ruling's holders before the rollback, or the rest had no word of that."""
        if lineage in self._gone_back_from:
            were_told = (judge for judge in self._rulings[lineage] if judge.died_at == math.inf)
            return end.era <= self._pasts[lineage].era and all(judge.disk not in disks for judge in were_told)
        return any(min(judge.died_at, judge.signalled_at) < math.inf for judge in self._rulings[lineage])

    def _share_a_step(self, past, lineage, step):
        other = self._pasts[lineage]
        while past.step > step:
            past = self._pasts[past.parent]
        while other.step > step:
            other = self._pasts[other.parent]
        return past is other


def _who(process):
    return process.replica, process.machine.host
