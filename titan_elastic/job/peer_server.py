"""Each rank's one port for its peers. Both sides prove that they hold the job's secret before anything else is said.

Server: a nonce. Client: a nonce, the request's length, the request as JSON, and its HMAC. Server: its own HMAC.
What follows depends on the request's `op`.
"""

import contextlib
import errno
import hmac
import json
import logging
import math
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any

from titan_elastic.config.environment import join_address, split_address
from titan_elastic.config.errors import BadInput

logger = logging.getLogger(__name__)

Handler = Callable[[socket.socket, dict[str, Any]], None]
_NONCE = 16
_MAC = 32
_LARGEST_REQUEST = 4096
_LARGEST_MESSAGE = 1 << 28
_MOST_STRANGERS = 256
_GREETING_SECONDS = 10.0
_PREDECESSOR_SECONDS = 5.0


def receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (chunk := connection.recv(min(size - len(data), 1 << 20))):
            raise ConnectionError("the peer closed the connection")
        data += chunk
    return bytes(data)


def framed(message: bytes) -> bytes:
    return struct.pack("!I", len(message)) + message


def receive_framed(connection: socket.socket) -> bytes:
    (size,) = struct.unpack("!I", receive(connection, 4))
    if size > _LARGEST_MESSAGE:
        raise ConnectionError(f"the peer announced a message of {size} bytes")
    return receive(connection, size)


def send_json(connection: socket.socket, message: Any) -> None:
    connection.sendall(framed(json.dumps(message).encode()))


def receive_json(connection: socket.socket) -> Any:
    return json.loads(receive_framed(connection))


def watch_host(connection: socket.socket, seconds: float) -> None:
    """Has the kernel break the connection once the far host has been silent for that long.

    The far kernel answers, so a process that is busy or frozen does not count as silent.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))


def stop_watching_host(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def listen(host: str, port: int = 0) -> socket.socket:
    """Opens a listening socket.

    Raises BadInput, or OSError where the port is taken. A predecessor may hold a fixed one for a moment longer.
    """
    deadline = time.monotonic() + _PREDECESSOR_SECONDS
    while True:
        try:
            family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
            return socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                keys = "fault_tolerance.advertise_address and fault_tolerance.port"
                kind = OSError if error.errno == errno.EADDRINUSE else BadInput  # The next host may have it free.
                raise kind(f"Cannot listen on {join_address(host, port)} ({error}). Check {keys}") from None
            time.sleep(0.1)


def reserve_port(host: str, port: int = 0) -> socket.socket:
    """Gives a socket that reserves a port.

    While this is open, a server may listen on its port, and nothing takes the port by chance.
    """
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, port))
    return reservation


def hang_up(connection: socket.socket) -> None:
    """Shuts a connection down. Unlike `close`, this wakes a thread that is blocked on the socket."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _mac(secret: bytes, *parts: bytes) -> bytes:
    return hmac.digest(secret, b"".join(parts), "sha256")


class Unreachable(OSError):
    """The peer's host does not answer."""


def dial(
    address: str,
    secret: bytes,
    request: dict[str, Any],
    timeout: float,
    source: str = "",
    reach: float = math.inf,
    spent: float = 0.0,
) -> socket.socket:
    """Connects to a peer server, authenticates both sides, and makes the request.

    Raises ConnectionRefusedError if the process is gone, Unreachable, or another OSError. `source` is this end's
    address, where the kernel is not to choose it. `reach` is for how long the host may be silent, now and later.
    `spent` is how much of both times an earlier try has used up.
    """
    try:
        connection = socket.create_connection(
            split_address(address), min(timeout, reach) - spent, (source, 0) if source else None
        )
    except ConnectionError:
        raise
    except OSError as error:
        raise Unreachable(*error.args) from None
    request = request | {"to": address.partition("/")[2]}
    try:
        connection.settimeout(timeout - spent)
        if reach < math.inf:
            watch_host(connection, reach)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        theirs, ours, body = receive(connection, _NONCE), secrets.token_bytes(_NONCE), json.dumps(request).encode()
        connection.sendall(ours + struct.pack("!I", len(body)) + body + _mac(secret, b"client", theirs, ours, body))
        proof = receive(connection, _MAC)
        if hmac.compare_digest(proof, _mac(secret, b"successor", theirs, ours)):
            raise ConnectionRefusedError("another process has its port now")
        if not hmac.compare_digest(proof, _mac(secret, b"server", theirs, ours)):
            raise ConnectionError(f"{address} does not hold the job's secret")
    except BaseException:
        connection.close()
        raise
    return connection


class PeerServer:
    def __init__(self, host: str, secret: bytes, port: int = 0) -> None:
        self.host = host
        self.secret = secret
        self.handlers: dict[str, Handler] = {}
        self._listener = listen(host, port)
        # The next process gets a fixed port too, and must not answer what was meant for this one.
        self._name = secrets.token_hex(3) if port else ""
        self.address = f"{join_address(host, self._listener.getsockname()[1])}/{self._name}".removesuffix("/")
        self._strangers: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="peer-server", daemon=True).start()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def ask(self, address: str, request: dict[str, Any], timeout: float, reach: float = math.inf) -> Any:
        with dial(address, self.secret, request, timeout, reach=reach) as connection:
            return receive_json(connection)

    def close(self) -> None:
        self._closed.set()
        hang_up(self._listener)
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                self._closed.wait(0.05)
                continue
            with self._lock:
                # Idle strangers make way, so that they can neither use up threads nor keep peers out.
                if len(self._strangers) >= _MOST_STRANGERS:
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    hang_up(oldest)
                self._strangers[connection] = None
            threading.Thread(target=self._serve, args=(connection,), name="peer-connection", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            try:
                request = self._greet(connection)
                self.handlers[request["op"]](connection, request)
            except (OSError, ValueError, KeyError, TypeError) as error:
                logger.debug("A request at %s came to nothing: %r", self.address, error)

    def _greet(self, connection: socket.socket) -> dict[str, Any]:
        try:
            connection.settimeout(_GREETING_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ours = secrets.token_bytes(_NONCE)
            connection.sendall(ours)
            theirs = receive(connection, _NONCE)
            (size,) = struct.unpack("!I", receive(connection, 4))
            if size > _LARGEST_REQUEST:
                raise ConnectionError("oversized request")
            body = receive(connection, size)
            if not hmac.compare_digest(receive(connection, _MAC), _mac(self.secret, b"client", ours, theirs, body)):
                raise ConnectionError("wrong secret")
        finally:
            with self._lock:
                self._strangers.pop(connection, None)
        if (request := dict(json.loads(body))).get("to", "") != self._name:
            connection.sendall(_mac(self.secret, b"successor", ours, theirs))
            raise ConnectionError("it is for another process")
        connection.sendall(_mac(self.secret, b"server", ours, theirs))
        return request
