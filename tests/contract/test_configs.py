"""Settings reach TorchTitan's own config."""

import importlib
import json
import operator
import pkgutil
import re

import pytest
import torch

from tests import tiny_model
from tests.harness import DEMO, ROOT, flags
from tests.unit.test_config_files import SAMPLES, needs_samples
from titan_elastic.config.errors import BadInput
from titan_elastic.config.models import FLAVORS, shape_keys
from titan_elastic.config.resolve import resolve
from titan_elastic.config.schema import Settings
from titan_elastic.launch.settings import read_settings
from titan_elastic.titan.checkpoints import weight_fit
from titan_elastic.titan.checkpoints.hf_assets import blueprint_of
from titan_elastic.titan.models.hf_config import describe
from titan_elastic.titan.recipe import assemble, build_config

RECIPE = ["--module", "torchtitan_recipes.tests.models.llama3", "--config", "llama3_debugmodel"]


def built(given=None, file=DEMO, ranks=1, build=assemble, start=None):
    argv = [*(start or ["--job.config_file", str(file)]), "--fault_tolerance.group_size=2", *flags(given or {})]
    return build(resolve(read_settings(argv), ranks, print))


def kinds(config):
    from torchtitan.config import Configurable

    return {
        type(each).__qualname__.removesuffix(".Config")
        for _, each, _, _ in config.model.traverse(Configurable.Config, recurse=True)
    }


def test_the_list_of_models_is_torchtitans_and_each_family_builds():
    import torchtitan.models

    families = {module.name for module in pkgutil.iter_modules(torchtitan.models.__path__)}
    assert families - {"base", "common", "flux"} == set(FLAVORS)
    for name, flavors in FLAVORS.items():
        assert set(importlib.import_module(f"torchtitan.models.{name}.flavors").MODEL_FLAVORS) == set(flavors)
        assert built({"model.name": name}).model.layers


@pytest.mark.parametrize(
    ("key", "value", "path", "expected"),
    [
        ("job.save_config_file", "c.json", "debug.save_config_file", "c.json"),
        ("profiling.profile_freq", 7, "profiler.profile_freq", 7),
        ("profiling.save_traces_folder", "t", "profiler.save_traces_folder", "t/replica-0"),
        ("metrics.enable_wandb", True, "metrics.enable_wandb", True),
        ("model.tokenizer_path", "there", "hf_assets_path", "there"),
        ("model.vocab_size", 4000, "model.lm_head.out_features", 4000),
        ("model.vocab_size", 4000, "loss.loss_fn.global_vocab_size", 4000),
        ("lr_scheduler.total_steps", 70, "optim.lr_scheduler.total_steps", 70),
        ("training.max_norm", 3, "optim.max_norm", 3),
        ("training.gc_debug", True, "garbage_collector.debug", True),
        ("training.enable_cpu_offload", True, "training.enable_cpu_offload", True),
        ("training.global_batch_size", 16, "training.num_tokens_per_train_step", 8 * 128),
        ("parallelism.pipeline_parallel_layers_per_stage", 2, "parallelism.pipeline_parallel_layers_per_stage", 2),
        (
            "parallelism.pipeline_parallel_schedule",
            "zbvzerobubble",
            "parallelism.pipeline_parallel_schedule",
            "ZBVZeroBubble",
        ),
        (
            "parallelism.module_fqns_per_model_part",
            [["output"]],
            "parallelism.pipeline_parallel_module_fqns_per_model_part",
            [["lm_head"]],
        ),
        ("activation_checkpoint.mode", "full", "activation_remat.save_regions", []),
        ("activation_checkpoint.mode", "selective", "activation_remat.save_regions", ["*"]),
        ("compile.enable", False, "model.local_compile_regions", []),
        ("compile.components", ["loss"], "model.local_compile_regions", ["loss"]),
        ("comm.trace_buf_size", 5, "comm.trace_buf_size", 5),
        ("debug.deterministic_warn_only", True, "debug.deterministic_warn_only", True),
    ],
)
def test_a_value_reaches_the_trainers_config(key, value, path, expected):
    assert operator.attrgetter(path)(built({key: value})) == expected


