import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from tests.fixtures.released import assert_verify_compares_digests
from tests.harness import FOREVER, NO_CHECKPOINTS
from titan_elastic.history.verify import examine

FIXTURES = Path(__file__).parent.parent / "fixtures"
OFF = {"fault_tolerance.enable": False}
EVERY_5 = {"checkpoint.interval": 5, "checkpoint.keep_latest_k": 0}


def data_file(job, step):
    return next((job.folder / "checkpoint" / f"step-{step}").glob("*.distcp"))


@pytest.mark.parametrize("mode", [pytest.param("disabled", marks=pytest.mark.soak), "async"])
@pytest.mark.parametrize(
    ("size", "more"), [(0, OFF), pytest.param(0, {}, marks=pytest.mark.soak), (2, {})], ids=["off", "one", "two"]
)
def test_stopping_and_resuming_twice_gives_the_bits_of_never_stopping(new_job, size, more, mode):
    settings = {
        "training.steps": 30,
        "ema.decays": [0.9],
        "checkpoint.async_mode": mode,
        "checkpoint.interval": 4,
    } | more
    options = {"size": size, "settings": settings, "hooks": [("draw_random_numbers",)]}
    straight = new_job("straight", **options).run()
    job = new_job(**options)
    job.run(settings={"resilience.exit_interval": 11})
    assert job.outcome() == ["interrupted", "exit_interval"]
    # The second stop is a crash, so that the run resumes from a periodic checkpoint.
    replicas = job.start_all(hooks=[("hold_step", 22, "/nonexistent")])
    job.wait_for("checkpoint.saved", step=lambda step: step > 11)
    for replica in replicas:
        replica.kill()
    job.run()

    loaded = [event["step"] for event in job.events("checkpoint.loaded")]
    assert len(loaded) == 2 and loaded[0] == 11 < loaded[1]
    assert re.findall(r"Training starts at step (\d+)", job.replicas[-1].output) == [str(loaded[1] + 1)]
    saved, load = job.events("checkpoint.saved", step=11)[0], job.events("checkpoint.loaded")[0]
    assert saved["time"] - saved["seconds"] - 0.01 < load["saved_at"] < saved["time"] + 0.01
    told = job.events("step.committed", step=12, replica=max(size - 1, 0))[0]
    assert told["saved_at"] == load["saved_at"]
    assert job.digests() == straight.digests()
    assert [(c.loss, c.reads, c.total_tokens) for c in job.surviving()] == [
        (c.loss, c.reads, c.total_tokens) for c in straight.surviving()
    ]
    assert job.outcome() == ["finished", "finished"]
    job.assert_valid()


def test_one_replica_writes_each_checkpoint_and_the_newest_are_kept(new_job):
    job = new_job(size=2, settings={"checkpoint.interval": 4, "training.steps": 18}).run()
    assert [event["step"] for event in job.events("checkpoint.saved")] == [4, 8, 12, 16, 18]
    assert job.checkpoints() == [16, 18]
    assert not job.events("step.rejected")
    job.assert_valid()


@pytest.mark.parametrize(
    "at", [("create", ".distcp"), ("write", "manifest"), ("write", ".metadata"), ("remove", ".writing")]
)
def test_a_kill_during_a_save_leaves_nothing_that_passes_for_whole(new_job, at):
    job = new_job(settings=EVERY_5 | {"training.steps": 12})
    job.start(hooks=[("signal_in_save", 10, signal.SIGKILL, at)]).wait()
    assert job.checkpoints() == [5, 10]
    job.run(settings={"checkpoint.interval": 100})
    assert [event["step"] for event in job.events("checkpoint.loaded")] == [5]
    assert job.checkpoints() == [5, 12]
    assert [(event["from_step"], event["step"]) for event in job.events("run.rolled_back")] == [(10, 5)]
    job.assert_valid()


