import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import FOREVER, free_port
from titan_elastic.cli import main
from titan_elastic.history.verify import examine
from titan_elastic.job.outcome import take_report
from titan_elastic.launch import worker

ENDLESS = {"training.steps": FOREVER}


def test_below_the_minimum_the_job_waits_and_says_for_whom(new_job):
    job = new_job(size=2, settings={"fault_tolerance.min_replica_size": 2}, faults=["kill:1@5"])
    survivor, _ = job.start_all()
    waiting = job.wait_for("quorum.waiting", replica=0, step=4)
    assert "replica 1" in waiting["reason"] and "min_replica_size" in waiting["reason"]
    job.start(1).finish()
    survivor.finish()
    assert [commit.members for commit in job.surviving()] == [[0, 1]] * 20
    job.assert_valid()


def test_the_first_step_waits_for_the_whole_group(new_job):
    job = new_job(size=3, settings={"training.steps": 2})
    replicas = [job.start(2), job.start(0)]
    job.wait_for("quorum.waiting", reason=lambda reason: "waits for replica 1," in reason)
    for replica in [*replicas, job.start(1)]:
        replica.finish()
    assert job.surviving()[0].members == [0, 1, 2]


def test_with_no_group_size_any_id_joins_and_reads_in_its_own_order(new_job):
    job = new_job(size=2, settings=ENDLESS | {"fault_tolerance.group_size": 0})
    first = job.start(7)
    job.wait_for("step.committed", step=2)
    job.start(42)
    job.wait_for_members([7, 42])
    job.stop()
    assert "each replica reads the whole data set in its own order" in first.output
    firsts = [job.events("step.committed", replica=replica)[0] for replica in (7, 42)]
    assert firsts[0]["reads"] == firsts[1]["reads"] and firsts[0]["batches"] != firsts[1]["batches"]
    verdict = examine(job.folder)[1]
    assert (verdict.code, list(verdict.doubts)) == (3, [4])


@pytest.mark.slow
def test_replicas_may_start_before_a_stock_lighthouse(new_job):
    address = f"127.0.0.1:{free_port()}"
    job = new_job(size=2, lighthouse=address, settings={"fault_tolerance.heartbeat_timeout_ms": 5000})
    replicas = job.start_all()
    job.wait_for("quorum.waiting", count=2, reason=lambda reason: address in reason)
    command = [Path(sys.executable).with_name("torchft_lighthouse"), "--bind", address, "--min_replicas", "1"]
    lighthouse = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for replica in replicas:
            replica.finish()
    finally:
        lighthouse.kill()
        lighthouse.wait()
    assert [commit.members for commit in job.surviving()] == [[0, 1]] * 20
    job.assert_valid()


def test_a_replica_that_comes_back_after_the_end_exits_0(new_job):
    job = new_job(size=2, faults=["kill:1@5"], settings={"resilience.disable_last_saving": True})
    job.start_all()[0].finish()
    job.lighthouse.kill()
    job.start(1).finish()
    assert job.outcome(1) == ["finished", "finished"]
    assert len(job.events("step.committed", step=1)) == 2


@pytest.mark.parametrize(
    "hooks", [(), pytest.param([("blind_roster",)], marks=pytest.mark.soak)], ids=["by-roster", "by-quorum"]
)
@pytest.mark.slow
def test_intruders_are_turned_away_and_the_job_is_unharmed(new_job, hooks, capsys):
    job = new_job(size=3, settings=ENDLESS | {"fault_tolerance.start_timeout_seconds": 0})
    job.start(0), job.start(1)
    since = job.wait_for_members([0, 1])["step"]
    intruders = [
        (1, {}, 1, {}, "same fault_tolerance.replica_id"),
        (2, {"optimizer.lr": 0.5}, 1, {}, "settings differ" if hooks else "optimizer.lr is 0.5 here and 0.01 there"),
        (2, {}, 2, {}, "settings differ"),
        (2, {"job.dump_folder": job.scratch / "other"}, 1, {}, "another job"),
        (2, {}, 1, {"TITAN_ELASTIC_SECRET": "not the secret of this job"}, "secret"),
    ]
    for replica, settings, ranks, environ, reason in intruders:
        intruder = job.start(replica, settings, hooks, ranks, environ)
        assert intruder.wait() == 2, intruder.output
        assert "turned away" in intruder.output and reason in intruder.output
    job.wait_for_members([0, 1])
    assert job.outcome(1) == ["failed", "unknown"]
    assert main(["status", str(job.folder)]) == 0
    states = re.findall(r"^(\d) +(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert states == [("0", "training"), ("1", "training"), ("2", "refused")]
    assert {tuple(event["members"]) for event in job.events("step.committed", step=lambda s: s > since)} == {(0, 1)}
    job.stop()
    assert not job.events("step.rejected") and not job.events("replica.dropped")
    job.assert_valid()


def with_a_flag_on_rank_1(argv):
    """An entry for the harness, as if rank 1 were on a host with a changed config."""
    worker.main([*argv, *["--optimizer.lr=0.5", "--training.gc_freq=7"] * int(os.environ["RANK"])])


def test_a_replica_whose_ranks_have_different_settings_is_turned_away(new_job):
    job = new_job(size=1, ranks=2)
    replica = job.start(entry=with_a_flag_on_rank_1)
    assert replica.wait() == 2 and "optimizer.lr is 0.01 here and 0.5 there" in replica.output, replica.output
    assert "its rank 1" in replica.output and "gc_freq" not in replica.output
    why = take_report(job.scratch, 0).why
    assert (why.outcome, why.reason) == ("fatal", "refused") and not job.events("step.committed")
