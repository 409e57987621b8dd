"""Models of the storage: the store under the real checkpoint directory, and the run folder."""

import errno
import math
import posixpath
from collections import Counter

from titan_elastic.storage.manifest import Part

SLOW_SECONDS = 12.0


class Outages:
    """What is wrong with one kind of storage, by host. Host -1 stands for all."""

    def __init__(self):
        self.counts = Counter()

    def has(self, trouble, host):
        return bool(self.counts) and self.counts[trouble, host] + self.counts[trouble, -1] > 0


class Crash(BaseException):
    """The process dies between two operations of the store."""


class Link(dict):
    """The files of a folder that is a link."""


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
        return {""} if type(self._folders.get(folder)) is Link else set()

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
    def __init__(self, name):
        self.name = name
        self.job = ""
        self.secret = None
        self.roster = {}
        self.peers = {}
        self.commands = {}
        self.lost_entries = set()
        """The incarnations whose roster file was lost or is out of date, and has not been written since."""
        self.finished_at = None
        self.last_members = {}


class Disk:
    """A checkpoint directory."""

    def __init__(self, name):
        self.name = name
        self.named = False
        self.folders = {}
        self.foreign = {}
        """By folder, the files that a user put there."""


class Storage:
    """All that one job has stored. `layout` says which hosts share what; see `Job.storage`."""

    def __init__(self, name, layout="shared", replicas=1):
        self.name, self.layout = name, layout
        self.logs = []
        """The lines of each process's ranks."""
        self.outages, self.checkpoint_outages = Outages(), Outages()
        self.folders, self.disks = [], []
        """Also those of hosts that were replaced."""
        self.folder_of, self.disk_of = {}, {}
        for host in range(replicas):
            site = 0 if layout == "shared" else host - host % 2 if layout == "sites" else host
            self.folder_of[host] = self.folder_of.get(site) or self._new(RunFolder, self.folders)
            self.disk_of[host] = self.disk_of.get(0 if layout == "bucket" else site) or self._new(Disk, self.disks)

    def replace_host(self, host):
        self.folder_of[host] = self._new(RunFolder, self.folders)
        if self.layout == "disks":
            self.disk_of[host] = self._new(Disk, self.disks)

    @property
    def finished_at(self):
        return max((folder.finished_at for folder in self.folders if folder.finished_at is not None), default=None)

    def _new(self, kind, made):
        made.append(kind(f"{self.name}-{kind.__name__}-{len(made)}"))
        return made[-1]


class Spool:
    """A process's writer. It outlives the process, and holds the writes back while the run folder refuses them."""

    def __init__(self, world, outages, host):
        self._world, self._outages, self._host = world, outages, host
        self.waiting = []

    @property
    def is_stuck(self):
        outages = self._outages
        return bool(outages.counts) and any(outages.has(trouble, self._host) for trouble in ("error", "full", "hang"))

    def submit(self, write, *arguments):
        if not self.waiting and not self.is_stuck:
            write(*arguments)
            return
        if not self.waiting:
            self._world.scheduler.spawn(self._retry())
        self.waiting.append((write, arguments))

    def flush(self):
        for write, arguments in self.waiting:
            write(*arguments)
        self.waiting.clear()

    def _retry(self):
        while self.is_stuck:
            yield math.inf, self._world.network.changed
        yield 0.5 * self._world.random()
        self.flush()
