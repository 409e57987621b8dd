"""Loads weights from Hugging Face's format, by way of TorchTitan's adapters, and refuses those of another model."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from titan_elastic.config.errors import BadInput
from titan_elastic.config.model_files import weight_files
from titan_elastic.config.model_section import Origin
from titan_elastic.config.schema import Settings
from titan_elastic.job import pretrained
from titan_elastic.titan.checkpoints import dcp
from titan_elastic.titan.checkpoints.waiting import Outage, StorageWait
from titan_elastic.titan.models.hf_config import family_of
from titan_elastic.titan.models.hf_match import check_config
from titan_elastic.titan.state import TrainingState, local

Shapes = dict[str, tuple[int, ...]]
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ADAPTER = re.compile(r"\.lora_[ab]\.")  # LoRA's start fresh, and add nothing until they are trained.
_RECOMPUTED = ("rotary_emb.inv_freq",)
_SCALES = ("_scale_inv", "_scale", "_scales", ".scale", "_shape")  # The reader folds them into their weights.
_COMPARED_ROWS = 4096


@torch.no_grad()
def load(state: TrainingState, origin: Origin, settings: Settings, waits: StorageWait) -> None:
    """Replaces the model's weights with those at `origin`. Every rank must call it."""
    engine, quantized = state.engine, settings.checkpoint.initial_load_in_hf_quantized
    model, adapter = engine.config.model, _required(engine.state_dict_adapter, origin)
    ranks, own = waits.ranks, state.live_weights()

    def look() -> tuple[Path, Shapes]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.stat(origin.place)  # What follows would take a folder that is out of reach for one that is not there.
        check_config(model, folder := pretrained.weights_folder(origin, settings))
        with _reading(adapter, folder, quantized) as reader:
            return folder, _stored(reader)

    def read() -> dict[str, torch.Tensor]:
        with _reading(adapter, folder, quantized) as reader:
            try:
                return dcp.read_with(reader, converted)
            except OSError as error:
                if isinstance(error.__cause__, OSError):  # The files were whole a moment ago.
                    raise Outage(str(error)) from None
                raise

    folder, stored = waits.on_all(look)
    with _converting(folder):
        converted = adapter.to_hf(own, to_quantized_layout=quantized)
    wanted = {name: shape for shapes in ranks.gather(_shapes(converted)) for name, shape in shapes.items()}
    _check_tensors(wanted, stored, model, origin, quantized)
    waits.on_leader(lambda: _check_tie(model, folder))
    shards = waits.on_all(read)
    for name, target in local(converted).items():
        target.copy_(shards.pop(name))
    with _converting(folder):
        weights = adapter.from_hf(converted, is_quantized_layout=quantized)
    _check_filled(ranks.first(_unfilled(own, weights)), origin)
    for part in engine.model_parts:
        part.load_state_dict(weights, strict=False)  # Each part takes its own.
    state.start_from_model()


@torch.no_grad()
def rehearse(config: Any, origin: Origin, settings: Settings) -> int:
    """Makes the checks of `load` on a `Trainer.Config`, and counts the weights.

    None is downloaded or held in memory.
    """
    model, quantized = config.model, settings.checkpoint.initial_load_in_hf_quantized
    folder = pretrained.local_weights_folder(origin, settings)
    check_config(model, folder or pretrained.assets_folder(origin, settings))
    with torch.device("meta"):
        built = model.build()
    adapter_cls, own = _required(type(built).state_dict_adapter_cls, origin), built.state_dict()
    adapter = adapter_cls(model, assets_for_adapter(model, config.hf_assets_path))
    if folder:
        with _reading(adapter, folder, quantized) as reader:
            stored = _stored(reader)
    else:
        stored = pretrained.shapes_on_hub(origin, settings)
    with _converting(origin.place):
        converted = adapter.to_hf(own, to_quantized_layout=quantized)
        _check_tensors(_shapes(converted), stored, model, origin, quantized)
        _check_filled(_unfilled(own, adapter.from_hf(converted, is_quantized_layout=quantized)), origin)
    if folder:
        _check_tie(model, folder)
    return len(stored)


