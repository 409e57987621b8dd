"""Reads Primus's experiment files, and tells Primus's own parts from the settings.

An experiment names a file of defaults and a model file in its checkout, and overrides them.
"""

import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from titan_elastic.config import names
from titan_elastic.config.errors import BadInput, near, refuse
from titan_elastic.config.extends import EXTENDS, Layer, Reader
from titan_elastic.config.files import Entry, is_yaml, read_entries
from titan_elastic.config.values import convert

CONVERTER = "primus_turbo"
_MODULE = "modules.pre_trainer"
_OVERRIDES = f"{_MODULE}.overrides"
_MODULE_KEYS = ("framework", "config", "model", "name", "overrides")
_MOCK_DATA = "training.mock_data"
_OWN = (
    "extends",  # Where it is not followed, as in a TOML file.
    "trainable",
    "sink_level",
    "file_sink_level",
    "stderr_sink_level",
    "optimizer.use_triton_fused_adam",
    _MOCK_DATA,
)


class ConfigFile(NamedTuple):
    """What a config file says, with all the files that it names."""

    layers: Sequence[list[Entry]] = ()
    """A later layer beats an earlier one."""
    own: Sequence[str] = ()
    """The names of Primus's own parts that are left out of the layers."""
    problems: Sequence[str] = ()
    warnings: Sequence[str] = ()
    whole: bool = True
    """False if one of the files is missing. It might have set any key, so the keys can be judged only one by one."""


def read_config_file(path: Path) -> ConfigFile:
    """Reads any config file. One in YAML that has `modules` or `extends` is read as Primus reads it."""
    entries = read_entries(path)
    if not is_yaml(path) or not any(entry.name in EXTENDS or _top(entry) == "modules" for entry in entries):
        return ConfigFile([entries])
    reader = Reader()
    layers = reader.layers(path.expanduser(), entries)
    if any(_top(entry) == "modules" for layer in layers for entry in layer.entries):
        return _experiment(layers, reader)
    found = ConfigFile([layer.entries for layer in layers], problems=reader.unset)
    # A copy of Primus's defaults still names its neighbours in the checkout, and has always loaded without them.
    neighbours = all(re.search(r"\b(module_base|quantize)\.yaml, which", missing) for missing in reader.missing)
    # So has one with other bases. It has Primus's own keys, and must name its model, or the debug model would train.
    is_a_copy = any(is_own(name, value) for name, value, _ in entries if name not in EXTENDS)
    if neighbours or (is_a_copy and {"model.name", "model.flavor"} <= {name for name, value, _ in entries if value}):
        return found._replace(warnings=[f"{missing}, and so is left out" for missing in reader.missing])
    return found._replace(problems=[*reader.missing, *reader.unset], whole=False)


def is_own(name: str, value: Any) -> bool:
    """Says whether a key belongs to Primus itself, and not to TorchTitan."""
    if name in ("experimental.custom_args_module", "job.custom_config_module"):
        return str(value).startswith("primus.")
    return name in _OWN or name.startswith(("primus_", "primus."))


def warning(own: Iterable[str], entries: Mapping[str, Entry]) -> str | None:
    """Gives the one warning that names all of Primus's own parts."""
    parts = list(dict.fromkeys(name.split(".")[0] if name.startswith("primus") else name for name in own))
    if not parts:
        return None
    sentences = [f"These are Primus's own, and have no effect: {', '.join(parts)}"]
    if any(CONVERTER in part for part in parts):
        sentences.append("TorchTitan's own kernels run, and none in FP8")
    if _MOCK_DATA in entries and convert(bool, entries[_MOCK_DATA].value) is True:
        sentences.append("The data is not mocked, so the real data set is read")
    return ". ".join(sentences)


