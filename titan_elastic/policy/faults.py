"""Faults that the user asks for."""

import re
from typing import NamedTuple

from titan_elastic.config.errors import BadInput

KINDS = ("kill", "term", "raise")


class Fault(NamedTuple):
    kind: str
    replica: int
    step: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.replica}@{self.step}"


def parse_fault(spec: str) -> Fault:
    match = re.fullmatch(r"(\w+):(\d+)@(\d+)", spec)
    if not match:
        raise BadInput(f"--fault {spec} should be KIND:REPLICA@STEP, such as kill:1@20")
    if match[1] not in KINDS:
        raise BadInput(f"--fault {spec} has an unknown kind. The kinds are {', '.join(KINDS)}")
    return Fault(match[1], int(match[2]), int(match[3]))


def check_fault(fault: Fault, replicas: int, steps: int) -> None:
    if fault.replica >= replicas:
        raise BadInput(f"--fault {fault} names replica {fault.replica}, and the ids run from 0 to {replicas - 1}")
    if not 1 <= fault.step <= steps:
        raise BadInput(f"--fault {fault} would never fire: the steps run from 1 to {steps}")
