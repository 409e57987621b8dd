"""`titan-elastic slurm` on a run folder that fails. Shell scripts stand in for Slurm's commands and for the tasks."""

import contextlib
import os
import signal

import pytest

from tests.harness import DEMO, wait_until
from tests.launching import BIN
from tests.programs import running

COMMANDS = {
    "srun": 'trap "exit $TASK_CODE" USR1; touch "$HOME/running"; while kill -0 $PPID; do sleep 0.05; done',
    "squeue": "echo RUNNING",
    "scontrol": 'if [ "$1" = requeue ]; then touch "$HOME/requeued"; else echo node; fi',
}


def batch_script(folder, config, run_dir, code=0, more=()):
    for name, text in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    environ = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder), "TASK_CODE": str(code)}
    environ |= {"SLURM_JOB_ID": "1", "SLURM_TASKS_PER_NODE": "1", "SLURM_JOB_NODELIST": "node"}
    command = [BIN / "titan-elastic", "slurm", f"--job.config_file={config}", f"--job.dump_folder={run_dir}"]
    return running([*command, *more, "--fault_tolerance.advertise_address=127.0.0.1"], folder / "log", env=environ)


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        pytest.param("EIO", 75, marks=pytest.mark.system),
        pytest.param("ESTALE", 78, marks=pytest.mark.system),
        pytest.param("hang", 75, marks=pytest.mark.soak),
    ],
)
def test_a_warning_reaches_the_tasks_and_their_exit_code_decides_on_the_requeue(mount, tmp_path, trouble, code):
    disk, log = mount(), tmp_path / "log"
    with batch_script(tmp_path, DEMO, disk.path, code) as script:
        wait_until(lambda: (tmp_path / "running").exists() and (disk.behind / "job/lighthouse").exists(), log.read_text)
        with disk.failing(trouble):
            script.send_signal(signal.SIGUSR1)
            wait_until(lambda: script.poll() is not None or (tmp_path / "requeued").exists(), log.read_text)
        assert script.wait(60) == code, log.read_text()
    assert (tmp_path / "requeued").exists() == (code == 75)


@pytest.mark.system
def test_a_script_that_cannot_read_its_config_file_waits_and_requeues_on_a_warning(mount, tmp_path):
    disk, log = mount(), tmp_path / "log"
    with disk.failing("EIO"), batch_script(tmp_path, disk.path / "train.toml", tmp_path / "run") as script:
        wait_until(lambda: "s for storage:" in log.read_text() or script.poll() is not None, log.read_text)
        script.send_signal(signal.SIGUSR1)
        assert script.wait(60) == 75, log.read_text()
    assert (tmp_path / "requeued").exists() and not (tmp_path / "running").exists()


@pytest.mark.soak
@pytest.mark.parametrize("hung", ["the config file", "the checkpoints"])
def test_a_script_whose_own_checks_meet_a_hung_mount_requeues_on_a_warning(mount, tmp_path, hung):
    disk, log = mount(), tmp_path / "log"
    config = disk.path / "train.toml" if hung == "the config file" else DEMO
    more = [f"--checkpoint.folder={disk.path}/saves"]
    with contextlib.ExitStack() as stack:
        with disk.failing("hang"):
            script = stack.enter_context(batch_script(tmp_path, config, tmp_path / "run", more=more))
            wait_until(lambda: "s for storage:" in log.read_text(), log.read_text)
            script.send_signal(signal.SIGUSR1)
            wait_until((tmp_path / "requeued").exists, log.read_text)
        assert script.wait(60) == 75, log.read_text()
