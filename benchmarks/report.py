"""A report on a million steps."""

import os
import subprocess
import time

from tests.histories import write_history
from tests.launching import BIN


def a_million_steps(scratch):
    write_history(scratch, 1_000_000, absent=range(400_000, 400_100))
    found = {"history": sum(path.stat().st_size for path in scratch.glob("history/*"))}
    for command in ("report", "status"):
        began = time.monotonic()
        _, status, usage = os.wait4(
            subprocess.Popen([BIN / "titan-elastic", command, scratch], stdout=subprocess.DEVNULL).pid, 0
        )
        assert status == 0
        found |= {f"{command}.time": time.monotonic() - began, f"{command}.memory": usage.ru_maxrss << 10}
    return found
