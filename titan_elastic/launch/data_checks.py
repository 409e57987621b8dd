"""Checks and indexes the data that the settings name, before anything starts."""

import contextlib
import functools
import os

from titan_elastic.config import locations
from titan_elastic.config.schema import Settings
from titan_elastic.corpus.files import Outage, find_files, format_of
from titan_elastic.corpus.index import index_files, peek
from titan_elastic.corpus.newcomers import sound_files
from titan_elastic.corpus.streaming import is_streamed
from titan_elastic.job.data_waits import Patience
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Input, KnownInputs, Missing, held_out_input, noting_absence, training_inputs

_C4_TEST = "tests/assets/c4_test/data.json"


def check_data(settings: Settings, *, only_new: bool = False) -> None:
    """Looks at the first document of each file, unless the run exists and so has checked them before.

    With `only_new`, it passes over the paths that the run has read, and over an outage: the worker waits for those.
    """
    folder = RunFolder(settings)
    checked, known = folder.has_run, KnownInputs(folder)
    for named, streams in _named_files(settings):
        if streams and locations.is_url(named.path):
            format_of(named.path)
        elif not (only_new and known.expects(named)):
            with contextlib.suppress(*[Outage] * only_new), noting_absence(named):
                files = find_files(named.path)
                for file in () if checked else files:
                    peek(file, named.field)
    training, validation = settings.training, settings.validation
    by_name = {
        "training": not training.file_sources and training.dataset,
        "validation": validation.enable and not validation.dataset_path and validation.dataset,
    }
    for name, dataset in by_name.items():
        if dataset == "c4_test" and not os.path.exists(_C4_TEST):
            raise Missing(
                f'{name}.dataset = "c4_test" is {_C4_TEST} in a checkout of TorchTitan, and this folder has '
                f'none. Use "pydoc", which is built in, or set {name}.dataset_path'
            )


def index_data(settings: Settings, patience: Patience) -> None:
    """Indexes the files that the run has not seen yet, and waits out an outage. Raises BadInput and Stop.

    That may take long, so it comes before any deadline runs. Held-out data that the run has read is left to the
    validator, so that it cannot keep a replica from rejoining.
    """
    folder = RunFolder(settings)
    known, training = KnownInputs(folder), training_inputs(settings)

    def index_all() -> None:
        for named, streams in _named_files(settings):
            if (streams and locations.is_url(named.path)) or (named not in training and known.expects(named)):
                continue
            with known.reading(named):
                files = find_files(named.path)
                if not (streams and is_streamed(files)):
                    look = functools.partial(index_files, field=named.field, folder=folder.data_index)
                    sound_files(look, files, run_exists=folder.has_run)

    patience.look(index_all)


def _named_files(settings: Settings) -> list[tuple[Input, bool]]:
    """Gives each path with its field, and whether it is to be streamed."""
    named = [(each, settings.dataloader.streaming) for each in training_inputs(settings)]
    return [*named, (held_out, False)] if (held_out := held_out_input(settings)) else named
