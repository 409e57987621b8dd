"""What release 1 stored opens, whole, and goes on as it did under release 1."""

import json

import pytest

from tests.fixtures.released import NAMES, RELEASE_1, assert_verify_compares_digests, continuation, open_fixture
from tests.harness import FOREVER
from titan_elastic.cli import main


def stored(job):
    return {path: path.read_bytes() for path in (job.folder / "checkpoint").rglob("*") if path.is_file()}


@pytest.mark.parametrize("folder", [*(f"release-1/{name}" for name in NAMES), "format-1"])
def test_a_fixture_was_not_recorded_again_in_a_later_format(folder):
    manifests = (RELEASE_1.parent / folder).rglob("manifest.json")
    assert {json.loads(path.read_text())["format"] for path in manifests} == {1}


@pytest.mark.parametrize(
    ("name", "step", "replicas"),
    [("diloco", 4, 2), ("streamed", 8, 2), ("resized", 10, 4), ("recipe", 5, 2), ("finished", 6, 2)],
)
def test_verify_status_and_report_read_a_run_of_release_1(new_job, tmp_path, capsys, name, step, replicas):
    job, expected = open_fixture(new_job, name, tmp_path)

    def command(*words):
        assert main([*words, str(job.folder)]) == 0
        return capsys.readouterr().out

    assert command("verify").splitlines()[-1] == "Verdict: valid"
    status = command("status")
    assert f"Step {step} of" in status and f"Last checkpoint: step {expected['step']}," in status
    figures = json.loads(command("report", "--json"))
    assert (figures["verdict"], figures["steps"], len(figures["replicas"])) == ("valid", step, replicas)
    assert "<svg" in (job.folder / "report.html").read_text()


@pytest.mark.parametrize("name", NAMES)
def test_a_run_of_release_1_goes_on_as_it_did_then(new_job, tmp_path, name):
    job, expected = open_fixture(new_job, name, tmp_path)
    step, job_id = expected["step"], (job.folder / "job" / "id").read_text()
    job.run()
    (saved,), (loaded,) = (job.events(event, step=step) for event in ("checkpoint.saved", "checkpoint.loaded"))
    assert loaded["digest"] == saved["digest"]
    assert_verify_compares_digests(job, step)
    found = continuation(job, step)
    assert found["reads"] == expected["reads"]
    assert found["batches"] == expected["batches"]
    # Another CPU's kernels move a loss by less than 1e-6. Losing DiLoCo's inner state moves it by more than 0.1.
    assert found["losses"] == pytest.approx(expected["losses"], abs=1e-3)
    # An inner state that does not load is a warning, not an error.
    assert not job.events("run.warning", message=lambda text: "inner" in text)
    assert (job.folder / "job" / "id").read_text() == job_id
    job.assert_valid()


@pytest.mark.slow
def test_a_run_of_release_1_starts_again_from_step_0_though_that_has_another_lineage_now(new_job, tmp_path):
    job, _ = open_fixture(new_job, "streamed", tmp_path)
    (then,) = {event["lineage"] for event in job.events("replica.started")}
    job.run(settings={"checkpoint.load_step": 0, "training.steps": 3})
    assert [commit.step for commit in job.surviving()] == [1, 2, 3] and job.surviving()[0].parent != then
    job.assert_valid()


@pytest.mark.parametrize("load_step", [2, "none"])
def test_a_run_that_finished_under_release_1_says_so_and_is_left_alone(new_job, tmp_path, load_step):
    job, _ = open_fixture(new_job, "finished", tmp_path)
    before = stored(job)
    for replica in job.start_all(settings={"training.steps": 6, "checkpoint.load_step": load_step}):
        replica.finish()
        assert "This run already ended, at step 6" in replica.output
    assert stored(job) == before and not job.events("checkpoint.loaded", step=6)
    job.assert_valid()


def test_the_deadlines_that_release_1_learned_end_a_hang(new_job, tmp_path):
    job, _ = open_fixture(new_job, "finished", tmp_path)
    # This launch never learns by itself, so only the stored times can give a deadline.
    only_stored = {
        "monitor.learn_after_steps": FOREVER,
        "monitor.step_timeout_seconds": 9999,
        "monitor.min_timeout_seconds": 2,
    }
    job.faults = ["hang:0@8"]
    job.start_all(settings=only_stored)
    assert "resilience.calc_ft_timeouts" in job.wait_for("rank.hung")["reason"]


def test_a_new_run_starts_from_the_weights_that_release_1_exported(new_job, tmp_path):
    old, _ = open_fixture(new_job, "finished", tmp_path)
    settings = {
        "checkpoint.initial_load_path": old.folder / "checkpoint" / "step-6",
        "checkpoint.initial_load_in_hf": True,
        "optimizer.lr": 0,
        "training.steps": 1,
    }
    loaded, original = new_job(settings=settings).run().stored(1), old.stored(6)
    weights = [name for name in original if name.endswith(".weight") and not name.startswith("optimizer.")]
    assert len(weights) > 10
    assert [name for name in weights if not loaded[name].equal(original[name].bfloat16().float())] == []
