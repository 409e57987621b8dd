"""Keeps a command from ending before its replicas' history is written.

A writer outlives its replica, but not the container or the scheduler's job, which end with the command.
"""

import math
import sys
import time
from collections.abc import Callable

from titan_elastic.spool.console import say
from titan_elastic.spool.unwritten import Unwritten
from titan_elastic.spool.writer import LINGER_SECONDS

_POLL_SECONDS = 0.02
_QUIET_SECONDS = 1.0


def wait_for_last_writes(unwritten: Unwritten, signalled: Callable[[], object], after_signal: float) -> bool:
    """Waits for as long as the writers try, or for `after_signal` seconds once `signalled`. Says whether all is in."""
    began, signalled_at, told = time.monotonic(), math.inf, False
    while unwritten.any:
        now = time.monotonic()
        signalled_at = min(signalled_at, now) if signalled() else math.inf
        # Sooner than the writers give up, which would look as if they were done.
        left = min(began + 0.9 * LINGER_SECONDS, signalled_at + after_signal) - now
        if left <= 0:
            say("WARNING", "The run folder is still away, and lacks the end of the history", sys.stderr)
            return False
        if now > began + _QUIET_SECONDS and not told:
            told = True
            say("INFO", f"Waiting up to {left:.0f} s for the run folder to take the end of the history", sys.stderr)
        time.sleep(_POLL_SECONDS)
    return True
