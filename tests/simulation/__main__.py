"""python -m tests.simulation: searches random schedules, or replays one."""

import argparse
import gc
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter
from pathlib import Path

from tests.simulation.faults import WEIGHTS
from tests.simulation.schedules import SAME_BITS_EVERY, draw, parse
from tests.simulation.search import run, search, shrink, story

_BATCH = 50
_MOST_LISTED = 40


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many schedules to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--same-bits", action="store_true", help="only seeds with an exact batch or cross-checks")
    parser.add_argument("--no-waiting", action="store_true", help="only seeds whose syncs go ahead of slow members")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes")
    parser.add_argument("--replay", metavar="SEED_OR_FILE", help="print the timeline of one schedule")
    parser.add_argument("--whole", action="store_true", help="do not shrink a seed that fails")
    arguments = parser.parse_args()
    if arguments.replay:
        return replay(arguments.replay, whole=arguments.whole)
    began, reached, failures = time.monotonic(), Counter(), []
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    if arguments.same_bits:
        first = arguments.first + (-1 - arguments.first) % SAME_BITS_EVERY
        seeds = range(first, first + SAME_BITS_EVERY * arguments.seeds, SAME_BITS_EVERY)
    elif arguments.no_waiting:
        found = (seed for seed in itertools.count(arguments.first) if not draw(seed, WEIGHTS).job.waits_for_slowest)
        seeds = list(itertools.islice(found, arguments.seeds))
    gc.freeze()  # So that no collection looks at the imports.
    with multiprocessing.Pool(arguments.jobs) as pool:
        for some, failed in pool.imap(search, [seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH)]):
            reached.update(some)
            failures += failed
    print("Schedules that reached each:")
    for name, count in sorted(reached.items()):
        print(f"{count:9}  {name}")
    print(
        f"{len(seeds)} schedules, {60 * len(seeds) / (time.monotonic() - began):.0f} a minute, {len(failures)} failed"
    )
    for seed, violation in failures[:_MOST_LISTED]:
        print(f"  seed {seed}: {' '.join(violation.split())[:220]}")
    if failures:
        print(f"To see one: python -m tests.simulation --replay {failures[0][0]}")
    return bool(failures)


def replay(name, *, whole):
    schedule = draw(int(name), WEIGHTS) if name.isdigit() else parse(Path(name).read_text())
    fails = bool(run(schedule)[1])
    print(story(shrink(schedule) if fails and name.isdigit() and not whole else schedule))
    return fails


if __name__ == "__main__":
    sys.exit(main())
