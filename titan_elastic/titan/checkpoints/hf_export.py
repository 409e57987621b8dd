"""Writes a running model into its last checkpoint in Hugging Face's format, for `checkpoint.last_save_in_hf`."""

import json
import posixpath
from collections.abc import Callable

import safetensors.torch
import torch
from torch.distributed.tensor import DTensor

from titan_elastic.config.errors import BadInput
from titan_elastic.job.background import brief
from titan_elastic.runtime.ranks import Ranks
from titan_elastic.storage.manifest import Blueprint, Part
from titan_elastic.storage.store import Store
from titan_elastic.titan.checkpoints import hf_assets
from titan_elastic.titan.models.hf_convert import INDEX, Conversion, Piece, Tensors, index_of, shard_name
from titan_elastic.titan.state import TrainingState


class Export:
    """Converts and writes the model's weights. The ranks share the shards. Every rank makes each call."""

    def __init__(
        self,
        state: TrainingState,
        ranks: Ranks,
        blueprint: Blueprint,
        assets: hf_assets.Files,
        warn: Callable[[str], None],
    ) -> None:
        """Raises BadInput for a model that cannot be converted, so that the run learns of it before it trains."""
        model, weights = state.engine.config.model, state.live_weights()
        held = ranks.gather({name: (tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()})
        outline = {n: torch.empty(shape, dtype=kind, device="meta") for own in held for n, (shape, kind) in own.items()}
        try:
            self._conversion = Conversion(model, blueprint.lora, outline, getattr(torch, blueprint.dtype))
        except BadInput as error:
            raise BadInput(f"checkpoint.last_save_in_hf cannot be honoured. {error}") from None
        stages: dict[tuple[int, ...], list[str]] = {}
        for name in outline:
            stages.setdefault(tuple(rank for rank, own in enumerate(held) if name in own), []).append(name)
        self._shards = [(among, shard) for among, names in stages.items() for shard in self._conversion.shards(names)]
        self._state = state
        self._rank = ranks.rank
        self._companions = hf_assets.companions(blueprint, model, assets, warn) if ranks.leads else {}
        if ranks.leads and hf_assets.CONFIG not in self._companions:
            warn(f"checkpoint.last_save_in_hf will write no {hf_assets.CONFIG}: {hf_assets.NO_CONFIG}")

    @property
    def names(self) -> list[str]:
        """Gives the names of all files, on rank 0."""
        return [
            *(shard_name(number, len(self._shards)) for number in range(len(self._shards))),
            *self._companions,
            INDEX,
        ]

    @torch.no_grad()
    def gather(self) -> dict[str, Tensors]:
        """Gives this rank's shards, in host memory."""
        mine: dict[str, Tensors] = {}
        with self._state.shared_model():
            weights = self._state.live_weights()
            for number, (among, shard) in enumerate(self._shards):
                for piece in shard if self._rank in among else ():
                    whole = _whole(piece, weights)
                    if self._rank == among[number % len(among)]:
                        tensors = mine.setdefault(shard_name(number, len(self._shards)), {})
                        tensors |= self._conversion.convert(piece, whole)
        return mine

    def write(self, shards: dict[str, Tensors], store: Store, folder: str, writers: Ranks) -> dict[str, Part]:
        """Writes this rank's shards, and gives each file's part.

        The index comes last, so that a folder which has it is whole.
        """
        parts: dict[str, Part] = {}
        weights = ((name, safetensors.torch.save(tensors, {"format": "pt"})) for name, tensors in shards.items())
        for files in (weights, self._last_files().items() if writers.leads else ()):
            problem = None
            try:
                for name, data in files:
                    store.replace(posixpath.join(folder, name), data)
                    parts[name] = Part.of(data)
            except Exception as error:
                problem = brief(error)
            if problem := writers.first(problem):
                raise OSError(problem)
        return parts

    def _last_files(self) -> hf_assets.Files:
        index = index_of([shard for _, shard in self._shards])
        return self._companions | {INDEX: json.dumps(index, indent=1).encode()}


def _whole(piece: Piece, weights: Tensors) -> Tensors:
    """Gathers the whole tensors of a piece. It is a collective among the ranks that hold the piece."""
    return {name: t.full_tensor() if isinstance(t := weights[name], DTensor) else t for name in piece.sources}
