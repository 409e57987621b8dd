import math

import pytest

from titan_elastic.config.errors import BadInput
from titan_elastic.launch.hardware import Machine
from titan_elastic.protocol import exits, saves
from titan_elastic.protocol.restarts import Restarts


@pytest.mark.parametrize(("cost", "mtbf"), [(5, 86400), (60, 3600), (300, 1800)])
def test_the_auto_period_wastes_least(cost, mtbf):
    def time_per_useful_second(period):
        return mtbf * (math.exp((period + cost) / mtbf) - 1) / period

    best = min(range(1, mtbf), key=time_per_useful_second)
    assert saves.optimal_period(cost, mtbf) == pytest.approx(best, rel=0.01)


def test_an_async_save_is_not_begun_before_the_last_can_be_written():
    assert saves.optimal_steps(blocked_seconds=0.001, save_seconds=100, step_seconds=2, mtbf_seconds=60) == 50


def test_a_save_that_hardly_blocks_is_not_taken_for_free():
    hardly, a_tenth, a_fifth = (saves.optimal_steps(blocked, 100, 2, 86400) for blocked in (0.001, 10, 20))
    assert 600 < hardly == a_tenth < a_fifth


def test_observed_failures_outweigh_the_setting():
    assert saves.mean_time_between_failures(86400, 0, 0) == 86400
    assert saves.mean_time_between_failures(86400, 3600 * 1000, 1000) == pytest.approx(3600, rel=0.03)


@pytest.mark.parametrize(("step", "save"), [(0.3, 0.5), (20, 120)])
def test_a_job_that_stops_when_it_is_out_of_time_is_out_before_the_limit_and_not_long_before(step, save):
    elapsed, limit = 0.0, 3600
    while elapsed + exits.seconds_to_exit(step, save) < limit:
        elapsed += step
    assert limit - (step + save) - 5 < elapsed + save < limit


def test_restarts_back_off_and_end_unless_the_replica_gets_further():
    restarts = Restarts(limit=3)
    assert [restarts.after_failure(7) for _ in range(4)] == [0, 1, 2, None]
    restarts = Restarts(limit=1)
    assert [restarts.after_failure(step) for step in (1, 5, 9, 9)] == [0, 0, 0, None]
    assert Restarts(limit=0).after_failure(5) is None


def test_gpus_and_cores_are_divided(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    machine = Machine(list("01234"), 16, ranks=2)
    parts = [machine.part(place, replicas=2) for place in range(machine.places)]
    assert parts == [{"OMP_NUM_THREADS": "4", "CUDA_VISIBLE_DEVICES": gpus} for gpus in ("0,1", "2,3")]
    assert Machine([], 2, ranks=1).part(2, replicas=3) == {"OMP_NUM_THREADS": "1"}
    with pytest.raises(BadInput, match="need 2 GPUs"):
        Machine(["0"], 2, ranks=1).require_room(2)
