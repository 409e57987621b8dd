"""A job that grows and shrinks while it runs, with real replicas."""

import pytest

from tests.harness import semi_sync, wait_until
from tests.integration.test_ctl import LONG, ctl, refusal
from tests.integration.test_data import jsonl, texts

SOAK = pytest.mark.soak


def batches(job, members):
    """Gives, for the steps of those members, each one's microbatches and the step's sequences."""
    return {(len(event["batches"]), event["batch_size"]) for event in job.events("step.committed", members=members)}


def starts(job):
    return sorted(event["replica"] for event in job.events("replica.started"))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"settings": {"fault_tolerance.lr_scaling": "linear"}}, id="synchronous"),
        pytest.param({"settings": semi_sync()}, id="diloco", marks=SOAK),
        pytest.param({"settings": {}, "ranks": 2}, id="two ranks", marks=SOAK),
        pytest.param({"settings": {"dataloader.streaming": True}}, id="streamed", marks=SOAK),
    ],
)
def test_a_job_grows_and_shrinks_with_no_restart(new_job, tmp_path, options):
    data = {"training.dataset_path": jsonl(tmp_path / "data.jsonl", texts(20_000)), "lr_scheduler.decay_ratio": 0.0}
    job = new_job(size=1, **options | {"settings": LONG | data | options["settings"]})
    first = job.start(0)
    job.wait_for("step.committed")
    early = job.start(1)
    assert early.wait() == 2 and "ctl RUN_DIR resize 2" in early.output

    ctl(job, "resize", 3)
    second, third = job.start(1), job.start(2, settings={"fault_tolerance.group_size": 3})
    assert job.wait_for_members([0, 1, 2])["deal"]["readers"] == 3 * job.ranks
    shrunk = ctl(job, "resize", 2)
    third.finish()
    assert job.outcome(2) == ["stopped", "drain"] and job.events("step.committed", replica=2)[-1]["step"] == shrunk
    assert job.wait_for_members([0, 1])["deal"]["readers"] == 2 * job.ranks
    stopped = ctl(job, "stop")
    first.finish()
    second.finish()
    assert starts(job) == [0, 1, 1, 2] and not job.events("step.rejected")

    changes = len(job.events("data.changed"))
    job.start(0), job.start(1)  # With the file's size of 1.
    job.wait_for("step.committed", members=[0, 1], step=lambda step: step > stopped)
    job.stop()
    assert len(job.events("data.changed")) == changes
    scales = "fault_tolerance.lr_scaling" in options["settings"]
    for event in job.events("step.committed"):
        assert event["lr"] == pytest.approx(0.01 * (len(event["members"]) if scales else 1))
    job.assert_valid()


def test_a_fixed_batch_stays_and_more_replicas_make_fewer_passes(new_job, capsys):
    fixed = {"fault_tolerance.global_batch": "fixed", "training.local_batch_size": 2, "training.global_batch_size": 12}
    job = new_job(size=1, settings=LONG | fixed)
    job.start(0)
    job.wait_for("step.committed")
    assert "has 6 passes to share out" in refusal(job, capsys, "resize", 7)
    ctl(job, "resize", 3)
    job.start(1), job.start(2, settings={"fault_tolerance.group_size": 3})
    job.wait_for_members([0, 1, 2])
    ctl(job, "resize", 1)
    job.wait_for_members([0])
    job.stop()
    assert batches(job, [0]) == {(6, 12)} and batches(job, [0, 1, 2]) == {(2, 12)}
    job.assert_valid()


def test_a_job_follows_whoever_turns_up_and_reads_the_data_of_one_that_stays_away(new_job, tmp_path):
    settings = {
        "training.dataset_path": jsonl(tmp_path / "data.jsonl", texts(20_000)),
        "fault_tolerance.max_replica_size": 2,
        "fault_tolerance.absence_steps": 5,
    }
    job = new_job(size=1, settings=LONG | settings)
    job.start(0)
    visitor = job.start(17)
    assert job.wait_for_members([0, 17])["owners"] == [0, 17]
    visitor.kill()
    last = job.events("step.committed", members=[0, 17])[-1]["step"]
    wait_until(lambda: job.events("step.committed", step=lambda step: step > last + 8), "the steps without it")
    job.stop()

    last = job.events("step.committed", members=[0, 17])[-1]["step"]
    readers = [event["deal"]["readers"] for event in job.events("step.committed", step=lambda step: step > last)]
    assert readers[:7] == [2] * 5 + [1] * 2
    (read,) = job.events("data.read")
    assert [stream["unread"] for stream in read["streams"]] == [0]
    job.assert_valid()
