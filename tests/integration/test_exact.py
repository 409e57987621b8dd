"""`global_batch = "exact"`, with real replicas: whatever happens, a run ends in the bits of a clean one."""

import signal

import pytest

from tests.harness import FOREVER
from tests.integration.test_ctl import ctl, refusal
from tests.integration.test_models import SMALL, first_layers
from tests.integration.test_spares import SPARE, STEP, wait_for_spare
from titan_elastic.history.compare import compare_folders

SLOW, SOAK = pytest.mark.slow, pytest.mark.soak
EXACT = {"fault_tolerance.global_batch": "exact", "debug.deterministic": True}
RANDOM = ("draw_random_numbers",)
UNUSUAL = [RANDOM, ("draw_in_the_optimizer",), ("leave_a_parameter_unused",)]


def shares(count, ranks=1):
    return EXACT | {"training.global_batch_size": 2 * ranks * count}


def assert_same(job, clean):
    verdict, comparison = compare_folders([job.folder], [clean.folder])
    assert verdict.word == "valid", "\n".join(verdict.lines())
    assert comparison.word == "same", "\n".join(comparison.lines())
    assert comparison.equal_step == clean.surviving()[-1].step


def test_kills_a_heal_and_a_relaunch_at_another_size_end_in_the_bits_of_one_clean_replica(new_job):
    settings = shares(5) | {"ema.decays": [0.9], "checkpoint.interval": 4}
    clean = new_job("clean", settings=settings | {"fault_tolerance.enable": False}, hooks=UNUSUAL).run()
    options = {"faults": ["kill:0@3"], "together": {7: 3}, "hooks": UNUSUAL}
    job = new_job(size=3, settings=settings | {"resilience.exit_interval": 11}, **options)
    victim, *others = job.start_all()
    victim.wait()
    for replica in (job.start(0), *others):
        replica.finish()
    relaunched = new_job(size=2, settings=settings, hooks=UNUSUAL).run(environ={"OMP_NUM_THREADS": "2"})

    assert {tuple(commit.members) for commit in job.surviving()} == {(0, 1, 2), (1, 2), (0, 1)}
    assert job.events("replica.healed") and not job.events("data.changed")
    assert_same(relaunched, clean)


@SOAK
@pytest.mark.parametrize(("count", "size"), [(2, 2), (3, 3), (5, 5), (12, 5), (1, 1)])
def test_any_number_of_replicas_gets_the_same_bits(new_job, count, size):
    clean = new_job("clean", size=1, settings=shares(count), hooks=[RANDOM]).run()
    job = new_job(size=size, settings=shares(count), hooks=[RANDOM]).run()
    assert len(job.surviving()[-1].members) == size
    assert_same(job, clean)


@SOAK
@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(2, {}, id="sharded"),
        pytest.param(2, {"parallelism.data_parallel_replicate_degree": 2}, id="replicated"),
        pytest.param(2, {"parallelism.tensor_parallel_degree": 2}, id="tensor"),
        pytest.param(2, {"parallelism.pipeline_parallel_degree": 2}, id="pipeline"),
        pytest.param(1, {"training.mixed_precision_param": "bfloat16"}, id="bfloat16"),
        pytest.param(1, SMALL | {"model.name": "deepseek_v3", "model.flavor": "debugmodel"}, id="mixture"),
        pytest.param(1, {"optimizer.name": "Muon"}, id="muon"),
        pytest.param(1, {"dataloader.streaming": True}, id="streamed"),
    ],
)
def test_other_layouts_and_models_keep_their_bits_through_a_kill(new_job, tmp_path, ranks, more):
    if "dataloader.streaming" in more:
        (tmp_path / "rows.jsonl").write_text("".join(f'{{"text": "row {n} {"ab" * (n % 50)}"}}\n' for n in range(900)))
        more = more | {"training.dataset": "json", "training.dataset_path": tmp_path / "rows.jsonl"}
    data_ranks = 1 if any("tensor" in key or "pipeline" in key for key in more) else ranks
    options = {"ranks": ranks, "settings": shares(3, data_ranks) | more | {"training.steps": 8}}
    options["hooks"] = [(first_layers, 2)] * ("model.name" in more)
    clean = new_job("clean", size=1, **options).run()
    job = new_job(size=2, faults=["kill:1@3"], together={6: 2}, **options)
    survivor, victim = job.start_all()
    victim.wait()
    job.start(1).finish()
    survivor.finish()
    assert_same(job, clean)


