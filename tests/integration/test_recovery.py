"""Hangs, crashed ranks, stragglers and a lost lighthouse."""

import json
import signal
import time
from pathlib import Path

import pytest

from tests.harness import FOREVER, NO_CHECKPOINTS, ROOT, wait_until

RESTART = {"resilience.inprocess_restart": True}
MONITOR = {"resilience.enable_ft_package": True, "monitor.step_timeout_seconds": 2}
HAND_STARTED = {"fault_tolerance.heartbeat_timeout_ms": 5000}
ANY = {"rank": lambda _: True}


@pytest.mark.parametrize(
    ("fault", "hook", "frame"),
    [("hang:1@5", None, "_fire"), ("freeze:1@5", None, "_fire"), (None, ("stick", 5, "gil"), "in act")],
    ids=["blocked", "stopped", "holding-the-gil"],
)
def test_a_hung_replica_is_named_ended_and_replaced_and_its_victim_is_left_alone(new_job, fault, hook, frame):
    settings = RESTART | MONITOR | {"training.steps": 10}
    job = new_job(size=2, settings=settings, faults=[fault] if fault else [], together={8: 2})
    # The victim's own deadline is the shorter, so only the waiting is what spares it.
    for replica in [job.start(0, {"monitor.step_timeout_seconds": 1.5}), job.start(1, hooks=[hook] if hook else [])]:
        replica.finish()
    (hung,) = job.events("rank.hung", **ANY)
    assert (hung["replica"], hung["rank"], hung["step"], hung["section"], hung["device"]) == (1, 0, 5, "step", "cpu")
    assert hung["host"] and "monitor.step_timeout_seconds" in hung["reason"]
    stacks = Path(hung["stacks"]).read_text()
    assert frame in stacks and "_run_passes" in stacks
    assert [event["subject"] for event in job.events("replica.restarted")] == [1]
    assert job.surviving()[-1].members == [0, 1]
    job.assert_valid()


@pytest.mark.slow
def test_of_two_ranks_the_stuck_one_is_named_and_not_the_one_that_waits_for_it(new_job):
    job = new_job(ranks=2, settings=MONITOR)
    replica = job.start(hooks=[("stick_before_forward", 4, 1)])
    assert replica.wait() == 1
    assert [event["rank"] for event in job.events("rank.hung", **ANY)] == [1]
    assert len(list((job.folder / "stacks").iterdir())) == 2
    assert job.outcome() == ["failed", "hung"]


def test_a_hang_in_validation_is_named_as_that(new_job):
    held_out = {"validation.enable": True, "validation.dataset_path": ROOT / "tests/fixtures/data.jsonl"}
    job = new_job(
        settings=MONITOR
        | held_out
        | {"validation.freq": 2, "validation.steps": 1, "monitor.validation_timeout_seconds": 1}
    )
    replica = job.start(hooks=[("stick_in_validation", 4)])
    assert replica.wait() == 1
    assert job.events("rank.hung")[0]["section"] == "validation"
    assert "validate step:  2" in replica.output


@pytest.mark.soak
def test_a_long_save_heal_or_garbage_collection_is_left_alone(new_job):
    short = {"monitor.other_timeout_seconds": 5, "monitor.step_timeout_seconds": 2, "fault_tolerance.timeout": "20s"}
    settings = MONITOR | short | {"training.steps": 6, "fault_tolerance.start_timeout_seconds": 0}
    job = new_job(size=2, ranks=2, settings=settings, together={3: 2}, hooks=[("slow_saves_and_heals", 6)])
    first = job.start(0, hooks=[("stick", 4, "collect", 1)])
    job.wait_for("step.committed", step=2)
    job.start(1).finish()
    first.finish()
    assert job.events("replica.healed")[0]["seconds"] > 6 and job.events("checkpoint.saved")[0]["seconds"] > 6
    assert job.events("step.committed", step=4)[0]["seconds"] > 5
    assert not job.events("rank.hung", **ANY) and not job.events("step.rejected") and not job.events("replica.dropped")


@pytest.mark.slow
def test_learned_deadlines_end_a_hang_and_are_kept_across_launches(new_job):
    learning = {
        "resilience.calc_ft_timeouts": True,
        "monitor.min_timeout_seconds": 2,
        "monitor.step_timeout_seconds": 9999,
    }
    job = new_job(settings=MONITOR | learning | {"training.steps": 40}).run(settings={"resilience.exit_interval": 20})
    assert json.loads((job.folder / "job" / "timeouts" / "replica-0.json").read_text())["longest"]["step"] > 0
    job.faults = ["hang:0@23"]
    assert job.start().wait() == 1
    assert "resilience.calc_ft_timeouts" in job.events("rank.hung")[0]["reason"]


