"""`titan-elastic ctl`, against real replicas."""

import contextlib
import io
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.harness import FOREVER, NO_CHECKPOINTS, semi_sync, wait_until
from tests.integration.test_data import jsonl, texts
from tests.integration.test_launch import SMALL
from tests.launching import Launch
from titan_elastic.cli import main
from titan_elastic.config import environment
from titan_elastic.observe.report import write_report

SLOW, SOAK = pytest.mark.slow, pytest.mark.soak
LONG = {"training.steps": FOREVER, "lr_scheduler.warmup_steps": 0}


def ctl(run, *words):
    """Gives the step that the command names."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["ctl", str(run.folder), *map(str, words), "--wait=60"]) == 0
    return int(re.search(r"step (\d+)", output.getvalue())[1])


def refusal(run, capsys, *words):
    assert main(["ctl", str(run.folder), *map(str, words)]) == 1
    return capsys.readouterr().err


def rates(job, replica, after):
    return {event["lr"] for event in job.events("step.committed", replica=replica, step=lambda step: step > after)}


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"settings": {}}, id="synchronous"),
        pytest.param({"settings": semi_sync()}, id="diloco", marks=SOAK),
        pytest.param({"settings": {"fault_tolerance.global_batch": "fixed"}, "ranks": 2}, id="two ranks", marks=SOAK),
    ],
)
def test_a_job_is_steered_through_a_crash_a_drain_and_a_relaunch(new_job, options):
    settings = LONG | options["settings"] | {"fault_tolerance.quorum_timeout_seconds": 20}
    job = new_job(size=2, **options | {"settings": settings})
    first, second = job.start_all()
    job.wait_for_members([0, 1])

    paused = ctl(job, "pause")
    assert ctl(job, "set", "optimizer.lr", "2e-3") == ctl(job, "save") == paused
    job.wait_for("checkpoint.saved", step=paused)
    second.kill()
    second = job.start(1)  # With the old rate in its settings.
    job.wait_for("replica.healed", replica=1, step=paused)
    assert not job.events("step.committed", step=lambda step: step > paused)
    assert write_report(job.folder)[1]["state"] == "paused"
    assert ctl(job, "resume") == paused
    job.wait_for_members([0, 1])

    drained = ctl(job, "drain", 1)
    second.finish()
    assert job.outcome(1) == ["stopped", "drain"]
    assert job.events("step.committed", replica=1)[-1]["step"] == drained
    second = job.start(1, settings={"optimizer.lr": 2e-3})  # The file was edited to match.
    job.wait_for_members([0, 1])

    stopped = ctl(job, "stop")
    first.finish()
    second.finish()
    assert job.outcome(0) == job.outcome(1) == ["stopped", "stop"] and job.checkpoints()[-1] == stopped
    job.start(1, environ={environment.RESTARTS: "1"}).finish()  # A restart that came too late.
    assert job.outcome(1) == ["stopped", "stop"]

    replicas = job.start_all()
    job.wait_for_members([0, 1])
    last = ctl(job, "pause") + 8
    assert rates(job, 0, paused) == rates(job, 1, paused) == {2e-3}
    ctl(job, "set", "training.steps", last)
    ctl(job, "resume")
    for replica in replicas:
        replica.finish()
    assert job.outcome() == ["finished", "finished"] and job.checkpoints()[-1] == last
    assert not job.events("run.rolled_back")
    listed = [(each["command"], each["step"]) for each in write_report(job.folder)[1]["commands"]]
    assert {("save", paused), ("drain 1", drained), ("stop", stopped)} < set(listed) and len(listed) == 11
    job.assert_valid()


def test_live_values_give_the_bits_of_a_relaunch_with_them_and_an_edited_file_beats_them(new_job):
    live = new_job("live", settings=LONG | {"checkpoint.keep_latest_k": 0})
    replica = live.start()
    live.wait_for("step.committed")
    at = ctl(live, "pause")
    changes = {"optimizer.lr": 0.003, "training.steps": at + 6, "checkpoint.interval": 2}
    for key, value in changes.items():
        ctl(live, "set", key, value)
    ctl(live, "resume")
    replica.finish()
    assert live.checkpoints()[-3:] == [step for step in range(at + 1, at + 7) if step % 2 == 0 or step == at + 6][-3:]

    relaunched = new_job("relaunched", settings=LONG)
    relaunched.run(settings={"resilience.exit_interval": at}).run(settings=changes)
    assert live.digests() == relaunched.digests()

    live.run(settings={"training.steps": at + 9})
    assert live.surviving()[-1].step == at + 9 and 0 < max(rates(live, 0, at + 6)) <= 0.003
    live.assert_valid()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=SLOW), pytest.param(2, marks=SOAK)])
def test_the_weights_of_a_mix_change_and_outlast_a_rejoin_and_a_total_loss(new_job, tmp_path, capsys, ranks):
    def mix(*weights):
        return {"training.dataset_mix": [{"path": str(p), "weight": w} for p, w in zip(paths, weights, strict=True)]}

    def parts_read(after):
        commits = job.events("step.committed", time=lambda when: when > after)
        return {span[0] for commit in commits for span in commit["spans"]}

    paths = [jsonl(tmp_path / f"{n}.jsonl", [f"{n} {text}" for text in texts(60)]) for n in range(3)]
    job = new_job(size=2, ranks=ranks, settings=LONG | mix(1, 1, 0))
    first, second = job.start_all()
    job.wait_for("step.committed", step=3)
    assert "has 3 sources" in refusal(job, capsys, "set", "training.dataset_mix", "1,1")
    assert "only join at a launch" in refusal(job, capsys, "set", "training.dataset_mix", "1,1,1")
    job.wait_for("checkpoint.saved", step=ctl(job, "save"))
    job.wait_for("step.committed", step=ctl(job, "set", "training.dataset_mix", "0,1,0") + 2)
    changed = time.time()
    second.kill()
    second = job.start(1, settings=mix(0, 1, 0))
    job.wait_for_members([0, 1])
    first.kill()
    second.kill()
    job.start_all()
    job.wait_for_members([0, 1])
    assert parts_read(changed) == {1}
    job.wait_for("step.committed", step=ctl(job, "set", "training.dataset_mix", "1,0,0") + 2)
    changed = time.time()
    job.wait_for_members([0, 1])
    job.stop()
    assert parts_read(changed) == {0}
    job.assert_valid()


@SLOW
def test_a_command_outlives_the_replica_that_received_it(new_job):
    job = new_job(size=2, settings=LONG, hooks=[(die_on_a_command,)])
    job.start_all()
    job.wait_for_members([0, 1])
    step = ctl(job, "set", "optimizer.lr", 0.002)
    wait_until(lambda: sum(replica.alive for replica in job.replicas) == 1, "the receiver's death")
    job.wait_for("step.committed", step=step + 1, lr=0.002)
    job.stop()
    assert [event["step"] for event in job.events("command.agreed")] == [step]
    job.assert_valid()


def die_on_a_command():
    """A hook: the first replica that shows a proposal in a round dies before that round is over."""
    import os

    from titan_elastic.protocol import steering

    def take_in(ledger, present, original=steering.take_in):
        if ledger.me.proposals and ledger.me == next(state for state in present if state.proposals) and present[1:]:
            os.kill(os.getpid(), signal.SIGKILL)
        original(ledger, present)

    steering.take_in = take_in


def test_what_cannot_be_done_is_refused_with_the_reason(new_job, capsys, monkeypatch):
    job = new_job(settings=LONG | NO_CHECKPOINTS | {"fault_tolerance.enable": False})
    replica = job.start()
    job.wait_for("step.committed", step=2)
    assert "checkpoint.enable is false" in refusal(job, capsys, "stop")
    assert "already" in refusal(job, capsys, "set", "training.steps", 1)
    assert "it would leave 0 members" in refusal(job, capsys, "drain", 0)
    assert "ids run from 0 to 0" in refusal(job, capsys, "drain", 1)
    with monkeypatch.context() as patches:
        patches.setenv(environment.SECRET, "not the secret of this job")
        assert "the job's secret" in refusal(job, capsys, "pause")
    assert not job.events("command.agreed")
    replica.kill()
    assert "is running" in refusal(job, capsys, "pause")


@SOAK
def test_a_pause_trips_no_timeout(new_job):
    watched = {"resilience.enable_ft_package": True, "fault_tolerance.quorum_timeout_seconds": 4}
    short = {f"monitor.{name}_timeout_seconds": 3 for name in ("step", "other", "min")}
    job = new_job(size=2, settings=LONG | watched | short | {"fault_tolerance.timeout": "2s"})
    job.start_all()
    job.wait_for_members([0, 1])
    step = ctl(job, "pause")
    time.sleep(12)
    assert ctl(job, "resume") == step
    job.wait_for("step.committed", step=step + 1, members=[0, 1])
    job.stop()
    assert not job.events("step.rejected") + job.events("replica.dropped") + job.events("rank.hung")


@SOAK
def test_the_launcher_lets_a_drained_replica_go_and_ends_on_a_stop(tmp_path):
    with Launch(tmp_path / "run", "--replicas", "2", settings=SMALL | {"fault_tolerance.digest_interval": 1}) as launch:
        launch.wait_for("step.committed", members=[0, 1])
        drained = ctl(launch, "drain", 0)
        launch.wait_for("step.committed", step=drained + 15, members=[1])
        command = [sys.executable, "-m", "titan_elastic.cli", "ctl", launch.folder, "stop"]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert launch.process.wait(60) == 0, launch.output
    assert said == f"Stopping after step {launch.events('checkpoint.saved')[-1]['step']}, which is saved first\n"
    assert not launch.events("replica.restarted")
    launch.assert_valid()
