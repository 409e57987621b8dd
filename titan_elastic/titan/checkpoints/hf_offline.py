"""Converts a stored checkpoint to Hugging Face's format, in one process and one shard at a time."""

import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.storage.manifest import Blueprint, Manifest
from titan_elastic.storage.store import Store
from titan_elastic.titan.checkpoints import dcp, hf_assets
from titan_elastic.titan.models import building, hf_config
from titan_elastic.titan.models.hf_convert import INDEX, Conversion, Tensors, index_of, shard_name
from titan_elastic.titan.models.tokenizer import attach_assets, choose_tokenizer
from titan_elastic.titan.state import EMA, OPTIMIZER, OUTER, RANDOM


def convert_checkpoint(
    store: Store,
    folder: str,
    manifest: Manifest,
    settings: Settings,
    target: Path,
    warn: Callable[[str], None],
    *,
    named: bool,
) -> None:
    """Fills the folder `target`. `named`: the settings name the run's model, for a checkpoint that does not."""
    stored = dcp.Stored(store, folder)
    weights = {name: t for name, t in stored.outline.items() if not name.startswith((OPTIMIZER, EMA, OUTER, RANDOM))}
    blueprint = manifest.model
    if blueprint and (blueprint.config or not named):
        model = _model_of(blueprint)
        has_assets = manifest.assets in manifest.files
        assets = hf_assets.unpack(store.read(f"{folder}/{manifest.assets}")) if has_assets else {}
    else:
        config = _config_of(settings)
        model, blueprint = config.model, hf_assets.blueprint_of(config, settings)
        assets = hf_assets.read_assets(config.hf_assets_path)
        _check_fit(model, weights, store.url(folder))
    if "checkpoint.export_dtype" in settings.sources.given:
        blueprint = blueprint.model_copy(update={"dtype": settings.checkpoint.export_dtype})
    conversion = Conversion(model, blueprint.lora, weights, getattr(torch, blueprint.dtype))
    files = hf_assets.companions(blueprint, model, assets, warn)
    if hf_assets.CONFIG not in files:
        raise BadInput(f"{hf_assets.NO_CONFIG}. Pass the run's config, with a model.hf_assets_path that does")
    shards = conversion.shards(weights)
    for name, data in (files | {INDEX: json.dumps(index_of(shards), indent=1).encode()}).items():
        (target / name).write_bytes(data)
    for number, shard in enumerate(shards):
        tensors: Tensors = {}
        for piece in shard:
            tensors |= conversion.convert(piece, stored.read(piece.sources))
        _save(tensors, target / shard_name(number, len(shards)))


def _save(tensors: Tensors, path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(path.with_name(INDEX).stat().st_mode)  # The library ignores the umask.


def _model_of(blueprint: Blueprint) -> Any:
    if blueprint.config:
        return hf_config.model_config(blueprint.config, seq_len=1)
    settings = Settings.model_validate({"model": blueprint.flavor})
    return building.build_model(settings, building.build_parallelism(settings))


def _config_of(settings: Settings) -> Any:
    """Builds the model's and the tokenizer's part of a `Trainer.Config`. The run's data need not be there."""
    recipe = settings.sources.recipe
    config = SimpleNamespace(
        model=recipe.model if recipe else building.build_model(settings, building.build_parallelism(settings)),
        tokenizer=recipe and recipe.tokenizer,
        hf_assets_path=recipe and recipe.hf_assets_path,
    )
    choose_tokenizer(config, settings)
    attach_assets(config, settings)
    return config


def _check_fit(model: Any, weights: Tensors, where: str) -> None:
    with torch.device("meta"):
        here = {name: tuple(tensor.shape) for name, tensor in model.build().state_dict().items()}
    there = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if name := next((name for name in here | there if here.get(name) != there.get(name)), None):
        raise BadInput(
            f"The checkpoint {where} is of another model than the config: "
            f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} in the config"
        )
