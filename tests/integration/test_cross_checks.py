"""Cross-checks, with real replicas."""

import socket

import pytest

from tests.harness import semi_sync
from tests.integration.test_exact import RANDOM, assert_same, shares
from tests.integration.test_spares import SPARE, STEP

SLOW, SOAK = pytest.mark.slow, pytest.mark.soak
CHECKED = {
    "guards.cross_check_interval": 4,
    "debug.deterministic": True,
    "checkpoint.interval": 3,
    "checkpoint.keep_latest_k": 1,
    "training.steps": 24,
}


def start_with_a_spare(job):
    """A whole group looks for newcomers only every 2 s, so a spare that missed the first quorum would miss checks."""
    spare = job.start(2, settings=SPARE)
    job.wait_for("quorum.waiting", replica=2)
    return [*job.start_all(), spare]


def run_without(job, culprit, replicas=None):
    """Runs a job that has to evict that replica, and gives the event that says so."""
    replicas = replicas or job.start_all()
    for number, replica in enumerate(replicas):
        replica.wait() if number == culprit else replica.finish()
    assert job.outcome(culprit) == ["failed", "evicted"] and socket.gethostname() in replicas[culprit].output
    found = job.events("replica.corrupt")
    assert {(each["subject"], each["host"], each["device"]) for each in found} == {
        (culprit, socket.gethostname(), "cpu")
    }
    job.assert_valid()
    return found[0]


def test_a_corrupt_replica_is_evicted_and_an_exact_run_ends_in_the_clean_bits(new_job):
    settings = CHECKED | shares(4)
    job = new_job(size=3, settings=settings, faults=["corrupt:2@7"], hooks=[RANDOM])
    found = run_without(job, 2)
    cleared = max(each["step"] for each in job.events("cross_check.passed") if 2 in each["replicas"])
    (rollback,) = job.events("run.rolled_back", cause="corrupt")
    assert rollback["step"] < cleared < 7 < found["step"] <= 7 + 3 * 4 and found["decided_by"] == "majority"
    assert_same(job, new_job("clean", size=1, settings=shares(4) | {"training.steps": 24}, hooks=[RANDOM]).run())


@SOAK
@pytest.mark.parametrize(
    ("batch", "ranks", "keeps"), [("elastic", 1, True), ("elastic", 1, False), ("fixed", 1, True), ("elastic", 2, True)]
)
def test_every_kind_of_batch_goes_back_and_trains_the_same_steps_again(new_job, batch, ranks, keeps):
    settings = CHECKED | {"fault_tolerance.global_batch": batch, "training.global_batch_size": 12 * ranks}
    settings["fault_tolerance.keep_gradients"] = keeps
    hooks = [RANDOM, ("draw_in_the_optimizer",)]
    job = new_job(size=3, ranks=ranks, settings=settings, faults=["corrupt:1@10"], hooks=hooks)
    run_without(job, 1)
    assert [commit.step for commit in job.surviving()] == list(range(1, 25)) and not job.events("data.skipped")
    (rollback,) = job.events("run.rolled_back")
    assert rollback["step"] < 10 and all(commit.members == [0, 2] for commit in job.surviving()[rollback["step"] :])


@SOAK
@pytest.mark.parametrize(("step", "goes_back"), [(1, False), (2, True), (22, True), (24, True)])
def test_a_fault_in_the_first_or_the_last_steps_is_caught_too(new_job, step, goes_back):
    job = new_job(size=3, settings=CHECKED | shares(3), faults=[f"corrupt:0@{step}"])
    run_without(job, 0)
    assert bool(job.events("run.rolled_back")) == goes_back
    assert_same(job, new_job("clean", size=1, settings=shares(3) | {"training.steps": 24}).run())


@SLOW
def test_members_are_checked_in_turn_by_a_spare_and_a_member_decides(new_job):
    job = new_job(size=2, settings=CHECKED, faults=["corrupt:1@14"], hooks=[STEP, RANDOM], together={1: 2})
    found = run_without(job, 1, start_with_a_spare(job))
    checks = [each for each in job.events("cross_check.passed") if each["step"] > 5 and each["time"] < found["time"]]
    assert [(each["subject"], each["replicas"]) for each in checks[:2]] == [(0, [0, 2]), (1, [1, 2])]
    assert found["step"] == 21 and job.surviving()[-1].members == [0, 2]


