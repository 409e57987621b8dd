"""Requeues a job whose batch script's node has died. It runs on each of the job's other nodes.

With `--no-kill`, Slurm takes that node from the job and lets the job run on, with no script, until its time limit.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator

from titan_elastic.job.background import in_background
from titan_elastic.launch.slurm_job import SlurmJob, say

_ASK_SECONDS = 30.0
"""How often the controller is asked. The deputies take turns."""


@contextlib.contextmanager
def deputies(job: SlurmJob) -> Iterator[None]:
    """Keeps them running. An array's tasks need none: Slurm requeues one when any of its nodes dies."""
    here = os.environ.get("SLURMD_NODENAME")
    nodes = [node for node in dict.fromkeys(job.task_nodes) if node != here]
    if not (here and nodes) or "SLURM_ARRAY_TASK_ID" in os.environ:
        yield
        return
    command = ["srun", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    command += ["--ntasks-per-node=1", "--overlap", "--gres=none", "--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
    command += ["--job-name=deputy", "--export=ALL", sys.executable, "-m", __name__, job.name, here]
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_GPUS")}
    srun = subprocess.Popen(
        command, env=environ, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    in_background(lambda: _report_failure(srun, here), "deputies")
    try:
        yield
    finally:
        srun.terminate()


def _report_failure(srun: subprocess.Popen[str], script_node: str) -> None:
    """Shows what srun said only if it failed. Otherwise that is how the deputies were killed, which would alarm."""
    said = srun.communicate()[1]
    if srun.returncode == 1:
        say(f"warning: Nothing will requeue this job if {script_node} dies: {said.strip()}")


def _watch(name: str, script_node: str) -> None:
    job, pause = SlurmJob(name), _ASK_SECONDS * (int(os.environ["SLURM_PROCID"]) + 1)
    while True:
        time.sleep(pause)
        pause = _ASK_SECONDS * int(os.environ["SLURM_NTASKS"])
        if (held := job.nodes()) and script_node not in held:
            job.requeue()


if __name__ == "__main__":
    _watch(*sys.argv[1:])
