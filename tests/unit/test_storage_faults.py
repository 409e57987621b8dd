import os
import subprocess
import sys

import pytest

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.history.failures import lifetime
from titan_elastic.job import injector
from titan_elastic.launch import apart
from titan_elastic.protocol.chaos import plan_chaos
from titan_elastic.protocol.faults import OF_STORAGE, Fault, check_fault, parse_fault
from titan_elastic.spool import outages

VICTIM = """
import pathlib, sys
from titan_elastic import spool
from titan_elastic.spool import outages
outages.expose()
for path in map(pathlib.Path, sys.argv[1:]):
    try:
        print(path.read_text())
    except OSError as error:
        print(error.errno)
spool.append(sys.argv[1], "more")
print(spool.flush(0.3), flush=True)
sys.stdin.read()
print(spool.flush(60))
"""


def test_an_ioerror_strikes_the_run_folder_the_checkpoints_the_data_and_the_writer(tmp_path, monkeypatch):
    files = [tmp_path / name / "file" for name in ("run", "saves", "data", "other")]
    for path in files:
        path.parent.mkdir()
        path.write_text("read")
    settings = Settings().replace("job", dump_folder=str(tmp_path / "run")).replace("checkpoint", folder="../saves")
    settings = settings.replace("training", dataset_path=f"{tmp_path}/data/*.jsonl")
    folder = tmp_path / "launch" / "outages"
    monkeypatch.setattr(injector, "STORAGE_SECONDS", 600)
    injector.begin_outage(folder, parse_fault("ioerror@1"), settings)
    environ, pipe = os.environ | {outages.FOLDER: str(folder)}, subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", VICTIM, *files], env=environ, stdin=pipe, stdout=pipe) as victim:
        assert [victim.stdout.readline().strip() for _ in range(5)] == [b"5", b"5", b"5", b"read", b"False"]
        outages.begin(folder, "ioerror", 0, [])
        assert victim.communicate()[0] == b"True\n"
    assert files[0].read_text() == "readmore"


def test_only_storage_and_the_lighthouse_can_fail_with_no_replica_named():
    assert [parse_fault(spec) for spec in ("stall@3", "ioerror:1@3")] == [
        Fault("stall", None, 3),
        Fault("ioerror", 1, 3),
    ]
    with pytest.raises(BadInput, match="KIND:REPLICA@STEP"):
        parse_fault("kill@3")


def test_chaos_takes_storage_from_one_replica_and_from_all():
    settings = Settings().replace("fault_tolerance", enable=True, group_size=3).replace("training", steps=3000)
    planned = [fault for fault in plan_chaos(1, settings, 10) if fault.kind in OF_STORAGE]
    assert {(f.kind, f.replica is None) for f in planned} == {(k, all_) for k in OF_STORAGE for all_ in (True, False)}
    for fault in planned:
        check_fault(parse_fault(str(fault)), settings)


def test_work_apart_gives_its_answer_or_its_error_or_is_given_up(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "silent")
    assert apart.attempt(lambda: 7) == 7
    with pytest.raises(OSError, match="No such file"):
        apart.attempt((tmp_path / "missing").read_text)
    monkeypatch.setattr(apart, "_STALL_SECONDS", 0.1)
    with pytest.raises(TimeoutError):
        apart.attempt((tmp_path / "silent").read_text)


def test_output_that_nobody_reads_blocks_no_write():
    program = (
        "from titan_elastic.launch import output\n"
        "output._DRAIN_SECONDS = 0\n"
        "with output.queued_output():\n"
        "    [print('x' * 100) for _ in range(20_000)]"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        assert process.wait(60) == 0


def test_the_launchers_two_streams_keep_their_order_in_one_file():
    program = (
        "import sys\n"
        "from titan_elastic.launch import output\n"
        "with output.queued_output():\n"
        "    [print(n, file=[sys.stdout, sys.stderr][n % 2]) for n in range(2000)]"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], stderr=subprocess.STDOUT)
    assert printed.split() == [b"%d" % number for number in range(2000)]


def test_a_history_that_cannot_be_read_does_not_count_as_one_with_no_failures(tmp_path):
    (tmp_path / "history" / "replica-0-rank-0-a.0000.jsonl").mkdir(parents=True)
    with pytest.raises(OSError, match="replica-0-rank-0-a"):
        lifetime(tmp_path)