@pytest.mark.slow
def test_another_replica_takes_over_a_save_and_the_frozen_writer_cannot_spoil_it(new_job):
    settings = EVERY_5 | {"fault_tolerance.timeout": "2s", "training.steps": 14}
    job = new_job(size=2, settings=settings, together={13: 2})
    writer = job.start(0, hooks=[("signal_in_save", 10, signal.SIGSTOP, ("create", ".distcp"))])
    other = job.start(1)
    job.wait_for("checkpoint.saved", step=10, replica=1)
    writer.signal(signal.SIGCONT)
    writer.finish()
    other.finish()
    assert job.events("checkpoint.failed", replica=0, step=10, overtaken=True) and "Could not save" not in writer.output
    assert len(list((job.folder / "checkpoint" / "step-10").iterdir())) == 3
    job.hooks = []
    job.run(settings={"checkpoint.load_step": 10})
    assert [event["step"] for event in job.events("checkpoint.loaded")] == [10]
    job.assert_valid()


@pytest.mark.parametrize(("mode", "ranks"), [("disabled", 1), ("async", 2)])
def test_a_full_disk_is_reported_and_the_save_is_tried_again_while_training_goes_on(new_job, mode, ranks):
    job = new_job(
        ranks=ranks, settings={"training.steps": FOREVER, "checkpoint.interval": 5, "checkpoint.async_mode": mode}
    )
    (full := job.scratch / "full").touch()
    job.start(hooks=[("fill_disk", str(full))])
    failed = job.wait_for("checkpoint.failed", count=2)
    assert "No space left" in failed["reason"] and failed["step"] > 5 and not failed["overtaken"]
    full.unlink()
    job.wait_for("checkpoint.saved")
    job.stop()
    assert set(job.checkpoints()) <= {event["step"] for event in job.events("checkpoint.saved")}
    job.assert_valid()


def test_a_last_save_that_never_succeeds_fails_the_run(new_job):
    job = new_job(settings={"training.steps": 3, "checkpoint.retry_timeout_seconds": 1})
    assert job.start(hooks=[("fill_disk", "/")]).wait() == 1
    assert job.outcome() == ["failed", "save_failed"]
    assert len(job.events("checkpoint.failed")) > 1


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "missing": Path.unlink,
    "altered": flip_a_bit,
    "altered metadata": lambda file: flip_a_bit(file.with_name(".metadata")),
    "altered manifest": lambda file: flip_a_bit(file.with_name("manifest.json")),
    "missing manifest": lambda file: file.with_name("manifest.json").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_load_falls_back_past_damage_says_so_and_sets_it_aside(new_job, damage):
    job = new_job(settings=EVERY_5).run(settings={"resilience.exit_interval": 10})
    DAMAGE[damage](data_file(job, 10))
    job.run(settings={"resilience.exit_interval": 7})
    assert "Passing over" in job.replicas[-1].output
    assert [event["step"] for event in job.events("checkpoint.loaded", fallback=True)] == [5]
    assert [(event["from_step"], event["step"]) for event in job.events("run.rolled_back")] == [(10, 5)]
    assert job.checkpoints() == [5, 7]
    assert len(list((job.folder / "checkpoint" / "set-aside").glob("step-10-*"))) == 1
    job.assert_valid()


def test_when_no_checkpoint_loads_the_job_stops_and_touches_none(new_job):
    job = new_job(ranks=2, settings=EVERY_5).run(settings={"resilience.exit_interval": 10})
    flip_a_bit(data_file(job, 5))
    data_file(job, 10).unlink()
    before = sorted((job.folder / "checkpoint").glob("step-*/*"))
    replica = job.start()
    assert replica.wait() == 1
    assert "none can be resumed from" in replica.output and "Traceback" not in replica.output
    assert job.outcome() == ["fatal", "no_checkpoint_loads"]
    assert sorted((job.folder / "checkpoint").glob("step-*/*")) == before
    assert len(job.events("step.committed")) == 10


def test_load_step_rewinds_once(new_job):
    job = new_job(size=2, settings=EVERY_5).run()
    rewind = {"checkpoint.load_step": 5, "resilience.exit_interval": 4}
    job.run(settings=rewind)
    assert job.checkpoints() == [5, 8]
    job.run(settings=rewind)
    assert [event["step"] for event in job.events("checkpoint.loaded")] == [5, 8]
    assert [(e["from_step"], e["step"], e["cause"]) for e in job.events("run.rolled_back")] == [(20, 5, "rewind")]
    assert len(job.surviving()) == 12
    job.assert_valid()


