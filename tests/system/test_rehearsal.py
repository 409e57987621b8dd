"""`titan-elastic doctor --train`, as a user runs it."""

import re
import signal
import subprocess

import pytest

from tests.harness import DEMO, PATIENCE, ROOT, flags, wait_until
from tests.launching import BIN
from tests.programs import running

pytestmark = pytest.mark.system


def doctor(folder, *arguments, config=DEMO, settings=None):
    """Gives the exit code, each check's word by its name, and the output."""
    command = [BIN / "titan-elastic", "doctor", "--train", "--job.config_file", config, "--job.dump_folder", folder]
    done = subprocess.run([*command, *arguments, *flags(settings or {})], capture_output=True, text=True, cwd=ROOT)
    words = {name: word for word, name in re.findall(r"^(ok|PROBLEM|skipped) +([^:]+):", done.stdout, re.MULTILINE)}
    return done.returncode, words, done.stdout + done.stderr


def test_a_clusters_config_holds_on_one_host_and_the_users_folders_and_metrics_are_left_alone(
    tmp_path, collector, monkeypatch
):
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", "http://127.0.0.1:1")
    (kept := tmp_path / "checkpoints" / "notes.txt").parent.mkdir()
    kept.write_text("mine")
    cluster = {"fault_tolerance.group_size": 64, "training.global_batch_size": 1 << 20}
    theirs = {"checkpoint.folder": kept.parent, "telemetry.endpoint": (receiver := collector("http/protobuf")).url}
    code, words, output = doctor(tmp_path / "run", settings=cluster | theirs)
    assert code == 0 and set(words.values()) == {"ok"} and not receiver.series(), output
    assert list(words)[-7:] == ["Steps", "Kill", "Heal", "Stop", "Resume", "Save", "History"]
    assert [path for path in tmp_path.rglob("*") if path.is_file() or "doctor-" in path.name] == [kept]


@pytest.mark.soak
def test_diloco_on_replicas_of_two_ranks_holds(tmp_path):
    config = ROOT / "configs" / "streaming_diloco.toml"
    code, words, output = doctor(tmp_path / "run", "--nproc-per-replica=2", config=config)
    assert code == 0 and words["Heal"] == words["History"] == "ok", output


@pytest.mark.soak
def test_a_lone_replica_with_no_checkpoints_is_tried_without_a_heal(tmp_path):
    (config := tmp_path / "plain.toml").write_text(
        '[model]\nname = "llama3"\nflavor = "debugmodel"\n[training]\ndataset = "pydoc"\nseq_len = 64\n'
    )
    code, words, output = doctor(tmp_path / "run", config=config)
    assert code == 0 and (words["Kill"], words["Heal"], words["Resume"]) == ("ok", "skipped", "ok"), output


@pytest.mark.soak
def test_a_config_that_cannot_train_is_named_and_its_logs_are_kept(tmp_path):
    code, words, output = doctor(tmp_path / "run", settings={"optimizer.lr": 1e30, "lr_scheduler.warmup_steps": 0})
    assert code == 1 and words["Steps"] == "PROBLEM" and "Kill" not in words, output
    (folder,) = (tmp_path / "run").glob("doctor-*")
    assert str(folder) in output and (folder / "logs" / "replica-0.log").exists()


@pytest.mark.soak
def test_a_hang_up_leaves_no_checkpoint_behind(tmp_path):
    settings = {"job.dump_folder": tmp_path / "run", "checkpoint.folder": tmp_path / "checkpoints"}
    command = [BIN / "titan-elastic", "doctor", "--train", "--job.config_file", DEMO, *flags(settings)]
    with running(command, tmp_path / "log") as process:
        wait_until(lambda: any("step.committed" in f.read_text() for f in tmp_path.rglob("*.jsonl")), "a commit")
        process.send_signal(signal.SIGHUP)
        assert process.wait(PATIENCE)
    assert "checkpoint.saved" in "".join(file.read_text() for file in tmp_path.rglob("*.jsonl"))
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_problem_that_the_other_checks_find_keeps_it_from_training(tmp_path):
    code, words, output = doctor(tmp_path / "run", settings={"resilience.health_check_command": "false"})
    assert code == 1 and words["Host"] == "PROBLEM" and "Training on" not in output
