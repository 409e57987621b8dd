"""Carries out the donor's side of a heal, on one rank."""

import logging
from collections import deque
from typing import Any

import torch

from titan_elastic.job.background import brief
from titan_elastic.job.process import Process
from titan_elastic.protocol.effects import Forward
from titan_elastic.protocol.progress import fingerprint
from titan_elastic.protocol.serving import KEPT_UPDATES
from titan_elastic.runtime.host_memory import copy_and_wait, host_tensors
from titan_elastic.runtime.offers import Offers
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.staging import device_of
from titan_elastic.runtime.state import Replayer, State

logger = logging.getLogger(__name__)
STATE, UPDATE = "state", "update"


def of_record(state: str) -> str:
    """Names an offer by its lineage and detour. The tensors depend on the first alone, and the record on both."""
    return f"record {state}"


def of_commit(lineage: str) -> str:
    """Names the update after that state, once the donor has applied it and recorded that."""
    return f"commit {lineage}"


class Donor:
    def __init__(self, process: Process, state: State, peers: Peers, replayer: Replayer | None) -> None:
        self._process = process
        self._state = state
        self._replayer = replayer
        self._states = Offers(process.server, STATE, peers.timeout, peers.would_be_slowed_by)
        self._updates = Offers(process.server, UPDATE, peers.timeout, peers.would_be_slowed_by)
        self._copies: deque[dict[str, torch.Tensor]] = deque()
        """The host memory of the updates on offer."""
        self._record: dict[str, Any] = {}
        """Of the state that it last offered."""

    @property
    def requests(self) -> int:
        return self._states.requests + self._updates.requests

    @property
    def sending(self) -> int | None:
        """Gives the earliest step of which anything is being sent."""
        return min(self._states.steps_being_sent() + self._updates.steps_being_sent(), default=None)

    def serve(self) -> None:
        """Offers the state at a step boundary. The shards then stay as they are through the next passes."""
        progress, self._record, tensors = self._state.progress, self._state.record(), self._state.tensors()
        note = {"record": self._record, "names": fingerprint(sorted(tensors))}
        self._states.offer(
            progress.step, (progress.lineage, of_record(progress.lineage + progress.detour)), tensors, note
        )
        self._process.injector.at("heal", lambda: progress.step)

    def forward(self, order: Forward, extras: list[Any]) -> None:
        """Offers a copy of the update that the optimizer is about to apply. `extras` are those of the members."""
        assert self._replayer
        before = self._state.progress
        tensors, note = self._replayer.update(before.step, alone=order.alone)
        self._updates.withdraw(keep=KEPT_UPDATES - 1)
        try:
            copies = self._copy(tensors)
        except (MemoryError, RuntimeError) as error:  # The follower then gets a pause.
            logger.warning("The step's gradients cannot be kept for a replica that heals: %s", brief(error))
            self.stop_forwarding()
            return
        note = {"progress": order.progress.model_dump(), "update": note}
        note |= {"digest": order.digest, "record": self._record, "extras": extras}
        self._updates.offer(order.progress.step, (before.lineage,), copies, note)

    def committed(self, parent: str) -> None:
        self._updates.add_key(parent, of_commit(parent))

    def stop_serving(self) -> None:
        self._states.withdraw()

    def stop_forwarding(self) -> None:
        self._updates.withdraw()
        self._copies.clear()

    def _copy(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        device = device_of(tensors.values())
        copies = self._copies.popleft() if len(self._copies) == KEPT_UPDATES else {}
        layouts = {name: (each.shape, each.dtype) for name, each in tensors.items()}
        if {name: (each.shape, each.dtype) for name, each in copies.items()} != layouts:
            copies = host_tensors(layouts, device)
        copy_and_wait(((copies[name], tensor) for name, tensor in tensors.items()), device)
        self._copies.append(copies)
        return copies
