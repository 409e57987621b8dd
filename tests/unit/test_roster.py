import errno
from types import SimpleNamespace

import pytest

from tests.harness import PATIENCE, wait_until
from titan_elastic import spool
from titan_elastic.config.schema import Settings
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job import roster
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.roster import Entry, Roster
from titan_elastic.spool import files


@pytest.fixture
def enter(tmp_path):
    server = SimpleNamespace(handlers={}, is_closed=False)

    def make(replica):
        me = Entry(replica=replica, incarnation=f"life{replica}", door="", started=0.0, settings={})
        made = Roster(tmp_path, me, server)
        assert spool.flush(PATIENCE)
        return made

    yield make
    server.is_closed = True


def test_an_entry_follows_the_steps_on_a_full_disk_and_gets_its_generation_later(enter, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    writer, reader = enter(0), enter(1)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(files, "write_whole", full)
        patch.setattr(spool, "update", lambda path, text: files.update(path, text.encode()))
        writer.record(0, 7, "00000001-life0")
    assert [(entry.step, entry.generation) for entry in reader.read()] == [(7, "")]
    writer.record(0, 8, "00000001-life0")
    assert spool.flush(PATIENCE)
    assert [(entry.step, entry.generation) for entry in reader.read()] == [(8, "00000001-life0")]


def test_a_deleted_entry_comes_back_with_no_commit_and_a_withdrawn_one_does_not(tmp_path, enter, monkeypatch):
    monkeypatch.setattr(roster, "_CHECK_SECONDS", 0.01)
    leaver, writer, reader = enter(0), enter(1), enter(2)
    leaver.withdraw()
    writer.record(0, 7)
    assert spool.flush(PATIENCE)
    (tmp_path / "job" / "roster" / "replica-1-life1").unlink()
    assert [(entry.replica, entry.step) for entry in wait_until(reader.read, "the entry")] == [(1, 7)]


def test_a_process_sees_its_own_removals_while_they_wait(tmp_path, enter):
    _, reader = enter(0), enter(1)
    folder = RunFolder(Settings().replace("job", dump_folder=str(tmp_path)))
    folder.mark_finished(10**9)
    assert spool.flush(PATIENCE) and folder.finished_at() == 10**9
    (tmp_path / "history").write_text("in the way, so that all later changes wait")
    HistoryWriter(tmp_path, "w").emit("tick")
    try:
        reader.strike(*reader.read())
        folder.unmark_finished()
        assert reader.read() == [] and folder.finished_at() is None
        assert len(list(tmp_path.glob("job/**/*"))) == 4
    finally:
        (tmp_path / "history").unlink()
    assert spool.flush(PATIENCE) and len(list(tmp_path.glob("job/**/*"))) == 2


def test_what_cannot_be_read_is_unknown_and_not_absent(tmp_path, enter):
    reader, folder = enter(0), RunFolder(Settings().replace("job", dump_folder=str(tmp_path)))
    assert (reader.read(), folder.finished_at(), folder.has_run, folder.last_member()) == ([], None, False, "")
    (tmp_path / "job" / "roster" / "replica-1-torn").write_text("")
    (tmp_path / "job" / "finished.json").write_text('{"step"')
    (tmp_path / "job" / "members").symlink_to("members")
    for ask in (reader.read, folder.finished_at, lambda: folder.has_run, folder.last_member):
        with pytest.raises(OSError):
            ask()
