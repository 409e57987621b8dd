import math

import pytest

from tests.harness import ROOT

NAN = float("nan")
# On data with no outliers of its own.
OUTLIERS = {
    "training.dataset_path": ROOT / "tests/fixtures/data.jsonl",
    "resilience.check_for_spiky_loss": True,
    "resilience.check_for_large_grads": True,
    "guards.warmup_steps": 8,
}
ANY = {"rank": lambda _: True}
LAYOUTS = {
    "one-rank": (2, 1, {}),
    "fsdp": (2, 2, {}),
    "off": (0, 2, {"fault_tolerance.enable": False}),
    "tensor": (0, 2, {"parallelism.tensor_parallel_degree": 2}),
    "pipeline": (0, 2, {"parallelism.pipeline_parallel_degree": 2}),
}


def indexes(job, stream):
    return [key[2] for commit in job.surviving() for key in commit.reads if key[1] == stream]


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=pytest.mark.soak if name in ("off", "tensor") else ()) for name in LAYOUTS]
)
def test_a_transient_nan_changes_nothing_and_a_poisoned_batch_or_a_spike_is_skipped_by_all(new_job, layout):
    size, ranks, more = LAYOUTS[layout]
    victim, settings = max(size - 1, 0), OUTLIERS | more | {"training.steps": 13}
    clean = new_job("clean", size=size, ranks=ranks, settings=settings).run(settings={"resilience.exit_interval": 5})
    faults = [f"nan:{victim}@3", f"poison:{victim}@6", f"spike:{victim}@11"]
    job = new_job(size=size, ranks=ranks, settings=settings, faults=faults).run()

    source = 1 if layout == "pipeline" else 0
    assert job.digests()[5] == clean.digests()[5]
    assert [(e["replica"], e["rank"], e["step"]) for e in job.events("rank.suspect", **ANY)] == [(victim, source, 3)]
    for replica in range(max(size, 1)):
        for rank in range(ranks):
            trips = job.events("guard.tripped", replica=replica, rank=rank)
            assert [(e["step"], e["reason"], e["action"], e["subject"]) for e in trips] == [
                (6, "nan", "skip", victim),
                (11, "spiky_loss", "skip", victim),
                (11, "large_grads", "skip", victim),
            ]
    poisoned, spike, _ = job.events("guard.tripped", replica=0)
    assert (poisoned["subject_rank"], poisoned["value"]) == (source, "nan") and spike["value"] > spike["threshold"]
    used = {read[2] for commit in job.surviving() for read in commit.reads.values()}
    assert poisoned["batches"] and not used & {*poisoned["batches"], *spike["batches"]}
    assert len(job.surviving()) == 13 and all(math.isfinite(commit.loss) for commit in job.surviving())
    assert size < 2 or indexes(job, 0) == list(range(13))
    job.assert_valid()


def test_a_nan_that_fsdp_spreads_is_traced_to_its_rank_and_repeats_evict_the_replica(new_job):
    job = new_job(size=2, ranks=2, settings={"training.steps": 8})
    healthy, flaky = job.start(0), job.start(1, hooks=[("scale_results", NAN, 3, 99, 1, True)])
    assert flaky.wait() == 1 and job.outcome(1) == ["failed", "evicted"]
    healthy.finish()
    assert [(e["replica"], e["rank"], e["step"]) for e in job.events("rank.suspect", **ANY)] == [
        (1, 1, s) for s in (3, 4, 5)
    ]
    assert [commit.members for commit in job.surviving()] == [[0, 1]] * 5 + [[0]] * 3
    assert not job.events("guard.tripped")
    job.assert_valid()


def test_garbage_from_a_failed_collective_is_no_ones_fault(new_job):
    job = new_job(size=2, settings={"fault_tolerance.keep_gradients": False, "training.steps": 6})
    for replica in [job.start(0), job.start(1, hooks=[("fail_reduction", 4, 0, False)])]:
        replica.finish()
    assert job.events("step.rejected") and not job.events("guard.tripped") and not job.events("rank.suspect")
    job.assert_valid()


def test_too_many_skips_in_a_row_stop_the_job_for_good(new_job):
    settings = {"guards.max_skips_in_a_row": 3, "resilience.inprocess_restart": True}
    job = new_job(size=2, settings=settings, hooks=[("scale_results", NAN, 5)])
    assert [replica.wait() for replica in job.start_all()] == [1, 1]
    assert [event["action"] for event in job.events("guard.tripped", replica=0, subject=1)] == ["skip"] * 3 + ["abort"]
    assert [job.outcome(replica) for replica in (0, 1)] == [["fatal", "guard"]] * 2
    assert job.checkpoints() == [4] and not job.events("replica.restarted")


