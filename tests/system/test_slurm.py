"""The shipped batch scripts, unchanged, on a real Slurm of four nodes."""

import os
import re

import psutil
import pytest

from tests.harness import FOREVER, wait_until
from tests.slurm import Slurm, can_track_by_cgroup

pytestmark = pytest.mark.system
SOAK = pytest.mark.soak
ENDLESS = {"training.steps": FOREVER, "checkpoint.interval": FOREVER, "fault_tolerance.digest_interval": 2}
NO_WARNING = "--signal=B:USR2@0"


@pytest.fixture(scope="module")
def cluster():
    with Slurm("cgroup" if can_track_by_cgroup() else "linuxproc", node_timeout=20) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.reset()


def wait_for_text(run, text):
    wait_until(lambda: text in run.output, lambda: run.output[-4000:], 240)


def assert_nothing_lost(run):
    assert run.events("checkpoint.saved")[-1]["step"] == len(run.commits()), run.output
    run.assert_valid()


def test_a_single_job_is_preempted_warned_and_finishes_with_no_step_lost(slurm, tmp_path):
    run = slurm.submit("single.sbatch", tmp_path / "run", settings={"training.steps": 36})
    run.wait_for("step.committed", step=3)
    slurm("scontrol", "requeue", run.id)
    run.wait_for("step.committed", step=run.wait_for("checkpoint.loaded")["step"] + 2)
    slurm("scancel", "--batch", "--signal=USR1", run.id)  # As before the time limit.
    slurm.wait(run, "COMPLETED")
    assert slurm.field(run.id, "Restarts") == "2"
    assert [event["step"] for event in run.commits()] == list(range(1, 37))
    assert {event["group_size"] for event in run.events("replica.started")} == {2}
    assert re.search(r"\n1: \[elastic\] .* Replica 1 finished", run.output)
    run.assert_valid()


@SOAK
@pytest.mark.parametrize("tracking", ["cgroup", "linuxproc", "SignalChildrenProcesses"])
@pytest.mark.parametrize(
    "delivery", ["tasks", "script", "everything", "warning", "warning to tasks", "requeue", "preemption", "time limit"]
)
def test_a_stop_saves_and_is_requeued_however_slurm_delivers_it(tmp_path, tracking, delivery):
    children = tracking == "SignalChildrenProcesses"
    with Slurm("cgroup" if children else tracking, signal_children=children) as slurm:
        nodes = 2 if tracking == "cgroup" and delivery in ("tasks", "preemption") else 1
        options = [f"--nodes={nodes}", *[NO_WARNING] * (delivery == "time limit")]
        run = slurm.submit("single.sbatch", tmp_path / "run", *options, settings=ENDLESS)
        run.wait_for("step.committed", step=3)
        command = {
            "tasks": f"scancel --signal=TERM {run.id}",
            "script": f"scancel --batch --signal=TERM {run.id}",
            "everything": f"scancel --full --signal=TERM {run.id}",
            "warning": f"scontrol update JobId={run.id} TimeLimit=4",
            "warning to tasks": f"scancel --signal=USR1 {run.id}",
            "requeue": f"scontrol requeue {run.id}",
            "preemption": "sbatch --partition=urgent --nodes=4 --exclusive --output=/dev/null --wrap=true",
            "time limit": f"scontrol update JobId={run.id} TimeLimit=1",
        }[delivery]
        slurm(*command.split())
        if "scancel" in command:
            slurm(*command.split())
        wait_until(lambda: slurm.field(run.id, "Restarts") == "1", lambda: run.output[-4000:], 240, every=0.3)
        wait_for_text(run, "Outcome")
        slurm("scancel", run.id)
        assert "Outcome: interrupted" in run.output and ("TIME LIMIT" in run.output) == (delivery == "time limit")
        assert_nothing_lost(run)


