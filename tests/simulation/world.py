"""One simulated run: its launches, and a scheduler that starts again every replica that is worth it."""

import math
import random
from collections import Counter

from tests.simulation.bits import Bits
from tests.simulation.faults import Faults
from tests.simulation.intervals import Intervals
from tests.simulation.lighthouse import Lighthouse
from tests.simulation.machines import Machine
from tests.simulation.network import Network
from tests.simulation.operator import Operator
from tests.simulation.oracle import CUTS, LIGHTHOUSE_TROUBLE, Oracle
from tests.simulation.process import Process
from tests.simulation.scheduler import Scheduler
from tests.simulation.schedules import settings_of
from tests.simulation.storage import Outages, Storage
from titan_elastic.config.resolve import liveness_timeout
from titan_elastic.history import events
from titan_elastic.job.identity import RESTORE_SECONDS
from titan_elastic.protocol.exits import Exit

SIGNAL = Exit(outcome="interrupted", reason="signal", message="Received SIGTERM")
_RESTART_SECONDS, _CANCEL_SECONDS, _WAITING_SECONDS = 2.0, 5.0, 140.0
_DETAILS = ("reason", "cause", "action")


class Launch:
    def __init__(self, storage, lighthouse, settings, first_spare):
        self._first_spare = first_spare
        self.storage = storage
        self.lighthouse = lighthouse
        self._settings = settings
        self._by_replica = {}
        self.allocated_at = Counter()
        self.restarts = True

    def settings_of(self, replica):
        if replica not in self._by_replica:
            self._by_replica[replica] = self._settings.replace(
                "fault_tolerance", replica_id=replica, spare=replica >= self._first_spare
            )
        return self._by_replica[replica]

    def edit_rate(self, replica):
        self._by_replica[replica] = self.settings_of(replica).replace("optimizer", lr=0.0123)


