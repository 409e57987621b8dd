"""Starts one trainer process, and watches it until it ends."""

import contextlib
import ctypes
import dataclasses
import faulthandler
import functools
import json
import os
import re
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import psutil
from pydantic import BaseModel

from titan_elastic import spool
from titan_elastic.job import stalls
from titan_elastic.job.outcome import Report
from titan_elastic.job.signals import die_with_parent
from titan_elastic.job.watchdog_state import Activity, WatchdogState
from titan_elastic.protocol.exits import Exit, Reason

Trainer = Callable[[WatchdogState, Callable[[Report], None]], NoReturn]
_HANDOVER = "_TITAN_ELASTIC_SUPERVISED"
_DUMP = signal.SIGPROF  # Ends a process by default, and nothing else here uses it.
_DUMP_SECONDS = 2.0
_DYING_SECONDS = 60.0
_HELD_SECONDS = 1.0
_LOOK_SECONDS = 0.5
_IN_COLLECTIVE = re.compile(r'File "[^"]*/(torch/distributed/|torch/_ops\.py|titan_elastic/runtime/ranks\.py)')


class TrainerExit(BaseModel):
    """How one rank's trainer ended."""

    rank: int
    host: str
    device: str
    step: int
    committed: int
    ready_for: int = 0
    """If the trainer stood by as a spare: the step that it had become ready to take."""
    report: Report | None = None
    """Why the trainer ended, or None where it was ended for a sibling's sake."""
    order: int = 0
    """The place of this failure among the replica's failures, in time."""
    section: str = ""
    stacks: str | None = None
    stopped: bool = False
    in_collective: bool = False
    lingers: bool = False
    """Whether the trainer outlived SIGKILL: it is stuck in the kernel or a driver, and still holds its device."""
    signalled: bool = False
    """Whether the trainer's supervisor was asked to exit."""


class Afresh(NamedTuple):
    """Stands for a trainer in a new interpreter, which runs this process's command again and finds `handed_over`."""

    started: float
    """When the allocation began."""


class Handover(NamedTuple):
    started: float
    watchdog_state: WatchdogState
    report: Callable[[Report], None]


def handed_over() -> Handover | None:
    """Gives what a supervisor passed on, if one started this interpreter as its trainer."""
    if not (text := os.environ.pop(_HANDOVER, None)):
        return None
    started, state, reports, dumps = json.loads(text)
    for descriptor in (state, reports, dumps):
        os.set_inheritable(descriptor, False)
    _dump_stacks_to(dumps)
    return Handover(started, WatchdogState(state), functools.partial(_send, reports))


