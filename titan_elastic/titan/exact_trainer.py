"""The trainer for `global_batch = "exact"`: it computes each share apart, as a replica that had no other would."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.distributed.utils import dist_sum_tensor
from torchtitan.training_engine import ForwardBackwardResult

from titan_elastic.methods.exact import ExactReduction
from titan_elastic.protocol.effects import Skip
from titan_elastic.protocol.guards import Origin
from titan_elastic.protocol.methods import mean
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.reduction import Contribution
from titan_elastic.titan.data.streams import Taken
from titan_elastic.titan.trainer import ElasticTrainer, Pass, Task


class ExactTrainer(ElasticTrainer):
    @dataclass(kw_only=True, slots=True)
    class Config(ElasticTrainer.Config):
        pass

    _reduction: ExactReduction

    def _new_reduction(self, peers: Peers) -> ExactReduction:
        return ExactReduction(peers, self._process.settings, self.state)

    def _needs_same_passes(self) -> bool:
        return False

    def _contribute(
        self, passes: Pass, tokens: torch.Tensor, task: Task
    ) -> tuple[ForwardBackwardResult, Contribution, Origin | None]:
        has_several, parts, transient = len(task.shares) > 1, list[Contribution](), None
        self._reduction.before_shares(len(task.shares))
        runs = self._passes_of_each(task.taken.by_share) if has_several else [(passes, tokens)]
        for share, taken, run in zip(task.shares, task.taken.by_share, runs, strict=True):
            one = Task(taken, (share,), task.seed, "" if parts else task.check)
            result, part, origin = super()._contribute(*run, one)
            if has_several:
                self._reduction.keep(share, part.offer.tokens)
            parts.append(part)
            transient = transient or origin
        return result, self._joined(parts, task.taken), transient

    def _passes_of_each(self, shares: Sequence[Taken]) -> Iterator[tuple[Pass, torch.Tensor]]:
        """Gives what TorchTitan's step would, for each share alone. A collective of all ranks."""
        context = self.engine.parallelism_context

        def counts(name: str) -> Any:
            own = torch.stack([torch.stack([getattr(batch, name) for batch in each.batches]).sum(0) for each in shares])
            own = own.to(self.engine.device)
            return dist_sum_tensor(own, context.get_mesh("dp")) if context.dp_enabled else own

        for each, loss, routing in zip(
            shares, counts("loss_token_counts"), counts("routing_token_counts"), strict=True
        ):
            yield self.engine.passes_over(
                microbatch_groups=[each.batches], global_loss_token_counts=loss, global_routing_token_counts=routing
            )

    def _joined(self, parts: Sequence[Contribution], taken: Taken) -> Contribution:
        measures, tokens = tuple(each.offer.measure for each in parts), [each.offer.tokens for each in parts]
        worst = min(measures, key=lambda measure: measure.finite)
        offer = parts[0].offer._replace(
            tokens=sum(tokens),
            measure=worst._replace(shares=len(parts), tokens=sum(tokens)),
            seconds=sum(each.offer.seconds for each in parts) / len(parts),
            shares=measures,
        )
        extra = {
            "data": self.dataloader.note(taken),
            "shares": [{key: each.extra[key] for key in ("data", "read")} for each in parts],
            "routing": self._routing.joined([each.extra["routing"] for each in parts]),
            "loss_part": mean([each.extra["loss_part"] for each in parts], tokens),
            "max_loss": max(each.extra["max_loss"] for each in parts),
        }
        return Contribution(offer, extra, unused=self._reduction.unused)

    def _passed_over(self, order: Skip) -> list[Contribution]:
        contributions = self._reduction.contributions(alone=order.alone)
        shares = [each._replace(extra=extra) for each in contributions for extra in each.extra["shares"]]
        return [shares[number] for number in sorted(order.verdict.shares)]
