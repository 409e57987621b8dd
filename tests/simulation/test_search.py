"""The random search: a fixed set of seeds, and the tools for one that fails."""

import subprocess
import sys

import pytest

from tests.harness import ROOT
from tests.simulation.faults import WEIGHTS
from tests.simulation.mutants import MUTANTS, NOT_SEARCHED
from tests.simulation.schedules import draw, parse
from tests.simulation.search import run, search, shrink, story
from titan_elastic.protocol.plans import Action


def test_a_fixed_set_of_seeds_breaks_no_rule_and_reaches_the_plans_and_faults():
    reached, failures = search(range(300))
    assert not failures, story(shrink(draw(failures[0][0], WEIGHTS)))
    plans = {name.split()[1] for name in reached if name.startswith("plan ")}
    assert plans >= set(Action.__args__) - {"drain"}  # That one is rare, and has a scenario.
    assert {name.split()[1] for name in reached if name.startswith("fault ")} == {*WEIGHTS, "join"}
    assert reached.keys() >= {"interval cut short", "outer gradient sent early", "pace held beside a slow member"}


def test_a_seed_replays_exactly_in_another_process_and_from_its_text():
    for seed in (3, 9):
        schedule = draw(seed, WEIGHTS)
        assert parse(str(schedule)) == schedule
        command = [sys.executable, "-m", "tests.simulation", "--replay", str(seed)]
        replayed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
        assert replayed.stdout.strip() == story(schedule) and "commits step" in replayed.stdout


def test_a_failing_schedule_shrinks_to_its_cause(monkeypatch):
    MUTANTS["every_round_is_the_lighthouses"](monkeypatch.setattr)
    text = "job replicas=4 ranks=2\nfolder_error step=2\nkill_lighthouse step=9 seconds=12\nwrong_clock step=19"
    small = shrink(parse(text))
    assert ([fault.kind for fault in small.faults], small.job.replicas, small.job.ranks) == (["kill_lighthouse"], 2, 1)


@pytest.mark.soak
@pytest.mark.parametrize("mutant", [name for name in MUTANTS if name not in NOT_SEARCHED])
def test_the_random_search_finds_the_bug_when_its_fix_is_taken_out(mutant, monkeypatch):
    for seed in range(50_000):
        schedule = draw(seed, WEIGHTS)
        with monkeypatch.context() as patches:
            MUTANTS[mutant](patches.setattr)
            violation = run(schedule)[1]
        if violation and not run(schedule)[1]:
            print(f"{mutant}: seed {seed}, {violation.rule}")
            return
    pytest.fail("no seed found it")
