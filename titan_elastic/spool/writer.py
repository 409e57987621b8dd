"""The writer process. Its main thread only reads messages and pipes, so it keeps up whatever storage does."""

import contextlib
import marshal
import math
import os
import queue
import select
import socket
import sys
import threading
import time
from typing import NoReturn

from titan_elastic.spool import console, outages
from titan_elastic.spool.channel import IN_SHARED_MEMORY, LONGEST_PACKET, Message
from titan_elastic.spool.destinations import Change, Destination, Folder, History, Log, Output, Piece, Shared
from titan_elastic.spool.unwritten import UnwrittenFlag

MEMORY_BYTES = 64 << 20
"""The most that waits to be appended. Past it the oldest is dropped: of the logs first, and then of the history."""
LINGER_SECONDS = 300.0
"""How long the writer goes on trying once its callers are gone."""
_PIPE_BYTES = 1 << 20


class Writer:
    def __init__(self, messages: socket.socket, reports: socket.socket) -> None:
        self._messages = messages
        self._reports = reports
        self._shared = Shared(threading.Condition(), self._on_progress, self._warn)
        self._unwritten = UnwrittenFlag()
        self._ticket = 0
        self._logs: dict[str, Log] = {}
        self._histories: dict[str, History] = {}
        self._folders: dict[str, Folder] = {}
        self._pipes: dict[int, tuple[Log, str]] = {}
        self._rests: dict[int, queue.SimpleQueue[bytes]] = {}
        """By its pipe, where the rest of an incomplete line is awaited."""
        self._flushes: list[tuple[int, socket.socket]] = []
        self._poll = select.poll()

    def run(self) -> None:
        self._poll.register(self._messages, select.POLLIN)
        has_callers = True
        while has_callers or self._pipes or self._rests:
            for descriptor, _ in self._poll.poll():
                if descriptor in self._pipes:
                    self._copy(descriptor)
                elif descriptor in self._rests:
                    self._complete(descriptor)
                elif descriptor == self._messages.fileno() and not (has_callers := self._receive()):
                    self._poll.unregister(self._messages)
        deadline = time.monotonic() + LINGER_SECONDS
        with self._shared.changed:
            self._shared.changed.wait_for(lambda: self._oldest() == math.inf, LINGER_SECONDS)
        for thread in (thread for history in self._histories.values() for thread in history.compressions):
            thread.join(max(deadline - time.monotonic(), 0.0))

    def _receive(self) -> bool:
        """Takes one message. Gives False once every caller is gone."""
        data, descriptors, *_ = socket.recv_fds(self._messages, LONGEST_PACKET, 2)
        if data == IN_SHARED_MEMORY:
            with open(descriptors.pop(), "rb") as memory:
                memory.seek(0)
                data = memory.read()
        if data:
            with self._shared.changed:
                self._accept(marshal.loads(data), descriptors)
                self._tell_launcher()
        return bool(data)

    def _accept(self, message: Message, descriptors: list[int]) -> None:
        self._ticket += 1
        match message:
            case "append", path, data:
                if path not in self._logs:
                    self._logs[path] = Log(path, self._shared)
                self._add(self._logs[path], Piece(self._ticket, path, data))
            case "history", path, data, run_dir, number, first, last:
                name, rest = path.rsplit(".", 2)[0], self._await_rest(descriptors[0]) if descriptors else None
                if name not in self._histories:
                    self._histories[name] = History(f"the history in {os.path.dirname(path)}", self._shared, run_dir)
                self._add(self._histories[name], Piece(self._ticket, path, data, number, first, last, rest))
            case (("replace" | "update" | "remove") as kind, path, data, mode):
                after = [each for each in self._histories.values() if path.startswith(each.run_dir + os.sep)]
                self._folder_for(path, after).add(path, Change(self._ticket, kind, data, mode, after))
            case "route", path:
                self._route(path, *descriptors)
            case ("flush",):
                for pipe in list(self._pipes):
                    self._copy(pipe)
                self._flushes.append((self._ticket, socket.socket(fileno=descriptors[0])))
                self._answer_flushes()

    def _await_rest(self, pipe: int) -> queue.SimpleQueue[bytes]:
        self._rests[pipe] = queue.SimpleQueue()
        self._poll.register(pipe, select.POLLIN)
        return self._rests[pipe]

    def _complete(self, pipe: int) -> None:
        self._rests.pop(pipe).put(os.read(pipe, select.PIPE_BUF))
        self._poll.unregister(pipe)
        os.close(pipe)

    def _folder_for(self, path: str, histories: list[History]) -> Folder:
        """Gives the queue for a file. A run folder has one for all its files, so that they change in order."""
        if busy := next((folder for folder in self._folders.values() if path in folder.changes), None):
            return busy
        name = histories[0].run_dir if histories else os.path.dirname(path)
        if name not in self._folders:
            self._folders[name] = Folder(f"in {name}", self._shared)
        return self._folders[name]

    def _route(self, path: str, pipe: int, holder: int | None = None) -> None:
        if holder is None:
            if path not in self._logs:
                self._logs[path] = Output(path, self._shared)
            log = self._logs[path]
        else:
            with socket.socket(fileno=holder) as source:  # Only a peek, so that the next writer finds it there too.
                *_, rights = source.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_PEEK)[1][0]
            descriptor = int.from_bytes(rights[:4], sys.byteorder)
            log = self._logs[str(self._ticket)] = Output("the output", self._shared, descriptor)
        os.set_blocking(pipe, False)
        self._pipes[pipe] = log, path
        self._poll.register(pipe, select.POLLIN)

    def _copy(self, pipe: int) -> None:
        try:
            data = os.read(pipe, _PIPE_BYTES)
        except BlockingIOError:
            return
        log, path = self._pipes[pipe]
        with self._shared.changed:
            self._ticket += 1
            if data or not path:
                self._add(log, Piece(self._ticket, path, data, last=not data))
        if not data:
            self._poll.unregister(pipe)
            del self._pipes[pipe]
            os.close(pipe)

    def _add(self, log: Log, piece: Piece) -> None:
        log.add(piece)
        logs, histories = self._logs.values(), self._histories.values()
        while sum(each.size for each in (*logs, *histories)) > MEMORY_BYTES:
            max([each for each in logs if each.size] or histories, key=lambda each: each.size).drop_oldest()

    def _oldest(self) -> float:
        everything: list[Destination] = [*self._logs.values(), *self._histories.values(), *self._folders.values()]
        return min((each.oldest for each in everything), default=math.inf)

    def _on_progress(self) -> None:
        self._tell_launcher()
        self._answer_flushes()

    def _tell_launcher(self) -> None:
        records: list[Destination] = [*self._histories.values(), *self._folders.values()]
        self._unwritten.set(any(each.oldest < math.inf for each in records))

    def _answer_flushes(self) -> None:
        """Answers those whose writes are done, and forgets those whose caller has stopped waiting."""
        for ticket, caller in list(self._flushes):
            with contextlib.suppress(BlockingIOError):
                if ticket < self._oldest():
                    with contextlib.suppress(OSError):
                        caller.send(b".")
                else:
                    caller.recv(1, socket.MSG_DONTWAIT)
                caller.close()
                self._flushes.remove((ticket, caller))

    def _warn(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._reports.send(console.line("WARNING", text).encode(errors="replace"), socket.MSG_DONTWAIT)


def main() -> NoReturn:
    """Runs the writer. Its arguments are two sockets, and the caller's process id, for whoever lists processes."""
    if os.fork():  # It leaves the caller's process tree, which launchers and schedulers kill as a whole.
        os._exit(0)
    outages.expose()
    threading.excepthook = lambda _: os._exit(1)  # A writer with a dead queue is replaced.
    messages, reports = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    with contextlib.suppress(OSError):
        reports.send(b"%d" % os.getpid())
    try:
        Writer(messages, reports).run()
    finally:
        os._exit(0)
