"""A real mount that fails at will: a FUSE pass-through with no hard links, as Azure Files and gcsfuse have none."""

import contextlib
import errno
import os
import subprocess
import sys
import time
from pathlib import Path

from tests.harness import ROOT, wait_until
from tests.programs import need


class Mount:
    """Shows the folder `behind` at `path`. Mounts of one folder are the views that several hosts have of it.

    A test reads through `behind`, which never fails.
    """

    def __init__(self, path, behind):
        self._unmount = need("umount", root=True)
        need("fusermount3")
        self.path, self.behind, self._control = path, behind, path.with_name(f"{path.name}.trouble")
        path.mkdir(parents=True)
        behind.mkdir(parents=True, exist_ok=True)
        self.mend()
        command = [sys.executable, "-m", "tests.mounts", behind, path, self._control]
        self._server = subprocess.Popen(command, cwd=ROOT)
        wait_until(lambda: os.path.ismount(path), f"the mount at {path}", 20)

    def fail(self, trouble):
        """`trouble` is `hang`, `short` or the name of an errno.

        With `short`, reads end at the middle of a file. With ENOSPC and EROFS, they still work.
        """
        draft = self._control.with_suffix(".draft")
        draft.write_text(trouble)
        draft.replace(self._control)

    def mend(self):
        self.fail("")

    @contextlib.contextmanager
    def failing(self, trouble):
        self.fail(trouble)
        try:
            yield
        finally:
            self.mend()

    def close(self):
        self.mend()
        subprocess.run([self._unmount, "--lazy", self.path], check=False)
        self._server.kill()
        self._server.wait()


class Disk:
    """An ext4 file system in an image. Its "hang" is fsfreeze, which stalls writes and lets reads through."""

    def __init__(self, path):
        self._freeze, image = need("fsfreeze", root=True), path.with_suffix(".image")
        self.path = self.behind = path
        path.mkdir(parents=True)
        subprocess.run([need("mkfs.ext4"), "-q", image, "512M"], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([need("mount"), "-o", "loop", image, path], check=True)

    @contextlib.contextmanager
    def failing(self, trouble):
        assert trouble == "hang"
        subprocess.run([self._freeze, "--freeze", self.path], check=True)
        try:
            yield
        finally:
            subprocess.run([self._freeze, "--unfreeze", self.path], check=True)

    def close(self):
        subprocess.run([need("umount"), "--lazy", self.path], check=False)


class _PassThrough:
    use_ns = True
    _CHANGES = frozenset({"chmod", "create", "mkdir", "rename", "rmdir", "symlink", "truncate", "unlink", "write"})

    def __init__(self, behind, control):
        self._behind, self._control = behind, Path(control)

    def __call__(self, name, path, *arguments):
        if name not in ("release", "releasedir", "init", "destroy"):
            while (trouble := self._control.read_text()) == "hang":
                time.sleep(0.05)
            if trouble == "short":
                name = "read_half" if name == "read" else name
            elif trouble and (trouble not in ("ENOSPC", "EROFS") or name in self._CHANGES):
                raise OSError(getattr(errno, trouble), trouble)
        return getattr(self, name)(self._behind + path, *arguments)

    chmod, mkdir, readlink, rmdir, unlink = map(staticmethod, (os.chmod, os.mkdir, os.readlink, os.rmdir, os.unlink))

    def getattr(self, path, descriptor=None):
        found = os.fstat(descriptor) if descriptor else os.lstat(path)
        times = {f"st_{kind}time": getattr(found, f"st_{kind}time_ns") for kind in "amc"}
        return times | {f"st_{key}": getattr(found, f"st_{key}") for key in ("mode", "nlink", "size", "uid", "gid")}

    def readdir(self, path, _):
        return [".", "..", *os.listdir(path)]

    def open(self, path, flags):
        return os.open(path, flags)

    def create(self, path, mode):
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    def read(self, _, size, offset, descriptor):
        return os.pread(descriptor, size, offset)

    def read_half(self, path, size, offset, descriptor):
        return os.pread(descriptor, max(min(size, os.path.getsize(path) // 2 - offset), 0), offset)

    def write(self, _, data, offset, descriptor):
        return os.pwrite(descriptor, data, offset)

    def truncate(self, path, length, _=None):
        os.truncate(path, length)

    def rename(self, path, target):
        os.rename(path, self._behind + target)

    def symlink(self, path, target):
        os.symlink(target, path)

    def link(self, *_):
        raise OSError(errno.ENOTSUP, "no hard links")

    def utimens(self, path, times=None):
        os.utime(path, ns=times) if times else os.utime(path)

    def fsync(self, *_):
        return 0

    flush = fsync

    def release(self, _, descriptor):
        os.close(descriptor)


if __name__ == "__main__":
    import logging

    from fuse import FUSE

    logging.disable()
    behind, path, control = sys.argv[1:]
    uncached = {"attr_timeout": 0, "entry_timeout": 0, "negative_timeout": 0}
    FUSE(_PassThrough(behind, control), path, foreground=True, big_writes=True, **uncached)
