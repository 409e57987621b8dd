"""The public Python interface: one function, for TorchTitan recipes."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from titan_elastic.config.errors import refuse
from titan_elastic.config.files import Entry
from titan_elastic.config.primus import ConfigFile, read_config_file
from titan_elastic.config.versions import check_versions

if TYPE_CHECKING:
    from titan_elastic.titan.python_recipes import TrainerConfig

__all__ = ["make_elastic"]


def make_elastic(
    config: "TrainerConfig", config_file: str | os.PathLike[str] | None = None, **sections: Mapping[str, object]
) -> "TrainerConfig":
    """Gives a `Trainer.Config` that trains as one replica of an elastic job, also under stock `torchtitan.train`.

    `sections` are those of a config file, such as `checkpoint={"enable": True}`, and beat `config_file`.
    `fault_tolerance.enable` is true unless they say otherwise.
    """
    check_versions()
    from titan_elastic.launch.worker import work
    from titan_elastic.titan.python_recipes import hand_over

    where = "the call of make_elastic"
    file = read_config_file(Path(config_file)) if config_file else ConfigFile()
    refuse(file.problems)
    for message in file.warnings:
        warnings.warn(message, stacklevel=2)
    entries = [Entry("fault_tolerance.enable", True, where), *(entry for layer in file.layers for entry in layer)]
    entries += [Entry(f"{name}.{key}", value, where) for name, keys in sections.items() for key, value in keys.items()]
    return hand_over(config, entries, work)
