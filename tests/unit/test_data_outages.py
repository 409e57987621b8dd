"""The loader, on data that hangs, fails, is away at the start, or is being copied again."""

import contextlib
import errno
import functools
import http.server
import itertools
import os
import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest

from tests import corpora
from tests.harness import DEMO, flags, wait_until
from tests.reading import Reading
from tests.unit.test_positions import OwnSource, pipeline, streamed
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import resolve
from titan_elastic.corpus import arrow_rows, columns, index
from titan_elastic.corpus.documents import Documents
from titan_elastic.corpus.files import Outage, Unreadable, find_files, stamp_of
from titan_elastic.job import data_waits, pretrained
from titan_elastic.job.data_waits import Patience
from titan_elastic.job.known_inputs import Input, KnownInputs
from titan_elastic.launch.data_checks import index_data
from titan_elastic.launch.preflight import preflight
from titan_elastic.launch.settings import read_settings
from titan_elastic.protocol.exits import Exit, Stop
from titan_elastic.protocol.progress import Progress
from titan_elastic.titan.data.outages import NoBatch

INDEXED = ["a.txt", "a.jsonl", "a.jsonl.zst", "a.parquet", "a.arrow", "a.npy", "a.bin", "recipe a.jsonl"]
STREAMED = [f"streamed {name}" for name in ("a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet", "recipe a.jsonl")]
BRIEFLY = {"dataloader.retry_timeout_seconds": 0.01}
SIGNAL = Exit(outcome="interrupted", reason="signal")
STEPS = 20
"""Enough for several epochs, so that a stream has to open its file again."""


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(data_waits, "backoff", lambda *_, **__: 0.01)


@pytest.fixture
def launch(tmp_path):
    """Launches the loader of a run, on data in one of the forms."""
    runs = {}

    def launch(form, path, given=None, run="run"):
        reading = runs.setdefault(run, Reading(tmp_path / run))
        if "recipe" in form:
            recipe = pipeline(streamed(path) if "streamed" in form else path, streaming_shuffle_buffer_size=4)
            return reading.launch(given, recipe=recipe, tokens=512)
        named = {"training.dataset_path": path, "dataloader.streaming": "streamed" in form}
        return reading.launch(named | (given or {}), tokens=512)

    yield launch
    for reading in runs.values():
        if reading.streams:
            reading.streams.close()


def write(folder, form, seed=0):
    name, rows = form.split()[-1], np.arange(4000).reshape(20, 200) + seed
    if name == "a.npy":
        np.save(folder / name, rows)
    elif name == "a.bin":
        corpora.megatron(folder / "a", [[row] for row in rows])
    else:
        corpora.write(folder, name, corpora.texts(16, seed))
    return folder / name


def on_retry(reading, *actions):
    """Does the next of those at each `data.retried`. Gives the actions that are left."""
    left = list(actions)
    reading.process.history.emit = lambda *_, **__: left and left.pop(0)()
    return left


def as_read_before(folder, *inputs):
    (folder / "job" / "members").mkdir(parents=True)
    KnownInputs(SimpleNamespace(path=folder)).note(inputs)


def settings_of(folder, given):
    arguments = ["--job.config_file", str(DEMO), *flags({"job.dump_folder": folder} | given)]
    return resolve(read_settings(arguments), 1, print)


