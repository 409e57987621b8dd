import contextlib
import os
import shutil
import signal

import pytest

from tests.harness import wait_until
from titan_elastic.config.schema import Settings
from titan_elastic.job.folder import RunFolder
from titan_elastic.launch import lighthouse_failover
from titan_elastic.launch.lighthouse_failover import LighthouseFailover
from titan_elastic.launch.lighthouse_status import answers


@pytest.fixture
def new_script(monkeypatch):
    """Makes batch scripts that are due to beat, or to take over, at every turn."""
    monkeypatch.setattr(lighthouse_failover, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(lighthouse_failover, "_BEAT_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        yield lambda path: stack.enter_context(
            contextlib.closing(
                LighthouseFailover(RunFolder(Settings().replace("job", dump_folder=str(path))), "127.0.0.1", 0, 1000)
            )
        )


def take_turns(*scripts):
    for script in scripts:
        script._turn = script._turn or lighthouse_failover.in_background(script._should_host, "turn")
        script._turn.exception()
        script.tend()
        script._turn.exception()


def serving(script):
    take_turns(script, script)
    wait_until(lambda: answers(script._own.address, 3), "the lighthouse")
    return script._own


def hosts(*scripts):
    return [script._own is not None for script in scripts]


def test_a_frozen_host_loses_the_lighthouse_to_one_other_and_steps_down_when_it_wakes(
    new_script, tmp_path, monkeypatch
):
    scripts = first, second, third = [new_script(tmp_path) for _ in range(3)]
    os.kill(serving(first)._child._process.pid, signal.SIGSTOP)
    monkeypatch.setattr(lighthouse_failover, "_ANSWER_SECONDS", 0.05)
    take_turns(second, second)
    serving(second)
    monkeypatch.setattr(lighthouse_failover, "_ANSWER_SECONDS", 60)
    take_turns(third, third, first, first)
    assert hosts(*scripts) == [False, True, False]
    assert first.path.read_text().split()[:2] == [f"http://{second._own.address}", "2"]


def test_a_lighthouse_that_answers_stays_when_its_file_is_silent_or_purged(new_script, tmp_path):
    first, second = new_script(tmp_path), new_script(tmp_path)
    serving(first)
    take_turns(second, second, second)
    shutil.rmtree(tmp_path / "job")
    take_turns(second, second, second)
    assert hosts(first, second) == [True, False]


def test_of_two_that_both_won_a_claim_one_steps_down(new_script, tmp_path):
    scripts = [new_script(tmp_path) for _ in range(2)]
    for script in scripts:
        take_turns(script)
        shutil.rmtree(tmp_path / "job")
    take_turns(*scripts * 3)
    assert sum(hosts(*scripts)) == 1


@pytest.mark.system
@pytest.mark.parametrize("trouble", ["EIO", "hang"])
def test_an_outage_starts_no_rival_and_does_not_keep_the_lighthouse_from_being_revived(new_script, mount, trouble):
    disk = mount()
    first, second = new_script(disk.path), new_script(disk.path)
    lighthouse = serving(first)
    take_turns(second)
    with disk.failing(trouble):
        if trouble == "EIO":
            take_turns(*[first, second] * 3)
        second.tend()
        lighthouse.kill()
        wait_until(lambda: first.tend() or answers(lighthouse.address, 3), "its revival")
    take_turns(*[first, second] * 3)
    assert first._own is lighthouse and hosts(second) == [False]