def _experiment(layers: list[Layer], reader: Reader) -> ConfigFile:
    written = {entry.name: entry for layer in layers for entry in layer.entries}
    try:
        _check_module(written, layers[-1].path)
    except BadInput as error:
        refuse([*reader.missing, *reader.unset, str(error)])
    defaults, model = (_preset(written, key, layers, reader) for key in ("config", "model"))
    found, problems = [], [*reader.missing, *reader.unset]
    own: list[str] = []
    for layer in defaults:  # Primus's releases add keys here, which the user has not asked for.
        unknown = {name: None for name, value, _ in layer.entries if not (is_own(name, value) or _is_like_ours(name))}
        found.append([entry for entry in layer.entries if entry.name not in unknown])
        own += unknown
    found += [layer.entries for layer in model]
    for layer in layers:
        overrides, beside = [], []
        for entry in layer.entries:
            key = entry.name.removeprefix(f"{_MODULE}.")
            if entry.name.startswith(f"{_OVERRIDES}."):
                overrides.append(entry._replace(name=entry.name.removeprefix(f"{_OVERRIDES}.")))
            elif key == entry.name:
                if _is_like_ours(entry.name) or names.is_section(_top(entry)) or near(_top(entry), names.sections()):
                    beside.append(entry)
                else:
                    own.append(".".join(entry.name.split(".")[: 2 if _top(entry) == "modules" else 1]))
            elif key == "overrides" and entry.value is not None:
                problems.append(f"{entry.where}: {_OVERRIDES} should be a mapping of sections")
            elif key not in _MODULE_KEYS and f"{_MODULE}.config" in written:
                problems.append(f"{entry.where}: {entry.name} is not read by Primus. Settings go under {_OVERRIDES}")
            elif key not in _MODULE_KEYS:  # Primus exports an experiment with the settings merged into its module.
                overrides.append(entry._replace(name=key))
        found += [overrides, beside]
    return ConfigFile(found, own, problems, whole=not reader.missing)


def _check_module(written: Mapping[str, Entry], path: Path) -> None:
    if not any(name.startswith(f"{_MODULE}.") for name in written):
        raise BadInput(f"{path} is a Primus experiment with no {_MODULE}, the only module that can be trained")
    if not (framework := written.get(f"{_MODULE}.framework")):
        raise BadInput(f"{path} has no {_MODULE}.framework, which must be torchtitan")
    if str(framework.value).strip().lower() != "torchtitan":
        raise BadInput(
            f"{framework.where}: this experiment is for {framework.value!r:.80}. Only those for torchtitan can be read"
        )
    if f"{_MODULE}.config" in written and f"{_MODULE}.model" not in written:
        raise BadInput(f"{path} has no {_MODULE}.model, which names a file such as llama3.1_8B.yaml")


def _preset(written: Mapping[str, Entry], key: str, layers: list[Layer], reader: Reader) -> list[Layer]:
    """Reads the file that the module's `config` or `model` names. Notes it in `reader` if it is missing."""
    if not (entry := written.get(f"{_MODULE}.{key}")):
        return []
    if not entry.value or not isinstance(entry.value, str):
        raise BadInput(f"{entry.where}: {entry.name} is {entry.value!r:.80}, and should be the name of a file")
    name = entry.value if is_yaml(Path(entry.value)) else f"{entry.value}.yaml"
    if not (presets := _presets(layers)) and not os.path.isabs(name):
        reader.missing.append(
            f"{layers[-1].path} is a Primus experiment, and no folder above it holds primus/configs, where the files "
            "that it names are. Keep it in Primus's checkout, or let it extend an experiment that is there"
        )
        return []
    path = (presets or Path()) / ("modules" if key == "config" else "models") / "torchtitan" / name
    if not os.path.exists(path):
        meant = near(path.name, glob.glob("*.y*ml", root_dir=path.parent)) if os.path.isdir(path.parent) else None
        hint = f". Did you mean {meant}?" if meant else ""
        reader.missing.append(f"{entry.where}: {entry.name} names {path}, which does not exist{hint}")
        return []
    if not (entries := read_entries(path)):
        raise BadInput(f"{entry.where}: {entry.name} names {path}, which is empty")
    return reader.layers(path, entries)


def _presets(layers: list[Layer]) -> Path | None:
    """Finds `primus/configs` in the checkout that holds the experiment, or else one of its bases."""
    files = (Path(locate(layer.path)) for layer in reversed(layers) for locate in (os.path.abspath, os.path.realpath))
    folders = (above / "primus" / "configs" for file in files for above in file.parents)
    return next(filter(os.path.isdir, folders), None)


def _is_like_ours(name: str) -> bool:
    return names.proper(name) in names.kinds() or names.is_section(name) or names.guess(name) is not None


def _top(entry: Entry) -> str:
    return entry.name.split(".")[0]
