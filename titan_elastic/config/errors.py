"""The error for input that trying again cannot mend."""

import difflib
from collections.abc import Iterable


class BadInput(Exception):
    """Shown as one message with no traceback, and exit code 2."""


def nearest(name: str, known: Iterable[str]) -> str:
    spellings = {each.lower(): each for each in known}
    return spellings[difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)[0]]
