"""What the controller decides about a StatefulSet's pods, and how it words that."""

from dataclasses import replace

import pytest
import yaml

from tests.harness import ROOT
from titan_elastic.cli import _parser
from titan_elastic.launch.kubernetes.objects import patch_to_avoid, pods_at_size, read_pod, timestamp
from titan_elastic.launch.kubernetes.termination import read_termination, write_termination
from titan_elastic.protocol.exits import host_fault
from titan_elastic.protocol.pods import (
    Ending,
    Pod,
    bad_nodes,
    end_of_run,
    evictions,
    moves_in_a_row,
    nodes_to_avoid,
    size_to_shrink_to,
    why_abandon,
    why_cut_short,
    why_replace,
)

TRAINING = Pod(name="pod-0", node="a", ready=True, ready_changed=5, running_since=1)
PENDING = Pod(name="pod-2", replica=2, node=None, ready=False, ready_changed=0)


def exited(code, reason="error", **facts):
    """A pod whose container ran from time 10 to time 100, was never ready, and is held back."""
    ending = Ending(code=code, reason=reason, message="It broke", started=10, ended=100)
    pod = Pod(name="pod-1", replica=1, node="b", ready=False, ready_changed=0, backing_off=True, ending=ending)
    return replace(pod, **facts)


def test_a_finished_run_ends_once_nobody_can_be_saving():
    assert end_of_run([TRAINING, exited(0)], 101) is None
    for other in (PENDING, replace(TRAINING, running_since=105), exited(0, name="pod-0"), exited(78, name="pod-0")):
        assert end_of_run([other, exited(0)], 110).outcome == "finished"


def test_a_stop_ends_the_run_and_a_drain_moves_its_pod():
    assert end_of_run([exited(0, "stop")], 101).outcome == "stopped"
    pods = [replace(TRAINING, running_since=105), exited(0, "drain")]
    assert end_of_run(pods, 110) is None
    assert list(bad_nodes(pods)) == ["b"]


def test_a_resize_shrinks_the_workload_until_its_pod_has_gone_or_has_trained_again():
    sent_away = exited(0, "drain")
    sent_away = replace(sent_away, ending=replace(sent_away.ending, resized_to=1))
    pods = [replace(TRAINING, running_since=105), sent_away]
    assert size_to_shrink_to(pods) == 1 and not bad_nodes(pods) and end_of_run(pods, 110) is None
    for pod in (exited(0, "drain"), replace(sent_away, ready=True), replace(sent_away, deadline=400)):
        assert size_to_shrink_to([TRAINING, pod]) is None
    container = {"name": "trainer", "args": ["--hosts-per-replica=2", "--spares", "1"]}
    assert pods_at_size({"spec": {"containers": [container]}}, 3) == 8


def test_a_fatal_exit_ends_the_run_unless_its_pod_is_left_from_an_earlier_one():
    why = end_of_run([TRAINING, exited(78, "bad_data")], 101)
    assert (why.outcome, why.message) == ("fatal", "pod-1 on b exited with 78 (bad_data): It broke")
    assert end_of_run([TRAINING, exited(78, deadline=400)], 101) is None
    assert end_of_run([], 101) is None


@pytest.mark.parametrize("reason", ["refused", "bad_input"])
def test_a_pod_with_another_config_does_not_end_a_job_that_trains_or_waits(reason):
    odd = exited(78, reason, restarts=9)
    assert end_of_run([TRAINING, odd], 101) is None
    assert not bad_nodes([TRAINING, odd])
    assert end_of_run([replace(TRAINING, ready=False, ready_changed=200), odd], 201) is None
    for waiting in (replace(TRAINING, ready=False), exited(1, "no_quorum", name="pod-0")):
        assert end_of_run([waiting, odd], 101) is None


@pytest.mark.parametrize("reason", ["refused", "bad_input"])
def test_a_run_with_an_odd_pod_outlives_the_preemption_of_its_only_healthy_one(reason):
    odd = exited(78, reason, restarts=12)
    odd = replace(odd, ending=replace(odd.ending, started=8900, ended=8930))
    starting = replace(TRAINING, ready=False, ready_changed=8800, running_since=8810)
    for others in ([replace(TRAINING, deadline=9330)], [], [replace(PENDING, ready_changed=8990)], [starting]):
        assert end_of_run([*others, odd], 9000, wanted=2) is None


