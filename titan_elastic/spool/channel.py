"""The caller's end of the spool: it sends messages without waiting, and keeps a writer process running."""

import collections
import contextlib
import fcntl
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from titan_elastic.spool.memory_files import new_descriptor

Message = tuple[Any, ...]
"""A kind, and then its arguments."""

LONGEST_PACKET = 1 << 15
"""A longer message travels in shared memory."""
IN_SHARED_MEMORY = b"?"
WRITER = "titan_elastic.spool.writer"

_BUFFER_BYTES = 1 << 20
_BACKLOG_BYTES = 16 << 20
_CHECK_SECONDS = 0.5


class _Packet(NamedTuple):
    kind: str
    data: bytes
    descriptors: Sequence[int]


class _Route(NamedTuple):
    pipe: int
    path: str
    holder: socket.socket | None
    """A socket in which the target's descriptor lies unread. Closing a descriptor of one's own waits for storage."""


class Channel:
    """A socket that this process and its forks share, so that the writer gets all their messages in one order.

    This process holds the writer's end too, so that what a dead writer had not read is there for the next.
    """

    def __init__(self) -> None:
        self.routes_output = False
        self._ends: tuple[socket.socket, socket.socket] | None = None
        self._routes: list[_Route] = []
        self._forget_backlog()
        os.register_at_fork(after_in_child=self._forget_backlog)

    @property
    def is_open(self) -> bool:
        return self._ends is not None

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    def open(self) -> None:
        """Starts the writer if there is none yet. Only the forks that come after that share it."""
        with self._lock, contextlib.suppress(OSError, RuntimeError):
            self._open()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Sends a message now, or else as soon as the writer reads again. It closes `descriptors`."""
        packet = _Packet(message[0], marshal.dumps(message), descriptors)
        with self._lock, contextlib.suppress(OSError, RuntimeError):  # Out of descriptors or threads.
            self._open()
            if self._backlog or not self._try_to_send(packet):
                self._hold_back(packet)

    def route(self, target: int | str) -> int:
        """Gives a pipe that the writer copies to `target`, a descriptor or a path. Raises OSError."""
        holder = None
        if isinstance(target, int):
            sender, holder = socket.socketpair()
            with sender:
                socket.send_fds(sender, [b"."], [target])
        read_end, write_end = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES // 4)
        with self._lock:
            self._open()
            self._routes.append(_Route(read_end, target if isinstance(target, str) else "", holder))
            self._announce(self._routes[-1])
        return write_end

    def _announce(self, route: _Route) -> None:
        descriptors = [route.pipe, *([route.holder.fileno()] if route.holder else [])]
        self.send(("route", route.path), [os.dup(each) for each in descriptors])

    def _forget_backlog(self) -> None:
        self._lock = threading.RLock()
        self._backlog: collections.deque[_Packet] = collections.deque()
        self._backlog_bytes = 0
        self._draining = False

    def _try_to_send(self, packet: _Packet) -> bool:
        assert self._ends
        try:
            if len(packet.data) <= LONGEST_PACKET:
                socket.send_fds(self._ends[0], [packet.data], packet.descriptors)
            else:
                with open(new_descriptor("message"), "wb") as memory:
                    memory.write(packet.data)
                    memory.flush()
                    socket.send_fds(self._ends[0], [IN_SHARED_MEMORY], [*packet.descriptors, memory.fileno()])
        except OSError:
            return False
        _close(packet)
        return True

    def _hold_back(self, packet: _Packet) -> None:
        if packet.kind == "append" and self._backlog_bytes > _BACKLOG_BYTES / 2:
            return
        self._backlog.append(packet)
        self._backlog_bytes += len(packet.data)
        while self._backlog_bytes > _BACKLOG_BYTES:
            oldest = next((p for p in self._backlog if p.kind in ("append", "history", "update")), self._backlog[0])
            self._backlog.remove(oldest)
            self._backlog_bytes -= len(oldest.data)
            _close(oldest)
        if not self._draining:
            threading.Thread(target=self._drain, name="spool-backlog", daemon=True).start()
            self._draining = True

    def _drain(self) -> None:
        while True:
            with self._lock:
                while self._backlog and self._try_to_send(self._backlog[0]):
                    self._backlog_bytes -= len(self._backlog.popleft().data)
                if not self._backlog:
                    self._draining = False
                    return
            time.sleep(0.005)

    def _open(self) -> None:
        if self._ends:
            return
        self._ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._ends[0].setblocking(False)
        # The first is started here, so that a SIGKILL right after this call finds it running.
        threading.Thread(target=self._keep_writer, args=self._start_writer(), name="spool", daemon=True).start()

    def _start_writer(self) -> tuple[subprocess.Popen[bytes] | None, socket.socket]:
        """Gives the process that forks the writer, and a socket on which the writer tells its id and its warnings."""
        assert self._ends
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptors = [self._ends[1].fileno(), theirs.fileno()]
        root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        program = f"import sys; sys.path.append({root!r}); import {WRITER} as writer; writer.main()"
        command = [sys.executable, "-I", "-S", "-c", program, *map(str, descriptors), str(os.getpid())]
        # It inherits the mask, and so is deaf from its first instruction to a signal that is meant for the job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with theirs, contextlib.suppress(OSError):
                nowhere = subprocess.DEVNULL
                return subprocess.Popen(
                    command,
                    stdin=nowhere,
                    stdout=nowhere,
                    stderr=nowhere,
                    cwd="/",
                    pass_fds=descriptors,
                    start_new_session=True,
                ), ours
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return None, ours

    def _keep_writer(self, starter: subprocess.Popen[bytes] | None, reports: socket.socket) -> None:
        while True:
            began = time.monotonic()
            with reports, contextlib.suppress(OSError, ValueError):
                if starter:
                    starter.wait()
                self._watch(int(reports.recv(32)), reports)
            time.sleep(max(began + _CHECK_SECONDS - time.monotonic(), 0.0))
            with contextlib.suppress(OSError):
                starter, reports = self._start_writer()
                with self._lock:
                    for route in self._routes:
                        self._announce(route)

    def _watch(self, writer: int, reports: socket.socket) -> None:
        """Passes on the writer's warnings and undoes any SIGSTOP, until it ends."""
        poll = select.poll()
        poll.register(reports, select.POLLIN)
        while True:
            if not poll.poll(_CHECK_SECONDS * 1000):
                with contextlib.suppress(OSError):
                    os.kill(writer, signal.SIGCONT)
                self._close_ended_routes()
            elif warning := reports.recv(LONGEST_PACKET):
                with contextlib.suppress(OSError):
                    os.write(2, warning)
            else:
                return

    def _close_ended_routes(self) -> None:
        poll = select.poll()
        with self._lock:
            for route in self._routes:
                poll.register(route.pipe, select.POLLIN)
            ended = {pipe for pipe, state in poll.poll(0) if state == select.POLLHUP}
            self._routes = [route for route in self._routes if route.pipe not in ended]
        for pipe in ended:
            os.close(pipe)


def _close(packet: _Packet) -> None:
    for descriptor in packet.descriptors:
        os.close(descriptor)
