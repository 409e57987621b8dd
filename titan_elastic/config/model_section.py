"""The section that names the model and its tokenizer."""

import os
from typing import Annotated, NamedTuple

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
)

from titan_elastic.config.errors import near
from titan_elastic.config.models import FLAVORS, FORMER_NAMES, SHAPE_KEYS, split_flavor
from titan_elastic.config.section import (
    Count,
    Index,
    Section,
    Text,
)


class Origin(NamedTuple):
    """A folder or a name on Hugging Face, and the key that gave it."""

    key: str
    place: str

    def __str__(self) -> str:
        return f"{self.key} = {self.place!r}"


class Model(Section):
    from_pretrained: Text | None = None
    """A Llama or a Qwen3 to train on, as a folder or a name on Hugging Face: its shape, tokenizer and weights."""
    from_config: Text | None = None
    """As `from_pretrained`, but with random weights. Both beat `name` and `flavor`."""
    name: str = "llama3"
    """One of TorchTitan's text models, such as `llama3`, `qwen3`, `deepseek_v3` or `gpt_oss`."""
    flavor: str = "debugmodel"
    """One of that model's sizes, such as `8B`."""
    hf_assets_path: Text | None = None
    """A Hugging Face tokenizer: a folder, or a name such as `openai-community/gpt2`. Unset, the model's, or bytes."""
    tokenizer_path: Text | None = None
    """The former name of `hf_assets_path`, which it beats."""
    vocab_size: Count | None = None
    """Rows of the embeddings, for a tokenizer that the flavor has no room for. Unset, the flavor's."""
    n_layers: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Layers. This and the next six keys change a flavor's [shape](configs.md#a-flavors-shape). Unset, the flavor's."""
    n_dense_layers: Index | None = None
    """The first layers, which have no experts."""
    dim: Count | None = None
    """Width of the embeddings, and of what passes between the layers."""
    n_heads: Count | None = None
    """Attention heads."""
    n_kv_heads: Count | None = None
    """Heads of the keys and values."""
    head_dim: Count | None = None
    """Width of a head."""
    hidden_dim: Count | None = None
    """Width inside a feed-forward network."""
    print_after_conversion: bool = False
    """Log the model's modules."""

    @property
    def assets(self) -> str | None:
        return self.tokenizer_origin.place if self.tokenizer_origin else None

    @property
    def shape_changes(self) -> dict[str, int]:
        return self.model_dump(include=set(SHAPE_KEYS), exclude_none=True)

    @property
    def shape_origin(self) -> Origin | None:
        return self._first_set("from_pretrained", "from_config")

    @property
    def tokenizer_origin(self) -> Origin | None:
        return self._first_set("tokenizer_path", "hf_assets_path") or self.shape_origin

    def _first_set(self, *keys: str) -> Origin | None:
        places = ((key, getattr(self, key)) for key in keys)
        return next((Origin(f"model.{key}", os.path.expanduser(place)) for key, place in places if place), None)

    @field_validator("name")
    @classmethod
    def _family(cls, name: str) -> str:
        if (name := name.strip().lower()) not in (*FLAVORS, *FORMER_NAMES):
            raise ValueError(f"model.name = {name!r} is no text model of TorchTitan 0.4. It has {', '.join(FLAVORS)}")
        return name

    @field_validator("flavor")
    @classmethod
    def _size(cls, flavor: str, info: ValidationInfo) -> str:
        if not (name := info.data.get("name")):
            return flavor  # The name is wrong, so its flavors are unknown.
        flavors, (size, _) = FLAVORS[FORMER_NAMES.get(name, name)], split_flavor(flavor.strip())
        if not (match := near(size, flavors)) or match.lower() != size.lower():
            hint = f"Did you mean {match!r}? " if match else ""
            raise ValueError(f"model.flavor = {flavor!r:.80} is unknown. {hint}{name} has {', '.join(flavors)}")
        return match + flavor.strip()[len(size) :].lower()
