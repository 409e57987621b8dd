"""One rank's real `Donor` and `Healer`, over a small state, with a training thread of its own."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch

from tests.harness import PATIENCE
from titan_elastic.config.schema import Settings
from titan_elastic.job.peer_server import PeerServer
from titan_elastic.methods.replay import GradientReplayer
from titan_elastic.protocol.effects import FetchPieces, FetchRecord, FetchUpdate, Forward, Replay
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import Progress
from titan_elastic.runtime.devices import take_device
from titan_elastic.runtime.donor import Donor
from titan_elastic.runtime.healing import Healer
from titan_elastic.runtime.staging import copy_all

WEIGHTS = frozenset({"large", "turned", "small", "none", "scale"})
"""The names of the pieces."""


def at_step(step):
    return Progress(step=step, lineage=f"after {step}")


class _Momentum(GradientReplayer):
    def __init__(self, rank):
        pieces = {name: [name, f"momentum.{name}"] for name in rank.weights}
        super().__init__(rank.weights, pieces, SimpleNamespace(accept=lambda alone: None))
        self._rank = rank

    def note(self, *, alone):
        return {"rate": 1 / (self._rank.progress.step + 1)}

    def step(self, step, note):
        for name, weight in self._rank.weights.items():
            if weight.grad is not None:
                weight.sub_(self._rank.own[f"momentum.{name}"].mul_(0.5).add_(weight.grad), alpha=note["rate"])


class Rank:
    """Is its own `State`. Every rank begins with other values."""

    def __init__(self, device, step=0):
        self.device, self.progress = torch.device(device), at_step(step)
        self._thread = ThreadPoolExecutor(1, f"rank-{device}", take_device, (self.device,))
        self.run(self._make_tensors)
        self.server = PeerServer("127.0.0.1", b"secret")
        self.signals = SimpleNamespace(received=None)
        process = SimpleNamespace(
            settings=Settings(),
            server=self.server,
            injector=SimpleNamespace(at=lambda *_: None),
            stops=SimpleNamespace(signals=self.signals),
        )
        peers = SimpleNamespace(
            incarnation=self.server.address,
            counterpart=lambda address, _: address,
            would_be_slowed_by=lambda _: False,
            computes_on=self.device,
            timeout=PATIENCE,
            connect_timeout=PATIENCE,
        )
        self._replayer = _Momentum(self)
        self.donor, self.healer = (side(process, self, peers, self._replayer) for side in (Donor, Healer))

    def _make_tensors(self):
        shapes = {"large": (70, 70), "small": (5,), "none": (0, 3), "scale": ()}
        self.weights = {name: torch.randn(shape, device=self.device) for name, shape in shapes.items()}
        self.weights["turned"] = torch.randn(61, 51, device=self.device).bfloat16().T
        momentum = {f"momentum.{name}": torch.randn_like(weight) for name, weight in self.weights.items()}
        self.own = self.weights | momentum | {"random": torch.randint(256, (16,), dtype=torch.uint8)}

    def tensors(self):
        return dict(self.own)

    tensors_to_overwrite = tensors

    def record(self):
        return {"progress": self.progress.model_dump()}

    def load(self, tensors, record):
        copy_all(list(self.own.values()), [tensors[name] for name in self.own])
        self.progress = Progress.model_validate(record["progress"])

    def run(self, call, *arguments):
        return self._thread.submit(call, *arguments).result(PATIENCE)

    def step(self, unused=(), *, forwards=False):
        """Writes every tensor on the training stream, and does not wait for that."""

        def step():
            after = at_step(self.progress.step + 1)
            for name, weight in self.weights.items():
                weight.grad = None if name in unused else torch.full_like(weight, after.step)
            if forwards:
                self.donor.forward(Forward(after, alone=True), [])
                self.donor.stop_serving()
            self._replayer.step(after.step, self._replayer.note(alone=True))
            self.own["random"].add_(1)
            self.progress = after

        self.run(step)

    def serve(self):
        self.run(self.donor.serve)

    def step_and_forward(self, unused=()):
        self.step(unused, forwards=True)
        self.serve()

    def values(self):
        return self.run(lambda: {name: tensor.tolist() for name, tensor in self.own.items()})

    def fetch_pieces(self, *donors, held=frozenset()):
        at = donors[0].progress
        return self.run(self.healer.fetch_pieces, FetchPieces(_states(donors), at.step, at.lineage, held, 0.0))

    def fetch_update(self, *donors, after, held=WEIGHTS):
        order = FetchUpdate(_states(donors), after, at_step(after).lineage, held, 0.0)
        return self.run(self.healer.fetch_update, order)

    def follow(self, *donors, after, held=WEIGHTS):
        assert self.fetch_update(*donors, after=after, held=held) == at_step(after + 1)
        self.run(self.healer.replay, Replay(after, reduced=False))

    def fetch_ahead(self, donor, after):
        self.run(
            self.healer.fetch_ahead, FetchUpdate(_states([donor]), after, at_step(after).lineage, WEIGHTS, PATIENCE)
        )

    def fetch_record(self, donor):
        at = donor.progress
        return self.run(self.healer.fetch_record, FetchRecord(*_states([donor]), at.step, at.lineage, 0.0))

    def install_from(self, donor):
        assert self.fetch_record(donor) == donor.progress
        assert self.run(self.healer.install) == donor.progress

    def close(self):
        self.server.close()
        self._thread.shutdown()


def _states(ranks):
    return tuple(
        MemberState(replica=number, incarnation=str(number), address=rank.server.address, step=rank.progress.step)
        for number, rank in enumerate(ranks)
    )
