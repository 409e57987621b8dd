"""A process that the launcher started, and everything below it."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from titan_elastic import spool
from titan_elastic.job.signals import die_with_parent


def torchrun(ranks: int, grace: int, rendezvous: Sequence[str] = ()) -> list[str]:
    """Gives the command for this host's ranks of a replica, up to their own arguments.

    By default it is the only host.
    """
    # Even with --standalone, torchrun would wait for as many hosts as PET_NNODES says.
    where = rendezvous or ["--standalone", "--nnodes=1", "--node-rank=0", "--local-addr=127.0.0.1"]
    options = [*where, f"--nproc-per-node={ranks}", f"--shutdown-timeout={grace}", "--signals-to-handle=SIGTERM"]
    return [sys.executable, "-m", "titan_elastic.runtime.torchrun", *options, "-m", "titan_elastic.train"]


class Child:
    def __init__(self, command: Sequence[str], environ: dict[str, str], log: Path) -> None:
        with spool.output_to(log) as output:
            # In a session of its own, so that Ctrl-C reaches the launcher alone, which stops the job in order.
            self._process = subprocess.Popen(
                command,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=functools.partial(die_with_parent, os.getpid(), signal.SIGTERM),
            )

    @property
    def code(self) -> int | None:
        return self._process.poll()

    @property
    def frozen(self) -> bool:
        """Says whether a signal has stopped any of the processes."""
        with contextlib.suppress(psutil.Error):
            return any(process.status() == psutil.STATUS_STOPPED for process in self._tree())
        return False

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver may never end.
            self._process.wait(30)

    def _tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self.code is None:
                top = psutil.Process(self._process.pid)
                return [top, *top.children(recursive=True)]
        return []
