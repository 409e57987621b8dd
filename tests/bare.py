"""A replica of `runtime/` alone, so light that dozens run side by side. A small network learns."""

import os
import time

import torch
import torch.distributed as dist

from titan_elastic.config.load import load_settings
from titan_elastic.config.resolve import resolve, share_tokens
from titan_elastic.history import events
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.monitor import Monitor
from titan_elastic.job.process import Process
from titan_elastic.job.signals import Signals
from titan_elastic.job.stops import Stops
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.methods.synchronous import SynchronousReduction
from titan_elastic.protocol.effects import Apply, Compute, Computed, Offer
from titan_elastic.protocol.exits import Stop
from titan_elastic.protocol.guards import Measure, Origin
from titan_elastic.protocol.progress import Progress
from titan_elastic.runtime.driver import Driver
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.reduction import Contribution
from titan_elastic.runtime.state import digest_of, gradients_of


class State:
    def __init__(self, width, device):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device=device) for _ in range(4)))
        self.progress = Progress(lineage=self.digest(self.tensors()))

    def tensors(self):
        return self.model.state_dict()

    steady_tensors = tensors_to_overwrite = tensors

    def record(self):
        return {"progress": self.progress.model_dump()}

    def load(self, tensors, record):
        self.model.load_state_dict(tensors)
        self.progress = Progress.model_validate(record["progress"])

    def digest(self, tensors):
        return digest_of(tensors.items())

    def parameters(self):
        return list(self.model.parameters())


def join(settings):
    folder, number = RunFolder(settings).path, settings.fault_tolerance.replica_id
    rank = int(os.environ["RANK"])
    history = HistoryWriter(folder, f"replica-{number}-rank-{rank}", replica=number, rank=rank, step=0)
    stops = Stops(settings.resilience, Signals([], print), time.time())
    return Process(settings, history, stops, Monitor(settings, folder, rank, WatchdogState()), {})


def train(argv):
    """An entry for the harness."""
    settings, width, device = resolve(load_settings(argv), 1, print), 16, torch.device("cpu")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    process, state, tokens = join(settings), State(width, device), share_tokens(settings)
    ranks, origin = Ranks(60, "none", process.monitor), Origin(0, "", str(device), ["batch"])
    peers = Peers(process, ranks, device)
    reduction = SynchronousReduction(peers, settings, state)
    driver = Driver(process, state, None, ranks, peers, reduction, origin)
    process.history.emit(events.REPLICA_STARTED, device=str(device))
    while True:
        try:
            order = driver.order()
        except Stop as stop:
            os._exit(stop.why.code)
        if isinstance(order, Apply):
            reduction.accept(alone=order.alone)
            with torch.no_grad():
                torch._foreach_sub_(state.parameters(), gradients_of(state.parameters()), alpha=0.5)
            driver.commit()
            continue
        assert isinstance(order, Compute)
        step = state.progress.step + 1
        inputs = torch.randn(32, width, generator=torch.Generator().manual_seed(step * 1000 + process.replica))
        state.model.zero_grad()
        reduction.before_passes(tokens, 1)
        (loss := (state.model(inputs) - inputs.flip(1)).square().mean()).backward()
        process.injector.during(step, 0, origin.batches, first_rank=True, has_loss=True)
        offer = Offer(tokens, Measure(process.replica, loss.item(), 1.0, origin, origin), 0.0)
        reduction.own = Contribution(offer)
        driver.answer(Computed(offer))
