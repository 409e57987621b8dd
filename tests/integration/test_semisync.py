import pytest

from tests.harness import FOREVER, NO_CHECKPOINTS, semi_sync, wait_until

STREAMING = semi_sync(num_fragments=2, fragment_sync_delay=1, fragment_update_alpha=0.5, should_quantize=True)


def line(job):
    return [(commit.step, commit.members) for commit in job.surviving()]


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"parallelism.data_parallel_shard_degree": 2},
        pytest.param({"parallelism.pipeline_parallel_degree": 2}, marks=pytest.mark.soak),
        pytest.param({"parallelism.tensor_parallel_degree": 2}, marks=pytest.mark.soak),
    ],
    ids=["one rank", "sharded", "pipeline", "tensor"],
)
def test_a_death_between_two_fragments_syncs_costs_the_others_nothing(new_job, layout):
    settings = STREAMING | layout | {"training.steps": 16}
    job = new_job(size=2, ranks=2 if layout else 1, settings=settings, faults=["kill:1@7"], together={11: 2})
    survivor, victim = job.start_all()
    victim.wait()
    job.wait_for("step.committed", step=10)
    job.start(1).finish()
    survivor.finish()
    assert line(job) == [(step, [0] if step in (8, 10) else [0, 1]) for step in range(2, 17, 2)]
    assert [e["fragments"] for e in job.events("step.committed", replica=0)] == [[0], [1]] * 4
    # The digests cover the outer momentum, which the victim has only by its heal.
    assert all(len(d) == 2 and len(set(d.values())) == 1 for d in job.surviving()[-1].digests.values())
    assert job.stored(16)["outer.momentum.norm.weight"].abs().sum() > 0
    job.assert_valid()


def test_stop_and_resume_at_the_end_of_a_sync_interval_is_exact(new_job):
    settings = STREAMING | {"training.steps": 14, "checkpoint.async_mode": "async"}
    hooks = [("draw_random_numbers",)]
    straight = new_job("straight", size=2, settings=settings, hooks=hooks).run()
    job = new_job(size=2, settings=settings | {"resilience.exit_interval": 8}, hooks=hooks).run()
    assert job.checkpoints() == [8]
    assert job.run().digests() == straight.digests()
    assert not job.events("run.warning", message=lambda text: "inner" in text)
    job.assert_valid()


def copy_only_after_an_interval():
    """A hook: the copy for a save is held up until the outer step has had its chance to change the state."""
    import threading
    import time

    from titan_elastic.titan.semisync_state import SemiSyncState

    has_stepped = threading.Event()

    def outer_gradient(self, *arguments, original=SemiSyncState.outer_gradient):
        if self.progress.step:
            has_stepped.set()
        return original(self, *arguments)

    def frozen(self, tensors, original=SemiSyncState.frozen):
        assert has_stepped.wait(30), "the inner steps wait for the copy"
        time.sleep(0.5)
        return original(self, tensors)

    SemiSyncState.outer_gradient, SemiSyncState.frozen = outer_gradient, frozen


@pytest.mark.slow
def test_an_async_save_is_copied_beside_the_inner_steps_and_before_the_outer_step(new_job):
    settings = semi_sync(sync_steps=2) | {"training.steps": 4, "checkpoint.interval": 2}
    blocking = new_job("blocking", settings=settings).run()
    job = new_job(settings=settings | {"checkpoint.async_mode": "async"}).run(hooks=[(copy_only_after_an_interval,)])
    ours, theirs = job.stored(2), blocking.stored(2)
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in theirs)
    assert not job.events("checkpoint.failed") and not job.events("run.warning")


def test_a_damaged_inner_state_costs_only_exactness(new_job):
    job = new_job(size=2, settings=semi_sync() | {"training.steps": 12, "resilience.exit_interval": 8}).run()
    assert "members: [0, 1]" in job.replicas[0].output and job.events("step.committed", step=8)[0]["grad_norm"] > 0
    next((job.folder / "checkpoint/inner/replica-1/step-8").glob("*.distcp")).write_bytes(b"torn")
    assert line(job.run())[-1] == (12, [0, 1])
    assert [e["replica"] for e in job.events("run.warning", message=lambda text: "inner" in text)] == [1]
    job.assert_valid()


