"""The run folder is on a real mount that stalls or fails, and the replicas have the settings that users have."""

import contextlib
import os
import re
import signal
import statistics
import time

import psutil
import pytest

from tests.harness import FOREVER, TINY, wait_until, writers_of
from tests.mounts import Disk
from tests.programs import get, need, running

pytestmark = pytest.mark.system
SOAK = pytest.mark.soak
DEADLINE = 5
AS_USERS_HAVE_IT = {key: True for key in TINY if key.startswith("resilience.") and "check_for" not in key} | {
    "checkpoint.async_mode": "async",
    "checkpoint.interval": 20,
    "checkpoint.keep_latest_k": 2,
    "metrics.enable_tensorboard": True,
    "metrics.log_freq": 1,
    "training.steps": FOREVER,
    "fault_tolerance.heartbeat_timeout_ms": 2000,
    "monitor.step_timeout_seconds": DEADLINE,
    "monitor.other_timeout_seconds": DEADLINE,
}
ANY = {"rank": lambda _: True}


@pytest.fixture
def disk(tmp_path):
    with contextlib.closing(Disk(tmp_path / "disk")) as made:
        yield made


def job_on(new_job, tmp_path, storage, size=1, ranks=1, settings=None):
    """A job whose events are read behind the mount, and whose own files are elsewhere."""
    (storage.behind / "run").mkdir()
    (tmp_path / "run").symlink_to(storage.behind / "run")
    settings = AS_USERS_HAVE_IT | (settings or {})
    return new_job(size=size, ranks=ranks, settings=settings, hooks=[("count_commits", tmp_path)])


def start(job, storage, replica=0, hooks=(), **options):
    return job.start(replica, {"job.dump_folder": storage.path / "run"}, hooks, **options)


def commits(tmp_path, replica=0):
    return (tmp_path / f"commits-{replica}").stat().st_size


def wait_for_commits(tmp_path, size, more):
    goals = {replica: commits(tmp_path, replica) + more for replica in range(size)}
    wait_until(lambda: all(commits(tmp_path, replica) >= goal for replica, goal in goals.items()), "more commits")


