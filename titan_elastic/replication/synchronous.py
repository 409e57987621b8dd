"""A replica whose members share the gradients of every step."""

from typing import Any

from titan_elastic.config.resolve import share_tokens
from titan_elastic.policy.rounds import Plan
from titan_elastic.replication.gradients import GradientMean, reduce_in_place
from titan_elastic.replication.peers import PeerFailure
from titan_elastic.replication.replica import Contribution, Reduced, Replica
from titan_elastic.replication.state import gradients_of


class SynchronousReplica(Replica):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self._process.settings.fault_tolerance
        self._keeps = settings.keep_gradients
        self._mean = GradientMean(self._peers, self._state.parameters()) if self._keeps and settings.enable else None
        self._factor = 1.0

    def before_passes(self, tokens: int, passes: int) -> None:
        assert self._plan
        if self._mean and len(self._plan.holders) > 1:
            self._mean.begin(tokens / self._usual_tokens(self._plan), passes)

    def gradients_changed(self) -> None:
        if self._mean:
            self._mean.changed()

    def _usual_tokens(self, plan: Plan) -> int:
        """The members weigh their gradients before they know one another's tokens. Mostly no correction is needed."""
        settings = self._process.settings
        fixed = settings.fault_tolerance.global_batch == "fixed"
        return share_tokens(settings) * (settings.fault_tolerance.group_size if fixed else len(plan.holders))

    def _exchange(self, plan: Plan, contribution: Contribution | None) -> Reduced | None:
        if not (mean := self._mean):
            reduced = self._judge(self._swap(plan, contribution))
            if contribution and reduced and reduced.verdict.action == "apply":
                weight = contribution.tokens / max(reduced.tokens, 1)
                reduce_in_place(self._peers, gradients_of(self._state.parameters()), weight)
            return reduced
        weight = contribution.tokens / self._usual_tokens(plan) if contribution else 0.0
        try:
            self._peers.connect(plan.holders, self.me)
            mean.send(weight)
            reduced = self._judge(self._swap(plan, contribution and contribution._replace(stale=mean.stale)))
            mean.finish()
            if reduced and reduced.verdict.action == "apply" and any(each.stale for each in reduced.contributions):
                mean.send(weight)
                mean.finish()
            if not self._peers.intact:  # A replica that wakes late may find all that it needs waiting in its sockets.
                raise PeerFailure("a member died, or gave the step up")
        except PeerFailure:
            mean.abandon()
            raise
        self._factor = self._usual_tokens(plan) / max(reduced.tokens, 1) if reduced else 1.0
        return reduced

    def _accept(self) -> None:
        if self._mean:
            self._mean.hand_back(self._factor)
