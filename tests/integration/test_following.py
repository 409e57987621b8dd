"""Heals with no pause: a newcomer follows the members' steps while it fetches their state."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.harness import FOREVER, wait_until
from tests.integration.test_models import SMALL, first_layers

SLOW, SOAK = pytest.mark.slow, pytest.mark.soak
LATE = {"training.steps": FOREVER, "fault_tolerance.digest_interval": 100, "fault_tolerance.start_timeout_seconds": 0}
EXPERTS = SMALL | {"model.name": "deepseek_v3", "model.flavor": "debugmodel"}
LOCAL_SGD = {"fault_tolerance.semi_sync_method": "local_sgd", "fault_tolerance.sync_steps": 2}
DILOCO = LOCAL_SGD | {"fault_tolerance.semi_sync_method": "diloco"}
STREAMING = DILOCO | {
    "fault_tolerance.sync_steps": 4,
    "fault_tolerance.num_fragments": 2,
    "fault_tolerance.fragment_sync_delay": 1,
    "fault_tolerance.fragment_update_alpha": 0.5,
    "fault_tolerance.should_quantize": True,
}
SPARSE = {"fault_tolerance.sync_density": 0.05}
TIED = SMALL | {"model.name": "qwen3", "model.flavor": "debugmodel"}


def lockstep(folder, stride=1):
    """A hook: once a newcomer has begun to fetch, the members take each step only after its fetch of the last.

    That stands in for steps that are long against a transfer, whatever else the machine is doing.
    """
    from titan_elastic.job.injector import Injector

    def during(self, step, *more, original=Injector.during, **named):
        if Path(folder, "following").exists():
            fetched = Path(folder, f"at-{(step - 1) // stride * stride}")
            wait_until(lambda: fetched.exists() or not Path(folder, "following").exists(), "it")
        return original(self, step, *more, **named)

    Injector.during = during


def narrow_link(folder, steps, then=None):
    """A hook: the newcomer gets its pieces over that many steps. `then` is a signal that it gets after the second."""
    from titan_elastic.protocol import following
    from titan_elastic.runtime.fetching import Fetcher
    from titan_elastic.runtime.healing import Healer

    fetches, going_on = [], Path(folder, "following")

    def follow(*arguments, original=following.follow):
        going_on.touch()
        yield from original(*arguments)
        going_on.unlink(missing_ok=True)

    def fetch(self, address, transfer, original=Fetcher.fetch):
        if transfer.op == "state" and not transfer.wants_note:
            transfer.groups = transfer.groups[: -(-len(transfer.groups) // max(steps - len(fetches), 1))]
        original(self, address, transfer)

    def fetch_pieces(self, order, original=Healer.fetch_pieces):
        pieces = original(self, order)
        fetches.extend([order.step] * bool(pieces.got))
        if then and len(fetches) == 2 and not Path(folder, "struck").exists():
            going_on.unlink(missing_ok=True)
            Path(folder, "struck").touch()
            os.kill(os.getpid(), then)
        if os.environ["RANK"] == "0":
            Path(folder, f"at-{order.step}").touch()
        return pieces

    following.follow, Fetcher.fetch, Healer.fetch_pieces = follow, fetch, fetch_pieces


def long_steps(seconds):
    from titan_elastic.job.injector import Injector

    def during(self, *arguments, original=Injector.during, **named):
        time.sleep(seconds)
        return original(self, *arguments, **named)

    Injector.during = during


def start_members(job, ids):
    stride = job.settings.get("fault_tolerance.sync_steps", 1) // job.settings.get("fault_tolerance.num_fragments", 1)
    hooks = [(long_steps, 0.3 / stride), (lockstep, job.scratch, stride)]
    members = [job.start(replica, hooks=hooks) for replica in ids]
    job.wait_for_members(list(ids))
    return members


@pytest.mark.parametrize(
    ("members", "ranks", "more"),
    [
        pytest.param(1, 1, {"ema.decays": [0.9], "training.max_norm": 0.01}, id="averages and clipping"),
        pytest.param(1, 2, {"optimizer.name": "Muon"}, id="sharded Muon", marks=SLOW),
        pytest.param(1, 1, EXPERTS, id="experts", marks=SOAK),
        pytest.param(2, 1, {"fault_tolerance.keep_gradients": False}, id="reduced in place", marks=SOAK),
        pytest.param(2, 1, {"fault_tolerance.global_batch": "fixed"}, id="fixed batch", marks=SOAK),
        pytest.param(1, 1, TIED, id="tied", marks=SOAK),
        pytest.param(2, 1, STREAMING, id="streaming DiLoCo"),
        pytest.param(2, 1, STREAMING | SPARSE, id="sparse DiLoCo", marks=SOAK),
        pytest.param(1, 2, LOCAL_SGD | SPARSE | EXPERTS, id="sharded and sparse, with experts", marks=SOAK),
        pytest.param(1, 2, DILOCO | TIED, id="sharded and tied DiLoCo", marks=SOAK),
        pytest.param(1, 1, LOCAL_SGD | EXPERTS, id="LocalSGD with experts", marks=SOAK),
        pytest.param(1, 2, {"parallelism.tensor_parallel_degree": 2}, id="tensor", marks=SOAK),
        pytest.param(1, 2, {"parallelism.pipeline_parallel_degree": 2}, id="pipeline", marks=SOAK),
        pytest.param(1, 1, {"training.dtype": "bfloat16"}, id="bfloat16", marks=SOAK),
    ],
)
def test_a_newcomer_gets_the_members_bits_over_several_steps_while_they_train(new_job, members, ranks, more):
    job = new_job(size=members + 1, ranks=ranks, settings=LATE | more, hooks=[(first_layers, 2)])
    start_members(job, range(members))
    job.start(members, hooks=[(narrow_link, job.scratch, 4)])
    everyone = job.wait_for_members(list(range(members + 1)))
    job.stop()
    (healed,) = job.events("replica.healed", replica=members)
    assert not healed["paused"] and healed["followed"] >= 4
    assert healed["step"] == everyone["step"] - everyone.get("steps", 1)
    assert [len(digests) for digests in job.digests()[everyone["step"]].values()] == [1] * ranks
    assert not job.events("heal.failed") and not job.events("step.rejected")
    job.assert_valid()


@pytest.mark.soak
def test_a_passenger_waits_out_passes_that_are_longer_than_a_collectives_deadline(new_job):
    job = new_job(size=2, settings=LATE | {"fault_tolerance.process_group_timeout_ms": 1000})
    job.start(0, hooks=[(long_steps, 2.2)])
    job.wait_for_members([0])
    job.start(1)
    assert not job.wait_for("replica.healed")["paused"]
    assert not job.events("heal.failed")


def test_a_passenger_does_not_dilute_the_outer_gradient(new_job):
    job = new_job(size=2, settings=LATE | DILOCO | {"fault_tolerance.digest_interval": 2})
    start_members(job, [0])
    job.start(1)
    job.wait_for_members([0, 1])
    job.stop()
    (healed,) = job.events("replica.healed")
    alone = new_job("alone", size=2, settings=job.settings | {"resilience.exit_interval": healed["step"]})
    alone.start(0).finish()
    assert not healed["paused"] and job.digests()[healed["step"]] == alone.digests()[healed["step"]]


def test_a_newcomer_that_freezes_in_its_heal_costs_the_members_no_step_and_heals_when_it_wakes(new_job):
    # Had the member waited for it, the test would not finish.
    long = {"fault_tolerance.timeout": "900s", "comm.train_timeout_seconds": 1000}
    job = new_job(size=2, settings=LATE | long)
    start_members(job, [0])
    newcomer = job.start(1, hooks=[(narrow_link, job.scratch, 4, signal.SIGSTOP)])
    wait_until((job.scratch / "struck").exists, "the freeze")
    job.wait_for("step.committed", step=job.wait_for_members([0])["step"] + 5)
    newcomer.signal(signal.SIGCONT)
    job.wait_for_members([0, 1])
    job.stop()
    assert not job.events("step.rejected")
    job.assert_valid()


@SLOW
def test_the_death_of_a_donor_does_not_begin_the_heal_again(new_job):
    job = new_job(size=3, settings=LATE)
    first = start_members(job, [0, 1])[0]
    job.start(2, hooks=[(narrow_link, job.scratch, 8)])
    wait_until(lambda: len(list(job.scratch.glob("at-*"))) >= 3, "some of the pieces")
    first.kill()
    job.wait_for_members([1, 2])
    job.stop()
    whole = sum(tensor.nbytes for tensor in job.stored(job.checkpoints()[-1]).values() if hasattr(tensor, "nbytes"))
    (healed,) = job.events("replica.healed", replica=2)
    assert not healed["paused"] and 0.9 * whole < healed["bytes"] <= whole
    assert not job.events("heal.failed", replica=2)
    job.assert_valid()


@SLOW
def test_a_member_that_fell_behind_has_its_own_state_back_if_its_donor_dies_in_the_heal(new_job):
    settings = {"training.steps": FOREVER, "fault_tolerance.timeout": "2s"}
    job = new_job(size=2, settings=settings, faults=["freeze:1@4"])
    donor = job.start(0, hooks=[(long_steps, 0.3), (lockstep, job.scratch)])
    behind = job.start(1, hooks=[(narrow_link, job.scratch, 1000)])
    job.wait_for("step.committed", step=7)
    behind.signal(signal.SIGCONT)
    wait_until(lambda: len(list(job.scratch.glob("at-*"))) >= 3, "some of the pieces")
    donor.kill()
    job.wait_for("step.committed", members=[1])
    job.stop()
    clean = new_job("clean", size=2, settings={"training.steps": FOREVER, "resilience.exit_interval": 4})
    clean.faults = ["kill:0@4"]
    clean.start_all()[1].finish()
    assert job.digests()[4] == clean.digests()[4]
    assert job.events("run.rolled_back")[0]["step"] == 3
    job.assert_valid()
