"""Tells from /proc whether a thread waits for a file system. It touches no other, so it cannot get stuck itself."""

import contextlib
import os
import platform
import re
from pathlib import Path

_WAITS = re.compile(
    r"request_wait_answer|fuse_|rpc_wait|nfs|folio_(wait|lock)|wait_on_page|lock_page|filemap_|jbd2|ext4_|xfs_|xlog_"
    r"|btrfs_|ceph_|cifs_|smb2_|ptlrpc_|cl_sync_io|cxiWait|p9_client|balance_dirty_pages|sb_start_write"
)
"""Kernel functions in which only storage keeps a thread. They show a page fault, which is no system call."""
_PIPE_WAITS = re.compile(r"pipe_|fifo_|wait_for_partner")
_NOT_STORAGE = ("/dev/", "/proc/", "/sys/", "/memfd:")
# The system calls of x86-64 that act on a file, by where they name it. Elsewhere the kernel functions have to do.
_PATH_FIRST = {2, 4, 6, 21, 59, 76, 82, 83, 84, 86, 87, 89, 90, 137}
_PATH_SECOND = {257, 258, 262, 263, 264, 265, 267, 268, 269, 280, 316, 332, 437, 439}
_DESCRIPTOR_FIRST = {0, 1, 5, 8, 17, 18, 19, 20, 40, 74, 75, 77, 138, 217, 285, 326}
_IOCTL, _NO_CALL = 16, -1


def storage_wait(pid: int, thread: int) -> str | None:
    """Names the file, or else the kernel function, in which a thread waits for storage. None if it does not."""
    task = Path(f"/proc/{pid}/task/{thread}")
    function, call = _read(task / "wchan"), _read(task / "syscall").split()
    if _status(task)[:1] not in (["D"], ["S"], ["I"]) or _PIPE_WAITS.search(function):
        return None
    if platform.machine() == "x86_64" and len(call) > 3:
        if int(call[0]) == _IOCTL:  # That is how a GPU's driver is called.
            return None
        if path := _file_of(task, int(call[0]), [int(word, 16) for word in call[1:3]]):
            return None if path.startswith(_NOT_STORAGE) else path
    return f"the kernel's {function}" if _WAITS.search(function) else None


def training_wait(pid: int) -> str | None:
    """Gives `storage_wait` of the main thread, or of another whose page fault may be keeping the GIL from it."""
    faulting = (t for t in _threads(pid) if _read(Path(f"/proc/{pid}/task/{t}/syscall")).startswith(f"{_NO_CALL} "))
    return storage_wait(pid, pid) or next(filter(None, (storage_wait(pid, thread) for thread in faulting)), None)


def any_wait(pid: int) -> str | None:
    """Gives `storage_wait` of any thread. A process cannot end while one of its threads is stuck."""
    return next(filter(None, (storage_wait(pid, thread) for thread in _threads(pid))), None)


def status_of_dying(pid: int) -> int | None:
    """Gives the exit code of a process whose main thread has ended, though others may keep it from being reaped."""
    fields = _status(Path(f"/proc/{pid}/task/{pid}"))
    return os.waitstatus_to_exitcode(int(fields[49])) if fields[:1] == ["Z"] and len(fields) > 49 else None


def _file_of(task: Path, call: int, arguments: list[int]) -> str | None:
    with contextlib.suppress(OSError, ValueError, OverflowError):
        if call in _PATH_FIRST | _PATH_SECOND:
            with open(task / "mem", "rb", buffering=0) as memory:
                found = os.pread(memory.fileno(), 512, arguments[call in _PATH_SECOND]).partition(b"\0")[0]
            if found:  # Else the call is on the descriptor in its first argument.
                return found.decode(errors="replace")
        if call in _DESCRIPTOR_FIRST | _PATH_SECOND:
            target = os.readlink(task / "fd" / str(arguments[0] & 0xFFFFFFFF))
            return target if target.startswith("/") else None
    return None


def _threads(pid: int) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    return []


def _status(task: Path) -> list[str]:
    return _read(task / "stat").rpartition(")")[2].split()


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
