"""Carries out both sides of a heal, on one rank."""

from datetime import timedelta
from typing import Any

import torch

from titan_elastic.job.background import brief
from titan_elastic.job.process import Process
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.progress import Progress
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime.peers import Peers
from titan_elastic.runtime.staging import device_of
from titan_elastic.runtime.state import State
from titan_elastic.runtime.transport import StreamTransport


class Healer:
    def __init__(self, process: Process, state: State, peers: Peers, transport: StreamTransport) -> None:
        self._process = process
        self._state = state
        self._peers = peers
        self._transport = transport
        if process.settings.fault_tolerance.advertise_interface:
            # Where a host's interfaces share a subnet, the kernel would choose the same one for every rank.
            transport.source = process.server.host
        self._timeout = timedelta(seconds=process.settings.fault_tolerance.heal_timeout_seconds)
        self._fetched: dict[str, Any] = {}
        self._borrowed_from = torch.device("cpu")
        """The device whose memory a transfer has used since `_let_go`."""

    def serve(self) -> None:
        """Offers the state at a step boundary, where the parameters are sharded and nothing changes them."""
        state = {"tensors": self._state.tensors(), "record": self._state.record()}
        self._transport.send_checkpoint([], self._state.progress.step, state, self._timeout)
        self._process.injector.at("heal", lambda: self._state.progress.step)

    def stop(self) -> None:
        self._transport.disallow_checkpoint()
        self._let_go()

    def fetch(self, donor: MemberState) -> int | Failure:
        try:
            self._fetched = self._receive(donor)
        except (OSError, ValueError, KeyError, RuntimeError, MemoryError) as error:
            return Failure("peer", brief(error))
        return sum(tensor.nbytes for tensor in self._fetched["tensors"].values())

    def install(self) -> Progress:
        self._process.injector.at("heal", lambda: self._fetched["record"]["progress"]["step"])
        self._state.load(self._fetched["tensors"], self._fetched["record"])
        self._let_go()
        return self._state.progress

    def _let_go(self) -> None:
        """Frees what was received. NCCL connects next, and cannot use memory that stays in torch's cache."""
        device, self._fetched, self._borrowed_from = self._borrowed_from, {}, torch.device("cpu")
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()

    def _receive(self, donor: MemberState) -> dict[str, Any]:
        own = self._state.tensors()
        self._transport.largest_bytes = sum(tensor.nbytes for tensor in own.values())
        self._transport.device = self._borrowed_from = device_of(own.values())
        address = self._peers.counterpart(donor.address, self._peers.connect_timeout)
        received: dict[str, Any] = self._transport.recv_checkpoint(0, address, donor.step, self._timeout)
        if received["record"]["progress"]["lineage"] != donor.lineage:
            raise ValueError("the donor's state changed")
        theirs = received["tensors"]
        for name in own.keys() | theirs.keys():
            if name not in own or name not in theirs:
                raise ValueError(f"only one side has {name}")
            if (own[name].shape, own[name].dtype) != (theirs[name].shape, theirs[name].dtype):
                raise ValueError(f"{name} has another shape or type at the donor")
        return received
