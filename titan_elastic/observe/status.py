"""Works out where a job stands now, from its events so far."""

import contextlib
import math
import socket
import time
from collections import deque
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import psutil

from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.observe.narration import News, narrate

_RECENT = 12
_SILENT_SECONDS = 60
_OVER = ("down", "finished", "interrupted", "failed", "fatal")
_ROUTINE = (events.STEP_REJECTED, events.RUN_WARNING)


@dataclass
class ReplicaStatus:
    state: str = "down"
    """`starting`, `training`, `waiting`, `silent`, `down`, or the outcome of its exit."""
    step: int = 0
    host: str = ""
    heard: float = 0.0
    """The time of its last event."""
    detail: str = ""
    starts: int = 0
    inspector: str | None = None


class Unsaved(NamedTuple):
    """A run's newest steps, which are in no checkpoint."""

    first: int
    last: int
    lost: bool
    """Every process that held them has ended."""

    @property
    def steps(self) -> int:
        return self.last - self.first + 1

    def __str__(self) -> str:
        steps = f"steps {self.first} to {self.last} were" if self.steps > 1 else f"step {self.last} was"
        return f"{steps} committed and never saved"


def is_running(started: Event) -> bool | None:
    """Says whether the process that wrote this event lives. None where it is on another host."""
    if started["host"] != socket.gethostname():
        return None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(started["pid"])
        # A later process may have got its id. The kernel's start times are good to a second.
        return bool(process.create_time() < started["time"] + 1 and process.status() != psutil.STATUS_ZOMBIE)
    return False