def train_on(tmp_path, size, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        wait_for_commits(tmp_path, size, 5)


def assert_undisturbed_and_whole(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job.assert_valid()
    assert len(job.events("replica.started")) == job.size and not job.events("rank.hung", **ANY)
    assert not [event for event in job.history() if "lost_lines" in event]
    for replica in range(job.size):
        steps = [event["step"] for event in job.events("step.committed", replica=replica)]
        assert steps == list(range(1, commits(tmp_path, replica) + 1))
        series = EventAccumulator(str(job.folder / "tb" / f"replica-{replica}"), {"scalars": 0}).Reload()
        assert [point.step for point in series.Scalars("loss_metrics/global_avg_loss")] == steps
        printed = (job.folder / f"output-{replica}").read_text()
        assert [int(step) for step in re.findall(r"step: *(\d+) .*loss", printed)] == steps
        assert job.outcome(replica) == ["interrupted", "signal"]


def test_training_goes_on_while_the_folder_stalls_or_fails_on_one_host_or_all(new_job, mount, tmp_path):
    hosts = [mount(f"host-{number}", tmp_path / "behind") for number in range(2)]
    job = job_on(new_job, tmp_path, hosts[0], size=2)
    for replica, host in enumerate(hosts):
        start(job, host, replica, [("print_to", host.path / "run" / f"output-{replica}")])
    job.wait_for("checkpoint.saved")
    with hosts[1].failing("hang"):
        train_on(tmp_path, 2, DEADLINE + 1)
        with hosts[0].failing("hang"):
            train_on(tmp_path, 2, DEADLINE + 1)
    for trouble in ("EIO", "ESTALE", "ENOSPC"):
        job.wait_for_members([0, 1])
        with hosts[0].failing(trouble), hosts[1].failing(trouble):
            wait_for_commits(tmp_path, 2, 25)
    job.wait_for_members([0, 1])
    job.stop()
    assert_undisturbed_and_whole(job, tmp_path)


def test_a_survivor_goes_on_while_the_folder_that_names_its_lighthouse_hangs(new_job, mount, tmp_path):
    """That is how a job under Slurm finds it."""
    host = mount("host", tmp_path / "behind")
    job = job_on(new_job, tmp_path, host, size=2)
    (host.behind / "lighthouse").write_text(job.address)
    job.address = f"file://{host.path}/lighthouse"
    start(job, host, 0)
    victim = job.start(1)
    job.wait_for("checkpoint.saved")
    with host.failing("hang"):
        victim.kill()
        wait_for_commits(tmp_path, 1, 20)
    job.wait_for_members([0])
    job.stop()
    job.assert_valid()


@SOAK
def test_five_minutes_of_fsfreeze_cost_no_line_and_little_memory(new_job, disk, tmp_path):
    """Prints the pace. `FREEZE_SECONDS` shortens it."""
    seconds = float(os.environ.get("FREEZE_SECONDS", 300))
    job = job_on(new_job, tmp_path, disk, size=2)
    workers = [start(job, disk, n, [("print_to", disk.path / "run" / f"output-{n}")]).processes[0] for n in range(2)]
    job.wait_for("checkpoint.saved")
    began = time.time()
    train_on(tmp_path, 2, min(seconds, 30))
    processes = [psutil.Process(event["pid"]) for event in job.events("replica.started")]
    processes += writers_of(*(worker.pid for worker in workers))
    before = [process.memory_info().rss for process in processes]
    with disk.failing("hang"):
        frozen = time.time()
        train_on(tmp_path, 2, seconds)
        after, thawed = [process.memory_info().rss for process in processes], time.time()
    job.wait_for("checkpoint.saved", time=lambda t: t > thawed)
    job.stop()
    assert_undisturbed_and_whole(job, tmp_path)
    assert len(processes) == 4 and all(now - then < 150e6 for then, now in zip(before, after, strict=True))
    for name, first, last in (("before", began, frozen), ("frozen", frozen, thawed)):
        steps = [e["seconds"] for e in job.events("step.committed", replica=0) if first < e["time"] < last]
        print(f"{name}: {len(steps) / (last - first):.1f} steps/s, median {statistics.median(steps) * 1e3:.1f} ms")
    print("MB of the trainers and writers:", [(a >> 20, b >> 20) for a, b in zip(before, after, strict=True)])


@pytest.mark.parametrize(
    "more",
    [{}, pytest.param({"fault_tolerance.semi_sync_method": "diloco", "fault_tolerance.sync_steps": 4}, marks=SOAK)],
)
def test_the_training_thread_touches_no_file_and_sigkill_loses_no_line(new_job, tmp_path, more):
    job = new_job(size=1, settings=AS_USERS_HAVE_IT | {"checkpoint.interval": 8} | more)
    replica = job.start()
    job.wait_for("checkpoint.saved")
    trainer, log = job.events("replica.started")[0]["pid"], tmp_path / "strace"
    with running([need("strace", root=True), "-p", trainer, "-y", "-s0", "-e", "trace=%file,%desc,sendmsg"], log):
        wait_until(lambda: "sendmsg" in log.read_text(), "strace")
        job.wait_for("checkpoint.saved", count=len(job.events("checkpoint.saved")) + 3)
    paths = set(re.findall(r'(?:\d<|")(/[^>"]*)', log.read_text()))
    assert not {path for path in paths if not path.startswith(("/proc/", "/sys/", "/dev/", "/memfd:"))}
    replica.kill()
    printed = [int(step) for step in re.findall(r"step: *(\d+) .*loss", replica.output)]
    recorded = job.events("step.committed")[-1]
    assert recorded["step"] >= printed[-1] - recorded.get("steps", 1)  # A step is printed before it is committed.
    job.assert_valid()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=SOAK)])
