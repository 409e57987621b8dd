"""Describes an event as one line for a person."""

from collections import deque
from typing import NamedTuple

from titan_elastic.history import events
from titan_elastic.history.commands import is_by_launch
from titan_elastic.history.events import Event
from titan_elastic.spool.console import say


class Line(NamedTuple):
    text: str
    alarming: bool


_CALM = {
    events.DATA_CHANGED: "The data goes on from step {step}, with a change: {reason}",
    events.REPLICA_STARTED: "Replica {replica} started",
    events.REPLICA_JOINED: "Replica {subject} joined after step {step}",
    events.REPLICA_LEFT: "Replica {subject} left after step {step} ({reason})",
    events.REPLICA_HEALED: "Replica {replica} healed to step {step} from {donor}: {bytes:,} bytes in {seconds:.2f} s",
    events.SPARE_READY: "Replica {replica} stands by as a spare, from step {step}",
    events.SPARE_PROMOTED: "Replica {replica} stops standing by, to take over after step {step}",
    events.QUORUM_WAITING: "Replica {replica}: {reason}",
    events.REST_LOST: "What replica {subject} had yet to send is lost at step {step}. Its norm was {norm}",
    events.CHECKPOINT_SAVED: "Saved {path} in {seconds:.2f} s",
    events.INSPECTOR_STARTED: "The inspector of replica {replica} is at {url}",
    events.CHECKPOINT_LOADED: "Loaded {path}",
    events.CHECKPOINT_INTERVAL: (
        "Saving every {steps} steps: a save blocks for {save_seconds:.2f} s, a step takes {step_seconds:.2f} s, "
        "and the job fails every {mtbf_seconds:.0f} s ({failures} failures seen)"
    ),
}
_ALARMING = {
    events.REPLICA_DROPPED: "Replica {subject} dropped after step {step}: {reason}",
    events.REPLICA_REFUSED: "{reason}",
    events.REPLICA_RESTARTED: "Restarting replica {subject} (restart {restarts}): {reason}",
    events.REPLICA_SLOW: "Replica {subject} ({device} on {host}) takes {ratio} times as long as its peers",
    events.REPLICA_DIVERGED: "After step {step}, {reason}",
    events.CROSS_CHECK_FAILED: "The cross-check of replica {subject}'s work in step {step} gave different gradients",
    events.REPLICA_CORRUPT: "Replica {subject} ({device} on {host}) computes wrong gradients, as a {decided_by} shows",
    events.RANK_FAILED: "Replica {replica} rank {rank} ({device} on {host}) failed in step {step}: {reason}",
    events.RANK_HUNG: "Replica {replica} rank {rank} ({device} on {host}) hung: {reason}. Stacks: {stacks}",
    events.RANK_SUSPECT: "Replica {replica} rank {rank} ({device} on {host}) gave a non-finite result, but only once",
    events.GUARD_TRIPPED: (
        "Guard {reason} in step {step}, action {action}: {quantity} is {value} (threshold {threshold}) in replica "
        "{subject} rank {subject_rank} ({device} on {host})"
    ),
    events.HEAL_FAILED: "Replica {replica} could not heal from replica {donor}, and will try again: {reason}",
    events.STEP_REJECTED: "Replica {replica} rejected step {step}: {reason}",
    events.CHECKPOINT_FAILED: "Could not save {path}, and will try again: {reason}",
    events.CHECKPOINT_DAMAGED: "Passing over {path}: {reason}",
    events.CHECKPOINT_SET_ASIDE: "Moved {path} to {to}: {reason}",
    events.DATA_RETRIED: "Replica {replica} cannot read its data, and will try again: {reason}",
    events.DATA_RESTARTED: "The data starts again, so {batches} batches may be repeated: {reason}",
    events.FAULT_INJECTED: "Injected fault {fault}",
    events.RUN_ROLLED_BACK: "Went back from step {from_step} to step {step}: {steps} steps lost",
    events.RUN_WARNING: "{message}",
}
_OF_A_TRACE = {
    "begin": "The trace begins",
    "notice": "Trace: replica {subject} gets notice that it will lose {node}",
    "kill": "Trace: replica {subject} loses {node}",
    "start": "Trace: replica {subject} has nodes again",
    "end": "The trace has ended, and every replica has nodes",
}
_SHARED = (events.RUN_WARNING, events.GUARD_TRIPPED, events.REPLICA_DIVERGED, events.VALIDATION_FINISHED)


