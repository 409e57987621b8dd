"""Puts off the initialisation of weights that a heal or a checkpoint is likely to replace."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torchtitan.components.optim import Adam, AdamW, DistMuon
from torchtitan.distributed.utils import get_local_tensor

from titan_elastic.job.process import Process
from titan_elastic.titan import upstream, warm_up
from titan_elastic.titan.random_state import random_state, set_random_state

_BLIND_TO_WEIGHTS = (Adam.Config, AdamW.Config, DistMuon.Config)
"""The optimizers whose first state is known not to depend on the weights."""


def may_be_put_off(config: Any, process: Process) -> bool:
    """Says whether the job seems to have trained, and this trainer can be built on zeros. Only rank 0 knows.

    A wrong guess costs time and nothing else. Under expert parallelism, zeros would send every token to one rank.
    """
    return (
        warm_up.is_worthwhile(process)
        and config.parallelism.expert_parallel_degree == 1
        and all(type(optimizer) in _BLIND_TO_WEIGHTS for optimizer in config.optim.optimizer.optimizers)
        and any(entry.step for entry in (process.roster.others() if process.roster else ()))
    )


class Initialisers:
    """Holds the calls that would have initialised the parameters, which are zero until then.

    Buffers are always initialised, since some are in no heal and no checkpoint.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._pending: list[tuple[torch.Tensor, Callable[[], None]]] = []
        self._random: dict[str, torch.Tensor] = {}
        self._given_up = False

    @property
    def pending(self) -> bool:
        return bool(self._pending)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Puts off the initialisers of the models that the block builds, where `run` could give the same bits."""
        with upstream.around_model_init(self._init_model):
            yield

    def write_only_to(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Says whether each parameter that waits lies in the memory of one of these plain tensors."""
        places = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        shards = (get_local_tensor(parameter) for parameter, _ in self._pending)
        return all(shard.untyped_storage().data_ptr() in places for shard in shards if shard.numel())

    def run(self) -> None:
        """Initialises the parameters in place, and leaves the random state as that would have. Needs every rank."""
        if self._pending:
            set_random_state(self._random, self._engine.device)
        with self._engine.parallelism_context.activate_spmd(), torch.no_grad():
            for _, initialise in self._pending:
                initialise()
        self.discard()

    def discard(self) -> None:
        self._pending = []

    def _init_model(self, model: torch.nn.Module, initialise: Callable[[], None]) -> None:
        device, earlier = self._engine.device, len(self._pending)
        if not self._given_up and upstream.initialises_each_parameter_alone(model):
            self._random = random_state(device)
            with upstream.around_parameter_init(self._put_off):
                initialise()
            if all(torch.equal(now, self._random[name]) for name, now in random_state(device).items()):
                return
            # A buffer drew numbers, and should have drawn those that follow the parameters'.
            del self._pending[earlier:]
            set_random_state(self._random, device)
        self._given_up = True
        self.run()
        initialise()

    def _put_off(self, parameter: torch.Tensor, initialise: Callable[[], None]) -> None:
        get_local_tensor(parameter).zero_()
        self._pending.append((parameter, initialise))
