"""`titan-elastic slurm` on a run folder that fails. Shell scripts stand in for Slurm's commands and for the tasks."""

import os
import signal

import pytest

from tests.harness import DEMO, wait_until
from tests.launching import BIN
from tests.programs import running

COMMANDS = {
    "srun": 'touch "$HOME/running"; until [ -e "$HOME/cancelled" ]; do sleep 0.05; done; exit "$TASK_CODE"',
    "scancel": 'touch "$HOME/cancelled"',
    "squeue": "echo RUNNING",
    "scontrol": 'if [ "$1" = requeue ]; then touch "$HOME/requeued"; else echo node; fi',
}


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        pytest.param("EIO", 75, marks=pytest.mark.system),
        pytest.param("ESTALE", 0, marks=pytest.mark.system),
        pytest.param("hang", 75, marks=pytest.mark.soak),
    ],
)
def test_a_warning_reaches_the_tasks_and_their_exit_code_decides_on_the_requeue(mount, tmp_path, trouble, code):
    disk, log = mount(), tmp_path / "log"
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environ = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path), "TASK_CODE": str(code)}
    environ |= {"SLURM_JOB_ID": "1", "SLURM_TASKS_PER_NODE": "1", "SLURM_JOB_NODELIST": "node"}
    command = [BIN / "titan-elastic", "slurm", f"--job.config_file={DEMO}", f"--job.dump_folder={disk.path}"]
    with running([*command, "--fault_tolerance.advertise_address=127.0.0.1"], log, env=environ) as script:
        wait_until(lambda: (tmp_path / "running").exists() and (disk.behind / "job/lighthouse").exists(), log.read_text)
        with disk.failing(trouble):
            script.send_signal(signal.SIGUSR1)
            wait_until(lambda: script.poll() is not None or (tmp_path / "requeued").exists(), log.read_text)
        assert script.wait(60) == code, log.read_text()
    assert (tmp_path / "requeued").exists() == bool(code)
