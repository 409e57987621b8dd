"""Predicts a job's goodput, and looks for a better replica size, number of spares and checkpoint interval."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from titan_elastic.config.schema import MOST_REPLICAS, Settings
from titan_elastic.planning.model import Group, simulate
from titan_elastic.planning.pool import Schedule
from titan_elastic.planning.traces import MOST_NODES
from titan_elastic.planning.workload import Workload
from titan_elastic.protocol.saves import optimal_steps

_WORTHWHILE = 0.005
"""The goodput that a change has to add."""
_MOST_SIZES = 5
_MOST_FRUITLESS = 3
"""Counts of spares in a row that add nothing. Where faults come in bursts, one more may not help and four more do."""
_SPARES_OF_A_SMALL_JOB = 12


class Prediction(NamedTuple):
    nodes_per_replica: int
    replicas: int
    spares: int
    checkpoint_interval: int
    step_seconds: float
    capacity: float
    """The share of the members for which there were nodes."""
    goodput: float
    """The tokens that survive, against those of the job as it is, with no fault and no save."""


@dataclass(frozen=True)
class Advisor:
    workload: Workload
    settings: Settings
    shares: int
    """Of the job as it is, if its global batch stays the same. Else 0."""
    schedule_for: Callable[[int, int], Schedule]
    """Given the replicas with the spares, and the nodes of each."""
    notice_seconds: float

    def predict(self, nodes_per_replica: int, spares: int, interval: int | None = None) -> Prediction:
        """With no `interval`, it takes that of Young and Daly for the failures of the whole job."""
        workload, ft = self.workload, self.settings.fault_tolerance
        scale = Fraction(workload.nodes_per_replica, nodes_per_replica)
        members, fewest = round(workload.replicas * scale), math.ceil(ft.min_replica_size * min(scale, Fraction(1)))
        costs, schedule = (
            workload.costs(nodes_per_replica, spares),
            self.schedule_for(members + spares, nodes_per_replica),
        )
        group = Group(members, fewest, math.ceil(self.shares * scale), ft.start_timeout_seconds, interval or 1)
        outcome = simulate(schedule, group, costs, self.notice_seconds)
        # No list of nodes' faults holds an outage of the network, the storage or the scheduler.
        other_losses = 1 / (3600 * self.settings.checkpoint.mtbf_hours)
        if interval is None:
            mtbf = 1 / (outcome.total_losses / schedule.seconds + other_losses)
            interval = optimal_steps(costs.blocked, costs.save, costs.step, mtbf)
            outcome = simulate(schedule, group._replace(interval=interval), costs, self.notice_seconds)
        each_loss = interval * costs.step / 2 + costs.save + costs.restart + costs.copy
        goodput = outcome.steps * workload.step_seconds / schedule.seconds / (1 + other_losses * each_loss)
        return Prediction(nodes_per_replica, members, spares, interval, costs.step, schedule.capacity(members), goodput)

    def alternatives(self, fewest_nodes: int, spares_now: int) -> list[Prediction]:
        """Gives the best of each replica size from `fewest_nodes` up, with as many nodes that train as now."""
        now = self.workload.nodes_per_replica
        return [self._with_spares(size, spares_now if size == now else 0) for size in self._sizes(fewest_nodes)]

    def best(self, alternatives: list[Prediction]) -> Prediction:
        """Of those that are about as good as any, gives the one whose size is nearest to the job's."""
        now = self.workload.nodes_per_replica
        return min(_about_the_best(alternatives), key=lambda each: abs(math.log(each.nodes_per_replica / now)))

    def _sizes(self, fewest_nodes: int) -> list[int]:
        """Gives the job's own size, and some that are each at least twice the last, so that a few cover the range."""
        now = self.workload.nodes_per_replica
        nodes = now * self.workload.replicas
        sizes: list[int] = []
        for size in range(max(fewest_nodes, math.ceil(nodes / MOST_REPLICAS)), nodes + 1):
            if not nodes % size and (not sizes or size >= 2 * sizes[-1]):
                sizes.append(size)
        return sorted({now, *sizes[:_MOST_SIZES]})

    def _with_spares(self, nodes_per_replica: int, also: int) -> Prediction:
        """Gives the fewest spares that are about as good as any number that it tries. `also` is always among them."""
        tried, fruitless = [self.predict(nodes_per_replica, 0)], 0
        members = tried[0].replicas
        room = most_replicas(nodes_per_replica) - members
        for spares in _growing_counts():
            if spares > min(max(members, _SPARES_OF_A_SMALL_JOB), room) or fruitless == _MOST_FRUITLESS:
                break
            more = self.predict(nodes_per_replica, spares)
            # A fixed batch gains nothing until the group is nearly always whole, so the capacity counts too.
            gain = max(more.goodput - max(each.goodput for each in tried), more.capacity - tried[-1].capacity)
            fruitless = fruitless + 1 if gain < _WORTHWHILE / max(members, 4) else 0
            tried.append(more)
        if all(each.spares != also for each in tried):
            tried.append(self.predict(nodes_per_replica, also))
        return min(_about_the_best(tried), key=lambda each: each.spares)


def most_replicas(nodes_per_replica: int) -> int:
    """Gives the most replicas of that size, with the spares, that a plan may have."""
    return min(MOST_REPLICAS, MOST_NODES // nodes_per_replica)


def _about_the_best(predictions: list[Prediction]) -> list[Prediction]:
    enough = max(each.goodput for each in predictions) - _WORTHWHILE
    return [each for each in predictions if each.goodput >= enough]


def _growing_counts() -> Iterator[int]:
    """Gives 1, 2, 3, 4, 6, 8, 12 and so on."""
    yield 1
    for power in itertools.count():
        yield from (2 << power, 3 << power)
