"""The check that an operator's commands took effect at one step in all members, on histories known to be wrong."""

import pytest

from tests.unit.test_answers import Run
from titan_elastic.history.verify import examine

LR = "optimizer.lr"
PAUSE, RESUME, STOP = (("run", word) for word in ("pause", "resume", "stop"))


@pytest.fixture
def new_run(tmp_path, capsys):
    def make(**options):
        run = Run(tmp_path, capsys, steps=20, **options)
        for line in run.lines():
            line |= {"digest": "alike"} if line["event"] == "step.committed" else {}
        return run

    return make


def give(run, step, key, value, **more):
    run.command(step + 0.1, step, f"{key} {value}", key, value, **more)


def verdict_of(run):
    run.write()
    return examine(run.folder)[1]


WRONG = {
    "one member never had it": (
        [(5, LR, 0.5, [0])],
        "step 6: replica 1 had {}, and replica 0 {'optimizer.lr': 0.5}",
        15,
    ),
    "one member had it a step late": ([(5, LR, 0.5, [0]), (6, LR, 0.5, [1])], "step 6: replica 1 had {}", 1),
    "the members had different values": (
        [(18, LR, 0.5, [0]), (18, LR, 0.25, [1])],
        "step 19: replica 1 had {'optimizer.lr': 0.25}",
        2,
    ),
    "one member kept a value that was taken back": (
        [(5, LR, 0.5, [0, 1]), (19, LR, None, [0])],
        "step 20: replica 1 had {'optimizer.lr': 0.5}, and replica 0 {}",
        1,
    ),
    "a step in a pause": ([(5, *PAUSE, [0, 1]), (6, *RESUME, [0, 1])], "replica 0 committed step 6 after `pause`", 2),
    "a step after a stop": ([(19, *STOP, [0, 1])], "replica 0 committed step 20 after `stop`", 2),
}


@pytest.mark.parametrize(("given", "first", "count"), WRONG.values(), ids=WRONG)
def test_a_command_that_did_not_hold_alike_is_a_violation(new_run, given, first, count):
    run = new_run()
    for step, key, value, replicas in given:
        give(run, step, key, value, replicas=replicas)
    found = verdict_of(run).violations
    assert list(found) == [1] and found[1][0].startswith(first) and len(found[1]) == count


def test_commands_that_all_members_had_at_one_step_are_valid(new_run):
    run = new_run()
    for step, key, value in [(3, LR, 0.5), (5, *PAUSE), (5, *RESUME), (7, LR, 0.25), (9, LR, None)]:
        give(run, step, key, value)
    assert verdict_of(run).word == "valid"


def test_a_save_or_a_drain_bears_on_no_step(new_run):
    run = new_run()
    give(run, 5, "save", "save", replicas=[0])
    give(run, 6, "drain 2", "drain", replicas=[0])
    assert verdict_of(run).word == "valid"


@pytest.mark.parametrize(("told", "word"), [(True, "valid"), (False, "invalid")])
def test_a_replica_that_comes_back_must_take_up_what_is_in_force(new_run, told, word):
    run = new_run(absent=range(8, 12))
    give(run, 5, LR, 0.5)
    if told:
        give(run, 11, LR, 0.5, replicas=[1], life=1, earlier=True)
    assert verdict_of(run).word == word


def test_a_missing_command_is_only_a_doubt_where_a_line_is_damaged(new_run):
    run = new_run()
    give(run, 5, LR, 0.5)
    run.write()
    path = list(run.files)[1]
    path.write_text(path.read_text().replace('"command.agreed"', "\0"))
    verdict = examine(run.folder)[1]
    assert verdict.word == "cannot tell" and verdict.doubts[1][0].startswith("step 6: replica 1 had {}")
