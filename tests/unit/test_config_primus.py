"""Primus's experiment files, and YAML files that extend others."""

import json
import shutil

import pytest

from tests.unit.test_config_files import SAMPLES, leaves, needs_samples
from titan_elastic.cli import main

DEFAULTS = "primus/configs/modules/torchtitan/defaults.yaml"
MODEL = "primus/configs/models/torchtitan/small.yaml"
EXPERIMENT = "examples/mine/run.yaml"
CHECKOUT = {
    "primus/configs/modules/base.yaml": "sink_level: null\ntraining: {steps: 1, seq_len: 16, gc_freq: 7}",
    DEFAULTS: """
        extends: [../base.yaml]
        training: {steps: 2, seq_len: 32, local_batch_size: 2, mock_data: true}
        job: {description: of the defaults}
        debug: {seed: null}
        checkpoint: {enable: false}
        compile: {components: [model, loss]}
    """,
    MODEL: "job: {description: of the model}\nmodel: {name: qwen3, flavor: 0.6B, converters: [primus_turbo]}",
}


def experiment(overrides="", module="framework: torchtitan, config: defaults.yaml, model: small.yaml", more=""):
    return f"work_group: ${{TEAM:ours}}\nmodules:\n  pre_trainer: {{{module}, overrides: {{{overrides}}}}}\n{more}"


@pytest.fixture
def config(capsys, tmp_path, monkeypatch):
    """Writes a checkout with those files in it, and gives the settings of the first by their dotted names."""
    for name in ("TEAM", "STEPS", "DATA"):
        monkeypatch.delenv(name, raising=False)

    def run(files, *flags):
        for name, text in (CHECKOUT | files).items():
            if text is not None:
                (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "checkout" / name).write_text(text)
        code = main(["config", "--job.config_file", str(tmp_path / "checkout" / next(iter(files))), *flags])
        out, run.said = capsys.readouterr()
        assert code in (0, 2)
        return dict(leaves(json.loads(out))) if code == 0 else None

    return run


def test_the_overrides_beat_the_model_file_which_beats_the_defaults_which_beat_their_base(config):
    overrides = "training: {steps: 3, local_batch_size: 3}, compile: {components: [loss]}, model: {n_layers: 4}"
    found = config({EXPERIMENT: experiment(overrides)}, "--training.local_batch_size", "4")
    assert [found[f"training.{key}"] for key in ("gc_freq", "seq_len", "steps", "local_batch_size")] == [7, 32, 3, 4]
    assert (found["job.description"], found["compile.components"]) == ("of the model", ["loss"])
    assert (found["model.flavor"], found["model.n_layers"]) == ("0.6B", 4)


def test_sections_beside_the_modules_beat_the_overrides(config):
    more = "checkpoint: {enable: true}\nfault_tolerance: {enable: true}\nexit_signal_handler: true"
    found = config({EXPERIMENT: experiment("checkpoint: {enable: false}", more=more)})
    assert found["checkpoint.enable"] and found["fault_tolerance.enable"] and found["resilience.exit_signal_handler"]


def test_an_override_under_a_former_name_beats_the_default(config):
    found = config({EXPERIMENT: experiment("training: {seed: 5, batch_size: 6}")})
    assert (found["debug.seed"], found["training.local_batch_size"]) == (5, 6)


def test_a_trimmed_copy_of_primuss_defaults_loads_without_its_neighbours(config):
    assert (
        config({"a.yaml": "extends: [../module_base.yaml, quantize.yaml]\ntraining: {steps: 3}"})["training.steps"] == 3
    )
    assert config.said.count("is left out") == 2


def test_another_missing_base_is_left_out_only_by_a_file_that_names_its_model(config):
    text = "extends: [gone/llama3.1_8B-BF16-pretrain.yaml]\ntraining: {mock_data: false}\n"
    assert config({"a.yaml": text}) is None and "pretrain.yaml, which does not exist" in config.said
    assert config({"a.yaml": text + "model: {name: llama3}"}) is None
    assert config({"a.yaml": "extends: [bsae.yaml]\nmodel: {name: llama3, flavor: 8B}"}) is None
    assert config({"a.yaml": text + "model: {name: qwen3, flavor: 0.6B}"})["model.flavor"] == "0.6B"
    assert "is left out" in config.said


