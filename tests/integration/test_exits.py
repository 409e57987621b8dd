import signal
import time

import pytest

from tests.harness import FOREVER, wait_until

ENDLESS = {"training.steps": FOREVER}


@pytest.mark.parametrize("enable", [True, False])
def test_a_signal_to_one_rank_stops_all_ranks_at_one_step_with_a_checkpoint(new_job, enable):
    settings = {"fault_tolerance.enable": enable, "resilience.exit_signals": ["usr1"]}
    job = new_job(ranks=2, settings=settings).run(hooks=[("signal_in_step", 5, signal.SIGUSR1, 1)])
    assert [job.events("run.exited", rank=rank)[0]["step"] for rank in (0, 1)] == [5, 5]
    assert (job.checkpoints(), job.outcome()) == ([5], ["interrupted", "signal"])
    job.assert_valid()


@pytest.mark.parametrize("size", [2, 3])
def test_sigterm_to_one_replica_is_a_leave_that_waits_out_no_timeout(new_job, size):
    # Had the others waited for the leaver's heartbeat to lapse, they would not finish.
    job = new_job(size=size, settings={"fault_tolerance.heartbeat_timeout_ms": 600_000}, faults=["term:0@5"]).run()
    others = list(range(1, size))
    assert [
        (e["replica"], e["subject"], e["step"]) for e in sorted(job.events("replica.left"), key=lambda e: e["replica"])
    ] == [(replica, 0, 5) for replica in others]
    assert not job.events("step.rejected") and not job.events("replica.dropped")
    assert [commit.members for commit in job.surviving()] == [[0, *others]] * 5 + [others] * 15
    assert (job.outcome(0), job.outcome(1)) == (["interrupted", "signal"], ["finished", "finished"])
    job.assert_valid()


@pytest.mark.parametrize("steps", [(5, 5, 5), (5, 6, 7)], ids=["together", "in-turn"])
def test_sigterm_to_all_ends_with_a_checkpoint_of_the_last_committed_step(new_job, steps):
    job = new_job(size=3, faults=[f"term:{replica}@{step}" for replica, step in enumerate(steps)]).run()
    assert job.checkpoints() == [job.surviving()[-1].step] == [max(steps)]
    assert not job.events("step.rejected")
    job.assert_valid()


def test_a_save_in_flight_survives_the_signal(new_job):
    job = new_job(settings={"checkpoint.interval": 5, "checkpoint.async_mode": "async"}, faults=["term:0@7"])
    replica = job.start(hooks=[("hold_save", 5, str(job.scratch / "go"))])
    job.wait_for("step.committed", step=7)
    (job.scratch / "go").touch()
    replica.finish()
    assert [event["step"] for event in job.events("checkpoint.saved")] == [5, 7]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_during_start_up_exits(new_job, ranks):
    job = new_job(ranks=ranks)
    replica = job.start(hooks=[("stall_start", str(job.scratch / "stalled"))])
    wait_until(lambda: len(list(job.scratch.glob("stalled-*"))) == ranks, "start-up")
    replica.signal(signal.SIGTERM)
    assert replica.wait() == (0 if ranks == 1 else 143)
    assert job.outcome() == ["interrupted", "signal"]


def test_a_signal_during_a_heal_exits_both_sides(new_job):
    long = {"fault_tolerance.timeout": "900s", "comm.train_timeout_seconds": 1000}
    job = new_job(size=2, settings=ENDLESS | long | {"fault_tolerance.start_timeout_seconds": 0})
    donor = job.start(0, hooks=[("stall_heal", str(job.scratch / "stalled"))])
    job.wait_for("step.committed", step=2)
    receiver = job.start(1)
    wait_until((job.scratch / "stalled").exists, "the heal")
    donor.signal(signal.SIGTERM)
    donor.finish()
    assert job.checkpoints() == [job.surviving()[-1].step]
    receiver.signal(signal.SIGTERM)
    receiver.finish()
    assert job.outcome(1) == ["interrupted", "signal"]


