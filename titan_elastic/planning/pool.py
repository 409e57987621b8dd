"""Deals a trace's nodes to replicas as a scheduler would, and so finds when each replica dies and can start again.

A replica dies when it loses any of its nodes, and its others return to the pool. As soon as enough nodes are free, the
lowest id that has none gets those that have been free the longest.
"""

import heapq
import itertools
import statistics
import zlib
from collections import OrderedDict
from typing import Literal, NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.planning.traces import Trace


class Move(NamedTuple):
    seconds: float
    action: Literal["notice", "kill", "start"]
    replica: int
    node: str = ""
    """The first that it lost. A replica that has no nodes from the beginning is killed at 0 s, with none."""


class Schedule(NamedTuple):
    """What happens to replicas that all run at first."""

    replicas: int
    moves: list[Move]
    seconds: float

    @property
    def kills(self) -> int:
        return sum(move.action == "kill" for move in self.moves)

    @property
    def median_gap(self) -> float | None:
        """Gives the median time to the next fault, where all kills of one moment are one fault."""
        times = sorted({0.0, *(move.seconds for move in self.moves if move.action == "kill")})
        return statistics.median(b - a for a, b in itertools.pairwise(times)) if times[1:] else None

    def faster(self, speed: float) -> "Schedule":
        moves = [move._replace(seconds=move.seconds / speed) for move in self.moves]
        return Schedule(self.replicas, moves, self.seconds / speed)

    def with_notice(self, seconds: float) -> "Schedule":
        """Warns a replica so long before each kill, or else as it starts."""
        if not seconds:
            return self
        moves, started = [], [0.0] * self.replicas
        for move in self.moves:
            if move.action == "start":
                started[move.replica] = move.seconds
            elif move.node:
                moves.append(move._replace(action="notice", seconds=max(move.seconds - seconds, started[move.replica])))
            moves.append(move)
        return self._replace(moves=sorted(moves, key=lambda move: move.seconds))

    def capacity(self, members: int) -> float:
        """Gives the mean share of so many members for which there were nodes."""
        running, before, total = self.replicas, 0.0, 0.0
        for move in self.moves:
            total += min(running, members) * (move.seconds - before)
            running, before = running + {"kill": -1, "start": 1, "notice": 0}[move.action], move.seconds
        return (total + min(running, members) * (self.seconds - before)) / (members * self.seconds)


def widest_replica(trace: Trace, replicas: int) -> int:
    """Gives the most nodes that each replica can have, if all are to run at the start. Raises BadInput."""
    if len(trace.nodes) < replicas:
        raise BadInput(
            f"The trace starts with {len(trace.nodes)} nodes, which is too few for {replicas} replicas and spares. "
            "Set --trace-from, or --nodes-per-replica to go on with those that fit"
        )
    return len(trace.nodes) // replicas


def deal_nodes(trace: Trace, replicas: int, nodes_per_replica: int) -> Schedule:
    # A file's order would put all the nodes that fail early into the first replica.
    free = OrderedDict.fromkeys(sorted(trace.nodes, key=lambda node: zlib.crc32(node.encode())))
    held: dict[int, list[str]] = {}
    owners: dict[str, int] = {}
    waiting = list(range(replicas))

    def fill() -> list[int]:
        filled = [heapq.heappop(waiting) for _ in range(min(len(waiting), len(free) // nodes_per_replica))]
        for replica in filled:
            held[replica] = [free.popitem(last=False)[0] for _ in range(nodes_per_replica)]
            owners.update(dict.fromkeys(held[replica], replica))
        return filled

    fill()
    moves = [Move(0.0, "kill", replica) for replica in sorted(waiting)]
    for seconds, changes in itertools.groupby(trace.changes, key=lambda change: change.seconds):
        for _, node, arrives in changes:
            if node in owners:
                moves.append(Move(seconds, "kill", replica := owners[node], node))
                heapq.heappush(waiting, replica)
                for other in held.pop(replica):
                    free[other] = None
                    del owners[other]
            if arrives:
                free[node] = None
            else:
                del free[node]
        moves += [Move(seconds, "start", replica) for replica in fill()]
    return Schedule(replicas, moves, trace.seconds)
