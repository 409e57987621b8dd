"""A replica of plain FSDP2 on the product's protocol, runtime and methods. `train` is an entry for the harness."""

import os
import signal

import torch
import torch.distributed as dist

from tests import bare
from tests.device.model import LAYERS, loss_of, new_model, new_optimizer, shard_on_device, tensors_of
from titan_elastic.config.exactness import is_exact
from titan_elastic.config.load import load_settings
from titan_elastic.config.resolve import first_shares, resolve, share_tokens
from titan_elastic.history import events
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.exact import ExactReduction
from titan_elastic.methods.replay import GradientReplayer, OuterReplayer
from titan_elastic.methods.semisync import OuterReduction
from titan_elastic.methods.synchronous import SynchronousReduction
from titan_elastic.protocol.effects import Apply, Computed, Offer, Stepped
from titan_elastic.protocol.exits import Stop
from titan_elastic.protocol.guards import Measure, Origin
from titan_elastic.protocol.intervals import next_interval
from titan_elastic.protocol.pins import Pins
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.runtime import nccl
from titan_elastic.runtime.driver import Driver
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.reduction import Contribution
from titan_elastic.runtime.state import digest_of


class Replayer(GradientReplayer):
    def __init__(self, replica):
        super().__init__(dict(replica.model.named_parameters()), replica.pieces(), replica.reduction)
        self.optimizer = replica.optimizer

    def step(self, step, note):
        self.optimizer.step()


