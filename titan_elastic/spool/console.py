"""Prints a replica's own lines, with the time as TorchTitan's have it."""

import sys
import time
from typing import Literal, TextIO

Level = Literal["INFO", "WARNING", "ERROR"]


def say(level: Level, text: str, stream: TextIO | None = None) -> None:
    """Prints a line, by default to stdout. It is one write, so that the lines of several ranks do not mix."""
    stream = stream or sys.stdout
    stream.write(line(level, text))
    stream.flush()


def line(level: Level, text: str) -> str:
    now = time.time()
    moment = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"
    label = "error:" if level == "ERROR" else f"{level} -"  # Every command's errors begin so, and scripts look for it.
    return f"[elastic] {moment} - {label} {text}\n"
