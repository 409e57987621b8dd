"""A 64-bit checksum of a tensor's bytes, computed where they lie, with the same value on the CPU and on any GPU.

The bytes are read as signed 32-bit words, in rows of `ROW_WORDS`. A row's sum is that of each word times the key of its
place, modulo 2**64. The rows' sums are then read as words in their turn, until one sum is left. Integers add up to the
same in any order, so the device's own order does not matter.

A product modulo 2**64 loses the high bits of its factors. That is why the words have only 32 bits: with 64, any two
flipped top bits would cancel. The keys are odd, and no two are equal or opposite modulo 2**33. So a row's sum always
changes with one changed word, two flipped bits or a swap of two words. Other damage leaves it as it was with a chance
of 2**-32 at worst. It is no defence against someone who chooses the bytes.

Checksums are stored, within digests. A change to their value needs a new `DIGEST_VERSION`.
"""

import functools
from collections.abc import Iterable

import numpy
import torch

ROW_WORDS = 1 << 13


def make_keys(device: torch.device) -> torch.Tensor:
    """Computes the keys on the device, so that nothing is copied there: the outputs of SplitMix64, made odd."""

    def stirred(values: torch.Tensor, bits: int) -> torch.Tensor:
        return values ^ ((values >> bits) & ((1 << 64 - bits) - 1))

    keys = torch.arange(1, ROW_WORDS + 1, device=device) * (0x9E3779B97F4A7C15 - 2**64)
    keys = stirred(keys, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    keys = stirred(keys, 27) * (0x94D049BB133111EB - 2**64)
    return stirred(keys, 31) | 1


def checksum_on_device(pieces: Iterable[torch.Tensor], keys: torch.Tensor) -> torch.Tensor:
    """Gives the checksum as a tensor of one element, and does not wait for it.

    The pieces are bytes, and all but the last are whole rows. It takes twice a piece's size in temporary memory.
    """
    sums = [part for piece in pieces for part in _row_sums(piece, keys)]
    while len(sums) > 1 or len(sums[0]) > 1:
        sums = _row_sums(torch.cat(sums).view(torch.uint8), keys)
    return sums[0]


def _row_sums(data: torch.Tensor, keys: torch.Tensor) -> list[torch.Tensor]:
    if len(data) % 4 or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    words = data.view(torch.int32)
    rows, rest = divmod(len(words), ROW_WORDS)
    sums = [(words[: rows * ROW_WORDS].view(rows, ROW_WORDS) * keys).sum(1)] if rows else []
    return [*sums, (words[-rest:] * keys[:rest]).sum(0, keepdim=True)] if rest else sums


def checksum_on_host(data: memoryview) -> int:
    """Gives what `checksum_on_device` does. numpy needs no temporary memory for it, and a small tensor less time."""
    keys, spare = _host_keys(), data.nbytes % 4
    words = numpy.frombuffer(data, numpy.int32, data.nbytes // 4)
    last = numpy.frombuffer(bytes(data[-spare:]).ljust(4, b"\0"), numpy.int32) if spare else None
    rows = len(words) // ROW_WORDS
    rest = words[rows * ROW_WORDS :] if last is None else numpy.append(words[rows * ROW_WORDS :], last)
    if not rows:
        return int(rest.dot(keys[: len(rest)]))
    sums = numpy.einsum("ij,j->i", words[: rows * ROW_WORDS].reshape(rows, ROW_WORDS), keys)
    if len(rest):
        sums = numpy.append(sums, rest.dot(keys[: len(rest)]))
    return checksum_on_host(sums.view(numpy.uint8).data) if len(sums) > 1 else int(sums[0])


@functools.cache
def _host_keys() -> numpy.ndarray:
    return make_keys(torch.device("cpu")).numpy()
