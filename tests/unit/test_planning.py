"""The model behind `titan-elastic plan`, on cases that can be worked out by hand, and the command."""

import json

import pytest

from tests.harness import ROOT
from tests.histories import write_history
from titan_elastic import cli
from titan_elastic.planning.model import Costs, Group, simulate
from titan_elastic.planning.pool import Move, Schedule

COSTS = Costs(step=1, restart=20, copy=2, save=0, blocked=0, stall=4)
GROUP = Group(members=2, fewest=1, shares=0, start_timeout=60, interval=10)
JOB = "--step-seconds=5 --state-gb=100 --link-gbits=100 --restart-seconds=300"


def away(replica, kill, start):
    return [Move(kill, "kill", replica, "node"), Move(start, "start", replica)]


def lost_steps(moves, replicas=2, notice=0, costs=COSTS, **group):
    schedule = Schedule(replicas, sorted(moves), 1000).with_notice(notice)
    return pytest.approx(1000 - simulate(schedule, GROUP._replace(**group), costs, notice).steps)


def test_saves_cost_the_time_that_they_block():
    assert lost_steps([]) == 0
    assert lost_steps([], costs=COSTS._replace(save=5, blocked=2.5)) == 200


def test_a_death_stalls_the_others_and_costs_its_share_until_it_has_healed():
    until_healed = 100 + 20 + 2 + 3
    assert lost_steps(away(1, 100, 200)) == 0.25 + 4 + (until_healed - 4) / 2
    assert lost_steps(away(1, 100, 200), notice=0.5) == 0.25 + 4 + (until_healed - 4) / 2
    assert lost_steps(away(1, 100, 200), notice=10) == (10 + until_healed) / 2
    assert lost_steps(away(1, 100, 200), fewest=2) == 0.25 + 100 + 20 + 2


def test_a_fixed_batch_waits_for_the_member_with_two_shares():
    assert lost_steps(away(1, 100, 200), 4, notice=10, members=4, shares=4) == (10 + 125) / 2
    assert lost_steps(away(1, 100, 200), 4, notice=10, members=4, shares=12) == (10 + 125) / 4


def test_a_spare_takes_over_only_if_it_is_current():
    assert lost_steps(away(1, 100, 200), 3) == 4 + 1
    assert lost_steps(away(2, 100, 200), 3) == 0
    assert lost_steps(away(2, 90, 100) + away(1, 110, 900), 3) == 0.25 + 4 + (15 - 4) / 2


def test_the_loss_of_all_goes_back_half_an_interval_unless_they_had_time_to_save():
    both, back = away(0, 100, 200) + away(1, 100, 200), 100 + 20 + 2 * 2
    assert lost_steps(both) == 0.5 + 5 + back
    assert lost_steps(both, interval=500) == 100 + back
    assert lost_steps(both, notice=10) == 10 + back


def test_after_the_loss_of_all_a_lone_replica_waits_for_the_start_timeout():
    founded = 200 + 20 + 60 + 2
    assert lost_steps(away(0, 100, 200) + away(1, 100, 500), notice=10) == founded - 90 + (525 - founded) / 2


