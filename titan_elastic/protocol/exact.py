"""Synchronous training with `global_batch = "exact"`, in which nothing may depend on who computed which share."""

from collections.abc import Sequence
from typing import Any

from titan_elastic.protocol import guards, pacing
from titan_elastic.protocol.effects import Offer
from titan_elastic.protocol.methods import Synchronous, mean
from titan_elastic.protocol.plans import Plan
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.protocol.shares import Assignment, Portion


class Exact(Synchronous):
    """The guards judge each share as they otherwise judge a member."""

    def assignment(self, plan: Plan) -> Assignment:
        """Gives none: a share has no owner."""
        return Assignment()

    def checked_portion(self, plan: Plan, subject: int) -> Portion:
        own = self._portions(plan)[subject]
        return own._replace(shares=own.shares[:1])

    def judge(self, before: Progress, offers: Sequence[Offer]) -> guards.Verdict:
        settings, measures = self._ledger.settings, _by_share(offers)
        verdict = guards.judge(before.step + 1, measures, before.guards, settings.resilience, settings.guards)
        owners = [offer.measure.replica for offer in offers for _ in offer.shares]
        return verdict._replace(
            trips=[trip._replace(replica=owners[trip.replica]) for trip in verdict.trips],
            empty=frozenset(owners[share] for share in verdict.empty),
            shares=frozenset(verdict.culprits),
        )

    def commit_fields(self, offers: Sequence[Offer]) -> dict[str, Any]:
        measures = _by_share(offers)
        return {
            "loss": mean([each.loss for each in measures], [each.tokens for each in measures]),
            "measures": fingerprint([(each.loss, each.grad_norm) for each in measures]),
            "shares": [len(offer.shares) for offer in offers],
        }

    def _portions(self, plan: Plan) -> dict[int, Portion]:
        dealt = pacing.deal(plan.busy)
        total = sum(map(len, dealt.values()))
        return {replica: Portion(tuple(shares), total, 1) for replica, shares in dealt.items()}

    def _seconds_until_all_are_done(self, plan: Plan) -> float:
        own, portions = self._share_seconds, self._portions(plan)
        longest = max(len(portions[state.replica].shares) * (state.share_seconds or own) for state in plan.busy)
        return longest - self._shares_just_done * own


def _by_share(offers: Sequence[Offer]) -> list[guards.Measure]:
    """Gives the measures in the order of the shares, each under its share's number in place of a replica's."""
    measures = (measure for offer in offers for measure in offer.shares)
    return [measure._replace(replica=share) for share, measure in enumerate(measures)]
