"""A failure trace: when each node of a cluster was there. docs/failure-traces.md has the two formats."""

import collections
import csv
import io
import math
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from titan_elastic.config.errors import BadInput

MOST_NODES = 20_000
_MOST_EVENTS = 200_000
_LARGEST_FILE = 64 << 20
_DAY = 86_400
_LATEST_SECONDS = 1e11
_FORMATS = "a JSON list of faults, or CSV lines such as 60000,remove,node7"


class Change(NamedTuple):
    seconds: float
    node: str
    arrives: bool


class Trace(NamedTuple):
    nodes: list[str]
    """Those that are there at the start."""
    changes: list[Change]
    """In order, with their time since the start."""
    seconds: float


class _Fault(msgspec.Struct):
    node_id: str | int
    event_time: Annotated[float, msgspec.Meta(ge=0, le=_LATEST_SECONDS / _DAY)]
    event_type: Literal["fault_start", "fault_end"]


def read_trace(path: Path, begin: float | None = None, end: float | None = None, nodes: int | None = None) -> Trace:
    """Reads the stretch between two of the file's own times, in seconds. Raises BadInput.

    `nodes` is the size of the cluster, of which a list of faults names only the nodes that failed.
    """
    text = _read_text(path)
    if text.lstrip().startswith(("[", "{")):
        changes = _from_faults(path, text, nodes)
    elif nodes:
        raise BadInput(f"{path} names every node of its pool, so leave --nodes out")
    else:
        changes = _from_pool(path, text)
    if not changes:
        raise BadInput(f"{path} has no events. A trace is {_FORMATS}")
    first, last = changes[0].seconds, changes[-1].seconds
    begin, end = first if begin is None else begin, last if end is None else end
    if not first <= begin < end <= last:
        raise BadInput(
            f"{path} runs from {_as_time(first)} to {_as_time(last)}, and has no stretch from {_as_time(begin)} to "
            f"{_as_time(end)}. See --trace-from and --trace-until"
        )
    present = {change.node: change.arrives for change in changes if change.seconds <= begin}
    inside = [each._replace(seconds=each.seconds - begin) for each in changes if begin < each.seconds <= end]
    return Trace([node for node, is_there in present.items() if is_there], inside, end - begin)


def random_trace(nodes: int, mtbf_seconds: float, repair_seconds: float, seconds: float) -> Trace:
    """Makes up a trace in which each node fails by itself, at random. More nodes leave the others' faults the same."""
    changes, names, rng = [], [str(node) for node in range(nodes)], random.Random(0)
    for name in names:
        now = 0.0
        while (now := now + rng.expovariate(1 / mtbf_seconds)) < seconds:
            changes += [Change(now, name, False), Change(now := now + repair_seconds, name, True)]
    return Trace(names, [each for each in sorted(changes, key=_time_of) if each.seconds <= seconds], seconds)


def _time_of(change: Change) -> float:
    return change.seconds


def _as_time(seconds: float) -> str:
    return f"{seconds / _DAY:.7g}d" if seconds >= _DAY else f"{seconds / 60:.7g}m"


def _read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
        if len(raw) > _LARGEST_FILE:
            raise BadInput(f"{path} is larger than {_LARGEST_FILE >> 20} MB. Cut it down to the stretch that you want")
        return raw.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8") from None


def _check_count(path: Path, events: int) -> None:
    if events > _MOST_EVENTS:
        raise BadInput(f"{path} has more than {_MOST_EVENTS:,} events. Cut it down to the stretch that you want")


def _from_faults(path: Path, text: str, nodes: int | None) -> list[Change]:
    """Every node is there from day 0. One with several faults at once is back when the last of them ends."""
    try:
        faults = msgspec.json.decode(text, type=list[_Fault], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{path} is no JSON list of node_id, event_time and event_type: {error}") from None
    _check_count(path, len(faults))
    names = list(dict.fromkeys(str(fault.node_id) for fault in faults))
    if nodes and nodes < len(names):
        raise BadInput(f"--nodes is {nodes}, and {path} names {len(names)}")
    names += [f"node {number}, which never fails" for number in range(len(names), nodes or 0) if faults]
    changes, open_faults = [Change(0.0, name, True) for name in names], collections.Counter[str]()
    for fault in sorted(faults, key=lambda fault: (fault.event_time, fault.event_type == "fault_end")):
        node, ends = str(fault.node_id), fault.event_type == "fault_end"
        open_faults[node] += -1 if ends else 1
        if open_faults[node] < 0:
            raise BadInput(
                f"{path}: a fault of {node[:80]!r} ends at day {fault.event_time:g}, and none has started. If the node "
                "was away from the beginning, add a fault_start at day 0"
            )
        if open_faults[node] == (0 if ends else 1):
            changes.append(Change(fault.event_time * _DAY, node, ends))
    return changes


def _from_pool(path: Path, text: str) -> list[Change]:
    """A node is there from the line that adds it."""
    lines = sorted(_parse_lines(path, _rows(path, text)), key=lambda line: line[1].seconds)
    present: dict[str, bool] = {}
    for number, (_, node, arrives) in lines:
        if present.get(node, False) == arrives:
            problem = "is added, and is there already" if arrives else "is removed, and is not there. Add it first"
            raise BadInput(f"{path}, line {number}: {node[:80]!r} {problem}")
        present[node] = arrives
    return [change for _, change in lines]


def _rows(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    """Gives the rows that are not empty, each with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    try:
        for row in reader:
            _check_count(path, reader.line_num)
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise BadInput(f"{path}, line {reader.line_num}: not CSV ({error})") from None


def _parse_lines(path: Path, rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, Change]]:
    for index, (number, cells) in enumerate(rows):
        time, action, node = [*cells, "", ""][:3]
        try:
            seconds = float(time) / 1000
        except ValueError:
            seconds = math.nan
        is_action = action.lower() in ("add", "remove")
        if is_action and node and 0 <= seconds <= _LATEST_SECONDS:
            yield number, Change(seconds, node, action.lower() == "add")
        elif index or is_action or not node or not math.isnan(seconds):  # Else it is a header.
            raise BadInput(
                f"{path}, line {number}: {','.join(cells)[:80]!r} should be milliseconds, add or remove, and a node, "
                f"with commas between them. A trace is {_FORMATS}"
            )
