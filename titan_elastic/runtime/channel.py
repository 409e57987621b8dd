"""Messages over a connection that is kept, where each is much like the last."""

import functools
import socket
import zlib
from concurrent.futures import Future

from titan_elastic.job.background import in_background
from titan_elastic.job.peer_server import framed, hang_up, receive_framed


class Channel:
    """Compresses each message with the one before it as zlib's dictionary, so that little but the changes travel.

    After an error the two ends may disagree on the last message, so the channel has to be closed.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sent = self._received = b""

    def pack(self, message: bytes) -> bytes:
        """Gives the bytes that carry a message. They must be sent, and before those of the next."""
        last, self._sent = self._sent, message
        return _compressed(message, last)

    def send(self, message: bytes) -> None:
        self.connection.sendall(self.pack(message))

    def receive(self) -> bytes:
        """Raises OSError. An empty frame, which needs no `pack`, gives an empty message."""
        if not (frame := receive_framed(self.connection)):
            return b""
        try:
            self._received = zlib.decompressobj(zdict=self._received).decompress(frame)
        except zlib.error as error:
            raise ConnectionError(f"the peer's message cannot be read: {error}") from None
        return self._received

    def close(self) -> None:
        """Also wakes a thread that is blocked on the channel."""
        hang_up(self.connection)
        self.connection.close()


def begin_sending(connection: socket.socket, data: bytes) -> Future[None] | None:
    """Sends without a wait, on a socket with no timeout. What the kernel has no room for, a thread sends."""
    try:
        rest = data[connection.send(data, socket.MSG_DONTWAIT) :]
    except BlockingIOError:
        rest = data
    return in_background(functools.partial(connection.sendall, rest), "send") if rest else None


@functools.lru_cache(maxsize=2)  # One that tells many peers the same compresses it once.
def _compressed(message: bytes, last: bytes) -> bytes:
    compressor = zlib.compressobj(zdict=last)
    return framed(compressor.compress(message) + compressor.flush())
