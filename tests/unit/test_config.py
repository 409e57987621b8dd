import json
import subprocess
import sys

import pytest

from tests.harness import DEMO, ROOT
from titan_elastic.cli import main
from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import load_settings
from titan_elastic.config.resolve import accumulation, resolve, with_lighthouse


@pytest.fixture
def config(capsys):
    def run(*flags, file=DEMO):
        code = main(["config", "--job.config_file", str(file), *flags])
        out, err = capsys.readouterr()
        return json.loads(out) if code == 0 else (code, err)

    return run


def test_a_flag_beats_the_file_and_the_file_beats_the_default(config):
    settings = config("--training.seq_len", "64")
    assert settings["training"]["seq_len"] == 64
    assert settings["training"]["local_batch_size"] == 2
    assert (settings["comm"]["init_timeout_seconds"], settings["comm"]["train_timeout_seconds"]) == (300, 100)


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        (["--training.seq-len=64"], "training.seq_len", 64),
        (["--optimizer.lr", "1e-3"], "optimizer.lr", 0.001),
        (["--training.global_batch_size", "-1"], "training.global_batch_size", -1),
        (["--debug.deterministic"], "debug.deterministic", True),
        (["--fault_tolerance.enable", "false"], "fault_tolerance.enable", False),
        (["--fault-tolerance.no-enable"], "fault_tolerance.enable", False),
        (["--ema.decays", "0.9", "0.99"], "ema.decays", [0.9, 0.99]),
        (["--ema.decays=[0.9, 0.99]"], "ema.decays", [0.9, 0.99]),
        (["--debug.seed", "none"], "debug.seed", None),
        (["--job.description", "123"], "job.description", "123"),
        (["--checkpoint.interval", "auto"], "checkpoint.interval", "auto"),
        (["--fault_tolerance.timeout", "1.5s"], "fault_tolerance.process_group_timeout_ms", 1500),
        (["--fault_tolerance.timeout", "250ms"], "fault_tolerance.timeout_ms", 250),
        (["--fault_tolerance.process_group", "nccl"], "fault_tolerance.process_group", "nccl"),
    ],
)
def test_flags_are_read(config, flags, key, value):
    section, name = key.split(".")
    assert config(*flags)[section][name] == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.step 3", "Did you mean training.steps?"),
        ("--fault_tolerence.enable true", "Did you mean fault_tolerance.enable?"),
        ("--job.dump_folder s3://bucket/run", "has to be a path"),
        ("--training.lr 1", "Did you mean optimizer.lr?"),
        ("--training.steps many", "training.steps is 'many', and should be a valid integer"),
        ("--training.steps 1.5", "training.steps is '1.5'"),
        ("--training.steps 0", "greater than or equal to 1"),
        ("--training.steps", "needs a value"),
        ("--optimizer.lr nan", "finite"),
        ("--job.dump_folder=", "and should be some text"),
        ("--activation_checkpoint.selective_ac_option -16", "'-16', and should be 'op', or a whole number from 1"),
        ("--telemetry.endpoint collector:4317", "and should be a URL that begins with http://"),
        ("--fault_tolerance.module_fqns_per_model_fragment [[]]", "and should be a list of 1 or more"),
        ("--checkpoint.interval often", "a valid integer or 'auto'"),
        ("--model.flavor 8bb", "Did you mean '8B'?"),
        ("--fault_tolerance.group_size 2 --fault_tolerance.min_replica_size 3", "above fault_tolerance.group_size"),
        ("--fault_tolerance.timeout 10", "needs a number and a unit"),
        ("--fault_tolerance.timeout 1s --fault_tolerance.process_group_timeout_ms 5", "same setting"),
        ("--fault_tolerance.timeout 2m", "below comm.train_timeout_seconds"),
        ("--fault_tolerance.timeout_ms 100000", "below comm.train_timeout_seconds"),
        ("--fault_tolerance.quorum_timeout_seconds 2", "above fault_tolerance.heartbeat_timeout_ms"),
        ("--checkpoint.enable false", "resilience.exit_signal_handler saves before it exits"),
        ("--fault_tolerance.heartbeat_timeout_ms 50", "greater than or equal to 100"),
        ("--fault_tolerance.advertise_address 0.0.0.0", "not a wildcard"),
        ("--guards.nan_action warn", "'skip', 'rollback' or 'abort'"),
        ("--guards.nan_action rollback --checkpoint.no-enable --resilience.no-exit_signal_handler", "needs checkpoint"),
        ("--fault_tolerance.heal_timeout_seconds 1000", "monitor.heal_timeout_seconds must be above"),
        ("--resilience.exit_signals KILL", "cannot hold SIGKILL"),
        ("--fault_tolerance.global_batch fixed", "Set fault_tolerance.group_size"),
        ("--training.global_batch_size 8", "Set fault_tolerance.group_size"),
        ("--training.global_batch_size 9 --fault_tolerance.group_size 2", "nearest sizes that work are 8 and 12"),
        ("--training.global_batch_size 3 --fault_tolerance.group_size 2", "smallest size that works is 4"),
    ],
)
def test_bad_settings_get_one_message_and_exit_2(config, flags, message):
    code, error = config(*flags.split())
    assert code == 2
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[training]\nsteps = true", "training.steps is True"),
        (b"[training]\nsteps = 1\nsteps = 2", "line 3"),
        (b"[fault_tolerance]\ntimeout = 10", "needs a number and a unit"),
        (b"steps = 10", "Did you mean training.steps?"),
        (b"\xff\xfe[\x00", "not UTF-8"),
        (b"#" * (2 << 20), "larger than 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_explained(config, tmp_path, text, message):
    (tmp_path / "bad.toml").write_bytes(text)
    assert message in config(file=tmp_path / "bad.toml")[1]


def test_a_timeout_flag_beats_the_file_under_either_name(config, tmp_path):
    (tmp_path / "a.toml").write_bytes(b"\xef\xbb\xbf[fault_tolerance]\r\nprocess_group_timeout_ms = 5000\r\n")
    ft = config("--fault_tolerance.timeout=2s", file=tmp_path / "a.toml")["fault_tolerance"]
    assert ft["process_group_timeout_ms"] == 2000


def load(*flags):
    return load_settings(["--job.config_file", str(DEMO), *flags])


@pytest.mark.parametrize(
    ("flag", "warning"),
    [
        ("--resilience.enable_ft_package=false", "calc_ft_timeouts has no effect"),
        ("--fault_tolerance.quorum_timeout_seconds=20", "may give up before a hung one is ended"),
    ],
)
def test_settings_that_work_against_each_other_get_a_warning(flag, warning):
    warnings = []
    resolve(load(), 1, warnings.append)
    resolve(load(flag), 1, warnings.append)
    assert len(warnings) == 1 and warning in warnings[0]


def test_the_global_batch_is_spread_over_replicas_ranks_and_passes():
    settings = load("--training.global_batch_size=48", "--fault_tolerance.group_size=3")
    assert [accumulation(resolve(settings, ranks, print)) for ranks in (1, 2, 4)] == [8, 4, 2]
    with pytest.raises(BadInput, match="make 2 ranks, and a replica has 3"):
        resolve(load("--parallelism.tensor_parallel_degree=2"), 3, print)


@pytest.mark.parametrize("flag", ["replica_id=1", "group_size=2", "min_replica_size=2"])
def test_only_a_lone_replica_may_do_without_a_lighthouse(flag):
    assert with_lighthouse(load(), None).fault_tolerance.group_size == 1
    with pytest.raises(BadInput, match="TORCHFT_LIGHTHOUSE"):
        with_lighthouse(load(f"--fault_tolerance.{flag}"), None)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("titan_elastic.train --training.steps x", "training.steps"),
        ("titan_elastic.train --fault_tolerance.replica_id 1", "TORCHFT_LIGHTHOUSE"),
        ("titan_elastic.train --training.dataset_path nowhere", "matches no"),
        ("titan_elastic.train --checkpoint.folder gs://bucket", "the only object store that is supported is S3"),
        ("titan_elastic.train --checkpoint.initial_load_path az://box/step-1", "Mount the bucket"),
        ("titan_elastic.cli launch --replicas 2 --fault kill:2@5", "ids run from 0 to 1"),
        ("titan_elastic.cli launch --replicas 2 --fault kill:1@999", "would never fire"),
        ("titan_elastic.cli launch --replicas 2 --fault melt:1@5", "unknown kind"),
        ("titan_elastic.cli launch --replicas 2 --fault_tolerance.enable false", "train apart"),
        ("titan_elastic.cli launch --replicas 2 --fault_tolerance.process_group nccl", "no GPU"),
    ],
)
def test_bad_input_is_refused_before_torch_is_imported_or_anything_is_written(tmp_path, command, message):
    arguments = [*command.split(), "--job.config_file", DEMO, "--job.dump_folder", tmp_path / "run"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *arguments], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 2
    assert message in done.stderr and "Traceback" not in done.stderr
    assert " torch" not in done.stderr.split("error:")[0]
    assert not (tmp_path / "run").exists()
