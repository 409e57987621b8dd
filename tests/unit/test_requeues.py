import os

import pytest

from titan_elastic.config.errors import BadInput
from titan_elastic.launch.host import Shape
from titan_elastic.launch.slurm import BatchJob
from titan_elastic.protocol.exits import FINISHED, Exit
from titan_elastic.protocol.requeues import Record, gravest

CRASH, NO_QUORUM = Exit(outcome="failed", reason="crashed"), Exit(outcome="failed", reason="no_quorum")
SIGNAL, GUARD = Exit(outcome="interrupted", reason="signal"), Exit(outcome="fatal", reason="guard")


def test_the_gravest_exit_decides_and_a_finished_run_beats_all():
    assert [gravest(exits) for exits in ([SIGNAL, CRASH], [CRASH, GUARD], [GUARD, FINISHED])] == [
        CRASH,
        GUARD,
        FINISHED,
    ]


def test_a_host_is_excluded_for_its_own_failures_with_no_good_run_between():
    record = Record()
    for why in (CRASH, SIGNAL, CRASH, NO_QUORUM):
        record.note(why, progressed=True, hosts=["a", "b"], blamed="a")
    assert record.bad_hosts == []
    record.note(CRASH, progressed=True, hosts=["a", "b"], blamed="a")
    record.note(Exit(outcome="failed", reason="evicted"), progressed=True, hosts=["c", "b"], blamed="b")
    assert record.bad_hosts == ["a", "b"]


def test_requeues_end_at_the_limit_or_after_five_failures_with_no_step():
    record = Record()
    assert record.objection(2, 3) is None and "--max-requeues" in record.objection(3, 3)
    for progressed in [False] * 4 + [True] + [False] * 5:
        assert record.objection(0, 100) is None
        record.note(CRASH, progressed=progressed, hosts=[], blamed=None)
    assert "5 times in a row" in record.objection(0, 100)


def test_an_array_task_that_is_submitted_again_keeps_its_id(monkeypatch):
    array = {f"SLURM_ARRAY_TASK_{name}": value for name, value in (("ID", "2"), ("MIN", "2"), ("COUNT", "1"))}
    monkeypatch.setattr(os, "environ", array)
    job = object.__new__(BatchJob)
    job._hosts, job._shape = ["node"], Shape(1, 1, 0)
    with pytest.raises(BadInput, match="group_size"):
        job._place_replicas(0)
    job._place_replicas(4)
    assert (array["TITAN_ELASTIC_REPLICA_ID"], array["TITAN_ELASTIC_GROUP_SIZE"]) == ("2", "4")
