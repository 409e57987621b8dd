"""Keeps the files that name the job, the run folder and the checkpoint directory, and the job's secret.

Scratch file systems purge files that nobody has written for a while, and these are written once in a run of weeks.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence

from titan_elastic.job.background import in_background
from titan_elastic.job.folder import write_whole
from titan_elastic.job.identity import RESTORE_SECONDS, first_written, folder_id, new_id, secret_from_environment
from titan_elastic.job.process import Process
from titan_elastic.protocol.members import MemberState
from titan_elastic.storage.directory import CheckpointDirectory

logger = logging.getLogger(__name__)
_DIRECTORY_ID = ".id"
_DIRECTORY_SECONDS = 10.0
_UNSEEN_SECONDS = 90.0
"""NFS may take a minute to show a new file."""


class _Evidence:
    """Looks for files that other replicas have written, which show here only if the storage is shared."""

    def __init__(self) -> None:
        self._missing_since: dict[str, float] = {}
        self._settled: set[str] = set()
        """Those that were seen or given up. That one goes later says nothing: it may have been purged."""

    def stays_away(self, names: Collection[str], shows: Callable[[str], bool]) -> bool:
        """Says, once for each, whether one has been missing for longer than a shared file system takes to show it."""
        now = time.monotonic()
        self._settled = {name for name in names if name in self._settled or shows(name)}
        self._missing_since = {name: self._missing_since.get(name, now) for name in names if name not in self._settled}
        away = {name for name, since in self._missing_since.items() if now > since + _UNSEEN_SECONDS}
        self._settled |= away
        return bool(away)


class Identity:
    """Runs on rank 0. It has a thread for each kind of storage, since either may hang, and sets `process.location`."""

    def __init__(self, process: Process, directory: CheckpointDirectory | None) -> None:
        self.generation = ""
        """That of the replica's state."""
        self.members: Sequence[MemberState] = ()
        """Those of its last step."""
        self._process = process
        self._directory = directory
        self._job = process.job
        self._insists = False
        self._claim, self._entries = _Evidence(), _Evidence()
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
            store.list()  # It refuses a bucket that does not exist, which some servers would make for a write.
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
        if self._folder_is_a_copy():
            write_whole(files / "folder-id", new_id())
        self._move(folder=folder_id(process.folder.path, process.location.folder))

    def _folder_is_a_copy(self) -> bool:
        """Says whether a member gives this folder's id, and yet does not show in its roster."""
        roster, own = self._process.roster, self._process.location.folder
        assert roster
        alike = {state.incarnation: state.replica for state in self.members if state.location.folder == own}
        return self._entries.stays_away(alike, lambda incarnation: roster.has(alike[incarnation], incarnation))

    def _keep_directory(self) -> None:
        """Gives a directory a new id if another member gives the same, and yet the job's claim does not show in it."""
        directory = self._directory
        assert directory
        alike = sum(state.location.directory == self._process.location.directory for state in self.members)
        if alike > 1 and self._claim.stays_away([self.generation], lambda own: directory.generation() >= own):
            directory.store.replace(_DIRECTORY_ID, new_id().encode())
        self.name_directory()
        if not self._process.location.directory:  # Its first writer has died, or found the disk full.
            directory.store.replace(_DIRECTORY_ID, new_id().encode())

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
