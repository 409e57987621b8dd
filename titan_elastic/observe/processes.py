"""Works out the state of one process of a replica, from its events and from what the members say of it."""

import contextlib
import socket
import time
from dataclasses import dataclass, field, replace

import psutil

from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.standby import SIGHTING_COMMITS
from titan_elastic.observe.pace import Pace

OVER = ("down", "gone", "awaited", "refused", "failed", "fatal", *events.PLANNED_OUTCOMES)
"""The states of a replica that has no process in the job."""
ENDS = (events.RANK_FAILED, events.RANK_HUNG, events.RUN_EXITED)
_SILENT_SECONDS = 60


@dataclass
class ReplicaStatus:
    state: str = "down"
    """One of those in docs/watching.md."""
    step: int = 0
    host: str = ""
    heard: float = 0.0
    """The time of its last event, or of the last commit that named it as a spare."""
    detail: str = ""


def is_running(started: Event) -> bool | None:
    """Says whether the process that wrote this event lives. None where it is on another host."""
    if started["host"] != socket.gethostname():
        return None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(started["pid"])
        # A later process may have got its id. The kernel's start times are good to a second.
        return bool(process.create_time() < started["time"] + 1 and process.status() != psutil.STATUS_ZOMBIE)
    return False


@dataclass
class Process:
    """One life of a replica's rank 0."""

    started: Event
    status: ReplicaStatus
    holds_state: bool = False
    loaded: bool = False
    joined: bool = False
    trained: bool = False
    """Whether it has committed a step, taken one within a sync interval, or been current as a spare."""
    stands_by: bool = False
    """Whether it has been current as a spare, and has not taken over since."""
    pace: Pace = field(default_factory=Pace)

    @property
    def is_proven(self) -> bool:
        """Says whether it has shown that it can train. In a pause, holding the state is all that it can show."""
        has_state = self.holds_state or self.loaded or not self.status.step  # At step 0 all have the same.
        return self.trained or (self.status.state == "paused" and has_state)

    def observe(self, event: Event, *, paused: bool, is_spare: bool) -> None:
        name, status = event["event"], self.status
        status.heard = event["time"]
        self.pace.observe(event)
        self.holds_state |= name in (events.STEP_COMMITTED, events.REPLICA_HEALED, events.SPARE_READY)
        self.loaded |= name == events.CHECKPOINT_LOADED
        self.joined |= name in (events.STEP_COMMITTED, events.REPLICA_JOINED, events.SPARE_PROMOTED)
        if name in (events.STEP_COMMITTED, events.REPLICA_JOINED, events.SYNC_INTERVAL_PROGRESSED):
            # An interval's first report comes before its first step.
            self.trained |= name == events.STEP_COMMITTED or event.get("inner_step", 0) > event["step"]
            self.stands_by, status.state, status.step, status.detail = False, "training", event["step"], ""
        elif name in ENDS:
            status.state, status.detail = event.get("outcome", "down"), event.get("message") or event["reason"]
        elif name == events.SPARE_READY or self.stands_by:
            self._observe_as_spare(event, paused=paused)
        elif name == events.COMMAND_AGREED and event["key"] == "run":
            if event["value"] == "pause":
                status.state, status.step, status.detail = "paused", max(status.step, event["step"]), ""
            elif status.state == "paused":
                status.state = "starting" if is_spare else "training"
        elif name == events.QUORUM_WAITING and not (status.state == "paused" and paused):
            status.state, status.detail = "waiting", event["reason"]

    def as_member(self, commit: Event, *, paused: bool) -> ReplicaStatus:
        """Gives the status of a process that may live. `commit` is the job's last."""
        status = self.status
        if paused:  # It has nothing to write.
            return status if status.state == "starting" else replace(status, state="paused", detail="")
        return replace(status, state="silent") if _is_silent(status, commit) and status.state != "waiting" else status

    def as_spare(self, commit: Event, sighting: Event, *, witnessed: bool) -> ReplicaStatus:
        """Gives the status of a spare that may live. It writes nothing, so the members' word counts.

        `sighting` is the last commit that named it. Unless it is `witnessed`, no such commit is to be expected.
        """
        if not self.stands_by:
            return replace(self.status, state="catching up")
        status, lag = self.status, SIGHTING_COMMITS * commit.get("steps", 1)
        if sighting.get("time", 0) > status.heard and sighting["step"] >= status.step:
            status = replace(status, step=sighting["step"], heard=sighting["time"])
        is_passed = commit.get("time", 0) > status.heard and commit["step"] > status.step + lag
        if status.state == "standby" and (is_passed or (witnessed and _is_silent(status, commit))):
            return replace(status, state="silent", detail="the members no longer see it keep up")
        return status

    def _observe_as_spare(self, event: Event, *, paused: bool) -> None:
        """Waits and pauses leave a spare as it is, since no commit of its own would end them."""
        name, status = event["event"], self.status
        if name == events.SPARE_READY:
            self.stands_by = self.trained = True
            status.state, status.step, status.detail = "standby", event["step"], ""
        elif name == events.HEAL_FAILED:
            status.state, status.detail = "catching up", event["reason"]
        elif name == events.SPARE_PROMOTED:
            self.stands_by = False
            status.state, status.step, status.detail = "paused" if paused else "training", event["step"], ""


def _is_silent(status: ReplicaStatus, commit: Event) -> bool:
    return bool(time.time() > status.heard + max(_SILENT_SECONDS, 3 * commit.get("seconds", 0)))
