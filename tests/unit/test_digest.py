"""The digest of the state, and the test for non-finite values."""

import math
import struct

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from titan_elastic.runtime import checksums, staging
from titan_elastic.runtime.checksums import ROW_WORDS, checksum_on_device, checksum_on_host, make_keys
from titan_elastic.runtime.state import all_finite, as_bytes, digest_of, xxh3_of

KEYS = make_keys(torch.device("cpu"))
WORDS = 3 * ROW_WORDS + 100
# Places in the same row, and in the same column, are the likeliest to cancel.
places = st.integers(0, WORDS - 1) | st.sampled_from([0, 1, 2, 3, ROW_WORDS, ROW_WORDS + 1, 2 * ROW_WORDS, WORDS - 1])
seeds = st.integers(0, 2**32)


def random_words(seed, count=WORDS):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).view(torch.int32)


def digest(tensor):
    return digest_of([("weight", tensor)])


def flip(words, place, bit):
    words[place] ^= (1 << bit) - (2**32 if bit == 31 else 0)


def by_definition(data):
    """The checksum in Python's own integers."""
    data += bytes(-len(data) % 4)
    words, keys = struct.unpack(f"<{len(data) // 4}i", data), KEYS.tolist()
    rows = (words[start : start + ROW_WORDS] for start in range(0, len(words), ROW_WORDS))
    sums = [sum(word * key for word, key in zip(row, keys, strict=False)) % 2**64 for row in rows]
    return sums[0] if len(sums) == 1 else by_definition(struct.pack(f"<{len(sums)}Q", *sums))


def test_stored_digests_keep_their_values():
    tensors = [("b", torch.arange(20000, dtype=torch.float32)), ("a", torch.arange(7).bfloat16()), ("c", torch.ones(0))]
    assert KEYS[0].item() % 2**64 == 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0.
    assert digest_of(tensors) == "02935e5020f2cc58"
    assert xxh3_of(tensors) == "bbd9f1d6d507bfcd"  # As release 1 computed it.


def test_no_two_keys_can_cancel():
    """Two flipped bits or two swapped words keep a row's sum only if their keys are equal or opposite in 33 bits."""
    assert (KEYS & 1).all()
    assert len({sign * key % 2**33 for key in KEYS.tolist() for sign in (1, -1)}) == 2 * ROW_WORDS


@pytest.mark.parametrize("rows_a_piece", [1, 2, 1024])
@pytest.mark.parametrize("size", [1, 3, 4, 7, *(4 * rows * ROW_WORDS + n for rows in (1, 3) for n in (-1, 0, 2, 8))])
def test_the_host_and_a_device_compute_the_checksum_as_it_is_defined(monkeypatch, size, rows_a_piece):
    monkeypatch.setattr(staging, "PIECE_BYTES", 4 * ROW_WORDS * rows_a_piece)
    for offset in (0, 1):
        data = random_words(size, size).view(torch.uint8)[offset : offset + size]
        found = checksum_on_host(as_bytes(data)), checksum_on_device(staging.byte_pieces(data), KEYS).item()
        assert [value % 2**64 for value in found] == [by_definition(bytes(as_bytes(data)))] * 2


def test_the_host_and_a_device_agree_where_the_sums_fill_several_rows(monkeypatch):
    monkeypatch.setattr(checksums, "ROW_WORDS", 8)  # With whole rows that takes 128 MiB.
    monkeypatch.setattr(checksums, "_host_keys", KEYS[:8].numpy)
    for count in range(1, 300):
        data = random_words(count, count)
        assert checksum_on_host(as_bytes(data)) == checksum_on_device(staging.byte_pieces(data), KEYS[:8]).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool])
def test_a_view_has_the_checksum_of_its_values(monkeypatch, dtype):
    monkeypatch.setattr(staging, "PIECE_BYTES", 4 * ROW_WORDS)
    whole = random_words(0, 301 * 211).view(torch.float32).view(301, 211).to(dtype)
    for view in (whole.T, whole[1:], whole[:, 3:], whole[::2, 5], whole[7, 9], whole[7:8, 9], whole[0].expand(99, -1)):
        copy = torch.empty(view.shape, dtype=dtype).copy_(view)
        assert checksum_on_device(staging.byte_pieces(view), KEYS).item() == checksum_on_host(as_bytes(copy))
        assert digest(view) == digest(copy)


def test_every_single_bit_counts():
    data = random_words(0, 12).view(torch.uint8)[:-1]
    digests = {digest(data)}
    for place in range(len(data)):
        for bit in range(8):
            data[place] ^= 1 << bit
            digests.add(digest(data))
            data[place] ^= 1 << bit
    assert len(digests) == 1 + 8 * len(data)


@given(seeds, st.sets(st.tuples(places, st.integers(0, 31)), min_size=1, max_size=4))
def test_a_few_flipped_bits_change_the_digest(seed, flips):
    words = random_words(seed)
    before = digest(words)
    for place, bit in flips:
        flip(words, place, bit)
    assert digest(words) != before


@given(seeds, st.sets(places, min_size=2, max_size=4), st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_flipped_signs_do_not_cancel(seed, chosen, dtype):
    values = random_words(seed).view(torch.float32).to(dtype)
    before = digest(values)
    assert digest(-values) != before
    values[sorted(chosen)] *= -1
    assert digest(values) != before


@given(seeds, places, places, st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_swapped_elements_change_the_digest(seed, first, second, dtype):
    values = random_words(seed).view(torch.float32).to(dtype)
    assume(values[first] != values[second])
    before = digest(values)
    values[[first, second]] = values[[second, first]]
    assert digest(values) != before


@given(seeds, st.integers(1, WORDS // 2))
def test_last_bits_that_differ_in_many_places_and_add_up_to_nothing_change_the_digest(seed, count):
    words, order = random_words(seed), torch.randperm(WORDS, generator=torch.Generator().manual_seed(seed))
    before = digest(words)
    words[order[:count]] += 1
    words[order[-count:]] -= 1
    assert digest(words) != before


def test_rows_tensors_names_and_lengths_count_and_the_order_of_the_list_does_not():
    rows = random_words(0, 2 * ROW_WORDS).view(2, -1)
    first, second = rows
    assert digest(rows) != digest(rows.flip(0))
    assert digest_of([("a", first), ("b", second)]) == digest_of([("b", second), ("a", first)])
    assert digest_of([("a", first), ("b", second)]) != digest_of([("a", second), ("b", first)])
    assert digest_of([("a", first)]) != digest_of([("b", first)])
    assert len({digest(torch.zeros(count)) for count in range(4)}) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_an_infinity_or_a_nan_is_not_finite(dtype):
    huge = torch.full((1000,), torch.finfo(dtype).max, dtype=dtype)
    assert all_finite([huge, torch.ones(0), torch.arange(3), torch.ones(2, requires_grad=True)])
    for bad in (math.inf, -math.inf, math.nan):
        assert not all_finite([huge, huge.index_fill(0, torch.tensor([777]), bad), huge])
