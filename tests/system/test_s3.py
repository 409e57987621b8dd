"""Against SeaweedFS, a real S3 server."""

import contextlib
import os
import random
import subprocess
import threading

import pytest

from tests.harness import FOREVER
from tests.launching import BIN
from tests.pretrained import make_model_folder
from tests.s3 import S3, Proxy
from tests.unit import test_foreign_files as foreign_files
from titan_elastic.storage import transfer
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.storage.manifest import Part
from titan_elastic.storage.store import Store

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with contextlib.closing(S3(tmp_path_factory.mktemp("s3"))) as s3:
        yield s3


@pytest.fixture
def s3(server):
    server.up()
    return server


@pytest.fixture
def proxy(s3, monkeypatch):
    """This process's clients go through it too."""
    with contextlib.closing(Proxy(s3)) as made:
        for name, value in made.environ.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.mark.parametrize(
    ("mode", "ranks"),
    [("async", 1), *(pytest.param(*case, marks=pytest.mark.soak) for case in [("disabled", 1), ("async", 2)])],
)
def test_training_goes_on_through_an_outage_and_a_resume_waits_one_out(new_job, s3, mode, ranks):
    settings = {
        "checkpoint.folder": f"s3://bucket/{mode}-{ranks}",
        "checkpoint.async_mode": mode,
        "checkpoint.interval": 10,
    }
    job = new_job(size=2, ranks=ranks, settings=settings | {"training.steps": FOREVER})
    job.start_all(environ=s3.environ)
    job.wait_for("checkpoint.saved")
    s3.down()
    failed = job.wait_for("checkpoint.failed")
    job.wait_for("step.committed", step=failed["step"] + 15, members=[0, 1])
    s3.up()
    job.wait_for("checkpoint.saved", step=lambda step: step > failed["step"])
    job.stop()
    last, kept = job.surviving()[-1].step, [name for name in s3.names(f"{mode}-{ranks}") if name.startswith("step-")]
    assert len(kept) == 2 and f"step-{last}" in kept
    assert not job.events("step.rejected") and not (job.folder / "checkpoint").exists()

    s3.down()
    replicas = job.start_all(settings={"training.steps": last + 2}, environ=s3.environ)
    job.wait_for("run.warning", message=lambda text: "Cannot reach the checkpoints" in text)
    s3.up()
    for replica in replicas:
        replica.finish()
    assert [event["step"] for event in job.events("checkpoint.loaded")] == [last]
    job.assert_valid()


def test_broken_saves_and_damage_are_dealt_with_without_a_rename(new_job, s3):
    job = new_job(settings={"checkpoint.folder": "s3://bucket/run", "checkpoint.interval": 5})
    job.start(hooks=[("signal_in_save", 15, 9, ("write", ".metadata"))], environ=s3.environ).wait()
    assert s3.names("run") == [".generation", ".id", "step-10", "step-15", "step-5"]
    data = next(name for name in s3.names("run/step-10") if name.endswith(".distcp"))
    s3.fs.pipe_file(f"bucket/run/step-10/{data}", b"not the data")
    job.run(settings={"resilience.exit_interval": 7}, environ=s3.environ)
    assert [event["step"] for event in job.events("checkpoint.loaded")] == [5]
    folders = {path.split("/")[2] for path in s3.fs.find("bucket/run")}
    assert folders == {".generation", ".id", "set-aside", "step-5", "step-7", "step-10"}
    assert s3.names("run/step-10") == [f".aside-{data.partition('__')[0]}", data]
    job.assert_valid()


