import json
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.harness import PATIENCE, ROOT, wait_until, writers_of
from tests.histories import read_history
from titan_elastic import spool
from titan_elastic.launch.last_writes import wait_for_last_writes
from titan_elastic.spool import files, memory_files
from titan_elastic.spool.unwritten import Unwritten

PREAMBLE = """
import os, subprocess, sys
from pathlib import Path
from titan_elastic import spool
from titan_elastic.history.writer import HistoryWriter
folder = Path(sys.argv[1])
history = HistoryWriter(folder, "w")
def pause():
    print("paused", flush=True)
    input()
"""


@pytest.fixture
def caller(tmp_path):
    """Starts a process with a writer of its own."""
    started = []

    def start(program, folder=tmp_path, **options):
        command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(program), folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
        started.append(subprocess.Popen(command, cwd=ROOT, bufsize=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        for writer in writers_of(process.pid):
            writer.kill()


def paused(process):
    assert process.stdout.readline() == b"paused\n"


def finish(process):
    output = process.communicate(b"\n", PATIENCE)[0]
    wait_until(lambda: not writers_of(process.pid), "the writer's end")
    return output


def test_files_are_appended_replaced_and_removed_in_order(tmp_path):
    large = os.urandom(1 << 20)
    for number in range(2000):
        spool.append(tmp_path / "a" / "log", f"{number}\n")
        spool.replace(tmp_path / "b" / "file", str(number), 0o600)
    spool.replace(tmp_path / "large", large)
    spool.replace(tmp_path / "gone", "soon")
    spool.remove(tmp_path / "gone")
    assert spool.flush(PATIENCE)
    assert (tmp_path / "a" / "log").read_text().split() == [str(number) for number in range(2000)]
    assert [(f.read_text(), f.stat().st_mode & 0o777) for f in (tmp_path / "b").iterdir()] == [("1999", 0o600)]
    assert (tmp_path / "large").read_bytes() == large and not (tmp_path / "gone").exists()


def test_sigkill_of_a_process_tree_loses_no_line_and_no_output(tmp_path, caller):
    process = caller(
        """
        spool.route_output()
        for step in range(50):
            history.emit("tick", step=step)
        os.write(1, b"last words")
        os.killpg(0, 9)
        """,
        start_new_session=True,
    )
    assert finish(process) == b"last words" and process.returncode == -signal.SIGKILL
    assert [event["step"] for event in read_history(tmp_path)] == list(range(50))


@pytest.mark.parametrize(
    ("end", "digest"),
    [("late.set_result({'digest': 'd'})", "d"), ("late.set_exception(MemoryError())", None), ("os._exit(1)", None)],
)
@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_line_keeps_its_place_while_it_waits_for_a_late_field(tmp_path, caller, end, digest, padding):
    process = caller(
        f"""
        from concurrent.futures import Future
        history.emit("first", late := Future(), padding="." * {padding})
        history.emit("second")
        assert not spool.flush(0.1)
        {end}
        """
    )
    finish(process)
    lines = [json.loads(line) for path in (tmp_path / "history").iterdir() for line in path.read_text().splitlines()]
    assert [(line["event"], line.get("digest")) for line in lines] == [("first", digest), ("second", None)]


def test_a_mark_waits_for_the_history_and_another_folder_does_not(tmp_path, caller):
    run = tmp_path / "run"
    run.mkdir()
    (run / "history").write_text("in the way")
    process = caller(
        """
        history.emit("run.exited")
        spool.replace(folder / "outcome", "finished")
        spool.replace(folder.parent / "elsewhere", "written")
        assert not spool.flush(0.3)
        pause()
        assert spool.flush(60)
        """,
        run,
    )
    paused(process)
    wait_until((tmp_path / "elsewhere").exists, "the other folder")
    assert not (run / "outcome").exists()
    (run / "history").unlink()
    finish(process)
    assert process.returncode == 0 and (run / "outcome").exists() and len(read_history(run)) == 1


def test_past_the_memory_bound_unread_output_is_dropped_and_the_history_is_not(tmp_path, caller):
    (tmp_path / "history").write_text("in the way")
    process = caller("""
        spool.route_output()
        for step in range(150):
            history.emit("tick", step=step)
            os.write(1, bytes(1 << 20))
        (folder / "printed").touch()
        """)
    wait_until((tmp_path / "printed").exists, "a process whose output nobody reads")
    assert writers_of(process.pid)[0].memory_info().rss < 110e6
    (tmp_path / "history").unlink()
    wait_until(lambda: len(read_history(tmp_path)) == 150, "the history, while the output is still stuck")
    assert b"bytes of output were dropped" in finish(process)
    assert not any("lost_lines" in event for event in read_history(tmp_path))


def test_history_past_the_memory_bound_is_counted_in_lost_lines(tmp_path, caller):
    (tmp_path / "history").write_text("in the way")
    process = caller("""
        for step in range(80):
            history.emit("tick", step=step, padding="x" * (1 << 20))
        spool.replace(folder.with_name(folder.name + "-sent"), "")
        """)
    wait_until(tmp_path.with_name(tmp_path.name + "-sent").exists, "the last message")
    (tmp_path / "history").unlink()
    finish(process)
    found = read_history(tmp_path)
    assert 0 < sum(event.get("lost_lines", 0) for event in found) == 80 - len(found) and found[-1]["step"] == 79


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_writer_that_is_killed_or_stopped_costs_nothing_on_healthy_storage(tmp_path, caller, number):
    process = caller("""
        spool.route_output()
        history.emit("tick", step=0)
        assert spool.flush(60)
        pause()
        for step in range(1, 3000):
            history.emit("tick", step=step)
        print("still heard")
        assert spool.flush(60)
        """)
    paused(process)
    (writer,) = writers_of(process.pid)
    writer.send_signal(number)
    if number == signal.SIGKILL:
        wait_until(lambda: writer not in writers_of(process.pid), "its death")
        with next(tmp_path.glob("history/*")).open("a") as file:
            file.write('{"time":1,"torn')
    assert finish(process).endswith(b"still heard\n")
    assert [(e["step"], e.get("lost_lines")) for e in read_history(tmp_path)] == [(n, None) for n in range(3000)]


def test_lines_that_die_with_a_writer_are_counted_by_the_next(tmp_path, caller):
    (tmp_path / "history").write_text("in the way")
    process = caller("""
        history.emit("lost")
        history.emit("lost")
        spool.replace(folder.with_name(folder.name + "-sent"), "")
        input()
        history.emit("kept")
        """)
    wait_until(tmp_path.with_name(tmp_path.name + "-sent").exists, "the last message")
    (writer,) = wait_until(lambda: not psutil.Process(process.pid).children() and writers_of(process.pid), "a writer")
    writer.kill()
    wait_until(lambda: writer not in writers_of(process.pid), "its death")
    (tmp_path / "history").unlink()
    finish(process)
    assert [(event["event"], event["lost_lines"]) for event in read_history(tmp_path)] == [("kept", 2)]


def test_a_child_starts_though_its_log_cannot_be_opened_and_the_log_is_written_later(tmp_path):
    (tmp_path / "logs").write_text("in the way")
    with spool.output_to(tmp_path / "logs" / "child.log") as output:
        subprocess.run(["echo", "hello"], stdout=output, check=True)
    (tmp_path / "logs").unlink()
    assert spool.flush(PATIENCE) and (tmp_path / "logs" / "child.log").read_text() == "hello\n"


@pytest.mark.parametrize("carried_out", [0, 5, 100])
def test_a_write_that_fails_after_it_was_carried_out_is_not_repeated(tmp_path, monkeypatch, carried_out):
    def fail(descriptor, data, write=os.write):
        write(descriptor, data[:carried_out])
        raise OSError("the reply was lost")

    (tmp_path / "log").write_text("[1,")
    append = files.Append(tmp_path / "log", b"2,3,4,5,6]")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "write", fail)
        append.attempt()
    append.attempt()
    assert json.loads((tmp_path / "log").read_text()) == [1, 2, 3, 4, 5, 6]


def test_a_flush_covers_what_a_fork_wrote_though_the_output_is_not_routed(tmp_path, caller):
    (tmp_path / "history").write_text("in the way")
    program = """
        spool.route_output()
        if not os.fork():
            history.emit("tick")
            os._exit(0)
        os.wait()
        os._exit(int(spool.flush(0.2)))
        """
    process = caller(program, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    code = process.wait(PATIENCE)
    (tmp_path / "history").unlink()
    assert code == 0 and wait_until(lambda: read_history(tmp_path), "the line")


def test_a_launcher_sees_whether_a_writer_holds_history_and_ignores_unread_output(tmp_path, caller):
    unwritten = Unwritten()
    (tmp_path / "history").write_text("in the way")
    program = """
        spool.route_output()
        history.emit("tick")
        os.write(1, bytes(1 << 20))
        spool.flush(0.2)
        os._exit(0)
        """
    process = caller(program, env=os.environ | unwritten.environ)
    assert process.wait(PATIENCE) == 0 and wait_until(lambda: unwritten.any, "the writer's word")
    assert not wait_for_last_writes(unwritten, signalled=lambda: True, after_signal=0)
    (tmp_path / "history").unlink()
    assert wait_for_last_writes(unwritten, signalled=lambda: False, after_signal=0)
    assert len(read_history(tmp_path)) == 1 and writers_of(process.pid)


def test_a_file_that_has_taken_the_name_of_one_in_memory_is_not_opened(tmp_path):
    with (tmp_path / "other").open("w") as other, pytest.raises(FileNotFoundError):
        memory_files.open_file(f"/proc/self/fd/{other.fileno()}", "label")
