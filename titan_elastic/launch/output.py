"""A standard stream that never blocks or raises, though it leads to a paused terminal, which the spool leaves alone."""

import contextlib
import io
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator

_MOST_WRITES = 10_000
_DRAIN_SECONDS = 5.0


class Output(io.TextIOBase):
    """Queues what is written, for a thread. When too much waits, the oldest is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._is_terminal = descriptor, os.isatty(descriptor)
        self._waiting: deque[str] = deque(maxlen=_MOST_WRITES)
        self._changed = threading.Condition()
        self._writing = False
        threading.Thread(target=self._write_on, name="output", daemon=True).start()

    def isatty(self) -> bool:
        return self._is_terminal

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        with self._changed:
            self._waiting.append(text)
            self._changed.notify_all()
        return len(text)

    def drain(self) -> None:
        """Waits for a limited time until all is written."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._writing), _DRAIN_SECONDS)

    def _write_on(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                self._writing, data = True, "".join(self._waiting).encode(errors="replace")
                self._waiting.clear()
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(self._descriptor, data) :]


@contextlib.contextmanager
def queued_output() -> Iterator[None]:
    """Makes this process's stdout and stderr such streams, for the time being."""
    streams = sys.stdout, sys.stderr
    output = Output(1)
    # Two that lead to one place share a queue, which keeps their lines in order.
    sys.stdout, sys.stderr = outputs = output, output if _same_file(1, 2) else Output(2)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
        for each in set(outputs):
            each.drain()


def _same_file(first: int, second: int) -> bool:
    with contextlib.suppress(OSError):
        return os.path.sameopenfile(first, second)
    return False