def test_a_load_step_that_does_not_exist_is_refused(new_job):
    job = new_job(settings=EVERY_5 | {"training.steps": 5}).run()
    replica = job.start(settings={"checkpoint.load_step": 4})
    assert replica.wait() == 2
    assert "checkpoint.load_step is 4" in replica.output
    assert job.checkpoints() == [5]


def test_without_auto_continue_a_launch_that_finds_checkpoints_names_the_key(new_job):
    job = new_job(settings=OFF | {"resilience.auto_continue_train": False, "training.steps": 3}).run()
    replica = job.start(settings={"training.steps": 6})
    assert replica.wait() == 2
    assert "resilience.auto_continue_train" in replica.output
    job.run(settings={"training.steps": 6}, environ={"TORCHELASTIC_RESTART_COUNT": "1"})
    assert [event["step"] for event in job.events("step.committed")] == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_trains_nothing_until_its_steps_are_raised(new_job):
    job = new_job(settings={"training.steps": 4}).run().run()
    shutil.rmtree(job.folder / "job")
    job.run()
    assert len(job.events("step.committed")) == 4
    job.run(settings={"training.steps": 7})
    assert [event["step"] for event in job.events("step.committed")] == list(range(1, 8))
    job.assert_valid()


def test_the_last_checkpoint_alone_can_be_model_only_or_skipped(new_job):
    settings = {"training.steps": 12, "checkpoint.interval": 6, "checkpoint.keep_latest_k": 1}
    job = new_job(settings=settings | {"checkpoint.last_save_model_only": True, "checkpoint.export_dtype": "bfloat16"})
    job.run(settings={"resilience.exit_interval": 8}).run()
    saved = job.events("checkpoint.saved")
    assert [(event["step"], event["model_only"]) for event in saved] == [(6, False), (8, False), (12, True)]
    assert job.checkpoints() == [8, 12] and saved[-1]["bytes"] < saved[0]["bytes"] / 4

    skipping = new_job("skipping", settings=settings | {"resilience.disable_last_saving": True})
    skipping.run(settings={"resilience.exit_interval": 8}).run()
    assert [event["step"] for event in skipping.events("checkpoint.saved")] == [6, 8]


@pytest.mark.slow
def test_another_number_of_ranks_reshards_the_model_and_the_optimizer(new_job):
    settings = {"training.global_batch_size": 4, "training.steps": 12, "ema.decays": [0.9]}
    # Two streams go whole to one reader or to two, so that the steps keep their batches.
    settings |= {"training.dataset_path": FIXTURES / "data.jsonl", "dataloader.streaming": True}
    straight, stops = new_job("straight", ranks=2, settings=settings).run(), {"resilience.exit_interval": 4}
    job = new_job(ranks=2, settings=settings).run(settings=stops).run(ranks=1, settings=stops).run()
    assert [c.reads.keys() for c in job.surviving()] == [c.reads.keys() for c in straight.surviving()]
    assert [c.loss for c in job.surviving()] == pytest.approx([c.loss for c in straight.surviving()], abs=1e-4)
    job.assert_valid()


@pytest.mark.slow
def test_plain_torchtitan_and_a_new_run_both_start_from_our_weights(new_job):
    trained = new_job("trained", ranks=2).run()
    settings = {"checkpoint.initial_load_path": trained.folder / "checkpoint" / "step-20", "training.steps": 3}
    plain = new_job("plain", settings=settings | OFF).run(entry="plain_torchtitan")
    expected = json.loads((plain.folder / "losses.json").read_text())
    assert expected[0] < trained.surviving()[0].loss - 1
    ours = new_job("ours", settings=settings).run()
    assert [commit.loss for commit in ours.surviving()] == pytest.approx(expected, abs=1e-6)
    ours.assert_valid()

    settings |= {"checkpoint.initial_load_model_only": False, "training.steps": 22, "checkpoint.interval": 20}
    whole = new_job("whole", settings=settings).run()
    assert [commit.step for commit in whole.surviving()] == [21, 22] and whole.checkpoints() == [20, 22]
    whole.assert_valid()

    back = new_job("back", settings={"checkpoint.initial_load_path": plain.folder / "checkpoint" / "step-3"}).run()
    assert back.surviving()[0].loss < expected[0]


