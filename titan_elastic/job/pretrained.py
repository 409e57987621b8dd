"""Finds the local folder of a model or a tokenizer, which the settings give as a folder or as a name on Hugging Face.

A run keeps a copy of the small files behind a name, and their revision. So a restart needs neither the Hub nor its
cache, on any host, and is not changed by a new revision.
"""

import contextlib
import fnmatch
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from titan_elastic.config import locations
from titan_elastic.config.errors import BadInput
from titan_elastic.config.model_files import CONFIG, read_config, weight_files
from titan_elastic.config.model_section import Origin
from titan_elastic.config.schema import Settings
from titan_elastic.config.shape import parse_shape
from titan_elastic.config.weights import hf_weights
from titan_elastic.corpus.files import Outage, check_storage
from titan_elastic.job.background import brief
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Input, KnownInputs
from titan_elastic.protocol.exits import Exit, Stop

ASSETS = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
    "chat_template.jinja",
]
_WEIGHTS = ["model*.safetensors*", "adapter_config.json"]
_REVISION = "revision"


def check_origin(origin: Origin) -> None:
    if not os.path.isdir(origin.place) and (os.path.exists(origin.place) or not locations.is_hub_name(origin.place)):
        hint = ". For bytes as tokens, pass --model.hf_assets_path none" if origin.key.endswith("_path") else ""
        raise BadInput(f"{origin} is no folder, and no OWNER/NAME on Hugging Face{hint}")


def local_inputs(settings: Settings) -> list[Input]:
    """Gives the model's and the tokenizer's own folders."""
    return [Input(origin.place) for origin in _origins(settings) if os.path.isdir(origin.place)]


def has_read_its_folders(settings: Settings) -> bool:
    """Says whether the model and the tokenizer are both in folders that the run has read before."""
    return all(_is_expected(origin, settings) for origin in _origins(settings))


def require_folders(settings: Settings) -> None:
    """Raises Outage if such a folder is away or empty, as a mount point is before the mount."""
    for origin in _origins(settings):
        _require_folder(origin, settings)


def _require_folder(origin: Origin, settings: Settings) -> None:
    check_storage(origin.place)
    with contextlib.suppress(OSError):
        names = os.listdir(origin.place)
        if any(fnmatch.filter(names, pattern) for pattern in ASSETS):
            return
    if _is_expected(origin, settings):
        raise Outage(f"{origin} holds none of the files that this run has read there")


def _is_expected(origin: Origin, settings: Settings) -> bool:
    known, given = KnownInputs(RunFolder(settings)), Input(origin.place)
    return known.has(given) if locations.is_hub_name(origin.place) else known.expects(given)


def assets_folder(origin: Origin, settings: Settings) -> Path:
    """Gives a folder with the config.json and the tokenizer. It asks the Hub only for what this machine lacks."""
    _require_folder(origin, settings)
    check_origin(origin)
    if os.path.isdir(origin.place):
        return Path(origin.place)
    if (kept := _kept(origin, settings)).is_dir():
        return kept
    needed = ["tokenizer.json", *[CONFIG] * (origin in (settings.model.shape_origin, hf_weights(settings)))]
    cached = _cached(origin, ASSETS, None)
    return cached if cached and all((cached / name).exists() for name in needed) else _download(origin, ASSETS, None)


def weights_folder(origin: Origin, settings: Settings) -> Path:
    """Gives a folder with the weights, of the same revision as the assets."""
    return local_weights_folder(origin, settings) or _download(origin, ASSETS + _WEIGHTS, _revision(origin, settings))


def local_weights_folder(origin: Origin, settings: Settings) -> Path | None:
    """Gives the folder that `weights_folder` would, or None where that would take a download."""
    if os.path.isdir(origin.place):
        return Path(origin.place)
    if origin.key == "checkpoint.initial_load_path":
        raise BadInput(f"checkpoint.initial_load_in_hf needs a local folder, and {origin} is none")
    cached = _cached(origin, ASSETS + _WEIGHTS, _revision(origin, settings))
    with contextlib.suppress(BadInput):  # Another program may have fetched only a part.
        return cached if cached and weight_files(cached) else None
    return None