def test_the_optimizer_the_validator_and_the_models_parts_follow_the_settings():
    (optimizer,) = built({"optimizer.implementation": "foreach", "optimizer.beta2": 0.5}).optim.optimizer.optimizers
    assert (optimizer.fused, optimizer.foreach, optimizer.betas) == (False, True, (0.9, 0.5))
    validator = built({"validation.enable": True, "validation.seq_len": 32, "validation.local_batch_size": 3}).validator
    unpinned = validator.dataloader.dataset.find.__wrapped__.args[0]  # Finding it would ask the Hub for its commit.
    assert (validator.length, validator.tokens, unpinned.dataset.source.split) == (32, 96, "validation")
    assert "FlexInnerAttention" in kinds(built({"model.name": "llama3_ft", "model.flavor": "debugmodel_flex_attn"}))
    balanced = built({"model.name": "deepseek_v3", "debug.moe_force_load_balance": True})
    assert "RoundRobinTokenChoiceTopKRouter" in kinds(balanced)
    for method, attention in (
        ("allgather", "AllGatherKVFlexInnerAttention"),
        ("alltoall", "UlyssesVarlenInnerAttention"),
    ):
        context = {"parallelism.context_parallel_degree": 2, "parallelism.context_parallel_rotate_method": method}
        assert attention in kinds(built(context, ranks=2))
        with pytest.raises(BadInput, match="needs a GPU"):
            built(context, ranks=2, build=build_config)


@pytest.mark.parametrize("file", sorted((ROOT / "configs").iterdir()), ids=lambda file: file.name)
def test_every_shipped_config_builds(file):
    config = built(file=file, ranks=8 if "8b" in file.name else 1)
    assert config.model.dim == (4096 if "8b" in file.name else 256)
    assert ("SemiSync" in type(config).__qualname__) == ("diloco" in file.name)


@needs_samples
def test_torchtitans_own_files_build_for_64_gpus():
    configs = {
        file.stem: built(file=file, ranks=64) for file in SAMPLES.glob("torch*/*.toml") if "llama4" not in file.name
    }
    large, sparse = configs["llama3-llama3_8b"], configs["deepseek_v3-deepseek_v3_16b"]
    assert (large.model.dim, large.training.num_tokens_per_train_step, large.profiler.profile_freq) == (
        4096,
        64 * 8192,
        100,
    )
    assert (sparse.parallelism.expert_parallel_degree, sparse.model.local_compile_regions) == (8, ["loss"])
    assert configs["llama3-debug_model"].activation_remat.every == 2


@needs_samples
def test_primus_experiments_build_for_8_gpus():
    folder = SAMPLES / "primus" / "checkout" / "examples" / "torchtitan" / "configs"
    for name, layers, dim, tokens in (
        ("MI300X/llama3.1_8B-BF16-pretrain.yaml", 32, 4096, 4 * 8192),
        ("MI355X/qwen3_8B-pretrain.yaml", 36, 4096, 4 * 4096),
        ("MI325X/deepseek_v3_16b-BF16-pretrain.yaml", 27, 2048, 8 * 4096),
    ):
        config = built(file=folder / name, ranks=8)
        assert (len(config.model.layers), config.model.dim) == (layers, dim)
        assert config.training.num_tokens_per_train_step == 8 * tokens
        assert len(built({"model.n_layers": 4}, file=folder / name, ranks=8).model.layers) == 4


def reshaped(name, flavor="debugmodel", **changes):
    return built({"model.name": name, "model.flavor": flavor} | {f"model.{k}": v for k, v in changes.items()}).model


def parameter_shapes(config):
    with torch.device("meta"):
        return {name: tuple(each.shape) for name, each in config.build().named_parameters()}


