"""Parses `--section.key value` flags."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.values import alternatives, is_list


class Flags(NamedTuple):
    values: dict[str, Any]
    """Each `section.key` with its text, or with its truth where it is a bare boolean."""
    malformed: dict[str, str]
    """Each key that has too few or too many values, with a message."""


def parse_flags(argv: Sequence[str], kinds: Mapping[str, Any]) -> Flags:
    """Reads a command line. `kinds` has the keys' types."""
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            groups.append((name.replace("-", "_"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise BadInput(f"Unexpected argument {word!r}. Settings are given as --section.key VALUE")
    values: dict[str, Any] = {}
    malformed = {}
    for name, words in groups:
        positive = name.removeprefix("no_").replace(".no_", ".")
        if name not in kinds and _is_switch(kinds.get(positive)) and not words:
            values[positive] = False
        elif name not in kinds:
            values[name] = " ".join(words) or True
        elif _is_switch(kinds[name]) and not words:
            values[name] = True
        elif is_list(kinds[name], depth=2) and not "".join(words).startswith("["):
            values[name] = words if [word.lower() for word in words] != ["none"] else "none"
        elif is_list(kinds[name]):
            values[name] = ",".join(word.removesuffix(",") for word in words)
        elif len(words) > 1 and kinds[name] is not object:
            malformed[name] = f"--{name} takes one value, and got {len(words)}: {' '.join(words)}"
        elif words:
            values[name] = " ".join(words)
        else:
            malformed[name] = f"--{name} needs a value"
    return Flags(values, malformed)


def _is_switch(kind: Any) -> bool:
    return kind is object or bool in alternatives(kind)