def test_primuss_own_parts_get_one_warning_and_no_suggestion(config):
    files = {
        EXPERIMENT: experiment("primus_turbo: {a: 1, b: 2}", more="env: {A: 1}\ntarget_gpu: nvidia"),
        DEFAULTS: CHECKOUT[DEFAULTS] + "    profiling: {of_a_later_release: false}",
    }
    assert config(files) and config.said.count("\n") == 1 and "Did you mean" not in config.said
    named = set(config.said.split("no effect: ")[1].split(". ")[0].split(", "))
    assert named == {
        *("work_group", "env", "target_gpu", "sink_level", "training.mock_data", "profiling.of_a_later_release"),
        *("primus_turbo", "the converter primus_turbo"),
    }
    assert "The data is not mocked" in config.said
    assert config(files, "--training.mock_data", "False") and "not mocked" not in config.said


def test_variables_are_filled_in(config, monkeypatch):
    overrides = 'training: {steps: "${STEPS:9}", dataset_mix: [{path: "${DATA:s3://a}/b${TEAM:}"}]}'
    found = config({EXPERIMENT: experiment(overrides)})
    assert (found["training.steps"], found["training.dataset_mix"][0]["path"]) == (9, "s3://a/b")
    monkeypatch.setenv("STEPS", "11")
    monkeypatch.setenv("DATA", "${STEPS}")
    found = config({EXPERIMENT: experiment(overrides)})
    assert (found["training.steps"], found["training.dataset_mix"][0]["path"]) == (11, "${STEPS}/b")


def test_a_file_that_is_not_read_as_primus_does_keeps_its_dollars(config):
    assert config({"a.yaml": "job: {description: '${DATA}'}"})["job.description"] == "${DATA}"


def test_a_million_characters_of_unclosed_variables_are_read(config):
    text = "${a:" * 250_000
    assert config({"a.yaml": f"extends: []\njob: {{description: '{text}'}}"})["job.description"] == text


def test_an_experiment_elsewhere_may_extend_one_in_the_checkout_or_link_to_it(config, tmp_path):
    inside = {EXPERIMENT: experiment("training: {steps: 3, seq_len: 64}")}
    mine = f"extends: [checkout/{EXPERIMENT}]\nmodules: {{pre_trainer: {{overrides: {{training: {{steps: 4}}}}}}}}"
    found = config({"../mine.yaml": mine} | inside)
    assert (found["training.steps"], found["training.seq_len"], found["model.name"]) == (4, 64, "qwen3")
    (tmp_path / "link.yaml").symlink_to(tmp_path / "checkout" / EXPERIMENT)
    assert config({"../link.yaml": None})["training.steps"] == 3


def test_a_later_base_beats_an_earlier_one_and_two_may_share_theirs(config):
    files = {
        "a.yaml": "extends: [b.yaml, sub/c.yaml]",
        "b.yaml": "extends: d.yaml\ntraining: {steps: 2, seq_len: 2}",
        "sub/c.yaml": "includes: [../d.yaml]\ntraining: {steps: 3}",
        "d.yaml": "training: {steps: 4, gc_freq: 4}",
    }
    found = config(files)
    assert [found[f"training.{key}"] for key in ("steps", "seq_len", "gc_freq")] == [3, 2, 4] and config.said == ""


def test_the_names_of_the_files_need_no_suffix_and_an_exported_experiment_needs_none(config):
    assert config({EXPERIMENT: experiment(module="framework: torchtitan, config: defaults, model: small")})
    exported = "modules: {pre_trainer: {name: pre_trainer, framework: torchtitan, model: {name: qwen3}, trainable: no}}"
    assert config({"../exported.yaml": exported})["model.name"] == "qwen3"