def test_a_checkpoint_of_another_model_is_refused(new_job):
    job = new_job(settings={"training.steps": 2}).run()
    replica = job.start(settings={"training.steps": 4, "model.flavor": "debugmodel"})
    assert replica.wait() == 2
    assert "of another model" in replica.output


@pytest.mark.slow
def test_the_auto_interval_is_logged_followed_and_learns_from_failures(new_job):
    settings = {"checkpoint.interval": "auto", "checkpoint.mtbf_hours": 0.01, "training.steps": FOREVER}
    job = new_job(settings=settings)
    replica = job.start()
    job.wait_for("checkpoint.interval", count=3)
    choices = job.events("checkpoint.interval")
    assert choices[0]["step"] == 1 and choices[0]["steps"] > 1 and choices[0]["failures"] == 0
    assert choices[1]["step"] == 1 + choices[0]["steps"]
    job.stop()
    assert "Saving every" in replica.output

    job.faults = [f"kill:0@{job.checkpoints()[-1] + 3}"]
    job.start().wait()
    job.start()
    job.wait_for("checkpoint.interval", failures=1)


@pytest.mark.parametrize("replica", [0, 1], ids=["resumed", "healed"])
@pytest.mark.slow
def test_timeouts_tighten_after_the_first_step_of_a_process(new_job, replica):
    job = new_job(size=2, settings={"comm.train_timeout_seconds": 77, "training.steps": 3}).run()
    reports = [job.scratch / f"timeouts-{number}" for number in (0, 1)]
    for started in [job.start(n, {"training.steps": 5}, [("report_timeouts", str(reports[n]))]) for n in (0, 1)]:
        started.finish()
    assert set(reports[replica].read_text().split()) == {"77.0"}


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_run_of_each_format_still_verifies_and_resumes(new_job, tmp_path, fixture):
    shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    assert examine(tmp_path / "run")[1].word == "valid"
    expected = json.loads((FIXTURES / f"{fixture}-continued.json").read_text())
    job = new_job(size=2, settings=expected["settings"]).run()
    resumed = job.surviving()[6:]
    assert job.events("checkpoint.loaded", step=6)[0]["digest"] == job.events("checkpoint.saved", step=6)[0]["digest"]
    assert_verify_compares_digests(job, 6)
    # A release that knows only the older digest must not compare its load with the newer save.
    assert job.events("checkpoint.saved", step=9)[0]["layout"] != job.events("checkpoint.saved", step=6)[0]["layout"]
    assert [sorted(map(list, commit.reads)) for commit in resumed] == expected["reads"]
    assert [sorted(read[2] for read in commit.reads.values()) for commit in resumed] == expected["batches"]
    assert [commit.loss for commit in resumed] == pytest.approx(expected["losses"], abs=1e-3)
    job.assert_valid()


def test_no_checkpoints_means_no_folder(new_job):
    job = new_job(settings=NO_CHECKPOINTS | {"training.steps": 2}).run()
    assert not (job.folder / "checkpoint").exists()


def test_a_run_goes_on_from_a_link_to_another_runs_checkpoint_and_leaves_that_untouched(new_job):
    def files():
        return {path: path.read_bytes() for path in linked.iterdir()}

    linked = new_job("a", settings={"training.steps": 4}).run().folder / "checkpoint" / "step-4"
    job, before = new_job("b", settings={"training.steps": 10, "checkpoint.interval": 2}), files()
    (job.folder / "checkpoint").mkdir(parents=True)
    (job.folder / "checkpoint" / "step-4").symlink_to(linked)
    job.run()
    assert job.events("checkpoint.loaded", step=4) and job.checkpoints() == [4, 8, 10]
    job.run(settings={"checkpoint.load_step": 0, "resilience.exit_interval": 4})
    job.run(settings={"checkpoint.load_step": 0, "training.steps": 5})
    assert job.events("checkpoint.loaded")[-1]["path"].endswith("step-4.1")
    assert files() == before
