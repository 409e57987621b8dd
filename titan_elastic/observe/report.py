"""`titan-elastic report`: a run's figures, and one page that needs no other file and runs no script."""

import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from titan_elastic.config.errors import BadInput
from titan_elastic.history import events
from titan_elastic.history.commands import Commands
from titan_elastic.history.commits import Tree
from titan_elastic.history.goodput import CAUSES, account, logs_by_replica
from titan_elastic.history.incidents import find_incidents
from titan_elastic.history.standby import find_standbys
from titan_elastic.history.verify import examine
from titan_elastic.job.folder import write_whole
from titan_elastic.observe import charts, tables
from titan_elastic.observe.figures import describe, of_run
from titan_elastic.observe.narration import duration
from titan_elastic.observe.unsaved import find_unsaved

_MOST_INCIDENTS = 500
_MOST_ROWS = 50


def write_report(run_dir: Path, *others: Path, must_write: bool = True) -> tuple[Path, dict[str, Any]]:
    """Writes the page into `run_dir`. `others` are further folders of the same job."""
    tree, verdict = examine(run_dir, *others)
    run, goodput, incidents = tree.surviving(), account(tree), find_incidents(tree)
    unsaved = find_unsaved(tree, verdict)
    gone = unsaved if unsaved and unsaved.lost else None
    commands = Commands.among(tree.others)
    state = _state(tree, commands)
    figures = {
        "run": run_dir.absolute().name,
        "state": "unknown" if verdict.unread else state,
        "paused": bool(commands.pause),
        "start": goodput.start,
        "end": goodput.end,
        "wall_seconds": goodput.end - goodput.start,
        "replicas": list(logs_by_replica(tree)),
        "steps": run[-1].step if run else 0,
        "tokens": run[-1].total_tokens if run else 0,
        "loss": run[-1].loss if run and math.isfinite(run[-1].loss) else None,
        **asdict(of_run(tree, commands, finished=state == "finished")),
        "goodput": goodput.ratio,
        "seconds": goodput.seconds,
        "lost_steps": sum(incident.lost_steps for incident in incidents) + (gone.steps if gone else 0),
        "unsaved_steps": unsaved.steps if unsaved else 0,
        "incidents": [asdict(incident) for incident in incidents],
        "sizes": tables.sizes(tree),
        "spares": [asdict(standby) for standby in find_standbys(tree)],
        "hosts": tables.hosts(tree, incidents),
        "checkpoints": tables.checkpoints(tree),
        "rejected_steps": tables.rejected_steps(tree),
        "commands": tables.commands(commands),
        "verdict": verdict.word,
        "checks": verdict.lines()[:-1],
        "unread": verdict.unread,
    }
    for where in verdict.unread:
        print(f"warning: cannot read {where}, so the figures are incomplete", file=sys.stderr)
    shown = incidents[-_MOST_INCIDENTS:]
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {"duration": duration, "utc": lambda t: time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(t))}
    page = pages.get_template("report.html").render(
        run=figures,
        training=describe(figures),
        pause=commands.pause,
        most_rows=_MOST_ROWS,
        causes=CAUSES,
        gone=gone,
        incidents=shown,
        first_number=len(incidents) - len(shown) + 1,
        lanes=charts.lanes(goodput, shown),
        loss=charts.loss_curve(run, shown),
    )
    path = run_dir / "report.html"
    try:
        write_whole(path, page.encode("ascii", errors="xmlcharrefreplace").decode())
    except OSError as error:
        if must_write:
            raise BadInput(f"Cannot write {path}: {error.strerror}. With --json the figures are printed") from None
    return path, figures


def _state(tree: Tree, commands: Commands) -> str:
    ends = [logs[-1].events[-1] for logs in logs_by_replica(tree).values()]
    outcomes = [event["outcome"] for event in ends if event["event"] == events.RUN_EXITED]
    last = max(ends, key=lambda event: event["time"], default={})
    if last.get("job_over") or (ends and len(outcomes) == len(ends)):
        return str(last["outcome"])
    return "paused" if commands.pause else "running, or killed"
