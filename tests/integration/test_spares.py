"""Hot spares, with real replicas."""

import signal
import time

import pytest

from tests.harness import semi_sync
from tests.integration.test_ctl import LONG, ctl

SOAK = pytest.mark.soak
SPARE = {"fault_tolerance.spare": True}
DEFAULTS = {"fault_tolerance.digest_interval": 100, "fault_tolerance.heartbeat_timeout_ms": 5000}
STEP = ("slow_steps", 0.1)
"""On two cores, a spare's optimizer step would otherwise take as long as the members' whole step."""


def wait_for_spare(job, replica):
    """Until the members count on it, from now on."""
    now = time.time()
    return job.wait_for("step.committed", spares=[replica], time=lambda at: at > now)


def short_steps(job, size):
    return [commit.step for commit in job.surviving() if len(commit.members) < size]


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"settings": {}}, id="synchronous"),
        pytest.param({"settings": semi_sync()}, id="diloco", marks=SOAK),
        pytest.param({"settings": semi_sync(sync_density=0.1, wait_for_slowest=False)}, id="sparse", marks=SOAK),
        pytest.param({"settings": {"fault_tolerance.global_batch": "fixed"}, "ranks": 2}, id="two ranks", marks=SOAK),
        pytest.param({"settings": {"fault_tolerance.min_replica_size": 2}}, id="all are needed", marks=SOAK),
    ],
)
def test_a_spare_takes_over_at_a_crash_a_signal_and_a_drain(new_job, options):
    job = new_job(size=2, hooks=[STEP], **options | {"settings": LONG | DEFAULTS | options["settings"]})
    leader, second = job.start_all()
    job.start(2, settings=SPARE)
    wait_for_spare(job, 2)

    leader.kill()
    assert job.wait_for_members([1, 2])["owners"] == [2, 1]
    leader = job.start(0)
    wait_for_spare(job, 0)
    crashed = short_steps(job, 2)

    drained = ctl(job, "drain", 1)
    second.finish()
    assert job.wait_for("step.committed", step=lambda step: step > drained)["members"] == [0, 2]
    job.start(1)
    wait_for_spare(job, 1)

    leader.signal(signal.SIGTERM)
    leader.finish()
    job.wait_for_members([1, 2])
    ctl(job, "stop")
    for replica in job.replicas[-3::2]:
        replica.finish()
    # Under DiLoCo the others finish the sync interval in which a member went.
    in_intervals = "fault_tolerance.semi_sync_method" in options["settings"]
    assert len(crashed) <= 2 and len(short_steps(job, 2)) - len(crashed) <= in_intervals
    assert not job.events("run.rolled_back") and not job.events("replica.diverged")
    assert not job.events("replica.healed", paused=True)
    job.assert_valid()


def test_a_spare_costs_nothing_when_it_freezes_and_goes_on_alone_when_the_only_member_dies(new_job):
    job = new_job(size=1, hooks=[STEP], settings=LONG | {"fault_tolerance.lr_scaling": "sqrt"})
    member, spare = job.start(0), job.start(5, settings=SPARE)
    frozen = wait_for_spare(job, 5)["step"]
    spare.signal(signal.SIGSTOP)
    job.wait_for("step.committed", step=frozen + 10)
    spare.signal(signal.SIGCONT)
    job.wait_for("heal.failed", replica=5)  # The member keeps only its last three steps for it.
    changed = ctl(job, "set", "optimizer.lr", 0.002)
    job.wait_for("step.committed", spares=[5], step=lambda step: step > changed + 5)
    assert not job.events("step.rejected") and not job.events("quorum.waiting", replica=0)

    member.kill()
    last = job.events("step.committed", replica=0)[-1]["step"]
    first = job.wait_for_members([5])
    job.stop()
    promoted = job.events("spare.promoted")[-1]
    assert last - 2 <= promoted["step"] <= last and first["lr"] == 0.002
    assert not job.events("checkpoint.loaded") and not job.events("replica.diverged")
    job.assert_valid()


def note_inner_steps(path):
    """A hook that writes down how many steps the inner optimizer has had, when the trainer first uses it."""
    from titan_elastic.titan.semisync_trainer import SemiSyncTrainer

    def train_on(trainer, *arguments, original=SemiSyncTrainer._train_on):
        SemiSyncTrainer._train_on = original
        path.write_text(str(min(int(each) for name, each in trainer.state.live().items() if name.endswith(".step"))))
        return original(trainer, *arguments)

    SemiSyncTrainer._train_on = train_on


@SOAK
def test_a_diloco_spare_takes_over_with_a_recent_inner_optimizer(new_job, tmp_path):
    fragments = semi_sync(num_fragments=2, fragment_sync_delay=1, should_quantize=True)
    job = new_job(size=1, hooks=[STEP], settings=LONG | fragments)
    job.start(1, settings=SPARE, hooks=[(note_inner_steps, tmp_path / "steps")])
    member = job.start(0)
    ready = wait_for_spare(job, 1)["step"]
    job.wait_for("step.committed", step=lambda step: step > 3 * ready + 20)
    drained = ctl(job, "drain", 0)
    member.finish()
    assert job.wait_for_members([1])["step"] > drained
    job.stop()
    assert int((tmp_path / "steps").read_text()) > drained / 2
    assert not job.events("run.rolled_back")
    job.assert_valid()


@SOAK
def test_a_spare_takes_over_from_a_straggler_that_the_group_could_not_do_without(new_job):
    evicts = {"monitor.evict_stragglers": True, "monitor.straggler_steps": 20, "fault_tolerance.min_replica_size": 2}
    job = new_job(size=2, settings=LONG | evicts)
    job.start(2, settings=SPARE, hooks=[STEP])
    job.start(0, hooks=[STEP])
    assert job.start(1, hooks=[("slow_steps", 0.6)]).wait() == 1 and job.outcome(1) == ["failed", "evicted"]
    job.wait_for_members([0, 2])
    job.stop()
    assert not short_steps(job, 2) and not job.events("step.rejected")
    job.assert_valid()
