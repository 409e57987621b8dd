"""Fires the faults that `titan-elastic launch --fault` asked for."""

import os
import signal
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.history import events
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.policy.faults import Fault, parse_fault


class InjectedFault(RuntimeError):
    pass


class Injector:
    def __init__(self, replica: int, rank: int, history: HistoryWriter) -> None:
        planned = [parse_fault(spec) for spec in os.environ.get(environment.FAULTS, "").split()]
        self._pending = sorted({f for f in planned if f.replica == replica and rank == 0}, key=lambda f: f.step)
        self._history = history

    def during(self, step: int) -> None:
        """A fault whose step this replica missed fires in the first one that it takes part in."""
        while self._pending and self._pending[0].step <= step:
            fault = self._pending.pop(0)
            if self._claim(fault):
                self._history.emit(events.FAULT_INJECTED, step=step, kind=fault.kind, fault=str(fault))
                self._fire(fault)

    @staticmethod
    def _claim(fault: Fault) -> bool:
        try:
            (Path(os.environ[environment.LAUNCH_FOLDER]) / f"fired-{fault}").touch(exist_ok=False)
        except OSError:
            return False
        return True

    @staticmethod
    def _fire(fault: Fault) -> None:
        if fault.kind == "raise":
            raise InjectedFault(f"--fault {fault}")
        signal.raise_signal({"kill": signal.SIGKILL, "term": signal.SIGTERM}[fault.kind])
