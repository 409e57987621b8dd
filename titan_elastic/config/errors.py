"""The error for input that trying again cannot mend."""

import difflib
from collections.abc import Iterable

MOST_PROBLEMS = 50
_COMPARED = 200
_NEAR = 0.75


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


def nearest(name: str, known: Iterable[str]) -> str:
    """Gives the known name that is most like `name`, however little."""
    return _alike(name, known, 0)[0]


def near(name: str, known: Iterable[str]) -> str | None:
    """Gives the known name of which `name` may be a misspelling."""
    return next(iter(_alike(name, known, _NEAR)), None)


def _alike(name: str, known: Iterable[str], cutoff: float) -> list[str]:
    """Only the names' starts are compared, since difflib's work is cubic."""
    spellings = {each[:_COMPARED].lower(): each for each in known}
    return [spellings[each] for each in difflib.get_close_matches(name[:_COMPARED].lower(), spellings, 1, cutoff)]
