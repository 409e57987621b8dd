import functools
import http.server
import json
import random
import re
import shutil
import threading

import pyarrow
import pyarrow.parquet
import pytest

from tests.harness import FOREVER

FIXED = {"fault_tolerance.global_batch": "fixed"}


def texts(count=400):
    rng = random.Random(0)
    return [f"{n} " + " ".join(f"w{rng.randrange(999)}" for _ in range(rng.randrange(2, 70))) for n in range(count)]


def jsonl(path, samples):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in samples))
    return path


def batches(job):
    """The content of every batch of the surviving run, by stream and index."""
    return {key[1:]: read[2] for commit in job.surviving() for key, read in commit.reads.items()}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_a_replica_goes_on_exactly_after_its_last_committed_batch(new_job, tmp_path, streaming):
    settings = {"training.dataset_path": jsonl(tmp_path / "data.jsonl", texts()), "dataloader.streaming": streaming}
    clean = new_job("clean", size=2, settings=settings).run()
    job = new_job(size=2, settings=settings, faults=["kill:1@6"], together={12: 2})
    survivor, victim = job.start_all()
    victim.wait()
    job.wait_for("step.committed", step=11)
    job.start(1, environ={"HF_HOME": str(tmp_path / "empty-disk")}).finish()
    survivor.finish()

    def own(run, replica):
        return [batch for event in run.events("step.committed", replica=replica) for batch in event["batches"]]

    assert own(job, 0) == own(clean, 0)
    assert own(job, 1) == own(clean, 1)[:14]
    steps = job.events("step.committed", replica=0)
    assert [(e["batch_size"], e["tokens"]) for e in steps] == [(4, 256)] * 5 + [(2, 128)] * 6 + [(4, 256)] * 9
    assert [(s["batches"], s["unread"]) for s in job.events("data.read")[-1]["streams"]] == [(20, 0), (14, 6)]
    job.assert_valid()


def test_the_loss_is_a_mean_so_a_change_of_members_makes_no_jump(new_job):
    job = new_job(size=2, settings={"optimizer.lr": 0, "metrics.log_freq": 1}, faults=["kill:1@10"])
    survivor = job.start_all()[0]
    survivor.finish()
    losses = [commit.loss for commit in job.surviving()]
    assert max(losses) < 1.15 * min(losses)
    logged = [float(loss) for loss in re.findall(r"loss: +([\d.]+)", survivor.output)]
    assert logged == pytest.approx(losses, abs=1e-4)


@pytest.mark.slow
def test_rejoining_reads_no_more_samples_after_ten_times_the_steps(new_job):
    def samples_read(steps):
        job = new_job(f"run-{steps}", size=2, settings={"training.steps": steps + 1}, together={steps + 1: 2})
        job.faults = [f"kill:1@{steps}"]
        survivor, victim = job.start_all()
        victim.wait()
        job.wait_for("step.committed", step=steps)
        job.start(1, hooks=[("count_samples", str(job.scratch / "read"))]).finish()
        survivor.finish()
        return (job.scratch / "read").stat().st_size

    # Replaying 150 batches would read over a hundred samples. The loader's read-ahead is the rest.
    assert 0 < samples_read(15) < 20 and 0 < samples_read(150) < 20


@pytest.mark.parametrize(("ranks", "batch"), [(1, 12), pytest.param(2, -1, marks=pytest.mark.soak)])
def test_with_a_fixed_batch_faults_change_neither_batches_nor_losses(new_job, ranks, batch):
    settings = FIXED | {"training.global_batch_size": batch, "training.steps": 30}
    clean = new_job("clean", size=3, ranks=ranks, settings=settings).run()
    faults = ["kill:1@4", "kill:2@12", "kill:0@17"]
    job = new_job(size=3, ranks=ranks, settings=settings, faults=faults, together={9: 3, 23: 2})
    first, second, _ = job.start_all()
    second.wait()
    job.wait_for("step.committed", step=8)
    second = job.start(1)
    first.wait()
    job.wait_for("step.committed", step=22)
    job.start(0).finish()
    second.finish()

    def contents(run):
        return [sorted(read[2] for read in commit.reads.values()) for commit in run.surviving()]

    assert {tuple(commit.members) for commit in job.surviving()} == {(0, 1, 2), (0, 2), (0, 1), (1,)}
    assert contents(job) == contents(clean)
    assert [c.loss for c in job.surviving()] == pytest.approx([c.loss for c in clean.surviving()], abs=1e-3)
    assert {stream["unread"] for stream in job.events("data.read")[-1]["streams"]} == {0}
    job.assert_valid()


