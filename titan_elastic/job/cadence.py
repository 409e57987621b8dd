"""Works out what follows from the measured time of a save, such as the `auto` interval."""

import time
from concurrent.futures import Future, wait

from titan_elastic.config import environment
from titan_elastic.config.resolve import stride
from titan_elastic.history import events
from titan_elastic.history.failures import Lifetime, lifetime
from titan_elastic.job.background import in_background
from titan_elastic.job.process import Process
from titan_elastic.protocol import exits, saves

_READ_SECONDS = 5.0


class Cadence:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._lifetime: Future[Lifetime] | None = None
        self._lifetime_read = 0.0
        self._warned = False

    def after_save(self, step: int, blocked_seconds: float, seconds: float, commit_seconds: float) -> int:
        """Gives the steps until the next save, where the interval is `auto`; else 0."""
        process, settings = self._process, self._process.settings.checkpoint
        step_seconds = commit_seconds / stride(process.settings)
        self._check_grace(seconds, step_seconds)
        if settings.interval != "auto" or not step_seconds:
            return 0
        past = self._read_lifetime()
        trained = past.seconds + time.monotonic() - self._lifetime_read
        mtbf = saves.mean_time_between_failures(settings.mtbf_hours * 3600, trained, past.failures)
        steps = saves.optimal_steps(blocked_seconds, seconds, step_seconds, mtbf)
        process.history.emit(
            events.CHECKPOINT_INTERVAL,
            step=step,
            steps=steps,
            save_seconds=round(blocked_seconds, 4),
            step_seconds=round(step_seconds, 4),
            mtbf_seconds=round(mtbf, 1),
            failures=past.failures,
        )
        return steps

    def _read_lifetime(self) -> Lifetime:
        """Reads the history once: no whole-job failure can pass while this process holds the state.

        While the run folder does not answer, or gives errors, the run counts as new. The wait is not on the training
        thread.
        """
        if self._lifetime is None or (self._lifetime.done() and self._lifetime.exception()):
            self._lifetime = in_background(lambda: lifetime(self._process.folder.path), "lifetime")
            self._lifetime_read = time.monotonic()
            wait([self._lifetime], _READ_SECONDS)
        is_known = self._lifetime.done() and not self._lifetime.exception()
        return self._lifetime.result() if is_known else Lifetime(0.0, 0, 0.0)

    def _check_grace(self, save_seconds: float, step_seconds: float) -> None:
        resilience = self._process.settings.resilience
        grace = resilience.shutdown_timeout_seconds or environment.number("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
        grace = grace or exits.TORCHRUN_GRACE_SECONDS
        saving = saves.seconds_before_exit(save_seconds, self._process.settings.checkpoint.async_mode)
        needed = exits.seconds_to_exit(step_seconds, saving)
        if resilience.exit_signal_handler and needed > grace and not self._warned:
            self._warned = True
            self._process.history.emit(
                events.RUN_WARNING,
                message=f"A step, a save ({save_seconds:.1f} s) and the exit need about {needed:.0f} s, and SIGKILL "
                f"follows a signal after {grace:g} s. Raise torchrun's --shutdown-timeout and the scheduler's grace "
                "period, and give the new time in resilience.shutdown_timeout_seconds",
            )
