"""`titan-elastic launch` with the demo's settings, and a run folder on a real mount that fails."""

import contextlib
import json
import signal
import sys

import psutil
import pytest

from tests.harness import DEMO, FOREVER, ROOT, flags, wait_until
from tests.launching import BIN, Launch, Run
from tests.mounts import Disk
from tests.programs import get, need, running

SMALL = {"training.seq_len": 32, "training.local_batch_size": 1, "training.steps": FOREVER}
SOAK = pytest.mark.soak


@contextlib.contextmanager
def launched(disk, replicas):
    """Gives the launch, read through the folder behind the mount. Its checkpoints and its output are elsewhere."""
    saves = disk.behind.with_name("saves")
    settings = SMALL | {"checkpoint.folder": saves, "checkpoint.interval": FOREVER}
    log = disk.behind.with_name("launch.log")
    with Launch(disk.path / "run", f"--replicas={replicas}", settings=settings, log=log) as launch:
        launch.folder, launch.saves = disk.behind / "run", saves
        launch.wait_for("step.committed", step=3, members=list(range(replicas)))
        yield launch


def step_of(url):
    return json.loads(get(f"{url}/status")[1])["trainer"]["step"]


def saved_steps(folder):
    return [int(path.parent.name[5:]) for path in folder.glob("step-*/manifest.json")]


def torchrun_of(launch, replica):
    return [
        process
        for process in psutil.Process(launch.process.pid).children()
        if process.status() != psutil.STATUS_ZOMBIE and f"--fault_tolerance.replica_id={replica}" in process.cmdline()
    ]


@SOAK
@pytest.mark.parametrize("trouble", ["hang", "EIO"])
def test_a_signal_during_an_outage_saves_and_the_launcher_ends_before_the_folder_is_back(mount, trouble):
    disk = mount()
    with launched(disk, 1) as launch, disk.failing(trouble):
        url = launch.wait_for("inspector.started")["url"]
        step = step_of(url) + 5
        wait_until(lambda: step_of(url) > step, "steps")
        assert [get(f"{url}/{probe}")[0] for probe in ("healthz", "readyz", "metrics")] == [200] * 3
        launch.process.terminate()
        assert launch.process.wait(120) == 0, launch.output
    assert "Received SIGTERM" in launch.output and "Verify:   cannot tell" in launch.output
    assert max(saved_steps(launch.saves)) >= step
    assert launch.wait_for("run.exited")["step"] == max(saved_steps(launch.saves))
    launch.assert_valid()


@SOAK
@pytest.mark.parametrize("trouble", ["ESTALE", "hang"])
def test_a_replica_that_is_killed_during_an_outage_is_started_again_and_no_step_is_lost(mount, trouble):
    disk = mount()
    with launched(disk, 2) as launch:
        (victim,) = torchrun_of(launch, 1)
        with disk.failing(trouble):
            for process in [victim, *victim.children(recursive=True)]:
                process.kill()
            wait_until(lambda: set(torchrun_of(launch, 1)) - {victim}, lambda: launch.output)
        healed = launch.wait_for("replica.healed", replica=1, patience=120)
        launch.wait_for("step.committed", step=healed["step"] + 2, members=[0, 1])
        launch.process.terminate()
        assert launch.process.wait(120) == 0, launch.output
    assert len(launch.events("replica.started", replica=0)) == 1 and not launch.events("run.rolled_back")
    assert "Verify:   valid" in launch.output
    assert "Replica 1 healed" in (launch.folder / "logs" / "replica-1.log").read_text()


@SOAK
def test_a_folder_that_can_be_read_and_takes_no_writes_does_not_pass_for_a_valid_run(tmp_path):
    with contextlib.closing(Disk(tmp_path / "disk")) as disk, launched(disk, 1) as launch, disk.failing("hang"):
        url = launch.wait_for("inspector.started")["url"]
        step = step_of(url) + 5
        wait_until(lambda: step_of(url) > step, "steps")
        launch.process.terminate()
        assert launch.process.wait(120) == 0, launch.output
    assert "Verify:   cannot tell" in launch.output and "Trained:" not in launch.output


@SOAK
def test_a_container_does_not_end_before_an_outage_at_the_end_of_the_run_does(mount, tmp_path):
    """When the first process of a PID namespace exits, the kernel kills the writers too."""
    disk, run = mount(), Run(tmp_path / "run")
    settings = SMALL | {"checkpoint.folder": tmp_path / "saves", "training.steps": 40, "fault_tolerance.group_size": 1}
    command = [need("unshare", root=True), "--pid", "--mount-proc", "--kill-child", BIN / "titan-elastic", "replica"]
    command += [f"--job.config_file={DEMO}", f"--job.dump_folder={disk.path}", *flags(settings)]
    run.folder = disk.behind
    with running(command, run.log) as container:
        run.wait_for("step.committed")
        with disk.failing("EIO"):
            wait_until(lambda: "end of the history" in run.output or container.poll() is not None, lambda: run.output)
        assert container.wait(60) == 0, run.output
    assert len(run.commits()) == 40 and (run.folder / "job" / "finished.json").exists()
    run.assert_valid()


BREAKS_ON_A_SIGNAL = """
import signal, sys
from titan_elastic.cli import main
from titan_elastic.launch.launcher import Launcher
Launcher._on_signal = lambda *_: 1 / 0
sys.exit(main())
"""


@SOAK
def test_a_launcher_that_fails_lets_the_replicas_save_though_their_logs_cannot_be_opened(tmp_path):
    run = Run(tmp_path / "run")
    run.folder.mkdir()
    (run.folder / "logs").touch()
    arguments = ["launch", "--replicas=1", f"--job.config_file={DEMO}", f"--job.dump_folder={run.folder}"]
    with running([sys.executable, "-c", BREAKS_ON_A_SIGNAL, *arguments, *flags(SMALL)], run.log, cwd=ROOT) as launcher:
        run.wait_for("step.committed", step=2)
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(120) == 1
    assert "The launcher failed, and stopped the job: ZeroDivisionError" in run.output
    assert run.events("checkpoint.saved")[-1]["step"] == run.commits()[-1]["step"]


@SOAK
def test_injected_outages_cost_no_step_and_are_in_the_summary(tmp_path):
    faults = [f"--fault={fault}" for fault in ("stall@5", "ioerror:1@12", "kill:0@14")]
    with Launch(tmp_path / "run", "--replicas=2", *faults, settings=SMALL) as launch:
        healed = launch.wait_for("replica.healed", replica=0, patience=120)
        launch.wait_for("step.committed", step=healed["step"] + 2)
        launch.process.terminate()
        assert launch.process.wait(120) == 0, launch.output
    for line in ("storage of every replica, stall in", "storage of replica 1, ioerror in step 12", "Lost:     0"):
        assert line in launch.output
    launch.assert_valid()
