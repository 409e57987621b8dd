"""Runs benchmarks, stores their results, and writes the figures into the README and the docs."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks import pages, results
from benchmarks.catalog import BENCHMARKS
from benchmarks.measure import COULD_NOT_RUN, FAILED


class Problem(NamedTuple):
    status: int
    message: str


def main(argv):
    options = _parse(argv)
    names, stored, source = options.names or list(BENCHMARKS), results.load_all(), results.source_digest()
    states = {name: _state(stored.get(name), source) for name in names}
    if options.list:
        for name, state in states.items():
            print(f"{name:16}{state:9}{stored.get(name, {}).get('date', '')}".rstrip())
        return 0
    problems = []
    for name in [] if options.write else names:
        if not (options.stale and states[name] == "current") and (problem := _run(name)):
            problems.append(problem)
    problems += [Problem(FAILED, mistake) for mistake in pages.write_all()]
    if problems:  # On a line of their own, even if a benchmark's output has left one open.
        print("", *(problem.message for problem in problems), sep="\n")
    statuses = {problem.status for problem in problems}
    return FAILED if FAILED in statuses else COULD_NOT_RUN if statuses else 0


def _parse(argv):
    epilog = f"The exit status is {FAILED} if anything failed, and else {COULD_NOT_RUN} if a benchmark could not run."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the benchmarks to run; by default, all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--stale", action="store_true", help="run only those with no result of the present source")
    mode.add_argument("--list", action="store_true", help="run nothing, and say which results are current")
    mode.add_argument("--write", action="store_true", help="run nothing, and write the stored results into the docs")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {', '.join(unknown)}. There are: {', '.join(BENCHMARKS)}")
    return options


def _state(result, source):
    return "missing" if not result else "current" if result["source"] == source else "stale"


def _run(name):
    """Runs one benchmark, prints its measurements and writes them into the docs. Gives a `Problem`, or None."""
    print(f"== {name}", flush=True)
    began = time.monotonic()
    status, reason = measure_apart(name)
    if status == COULD_NOT_RUN:
        return Problem(COULD_NOT_RUN, f"{name} could not run: {reason}")
    if status:
        return Problem(FAILED, f"{name} failed: {reason or f'its process ended with status {status}'}")
    for key, measurement in results.load_all()[name]["measurements"].items():
        print(f"{key}: {_summary(measurement)}")
    print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
    pages.write_all()  # Now, since the whole may be interrupted. Wrong markers are reported at the end.
    return None


def measure_apart(name):
    """Runs a benchmark in a new process, so that neither its crash nor its state reaches the next one.

    Gives that process's exit status, and the reason that it gave if it stored no result.
    """
    with tempfile.NamedTemporaryFile("r") as reason:
        process = subprocess.Popen([sys.executable, "-m", "benchmarks.measure", name, reason.name], cwd=results.ROOT)
        try:
            process.wait()
        finally:
            process.wait()  # After Ctrl-C, it has replicas to end and namespaces to delete.
        return process.returncode, reason.read()


def _summary(measurement):
    if not isinstance(measurement, list):
        return measurement
    found = [value for value in measurement if value is not None]
    spread = f"{statistics.median(found):.4g} ({min(found):.4g} to {max(found):.4g})" if found else "None"
    return f"{spread}, from {len(found)} of {len(measurement)}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
