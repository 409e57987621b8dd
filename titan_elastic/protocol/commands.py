"""An operator's commands, and how replicas combine what they know of them.

Each command is about one *key*, and replaces the one before it on that key. Every member state lists the latest that
its replica knows of, so all who take part in a round end it with the same.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.live import LIVE_KEYS, SIZE, Value, parse_value

RUN, SAVE = "run", "save"
"""Keys. The values of the first are `pause`, `resume` and `stop`. The other keys are `drain_key`s and settings."""
USAGE = "save | pause | resume | stop | drain REPLICA | resize N | set KEY VALUE"


class Command(NamedTuple):
    """It is stored in checkpoints and in the run folder, as a list in this order."""

    key: str
    value: Value | None
    """None ends a drain."""
    version: int = 0
    """One more than that of the command which its sender saw on this key. So one that is sent twice counts once."""
    id: str = ""
    """Ids sort by the sender's clock. That only decides between commands that did not know of one another."""
    step: int = 0
    """It takes effect after this step."""
    instead_of: Value | None = None
    """Of a setting: the value that the config file had then."""

    @property
    def order(self) -> tuple[int, str, int]:
        return self.version, self.id, self.step

    @property
    def drained(self) -> int | None:
        """Gives the replica that a command on a `drain_key` is about."""
        return int(self.key.split()[1]) if self.key.startswith("drain ") else None

    @property
    def is_an_edit(self) -> bool:
        """Says whether it stands for a value that a launch found edited in the config file."""
        return self.key in LIVE_KEYS and "+" in self.id

    @property
    def text(self) -> str:
        if self.key == SIZE:
            return f"resize {self.value}"
        if self.key in LIVE_KEYS:
            return f"set {self.key} {self.value}"
        if self.drained is not None and self.value is None:
            return f"take replica {self.drained} back"
        return str(self.value) if self.key == RUN else self.key

    def followed_by(self, value: Value | None, step: int) -> "Command":
        """Gives a command that replaces this one, and that is the same whichever replica makes it."""
        return self._replace(
            value=value, version=self.version + 1, id=f"{self.id.partition('+')[0]}+{self.version}", step=step
        )


Commands = tuple[Command, ...]
"""At most one for each key, by key."""


def drain_key(replica: int) -> str:
    return f"drain {replica}"


def parse(words: Sequence[str]) -> Command:
    """Reads a command as it is typed. Raises BadInput."""
    match list(words):
        case ["pause" | "resume" | "stop" as word]:
            return Command(RUN, word)
        case ["save"]:
            return Command(SAVE, SAVE)
        case ["drain", replica] if replica.isdecimal() and len(replica) < 10:
            return Command(drain_key(int(replica)), "drain")
        case ["resize", text]:
            return Command(SIZE, parse_value(SIZE, text))
        case ["set", key, text]:
            return Command(key, parse_value(key, text))
    raise BadInput(f"{' '.join(words)!r:.80} is no command. The commands are: {USAGE}")


def merged(known: Iterable[Commands]) -> Commands:
    # Two launches' edits of one command differ only in their values, and all replicas must choose the same.
    every = sorted({each for commands in set(known) for each in commands}, key=lambda each: (each.order, repr(each)))
    latest = {command.key: command for command in every}
    return tuple(latest[key] for key in sorted(latest))


def latest_on(commands: Commands, key: str) -> Command:
    """Gives the command on a key, or one with no value and version 0."""
    return next((command for command in commands if command.key == key), Command(key, None))


def of_settings(commands: Commands) -> Commands:
    return tuple(command for command in commands if command.key in LIVE_KEYS)


def values_of(commands: Commands) -> dict[str, Value]:
    """Gives the settings that the ranks use.

    The batch stays that of the `group_size` which the job had before it was resized, whatever a newcomer's file says.
    """
    values = {each.key: each.instead_of if each.key == SIZE else each.value for each in of_settings(commands)}
    return {key: value for key, value in values.items() if value is not None}
