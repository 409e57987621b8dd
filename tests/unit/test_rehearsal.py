import pytest

from titan_elastic.config.schema import Settings
from titan_elastic.launch.rehearsal import choose_shape
from titan_elastic.launch.rehearsal_findings import FirstLaunch, second_launch


@pytest.mark.parametrize(
    ("gpus", "parallelism", "given", "shape"),
    [
        (0, {}, (None, None), (2, 1)),
        (1, {}, (None, None), (1, 1)),
        (8, {}, (None, None), (2, 4)),
        (7, {"tensor_parallel_degree": 2}, (None, None), (2, 2)),
        (8, {"data_parallel_shard_degree": 2}, (None, None), (2, 2)),
        (8, {"tensor_parallel_degree": 8}, (None, None), (1, 8)),
        (8, {"expert_parallel_degree": 8}, (None, None), (1, 8)),
        (8, {"expert_parallel_degree": 4, "tensor_parallel_degree": 2}, (None, None), (2, 4)),
        (8, {}, (4, None), (4, 2)),
        (8, {}, (None, 8), (1, 8)),
    ],
)
def test_two_replicas_share_out_the_gpus_where_they_fit(gpus, parallelism, given, shape):
    settings = Settings().replace("fault_tolerance", enable=True).replace("parallelism", **parallelism)
    assert choose_shape(settings, gpus, *given) == shape


def event(time, name, replica=0, **fields):
    return {"time": time, "event": name, "replica": replica, "rank": 0, "seconds": 1.0, "bytes": 1e6} | fields


def commit(time, step, members):
    return [event(time, "step.committed", replica, step=step, members=members, loss=2.5) for replica in members]


GOOD = [
    event(0, "replica.started", device="cuda:0"),
    *commit(1, 2, [0, 1]),
    event(2, "fault.injected", 1),
    event(3, "replica.restarted", 1, subject=1, reason="it was killed"),
    *commit(4, 3, [0]),
    event(5, "replica.healed", 1),
    *commit(6, 4, [0, 1]),
    *commit(7, 5, [0, 1]),
    event(8, "checkpoint.saved", step=5),
]


def first_problem(findings):
    return next(((name, text) for name, held, text in findings if held is False), None)


def test_a_good_launch_is_over_once_the_survivors_have_outlived_nccls_watchdog():
    assert FirstLaunch(2, 0).is_over(GOOD) and first_problem(FirstLaunch(2, 0).findings(GOOD, "")) is None
    assert not FirstLaunch(2, 70).is_over(GOOD) and FirstLaunch(2, 70).is_over(GOOD + commit(72, 6, [0, 1]))


@pytest.mark.parametrize(
    ("events", "name", "text"),
    [
        ([event(1, "replica.restarted", subject=0, reason="out of memory")], "Steps", "out of memory"),
        ([*GOOD, event(62, "replica.restarted", subject=0, reason="SIGABRT")], "Kill", "replica 0 failed: SIGABRT"),
        ([*GOOD[:6], *[event(5, "heal.failed", 1, reason="no route")] * 3], "Heal", "no route"),
        ([*GOOD[:6], event(5, "replica.restarted", subject=1, reason="no GPU")], "Heal", "no GPU"),
        ([*GOOD, event(9, "replica.diverged", reason="other digests")], "Heal", "other digests"),
    ],
)
def test_trouble_ends_the_launch_and_is_named(events, name, text):
    found = first_problem(FirstLaunch(2, 70).findings(events, ""))
    assert FirstLaunch(2, 70).is_over(events) and found[0] == name and text in found[1]


def test_a_stop_that_saves_nothing_and_a_resume_that_loads_nothing_are_problems():
    unsaved = [*GOOD[:-1], event(8, "checkpoint.failed", reason="the disk is full")]
    assert first_problem(FirstLaunch(2, 0).findings(unsaved, "")) == (
        "Stop",
        "SIGTERM saved nothing. checkpoint.failed: the disk is full",
    )
    assert first_problem(second_launch(commit(1, 8, [0, 1]), "", 5, 1))[0] == "Resume"
    loaded = [event(0.5, "checkpoint.loaded", step=5), *commit(1, 8, [0, 1]), event(2, "checkpoint.saved", step=8)]
    assert first_problem(second_launch(loaded, "", 5, 1))[0] == "Save"
