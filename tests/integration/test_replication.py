import json
import signal

import pytest

from tests.harness import FOREVER, NO_CHECKPOINTS


@pytest.mark.parametrize(("victim", "ranks"), [(1, 1), (0, 1), (1, 2)])
def test_a_killed_replica_rejoins_and_ends_bit_identical(new_job, victim, ranks):
    settings = NO_CHECKPOINTS | {"ema.decays": [0.9]}
    job = new_job(size=2, ranks=ranks, settings=settings, faults=[f"kill:{victim}@5"], together={12: 2})
    replicas = job.start_all()
    assert replicas[victim].wait() == -signal.SIGKILL
    job.wait_for("step.committed", step=11)
    job.start(victim).finish()
    replicas[1 - victim].finish()

    run = job.surviving()
    assert [c.members for c in run] == [[0, 1]] * 4 + [[1 - victim]] * 7 + [[0, 1]] * 9
    assert [len(d) for d in run[-1].digests.values()] == [2] * ranks
    assert all(len(digests) == 1 for digests in job.digests()[20].values())
    assert run[-1].loss < run[0].loss
    assert [(e["subject"], e["step"]) for e in job.events("replica.dropped")] == [(victim, 4)]
    assert [(e["replica"], e["donor"], e["step"]) for e in job.events("replica.healed")] == [(victim, 1 - victim, 11)]
    job.assert_valid()


@pytest.mark.parametrize(
    "settings",
    [
        {"parallelism.tensor_parallel_degree": 2},
        {"parallelism.pipeline_parallel_degree": 2},
        pytest.param({"parallelism.data_parallel_replicate_degree": 2}, marks=pytest.mark.soak),
        pytest.param(
            {"model.name": "qwen3", "model.flavor": "debugmodel", "optimizer.lr": 0.001}, marks=pytest.mark.soak
        ),
    ],
    ids=["tensor", "pipeline", "replicate", "qwen3"],
)
@pytest.mark.slow
def test_other_layouts_and_models_heal_too(new_job, settings):
    ranks = 1 if "model.name" in settings else 2
    job = new_job(size=2, ranks=ranks, settings=settings | {"training.steps": 6}, faults=["kill:1@3"], together={5: 2})
    survivor, victim = job.start_all()
    victim.wait()
    job.start(1).finish()
    survivor.finish()
    assert job.surviving()[-1].members == [0, 1]
    assert 4 < job.surviving()[0].loss < 9
    job.assert_valid()


@pytest.mark.soak
def test_twenty_heals_in_a_row_leave_the_donor_unharmed(new_job):
    job = new_job(size=2, settings={"training.steps": FOREVER})
    donor, victim = job.start_all()
    for _ in range(20):
        job.wait_for_members([0, 1])
        victim.kill()
        victim = job.start(1)
    job.wait_for_members([0, 1])
    assert donor.alive
    job.stop()
    assert len(job.events("replica.healed", replica=1)) >= 20
    assert not job.events("replica.healed", replica=0)
    steps = [event["step"] for event in job.events("step.committed", replica=0)]
    assert steps == list(range(1, len(steps) + 1))
    job.assert_valid()


def test_the_learning_rate_after_a_heal_is_that_of_a_run_with_no_fault(new_job):
    clean = new_job("clean").run()
    job = new_job(size=2, faults=["kill:1@2"], together={14: 2})
    survivor, victim = job.start_all()
    victim.wait()
    job.wait_for("step.committed", step=13)
    job.start(1).finish()
    survivor.finish()
    rates = [event["lr"] for event in clean.events("step.committed")]
    assert len(set(rates[13:])) == 7
    assert [event["lr"] for event in job.events("step.committed", replica=1)] == rates[:1] + rates[13:]


