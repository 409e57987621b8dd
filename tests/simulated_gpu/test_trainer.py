"""Whole replicas, with TorchTitan's trainer, on the simulated device."""

import pytest

from tests.device import test_replicas as on_a_gpu
from tests.harness import semi_sync
from tests.integration.test_exact import assert_same, shares
from tests.integration.test_following import LATE, narrow_link, start_members
from tests.simulated_gpu.replicas import faults_of, on_simulated_gpu, steps_of

SOAK = pytest.mark.soak
NCCL = {"fault_tolerance.process_group": "nccl"}
AS_ON_A_GPU = {
    "training.steps": 12,
    "training.mixed_precision_param": "bfloat16",
    "checkpoint.interval": 4,
    "checkpoint.async_mode": "async_with_pinned_mem",
}
DILOCO = semi_sync(fragment_sync_delay=1, should_quantize=True) | {"training.steps": 16}
PARAMETERS = 13_648
HOOKS = [(on_simulated_gpu,)]


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        pytest.param(1, NCCL, id="nccl"),
        pytest.param(1, NCCL | DILOCO, marks=SOAK, id="diloco over nccl"),
        pytest.param(2, NCCL, marks=SOAK, id="nccl and sharded"),
        pytest.param(2, {}, marks=SOAK, id="gloo and sharded"),
        pytest.param(2, DILOCO, marks=SOAK, id="diloco over gloo and sharded"),
    ],
)
def test_replicas_go_through_a_kill_a_heal_and_saves_with_no_race(new_job, ranks, settings):
    options = {"hooks": HOOKS, "faults": ["kill:1@6"], "together": {1: 2, 9: 2}}
    job = new_job(size=2, ranks=ranks, settings=AS_ON_A_GPU | settings, **options)
    survivor, victim = job.start_all()
    victim.wait()
    assert job.events("fault.injected"), victim.output
    job.start(1).finish()
    survivor.finish()
    assert not faults_of(job), "\n".join(faults_of(job))
    assert {event["device"] for event in job.events("replica.started")} == {"cuda:0"}
    assert job.events("replica.healed") and job.surviving()[-1].members == [0, 1]
    assert not job.events("replica.diverged") and "mfu" in job.events("step.committed", replica=0)[-1]
    job.assert_valid()
    steps = {step["step"]: step for step in steps_of(job) if step["replica"] == step["rank"] == 0}
    if "fault_tolerance.semi_sync_method" not in settings:
        # The others are TorchTitan's, those of the thread that feeds gloo, and those of a digest at every step.
        places = [place for _, _, place in steps[3]["synchronisations"]]
        ours = [place for place in places if not any(word in place for word in (" > ", "gloo.py", "state.py"))]
        assert len(ours) == 1 and not steps[3]["threads"]
    elif ranks == 1:  # With one fragment, docs/semi-sync.md gives a save 20 bytes for each parameter.
        before, saving = (steps[step]["peak"]["pageable"] for step in (4, 8))
        assert saving - before <= 1.05 * 20 * PARAMETERS


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [pytest.param(1, NCCL, marks=pytest.mark.slow, id="nccl"), pytest.param(2, {}, marks=SOAK, id="gloo and sharded")],
)
def test_a_newcomer_follows_the_members_with_no_race(new_job, ranks, settings):
    job = new_job(size=2, ranks=ranks, settings=AS_ON_A_GPU | LATE | {"ema.decays": [0.9]} | settings, hooks=HOOKS)
    start_members(job, [0])
    job.start(1, hooks=[(narrow_link, job.scratch, 4)])
    job.wait_for_members([0, 1])
    job.stop()
    assert not faults_of(job), "\n".join(faults_of(job))
    (healed,) = job.events("replica.healed", replica=1)
    assert not healed["paused"] and healed["followed"] >= 4 and not job.events("heal.failed")
    job.assert_valid()


@SOAK
@pytest.mark.parametrize(
    ("test", "arguments"),
    [
        *((on_a_gpu.test_replicas_train_as_one_process_would, [ranks]) for ranks in (1, 2)),
        (on_a_gpu.test_a_kill_in_the_backward_pass_ends_no_other_replica_and_the_victim_heals, []),
        (on_a_gpu.test_a_newcomer_gets_the_members_bits_over_several_steps_while_they_train, []),
        (on_a_gpu.test_an_exact_run_ends_in_the_same_bits_alone_and_with_a_kill_among_three, []),
        *((on_a_gpu.test_diloco_with_a_delay_trains_as_one_process_would, [quantize]) for quantize in (False, True)),
    ],
    ids=["one rank", "two ranks", "kill and heal", "heal with no pause", "exact", "diloco", "diloco in 8 bits"],
)
def test_the_nccl_cases_of_the_suite_for_a_real_gpu_hold(new_job, monkeypatch, test, arguments):
    monkeypatch.setattr(on_a_gpu, "gpu_name", lambda: "Simulated GPU")
    monkeypatch.setattr(on_a_gpu, "NCCL_WATCHDOG_SECONDS", 0)
    jobs = []
    test(lambda **options: jobs.append(new_job(hooks=HOOKS, **options)) or jobs[-1], "nccl", *arguments)
    assert not faults_of(jobs[-1]), "\n".join(faults_of(jobs[-1]))


@SOAK
@pytest.mark.parametrize(
    ("count", "ranks", "settings"), [(3, 1, NCCL), (7, 1, NCCL), (7, 1, {}), (4, 2, NCCL)], ids=str
)
def test_an_exact_run_with_a_corrupt_replica_ends_in_the_clean_bits_with_no_race(new_job, count, ranks, settings):
    options = {"ranks": ranks, "hooks": HOOKS, "settings": AS_ON_A_GPU | settings | shares(count, ranks)}
    clean = new_job("clean", size=1, **options).run()
    options["settings"] |= {"guards.cross_check_interval": 4}
    job = new_job(size=3, faults=["corrupt:1@7"], **options)
    first, corrupt, third = job.start_all()
    first.finish(300)
    third.finish()
    devices = ", ".join(f"cuda:{rank}" for rank in range(ranks))
    assert corrupt.wait() == 1 and job.events("replica.corrupt", subject=1, device=devices)
    assert not faults_of(job), "\n".join(faults_of(job))
    assert_same(job, clean)
