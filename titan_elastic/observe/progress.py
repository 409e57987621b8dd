"""The launcher's terminal: a line for each incident, and the job's step, loss and members."""

import time

from rich.console import Console
from rich.live import Live
from rich.text import Text

from titan_elastic.history import events
from titan_elastic.history.commands import Commands
from titan_elastic.history.events import Event
from titan_elastic.observe.narration import News, narrate

_PLAIN_SECONDS = 2.0


class Progress:
    def __init__(self, console: Console, steps: int) -> None:
        self._console = console
        self._steps = steps
        self._live = Live(Text("Starting the replicas"), console=console, auto_refresh=False, transient=True)
        self._began = time.time()
        self._shown_at = 0.0
        self._members: list[int] = []
        self._news = News()
        self._commands = Commands()

    def __enter__(self) -> "Progress":
        if self._console.is_terminal:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, event: Event) -> None:
        if event.get("rank", 0) != 0 and not event["event"].startswith("rank."):
            return
        self._commands.observe(event)
        if event["event"] == events.COMMAND_AGREED and (pause := self._commands.pause) and self._console.is_terminal:
            self._live.update(Text(f"paused after step {pause['step']}", style="bold"), refresh=True)
        if event["event"] == events.STEP_COMMITTED:
            self._show_step(event)
        elif event["event"] != events.DATA_READ and (line := narrate(event)) and self._news.is_new(event):
            self._print(event, line.text, "yellow" if line.alarming else "")

    def _show_step(self, event: Event) -> None:
        members = event["members"]
        if event["replica"] != members[0]:
            return
        steps = self._commands.last_step(self._steps)
        text = f"step {event['step']}/{steps}  loss {float(event['loss']):.4f}  quorum {members}"
        text += f"  spares {spares}" if (spares := event.get("spares")) else ""
        if self._console.is_terminal:
            self._live.update(Text(text, style="bold"), refresh=True)
        elif members != self._members or event["step"] == steps or event["time"] > self._shown_at + _PLAIN_SECONDS:
            self._shown_at, self._members = event["time"], members
            self._print(event, text, "")

    def _print(self, event: Event, text: str, style: str) -> None:
        self._console.print(
            Text.assemble((f"{event['time'] - self._began:6.1f}s  ", "dim"), (text, style)), soft_wrap=True
        )