def assets_for_adapter(model: Any, assets: str | None) -> str | None:
    """Gives the assets folder to build an adapter with, if it needs one.

    Llama's and Qwen3's adapters use the folder's index only to save, and fail on a file name with no number.
    """
    return None if family_of(model) else assets


def _required(adapter: Any, origin: Origin) -> Any:
    if adapter is None:
        raise BadInput(f"TorchTitan cannot convert this model from Hugging Face's format, so {origin} cannot be loaded")
    return adapter


@contextlib.contextmanager
def _converting(place: object) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise BadInput(
            f"The model's {error.args[0]} has no name in Hugging Face's format, so {place} lacks it"
        ) from None
    except (OSError, ValueError) as error:
        raise BadInput(f"{place} does not hold this model in Hugging Face's format: {error}") from None


@contextlib.contextmanager
def _reading(adapter: Any, folder: Path, quantized: bool) -> Iterator[Any]:
    """Gives DCP's reader. It reads all of a folder, so it gets one without the leftovers of other saves."""
    files = [*weight_files(folder), *folder.glob("*.json")]
    with _converting(folder), tempfile.TemporaryDirectory() as links:
        for file in files:
            Path(links, file.name).symlink_to(file.absolute())
        yield adapter.get_hf_storage_reader(links, quantized)


def _shapes(tensors: dict[str, torch.Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _stored(reader: Any) -> Shapes:
    return {name: tuple(entry.size) for name, entry in reader.read_metadata().state_dict_metadata.items()}


def _check_tensors(wanted: Shapes, stored: Shapes, model: Any, origin: Origin, quantized: bool) -> None:
    if missing := [name for name in wanted if name not in stored]:
        raise BadInput(f"{origin} lacks {_listed(missing)}, which the model needs")
    spare = (*_RECOMPUTED, *_SCALES * quantized)
    copies = [_HEAD] if _is_tied(model) else []
    if dropped := [name for name in stored if name not in wanted and name not in copies and not name.endswith(spare)]:
        raise BadInput(f"{origin} has {_listed(dropped)}, for which the model has no place")
    if not quantized and (misfit := next((name for name in wanted if wanted[name] != stored[name]), None)):
        raise BadInput(f"{misfit} is {stored[misfit]} in {origin}, and {wanted[misfit]} in the model")


def _check_tie(model: Any, folder: Path) -> None:
    """Refuses a tied model whose stored head differs from its embeddings.

    Some tied models, such as Qwen3's, store the matrix twice. Only one is loaded, so the two must be equal.
    """
    if not _is_tied(model):
        return
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt")) for file in weight_files(folder)]
        pair = [file.get_slice(name) for name in (_EMBEDDINGS, _HEAD) for file in files if name in set(file.keys())]
        if len(pair) == 2 and not _equal(*pair):
            raise BadInput(
                f"tie_word_embeddings is true in the model, and {_HEAD} differs from {_EMBEDDINGS} in {folder}"
            )


def _equal(one: Any, other: Any) -> bool:
    rows = one.get_shape()[0]
    pieces = (slice(start, min(start + _COMPARED_ROWS, rows)) for start in range(0, rows, _COMPARED_ROWS))
    return one.get_shape() == other.get_shape() and all(torch.equal(one[piece], other[piece]) for piece in pieces)


def _is_tied(model: Any) -> bool:
    return bool(getattr(model, "enable_weight_tying", False))


def _unfilled(own: dict[str, torch.Tensor], loaded: dict[str, torch.Tensor]) -> list[str] | None:
    return [name for name in own if name not in loaded and not _ADAPTER.search(name)] or None


def _check_filled(unfilled: list[str] | None, origin: Origin) -> None:
    if unfilled:
        raise BadInput(f"The model has {_listed(unfilled)}, which {origin} would leave unfilled")


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
