"""The files that go with exported weights, config.json and the tokenizer, and what a checkpoint keeps to make them."""

import contextlib
import io
import json
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from torchtitan.components.tokenizer import HuggingFaceTokenizer

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.config.shape import first_difference, in_one_spelling, parse_shape
from titan_elastic.job.pretrained import ASSETS, pretrained_config
from titan_elastic.storage.manifest import Blueprint
from titan_elastic.titan.models import hf_config
from titan_elastic.titan.models.hf_convert import lora_scales
from titan_elastic.titan.models.tokenizer import ByteTokenizer, DelimitingTokenizer

CONFIG = "config.json"
NO_CONFIG = (
    f"titan-elastic writes a {CONFIG} only for Llama 3 and Qwen3 as TorchTitan has them, and model.hf_assets_path "
    "holds none that describes this model"
)
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_CONTEXT = "max_position_embeddings"
_AS_IT_IS = "PreTrainedTokenizerFast"
"""The tokenizer class that exports name.

Without a class, `transformers` takes that of the model's family, which splits text in its own way.
"""
Files = dict[str, bytes]


def blueprint_of(config: Any, settings: Settings) -> Blueprint:
    """Describes the model and the tokenizer of a `Trainer.Config`."""
    described = hf_config.describe(config.model)
    if described and (original := pretrained_config(settings)):  # The tokenizer's folder may not have it.
        described[_CONTEXT] = max(described[_CONTEXT], original.get(_CONTEXT) or 0)
    by_name = not (described or settings.sources.recipe or settings.model.shape_origin)
    has_files = isinstance(config.tokenizer, HuggingFaceTokenizer.Config)
    flavor = settings.model.model_dump(include={"name", "flavor", "vocab_size"}) | settings.model.shape_changes
    return Blueprint(
        config=described,
        flavor=flavor if by_name else None,
        lora=lora_scales(config.model),
        tokenizer="files" if has_files else "bytes" if type(config.tokenizer) is ByteTokenizer.Config else "custom",
        dtype=settings.checkpoint.export_dtype,
    )


def read_assets(folder: str | None) -> Files:
    found = (path for pattern in ASSETS for path in Path(folder).glob(pattern)) if folder else ()
    return {path.name: path.read_bytes() for path in found if path.is_file()}


def pack(assets: Files) -> bytes:
    with zipfile.ZipFile(memory := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in assets.items():
            archive.writestr(name, data)
    return memory.getvalue()


def unpack(data: bytes) -> Files:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {Path(name).name: archive.read(name) for name in archive.namelist()}


def companions(blueprint: Blueprint, model: Any, assets: Files, warn: Callable[[str], None]) -> Files:
    """Gives every file of an export but the weights. It lacks config.json where nothing describes the model."""
    files = {name: data for name, data in assets.items() if name != CONFIG}
    tokenizer: Any = None
    if blueprint.tokenizer == "bytes":
        tokenizer = ByteTokenizer.Config().build()
        files = _byte_tokenizer(tokenizer)
    elif blueprint.tokenizer == "files":
        tokenizer = _built(assets)
        files |= _missing_from(assets, tokenizer)
    else:
        warn("The recipe's tokenizer is a class of its own, which the export cannot hold")
    if config := _config(blueprint.config, model, assets.get(CONFIG, b"{}")):
        ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_id", None) for role in ("bos", "eos")}
        files[CONFIG] = _json(ids | config | dict.fromkeys(("dtype", "torch_dtype"), blueprint.dtype))
    return files


def describes(config: bytes, model: Any) -> bool:
    """Says whether a config.json fits the model, as far as can be told. It may have come with a borrowed tokenizer."""
    with contextlib.suppress(ValueError, AttributeError, BadInput):
        text = (whole := json.loads(config)).get("text_config", whole)
        if hf_config.family_of(model) and first_difference(hf_config.fields_of(model), in_one_spelling(text)):
            return False
        sizes = [text.get(key) for key in ("hidden_size", "num_hidden_layers", "vocab_size")]
        return sizes == [model.dim, len(model.layers), model.vocab_size]
    return False


def _config(described: dict[str, Any] | None, model: Any, original: bytes) -> dict[str, Any] | None:
    """Gives the export's config.json.

    Prefers the original, where it is of the same model: it knows the longest context and the special tokens.
    """
    if not describes(original, model):
        return described
    given: dict[str, Any] = json.loads(original)
    given.pop("quantization_config", None)
    if not described:
        return given
    with contextlib.suppress(BadInput):
        theirs, ours = parse_shape(given), parse_shape(described)
        if theirs.fields() == ours.fields():
            longer = theirs.longest_context < ours.longest_context
            keys = ["architectures", *[_CONTEXT] * longer]
            return given | {key: described[key] for key in keys}
    return described


def _built(assets: Files) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in assets.items():
            Path(folder, name).write_bytes(data)
        return DelimitingTokenizer.Config().build(tokenizer_path=folder)


def _missing_from(assets: Files, tokenizer: Any) -> Files:
    """Writes down what TorchTitan made of the files, where `transformers` would have to guess."""
    given = json.loads(assets.get(_TOKENIZER_CONFIG, b"{}"))
    ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    tokens = {role: tokenizer.tokenizer.id_to_token(number) for role, number in ids.items() if number is not None}
    missing = {key: value for key, value in (tokens | {"tokenizer_class": _AS_IT_IS}).items() if not given.get(key)}
    files = {_TOKENIZER_CONFIG: _json(given | missing)} if missing else {}
    return files if _TOKENIZER in assets else files | {_TOKENIZER: tokenizer.tokenizer.to_str().encode()}


def _byte_tokenizer(ours: Any) -> Files:
    # ByteLevel spells a printable byte as itself, and the others, in order, as the letters from 256 on.
    letters = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(letter for letter in letters if ord(letter) >= 256))
    tokenizer = Tokenizer(models.BPE({chr(n) if chr(n) in letters else next(spare): n for n in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([bos := "<|begin_of_text|>", eos := "<|end_of_text|>"])
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, ours.bos_id)])
    config = {"tokenizer_class": _AS_IT_IS, "bos_token": bos, "eos_token": eos, "split_special_tokens": True}
    return {_TOKENIZER: tokenizer.to_str().encode(), _TOKENIZER_CONFIG: _json(config)}


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
