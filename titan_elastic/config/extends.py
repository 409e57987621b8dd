"""Reads a YAML file together with the files that it extends, and fills in `${VARIABLE:default}`, as Primus does."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.files import Entry, read_entries

EXTENDS = ("extends", "includes")
"""The key that names a file's bases, and its name in Primus's earlier releases."""
_MOST_FILES = 64
_VARIABLE = re.compile(r"\$\{([^:{}]++)(?::([^}]*+))?\}")


class Layer(NamedTuple):
    """The entries of one file."""

    path: Path
    entries: list[Entry]


class Reader:
    """Reads the files of one config. It notes the problems after which it can read on, and raises for the others."""

    def __init__(self) -> None:
        self.unset: list[str] = []
        """One message for each use of a variable that has no value. Its entry is left out."""
        self.missing: list[str] = []
        """One message for each base that does not exist."""
        self._files = 0

    def layers(self, path: Path, entries: list[Entry], extenders: tuple[Path, ...] = ()) -> list[Layer]:
        """Gives a file's bases and then the file itself, so that a later layer beats an earlier one."""
        entries = [filled for entry in entries if (filled := self._filled(entry))]
        chain, found = (*extenders, path), []
        for entry in (entry for entry in entries if entry.name in EXTENDS):
            for base in (path.parent / name for name in _file_names(entry)):
                if not os.path.exists(base):
                    self.missing.append(f"{entry.where}: {entry.name} names {base}, which does not exist")
                    continue
                self._check_new(base, chain, entry)
                found += self.layers(base, read_entries(base), chain)
        return [*found, Layer(path, [entry for entry in entries if entry.name not in EXTENDS])]

    def _check_new(self, base: Path, chain: tuple[Path, ...], entry: Entry) -> None:
        if os.path.realpath(base) in map(os.path.realpath, chain):
            circle = " -> ".join(map(str, (*chain, base)))
            raise BadInput(f"{entry.where}: these files extend each other in a circle: {circle}")
        self._files += 1
        if self._files > _MOST_FILES:
            raise BadInput(f"{entry.where}: a config may extend at most {_MOST_FILES} files in all")

    def _filled(self, entry: Entry) -> Entry | None:
        unset: list[str] = []

        def value_of(match: re.Match[str]) -> str:
            if (value := os.environ.get(match[1], match[2])) is None:
                unset.append(match[1])
            return value or ""

        def fill(value: Any) -> Any:
            if isinstance(value, list):
                return [fill(item) for item in value]
            if isinstance(value, dict):
                return {key: fill(item) for key, item in value.items()}
            if not isinstance(value, str):
                return value
            end = value.rfind("}") + 1  # Beyond it, each `${` would make the pattern scan to the end in vain.
            return _VARIABLE.sub(value_of, value[:end]) + value[end:]

        filled = entry._replace(value=fill(entry.value))
        self.unset += [
            f"{entry.where}: the environment variable {name:.80} is not set. Set it, or write ${{{name:.80}:DEFAULT}}"
            for name in unset
        ]
        return None if unset else filled


def _file_names(entry: Entry) -> list[str]:
    names = [entry.value] if isinstance(entry.value, str) else entry.value or []
    if not all(name and isinstance(name, str) for name in names):
        raise BadInput(f"{entry.where}: {entry.name} is {entry.value!r:.80}, and should be a list of files")
    return names
