"""A command that starts while storage is away waits for it, and never takes that for bad input."""

import contextlib
import shutil
import signal
import subprocess

import pytest

from tests.harness import DEMO, flags, wait_until
from tests.launching import BIN, Launch, Run
from tests.mounts import Disk
from tests.programs import need, running
from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.launch.early_checks import preflight_unless_away
from titan_elastic.protocol.requeues import Code

pytestmark = pytest.mark.system
SHORT = {"training.seq_len": 32, "training.local_batch_size": 1, "training.steps": 2}


def replica(run, config=DEMO):
    arguments = [f"--job.config_file={config}", f"--job.dump_folder={run.folder}", "--fault_tolerance.group_size=1"]
    return running([BIN / "titan-elastic", "replica", *arguments, *flags(SHORT)], run.log)


def test_a_replica_waits_for_its_config_file_until_a_signal_and_is_then_resumable(mount, tmp_path):
    storage, run = mount(), Run(tmp_path / "run")
    shutil.copy(DEMO, storage.behind / "train.toml")
    with storage.failing("EIO"), replica(run, storage.path / "train.toml") as process:
        wait_until(lambda: "s for storage:" in run.output or process.poll() is not None, lambda: run.output)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == Code.RESUME, run.output


def test_a_read_only_folder_is_an_outage_for_a_run_that_has_begun_and_bad_input_for_a_new_one(tmp_path, capsys):
    with contextlib.closing(Disk(tmp_path / "disk")) as disk:
        (disk.path / "old" / "job" / "members").mkdir(parents=True)
        subprocess.run([need("mount"), "-o", "remount,ro", disk.path], check=True)
        settings = Settings().replace("training", dataset="pydoc").replace("checkpoint", enable=True)
        preflight_unless_away(settings.replace("job", dump_folder=str(disk.path / "old")))
        assert "Read-only file system" in capsys.readouterr().err
        with pytest.raises(BadInput, match="not a folder that can be written"):
            preflight_unless_away(settings.replace("job", dump_folder=str(disk.path / "new")))


@pytest.mark.soak
@pytest.mark.parametrize("trouble", ["EIO", "hang"])
def test_a_launch_that_begins_in_an_outage_trains_once_it_is_over(mount, tmp_path, trouble):
    storage = mount()
    with storage.failing(trouble), contextlib.ExitStack() as stack:
        launch = stack.enter_context(Launch(storage.path / "run", "--replicas=1", settings=SHORT, log=tmp_path / "log"))
        wait_until(lambda: "Run folder:" in launch.output or launch.process.poll() is not None, lambda: launch.output)
        storage.mend()
        assert launch.process.wait(120) == 0, launch.output
    assert "The replicas will wait for" in launch.output and "Verify:   valid" in launch.output


@pytest.mark.soak
def test_a_replica_that_begins_in_an_outage_trains_once_it_is_over(mount, tmp_path):
    storage = mount()
    run = Run(storage.path / "run")
    run.log = tmp_path / "log"
    with storage.failing("ESTALE"), replica(run) as process:
        wait_until(lambda: "s for storage:" in run.output or process.poll() is not None, lambda: run.output)
        storage.mend()
        assert process.wait(120) == Code.FINISHED, run.output
    run.assert_valid()
