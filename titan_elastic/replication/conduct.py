"""What a replica notices about its own hardware: results that are wrong only once, and steps that are always slow."""

from collections import deque
from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.policy.exits import Exit
from titan_elastic.policy.guards import Origin
from titan_elastic.policy.stragglers import Pace


class Conduct:
    def __init__(self, process: Process, ranks: Sequence[Origin]) -> None:
        self._process = process
        self._ranks = ranks
        monitor = process.settings.monitor
        self._pace = Pace(monitor.straggler_steps, monitor.straggler_ratio)
        self._transients: deque[int] = deque()

    def transient(self, step: int, origin: Origin) -> None:
        """A non-finite result that was finite at the second try."""
        settings = self._process.settings.guards
        self._transients.append(step)
        while self._transients[0] <= step - settings.suspect_steps:
            self._transients.popleft()
        if self._process.rank == origin.rank:
            self._process.history.emit(events.RANK_SUSPECT, step=step, **origin._asdict(), count=len(self._transients))
        if len(self._transients) >= settings.max_transient_faults > 0:
            who = f"Rank {origin.rank} ({origin.device} on {origin.host})"
            self._evict(f"{who} gave {len(self._transients)} non-finite results that were finite at the second try")

    def paced(self, own: float, peers: Sequence[float]) -> None:
        """The ranks of a replica wait for one another, so times cannot tell which is slow, and all are named."""
        if self._process.rank != 0 or (ratio := self._pace.observe(own, peers)) is None:
            return
        process = self._process
        where = {key: ", ".join(dict.fromkeys(getattr(r, key) for r in self._ranks)) for key in ("host", "device")}
        process.history.emit(events.REPLICA_SLOW, subject=process.replica, ratio=round(ratio, 2), **where)
        spare = len(peers) >= process.settings.fault_tolerance.min_replica_size
        if process.settings.monitor.evict_stragglers and spare:
            self._evict(f"It ({where['device']} on {where['host']}) takes {ratio:.1f} times as long as its peers")

    def _evict(self, message: str) -> None:
        self._process.stops.leaving = Exit(outcome="failed", reason="evicted", message=message)