@SOAK
def test_a_corrupt_spare_is_evicted_and_no_step_is_lost(new_job):
    job = new_job(size=2, settings=CHECKED, faults=["corrupt:2@6"], hooks=[STEP])
    run_without(job, 2, start_with_a_spare(job))
    assert not job.events("run.rolled_back") and all(commit.members == [0, 1] for commit in job.surviving())


@SOAK
def test_of_two_replicas_a_replay_shows_the_one_that_erred_once(new_job):
    job = new_job(size=2, settings=CHECKED | shares(2))
    replicas = [job.start(0), job.start(1, hooks=[("scale_results", 1.01, 9, 9, None, True)])]
    assert run_without(job, 1, replicas)["decided_by"] == "replay"
    assert_same(job, new_job("clean", size=1, settings=shares(2) | {"training.steps": 24}).run())


@SOAK
def test_two_replicas_that_stay_apart_stop_the_job_and_a_third_decides_at_the_relaunch(new_job):
    settings, options = CHECKED | shares(3), {"faults": ["corrupt:1@7"]}
    job = new_job(size=2, settings=settings, **options)
    for replica in job.start_all():
        assert replica.wait() == 1
        assert all(f"replica {each} (cpu on {socket.gethostname()})" in replica.output for each in (0, 1))
    assert job.outcome(0) == job.outcome(1) == ["fatal", "corrupt"] and job.checkpoints() == [3]
    assert not job.events("replica.corrupt")
    relaunched = new_job(size=3, settings=settings, **options)
    run_without(relaunched, 1)
    assert_same(relaunched, new_job("clean", size=1, settings=shares(3) | {"training.steps": 24}).run())


@SOAK
def test_two_replicas_that_stay_apart_wait_for_the_third_that_is_away(new_job):
    job = new_job(size=3, settings=CHECKED | shares(3), faults=["kill:2@6", "corrupt:1@7"])
    first, second, third = job.start_all()
    third.wait()
    job.wait_for("quorum.waiting", reason=lambda reason: "another replica has to decide" in reason)
    assert run_without(job, 1, [first, second, job.start(2)])["decided_by"] == "majority"
    assert_same(job, new_job("clean", size=1, settings=shares(3) | {"training.steps": 24}).run())


@SOAK
@pytest.mark.parametrize("more", [{}, shares(5)], ids=["elastic", "exact"])
def test_a_thousand_checks_with_a_kill_among_them_raise_no_false_alarm(new_job, more):
    every_step = {"guards.cross_check_interval": 1, "training.steps": 1000, "checkpoint.interval": 200}
    job = new_job(size=3, settings=CHECKED | every_step | more, faults=["kill:1@300"], hooks=[RANDOM])
    first, victim, third = job.start_all()
    victim.wait(600)
    for replica in (job.start(1), first, third):
        replica.finish(900)
    assert len(job.events("cross_check.passed")) == 1000 and not job.events("cross_check.failed")
    assert job.surviving()[-1].members == [0, 1, 2]
    job.assert_valid()


@SOAK
@pytest.mark.parametrize(
    ("more", "ranks"), [({}, 1), ({}, 2), (shares(4), 1), (semi_sync(), 1)], ids=["one rank", "two", "exact", "diloco"]
)
def test_torchtitans_replay_evicts_a_replica_before_its_wrong_gradient_is_used(new_job, more, ranks):
    settings = more | {"guards.replay_steps": -1, "debug.deterministic": True, "training.steps": 12}
    job = new_job(size=2, ranks=ranks, settings=settings)
    replicas = [job.start(0), job.start(1, hooks=[("err_once_in_backward", 6)])]
    assert run_without(job, 1, replicas)["step"] == 6 and "computed step 6 twice" in replicas[1].output
    assert not job.events("run.rolled_back") and next(c.members for c in job.surviving() if c.step > 5) == [0]


@SOAK
def test_torchtitans_replay_of_the_first_steps_changes_no_bit(new_job):
    settings = shares(2) | {"training.steps": 12}
    job = new_job(size=2, settings=settings | {"guards.replay_steps": 2}, faults=["kill:1@5"], together={8: 2})
    survivor, victim = job.start_all(hooks=[RANDOM])
    victim.wait()
    job.start(1, hooks=[RANDOM]).finish()
    survivor.finish()
    assert_same(job, new_job("clean", size=1, settings=settings, hooks=[RANDOM]).run())