def test_the_ranks_that_would_split_each_expert_hold_whole_ones(config):
    layout = "parallelism: {tensor_parallel_degree: 4, expert_tensor_parallel_degree: 4, expert_parallel_degree: 2}"
    assert config({EXPERIMENT: experiment(layout)})["parallelism.expert_parallel_degree"] == 8
    assert "became parallelism.expert_parallel_degree = 8" in config.said
    assert config({EXPERIMENT: experiment(layout)}, "--parallelism.tensor_parallel_degree=1") is None


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "extends: [a.yaml]"}, "a.yaml, line 1: these files extend each other in a circle"),
        ({"a.yaml": "extends: [s/b.yaml]", "s/b.yaml": "\nextends: [../a.yaml]"}, "b.yaml, line 2: these files extend"),
        ({"a.yaml": "extends: [gone.yaml]"}, "gone.yaml, which does not exist"),
        ({"a.yaml": 'extends: ["a\\0"]'}, "which does not exist"),
        ({"a.yaml": "extends: [primus]"}, "Is a directory"),
        ({"a.yaml": "extends: [[b.yaml]]"}, "line 1: extends is [['b.yaml']], and should be a list of files"),
        ({"a.yaml": "extends: [b.yaml]", "b.yaml": "\nsteps: ["}, "b.yaml, line 3: not valid YAML"),
        ({f"{n}.yaml": f"extends: [{n + 1}.yaml, {n + 1}.yaml]" for n in range(40)}, "at most 64 files"),
        ({EXPERIMENT: experiment('training: {steps: "${STEPS}"}')}, "line 3: the environment variable STEPS is not"),
        ({EXPERIMENT: experiment(), MODEL: None}, "models/torchtitan/small.yaml, which does not exist"),
        ({EXPERIMENT: experiment().replace("small", "smal")}, "does not exist. Did you mean small.yaml?"),
        ({EXPERIMENT: experiment(), DEFAULTS: "extends: [gone.yaml]\nsink_level:"}, "gone.yaml, which does not exist"),
        ({EXPERIMENT: experiment(), MODEL: ""}, "small.yaml, which is empty"),
        ({"../away.yaml": experiment()}, "no folder above it holds primus/configs"),
        ({EXPERIMENT: experiment().replace("torchtitan", "megatron")}, "line 3: this experiment is for 'megatron'"),
        ({EXPERIMENT: experiment().replace("pre_", "post_")}, "with no modules.pre_trainer"),
        ({EXPERIMENT: experiment(module="framework: torchtitan, config: defaults")}, "no modules.pre_trainer.model"),
        ({EXPERIMENT: experiment().replace("small.yaml", "[a]")}, "should be the name of a file"),
        ({EXPERIMENT: experiment("a: 1").replace("overrides", "training")}, "Settings go under"),
        ({EXPERIMENT: experiment().replace("{}", "[a]")}, "overrides should be a mapping"),
        ({EXPERIMENT: experiment("training: {stpes: 1}")}, "run.yaml, line 3. Did you mean training.steps?"),
        ({EXPERIMENT: experiment("training: 5")}, "training is a section"),
        ({EXPERIMENT: experiment(more="fault_tolerence: {enable: true}")}, "Did you mean fault_tolerance.enable?"),
        ({EXPERIMENT: experiment(), MODEL: "\nmodel: {name: llama4, flavor: 17bx16e}"}, "small.yaml, line 2: model.na"),
        ({EXPERIMENT: experiment("model: {converters: [primus_turbo, float8]}")}, "= ['float8'] is not supported"),
        ({EXPERIMENT: experiment("model: {moe_args: {top_k: 2}}")}, "moe_args.top_k changes the model in a way"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_for_its_true_reason(config, files, message):
    assert config(files) is None
    assert message in config.said and config.said.count("\n") == 1


def test_a_missing_model_file_is_listed_with_the_problems_of_the_overrides(config):
    assert config({EXPERIMENT: experiment("training: {stpes: 1}, model: {head_dim: 64}"), MODEL: None}) is None
    assert all(part in config.said for part in ("2 problems", "small.yaml, which does not exist", "training.stpes"))


@needs_samples
@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("MI300X/llama3.1_8B-BF16", [], ("llama3", "8B", 4, 8192, 0.0008, 10)),
        ("MI300X/llama3.1_8B-FP8", ["--model.converters", "[]"], ("llama3", "8B", 5, 8192, 0.0008, 10)),
        ("MI355X/qwen3_8B", [], ("qwen3", "8B", 4, 4096, 0.0008, 10)),
        ("MI325X/deepseek_v3_16b-BF16", [], ("deepseek_v3", "16B", 8, 4096, 0.00022, 200)),
    ],
)
def test_primuss_own_experiments_load(config, tmp_path, name, flags, expected):
    shutil.copytree(SAMPLES / "primus" / "checkout", tmp_path / "theirs")
    file = {f"../theirs/examples/torchtitan/configs/{name}-pretrain.yaml": None}
    found = config(file, *flags)
    keys = "model.name model.flavor training.local_batch_size training.seq_len optimizer.lr lr_scheduler.warmup_steps"
    assert tuple(found[key] for key in keys.split()) == expected
    assert config.said.count("\n") == 1 and "Did you mean" not in config.said
    if flags:
        assert config(file) is None and "dropped float8 (FP8)" in config.said