def test_a_signal_below_the_minimum_saves_and_exits(new_job):
    job = new_job(size=2, settings={"fault_tolerance.min_replica_size": 2}, faults=["kill:1@5"])
    job.start_all()
    job.wait_for("quorum.waiting", step=4)
    job.stop()
    assert job.checkpoints() == [4]


@pytest.mark.slow
def test_a_signal_to_all_with_the_lighthouse_gone_leaves_one_whole_checkpoint(new_job):
    job = new_job(size=3, settings=ENDLESS)
    job.start_all()
    job.wait_for("step.committed", step=3)
    job.lighthouse.kill()
    job.wait_for("run.warning", message=lambda message: "lighthouse" in message)
    job.stop()
    last = job.surviving()[-1].step
    assert [event["step"] for event in job.events("checkpoint.saved", step=last)] == [last]
    assert [job.outcome(replica) for replica in range(3)] == [["interrupted", "signal"]] * 3
    wait_until(job.lighthouse.revive, "the lighthouse")
    job.start_all()
    assert job.wait_for("checkpoint.loaded")["step"] == last


@pytest.mark.slow
def test_the_duration_limit_counts_from_the_allocation_and_saves(new_job):
    job = new_job(size=2, settings=ENDLESS | {"resilience.exit_duration_in_mins": 10.25})
    new_job("warm", settings={"training.steps": 1}).run()
    job.run(environ={"TITAN_ELASTIC_START_TIME": str(time.time() - 600)})
    saved = [event["step"] for event in job.events("checkpoint.saved")]
    assert saved == [1, job.surviving()[-1].step]
    assert [job.outcome(replica) for replica in (0, 1)] == [["interrupted", "exit_duration"]] * 2
    job.assert_valid()


HOOK = """
import os

def note(text):
    with open(os.path.join(os.environ["SUBMIT_SCRIPTS"], "calls-" + os.environ["RANK"]), "a") as file:
        print(text, file=file)

class AutoResume:
    asked = 0

    @staticmethod
    def init():
        note("init")

    @classmethod
    def termination_requested(cls):
        note("asked")
        cls.asked += 1
        return cls.asked == 2 and os.environ["RANK"] == "1"

    @staticmethod
    def request_resume():
        note("resume " + " ".join(sorted(os.listdir(os.environ["SUBMIT_SCRIPTS"] + "/../run/checkpoint"))))
"""


def test_autoresume_is_asked_at_its_interval_and_resumes_after_the_save(new_job):
    job = new_job(ranks=2, settings={"resilience.adlr_autoresume": True, "resilience.adlr_autoresume_interval": 3})
    (job.scratch / "userlib").mkdir()
    (job.scratch / "userlib" / "auto_resume.py").write_text(HOOK)
    job.run(environ={"SUBMIT_SCRIPTS": str(job.scratch)})
    calls = (job.scratch / "calls-0").read_text().splitlines()
    assert calls == ["init", "asked", "asked", "resume .generation .id step-6"]
    assert (job.scratch / "calls-1").read_text().splitlines() == ["init", "asked", "asked"]
    assert job.outcome() == ["interrupted", "autoresume"]


def test_autoresume_without_its_module_is_refused_at_start(new_job):
    job = new_job(settings={"resilience.adlr_autoresume": True})
    replica = job.start()
    assert replica.wait() == 2
    assert "userlib.auto_resume" in replica.output and not job.folder.exists()


def test_a_save_that_would_not_fit_the_grace_period_is_warned_of(new_job):
    job = new_job(settings={"resilience.shutdown_timeout_seconds": 1, "training.steps": 2}).run()
    assert "--shutdown-timeout" in job.events("run.warning")[0]["message"]
    assert not new_job("roomy", settings={"training.steps": 2}).run().events("run.warning")
