"""A model of the links between hosts, and of the groups in which members run their collectives."""

import math
from collections import Counter

from tests.simulation.scheduler import Signal
from titan_elastic.protocol.requests import Failure

LATENCY = 0.002


class Network:
    """A host has the number of its replica. A link joins the same rank of two hosts."""

    def __init__(self, scheduler):
        self.changed = Signal(scheduler)
        """Fires when a link, a process or the storage fails or recovers."""
        self.severed = Counter()
        """By (host, host, rank), both ways round."""
        self._cut_at = {}
        self.firewalled = Counter()
        """By (host, host): the first cannot dial the second."""
        self.has_lost_power = False
        self.off_lighthouse = Counter()
        self.bad_reductions = Counter()
        self.slow = Counter()
        """The seconds that each message of a host takes."""

    def carries(self, one, other, rank=0):
        return not self.severed or self.severed[one.replica, other.replica, rank] <= 0

    def reaches_host(self, caller, callee, rank=0):
        """Says whether the callee's kernel answers a dial."""
        if not self.carries(caller, callee, rank) or self.firewalled[caller.replica, callee.replica] > 0:
            return False
        # Rank 0 gives the addresses of its siblings.
        return not callee.powered_off and (not rank or self.carries(caller, callee))

    def dial(self, caller, callee, rank=0):
        """Gives "answered", "refused" or "silent"."""
        if not self.reaches_host(caller, callee, rank) or (callee.alive and callee.frozen):
            return "silent"
        return "answered" if callee.alive else "refused"

    def silent_since(self, one, other, rank):
        """Gives the time since which the kernels of two hosts have not heard one another."""
        since = other.died_at if other.powered_off else math.inf
        return since if self.carries(one, other, rank) else min(since, self._cut_at[one.replica, other.replica, rank])

    def note_cuts(self, now):
        self._cut_at = {link: self._cut_at.get(link, now) for link, count in self.severed.items() if count > 0}

    def reaches_lighthouse(self, process):
        return self.off_lighthouse[process.replica] <= 0

    def delay(self, one, other):
        return LATENCY + (self.slow[one.replica] + self.slow[other.replica] if self.slow else 0)


class Group:
    def __init__(self, scheduler, members):
        self.members = members
        self.gave_up = set()
        self.collectives = []
        """For each, the notes of the members that have arrived."""
        self.complete = set()
        self.changed = Signal(scheduler)


class Connection:
    """One replica's place in a group, on all of its ranks."""

    def __init__(self, world, process, group):
        self._world = world
        self._network = world.network
        self._process = process
        self.group = group
        self._count = 0
        self.connected = False
        self.patience = 0.0

    def give_up(self):
        self.group.gave_up.add(self._process)
        self.group.changed.fire()

    def sees_a_loss(self, rank=0):
        """Whether the liveness connection to some member has closed."""
        carries, me = self._network.carries, self._process
        return self._world.scheduler.now >= self._times_out_at(rank) or any(
            carries(me, other, rank) and (other in self.group.gave_up or not (other.alive or other.powered_off))
            for other in self.group.members
            if not other.alive or other in self.group.gave_up
        )

    def _times_out_at(self, rank):
        network, me = self._network, self._process
        if not (self.connected and (network.severed or network.has_lost_power)):
            return math.inf
        since = min(network.silent_since(me, other, rank) for other in self.group.members)
        return since + self._world.liveness_timeout

    def died(self):
        """Gives the members whose liveness connections closed with no word."""
        carries, me = self._network.carries, self._process
        gone = (p for p in self.group.members if not (p.alive or p.powered_off or p in self.group.gave_up))
        return frozenset(p.incarnation for p in gone if self.connected and carries(me, p))

    def swap(self, kind, note):
        """Gives every member's note, or a Failure."""
        return (yield from self.connect()) or (yield from self._collective(kind, note))

    def connect(self):
        if not self.connected and isinstance(failure := (yield from self._collective("connect", None)), Failure):
            return failure
        self.connected = True
        return None

    def _collective(self, kind, note):
        world, group, me, number = self._world, self.group, self._process, self._count
        self._count += 1
        if number == len(group.collectives):
            group.collectives.append({})
        notes = group.collectives[number]
        notes[me] = kind, note
        deadline = world.scheduler.now + world.job.timeout + self.patience * (kind != "connect")
        while number not in group.complete:
            if len(notes) == len(group.members) and self._all_reach_one_another(dialling=kind == "connect"):
                world.oracle.collective({kind for kind, _ in notes.values()})
                group.complete.add(number)
                group.changed.fire()
                break
            if any(map(self.sees_a_loss, range(world.job.ranks))):
                return Failure("peer", "a member died or gave up")
            if world.scheduler.now >= deadline:
                return Failure("peer", f"waited {world.job.timeout:g} s for the members")
            until = min(deadline, *map(self._times_out_at, range(world.job.ranks)))
            yield until - world.scheduler.now, group.changed, self._network.changed
        slow = self._network.slow
        delay = LATENCY * world.random() + (max(slow[member.replica] for member in group.members) if slow else 0)
        yield min(delay, world.job.timeout)
        if delay > world.job.timeout:
            return Failure("peer", f"waited {world.job.timeout:g} s for the members")
        return [notes[member][1] for member in group.members]

    def _all_reach_one_another(self, *, dialling):
        network = self._network
        if not dialling and any(member.replica in network.bad_reductions for member in self.group.members):
            return False
        if not (network.severed or network.firewalled):
            return True
        hosts = {member.replica for member in self.group.members}
        cuts = [*network.severed.items(), *(network.firewalled.items() if dialling else ())]
        return not any(count > 0 and link[0] in hosts and link[1] in hosts for link, count in cuts)
