import os

from tests.harness import wait_until
from titan_elastic.history.reader import UNREADABLE, HistoryTail, read_history
from titan_elastic.history.writer import HistoryWriter


def test_rotated_files_are_compressed_and_read_as_one(tmp_path):
    writer, tail, seen = HistoryWriter(tmp_path, "w", rotate_mb=0.001, replica=3), HistoryTail(tmp_path), []
    for step in range(100):
        writer.emit("tick", step=step)
        seen += tail.poll() if step % 7 == 0 else []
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


def test_a_history_that_cannot_be_written_raises_nothing_and_owns_up_later(tmp_path):
    (tmp_path / "history").write_text("in the way")
    writer = HistoryWriter(tmp_path, "w")
    writer.emit("lost")
    writer.emit("lost")
    (tmp_path / "history").unlink()
    writer.emit("kept", loss=float("nan"))
    assert [(e["event"], e["lost_lines"], e["loss"]) for e in read_history(tmp_path)] == [("kept", 2, "nan")]
