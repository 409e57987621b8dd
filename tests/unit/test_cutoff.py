"""When a member ends its sync interval, where a sync does not wait for the slowest."""

import random

import pytest

from titan_elastic.protocol.cutoff import GRACE, Cutoff
from titan_elastic.protocol.members import MemberState

BEGAN = 1000.0
SEEDS = range(200)


def members(*paces):
    return [MemberState(replica=n, incarnation=str(n), share_seconds=pace) for n, pace in enumerate(paces)]


def steps_taken(cutoff, length, step_seconds, calls=None):
    """Takes inner steps until the cutoff objects. `calls` gives the seconds after which each member calls."""
    for steps in range(length):
        seconds = steps * step_seconds
        cutoff.note(BEGAN + seconds, steps, [caller for caller, at in (calls or {}).items() if at <= seconds])
        if cutoff.would_miss(length):
            return steps
    return length


def test_a_member_that_is_known_to_be_slow_takes_the_steps_that_fit_and_at_least_one():
    for rng in map(random.Random, SEEDS):
        pace, ratio, length = rng.uniform(0.01, 40), rng.uniform(1.3, 20), rng.randint(2, 100)
        fast, slow = members(pace, pace * ratio)
        steps = steps_taken(Cutoff(slow, [fast, slow], 1, BEGAN), length, pace * ratio)
        assert steps == max(int((1 + GRACE) * length / ratio), 1)


def test_the_needed_members_take_all_steps_whatever_the_paces_have_become():
    for rng in map(random.Random, SEEDS):
        states = members(*(rng.choice([0.0, 1.0, rng.uniform(0.5, 8)]) for _ in range(rng.randint(1, 6))))
        needed = rng.randint(1, len(states))
        steps = [steps_taken(Cutoff(me, states, needed, BEGAN), 16, rng.uniform(0.5, 50)) for me in states]
        assert steps.count(16) >= needed


@pytest.mark.parametrize("paces", [(1.0, 1.2), (0.0, 4.0), (1.0, 0.0)], ids=["close", "theirs unknown", "own unknown"])
def test_a_member_that_is_not_known_to_be_slow_stops_only_when_it_is_called(paces):
    states = members(*paces)
    assert steps_taken(Cutoff(states[1], states, 1, BEGAN), 10, 4.0) == 10
    assert steps_taken(Cutoff(states[1], states, 1, BEGAN), 10, 4.0, {"0": 10.0}) == 3


def test_a_member_that_has_recovered_takes_all_steps():
    states = members(1.0, 4.0)
    assert steps_taken(Cutoff(states[1], states, 1, BEGAN), 10, 1.0) == 10


def test_the_sync_is_due_when_enough_other_members_have_called():
    states = members(1.0, 1.0, 1.0)
    calls = {"2": 0.0, "no member": 0.0, "0": 10.0, "1": 18.0}
    assert steps_taken(Cutoff(states[2], states, 2, BEGAN), 10, 4.0, calls) == 5


def test_the_grace_lets_a_member_finish_that_is_a_little_behind():
    states = members(1.0, 1.0)
    assert steps_taken(Cutoff(states[1], states, 1, BEGAN), 100, 1.03, {"0": 100.0}) == 100
    assert steps_taken(Cutoff(states[1], states, 1, BEGAN), 100, 1.2, {"0": 100.0}) == 87


def test_a_member_that_is_called_before_it_begins_still_brings_one_step():
    states = members(1.0, 1.0)
    assert steps_taken(Cutoff(states[1], states, 1, BEGAN), 10, 1.0, {"0": 0.0}) == 1
