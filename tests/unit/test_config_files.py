"""Files that people bring: TorchTitan 0.2's, Primus's, and either as an editor saved it."""

import json

import pytest
import tomli

from tests.harness import DEMO, ROOT
from titan_elastic.cli import main
from titan_elastic.config import versions
from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import load_settings

SAMPLES = ROOT.parent / "shared" / "config-samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason=f"the public samples are not in {SAMPLES}")
CLEAN = """
[optimizer]
lr = 0.001
[model]
name = "qwen3"
flavor = "0.6B"
[training]
steps = 10000
[fault_tolerance]
enable = true
process_group = "gloo"
semi_sync_method = "diloco"
[resilience]
check_for_spiky_loss = true
"""
SLOPPY_TOML = """\ufeff[optimizer]\r
lr = "1e-3"\r
[model]\r
name = "Qwen3"\r
flavor = "0.6b"\r
hf_assets_path = ""\r
[training]\r
steps = 1e4\r
[fault_tolerance]\r
enable = "True"\r
process_group = "GLOO"\r
semi_sync_method = " DiLoCo"\r
[resilience]\r
check_for_spiky_loss = true"""
SLOPPY_YAML = """\ufeff---\r
optimizer: {lr: 1e-3}\r
model:\r
  <<: {name: QWEN3, flavor: 8B}\r
  flavor: 0.6B\r
  hf_assets_path: null\r
training:\r
  steps: "10_000"\r
ema:\r
fault_tolerance:\r
  enable: &on yes\r
  semi_sync_method: DiLoCo\r
check_for_spiky_loss: *on\r
exit_interval: ~\r
"""
MANY_KEYS = "".join(f"k{n}.b = 1\n" for n in range(40_000))
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 30)}]\n" for n in range(1, 10))


@pytest.fixture
def config(capsys, tmp_path):
    def run(file, text=None, *flags):
        if text is not None:
            (file := tmp_path / file).write_bytes(text.encode())
        code = main(["config", "--job.config_file", str(file), *flags])
        out, run.said = capsys.readouterr()
        assert code in (0, 2)
        return json.loads(out) if code == 0 else None

    return run


