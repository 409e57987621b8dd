"""The flags by which `launch` and `plan` take a failure trace."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from titan_elastic.config.errors import BadInput
from titan_elastic.planning.traces import MOST_NODES, Trace, read_trace

_UNITS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LARGEST = 1e9
_NEED_A_TRACE = ("trace_from", "trace_until", "trace_speed")


def number(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= _LARGEST:
            raise argparse.ArgumentTypeError(f"should be a number from {least:g} to {_LARGEST:g}")
        return value

    return parse


def node_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_NODES:
        raise argparse.ArgumentTypeError(f"should be a whole number from 1 to {MOST_NODES}")
    return int(text)


def _time(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?([a-z]+)", text.strip())) or match[2] not in _UNITS:
        raise argparse.ArgumentTypeError("should be a number and a unit (ms, s, m, h or d), such as 90m or 3.5d")
    return float(match[1]) * _UNITS[match[2]]


def add_trace_flags(command: argparse.ArgumentParser, default_speed: str) -> None:
    flags = command.add_argument_group("a failure trace")
    flags.add_argument("--trace", type=Path, metavar="FILE", help="when nodes left and returned, as JSON or CSV")
    flags.add_argument("--trace-from", type=_time, metavar="TIME", help="by the file's clock, such as 90m or 3.5d")
    flags.add_argument("--trace-until", type=_time, metavar="TIME", help="(its last event)")
    flags.add_argument("--trace-speed", type=number(1e-3), metavar="X", help=f"so many times faster ({default_speed})")
    flags.add_argument("--notice-seconds", type=number(0), metavar="S", help="from a SIGTERM to a node's loss (none)")
    flags.add_argument("--nodes", type=node_count, metavar="N", help="of the cluster, with those that never fail")
    flags.add_argument(
        "--nodes-per-replica", type=node_count, metavar="K", help="(as many as fit at the trace's start)"
    )


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def require_capacity(options: argparse.Namespace, capacity: float, nodes_per_replica: int) -> None:
    """Raises BadInput if the trace never lets a replica run."""
    if not capacity:
        raise BadInput(
            f"That stretch of {options.trace} never has the {nodes_per_replica} nodes of --nodes-per-replica"
        )


def trace_of(options: argparse.Namespace, *also_need_one: str) -> Trace | None:
    """Reads the trace that the flags name, if any. Raises BadInput."""
    if options.trace:
        return read_trace(options.trace, options.trace_from, options.trace_until, options.nodes)
    for name in (*_NEED_A_TRACE, *also_need_one):
        if getattr(options, name) is not None:
            raise BadInput(f"{flag_of(name)} needs --trace FILE")
    return None
