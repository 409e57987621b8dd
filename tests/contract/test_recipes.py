"""A Python recipe follows flags, and is compared at a join, as a config file is."""

import copy
import importlib
import json
import re
from functools import partial
from typing import get_args

import pytest
from torchtitan.components.optim import EMA, AdamW

from tests import recipes
from tests.harness import ROOT, flags
from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import load_settings
from titan_elastic.config.models import FLAVORS
from titan_elastic.config.resolve import differences, resolve, shared_settings
from titan_elastic.config.schema import Settings, keys
from titan_elastic.config.values import alternatives
from titan_elastic.titan.python_recipes import settings_of
from titan_elastic.titan.recipe import assemble
from titan_elastic.titan.recipe_values import shared_values

BASE = {"model.hf_assets_path": "none", "fault_tolerance.enable": True, "fault_tolerance.group_size": 1}


def settings(recipe, given=None, ranks=1):
    return resolve(settings_of(recipe, flags(BASE | (given or {}))), ranks, print)


def built(recipe, given=None, ranks=1):
    return assemble(settings(recipe, given, ranks))


def grouped():
    config = recipes.plain()
    config.optim.optimizer.optimizers.insert(0, AdamW.Config(pattern="norm", lr=0.001, weight_decay=0.0, eps=1e-6))
    return config


OTHER_VALUES = {
    "model.name": "qwen3",
    "model.flavor": "1B",
    "model.vocab_size": 4000,
    "ema.decays": [0.25],
    "compile.components": ["loss"],
    "training.dataset": "c4",
    "training.global_batch_size": 16,
    "parallelism.data_parallel_shard_degree": 2,
    "parallelism.module_fqns_per_model_part": [["output"]],
    "activation_checkpoint.selective_ac_option": 3,
    "validation.dataset": "pydoc",
}
CONTEXT = {
    "ema.": {"ema.decays": [0.5]},
    "parallelism.pipeline_parallel_microbatch": {
        "parallelism.pipeline_parallel_degree": 2,
        "training.local_batch_size": 4,
    },
    "validation.": {"validation.enable": True},
    "activation_checkpoint.": {"activation_checkpoint.mode": "selective"},
}
OURS = ("fault_tolerance", "checkpoint", "resilience", "monitor", "guards", "history", "telemetry", "inspector")


def other_values(key):
    if key in OTHER_VALUES:
        return [OTHER_VALUES[key]]
    default, kinds = keys()[key].default, alternatives(keys()[key].annotation)
    choices = [choice for kind in kinds for choice in get_args(kind) if isinstance(choice, str) and choice != default]
    if bool in kinds:
        return [default is False]
    return choices or [2 if int in kinds else 0.5 if float in kinds else str(ROOT / "tests/fixtures/data.jsonl")]


def outcome(read, given):
    """TorchTitan's config as text, or why it is refused."""
    ranks = max([1, *(value for key, value in given.items() if key.endswith("_degree"))])
    try:
        return re.sub(" at 0x[0-9a-f]+", "", repr(assemble(resolve(read(flags(BASE | given)), ranks, print))))
    except BadInput as error:
        return error


def test_each_flag_that_changes_a_files_training_changes_a_recipes_or_is_refused_by_name():
    """It goes through the schema, so that a new key is tried too."""
    recipe, followed, refused = recipes.validated(), set(), set()
    recipe.model.local_compile_regions = ["loss", "norm"]
    before = repr(recipe)
    from_file = partial(load_settings, recipe={"dataloader.shuffle": False})
    from_recipe = partial(settings_of, recipe)
    for key in (key for key in keys() if not key.startswith(OURS) and ".from_" not in key):
        context = next((more for prefix, more in CONTEXT.items() if key.startswith(prefix)), {})
        context = {name: value for name, value in context.items() if key not in ("ema.decays", "validation.enable")}
        usual = outcome(from_recipe, context)
        for value in other_values(key):
            found = outcome(from_recipe, context | {key: value})
            if isinstance(found, BadInput):
                in_file = outcome(from_file, context | {key: value})
                assert key in str(found) or isinstance(in_file, BadInput), f"{key}: {found}"
                refused.add(key)
            elif found != usual:
                followed.add(key)
            elif settings(recipe, context).to_dict() != settings(recipe, context | {key: value}).to_dict():
                assert outcome(from_file, context | {key: value}) == outcome(from_file, context), f"{key} is ignored"
    followed.add("compile.cuda_graphs")  # A CPU has none. tests/simulated_gpu/test_cards.py tries it.
    assert {key for key in keys() if key.startswith(("optimizer.", "lr_scheduler.", "ema.", "compile."))} <= followed
    assert {"model.flavor", "parallelism.tensor_parallel_degree"} <= refused
    assert repr(recipe) == before, "the user's own object has changed"


@pytest.mark.parametrize("name", FLAVORS)
def test_another_length_gives_the_model_that_torchtitan_builds_for_it(name):
    recipe = recipes.plain()
    build = partial(importlib.import_module(f"torchtitan.models.{name}").build_model_config, "debugmodel")
    recipe.model = build(parallelism=recipe.parallelism, seq_len=64)
    for length in (32, 256):
        config = built(recipe, {"training.seq_len": length})
        expected = copy.copy(config)
        expected.model = build(parallelism=recipe.parallelism, seq_len=length)
        assert shared_values(config) == shared_values(expected)
        assert config.training.max_context_length == config.training.num_tokens_per_microbatch_per_dp_rank == length