@pytest.mark.parametrize(("ranks", "hook"), [(1, ("stick", 5, "segfault")), (2, ("stick", 5, "kill", 1))])
def test_a_crashed_rank_restarts_its_replica_in_the_same_workers_which_heals(new_job, ranks, hook):
    job = new_job(size=2, ranks=ranks, settings=RESTART | {"training.steps": 10}, together={8: 2})
    for replica in [job.start(0), job.start(1, hooks=[hook])]:
        replica.finish()
    (failed,) = job.events("rank.failed", **ANY)
    assert (failed["replica"], failed["rank"], failed["step"]) == (1, ranks - 1, 5)
    assert ("SIGSEGV" if ranks == 1 else "SIGKILL") in failed["reason"]
    assert len(job.events("replica.healed", replica=1, **ANY)) == ranks
    job.assert_valid()


def test_alone_a_restart_loads_the_newest_checkpoint(new_job):
    settings = RESTART | {"fault_tolerance.enable": False, "resilience.auto_continue_train": False}
    job = new_job(
        ranks=2, settings=settings | {"checkpoint.interval": 4, "training.steps": 8}, faults=["raise:0@7"]
    ).run()
    assert [event["step"] for event in job.events("checkpoint.loaded")] == [4]
    assert [(event["from_step"], event["step"]) for event in job.events("run.rolled_back")] == [(6, 4)]
    job.assert_valid()


def test_the_same_failure_at_the_same_step_stops_the_job_with_that_error(new_job):
    job = new_job(settings=RESTART)
    replica = job.start(hooks=[("always_raise", 3)])
    assert replica.wait() == 1
    assert "error: The same failure 3 times running, at step 3: ValueError: the same bug" in replica.output
    assert job.outcome() == ["fatal", "repeated_failure"]


def test_restarts_have_a_limit(new_job):
    job = new_job(settings=RESTART | {"resilience.max_restarts": 1})
    assert job.start(hooks=[("always_raise",)]).wait() == 1
    assert (job.outcome(), len(job.events("replica.restarted"))) == (["failed", "restart_limit"], 1)


def test_a_signal_to_one_supervisor_saves_and_restarts_nothing(new_job):
    job = new_job(ranks=2, settings=RESTART | {"training.steps": FOREVER})
    replica = job.start()
    job.wait_for("step.committed", step=3)
    replica.signal(signal.SIGTERM, rank=1)
    replica.finish()
    assert job.checkpoints() == [job.surviving()[-1].step] and not job.events("replica.restarted")


@pytest.mark.soak
def test_where_an_import_initialised_cuda_the_trainer_does_its_own_imports(new_job):
    settings = RESTART | {"model.flavor": "debugmodel", "training.steps": 2}
    job = new_job(settings=settings, faults=["kill:0@2"]).run(hooks=[("driver_is_initialised",)])
    assert "each restart will import TorchTitan again" in job.replicas[0].output
    assert len(job.events("replica.restarted")) == 1


@pytest.mark.parametrize("keep", [True, False])
def test_survivors_reduce_the_same_gradients_again_unless_memory_is_short(new_job, keep):
    # Had either survivor waited out the collective's deadline, the test would not finish.
    settings = {"fault_tolerance.timeout": "900s", "comm.train_timeout_seconds": 1000, "training.steps": 6}
    job = new_job(size=3, settings=settings | {"fault_tolerance.keep_gradients": keep}, faults=["kill:2@4"])
    survivors = [
        job.start(replica, hooks=[("count_passes", str(job.scratch / f"passes-{replica}"))]) for replica in (0, 1)
    ]
    job.start(2)
    for survivor in survivors:
        survivor.finish()
    assert [(job.scratch / f"passes-{replica}").stat().st_size for replica in (0, 1)] == [6 if keep else 7] * 2
    job.assert_valid()


def test_members_train_and_survive_a_crash_with_no_lighthouse_and_admit_a_newcomer_once_it_is_back(new_job):
    job = new_job(size=3, settings={"training.steps": FOREVER} | HAND_STARTED)
    leader = job.start_all()[0]
    job.wait_for_members([0, 1, 2])
    job.lighthouse.kill()
    job.wait_for("run.warning", replica=1, message=lambda message: job.address in message)
    job.wait_for_members([0, 1, 2])
    assert not job.events("step.rejected") and not job.events("replica.dropped")
    leader.kill()
    job.wait_for_members([1, 2])
    job.start(0)
    job.wait_for("quorum.waiting", replica=0, reason=lambda reason: "lighthouse" in reason)
    wait_until(job.lighthouse.revive, "the lighthouse")
    job.wait_for_members([0, 1, 2])
    job.stop()
    assert not job.events("run.rolled_back")
    job.assert_valid()