def test_a_flavor_with_the_sizes_of_another_is_that_other():
    def described(*flavor, **changes):
        return re.sub(r" at 0x\w+", "", str(reshaped(*flavor, **changes).to_dict()))

    sizes = {"n_layers": 36, "dim": 2560, "n_heads": 32, "hidden_dim": 9728}
    assert described("qwen3", "0.6B", **sizes) == described("qwen3", "4B")
    assert described("llama3", n_heads=8) == described("llama3", "debugmodel_mxfp8") != described("llama3")
    assert len(reshaped("qwen3", "0.6B").layers) == 28


@pytest.mark.parametrize(
    ("name", "flavor"),
    [("llama3", "8B"), ("qwen3", "32B"), ("qwen3", "30B-A3B"), ("deepseek_v3", "671B"), ("gpt_oss", "20b")],
)
def test_each_key_of_the_shape_changes_the_parameters(name, flavor):
    small = {"n_layers": 2}
    before = parameter_shapes(reshaped(name, flavor, **small))
    assert {key.split(".")[1] for key in before if key.startswith("layers.")} == {"0", "1"}
    values = {"n_dense_layers": 1, "dim": 192, "n_heads": 16, "n_kv_heads": 2, "head_dim": 32, "hidden_dim": 96}
    for key in set(shape_keys(name, flavor)) - set(small):
        assert parameter_shapes(reshaped(name, flavor, **small, **{key: values[key]})) != before, key
    narrow = parameter_shapes(reshaped(name, flavor, **small, dim=192))
    assert all(narrow[key][-1] == 192 for key in ("tok_embeddings.weight", "norm.weight", "lm_head.weight"))


def test_llamas_other_widths_and_first_weights_follow_its_dim():
    model = reshaped("llama3", "8B", dim=1024, n_layers=1)
    assert (model.layers[0].attention.rope.dim, model.layers[0].feed_forward.w2.in_features) == (32, 4096)
    assert model.lm_head.param_init["weight"].keywords["std"] == 1 / 32


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama3", {"n_kv_heads": 5}, r"n_kv_heads \(5\) must divide model.n_heads \(16\)"),
        ("llama3", {"dim": 48}, "even multiple"),
        ("qwen3", {"head_dim": 7}, "must be even"),
        ("llama3", {"n_dense_layers": 1}, "does not apply to llama3 debugmodel. It takes n_layers, dim"),
        ("kimi_k3", {"n_layers": 1}, "only in a Python recipe"),
        ("llama3", {"n_layers": 1, "from_config": "a/b"}, "takes the shape from its config.json"),
        ("llama3", {"multiple_of": 64}, "in a way that no setting can"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused(name, changes, message):
    with pytest.raises(BadInput, match=message):
        reshaped(name, **changes)
    assert len(reshaped("llama3").layers) == 6


@pytest.mark.parametrize("flavor", ["debugmodel", "debugmodel_flex_attn"])
def test_a_checkpoint_tells_heads_apart_whose_weights_have_the_same_shapes(flavor):
    saved, other = built({"model.flavor": flavor}), reshaped("llama3", flavor, n_heads=8)
    assert parameter_shapes(saved.model) == parameter_shapes(other)
    stored = blueprint_of(saved, Settings())
    with pytest.raises(BadInput, match=r"n_heads is 16 there and 8 here; .*head_dim is 16 there and 32 here"):
        weight_fit.check_sizes(other, stored, "step-6")
    same = built({"model.n_heads": 16, "training.seq_len": 48}).model
    weight_fit.check_sizes(same, stored, "step-6")


def test_the_first_weights_of_an_older_checkpoint_need_its_heads_too():
    tiny_model.recipe()  # It adds the flavor.
    path = str(ROOT / "tests" / "fixtures" / "format-2" / "checkpoint" / "step-6")
    assert weight_fit.rehearse(reshaped("llama3", "tiny"), path)
    with pytest.raises(BadInput, match="n_heads is 2 there and 4 here"):
        weight_fit.rehearse(reshaped("llama3", "tiny", n_heads=4), path)


def test_a_recipes_model_cannot_be_reshaped():
    with pytest.raises(BadInput, match="n_layers cannot change the model that a Python recipe has built"):
        built({"model.n_layers": 2}, start=RECIPE)


def test_a_python_recipe_keeps_its_own_values_but_for_those_that_are_given():
    config = built({"training.steps": 7, "fault_tolerance.enable": True}, start=RECIPE)
    assert (config.training.steps, config.training.num_tokens_per_microbatch_per_dp_rank) == (7, 8 * 2048)
    assert (config.dataloader.loader.shuffle, config.dataloader.max_num_documents, config.dataloader.group_size) == (
        False,
        32,
        2,
    )
    assert (config.optim.lr_scheduler.warmup_steps, config.hf_assets_path) == (2, "./tests/assets/tokenizer")
    stock = read_settings(["--module=torchtitan_recipes.torchft.llama3", "--config=llama3_torchft_replica_1"])
    assert (stock.fault_tolerance.enable, stock.fault_tolerance.replica_id) == (True, 1)
    assert type(assemble(stock).optim.optimizer).__qualname__ == "OptimizersContainer.Config"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([*RECIPE, "--model.flavor=8B"], "Change the recipe"),
        ([*RECIPE[:3], "llama3_debugmodle"], "Did you mean llama3_debugmodel"),
        (["--module=nowhere", "--config=x"], "No module named 'nowhere'"),
        (["--module=os", "--config=getcwd"], "must give a Trainer.Config"),
        (RECIPE[:2], "needs both"),
    ],
)
def test_a_recipe_that_cannot_work_is_explained(argv, message):
    with pytest.raises(BadInput, match=message):
        read_settings(argv)


