"""Keeps a replica's watcher running: the process that exports its telemetry and serves its inspector."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time

from titan_elastic.config import otlp
from titan_elastic.config.schema import Settings
from titan_elastic.history.reader import segments
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.protocol.exits import backoff
from titan_elastic.spool.memory_files import new_descriptor

_EXIT_SECONDS = 1.8
_LISTING_SECONDS = 2.0
_STEADY_SECONDS = 60.0
"""A watcher that lived this long is started again at once."""

# A trainer that was forked during Popen would inherit the pipe on whose closing Popen waits.
_starting = threading.Lock()
os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


class Watcher:
    def __init__(self, settings: Settings, watchdog_state: WatchdogState) -> None:
        since, earlier = time.time(), None
        run_dir, prefix = RunFolder(settings).path, f"replica-{settings.fault_tolerance.replica_id}-"
        with contextlib.suppress(OSError):
            earlier = in_background(lambda: list(segments(run_dir, prefix)), "listing").result(_LISTING_SECONDS)
        self._descriptors = {"watchdog_state": watchdog_state.descriptor, "notes": new_descriptor("watcher_notes")}
        self._brief = {"settings": settings.to_dict(), "earlier": earlier, "since": since, **self._descriptors}
        self._stopping = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._start(None)
        in_background(self._keep_running, "watcher")

    def stop(self) -> None:
        with _starting:
            self._stopping.set()
        if self._process and self._process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(b"stop", _EXIT_SECONDS)
            self._process.kill()

    def _start(self, last_code: int | None) -> None:
        with _starting, contextlib.suppress(OSError), os.fdopen(new_descriptor("brief"), "w+") as file:
            if self._stopping.is_set():
                return
            json.dump(self._brief | {"last_code": last_code}, file)
            file.seek(0)
            # In a session of its own: it outlives a SIGKILL of the replica by the moment that it needs to tell of it.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "titan_elastic.observe.watching", str(file.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[*self._descriptors.values(), file.fileno()],
                start_new_session=True,
            )

    def _keep_running(self) -> None:
        in_a_row = 0
        while not self._stopping.is_set():
            began, code = time.monotonic(), self._process.wait() if self._process else None
            in_a_row = 0 if time.monotonic() > began + _STEADY_SECONDS else in_a_row
            self._stopping.wait(backoff(in_a_row, first=1, longest=_STEADY_SECONDS))
            in_a_row += 1
            self._start(code)


def start_watcher(settings: Settings, watchdog_state: WatchdogState) -> Watcher | None:
    """Starts a watcher if this rank needs one.

    Rank 0's watcher exports for the whole replica. Each host has an inspector, since each pod has probes.
    """
    exports = otlp.targets(settings.telemetry) and os.environ["RANK"] == "0"
    inspects = settings.resilience.run_workload_inspector_server and os.environ["LOCAL_RANK"] == "0"
    return Watcher(settings, watchdog_state) if exports or inspects else None
