"""The watcher: a process beside a replica that reads its history as it grows.

The trainer only ever writes lines. So no collector or client can slow it, its last lines go out after a SIGKILL, and
the inspector answers whatever state it is in. Only other threads touch the run folder, so the inspector also answers
while that is away.
"""

import json
import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, NoReturn

from opentelemetry.trace import NoOpTracer
from pydantic import BaseModel

from titan_elastic.config import otlp
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.reader import HistoryTail
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.background import in_background
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.observe.inspector import Inspector
from titan_elastic.observe.metrics import Metrics
from titan_elastic.observe.narration import announce
from titan_elastic.observe.status import Status
from titan_elastic.observe.telemetry import Telemetry
from titan_elastic.observe.traces import Traces

logger = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
_LAST_LINES_SECONDS = (0.35, 5.0)
"""How long the end waits for the last lines: before the telemetry is flushed, and before it is flushed again."""


class Notes(BaseModel):
    """What a watcher leaves for its successor, in memory that the worker holds."""

    port: int = 0
    exported: dict[str, float] = {}
    """The time of the last event that was exported, by rank and process."""

    @classmethod
    def read(cls, descriptor: int) -> "Notes":
        return cls.model_validate_json(os.pread(descriptor, os.fstat(descriptor).st_size, 0).rstrip() or "{}")

    def write(self, descriptor: int) -> None:
        os.pwrite(descriptor, self.model_dump_json().encode().ljust(os.fstat(descriptor).st_size), 0)


class Watch:
    def __init__(self, settings: Settings, brief: dict[str, Any]) -> None:
        self._settings, self._brief, self._notes = settings, brief, Notes.read(brief["notes"])
        self._replica, self._rank = settings.fault_tolerance.replica_id, int(os.environ["RANK"])
        self._run_dir = RunFolder(settings).path
        self._news: list[tuple[str, dict[str, str]]] = []
        if brief["last_code"] is not None:
            self._warn(f"lost its watcher, which exited with {brief['last_code']}, and has started another")
        self._telemetry = self._start_telemetry()
        self._status, self._traces = Status(), Traces(settings, self._telemetry)
        self._metrics = Metrics(settings, self._telemetry.meter, self._status) if self._rank == 0 else None
        self._replayed = dict(self._notes.exported)
        self._counted = threading.Event()
        """Set once the counters are back where the last watcher had them. Lower ones would pass for a reset."""
        if not self._replayed:
            self._counted.set()
        self._over = threading.Event()

    def run(self) -> NoReturn:
        inspector = self._start_inspector() if self._settings.resilience.run_workload_inspector_server else None
        recorder, reader = in_background(self._record_news, "news"), in_background(self._read_on, "history")
        while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            if reader.done():
                logger.error("The watcher cannot read on", exc_info=reader.exception())
                os._exit(1)
            if inspector:
                inspector.sample_activity()
        if inspector:
            inspector.close()
        if not os.read(sys.stdin.fileno(), 1):  # The replica was killed, and its last lines are still on their way.
            time.sleep(_POLL_SECONDS)
        self._over.set()
        for seconds in _LAST_LINES_SECONDS:
            late = wait([recorder, reader], seconds).not_done
            self._telemetry.flush()
            if not late:
                break
        os._exit(0)

    def _read_on(self) -> None:
        # If the worker could not list the files of the replica's former processes, their lines are known by their time.
        earlier = self._brief["earlier"]
        since = self._brief["since"] if earlier is None else 0
        tail = HistoryTail(
            self._run_dir, without=earlier or (), prefix=f"replica-{self._replica}-", thin=_of_higher_rank
        )
        over = False
        while not over:
            if found := [event for event in tail.poll() if event["time"] >= since]:
                self._take_in(found, whole=not tail.problems)
            if over := self._over.wait(_POLL_SECONDS):
                self._take_in([event for event in tail.poll() if event["time"] >= since], whole=True)
        self._traces.close()

    def _take_in(self, found: list[Event], *, whole: bool) -> None:
        for event in found:
            _tell(event, self._status.observe, *([self._metrics.observe] if self._metrics else []))
        if whole:
            self._counted.set()
        telemetry, tracer = self._telemetry, self._telemetry.tracer
        for event in found:
            writer = f"{event.get('rank')}-{event.get('pid')}"
            if event["time"] <= self._replayed.get(writer, 0):  # Later spans rest on it, and its own are out.
                telemetry.tracer = NoOpTracer()
                _tell(event, self._traces.observe)
                telemetry.tracer = tracer
            else:
                _tell(event, self._traces.observe, telemetry.log)
                self._notes.exported[writer] = max(event["time"], self._notes.exported.get(writer, 0))
        self._notes.write(self._brief["notes"])

    def _start_telemetry(self) -> Telemetry:
        settings = self._settings
        try:
            return Telemetry(settings, otlp.targets(settings.telemetry) if self._rank == 0 else {})
        except Exception as error:
            self._warn(f"exports no telemetry. Check the OTEL_* variables: {error}")
            for name in [name for name in os.environ if name.startswith("OTEL_")]:
                del os.environ[name]
            return Telemetry(settings, {})

    def _start_inspector(self) -> Inspector | None:
        """Starts the inspector on the port that the last watcher had, or else on the one that the settings name."""
        named, watchdog_state = self._settings.inspector, WatchdogState(self._brief["watchdog_state"])
        for port in dict.fromkeys([self._notes.port or named.port, named.port]):
            try:
                inspector = Inspector(self._settings, port, self._status, watchdog_state, self._scrape)
            except OSError as error:
                problem = str(error)
                continue
            if inspector.port != self._notes.port:
                self._news.append((events.INSPECTOR_STARTED, {"url": inspector.url}))
                self._notes.port = inspector.port
                self._notes.write(self._brief["notes"])
            return inspector
        where = f"inspector.host {named.host}, inspector.port {named.port}"
        self._warn(f"trains without its inspector, which cannot start on {where}: {problem}")
        return None

    def _scrape(self) -> bytes | None:
        return self._telemetry.scrape() if self._counted.is_set() else None

    def _warn(self, text: str) -> None:
        self._news.append((events.RUN_WARNING, {"message": f"Replica {self._replica} {text}"}))

    def _record_news(self) -> None:
        name = f"replica-{self._replica}-watcher"
        history = HistoryWriter(self._run_dir, name, replica=self._replica, rank=self._rank, step=0)
        history.listeners.append(announce)
        for event, fields in self._news:
            history.emit(event, **fields)
        history.close()


def _tell(event: Event, *readers: Callable[[Event], None]) -> None:
    for reader in readers:
        try:
            reader(event)
        except (KeyError, TypeError, ValueError, OSError):
            logger.exception("The watcher cannot read a %s event", event["event"])


def _of_higher_rank(process: str) -> bool:
    return "-rank-0-" not in process


if __name__ == "__main__":
    # A scheduler signals every process. This one goes when its replica has gone.
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU"):
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    with os.fdopen(int(sys.argv[1])) as file:
        brief = json.load(file)
    # The worker has checked them.
    sections = {name: field.annotation for name, field in Settings.model_fields.items()}
    checked = {name: cls.model_construct(**brief["settings"][name]) for name, cls in sections.items() if cls}
    Watch(Settings.model_construct(**checked), brief).run()
