"""How the replicas tell the launcher of a `ctl resize`: by an empty file in its own folder, named for the command."""

import os
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.live import SIZE
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.protocol.commands import Command


def report_resize(event: Event) -> None:
    """Listens to a rank's history. Raises OSError."""
    is_resize = event["event"] == events.COMMAND_AGREED and event["key"] == SIZE
    if is_resize and (folder := os.environ.get(environment.LAUNCH_FOLDER)):
        size = 0 if Command(SIZE, None, id=event["id"]).is_an_edit else event["size"]
        (Path(folder) / f"resize-{event['id']}-{size}").touch()


class Resizes:
    def __init__(self, configured: int) -> None:
        """`configured` is the size that holds again once a launch has changed the settings."""
        self._configured = configured
        self._seen: set[Path] = set()

    def take(self, launch_folder: Path) -> int | None:
        """Gives the size of the newest command that is news. A replica that lags reports one that is not."""
        new = set(launch_folder.glob("resize-*")) - self._seen
        self._seen |= new
        commands = sorted(path.name.rpartition("-")[::2] for path in new)
        return (int(commands[-1][1]) or self._configured) if commands else None
