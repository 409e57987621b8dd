import errno
import io
import itertools
import os

import pytest

from tests.harness import PATIENCE, wait_until
from tests.histories import read_history, write_history
from titan_elastic import spool
from titan_elastic.cli import main
from titan_elastic.history import reader
from titan_elastic.history.reader import UNREADABLE, HistoryTail
from titan_elastic.history.writer import HistoryWriter


def test_rotated_files_are_compressed_and_read_as_one(tmp_path):
    writer, tail, seen = HistoryWriter(tmp_path, "w", rotate_mb=0.001, replica=3), HistoryTail(tmp_path), []
    for step in range(100):
        writer.emit("tick", step=step)
        seen += tail.poll() if step % 7 == 0 else []
    assert spool.flush(PATIENCE)
    wait_until(lambda: len(list(tmp_path.glob("history/*.jsonl"))) <= 1, "compression")
    assert len(list(tmp_path.glob("history/*.gz"))) > 3
    assert [event["step"] for event in seen + tail.poll()] == list(range(100))
    assert [(e["step"], e["replica"], e["pid"]) for e in read_history(tmp_path)] == [
        (n, 3, os.getpid()) for n in range(100)
    ]


def test_a_torn_last_line_is_passed_over_and_a_damaged_one_is_reported(tmp_path):
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / "a.0000.jsonl").write_text('{"time":1,"event":"a"}\n{"time":2,"ev')
    assert [event["event"] for event in read_history(tmp_path)] == ["a"]
    (tmp_path / "history" / "b.0000.jsonl").write_text('[]\n{"time":3,"event":"b"}\n')
    assert [event["event"] for event in read_history(tmp_path)] == [UNREADABLE, "a", "b"]


def test_a_history_that_cannot_be_written_raises_nothing_and_is_whole_later(tmp_path):
    (tmp_path / "history").write_text("in the way")
    writer = HistoryWriter(tmp_path, "w")
    writer.emit("early", loss=1.0)
    assert not spool.flush(0.1)
    (tmp_path / "history").unlink()
    writer.emit("late", loss=float("nan"))
    assert spool.flush(PATIENCE)
    assert [(e["event"], e["loss"]) for e in read_history(tmp_path)] == [("early", 1.0), ("late", "nan")]


def write_segments(folder, *counts):
    """Writes one process's files, with so many lines in each. The lines are numbered by `step`."""
    (folder / "history").mkdir(exist_ok=True)
    steps = itertools.count()
    paths = [folder / "history" / f"w.{number:04}.jsonl" for number in range(len(counts))]
    for path, count in zip(paths, counts, strict=True):
        path.write_text("".join(f'{{"time":1,"event":"tick","step":{next(steps)}}}\n' for _ in range(count)))
    return paths


@pytest.mark.parametrize("failing", range(1, 16))
def test_a_tail_skips_and_repeats_no_line_whichever_call_fails(tmp_path, monkeypatch, failing):
    write_segments(tmp_path, 3, 3, 3)
    calls = itertools.count(1)

    def flaky(call):
        def attempt(*arguments):
            if next(calls) == failing:
                raise OSError(errno.EIO, "Input/output error")
            return call(*arguments)

        return attempt

    class File(io.FileIO):
        readlines, seek = flaky(io.FileIO.readlines), flaky(io.FileIO.seek)

    monkeypatch.setattr(reader, "_CHUNK", 40)
    monkeypatch.setattr(reader, "_open", flaky(File))
    monkeypatch.setattr(os, "listdir", flaky(os.listdir))
    tail = HistoryTail(tmp_path)
    seen = tail.poll()
    assert "Input/output error" in tail.problems[0]
    assert [event["step"] for event in seen + tail.poll()] == list(range(9)) and not tail.problems


def test_a_tail_goes_on_behind_a_damaged_file_and_says_so(tmp_path):
    first, _ = write_segments(tmp_path, 2, 2)
    first.rename(f"{first}.gz")
    tail = HistoryTail(tmp_path)
    assert [event["step"] for _ in range(3) for event in tail.poll()] == [2, 3]
    assert first.name in tail.problems[0]


@pytest.mark.system
def test_on_a_mount_that_gives_errors_no_reader_takes_the_history_for_empty(mount, capsys):
    disk = mount()
    write_history(disk.behind, 100)
    tail = HistoryTail(disk.path)
    for trouble in ("EIO", "ESTALE"):
        with disk.failing(trouble):
            assert tail.poll() == [] and tail.problems
            for command in (["verify"], ["status"], ["report", "--json"]):
                assert main([*command, str(disk.path)]) == 3
                said = "".join(capsys.readouterr()).lower()
                assert f"cannot read {disk.path}".lower() in said and "no step" not in said
    assert len(tail.poll()) == len(read_history(disk.behind))