class Synchronous:
    """The replica's state, and its part in each step."""

    def __init__(self, settings):
        self.settings, self.width = settings, int(os.environ.get("WIDTH", 512))
        self.model = new_model(self.width)
        self.device = shard_on_device(self.model)
        self.optimizer = new_optimizer(self.model)
        self.process = bare.join(settings)
        self.ranks = Ranks(60, "none", self.process.monitor)
        self.origin = Origin(self.ranks.rank, "", str(self.device), ["batch"])
        peers = Peers(self.process, self.ranks, self.device)
        self.reduction = self.new_reduction(peers)
        self.progress = Progress(lineage=fingerprint(self.ranks.gather(self.digest(self.tensors()))))
        self.driver = Driver(
            self.process, self, None, self.ranks, peers, self.reduction, self.origin, self.replayer(), pins=self.pins()
        )

    def new_reduction(self, peers):
        return SynchronousReduction(peers, self.settings, self)

    def pins(self):
        return None

    def replayer(self):
        return Replayer(self)

    def pieces(self):
        names = list(self.tensors())
        return {
            name: [
                each for each in names if each in (name, f"momentum.{name}") or each.startswith(f"optimizer.{name}.")
            ]
            for name, _ in self.model.named_parameters()
        }

    def tensors(self):
        return tensors_of(self.model, self.optimizer)

    def tensors_to_overwrite(self):
        return self.tensors()

    steady_tensors = tensors_to_overwrite

    def record(self):
        return {"progress": self.progress.model_dump()}

    def load(self, tensors, record):
        if tensors:
            for name, tensor in self.tensors().items():
                tensor.copy_(tensors[name])
        self.progress = Progress.model_validate(record["progress"])

    def digest(self, tensors):
        return digest_of(tensors.items(), device=self.device)

    def parameters(self):
        return list(self.model.parameters())

    def passes(self, step, share=None):
        """Gives the replica's loss."""
        self.optimizer.zero_grad()
        loss = loss_of(self.model, self.width, step, self.process.replica if share is None else share, self.ranks.rank)
        kill_at = int(os.environ.get("KILL_IN_BACKWARD", 0))
        if step == kill_at and self.ranks.leads:  # The last layers' buckets have left by then.
            hook = self.model[LAYERS // 4].weight.register_post_accumulate_grad_hook
            hook(lambda _: signal.raise_signal(signal.SIGKILL))
        loss.backward()
        self.process.injector.during(step, 0, self.origin.batches, first_rank=self.ranks.leads, has_loss=True)
        return sum(self.ranks.gather(loss.item())) / self.ranks.size

    def offer(self, loss):
        measure = Measure(self.process.replica, loss, 1.0, self.origin, self.origin)
        self.reduction.own = Contribution(Offer(share_tokens(self.settings), measure, 0.0))
        return Computed(self.reduction.own.offer)

    def compute(self, order):
        self.reduction.before_passes(share_tokens(self.settings), 1)
        return self.offer(self.passes(self.progress.step + 1))

    def apply(self):
        self.optimizer.step()


class Exact(Synchronous):
    def new_reduction(self, peers):
        return ExactReduction(peers, self.settings, self)

    def pins(self):
        return Pins(first_shares(self.settings), 0, 0, str(self.device))

    def compute(self, order):
        shares, tokens, measures = order.portion.shares, share_tokens(self.settings), []
        self.reduction.overlap = order.overlap
        self.reduction.before_shares(len(shares))
        for share in shares:
            self.reduction.before_passes(tokens, 1)
            measures.append(self.offer(self.passes(self.progress.step + 1, share)).offer.measure)
            if len(shares) > 1:
                self.reduction.keep(share, tokens)
        self.reduction.own = Contribution(Offer(tokens * len(shares), measures[0], 0.0, shares=tuple(measures)))
        return Computed(self.reduction.own.offer)


class DiLoCo(Synchronous):
    def new_reduction(self, peers):
        fragments = dict.fromkeys(dict(self.model.named_parameters()), 0)
        self.committed = CommittedState(self.settings.fault_tolerance, self.live(), fragments, (), self.device)
        return OuterReduction(peers, self.process, self.device)

    def replayer(self):
        return OuterReplayer(self.committed, self.pieces(), self.reduction, self.process)

    def live(self):
        return tensors_of(self.model, self.optimizer)

    def tensors(self):
        momentum = {f"momentum.{name}": tensor for name, tensor in self.committed.momentum.items()}
        return self.committed.own() | self.committed.shared | momentum

    def load(self, tensors, record):
        super().load(tensors, record)
        self.committed.restart_own()

    def digest(self, tensors):
        shared = [(name, tensor) for name, tensor in tensors.items() if not name.startswith("optimizer.")]
        return digest_of(shared, device=self.device)

    def compute(self, order):
        if order.first:
            self.reduction.forget()
            self.committed.rewind(self.live())
            self.step, self.interval = self.progress.step, next_interval(self.progress.step, self.settings)
        self.step += 1
        loss = self.passes(self.step)
        self.optimizer.step()
        if self.step == self.interval.sends_after:
            gradient = self.committed.outer_gradient(self.interval, self.live())
            self.reduction.send(gradient.values, overlap=order.overlap and self.step < self.interval.last)
        if self.step == self.interval.last:
            return self.offer(loss)
        return Stepped(self.step, 0.0, self.step >= self.interval.sends_after)

    def apply(self):
        self.committed.outer_step(self.interval, self.reduction.take_mean(), self.live())


def train(argv):
    settings = resolve(load_settings(argv), int(os.environ["WORLD_SIZE"]), print)
    nccl.prepare_process(settings.fault_tolerance)
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="3", TORCH_NCCL_DUMP_ON_TIMEOUT="1")  # As TorchTitan does.
    if not hasattr(dist, "set_timeout"):  # Its name in torch 2.11.
        dist.set_timeout = dist.distributed_c10d._set_pg_timeout
    kind = DiLoCo if settings.fault_tolerance.semi_sync_method else Exact if is_exact(settings) else Synchronous
    replica = kind(settings)
    name = torch.cuda.get_device_name() if replica.device.type == "cuda" else "the CPU"
    replica.process.history.emit(events.REPLICA_STARTED, device=name)
    while True:
        try:
            order = replica.driver.order()
        except Stop as stop:
            os._exit(stop.why.code)
        if isinstance(order, Apply):
            replica.reduction.accept(alone=order.alone)
            replica.apply()
            replica.driver.commit()
        else:
            replica.driver.answer(replica.compute(order))
