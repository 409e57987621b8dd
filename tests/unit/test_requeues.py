import os

import pytest

from titan_elastic.config.errors import BadInput
from titan_elastic.launch.host import Shape
from titan_elastic.launch.slurm import BatchJob
from titan_elastic.protocol.exits import DRAINED, FINISHED, STOPPED, Exit
from titan_elastic.protocol.requeues import Record, StepRestarts, code_of, gravest, split_by_node

CRASH, NO_QUORUM = Exit(outcome="failed", reason="crashed"), Exit(outcome="failed", reason="no_quorum")
SIGNAL, GUARD = Exit(outcome="interrupted", reason="signal"), Exit(outcome="fatal", reason="guard")
HOST_FAULT = Exit(outcome="failed", reason="host_fault")


def test_the_gravest_exit_decides_and_a_finished_run_beats_all():
    assert [gravest(exits) for exits in ([SIGNAL, CRASH], [CRASH, GUARD], [GUARD, FINISHED])] == [
        CRASH,
        GUARD,
        FINISHED,
    ]


def test_a_stop_is_not_requeued_and_a_drain_does_not_keep_the_others_from_that():
    assert code_of(gravest([SIGNAL, STOPPED])) == code_of(DRAINED) == 0
    assert gravest([DRAINED, SIGNAL]) == SIGNAL


def test_a_host_is_excluded_for_its_own_failures_with_no_good_run_between():
    record = Record()
    for why in (CRASH, SIGNAL, CRASH, NO_QUORUM):
        record.note(why, progressed=True, hosts=["a", "b"])
        record.blame("a", why)
    assert record.bad_hosts == []
    for host, why in (("a", CRASH), ("b", Exit(outcome="failed", reason="evicted")), ("c", HOST_FAULT)):
        record.blame(host, why)
    assert record.bad_hosts == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("task_nodes", "tasks_per_replica", "steps"),
    [
        ("abc", 1, ["a", "b", "c"]),
        ("abcd", 2, ["ab", "cd"]),
        ("aabb", 1, ["aa", "bb"]),
        ("aaabbbcc", 2, ["aaabbb", "cc"]),
    ],
)
def test_steps_hold_whole_replicas_and_share_no_node(task_nodes, tasks_per_replica, steps):
    assert [task_nodes[run.start : run.stop] for run in split_by_node(task_nodes, tasks_per_replica)] == steps


def test_a_step_starts_again_three_times_in_a_row_and_never_on_a_faulty_host():
    restarts = StepRestarts()
    assert [restarts.delay(CRASH, ran, 600) for ran in (9, 9, 4000, 9, 9, 9)] == [2, 4, 2, 4, 8, None]
    assert [StepRestarts().delay(why, 9, 600) for why in (SIGNAL, HOST_FAULT)] == [600, None]


def test_requeues_end_at_the_limit_or_after_five_failures_with_no_step():
    record = Record()
    assert record.objection(2, 3) is None and "--max-requeues" in record.objection(3, 3)
    for progressed in [False] * 4 + [True] + [False] * 5:
        assert record.objection(0, 100) is None
        record.note(CRASH, progressed=progressed, hosts=[])
    assert "5 times in a row" in record.objection(0, 100)


def test_an_array_task_that_is_submitted_again_keeps_its_id(monkeypatch):
    array = {f"SLURM_ARRAY_TASK_{name}": value for name, value in (("ID", "2"), ("MIN", "2"), ("COUNT", "1"))}
    monkeypatch.setattr(os, "environ", array)
    job = object.__new__(BatchJob)
    job._hosts, job._shape, job._first = ["node"], Shape(1, 1, 0), None
    with pytest.raises(BadInput, match="group_size"):
        job._place_replicas(0)
    job._place_replicas(4)
    assert (array["TITAN_ELASTIC_REPLICA_ID"], array["TITAN_ELASTIC_GROUP_SIZE"]) == ("2", "4")


@pytest.mark.parametrize(
    ("array", "nodes", "spares", "first", "group_size", "placed"),
    [
        pytest.param(None, 3, 1, None, 0, ([0, 1, 2], "2"), id="a single job"),
        pytest.param((4, 0, 5), 1, 1, None, 0, ([4], "4"), id="an array"),
        pytest.param((4, 0, 5), 1, 1, None, 4, ([4], "4"), id="an array whose file has the size"),
        pytest.param((4, 4, 1), 1, 1, None, 4, ([4], "4"), id="the spare's task again"),
        pytest.param((1, 0, 2), 1, 0, 2, 2, ([3], "2"), id="a further array"),
        pytest.param(None, 2, 1, 5, 4, ([5, 6], "4"), id="a further job"),
        pytest.param(None, 2, 2, None, 0, "leaves no member", id="only spares"),
        pytest.param(None, 2, 0, 4, 0, "--first-replica needs", id="a further job with no size"),
        pytest.param((4, 4, 1), 1, 0, None, 4, "pass --first-replica", id="a task beyond the group"),
    ],
)
def test_spares_and_further_jobs_get_their_ids(monkeypatch, array, nodes, spares, first, group_size, placed):
    names = [f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "MIN", "COUNT")]
    monkeypatch.setattr(os, "environ", dict(zip(names, map(str, array or ()), strict=False)))
    job = object.__new__(BatchJob)
    job._hosts, job._shape, job._first = ["node"] * nodes, Shape(1, 1, 0, spares), first
    if isinstance(placed, str):
        with pytest.raises(BadInput, match=placed):
            job._place_replicas(group_size)
    else:
        job._place_replicas(group_size)
        assert (list(job._replicas), os.environ["TITAN_ELASTIC_GROUP_SIZE"]) == placed


def test_a_spare_has_progressed_only_if_it_became_ready_for_a_later_step():
    record = Record()
    for ready_for in (1, 50, 90, 400, 800, 900, *[900] * 5):
        assert record.objection(0, 100) is None
        record.note(CRASH, progressed=False, hosts=[], ready_for=ready_for)
    assert "5 times in a row" in record.objection(0, 100)