def test_sigterm_in_the_middle_of_a_sync_interval_loses_that_interval_and_nothing_else(new_job):
    settings = semi_sync(sync_steps=6) | {"training.steps": 18}
    straight = new_job("straight", size=2, settings=settings).run()
    job = new_job(size=2, settings=settings, faults=["term:0@8", "term:1@10"]).run()
    assert job.checkpoints() == [6]
    assert [job.outcome(replica) for replica in (0, 1)] == [["interrupted", "signal"]] * 2
    assert job.run().digests() == straight.digests()
    job.assert_valid()


def test_a_replica_that_leaves_in_a_sync_interval_is_not_said_to_have_dropped(new_job):
    job = new_job(size=2, settings=semi_sync() | {"training.steps": 12}, faults=["term:1@6"]).run()
    assert line(job) == [(4, [0, 1]), (8, [0]), (12, [0])]
    assert [(e["subject"], e["reason"]) for e in job.events("replica.left")] == [(1, "signal")]
    assert not job.events("replica.dropped")
    job.assert_valid()


def test_a_newcomer_left_alone_before_its_heal_does_not_become_the_model(new_job, tmp_path):
    settings = semi_sync() | {"checkpoint.interval": 8, "debug.seed": "none", "training.steps": FOREVER}
    job = new_job(size=2, settings=settings | {"fault_tolerance.start_timeout_seconds": 0})
    donor = job.start(0, hooks=[("stall_heal", tmp_path / "serving")])
    job.wait_for("checkpoint.saved")
    job.start(1)
    wait_until((tmp_path / "serving").exists, "the heal to begin")
    donor.kill()
    loaded = job.wait_for("checkpoint.loaded", replica=1)
    job.start(0)
    job.wait_for_members([0, 1])
    job.stop()
    assert loaded["step"] >= 8
    assert job.events("step.committed", replica=1)[0]["parent"] == loaded["lineage"]
    assert job.surviving()[0].members == [0]
    job.assert_valid()


@pytest.mark.slow
def test_a_late_replica_joins_the_one_model_though_a_sync_interval_outlasts_the_quorum_deadline(new_job):
    deadlines = {"fault_tolerance.quorum_timeout_seconds": 1.5, "fault_tolerance.timeout": "1s"}
    settings = semi_sync(sync_steps=16) | NO_CHECKPOINTS | deadlines | {"debug.seed": "none", "training.steps": 48}
    job = new_job(size=2, settings=settings | {"fault_tolerance.start_timeout_seconds": 0})
    early = job.start(0, hooks=[("slow_steps", 0.25)])
    job.wait_for("replica.joined")
    job.start(1).finish()  # It waits for a round in the first two intervals, and for the slow replica in the third.
    early.finish()
    assert line(job) == [(16, [0]), (32, [0]), (48, [0, 1])]
    assert job.events("replica.healed")[0]["time"] > job.events("replica.started", replica=1)[0]["time"] + 1.5
    assert not job.events("step.rejected")
    job.assert_valid()


def test_a_failed_sync_leaves_neither_the_step_nor_the_schedule_ahead(new_job):
    settings = semi_sync() | {"training.steps": 16, "fault_tolerance.min_replica_size": 2}
    clean = new_job("clean", size=2, settings=settings).run()
    job = new_job(size=2, settings=settings)
    for replica in [job.start(0), job.start(1, hooks=[("fail_outer_reduction", 2)])]:
        replica.finish()
    assert job.events("step.rejected", replica=1, step=8)
    assert [(c.step, c.lr, c.total_tokens) for c in job.surviving()] == [
        (c.step, c.lr, c.total_tokens) for c in clean.surviving()
    ]
    job.assert_valid()


def test_a_member_keeps_its_sync_interval_while_it_heals_the_peer_that_it_needs(new_job):
    settings = STREAMING | {"training.steps": 8, "fault_tolerance.min_replica_size": 2}
    job = new_job(size=2, settings=settings, faults=["kill:1@4"])
    survivor, victim = job.start_all()
    victim.wait()
    job.start(1).finish()
    survivor.finish()
    assert line(job) == [(step, [0, 1]) for step in (2, 4, 6, 8)]
    assert [e["step"] for e in job.events("replica.healed")] == [2]
    job.assert_valid()


def test_each_replica_judges_its_own_inner_steps(new_job):
    settings = semi_sync() | {"training.steps": 12, "resilience.check_for_spiky_loss": True}
    job = new_job(size=2, settings=settings, faults=["poison:0@3", "spike:1@6", "nan:1@10"]).run()
    trips = [(e["replica"], e["step"], e["reason"], e["action"]) for e in job.events("guard.tripped")]
    assert trips == [(0, 3, "nan", "skip"), (1, 6, "spiky_loss", "skip")]
    assert [e["step"] for e in job.events("rank.suspect")] == [10]
    assert line(job) == [(step, [0, 1]) for step in (4, 8, 12)]
    job.assert_valid()


