"""The order of an exact step's sums, the dealing of its shares, and the settings that would break it."""

import itertools
import random

import pytest

from tests.unit.test_shares import settings
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import first_shares, shared_settings
from titan_elastic.methods.tree import TreeSum, branches_of
from titan_elastic.protocol.pacing import counts
from titan_elastic.protocol.pins import Pins, in_force


def added(total, branches):
    tree = TreeSum(total, lambda left, right: (left, right))
    for shares, value in branches:
        tree.append(shares, value)
    return tree.branches


def leaves(shares):
    return [(range(share, share + 1), share) for share in shares]


def test_shares_are_added_as_neighbours_and_then_as_neighbouring_pairs():
    assert added(7, leaves(range(7))) == {range(7): (((0, 1), (2, 3)), ((4, 5), 6))}


@pytest.mark.parametrize("total", range(1, 12))
def test_every_way_to_deal_runs_of_shares_gives_the_same_order_of_additions(total):
    for cuts in itertools.chain(*(itertools.combinations(range(1, total), n) for n in range(total))):
        runs = [range(*ends) for ends in itertools.pairwise([0, *cuts, total])]
        sums = [added(total, leaves(run)) for run in runs]
        assert [list(each) for each in sums] == [branches_of(run, total) for run in runs]
        assert added(total, [item for each in sums for item in each.items()]) == added(total, leaves(range(total)))


def test_a_member_with_many_shares_has_few_sums():
    assert branches_of(range(8, 16), 24) == [range(8, 16)] and branches_of(range(1000), 1000) == [range(1000)]
    assert max(len(branches_of(range(start, 255), 256)) for start in range(255)) <= 2 * 7


@pytest.mark.parametrize(
    ("total", "paces", "held", "expected"),
    [
        (12, (0, 0, 0), (0, 0, 0), (4, 4, 4)),
        (12, (1, 4, 1), (4, 4, 4), (6, 1, 5)),
        (12, (1, 4, 1), (5, 1, 6), (5, 1, 6)),
        (12, (1, 1, 1), (6, 1, 5), (4, 4, 4)),
        (12, (1, 1.2, 0.9), (4, 4, 4), (4, 4, 4)),
        (12, (1, 0, 1), (6, 0, 6), (4, 4, 4)),
        (3, (1, 100, 1), (2, 0, 1), (1, 1, 1)),
    ],
    ids=["at first", "one is slow", "as good", "it recovers", "noise", "a newcomer", "one each"],
)
def test_shares_follow_pace_and_move_only_for_a_gain(total, paces, held, expected):
    assert counts(total, paces, held) == expected


def test_a_deal_is_whole_and_within_a_tenth_of_the_quickest():
    rng = random.Random(0)
    for _ in range(200):
        paces, total = tuple(rng.uniform(0.5, 5) for _ in range(3)), rng.randint(3, 14)
        deals = [(a, b, total - a - b) for a in range(1, total) for b in range(1, total - a)]
        seconds = {deal: max(count * pace for count, pace in zip(deal, paces, strict=True)) for deal in deals}
        assert seconds[counts(total, paces, rng.choice(deals))] <= 1.1 * min(seconds.values())


SAME_BITS = {"debug": {"deterministic": True}, "checkpoint": {"enable": True}}
CHECKS = {"guards": {"cross_check_interval": 100}}
EXACT = {"global_batch": "exact"}


def batch(size):
    return {"training": {"global_batch_size": size, "local_batch_size": 2}}


@pytest.mark.parametrize(("size", "replicas", "shares"), [(24, 1, 12), (24, 5, 12), (-1, 5, 5)])
def test_a_share_is_one_pass_and_the_shares_need_not_divide_among_the_replicas(size, replicas, shares):
    assert first_shares(settings(SAME_BITS | batch(size), group_size=replicas, **EXACT)) == shares


@pytest.mark.parametrize(
    ("sections", "given", "message"),
    [
        ({}, EXACT, "Set debug.deterministic = true"),
        (CHECKS, {}, "cross_check_interval needs kernels that give the same bits"),
        ({"guards": {"replay_steps": 1}}, {}, "replay_steps needs kernels that give the same bits"),
        ({"debug": {"deterministic": True, "deterministic_warn_only": True}}, EXACT, "warn_only = false"),
        (SAME_BITS, EXACT | {"keep_gradients": False}, "keep_gradients = true"),
        (SAME_BITS, EXACT | {"semi_sync_method": "diloco"}, 'cannot keep fault_tolerance.global_batch = "exact"'),
        (SAME_BITS, EXACT | {"lr_scaling": "sqrt"}, 'does not change under global_batch = "exact"'),
        (SAME_BITS, EXACT | {"group_size": 0}, "Set fault_tolerance.group_size"),
        (SAME_BITS | {"guards": {"nan_action": "rollback"}}, EXACT, "when the last checkpoint was saved"),
        (SAME_BITS | batch(25), EXACT, "nearest sizes that work are 24 and 26"),
        (SAME_BITS | batch(8), EXACT | {"group_size": 5}, "smallest size that works is 10"),
        (SAME_BITS | batch(8), EXACT | {"max_replica_size": 5}, "has 4 passes to share out"),
        (SAME_BITS | CHECKS, {"enable": False}, "needs other replicas"),
        (SAME_BITS | CHECKS, {"group_size": 0}, "share one order of the data"),
        (SAME_BITS | CHECKS, {"semi_sync_method": "diloco"}, "no other replica has the weights"),
        (SAME_BITS | CHECKS | {"checkpoint": {}}, {}, "needs checkpoint.enable = true"),
    ],
)
def test_what_would_break_the_same_bits_is_refused(sections, given, message):
    with pytest.raises(BadInput, match=message):
        settings(sections, **given)


def test_replicas_must_agree_on_their_kernels_only_where_they_need_the_same_bits():
    assert "debug.seed" not in shared_settings(settings(SAME_BITS))
    for each in (settings(SAME_BITS, **EXACT), settings(SAME_BITS | CHECKS)):
        assert {"debug.seed", "compile.cuda_graphs", "activation_checkpoint.mode"} <= set(shared_settings(each))


@pytest.mark.parametrize(
    ("shares", "stored", "own", "used"),
    [(4, 2, 8, 2), (4, 0, 8, 8), (4, 2, 0, 0), (0, 2, 8, 8)],
    ids=["exact", "begun on GPUs", "moved to GPUs", "only cross-checks"],
)
def test_only_an_exact_run_keeps_the_threads_of_its_first_launch(shares, stored, own, used):
    assert in_force(Pins(shares, stored, 1, "old"), Pins(shares, own, 2, "new")) == Pins(shares, used, 1, "new")
