"""Gets every thread's stack from a process that may be stuck."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

from titan_elastic import spool

DUMP = signal.SIGRTMIN + 2


def of_this_process() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)} (most recent call last):\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )


def dump_file(run_dir: Path, replica: int, rank: int) -> Path:
    return run_dir / "stacks" / f"replica-{replica}-rank-{rank}-asked.txt"


def dump_on_signal(path: Path) -> None:
    """Has a signal write every thread's stack to `path`, for a process whose GIL is never let go.

    The dump reads frames without a lock, so it is only safe then.
    """
    signal.signal(DUMP, signal.SIG_IGN)
    spool.replace(path, "", 0o600)
    with contextlib.suppress(OSError), spool.output_to(path) as output:
        pipe = os.dup(output)
        os.set_blocking(pipe, False)
        faulthandler.register(DUMP, pipe, all_threads=True)
