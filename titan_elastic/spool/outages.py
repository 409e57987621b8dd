"""Applies the outages of `--fault stall` and `--fault ioerror` to a process. It needs no root.

A file in the launcher's folder describes each outage, which so outlasts a restart, as a real one does. An audit hook
applies it to every call that opens, lists, makes, renames or removes something. The writer process imports this
module, so it uses only the standard library.
"""

import errno
import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from titan_elastic.spool.files import write_whole

FOLDER = "_TITAN_ELASTIC_OUTAGES"
"""The environment variable that names a replica's folder of outages. It is only set where some are planned."""
_CALLS = {"open", *(f"os.{call}" for call in ("listdir", "scandir", "mkdir", "rename", "remove", "rmdir", "truncate"))}
_CODE = (".py", ".pyc", "__pycache__")
_KINDS = ("stall", "ioerror")


def begin(folder: Path, kind: str, seconds: float, roots: list[str]) -> None:
    """Makes all that is under `roots` hang or fail, for the processes that have this folder of outages."""
    write_whole(folder / kind, json.dumps({"until": time.monotonic() + seconds, "roots": roots}))


@functools.cache
def expose() -> None:
    """Lets outages strike this process and its forks. If none are planned, it does nothing."""
    if folder := os.environ.get(FOLDER):
        sys.addaudithook(functools.partial(_before_call, Path(folder)))


def _before_call(folder: Path, call: str, arguments: tuple[Any, ...]) -> None:
    if call not in _CALLS or not isinstance(arguments[0], str | bytes | os.PathLike):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))
    if path.startswith(str(folder.parent)) or path.endswith(_CODE):
        return
    for kind in filter(lambda kind: (folder / kind).exists(), _KINDS):
        outage = json.loads((folder / kind).read_text())
        if (left := outage["until"] - time.monotonic()) > 0 and any(map(Path(path).is_relative_to, outage["roots"])):
            if kind == "ioerror":
                raise OSError(errno.EIO, os.strerror(errno.EIO), path)
            time.sleep(left)
