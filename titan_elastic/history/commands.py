"""Follows an operator's commands: which were given, and which are in force."""

import contextlib
import math
from typing import Any, NamedTuple

from titan_elastic.history import events
from titan_elastic.history.events import Event

SIZE = "fault_tolerance.group_size"
"""The key of a resize."""
_NO_SETTINGS = ("run", "save", "drain")


class Period(NamedTuple):
    start: float
    end: float


def is_by_launch(command: Event) -> bool:
    """Says whether a launch made the command, to end a stop or a drain, or to take an edited value."""
    return "+" in str(command.get("id"))


class Commands:
    def __init__(self) -> None:
        self.given: dict[str, Event] = {}
        """The first record of each command, by its id. Every holder records it, and does so again after a restart."""
        self.settings: dict[str, Event] = {}
        """The commands whose value stands in for the config file's, by the setting's name."""
        self.resizes: list[Event] = []
        self.pauses: list[Period] = []
        """The last has no end while the job is paused."""
        self.pause: Event | None = None
        """The command by which the job is paused now."""
        self.stopping = False
        """Whether the last word on the run was to stop."""

    @classmethod
    def among(cls, history: list[Event]) -> "Commands":
        """Follows events that are sorted by time."""
        commands = cls()
        for event in history:
            with contextlib.suppress(KeyError, TypeError):  # A damaged line.
                commands.observe(event)
        return commands

    @property
    def resize(self) -> Event | None:
        """Gives the resize that is in force."""
        return self.resizes[-1] if self.resizes else None

    def observe(self, event: Event) -> None:
        if event["event"] == events.RUN_EXITED and event["outcome"] == "finished":
            self._end_pause(event["time"])  # A relaunch with fewer steps may end a paused job.
        if event["event"] != events.COMMAND_AGREED or event["id"] in self.given:
            return
        key, value = str(event["key"]), event["value"]
        self.given[event["id"]] = event
        if key == SIZE and isinstance(event.get("size"), int):
            self.resizes.append(event)
        if key == "run":
            self.stopping = value == "stop"
            if value != "pause":
                self._end_pause(event["time"])
            elif not self.pause:
                self.pause = event
                self.pauses.append(Period(event["time"], math.inf))
        elif key.partition(" ")[0] not in _NO_SETTINGS:
            self.settings.pop(key, None)
            if value is not None:
                self.settings[key] = event

    def last_step(self, configured: int | None) -> int | None:
        """Gives `training.steps` as it is now, where the config file says `configured`."""
        live = self.settings.get("training.steps")
        return int(live["value"]) if live else configured

    def describe_settings(self) -> dict[str, dict[str, Any]]:
        return {key: {"value": each["value"], "step": each["step"]} for key, each in self.settings.copy().items()}

    def _end_pause(self, now: float) -> None:
        if self.pause:
            self.pauses[-1] = Period(self.pause["time"], max(now, self.pause["time"]))
            self.pause = None