@pytest.fixture
def plan(capsys, monkeypatch):
    monkeypatch.setattr("titan_elastic.launch.plan._RANDOM_FAULTS", 500)

    def plan(arguments):
        assert cli.main(["plan", "--json", *arguments.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_a_failure_rate_leaves_the_capacity_that_its_repairs_do(plan):
    found = plan(f"{JOB} --replicas=8 --mtbf-hours=90 --repair-hours=10 --nodes=8")
    assert found["given"]["capacity"] == pytest.approx(0.9, abs=0.01)
    assert found["recommended"]["spares"] == 0 and "model" in found["note"]


def test_spares_are_recommended_where_they_pay(plan):
    job = f"{JOB} --replicas=4 --nodes-per-replica=2 --repair-hours=5"
    often, seldom = (plan(f"{job} --mtbf-hours={hours}")["recommended"] for hours in (100, 100_000))
    assert often["spares"] > seldom["spares"] == 0 and often["goodput"] > 0.97


def test_a_fixed_batch_gets_the_spares_that_keep_it_whole_though_the_first_few_gain_nothing(plan):
    job = (
        f"{JOB} --link-gbits=4000 --replicas=48 --mtbf-hours=200 --repair-hours=50 --fault_tolerance.global_batch=fixed"
    )
    own_size = plan(job)["alternatives"][0]
    assert own_size["replicas"] == 48 and own_size["spares"] > 12 and own_size["goodput"] > 0.95


def test_a_lone_replica_that_is_often_away_gets_several_spares(plan):
    found = plan(f"{JOB} --link-gbits=4000 --replicas=1 --spares=3 --mtbf-hours=20 --repair-hours=10")
    assert found["recommended"]["spares"] >= 3
    assert found["recommended"]["goodput"] >= found["given"]["goodput"] - 0.005


def test_a_fixed_batch_that_loses_a_member_slows_down_at_every_replica_size(plan):
    job = f"{JOB} --link-gbits=4000 --replicas=25 --nodes-per-replica=7 --nodes=175 --mtbf-hours=5000 --repair-hours=20"
    rows = plan(f"{job} --fault_tolerance.global_batch=fixed")["alternatives"]
    assert 7 in [row["replicas"] for row in rows] and all(row["goodput"] <= row["capacity"] for row in rows)


def test_a_link_that_a_history_only_bounds_lengthens_no_step(plan):
    job = f"--history={ROOT / 'tests/fixtures/format-1'} --restart-seconds=9 --state-gb=1 --replicas=8"
    found = plan(f"{job} --save-seconds=1 --mtbf-hours=1 --repair-hours=0.3")
    assert {row["step_seconds"] for row in found["alternatives"]} == {found["inputs"]["step_seconds"]}
    assert found["recommended"]["replicas"] == 8 and found["recommended"]["spares"] > 1


def test_replicas_grow_for_a_slow_link_and_shrink_for_frequent_faults(plan):
    job = "--step-seconds=5 --state-gb=100 --restart-seconds=300 --replicas=2 --nodes-per-replica=4 --nodes=8"
    job += " --min-nodes-per-replica=1"
    assert plan(f"{job} --link-gbits=14 --mtbf-hours=100000")["recommended"]["nodes_per_replica"] == 8
    assert plan(f"{job} --link-gbits=800 --mtbf-hours=20")["recommended"]["nodes_per_replica"] < 4


def test_the_interval_is_youngs_for_the_failures_of_the_whole_job(plan):
    job = f"{JOB} --replicas=1 --mtbf-hours=100 --nodes=1 --save-seconds=50 --checkpoint.mtbf_hours=100"
    assert 5 * plan(job)["recommended"]["checkpoint_interval"] == pytest.approx((2 * 50 * 50 * 3600) ** 0.5, rel=0.03)


def test_a_history_gives_what_the_flags_do_not(plan, tmp_path, capsys):
    write_history(tmp_path, 60, replicas=3, absent=range(20, 30))
    arguments = f"--history={tmp_path} --mtbf-hours=10 --nodes=3"
    assert cli.main(["plan", *arguments.split()]) == 2
    assert "Give --restart-seconds" in capsys.readouterr().err
    with (tmp_path / "history" / "replica-2-rank-0-1.0000.jsonl").open("a") as file:
        for later in (0, 25):  # The second is a restart by the supervisor.
            ready = {"event": "replica.ready", "time": 1.7e9 + 30 + later, "began": 1.7e9 + 18, "replica": 2}
            print(json.dumps(ready | {"pid": 1, "rank": 0, "step": 0}), file=file)
    found = plan(f"{arguments} --state-gb=2")
    assert found["given"]["replicas"] == 3
    assert (
        found["inputs"].items() >= {"step_seconds": 1, "restart_seconds": 12, "stall_seconds": 0, "state_gb": 2}.items()
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{JOB} --replicas=2", "Say how nodes fail"),
        (f"{JOB} --mtbf-hours=1", "Give --replicas"),
        ("--replicas=2 --mtbf-hours=1", "Give --step-seconds"),
        ("--replicas=2 --mtbf-hours=1 --history=.", "has no history of a step"),
        (f"{JOB} --replicas=2 --mtbf-hours=1 --link-gbits=1", "The link needs 267 s"),
        (f"{JOB} --replicas=2 --mtbf-hours=1 --nodes=1", "need 2"),
        (f"{JOB} --replicas=2 --spares=1 --mtbf-hours=1 --nodes=2", "with --spares 1, need 3"),
        (f"{JOB} --replicas=5000 --mtbf-hours=1", "up to 4096 replicas"),
        (f"{JOB} --replicas=2 --mtbf-hours=1 --fault_tolerance.semi_sync_method=diloco", "synchronous training only"),
    ],
)
def test_plan_says_what_it_lacks(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["plan", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_larger_state_than_the_historys_takes_that_much_longer_to_save(plan):
    job = f"--history={ROOT / 'tests/fixtures/format-1'} --mtbf-hours=10 --restart-seconds=9"
    small, large = (plan(f"{job} --state-gb={size}")["inputs"]["save_seconds"] for size in (1, 100))
    assert large == pytest.approx(100 * small)
