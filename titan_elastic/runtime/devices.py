"""Streams, events and pinned memory. On the CPU, where all work is done when its call returns, they do nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def host_buffer(elements: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocates host memory that `device` can copy to and from while it computes.

    torch rounds the size of pinned memory up to a power of two.
    """
    return torch.empty(elements, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")


def take_device(device: torch.device) -> None:
    """Makes `device` this thread's own. A thread that does not would open a context on the first GPU."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


class Event:
    """Marks the work that this thread's current stream has been given so far. Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._event: Any = None
        if device.type != "cpu":
            module = torch.get_device_module(device)
            self._event = module.Event(blocking=True)  # A thread that waits for it sleeps, and does not spin.
            self._event.record(module.current_stream(device))

    def has_passed(self) -> bool:
        return self._event is None or bool(self._event.query())

    def synchronize(self) -> None:
        """Blocks this thread until the marked work is done."""
        if self._event is not None:
            self._event.synchronize()

    def wait(self) -> None:
        """Has this thread's current stream wait for the marked work. The thread goes on at once."""
        if self._event is not None:
            torch.get_device_module(self._device).current_stream(self._device).wait_event(self._event)


class SideStream:
    """A stream beside the one that trains."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: Any = None if device.type == "cpu" else torch.get_device_module(device).Stream(device)

    def follow(self) -> None:
        """Has this stream wait for what the thread's current stream has been given so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.get_device_module(self.device).current_stream(self.device))

    def join(self) -> None:
        """Has the thread's current stream wait for what this one has been given so far. The thread goes on at once."""
        with self.current():
            done = Event(self.device)
        done.wait()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this the thread's current stream, and its device the thread's own."""
        if self._stream is None:
            yield
            return
        take_device(self.device)
        with torch.get_device_module(self.device).stream(self._stream):
            yield
