"""Notices when the world asks this process to stop. The protocol decides what follows."""

import logging
import math
import os
import time

import psutil

from titan_elastic.config import environment
from titan_elastic.config.schema import Resilience
from titan_elastic.job.autoresume import find_autoresume
from titan_elastic.job.signals import Signals
from titan_elastic.protocol.exits import Exit, out_of_time
from titan_elastic.protocol.intervals import crosses

logger = logging.getLogger(__name__)


def allocation_start() -> float:
    """Gives the Unix time at which the allocation began.

    Without a scheduler or a launcher to say, that is the start of torchrun, which outlives its workers.
    """
    for name in (environment.START_TIME, "SLURM_JOB_START_TIME"):
        if start := environment.number(name):
            return start
    return float(_torchrun_or_this().create_time())


def replica_start() -> float:
    """Gives the Unix time at which this worker's torchrun began, or else the worker itself."""
    # psutil counts from a boot time in whole seconds, which is too coarse to time a start.
    after_boot = _torchrun_or_this().create_time() - psutil.boot_time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + after_boot


def _torchrun_or_this() -> psutil.Process:
    return psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid())


class Stops:
    def __init__(self, resilience: Resilience, signals: Signals, started: float) -> None:
        self.signals = signals
        self.started = started
        """The Unix time from which the time limit counts."""
        self._settings = resilience
        self._asked: Exit | None = None
        self._out_of_time_at = math.inf
        self._autoresume = find_autoresume() if resilience.adlr_autoresume else None
        if self._autoresume:
            self._autoresume.init()

    @property
    def requested(self) -> Exit | None:
        return self._asked or self.signals.received

    def after_step(self, before: int, step: int) -> None:
        if self._autoresume and crosses(before, step, self._settings.adlr_autoresume_interval):
            try:
                if self._autoresume.termination_requested():
                    self._asked = Exit(outcome="interrupted", reason="autoresume", message="AutoResume asked for it")
            except Exception:
                logger.exception("The AutoResume hook failed. Training goes on")

    def allow(self, seconds: float) -> None:
        """Notes for how long the time limit lets a step wait, for its batch or for its reduction."""
        self._out_of_time_at = time.monotonic() + seconds

    def reason_to_stop_waiting(self) -> Exit | None:
        late = time.monotonic() >= self._out_of_time_at
        return self.requested or (out_of_time(self._settings.exit_duration_in_mins or 0) if late else None)

    def request_resume(self) -> None:
        if self._autoresume:
            self._autoresume.request_resume()