@pytest.mark.soak
def test_a_run_on_s3_exports_with_no_config_and_an_outage_is_one_message(new_job, s3, tmp_path):
    settings = {"checkpoint.folder": "s3://bucket/exported", "checkpoint.last_save_in_hf": True, "training.steps": 3}
    job = new_job(settings=settings | {"model.hf_assets_path": make_model_folder(tmp_path / "assets")})
    job.run(environ=s3.environ)

    def export(out):
        command = [BIN / "titan-elastic", "export", job.folder, out]
        return subprocess.run(command, env=os.environ | s3.environ, capture_output=True, text=True)

    done = export(out := tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert {"config.json", "tokenizer.json", "model-00001-of-00001.safetensors"} <= set(os.listdir(out))
    assert all(s3.fs.cat_file(f"bucket/exported/step-3/{path.name}") == path.read_bytes() for path in out.iterdir())
    s3.down()
    failed = export(tmp_path / "none")
    assert failed.returncode == 1 and failed.stderr.startswith("error: Could not export from s3://bucket/exported")
    assert not (tmp_path / "none").exists()


def test_a_bucket_that_does_not_exist_is_refused(new_job, s3):
    replica = new_job(settings={"checkpoint.folder": "s3://absent/run"}).start(environ=s3.environ)
    assert replica.wait() == 2
    assert "does not exist" in replica.output


PART = 5 << 20  # The least that S3 takes.
LARGE = random.Random(0).randbytes(3 * PART + 1234)


@pytest.fixture
def store(proxy, monkeypatch, tmp_path):
    monkeypatch.setattr(transfer, "PART_BYTES", PART)
    return Store(f"s3://bucket/{tmp_path.name}")


@pytest.mark.parametrize(
    ("trouble", "method", "path"),
    [
        (500, "PUT", "partNumber=2"),
        ("cut", "GET", "large"),
        ("lose", "POST", "uploadId"),
        ("lose", "PUT", "exclusive"),
        *(
            pytest.param(*case, marks=pytest.mark.soak)
            for case in [(503, "PUT", "partNumber=1"), ("lose", "PUT", "partNumber=4"), (502, "GET", "large")]
        ),
    ],
)
def test_one_request_that_fails_is_tried_again_by_itself(store, proxy, trouble, method, path):
    left = proxy.once(trouble, method, path)
    store.write("large", LARGE)
    store.write("exclusive", b"mine", exclusive=True)
    assert store.measure("large") == Part.of(LARGE) and not left
    assert sum(request.sent for request in proxy.requests) < len(LARGE) + PART + 9999
    with pytest.raises(FileExistsError):
        store.write("exclusive", b"another's", exclusive=True)


def test_parts_are_equal_and_travel_side_by_side_in_both_directions(store, proxy):
    all_four = threading.Barrier(4, timeout=20)

    def hold(method, path):
        if "partNumber" in path or (method == "GET" and path.endswith("large")):
            all_four.wait()

    proxy.trouble = hold
    with store.create("large") as stream:
        for start in range(0, len(LARGE), uneven := 3_000_001):
            stream.write(LARGE[start : start + uneven])
    assert store.measure("large") == Part.of(LARGE) and not all_four.broken
    assert sorted(request.sent for request in proxy.requests if request.method == "PUT") == [1234, PART, PART, PART]
    assert sorted(request.fetched for request in proxy.requests if request.method == "GET") == [1234, PART, PART, PART]


def test_an_upload_that_fails_for_good_is_aborted(store, proxy, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    proxy.trouble = lambda _, path: 500 if "partNumber=2" in path else None
    with pytest.raises(OSError, match="InternalError"):
        store.write("large", LARGE)
    assert proxy.requests[-1].method == "DELETE" and store.list() == []


@pytest.mark.parametrize(
    "action", ["go back", *(pytest.param(name, marks=pytest.mark.soak) for name in ("prune", "save", "export"))]
)
@pytest.mark.parametrize("what", foreign_files.ON_ANY_STORE)
def test_files_that_the_run_did_not_write_stay_as_they_are(s3, store, tmp_path, what, action):
    def everything():
        return {path: s3.fs.cat_file(path) for path in s3.fs.find(f"bucket/{tmp_path.name}")}

    foreign_files.check_untouched(store.location, everything, what, action)


def test_setting_aside_copies_no_data_and_the_step_can_be_saved_again_and_pruned(s3, store, proxy):
    run = foreign_files.Run(store.location)
    run.save(2)
    writer = run.save(4, data=b"x" * 99_999, exports=["config.json", "model.safetensors"])
    proxy.requests.clear()
    aside = Store(run.directory.set_aside(4))
    assert not any(request.copies or max(request.sent, request.fetched) > 9999 for request in proxy.requests)
    assert run.whole() == [2] and aside.list() == [".data-in", ".metadata", "config.json", "manifest.json"]
    run.save(4, exports=["config.json", "model.safetensors"])
    assert run.whole() == [2, 4] and run.directory.folder(4) == "step-4"
    run.save(6)
    assert [step for step, _ in run.directory.prune(6, keep=1)] == [2, 4] and run.whole() == [6]
    assert store.read(f"step-4/{writer}__0_0.distcp") == b"x" * 99_999


def test_a_load_fetches_little_more_than_it_needs_whatever_the_layout(new_job, s3, proxy):
    def sizes(step):
        return {entry["name"]: entry["size"] for entry in s3.fs.ls(f"bucket/once/step-{step}", detail=True)}

    def fetched(job, **options):
        proxy.requests.clear()
        job.run(environ=proxy.environ, **options)
        return sum(request.fetched for request in proxy.requests)

    settings = {"model.vocab_size": 16384, "training.global_batch_size": 4, "checkpoint.keep_latest_k": 0}
    job = new_job(ranks=2, settings=settings | {"checkpoint.folder": "s3://bucket/once"})
    job.run(settings={"training.steps": 1}, environ=s3.environ)
    for step, ranks in ((1, 2), (2, 1), (3, 2)):
        assert 1 < fetched(job, settings={"training.steps": step + 1}, ranks=ranks) / sum(sizes(step).values()) < 1.2
    job.assert_valid()

    aside = CheckpointDirectory("s3://bucket/once").set_aside(4)
    weights_of = {"checkpoint.initial_load_path": aside, "training.steps": 1}
    assert 0.3 < fetched(new_job("new", settings=settings | weights_of)) / sum(sizes(3).values()) < 1.2 / 3
