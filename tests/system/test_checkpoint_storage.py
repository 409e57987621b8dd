"""Checkpoints on a real mount that hangs and fails, with the supervisor and the monitor on."""

import os
import signal
import threading

import pytest

from tests.harness import FOREVER, semi_sync, wait_until
from titan_elastic.job.cadence import Cadence
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.storage.store import Store

pytestmark = pytest.mark.system
soak = pytest.mark.soak
AS_USERS_HAVE_IT = {
    "resilience.inprocess_restart": True,
    "resilience.enable_ft_package": True,
    "checkpoint.async_mode": "async",
    "checkpoint.interval": 4,
    "training.steps": FOREVER,
}


def job_on(new_job, disk, settings, **options):
    return new_job(settings=AS_USERS_HAVE_IT | {"checkpoint.folder": disk.path} | settings, **options)


def last_step(job):
    return job.events("step.committed")[-1]["step"]


def failing_from(method, disk, trouble, rank=0):
    """Gives a hook by which the mount fails from that rank's first call of a method of the store or the directory."""
    return _fail_from, method, disk.path.with_suffix(".trouble"), trouble, rank


def _fail_from(method, control, trouble, rank):
    original = getattr(owner := Store if hasattr(Store, method) else CheckpointDirectory, method)

    def first_call(*arguments):
        setattr(owner, method, original)
        control.write_text(trouble)
        return original(*arguments)

    if int(os.environ["RANK"]) == rank:
        setattr(owner, method, first_call)


def hang_in(name):
    """A hook: a method of the checkpoint directory or of the cadence never returns."""
    setattr(Cadence if hasattr(Cadence, name) else CheckpointDirectory, name, lambda *_: threading.Event().wait())


@pytest.mark.parametrize(
    ("mode", "ranks"), [("disabled", 2), pytest.param("async", 2, marks=soak), pytest.param("disabled", 1, marks=soak)]
)
def test_a_save_that_hangs_stays_due_and_succeeds_once_the_storage_is_back(new_job, mount, mode, ranks):
    job = job_on(
        new_job, disk := mount(), {"checkpoint.async_mode": mode, "checkpoint.timeout_seconds": 3}, ranks=ranks
    )
    job.start(hooks=[failing_from("open_save", disk, "hang")])
    failed = job.wait_for("checkpoint.failed", reason=lambda text: "still stuck" in text)
    job.wait_for("step.committed", step=failed["step"] + 3)
    disk.mend()
    job.wait_for("checkpoint.saved", step=lambda step: step > failed["step"])
    job.stop()
    assert (disk.behind / f"step-{last_step(job)}" / "manifest.json").exists()
    assert len(job.events("replica.started")) == 1
    job.assert_valid()


@pytest.mark.parametrize(
    ("method", "hosts"),
    [(semi_sync(), [1]), pytest.param(semi_sync(), [0, 1], marks=soak), pytest.param({}, [0, 1], marks=soak)],
    ids=["diloco, one host", "diloco", "synchronous"],
)
def test_training_goes_on_while_async_saves_hang(new_job, mount, tmp_path, method, hosts):
    views = [mount(f"host-{replica}", tmp_path / "behind") for replica in (0, 1)]
    job = job_on(new_job, views[0], method, size=2)
    for replica, view in enumerate(views):
        job.start(replica, {"checkpoint.folder": view.path})
    job.wait_for("checkpoint.saved")
    for host in hosts:
        views[host].fail("hang")
    later = last_step(job) + 40
    job.wait_for("step.committed", step=lambda step: step > later, members=[0, 1])
    for view in views:
        view.mend()
    job.wait_for("checkpoint.saved", step=lambda step: step > later)
    job.stop()
    assert not job.events("checkpoint.failed")
    job.assert_valid()


@pytest.mark.parametrize(
    ("trouble", "ranks"),
    [("hang", 2), *(pytest.param(*case, marks=soak) for case in [("EIO", 2), ("ENOENT", 2), ("hang", 1)])],
)
def test_storage_that_fails_during_a_load_is_waited_for_and_not_taken_for_damage(new_job, mount, trouble, ranks):
    job = job_on(new_job, disk := mount(), {"checkpoint.timeout_seconds": 3}, ranks=ranks)
    job.run(settings={"training.steps": 8})
    hook = failing_from("fetch", disk, trouble, rank=ranks - 1)
    replica = job.start(settings={"training.steps": 10}, hooks=[hook])
    job.wait_for("run.warning", message=lambda text: "Cannot reach the checkpoints" in text)
    disk.mend()
    replica.finish()
    (loaded,) = job.events("checkpoint.loaded")
    assert loaded["digest"] == job.events("checkpoint.saved", step=8)[0]["digest"]
    assert len(job.events("replica.started")) == 2 and not job.events("checkpoint.damaged")
    job.assert_valid()


@soak
def test_a_signal_ends_the_wait_for_a_load(new_job, mount):
    job = job_on(new_job, disk := mount(), {}).run(settings={"training.steps": 4})
    control = disk.path.with_suffix(".trouble")
    replica = job.start(hooks=[failing_from("fetch", disk, "hang")])
    wait_until(control.read_text, "the load")
    replica.signal(signal.SIGTERM)
    wait_until(lambda: job.outcome() == ["interrupted", "signal"], "the exit")


@pytest.mark.parametrize("what", ["prune", pytest.param("after_save", marks=soak)])
def test_work_that_hangs_after_a_checkpoint_is_whole_holds_up_no_later_save(new_job, what):
    job = new_job(settings=AS_USERS_HAVE_IT | {"training.steps": 8}).run(hooks=[(hang_in, what)])
    assert job.events("checkpoint.saved", step=8) and not job.events("checkpoint.failed")
    assert job.outcome() == ["finished", "finished"]
