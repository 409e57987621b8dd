"""Sparse outer gradients, and syncs that do not wait for the slowest, with real replicas."""

import re

import pytest

from tests.harness import FOREVER, semi_sync, wait_until
from tests.integration.test_following import EXPERTS
from tests.integration.test_models import first_layers
from tests.integration.test_semisync import line

SOAK = pytest.mark.soak
GUARDS = {"resilience.check_for_spiky_loss": True, "resilience.check_for_large_grads": True}
SPARSE = semi_sync(sync_density=1 / 32, should_quantize=True, sync_bits=2, outer_lr=1.0, outer_momentum=0.5) | GUARDS
STREAMING = semi_sync(num_fragments=2, fragment_sync_delay=1, fragment_update_alpha=0.5)
EIGHT_BITS = semi_sync(sync_density=1, sync_bits=8)
NO_WAITING = {"fault_tolerance.wait_for_slowest": False}


def outer_trips(job):
    """Only a member itself records a trip in its inner steps, and all record one in its outer gradient."""
    return [(e["step"], e["subject"], e["reason"]) for e in job.events("guard.tripped") if e["replica"] != e["subject"]]


def gather_over_gloo():
    """A hook: packed gradients travel as those of a large model do."""
    from titan_elastic.runtime import peers

    peers._LARGEST_FOR_THE_MESH = 0


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(1, STREAMING | {"checkpoint.async_mode": "async"}, id="a delay and async saves"),
        pytest.param(2, STREAMING | {"optimizer.name": "Muon"}, id="sharded Muon with a delay", marks=SOAK),
        pytest.param(1, semi_sync(sync_density=1, sync_bits=4), id="dense in 4 bits", marks=SOAK),
        pytest.param(2, STREAMING | {"parallelism.pipeline_parallel_degree": 2}, id="pipeline", marks=SOAK),
        pytest.param(2, {"parallelism.tensor_parallel_degree": 2}, id="tensor", marks=SOAK),
        pytest.param(2, EXPERTS, id="experts", marks=SOAK),
        pytest.param(2, {"parallelism.tensor_parallel_degree": 2} | EIGHT_BITS, id="tensor in 8 bits", marks=SOAK),
        pytest.param(1, {"training.dtype": "bfloat16"}, id="bfloat16", marks=SOAK),
    ],
)
def test_each_replicas_rest_is_in_its_checkpoint_so_a_resume_is_exact(new_job, ranks, more):
    settings, hooks = SPARSE | more | {"training.steps": 16}, [(first_layers, 2)]
    straight = new_job("straight", size=2, ranks=ranks, settings=settings, hooks=hooks).run()
    job = new_job(size=2, ranks=ranks, settings=settings | {"resilience.exit_interval": 8}, hooks=hooks).run()
    assert job.checkpoints() == [8]
    assert job.run(hooks=[(gather_over_gloo,)]).digests() == straight.digests()
    assert not job.events("sync.rest_lost") and not outer_trips(job)
    job.assert_valid()


def note_rests(path):
    """A hook: before each sync interval, appends the step and how far the own weights are from the shared ones."""
    from titan_elastic.titan.semisync_trainer import SemiSyncTrainer
    from titan_elastic.titan.state import local

    def train_on(trainer, work, task, original=SemiSyncTrainer._train_on):
        if not work.tokens:
            shared, live = trainer.state.committed.shared, local(trainer.state.live_weights())
            distance = sum(float((live[name] - shared[name]).square().sum()) for name in live) ** 0.5
            with path.open("a") as file:
                print(trainer.state.progress.step, distance, file=file)
        return original(trainer, work, task)

    SemiSyncTrainer._train_on = train_on


def test_a_death_loses_that_replicas_rest_and_the_healed_one_has_none(new_job, tmp_path):
    job = new_job(size=2, settings=SPARSE | {"training.steps": 28}, faults=["kill:1@14"], together={17: 2})
    hooks = [(note_rests, tmp_path / "rests")]
    survivor, victim = job.start(0), job.start(1, hooks=hooks)
    victim.wait()
    job.wait_for("step.committed", step=16)
    job.start(1, hooks=hooks).finish()
    survivor.finish()
    rests = {int(step): float(norm) for step, norm in map(str.split, (tmp_path / "rests").read_text().splitlines())}
    assert [step for step, norm in rests.items() if not norm] == [0, 16]
    (lost,) = job.events("sync.rest_lost")
    assert (lost["step"], lost["subject"], lost["norm"]) == (16, 1, pytest.approx(rests[12], rel=0.01))
    assert not outer_trips(job)
    job.assert_valid()


@SOAK
def test_a_rest_that_is_missing_at_a_resume_is_recorded_as_lost(new_job):
    job = new_job(size=2, settings=SPARSE | {"training.steps": 16, "resilience.exit_interval": 8}).run()
    (job.folder / "checkpoint/inner/replica-0").rename(job.scratch / "gone")
    assert [(e["step"], e["subject"]) for e in job.run().events("sync.rest_lost")] == [(12, 0)]


