import pytest

from tests.conftest import CALLERS_DEVICES
from tests.device import reference, replica
from tests.device.conftest import gpu_name
from tests.harness import FOREVER, NO_CHECKPOINTS, semi_sync
from tests.integration.test_following import lockstep, long_steps, narrow_link

WIDTH = 384
"""Enough for several buckets."""
NCCL_WATCHDOG_SECONDS = 70
"""Left armed, it ends a process 60 s after a peer's death."""


def new_replicas(new_job, backend, settings, **options):
    common = NO_CHECKPOINTS | {"model.flavor": "debugmodel", "fault_tolerance.process_group": backend}
    # Processes that share a GPU take turns on it, and NCCL needs seconds to connect.
    patient = {"fault_tolerance.timeout_ms": 60_000} if gpu_name() else {}
    return new_job(settings=common | patient | settings, **options)


def start(job, number, hooks=(), **environ):
    environ = {"WIDTH": str(WIDTH), **CALLERS_DEVICES, **environ}
    return job.start(number, hooks=hooks, entry=replica.train, environ=environ)


def losses_of(job):
    return [event["loss"] for event in job.events("step.committed", replica=0)]


def assert_identical(job, step):
    """Every replica has the same bits, rank by rank."""
    for rank in range(job.ranks):
        digests = [event["digest"] for event in job.events("step.committed", step=step, rank=rank)]
        assert len(digests) == job.size and len(set(digests)) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_replicas_train_as_one_process_would(new_job, backend, ranks):
    job = new_replicas(new_job, backend, {"training.steps": 6}, size=2, ranks=ranks)
    for each in [start(job, number) for number in range(2)]:
        each.finish()
    assert {event["device"] for event in job.events("replica.started")} == {gpu_name() or "the CPU"}
    assert losses_of(job) == pytest.approx(reference.synchronous_losses(WIDTH, [[0, 1]] * 6, ranks), rel=1e-5)
    assert_identical(job, 6)


def test_a_kill_in_the_backward_pass_ends_no_other_replica_and_the_victim_heals(new_job, backend):
    job = new_replicas(new_job, backend, {"training.steps": FOREVER}, size=3)
    *survivors, victim = [start(job, 0), start(job, 1), start(job, 2, KILL_IN_BACKWARD="4")]
    assert victim.wait() == -9
    killed_at = job.wait_for("step.committed", replica=0, step=6)["time"]
    expected = reference.synchronous_losses(WIDTH, [[0, 1, 2]] * 3 + [[0, 1]] * 3, 1)
    assert losses_of(job)[:6] == pytest.approx(expected, rel=1e-5)
    start(job, 2)
    assert job.wait_for("replica.healed", replica=2)["bytes"] > 3 * 4 * 8 * WIDTH**2
    later = killed_at + (NCCL_WATCHDOG_SECONDS if backend == "nccl" else 0)
    step = job.wait_for("step.committed", members=[0, 1, 2], time=lambda time: time > later, patience=180)["step"]
    job.wait_for("step.committed", count=3, step=step)
    assert_identical(job, step)
    assert all(each.alive for each in survivors) and not job.events("replica.diverged")


def test_an_exact_run_ends_in_the_same_bits_alone_and_with_a_kill_among_three(new_job, backend):
    exact = {"fault_tolerance.global_batch": "exact", "training.global_batch_size": 6, "debug.deterministic": True}
    settings = exact | {"training.steps": 6}
    alone, job = (new_replicas(new_job, backend, settings, name=str(size), size=size) for size in (1, 3))
    start(alone, 0).finish()
    *survivors, _ = [start(job, 0), start(job, 1), start(job, 2, KILL_IN_BACKWARD="4")]
    for each in survivors:
        each.finish()
    commits, expected = (each.events("step.committed", replica=0) for each in (job, alone))
    assert [event["shares"] for event in commits] == [[1, 1, 1]] * 3 + [[2, 1]] * 3
    assert [event["digest"] for event in commits] == [event["digest"] for event in expected]
    assert losses_of(job) == pytest.approx(reference.synchronous_losses(WIDTH, [[0, 1, 2]] * 6, 1), rel=1e-5)


def test_a_newcomer_gets_the_members_bits_over_several_steps_while_they_train(new_job, backend):
    settings = {"training.steps": FOREVER, "fault_tolerance.start_timeout_seconds": 0}
    job = new_replicas(new_job, backend, settings, size=2)
    start(job, 0, hooks=[(long_steps, 0.3), (lockstep, job.scratch)])
    job.wait_for_members([0])
    start(job, 1, hooks=[(narrow_link, job.scratch, 4)])
    step = job.wait_for_members([0, 1])["step"]
    job.wait_for("step.committed", count=2, step=step)
    (healed,) = job.events("replica.healed", replica=1)
    assert not healed["paused"] and healed["followed"] >= 4 and healed["step"] == step - 1
    assert not job.events("heal.failed") and not job.events("step.rejected")
    expected = reference.synchronous_losses(WIDTH, [[0]] * (step - 1) + [[0, 1]], 1)
    assert losses_of(job)[:step] == pytest.approx(expected, rel=1e-5)
    assert_identical(job, step)


@pytest.mark.parametrize("quantize", [False, True])
def test_diloco_with_a_delay_trains_as_one_process_would(new_job, backend, quantize):
    settings = semi_sync(fragment_sync_delay=2, should_quantize=quantize) | {"training.steps": 12}
    job = new_replicas(new_job, backend, settings, size=2, ranks=2)
    for each in [start(job, number) for number in range(2)]:
        each.finish()
    expected = reference.diloco_losses(WIDTH, 2, 2, steps=12, sync_steps=4, delay=2)
    assert losses_of(job) == pytest.approx(expected, rel=2e-4 if quantize else 1e-5)
    assert_identical(job, 12)
