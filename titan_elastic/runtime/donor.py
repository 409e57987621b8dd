"""Carries out the donor's side of a heal, on one rank."""

import logging
from collections import deque

import torch

from titan_elastic.job.background import brief
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import Serve
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.serving import KEPT_UPDATES
from titan_elastic.runtime.host_memory import copy_and_wait, host_tensors
from titan_elastic.runtime.offers import Offers
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.staging import device_of
from titan_elastic.runtime.state import Replayer, State, local_part

logger = logging.getLogger(__name__)
STATE, UPDATE = "state", "update"


def examined(state: str) -> str:
    """Names the offer of a lineage and detour that comes with its digest."""
    return f"examined {state}"


class Donor:
    def __init__(self, process: Process, state: State, peers: Peers, replayer: Replayer | None) -> None:
        self._process = process
        self._state = state
        self._replayer = replayer
        self._states = Offers(process.server, STATE, peers.timeout, peers.would_be_slowed_by)
        self._updates = Offers(process.server, UPDATE, peers.timeout, peers.would_be_slowed_by)
        self._copies: deque[dict[str, torch.Tensor]] = deque()
        """The host memory of the updates on offer."""

    @property
    def requests(self) -> int:
        return self._states.requests + self._updates.requests

    @property
    def is_sending(self) -> bool:
        return self._states.is_sending or self._updates.is_sending

    def serve(self, order: Serve) -> None:
        """Offers the state at a step boundary. The shards then stay as they are through the next passes."""
        progress = self._state.progress
        if order.parent is not None:
            try:
                self._forward(order.parent)
            except (MemoryError, RuntimeError) as error:  # The follower then gets a pause.
                logger.warning("The step's gradients cannot be kept for a replica that heals: %s", brief(error))
                self.stop_forwarding()
        record, tensors = self._state.record(), self._state.tensors()
        keys = (progress.lineage, *([examined(progress.lineage + progress.detour)] if order.digest else []))
        note = {"record": record, "digest": order.digest, "names": fingerprint(sorted(tensors))}
        self._states.offer(progress.step, keys, tensors, note)
        self._process.injector.at("heal", lambda: progress.step)

    def stop_serving(self) -> None:
        self._states.withdraw()

    def stop_forwarding(self) -> None:
        self._updates.withdraw()
        self._copies.clear()

    def _forward(self, parent: str) -> None:
        """Offers a copy of the gradients that the optimizer has just used. They are clipped already."""
        assert self._replayer
        parameters, progress = self._replayer.parameters(), self._state.progress
        gradients = {name: local_part(each.grad) for name, each in parameters.items() if each.grad is not None}
        device = device_of(gradients.values())
        self._updates.withdraw(keep=KEPT_UPDATES - 1)
        copies = self._copies.popleft() if len(self._copies) == KEPT_UPDATES else {}
        if copies.keys() != gradients.keys():
            copies = host_tensors({name: (each.shape, each.dtype) for name, each in gradients.items()}, device)
        copy_and_wait(((copies[name], gradient) for name, gradient in gradients.items()), device)
        self._copies.append(copies)
        note = {"progress": progress.model_dump(), "step": self._replayer.note(), "names": list(gradients)}
        self._updates.offer(progress.step, (parent,), copies, note)
