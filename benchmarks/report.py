"""A report on a million steps."""

import subprocess
import sys
import time

from tests.histories import write_history
from tests.launching import BIN

_PRINT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_bytes(command):
    """Runs it from a small process, since Linux counts a parent's peak memory into its child's."""
    return int(subprocess.check_output([sys.executable, "-S", "-c", _PRINT_PEAK, *command])) << 10


def a_million_steps(scratch):
    write_history(scratch, 1_000_000, absent=range(400_000, 400_100))
    found = {"history": sum(path.stat().st_size for path in scratch.glob("history/*"))}
    for command in ("report", "status"):
        began = time.monotonic()
        found[f"{command}.memory"] = peak_bytes([BIN / "titan-elastic", command, scratch])
        found[f"{command}.time"] = time.monotonic() - began
    return found
