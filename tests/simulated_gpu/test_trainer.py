"""Whole replicas, with TorchTitan's trainer, on the simulated device."""

import pytest

from tests.simulated_gpu.replicas import faults_of, on_simulated_gpu

SOAK = pytest.mark.soak
NCCL = {"fault_tolerance.process_group": "nccl"}
AS_ON_A_GPU = {
    "training.steps": 6,
    "training.mixed_precision_param": "bfloat16",
    "checkpoint.interval": 2,
    "checkpoint.async_mode": "async_with_pinned_mem",
}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, NCCL, id="nccl"),
        pytest.param(2, NCCL, marks=SOAK, id="nccl and sharded"),
        pytest.param(2, {}, marks=SOAK, id="gloo and sharded"),
    ],
)
def test_replicas_go_through_a_kill_and_a_heal_with_no_race(new_job, ranks, settings):
    hooks, settings = [(on_simulated_gpu,)], AS_ON_A_GPU | settings
    job = new_job(size=2, ranks=ranks, settings=settings, hooks=hooks, faults=["kill:1@3"], together={1: 2, 5: 2})
    survivor, victim = job.start_all()
    victim.wait()
    assert job.events("fault.injected"), victim.output
    job.start(1).finish()
    survivor.finish()
    assert faults_of(job) == []
    assert {event["device"] for event in job.events("replica.started")} == {"cuda:0"}
    assert job.events("replica.healed") and job.surviving()[-1].members == [0, 1]
    assert not job.events("replica.diverged")
    job.assert_valid()
