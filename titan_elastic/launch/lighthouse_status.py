"""Asks a lighthouse's dashboard how it is, without joining its quorum."""

import contextlib
import http.client
import re

from titan_elastic.config.environment import split_address


def answers(address: str, seconds: float) -> bool:
    """Says whether a lighthouse serves at `address`. The kernel accepts connections even for a frozen one."""
    return b"Lighthouse" in _start_of("/", address, seconds)


def hears_a_replica(address: str, seconds: float) -> bool:
    return bool(re.search(rb"\[[1-9]\d* heartbeating\]", _start_of("/status", address, seconds)))


def _start_of(page: str, address: str, seconds: float) -> bytes:
    """Gives a page's first bytes, or none if there is no answer."""
    with (
        contextlib.suppress(OSError, ValueError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection(*split_address(address), seconds)) as connection,
    ):
        connection.request("GET", page)
        return connection.getresponse().read(4096)
    return b""
