"""Keeps the files that name the job, the run folder and the checkpoint directory, and the job's secret.

Scratch file systems purge files that nobody has written for a while, and these are written once in a run of weeks.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from titan_elastic.job.background import in_background
from titan_elastic.job.folder import write_whole
from titan_elastic.job.identity import RESTORE_SECONDS, first_written, folder_id, new_id, secret_from_environment
from titan_elastic.job.process import Process
from titan_elastic.storage.directory import CheckpointDirectory

logger = logging.getLogger(__name__)
_DIRECTORY_ID = ".id"
_DIRECTORY_SECONDS = 10.0
_UNCLAIMED_SECONDS = 90.0
"""NFS may take a minute to show a new file."""


class Identity:
    """Runs on rank 0. It has a thread for each kind of storage, since either may hang, and sets `process.location`."""

    def __init__(self, process: Process, directory: CheckpointDirectory | None) -> None:
        self.generation = ""
        """That of the replica's state."""
        self._process = process
        self._directory = directory
        self._job = process.job
        self._insists = self._is_a_copy = False
        self._claim_seen_at = time.monotonic()
        self._wake = threading.Event()
        self._lock = threading.Lock()
        in_background(lambda: _repeat(self._keep_run_folder, RESTORE_SECONDS, self._wake), "identity")
        if directory:
            in_background(lambda: _repeat(self._keep_directory, _DIRECTORY_SECONDS, threading.Event()), "identity")

    def join(self, job: str) -> None:
        self._job = job
        self._wake.set()

    def insist_on_secret(self) -> None:
        self._insists = True
        self._wake.set()

    def name_directory(self) -> None:
        """Reads the directory's id, and writes one if it has none. A directory that is read-only may stay unnamed."""
        if not self._directory:
            return
        store, known = self._directory.store, self._process.location.directory
        try:
            found = store.read(_DIRECTORY_ID).decode(errors="replace").strip()
        except FileNotFoundError:
            with contextlib.suppress(OSError):
                store.write(_DIRECTORY_ID, (known or new_id()).encode(), exclusive=True)
            found = ""
        if not found:  # Whoever writes it first wins, and the file is empty for a moment.
            time.sleep(0.05)
            with contextlib.suppress(OSError):
                found = store.read(_DIRECTORY_ID).decode(errors="replace").strip()
        if found:
            self._move(directory=found)

    def _keep_run_folder(self) -> None:
        process = self._process
        files = process.folder.path / "job"
        if self._job:
            first_written(files / "id", lambda: self._job)
        if not secret_from_environment():
            secret = process.server.secret.decode()
            if first_written(files / "secret", lambda: secret, 0o600) != secret and self._insists:
                write_whole(files / "secret", secret, 0o600)
        self._insists = False
        if self._is_a_copy:
            write_whole(files / "folder-id", new_id())
            self._is_a_copy = False
        self._move(folder=folder_id(process.folder.path, process.location.folder))

    def _keep_directory(self) -> None:
        """Gives a directory a new id if the job's claim does not show in it: it was copied from the founder's."""
        assert self._directory
        if self._directory.generation() >= self.generation:
            self._claim_seen_at = time.monotonic()
        elif time.monotonic() > self._claim_seen_at + _UNCLAIMED_SECONDS:
            self._directory.store.replace(_DIRECTORY_ID, new_id().encode())
            self._claim_seen_at, self._is_a_copy = time.monotonic(), True
        self.name_directory()
        if not self._process.location.directory:  # Its first writer has died, or found the disk full.
            self._directory.store.replace(_DIRECTORY_ID, new_id().encode())

    def _move(self, **names: str) -> None:
        with self._lock:
            self._process.location = self._process.location._replace(**names)


def _repeat(call: Callable[[], None], seconds: float, wake: threading.Event) -> None:
    while True:
        wake.wait(seconds)
        wake.clear()
        try:
            call()
        except Exception as error:  # Object stores' libraries have errors of their own.
            logger.debug("The job's files could not be checked: %r", error)
