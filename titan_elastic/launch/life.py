"""One forked trainer, watched until it ends."""

import contextlib
import ctypes
import faulthandler
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil
from pydantic import BaseModel

from titan_elastic.job.beacon import Beacon, Pulse
from titan_elastic.job.outcome import Report
from titan_elastic.job.signals import die_with_parent
from titan_elastic.policy.exits import Exit

Trainer = Callable[[Beacon, Callable[[Report], None]], NoReturn]
_DUMP = signal.SIGPROF  # Ends a process by default, and nothing else here uses it.
_DUMP_SECONDS = 2.0
_DYING_SECONDS = 60.0
_IN_COLLECTIVE = re.compile(r'File "[^"]*/(torch/distributed/|torch/_ops\.py|titan_elastic/replication/ranks\.py)')


class Ending(BaseModel):
    """How one rank's trainer ended."""

    rank: int
    host: str
    device: str
    step: int
    committed: int
    report: Report | None = None
    """None where it was ended for a sibling's sake."""
    order: int = 0
    """Among the replica's failures."""
    section: str = ""
    stacks: str | None = None
    stopped: bool = False
    in_collective: bool = False
    lingers: bool = False
    """SIGKILL did not end it: it is stuck in the kernel or a driver, and still holds its device."""
    signalled: bool = False
    """Its supervisor was asked to exit."""


class Life:
    def __init__(self, trainer: Trainer, beacon: Beacon, environ: dict[str, str], stacks: Path) -> None:
        self._beacon = beacon
        beacon.write(Pulse())
        self._stacks = stacks
        self._reports, report_end = os.pipe()
        self._dumps, dump_end = os.pipe()
        self._status: int | None = None
        self._was_stopped = False
        supervisor = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                die_with_parent(supervisor, signal.SIGKILL)
                os.environ.update(environ)
                # Runs in the signal handler itself, so it needs neither the GIL nor a thread that responds.
                faulthandler.register(_DUMP, dump_end, all_threads=True, chain=True)
                faulthandler.enable()
                trainer(self._beacon, lambda report: _send(report_end, report))
            finally:
                os._exit(1)
        os.close(report_end)
        os.close(dump_end)

    @property
    def pulse(self) -> Pulse:
        return self._beacon.read()

    @property
    def stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        return False

    @property
    def failed(self) -> bool:
        return bool(self._status)

    def over(self, wait: float = 0.0) -> bool:
        if self._status is None:
            if select.select([self._reports], [], [], wait)[0]:
                time.sleep(0.001)  # It is on its way out.
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def hold(self) -> None:
        self._was_stopped = self._status is None and self.stopped
        self.signal(signal.SIGSTOP)

    def end(self, *, dump: bool) -> Ending:
        """Kills it if it still runs. With `dump`, it first writes every thread's stack."""
        pulse = self.pulse
        ending = Ending(
            rank=int(os.environ["RANK"]),
            host=socket.gethostname(),
            device=pulse.device or "unknown",
            step=pulse.step,
            committed=pulse.committed,
            section=pulse.section,
        )
        by_itself = self.over()
        if not by_itself:
            ending.stopped = self._was_stopped
            if dump:
                self._dump(ending)
            self.signal(signal.SIGKILL)
            deadline = time.monotonic() + _DYING_SECONDS
            while not self.over(0.05) and time.monotonic() < deadline:
                pass
            ending.lingers = self._status is None
        if line := _read(self._reports, 0).partition(b"\n")[0]:
            with contextlib.suppress(ValueError):
                ending.report = Report.model_validate_json(line)
        if by_itself and not ending.report:
            status = self._status or 0
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            reason = "killed" if status == -signal.SIGKILL else "crashed"
            ending.report = Report(why=Exit(outcome="failed", reason=reason, message=f"The trainer {how}"))
        os.close(self._reports)
        os.close(self._dumps)
        return ending

    def _dump(self, ending: Ending) -> None:
        # To the main thread itself, which then takes no further step. Any other thread would dump while it ran on.
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
        if not tgkill or tgkill(self.pid, self.pid, int(_DUMP)):
            self.signal(_DUMP)
        self.signal(signal.SIGCONT)
        text = _read(self._dumps, _DUMP_SECONDS).decode(errors="replace")
        # The main thread is printed last, and its innermost frame first.
        frames = text.rpartition("(most recent call first):")[2].strip().splitlines()
        ending.in_collective = bool(frames and _IN_COLLECTIVE.search(frames[0]))
        with contextlib.suppress(OSError):
            self._stacks.parent.mkdir(parents=True, exist_ok=True)
            self._stacks.write_text(text or "The process wrote no stacks: it may be stuck in the kernel or a driver.\n")
            ending.stacks = str(self._stacks)


def _send(descriptor: int, report: Report) -> None:
    short = report.why.model_copy(update={"message": report.why.message[:4000]})  # So that it fits in the pipe.
    os.write(descriptor, report.model_copy(update={"why": short}).model_dump_json().encode() + b"\n")


def _read(descriptor: int, patience: float) -> bytes:
    data = b""
    while select.select([descriptor], [], [], patience)[0] and (chunk := os.read(descriptor, 1 << 16)):
        data += chunk
    return data
