"""Files in a launcher's memory, which its descendants open by name. No outage or purge of storage reaches them.

torchrun passes no descriptor on, so the name is the launcher's own descriptor in /proc.
"""

import ctypes
import errno
import os


def create(label: str) -> str:
    """Makes a file that lasts as long as this process, and gives its name."""
    return f"/proc/{os.getpid()}/fd/{new_descriptor(label)}"


def open_file(name: str, label: str) -> int:
    """Gives a descriptor of its own to the caller. Raises OSError if the file's maker has gone."""
    if f"memfd:{label}" not in os.readlink(name):  # Another process may have its id by now.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return os.open(name, os.O_RDWR)


def new_descriptor(label: str) -> int:
    """Does what `os.memfd_create` does, which conda-forge's Pythons lack."""
    descriptor = int(ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), 1))  # 1 is MFD_CLOEXEC.
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
