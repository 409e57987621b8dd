"""A model with other sizes takes neither a run's checkpoint nor a place in its job."""

import pytest

from tests.harness import FOREVER

OTHER_HEADS = {"model.n_heads": 4}
"""The tiny Llama has 2. Its weights have the same shapes with either."""


def test_a_run_resumes_only_with_its_own_heads(new_job):
    job = new_job(settings={"training.steps": 2}).run()
    replica = job.start(settings={"training.steps": 4} | OTHER_HEADS)
    assert replica.wait() == 2 and "model.n_heads is 2 there and 4 here" in replica.output
    assert job.checkpoints() == [2] and [commit.step for commit in job.surviving()] == [1, 2]


@pytest.mark.soak
def test_a_reshaped_run_refuses_other_sizes_and_then_goes_on_with_its_own(new_job):
    job = new_job(settings={"training.steps": 2, "model.n_layers": 3} | OTHER_HEADS).run()
    for key, there, here in (("model.n_layers", 3, 2), ("model.n_layers", 3, 4), ("model.n_heads", 4, 2)):
        replica = job.start(settings={"training.steps": 4, key: here})
        assert replica.wait() == 2 and f"{key} is {there} there and {here} here" in replica.output
    job.start(settings={"training.steps": 4}).finish()
    assert [commit.step for commit in job.surviving()] == [1, 2, 3, 4]
    job.assert_valid()

    first = {"checkpoint.initial_load_path": job.folder / "checkpoint" / "step-4", "model.n_layers": 3}
    replica = new_job("next", settings=first).start()
    assert replica.wait() == 2 and "model.n_heads is 4 there and 2 here" in replica.output


@pytest.mark.soak
def test_a_replica_with_other_heads_is_turned_away(new_job):
    job = new_job(size=2, settings={"training.steps": FOREVER, "fault_tolerance.start_timeout_seconds": 0})
    job.start(0)
    job.wait_for_members([0])
    for hooks, reason in (((), "model.n_heads is 4 here and None there"), ([("blind_roster",)], "settings differ")):
        other = job.start(1, OTHER_HEADS, hooks)
        assert other.wait() == 2 and "turned away" in other.output and reason in other.output
    job.stop()
    assert {tuple(commit.members) for commit in job.surviving()} == {(0,)}
    job.assert_valid()