@pytest.mark.parametrize("form", INDEXED + STREAMED)
def test_a_file_that_is_copied_again_is_waited_for_and_gives_the_batches_of_a_clean_run(launch, tmp_path, form):
    whole = (path := write(tmp_path, form)).read_bytes()
    clean = launch(form, path, run="clean").tokens(STEPS)
    reading = launch(form, path)
    read = reading.tokens(2)
    path.write_bytes(b"")
    half = whole[: len(whole) // 2]
    stages = [half, half.ljust(len(whole), b"\0"), whole]
    left = on_retry(reading, *(functools.partial(path.write_bytes, content) for content in stages))
    assert read + reading.tokens(STEPS - 2) == clean and not left


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("form", ["a.txt", "streamed a.txt"])
def test_a_file_that_comes_back_with_other_content_is_never_trained_on(launch, tmp_path, monkeypatch, form, large):
    monkeypatch.setattr(index, "CHECKED_AT_START_BYTES", 0 if large else 1 << 20)
    reading = launch(form, path := write(tmp_path, form), BRIEFLY)
    read = reading.tokens(2)
    path.write_bytes(path.read_bytes().replace(b"w", b"x"))
    with pytest.raises(NoBatch) as stop:
        for _ in range(STEPS):
            read += reading.tokens()
    assert stop.value.why.reason == "data_unavailable" and ord("x") not in read


def test_a_copy_that_ends_within_one_tick_of_the_files_clock_is_read_once_it_is_whole(tmp_path):
    whole = (path := write(tmp_path, "a.txt")).read_bytes()
    documents = Documents(index.index_files([path], "text", None), None)
    first = documents[0]
    path.write_bytes(bytes(len(whole)))
    os.utime(path, (1, 1))
    with pytest.raises(Unreadable):
        documents[0]
    path.write_bytes(whole)
    os.utime(path, (1, 1))
    assert documents[0] == first


def test_a_url_that_is_served_short_is_waited_for(launch, tmp_path):
    whole = (path := write(tmp_path, "a.txt")).read_bytes()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}/a.txt"
        clean = launch("streamed", url, run="clean").tokens(STEPS)
        reading = launch("streamed", url)
        read = reading.tokens(2)
        (tmp_path / "half").write_bytes(whole[: len(whole) // 2])
        (tmp_path / "whole").write_bytes(whole)
        (tmp_path / "half").replace(path)
        left = on_retry(reading, lambda: (tmp_path / "whole").replace(path))
        assert read + reading.tokens(STEPS - 2) == clean and not left


def test_a_read_that_hangs_holds_up_nothing_else_and_moves_nothing_when_it_returns(tmp_path, monkeypatch):
    flowing, readers = threading.Event(), set()

    class Hanging(OwnSource):
        def __getitem__(self, index):
            readers.add(threading.current_thread())
            flowing.wait()
            return super().__getitem__(index)

    flowing.set()
    clean = Reading(tmp_path / "clean").launch(recipe=pipeline(OwnSource())).tokens(STEPS)
    reading = Reading(tmp_path / "run").launch(BRIEFLY, recipe=pipeline(Hanging()))
    streams, read = reading.streams, reading.tokens(2)
    flowing.clear()
    monkeypatch.setattr(data_waits, "SHORTEST_WAIT_SECONDS", 0)
    with pytest.raises(NoBatch) as stop:
        for _ in range(100 * STEPS):
            read += reading.tokens()
    assert (stop.value.why.outcome, stop.value.why.reason) == ("failed", "data_unavailable")
    monkeypatch.setattr(data_waits, "SHORTEST_WAIT_SECONDS", 1e9)
    state = streams.state_dict()
    streams.load_state_dict(streams.fitted(state, reading.process, Progress()))
    reading.process.stops.reason_to_stop_waiting = lambda: SIGNAL
    with pytest.raises(NoBatch) as stop:
        reading.step()
    assert stop.value.why == SIGNAL
    reading.process.stops.reason_to_stop_waiting = lambda: None
    flowing.set()
    assert streams.state_dict() == state
    assert (read + reading.tokens(STEPS))[: len(clean)] == clean
    assert threading.main_thread() not in readers
    streams.close()


@pytest.mark.system
@pytest.mark.parametrize("trouble", [pytest.param("hang", marks=pytest.mark.soak), "EIO"])
def test_every_form_outlasts_a_mount_that_fails(launch, mount, monkeypatch, trouble):
    data = mount()
    monkeypatch.setattr(data_waits, "STALL_SECONDS", 0)
    for number, form in enumerate(INDEXED + STREAMED):
        (data.behind / str(number)).mkdir()
        name = write(data.behind / str(number), form).relative_to(data.behind)
        clean = launch(form, data.behind / name, run=f"clean-{number}").tokens(STEPS)
        reading = launch(form, data.path / name, run=f"run-{number}")
        read = reading.tokens(2)
        with data.failing(trouble):
            left = on_retry(reading, data.mend)
            assert read + reading.tokens(STEPS - 2) == clean and not left, form
        assert str(data.path) not in Path("/proc/self/maps").read_text(), form


@pytest.mark.system
@pytest.mark.parametrize("when", ["indexed", "hashed again", "read"])
def test_a_read_that_ends_early_is_an_outage_and_leaves_nothing_wrong_behind(tmp_path, mount, when):
    data = mount()
    for form in INDEXED[:-1]:
        if when == "read" and form.endswith(".zst"):  # Its documents are read from the index.
            continue
        path, folder = data.path / write(data.behind, form).name, tmp_path / f"index of {form}"

        def open_documents(path=path, folder=folder):
            return Documents(index.index_files([path], "text", folder), folder)

        documents = None if when == "indexed" else open_documents()
        if when == "hashed again":
            (data.behind / path.name).touch()
        columns._row_group.cache_clear()
        with data.failing("short"), pytest.raises(Unreadable):
            list(documents or open_documents())
        clean = open_documents(data.behind / path.name, None)
        assert [list(row.value) for row in documents or open_documents()] == [list(row.value) for row in clean], form


@pytest.mark.system
def test_reading_goes_on_while_the_folder_of_the_index_hangs(tmp_path, mount):
    run, before = mount(), set(threading.enumerate())
    paths = [corpora.write(tmp_path, f"{n}.jsonl{'.gz' * (n % 2)}", corpora.texts(3, n)) for n in range(50)]
    documents = Documents(index.index_files(paths, "text", run.path / "index"), run.path / "index")
    documents[0]
    wait_until(lambda: set(threading.enumerate()) <= before, "the copy of the index")
    with run.failing("hang"):
        read = Patience(0).look(lambda: [row.value for row in documents])
    assert read == [text for n in range(50) for text in corpora.texts(3, n)]


@pytest.mark.parametrize("form", ["a.txt", "a.jsonl", "a.parquet", "a.bin", "streamed a.jsonl"])
def test_data_that_a_run_has_read_is_waited_for_at_its_start(tmp_path, form):
    (folder := tmp_path / "data").mkdir()
    whole = (path := write(folder, form)).read_bytes()
    settings = settings_of(
        tmp_path / "run", {"training.dataset_path": folder, "dataloader.streaming": "streamed" in form}
    )
    as_read_before(tmp_path / "run", Input(str(folder), "text"))
    folder.rename(tmp_path / "away")
    preflight(settings)
    with pytest.raises(Stop) as stop:
        index_data(settings, Patience(0.01))
    assert (stop.value.why.outcome, stop.value.why.reason) == ("failed", "data_unavailable")
    steps = [folder.mkdir, lambda: (tmp_path / "away").replace(folder)]
    if "streamed" not in form:
        (tmp_path / "away" / path.name).write_bytes(b"")
        steps.append(lambda: path.write_bytes(whole))
    index_data(settings, Patience(60, lambda *_, **__: steps.pop(0)()))
    assert not steps


def test_a_path_that_the_run_has_never_read_is_refused_at_once(tmp_path):
    path = write(tmp_path, "a.jsonl")
    for name in ("first launch", "relaunch"):
        settings = settings_of(tmp_path / "run", {"training.dataset_path": tmp_path / "typo.jsonl"})
        with pytest.raises(BadInput, match="matches no JSONL") as refusal:
            preflight(settings)
        assert not isinstance(refusal.value, Outage), name
        if name == "first launch":
            as_read_before(tmp_path / "run", Input(str(path), "text"))


@pytest.mark.parametrize("form", ["recipe a.jsonl", "streamed recipe a.jsonl"])
def test_a_recipes_file_that_is_away_is_an_outage_only_once_the_run_has_read_it(launch, tmp_path, form):
    with pytest.raises(BadInput, match="matches no file"):
        launch(form, tmp_path / "a.jsonl")
    as_read_before(tmp_path / "run", Input(str(tmp_path / "a.jsonl")))
    with pytest.raises(Stop, match="stayed unreadable"):
        launch(form, tmp_path / "a.jsonl", BRIEFLY)


@pytest.mark.parametrize("kept", [None, 0, 0.5], ids=["gone", "empty", "half"])
@pytest.mark.parametrize("form", ["b.txt", "b.jsonl", "streamed b.txt"])
def test_one_file_that_is_away_at_a_relaunch_or_a_rejoin_is_no_change_of_the_data(launch, tmp_path, form, kept):
    (folder := tmp_path / "data").mkdir()
    whole = (path := write(folder, form)).read_bytes()
    write(folder, form.replace("b.", "a."), seed=1)
    state = (reading := launch(form, folder)).tokens(3) and reading.streams.state_dict()
    for run, resumes in [("relaunch", True), ("rejoin", False)]:
        as_read_before(tmp_path / run, Input(str(folder), "text"))
        path.unlink() if kept is None else path.write_bytes(whole[: int(kept * len(whole))])
        again = launch(form, folder, {"dataloader.allow_repeated_data": True}, run=run)
        streams = again.streams
        streams._config.patience = Patience(60, lambda *_, **__: path.write_bytes(whole))
        streams.load_state_dict(streams.fitted(state, again.process, Progress()) if resumes else state)
        assert streams.state_dict() == state and not again.events and again.tokens()


def test_a_file_that_stays_away_ends_the_launch_as_resumable_unless_the_data_may_start_again(launch, tmp_path):
    (folder := tmp_path / "data").mkdir()
    write(folder, "a.txt", seed=1)
    write(folder, "b.txt")
    launch("", folder).tokens(3)
    (folder / "b.txt").unlink()
    with pytest.raises(Stop, match=r"includes b\.txt, which is not in .*allow_repeated_data") as stop:
        launch("", folder, BRIEFLY)
    assert (stop.value.why.outcome, stop.value.why.reason) == ("failed", "data_unavailable")
    assert launch("", folder, BRIEFLY | {"dataloader.allow_repeated_data": True}).events[0]["event"] == "data.restarted"


def test_a_tokenizers_folder_that_the_run_has_read_may_be_away_or_empty(tmp_path):
    settings = settings_of(tmp_path / "run", {"model.hf_assets_path": (folder := tmp_path / "tokenizer")})
    with pytest.raises(BadInput, match="is no folder"):
        pretrained.assets_folder(settings.model.tokenizer_origin, settings)
    as_read_before(tmp_path / "run", Input(str(folder)))
    preflight(settings)
    steps = [folder.mkdir, (folder / "tokenizer.json").touch]
    patience = Patience(60, lambda *_, **__: steps.pop(0)())
    assert patience.look(lambda: pretrained.assets_folder(settings.model.tokenizer_origin, settings)) == folder
    assert not steps


@pytest.mark.system
@pytest.mark.parametrize("trouble", ["EIO", "ESTALE"])
def test_an_error_of_storage_is_never_bad_input(tmp_path, mount, trouble):
    disk = mount()
    path = disk.path / write(disk.behind, "a.jsonl").name
    settings = settings_of(tmp_path / "run", {"training.dataset_path": path, "checkpoint.folder": disk.path / "saves"})
    with disk.failing(trouble):
        preflight(settings)
        with pytest.raises(Stop, match="stayed unreadable"):
            index_data(settings, Patience(0.01))
        with pytest.raises(OSError, match=os.strerror(getattr(errno, trouble))):
            preflight(settings_of(disk.path / "run", {}))


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/*.jsonl", "**"])
def test_a_glob_does_not_take_a_folder_that_gives_errors_for_empty(tmp_path, mount, pattern):
    away, here = mount("away", tmp_path / "behind"), tmp_path / "data" / "here"
    here.mkdir(parents=True)
    here.with_name("away").symlink_to(away.path)
    for folder in (away.behind, here):
        (folder / "a.jsonl").write_text("{}")
    with away.failing("EIO"), pytest.raises(Outage):
        find_files(f"{tmp_path}/data/{pattern}")
    assert len(find_files(f"{tmp_path}/data/{pattern}")) == 2


@pytest.mark.parametrize("pattern", ["*/train/*.jsonl", "*/train/a.jsonl"])
def test_a_glob_does_not_take_a_mount_that_gives_errors_for_missing(tmp_path, mount, pattern):
    (tmp_path / "data" / "away").mkdir(parents=True)
    away, here = mount("data/away/train", tmp_path / "behind"), tmp_path / "data" / "here" / "train"
    here.mkdir(parents=True)
    for folder in (away.behind, here):
        (folder / "a.jsonl").write_text("{}")
    with away.failing("EIO"), pytest.raises(Outage):
        find_files(f"{tmp_path}/data/{pattern}")
    assert len(find_files(f"{tmp_path}/data/{pattern}")) == 2


def test_work_that_takes_long_is_no_stall(monkeypatch):
    monkeypatch.setattr(data_waits, "SHORTEST_WAIT_SECONDS", 0)
    monkeypatch.setattr(data_waits, "_POLL_SECONDS", 0.01)
    polls, future = itertools.count(), Future()

    def progress():
        if (done := next(polls)) == 20:
            future.set_result("done")
        return done

    assert data_waits.Wait(Patience(0)).result(future, progress) == "done"


MESSAGE = pyarrow.struct({"role": pyarrow.string(), "turn": pyarrow.uint8(), "none": pyarrow.null()})
COLUMNS = {
    "strings": (pyarrow.large_string(), ["é", None, "", "last"] * 5),
    "ids": (pyarrow.large_list(pyarrow.int32()), [[1, -2], None, [], [None, 7]] * 5),
    "rows of one length": (pyarrow.list_(pyarrow.uint16(), 2), [[1, 2], [65535, 4]] * 10),
    "chats": (pyarrow.list_(MESSAGE), [[{"role": "a"}, None, {"turn": 3}], [], None, [{"role": "bc", "turn": 1}]] * 5),
}


@pytest.mark.parametrize("writer", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
@pytest.mark.parametrize("name", COLUMNS)
def test_arrow_rows_that_are_read_one_by_one_are_pyarrows(tmp_path, name, writer):
    table = pyarrow.table({"other": [0.5] * 20, "it": pyarrow.array(COLUMNS[name][1], COLUMNS[name][0])})
    with writer(path := tmp_path / "a.arrow", table.schema) as out:
        out.write_table(table, max_chunksize=11)
    located = arrow_rows.locate(path, stamp_of(path), "it")
    with path.open("rb") as file:
        rows = [arrow_rows.read_values(file, each, at, at + 1)[0] for each in located for at in range(each.length)]
    assert rows == table["it"].to_pylist()


def test_arrow_that_only_pyarrow_can_decode_is_read_from_the_index(tmp_path):
    table = pyarrow.table({"text": pyarrow.array(corpora.texts(9)).dictionary_encode()})
    with pyarrow.ipc.new_stream(path := tmp_path / "a.arrow", table.schema) as out:
        out.write_table(table)
    assert [row.value for row in Documents(index.index_files([path], "text", None), None)] == corpora.texts(9)
