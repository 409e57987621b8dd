"""The training state: the one list that heals, checkpoints and digests read."""

import contextlib
import uuid
from typing import Any

import torch
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.config.errors import BadInput
from titan_elastic.job.process import Process
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.runtime.staging import copy_all
from titan_elastic.runtime.state import digest_of, xxh3_of
from titan_elastic.titan import upstream
from titan_elastic.titan.data.streams import Streams
from titan_elastic.titan.initialisers import Initialisers
from titan_elastic.titan.random_state import random_state, set_random_state
from titan_elastic.titan.schedule import Schedule

RANDOM = "random."
OPTIMIZER = "optimizer."
EMA = "ema."
OUTER = "outer."


def local(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: get_local_tensor(tensor).detach() for name, tensor in tensors.items()}


class TrainingState:
    """The state of one rank. It may begin *blank*, with zeros for weights, to be filled by a heal or a load.

    A blank state has a lineage that no other has, so it is the job's only if its own replica founds the job. Whatever
    trains, hashes, serves or saves it calls `require_weights` first, and so no one ever sees the zeros.
    """

    not_compared: tuple[str, ...] = (RANDOM,)
    """The tensors that digests leave out. With a fixed batch, members may make different numbers of passes."""

    def __init__(self, engine: Any, streams: Streams, metrics: Any, ranks: Ranks) -> None:
        self.streams = streams
        self.progress = Progress()
        self.engine = engine
        self._metrics = metrics
        self._ranks = ranks
        self._initialisers: Initialisers = engine.initialisers
        self._schedule = Schedule(engine)
        self._random: dict[str, torch.Tensor] = {}
        self.keep_random_state()
        first, second = local(self.live()), local(self.live())
        if copied := [name for name in first if first[name].data_ptr() != second[name].data_ptr()]:
            raise BadInput(f"This model's state_dict gives a copy of {copied[0]}, so a heal could not replace it")
        if ranks.size > 1:  # A file may arrive between the ranks' looks.
            streams.load_state_dict(ranks.broadcast(streams.state_dict()))
        self.prepare()
        if all(ranks.gather(self._initialisers.pending and self._initialisers.write_only_to(first.values()))):
            self.progress = Progress(lineage=fingerprint(ranks.broadcast(uuid.uuid4().hex)))
        else:
            self.start_lineage()

    def require_weights(self) -> None:
        """Gives a blank state the weights that it would have begun with. That is a collective of all ranks."""
        if self._initialisers.pending:
            self._initialisers.run()
            self.weights_initialised()

    def weights_initialised(self) -> None:
        """Renews, in place, whatever was copied while the model was blank."""
        for kind, state in random_state(self.engine.device).items():
            self._random[kind].copy_(state)
        self.restart_averages(quietly=True)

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
        return tensors | {RANDOM + kind: state for kind, state in self._random.items()}

    def tensors(self) -> dict[str, torch.Tensor]:
        return local(self.distributed())

    def own_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors().items() if name.startswith(self.not_compared)}

    def steady(self) -> dict[str, torch.Tensor]:
        """Gives `distributed`, with copies of the buffers, to which a forward pass may write."""
        self.require_weights()
        buffers = {get_local_tensor(each).data_ptr() for part in self.engine.model_parts for each in part.buffers()}
        tensors = self.distributed()
        return tensors | {name: t.clone() for name, t in tensors.items() if get_local_tensor(t).data_ptr() in buffers}

    def steady_tensors(self) -> dict[str, torch.Tensor]:
        return local(self.steady())

    def tensors_to_overwrite(self) -> dict[str, torch.Tensor]:
        self._initialisers.discard()
        return self.tensors()

    def record(self) -> dict[str, Any]:
        self.require_weights()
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
        """Completes a heal or a load, once every tensor has been replaced."""
        self._initialisers.discard()
        self.progress = Progress.model_validate(record["progress"])
        self.streams.load_state_dict(record["data"])
        self.set_step(self.progress.step)

    def advance_data(self, extras: list[Any]) -> None:
        self.streams.follow([extra["data"] for extra in extras], self._ranks)

    def fitted_data(self, stored: dict[str, Any], process: Process, progress: Progress) -> dict[str, Any]:
        """Gives a checkpoint's data positions as rank 0 carries them over to this launch. Needs every rank."""
        return self._ranks.decide(lambda: self.streams.fitted(stored, process, progress))

    def set_step(self, step: int) -> None:
        self.engine.load_state_dict({"step": step, "ntokens_seen": 0})
        upstream.follow_schedule(self.engine.optim.lr_schedulers, step)
        self.restart_metrics()

    def restart_metrics(self) -> None:
        upstream.restart_metrics_window(self._metrics)

    def retune(self, process: Process) -> None:
        training = process.settings.training
        self._schedule.change(process.settings.optimizer.lr, training.steps)
        if training.dataset_mix:
            self.streams.reweigh([source.weight for source in training.dataset_mix], self._ranks)

    def shared_model(self) -> contextlib.AbstractContextManager[None]:
        """Gives a context in which the model holds the weights that all members share."""
        return contextlib.nullcontext()

    def digest(self, tensors: dict[str, torch.Tensor] | None = None) -> str:
        """Hashes this rank's tensors. On a GPU it works on the thread's current stream."""
        self.require_weights()
        return digest_of(self._compared(self.distributed() if tensors is None else tensors), device=self.engine.device)

    def digest_of_version_1(self) -> str:
        """Hashes this rank's tensors on the host, as the releases did whose checkpoints name no digest version."""
        return xxh3_of(self._compared(self.distributed()))

    def _compared(self, tensors: dict[str, torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        return [(name, get_local_tensor(t)) for name, t in tensors.items() if not name.startswith(self.not_compared)]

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

    def restart_averages(self, *, quietly: bool = False) -> None:
        """Sets the averages to the weights. Unless `quietly`, TorchTitan warns that their history is lost."""
        if (ema := self.engine.optim.ema) is not None:
            with upstream.no_warning_from_averages() if quietly else contextlib.nullcontext():
                ema.load_state_dict({})

    def keep_random_state(self) -> None:
        """Keeps the random state after a commit, to go back to.

        A step that does not commit must not have drawn any numbers.
        """
        self._random = random_state(self.engine.device)

    def rewind_random_state(self) -> None:
        set_random_state(self._random, self.engine.device)