def shapes_on_hub(origin: Origin, settings: Settings) -> dict[str, tuple[int, ...]]:
    """Reads the names and shapes of the weights from their files' headers, without downloading them."""
    from huggingface_hub import HfApi, errors

    revision = _revision(origin, settings)
    with _asking_hub(origin):
        try:
            files = HfApi().get_safetensors_metadata(origin.place, revision=revision).files_metadata.values()
        except errors.NotASafetensorsRepoError:
            raise BadInput(f"{origin} has no .safetensors files. Weights in other formats are not read") from None
    return {name: tuple(tensor.shape) for file in files for name, tensor in file.tensors.items()}


def pretrained_config(settings: Settings) -> dict[str, Any] | None:
    """Gives the config.json from which the model is built, if it is built from one."""
    origin = settings.model.shape_origin
    if not origin or settings.sources.recipe:
        return None
    config = read_config(folder := assets_folder(origin, settings))
    if settings.training.seq_len > (longest := parse_shape(config).longest_context):
        raise BadInput(
            f"training.seq_len = {settings.training.seq_len} exceeds the {longest:.0f} tokens that "
            f"max_position_embeddings allows in {folder / CONFIG}"
        )
    return config


def shared_shape(settings: Settings) -> dict[str, Any]:
    """Gives the fields of the model's config.json, on which all replicas must agree.

    Its path may differ from host to host.
    """
    config = pretrained_config(settings)
    return {f"the model's {name}": value for name, value in parse_shape(config).fields().items()} if config else {}


def fetch(settings: Settings) -> None:
    """Downloads what a run's first start needs, so that no deadline has to allow for it."""
    weights = hf_weights(settings)
    for origin in _names(settings):
        assets_folder(origin, settings)
        if origin == weights and not _kept(origin, settings).is_dir():
            weight_files(weights_folder(origin, settings))


def keep_assets(settings: Settings) -> None:
    """Copies the small files behind each name into the run folder. Of several processes, the first wins."""
    for origin in _names(settings):
        if (kept := _kept(origin, settings)).is_dir():
            continue
        snapshot, revision = assets_folder(origin, settings), _revision(origin, settings)
        draft = kept.with_name(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):  # Another was first, or the disk is full: the cache still serves.
            draft.mkdir(parents=True)
            for file in (file for pattern in ASSETS for file in snapshot.glob(pattern) if file.is_file()):
                shutil.copyfile(file, draft / file.name)
            (draft / _REVISION).write_text(revision)
            draft.rename(kept)
        shutil.rmtree(draft, ignore_errors=True)


def _origins(settings: Settings) -> list[Origin]:
    return list(filter(None, dict.fromkeys((settings.model.shape_origin, settings.model.tokenizer_origin))))


def _names(settings: Settings) -> list[Origin]:
    return [origin for origin in _origins(settings) if not os.path.isdir(origin.place)]


def _kept(origin: Origin, settings: Settings) -> Path:
    return RunFolder(settings).path / "job" / "hub" / origin.place


def _revision(origin: Origin, settings: Settings) -> str:
    folder = assets_folder(origin, settings)
    return (folder / _REVISION).read_text() if folder == _kept(origin, settings) else folder.name


def _cached(origin: Origin, patterns: list[str], revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download  # Slow to import, and most runs name no model.

    with contextlib.suppress(OSError, ValueError):
        return Path(snapshot_download(origin.place, revision=revision, allow_patterns=patterns, local_files_only=True))
    return None


def _download(origin: Origin, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    with _asking_hub(origin):
        return Path(snapshot_download(origin.place, revision=revision, allow_patterns=patterns))


@contextlib.contextmanager
def _asking_hub(origin: Origin) -> Iterator[None]:
    """Turns a refusal into BadInput, and an outage into a failure that is worth a restart."""
    from huggingface_hub.errors import HFValidationError

    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        refused = any(getattr(response, "status_code", 0) in (400, 401, 403, 404) for response in responses)
        if refused or isinstance(error, HFValidationError):
            raise BadInput(
                f"{origin} is no folder, and not on Hugging Face. A gated or private model needs `hf auth login` "
                f"({brief(error)})"
            ) from None
        message = f"{origin} is no folder, and Hugging Face does not answer: {brief(error)}"
        raise Stop(Exit(outcome="failed", reason="data_unavailable", message=message)) from None
