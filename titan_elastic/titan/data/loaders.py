"""Builds the configs of the training and validation loaders, from settings or from a recipe's own."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import grain
from torchtitan.components.data import GrainDataLoader

from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import data_ranks, first_shares
from titan_elastic.config.schema import Settings
from titan_elastic.job.data_waits import Patience
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import KnownInputs, held_out_input, training_inputs
from titan_elastic.protocol.shares import most_shares, size_of
from titan_elastic.titan.data.hub_revisions import at_folders_commits, reads_the_hub
from titan_elastic.titan.data.named_sources import find_sources
from titan_elastic.titan.data.recipe_sources import recipe_corpus
from titan_elastic.titan.data.sources import Corpus
from titan_elastic.titan.data.streams import Streams
from titan_elastic.titan.validation import MonitoredValidator

# The loader already reads ahead in a thread. Sixteen more would hold up a rejoin, for the GIL.
_READ_OPTIONS = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


def _names_data(settings: Settings, section: str, *details: str) -> bool:
    """Says whether the settings, and not a recipe, name this section's data."""
    given = set(settings.sources.given)
    if not settings.sources.recipe or given & {f"{section}.dataset{form}" for form in ("", "_path", "_mix")}:
        return True
    if idle := given & {*(f"{section}.dataset_{detail}" for detail in ("subset", "split", "field")), *details}:
        raise BadInput(f"{min(idle)} cannot change a recipe's data. Also set {section}.dataset, or change the recipe")
    return False


@dataclass(frozen=True)
class _FoundLater:
    """The config of a data set whose files are looked for when it is first read."""

    find: Callable[[], Any]

    def build(self, **arguments: Any) -> Any:
        return self.find().build(**arguments)


def _held_out_dataset(settings: Settings, vocabulary: int) -> Any:
    validation = settings.validation
    data = validation.model_dump(include={"dataset", "dataset_subset", "dataset_split", "dataset_path"})
    data |= {"dataset_field": validation.dataset_field or settings.training.dataset_field, "dataset_mix": []}
    as_training = settings.replace("training", **data).replace("dataloader", streaming=False)

    @functools.cache
    def find() -> Any:
        (held_out,) = find_sources(as_training, vocabulary)
        if held_out.problem:
            raise held_out.problem
        return held_out.packed()

    # Files that the run has read before must not keep a replica from rejoining. New ones are checked now.
    named = held_out_input(settings)
    return _FoundLater(find) if named and KnownInputs(RunFolder(settings)).expects(named) else find()


def build_validator(own: Any, settings: Settings, vocabulary: int) -> Any:
    validation = settings.validation
    if not validation.enable:
        return None
    if own and not _names_data(settings, "validation"):
        loader = own.dataloader
    else:
        dataset = _held_out_dataset(settings, vocabulary)
        loader = GrainDataLoader.Config(dataset=dataset, shuffle=False, read_options=_READ_OPTIONS)
    if isinstance(loader, GrainDataLoader.Config) and reads_the_hub(loader.dataset):
        pinned = functools.partial(at_folders_commits, loader.dataset, RunFolder(settings))
        loader = replace(loader, dataset=_FoundLater(functools.cache(pinned)))
    config = MonitoredValidator.Config(freq=validation.freq, steps=validation.steps, dataloader=loader)
    if validation.steps == -1 and data_ranks(settings) > 1:
        raise BadInput(
            "validation.steps = -1 needs replicas of one data rank, or some would run out first. Give a number"
        )
    if settings.parallelism.pipeline_parallel_degree == 1 and (validation.seq_len or validation.local_batch_size):
        config.length = validation.seq_len or settings.training.seq_len
        config.tokens = config.length * (validation.local_batch_size or settings.training.local_batch_size)
    return config


def build_dataloader(own: Any, settings: Settings, vocabulary: int) -> Any:
    """Builds the config of the training loader. `vocabulary` is the size of the model's."""
    if _names_data(settings, "training", "dataloader.streaming"):
        corpus = Corpus(lambda: find_sources(settings, vocabulary), lambda: training_inputs(settings))
        loader = GrainDataLoader.Config(
            dataset=corpus.sources[0].packed(), read_options=_READ_OPTIONS, num_mtp_layers=own.num_mtp_layers
        )
    elif isinstance(own, GrainDataLoader.Config):
        corpus, loader = recipe_corpus(own, RunFolder(settings)), own
    else:
        raise BadInput(
            f"The recipe's data comes from a {type(own).__qualname__}. Only GrainDataLoader's can be shared out"
        )
    return Streams.Config(
        loader=replace(loader, **settings.dataloader.model_dump(include={"seed", "shuffle", "repeat"})),
        corpus=corpus,
        settings=settings.dataloader,
        patience=Patience(settings.dataloader.retry_timeout_seconds),
        replica=settings.fault_tolerance.replica_id,
        group_size=first_shares(settings),
        most_shares=most_shares(size_of(settings, ())),
        max_num_documents=loader.max_num_documents,
        num_mtp_layers=loader.num_mtp_layers,
    )