def test_the_cpus_windowed_attention_is_torchs_with_that_mask():
    from torchtitan.models.common.attention import create_varlen_metadata_for_document

    from titan_elastic.titan.models.cpu_model import DocumentAttention

    q, k, v = (
        torch.randn(9, heads, 8, generator=torch.Generator().manual_seed(n)) for n, heads in enumerate((4, 2, 2))
    )
    positions = torch.tensor([0, 1, 2, 3, 4, 5, 0, 1, 2])
    distance = torch.arange(9)[:, None] - torch.arange(9)
    mask = (distance >= 0) & (distance <= 2) & (distance <= positions[:, None])
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), mask, enable_gqa=True
    )
    attention = DocumentAttention.Config(window_size=(2, 0)).build()
    found = attention(q, k, v, attention_metadata=create_varlen_metadata_for_document(positions), enable_gqa=True)
    torch.testing.assert_close(found, expected.transpose(0, 1))


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
def test_a_stream_reads_a_file_as_an_editor_saved_it(tmp_path, name):
    rows = [f'{{"text": "{text}"}}' if "json" in name else text for text in ("one", "two")]
    (file := tmp_path / "é [v1]" / name).parent.mkdir()
    file.write_bytes(f"\ufeff{rows[0]}\r\n\r\n  \r\n{rows[1]}\r\n".encode())
    data = built({"training.dataset_path": file.parent, "dataloader.streaming": True}).dataloader.loader.dataset.dataset
    assert [row["text"] for row in data.source.build()._dataset if data.pre_filters[0](row)] == ["one", "two"]


def test_a_detail_of_the_data_does_not_replace_a_recipes():
    with pytest.raises(BadInput, match="dataset_split cannot change a recipe's data"):
        built({"training.dataset_split": "train", "fault_tolerance.enable": True}, start=RECIPE)


def test_the_vocabulary_grows_also_where_the_embedding_has_a_norm():
    model = built({"model.name": "muse_glimmer", "model.vocab_size": 50304}).model
    assert model.tok_embeddings.embedding.num_embeddings == 50304


def test_an_export_takes_no_config_of_another_model():
    from titan_elastic.titan.checkpoints.hf_assets import describes

    model = built().model
    own = describe(model)
    configs = [own, {"text_config": own}, own | {"hidden_size": 768}, {"n_embd": 768}, []]
    assert [describes(json.dumps(each).encode(), model) for each in configs] == [True, True, False, False, False]