def test_a_step_that_is_stuck_in_storage_is_waited_for_and_a_real_hang_is_not(new_job, mount, tmp_path, ranks):
    storage, go = mount(), tmp_path / "go"
    (storage.behind / "module").write_text("text")
    deadline = {"monitor.step_timeout_seconds": 2, "resilience.inprocess_restart": False}
    job = new_job(ranks=ranks, settings=AS_USERS_HAVE_IT | deadline)
    hooks = [("read_in_step", 3, storage.path / "module", ranks - 1), ("hold_step", 5, go)]
    with storage.failing("hang"):
        replica = job.start(hooks=hooks)
        job.wait_for("run.warning", rank=ranks - 1, message=lambda text: str(storage.path / "module") in text)
        time.sleep(2)  # It has been stuck for twice the deadline.
        assert get(job.wait_for("inspector.started")["url"] + "/healthz")[0] == 200
    assert replica.wait() == 1
    assert {event["step"] for event in job.events("rank.hung", **ANY)} == {5}


def test_a_step_that_storage_never_lets_go_ends_as_storage_unavailable(new_job, mount):
    storage = mount()
    deadline = {"monitor.checkpoint_timeout_seconds": 3, "checkpoint.timeout_seconds": 2}
    job = new_job(settings=AS_USERS_HAVE_IT | deadline | {"monitor.step_timeout_seconds": 2})
    with storage.failing("hang"):
        assert job.start(hooks=[("read_in_step", 3, storage.path / "module")]).wait() == 1
    assert job.outcome() == ["failed", "storage_unavailable"] and not job.events("rank.hung")


@pytest.mark.parametrize("trouble", ["EIO", pytest.param("hang", marks=SOAK)])
def test_a_start_and_a_restart_wait_for_the_folder_and_use_up_no_restart(new_job, mount, tmp_path, trouble):
    storage = mount()
    job = job_on(new_job, tmp_path, storage, settings={"resilience.max_restarts": 1})
    with storage.failing(trouble):
        replica = start(job, storage)
        wait_until(lambda: "for storage" in replica.output, lambda: replica.output)
    saved = job.wait_for("checkpoint.saved")
    with storage.failing(trouble):
        os.kill(saved["pid"], signal.SIGKILL)
        wait_until(lambda: replica.output.count("s for storage:") == 2, lambda: replica.output[-3000:])
    job.wait_for("step.committed", pid=lambda pid: pid != saved["pid"])
    job.stop()
    assert [event["restarts"] for event in job.events("replica.restarted")] == [1]
    job.assert_valid()


def test_an_error_of_storage_inside_a_trainers_start_is_no_failure(new_job, mount, tmp_path):
    """TorchTitan writes the config there, and reads of the run folder still work."""
    storage = mount()
    settings = {"resilience.max_restarts": 0, "job.save_config_file": "config.json", "training.steps": 3}
    job = job_on(new_job, tmp_path, storage, settings=settings)
    with storage.failing("ENOSPC"):
        replica = start(job, storage)
        wait_until(lambda: "s for storage:" in replica.output, lambda: replica.output)
    replica.finish()
    assert [event["outcome"] for event in job.events("run.exited")] == ["finished"]
    assert not job.events("rank.failed") and not job.events("replica.restarted")
    job.assert_valid()


@pytest.mark.parametrize("signalled", [False, pytest.param(True, marks=SOAK)])
def test_a_start_gives_up_on_the_folder_at_its_deadline_or_a_signal(new_job, mount, tmp_path, signalled):
    storage = mount()
    deadline = {"fault_tolerance.quorum_timeout_seconds": 900 if signalled else 3}
    job = job_on(new_job, tmp_path, storage, size=0, settings=deadline)
    with storage.failing("ESTALE"):
        replica = start(job, storage)
        if signalled:
            wait_until(lambda: "for storage" in replica.output, lambda: replica.output)
            replica.signal(signal.SIGTERM)
        wait_until(lambda: not replica.alive, lambda: replica.output)
    assert replica.wait() == (0 if signalled else 1)
    wait_until((job.folder / "outcome" / "replica-0").exists, "the writer, which outlives the process")
    assert job.outcome() == (["interrupted", "signal"] if signalled else ["failed", "storage_unavailable"])
