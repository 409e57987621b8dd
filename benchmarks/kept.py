"""Keeps finished runs in the folder `BENCH_RESULTS`, if that is set, so that a long benchmark can be done in parts."""

import hashlib
import json
import os
from pathlib import Path

from benchmarks.results import source_digest

_SOURCE = source_digest()
"""As of the start, since replicas are forked from a process that has imported that source."""


def kept_or_measured(settings, measure):
    """Gives the result that was kept for these settings and this source, or else calls `measure` and keeps that.

    The benchmarks' own code is no part of the key. After a change to it, delete the runs that it affects.
    """
    if not (folder := os.environ.get("BENCH_RESULTS")):
        return measure()
    same_numbers = json.loads(json.dumps(settings), parse_int=float)  # 1 and 1.0 are one setting.
    key = hashlib.sha256(json.dumps([_SOURCE, same_numbers], sort_keys=True).encode()).hexdigest()[:16]
    path = Path(folder) / f"{key}.json"
    if not path.exists():
        result = measure()
        if source_digest() != _SOURCE:  # The run may have had parts of both.
            return result
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({"source": _SOURCE, "settings": settings, "result": result}) + "\n")
        unfinished.rename(path)
    return json.loads(path.read_text())["result"]
