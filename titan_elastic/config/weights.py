"""Where a run's first weights come from, and the settings that go with Hugging Face's format."""

import os
from collections.abc import Callable, Iterator

from titan_elastic.config.errors import refuse
from titan_elastic.config.model_section import Origin
from titan_elastic.config.models import shape_keys
from titan_elastic.config.schema import Settings

_TOKENIZER_KEYS = ("model.hf_assets_path", "model.tokenizer_path")


def resolve_weights(settings: Settings, warn: Callable[[str], None]) -> Settings:
    """Refuses keys that contradict each other. A pretrained model's tokenizer replaces the one of a recipe."""
    refuse(weights_problems(settings))
    if not settings.model.from_pretrained:
        return settings
    if not settings.decide(*_TOKENIZER_KEYS):
        return settings.replace("model", hf_assets_path=None)
    tokenizer, model = settings.model.tokenizer_origin, settings.model.shape_origin
    if tokenizer and model and tokenizer.place != model.place:
        warn(f"{tokenizer} replaces the tokenizer of {model}, and must give its tokens the same ids")
    return settings


def hf_weights(settings: Settings) -> Origin | None:
    """Says where the first weights are, if they are in Hugging Face's format."""
    checkpoint = settings.checkpoint
    if settings.model.from_pretrained:
        return settings.model.shape_origin
    if not checkpoint.initial_load_in_hf:
        return None
    if checkpoint.initial_load_path:
        return Origin("checkpoint.initial_load_path", os.path.expanduser(checkpoint.initial_load_path))
    return settings.model.tokenizer_origin


def initial_weights(settings: Settings) -> str | None:
    origin = hf_weights(settings)
    return settings.checkpoint.initial_load_path or (origin.place if origin else None)


def weights_problems(settings: Settings) -> list[str]:
    return [*_model_problems(settings), *_shape_problems(settings), *_format_problems(settings)]


def _shape_problems(settings: Settings) -> Iterator[str]:
    model = settings.model
    takes = shape_keys(model.name, model.flavor)
    for key in model.shape_changes:
        if settings.sources.recipe:
            yield f"model.{key} cannot change the model that a Python recipe has built. Change the recipe"
        elif model.shape_origin:
            yield f"model.{key} changes a flavor, and {model.shape_origin} takes the shape from its config.json"
        elif key not in takes:
            others = f"It takes {', '.join(takes)}" if takes else "Its shape can be changed only in a Python recipe"
            yield f"model.{key} does not apply to {model.name} {model.flavor}. {others}"


def _model_problems(settings: Settings) -> Iterator[str]:
    model, checkpoint = settings.model, settings.checkpoint
    if model.from_pretrained and model.from_config:
        yield "Set model.from_pretrained or model.from_config, not both. The value none unsets a key"
    if model.from_config and settings.sources.recipe:
        yield "model.from_config cannot change a Python recipe's model. Use a config file"
    if model.from_pretrained and not checkpoint.enable:
        yield "model.from_pretrained needs checkpoint.enable = true"
    if model.from_pretrained and checkpoint.initial_load_path:
        yield (
            "model.from_pretrained and checkpoint.initial_load_path both name the first weights. "
            "model.from_config takes the shape and the tokenizer without them"
        )


def _format_problems(settings: Settings) -> Iterator[str]:
    checkpoint = settings.checkpoint
    if checkpoint.initial_load_in_hf_quantized and not checkpoint.initial_load_in_hf:
        yield "checkpoint.initial_load_in_hf_quantized needs checkpoint.initial_load_in_hf = true"
    for key in ("initial_load_in_hf", "last_save_in_hf"):
        if getattr(checkpoint, key) and not checkpoint.enable:
            yield f"checkpoint.{key} needs checkpoint.enable = true"
    if checkpoint.last_save_in_hf and settings.resilience.disable_last_saving:
        yield "checkpoint.last_save_in_hf is part of the last save, which resilience.disable_last_saving skips"
    if checkpoint.initial_load_in_hf and not (checkpoint.initial_load_model_only and initial_weights(settings)):
        yield (
            "checkpoint.initial_load_in_hf needs checkpoint.initial_load_model_only = true, and a folder in "
            "checkpoint.initial_load_path or model.hf_assets_path"
        )
