"""A replica whose step is an outer step: the members swap outer gradients, after a leg that each trained alone."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from titan_elastic.history import events
from titan_elastic.job.background import in_background
from titan_elastic.policy import guards
from titan_elastic.policy.rounds import Plan
from titan_elastic.replication.gradients import BUCKET_ELEMENTS
from titan_elastic.replication.outer import Mean
from titan_elastic.replication.peers import PeerFailure
from titan_elastic.replication.quantized import add_up_quantized
from titan_elastic.replication.replica import Contribution, Reduced, Replica
from titan_elastic.replication.waypoints import Waypoints

_SENDING, _END = 1, 2
_PARTING_SECONDS = 3.0
_TELL_SECONDS = 10.0


class SemiSyncReplica(Replica):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.mean = self._offered = Mean(torch.empty(0))
        """After a `reduce` whose verdict is to apply."""
        self._waypoints = Waypoints(self._process, self._peers, self._must_leave)
        self._gradient = torch.empty(0)
        self._early: Future[Mean] | None = None
        self._leave_by: float | None = None
        self._told_at = 0.0

    def stepped(self, step: int) -> None:
        """At the start of a leg, and after each inner step."""
        assert self._plan
        if self._ranks.leads and (not self._waypoints.in_leg or time.monotonic() > self._told_at + _TELL_SECONDS):
            self._told_at, members = time.monotonic(), [card.replica for card in self._plan.holders]
            self._process.history.emit(events.LEG_PROGRESSED, inner_step=step, members=members)
        self._waypoints.stepped()

    def send(self, gradient: torch.Tensor, *, overlap: bool) -> None:
        """With `overlap`, the reduction runs beside the last inner steps. Its result waits for the verdict."""
        plan, self._gradient, self._early = self._plan, gradient, None
        assert plan
        # A member that has its leg behind it has nothing to overlap, and all must make the same calls.
        if overlap and len(plan.holders) > 1 and not any(card.ready for card in plan.holders):
            self._early = in_background(lambda: self._reduce_early(plan), "outer-gradient")

    def reduce(self, contribution: Contribution, still_fits: Callable[[list[int]], bool]) -> Reduced:
        self._attendance.ready_at, self._waypoints.in_leg = self._state.progress, False
        self.mean = Mean(self._gradient)  # If it turns out to be alone.
        try:
            return super().reduce(contribution, still_fits)
        finally:
            self._attendance.ready_at = None

    def abandon(self) -> None:
        """Leaves the leg unfinished, on the way out. The members hear of it at their sync."""
        assert self._plan
        self._leave_by, self._waypoints.in_leg = 0.0, False
        self._waypoints.arrive(self._attendance.me, _END)
        self._peers.give_up()
        self._attendance.say_farewell(self._plan.holders)
        self._plan = None

    def _exchange(self, plan: Plan, contribution: Contribution | None) -> Reduced | None:
        early, self._early = self._early, None
        asked = time.monotonic()
        try:
            self._waypoints.meet(plan.holders, self._attendance.me, _END)
        finally:
            self._phases["wait"] += (waited := time.monotonic() - asked)
            self._attempt_began += waited
            # Each of its waits has a deadline.
            while early and not early.done():
                self._process.monitor.tick()
                time.sleep(0.005)
        mean = early.result() if early else None
        reduced = self._judge(self._swap(plan, contribution))
        if reduced and reduced.verdict.action == "apply":
            self._offered = mean or self._average(plan)
        return reduced

    def _accept(self) -> None:
        self.mean, self._offered = self._offered, Mean(torch.empty(0))

    def _verdict(self, given: list[Contribution]) -> guards.Verdict:
        settings, progress = self._process.settings, self._state.progress
        measures = [note.measure for note in given]
        reported = [note.trip for note in given if note.trip]
        return guards.judge_outer(self._next_step(), measures, reported, progress.guards, settings)

    def _reduce_early(self, plan: Plan) -> Mean:
        try:
            self._waypoints.meet(plan.holders, self._attendance.me, _SENDING)
            self._peers.connect(plan.holders, self._attendance.me)
            return self._average(plan)
        except PeerFailure:
            self._peers.give_up()
            raise

    def _average(self, plan: Plan) -> Mean:
        """Of a copy, so that the gradient can be reduced again with other members."""
        peers, values = self._peers, self._gradient.clone()
        quantize = self._process.settings.fault_tolerance.should_quantize
        error = torch.empty_like(values) if quantize else None
        for start in range(0, len(values), BUCKET_ELEMENTS):
            if self._must_leave():
                raise PeerFailure("this replica is stopping")
            where = slice(start, start + BUCKET_ELEMENTS)
            bucket = values[where].to(peers.device)
            if error is None:
                peers.add_up(bucket)
            else:
                bucket, error[where] = add_up_quantized(peers, bucket, plan.holders.index(self._attendance.me))
            values[where] = bucket
        return Mean(values.div_(len(plan.holders)), error)

    def _must_leave(self) -> bool:
        """A replica that is told to stop at the very end of its leg still waits a moment for the others."""
        if self._leave_by is None and self._process.stops.reason_to_leave(step_seconds=_PARTING_SECONDS):
            self._leave_by = time.monotonic() + _PARTING_SECONDS
        return self._leave_by is not None and time.monotonic() > self._leave_by