class Status:
    def __init__(self) -> None:
        self.members: list[int] = []
        self.step = 0
        self.replicas: dict[int, ReplicaStatus] = {}
        self.started: dict[tuple[int, int], Event] = {}
        """The `replica.started` of each present process, by replica and rank."""
        self.trained: set[int] = set()
        """The replicas whose present process has committed a step, or taken one within a sync interval."""
        self._starts: dict[tuple[int, int, int], Event] = {}
        self._commit: Event = {}
        self._checkpoint: Event = {}
        self._holders: set[int] = set()
        """The replicas whose present process has had the job's state."""
        self._at_stake = 0
        """The last committed step, or 0 once the run has finished."""
        self._counted = 0
        """The newest step that a rollback has counted as lost since the last commit."""
        self._incidents: deque[dict[str, Any]] = deque(maxlen=_RECENT)
        self._news = News()

    def observe(self, event: Event) -> None:
        name = event["event"]
        if name == events.REPLICA_STARTED:
            self.started[event["replica"], event["rank"]] = event
            self._starts[event["replica"], event["rank"], event["pid"]] = event
        elif name == events.STEP_COMMITTED and (
            own := self._starts.get((event["replica"], event["rank"], event["pid"]))
        ):
            self.started[event["replica"], event["rank"]] = own  # The last to start may have been turned away.
        if event.get("rank") and not name.startswith("rank."):
            return
        if "replica" in event:
            self._own(self.replicas.setdefault(event["replica"], ReplicaStatus()), event)
        if name in (events.REPLICA_DROPPED, events.REPLICA_LEFT):
            self._gone(event)
        elif name in (events.CHECKPOINT_SAVED, events.CHECKPOINT_LOADED):
            self._note_checkpoint(event)
        elif name == events.RUN_ROLLED_BACK:
            self._counted = max(self._counted, event["from_step"])
        returned = name == events.REPLICA_JOINED and event["reason"] == "healed"
        line = narrate(event) if name not in _ROUTINE else None
        if line and (line.alarming or returned or name == events.REPLICA_LEFT) and self._news.is_new(event):
            self._incidents.append({"time": event["time"], "event": name, "text": line.text})

    def snapshot(self) -> dict[str, Any]:
        commit, saved, starts = self._commit, self._checkpoint, dict(self.started)
        replicas = {
            n: asdict(each) | self._vitals(each, starts.get((n, 0))) for n, each in sorted(self.replicas.items())
        }
        loss = float(commit.get("loss", math.nan))
        return {
            "step": self.step,
            "steps": max(starts.values(), key=lambda event: event["time"])["steps"] if starts else None,
            "loss": loss if math.isfinite(loss) else None,
            "committed_at": commit.get("time"),
            "members": [n for n in self.members if replicas.get(n, {}).get("state") not in _OVER],
            "replicas": replicas,
            "checkpoint": {key: saved.get(key) for key in ("step", "time", "path", "replica")} if saved else None,
            "incidents": list(self._incidents),
        }

    def unsaved(self) -> Unsaved | None:
        """Gives the steps after the last checkpoint. It means something only with the events of all replicas."""
        if (saved := max(self._checkpoint.get("step", 0), self._counted)) >= self._at_stake:
            return None
        states = {replica: each["state"] for replica, each in self.snapshot()["replicas"].items()}
        # One that its peers have dropped may only be frozen or cut off.
        dropped = (self.started.get((replica, 0)) for replica in self._holders if states[replica] == "down")
        held = any(states[n] not in _OVER for n in self._holders) or any(map(is_running, filter(None, dropped)))
        absent = set(self._commit["members"]) - states.keys()
        return Unsaved(saved + 1, self._at_stake, lost=not (held or absent))

    def _note_checkpoint(self, event: Event) -> None:
        """Keeps the job's newest checkpoint. A slow disk's copy of an older one may be the last to be finished."""
        known = self._checkpoint
        elsewhere = event.get("directory") != known.get("directory") and event["event"] == events.CHECKPOINT_SAVED
        is_late = event["step"] < known.get("step", 0) and event.get("generation", 0) <= known.get("generation", -1)
        if not (elsewhere and is_late):
            self._checkpoint = event

    def _own(self, replica: ReplicaStatus, event: Event) -> None:
        name, replica.heard = event["event"], event["time"]
        if name == events.RUN_EXITED and event["outcome"] == "finished" and event["step"] == self.step:
            self._at_stake = 0
        if name in (events.STEP_COMMITTED, events.REPLICA_HEALED):
            self._holders.add(event["replica"])
        # An interval's first report comes before its first step.
        if name == events.STEP_COMMITTED or (
            name == events.SYNC_INTERVAL_PROGRESSED and event.get("inner_step", 0) > event["step"]
        ):
            self.trained.add(event["replica"])
        if name == events.STEP_COMMITTED:
            self._commit, self.members, self.step = event, event["members"], event["step"]
            self._at_stake, self._counted = int(self.step), 0
            replica.state, replica.step, replica.detail = "training", event["step"], ""
        elif name == events.REPLICA_STARTED:
            replica.state, replica.host, replica.starts = "starting", event["host"], replica.starts + 1
            self._holders.discard(event["replica"])
            self.trained.discard(event["replica"])
        elif name in (events.REPLICA_JOINED, events.SYNC_INTERVAL_PROGRESSED):
            self.members = event.get("members", self.members)
            replica.state, replica.step, replica.detail = "training", event["step"], ""
        elif name == events.QUORUM_WAITING:
            replica.state, replica.detail = "waiting", event["reason"]
        elif name in (events.RANK_FAILED, events.RANK_HUNG, events.RUN_EXITED):
            replica.state, replica.detail = event.get("outcome", "down"), event.get("message") or event["reason"]
            self.members = [member for member in self.members if member != event["replica"]]
        elif name == events.INSPECTOR_STARTED:
            replica.inspector = event["url"]

    def _gone(self, event: Event) -> None:
        self.members = [member for member in self.members if member != event["subject"]]
        replica, started = self.replicas.get(event["subject"]), self.started.get((event["subject"], 0), {})
        if replica and replica.state not in _OVER and started.get("incarnation") == event["subject_incarnation"]:
            replica.state, replica.detail = "down", event["reason"]

    def _vitals(self, replica: ReplicaStatus, started: Event | None) -> dict[str, str]:
        """Corrects a replica's state if its process is gone or silent.

        The history cannot say that a process died, if nothing outlived it.
        """
        if replica.state in _OVER or not started:
            return {}
        if is_running(started) is False:
            return {"state": "down", "detail": "its process is gone"}
        patience = max(_SILENT_SECONDS, 3 * self._commit.get("seconds", 0))
        return {"state": "silent"} if time.time() > replica.heard + patience and replica.state != "waiting" else {}
