"""Runs each file in scenarios/. Beside a schedule, a file has lines of three kinds:

expect FACT     the run shows it; see `facts`
never FACT      it does not
needs MUTANT    without that fix the scenario fails
"""

from pathlib import Path

import pytest

from tests.simulation.mutants import MUTANTS
from tests.simulation.schedules import parse
from tests.simulation.search import run, story
from titan_elastic.history.verify import check
from titan_elastic.observe.summary import summarize

SCENARIOS = sorted(Path(__file__).with_name("scenarios").glob("*.txt"))


def lines(path, word):
    return [line.partition(" ")[2] for line in path.read_text().splitlines() if line.startswith(f"{word} ")]


def facts(world):
    """Gives the plans and events that were reached, the members of each surviving step, and each heal and rollback."""
    tree, found = world.oracle.tree, set(world.reached)
    found |= {fact.partition(" (")[0] for fact in found}
    found |= {f"step {commit.step} by {' '.join(map(str, commit.members))}" for commit in tree.surviving()}
    for commit in tree.surviving():
        works = world.intervals.commits.get(commit.lineage, {})
        found.add(f"step {commit.step} has inner steps {' '.join(str(len(work.reads)) for work in works.values())}")
        found |= {f"{replica} sends for step {commit.step} after {work.sent_after}" for replica, work in works.items()}
    found |= {f"{e['replica']} heals from {e['donor']}" for e in tree.named("replica.healed")}
    found |= {f"{e['replica']} heals with {'a' if e['paused'] else 'no'} pause" for e in tree.named("replica.healed")}
    found |= {f"rollback from {e['from_step']} to {e['step']}" for e in tree.named("run.rolled_back")}
    found |= {f"{e['replica']} exits: {e['reason']}" for e in tree.named("run.exited")}
    for each in tree.named("run.exited"):
        found |= {f"{each['replica']} exits within {limit} s" for limit in range(10, 200, 10) if each["time"] <= limit}
    found |= {f"{e['replica']} rejects step {e['step']}" for e in tree.named("step.rejected")}
    found |= {f"{e['subject']} is found corrupt" for e in tree.named("replica.corrupt")}
    checks = tree.named("cross_check.passed")
    found |= {f"step {e['step']} is checked by {' '.join(map(str, e['replicas']))}" for e in checks}
    found |= {f"{e['replica']} stands by" for e in tree.named("spare.ready")}
    found |= {f"step {c.step} reads {c.deal[1] // world.job.ranks} shares" for c in tree.surviving()}
    found |= {f"{sum(len(c.members) < world.wanted for c in tree.surviving())} short commits"}
    found |= {f"{e['replica']} is refused" for e in tree.named("replica.refused")}
    found |= {f"{e['replica']} saves step {e['step']}" for e in tree.named("checkpoint.saved")}
    found |= {f"`{command.text}` is done after step {command.step}" for command in world.operator.done}
    found |= {f"no commit takes {limit / 10:g} s" for limit in range(1, 600) if world.oracle.longest_gap() < limit / 10}
    return found | {f"ends within {limit} s" for limit in range(10, 2000, 10) if world.scheduler.now <= limit}


def problems(path):
    world, violation = run(parse(path.read_text()))
    if violation:
        return [str(violation)]
    found = facts(world)
    missing = [f"expected: {fact}" for fact in lines(path, "expect") if fact not in found]
    return missing + [f"happened: {fact}" for fact in lines(path, "never") if fact in found]


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_the_scenario_goes_as_it_says(path):
    assert lines(path, "expect")
    assert not problems(path), story(parse(path.read_text()))


@pytest.mark.parametrize(
    ("path", "mutant"), [pytest.param(path, name, id=path.stem) for path in SCENARIOS for name in lines(path, "needs")]
)
def test_the_scenario_fails_without_its_fix(path, mutant, monkeypatch):
    MUTANTS[mutant](monkeypatch.setattr)
    assert problems(path)


def test_an_era_with_no_cause_breaks_an_oracle_and_not_only_what_a_scenario_expects(monkeypatch):
    MUTANTS["nan_weights_begin_an_era"](monkeypatch.setattr)
    path = next(path for path in SCENARIOS if path.stem == "nan-alone-in-a-quorum")
    assert run(parse(path.read_text()))[1].rule == "backwards"


def test_the_summary_counts_the_steps_of_a_launch_that_lost_them_all():
    path = next(path for path in SCENARIOS if path.stem == "a-launch-ends-where-it-began")
    tree, verdict = check(run(parse(path.read_text()))[0].storage.logs)
    since = max(event["time"] for event in tree.named("replica.started"))
    assert summarize(tree, verdict, since) == ["Lost:     5 committed steps", "Verify:   valid"]


def test_every_mutant_has_a_scenario():
    assert {name for path in SCENARIOS for name in lines(path, "needs")} == set(MUTANTS)
