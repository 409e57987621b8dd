"""Reduces the gradients of every step."""

import contextlib

from titan_elastic.config.resolve import accumulation, share_tokens
from titan_elastic.config.schema import Settings
from titan_elastic.methods.gradients import GradientMean, reduce_in_place
from titan_elastic.protocol.effects import Exchange, Exchanged
from titan_elastic.runtime.peers import PeerFailure, Peers
from titan_elastic.runtime.reduction import Reduction
from titan_elastic.runtime.state import State, gradients_of


class SynchronousReduction(Reduction):
    def __init__(self, peers: Peers, settings: Settings, state: State) -> None:
        super().__init__(peers)
        self._settings = settings
        self._state = state
        self._mean = self._new_mean()
        self._usual_tokens = 1
        self._own_tokens = 0
        """In the last exchange. A passenger has none."""
        self._accepted = False

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        return self._mean.rehearsal(accumulation(self._settings)) if self._mean else super().rehearsal()

    def retune(self, settings: Settings) -> None:
        self._settings = settings

    def before_passes(self, tokens: int, passes: int) -> None:
        if self._mean and len(self._peers.members) > 1:
            overlap = self.overlap and not self.captured
            self._mean.begin(tokens / self._count_usual_tokens(), passes, overlap=overlap)

    def gradients_changed(self) -> None:
        if self._mean:
            self._mean.changed()

    def exchange(self, order: Exchange) -> Exchanged:
        own, mean = None if order.abstain else self.own, self._mean
        self._own_tokens, self._accepted = own.offer.tokens if own else 0, False
        if not mean:
            return Exchanged(self._swap(order.state, own), reduced=False)
        self._usual_tokens = self._count_usual_tokens()
        try:
            self._peers.connect()
            mean.send(self._own_tokens / self._usual_tokens)
            offers = self._swap(order.state, own and own._replace(stale=mean.stale))
            mean.finish()
        except PeerFailure:
            mean.abandon()
            raise
        return Exchanged(offers, reduced=not any(each.stale for each in self._swapped))

    def reduce(self) -> None:
        if not (mean := self._mean):
            weight = self._own_tokens / self._tokens()
            reduce_in_place(self._peers, gradients_of(self._state.parameters()), weight)
        elif any(each.stale for each in self._swapped):
            try:
                mean.send(self._own_tokens / self._usual_tokens)
                mean.finish()
            except PeerFailure:
                mean.abandon()
                raise

    def accept(self, *, alone: bool) -> None:
        if self._mean and not (alone or self._accepted):
            self._accepted = True
            self._mean.hand_back(self._usual_tokens / self._tokens(), in_place=self.captured)

    def _new_mean(self) -> GradientMean | None:
        ft = self._settings.fault_tolerance
        return GradientMean(self._peers, self._state.parameters()) if ft.keep_gradients and ft.enable else None

    def _tokens(self) -> int:
        return max(sum(each.offer.tokens for each in self._swapped), 1)

    def _count_usual_tokens(self) -> int:
        """Gives the tokens that a step usually has, over all members.

        The members weigh their gradients before they know one another's tokens. Mostly no correction is needed.
        """
        ft = self._settings.fault_tolerance
        return share_tokens(self._settings) * (
            ft.group_size if ft.global_batch == "fixed" else len(self._peers.members)
        )
