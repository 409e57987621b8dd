"""Follows a job's size as events arrive: whose places are empty, who is awaited, and which spares are current."""

from collections.abc import Sequence

from titan_elastic.history import events
from titan_elastic.history.commands import Commands
from titan_elastic.history.events import Event
from titan_elastic.history.sizes import Places, most_members, places, takes_any_id


class Group:
    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self._started: Event = {}
        """Of the process that recorded the last commit, or of the last to start where there is none."""
        self._owners: list[int] | None = None
        self._dealt_for: Event | None = None
        """The resize that was in force at the last commit."""
        self._has_commit = False
        self._resize: Event | None = None
        self.newcomers: frozenset[int] = frozenset()
        """Those for whom a resize has made room, until their first commit."""
        self.sightings: dict[int, Event] = {}
        """By spare, the last commit that named it as current."""

    def observe(self, event: Event, started: Event, members: Sequence[int]) -> None:
        """Takes an event that the commands have seen. `started` is of its process, and `members` are as before it."""
        if self._commands.resize is not self._resize:
            self._resize = self._commands.resize
            before = places(members, self._owners, self._started, self._dealt_for)
            room = () if takes_any_id(self._started, self._resize) else range(most_members({}, self._resize))
            self.newcomers = frozenset(room) - (before.replicas - self.newcomers)
        elif event["event"] == events.REPLICA_STARTED and not self._has_commit:
            self._started = event
        elif event["event"] == events.STEP_COMMITTED:
            self._started, self._owners = started or self._started, event.get("owners")
            self._has_commit, self._dealt_for = True, self._resize
            self.newcomers -= set(event["members"])
            # A new one, since the inspector's threads may be reading the old one.
            self.sightings = self.sightings | dict.fromkeys(event.get("spares", ()), event)

    def places(self, members: Sequence[int]) -> Places:
        """Gives the places now. A resize counts from when it is agreed, though the next commit deals the data."""
        resize = self._resize
        owners = self._owners if resize is self._dealt_for else range(most_members({}, resize))
        return places(members, owners, self._started, resize)

    def awaited(self, members: Sequence[int]) -> list[int]:
        """Gives the newcomers for whom there still is room. A spare may have taken it."""
        now = self.places(members)
        room = now.most - len(now.replicas - self.newcomers | set(members))
        return sorted(self.newcomers - set(members))[: max(room, 0)]