def test_bad_input_ends_the_run_if_no_other_pod_may_train_or_if_it_came_in_training():
    bad = exited(78, "bad_input")
    also_bad = replace(bad, name="pod-0")
    for other in (PENDING, also_bad, replace(also_bad, backing_off=False, running_since=110)):
        assert end_of_run([other, bad], 111, wanted=2).outcome == "fatal"
    assert end_of_run([TRAINING, replace(bad, ready_changed=100)], 101).outcome == "fatal"


def test_a_refusal_by_a_pod_that_is_still_saving_does_not_end_the_next_run():
    assert end_of_run([replace(TRAINING, deadline=400), exited(78, "refused")], 101) is None


@pytest.mark.parametrize("ready", [True, False])
def test_an_exit_ends_nothing_once_its_pod_has_trained_again(ready):
    recovered = exited(78, "refused", backing_off=False, running_since=110, ready=ready, ready_changed=150)
    assert end_of_run([recovered], 200) is None
    assert end_of_run([replace(recovered, ready=False, ready_changed=0)], 200).outcome == "fatal"


def test_a_run_is_given_up_only_when_all_have_long_failed_to_train():
    failing = exited(1, restarts=5)
    assert end_of_run([failing], 1800).reason == "restart_limit"
    assert end_of_run([failing], 1799) is None
    assert end_of_run([exited(1, restarts=4)], 9000) is None
    for other in (TRAINING, PENDING, replace(TRAINING, ready=False, ready_changed=8000)):
        assert end_of_run([failing, other], 9000) is None


def test_a_pod_that_has_just_got_its_node_has_its_30_minutes_still_to_come():
    metadata = {"name": "pod-0", "creationTimestamp": timestamp(0)}
    conditions = [{"type": "PodScheduled", "status": "True", "lastTransitionTime": timestamp(9000)}]
    placed = read_pod({"metadata": metadata, "spec": {"nodeName": "a"}, "status": {"conditions": conditions}})
    assert end_of_run([placed, exited(1, restarts=8)], 9001) is None
    assert end_of_run([placed, exited(1, restarts=8)], 10800).reason == "restart_limit"


def test_restarts_from_before_an_outage_of_the_lighthouse_do_not_give_the_run_up():
    ending = Ending(code=1, reason="no_quorum", started=5900, ended=6800)
    down = exited(1, restarts=7, ready_changed=5000, ending=ending)
    assert end_of_run([down], 6801) is None
    assert end_of_run([replace(down, ending=replace(ending, reason="error"))], 6801).reason == "restart_limit"


def test_an_attempt_that_may_yet_train_is_left_to_run():
    indexing = exited(1, restarts=5, backing_off=False, running_since=400)
    assert end_of_run([indexing], 1800) is None
    restarted_at_once = replace(indexing, ending=replace(indexing.ending, started=400, ended=2000), running_since=2001)
    assert end_of_run([restarted_at_once], 2002).reason == "restart_limit"


def test_a_fault_that_follows_the_pods_to_every_host_ends_the_run():
    pods = [exited(1, "host_fault"), PENDING]
    assert (moves_in_a_row(5, 1, pods), moves_in_a_row(5, 1, [*pods, TRAINING])) == (6, 0)
    assert end_of_run(pods, 101, moves=5) is None
    assert "It broke" in end_of_run(pods, 101, moves=6).message
    assert end_of_run([pods[0], TRAINING], 101, moves=6) is None


@pytest.mark.parametrize("reason", ["host_fault", "evicted"])
def test_a_pod_leaves_a_faulty_host_only_once_its_successor_will_avoid_it(reason):
    pods = [exited(1, reason)]
    assert why_replace(pods[0], pods, {}) is None
    assert (avoided := nodes_to_avoid({}, pods, 100)) == {"b": 700}
    assert reason in why_replace(pods[0], pods, avoided)
    assert nodes_to_avoid(avoided, pods, 699) == avoided


