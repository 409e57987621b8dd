"""Reads from the history of a rehearsal what held."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from titan_elastic.history import events as names
from titan_elastic.history.events import Event

_MOST_FAILED_HEALS = 3
_MOST_REJECTIONS = 10


class Finding(NamedTuple):
    name: str
    held: bool | None
    """None where it could not be tried."""
    text: str


def _named(events: list[Event], name: str, after: float = 0.0) -> list[Event]:
    """Gives those of rank 0, and of the processes that are no rank."""
    return [e for e in events if e["event"] == name and not e.get("rank") and e["time"] > after]


def _last_reason(events: list[Event]) -> str:
    troubles = (names.RANK_FAILED, names.RANK_HUNG, names.HEAL_FAILED, names.STEP_REJECTED, names.CHECKPOINT_FAILED)
    found = [event for event in events if event["event"] in (*troubles, names.QUORUM_WAITING)]
    return f"{found[-1]['event']}: {found[-1]['reason']}" if found else "the history gives no reason"


class FirstLaunch:
    """The launch in which the last replica is killed, comes back, and all are then told to stop."""

    def __init__(self, replicas: int, watch_seconds: float) -> None:
        self.victim = replicas - 1
        self._replicas = replicas
        self._watch_seconds = watch_seconds

    def is_over(self, events: list[Event]) -> bool:
        """Says whether all has been seen that needs no stop, or something has gone wrong."""
        together = self._commits_after_return(events)
        watched = together and together[-1]["time"] >= self._killed_at(events) + self._watch_seconds
        return bool(self._trouble(events) or (len(together) > 1 and watched))

    def saved_step(self, events: list[Event]) -> int:
        return int(_named(events, names.CHECKPOINT_SAVED)[-1]["step"])

    def findings(self, events: list[Event], error: str) -> Iterator[Finding]:
        """Each finding rests on those before it, so the caller must stop at the first that did not hold."""
        trouble, killed_at = self._trouble(events), self._killed_at(events)
        why = trouble or error or _last_reason(events)
        before = [e for e in _named(events, names.STEP_COMMITTED) if e["time"] < killed_at and e["replica"] == 0]
        if killed_at == float("inf") or not before or len(before[-1]["members"]) < self._replicas:
            yield Finding("Steps", False, why)
            return
        devices = ", ".join(sorted({event["device"] for event in events if event["event"] == names.REPLICA_STARTED}))
        yield Finding("Steps", True, f"the loss is {before[-1]['loss']:.4g} at step {before[-1]['step']}, on {devices}")
        yield from self._kill_and_heal(events, trouble, why)
        last = self._commits_after_return(events)[-1]["step"]
        saves = [event for event in _named(events, names.CHECKPOINT_SAVED) if event["step"] >= last]
        if error or not saves:
            yield Finding("Stop", False, error or f"SIGTERM saved nothing. {why}")
            return
        size = f"{saves[-1]['bytes'] / 1e6:.0f} MB in {saves[-1]['seconds']:.1f} s"
        yield Finding("Stop", True, f"SIGTERM saved step {saves[-1]['step']}, {size}")

    def _kill_and_heal(self, events: list[Event], trouble: str, why: str) -> Iterator[Finding]:
        killed_at, together = self._killed_at(events), self._commits_after_return(events)
        back = f"trained again {together[0]['time'] - killed_at:.1f} s after the kill" if together else ""
        if self._replicas == 1:
            held = bool(together) and not trouble
            yield Finding("Kill", held, f"the replica {back}" if held else why)
            yield Finding("Heal", None, "it needs fault_tolerance.enable, and devices for two replicas")
            return
        restarted = [e for e in _named(events, names.REPLICA_RESTARTED) if e["subject"] != self.victim]
        # The step that was under way may have had the victim's gradients already.
        went_on = [e for e in _named(events, names.STEP_COMMITTED, killed_at) if self.victim not in e["members"]]
        if restarted or not (went_on := went_on or together):
            yield Finding("Kill", False, why)
            return
        pause = f"{went_on[0]['time'] - killed_at:.1f} s"
        yield Finding("Kill", True, f"replica {self.victim} was killed, and the job committed again after {pause}")
        heals = [event for event in _named(events, names.REPLICA_HEALED, killed_at) if event["replica"] == self.victim]
        if trouble or not (heals and together):
            yield Finding("Heal", False, why)
            return
        size = f"{heals[-1]['bytes'] / 1e6:.0f} MB in {heals[-1]['seconds']:.1f} s"
        pace = statistics.median(event["seconds"] / event.get("steps", 1) for event in together[1:] or together)
        yield Finding("Heal", True, f"replica {self.victim} fetched {size}, and {back}. A step takes {pace:.2f} s")

    def _killed_at(self, events: list[Event]) -> float:
        return min((event["time"] for event in _named(events, names.FAULT_INJECTED)), default=float("inf"))

    def _commits_after_return(self, events: list[Event]) -> list[Event]:
        commits = _named(events, names.STEP_COMMITTED, self._killed_at(events))
        return [e for e in commits if e["replica"] == self.victim and len(e["members"]) == self._replicas]

    def _trouble(self, events: list[Event]) -> str:
        """Names what went wrong beyond the planned kill."""
        killed_at, restarts = self._killed_at(events), _named(events, names.REPLICA_RESTARTED)
        planned = [event for event in restarts if event["subject"] == self.victim and event["time"] > killed_at][:1]
        if unplanned := [event for event in restarts if event not in planned]:
            return f"replica {unplanned[0]['subject']} failed: {unplanned[0]['reason']}"
        if exits := [e for e in _named(events, names.RUN_EXITED) if e["reason"] not in ("killed", "signal")]:
            return f"replica {exits[0]['replica']} exited: {exits[0]['message'] or exits[0]['reason']}"
        if diverged := _named(events, names.REPLICA_DIVERGED):
            return f"the replicas' states came to differ: {diverged[0]['reason']}"
        if len(failed := _named(events, names.HEAL_FAILED)) >= _MOST_FAILED_HEALS:
            return f"{len(failed)} heals failed: {failed[-1]['reason']}"
        if len(rejected := _named(events, names.STEP_REJECTED)) >= _MOST_REJECTIONS * self._replicas:
            return f"the members cannot reduce their gradients: {rejected[-1]['reason']}"
        return ""


def second_launch(events: list[Event], error: str, saved: int, stride: int) -> Iterator[Finding]:
    """Judges the launch that resumes from step `saved`, saves after one commit, and exits after three."""
    why = error or _last_reason(events)
    loads = [event for event in _named(events, names.CHECKPOINT_LOADED) if event["step"] == saved]
    reached = max((event["step"] for event in _named(events, names.STEP_COMMITTED)), default=0)
    if restarts := _named(events, names.REPLICA_RESTARTED):
        yield Finding("Resume", False, f"replica {restarts[0]['subject']} failed: {restarts[0]['reason']}")
    elif not loads or reached < saved + 3 * stride:
        yield Finding("Resume", False, why)
    else:
        yield Finding("Resume", True, f"step {saved} loaded in {loads[0]['seconds']:.1f} s, and training went on")
    saves = [event for event in _named(events, names.CHECKPOINT_SAVED) if event["step"] < reached]
    if error or not saves:
        yield Finding("Save", False, why)
    else:
        yield Finding("Save", True, f"a save during training held it up for {saves[0]['blocked_seconds']:.2f} s")
