import random
from collections import Counter, defaultdict

from hypothesis import given
from hypothesis import strategies as st

from titan_elastic.history.check_data import _reader_of as checkers_reader_of
from titan_elastic.protocol.dealing import Cursor, Deal, deal_shares, lane, reader_of

sizes = st.integers(1, 7)


def read_one(deal, reader):
    index, stream = min((deal.next_index(reader, s, deal.cursor(reader, s).at), s) for s in deal.streams_of(reader))
    deal.advance({lane(reader, stream): Cursor(at=index + 1)})
    return stream, index


@st.composite
def launches(draw):
    """A group size, and the members of each of its steps."""
    size = draw(sizes)
    return size, draw(st.lists(st.sets(st.integers(0, size - 1), min_size=1), max_size=12))


@given(launches())
def test_with_a_fixed_batch_every_share_is_computed_once_and_the_load_is_even(launch):
    size, steps = launch
    for members in steps:
        shares = deal_shares(members, size, fixed=True)
        assert sorted(share for own in shares.values() for share in own) == list(range(size))
        assert all(own[0] == member for member, own in shares.items())
        assert max(map(len, shares.values())) - min(map(len, shares.values())) <= 1
        assert deal_shares(members, size, fixed=False) == {member: [member] for member in members}


@given(sizes, launches())
def test_with_a_fixed_batch_each_step_has_the_batches_of_a_run_with_no_fault(streams, launch):
    size, steps = launch
    clean, faulty = Deal(streams=streams, readers=size), Deal(streams=streams, readers=size)
    for members in steps:
        shares = [share for own in deal_shares(members, size, fixed=True).values() for share in own]
        assert sorted(read_one(faulty, share) for share in shares) == sorted(read_one(clean, r) for r in range(size))


@given(st.lists(launches(), min_size=1, max_size=4), st.booleans(), sizes)
def test_no_joins_drops_or_resizes_repeat_or_lose_a_batch(history, fixed, last_size):
    deal = Deal(streams=history[0][0], readers=history[0][0])
    read = []
    for size, steps in history:
        deal = Deal.model_validate_json(deal.model_dump_json()).resized(size)
        for members in steps:
            read += [read_one(deal, s) for own in deal_shares(members, size, fixed=fixed).values() for s in own]
    assert [deal.batches_read(stream) for stream in range(deal.streams)] == [
        Counter(stream for stream, _ in read)[stream] for stream in range(deal.streams)
    ]
    furthest = max((index for _, index in read), default=0)
    deal = deal.resized(last_size)
    for reader in range(last_size):
        while True:
            read.append(read_one(deal, reader))
            if read[-1][1] > furthest:
                break
    assert len(set(read)) == len(read)
    by_stream = defaultdict(set)
    for stream, index in read:
        by_stream[stream].add(index)
    assert all(by_stream[stream] >= set(range(furthest + 1)) for stream in range(deal.streams))


@given(st.integers(1, 24), st.integers(1, 24))
def test_every_reader_gets_an_equal_part_from_the_streams_that_it_opens(streams, readers):
    deal = Deal(streams=streams, readers=readers)
    owners = {(s, i): reader_of(s, i, streams, readers) for s in range(streams) for i in range(readers)}
    assert Counter(owners.values()) == dict.fromkeys(range(readers), streams)
    assert {(r, s) for (s, _), r in owners.items()} == {(r, s) for r in range(readers) for s in deal.streams_of(r)}
    assert {(r, s) for (s, _), r in owners.items()} == {(r, s) for s in range(streams) for r in deal.readers_of(s)}
    assert all(checkers_reader_of(s, i, streams, readers) == r for (s, i), r in owners.items())


def test_many_deals_leave_one_layout_for_each_size_and_the_first_cut():
    dice, deal = random.Random(0), Deal(streams=1, readers=1)
    read = [read_one(deal, 0) for _ in range(5)]
    for size in [2, 4, 8] * 100:
        before = deal.model_dump()
        deal, former = deal.resized(size, divisible=True), deal
        assert former.model_dump() == before
        # Reader 0 never reads, so batches are left behind for good, and no layout is ever out of date.
        read += [read_one(deal, dice.randrange(1, size)) for _ in range(3)]
        assert len(deal.former) <= 3 and len(deal.cursors) == size and deal.cuts[0].at == 5
    assert len(set(read)) == len(read) == deal.batches_read(0)


def test_streams_are_cut_only_when_readers_come_to_share_them():
    deal = Deal(streams=4, readers=4)
    assert [size for size in range(1, 9) if not deal.resized(size, divisible=True).cuts] == [1, 2, 4]
    assert not deal.resized(8).cuts


def test_a_reader_that_was_long_away_sends_back_only_those_who_take_over_its_batches():
    deal = Deal(streams=1, readers=4)
    for reader in [1, 2, 3] * 100:
        read_one(deal, reader)
    deal = deal.resized(2)
    assert [deal.cursor(reader, 0).at for reader in range(2)] == [0, 400]
