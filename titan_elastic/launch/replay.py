"""`launch --trace`: takes the launcher's replicas away, and gives them back, as a failure trace says."""

import argparse
import collections
from collections.abc import Sequence

from titan_elastic.config.errors import BadInput
from titan_elastic.history import events
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.launch.lineup import Replica
from titan_elastic.launch.trace_flags import require_capacity, trace_of
from titan_elastic.observe.narration import duration
from titan_elastic.planning.pool import Move, Schedule, deal_nodes, widest_replica

_SECONDS_BETWEEN_FAULTS = 30


def plan_replay(options: argparse.Namespace) -> "Replay | None":
    """Raises BadInput."""
    if not (trace := trace_of(options, "notice_seconds", "nodes", "nodes_per_replica")):
        return None
    replicas = options.replicas + options.spares
    size = options.nodes_per_replica or widest_replica(trace, replicas)
    schedule = deal_nodes(trace, replicas, size)
    require_capacity(options, schedule.capacity(1), size)
    if (gap := schedule.median_gap) is None:
        raise BadInput(
            f"No replica loses a node in that stretch of {options.trace}. Choose another with --trace-from and "
            "--trace-until, or raise --nodes-per-replica"
        )
    speed = options.trace_speed or max(float(f"{gap / _SECONDS_BETWEEN_FAULTS:.3g}"), 1)
    schedule = schedule.faster(speed).with_notice(options.notice_seconds or 0)
    summary = (
        f"{schedule.kills} losses of a replica in {duration(schedule.seconds)}, with a median of "
        f"{duration(gap / speed)} between faults (--nodes-per-replica {size} --trace-speed {speed:g})"
    )
    return Replay(schedule, options.replicas, summary)


class Replay:
    """Its clock starts once every replica has trained or stands by. At its end, all get their nodes back."""

    def __init__(self, schedule: Schedule, members: int, summary: str) -> None:
        self.summary = summary
        self._schedule, self._members = schedule, members
        self._moves = collections.deque(schedule.moves)
        self._away: set[int] = set()
        self._began: float | None = None
        self._played = 0.0

    def holds_back(self, replica: Replica) -> bool:
        return replica.id in self._away

    def advance(self, replicas: Sequence[Replica], history: HistoryWriter, now: float) -> None:
        if self._began is None:
            if not all(replica.standing.progress for replica in replicas if replica.is_coming):
                return
            self._began = now
            history.emit(events.TRACE_REPLAYED, action="begin")
        if self._played == self._schedule.seconds:
            return
        self._played = min(now - self._began, self._schedule.seconds)
        while self._moves and self._moves[0].seconds <= self._played:
            move = self._moves.popleft()
            history.emit(events.TRACE_REPLAYED, action=move.action, subject=move.replica, node=move.node)
            self._make(move, next((replica for replica in replicas if replica.id == move.replica), None))
        if self._played == self._schedule.seconds:
            self._away.clear()
            history.emit(events.TRACE_REPLAYED, action="end")

    def outcome(self) -> str:
        if not self._played:
            return "it did not begin, since not every replica had trained or stood by"
        moves = self._schedule.moves[: len(self._schedule.moves) - len(self._moves)]
        played = self._schedule._replace(moves=moves, seconds=self._played)
        return (
            f"{played.kills} of {self._schedule.kills} losses in {duration(self._played)}, which left nodes for "
            f"{played.capacity(self._members):.0%} of the job"
        )

    def _make(self, move: Move, replica: Replica | None) -> None:
        if move.action == "start":
            self._away.discard(move.replica)
            return
        self._away.add(move.replica)
        if not replica:
            return
        replica.planned_leave = False  # It is to come back, even to a job of which nobody else is left.
        if replica.child:
            replica.lost_its_nodes = True
            (replica.child.kill if move.action == "kill" else replica.child.terminate)()
