"""Carries member states to the leader of a direct round, and its quorum back. It runs on rank 0."""

import contextlib
import math
import socket
import threading
import time
from typing import Any

import msgspec

from titan_elastic.job.background import brief
from titan_elastic.job.peer_server import PeerServer, dial, framed, watch_host
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.requests import GUEST_SILENCE_SECONDS, Attend, Failure, Gather, Quorum
from titan_elastic.runtime.channel import Channel, begin_sending

_DECODE_STATE = msgspec.json.Decoder(MemberState).decode
_DECODE_QUORUM = msgspec.json.Decoder(Quorum).decode


class Rounds:
    """A replica keeps its connection to a leader from round to round, and takes its state back by closing it."""

    def __init__(self, server: PeerServer, timeout: float, liveness_timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._liveness_timeout = liveness_timeout
        self._changed = threading.Condition()
        self._waiting: dict[str, tuple[MemberState, Channel]] = {}
        self._gathered: dict[str, tuple[MemberState, Channel]] = {}
        self._heard_at: dict[Channel, float] = {}
        self._remind_at = math.inf
        self._awaited: set[str] = set()
        self._attending: Attend | None = None
        self._leader = ""
        self._to_leader: Channel | None = None
        server.handlers["attend"] = self._host

    def begin(self, request: Attend) -> None:
        """Makes a request the one that `withdraw` takes back. Call it before `attend`, in the thread that withdraws."""
        if request.leader.incarnation != self._leader:
            self.withdraw()
        self._remind_at = math.inf
        self._attending, self._leader = request, request.leader.incarnation

    def attend(self, request: Attend) -> Quorum | Failure:
        channel = None
        try:
            channel = self._connect(request)
            channel.send(msgspec.json.encode(request.state))
            self._remind_at = math.inf if request.state.in_view else time.monotonic() + GUEST_SILENCE_SECONDS / 4
            return _DECODE_QUORUM(channel.receive())
        except (OSError, msgspec.DecodeError) as error:
            with self._changed:
                if channel is self._to_leader:
                    self._to_leader = None
            if channel:
                channel.close()
            return Failure("peer", brief(error))

    def remind(self) -> None:
        """Tells the leader, now and then, that this guest is still there. Call it in the thread that calls `begin`."""
        if (now := time.monotonic()) > self._remind_at and (channel := self._to_leader):
            self._remind_at = now + GUEST_SILENCE_SECONDS / 4
            with contextlib.suppress(OSError):
                channel.connection.send(framed(b""), socket.MSG_DONTWAIT)

    def withdraw(self) -> None:
        with self._changed:
            channel, self._to_leader, self._attending, self._leader = self._to_leader, None, None, ""
        if channel:
            channel.close()

    def gather(self, request: Gather) -> list[MemberState]:
        with self._changed:
            self._awaited = set(request.awaited)
            self._changed.wait_for(lambda: self._awaited <= self._waiting.keys(), request.seconds)
            since = time.monotonic() - GUEST_SILENCE_SECONDS
            self._gathered = {
                name: waiting
                for name, waiting in self._waiting.items()
                if waiting[0].in_view or name in self._awaited or self._heard_at[waiting[1]] > since
            }
        return [state for state, _ in self._gathered.values()]

    def announce(self, quorum: Quorum) -> None:
        """Answers those that `gather` gave. It waits for none of them."""
        message = msgspec.json.encode(quorum)
        with self._changed:
            for name, waiting in self._gathered.items():
                if self._waiting.get(name) is waiting:
                    del self._waiting[name]
        for _, channel in self._gathered.values():
            with contextlib.suppress(OSError):
                begin_sending(channel.connection, channel.pack(message))
        self._gathered = {}

    def _connect(self, request: Attend) -> Channel:
        address, secret = request.leader.address, self._server.secret
        with self._changed:
            if self._attending is request and self._to_leader:
                return self._to_leader
        channel = Channel(dial(address, secret, {"op": "attend"}, self._timeout, reach=self._liveness_timeout))
        channel.connection.settimeout(None)
        with self._changed:
            if self._attending is request:
                self._to_leader = channel
                return channel
        channel.close()
        raise ConnectionAbortedError("the state was taken back")

    def _host(self, connection: socket.socket, request: dict[str, Any]) -> None:
        connection.settimeout(None)
        watch_host(connection, self._liveness_timeout)
        channel, name = Channel(connection), ""
        try:
            while True:
                message = channel.receive()
                self._heard_at[channel] = time.monotonic()
                if not message:
                    continue
                state = _DECODE_STATE(message)
                with self._changed:
                    name = state.incarnation
                    self._waiting[name] = state, channel
                    if self._awaited <= self._waiting.keys():
                        self._changed.notify_all()
        finally:
            with self._changed:
                if name in self._waiting and self._waiting[name][1] is channel:
                    del self._waiting[name]
                self._heard_at.pop(channel, None)
