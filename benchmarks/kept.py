"""Keeps finished runs in the folder `BENCH_RESULTS`, if that is set, so that a long benchmark can be done in parts."""

import hashlib
import json
import os
from pathlib import Path


def kept_or_measured(settings, measure):
    """Gives the result that was kept for these settings, or else calls `measure` and keeps what that gives.

    The code is no part of the key. After a change to it, delete the runs that it affects.
    """
    if not (folder := os.environ.get("BENCH_RESULTS")):
        return measure()
    same_numbers = json.loads(json.dumps(settings), parse_int=float)  # 1 and 1.0 are one setting.
    key = hashlib.sha256(json.dumps(same_numbers, sort_keys=True).encode()).hexdigest()[:16]
    path = Path(folder) / f"{key}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({"settings": settings, "result": measure()}) + "\n")
        unfinished.rename(path)
    return json.loads(path.read_text())["result"]
