"""Real replicas, with the supervisor and the monitor, on data and held-out data whose storage fails."""

import os
import re
import signal

import pytest

from tests.harness import FOREVER
from tests.integration.test_data import batches, jsonl, texts

AS_USERS_HAVE = {
    "resilience.inprocess_restart": True,
    "resilience.enable_ft_package": True,
    "resilience.calc_ft_timeouts": True,
    "checkpoint.async_mode": "async",
    "fault_tolerance.heartbeat_timeout_ms": 5000,
}
VALIDATING = {"validation.enable": True, "validation.freq": 10, "validation.steps": 2, "checkpoint.interval": 10}


@pytest.fixture
def disk(mount):
    made = mount()
    jsonl(made.behind / "data.jsonl", texts())
    return made


def hold(job, step):
    """Gives the hooks that hold a step, and the call that lets it go."""
    return [("hold_step", step, str(job.scratch / "go"))], (job.scratch / "go").touch


def assert_no_restart(job):
    assert not job.events("replica.restarted") and not job.events("rank.hung") and not job.events("rank.failed")


@pytest.mark.system
@pytest.mark.parametrize("end", [pytest.param("deadline", marks=pytest.mark.soak), "signal"])
def test_a_job_whose_data_hangs_saves_and_exits_as_resumable(new_job, disk, end):
    settings = {"training.dataset_path": disk.path / "data.jsonl", "training.steps": FOREVER}
    if end == "deadline":  # The wait outlasts the monitor's deadline for a step.
        settings |= {"dataloader.retry_timeout_seconds": 10, "monitor.step_timeout_seconds": 8}
    job = new_job(size=2, settings=AS_USERS_HAVE | settings)
    replicas = job.start_all()
    job.wait_for("step.committed", step=3)
    with disk.failing("hang"):
        if end == "signal":
            job.wait_for("data.retried")
            for replica in replicas:
                replica.signal(signal.SIGTERM)
        job.wait_for("run.exited", count=2)
        last = job.surviving()[-1].step
        assert job.checkpoints()[-1] == last
    assert [replica.wait() for replica in replicas] == [int(end == "deadline")] * 2
    assert job.outcome() == (["failed", "data_unavailable"] if end == "deadline" else ["interrupted", "signal"])
    assert_no_restart(job)
    job.run(settings={"training.steps": last + 2})
    assert len(job.surviving()) == last + 2
    job.assert_valid()


@pytest.mark.system
@pytest.mark.parametrize("trouble", ["empty", pytest.param("hang", marks=pytest.mark.soak)])
def test_a_trainer_that_restarts_while_the_data_is_away_waits_and_rejoins(new_job, disk, trouble):
    job = new_job(size=2, settings=AS_USERS_HAVE | {"training.dataset_path": disk.path, "training.steps": FOREVER})
    job.start_all()
    victim = job.wait_for("step.committed", replica=1, step=3)["pid"]
    disk.fail("hang") if trouble == "hang" else (disk.behind / "data.jsonl").unlink()
    job.wait_for("data.retried")
    os.kill(victim, signal.SIGKILL)
    if trouble == "hang":  # A process that hangs in this mount cannot die, so another takes its place.
        job.replicas[1].signal(signal.SIGKILL)
        job.start(1)
    job.wait_for("data.retried", replica=1, pid=lambda pid: pid != victim)
    disk.mend()
    jsonl(disk.behind / "data.jsonl", texts())
    job.wait_for("step.committed", replica=1, pid=lambda pid: pid != victim)
    job.stop()
    assert job.outcome(0) == job.outcome(1) == ["interrupted", "signal"]
    # The survivor's steps are quick, so it may have been dealt the victim's data meanwhile.
    assert all(re.fullmatch(r"the readers are \d, and were \d", e["reason"]) for e in job.events("data.changed"))
    assert not job.events("replica.refused")
    job.assert_valid()


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "streaming"),
    [("data.txt", True), *(pytest.param(name, False, marks=pytest.mark.soak) for name in ("data.txt", "data.jsonl"))],
)
def test_a_file_that_is_copied_again_gives_the_batches_of_a_clean_run(new_job, disk, name, streaming):
    (disk.behind / "data.txt").write_text("\n".join(texts(8)))
    settings = {"training.dataset_path": disk.path / name, "dataloader.streaming": streaming, "training.steps": 30}
    clean = new_job("clean", settings=settings).run()
    job = new_job(settings=AS_USERS_HAVE | settings)
    hooks, go = hold(job, 3)
    replica, whole = job.start(hooks=hooks), (disk.behind / name).read_bytes()
    job.wait_for("step.committed", step=2)
    (disk.behind / name).write_bytes(b"")
    go()
    job.wait_for("data.retried", count=2)
    (disk.behind / name).write_bytes(whole)
    replica.finish()
    assert batches(job) == batches(clean)
    assert_no_restart(job)


