"""The error for input that trying again cannot mend."""

import difflib
from collections.abc import Iterable

MOST_PROBLEMS = 50
_COMPARED = 200
_NEAR, _NEAR_IF_SHORT, _SHORT = 0.8, 0.75, 4


class BadInput(Exception):
    """An error in the user's input. It is shown as one message with no traceback, and exit code 2."""


def refuse(problems: Iterable[str]) -> None:
    """Raises one BadInput that lists all the problems, if there are any."""
    found = list(dict.fromkeys(problems))
    if len(found) == 1:
        raise BadInput(found[0])
    if found:
        count = f"more than {MOST_PROBLEMS}" if len(found) > MOST_PROBLEMS else len(found)
        raise BadInput("\n  - ".join([f"The settings have {count} problems:", *found[:MOST_PROBLEMS]]))


def near(name: str, known: Iterable[str]) -> str | None:
    """Gives the known name that `name` may be a misspelling of. Only starts are compared: difflib's work is cubic."""
    spellings = {each[:_COMPARED].lower(): each for each in known}
    cutoff = _NEAR_IF_SHORT if len(name) <= _SHORT else _NEAR  # So that one slip counts as near in a short name too.
    matches = difflib.get_close_matches(name[:_COMPARED].lower(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None