@pytest.mark.parametrize(
    ("name", "text"), [("my café.TOML", SLOPPY_TOML), ("my café.Yml", SLOPPY_YAML)], ids=["toml", "yaml"]
)
def test_a_file_as_people_save_it_gives_what_the_clean_one_does(config, name, text):
    assert config(name, text) == config("clean.toml", CLEAN) is not None


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "[training]\nsteps = 1\nsteps = 2", "a.toml, line 3: not valid TOML (this key is already set)"),
        ("a.toml", '[training]\n\nsteps = "1,000"', "a.toml, line 3: training.steps is '1,000'"),
        ("a.toml", "[training]\nsteps = 1.5", "line 2: training.steps is 1.5"),
        ("a.toml", "[training]\nstep = 1", "a.toml, line 2. Did you mean training.steps?"),
        ("a.toml", "[training]\nseed = 1\n[debug]\nseed = 2", "line 2 are the same setting"),
        (
            "a.toml",
            '[model]\nname = "llama4"',
            "line 2: model.name = 'llama4' is no text model of TorchTitan 0.4. It has",
        ),
        ("a.toml", '[model]\nconverters = ["quantize.linear.float8"]', "line 2: model.converters = ['quantize"),
        ("a.toml", '[activation_checkpoint]\nmode = "memory_budget"', 'Use "selective" or "full"'),
        ("a.toml", "a = " + "[" * 100_000, "not valid TOML"),
        ("a.toml", "a" + ".a" * 400_000 + " = 1", "a.toml"),
        ("a.yaml", "training:\n  steps: 1\n  steps: 2", "a.yaml, line 3: steps is already set, in line 2"),
        ("a.yaml", "exit_interval: 1\nresilience:\n  exit_interval: 2", "line 3: resilience.exit_interval and"),
        ("a.yaml", "training:\n  steps: 010", "line 2: 010 is octal"),
        ("a.yaml", "training:\n  steps: null", "line 2: training.steps is None"),
        ("a.yaml", "training:\n\tsteps: 1", "line 2: not valid YAML"),
        ("a.yaml", "job: {}\n---\njob: {}", "line 2: not valid YAML (expected a single document"),
        ("a.yaml", "job:\n  description: !!python/name:os.system", "line 2: the tag"),
        ("a.yaml", "- job", "line 1: a config file is a mapping"),
        ("a.yaml", "job: &job {job: *job}", "nested or aliased too much"),
        ("a.yaml", "job: " + "[" * 500_000, "nest"),
        ("a.yaml", "- " * 400_000, "nest"),
        ("a.yaml", LAUGHS, "nested or aliased too much"),
        ("a.toml", f"\n[{'a' * 400_000}]\n{MANY_KEYS}", "line 2: the name aaaa"),
        ("a.toml", "[" + '"#".' * 900 + f"a]\n{MANY_KEYS}", "line 1: nested too deeply"),
        ("a.toml", "[ema]\ndecays = [0x" + "f" * 9000 + "]", "line 2: ema.decays holds an integer of more than 64"),
        ("a.yaml", f"? primus_{'a' * 400_000}\n: {{a: 1, b: 2}}", "line 1: the name primus_aaaa"),
        ("a.yaml", f"a: &a {'x' * 500_000}\nema: {{decays: [{'*a,' * 15_000}]}}", "aliased too much"),
        ("a.yaml", "".join(f"%TAG !t{n}! x\n" for n in range(60_000)) + "---\n", "line 1: %TAG is not supported"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_or_unbounded_gets_its_file_line_and_cause(config, name, text, message):
    assert config(name, text) is None
    assert message in config.said and config.said.count("\n") == 1


@pytest.mark.parametrize("run", [" ", " \t", "a ", ". ", "[", "1"])
def test_a_line_of_a_million_characters_is_read(config, run):
    """A pattern that went over the line once for each character would take hours."""
    line = (run * 1_000_000)[:1_000_000]
    assert config("a.toml", f"[job]\ndescription = '''\n{line}\n'''")["job"]["description"] == line + "\n"


def test_flags_without_number_are_refused(config, capsys):
    with pytest.raises(SystemExit, match="2"):
        config(DEMO, None, *["--checkpoint.enable"] * 100_000)
    assert "more than 2000 flags" in capsys.readouterr().err


def test_a_key_with_no_counterpart_is_never_passed_over_in_silence(config):
    flags = ["--training.dataloader.num-workers", "4", "--training.dataloader.no-pin-memory"]
    assert config(DEMO, None, *flags)["training"]["dataloader"] == {"num_workers": 4, "pin_memory": False}
    assert config.said.count("warning") == 1 and "num_workers = 4 has no effect" in config.said
    assert config(DEMO, None, "--optimizer.early_step_in_backward") is None


def test_lists_of_lists_and_the_schedulers_variables_are_read(config, monkeypatch):
    monkeypatch.setenv("TITAN_ELASTIC_REPLICA_ID", "2")
    monkeypatch.setenv("TITAN_ELASTIC_GROUP_SIZE", "3")
    for words in (['[["a", "b"], ["c"]]'], ["[['a','b'],['c']]"]):
        found = config("a.toml", CLEAN, "--parallelism.module_fqns_per_model_part", *words)
        assert found["parallelism"]["module_fqns_per_model_part"] == [["a", "b"], ["c"]]
    assert (found["fault_tolerance"]["replica_id"], found["fault_tolerance"]["group_size"]) == (2, 3)
    assert config("a.toml", "[fault_tolerance]\ngroup_size = 4") is None


def leaves(document, prefix=""):
    for key, value in document.items():
        yield from leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


@needs_samples
def test_torchtitans_own_files_load_and_keep_their_names_and_values(config):
    files = sorted(SAMPLES.glob("torchtitan-0.2.2/*.toml"))
    assert len(files) == 6
    for file in files:
        if file.name.startswith("llama4"):
            assert config(file) is None and "deepseek_v3" in config.said
        else:
            assert dict(leaves(tomli.loads(file.read_text()))).items() <= dict(leaves(config(file))).items()
            assert config.said == ""


@needs_samples
def test_the_primus_sample_loads_and_its_own_parts_are_named(config):
    found = config(SAMPLES / "primus" / "pre_trainer.yaml")
    assert (found["optimizer"]["eps"], found["activation_checkpoint"]["mode"]) == (1e-8, "none")
    assert "no effect: training.mock_data, experimental.custom_args_module, primus_turbo" in config.said
    assert "module_base.yaml, which does not exist, and so is left out" in config.said


OLD_RELEASE = """
[job]
use_for_integration_test = true
[model]
norm_type = "rmsnorm"
[training]
batch_size = 3
warmup_steps = 7
tensor_parallel_degree = 2
[lr_scheduler]
lr_min = 0.5
[parallelism]
enable_compiled_autograd = false
pipeline_parallel_split_points = []
[checkpoint]
interval_type = "steps"
last_save_model_weights_only = true
[float8]
enable_float8_linear = false
enable_fsdp_float8_all_gather = true
filter_fqns = "output"
[mx]
recipe_name = "mxfp8"
[validation]
enabled = false
"""


def test_an_older_releases_keys_take_effect_or_are_accepted_while_they_are_off(config):
    found = dict(leaves(config("a.toml", OLD_RELEASE)))
    assert config.said == ""
    assert found.items() >= {
        ("training.local_batch_size", 3),
        ("lr_scheduler.warmup_steps", 7),
        ("lr_scheduler.min_lr_factor", 0.5),
        ("parallelism.tensor_parallel_degree", 2),
        ("checkpoint.last_save_model_only", True),
    }
    assert config("a.toml", OLD_RELEASE, "--training.batch_size", "5")["training"]["local_batch_size"] == 5
    for switch in ("--float8.enable_float8_linear", "--model.converters=float8"):
        assert config("a.toml", OLD_RELEASE, switch) is None and "dropped float8" in config.said


def test_all_problems_are_listed_at_once(config):
    text = """[training]
        stpes = 1
        seq_len = "long"
        max_norm = -1
        [optimizer]
        early_step_in_backward = true
        [fault_tolerance]
        timeout = 10
        advertise_address = "::"
        [resilience]
        exit_interval = 5
        [validation]
        steps = 0
        [model]
        name = "llama4"
        flavor = "17bx16e"
    """
    assert config("a.toml", text, "--wandb.project", "x") is None
    first, *problems = config.said.splitlines()
    expected = [
        "line 2. Did you mean training.steps?",
        "line 3: training.seq_len is 'long'",
        "line 4: training.max_norm is -1",
        "line 6: optimizer.early_step_in_backward = True is not supported",
        "line 8: fault_tolerance.timeout = 10 needs a number and a unit",
        "not a wildcard",
        "resilience.exit_interval saves before it exits",
        "line 13: validation.steps must be positive",
        "line 15: model.name = 'llama4'",
        "Unknown setting wandb.project in the command line",
    ]
    assert first == "error: The settings have 10 problems:" and len(problems) == 10
    assert [sum(part in problem for problem in problems) for part in expected] == [1] * 10


def test_a_malformed_flag_hides_no_other_problem_and_causes_none(config):
    flags = ("--training.steps", "--optimizer.lr", "1", "2", "--checkpoint.enable", "yes", "no")
    assert config("a.yaml", "exit_interval: 5\ntraining: {seq_len: long}", *flags) is None
    parts = ("4 problems", "steps needs a value", "lr takes one value", "enable takes one value", "seq_len is 'long'")
    assert all(part in config.said for part in parts)


def test_a_malformed_name_of_the_file_is_told_alone(config):
    assert config("a.yaml", "training: {seq_len: long}", "b.yaml") is None
    assert "--job.config_file takes one value" in config.said and config.said.count("\n") == 1


def test_a_missing_base_hides_only_the_problems_that_it_might_have_mended(config):
    text = "extends: [gone.yaml]\nexit_interval: 5\nmodel: {flavor: 0.6B}\ntraining: {stpes: 1, seq_len: long}"
    assert config("a.yaml", text) is None
    parts = ("3 problems", "gone.yaml, which does not exist", "Did you mean training.steps?", "seq_len is 'long'")
    assert all(part in config.said for part in parts)


def test_all_contradictions_are_listed_at_once(config):
    text = "exit_interval: 5\nfault_tolerance: {semi_sync_method: diloco}\ntraining: {global_batch_size: 3}"
    assert config("a.yaml", text) is None
    parts = ("3 problems", "saves before it exits", "needs fault_tolerance.enable", "smallest size that works is 8")
    assert all(part in config.said for part in parts)


@pytest.mark.parametrize(
    "text",
    [
        "exit_interval: 5\ncheckpoint: {enabel: true}",
        "exit_interval: 5\ncheckpoint: {enable: sure}",
        "model: {nmae: qwen3, flavor: 0.6B}",
        "model: {name: qwen3, flavor: 9000B, head_dim: 64}",
        "training: {dataset: mine, dataset_pth: here}",
    ],
)
def test_a_problem_that_follows_from_another_is_not_listed(config, text):
    assert config("a.yaml", text) is None and config.said.count("\n") == 1


def test_the_list_of_problems_has_an_end(config):
    assert config("a.toml", MANY_KEYS) is None
    assert "more than 50 problems" in config.said and config.said.count("\n") == 51


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("trainig.seq_length", "training.seq_len"),
        ("exit_intervall", "resilience.exit_interval"),
        ("optimizer.warmup_steps", "lr_scheduler.warmup_steps"),
        ("work_group", None),
        ("save_interval", None),
        ("wandb.host", None),
        ("training.enable", None),
        ("optimizer.momentum", None),
    ],
)
def test_a_suggestion_is_made_only_when_it_is_near(config, name, meant):
    assert config("a.toml", f"{name} = 1") is None
    assert config.said.endswith(f"line 1. Did you mean {meant}?\n" if meant else "line 1\n")