def test_a_run_finishes_without_its_evicted_replica_and_remembers_it():
    evicted, finished = exited(1, "evicted"), exited(0, "finished", name="pod-0")
    assert end_of_run([evicted], 101) is None
    for other in (evicted, replace(evicted, deadline=400), PENDING):
        assert end_of_run([finished, other], 101, wanted=2).outcome == "finished"
    seen = evictions([], [TRAINING, evicted, exited(1, name="pod-2")])
    assert seen == ["pod-1 on b exited with 1 (evicted): It broke"]
    assert evictions(seen, [evicted]) == evictions(seen, [finished, PENDING]) == seen


def test_a_node_is_tried_again_later_by_a_pod_that_found_no_other():
    waiting = replace(PENDING, avoids=frozenset("b"))
    assert why_replace(waiting, [waiting], nodes_to_avoid({"b": 700}, [waiting], 699)) is None
    assert why_replace(waiting, [waiting], nodes_to_avoid({"b": 700}, [waiting], 700))


def test_other_failures_blame_the_node_only_if_they_repeat_while_others_train():
    assert list(bad_nodes([TRAINING, exited(139, restarts=2)])) == ["b"]
    assert not bad_nodes([exited(139, restarts=9)])
    for pod in (
        exited(1, restarts=1),
        exited(1, restarts=9, ready_changed=100),
        exited(1, "refused", restarts=9),
        exited(75, restarts=9),
        exited(1, "host_fault", ready=True),
    ):
        assert not bad_nodes([TRAINING, pod])


def test_no_node_is_blamed_for_a_shared_outage_or_for_an_exit_that_is_past():
    assert bad_nodes([TRAINING, exited(1, restarts=3)])
    assert not bad_nodes([TRAINING, exited(1, restarts=3, backing_off=False, running_since=110)])
    for recovered in (50, 120):
        assert not bad_nodes([replace(TRAINING, ready_changed=recovered), exited(1, restarts=3)])
    restarted = exited(1, "host_fault", backing_off=False, running_since=110)
    assert bad_nodes([restarted]) and not bad_nodes([replace(restarted, ready_changed=500)])


def test_no_node_is_blamed_for_a_wait_for_the_rest_of_a_replica():
    waited = exited(1, "killed", restarts=3)
    assert bad_nodes([TRAINING, waited, PENDING])
    for node in (None, "c"):
        assert not bad_nodes([TRAINING, waited, replace(PENDING, replica=1, node=node)])


def test_the_rest_of_a_replica_does_not_wait_for_a_pod_on_a_dead_node():
    lost = replace(TRAINING, name="pod-1", ready=False, silent=True, ready_changed=85, evicted=100, deadline=430)
    assert why_cut_short(TRAINING, [TRAINING, lost]) == "pod-1, of the same replica, was lost with its node"
    for facts in ({"replica": 1}, {"running_since": 90}, {"running_since": None}, {"deadline": 102}, {"silent": True}):
        pod = replace(TRAINING, **facts)
        assert not why_cut_short(pod, [pod, lost])
    for facts in ({"evicted": None}, {"silent": False}):
        assert not why_cut_short(TRAINING, [TRAINING, replace(lost, **facts)])


@pytest.mark.parametrize(
    ("words", "replica"),
    [
        ([], 5),
        (["--hosts-per-replica=2"], 2),
        (["--hosts-per-replica", "4"], 1),
        (["--hosts-per-replica=2", "--hosts-per-replica=3"], 1),
        (["--hosts-per-replica=0"], 5),
    ],
)
def test_a_pods_replica_follows_from_its_name_and_its_arguments(words, replica):
    metadata = {"name": "run-7-5", "creationTimestamp": timestamp(0)}
    spec = {"containers": [{"name": "trainer", "command": ["titan-elastic", "replica"], "args": words}]}
    assert read_pod({"metadata": metadata, "spec": spec, "status": {}}).replica == replica


