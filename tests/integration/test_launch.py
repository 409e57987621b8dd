"""Through real torchrun. Each start costs the imports, so these are few."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.harness import DEMO, FOREVER, flags, wait_until
from tests.launching import BIN, Launch, all_gone
from titan_elastic.history.verify import examine
from titan_elastic.protocol.exits import size_in

SMALL = {"training.seq_len": 64, "training.local_batch_size": 1, "training.steps": FOREVER}


@pytest.mark.soak
def test_the_demo_kills_heals_and_verifies(tmp_path):
    done = subprocess.run([BIN / "titan-elastic", "demo"], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        "quorum [0]",
        "Failed:   replica 1, kill in step 20",
        "bit-identical in replicas 0, 1",
        "Verify:   valid",
    ):
        assert line in done.stdout
    assert "[titan]" not in done.stdout + done.stderr
    run = examine(tmp_path / "outputs" / "demo")[0].surviving()
    assert run[-1].loss < run[0].loss / 2


@pytest.mark.slow
def test_torchrun_alone_embeds_a_lighthouse(tmp_path):
    command = [BIN / "torchrun", "-m", "titan_elastic.train", "--job.config_file", DEMO, "--training.steps", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert subprocess.run([BIN / "titan-elastic", "verify", tmp_path / "outputs" / "train"]).returncode == 0


@pytest.mark.slow
def test_the_reason_for_a_stop_comes_below_torchruns_traceback(tmp_path):
    log = tmp_path / "log"
    command = [BIN / "torchrun", "-m", "titan_elastic.train", "--job.config_file", DEMO, *flags(SMALL)]
    with log.open("w") as file:
        torchrun = subprocess.Popen(command, cwd=tmp_path, stdout=file, stderr=file)
    try:
        wait_until((tmp_path / "outputs/train/history").exists, log.read_text)  # Its handlers are in place.
    finally:
        torchrun.terminate()
        torchrun.wait(60)
    wait_until(lambda: "Replica 0 interrupted: Received SIGTERM" in log.read_text().splitlines()[-1], log.read_text, 10)


@pytest.mark.slow
@pytest.mark.parametrize("torchrun", ["torch.distributed.run", "titan_elastic.runtime.torchrun"])
def test_a_refusal_is_not_buried_under_a_traceback(tmp_path, torchrun):
    command = [sys.executable, "-m", torchrun, "-m", "titan_elastic.train", "--training.stepz", "2"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "training.stepz" in done.stderr.rpartition("Traceback")[2]
    assert ("Traceback" in done.stderr) == (torchrun == "torch.distributed.run")


@pytest.mark.system
def test_the_launcher_restarts_replicas_and_the_lighthouse_and_ctrl_c_saves_and_leaves_nothing(tmp_path):
    faults = ["--fault", "raise:1@3", "--fault", "lighthouse@2"]
    with Launch(
        tmp_path / "run", "--replicas", "2", *faults, settings=SMALL | {"resilience.inprocess_restart": False}
    ) as launch:
        healed = launch.wait_for("replica.healed", replica=1)
        launch.wait_for("step.committed", step=healed["step"] + 2, members=[0, 1])
        processes = launch.descendants()
        assert sum("--shutdown-timeout=600" in process.cmdline() for process in processes) == 2
        launch.process.send_signal(signal.SIGINT)
        assert launch.process.wait(300) == 0, launch.log.read_text()
    assert all_gone(processes)
    tree, verdict = examine(launch.folder)
    assert launch.events("checkpoint.saved")[-1]["step"] == tree.surviving()[-1].step
    assert verdict.word == "valid" and not launch.events("run.rolled_back")
    assert "The lighthouse died, and was started again" in launch.log.read_text()


@pytest.mark.slow
def test_ranks_restart_under_torchrun_and_the_launchers_own_death_leaves_nothing(tmp_path):
    arguments = ["--replicas", "1", "--nproc-per-replica", "2", "--fault", "kill:0@2"]
    with Launch(tmp_path / "run", *arguments, settings=SMALL) as launch:
        launch.wait_for("step.committed", step=3)
        assert len(launch.events("replica.restarted", in_process=True)) == len(launch.events("replica.restarted")) == 1
        processes = launch.descendants()
        launch.process.kill()
        try:
            wait_until(lambda: all_gone(processes), "the launcher's processes to end")
        finally:
            for process in processes:
                if not all_gone([process]):
                    psutil.Process(process.pid).kill()
    assert launch.events("checkpoint.saved")


@pytest.mark.soak
def test_past_the_limit_the_launcher_gives_up_and_says_why(tmp_path):
    arguments = ["--replicas", "1", "--max-restarts", "0", "--fault", "raise:0@1"]
    with Launch(tmp_path / "run", *arguments, settings=SMALL | {"resilience.inprocess_restart": False}) as launch:
        assert launch.process.wait(300) == 1
    assert "error: Replica 0 is not started again (--max-restarts 0): InjectedFault" in launch.log.read_text()


@pytest.mark.soak
def test_a_job_that_finishes_without_its_evicted_replica_exits_0_and_names_it(tmp_path):
    settings = SMALL | {"training.steps": 12, "guards.max_transient_faults": 1, "fault_tolerance.digest_interval": 1}
    with Launch(tmp_path / "run", "--replicas", "2", "--fault", "nan:1@3", settings=settings) as launch:
        assert launch.process.wait(300) == 0, launch.output
    assert launch.output.splitlines()[-1].startswith("The job ended without replica 1, which was evicted: Rank 0")
    assert "Replica 1 is evicted: Rank 0" in (launch.folder / "logs" / "replica-1.log").read_text()
    assert len(launch.events("replica.started", replica=1)) == 1
    assert (launch.commits()[-1]["step"], launch.commits()[-1]["members"]) == (12, [0])
    launch.assert_valid()


def ctl(run, *words):
    subprocess.run([BIN / "titan-elastic", "ctl", run.folder, *words], check=True, timeout=300)


def next_commit(run, **fields):
    now = time.time()
    return wait_until(
        lambda: [event for event in run.events("step.committed", **fields) if event["time"] > now],
        lambda: run.output[-5000:],
        300,
        0.2,
    )[0]


@pytest.mark.soak
def test_the_launchers_spare_takes_over_and_the_launcher_follows_a_resize(tmp_path):
    with Launch(tmp_path / "run", "--replicas", "1", "--spares", "1", settings=SMALL) as launch:
        next_commit(launch, members=[0], spares=[1])
        psutil.Process(launch.events("replica.started", replica=0)[-1]["pid"]).kill()
        next_commit(launch, members=[1], spares=[0])
        ctl(launch, "resize", "2")
        next_commit(launch, members=[0, 1], spares=[2])
        ctl(launch, "resize", "1")
        launch.wait_for("run.exited", outcome="interrupted")
        next_commit(launch)
        ctl(launch, "stop")
        assert launch.process.wait(300) == 0, launch.output
    assert len(launch.events("replica.restarted")) == 1 and not launch.events("run.rolled_back")
    launch.assert_valid()


@pytest.mark.soak
def test_a_relaunch_starts_the_live_size_and_a_replica_that_a_resize_sends_away_is_no_failure(tmp_path):
    with Launch(tmp_path / "run", "--replicas", "1", settings=SMALL) as launch:
        launch.wait_for("step.committed")
        ctl(launch, "resize", "2")
        ctl(launch, "stop")
        assert launch.process.wait(300) == 0, launch.output
    with Launch(tmp_path / "run", "--replicas", "1", settings=SMALL) as launch:
        assert next_commit(launch)["members"] == [0, 1] and "The job's size is 2" in launch.output
        ctl(launch, "resize", "1")
        assert size_in(launch.wait_for("run.exited", replica=1, reason="drain")["message"]) == 1
        next_commit(launch, members=[0])
        launch.process.send_signal(signal.SIGINT)
        assert launch.process.wait(300) == 0, launch.output
    assert not launch.events("replica.restarted")
    launch.assert_valid()


@pytest.mark.soak
def test_faults_strike_a_spare_that_stands_by_and_do_not_use_up_its_restarts(tmp_path):
    faults = ["--fault", "kill:1@5", "--fault", "kill:1@6"]
    settings = SMALL | {"resilience.max_restarts": 1}
    with Launch(tmp_path / "run", "--replicas", "1", "--spares", "1", *faults, settings=settings) as launch:
        launch.wait_for("replica.restarted", count=2)
        next_commit(launch, spares=[1])
        ctl(launch, "set", "training.steps", str(launch.commits()[-1]["step"] + 50))
        assert launch.process.wait(300) == 0, launch.output
    assert len(launch.events("fault.injected", replica=1)) == len(launch.events("replica.restarted", in_process=True))
    assert not launch.events("spare.promoted") and not launch.events("step.rejected")
    assert launch.events("run.exited", replica=1)[-1]["outcome"] == "finished"
    launch.assert_valid()
