"""Every private name of torchft that this plugin uses. tests/contract/test_torchft.py fails when one moves."""

import contextlib
import json
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft.manager
from torchft.checkpointing import CheckpointTransport
from torchft.process_group import ProcessGroup, ProcessGroupGloo, ProcessGroupNCCL, ReconfigureOptions

from titan_elastic.config.environment import join_address
from titan_elastic.runtime.devices import take_device

_RETRY_PAUSE_SECONDS = 0.1
# torchft's pause between attempts to reconnect grows until this has passed. Were it long, replicas would find a
# restarted lighthouse seconds apart, and the first would train alone.
_CONNECT_SECONDS = 1.0
GLOO_THREADS = 8
"""A small operation is mostly round trips, so that many travel side by side."""


class _StateHolder(ProcessGroup):  # type: ignore[misc,unused-ignore]
    """Holds the member state, and is given to the Manager as its process group.

    A group's handle is the one free text that a quorum gives to all.
    """

    def __init__(self) -> None:
        super().__init__(0, 1)
        self.state = ""

    def get_reconfigure_handle(self) -> str:
        return self.state


class _NoTransport(CheckpointTransport):  # type: ignore[misc,unused-ignore]
    """Keeps the Manager from starting its HTTP server. It never heals."""

    def metadata(self) -> str:
        return ""

    def send_checkpoint(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError

    def recv_checkpoint(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError


class _RecordingClient:
    """Wraps the Manager's client to record a quorum's result, which the Manager keeps to itself."""

    def __init__(self, client: Any, record: Callable[[Any], None]) -> None:
        self._client = client
        self._record = record

    def _quorum(self, **arguments: Any) -> Any:
        self._record(result := self._client._quorum(**arguments))
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)


@contextlib.contextmanager
def _server_bound_to(host: str) -> Iterator[None]:
    """Binds the Manager's server to `host`.

    The Manager would listen on every interface, and its server has a kill route with no authentication.
    """
    stock = torchft.manager.ManagerServer

    def server(*, bind: str, **arguments: Any) -> Any:
        return stock(bind=join_address(host, int(bind.rpartition(":")[2])), **arguments)

    torchft.manager.ManagerServer = server
    try:
        yield
    finally:
        torchft.manager.ManagerServer = stock


class StateManager(torchft.manager.Manager):  # type: ignore[misc,unused-ignore]
    """A Manager that sends heartbeats and swaps states. What follows from the states is up to its caller."""

    def __init__(
        self,
        *,
        replica: int,
        lighthouse: str,
        store: tuple[str, int],
        timeout: float,
        quorum_timeout: float,
        heartbeat_interval: float,
        device: torch.device,
    ) -> None:
        self._holder, self._device = _StateHolder(), device
        take_device(device)  # The Manager uses its caller's, here and at each quorum.
        # Only this process ever calls its Manager's server.
        with _server_bound_to("127.0.0.1"):
            super().__init__(
                pg=self._holder,
                load_state_dict=None,
                state_dict=None,
                min_replica_size=1,
                use_async_quorum=False,
                init_sync=False,
                rank=0,
                world_size=1,
                replica_id=f"replica_{replica}",
                lighthouse_addr=f"http://{lighthouse}",
                hostname="127.0.0.1",
                store_addr=store[0],
                store_port=store[1],
                checkpoint_transport=_NoTransport(),
                timeout=timedelta(seconds=timeout),
                connect_timeout=timedelta(seconds=_CONNECT_SECONDS),
                quorum_timeout=timedelta(seconds=quorum_timeout),
                heartbeat_interval=timedelta(seconds=heartbeat_interval),
                # The pause between retries is the timeout divided by their number.
                quorum_retries=int(quorum_timeout / _RETRY_PAUSE_SECONDS),
            )
        self._client = _RecordingClient(self._client, self._record)  # type: ignore[has-type,unused-ignore]

    def swap(self, state: str) -> tuple[int, list[str]]:
        """Blocks for a quorum, and gives its id and everyone's states."""
        take_device(self._device)
        self._holder.state = state
        self._quorum_future = None  # A failed one would be raised again for ever.
        self.start_quorum(allow_heal=False)
        return int(self._result.quorum_id), list(self._result.reconfigure_handles)

    def _record(self, result: Any) -> None:
        """Has the Manager take no quorum for new. It would wait for the whole device, and connect all who are in it.

        Not everyone in a quorum is a member, so the members connect by themselves.
        """
        self._result, self._quorum_id = result, result.quorum_id


class _Gloo(ProcessGroupGloo):  # type: ignore[misc,unused-ignore]
    """A gloo group that listens at `host`. torchft's would listen at whatever the hostname resolves to."""

    host = ""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=self.host)]
        options._timeout = self._timeout
        options._threads = GLOO_THREADS
        kind = dist.ProcessGroup.BackendType.GLOO
        group = dist.ProcessGroup(store, rank, world_size)
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, gloo(store, rank, world_size, options))
        return group


class _Nccl(ProcessGroupNCCL):  # type: ignore[misc,unused-ignore]
    """An NCCL group that leaves the deadlines of its operations to the caller.

    torchft's would count each from the call, and so end a long reduction that makes progress.
    """

    def _wrap_work(self, work: Any, opts: object) -> Any:
        return work


def new_gloo_group(host: str, timeout: float) -> ProcessGroup:
    group = _Gloo(timedelta(seconds=timeout))
    group.host = host
    return group


def new_nccl_group(timeout: float) -> ProcessGroup:
    """Gives a group that aborts itself if a call blocks for `timeout` seconds."""
    return _Nccl(timedelta(seconds=timeout))


def was_aborted(nccl_group: Any) -> bool:
    """Says what the group's `errored` says, without the device synchronisation which that makes."""
    return nccl_group._errored is not None


def connect_group(group: ProcessGroup, store: str, key: int, position: int, size: int) -> None:
    """Connects a process group. Blocks until all `size` members have called it with the same `store` and `key`."""
    options = ReconfigureOptions()
    options.uuid = key
    ids = [group._handle_id() if member == position else "" for member in range(size)]
    options.handles = [json.dumps({"id": name, "store": store, "global_rank": None}) for name in ids]
    group.reconfigure(options).wait()
