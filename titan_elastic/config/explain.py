"""Words the problems that the schema finds in the settings."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from titan_elastic.config.files import Entry

COMMAND_LINE = "the command line"
_PATTERNS = {
    "activation_checkpoint.selective_ac_option": "'op', or a whole number from 1 to 999999",
    "telemetry.endpoint": "a URL that begins with http:// or https://",
}
"""In words, what each key takes that the schema checks with a pattern."""


def at(entry: Entry | None) -> str:
    """Gives the start of a message about an entry: its file and line."""
    return f"{entry.where}: " if entry and entry.where != COMMAND_LINE else ""


def explain(error: ValidationError, entries: Mapping[str, Entry]) -> list[tuple[str, str]]:
    """Gives each problem as its key, or its section if it is across keys, and a message."""
    by_place: dict[tuple[Any, ...], list[Any]] = {}
    for problem in error.errors():
        in_table = problem["loc"][:2] == ("training", "dataset_mix")
        by_place.setdefault(problem["loc"][: 4 if in_table else 2], []).append(problem)
    named = ((".".join(place[:2]), problems) for place, problems in by_place.items())
    return [(name, _explain_key(name, problems, entries)) for name, problems in named]


def _explain_key(name: str, problems: list[Any], entries: Mapping[str, Entry]) -> str:
    first = problems[0]
    if first["type"] == "value_error":
        message: str = first["msg"].removeprefix("Value error, ")
        return at(entries.get(message.split()[0])) + message
    if name == "training.dataset_mix" and len(first["loc"]) > 2:
        return f"{at(entries.get(name))}{_explain_table(name, first)}"
    # A key that takes one of several types has a problem for each.
    wanted = dict.fromkeys(_wanted(name, problem) for problem in problems)
    return f"{at(entries.get(name))}{name} is {first['input']!r:.80}, and should be {' or '.join(wanted)}"


def _explain_table(name: str, problem: Any) -> str:
    """Says what is wrong with one key of one table in a list of them."""
    table = f"entry {problem['loc'][2] + 1} of {name}"
    if len(problem["loc"]) == 3:
        return f"{table} is {problem['input']!r:.80}, and should be a table with a path and a weight"
    key = problem["loc"][3]
    if problem["type"] == "missing":
        return f"{table} has no {key} (it has {', '.join(problem['input']) or 'no key':.80})"
    if problem["type"] == "extra_forbidden":
        return f"{table} has the unknown key {key:.80}. It takes path, weight and field"
    return f"{key} in {table} is {problem['input']!r:.80}, and should be {_wanted(name, problem)}"


def _wanted(name: str, problem: Any) -> str:
    """Gives the words that follow "should be"."""
    match problem["type"]:
        case "string_too_short":
            return "some text"
        case "too_short":
            return f"a list of {problem['ctx']['min_length']} or more"
        case "string_pattern_mismatch":
            return _PATTERNS.get(name, f"text that matches {problem['ctx']['pattern']}")
    return str(problem["msg"]).removeprefix("Input should be ")