def test_only_a_pod_that_trained_skips_the_back_off():
    def skips(pod):
        return bool(why_replace(pod, [pod], {}))

    assert [skips(exited(code, ready_changed=100)) for code in (75, 1, 0, 78)] == [True, True, False, False]
    assert not skips(exited(1))
    assert not skips(exited(1, ready_changed=100, backing_off=False))
    assert not skips(exited(1, ready_changed=100, deadline=400))


def test_a_pod_that_may_be_saving_keeps_its_whole_grace_period():
    evicted = replace(TRAINING, evicted=100, deadline=430)
    assert (
        why_abandon(replace(evicted, ready=False, silent=True, ready_changed=85), 101) == "its node a does not answer"
    )
    for pod in (evicted, replace(evicted, ready=False, silent=True, ready_changed=130), exited(1, deadline=430)):
        assert (why_abandon(pod, 445), why_abandon(pod, 446)) == (None, "its grace period is over")
    assert why_abandon(exited(1), 9000) is None


@pytest.mark.parametrize(
    ("containers_ready", "reason", "abandoned"),
    [("True", None, True), ("False", "ContainersNotReady", False), ("True", "ReadinessGatesNotReady", False)],
    ids=["its node died", "it waits for the lighthouse", "a readiness gate holds it"],
)
def test_an_unready_pod_loses_its_grace_period_only_on_a_dead_node(containers_ready, reason, abandoned):
    eviction = {"status": "True", "reason": "DeletionByTaintManager", "lastTransitionTime": timestamp(100)}
    conditions = [
        {"type": "Ready", "status": "False", "reason": reason, "lastTransitionTime": timestamp(85)},
        {"type": "ContainersReady", "status": containers_ready},
        {"type": "DisruptionTarget", **eviction},
    ]
    metadata = {"name": "pod-0", "deletionTimestamp": timestamp(430)}
    pod = read_pod({"metadata": metadata, "spec": {"nodeName": "a"}, "status": {"conditions": conditions}})
    assert bool(why_abandon(pod, 101)) == abandoned
    assert why_abandon(pod, 446)


def test_avoiding_a_node_keeps_the_users_affinity_and_is_undone():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": "pool", "operator": "In", "values": [pool]}]} for pool in ("spot", "own")]
    users = {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}}
    assert patch_to_avoid({"metadata": {}, "spec": users}, {}) is None
    avoiding = patch_to_avoid({"metadata": {}, "spec": users}, {"b": 700})
    rule = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["b"]}]}
    assert avoiding["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [t | rule for t in terms]
    assert patch_to_avoid(avoiding, {"b": 700}) is None
    assert patch_to_avoid(avoiding | {"spec": users}, {"b": 700}) == avoiding  # After a `kubectl apply`.
    assert patch_to_avoid(avoiding, {})["spec"] == users
    plain = patch_to_avoid({"metadata": {}, "spec": {}}, {"b": 700})
    assert patch_to_avoid(plain, {})["spec"] == {"affinity": {"nodeAffinity": {required: None}}}


def test_a_termination_message_keeps_its_reason_however_long_and_is_written_only_in_a_pod(tmp_path):
    path = tmp_path / "termination-log"
    write_termination(host_fault("No GPU"), path)
    assert not path.exists()
    path.touch()
    write_termination(host_fault("No\nGPU " + "é" * 9000), path)
    reason, message = read_termination(path.read_text())
    assert reason == "host_fault" and message.startswith("No GPU é") and path.stat().st_size <= 4096
    assert read_termination("") is read_termination("exec: no such file") is None


def test_the_manifest_starts_a_rank_for_each_gpu_of_its_limit_unless_an_overlay_adds_another_number():
    job = yaml.safe_load((ROOT / "deploy" / "kubernetes" / "base" / "replicas.yaml").read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    words = [*container["command"][1:], *container["args"]]
    options, settings = _parser().parse_known_args(words)
    assert options.nproc_per_host == container["resources"]["limits"]["nvidia.com/gpu"]
    options, same_settings = _parser().parse_known_args([*words, "--nproc-per-host=1"])
    assert (options.nproc_per_host, same_settings) == (1, settings)
