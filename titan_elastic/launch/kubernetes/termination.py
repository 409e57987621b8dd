"""A container's termination message, which the kubelet copies into the pod's status."""

import contextlib
from pathlib import Path
from typing import get_args

from titan_elastic.job.outcome import outcome_text
from titan_elastic.protocol.exits import Exit, Outcome

_PATH = Path("/dev/termination-log")
_MOST_BYTES = 2000
"""The kubelet keeps only the end of a long message, and the reason is at the start."""


def write_termination(why: Exit, path: Path = _PATH) -> None:
    """Writes the three lines of an outcome file. Outside a pod there is no such file, and nothing is written."""
    text = outcome_text(why).encode(errors="replace")
    with contextlib.suppress(OSError), path.open("r+b") as file:
        file.write(text[:_MOST_BYTES].decode(errors="ignore").encode())


def read_termination(text: str) -> tuple[str, str] | None:
    """Gives the reason and the message, if `write_termination` wrote the text."""
    outcome, reason, message = [*text.split("\n", 2), "", ""][:3]
    return (reason, message.strip()) if outcome in get_args(Outcome) else None
