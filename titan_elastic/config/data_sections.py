"""The sections that name the data, and say how it is read."""

import collections
import os
import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from titan_elastic.config.locations import is_hub_name
from titan_elastic.config.section import (
    Count,
    NonNegative,
    Positive,
    Seconds,
    Section,
    Text,
)

DATASETS = ("pydoc", "c4", "c4_test", "c4_validation")
DatasetName = Annotated[Text, AfterValidator(lambda name: name.lower() if name.lower() in DATASETS else name)]


def name_and_revision(dataset: str) -> tuple[str, str | None]:
    """Splits `OWNER/NAME@REVISION`."""
    name, at, revision = dataset.partition("@")
    return name, revision if at else None


def _check_dataset(section: str, dataset: str, path: str | None) -> None:
    if path is not None:
        return
    name, revision = name_and_revision(dataset)
    if name not in DATASETS and not is_hub_name(name):
        raise ValueError(
            f"{section}.dataset = {dataset!r} is unknown. Use {', '.join(DATASETS)}, or OWNER/NAME on Hugging Face; "
            f"for files, set {section}.dataset_path"
        )
    if revision is not None and (name in ("pydoc", "c4_test") or not re.fullmatch(r"\w[\w./+-]*", revision)):
        raise ValueError(
            f"{section}.dataset = {dataset!r}: after @ comes a branch, tag or commit of a data set on Hugging Face"
        )


class MixedSource(Section):
    path: Text
    weight: NonNegative = 1.0
    field: Text | None = None


def _check_mix(mix: list[MixedSource]) -> None:
    if not any(source.weight for source in mix):
        raise ValueError("training.dataset_mix needs a source with a weight above 0")
    named = collections.Counter((os.path.normpath(source.path), source.field) for source in mix)
    if twice := next((path for (path, _), times in named.items() if times > 1), None):
        raise ValueError(f"training.dataset_mix names {twice} twice. Name it once, with the sum of the weights")


class Training(Section):
    dataset: DatasetName = "pydoc"
    """`pydoc` (the Python documentation, built in), `c4`, `c4_test`, or `OWNER/NAME[@REVISION]` on Hugging Face."""
    dataset_subset: Text | None = None
    """The configuration of a data set that is named as `OWNER/NAME`."""
    dataset_split: Text = "train"
    """The split of a data set that is named as `OWNER/NAME`."""
    dataset_path: Text | None = None
    """The data, in place of `dataset`: a file in one of the [formats](data-formats.md), a folder, or a glob."""
    dataset_field: Text = "text"
    """The field that holds the text, the chat's messages or the token ids."""
    dataset_mix: list[MixedSource] = []
    """Several sources, in place of `dataset_path`. Each has a `path`, a `weight` in tokens, and perhaps a `field`."""
    local_batch_size: Count = 8
    """Sequences in one forward pass of one rank."""
    global_batch_size: Annotated[int, Field(ge=-1)] = -1
    """Sequences in a step, over all `group_size` replicas. -1: one forward pass on each rank."""
    seq_len: Count = 2048
    """Tokens in a sequence."""
    max_norm: Positive = 1.0
    """Gradients are clipped to this norm."""
    steps: Count = 10000
    """Optimizer steps to train for."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Type of the weights and the optimizer state."""
    mixed_precision_param: Literal["float32", "bfloat16"] = "bfloat16"
    """Type of the forward and backward pass."""
    mixed_precision_reduce: Literal["float32", "bfloat16"] = "float32"
    """Type of the gradient reduction inside a replica. Between replicas it is float32."""
    gc_freq: Count = 50
    """Steps between Python garbage collections."""
    gc_debug: bool = False
    """Collect at every step, and warn of tensors in reference cycles."""
    enable_cpu_offload: bool = False
    """FSDP keeps weights, gradients and optimizer state in host memory."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.dataset_mix:
            _check_dataset("training", self.dataset, self.dataset_path)
        elif self.dataset_path:
            raise ValueError("training.dataset_path and training.dataset_mix both name the data. Unset one of them")
        else:
            _check_mix(self.file_sources)
        if not self.file_sources and name_and_revision(self.dataset)[0] in DATASETS and self.dataset_field != "text":
            raise ValueError(
                f"training.dataset_field = {self.dataset_field!r} does not apply to {self.dataset}. "
                "Set training.dataset_path"
            )
        if self.global_batch_size == 0:
            raise ValueError("training.global_batch_size must be positive, or -1 for one forward pass on each rank")
        return self

    @property
    def file_sources(self) -> list[MixedSource]:
        """Gives the sources that are named by a path, each with its field."""
        mix = [MixedSource(path=self.dataset_path)] if self.dataset_path else self.dataset_mix
        return [source.model_copy(update={"field": source.field or self.dataset_field}) for source in mix]


class Dataloader(Section):
    shuffle: bool = True
    """Read the samples in a random order."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 42
    """Seed of the shuffled order."""
    repeat: bool = True
    """Start another epoch when the data ends. Off, the job ends with the data."""
    streaming: bool = False
    """Read `training.dataset_path` front to back, with no index. The path may then be a URL."""
    retry_timeout_seconds: Seconds = 300
    """How long a source that dropped out is tried again."""
    allow_repeated_data: bool = False
    """Consent to start the data again when a checkpoint's positions do not fit the data settings."""


class Validation(Section):
    enable: bool = False
    """Log the loss on held-out data, after step 1 and then regularly."""
    dataset: DatasetName = "c4_validation"
    """The held-out data, by name, as in `training.dataset`."""
    dataset_subset: Text | None = None
    """The configuration of a data set that is named as `OWNER/NAME`."""
    dataset_split: Text = "validation"
    """The split of a data set that is named as `OWNER/NAME`."""
    dataset_path: Text | None = None
    """The held-out data, in place of `dataset`, in any form that `training.dataset_path` takes."""
    dataset_field: Text | None = None
    """The field that holds the text. Unset, as in training."""
    local_batch_size: Count | None = None
    """Sequences in one forward pass of one rank. Unset, or under pipeline parallelism, as in training."""
    seq_len: Count | None = None
    """Tokens in a sequence. Unset, as in training, which it must not exceed."""
    freq: Count = 10
    """Steps between validations."""
    steps: Annotated[int, Field(ge=-1)] = 10
    """Batches that each rank validates on. -1: all the data, which needs replicas of one data rank."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.enable:
            _check_dataset("validation", self.dataset, self.dataset_path)
        if self.steps == 0:
            raise ValueError("validation.steps must be positive, or -1 for all the data")
        return self
