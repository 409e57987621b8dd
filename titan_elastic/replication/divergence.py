"""Records the digests that disagree, and evicts a replica that is outvoted too often."""

import socket

from titan_elastic.history import events
from titan_elastic.job.process import Process
from titan_elastic.policy.cards import UNSOUND, Card
from titan_elastic.policy.exits import Exit
from titan_elastic.policy.rounds import Plan


class Divergences:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._outvoted: list[int] = []
        self._recorded: str | None = None

    def note(self, plan: Plan, me: Card) -> None:
        if me in plan.deviants and plan.holders:
            self._note_outvoted(me.step)
        first, subjects = plan.deviants[0], [card.replica for card in plan.deviants]
        if self._process.rank == 0 and self._recorded != first.lineage:
            self._recorded = first.lineage
            how = "is not finite" if first.digest == UNSOUND else "is not that of a majority"
            reason = f"the state of replica {', '.join(map(str, subjects))} {how}"
            fields = {"step": first.step, "lineage": first.lineage, "subjects": subjects, "reason": reason}
            self._process.history.emit(events.REPLICA_DIVERGED, **fields)

    def _note_outvoted(self, step: int) -> None:
        guards = self._process.settings.guards
        self._outvoted = [*(at for at in self._outvoted if step - guards.suspect_steps < at < step), step]
        if len(self._outvoted) >= guards.max_transient_faults > 0:
            message = f"Its state on {socket.gethostname()} differed from the majority's {len(self._outvoted)} times"
            self._process.stops.leaving = Exit(outcome="failed", reason="evicted", message=message)
