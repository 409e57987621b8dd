"""Judges the sync intervals of DiLoCo and LocalSGD: who is cut short, when, and what becomes of their work."""

from collections import Counter
from dataclasses import dataclass, field

from tests.simulation.oracle import Violation
from titan_elastic.protocol.intervals import Interval
from titan_elastic.protocol.shares import Portion

_PACE = 0.9
"""The share of their pace that members keep beside a slow one."""
_GRACE = 0.05
_CALL_SECONDS = 0.2
"""From a member's last inner step until its call has arrived. A digest may lie between."""
_INTERVALS_TO_LEARN_A_PACE = 2


@dataclass
class Work:
    """What a member has done in a sync interval."""

    interval: Interval
    length: int
    """The inner steps of the whole interval."""
    began: float
    next_batch: int
    portion: Portion
    reads: list = field(default_factory=list)
    """The share and the index of the batch of each inner step that was applied."""
    slowdowns: set = field(default_factory=set)
    step_seconds: float = 0.0
    """Of the last inner step."""
    last_step_began: float = 0.0
    ended: float = 0.0
    sent_after: int | None = None
    """The number of inner steps after which the outer gradient was taken."""
    overlaps: bool = False
    """That gradient travels beside the inner steps."""

    @property
    def is_whole(self):
        return len(self.reads) == self.length


class Intervals:
    def __init__(self, world):
        self._world = world
        self.commits = {}
        """By lineage, the work of each member, by replica."""
        self.shortfall = Counter()
        """By share, the batches that were left unread because a member was cut short."""
        self._computed = Counter()
        self._slowdowns = []
        """For each commit, those of each member."""

    def computed(self, read):
        self._computed[read] += 1

    def cutting(self, process, work, order):
        if self._world.job.waits_for_slowest:
            raise Violation("cut short", f"{process.name} is cut short, though the job waits for the slowest")
        if not work.reads:
            raise Violation("cut short", f"{process.name} is cut short before its first inner step")
        if not order.ends and work.sent_after is not None:
            raise Violation("cut short", f"{process.name} is told to send an outer gradient that it has sent")
        self._world.reached["interval cut short" if order.ends else "outer gradient sent early"] += 1

    def calling(self, process, own):
        if not (own.work.is_whole or own.offer.trip):
            raise Violation("called", f"{process.name} calls for the sync after {len(own.reads)} inner steps")

    def applying(self, process, progress, contributions):
        works = {each.offer.measure.replica: each.work for each in contributions if each.work}
        if not works or progress.lineage in self.commits or process.storage is not self._world.storage:
            return
        self.commits[progress.lineage] = works
        self._slowdowns.append({replica: work.slowdowns for replica, work in works.items()})
        for work in works.values():
            self.shortfall[work.portion.shares[0]] += work.length - len(work.reads)
        if not self._world.job.waits_for_slowest and self._is_only_slow():
            self._check_who_is_cut(progress.step, works)
            self._check_calls_are_heeded(progress.step, works)
            self._check_pace(progress.step, works)

    def _is_only_slow(self):
        """Says whether nothing has gone wrong so far but that machines were slow, and no limit can end an interval."""
        job = self._world.job
        return not (job.time_limit or job.batches) and all(fault.kind == "slow" for fault in self._world.faults.struck)

    def _check_who_is_cut(self, step, works):
        if (whole := sum(work.is_whole for work in works.values())) < self._world.job.min_members:
            raise Violation("whole", f"{whole} members have all inner steps of step {step}, below min_replica_size")
        for replica, work in works.items():
            if work.slowdowns == {1.0} and not work.is_whole:
                raise Violation("cut short", f"replica {replica} is cut short in step {step}, and was not slow")

    def _check_calls_are_heeded(self, step, works):
        """Holds that nobody begins an inner step after the grace, but for its first."""
        ready = sorted(work.ended for work in works.values() if work.is_whole)[self._world.job.min_members - 1]
        for replica, work in works.items():
            due = ready + _GRACE * (ready - work.began) + _CALL_SECONDS
            if len(work.reads) > 1 and work.last_step_began > due:
                raise Violation("called", f"replica {replica} begins an inner step when the sync of {step} is due")

    def _check_pace(self, step, works):
        """Holds that members whose paces are known neither wait for a slow one, nor leave it idle for a step."""
        job, lately = self._world.job, self._slowdowns[-1 - _INTERVALS_TO_LEARN_A_PACE :]
        is_steady = lately == lately[-1:] * (1 + _INTERVALS_TO_LEARN_A_PACE)
        if not is_steady or any(len(work.slowdowns) > 1 for work in works.values()):
            return
        slowdowns = {replica: max(work.slowdowns) for replica, work in works.items()}
        length, slowest = next(iter(works.values())).length, max(slowdowns.values())
        if sorted(slowdowns.values())[job.min_members - 1] > 1 or not 1 < slowest <= length:
            return
        self._world.reached["pace held beside a slow member"] += 1
        for replica, work in works.items():
            if (seconds := work.ended - work.began) > length * job.step_seconds / _PACE:
                raise Violation("pace", f"replica {replica} holds the sync of {step} up: it takes {seconds:.1f} s")
            if len(work.reads) < length // slowdowns[replica]:
                raise Violation("pace", f"replica {replica} has time for more inner steps in step {step}")

    def at_the_end(self, tree):
        """Holds that slow machines cost no work, and that a sparse run leaves no rest behind."""
        world = self._world
        commits = [self.commits[commit.lineage] for commit in tree.surviving() if commit.lineage in self.commits]
        works = [work for commit in commits for work in commit.values()]
        if self._is_only_slow():
            committed = Counter(read for work in works for read in work.reads)
            counts = {read: (self._computed[read], committed[read]) for read in self._computed | committed}
            if wrong := sorted(read for read, count in counts.items() if count != (1, 1)):
                raise Violation("data", f"these batches were not computed once and committed once: {wrong}")
        if works and (last := works[-1].interval).packed and last.last >= max(world.operator.steps):
            raise Violation("rest", f"the run ends with step {last.last}, whose sync is sparse")