@pytest.mark.system
@pytest.mark.parametrize("trouble", ["away", pytest.param("hang", marks=pytest.mark.soak)])
def test_held_out_data_that_is_away_costs_one_validation_and_no_step_and_no_rejoin(new_job, disk, trouble):
    settings = VALIDATING | {"validation.dataset_path": disk.path / "data.jsonl", "training.steps": FOREVER}
    job = new_job(size=2, settings=AS_USERS_HAVE | settings)
    hooks, go = hold(job, 13)
    job.start_all(hooks=hooks)
    job.wait_for("step.committed", step=12, count=2)
    disk.fail("hang") if trouble == "hang" else (disk.behind / "data.jsonl").rename(disk.behind / "away")
    go()
    job.wait_for("run.warning", message=lambda text: "validation at step 20 has no result" in text)
    job.wait_for("checkpoint.saved", step=20)
    assert_no_restart(job)
    if trouble == "away":
        os.kill(victim := job.events("step.committed", replica=1)[-1]["pid"], signal.SIGKILL)
        job.wait_for("step.committed", replica=1, pid=lambda pid: pid != victim)
    disk.mend() if trouble == "hang" else (disk.behind / "away").rename(disk.behind / "data.jsonl")
    job.wait_for("validation.finished", replica=1, step=lambda step: step > 20)
    job.stop()
    assert not job.events("run.rolled_back")
    job.assert_valid()


def fail_validations(how):
    """At step 2, after drawing a random number: in the data of the last rank alone, or amid every rank's model."""
    import torch
    from torchtitan.components.validator import Validator

    from titan_elastic.titan.data.held_out import HeldOut

    owner, name = (HeldOut, "_read") if how == "data" else (Validator, "_validate_body")
    original, calls = getattr(owner, name), []
    is_last = int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"])

    def fail(*_):
        torch.rand(())
        raise RuntimeError("out of luck")

    def failing(*arguments):
        calls.append(None)
        if len(calls) == 4 and how == "model":
            with arguments[1][0].layers["0"].attention.register_forward_hook(fail):
                return original(*arguments)
        return fail() if len(calls) == 4 and is_last else original(*arguments)

    setattr(owner, name, failing)


@pytest.mark.slow
def test_all_ranks_skip_a_validation_that_fails_and_train_on_as_if_there_were_none(new_job, tmp_path):
    settings = VALIDATING | {"validation.dataset_path": jsonl(tmp_path / "held.jsonl", texts()), "validation.freq": 2}
    options = {"ranks": 2, "settings": settings | {"training.steps": 4}}
    clean = new_job("clean", hooks=[("draw_random_numbers",)], **options).run()
    for how in ("data", "model"):
        job = new_job(how, hooks=[("draw_random_numbers",), (fail_validations, how)], **options).run()
        (warning,) = job.events("run.warning", message=lambda text: "validation" in text)
        assert "at step 2 has no result" in warning["message"] and "out of luck" in warning["message"]
        assert job.digests() == clean.digests()
        losses = [{e["step"]: e["loss"] for e in run.events("validation.finished")} for run in (job, clean)]
        assert losses[0] == {step: losses[1][step] for step in (1, 4)}
