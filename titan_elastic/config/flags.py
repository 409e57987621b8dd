"""`--section.key value` flags."""

import json
from collections.abc import Sequence
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import keys


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """Map each `section.key` to its value. A value of the wrong type stays text, for the schema to refuse."""
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            groups.append((name.replace("-", "_"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise BadInput(f"Unexpected argument {word!r}. Settings are given as --section.key VALUE")
    known = keys()
    values: dict[str, Any] = {}
    for name, words in groups:
        kind = known[name].annotation if name in known else str
        positive = name.removeprefix("no_").replace(".no_", ".")
        if name not in known and positive in known and known[positive].annotation is bool and not words:
            values[positive] = False
        elif get_origin(kind) is list:
            values[name] = _convert(kind, _items(words))
        elif len(words) > 1:
            raise BadInput(f"--{name} takes one value, and got {len(words)}: {' '.join(words)}")
        elif words:
            values[name] = _convert(kind, words[0])
        elif kind is bool or (name not in known and name not in ("job.config_file", "fault_tolerance.timeout")):
            values[name] = True
        else:
            raise BadInput(f"--{name} needs a value")
    return values


def _items(words: list[str]) -> list[Any]:
    text = ",".join(words)
    try:
        return list(json.loads(text)) if text.startswith("[") else [item for item in text.split(",") if item]
    except ValueError:
        return [item.strip() for item in text.strip("[]").split(",")]


def _convert(kind: Any, text: Any) -> Any:
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    for candidate in (None, text) if text in ("none", "None") else (text,):
        try:
            return adapter.validate_python(candidate)
        except ValidationError as error:
            if any(problem["type"].startswith(("greater", "less")) for problem in error.errors()) and isinstance(
                text, str
            ):
                return int(text) if text.lstrip("-").isdecimal() else float(text)  # So that the range is what is named.
    return text
