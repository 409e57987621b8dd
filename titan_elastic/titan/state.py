"""The training state: the one list that heals, checkpoints and digests read."""

import contextlib
from typing import Any

import torch
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.config.errors import BadInput
from titan_elastic.job.process import Process
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.staging import copy_all
from titan_elastic.runtime.state import all_finite, digest_of, xxh3_of
from titan_elastic.titan import upstream
from titan_elastic.titan.data.streams import Streams

RANDOM = "random."
OPTIMIZER = "optimizer."
EMA = "ema."
OUTER = "outer."


def local(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: get_local_tensor(tensor).detach() for name, tensor in tensors.items()}


class TrainingState:
    not_compared: tuple[str, ...] = (RANDOM,)
    """The tensors that digests leave out. With a fixed batch, members may make different numbers of passes."""

    def __init__(self, engine: Any, streams: Streams, metrics: Any, ranks: Ranks) -> None:
        self.streams = streams
        self.progress = Progress()
        self.engine = engine
        self._metrics = metrics
        self._ranks = ranks
        self._random: dict[str, torch.Tensor] = {}
        self.keep_random_state()
        first, second = local(self.live()), local(self.live())
        if copied := [name for name in first if first[name].data_ptr() != second[name].data_ptr()]:
            raise BadInput(f"This model's state_dict gives a copy of {copied[0]}, so a heal could not replace it")
        if ranks.size > 1:  # A file may arrive between the ranks' looks.
            streams.load_state_dict(ranks.broadcast(streams.state_dict()))
        self.prepare()
        self.start_lineage()

    def prepare(self) -> None:
        """Builds whatever a subclass holds apart from the model."""

    def weights(self) -> dict[str, torch.Tensor]:
        return self.live_weights()

    def live_weights(self) -> dict[str, torch.Tensor]:
        """Gives the model's weights, under the names that TorchTitan's own checkpoints use."""
        return {name: tensor for part in self.engine.model_parts for name, tensor in part.state_dict().items()}

    def distributed(self) -> dict[str, torch.Tensor]:
        """Gives every tensor, not copied, and as a DTensor where it is sharded."""
        return self.live()

    def live(self) -> dict[str, torch.Tensor]:
        tensors = self.live_weights()
        for prefix, container in ((OPTIMIZER, self.engine.optim.optimizers), (EMA, self.engine.optim.ema)):
            flat = container.state_dict() if container is not None else {}
            # The optimizer's other entries are its settings, which come from the config.
            tensors |= {prefix + name: value for name, value in flat.items() if name.startswith("state.")}
        return tensors | self._random

    def tensors(self) -> dict[str, torch.Tensor]:
        return local(self.distributed())

    def record(self) -> dict[str, Any]:
        return {
            "progress": self.progress.model_dump(),
            "schedule": self.schedule_step,
            "data": self.streams.state_dict(),
        }

    def load(self, tensors: dict[str, torch.Tensor], record: dict[str, Any]) -> None:
        own = self.tensors()
        copy_all(list(own.values()), [tensors[name] for name in own])
        self.load_record(record)

    def load_record(self, record: dict[str, Any]) -> None:
        self.progress = Progress.model_validate(record["progress"])
        self.streams.load_state_dict(record["data"])
        self.set_step(self.progress.step)

    def fitted_data(self, stored: dict[str, Any], process: Process, *, step: int, lineage: str) -> dict[str, Any]:
        """Gives a checkpoint's data positions as rank 0 carries them over to this launch. Needs every rank."""
        return self._ranks.decide(lambda: self.streams.fitted(stored, process, step=step, lineage=lineage))

    def set_step(self, step: int) -> None:
        self.engine.load_state_dict({"step": step, "ntokens_seen": 0})
        upstream.follow_schedule(self.engine.optim.lr_schedulers, step)
        upstream.restart_metrics_window(self._metrics)

    def shared_model(self) -> contextlib.AbstractContextManager[None]:
        """Gives a context in which the model holds the weights that all members share."""
        return contextlib.nullcontext()

    def digest(self, tensors: dict[str, torch.Tensor] | None = None) -> str:
        """Hashes this rank's tensors. On a GPU it uses the training stream, so only the training thread may call it."""
        return digest_of(self._compared(self.distributed() if tensors is None else tensors), device=self.engine.device)

    def digest_of_version_1(self) -> str:
        """Hashes this rank's tensors on the host, as the releases did whose checkpoints name no digest version."""
        return xxh3_of(self._compared(self.distributed()))

    def _compared(self, tensors: dict[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        return [(name, get_local_tensor(t)) for name, t in tensors.items() if not name.startswith(self.not_compared)]

    def is_finite(self) -> bool:
        return all_finite(self.tensors().values(), device=self.engine.device)

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.engine.optim.parameters if parameter.requires_grad]

    @property
    def schedule_step(self) -> int:
        return int(self.engine.optim.lr_schedulers.state_dict()["last_epoch"])

    def start_lineage(self) -> None:
        """Begins a lineage from the state's digest and the data.

        Replicas that start from the same bits and the same files get the same lineage, and so need no heal.
        """
        lineage = fingerprint(self._ranks.gather(self.digest()), self.streams.signature())
        self.progress = Progress(era=self.progress.era, lineage=lineage)

    def start_from_model(self) -> None:
        """Starts the averages and the lineage anew, after weights were loaded into the model itself."""
        self.restart_averages()
        self.start_lineage()

    def restart_averages(self) -> None:
        if self.engine.optim.ema is not None:
            self.engine.optim.ema.load_state_dict({})

    def keep_random_state(self) -> None:
        """Keeps the random state after a commit, to go back to.

        A step that does not commit must not have drawn any numbers.
        """
        device = self.engine.device
        self._random = {RANDOM + "cpu": torch.get_rng_state()}
        if device.type != "cpu":
            self._random[RANDOM + device.type] = torch.get_device_module(device).get_rng_state(device)

    def rewind_random_state(self) -> None:
        device = self.engine.device
        torch.set_rng_state(self._random[RANDOM + "cpu"])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(self._random[RANDOM + device.type], device)
