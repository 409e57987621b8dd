"""Turns one replica's events into metrics. The same instruments serve OTLP and the inspector's `/metrics`."""

import math
import time
from collections.abc import Callable, Iterator

from opentelemetry.metrics import CallbackOptions, Counter, Histogram, Meter, Observation

from titan_elastic.config.resolve import group_size
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.events import Event, work_seconds
from titan_elastic.job.folder import RunFolder
from titan_elastic.observe.figures import Figures
from titan_elastic.observe.status import Status

_BUCKETS = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500]
_GUARDS = ("nan", "spiky_loss", "large_grads")


class Metrics:
    def __init__(self, settings: Settings, meter: Meter, status: Status) -> None:
        ft, commands = settings.fault_tolerance, status.commands
        self._meter, self._status, self._replica = meter, status, ft.replica_id
        self._labels = {"run": RunFolder(settings).name, "replica": str(ft.replica_id)}
        self._steps = settings.training.steps
        self._known = set(range(group_size(settings)))
        self._first_start = self._commit_at = self._saved_at = self._work = 0.0
        self._loss = math.nan
        self._stood_by = self._promoted_at = 0.0
        """The seconds that it spent as a spare, and when that last ended."""
        self._noticed = False
        self._in_stride = False
        """Whether the time since the last commit is that of a step, with no start or pause in it."""
        self._stalled_since = 0.0
        self._gone: dict[int, float] = {}

        self._committed = self._counter("steps.committed", "{step}", "Optimizer steps that this replica committed")
        self._rejected = self._counter("steps.rejected", "{step}", "Attempts at a step that it rejected")
        self._tokens = self._counter("tokens", "{token}", "Tokens of all members, in the steps that it committed")
        self._healed = self._counter("heal.io", "By", "State that it received in heals")
        self._failed_saves = self._counter("checkpoint.failures", "{save}", "Saves that failed")
        self._trips = self._counter("guard.trips", "{trip}", "Guard trips on its batches", "reason", _GUARDS)
        self._step_time = self._histogram("step.duration", "From one commit to the next")
        self._detect = self._histogram("detection.duration", "From the last commit until a peer's loss was noticed")
        self._recover = self._histogram("recovery.duration", "From the last commit before a drop to the first after")
        self._rejoin = self._histogram("rejoin.duration", "From a peer's drop until it or another took its place")
        self._gauge("members", "{replica}", "Members, as far as this replica knows", lambda: len(status.members))
        self._gauge("size", "{replica}", "The members, and the replicas whose places are empty", self._size)
        self._gauge("spares", "{replica}", "Spares that the members see keep up", self._spares)
        self._own_gauge("standby", "{replica}", "Of a spare: 1 if it is current, 0 if it catches up", self._standby)
        self._own_gauge(
            "members.required", "{replica}", "fault_tolerance.min_replica_size", lambda: ft.min_replica_size
        )
        self._gauge("step.number", "{step}", "Its last committed step", lambda: status.step)
        self._gauge("steps.remaining", "{step}", "Of training.steps", lambda: self._figures().steps_remaining)
        self._gauge("time.remaining", "s", "At the present pace", lambda: self._figures().seconds_remaining)
        self._gauge("token.rate", "{token}", "Tokens a second, of all members", self._token_rate)
        self._gauge("learning.rate", "{rate}", "Of that step", lambda: self._figures().lr)
        self._gauge("gradient.norm", "{norm}", "As TorchTitan last logged it", lambda: self._figures().grad_norm)
        self._gauge("mfu.ratio", "1", "As TorchTitan last logged it", lambda: self._figures().mfu)
        self._gauge("validation.loss", "{nat}", "Of the last validation", lambda: self._figures().validation_loss)
        self._own_gauge("paused", "{job}", "1 while an operator has paused the job", lambda: int(bool(commands.pause)))
        self._own_gauge("stopping", "{job}", "1 once an operator has stopped the job", lambda: int(commands.stopping))
        self._gauge("loss", "{nat}", "The loss of that step", lambda: self._loss)
        self._gauge("goodput.ratio", "1", "The share of its time spent on committed steps", self._goodput)
        self._own_gauge("replica.start.time", "s", "When its trainer last started", self._last_start)
        self._gauge("commit.age", "s", "Since its last commit, its start or its takeover", self._commit_age)
        if settings.checkpoint.enable:
            self._gauge("checkpoint.age", "s", "Since the job's last save", self._checkpoint_age)
        meter.create_observable_gauge("titan_elastic.member", [self._membership], "{replica}", "1 if `subject` is in")

    def observe(self, event: Event) -> None:
        name, now, labels = event["event"], event["time"], self._labels
        if event.get("rank"):
            return
        if name == events.STEP_COMMITTED:
            self._commit(event)
        elif name == events.REPLICA_STARTED:
            self._first_start, self._noticed, self._in_stride = self._first_start or now, True, False
        elif name == events.SPARE_PROMOTED:
            self._stood_by += now - max(self._commit_at, self._last_start() or now, self._promoted_at)
            self._promoted_at = now
        elif name == events.SPARE_READY or (name == events.COMMAND_AGREED and event["key"] == "run"):
            self._noticed, self._in_stride, self._stalled_since = True, False, 0.0
        elif name in (events.STEP_REJECTED, events.REPLICA_DROPPED):
            self._rejected.add(int(name == events.STEP_REJECTED), labels)
            if not self._noticed:
                self._detect.record(max(now - self._commit_at, 0), labels)
                self._noticed, self._stalled_since = True, self._commit_at
            if name == events.REPLICA_DROPPED:
                self._gone[event["subject"]] = now
        elif name == events.REPLICA_JOINED and event["subject"] == self._replica:
            self._gone = {peer: since for peer, since in self._gone.items() if peer not in event.get("members", ())}
        elif name == events.REPLICA_JOINED and self._gone:
            replaced = event["subject"] if event["subject"] in self._gone else next(iter(self._gone))
            self._rejoin.record(max(now - self._gone.pop(replaced), 0), labels)
        elif name == events.CHECKPOINT_FAILED and not event.get("overtaken"):
            self._failed_saves.add(1, labels)
        elif name in (events.CHECKPOINT_SAVED, events.CHECKPOINT_LOADED):
            self._saved_at = event.get("saved_at") or now
        elif name == events.GUARD_TRIPPED and event["subject"] == self._replica:
            self._trips.add(1, labels | {"reason": event["reason"]})
        elif name == events.REPLICA_HEALED:
            self._healed.add(event["bytes"], labels)

    def _commit(self, event: Event) -> None:
        now, labels = event["time"], self._labels
        self._committed.add(event.get("steps", 1), labels)
        self._tokens.add(event["tokens"], labels)
        if self._in_stride:
            self._step_time.record(max(now - self._commit_at, 0), labels)
        if self._stalled_since:
            self._recover.record(max(now - self._stalled_since, 0), labels)
        self._commit_at, self._loss, self._noticed, self._stalled_since = now, float(event["loss"]), False, 0.0
        self._saved_at, self._in_stride = event.get("saved_at") or self._saved_at, True
        self._work += work_seconds(event["seconds"], event["phases"])
        self._known |= set(event["members"])

    def _figures(self) -> Figures:
        return self._status.figures(self._steps)

    def _size(self) -> int | None:
        places = self._status.places
        return places.size if places.most and self._replica in places.members else None

    def _spares(self) -> int | None:
        return len(self._status.current_spares) if self._replica in self._status.members else None

    def _standby(self) -> int | None:
        if not self._status.is_spare(self._replica):
            return None
        return int(self._status.replicas[self._replica].state == "standby")

    def _commit_age(self) -> float:
        return self._age(max(self._commit_at, self._promoted_at))

    def _token_rate(self) -> float | None:
        return 0.0 if self._status.commands.pause else self._figures().tokens_per_second

    def _last_start(self) -> float | None:
        return self._status.started.get((self._replica, 0), {}).get("time")

    def _goodput(self) -> float:
        """Gives the goodput up to the last commit, so that a long step in progress does not count as lost."""
        elapsed = max(self._commit_at, self._promoted_at) - self._first_start - self._stood_by
        return min(self._work / elapsed, 1.0) if elapsed > 0 else math.nan

    def _checkpoint_age(self) -> float | None:
        """Gives None until the first commit of a replica that loaded nothing, which tells it of the job's saves."""
        return self._age(self._saved_at) if self._saved_at or self._commit_at else None

    def _age(self, since: float) -> float:
        return time.time() - (since or self._first_start or math.nan)

    def _membership(self, _: CallbackOptions) -> Iterator[Observation]:
        """Reports which replicas are members, of those that have a place.

        Only the first member does, or the number of series would be the square of the replicas.
        """
        members, places = self._status.members, self._status.places
        for subject in (
            sorted(places.replicas if places.most else self._known) if members[:1] == [self._replica] else ()
        ):
            yield Observation(int(subject in members), self._labels | {"subject": str(subject)})

    def _counter(self, name: str, unit: str, text: str, key: str = "", values: tuple[str, ...] = ()) -> Counter:
        """Makes a counter that is at zero from the start, or the first event would not show as an increase."""
        counter = self._meter.create_counter(f"titan_elastic.{name}", unit, text)
        for more in [{key: value} for value in values] or [{}]:
            counter.add(0, self._labels | more)
        return counter

    def _histogram(self, name: str, text: str) -> Histogram:
        return self._meter.create_histogram(
            f"titan_elastic.{name}", "s", text, explicit_bucket_boundaries_advisory=_BUCKETS
        )

    def _gauge(self, name: str, unit: str, text: str, read: Callable[[], float | None]) -> None:
        """Makes a gauge of the job's progress. A spare leaves it out: it records no step, so it would look behind."""
        self._own_gauge(name, unit, text, lambda: None if self._status.is_spare(self._replica) else read())

    def _own_gauge(self, name: str, unit: str, text: str, read: Callable[[], float | None]) -> None:
        def observe(_: CallbackOptions) -> list[Observation]:
            return [Observation(value, self._labels)] if (value := read()) is not None and math.isfinite(value) else []

        self._meter.create_observable_gauge(f"titan_elastic.{name}", [observe], unit, text)