@pytest.mark.parametrize(("victim", "ranks"), [(0, 1), (1, 2)])
def test_the_survivor_of_two_does_not_wait_for_the_heartbeat_of_one_that_crashed(new_job, victim, ranks):
    # Had it waited, the test would not finish.
    settings = {"fault_tolerance.heartbeat_timeout_ms": 800_000, "training.steps": 8}
    job = new_job(size=2, ranks=ranks, settings=settings)
    replicas = [job.start(each, hooks=[("stick", 5, "kill", ranks - 1)] * (each == victim)) for each in (0, 1)]
    replicas[victim].wait()
    replicas[1 - victim].finish()
    assert [commit.members for commit in job.surviving()] == [[0, 1]] * 4 + [[1 - victim]] * 4
    job.assert_valid()


@pytest.mark.slow
def test_a_replica_that_has_no_majority_and_no_lighthouse_saves_and_exits_at_the_deadline_with_the_reason(new_job):
    settings = {"fault_tolerance.quorum_timeout_seconds": 6, "fault_tolerance.timeout": "2s"}
    job = new_job(size=2, settings={"training.steps": FOREVER} | settings)
    survivor, frozen = job.start_all()
    job.wait_for("step.committed", step=3)
    job.lighthouse.kill()
    frozen.signal(signal.SIGSTOP)
    assert survivor.wait() == 1
    assert "fault_tolerance.quorum_timeout_seconds" in survivor.output and job.address in survivor.output
    assert job.checkpoints() == [job.events("step.committed", replica=0)[-1]["step"]]
    assert {tuple(event["members"]) for event in job.events("step.committed")} == {(0, 1)}


def test_with_the_defaults_for_several_hosts_a_stall_of_two_seconds_drops_no_one(new_job):
    job = new_job(size=2, settings={"training.steps": FOREVER} | HAND_STARTED)
    stalled = job.start_all()[1]
    job.wait_for("step.committed", step=3)
    stalled.signal(signal.SIGSTOP)
    time.sleep(2)  # The fault itself.
    stalled.signal(signal.SIGCONT)
    job.wait_for_members([0, 1])
    assert not job.events("step.rejected") and not job.events("replica.dropped")


@pytest.mark.parametrize("evict", [False, True])
def test_a_straggler_is_named_with_its_ratio_and_evicted_if_asked(new_job, evict):
    settings = {"monitor.evict_stragglers": evict, "monitor.straggler_steps": 10, "training.steps": FOREVER}
    job = new_job(size=2, settings=settings, faults=["slow:1@3"])
    straggler = job.start_all()[1]
    slow = job.wait_for("replica.slow")
    assert (slow["subject"], slow["device"]) == (1, "cpu") and slow["ratio"] >= 2 and slow["host"]
    if evict:
        assert straggler.wait() == 1 and job.outcome(1) == ["failed", "evicted"]
        assert job.wait_for("replica.left", subject=1)["reason"] == "evicted"
    job.wait_for_members([0] if evict else [0, 1])
    assert not job.events("step.rejected")


@pytest.mark.parametrize(("step", "key"), [(1, "comm.init_timeout_seconds"), (3, "comm.train_timeout_seconds")])
@pytest.mark.slow
def test_each_comm_timeout_ends_its_wait_and_is_named(new_job, step, key):
    timeouts = {"comm.init_timeout_seconds": 9999, "comm.train_timeout_seconds": 9999, key: 4}
    job = new_job(ranks=2, settings=NO_CHECKPOINTS | timeouts | {"fault_tolerance.enable": False})
    replica = job.start(hooks=[("stick_before_forward", step, 1)])
    assert replica.wait() == 1
    assert key in job.events("run.exited")[0]["message"]


def test_a_frozen_peer_is_waited_out_by_the_named_timeout_and_cannot_corrupt_the_job_when_it_wakes(new_job):
    job = new_job(size=2, settings={"fault_tolerance.timeout": "1s"}, faults=["freeze:1@5"], together={12: 2})
    clean = new_job("clean", size=2, faults=["kill:1@5"], settings={"resilience.exit_interval": 11})
    survivor, frozen = job.start_all()
    assert "fault_tolerance.process_group_timeout_ms" in job.wait_for("step.rejected", replica=0, step=5)["reason"]
    job.wait_for("step.committed", step=11)
    frozen.signal(signal.SIGCONT)
    survivor.finish()
    frozen.finish()
    clean.start_all()[0].finish()
    assert job.digests()[11] == clean.digests()[11]
    assert [event["step"] for event in job.events("step.committed", replica=1)] == [1, 2, 3, 4, *range(12, 21)]
    job.assert_valid()
