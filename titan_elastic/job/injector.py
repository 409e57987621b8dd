"""Fires the faults that `titan-elastic launch --fault` asked for."""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.locations import is_url
from titan_elastic.config.resolve import stride
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.protocol.faults import OF_STORAGE, PLACES, STORAGE_SECONDS, Fault, parse_fault
from titan_elastic.spool import outages

_SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP}
_SLOWDOWN = 4
_SPIKE = 10.0
_ERROR = 2**-7
"""The least that changes every value in bfloat16."""
_POLL_SECONDS = 0.01


class InjectedFault(RuntimeError):
    pass


def begin_outage(folder: Path, fault: Fault, settings: Settings) -> None:
    """Takes the run folder, the checkpoints and the data away from the replica that has this folder of outages."""
    run_dir, checkpoints = RunFolder(settings).path, settings.checkpoint.folder
    data = filter(None, [settings.validation.dataset_path, *(each.path for each in settings.training.file_sources)])
    # Of a pattern, the folder that holds every match.
    paths = [str(run_dir), *(re.sub(r"[^/]*[*?[].*", "", path) for path in data if not is_url(path))]
    paths += [] if is_url(checkpoints) else [str(run_dir / os.path.expanduser(checkpoints))]
    outages.begin(folder, fault.kind, STORAGE_SECONDS, [os.path.abspath(os.path.expanduser(path)) for path in paths])


class Injector:
    def __init__(self, settings: Settings, history: HistoryWriter) -> None:
        self._settings, replica = settings, settings.fault_tolerance.replica_id
        planned = [parse_fault(spec) for spec in os.environ.get(environment.FAULTS, "").split()]
        self._pending = sorted({fault for fault in planned if fault.replica == replica}, key=lambda f: (f.step, str(f)))
        self._corrupt = next((fault for fault in self._pending if fault.kind == "corrupt"), None)
        self._pending = [fault for fault in self._pending if fault.kind != "corrupt"]
        self._is_corrupt = False
        self._history = history
        self._slow = False
        self._first_step: int | None = None
        self._factors: dict[str, float] = {}
        """The factors of injected bad numbers, by the batch that they stay with."""
        self._stands_by = False
        if self._pending and os.environ["RANK"] == "0":
            history.listeners.append(self._note_role)

    def during(self, step: int, seconds: float, batches: Sequence[str], *, first_rank: bool, has_loss: bool) -> float:
        """Fires the faults that are due after a backward pass of `seconds`.

        Gives the factor for this rank's loss and gradients.

        A fault whose step this replica missed fires in the first one that it takes part in.
        """
        once, self._first_step = 1.0, self._first_step or step
        warm = step > self._first_step + 1
        for fault in self._due(step, lambda moment: not moment or (warm and moment not in PLACES)):
            self._pending.remove(fault)
            # A spike is in the whole replica's numbers, a NaN begins where the loss is, and the rest hit rank 0.
            own = has_loss if fault.kind in ("nan", "poison") else first_rank
            if not (own or fault.kind == "spike") or not self._claim(fault):
                continue
            if fault.moment not in ("", "warm"):
                threading.Timer(float(fault.moment), self._fire, (fault, step, "")).start()
            else:
                once *= self._fire(fault, step if own else None, batches[0])
        if self._slow:
            time.sleep((_SLOWDOWN - 1) * seconds)
        return once * self._factors.get(batches[0], 1.0)

    def miscalculation(self, step: int) -> float:
        """Gives the factor by which one of rank 0's gradients is wrong. So it is in the replica's later processes."""
        if not (fault := self._corrupt) or os.environ["RANK"] != "0":
            return 1.0
        if not self._is_corrupt and step >= fault.step:
            self._is_corrupt = True
            if self._claim(fault):
                self._fire(fault, step, "")
        # Two replicas that erred alike would confirm each other.
        return 1.0 + self._is_corrupt * _ERROR * (1 + self._settings.fault_tolerance.replica_id % 16)

    def at(self, place: str, step: Callable[[], int]) -> None:
        """Fires at most one fault that is due at `place`: a heal, a save or the start. Only rank 0 does so."""
        if any(fault.moment == place for fault in self._pending) and os.environ["RANK"] == "0":
            now = step()
            if fault := next(filter(self._claim, self._due(now, lambda moment: moment == place)), None):
                self._fire(fault, now, "")

    def _note_role(self, event: Event) -> None:
        if event["event"] in (events.SPARE_READY, events.SPARE_PROMOTED):
            self._stands_by = event["event"] == events.SPARE_READY
            if self._stands_by:
                in_background(self._strike_while_it_stands_by, "injector")

    def _strike_while_it_stands_by(self) -> None:
        """Fires each fault as the members begin its step. The trainer's own thread calls nothing here meanwhile."""
        while self._stands_by:
            step = self._history.common["step"] + stride(self._settings)
            for fault in self._due(step, lambda moment: moment not in PLACES):
                if not (fault.can_strike_a_spare and self._claim(fault)):
                    continue
                if fault.moment not in ("", "warm"):
                    threading.Timer(float(fault.moment), self._fire, (fault, step, "")).start()
                else:
                    self._fire(fault, step, "")
            time.sleep(_POLL_SECONDS)

    def _due(self, step: int, fits: Callable[[str], bool]) -> list[Fault]:
        return [fault for fault in self._pending if fault.step <= step and fits(fault.moment)]

    @staticmethod
    def _claim(fault: Fault) -> bool:
        try:
            marker = f"fired-{fault}-{os.environ['RANK']}"
            (Path(os.environ[environment.LAUNCH_FOLDER]) / marker).touch(exist_ok=False)
        except OSError:
            return False
        return True

    def _fire(self, fault: Fault, step: int | None, batch: str) -> float:
        """Carries out a fault, and gives the factor for the loss. With no `step`, another rank records the fault."""
        if step is not None:
            self._history.emit(events.FAULT_INJECTED, step=step, kind=fault.kind, fault=str(fault))
        self._history.wait_for_late_fields()
        if fault.kind in _SIGNALS:
            signal.raise_signal(_SIGNALS[fault.kind])
        elif fault.kind == "raise":
            raise InjectedFault(f"--fault {fault}")
        elif fault.kind == "hang":
            threading.Event().wait()
        elif fault.kind in OF_STORAGE:
            begin_outage(Path(os.environ[outages.FOLDER]), fault, self._settings)
        elif fault.kind == "slow":
            self._slow = True
        elif fault.kind in ("poison", "spike"):
            self._factors[batch] = math.nan if fault.kind == "poison" else _SPIKE
        return math.nan if fault.kind == "nan" else 1.0
