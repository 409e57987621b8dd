"""Models of the storage: the store under the real checkpoint directory, and the run folder."""

import errno
import posixpath
from collections import Counter

from titan_elastic.storage.manifest import Part


class Outages:
    """What is wrong with one kind of storage, by host. Host -1 stands for all."""

    def __init__(self):
        self.counts = Counter()

    def has(self, trouble, host):
        return bool(self.counts) and self.counts[trouble, host] + self.counts[trouble, -1] > 0


class Crash(BaseException):
    """The process dies between two operations of the store."""


class MemoryStore:
    """One host's view of the files that all share. It has the methods of `Store` that the directory calls."""

    location = "checkpoint"

    def __init__(self, folders, outages, host):
        self._folders = folders
        self._outages = outages
        self._host = host
        self.breaks_in = None
        """The changes that still succeed, and the exception that comes after the last of them has taken effect."""

    def url(self, name):
        return "set-aside" if name.startswith("set-aside") else f"{self.location}/{name}"

    def list(self, folder=""):
        self._check()
        if folder:
            return sorted(self._folders.get(folder, ()))
        return sorted(name for name in self._folders if name)

    def read(self, name):
        self._check()
        folder, file = posixpath.split(name)
        if (data := self._folders.get(folder, {}).get(file)) is None:
            raise FileNotFoundError(name)
        return data[: len(data) // 2] if self._outages.has("short", self._host) and file.endswith(".distcp") else data

    def measure(self, name):
        return Part.of(self.read(name))

    def write(self, name, data, *, exclusive=False):
        self._check()
        if self._outages.has("full", self._host):
            raise OSError(errno.ENOSPC, "No space left on device")
        folder, file = posixpath.split(name)
        files = self._folders.setdefault(folder, {})
        if exclusive and file in files:
            raise FileExistsError(name)
        files[file] = data
        self._changed()

    def replace(self, name, data):
        self.write(name, data)

    def sync(self, folder):
        self._check()

    def remove(self, name):
        self._check()
        folder, file = posixpath.split(name)
        self._folders.get(folder, {}).pop(file, None)
        self._changed()

    def remove_if_empty(self, folder):
        if self._folders.get(folder) == {}:
            del self._folders[folder]

    def irregular(self, folder):
        return set()

    def rename(self, name, target):
        """What is set aside is never read again, so it is dropped."""
        self._check()
        folder, file = posixpath.split(name)
        if (self._folders.get(folder, {}).pop(file, None) if folder else self._folders.pop(name, None)) is None:
            raise FileNotFoundError(name)
        self._changed()
        return True

    def _check(self):
        if self._outages.has("error", self._host):
            raise OSError(errno.EIO, "Input/output error")

    def _changed(self):
        if self.breaks_in:
            left, error = self.breaks_in
            self.breaks_in = (left - 1, error) if left else None
            if not left:
                raise error


class RunFolder:
    """All that one job has stored."""

    def __init__(self, name):
        self.name = name
        self.roster = {}
        self.lost_entries = set()
        """The incarnations whose roster file was lost, and has not been written since."""
        self.finished_at = None
        self.last_members = {}
        self.logs = []
        """The lines of each process's ranks."""
        self.outages = Outages()
        self.checkpoints = {}
        self.checkpoint_outages = Outages()