def test_warn_applies_the_step_and_abort_stops_before_it(new_job):
    actions = {"guards.spiky_loss_action": "warn", "guards.large_grads_action": "warn", "guards.nan_action": "abort"}
    job = new_job(settings=OUTLIERS | actions, faults=["spike:0@10", "poison:0@12"])
    assert job.start().wait() == 1
    assert [(e["step"], e["action"]) for e in job.events("guard.tripped")] == [
        (10, "warn"),
        (10, "warn"),
        (12, "abort"),
    ]
    assert indexes(job, 0) == list(range(11)) and job.outcome() == ["fatal", "guard"]


def test_a_rollback_goes_back_to_the_checkpoint_and_past_the_batches_since(new_job):
    settings = {"guards.nan_action": "rollback", "checkpoint.interval": 5, "training.steps": 12}
    job = new_job(size=2, settings=settings, faults=["poison:1@9"]).run()
    assert [(e["from_step"], e["step"], e["cause"]) for e in job.events("run.rolled_back")] == [(8, 5, "guard")]
    assert indexes(job, 0) == [*range(5), *range(8, 15)] and indexes(job, 1) == [*range(5), *range(9, 16)]
    job.assert_valid()


def test_the_window_survives_a_heal_and_a_resume_and_membership_is_no_spike(new_job):
    faults = ["kill:1@9", "spike:1@12", "spike:0@15"]
    job = new_job(size=2, settings=OUTLIERS | {"resilience.exit_interval": 14}, faults=faults, together={12: 2})
    survivor, victim = job.start_all()
    victim.wait()
    job.wait_for("step.committed", step=11)
    job.start(1).finish()
    survivor.finish()
    job.run()
    trips = [job.events("guard.tripped", replica=replica, reason="spiky_loss") for replica in (0, 1)]
    assert [[(e["step"], e["subject"]) for e in own] for own in trips] == [[(12, 1), (15, 0)]] * 2
    assert [e["threshold"] for e in trips[0]] == [e["threshold"] for e in trips[1]]
    assert {event["step"] for event in job.events("guard.tripped")} == {12, 15}
    job.assert_valid()


@pytest.mark.parametrize("action", ["skip", "rollback"])
def test_a_lasting_shift_does_not_stall_the_run(new_job, action):
    settings = OUTLIERS | {"guards.spiky_loss_action": action, "checkpoint.interval": 11}
    job = new_job(settings=settings, hooks=[("scale_results", 10, 12)]).run()
    assert [e["action"] for e in job.events("guard.tripped", reason="spiky_loss")] == [action] * 3 + ["warn"]
    assert len(job.surviving()) == 20
    job.assert_valid()


def test_one_flipped_bit_is_outvoted_and_healed(new_job):
    job = new_job(size=3, settings={"fault_tolerance.digest_interval": 5, "training.steps": 12}, together={11: 3})
    for replica in [job.start(0, hooks=[("spoil_weight", 7, "bit")]), job.start(1), job.start(2)]:
        replica.finish()
    assert [(event["step"], event["subjects"]) for event in job.events("replica.diverged", replica=1)] == [(10, [0])]
    assert [(event["replica"], event["step"]) for event in job.events("replica.healed")] == [(0, 10)]
    assert len(job.digests()[10][0]) == 2 and len(job.digests()[12][0]) == 1
    job.assert_valid()


def test_a_nan_weight_is_healed_and_costs_no_batch(new_job):
    settings = {"fault_tolerance.digest_interval": 100, "training.steps": 8}
    clean = new_job("clean", size=2, settings=settings).run()
    job = new_job(size=2, settings=settings, together={5: 2})
    for replica in [job.start(0, hooks=[("spoil_weight", 4, "nan")]), job.start(1)]:
        replica.finish()
    assert [(event["replica"], event["donor"]) for event in job.events("replica.healed")] == [(0, 1)]
    assert job.digests()[8] == clean.digests()[8] and not job.events("guard.tripped")


def test_non_finite_state_is_never_saved(new_job):
    settings = {"fault_tolerance.digest_interval": 100, "checkpoint.interval": 4, "training.steps": 8}
    clean = new_job("clean", settings=settings).run()
    job = new_job(settings=settings).run(hooks=[("spoil_weight", 8, "inf")])
    assert [(event["from_step"], event["step"]) for event in job.events("run.rolled_back")] == [(8, 4)]
    assert [e["digest"] for e in job.events("checkpoint.saved")] == [
        e["digest"] for e in clean.events("checkpoint.saved")
    ]