def test_a_heal_that_fails_on_one_rank_counts_on_neither(new_job):
    settings = {"training.steps": FOREVER, "fault_tolerance.start_timeout_seconds": 0}
    job = new_job(size=2, ranks=2, settings=settings, together={4: 2})
    job.start(0)
    job.wait_for("step.committed", step=3)
    job.start(1, hooks=[("cut_heals", 1, 2)])
    job.wait_for_members([0, 1])
    job.stop()

    failures = job.events("heal.failed")
    assert [(event["reason"].split(":")[0], event["step"]) for event in failures] == [("rank 1", 0)] * 2
    assert [len(job.events("replica.healed", rank=rank)) for rank in (0, 1)] == [1, 1]
    assert not job.events("step.rejected")
    job.assert_valid()


@pytest.mark.parametrize(("ranks", "peer_commits"), [(1, False), (2, False), (1, True)])
def test_a_rejected_step_changes_nothing(new_job, ranks, peer_commits):
    options = {"size": 2, "ranks": ranks, "settings": {"ema.decays": [0.9], "training.steps": 10}}
    clean = new_job("clean", **options, hooks=[("draw_random_numbers",)]).run()
    job = new_job(**options, hooks=[("draw_random_numbers",)], together={6: 2})
    replicas = [job.start(0), job.start(1, hooks=[("fail_reduction", 5, ranks - 1, peer_commits)])]
    for replica in replicas:
        replica.finish()

    assert [event["step"] for event in job.events("step.rejected", replica=1)] == [5]
    assert len(job.events("replica.healed")) == peer_commits
    assert job.digests() == clean.digests()
    assert [(c.lr, c.total_tokens) for c in job.surviving()] == [(c.lr, c.total_tokens) for c in clean.surviving()]
    job.assert_valid()


@pytest.mark.parametrize(
    ("ranks", "batch"),
    [pytest.param(1, -1, marks=pytest.mark.soak), (1, 8), pytest.param(2, -1, marks=pytest.mark.soak)],
    ids=["plain", "accumulating", "sharded"],
)
@pytest.mark.slow
def test_two_replicas_give_the_losses_of_plain_data_parallelism(new_job, ranks, batch):
    settings = {"training.global_batch_size": batch} | NO_CHECKPOINTS
    if (ranks, batch) == (1, -1):
        settings |= {"model.flavor": "debugmodel", "training.seq_len": 128, "optimizer.lr": 8e-4}
    alone = {"fault_tolerance.enable": False, "parallelism.data_parallel_replicate_degree": 2}
    plain = new_job("plain", ranks=2 * ranks, settings=settings | alone).run(entry="plain_torchtitan")
    job = new_job(size=2, ranks=ranks, settings=settings).run()
    expected = json.loads((plain.folder / "losses.json").read_text())
    assert len(expected) == 20
    assert [commit.loss for commit in job.surviving()] == pytest.approx(expected, abs=1e-3)
    assert not job.events("replica.healed")


def test_with_fault_tolerance_off_it_is_plain_torchtitan_with_a_history(new_job):
    settings = NO_CHECKPOINTS | {"fault_tolerance.enable": False}
    plain = new_job("plain", ranks=2, settings=settings).run(entry="plain_torchtitan")
    job = new_job(ranks=2, settings=settings).run()
    expected = json.loads((plain.folder / "losses.json").read_text())
    assert [commit.loss for commit in job.surviving()] == pytest.approx(expected, abs=1e-6)
    job.assert_valid()


def test_replicas_with_no_seed_take_the_weights_of_the_first(new_job):
    job = new_job(size=3, settings={"training.steps": 3})
    replicas = [job.start(replica, {"debug.seed": replica}) for replica in range(3)]
    for replica in replicas:
        replica.finish()
    assert [commit.members for commit in job.surviving()] == [[0, 1, 2]] * 3
    assert sorted((event["replica"], event["step"]) for event in job.events("replica.healed")) == [(1, 0), (2, 0)]
    job.assert_valid()


def test_when_every_holder_is_gone_and_nothing_was_saved_the_loss_is_recorded(new_job):
    job = new_job(settings=NO_CHECKPOINTS, faults=["raise:0@8"])
    assert job.start().wait() == 1
    assert job.outcome() == ["failed", "error"]
    job.run()
    assert [(event["from_step"], event["step"]) for event in job.events("run.rolled_back")] == [(7, 0)]
    job.assert_valid()
