"""A stop of `titan-elastic replica` saves, however a scheduler delivers it."""

import contextlib
import signal

import psutil
import pytest

from tests.harness import DEMO, FOREVER, flags, wait_until
from tests.launching import BIN, Run, all_gone, send
from tests.programs import running

SETTINGS = {
    "training.seq_len": 32,
    "training.local_batch_size": 1,
    "training.steps": FOREVER,
    "checkpoint.interval": FOREVER,
    "fault_tolerance.group_size": 1,
}
SOAK = pytest.mark.soak


@contextlib.contextmanager
def training(run, *arguments):
    command = [BIN / "titan-elastic", "replica", *arguments, f"--job.config_file={DEMO}"]
    with running([*command, f"--job.dump_folder={run.folder}", *flags(SETTINGS)], run.log) as top:
        run.wait_for("step.committed", step=2)
        below = psutil.Process(top.pid).children(recursive=True)
        try:
            yield top, below
            wait_until(lambda: all_gone(below), lambda: run.output)
        finally:
            send(below, signal.SIGKILL)
    assert run.events("checkpoint.saved")[-1]["step"] == run.commits()[-1]["step"], run.output
    run.assert_valid()


@pytest.mark.parametrize(
    ("names", "to_all", "repeated", "ranks"),
    [
        pytest.param("SIGTERM SIGUSR1 SIGINT", True, True, 1, marks=pytest.mark.system),
        pytest.param("SIGTERM", True, True, 2, marks=SOAK),
        pytest.param("SIGTERM", True, False, 1, marks=SOAK),
        pytest.param("SIGTERM", False, False, 1, marks=SOAK),
        pytest.param("SIGTERM", False, True, 1, marks=SOAK),
        pytest.param("SIGUSR1", True, False, 1, marks=SOAK),
        pytest.param("SIGINT", True, False, 1, marks=SOAK),
    ],
)
def test_a_stop_saves_the_last_step_and_asks_for_a_resume(tmp_path, names, to_all, repeated, ranks):
    run = Run(tmp_path / "run")
    with training(run, f"--nproc-per-host={ranks}") as (top, below):

        def stop():
            for name in names.split():
                send([top, *below] if to_all else [top], signal.Signals[name])
            return not repeated or run.events("run.exited")

        wait_until(stop, lambda: run.output)
        assert top.wait(120) == 75, run.output


@SOAK
def test_the_ranks_save_when_the_top_process_is_killed(tmp_path):
    with training(Run(tmp_path / "run")) as (top, _):
        top.kill()
