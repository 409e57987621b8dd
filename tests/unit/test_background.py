import json
import re
import threading
from pathlib import Path

from titan_elastic.job import background


def test_calls_that_overlap_for_the_first_time_start_no_thread(monkeypatch):
    monkeypatch.setattr(background, "_idle", [])
    background.in_kept_thread(int, "first").result()
    before, all_under_way = set(threading.enumerate()), threading.Barrier(6)
    calls = [background.in_kept_thread(lambda: all_under_way.wait(30), "later") for _ in range(6)]
    assert sorted(call.result() for call in calls) == list(range(6))
    assert set(threading.enumerate()) <= before


def test_a_call_that_hangs_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(background, "_idle", [])
    released = threading.Event()
    hung = [background.in_kept_thread(released.wait, "hung") for _ in range(20)]
    assert background.in_kept_thread(lambda: 7, "next").result(30) == 7
    released.set()
    assert all(call.result(30) for call in hung)


def test_an_error_of_gloo_is_told_without_its_source_line_and_its_advice():
    lines = (
        line for path in Path(__file__).parents[1].glob("fixtures/**/*.jsonl") for line in path.read_text().splitlines()
    )
    reasons = (json.loads(line)["reason"] for line in lines if '"step.rejected"' in line and "/gloo/" in line)
    told = {background.brief(RuntimeError(reason.split("RuntimeError: ")[1])) for reason in reasons}
    assert {re.sub(r":\d+", ":PORT", text) for text in told} == {
        "RuntimeError: Read error [127.0.0.1]:PORT: Connection reset by peer",
        "RuntimeError: Connection closed by peer [127.0.0.1]:PORT",
    }
