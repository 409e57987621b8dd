"""Faults that the user asks for."""

import re
from typing import NamedTuple

from titan_elastic.config.errors import BadInput
from titan_elastic.config.schema import Settings

OF_STORAGE = ("stall", "ioerror")
STORAGE_SECONDS = 5.0
KINDS = ("kill", "term", "freeze", "hang", "raise", "slow", "spike", "nan", "poison", "corrupt", *OF_STORAGE)
LIGHTHOUSE = "lighthouse"
SUDDEN = ("kill", "term", "freeze")
"""The kinds of fault that can strike at any moment."""
PLACES = ("heal", "save", "start")


class Fault(NamedTuple):
    kind: str
    replica: int | None
    """The replica that the fault strikes, or None for the lighthouse, or for the storage of all."""
    step: int
    moment: str = ""
    """When in the step the fault strikes: one of PLACES, `warm`, or a number of seconds."""

    @property
    def can_strike_a_spare(self) -> bool:
        """Says whether it needs neither a backward pass nor a save, which a replica that stands by never makes."""
        return self.kind in (*SUDDEN, *OF_STORAGE) and self.moment != "save"

    def __str__(self) -> str:
        who = "" if self.replica is None else f":{self.replica}"
        return f"{self.kind}{who}@{self.step}+{self.moment}".removesuffix("+")


def parse_fault(spec: str) -> Fault:
    if match := re.fullmatch(rf"({'|'.join([LIGHTHOUSE, *OF_STORAGE])})@(\d+)", spec):
        return Fault(match[1], None, int(match[2]))
    match = re.fullmatch(r"(\w+):(\d+)@(\d+)(?:\+(warm|heal|save|start|\d{1,5}(?:\.\d+)?))?", spec)
    if not match or match[1] == LIGHTHOUSE:
        raise BadInput(
            f"--fault {spec} should be KIND:REPLICA@STEP[+MOMENT], such as kill:1@20, or {LIGHTHOUSE}@STEP. "
            f"{' and '.join(OF_STORAGE)} need no REPLICA, and then strike all"
        )
    if match[1] not in KINDS:
        raise BadInput(f"--fault {spec} has an unknown kind. The kinds are {', '.join(KINDS)}")
    if match[4] not in (None, "warm") and match[1] not in SUDDEN:
        raise BadInput(f"--fault {spec}: only {', '.join(SUDDEN)} can strike at that moment")
    return Fault(match[1], int(match[2]), int(match[3]), match[4] or "")


def check_fault(fault: Fault, settings: Settings, spares: int = 0) -> None:
    replicas, steps = settings.fault_tolerance.group_size, settings.training.steps
    if fault.replica is not None and fault.replica > (last := replicas + spares - 1):
        raise BadInput(f"--fault {fault} names replica {fault.replica}, and the ids run from 0 to {last}")
    strikes_a_check = fault.kind == "corrupt" and settings.guards.cross_check_interval
    if fault.replica is not None and fault.replica >= replicas and not (fault.can_strike_a_spare or strikes_a_check):
        raise BadInput(
            f"--fault {fault} names a spare, which neither computes nor saves while it stands by. "
            f"It can be struck by {', '.join([*SUDDEN, *OF_STORAGE])}, at any moment but +save"
        )
    if not 1 <= fault.step <= steps:
        raise BadInput(f"--fault {fault} would never fire: the steps run from 1 to {steps}")
    if fault.kind == LIGHTHOUSE and not settings.fault_tolerance.enable:
        raise BadInput(f"--fault {fault} needs fault_tolerance.enable = true: without it there is no lighthouse")
    stalls_the_job = fault.kind == "hang" or (fault.kind == "freeze" and replicas == 1)
    if stalls_the_job and not settings.resilience.enable_ft_package:
        raise BadInput(f"--fault {fault} needs resilience.enable_ft_package = true, or nothing would end the hang")
