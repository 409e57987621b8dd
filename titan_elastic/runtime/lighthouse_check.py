"""Finds out whether a lighthouse passes member states on, without joining it.

A member state travels in `QuorumMember.reconfigure_handles`, which torchft 0.2.0 does not have, and silently drops. A
lighthouse does not tell its version, and a real request would join the quorum of whatever job runs there. So the check
sends a request that no lighthouse can decode, and that therefore changes nothing. The refusal names the first field
that failed, and a lighthouse skips the fields that it does not know.
"""

import contextlib
import http.client
import struct
from typing import Literal

from titan_elastic.config.environment import split_address
from titan_elastic.config.versions import EXACTLY

Finding = Literal["serves", "too_old", "unknown_version", "no_lighthouse"]

# The numbers of the fields, in torchft.proto.
_REQUESTER, _REPLICA_ID, _RECONFIGURE_HANDLES = 1, 1, 9
_NOT_UTF_8 = b"\xff"


def check_lighthouse(address: str, timeout: float) -> Finding:
    """Says what listens at `address`. Raises OSError if nothing does, or if it stays silent."""
    message = _field(_REQUESTER, _field(_RECONFIGURE_HANDLES, _NOT_UTF_8) + _field(_REPLICA_ID, _NOT_UTF_8))
    frame = struct.pack(">?I", False, len(message)) + message  # gRPC's: not compressed, and the length.
    # A lighthouse also takes gRPC over HTTP/1.1, and then refuses in the headers.
    with contextlib.closing(http.client.HTTPConnection(*split_address(address), timeout=timeout)) as connection:
        connection.request("POST", "/torchft.LighthouseService/Quorum", frame, {"Content-Type": "application/grpc"})
        try:
            refusal = connection.getresponse().getheader("grpc-message")
        except (http.client.HTTPException, ConnectionError):
            return "no_lighthouse"
    if refusal is None:
        return "no_lighthouse"
    if "QuorumMember.reconfigure_handles" in refusal:
        return "serves"
    return "too_old" if "QuorumMember.replica_id" in refusal else "unknown_version"


def too_old(address: str) -> str:
    """Tells the user about a lighthouse that drops member states."""
    return (
        f"the lighthouse at {address} is too old: like torchft 0.2.0's, it drops what the replicas tell each other. "
        "Replace it with `titan-elastic lighthouse --bind HOST:PORT`, or with the torchft_lighthouse of "
        f"torchft-nightly {EXACTLY['torchft-nightly']}"
    )


def _field(number: int, value: bytes) -> bytes:
    """Encodes a short string or message as protobuf does."""
    return bytes([number << 3 | 2, len(value)]) + value
