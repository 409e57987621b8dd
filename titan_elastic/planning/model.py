"""Simulates a synchronous job from one fault to the next, to predict its goodput.

It follows the protocol's rules for who trains, and takes what each event costs from the user. The protocol's own code,
which the tests simulate step by step, would need days for a month of a large job.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from titan_elastic.planning.pool import Move, Schedule

_FOLLOWED_STEPS = 3.0
"""For which a newcomer adds nothing, beyond the time of its copy: it waits for a round, follows, and is a passenger."""


class Costs(NamedTuple):
    """In seconds."""

    step: float
    restart: float
    """From a replica's having nodes to the end of its warm-up."""
    copy: float
    """Of the state, from a donor or from a checkpoint."""
    save: float
    blocked: float
    """The part of a save that holds training up."""
    stall: float
    """Until the survivors go on without a member that has died."""


class Group(NamedTuple):
    members: int
    fewest: int
    """Members of a step."""
    shares: int
    """Of a global batch that stays the same. 0 for an elastic one."""
    start_timeout: float
    interval: int
    """Steps between checkpoints."""


class Outcome(NamedTuple):
    steps: float
    """The tokens that survive, in steps of the whole group."""
    total_losses: int
    """How often every holder of the state died with no time to save."""


def simulate(schedule: Schedule, group: Group, costs: Costs, notice_seconds: float) -> Outcome:
    job = _Job(schedule.replicas, group, costs, saves_in_time=notice_seconds >= costs.step + costs.save)
    for move in schedule.moves:
        if move.action != "notice" or notice_seconds >= costs.step:  # A member leaves only at the end of a step.
            job.run_until(move.seconds)
            job.take(move)
    job.run_until(schedule.seconds)
    return Outcome(job.whole_steps, job.total_losses)


class _Job:
    def __init__(self, replicas: int, group: Group, costs: Costs, *, saves_in_time: bool) -> None:
        self.whole_steps, self.total_losses = 0.0, 0
        self._group, self._costs, self._saves_in_time = group, costs, saves_in_time
        self._now = self._stalled_until = self._loaded_at = 0.0
        self._members = set(range(group.members))
        self._spares = set(range(group.members, replicas))
        self._stateless: dict[int, float] = {}
        """The replicas that are warm and lack the state, each with the time since which it is warm."""
        self._timers: list[tuple[float, int, int, Callable[[int], None]]] = []
        self._awaited: dict[int, int] = {}
        """By replica, the number of its only timer that counts."""
        self._numbers = itertools.count()
        self._stretches: list[tuple[float, float]] = []
        """Since the last load, so many steps that were each worth so much of a whole one."""

    def run_until(self, seconds: float) -> None:
        while self._timers and self._timers[0][0] <= seconds:
            due, number, replica, then = heapq.heappop(self._timers)
            if self._awaited.get(replica) == number:
                self._train_until(due)
                then(replica)
        self._train_until(seconds)

    def take(self, move: Move) -> None:
        if move.action == "start":
            self._after(self._costs.restart, move.replica, self._warm)
            return
        self._awaited.pop(move.replica, None)
        self._stateless.pop(move.replica, None)
        self._spares.discard(move.replica)
        if move.replica not in self._members:
            return
        self._members.remove(move.replica)
        if move.action == "kill" and move.node:
            # The others wait while a spare computes the missing share. With none, the victim's step so far is lost.
            stall = self._costs.stall + self._costs.step * bool(self._spares)
            self._stalled_until = max(self._stalled_until, self._now + stall)
            self.whole_steps -= 0 if self._spares else min(0.5 / self._group.members, self.whole_steps)
        if self._spares:
            self._members.add(self._spares.pop())
        elif not self._members:
            self._lose_the_state(saved=move.action == "notice" and self._saves_in_time)

    def _after(self, seconds: float, replica: int, then: Callable[[int], None]) -> None:
        self._awaited[replica] = number = next(self._numbers)
        heapq.heappush(self._timers, (self._now + seconds, number, replica, then))

    def _train_until(self, seconds: float) -> None:
        group, costs, members = self._group, self._costs, len(self._members)
        elapsed, self._now = seconds - max(self._now, self._stalled_until), seconds
        if elapsed <= 0 or members < group.fewest:
            return
        step, worth = costs.step, members / group.members
        if group.shares:
            step, worth = step * math.ceil(group.shares / members) / math.ceil(group.shares / group.members), 1
        steps = elapsed / (step + costs.blocked / max(group.interval, costs.save / step))
        self._stretches.append((steps, worth))
        self.whole_steps += steps * worth

    def _warm(self, replica: int) -> None:
        self._stateless[replica] = self._now
        if len(self._members) >= self._group.fewest:
            self._after(self._costs.copy + _FOLLOWED_STEPS * self._costs.step, replica, self._join)
        elif self._members:
            self._after(self._costs.copy, replica, self._join)
        elif self._now < self._loaded_at:
            self._after(self._loaded_at - self._now + self._costs.copy, replica, self._join)
        elif len(self._stateless) >= self._group.members:
            self._load(replica)
        else:
            self._after(self._group.start_timeout, replica, self._load)

    def _load(self, _: int) -> None:
        """One replica loads the checkpoint. Those with the state then double with each copy."""
        copies = 1 + math.ceil(math.log2(len(self._stateless)))
        self._loaded_at = self._now + copies * self._costs.copy
        for replica in self._stateless:
            self._after(self._loaded_at - self._now, replica, self._join)

    def _join(self, replica: int) -> None:
        del self._stateless[replica]
        (self._members if len(self._members) < self._group.members else self._spares).add(replica)

    def _lose_the_state(self, *, saved: bool) -> None:
        """Goes back by the mean age of the newest whole checkpoint, or to the last load if none can have followed."""
        writing = self._costs.save / self._costs.step
        interval, since_load = max(self._group.interval, writing), sum(steps for steps, _ in self._stretches)
        lost = 0.0 if saved else since_load if since_load < interval + writing else interval / 2 + writing
        for steps, worth in reversed(self._stretches):
            self.whole_steps = max(self.whole_steps - min(steps, lost) * worth, 0)
            lost -= min(steps, lost)
        self._stretches, self.total_losses = [], self.total_losses + (not saved)
        for replica, since in self._stateless.items():
            self._after(max(since + self._group.start_timeout - self._now, 0), replica, self._load)
