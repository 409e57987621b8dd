"""The trainer's half of the hang monitor: it names each section, and the time by which it will be heard from again."""

import contextlib
import gc
import json
import math
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from titan_elastic import spool
from titan_elastic.config.resolve import accumulation, data_ranks
from titan_elastic.config.schema import Settings
from titan_elastic.job.watchdog_state import Activity, WatchdogState
from titan_elastic.protocol.deadlines import LEARNED, Deadlines, SectionName

FORMAT_VERSION = 1


def _workload(settings: Settings) -> str:
    """Names the model, batch and layout, since times from another workload are of no use.

    The name is stored, so it must not change with the schema.
    """
    model, training, p = settings.model, settings.training, settings.parallelism
    batch = f"{training.local_batch_size}x{accumulation(settings)}x{training.seq_len}"
    layout = f"{data_ranks(settings)}x{p.tensor_parallel_degree}x{p.pipeline_parallel_degree}"
    shape = "".join(f",{key}={size}" for key, size in sorted(model.shape_changes.items()))
    return f"{model.name}/{model.flavor}{shape}/{training.mixed_precision_param}/{batch}/{layout}"


class Monitor:
    """Reports the trainer's progress in the watchdog state.

    Only the training thread counts: another thread's progress is no sign that it moves.
    """

    def __init__(self, settings: Settings, run_dir: Path, rank: int, watchdog_state: WatchdogState) -> None:
        self._settings = settings
        self._watchdog_state = watchdog_state
        self._path = run_dir / "job" / "timeouts" / f"replica-{settings.fault_tolerance.replica_id}.json"
        self._key = _workload(settings)
        self._learns = settings.resilience.calc_ft_timeouts
        self._keeps = self._learns and rank == 0
        self._kept = self._load() if self._learns else {}
        self._deadlines = Deadlines(settings.monitor, learn=self._learns, earlier=self._kept)
        self._activity = Activity()
        self._section: tuple[SectionName, float] = ("other", 1)
        self._allowance = 0.0
        self._since = time.monotonic()
        self._collecting_since = 0.0
        self._has_stepped = self._validated = False
        self.tick()
        gc.callbacks.append(self._on_collection)

    @contextlib.contextmanager
    def section(self, name: SectionName, passes: float = 1) -> Iterator[None]:
        """`passes` is its work, in the shares that the settings give a replica. Less work gets no shorter deadline."""
        outer = self._section, self._allowance
        self._switch((name, passes), 0.0)
        try:
            yield
        finally:
            self._switch(*outer)

    @contextlib.contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """Allows for a wait on something that has a deadline of its own, `seconds` away.

        Whoever waits is not the one who hangs.
        """
        outer = self._allowance
        self._switch(self._section, seconds)
        try:
            yield
        finally:
            self._switch(self._section, outer)

    def tick(self) -> None:
        self._switch(self._section, self._allowance)

    def at(self, step: int, device: str) -> None:
        self._activity = self._activity._replace(step=step, device=device)

    def committed(self, step: int) -> None:
        self._activity = self._activity._replace(committed=step)
        self.stepped()

    def validated(self) -> None:
        """Notes a validation that ran to its end. One that was skipped has compiled nothing, and timed nothing."""
        self._validated = True

    def stepped(self) -> None:
        self.tick()
        self._has_stepped = True
        self._deadlines.count_step()
        longest = self._deadlines.longest if self._keeps else {}
        if any(not 0.8 < seconds / self._kept.get(name, 1e-9) < 1.2 for name, seconds in longest.items()):
            self._kept = longest
            spool.replace(self._path, json.dumps({"format": FORMAT_VERSION, "key": self._key, "longest": longest}))

    def _name(self) -> SectionName:
        """Gives the section whose deadline applies.

        A process's first step, and its first validation, count as `setup`, since they may compile for minutes.
        """
        name = self._section[0]
        first = not self._has_stepped or (name == "validation" and not self._validated)
        return "setup" if first and name in LEARNED else name

    def _switch(self, section: tuple[SectionName, float], allowance: float) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        now = time.monotonic()
        if not self._allowance:
            self._deadlines.observe(self._name(), (now - self._since) / self._section[1])
        self._section, self._allowance, self._since = section, allowance, now
        name = self._name()
        deadline = self._deadlines.of(name, math.ceil(section[1]))
        self._activity = self._activity._replace(
            beats=self._activity.beats + 1,
            limit=deadline.seconds + allowance,
            stopped_limit=min(deadline.seconds, self._deadlines.of("step").seconds),
            section=name,
            setting=deadline.setting,
        )
        self._watchdog_state.write(self._activity)

    def _on_collection(self, phase: str, _: object) -> None:
        """Extends the deadline during a garbage collection.

        That stops every thread, for a time that no step foretells.
        """
        if phase == "start":
            self._collecting_since = time.monotonic()
            limit = self._activity.limit + self._settings.monitor.other_timeout_seconds
            self._watchdog_state.write(self._activity._replace(collecting=True, limit=limit))
        else:
            self._since += time.monotonic() - self._collecting_since
            self._activity = self._activity._replace(beats=self._activity.beats + 1)
            self._watchdog_state.write(self._activity)

    def _load(self) -> dict[str, float]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            kept = json.loads(self._path.read_text())
            if (kept["format"], kept["key"]) == (FORMAT_VERSION, self._key):
                return {
                    name: float(seconds) for name, seconds in kept["longest"].items() if name in LEARNED and seconds > 0
                }
        return {}
