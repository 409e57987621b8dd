"""`titan-elastic doctor --train`, as a user runs it."""

import re
import subprocess

import pytest

from tests.harness import DEMO, ROOT, flags
from tests.launching import BIN

pytestmark = pytest.mark.system


def doctor(folder, *arguments, config=DEMO, settings=None):
    """Gives the exit code, each check's word by its name, and the output."""
    command = [BIN / "titan-elastic", "doctor", "--train", "--job.config_file", config, "--job.dump_folder", folder]
    done = subprocess.run([*command, *arguments, *flags(settings or {})], capture_output=True, text=True, cwd=ROOT)
    words = {name: word for word, name in re.findall(r"^(ok|PROBLEM|skipped) +([^:]+):", done.stdout, re.MULTILINE)}
    return done.returncode, words, done.stdout + done.stderr


def test_the_demos_config_holds_and_the_users_folders_are_left_as_they_were(tmp_path):
    (kept := tmp_path / "checkpoints" / "notes.txt").parent.mkdir()
    kept.write_text("mine")
    code, words, output = doctor(tmp_path / "run", settings={"checkpoint.folder": kept.parent})
    assert code == 0 and set(words.values()) == {"ok"}, output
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
