"""The process in which one benchmark runs. `python -m benchmarks` starts it with a name, and a file for a reason."""

import importlib
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import results
from benchmarks.catalog import BENCHMARKS, CannotRun

FAILED, COULD_NOT_RUN = 1, 3
"""Exit statuses."""


def measure_and_store(name):
    source = results.source_digest()
    module, function = BENCHMARKS[name].split(".")
    with tempfile.TemporaryDirectory() as scratch:
        measurements = getattr(importlib.import_module(f"benchmarks.{module}"), function)(Path(scratch))
        if measurements is None:
            raise CannotRun("it returned no measurements")
        results.store(name, measurements, source if source == results.source_digest() else "changed during the run")


def main(name, reason_file):
    import pytest  # Not at the top: every replica that is forked imports this module again.

    importlib.import_module("tests.conftest")  # The same environment as the tests have.
    try:
        measure_and_store(name)
    except (CannotRun, pytest.skip.Exception) as error:  # The tests' fixtures skip where root or a program is missing.
        Path(reason_file).write_text(str(error))
        return COULD_NOT_RUN
    except (Exception, pytest.fail.Exception) as error:
        traceback.print_exc()
        Path(reason_file).write_text(f"{type(error).__name__}: {error}".splitlines()[0][:200])
        return FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