@pytest.mark.slow
def test_a_changed_group_size_or_number_of_ranks_repeats_and_skips_no_token_of_a_stream(new_job, tmp_path):
    data = {"training.dataset_path": jsonl(tmp_path / "data.jsonl", texts()), "dataloader.streaming": True}
    settings = data | {"training.steps": FOREVER, "resilience.exit_interval": 7}
    job = new_job(size=2, settings=settings, faults=["kill:1@4"])
    job.start_all()[0].finish()
    for size, ranks in [(3, 1), (1, 1), (2, 2)]:
        job = new_job(size=size, ranks=ranks, settings=settings).run()
    read = batches(job)
    assert len(read) == (7 + 3) + 7 * (3 + 1 + 4)
    assert all(commit.spans for commit in job.surviving()[7:]) and job.events("data.read")[-1]["left"] is not None
    job.assert_valid()


def test_positions_that_do_not_fit_need_consent(new_job):
    job = new_job(settings={"training.steps": 5}).run()
    changed = {"training.steps": 8, "dataloader.seed": 3}
    replica = job.start(settings=changed)
    assert replica.wait() == 2
    assert "the 5 batches already trained on" in replica.output and "dataloader.allow_repeated_data" in replica.output
    job.run(settings=changed | {"dataloader.allow_repeated_data": True})
    assert [event["batches"] for event in job.events("data.restarted")] == [5]
    assert len(job.surviving()) == 8


def test_a_global_batch_that_does_not_divide_is_rounded_down_with_a_warning(new_job):
    settings = {"training.global_batch_size": 11, "resilience.decrease_batch_size_if_needed": True, "training.steps": 2}
    job = new_job(size=2, settings=settings).run()
    assert "decreased from 11 to 8" in job.events("run.warning")[0]["message"]
    assert {(event["batch_size"], len(event["batches"])) for event in job.events("step.committed")} == {(8, 2)}


@pytest.mark.parametrize(
    ("ranks", "more"),
    [(1, {}), (2, {}), (1, {"dataloader.streaming": True}), (1, FIXED)],
    ids=["plain", "ranks", "streaming", "fixed"],
)
def test_finite_data_ends_the_job_at_one_step_with_a_checkpoint(new_job, tmp_path, ranks, more):
    data = {"training.dataset_path": jsonl(tmp_path / "data.jsonl", texts(40)), "dataloader.repeat": False}
    data["fault_tolerance.digest_interval"] = 100
    job = new_job(size=2, ranks=ranks, settings=data | more | {"training.steps": FOREVER}).run()
    last = job.surviving()[-1].step
    assert [(e["step"], e["reason"]) for e in job.events("run.exited")] == [(last, "data_exhausted")] * 2
    assert 5 < last < 40 and job.checkpoints() == [last]
    assert job.outcome(1) == ["finished", "data_exhausted"] and not job.events("step.rejected")
    job.assert_valid()
    job.run(settings={"training.steps": FOREVER + 1})
    assert job.surviving()[-1].step == last
    job.assert_valid()


@pytest.mark.slow
def test_repeating_data_goes_through_epochs_and_resumes_exactly(new_job, tmp_path):
    settings = {"training.dataset_path": jsonl(tmp_path / "data.jsonl", texts(8)), "training.steps": 30}
    straight = new_job("straight", settings=settings).run()
    job = new_job(settings=settings | {"resilience.exit_interval": 13}).run().run().run()
    assert batches(job) == batches(straight)
    assert job.events("step.committed")[-1]["reads"][0][2] >= 2
    job.assert_valid()


