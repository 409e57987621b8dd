"""`titan-elastic status`: shows where a job stands, in the terminal."""

import contextlib
import json
import re
import time
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from titan_elastic.history.reader import HistoryTail
from titan_elastic.observe.figures import describe
from titan_elastic.observe.narration import duration
from titan_elastic.observe.status import Status

_REFRESH_SECONDS = 1.0
_COLOURS = {
    "training": "green",
    "standby": "green",
    "finished": "green",
    "catching up": "yellow",
    "awaited": "yellow",
    "gone": "dim",
    "starting": "yellow",
    "waiting": "yellow",
    "interrupted": "yellow",
    "paused": "cyan",
    "stopped": "cyan",
}


def show_status(*run_dirs: Path, watch: bool) -> bool:
    """Shows the status once, or until Ctrl-C. Gives False if it was shown once, and some history could not be read."""
    status, tail, console = Status(), HistoryTail(*run_dirs, thin=lambda _: True), Console(highlight=False)
    if not console.is_terminal:
        console.width = 200

    def read() -> dict[str, Any]:
        for event in tail.poll():
            with contextlib.suppress(KeyError, TypeError, ValueError):
                status.observe(event)
        unsaved = None if tail.problems else status.unsaved()
        return status.snapshot() | {"unread": tail.problems, "unsaved": unsaved, "several": len(run_dirs) > 1}

    if not watch:
        console.print(_screen(read()))
        return not tail.problems
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        live, shown = stack.enter_context(Live(console=console, auto_refresh=False)), None
        while True:
            now = read()
            if console.is_terminal:
                live.update(_screen(now), refresh=True)
            elif now != shown:
                console.print(_screen(shown := now), "")
            time.sleep(_REFRESH_SECONDS)
    return True


def _plain(text: object, style: str = "") -> Text:
    """Gives text that is safe to print. Errors may hold anything, and a terminal acts on control characters."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", " ", str(text)), style)


def _ago(moment: float) -> str:
    return f"{duration(max(time.time() - moment, 0))} ago"


def _training(now: dict[str, Any]) -> list[Text]:
    """Gives the lines on the pause, the figures, and the settings that an operator has changed."""
    lines = []
    if pause := now["paused"]:
        lines.append(_plain(f"Paused after step {pause['step']}, {_ago(pause['time'])}", "bold cyan"))
    if figures := ", ".join(f"{name}: {text}" for name, text in describe(now).items()):
        lines.append(_plain(figures[0].upper() + figures[1:]))
    for name, each in now["settings"].items():
        lines.append(_plain(f"Changed live: {name} = {json.dumps(each['value'])}, after step {each['step']}"))
    return lines


def _group(now: dict[str, Any]) -> list[Text]:
    """Gives the lines on the members, the size and the spares."""
    lines = [_plain(f"Members: {_ids(now['members']) or 'none'}")]
    awaited = [number for number, each in now["replicas"].items() if each["state"] == "awaited"]
    if now["size"] is not None:
        missing = [number for number in now["missing"] if number not in awaited] if now["members"] else []
        absent = [f"{word}: {_ids(ids)}" for word, ids in (("missing", missing), ("awaited", awaited)) if ids]
        lines.append(_plain("; ".join([f"Size: {now['size']}", *absent]), "yellow" if missing else ""))
    if now["spares"]:
        lines.append(_plain("Spares: " + ", ".join(f"{number} ({state})" for number, state in now["spares"].items())))
    return lines


def _ids(replicas: list[int]) -> str:
    return ", ".join(map(str, replicas))


def _screen(now: dict[str, Any]) -> Group:
    unread = [_plain(f"Cannot read {where}, so this may be out of date", "red") for where in now["unread"][:5]]
    if unread and not now["replicas"]:
        return Group(*(_plain(f"Cannot read {where}", "red") for where in now["unread"][:5]))
    head = "No step is committed yet"
    if now["committed_at"]:
        loss = "not finite" if now["loss"] is None else f"{now['loss']:.4f}"
        head = f"Step {now['step']} of {now['steps']}, loss {loss}, {_ago(now['committed_at'])}"
    saved = now["checkpoint"]
    checkpoint = f"step {saved['step']}, {_ago(saved['time'])}, in {saved['path']}" if saved else "none"
    if saved and now["several"] and "://" not in str(saved["path"]):
        checkpoint += f" of replica {saved['replica']}"
    table = Table("Replica", "State", "Step", "Heard", "Starts", "Host", "", box=None, pad_edge=False)
    for number, each in now["replicas"].items():
        state = _plain(each["state"], _COLOURS.get(each["state"], "red"))
        detail = each["detail"] or (each["state"] in ("training", "paused", "standby") and each["inspector"]) or ""
        cells = (each["step"], _ago(each["heard"]) if each["heard"] else "never", each["starts"], each["host"], detail)
        table.add_row(_plain(number), state, *map(_plain, cells))
    incidents = Table(box=None, show_header=False, pad_edge=False)
    incidents.add_column(no_wrap=True, style="dim")
    for each in now["incidents"]:
        incidents.add_row(time.strftime("%b %d %H:%M:%S", time.localtime(each["time"])), _plain(each["text"]))
    lines = [*unread, _plain(head, "bold"), *_training(now)]
    lines += [*_group(now), _plain(f"Last checkpoint: {checkpoint}")]
    if (unsaved := now["unsaved"]) and unsaved.lost:
        lines.append(_plain(f"Lost: {unsaved}", "red"))
    return Group(
        *lines, "", table, "", _plain("Recent incidents" if now["incidents"] else "No incidents", "bold"), incidents
    )