def test_a_batch_size_leaves_the_length_of_a_recipe_whose_batch_is_shorter_than_it():
    recipe = recipes.plain()
    recipe.training.num_tokens_per_microbatch_per_dp_rank = 32
    training = built(recipe, {"training.local_batch_size": 3}).training
    assert (training.max_context_length, training.num_tokens_per_microbatch_per_dp_rank) == (64, 96)


def test_a_flag_turns_a_pipeline_on_at_the_same_batch():
    recipe = recipes.plain()
    recipe.training.num_tokens_per_microbatch_per_dp_rank = 256
    config = built(recipe, {"parallelism.pipeline_parallel_degree": 2}, ranks=2)
    assert (config.parallelism.num_pp_microbatches, config.training.num_tokens_per_microbatch_per_dp_rank) == (4, 64)


def test_groups_of_parameters_keep_their_ratio_and_what_is_ambiguous_is_refused():
    given = {"optimizer.lr": 0.5, "optimizer.weight_decay": 0.2, "optimizer.beta2": 0.5}
    norms, rest = built(grouped(), given).optim.optimizer.optimizers
    assert (norms.lr, norms.weight_decay, norms.betas) == (pytest.approx(0.05), 0, (0.9, 0.5))
    assert (rest.lr, rest.weight_decay, rest.betas) == (0.5, 0.2, (0.9, 0.5))
    for key, value, why in (("eps", 1e-9, "differ in it"), ("name", "Muon", "has AdamW, AdamW")):
        with pytest.raises(BadInput, match=f"optimizer.{key} .* {why}"):
            built(grouped(), {f"optimizer.{key}": value})


def test_another_optimizer_takes_the_recipes_values():
    recipe = recipes.plain()
    recipe.optim.optimizer.optimizers[0].betas = (0.8, 0.7)
    muon, adamw = built(recipe, {"optimizer.name": "muon", "optimizer.weight_decay": 0}).optim.optimizer.optimizers
    assert (muon.lr, muon.weight_decay, adamw.lr, adamw.weight_decay, adamw.betas) == (0.01, 0, 0.01, 0, (0.8, 0.7))
    assert settings(recipe).optimizer == Settings().optimizer.model_copy(
        update={"lr": 0.01, "beta1": 0.8, "beta2": 0.7}
    )


def test_a_detail_of_checkpointing_keeps_the_recipes_mode():
    from torchtitan.distributed.activation_remat import FullActivationRematConfig

    recipe = recipes.plain()
    recipe.activation_remat = FullActivationRematConfig()
    found = built(recipe, {"activation_checkpoint.determinism_check": "none"}).activation_remat
    assert found == FullActivationRematConfig(determinism_check="none")


def change(path, value):
    def apply(config):
        *parents, last = path.split(".")
        for name in parents:
            config = config[int(name)] if name.isdecimal() else getattr(config, name)
        setattr(config, last, value)

    return apply


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("optim.optimizer.optimizers.0.lr", 0.002, "the recipe's optim.optimizer.optimizers.0.lr is '0.002' here"),
        ("optim.optimizer.optimizers.1.betas", (0.9, 0.5), "optimizers.1.betas is '[0.9, 0.5]' here and '[0.9, 0.95]'"),
        ("optim.optimizer.optimizers.0.pattern", "head", "optimizers.0.pattern is 'head' here and 'norm' there"),
        ("optim.lr_scheduler.decay_type", "cosine", "lr_scheduler.decay_type is 'cosine' here"),
        ("optim.max_norm", 2.0, "training.max_norm is 2.0 here"),
        ("optim.ema", EMA.Config(half_life_fractions=[0.1]), "optim.ema.half_life_fractions is '[0.1]' here"),
        ("loss.num_chunks", 2, "loss.num_chunks is '2' here"),
        ("model.norm.eps", 1e-3, "model.norm.eps is '0.001' here"),
        ("model.layers.1.attention_norm.eps", 0.5, "model.layers.*.attention_norm.eps is '1e-05, 0.5' here"),
        ("model.layers.0.attention.rope.theta", 7.0, "model.layers.*.attention.rope.theta is '7"),
        ("parallelism.pipeline_parallel_schedule", "GPipe", "pipeline_parallel_schedule is 'GPipe' here"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_value_in_which_two_recipes_differ_is_named(path, value, message):
    ours = grouped()
    change(path, value)(ours)
    assert message in differences(shared_settings(settings(ours)), shared_settings(settings(grouped())))


def test_recipes_agree_when_flags_make_them_and_whatever_their_paths():
    ours = recipes.plain()
    ours.optim.optimizer.optimizers[0].lr, ours.training.steps, ours.dump_folder = 0.5, 3, "elsewhere"
    ours.optim.lr_scheduler.warmup_steps, ours.model.local_compile_regions = 9, []
    given = {"optimizer.lr": 0.01, "training.steps": 5, "lr_scheduler.warmup_steps": 1}
    assert shared_settings(settings(ours, given)) == shared_settings(settings(recipes.plain(), {"training.steps": 5}))


def test_what_is_compared_holds_no_address_and_does_not_grow_with_the_depth():
    recipe = recipes.plain()
    for name, flavors in FLAVORS.items():
        build = importlib.import_module(f"torchtitan.models.{name}").build_model_config
        flavor = "405B" if "405B" in flavors else "debugmodel"
        first, second = (replace_model(recipe, build(flavor, parallelism=recipe.parallelism, seq_len=64)) for _ in "ab")
        text = json.dumps(shared_values(first))
        assert text == json.dumps(shared_values(second)) and "0x" not in text and len(text) < 60_000


def replace_model(recipe, model):
    config = copy.copy(recipe)
    config.model = model
    return config
