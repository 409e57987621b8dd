"""An NCCL group between replicas, which a peer's death ends without ending this process."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.distributed_c10d import AllreduceOptions

from titan_elastic.config.resolve import connect_timeout
from titan_elastic.config.schema import FaultTolerance
from titan_elastic.job.background import brief, in_background
from titan_elastic.runtime import upstream
from titan_elastic.runtime.devices import Event, SideStream, take_device

_WATCH_SECONDS = 0.02
_POLL_SECONDS = 0.0005
_ABORT_SECONDS = 60.0
_ROOM_BYTES = 4 << 30
"""Free device memory that is ample for NCCL's buffers."""
_HARMLESS_ERRORS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # At TorchTitan's 3, the group's watchdog ends the process at an error,
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # after it has slept for four times this.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # It would hold the backward pass at every bucket.
}
"""torch reads these when it builds a group. The replica's own groups keep the values that they were built with."""


def prepare_process(settings: FaultTolerance) -> None:
    """Sets what torch reads once for the whole process. Call it before the replica's own groups are built."""
    if settings.enable and settings.process_group == "nccl":
        # How long a call may wait for a peer before it can be aborted. The default is half an hour.
        seconds = max(connect_timeout(settings), settings.process_group_timeout_ms / 1000)
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(math.ceil(seconds)))
        # An error raises a flag that all of torch's older kind of NCCL group share. Where the replica's own are of that
        # kind, the monitor of its first would see the flag, and end the process eight minutes later.
        os.environ["TORCH_NCCL_ENABLE_MONITORING"] = "0"


class _Variables:
    """Sets environment variables for as long as any thread needs them."""

    def __init__(self, values: dict[str, str]) -> None:
        self._values = values
        self._before: dict[str, str | None] = {}
        self._users = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = {name: os.environ.get(name) for name in self._values}
                os.environ.update(self._values)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                for name, value in () if self._users else self._before.items():
                    os.environ.pop(name, None) if value is None else os.environ.update({name: value})


_WHILE_BUILDING = _Variables(_HARMLESS_ERRORS)


class _Operation(NamedTuple):
    reached: Event
    ended: Event
    seconds: float


class NcclGroup:
    """NCCL's kernels wait for a peer for ever, and whatever synchronises the whole device waits with them.

    So a thread watches the group, also during the passes, and aborts it as soon as a peer is gone or late.

    The kernels run on the caller's stream. A group's own comes from torch's pool of 32, so after a few new groups it
    would be one that FSDP uses.
    """

    def __init__(self, device: torch.device, timeout: float, why_gone: Callable[[], str | None]) -> None:
        self._device = device
        self._group = upstream.new_nccl_group(timeout)
        self._why_gone = why_gone
        self._under_way: dict[_Operation, None] = {}
        """In their order. One that was waited for leaves: a query of its event would spoil a graph's capture."""
        self._ending = threading.Event()
        self._why_ended = "this replica gave the step up"
        self._ended_at = math.inf
        self._is_built = False
        self._lock = threading.Lock()
        self.closed = in_background(self._watch, "nccl")
        """Is done once the group has been aborted, and its kernels have ended."""

    def connect(self, stream: SideStream, store: str, key: int, position: int, size: int) -> None:
        with stream.current():
            module = torch.get_device_module(self._device)
            if module.mem_get_info(self._device)[0] < _ROOM_BYTES:
                module.empty_cache()  # NCCL cannot use what torch has cached, which is most after a backward pass.
            with _WHILE_BUILDING.held():
                upstream.connect_group(self._group, store, key, position, size)
            with self._lock:
                self._is_built = not self._ending.is_set()
            if not self._is_built:  # The watcher has gone.
                self._group.abort()
                return
            # NCCL connects its channels at first use, which must not be inside a backward pass.
            first = torch.zeros(1, device=self._device)
            self.begin("allreduce", [first], options=AllreduceOptions(), seconds=math.inf)()

    def begin(self, name: str, *arguments: Any, options: Any, seconds: float) -> Callable[[], object]:
        """Puts a collective into the current stream, and gives a call that blocks until it has ended.

        The collective has `seconds`, from when the stream reaches it.
        """
        self._check()
        reached, options.asyncOp = Event(self._device), False
        getattr(self._group, name)(*arguments, options)
        operation = _Operation(reached, Event(self._device), seconds)
        self._under_way[operation] = None

        def wait() -> None:
            take_device(self._device)
            while not operation.ended.has_passed() and not self._ending.is_set():
                time.sleep(_POLL_SECONDS)
            self._under_way.pop(operation, None)
            self._check()  # An abort lets the event pass too.

        return wait

    def abort(self) -> None:
        """Does not block: see `closed`."""
        self._ending.set()

    def check_closing(self) -> None:
        """Raises if the abort has failed or hangs. Its kernels may then never end, and only a new process helps."""
        if self.closed.done() and (error := self.closed.exception()):
            raise RuntimeError(f"NCCL could not abort the last group between replicas: {brief(error)}")
        if not self.closed.done() and time.monotonic() > self._ended_at + _ABORT_SECONDS:
            raise RuntimeError(f"NCCL did not abort the last group between replicas within {_ABORT_SECONDS:g} s")

    def _check(self) -> None:
        if self._ending.is_set():
            raise ConnectionError(self._why_ended)
        if upstream.was_aborted(self._group):
            raise TimeoutError("a call to NCCL outlasted fault_tolerance.process_group_timeout_ms")

    def _watch(self) -> None:
        try:
            take_device(self._device)
            self._why_ended = self._wait_for_trouble() or self._why_ended
        finally:
            with self._lock:
                self._ending.set()
            self._ended_at = time.monotonic()
            if self._is_built:
                self._group.abort()

    def _wait_for_trouble(self) -> str | None:
        running, since = None, 0.0
        while not self._ending.wait(_WATCH_SECONDS):
            if gone := self._why_gone():
                return gone
            first = next((each for each in list(self._under_way) if not each.ended.has_passed()), None)
            if first is None or not first.reached.has_passed():
                continue
            if first is not running:
                running, since = first, time.monotonic()
            if time.monotonic() > since + first.seconds:
                return "a member did not take part within fault_tolerance.process_group_timeout_ms"
        return None
