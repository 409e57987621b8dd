"""Puts the reason for a rank's exit below the traceback that stock torchrun prints after a failure or a signal."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from titan_elastic import spool
from titan_elastic.spool.console import say

_OUR_TORCHRUN = "titan_elastic.runtime.torchrun"
_REPEAT = "import select, sys; select.select([sys.stdin], [], [], 30)[0] and print(sys.argv[1])"
"""A program that prints its argument if the process whose pidfd is its stdin ends within 30 s."""


def explain_failure(message: str) -> None:
    """Leaves the message where torchrun looks for a rank's error. It ends its own output with that."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()))}
        spool.replace(Path(path), json.dumps({"message": {"message": message, "extraInfo": details}}))


def repeat_after_torchrun(line: str) -> None:
    """Has the line printed once more when torchrun has ended. After a signal, torchrun reads no rank's error."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    with contextlib.suppress(OSError, AttributeError, psutil.Error):  # Not every kernel or Python has pidfds.
        if _OUR_TORCHRUN not in psutil.Process(os.getppid()).cmdline():
            with open(os.pidfd_open(os.getppid())) as torchrun:
                say("INFO", line, stamped := io.StringIO())
                command = [sys.executable, "-I", "-S", "-c", _REPEAT, stamped.getvalue().rstrip()]
                subprocess.Popen(command, stdin=torchrun, start_new_session=True)