@pytest.mark.parametrize(("factor", "reason"), [(100.0, "large_grads"), (float("nan"), "nan")])
def test_all_members_judge_the_outer_gradient_and_the_innocent_keep_their_sync_interval(new_job, factor, reason):
    settings = semi_sync() | {"training.steps": 16, "resilience.check_for_large_grads": True}
    job = new_job(size=2, settings=settings, together={13: 2})
    for replica in [job.start(0), job.start(1, hooks=[("scale_live_weights", 12, factor)])]:
        replica.finish()
    assert {(e["replica"], e["subject"], e["reason"]) for e in job.events("guard.tripped", step=12)} == {
        (0, 1, reason),
        (1, 1, reason),
    }
    assert line(job) == [(4, [0, 1]), (8, [0, 1]), (12, [0]), (16, [0, 1])]
    job.assert_valid()


@pytest.mark.parametrize("action", ["rollback", "abort"])
def test_an_inner_trip_can_roll_back_or_stop_the_whole_job(new_job, action):
    settings = STREAMING | {"training.steps": 12, "guards.nan_action": action, "checkpoint.interval": 4}
    job = new_job(size=2, settings=settings, faults=["poison:1@7"], together={5: 2})
    assert [replica.wait() for replica in job.start_all()] == [int(action == "abort")] * 2
    if action == "abort":
        assert (job.outcome(0), job.checkpoints()[-1]) == (["fatal", "guard"], 6)
    else:
        assert [(e["from_step"], e["step"]) for e in job.events("run.rolled_back")] == [(6, 4)]
    job.assert_valid()


@pytest.mark.parametrize("fault", ["hang", pytest.param("freeze", marks=pytest.mark.soak)])
def test_the_monitor_ends_a_replica_that_hangs_in_its_first_round(new_job, fault):
    watched = {"resilience.enable_ft_package": True, "resilience.inprocess_restart": True}
    settings = semi_sync() | watched | {"training.steps": 8, "monitor.step_timeout_seconds": 3}
    job = new_job(size=2, settings=settings, faults=[f"{fault}:1@3"], together={5: 2}).run()
    assert [(e["replica"], e["step"]) for e in job.events("rank.hung")] == [(1, 3)]
    assert line(job) == [(4, [0]), (8, [0, 1])]
    job.assert_valid()


def test_a_run_can_change_its_method_at_a_checkpoint(new_job):
    job = new_job(size=2, settings={"training.steps": 15, "resilience.exit_interval": 6}).run()
    job.run(settings=semi_sync()).run()
    assert [commit.step for commit in job.surviving()] == [*range(1, 7), 8, 12, 13, 14, 15]
    job.assert_valid()


def test_fragments_that_leave_a_weight_out_are_refused(new_job):
    job = new_job(size=1, settings=semi_sync(module_fqns_per_model_fragment=[["tok_embeddings"], ["layers", "output"]]))
    replica = job.start()
    assert replica.wait() == 2
    assert "leaves out norm" in replica.output


def test_a_majority_that_the_lighthouse_lets_go_ahead_waits_for_a_member_in_its_sync_interval(new_job, tmp_path):
    from titan_elastic.runtime.extension import torchft_extension

    hasty = torchft_extension().LighthouseServer(bind="127.0.0.1:0", min_replicas=1, join_timeout_ms=100)
    settings = semi_sync() | {"training.steps": 8, "fault_tolerance.start_timeout_seconds": 0, "debug.seed": "none"}
    job = new_job(size=3, settings=settings, lighthouse=f"127.0.0.1:{hasty.address().split(':')[-1]}", together={5: 3})
    replicas = [job.start(0, hooks=[("hold_step", 2, tmp_path / "go")])]
    job.wait_for("leg.progressed")
    replicas += [job.start(1), job.start(2)]
    job.wait_for("quorum.waiting", reason=lambda text: "waiting for replica 0 at" in text)
    (tmp_path / "go").touch()
    for replica in replicas:
        replica.finish()
    hasty.shutdown()
    assert [(e["step"], e["members"]) for e in job.events("step.committed", step=4)] == [(4, [0])]
    job.assert_valid()
