"""How a Slurm task tells its batch script why it ended: by a marked line in its output, which srun carries.

An exit code says too little, and the run folder may be the very thing that the task's node lacks.
"""

import contextlib
import dataclasses
import os
import socket

from pydantic import BaseModel

from titan_elastic.config import environment
from titan_elastic.protocol.exits import Exit

_LONGEST_LINE = 1000
"""srun splits a line of more than 1024 bytes."""


class Result(BaseModel):
    """How one host's part of a replica ended."""

    why: Exit
    replica: int
    hostname: str
    node: str
    counted: int | None = None
    """The ranks of a replica that follow from this host's GPUs, where they were counted."""


class ResultSender:
    def __init__(self) -> None:
        """Keeps the task's own output, before that is routed through the writer process."""
        self._mark = os.environ.get(environment.RESULTS)
        self._output = os.dup(1) if self._mark else -1

    def tell(self, why: Exit, replica: int, counted: int | None) -> None:
        if not self._mark:
            return
        node = os.environ["SLURMD_NODENAME"]
        result = Result(why=why, replica=replica, hostname=socket.gethostname(), node=node, counted=counted)
        while len(line := f"{self._mark}{result.model_dump_json()}\n".encode()) > _LONGEST_LINE and result.why.message:
            result.why = dataclasses.replace(why, message=result.why.message[: len(result.why.message) * 3 // 4])
        with contextlib.suppress(OSError):
            os.write(self._output, line)


def take_result(line: bytes, mark: str) -> tuple[bytes, Result | None]:
    """Splits a line of a task's output into what was printed before the result, and the result."""
    printed, _, text = line.partition(mark.encode())
    try:
        return printed, Result.model_validate_json(text)
    except ValueError:
        return line, None