@SOAK
def test_a_dense_run_delivers_the_rests_that_it_finds_in_a_checkpoint(new_job):
    settings = semi_sync("local_sgd", sync_density=1 / 32) | {"training.steps": 12}
    straight = new_job("straight", size=2, settings=settings).run()
    job = new_job(size=2, settings=settings | {"resilience.exit_interval": 8}).run()
    assert job.run(settings={"fault_tolerance.sync_density": 1}).digests() == straight.digests()
    assert not job.events("sync.rest_lost")


@SOAK
@pytest.mark.parametrize(("factor", "reason"), [(100.0, "large_grads"), (float("nan"), "nan")])
def test_all_members_judge_a_sparse_outer_gradient(new_job, factor, reason):
    job = new_job(size=2, settings=SPARSE | {"training.steps": 48}, together={45: 2})
    for replica in [job.start(0), job.start(1, hooks=[("scale_live_weights", 40, factor)])]:
        replica.finish()
    assert outer_trips(job) == [(40, 1, reason)]
    assert line(job)[-1] == (48, [0, 1])
    job.assert_valid()


def hold_until_called(steps):
    """A hook: that inner step of each sync interval ends only once another member has called for the sync."""
    from titan_elastic.titan.semisync_trainer import SemiSyncTrainer

    def train_on(trainer, work, task, original=SemiSyncTrainer._train_on):
        if trainer.engine.num_completed_steps + 1 == trainer.state.progress.step + steps and trainer._ranks.leads:
            wait_until(lambda: trainer._driver._presence.callers, "a call")
        return original(trainer, work, task)

    SemiSyncTrainer._train_on = train_on


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(1, {}, id="dense"),
        pytest.param(2, SPARSE | STREAMING, id="sharded and sparse with a delay", marks=SOAK),
        pytest.param(1, STREAMING | semi_sync(should_quantize=True), id="8 bits with a delay", marks=SOAK),
    ],
)
def test_a_slow_member_brings_the_inner_steps_that_it_has(new_job, ranks, more):
    settings = semi_sync() | more | NO_WAITING | {"fault_tolerance.sync_steps": 8, "training.steps": 16}
    job = new_job(size=2, ranks=ranks, settings=settings)
    for replica in [job.start(0), job.start(1, hooks=[(hold_until_called, 1)])]:
        replica.finish()
    fast, slow = (job.events("step.committed", replica=replica) for replica in (0, 1))
    stride = fast[0]["steps"]
    assert [e["step"] for e in slow] == [e["schedule"] for e in slow] == list(range(stride, 17, stride))
    assert {(e["inner_steps"], len(e["batches"])) for e in slow} == {(1, 1)}
    assert {(e.get("inner_steps"), len(e["batches"])) for e in fast} == {(None, stride)}
    assert {e["microbatches"] for e in fast} == {(stride + 1) * ranks}
    assert [e["lr"] for e in slow] == [e["lr"] for e in fast]
    job.assert_valid()


@SOAK
@pytest.mark.parametrize("more", [SPARSE, semi_sync(should_quantize=True)], ids=["sparse", "8 bits"])
def test_a_member_that_brings_one_step_of_many_trips_no_guard_and_still_logs_and_collects_garbage(new_job, more):
    long = {"fault_tolerance.sync_steps": 50, "fault_tolerance.fragment_update_alpha": 0.5, "training.steps": 200}
    job = new_job(size=2, settings=more | GUARDS | NO_WAITING | long | {"metrics.log_freq": 50})
    for replica in [job.start(0, hooks=[(hold_until_called, 1)]), job.start(1)]:
        replica.finish()
    assert line(job) == [(step, [0, 1]) for step in (50, 100, 150, 200)] and not outer_trips(job)
    slow = job.replicas[0].output
    assert [int(step) for step in re.findall(r"step: +(\d+) ", slow)] == [1, 51, 101, 151]
    assert slow.count("periodic GC") == 4


@SOAK
def test_a_sync_waits_for_as_many_whole_members_as_min_replica_size(new_job):
    settings = semi_sync(min_replica_size=2) | NO_WAITING | {"training.steps": 16}
    job = new_job(size=2, settings=settings, faults=["slow:1@1"]).run()
    assert line(job) == [(step, [0, 1]) for step in (4, 8, 12, 16)]
    assert not job.events("step.committed", inner_steps=lambda steps: steps is not None)


@SOAK
def test_each_sample_counts_once_through_a_slow_members_death_and_a_resume(new_job):
    settings = SPARSE | NO_WAITING | {"fault_tolerance.sync_steps": 8, "training.steps": FOREVER}
    job = new_job(size=3, settings=settings)
    slow = [("slow_steps", 0.15)]
    *_, victim = job.start(0), job.start(1), job.start(2, hooks=slow)
    job.wait_for("step.committed", count=4, replica=2, inner_steps=bool)
    victim.kill()
    job.wait_for_members([0, 1])
    job.start(2, hooks=slow)
    job.wait_for_members([0, 1, 2])
    job.stop()
    job.start_all()
    job.wait_for_members([0, 1, 2])
    job.stop()
    job.assert_valid()