@SOAK
@pytest.mark.parametrize("how", ["dies", "is requeued"])
def test_an_array_goes_on_while_the_node_with_the_lighthouse(slurm, tmp_path, how):
    run = slurm.submit("array.sbatch", tmp_path / "run", "--array=3-4", settings=ENDLESS)
    run.wait_for("step.committed", members=[0, 1])
    first = (run.folder / "job/lighthouse").read_text().split()[0]
    node = next(name for name, host in slurm.hosts.items() if f"//{host.address}:" in first)
    task = slurm("squeue", "-h", f"--nodelist={node}", "-o%i")
    replica = int(task[-1]) - 3
    slurm.kill(node) if how == "dies" else slurm("scontrol", "requeue", task)
    run.wait_for("step.committed", members=[1 - replica])
    run.wait_for("step.committed", members=[0, 1], step=run.wait_for("replica.healed", replica=replica)["step"] + 1)
    assert (run.folder / "job/lighthouse").read_text().split()[0] != first
    slurm("scancel", run.id)
    wait_until(lambda: not slurm("squeue", "-h"), lambda: run.output[-4000:], every=0.3)
    assert len(run.events("replica.started", replica=1 - replica)) == 1
    assert_nothing_lost(run)


@SOAK
@pytest.mark.parametrize(("nodes", "place"), [(2, 1), (4, 3), (4, 2)])
def test_a_dead_node_costs_a_single_job_one_replica_until_it_is_requeued(slurm, tmp_path, nodes, place):
    settings = ENDLESS | {"hosts-per-replica": nodes // 2}
    run = slurm.submit("single.sbatch", tmp_path / "run", f"--nodes={nodes}", settings=settings)
    run.wait_for("step.committed", members=[0, 1], step=3)
    slurm.kill(dead := slurm.nodes_of(run)[place])
    wait_for_text(run, f"is not started again: the job has lost {dead}")
    run.wait_for("step.committed", members=[0], step=run.commits()[-1]["step"] + 2)
    assert slurm.field(run.id, "Restarts") == "0" and len(run.events("replica.started", replica=0, rank=0)) == 1
    slurm("scancel", "--batch", "--signal=USR1", run.id)
    wait_for_text(run, "Requeueing")
    assert_nothing_lost(run)


@SOAK
@pytest.mark.parametrize(("place", "fewest"), [(0, 1), (1, 2)], ids=["the script's", "one too many"])
def test_a_single_job_that_cannot_do_without_a_dead_node_saves_and_is_requeued(slurm, tmp_path, place, fewest):
    settings = ENDLESS | {"fault_tolerance.min_replica_size": fewest}
    run = slurm.submit("single.sbatch", tmp_path / "run", settings=settings)
    run.wait_for("step.committed", step=3)
    slurm.kill(slurm.nodes_of(run)[place])
    loaded = run.wait_for("checkpoint.loaded")["step"]
    run.wait_for("step.committed", step=loaded + 1, members=[0, 1])
    assert loaded >= 3 and slurm.field(run.id, "Restarts") == "1"
    run.assert_valid()


@SOAK
def test_a_dead_node_that_slurm_has_not_given_up_does_not_hold_the_job_past_its_time_limit(tmp_path):
    with Slurm("linuxproc") as slurm:
        run = slurm.submit("single.sbatch", tmp_path / "run", "--time=2", NO_WARNING, settings=ENDLESS)
        run.wait_for("step.committed", step=3)
        slurm.kill("n2")
        slurm("scancel", "--batch", "--signal=USR1", run.id)
        wait_for_text(run, "Requeueing")
        assert "Replica 1 on n2 has not stopped in time" in run.output and "TIME LIMIT" not in run.output
        assert_nothing_lost(run)


@SOAK
def test_a_replica_that_fails_in_a_single_job_starts_again_on_its_node(slurm, tmp_path):
    run = slurm.submit("single.sbatch", tmp_path / "run", settings=ENDLESS | {"resilience.inprocess_restart": False})
    run.wait_for("step.committed", members=[0, 1])
    psutil.Process(run.wait_for("replica.started", replica=1)["pid"]).kill()
    run.wait_for("step.committed", members=[0, 1], step=run.wait_for("replica.healed", replica=1)["step"] + 1)
    assert slurm.field(run.id, "Restarts") == "0" and len(run.events("replica.started", replica=0)) == 1


@SOAK
def test_a_drained_replica_stays_away_and_a_stopped_job_is_not_requeued(slurm, tmp_path):
    run = slurm.submit("single.sbatch", tmp_path / "run", settings=ENDLESS | {"fault_tolerance.digest_interval": 1})
    run.wait_for("step.committed", members=[0, 1], step=2)
    assert "Replica 1 leaves" in slurm("titan-elastic", "ctl", run.folder, "drain", 1)
    wait_for_text(run, "is drained, and is not started again")
    assert "Stopping after" in slurm("titan-elastic", "ctl", run.folder, "stop")
    slurm.wait(run, "COMPLETED")
    assert slurm.field(run.id, "Restarts") == "0" and "Outcome: stopped" in run.output
    assert_nothing_lost(run)


@SOAK
def test_a_spare_takes_over_from_a_dead_node(slurm, tmp_path):
    run = slurm.submit("single.sbatch", tmp_path / "run", "--nodes=3", settings=ENDLESS | {"spares": 1})
    run.wait_for("step.committed", members=[0, 1], spares=[2])
    slurm.kill(slurm.nodes_of(run)[1])
    run.wait_for("step.committed", members=[0, 2])
    assert {event["group_size"] for event in run.events("replica.started")} == {2}
    assert slurm.field(run.id, "Restarts") == "0" and not run.events("run.rolled_back")
    assert "Stopping after" in slurm("titan-elastic", "ctl", run.folder, "stop")
    run.wait_for("run.exited", replica=2, outcome="stopped")
    assert_nothing_lost(run)


@SOAK
def test_a_further_array_grows_a_job_and_ends_when_that_shrinks(slurm, tmp_path):
    run = slurm.submit("single.sbatch", tmp_path / "run", "--nodes=1", settings=ENDLESS)
    run.wait_for("step.committed")
    assert "room for 2" in slurm("titan-elastic", "ctl", run.folder, "resize", 2)
    settings = ENDLESS | {"first-replica": 1, "fault_tolerance.group_size": 1}
    further = slurm.submit("array.sbatch", run.folder, "--array=0", settings=settings)
    run.wait_for("step.committed", members=[0, 1])
    assert "room for 1" in slurm("titan-elastic", "ctl", run.folder, "resize", 1)
    slurm.wait(further, "COMPLETED")
    late = slurm.submit("single.sbatch", run.folder, "--nodes=1", settings=settings)  # As after a requeue.
    slurm.wait(late, "COMPLETED")
    assert "Stopping after" in slurm("titan-elastic", "ctl", run.folder, "stop")
    slurm.wait(run, "COMPLETED")
    assert [slurm.field(job.id, "Restarts") for job in (run, further, late)] == ["0"] * 3
    assert len(run.events("replica.started", replica=0)) == 1
    assert_nothing_lost(run)


@SOAK
def test_two_replicas_share_a_node(slurm, tmp_path):
    options = ["--nodes=1", "--ntasks-per-node=2"]
    run = slurm.submit("single.sbatch", tmp_path / "run", *options, settings={"training.steps": 3})
    slurm.wait(run, "COMPLETED")
    assert [event["members"] for event in run.commits()] == [[0, 1]] * 3


@SOAK
def test_a_node_that_lacks_the_mount_is_left_out_and_then_excluded(slurm, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    slurm.on("n2", "mount", "-t", "tmpfs", "-o", "ro", "empty", shared)
    run = slurm.submit("single.sbatch", shared / "run", settings=ENDLESS | {"fault_tolerance.start_timeout_seconds": 3})
    wait_for_text(run, "Replica 1 on n2 is not started again")
    run.wait_for("step.committed", members=[0])
    slurm("scancel", "--batch", "--signal=USR1", run.id)
    wait_until(lambda: slurm.field(run.id, "ExcNodeList") == "n2", lambda: run.output[-4000:], every=0.3)
    assert run.output.count("on n2 failed") == 1


@SOAK
def test_a_path_that_no_node_has_is_tried_five_times(slurm, tmp_path):
    settings = {"job.dump_folder": "/dev/null/run"}
    run = slurm.submit("single.sbatch", tmp_path / "run", "--nodes=1", "--comment=mine", settings=settings)
    slurm.wait(run, "FAILED")
    assert slurm.field(run.id, "Restarts") == "4" and "it failed 5 times in a row" in run.output
    comment = slurm("squeue", "-h", "--states=all", "-j", run.id, "-o%k")
    assert comment.startswith("mine [titan-elastic: attempts 0 to 4 failed] [titan-elastic: no start up to attempt 4,")


@SOAK
def test_failures_are_requeued_and_a_host_that_keeps_failing_is_excluded(slurm, tmp_path):
    settings = {"training.steps": FOREVER, "resilience.inprocess_restart": False, "checkpoint.interval": 2}
    run = slurm.submit("single.sbatch", tmp_path / "run", "--nodes=1", settings=settings)
    hosts = []
    while len(hosts) == len(set(hosts)):  # Slurm may give a requeued job any node.
        started = run.wait_for("replica.started", count=len(hosts) + 1)
        assert slurm.field(run.id, "ExcNodeList") == "(null)"
        hosts.append(started["host"])
        run.wait_for("checkpoint.saved", pid=started["pid"])
        psutil.Process(started["pid"]).kill()
    wait_until(lambda: slurm.field(run.id, "ExcNodeList") == hosts[-1], lambda: run.output[-4000:], every=0.3)
    assert run.events("checkpoint.loaded")


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"training.steps": "many"}, 2, "training.steps is 'many'"),
        pytest.param({"resilience.exit_interval": 1, "max-requeues": 0}, 75, "--max-requeues", marks=SOAK),
        pytest.param({"optimizer.lr": 100, "guards.spiky_loss_action": "abort"}, 78, "Guard", marks=SOAK),
    ],
    ids=["a bad config", "the limit", "a guard"],
)
def test_what_a_requeue_cannot_mend_is_not_requeued(slurm, tmp_path, settings, code, message):
    run = slurm.submit("single.sbatch", tmp_path / "run", "--nodes=1", settings=settings)
    slurm.wait(run, "FAILED")
    assert (slurm.field(run.id, "ExitCode"), slurm.field(run.id, "Restarts")) == (f"{code}:0", "0")
    assert message in run.output


@SOAK
@pytest.mark.parametrize("trouble", ["EIO", "hang"])
def test_a_warning_during_an_outage_of_the_run_folder_saves_and_requeues(mount, tmp_path, trouble):
    disk, saves = mount(), tmp_path / "saves"
    os.mkdir(disk.path / "run")
    with Slurm("linuxproc") as slurm:  # A node sees only the mounts that were there when it started.
        settings = ENDLESS | {"checkpoint.folder": saves, "job.dump_folder": disk.path / "run"}
        run = slurm.submit("single.sbatch", tmp_path / "unused", "--nodes=1", settings=settings)
        run.folder = disk.behind / "run"
        run.wait_for("step.committed", step=3)
        with disk.failing(trouble):
            slurm("scancel", "--batch", "--signal=USR1", run.id)
            wait_for_text(run, "Requeueing")
        assert "Outcome: interrupted" in run.output and list(saves.glob("step-*/manifest.json"))
        assert run.wait_for("checkpoint.loaded")["step"] >= 3