def test_a_flavor_that_is_near_to_none_gets_the_list_alone(config):
    assert config("a.yaml", "model: {flavor: huge}") is None and "is unknown. llama3 has debugmodel" in config.said


def test_the_doctor_gives_a_fix_for_each_problem(capsys, monkeypatch, tmp_path):
    assert main(["doctor", "--job.config_file", str(DEMO), "--job.dump_folder", str(tmp_path)]) == 0
    assert "PROBLEM" not in capsys.readouterr().out
    (tmp_path / "file").touch()
    real = versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: {"torch": "2.13.0+cpu"}.get(name) or real(name))
    monkeypatch.setenv("TORCHFT_LIGHTHOUSE", "http://127.0.0.1:1")
    assert (
        main(["doctor", "--job.config_file", str(DEMO), "--checkpoint.folder", str(tmp_path / "file" / "below")]) == 1
    )
    problems = " ".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("PROBLEM"))
    assert all(
        part in problems for part in ('pip install "torch==2.15.0"', "titan-elastic lighthouse", "checkpoint.folder")
    )
    assert main(["launch", "--replicas=2", "--job.config_file", str(DEMO)]) == 2
    assert "torch 2.13.0+cpu is not supported" in capsys.readouterr().err


def test_the_supported_versions_are_the_declared_ones():
    declared = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"{name}=={version}" for name, version in versions.EXACTLY.items()} <= set(declared)
    assert all(
        any(d.startswith(name) and d.endswith(f"<{top}") for d in declared) for name, top in versions.BELOW.items()
    )


