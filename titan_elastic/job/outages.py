"""Lets a process that holds no state yet wait out an outage of the run folder."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings
from titan_elastic.corpus.files import Outage
from titan_elastic.job.background import brief, in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.stalls import storage_wait
from titan_elastic.protocol.exits import Exit, Stop, backoff
from titan_elastic.spool.console import say

T = TypeVar("T")
_OF_STORAGE = {errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EREMOTEIO}
_OF_A_CONNECTION = {errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ECONNABORTED}
_POLL_SECONDS = 0.2
_SLOW_SECONDS = 5.0


def storage_error(error: BaseException | None) -> OSError | None:
    """Finds, among an error and its causes, one that says that storage failed. A wrong path or permission does not."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, OSError) and (
            error.errno in _OF_STORAGE or (error.errno in _OF_A_CONNECTION and error.filename)
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


def outage_behind(error: BaseException, run_dir: Path) -> str | None:
    """Describes the outage that may have caused an error. Much code takes a failing file for a missing one."""
    if found := storage_error(error):
        return brief(found)
    answer = in_background(lambda: probe(run_dir), "run-folder")
    if not wait([answer], _SLOW_SECONDS).done:
        return f"{run_dir} does not answer"
    return brief(failure) if (failure := answer.exception()) else None


def unavailable(trouble: str, setting: str = "fault_tolerance.quorum_timeout_seconds") -> Exit:
    message = f"Storage stayed out of reach for {setting}: {trouble}"
    return Exit(outcome="failed", reason="storage_unavailable", message=message)


class StorageWait:
    """One wait for storage, which lasts `fault_tolerance.quorum_timeout_seconds` at most.

    A signal ends it like any other part of a start: `Signals` exits at once where there is no state.
    """

    def __init__(self, settings: Settings) -> None:
        self._run_dir = RunFolder(settings).path
        self._seconds = settings.fault_tolerance.quorum_timeout_seconds
        self._since: float | None = None
        self._failures = 0
        self._told = False

    def outlast(self, call: Callable[[], T]) -> T:
        """Gives what `call` gives, once the run folder answers. A call that storage fails is made again.

        It may take any time, as long as it is not stuck in a file system. Raises Stop.
        """
        while True:
            try:
                self._run(lambda: probe(self._run_dir), is_quick=True)
                return self._run(call, is_quick=False)
            except Outage:  # Of the data, which has had its own wait.
                raise
            except (OSError, BadInput) as error:
                if not (trouble := outage_behind(error, self._run_dir)):
                    raise
            self.back_off(trouble)

    def back_off(self, trouble: str) -> None:
        """Pauses after a failed attempt. Raises Stop."""
        self.note(trouble)
        self._failures += 1
        time.sleep(backoff(self._failures, first=0.25, longest=2))

    def note(self, trouble: str) -> None:
        """Notes that storage is still away. Raises Stop once that has lasted too long."""
        self._since = self._since or time.monotonic()
        self._check(trouble, self._since)

    def _check(self, trouble: str, since: float) -> None:
        if time.monotonic() > since + self._seconds:
            raise Stop(unavailable(trouble))
        if not self._told:
            self._told = True
            say("WARNING", f"Waiting up to {self._seconds:g} s for storage: {trouble}", sys.stderr)

    def _run(self, call: Callable[[], T], *, is_quick: bool) -> T:
        threads: list[int] = []

        def run() -> T:
            threads.append(threading.get_native_id())
            return call()

        future, stuck_in, since = in_background(run, "start"), None, 0.0
        while not wait([future], _POLL_SECONDS).done:
            now_in = str(self._run_dir) if is_quick else storage_wait(os.getpid(), threads[0]) if threads else None
            if now_in != stuck_in:
                stuck_in, since = now_in, time.monotonic()
            if stuck_in and time.monotonic() > since + min(_SLOW_SECONDS, self._seconds / 2):
                self._check(f"no answer from {stuck_in}", self._since or since)
        return future.result()


def probe(run_dir: Path) -> None:
    """Raises the OSError of an outage. A folder that does not exist yet, or is not allowed, is none."""
    for folder in (run_dir, run_dir / "job"):
        try:
            with os.scandir(folder) as entries, contextlib.suppress(StopIteration):
                next(entries)
        except OSError as error:
            if storage_error(error):
                raise
