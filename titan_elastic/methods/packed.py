"""Outer gradients of which only a part is sent: how one lies in host memory, and how the members swap theirs.

Packed gradients cannot be added up on the way, so each member gets every other's, and works out the mean itself.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from titan_elastic.config.schema import CHUNK
from titan_elastic.methods.flat import Piece, pieces_of_buckets, with_gaps
from titan_elastic.runtime.devices import Event, host_buffer
from titan_elastic.runtime.host_memory import fetch, put
from titan_elastic.runtime.peers import Peers

GATHERED_BYTES = 16 << 20
"""The most that one collective brings a member, as with a bucket in 8 bits."""


class Packed(NamedTuple):
    """One replica's outer gradient."""

    rows: torch.Tensor
    """Of the codec, one for each chunk."""


class PackedMean(NamedTuple):
    """The outer gradients of all members. The outer step unpacks them."""

    rows: torch.Tensor
    """By member, and then by chunk."""
    weights: Sequence[float]
    """0 for a passenger, whose rows mean nothing."""
    own: Packed | None = None


class Bucket(NamedTuple):
    pieces: list[Piece]
    gaps: list[slice]
    """The places that belong to no tensor."""
    chunks: slice

    def zeros(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(self.chunks.stop - self.chunks.start, CHUNK, dtype=torch.float32, device=device)


def buckets_of(sizes: Mapping[str, int], kinds: Mapping[str, str]) -> list[Bucket]:
    """Lays tensors of these sizes end to end, and cuts them into what the device works on at a time.

    Tensors of two `kinds` share no chunk, since what is sent of a value depends on all others in its chunk.
    """
    by_kind = {name: sizes[name] for name in sorted(sizes, key=lambda name: kinds.get(name, ""))}
    buckets, first = [], 0
    for pieces in pieces_of_buckets(with_gaps(by_kind, kinds, CHUNK)):
        end = pieces[-1].in_block.stop
        chunks = slice(first, first := first + -(-end // CHUNK))
        gaps = [*(piece.in_block for piece in pieces if piece.is_gap), slice(end, None)]
        buckets.append(Bucket([piece for piece in pieces if not piece.is_gap], gaps, chunks))
    return buckets


def room_for_packed(shape: tuple[int, int], device: torch.device) -> Packed:
    return Packed(host_buffer(math.prod(shape), torch.uint8, device).view(shape))


class Gathering:
    """One try at swapping the members' packed gradients.

    The training thread builds it, since allocating pinned memory may wait for the whole device.
    """

    def __init__(self, peers: Peers, own: Packed, device: torch.device) -> None:
        self._peers = peers
        self._own = own
        self._device = device
        members = len(peers.members)
        self._rows = host_buffer(members * own.rows.numel(), torch.uint8, device).view(members, *own.rows.shape)

    def run(self, check_wanted: Callable[[], None]) -> None:
        """Works on the thread's current stream, and waits until all is in host memory."""
        members, chunks, row_bytes = self._rows.shape
        at_once = max(GATHERED_BYTES // (members * row_bytes), 1)
        for first in range(0, chunks, at_once):
            check_wanted()
            part = slice(first, first + at_once)
            arrived = self._peers.gather(fetch(self._own.rows[part], self._peers.device))
            for rows, theirs in zip(self._rows, arrived, strict=True):
                put(rows[part], theirs)
        Event(self._device).synchronize()

    def mean(self, weights: Sequence[float]) -> PackedMean:
        return PackedMean(self._rows, weights, self._own)