def test_null_means_none_and_a_thousands_separator_is_not_guessed(config):
    found = config("a.yaml", "model: {converters: null}\nexit_signals:\nactivation_checkpoint: {mode: null}")
    assert (found["resilience"]["exit_signals"], found["activation_checkpoint"]["mode"]) == ([], "none")
    assert config("a.yaml", "training: {steps: 10.000}") is None and "training.steps is '10.000'" in config.said


@pytest.mark.parametrize("words", [["a,b", "c"], ['[["a",', '"b"],', '["c"]]']])
def test_a_flag_gives_a_list_of_lists(config, words):
    found = config("a.toml", "", "--fault_tolerance.module_fqns_per_model_fragment", *words)
    assert found["fault_tolerance"]["module_fqns_per_model_fragment"] == [["a", "b"], ["c"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", '[[training.dataset_mix]]\npath = "a"\nweight = 3\n[[training.dataset_mix]]\npath = "b"\n'),
        ("a.yaml", "training:\n  dataset_mix:\n    - {path: a, weight: 3e0}\n    - path: b\n"),
    ],
)
def test_a_mix_is_a_list_of_tables(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    sources = load_settings(["--job.config_file", str(tmp_path / name)]).training.file_sources
    assert [(each.path, each.weight, each.field) for each in sources] == [("a", 3, "text"), ("b", 1, "text")]


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ('["a"]', "line 2: entry 1 of training.dataset_mix is 'a', and should be a table"),
        ('{path = "a"}', "line 2: training.dataset_mix is a list"),
        ("{a = 3, b = 1}", "line 2: training.dataset_mix is a list"),
        ('[{path = "a"}, {weight = 2}]', "entry 2 of training.dataset_mix has no path"),
        ('[{path = "a", wieght = 2}]', "has the unknown key wieght"),
        ('[{path = "a", weight = -1}]', "weight in entry 1 of training.dataset_mix is -1"),
        ('[{path = "a", weight = 0}]', "needs a source with a weight above 0"),
        ('[{path = "a"}, {path = "./a/", field = "text"}]', "names a twice"),
    ],
)
def test_a_bad_mix_is_named_with_its_entry(tmp_path, mix, message):
    (path := tmp_path / "a.toml").write_text(f"[training]\ndataset_mix = {mix}\n")
    with pytest.raises(BadInput, match=message):
        load_settings(["--job.config_file", str(path)])