@pytest.mark.slow
def test_jsonl_parquet_text_folders_and_globs_give_the_same_batches(new_job, tmp_path):
    samples = texts(30)
    (folder := tmp_path / "mes données").mkdir()
    jsonl(folder / "a.jsonl", samples[:10])
    (folder / "b.txt").write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(samples[10:20]).encode())
    pyarrow.parquet.write_table(pyarrow.table({"text": samples[20:]}), folder / "c.parquet", row_group_size=3)
    paths = [jsonl(tmp_path / "all.jsonl", samples), folder, folder / "?.*"]
    runs = [new_job(f"run-{n}", settings={"training.dataset_path": path}).run() for n, path in enumerate(paths)]
    assert batches(runs[0]) == batches(runs[1]) == batches(runs[2])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "data.jsonl is empty"),
        (b'{"text": "a"}\n\n{"body": "b"}\n', 'data.jsonl, line 3: no "text" field (it has body)'),
        (b'{"text": "a"}\n{"text": "b\n', "data.jsonl, line 2: not valid JSON"),
        (b'{"text": "a"}\n{"text": null}\n', 'data.jsonl, line 2: the "text" field is None'),
        (b'{"text": "a"}\n{"text": "\xff"}\n', "data.jsonl, line 2: not UTF-8"),
    ],
)
def test_a_bad_data_file_is_named_with_its_line_before_anything_is_written(new_job, tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    job = new_job(settings={"training.dataset_path": tmp_path / "data.jsonl"})
    replica = job.start()
    assert replica.wait() == 2
    assert message in replica.output and "Traceback" not in replica.output
    assert not job.folder.exists()


def test_a_broken_line_found_late_stops_the_job_with_a_checkpoint_and_it_resumes_once_mended(new_job, tmp_path):
    path = jsonl(tmp_path / "data.jsonl", texts(60))
    whole = path.read_text()
    path.write_text(whole.replace('{"text": "40 ', '{"text"; "40 '))
    settings = {"training.dataset_path": path, "dataloader.shuffle": False, "training.steps": 25}
    job = new_job(size=2, settings=settings, hooks=[("large_data",)])
    replicas = job.start_all()
    assert [replica.wait() for replica in replicas] == [1, 1]
    assert all("data.jsonl, line 41: not valid JSON" in replica.output for replica in replicas)
    assert job.outcome() == ["fatal", "bad_data"] and job.checkpoints() == [job.surviving()[-1].step]
    path.write_text(whole)
    job.run()
    assert len(job.surviving()) == 25
    job.assert_valid()


def test_a_streaming_source_that_drops_out_is_tried_again_from_the_same_position(new_job, tmp_path):
    (served := tmp_path / "served").mkdir()
    for number in range(8):
        jsonl(served / f"{number}.jsonl", texts(48)[6 * number : 6 * number + 6])
    settings = {
        "training.dataset_path": served,
        "dataloader.streaming": True,
        "dataloader.shuffle": False,
        "training.steps": 40,
    }
    clean = new_job("clean", settings=settings).run()
    job = new_job(settings=settings)
    replica = job.start(hooks=[("hold_step", 3, str(job.scratch / "go"))])
    job.wait_for("step.committed", step=2)
    shutil.move(served, tmp_path / "away")
    (job.scratch / "go").touch()
    assert job.wait_for("data.retried", count=2)["step"] >= 3
    shutil.move(tmp_path / "away", served)
    replica.finish()
    assert batches(job) == batches(clean)


def test_a_stream_over_http_that_stays_away_fails_with_the_setting(new_job, tmp_path):
    jsonl(tmp_path / "data.jsonl", texts(10))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "training.dataset_path": f"http://127.0.0.1:{server.server_port}/data.jsonl",
            "dataloader.streaming": True,
            "dataloader.shuffle": False,
            "dataloader.retry_timeout_seconds": 1,
            "training.steps": FOREVER,
        }
        job = new_job(settings=settings)
        replica = job.start()
        job.wait_for("step.committed", step=3)
        (tmp_path / "data.jsonl").unlink()
        assert replica.wait() == 1
        server.shutdown()
    assert "dataloader.retry_timeout_seconds" in replica.output
    assert job.outcome() == ["failed", "data_unavailable"] and job.checkpoints() == [job.surviving()[-1].step]


def test_repetitive_text_is_not_taken_for_a_repeated_batch(new_job, tmp_path):
    data = jsonl(tmp_path / "data.jsonl", ["=" * 2000, *texts(9)])
    new_job(
        settings={"training.dataset_path": data, "dataloader.shuffle": False, "training.steps": 8}
    ).run().assert_valid()


def test_a_damaged_parquet_page_is_bad_input(new_job, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts(30)}), path := tmp_path / "data.parquet")
    path.write_bytes(b"PAR1" + b"\xff" * 40 + path.read_bytes()[44:])
    replica = new_job(settings={"training.dataset_path": path}).start()
    assert replica.wait() == 2 and "data.parquet, row group 0" in replica.output
