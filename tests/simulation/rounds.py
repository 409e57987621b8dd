"""A model of how member states reach a leader, and its quorum comes back. It does what `runtime/rounds.py` does."""

import math

from tests.simulation.scheduler import Signal
from titan_elastic.protocol.requests import GUEST_SILENCE_SECONDS, Failure


class _Attendance(Signal):
    __slots__ = ("heard_at", "leader", "process", "quorum", "state", "withdrawn")


class Rounds:
    def __init__(self, world, process):
        self._world = world
        self._network = world.network
        self._scheduler = world.scheduler
        self._process = process
        self._waiting = {}
        self._gathered = {}
        self._arrived = Signal(world.scheduler)
        self._own = None

    def attend(self, request):
        world, me, leader = self._world, self._process, self._world.processes[request.leader.incarnation]
        self.withdraw()
        own = self._own = _Attendance(self._scheduler)
        own.process, own.leader, own.state, own.quorum, own.withdrawn = me, leader, request.state, None, False
        world.faults.enter(me, "quorum")
        answer = yield from me.dial(leader.incarnation, 0, world.job.timeout)
        if answer != "answered" or own.withdrawn or not leader.node or leader.secret != me.secret:
            return Failure("peer", answer)
        leader.rounds._waiting[me], own.heard_at = own, self._scheduler.now
        leader.rounds._arrived.fire()
        while not own.withdrawn:
            if self._network.carries(me, leader):
                if own.quorum:
                    yield self._network.delay(me, leader) * world.random()
                    lost, me.loses_quorum = me.loses_quorum, False
                    return Failure("peer", "the reply was lost") if lost else own.quorum
                if not (leader.alive or leader.powered_off):
                    break
            yield math.inf, own, self._network.changed
        return Failure("peer", "the connection closed")

    def remind(self):
        if (own := self._own) and self._network.carries(self._process, own.leader):
            own.heard_at = self._scheduler.now

    def withdraw(self):
        """A leader that is cut off does not learn of it."""
        if own := self._own:
            own.withdrawn, self._own = True, None
            if self._network.carries(self._process, own.leader):
                own.leader.rounds._waiting.pop(self._process, None)
            own.fire()

    def gather(self, request):
        deadline, processes = self._scheduler.now + request.seconds, self._world.processes
        self._world.faults.enter(self._process, "quorum")
        while True:
            for process in [p for p in self._waiting if not (p.alive or p.powered_off)]:
                if self._network.carries(self._process, process):
                    del self._waiting[process]
            if self._scheduler.now >= deadline or all(processes[name] in self._waiting for name in request.awaited):
                since = self._scheduler.now - GUEST_SILENCE_SECONDS
                self._gathered = {
                    process: each
                    for process, each in self._waiting.items()
                    if each.state.in_view or process.incarnation in request.awaited or each.heard_at > since
                }
                return [each.state for each in self._gathered.values()]
            yield deadline - self._scheduler.now, self._arrived

    def announce(self, quorum):
        for process, each in self._gathered.items():
            if self._waiting.get(process) is each:
                del self._waiting[process]
            each.quorum = quorum
            each.fire()
        self._gathered = {}
