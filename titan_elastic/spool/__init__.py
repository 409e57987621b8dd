"""Hands writes to a writer process, so that the caller never waits for a file system or sees its errors.

The writer starts with the first call, and serves this process and its forks. What it was handed survives their
SIGKILL. It keeps what it cannot write, and tries again. Only `flush` and `hand_over` wait, and nothing raises.
"""

import atexit
import contextlib
import os
import select
import socket
import stat
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from titan_elastic.spool.channel import Channel

EXIT_SECONDS = 5.0
"""How long a process's exit waits for its writes. The writer goes on trying after that."""

_channel = Channel()


def append(path: Path, data: bytes | str) -> None:
    """Appends to a file, once and in order. In a long outage the oldest pieces are dropped, each as a whole."""
    _channel.send(("append", os.path.abspath(path), _encoded(data)))


def append_history(
    run_dir: Path, path: Path, line: bytes, number: int, first: int, *, last: bool, incomplete: bool = False
) -> Callable[[bytes], None]:
    """Appends a line of history. A later change to a file in `run_dir` is made only once this line is written.

    `number` counts the lines of this history, and `first` is the number with which the file began. After its `last`
    line, the file is compressed. An `incomplete` line waits until the call that is given back has been made, with a few
    bytes that go before its closing brace, or until this process has died.
    """
    ends: list[int] = []
    with contextlib.suppress(OSError):
        ends += os.pipe() if incomplete else ()
    _channel.send(("history", os.path.abspath(path), line, os.path.abspath(run_dir), number, first, last), ends[:1])

    def complete(rest: bytes) -> None:
        for end in ends[1:]:
            with contextlib.suppress(OSError), open(end, "wb") as pipe:
                pipe.write(rest)

    return complete


def replace(path: Path, text: bytes | str, mode: int = 0o666) -> None:
    """Replaces a file atomically. It supersedes a change to the same file that still waits."""
    _channel.send(("replace", os.path.abspath(path), _encoded(text), mode))


def update(path: Path, text: str) -> None:
    """Replaces a file whose first line has a fixed width. That line is overwritten in place, on a full disk too."""
    _channel.send(("update", os.path.abspath(path), _encoded(text), 0o666))


def remove(path: Path) -> None:
    _channel.send(("remove", os.path.abspath(path), b"", 0))


def flush(seconds: float) -> bool:
    """Waits until all that was handed over or printed so far is written. Gives False if that takes over `seconds`."""
    _flush_streams()
    if not _channel.is_open:
        return True
    with contextlib.suppress(OSError):
        ours, theirs = socket.socketpair()
        with ours:
            _channel.send(("flush",), [theirs.detach()])
            poll = select.poll()
            poll.register(ours, select.POLLIN)
            return bool(poll.poll(max(seconds, 0.0) * 1000) and ours.recv(1))
    return False


def hand_over(seconds: float) -> None:
    """Waits until the writer has all that this process gave or printed. A fork calls it before `os._exit`."""
    _flush_streams()
    deadline = time.monotonic() + seconds
    while _channel.has_backlog and time.monotonic() < deadline:
        time.sleep(0.005)


def route_output() -> None:
    """Sends this process's stdout and stderr through the writer, and so those of its children and of native code.

    A terminal stays as it is. The writer starts all the same, so that `flush` covers the writes of later forks.
    """
    if _channel.routes_output:
        return
    _channel.routes_output = True
    _channel.open()
    targets: dict[tuple[int, int], list[int]] = {}
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if not stat.S_ISCHR((found := os.fstat(descriptor)).st_mode):
                targets.setdefault((found.st_dev, found.st_ino), []).append(descriptor)
    for descriptors in targets.values():  # Two that lead to one file share a pipe, which keeps their lines in order.
        with contextlib.suppress(OSError):
            pipe = _channel.route(descriptors[0])
            for descriptor in descriptors:
                with contextlib.suppress(OSError):
                    os.dup2(pipe, descriptor)
            os.close(pipe)


@contextlib.contextmanager
def output_to(path: Path) -> Iterator[int]:
    """Gives a descriptor for a child's `stdout`. The writer appends what comes through it to `path`.

    Start the child inside the block. Its output is copied for as long as it runs.
    """
    try:
        pipe = _channel.route(os.path.abspath(path))
    except OSError:
        yield subprocess.DEVNULL
        return
    try:
        yield pipe
    finally:
        os.close(pipe)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr) if _channel.routes_output else ():
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            stream.flush()


def _encoded(data: bytes | str) -> bytes:
    return data.encode(errors="backslashreplace") if isinstance(data, str) else data


atexit.register(flush, EXIT_SECONDS)
