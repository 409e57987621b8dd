"""Receives commands from `titan-elastic ctl`, and holds each until it is answered or its sender has gone.

It runs on rank 0. Server: the commands that hold. Client: its command's words, id and version. Server: the `Answer`.
"""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import msgspec

from titan_elastic.config.errors import BadInput
from titan_elastic.job.peer_server import PeerServer, framed, receive_json, send_json, watch_host
from titan_elastic.protocol.commands import Command, Commands, parse
from titan_elastic.protocol.effects import Answer

_SENDER_SECONDS = 30.0


class Inbox:
    def __init__(self, server: PeerServer, holding: Callable[[], Commands | None]) -> None:
        self._holding = holding
        self._waiting: dict[socket.socket, Command] = {}
        server.handlers["command"] = self._receive

    @property
    def proposals(self) -> Commands:
        return tuple(self._waiting.copy().values())

    def answer(self, answer: Answer) -> None:
        """Sends it at once, since this process may be about to exit."""
        for connection, command in self._waiting.copy().items():
            if command.id == answer.id:
                self._waiting.pop(connection, None)
                with contextlib.suppress(OSError):
                    connection.send(framed(msgspec.json.encode(answer)), socket.MSG_DONTWAIT)

    def _receive(self, connection: socket.socket, _: dict[str, Any]) -> None:
        if (holding := self._holding()) is None:
            return  # The sender tries again.
        send_json(connection, holding)
        words, name, version = msgspec.convert(receive_json(connection), tuple[list[str], str, int])
        try:
            command = parse(words)._replace(id=name, version=version)
        except BadInput as error:  # The sender is of another release.
            send_json(connection, msgspec.to_builtins(Answer(name, 0, str(error))))
            return
        connection.settimeout(None)
        watch_host(connection, _SENDER_SECONDS)
        self._waiting[connection] = command
        try:
            connection.recv(1)
        finally:
            self._waiting.pop(connection, None)
