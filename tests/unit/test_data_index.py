"""The index of a data file is made once, survives damage, and never passes a changed file off as the data."""

import concurrent.futures
import multiprocessing
import os
import pickle
import random
import shutil
import signal

import numpy as np
import psutil
import pytest

from tests import corpora
from tests.corpora import texts, write
from titan_elastic.config.errors import BadInput
from titan_elastic.corpus import index, lines
from titan_elastic.corpus.documents import Documents
from titan_elastic.corpus.files import Unreadable, find_files

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run" / "data-index"


@pytest.fixture
def indexed(monkeypatch, tmp_path):
    """Gives the names of the files that any process has indexed so far."""
    (log := tmp_path / "log").touch()

    def digest_of(path, original=index.digest_of):
        with log.open("a") as file:
            print(path.name, file=file)
        return original(path)

    monkeypatch.setattr(index, "digest_of", digest_of)
    return lambda: sorted(log.read_text().split())


def index_files(paths, field, folder):
    """Indexes as a new process would."""
    index._described.clear()
    return index.index_files(paths, field, folder)


def shards(tmp_path, count, form="jsonl.gz", rows=300):
    return [write(tmp_path, f"{n:03}.{form}", texts(rows, seed=n)) for n in range(count)]


def values(files, folder):
    return [row.value for row in Documents(files, folder)]


def test_a_second_start_opens_no_data_file_and_a_new_shard_alone_is_indexed(tmp_path, folder, indexed, monkeypatch):
    paths = shards(tmp_path, 3)
    first = index_files(paths[:2], "text", folder)
    files = index_files(paths, "text", folder)
    assert files[:2] == first and indexed() == [path.name for path in paths]
    for entry in folder.glob("*.facts"):
        entry.unlink()
    monkeypatch.setattr(lines, "opened", None)
    assert index_files(paths, "text", folder) == files
    assert Documents(files, folder)[-1] == (texts(seed=2)[-1], f"{paths[2]}, line 300")


def test_a_process_that_looks_again_sees_a_new_shard_and_an_edit(tmp_path, folder):
    def look():
        return [file.documents for file in index.index_files(find_files(str(tmp_path / "data")), "text", folder)]

    (tmp_path / "data").mkdir()
    for count, rows in [(1, 5), (1, 5), (2, 5), (2, 6)]:
        shards(tmp_path / "data", count, "jsonl", rows)
        assert look() == [rows] * count


def test_the_digest_follows_the_content_and_not_the_name_or_time(tmp_path, folder):
    (path,) = shards(tmp_path, 1, "jsonl")
    before, copied = index_files([path, shutil.copy(path, tmp_path / "copy.jsonl")], "text", folder)
    path.write_bytes(path.read_bytes().replace(b'"text": "7 ', b'"text": "x '))
    os.utime(path, (1, 1))
    (edited,) = index_files([path], "text", folder)
    assert before.digest == copied.digest != edited.digest and before.size == edited.size


@pytest.mark.parametrize("form", ["jsonl", "jsonl.zst"])
def test_a_damaged_cache_is_rebuilt(tmp_path, folder, form):
    paths, rng = shards(tmp_path, 1, form), random.Random(0)
    files = index_files(paths, "text", folder)

    def flip(content):
        at = rng.choice([rng.randrange(len(content)), len(content) - 1 - rng.randrange(min(len(content), 128))])
        return content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]

    for damage in [lambda content: b"", lambda content: content[:-5], lambda content: bytes(len(content))] + [
        flip
    ] * 40:
        for entry in folder.glob("*.*"):
            entry.write_bytes(damage(entry.read_bytes()))
        assert index_files(paths, "text", folder) == files
        assert values(files, folder) == texts()
    shutil.rmtree(folder)
    assert values(files, folder) == texts()


def test_a_folder_that_takes_no_writes_still_works(tmp_path, folder, indexed):
    folder.parent.write_text("a file, which stops root too")
    paths = shards(tmp_path, 2)
    assert values(index_files(paths, "text", folder), folder) == texts() + texts(seed=1)
    index_files(paths, "text", folder)
    assert len(indexed()) == 2


def test_processes_that_start_together_index_each_file_once(tmp_path, folder, indexed):
    paths, barrier = shards(tmp_path, 12), FORK.Barrier(3)

    def start():
        barrier.wait()
        assert values(index_files(paths, "text", folder), folder)[-300:] == texts(seed=11)

    processes = [FORK.Process(target=start) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert indexed() == [path.name for path in paths]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda fault: fault.name)
def test_a_process_that_dies_or_hangs_while_indexing_holds_nobody_up(tmp_path, folder, monkeypatch, fault):
    paths = shards(tmp_path, 1)

    def write_half(self, out):
        out.write(b"half")
        out.flush()
        signal.raise_signal(fault)

    def start():
        lines.LineReader.write_table = write_half
        index_files(paths, "text", folder)

    (process := FORK.Process(target=start)).start()
    try:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert len(list(folder.glob("unfinished/*"))) == 1
        monkeypatch.setattr(index, "_PATIENCE_SECONDS", 0.1 if fault == signal.SIGSTOP else 1e9)
        assert values(index_files(paths, "text", folder), folder) == texts()
        assert not list(folder.glob("unfinished/*"))
    finally:
        process.kill()
        process.join()


def test_in_large_data_a_broken_line_is_found_when_it_is_read(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(index, "CHECKED_AT_START_BYTES", 0)
    (path,) = shards(tmp_path, 1, "jsonl")
    path.write_bytes(path.read_bytes().replace(b'"text": "200 ', b'"text"; "200 '))
    documents = Documents(index_files([path], "text", folder), folder)
    assert documents[199].value == texts()[199]
    with pytest.raises(BadInput, match="line 201: not valid JSON") as refusal:
        documents[200]
    assert not isinstance(refusal.value, Unreadable)


@pytest.mark.parametrize("form", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow", "a.npy", "a.bin"])
def test_a_file_that_is_copied_again_is_an_outage_until_it_is_whole(tmp_path, folder, form):
    if form == "a.npy":
        np.save(tmp_path / form, np.arange(50_000))
    elif form == "a.bin":
        corpora.megatron(tmp_path / "a", [[range(9000)]] * 3)
    else:
        write(tmp_path, form, texts())
    (path,) = find_files(str(tmp_path / form))
    documents = Documents(index_files([path], "text", folder), folder)
    whole, last = path.read_bytes(), list(documents[-1].value)
    for time, content in enumerate([b"", whole[:-1], whole + b"\n", bytes(len(whole)), None]):
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
            os.utime(path, (time, time))
        with pytest.raises(Unreadable, match=form):
            documents[-1]
        path.write_bytes(whole)
        assert list(documents[-1].value) == last


def test_threads_and_copies_read_many_files_with_few_open(tmp_path, folder):
    paths = shards(tmp_path, 150, rows=3)
    expected = [text for seed in range(150) for text in texts(3, seed)]
    order = random.Random(0).sample(range(450), 450)
    before = psutil.Process().num_fds()
    documents = pickle.loads(pickle.dumps(Documents(index_files(paths, "text", folder), folder)))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert [row.value for row in pool.map(documents.__getitem__, order)] == [expected[at] for at in order]
    assert psutil.Process().num_fds() < before + 50