class TrainerProcess:
    def __init__(
        self, trainer: Trainer | Afresh, watchdog_state: WatchdogState, environ: dict[str, str], stacks: Path
    ) -> None:
        self._watchdog_state = watchdog_state
        watchdog_state.write(Activity())
        self._stacks = stacks
        self._reports, report_end = os.pipe()
        self._dumps, dump_end = os.pipe()
        self._status: int | None = None
        self._reaped = False
        self._report: Report | None = None
        self._held_since: float | None = None
        self._looked = time.monotonic()
        self._waits_for: str | None = None
        self._killed = self._was_stopped = False
        supervisor = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                die_with_parent(supervisor, signal.SIGKILL)
                os.environ.update(environ)
                if isinstance(trainer, Afresh):
                    _run_command_again(trainer.started, watchdog_state.descriptor, report_end, dump_end)
                _dump_stacks_to(dump_end)
                trainer(self._watchdog_state, lambda report: _send(report_end, report))
            finally:
                os._exit(1)
        os.close(report_end)
        os.close(dump_end)

    @property
    def activity(self) -> Activity:
        return self._watchdog_state.read()

    @property
    def stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        return False

    @property
    def waits_for(self) -> str | None:
        """Names the storage in which the training thread was stuck at the last look."""
        if time.monotonic() > self._looked + _LOOK_SECONDS:
            self._looked, self._waits_for = time.monotonic(), stalls.training_wait(self.pid)
        return self._waits_for

    @property
    def failed(self) -> bool:
        return bool(self._status)

    def over(self, wait: float = 0.0) -> bool:
        """Says whether the trainer has ended, though storage may still keep it from being `gone`."""
        if self._status is None:
            if self._report or select.select([self._reports], [], [], wait)[0]:
                time.sleep(0.001)  # It is on its way out.
            if not self.gone():
                self._status = self._status_if_held()
        return self._status is not None

    def gone(self) -> bool:
        if not self._reaped:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._reaped = bool(pid)
            if pid and self._status is None:
                self._status = os.waitstatus_to_exitcode(status)
        return self._reaped

    def signal(self, number: int) -> None:
        if self._status is None:
            os.kill(self.pid, number)

    def hold(self) -> None:
        self._was_stopped = self._status is None and self.stopped
        self.signal(signal.SIGSTOP)

    def end(self, *, dump: bool) -> TrainerExit:
        """Kills the trainer if it still runs, and says how it ended.

        With `dump`, it first writes every thread's stack.
        """
        activity = self.activity
        ended = TrainerExit(
            rank=int(os.environ["RANK"]),
            host=socket.gethostname(),
            device=activity.device or "unknown",
            step=activity.step,
            committed=activity.committed,
            section=activity.section,
        )
        by_itself = self.over()
        if not by_itself:
            ended.stopped = self._was_stopped
            if dump:
                self._dump(ended)
            self.signal(signal.SIGKILL)
            self._killed = True
            deadline = time.monotonic() + _DYING_SECONDS
            while not self.over(0.05) and time.monotonic() < deadline:
                pass
            ended.lingers = self._status is None
        ended.report = self._take_report()
        if by_itself and not ended.report:
            status = self._status or 0
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
            reason: Reason = "killed" if status == -signal.SIGKILL else "crashed"
            ended.report = Report(why=Exit(outcome="failed", reason=reason, message=f"The trainer {how}"))
        os.close(self._reports)
        os.close(self._dumps)
        return ended

    def _take_report(self) -> Report | None:
        if not self._report and (line := _read(self._reports, 0).partition(b"\n")[0]):
            with contextlib.suppress(ValueError):
                self._report = Report.model_validate_json(line)
        return self._report

    def _status_if_held(self) -> int | None:
        """Gives the exit code of a trainer that has ended but for a thread that storage does not let go."""
        status = -signal.SIGKILL if self._killed else stalls.status_of_dying(self.pid)
        if status is None and (report := self._take_report()):
            status = report.why.code or int(report.abrupt)
        if status is None or not stalls.any_wait(self.pid):
            self._held_since = None
            return None
        self._held_since = self._held_since or time.monotonic()
        return status if time.monotonic() > self._held_since + _HELD_SECONDS else None

    def _dump(self, ended: TrainerExit) -> None:
        # To the main thread itself, which then takes no further step. Any other thread would dump while it ran on.
        tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
        if not tgkill or tgkill(self.pid, self.pid, int(_DUMP)):
            self.signal(_DUMP)
        self.signal(signal.SIGCONT)
        text = _read(self._dumps, _DUMP_SECONDS).decode(errors="replace")
        # The main thread is printed last, and its innermost frame first.
        frames = text.rpartition("(most recent call first):")[2].strip().splitlines()
        ended.in_collective = bool(frames and _IN_COLLECTIVE.search(frames[0]))
        spool.replace(self._stacks, text or "The process wrote no stacks: it may be stuck in the kernel or a driver.\n")
        ended.stacks = str(self._stacks)


def _run_command_again(started: float, *descriptors: int) -> NoReturn:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    os.environ[_HANDOVER] = json.dumps([started, *descriptors])
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _dump_stacks_to(descriptor: int) -> None:
    # Runs in the signal handler itself, so it needs neither the GIL nor a thread that responds.
    faulthandler.register(_DUMP, descriptor, all_threads=True, chain=True)
    faulthandler.enable()


def _send(descriptor: int, report: Report) -> None:
    short = dataclasses.replace(report.why, message=report.why.message[:4000])  # So that it fits in the pipe.
    os.write(descriptor, report.model_copy(update={"why": short}).model_dump_json().encode() + b"\n")


def _read(descriptor: int, patience: float) -> bytes:
    data = b""
    while select.select([descriptor], [], [], patience)[0] and (chunk := os.read(descriptor, 1 << 16)):
        data += chunk
    return data
