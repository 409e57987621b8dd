"""The reasons that this process has to stop before the last step."""

import logging
import os
import statistics
import time
from collections import deque

import psutil

from titan_elastic.config import environment
from titan_elastic.config.schema import Resilience
from titan_elastic.job.autoresume import find_autoresume
from titan_elastic.job.signals import Signals
from titan_elastic.policy import exits
from titan_elastic.policy.exits import Exit
from titan_elastic.policy.legs import crosses

logger = logging.getLogger(__name__)


def allocation_start() -> float:
    """Unix time. Without a scheduler or a launcher to say, the start of torchrun, which outlives its workers."""
    for name in (environment.START_TIME, "SLURM_JOB_START_TIME"):
        if start := environment.number(name):
            return start
    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    return float(psutil.Process(os.getppid() if under_torchrun else os.getpid()).create_time())


class Stops:
    def __init__(self, resilience: Resilience, signals: Signals, started: float) -> None:
        self.signals = signals
        self.save_seconds = 0.0
        self.leaving: Exit | None = None
        """This replica's own reason."""
        self.ending: Exit | None = None
        """A reason for the whole job."""
        self._settings = resilience
        self._started = started
        self._step_seconds: deque[float] = deque(maxlen=20)
        self._autoresume = find_autoresume() if resilience.adlr_autoresume else None
        if self._autoresume:
            self._autoresume.init()

    @property
    def step_seconds(self) -> float:
        """The median of the recent steps; 0 before the first."""
        return statistics.median(list(self._step_seconds) or [0.0])

    def after_step(self, before: int, step: int, seconds: float) -> None:
        self._step_seconds.append(seconds)
        settings = self._settings
        if settings.exit_interval and crosses(before, step, settings.exit_interval):
            message = f"Step {step} reached a multiple of resilience.exit_interval"
            self.ending = Exit(outcome="interrupted", reason="exit_interval", message=message)
        if self._autoresume and crosses(before, step, settings.adlr_autoresume_interval):
            try:
                if self._autoresume.termination_requested():
                    self.leaving = Exit(outcome="interrupted", reason="autoresume", message="AutoResume asked for it")
            except Exception:
                logger.exception("The AutoResume hook failed. Training goes on")

    def reason_to_leave(self, step_seconds: float | None = None) -> Exit | None:
        """`step_seconds` is the time until it is asked again, where that is sooner than the next commit."""
        minutes = self._settings.exit_duration_in_mins
        if minutes and not self.leaving:
            step_seconds = max(self._step_seconds, default=0.0) if step_seconds is None else step_seconds
            if exits.out_of_time(time.time() - self._started, minutes * 60, step_seconds, self.save_seconds):
                message = f"Another step and a save would not fit resilience.exit_duration_in_mins = {minutes:g}"
                self.leaving = Exit(outcome="interrupted", reason="exit_duration", message=message)
        return self.leaving or self.signals.received

    def request_resume(self) -> None:
        if self._autoresume:
            self._autoresume.request_resume()
