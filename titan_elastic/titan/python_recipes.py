"""Turns a TorchTitan recipe into settings, and into a config that `torchtitan.train` can run."""

import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn, TypeAlias

from torchtitan.config import Configurable
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.trainer import Trainer

from titan_elastic.config.errors import BadInput, near
from titan_elastic.config.files import Entry
from titan_elastic.config.load import load_settings
from titan_elastic.config.retired import RETIRED
from titan_elastic.config.schema import Settings, keys
from titan_elastic.job.background import brief
from titan_elastic.titan import fields_by_key
from titan_elastic.titan.models.optimizers import read_optimizers
from titan_elastic.titan.recipe_flags import with_flags
from titan_elastic.titan.recipe_values import shared_values

TrainerConfig: TypeAlias = Trainer.Config
_STOCK_TORCHFT = "FaultTolerantTrainer.Config"


class Handover(Configurable):
    """Stands in for a trainer: `torchtitan.train` builds it and calls `train`, and this process becomes a worker."""

    @dataclass(kw_only=True, slots=True)
    class Config(Trainer.Config):
        entries: Sequence[Entry]
        work: Callable[[Callable[[], Settings]], NoReturn]

    def __init__(self, config: Config) -> None:
        self._config = config

    def train(self) -> NoReturn:
        self._config.work(lambda: settings_of(self._config, []))

    def close(self) -> None:
        pass


def hand_over(config: Any, entries: Sequence[Entry], work: Callable[[Callable[[], Settings]], NoReturn]) -> Any:
    _check_kind(config)
    parts = {field.name: getattr(config, field.name) for field in fields(Trainer.Config)}
    return Handover.Config(**parts, entries=[*_entries_of(config), *entries], work=work)


def find_recipe(module: str, function: str) -> Any:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As under `python -m`, which is how the replicas run.
    try:
        recipes = vars(importlib.import_module(module))
        if not callable(recipes.get(function)):
            names = [name for name, each in recipes.items() if getattr(each, "__module__", None) == module]
            hint = f"Did you mean {meant}? " if (meant := near(function, names)) else ""
            raise BadInput(f"--config {function} is no function of {module}. {hint}It has {', '.join(names) or 'none'}")
        return recipes[function]()
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"--module {module} --config {function} failed: {brief(error)}") from None


def settings_of(config: Any, argv: Sequence[str]) -> Settings:
    """Gives a recipe's values as settings, with a file and flags on top, and the recipe as they have changed it."""
    _check_kind(config)
    settings = load_settings(argv, _implied(config), _entries_of(config))
    settings = _completed(settings.having(settings.sources._replace(recipe=config)))
    config = with_flags(config, settings)
    settings = settings.replace("optimizer", **read_optimizers(config.optim.optimizer))
    size = f"{config.model.dim}x{len(config.model.layers)}"
    settings = settings.replace("model", name=type(config.model).__qualname__.removesuffix(".Config"), flavor=size)
    return settings.having(settings.sources._replace(recipe=config, recipe_values=shared_values(config)))


def _completed(settings: Settings) -> Settings:
    """Fills in the keys that go with one that was given, where the default would undo the recipe's choice."""
    recipe, given = settings.sources.recipe, settings.sources.given
    if settings.decide("activation_checkpoint.") and "activation_checkpoint.mode" not in given:
        remat = recipe.activation_remat
        mode = "none" if remat is None else "full" if type(remat) is FullActivationRematConfig else "selective"
        mode = "selective" if "activation_checkpoint.selective_ac_option" in given else mode
        settings = settings.replace("activation_checkpoint", mode=mode)
    starts_pipeline = recipe.parallelism.pipeline_parallel_degree == 1 < settings.parallelism.pipeline_parallel_degree
    if starts_pipeline and "parallelism.pipeline_parallel_microbatch_size" not in given:
        settings = settings.replace("parallelism", pipeline_parallel_microbatch_size=1)
    return settings


def _check_kind(config: Any) -> None:
    kind = type(config)
    if not isinstance(config, Trainer.Config):
        raise BadInput(f"A recipe must give a Trainer.Config, and this one gave a {kind.__qualname__}")
    if kind not in (Trainer.Config, Handover.Config) and kind.__qualname__ != _STOCK_TORCHFT:
        raise BadInput(f"This recipe is for {kind.__qualname__.removesuffix('.Config')}. Only Trainer's can be elastic")
    if config.create_seed_checkpoint or config.comm.backend != "default":
        raise BadInput("This recipe makes a seed checkpoint, or has a fake backend. Run it without titan-elastic")
    if getattr(config.checkpointer, "purge_exempt", None):
        raise BadInput(
            "The checkpointer's purge_exempt is not supported. Drop it, and set checkpoint.keep_latest_k = 0"
        )


def _entries_of(config: Any) -> list[Entry]:
    """Gives the settings that a recipe carries.

    They are its checkpointer's and stock torchft's, which are ours by the same names, and those that it was given.
    """
    found = [Entry("checkpoint.enable", True, "the recipe")] * bool(config.checkpointer)
    for section, part in (
        ("checkpoint", config.checkpointer),
        ("fault_tolerance", getattr(config, "fault_tolerance", None)),
    ):
        for field in fields(part) if part else ():
            name, value = f"{section}.{field.name}", getattr(part, field.name)
            if (name in keys() or name in RETIRED) and value != field.default:
                found.append(Entry(name, value, "the recipe"))
    return found + list(getattr(config, "entries", ()))


def _implied(config: Any) -> dict[str, Any]:
    training, p, validator = config.training, config.parallelism, config.validator
    tokens = training.num_tokens_per_microbatch_per_dp_rank
    length = math.gcd(tokens, training.max_context_length)
    microbatches = p.num_pp_microbatches if p.pipeline_parallel_degree > 1 else 1
    values = fields_by_key.read(config) | {
        "job.dump_folder": config.dump_folder,
        "model.hf_assets_path": None if "Byte" in type(config.tokenizer).__qualname__ else config.hf_assets_path,
        "ema.decays": [*config.optim.ema.decays, *(0.0 for _ in config.optim.ema.half_life_fractions)]
        if config.optim.ema
        else [],
        "training.seq_len": length,
        "training.local_batch_size": microbatches * tokens // length,
        "training.global_batch_size": max(training.num_tokens_per_train_step // length, -1),
        "parallelism.pipeline_parallel_microbatch_size": tokens // length,
        "validation.enable": validator is not None,
    }
    values |= {f"parallelism.{f.name}": getattr(p, f.name) for f in fields(p) if f.name.endswith("_degree")}
    values |= {f"validation.{key}": getattr(validator, key) for key in ("freq", "steps") if validator}
    loader = config.dataloader
    return values | {
        f"dataloader.{key}": getattr(loader, key) for key in ("seed", "shuffle", "repeat") if hasattr(loader, key)
    }
