"""Who reads which share of the data, as members come and go and the size changes."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from titan_elastic.config.errors import BadInput
from titan_elastic.config.live import SIZE, with_values
from titan_elastic.config.resolve import resolve, shared_settings
from titan_elastic.config.schema import Settings
from titan_elastic.protocol.commands import parse, values_of
from titan_elastic.protocol.eviction import EvictionPolicy
from titan_elastic.protocol.guards import Origin
from titan_elastic.protocol.shares import NOBODY, Assignment, Size, assign, most_shares, rate_factor, size_of


def settings(sections=None, **fault_tolerance):
    given = {"fault_tolerance": {"enable": True, "group_size": 2} | fault_tolerance} | (sections or {})
    return resolve(Settings.model_validate(given), 1, print)


def steps(size, *members_of_each):
    """Gives each step's portions."""
    before = Assignment()
    for members in members_of_each:
        assignment = assign(before, members, size)
        yield assignment.portions(members, size)
        before = assignment.after(members, 1, size)


@st.composite
def runs(draw, *, fixed):
    configured, passes = draw(st.integers(1, 4)), draw(st.integers(1, 6))
    most = draw(st.integers(1, configured * passes))
    size = Size(configured, most, draw(st.booleans()) and most >= configured, passes, fixed, draw(st.integers(1, 5)))
    members = st.lists(st.integers(0, 30), min_size=1, max_size=most, unique=True).map(sorted)
    return size, draw(st.lists(members, min_size=1, max_size=15))


@given(runs(fixed=True))
def test_a_fixed_batch_has_the_same_shares_in_every_step_whoever_reads_them(run):
    size, members_of_each = run
    for portions in steps(size, *members_of_each):
        ((dealt, passes),) = {each[1:] for each in portions.values()}
        assert sorted(share for each in portions.values() for share in each.shares) == list(range(dealt))
        assert (dealt, dealt * passes) == (most_shares(size), size.all_passes)
        if len(portions) == size.most:
            busiest = max(len(each.shares) for each in portions.values()) * passes
            assert busiest <= 1.1 * math.ceil(size.all_passes / size.most)


@given(runs(fixed=False))
def test_an_elastic_batch_lets_no_share_fall_far_behind_and_no_member_change_its_own(run):
    size, members_of_each = run
    read, last = [], {}
    for portions in steps(size, *members_of_each):
        ((dealt, passes),) = {each[1:] for each in portions.values()}
        shares = [share for each in portions.values() for share in each.shares]
        assert len(set(shares)) == len(portions) <= dealt and passes == size.passes
        read, last = (read, last) if dealt == len(read) else ([0] * dealt, {})
        assert all(portions[member] == before for member, before in last.items() if member in portions)
        read, last = [count + (share in shares) for share, count in enumerate(read)], portions
        assert max(read) - min(read) <= size.absence_steps


def test_absences_add_up():
    flapping = itertools.islice(itertools.cycle([[0, 1], [0]]), 8)
    assert [each[0].dealt for each in steps(Size(2, 2, absence_steps=3), *flapping)] == [2] * 7 + [1]


def test_one_that_stays_away_from_a_fixed_batch_loses_its_place_and_gets_it_back():
    size = Size(3, 3, fixed=True, absence_steps=2)
    away = assign(Assignment(), [0, 2], size).after([0, 2], 1, size)
    gone = away.after([0, 2], 1, size)
    assert (away.owners, gone.owners, assign(gone, [0, 1, 2], size).owners) == ((0, 1, 2), (0, NOBODY, 2), (0, 1, 2))


def test_a_fixed_batch_that_shrinks_keeps_its_shares_where_they_divide_evenly():
    four = assign(Assignment(), [0, 1, 2, 3], size := Size(4, 4, passes=3, fixed=True))
    assert len(assign(four, [0, 1], size._replace(most=2)).owners) == 4
    assert len(assign(four, [0, 1, 2], size._replace(most=3)).owners) == 3


def test_a_size_that_does_not_divide_a_fixed_batch_needs_no_reader_for_each_pass():
    assert most_shares(Size(4, 3, passes=8, fixed=True)) == 8


def test_a_replica_with_no_size_never_fits_a_job_that_has_one():
    sized, sizeless = (shared_settings(settings(group_size=size)) for size in (2, 0))
    assert sized | {SIZE: 0} != sizeless


def test_a_newcomer_whose_file_has_the_new_size_takes_the_jobs_batch_and_rate():
    batch = {"training": {"global_batch_size": 8, "local_batch_size": 1}}
    commands = (parse(["resize", "4"])._replace(id="a", instead_of=2),)
    old, new = (with_values(settings(batch, group_size=n, lr_scaling="sqrt"), values_of(commands)) for n in (2, 4))
    assert size_of(old, commands) == size_of(new, commands) == Size(2, 4, passes=4, absence_steps=100)
    assert rate_factor(new, 8) == 2


def test_a_job_that_follows_starts_at_its_minimum_and_a_resize_ends_that():
    follows = settings(group_size=0, min_replica_size=2, max_replica_size=8)
    size = size_of(follows, ())
    assert (size.expected, size.most, size.excludes(99, spare=False)) == (2, 8, False)
    assert size_of(follows, (parse(["resize", "3"]),)).excludes(3, spare=False)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_replica_size": 1}, "max_replica_size is 1, below fault_tolerance.group_size = 2"),
        ({"max_replica_size": 3, "global_batch": "fixed"}, "has 2 passes to share out"),
        ({"spare": True, "group_size": 0}, "spare needs the number of members"),
        ({"spare": True, "enable": False}, "spare needs fault_tolerance.enable"),
        ({"lr_scaling": "linear", "global_batch": "fixed"}, 'does not change under global_batch = "fixed"'),
        ({"lr_scaling": "linear", "semi_sync_method": "diloco"}, "does not change under semi_sync_method"),
    ],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(BadInput, match=message):
        settings(**given)


@pytest.mark.parametrize("text", ["-1", "2.5", "many", "4097", ""])
def test_a_size_that_is_no_size_is_refused(text):
    with pytest.raises(BadInput, match=SIZE):
        parse(["resize", text])


@pytest.mark.parametrize(("spares", "is_evicted"), [(0, False), (1, True)])
def test_a_straggler_that_the_group_needs_is_evicted_only_for_a_spare(spares, is_evicted):
    chosen = settings({"monitor": {"evict_stragglers": True}}, min_replica_size=2)
    policy = EvictionPolicy(chosen, [Origin(0, "host", "cpu", [])], [])
    assert any(policy.paced(9.0, [1.0], spares) for _ in range(chosen.monitor.straggler_steps)) == is_evicted
