"""The launcher's replicas: which there are at the job's present size, and which part of the machine each has."""

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from titan_elastic.config.exactness import is_exact
from titan_elastic.job.standing import Standing
from titan_elastic.launch.child import Child
from titan_elastic.launch.job import LocalJob
from titan_elastic.launch.sizing import ids_to_run
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.restarts import Restarts


@dataclass(eq=False)
class Replica:
    id: int
    place: int
    """The number of its part of the machine."""
    restarts: Restarts
    standing: Standing
    spare: bool
    """Whether it was last started as a spare. The job sends no such replica away, whatever its size."""
    newcomer: bool
    """Whether a resize added it to a job that was running."""
    child: Child | None = None
    start_at: float | None = 0.0
    planned_leave: bool = False
    dismissed: bool = False
    """Whether it is on its way out because the job has become smaller."""
    signalled: bool = False
    """Whether the launcher has sent it away itself, for that."""
    saw_resize: bool = False
    """Whether the size has changed since it was added, so that the job may send it away for an older one."""
    lost_its_nodes: bool = False
    """Whether a trace has signalled its process, whose exit is then no failure of its own."""
    last: Exit | None = None
    eviction: Exit | None = None
    """Why it was evicted. It then stays in the lineup at any size, so that no replica gets its id or its hardware."""

    @property
    def is_coming(self) -> bool:
        """Says whether it runs, or will, and is to stay."""
        return not self.dismissed and bool(self.child or self.start_at is not None)


class Lineup:
    def __init__(self, job: LocalJob, size: int, warn: Callable[[str], None]) -> None:
        self.replicas: list[Replica] = []
        self.size = size
        self._job, self._warn = job, warn
        self._standings: dict[int, Standing] = collections.defaultdict(Standing)
        """Kept for an id that returns, since their memory is never freed."""
        self._unplaced: list[int] = []
        self._has_begun = False

    def resize(self, size: int) -> None:
        """Dismisses the replicas that the size leaves over. Each keeps its id and its hardware until it is removed."""
        self.size, self._unplaced = size, self._unplaced if size == self.size else []
        for replica in self.replicas:
            replica.saw_resize = True
            if replica.id < size and not replica.signalled:  # If it missed the smaller size, it never leaves.
                replica.dismissed = False
        wanted = self._wanted()
        for replica in [each for each in self.replicas if each.id >= size and not each.dismissed]:
            if not (replica.eviction or (replica.spare and replica.id in wanted)):
                self._dismiss(replica)

    def fill(self) -> None:
        """Adds the replicas that the size lacks, as far as the machine has room."""
        job, unplaced = self._job, []
        present, used = {each.id for each in self.replicas}, {each.place for each in self.replicas}
        free = (place for place in itertools.islice(itertools.count(), job.machine.places) if place not in used)
        for number in (each for each in self._wanted() if each not in present):
            if (place := next(free, None)) is None:
                unplaced.append(number)
                continue
            restarts, standing = Restarts(job.max_restarts), self._standings[number]
            self.replicas.append(Replica(number, place, restarts, standing, number >= self.size, self._has_begun))
        if unplaced and unplaced != self._unplaced and not any(each.dismissed for each in self.replicas):
            self._unplaced, wanted = unplaced, self.size + job.spares
            self._warn(
                f"No GPU is free for {len(unplaced)} of the job's {wanted} replicas, so the launcher runs "
                f"{wanted - len(unplaced)}. They need {wanted * job.ranks} GPUs, and this machine shows "
                f"{len(job.machine.gpus)}"
            )
        self._has_begun = True

    def hardware_of(self, replica: Replica) -> dict[str, str]:
        settings, machine = self._job.settings, self._job.machine
        # A CPU's sums depend on its threads, which in an exact run must not follow the number of replicas.
        threads = 1 if is_exact(settings) and (settings.training.enable_cpu_offload or not machine.gpus) else None
        return machine.part(replica.place, len(self.replicas), threads)

    def _wanted(self) -> list[int]:
        def loss(replica: Replica) -> tuple[bool, ...]:
            return bool(replica.child), replica.is_coming, replica.standing.in_job, not replica.standing.stands_by

        spares = sorted((each for each in self.replicas if each.spare and not each.dismissed), key=loss, reverse=True)
        return ids_to_run(self.size, self._job.spares, [replica.id for replica in spares])

    def _dismiss(self, replica: Replica) -> None:
        replica.dismissed = True
        takes_any_id = self.size == self._job.settings.fault_tolerance.max_replica_size
        if not replica.child:
            self.replicas.remove(replica)
        elif replica.spare or takes_any_id or not replica.standing.in_job:  # The job itself sends any other away.
            replica.signalled = True
            replica.child.terminate()
