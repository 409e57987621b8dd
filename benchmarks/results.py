"""Stores each benchmark's measurements in results/NAME.json, with the source, the day and the machine of the run."""

import datetime
import hashlib
import json
import math
import numbers
import os
import platform
import re
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "benchmarks" / "results"
_SOURCE = ("titan_elastic/**/*.py", "titan_elastic/**/*.html", "configs/*")


def source_digest():
    """Gives a digest of the product's source. The docs, the tests and the benchmarks are no part of it."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SOURCE for path in ROOT.glob(pattern) if path.is_file()):
        digest.update(f"{path.relative_to(ROOT)}\0".encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def store(name, measurements, source):
    """Replaces the benchmark's result.

    A measurement is a number, a list of numbers or a short text. None stands for a run that crashed or never got
    there. Times are in seconds, sizes in bytes and shares in fractions: a page chooses the unit that it shows.
    """
    about = {"source": source, "date": datetime.date.today().isoformat(), "machine": _this_machine()}
    rounded = {key: _rounded(value) for key, value in measurements.items()}
    # A line for each measurement keeps the file short, and its diffs readable.
    text = f'{{\n{_members(about, "  ")},\n  "measurements": {{\n{_members(rounded, "    ")}\n  }}\n}}\n'
    FOLDER.mkdir(exist_ok=True)
    unfinished = FOLDER / f"{name}.unfinished"
    unfinished.write_text(text)
    unfinished.replace(FOLDER / f"{name}.json")


def load_all():
    """Gives every stored result, by its benchmark's name."""
    return {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}


def _members(values, indent):
    return ",\n".join(f"{indent}{json.dumps(key)}: {json.dumps(value)}" for key, value in values.items())


def _rounded(value):
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return [_rounded(each) for each in value]


def _this_machine():
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }
