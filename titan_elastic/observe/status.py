"""Works out where a job stands now, from its events so far."""

from collections import deque
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from titan_elastic.history import events
from titan_elastic.history.commands import Commands
from titan_elastic.history.events import Event
from titan_elastic.history.sizes import Places
from titan_elastic.observe.figures import Figures, finite
from titan_elastic.observe.group import Group
from titan_elastic.observe.narration import News, narrate
from titan_elastic.observe.pace import Mark, Pace
from titan_elastic.observe.processes import ENDS, OVER, Process, ReplicaStatus, is_running

_RECENT = 12
_MOST_VALIDATIONS = 10_000
_LOST = ("down", "failed", "fatal", "interrupted")
_DROPPED = ("down", "gone", "refused")
_ROUTINE = (events.STEP_REJECTED, events.RUN_WARNING)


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


class Status:
    def __init__(self) -> None:
        self.members: list[int] = []
        self.step = 0
        self.commands = Commands()
        self._group = Group(self.commands)
        self.started: dict[tuple[int, int], Event] = {}
        """The `replica.started` of each present process, by replica and rank."""
        self._starts: dict[tuple[int, int, int], Event] = {}
        self._processes: dict[int, list[Process]] = {}
        """Each replica's processes that were not turned away. The present one is the last."""
        self._refusals: dict[int, Event] = {}
        """Of each replica whose last news is that a process was turned away."""
        self._inspectors: dict[int, list[Event]] = {}
        self._commit: Event = {}
        self._pace = Pace()
        """That of the process which recorded the last commit."""
        self._validations: deque[Event] = deque(maxlen=_MOST_VALIDATIONS)
        """Those that no rollback has undone."""
        self._checkpoint: Event = {}
        self._saved_at: dict[tuple[str, str], float] = {}
        """When each checkpoint was saved, by directory and lineage, for those whose manifest does not say."""
        self._at_stake = 0
        """The last committed step, or 0 once the run has finished."""
        self._finished = False
        self._counted = 0
        """The newest step that a rollback has counted as lost since the last commit."""
        self._incidents: deque[dict[str, Any]] = deque(maxlen=_RECENT)
        self._news = News()
        self._ended_with_the_job: set[int] = set()
        """The replicas whose next join is part of a launch, and so no incident."""

    @property
    def replicas(self) -> dict[int, ReplicaStatus]:
        return {replica: process.status for replica, process in self._present().items()}

    @property
    def trained(self) -> set[int]:
        """Gives the replicas whose present process has shown that it can train, as far as a pause lets it."""
        return {replica for replica, process in self._present().items() if process.is_proven}

    @property
    def places(self) -> Places:
        return self._group.places(self.members)

    @property
    def current_spares(self) -> list[int]:
        """Gives the spares that the last commit names."""
        return [replica for replica in self._commit.get("spares", ()) if replica not in self.members]

    def is_spare(self, replica: int) -> bool:
        """Says whether a replica's present process stands by, or is to once it has caught up, or ended so."""
        if not (process := self._present().get(replica)) or process.stands_by:
            return bool(process)
        has_no_room = self.places.is_full and replica not in self.members
        is_new = not process.joined and process.status.state not in OVER
        return (is_new and has_no_room) or (not process.joined and bool(process.started.get("spare")))

    def observe(self, event: Event) -> None:
        name = event["event"]
        if name == events.REPLICA_STARTED:
            self.started[event["replica"], event["rank"]] = event
            self._starts[event["replica"], event["rank"], event["pid"]] = event
        elif name == events.STEP_COMMITTED and (
            own := self._starts.get((event["replica"], event["rank"], event["pid"]))
        ):
            self.started[event["replica"], event["rank"]] = own  # The last to start may have been turned away.
        elif name == events.VALIDATION_FINISHED:  # Under pipeline parallelism, another rank than 0 has the loss.
            self._validations.append(event | {"step": int(event["step"])})
        if event.get("rank") and not name.startswith("rank."):
            return
        self.commands.observe(event)
        self._group.observe(event, self.started.get((event.get("replica", -1), 0), {}), self.members)
        if name == events.REPLICA_REFUSED and "replica" in event:
            self._turn_away(event)
        elif "replica" in event:
            self._own(self._process_of(event), event)
        if name == events.REPLICA_DROPPED and self._stands_by(event["subject"], event["subject_incarnation"]):
            return  # The members drop one that a resize has made a spare when it first misses a round.
        if name in (events.REPLICA_DROPPED, events.REPLICA_LEFT):
            self._gone(event)
        elif name in (events.CHECKPOINT_SAVED, events.CHECKPOINT_LOADED):
            self._note_checkpoint(event)
        elif name == events.RUN_ROLLED_BACK:
            self._counted = max(self._counted, event["from_step"])
            self._undo_validations(event["step"])
        elif name == events.RUN_EXITED and event.get("job_over"):
            self._ended_with_the_job.add(event["replica"])
        healed = name == events.REPLICA_JOINED and event["reason"] == "healed"
        returned = healed and event["subject"] not in self._ended_with_the_job | self._group.newcomers
        left = name == events.REPLICA_LEFT and event["reason"] not in events.BY_COMMAND
        line = narrate(event) if name not in _ROUTINE else None
        if line and (line.alarming or returned or left) and self._news.is_new(event):
            self._incidents.append({"time": event["time"], "event": name, "text": line.text})

    def snapshot(self) -> dict[str, Any]:
        commit, saved, pause, present = self._commit, self._checkpoint, self.commands.pause, self._present()
        replicas = {n: self._describe(n, present.get(n)) for n in sorted({*present, *self._refusals})}
        starts = [process.started for process in present.values() if process.started]
        steps = max(starts, key=lambda event: event["time"])["steps"] if starts else None
        # A job that is launched into a pause has holders, and no step to show them.
        paused = (n for n, process in present.items() if process.status.state == "paused" and not self.is_spare(n))
        members = {*self.members, *paused}
        active = [n for n in sorted(members) if replicas.get(n, {}).get("state") not in OVER]
        places = self._group.places(active)
        self._mark_absent(replicas, places)
        spares = {n: "standby" for n in self.current_spares if n not in present} | {
            n: replicas[n]["state"] for n in present if self.is_spare(n) and n not in active
        }
        return {
            "step": self.step,
            "steps": self.commands.last_step(steps),
            "loss": finite(commit.get("loss")),
            **asdict(self.figures(steps)),
            "committed_at": commit.get("time"),
            "paused": {"step": pause["step"], "time": pause["time"]} if pause else None,
            "settings": self.commands.describe_settings(),
            "size": places.size if places.most else None,
            "members": active,
            "missing": list(places.missing),
            "spares": dict(sorted(spares.items())),
            "replicas": dict(sorted(replicas.items())),
            "checkpoint": {key: saved.get(key) for key in ("step", "time", "path", "replica")} if saved else None,
            "incidents": list(self._incidents),
        }

    def figures(self, configured_steps: int | None) -> Figures:
        end = self.step if self._finished else self.commands.last_step(configured_steps)  # The data may end first.
        return Figures.at(self.step, end, self._pace, self._commit, self._validations[-1] if self._validations else {})

    def unsaved(self) -> Unsaved | None:
        """Gives the steps after the last checkpoint. It means something only with the events of all replicas."""
        if (saved := max(self._checkpoint.get("step", 0), self._counted)) >= self._at_stake:
            return None
        states = {replica: each["state"] for replica, each in self.snapshot()["replicas"].items()}
        holders = {replica: process for replica, process in self._present().items() if process.holds_state}
        # One that its peers have dropped may only be frozen or cut off.
        dropped = (process.started for replica, process in holders.items() if states[replica] in _DROPPED)
        held = any(states[n] not in OVER for n in holders) or any(map(is_running, filter(None, dropped)))
        absent = set(self._commit["members"]) - states.keys()
        return Unsaved(saved + 1, self._at_stake, lost=not (held or absent))

    def _present(self) -> dict[int, Process]:
        return {replica: each[-1] for replica, each in self._processes.copy().items()}

    def _process_of(self, event: Event) -> Process:
        """Gives the process that an event is about. What a supervisor or a watcher says is about the present one."""
        replica, processes = event["replica"], self._processes.get(event["replica"], [])
        if event["event"] == events.REPLICA_STARTED:
            last = processes[-1].status if processes else ReplicaStatus()
            own = Process(event, ReplicaStatus("starting", last.step, event["host"]))
        else:
            written = (each for each in reversed(processes) if each.started.get("pid") == event.get("pid"))
            own = next(written, processes[-1] if processes else Process({}, ReplicaStatus()))
            if processes and (own is processes[-1] or event["event"] != events.STEP_COMMITTED):
                return own
        # A new list, since the inspector's threads may be reading the old one.
        self._processes[replica] = [*(each for each in processes if each is not own), own]
        return own

    def _turn_away(self, event: Event) -> None:
        """Forgets a process that may not join. Another with its id may be a member, and is then the present one."""
        replica = event["replica"]
        self._refusals[replica] = event
        processes = self._processes.get(replica, [])
        refused = next((each for each in reversed(processes) if each.started.get("pid") == event["pid"]), None)
        if refused and refused.holds_state:  # It was a member, until the job went on without it.
            refused.status.state, refused.status.detail = "refused", event["reason"]
        elif refused:
            self._forget(replica, refused)

    def _forget(self, replica: int, refused: Process) -> None:
        if not (others := [each for each in self._processes[replica] if each is not refused]):
            self._processes.pop(replica, None)
            return
        self._processes[replica] = others
        if started := others[-1].started:
            self.started[replica, 0] = started
            inspectors = self._inspectors.get(replica, [])
            if len(inspectors) > 1 and inspectors[-1]["time"] > started["time"]:
                self._inspectors[replica] = inspectors[:-1]

    def _undo_validations(self, step: int, of_replica: int | None = None) -> None:
        """Forgets the validations of later steps. With `of_replica`, only if that one made the last."""
        done = self._validations
        if done and done[-1]["step"] > step and of_replica in (None, done[-1].get("replica")):
            # A new one, since the inspector's threads may be reading the old one.
            self._validations = deque((each for each in done if each["step"] <= step), _MOST_VALIDATIONS)

    def _note_checkpoint(self, event: Event) -> None:
        """Keeps the job's newest checkpoint. A slow disk's copy of an older one may be the last to be finished."""
        known, copy = self._checkpoint, (str(event.get("directory")), str(event.get("lineage")))
        if event["event"] == events.CHECKPOINT_SAVED:
            self._saved_at[copy] = event["time"]
        elsewhere = event.get("directory") != known.get("directory") and event["event"] == events.CHECKPOINT_SAVED
        is_late = event["step"] < known.get("step", 0) and event.get("generation", 0) <= known.get("generation", -1)
        if not (elsewhere and is_late):
            self._checkpoint = event | {"time": self._saved_at.get(copy) or event.get("saved_at") or event["time"]}

    def _own(self, process: Process, event: Event) -> None:
        name, number = event["event"], event["replica"]
        is_spare = name == events.COMMAND_AGREED and self.is_spare(number)
        process.observe(event, paused=bool(self.commands.pause), is_spare=is_spare)
        if name not in (events.INSPECTOR_STARTED, events.RUN_WARNING):  # A refused process's watcher may say those.
            self._refusals.pop(number, None)
        if name == events.RUN_EXITED and event["outcome"] == "finished":
            self._finished, self._at_stake = True, 0 if event["step"] == self.step else self._at_stake
        elif name in (events.REPLICA_STARTED, events.STEP_COMMITTED):
            self._finished = False
        is_pause = name == events.COMMAND_AGREED and (event["key"], event["value"]) == ("run", "pause")
        if name in (events.CHECKPOINT_LOADED, events.REPLICA_HEALED) or is_pause:
            self.step = self.step or event["step"]  # A watcher knows of no commit of an earlier launch.
        elif name == events.STEP_COMMITTED:
            self._note_commit(process, event)
        elif name in (events.REPLICA_JOINED, events.SYNC_INTERVAL_PROGRESSED):
            self.members = event.get("members", self.members)
        elif name in (*ENDS, events.SPARE_READY):
            self.members = [member for member in self.members if member != number]
        elif name == events.SPARE_PROMOTED:
            self.step = max(self.step, event["step"])
        elif name == events.INSPECTOR_STARTED:
            self._inspectors[number] = [*self._inspectors.get(number, [])[-1:], event]

    def _mark_absent(self, replicas: dict[int, dict[str, Any]], places: Places) -> None:
        """Tells those whom the job does without, and those whom it awaits, from those that are down."""
        needed = {*places.replicas, *(() if places.members else self._commit.get("members", ()))}
        for number, process in self._present().items() if places.most and self._commit else ():
            state = replicas.get(number, {}).get("state")
            is_lost = state in _LOST or (state == "silent" and process.joined)
            if is_lost and number not in needed and not self.is_spare(number):
                replicas[number]["state"] = "gone"
        resized = (self.commands.resize or {}).get("time", 0)
        for number in self._group.awaited(places.members):
            row = replicas.setdefault(number, self._describe(number, None))
            if row["state"] in OVER and row["heard"] < resized:
                row |= {"state": "awaited", "detail": "a resize has made room for it"}

    def _note_commit(self, process: Process, event: Event) -> None:
        # A member that has just come back has no gradient norm or MFU until TorchTitan next logs.
        self._commit = self._commit | event if event.get("lineage") == self._commit.get("lineage") else event
        self.members, self.step = event["members"], event["step"]
        self._undo_validations(self.step, event["replica"])  # Only one replica records a rollback.
        self._ended_with_the_job.discard(event["replica"])
        self._at_stake, self._counted = int(self.step), 0
        if "total_tokens" in event:
            mark = Mark(event["time"], event["step"], event["total_tokens"], event["members"])
            # After a rejection, `seconds` is only the last attempt, which did not compute again.
            work = events.work_seconds(event.get("seconds", 0.0), event.get("phases", {}))
            process.pace.commit(mark, event.get("steps", 1), event["tokens"], work)
            self._pace = process.pace

    def _stands_by(self, replica: int, incarnation: str) -> bool:
        processes = self._processes.get(replica, [])
        return any(each.stands_by and each.started.get("incarnation") == incarnation for each in processes)

    def _gone(self, event: Event) -> None:
        self.members = [member for member in self.members if member != event["subject"]]
        commanded = event["event"] == events.REPLICA_LEFT and event["reason"] in events.BY_COMMAND
        if event["event"] == events.REPLICA_DROPPED:
            self._ended_with_the_job.discard(event["subject"])
        for process in self._processes.get(event["subject"], []):
            if process.status.state not in OVER and process.started.get("incarnation") == event["subject_incarnation"]:
                process.status.state, process.status.detail = "stopped" if commanded else "down", event["reason"]
                self._refusals.pop(event["subject"], None)

    def _describe(self, number: int, process: Process | None) -> dict[str, Any]:
        """Gives a replica's row. A refusal does not hide a process of that replica that lives."""
        row = asdict(self._vitals(number, process) if process else ReplicaStatus())
        row["starts"] = sum(bool(each.started) for each in self._processes.get(number, []))
        row["inspector"] = self._inspectors.get(number, [{}])[-1].get("url")
        if (refusal := self._refusals.get(number)) and row["state"] in OVER:
            row |= {"state": "refused", "heard": refusal["time"], "detail": refusal["reason"]}
        return row

    def _vitals(self, number: int, process: Process) -> ReplicaStatus:
        """Corrects a replica's state if its process is gone, paused or silent.

        The history cannot say that a process died, if nothing outlived it.
        """
        paused = bool(self.commands.pause)
        if process.status.state in OVER or not process.started:
            return process.status
        if is_running(process.started) is False:
            return replace(process.status, state="down", detail="its process is gone")
        if self.is_spare(number):
            witnessed = len(self._processes) > 1 and not paused  # Its own watcher reads no member's history.
            return process.as_spare(self._commit, self._group.sightings.get(number, {}), witnessed=witnessed)
        return process.as_member(self._commit, paused=paused)