@SLOW
def test_the_guards_pass_over_the_same_shares_whoever_computes_them(new_job):
    settings = shares(5) | {"resilience.check_for_spiky_loss": True, "resilience.check_for_large_grads": True}
    hooks = [("spoil_batches", {(3, 4): float("nan"), (0, 9): 30.0, (4, 9): 30.0})]
    clean, job = (new_job(f"of-{size}", size=size, settings=settings, hooks=hooks).run() for size in (1, 3))
    for each in (clean, job):
        assert [event["reads"][0][3] for event in each.events("data.skipped", replica=0)] == [3, 0, 4]
    assert_same(job, clean)


@SOAK
def test_a_spare_a_pause_and_resizes_leave_the_bits_as_they_are(new_job, capsys):
    settings = shares(3) | {"training.steps": FOREVER, "lr_scheduler.warmup_steps": 0}
    job = new_job(size=2, settings=settings, hooks=[STEP, *UNUSUAL])
    first, second = job.start_all()
    job.start(2, settings=SPARE)
    wait_for_spare(job, 2)
    first.kill()
    job.wait_for_members([1, 2])
    assert "has 3 shares" in refusal(job, capsys, "resize", 4)
    ctl(job, "resize", 3)
    job.start(0)
    job.wait_for_members([0, 1, 2])
    ctl(job, "pause")
    second.signal(signal.SIGTERM)
    ctl(job, "resume")
    job.wait_for_members([0, 2])
    job.stop()
    last = {"resilience.exit_interval": job.surviving()[-1].step}
    assert_same(job, new_job("clean", size=1, settings=settings | last, hooks=UNUSUAL).run())


@SOAK
def test_a_slow_member_gets_fewer_shares_and_the_bits_stay(new_job):
    settings = shares(12) | {"training.steps": 8}
    job = new_job(size=3, settings=settings)
    for replica in [job.start(each, hooks=[("slow_steps", 1.2 if each == 1 else 0.3)]) for each in range(3)]:
        replica.finish()
    dealt = [event["shares"] for event in job.events("step.committed", replica=0)]
    assert dealt[0] == [4, 4, 4] and all(each[1] == 1 and sum(each) == 12 for each in dealt[2:])
    assert_same(job, new_job("clean", size=1, settings=settings).run())


@SOAK
def test_a_relaunch_keeps_the_shares_of_the_first_or_is_refused(new_job):
    settings = EXACT | {"training.steps": 8}
    clean = new_job("clean", size=2, settings=settings).run()
    new_job(size=2, settings=settings | {"resilience.exit_interval": 4}).run()
    other_batch = new_job(size=1, settings=settings | shares(3)).start()
    assert other_batch.wait() == 2 and "has 2 shares" in other_batch.output and "Set it to 4" in other_batch.output
    larger = new_job(size=3, settings=settings).start_all()
    assert all(each.wait() == 2 and "asks for 3" in each.output for each in larger)
    assert_same(new_job(size=1, settings=settings).run(), clean)


@SOAK
def test_other_hardware_is_turned_away_from_a_running_job_and_named_at_a_relaunch(new_job):
    job = new_job(size=2, settings=EXACT | {"training.steps": FOREVER})
    _, second = job.start_all()
    job.wait_for_members([0, 1])
    second.kill()
    unlike = job.start(1, hooks=[("other_processor",)])
    assert unlike.wait() == 2 and "it has 1 rank on another processor" in unlike.output
    slower = job.start(1, hooks=[("lack_a_kernel",)])
    assert slower.wait() == 2 and "lacking 1 of its attention kernels" in slower.output
    job.wait_for_members([0])
    job.stop()
    job.start_all(hooks=[("other_processor",)])
    job.wait_for("run.warning", message=lambda message: "this launch has 1 rank on another processor" in message)
