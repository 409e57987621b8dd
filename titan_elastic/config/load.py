"""Turns a config file and flags into checked settings. A flag beats the file, and the file beats the default."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from titan_elastic.config import environment, names, primus, retired
from titan_elastic.config.errors import MOST_PROBLEMS, BadInput, refuse
from titan_elastic.config.explain import COMMAND_LINE, at, explain
from titan_elastic.config.files import Entry
from titan_elastic.config.flags import Flags, parse_flags
from titan_elastic.config.models import OTHER_MODEL_ARGUMENTS
from titan_elastic.config.resolve import contradictions
from titan_elastic.config.schema import Settings, Sources
from titan_elastic.config.values import convert

_TIMEOUT_MS = "fault_tolerance.process_group_timeout_ms"
_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000}
_MIX = "training.dataset_mix"
_CONVERTERS = "model.converters"


class _Problems:
    """The problems found so far, so that they can be told all at once."""

    def __init__(self, file: primus.ConfigFile) -> None:
        self.messages = list(file.problems)
        self._doubts_all = not file.whole
        self._doubtful: set[str] = set()

    def add(self, message: str, *keys: str) -> None:
        """Notes a problem, and the keys that lack the value which the user meant because of it."""
        self.messages.append(message)
        self._doubtful.update(keys)
        if len(self.messages) > MOST_PROBLEMS:
            refuse(self.messages)

    def add_unless_caused(self, messages: Iterable[str]) -> None:
        """Notes problems across keys, but for those that name a key with a problem of its own."""
        self.messages += [message for message in messages if not self.doubts(message)]

    def doubts(self, text: str) -> bool:
        return self._doubts_all or any(key in text for key in self._doubtful)


def named_recipe(argv: Sequence[str]) -> tuple[str, str] | None:
    flags = _flags(argv).values
    if ("module" in flags) != ("config" in flags):
        raise BadInput(
            "A Python recipe needs both --module MODULE and --config FUNCTION. For a file, use --job.config_file"
        )
    return (flags["module"], flags["config"]) if "module" in flags else None


def load_settings(argv: Sequence[str], recipe: Mapping[str, Any] | None = None, more: Iterable[Entry] = ()) -> Settings:
    """Builds the settings from a command line and the config file that it names. Raises BadInput with all problems.

    `recipe` has the values that a Python recipe implies. They stand in for the defaults, and `more` beats them.
    """
    flags, malformed = _flags(argv)
    path = flags.pop("job.config_file", None)
    file = primus.read_config_file(Path(path)) if path else primus.ConfigFile()
    problems = _Problems(file)
    for name, message in malformed.items():
        problems.add(message, names.proper(name))
    entries: dict[str, Entry] = {}
    for layer in [*([each] for each in more), *file.layers]:
        entries |= _checked(layer, problems)
    entries |= _checked(_from_scheduler(entries, problems), problems)
    given = (Entry(name, value, COMMAND_LINE) for name, value in flags.items() if name not in ("module", "config"))
    entries |= _checked(given, problems)
    if path is None and recipe is None:
        refuse([*problems.messages, "Name a config file with --job.config_file FILE, such as configs/demo.toml"])
    sources = _sort_out(entries, file, problems)
    values = dict(recipe or {}) | {name: entries[name].value for name in sources.given}
    return _validated(values, entries, problems).having(sources)


def _flags(argv: Sequence[str]) -> Flags:
    """Reads the flags. Raises BadInput if one that names the config is malformed, since the rest builds on that."""
    former = {old: names.kinds()[new] for old, new in retired.MOVED.items()}
    flags = parse_flags(argv, names.kinds() | former | {"module": str, "config": str})
    if flags.malformed.keys() & {"job.config_file", "module", "config"}:
        refuse(flags.malformed.values())
    return flags


def _validated(values: dict[str, Any], entries: dict[str, Entry], problems: _Problems) -> Settings:
    """Builds the settings. If there are problems, it looks for more among the keys that are right, and raises."""
    try:
        settings = _build(values)
    except ValidationError as error:
        wrong = _note_invalid(error, values, entries, problems)
        try:
            settings = _build({name: value for name, value in values.items() if name not in wrong})
        except ValidationError as further:
            problems.add_unless_caused(message for _, message in explain(further, entries))
            settings = Settings()
    if problems.messages:
        problems.add_unless_caused(contradictions(settings))  # Otherwise `resolve` tells them, when more is known.
    refuse(problems.messages)
    return settings


def _note_invalid(
    error: ValidationError, values: dict[str, Any], entries: dict[str, Entry], problems: _Problems
) -> set[str]:
    """Notes what the schema refuses, and gives the keys to leave out so that it accepts the others."""
    wrong: set[str] = set()
    for name, message in explain(error, entries):
        scope = "model" if name in ("model.name", "model.flavor") else name  # The rest of it depends on these two.
        keys = {key for key in values if scope in (key, key.split(".")[0])}
        if name == "model.flavor":
            is_caused = problems.doubts("model.name")
        else:
            is_caused = "." not in name and problems.doubts(message)
        if not is_caused:
            problems.add(message, *keys)
        wrong |= keys
    return wrong


def _build(values: dict[str, Any]) -> Settings:
    sections: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, key = name.split(".")
        sections.setdefault(section, {})[key] = value
    return Settings.model_validate(sections)


def _from_scheduler(entries: dict[str, Entry], problems: _Problems) -> list[Entry]:
    """Gives the replica's id and the group's size from the environment.

    A file is shared by all replicas, so the environment's id beats its own.
    """
    keys = {"fault_tolerance.replica_id": environment.REPLICA_ID, "fault_tolerance.group_size": environment.GROUP_SIZE}
    found = [Entry(name, os.environ[source], source) for name, source in keys.items() if os.environ.get(source)]
    for name, value, source in found:
        if source == environment.GROUP_SIZE and name in entries and str(entries[name].value) not in ("0", value):
            problems.add(f"{entries[name].where}: {name} is {entries[name].value}, and {source} is {value}", name)
    return found


def _checked(entries: Iterable[Entry], problems: _Problems) -> dict[str, Entry]:
    """Gives one source's entries by their proper names, with values converted to their key's type where they can be."""
    found: dict[str, Entry] = {}
    for written in entries:
        name, value = names.proper(written.name), written.value
        if value is None and names.is_section(name):
            continue
        if name not in names.kinds() and not primus.is_own(name, value):
            _note_unknown(written, problems)
            continue
        if name == names.TIMEOUT and (value := _milliseconds(value)) is None:
            wanted = 'a number and a unit (ms, s, m or h), such as "10s" or "500ms"'
            problems.add(f"{at(written)}{name} = {written.value!r:.80} needs {wanted}", _TIMEOUT_MS)
            continue
        name = _TIMEOUT_MS if name == names.TIMEOUT else name
        entry = Entry(name, convert(names.kinds().get(name, object), value), written.where)
        if (first := found.setdefault(name, entry)) is not entry and first.value != entry.value:
            problems.add(
                f"{at(entry)}{written.name} and {name} in {first.where} are the same setting, and disagree", name
            )
    return found


def _note_unknown(entry: Entry, problems: _Problems) -> None:
    name = entry.name
    if name.startswith(f"{_MIX}."):
        problems.add(
            f"{at(entry)}{_MIX} is a list, with a path and a weight in each entry. "
            f'Begin each entry with [[{_MIX}]] in TOML, and with "- " in YAML'
        )
    elif name.startswith("model.") and name.split(".")[1] in OTHER_MODEL_ARGUMENTS:
        problems.add(
            f"{at(entry)}{name} changes the model in a way that no setting can. Describe the model in a config.json "
            "for model.from_config, or write a Python recipe"
        )
    elif names.is_section(name):
        problems.add(f"{at(entry)}{name} is a section, and should hold keys, not {entry.value!r:.80}")
    elif meant := names.guess(name):
        problems.add(f"Unknown setting {name} in {entry.where}. Did you mean {meant}?", meant)
    else:
        problems.add(f"Unknown setting {name} in {entry.where}")


def _sort_out(entries: dict[str, Entry], file: primus.ConfigFile, problems: _Problems) -> Sources:
    """Tells the settings from the keys that have no effect. It rewrites the entries that mix the two."""
    given, inert, own = [], {}, list(file.own)
    warnings = [*file.warnings, _spread_experts(entries)]
    if (converters := entries.get(_CONVERTERS)) and isinstance(converters.value, list):
        others = [name for name in converters.value if name != primus.CONVERTER]
        own += [f"the converter {primus.CONVERTER}"] * (others != converters.value)
        entries[_CONVERTERS] = converters._replace(value=others)
    for name, entry in entries.items():
        if primus.is_own(name, entry.value):
            own.append(name)
        elif name in retired.RETIRED:
            inert[name] = entry.value
            try:
                warnings.append(retired.objection(name, entry.value))
            except BadInput as error:
                problems.add(f"{at(entry)}{error}")
        else:
            given.append(name)
    return Sources(tuple(given), inert, tuple(filter(None, [*warnings, primus.warning(own, entries)])))


def _spread_experts(entries: dict[str, Entry]) -> str | None:
    """Gives whole experts to the ranks among which TorchTitan 0.2 would split each one, and gives a warning."""
    keys = [f"parallelism.{kind}_parallel_degree" for kind in ("expert_tensor", "tensor", "expert")]
    split, tensor, spread = (entries[key].value if key in entries else 1 for key in keys)
    if not (type(split) is type(spread) is int and split == tensor and split > 1 and spread > 0):
        return None
    entries[keys[2]] = Entry(keys[2], spread * split, entries.pop(keys[0]).where)
    return (
        f"{keys[0]} = {split} became {keys[2]} = {spread * split}. TorchTitan 0.4 never splits an expert, so the same "
        "ranks hold whole ones"
    )


def _milliseconds(text: Any) -> int | None:
    match = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*([a-z]+)\s*", str(text).lower())
    return round(float(match[1]) * _UNIT_MS[match[2]]) if match and match[2] in _UNIT_MS else None