class World:
    def __init__(self, schedule, *, narrate=False):
        self.job = schedule.job
        self.random = random.Random(self.job.seed).random
        self.scheduler = Scheduler()
        self.network = Network(self.scheduler)
        self.storage = Storage("ours", self.job.storage, self.job.replicas)
        self.settings = settings_of(self.job)
        self.liveness_timeout = liveness_timeout(self.settings.fault_tolerance)
        self.processes = {}
        """By incarnation, the dead ones too."""
        self.living = []
        self.groups = {}
        self.stored = {}
        """The state that the bytes of a checkpoint's file stand for."""
        self.skews, self.bad_donors, self.down_until = Counter(), Counter(), Counter()
        self.bad_replays = set()
        self.bad_batches, self.read_up_to = set(), 0
        self.machines, self._machines_made = {}, 0
        for host in range(self.job.replicas + 1):
            self.replace_machine(host)
        self.retired = set()
        """The hosts that were evicted, and that nothing replaces."""
        self.data_outages, self.held_out_outages = Outages(), Outages()
        self.lost_lines = False
        self.changes = 0
        """How often a fault has begun or ended."""
        self.reached = Counter()
        """How often each plan was made and each event written."""
        self.timeline = [] if narrate else None
        self.oracle = Oracle(self)
        self.bits = Bits(self)
        self.intervals = Intervals(self)
        self.operator = Operator(self)
        self.faults = Faults(self, schedule.faults)
        self.edited = set()
        """The hosts whose config file has another rate by now."""
        self._starting = 0
        self.wanted = self.job.size
        """The hosts, spares aside, on which the operator runs a replica."""
        self.launches = []
        self.launch = self.new_launch()

    @property
    def first_spare(self):
        return self.job.replicas - self.job.spares

    @property
    def hosts_in_use(self):
        hosts = (*range(self.wanted), *range(self.first_spare, self.job.replicas))
        return [host for host in hosts if host not in self.retired]

    def replace_machine(self, host):
        number, self._machines_made = self._machines_made, self._machines_made + 1
        self.machines[host] = Machine("host" if self.job.one_host else f"host-{number}", threads=1 + number % 2)

    def run(self):
        """Raises `oracle.Violation`."""
        self.faults.reached(0)
        self.scheduler.spawn(self.oracle.watch_progress())
        self.scheduler.run(self._is_over)
        for process in self.processes.values():
            process.spool.flush()
        self.oracle.at_the_end()
        return self

    def new_launch(self, storage=None, lighthouse=None, replicas=None, **checkpoint):
        self.operator.launches_again()
        lighthouse = lighthouse or Lighthouse(self, f"lighthouse-{len(self.launches)}")
        settings = self.settings.replace("checkpoint", **checkpoint) if checkpoint else self.settings
        self.launches.append(launch := Launch(storage or self.storage, lighthouse, settings, self.first_spare))
        for replica in self.edited:
            launch.edit_rate(replica)
        for replica in range(replicas) if replicas else self.hosts_in_use:
            self.start(launch, replica, self.random(), new_allocation=True, anew=True)
        return launch

    def start(self, launch, replica, delay, *, new_allocation=False, beside_the_living=False, anew=False):
        def wait_and_start():
            yield delay
            while self.scheduler.now < self.down_until[replica]:
                yield self.down_until[replica] - self.scheduler.now
            self._starting -= 1
            if launch.restarts and replica in self.hosts_in_use and (beside_the_living or not self.of(replica, launch)):
                if new_allocation:
                    launch.allocated_at[replica] = self.scheduler.now
                process = Process(self, launch, replica, len(self.processes), restarted=not anew)
                self.processes[process.incarnation] = process
                self.living.append(process)

        self._starting += 1
        self.scheduler.spawn(wait_and_start())

    def of(self, replica, launch=None):
        """Gives the living processes of that replica, or with -1 of all."""
        return [p for p in self.living if p.launch is (launch or self.launch) and replica in (-1, p.replica)]

    def kill(self, process, *, silently=False):
        if process.alive:
            process.powered_off, process.died_at = silently, self.scheduler.now
            self.network.has_lost_power |= silently
            if silently and process.spool.waiting:
                process.spool.waiting.clear()
                self.lost_lines = True
            self.say(process, "dies")
            self.oracle.disturbed()
            self._remove(process)
            self.start(process.launch, process.replica, _RESTART_SECONDS * self.random())

    def signal(self, process, rank):
        if not (process.holds_state and process.settings.resilience.exit_signal_handler):
            self.kill(process)
            return
        process.stop, process.stopped_rank = SIGNAL, process.stopped_rank if process.stop else rank
        process.signalled_at = min(process.signalled_at, self.scheduler.now)
        process.poked.fire()

    def exited(self, process, why):
        self.oracle.exited(process, why)
        self._remove(process)
        # Only a last checkpoint in a bucket tells a replica with a folder of its own that the run is over.
        told = self.job.storage == "shared" or (
            self.job.storage == "bucket" and self.job.interval and not (self.job.batches or self.job.spares)
        )
        if why.outcome == "finished" and process.storage is self.storage:
            if not told:
                self.scheduler.later(_CANCEL_SECONDS, self._end_the_latecomers)
            elif self.job.storage == "bucket" and self.faults.has(*CUTS, *LIGHTHOUSE_TROUBLE):
                self.scheduler.spawn(self._end_those_left_waiting())
        if why.outcome == "stopped" and process.storage is self.storage and process.replica in self.hosts_in_use:
            self.faults.bring_back(process, why)
        if why.reason == "corrupt" and self.bits.is_left_to_the_operator(process, why):
            self.cancel()
            self.oracle.ended_for_good = True
        elif why.reason == "corrupt" and process.storage is self.storage:
            self.faults.bring_back(process, why)
        if why.reason == "evicted" and process.machine.error and process.storage is self.storage:
            self.faults.after_eviction(process)
        elif why.outcome in ("interrupted", "failed") or why.reason == "refused":
            self.start(process.launch, process.replica, _RESTART_SECONDS * (1 + self.random()), new_allocation=True)

    def cancel(self):
        """Does what an operator does to end every launch."""
        for launch in self.launches:
            launch.restarts = False
        for process in list(self.living):
            self.kill(process)

    def changed(self):
        """Tells all who wait that a fault has begun or ended."""
        self.changes += 1
        self.network.note_cuts(self.scheduler.now)
        for process in self.living:
            self.scheduler.later(0.1 * self.random(), lambda p=process: p.launch.lighthouse.hear(p))
            self.scheduler.later(RESTORE_SECONDS * self.random(), lambda p=process: p.alive and p.keep_identity())
        self.network.changed.fire()

    def planned(self, process, plan):
        self.reached[f"plan {plan.action}{plan.cause and f' ({plan.cause})'}"] += 1
        self.reached[f"role {plan.role_of(process.node._ledger.me)}"] += 1
        self.oracle.planned(process, plan)
        self.bits.planned(process, plan)
        if plan.check and len({result.digest for result in plan.check.results}) > 1:
            self.faults.enter(process, "ruling" if plan.check.ruling else "mismatch")
        if self.timeline is not None and plan.awaits_check:
            self.say(process, f"plans: check of {plan.check.subject} by {[s.replica for s in plan.check.checkers]}")
        elif self.timeline is not None and plan.action != "train":
            busy = [state.replica for state in plan.busy]
            self.say(process, f"plans: {plan.action} {plan.cause} {busy or ''} {plan.message}")

    def committed(self, process, order):
        works = self.intervals.commits.get(order.progress.lineage, {}).values()
        cut = "" if all(work.is_whole for work in works) else f" and inner steps {[len(work.reads) for work in works]}"
        members = f"{order.fields['members']}{cut}"
        self.say(process, f"commits step {order.progress.step} with {members}: {order.progress.lineage}")
        if process.storage is self.storage:
            self.oracle.committed(process, order)
            self.bits.committed(process, order.progress.lineage)
            self.operator.committing(process, order)
            self.faults.reached(order.progress.step)

    def note(self, process, line):
        self.oracle.noted(process, line)
        self.bits.noted(process, line)
        name = line["event"]
        if name == events.CROSS_CHECK_FAILED:
            name += f" ({line['decided_by'] or 'undecided'})"
        if name in (events.RUN_EXITED, events.RUN_ROLLED_BACK, events.GUARD_TRIPPED):
            name += f" ({line.get('cause') or line.get('action') or line['reason']})"
        if name == events.REPLICA_HEALED:
            self.reached[f"{name} ({'with a' if line['paused'] else 'with no'} pause)"] += 1
        self.reached[name] += 1
        if self.timeline is not None and name != events.SYNC_INTERVAL_PROGRESSED:
            shown = (
                "step",
                "from_step",
                "subject",
                "donor",
                "lineage",
                "message",
                "followed",
                "paused",
                "back_to",
                *_DETAILS,
            )
            self.say(process, " ".join([line["event"], *(f"{key}={line[key]}" for key in shown if key in line)]))

    def say(self, process, what):
        if self.timeline is not None:
            who = f"{process.name}{'' if process.storage is self.storage else ' (rival)'}" if process else "FAULT"
            self.timeline.append((self.scheduler.now, who, what))

    def _end_those_left_waiting(self):
        """One that was cut off sees the bucket only in an audit, and may be waiting for others until its deadline."""
        yield _CANCEL_SECONDS
        while self.faults.active or self.scheduler.now < self.faults.calm_since + _WAITING_SECONDS:
            yield _CANCEL_SECONDS
        self._end_the_latecomers()

    def _end_the_latecomers(self):
        self.oracle.cancelled_a_holder |= any(process.holds_state for process in self.living)
        self.cancel()

    def _remove(self, process):
        process.alive = False
        self.living.remove(process)
        process.launch.lighthouse.hear(process)
        self.network.changed.fire()

    def _is_over(self):
        return self.oracle.ended_for_good or not (self.living or self._starting or self.faults.holds_the_job)


def timeline_text(world):
    """Gives the timeline. What several replicas do at once, or one does again and again, takes one line."""
    lines, last = [], (-math.inf, "")
    for time, who, what in world.timeline:
        if what == last[1] and lines:
            lines[-1][1][who] += 1
        else:
            lines.append((time, Counter([who]), what))
        last = time, what
    return "\n".join(
        f"{time:9.3f}  {' '.join(who + f' x{count}' * (count > 1) for who, count in whos.items())}  {what}"
        for time, whos, what in lines
    )
