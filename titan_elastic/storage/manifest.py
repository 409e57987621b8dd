"""The file that makes a checkpoint whole: what it holds, and a checksum of every part."""

import json
from typing import Any, Literal, Self

import xxhash
from pydantic import BaseModel

from titan_elastic.config.errors import BadInput

FORMAT_VERSION = 2
_OLDEST_FORMAT = 1
NAME = "manifest.json"


class Part(BaseModel):
    size: int
    xxh3: str
    weights: "Part | None" = None
    """The start of the file, up to the end of the model's weights, so that those can be checked alone."""

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(size=len(data), xxh3=xxhash.xxh3_128_hexdigest(data))


class Blueprint(BaseModel):
    """What an export needs to know of the model, so that it needs no config."""

    config: dict[str, Any] | None = None
    """Hugging Face's config.json, where the model can be built from that."""
    flavor: dict[str, Any] | None = None
    """Where `config` is None, the settings in `[model]` that build the model, unless a recipe did."""
    lora: dict[str, float] = {}
    """The factor of each adapter, by the name of its projection."""
    tokenizer: Literal["bytes", "files", "custom"]
    dtype: str


class Manifest(BaseModel):
    format: int = FORMAT_VERSION
    writer: str
    """The prefix of this checkpoint's data files, so that two writers never share a file. It tells the job too."""
    era: int
    step: int
    lineage: str
    model_only: bool = False
    milestone: bool = False
    """Whether retention never deletes this checkpoint."""
    ranks: int
    digest_version: int = 1
    """Of the digest that the save recorded in the history. A load records the same kind, so that the two compare."""
    time: float | None = None
    """When the checkpoint was finished, by its writer's clock. Earlier releases did not say."""
    model: Blueprint | None = None
    files: dict[str, Part] = {}
    record: dict[str, Any] = {}
    """The training state that is not tensors."""

    @property
    def assets(self) -> str:
        """Gives the name of the archive with the tokenizer's files, which is there if the tokenizer has any."""
        return f"{self.writer}.assets.zip"

    def encode(self) -> bytes:
        body = self.model_dump(mode="json")
        body["files"] = {name: part.model_dump(exclude_none=True) for name, part in self.files.items()}
        return json.dumps({**body, "checksum": _checksum(body)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, where: str) -> Self:
        """Parses and checks a manifest. Raises ValueError for damage."""
        body = json.loads(data)
        if not isinstance(body, dict) or body.pop("checksum", None) != _checksum(body):
            raise ValueError("its checksum does not match")
        if body.get("format") not in range(_OLDEST_FORMAT, FORMAT_VERSION + 1):
            raise BadInput(
                f"The checkpoint {where} has format {body.get('format')}, and this release reads formats "
                f"{_OLDEST_FORMAT} to {FORMAT_VERSION}. Upgrade titan-elastic"
            )
        return cls.model_validate(body)


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(body, sort_keys=True).encode())
