"""Judges a replica's own hardware: results that are wrong only once, state that differs, and steps that are slow."""

from collections import deque
from collections.abc import Sequence

from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.protocol.effects import Notice, Record
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.guards import Origin, places_of
from titan_elastic.protocol.members import UNSOUND, MemberState
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.stragglers import Pace


class EvictionPolicy:
    """Each method notes one observation, and gives an exit if the replica should leave for it."""

    def __init__(self, settings: Settings, ranks: Sequence[Origin], notices: list[Notice]) -> None:
        self.settings = settings
        self._ranks = ranks
        self._notices = notices
        self._pace = Pace(settings.monitor.straggler_steps, settings.monitor.straggler_ratio)
        self._transients: deque[int] = deque()
        self._outvoted: list[int] = []
        self._recorded: str | None = None

    def transient(self, step: int, origin: Origin) -> Exit | None:
        """Notes a non-finite result that was finite at the second try."""
        guards = self.settings.guards
        self._transients.append(step)
        while self._transients[0] <= step - guards.suspect_steps:
            self._transients.popleft()
        count = len(self._transients)
        self._notices.append(
            Record(events.RANK_SUSPECT, origin._asdict() | {"step": step, "count": count}, origin.rank)
        )
        if count >= guards.max_transient_faults > 0:
            who = f"Rank {origin.rank} ({origin.device} on {origin.host})"
            return evicted(f"{who} gave {count} non-finite results that were finite at the second try")
        return None

    def paced(self, own: float, peers: Sequence[float], spares: int = 0) -> Exit | None:
        """Notes a step's computing times. A replica's ranks wait for one another, so all are named as slow."""
        if (ratio := self._pace.observe(own, peers)) is None:
            return None
        ft = self.settings.fault_tolerance
        where = dict(zip(("host", "device"), places_of(self._ranks), strict=True))
        self._notices.append(Record(events.REPLICA_SLOW, {"subject": ft.replica_id, "ratio": round(ratio, 2), **where}))
        if self.settings.monitor.evict_stragglers and len(peers) + spares >= ft.min_replica_size:
            return evicted(f"It ({where['device']} on {where['host']}) takes {ratio:.1f} times as long as its peers")
        return None

    def diverged(self, plan: Plan, me: MemberState) -> Exit | None:
        """Notes a plan with deviants."""
        first, subjects = plan.deviants[0], [state.replica for state in plan.deviants]
        if self._recorded != first.lineage:
            self._recorded = first.lineage
            unsound = "is not finite, was spoiled in a load, or has differed from the members'"
            how = unsound if first.digest == UNSOUND else "is not that of a majority"
            reason = f"the state of replica {', '.join(map(str, subjects))} {how}"
            fields = {"step": first.step, "lineage": first.lineage, "subjects": subjects, "reason": reason}
            self._notices.append(Record(events.REPLICA_DIVERGED, fields))
        if me not in plan.deviants or not plan.holders or plan.holders[0].step < me.step:
            return None
        guards = self.settings.guards
        self._outvoted = [*(at for at in self._outvoted if me.step - guards.suspect_steps < at < me.step), me.step]
        if len(self._outvoted) >= guards.max_transient_faults > 0:
            return evicted(
                f"Its state on {self._ranks[0].host} differed from the majority's {len(self._outvoted)} times"
            )
        return None


def evicted(message: str) -> Exit:
    return Exit(outcome="failed", reason="evicted", message=message)