def narrate(event: Event) -> Line | None:
    name = event["event"]
    try:
        if name == events.DATA_READ:
            return Line(f"Data: {describe_data(event)}", False)
        if name == events.COMMAND_AGREED:
            when = "Still in force" if event.get("earlier") else f"Command after step {event['step']}"
            return Line(f"{when}: {event['command']}{' (by a launch)' if is_by_launch(event) else ''}", False)
        if name == events.TRACE_REPLAYED:
            text = _OF_A_TRACE[event["action"]].format(
                subject=event.get("subject"), node=event.get("node") or "its nodes"
            )
            return Line(text, event["action"] in ("notice", "kill"))
        if name == events.VALIDATION_FINISHED:
            return Line(f"Validation loss at step {event['step']}: {float(event['loss']):.4f}", False)
        if name == events.CHECKPOINT_FAILED and event.get("overtaken"):
            return Line(f"Replica {event['replica']} leaves {event['path']} to another that was quicker", False)
        if name == events.RUN_EXITED:
            text = f"Replica {event['replica']} {event['outcome']} at step {event['step']}"
            return Line(
                f"{text}: {event['message']}" if event["message"] else text, event["outcome"] in ("failed", "fatal")
            )
        if template := _CALM.get(name) or _ALARMING.get(name):
            return Line(template.format(**event), name in _ALARMING)
    except (KeyError, ValueError, TypeError):
        pass
    return None


def announce(event: Event) -> None:
    """Prints an event's line in the replica's own output."""
    if line := narrate(event):
        say("WARNING" if line.alarming else "INFO", line.text)


class News:
    """Filters out repeats: every member records the same join, drop or command, and gives the same warning."""

    def __init__(self) -> None:
        self._told: deque[tuple[str, ...]] = deque(maxlen=1000)

    def is_new(self, event: Event) -> bool:
        names: tuple[str, ...] = ("event", "subject_incarnation", "message", "step", "value")
        if event["event"] == events.COMMAND_AGREED:
            names = ("event", "id")
        elif event["event"] in (events.CROSS_CHECK_FAILED, events.REPLICA_CORRUPT):
            names = ("event", "lineage", "subject")
        elif "subject_incarnation" not in event and event["event"] not in _SHARED:
            return True
        key = tuple(str(event.get(name)) for name in names)
        if new := key not in self._told:
            self._told.append(key)
        return new


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{round(seconds, 2):.3g} s"


def describe_data(event: Event) -> str:
    """Says what a `data.read` event holds."""
    return ". ".join([_describe_streams(event["streams"]), *map(_describe_source, event.get("sources", [])[:8])])


def _describe_source(source: Event) -> str:
    if source["unread"] is None:
        passes = f", read whole {int(source['epochs'])} times" if source["epochs"] >= 1 else ""
        extent = f"streamed{passes}, so what is left is not known"
    else:
        extent = f"{source['epochs']:.0%} of an epoch, {source['unread']} of {source['documents']} documents never read"
    dropped = f", {source['dropped']} documents were of no use" if source["dropped"] else ""
    return f"{source['name']}: {source['tokens']} tokens, {extent}{dropped}"


def _describe_streams(streams: list[Event]) -> str:
    shown = sorted(streams, key=lambda stream: -stream["unread"])[:8]
    parts = [
        f"stream {s['stream']}{' of replica ' + str(s['order']) if any(x['order'] for x in streams) else ''}: "
        f"{s['batches']} batches read{' (%.0f%% of an epoch)' % (100 * s['epochs']) if s['epochs'] else ''}, "
        f"{s['unread']} behind"
        for s in sorted(shown, key=lambda stream: (stream["order"], stream["stream"]))
    ]
    return "; ".join(parts) + (f"; and {len(streams) - len(shown)} more streams" if len(streams) > len(shown) else "")
