"""The manifests and our controller under a real control plane. No pod runs: the tests report in the kubelets' place."""

import json
import shlex
import sys
import time

import pytest
import yaml

from tests.harness import ROOT, wait_until
from tests.hosts import Network
from tests.kubernetes import ControlPlane, find, job_of_trainer, manifests
from tests.programs import running
from titan_elastic.launch.kubernetes.objects import timestamp

pytestmark = pytest.mark.system
NODES = ("node-a", "node-b", "node-c")
OPTIONS = (
    "--controllers=statefulset,serviceaccount,nodelifecycle,taint-eviction-controller,persistentvolume-binder",
    "--node-monitor-grace-period=1h",  # These nodes send no heartbeats.
    "--kube-api-qps=200",
)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Network(folder) as network, ControlPlane(network, folder, *OPTIONS) as plane:
        room = {"cpu": "64", "memory": "512Gi", "nvidia.com/gpu": "8", "pods": "10"}
        status = {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
        nodes = [{"metadata": {"name": name}, "status": status} for name in NODES]
        plane.apply(*({"apiVersion": "v1", "kind": "Node"} | node for node in nodes))
        plane.share_volume()
        objects = manifests("statefulset")
        plane.apply(*objects)
        (folder / "token").write_text(plane.kubectl("create", "token", "titan-elastic-controller"))
        (folder / "namespace").write_text("default")
        (folder / "ca.crt").write_bytes(plane.certificate.read_bytes())
        _, *words = find(objects, "Deployment", "controller")["spec"]["template"]["spec"]["containers"][0]["command"]
        account = "/var/run/secrets/kubernetes.io/serviceaccount"
        script = f"mount -t tmpfs tmpfs /run && mkdir -p {account} && mount --bind {folder} {account} && "
        script += f"export KUBERNETES_SERVICE_HOST={plane.host.address} KUBERNETES_SERVICE_PORT=6443 && "
        script += f"exec {shlex.join([sys.executable, *words])}"
        with running([*plane.host.prefix, "sh", "-c", script], folder / "controller.log", cwd=ROOT) as controller:
            yield plane
            assert controller.poll() is None, (folder / "controller.log").read_text()


def start_afresh(cluster, variant):
    """Replaces the StatefulSet by one of two pods, and gives them once they have nodes."""
    cluster.kubectl("delete", "statefulset/titan-elastic")
    cluster.kubectl("delete", "pods", "--all", "--force")
    (workload := find(manifests(variant), "StatefulSet"))["spec"]["replicas"] = 2
    cluster.apply(workload)
    return cluster.pod(0), cluster.pod(1)


@pytest.fixture
def plane(cluster):
    """The cluster, with a new StatefulSet whose pods have nodes."""
    start_afresh(cluster, "statefulset")
    return cluster


def report(plane, pod, ready=False, code=None, message="", seconds_ago=0):
    """Says that the pod's container is running, or that it exited with `code` and is held back."""
    now = timestamp(time.time() - seconds_ago)
    container = {"name": "trainer", "ready": ready, "restartCount": 0, "state": {"running": {"startedAt": now}}}
    if code is not None:
        ending = {"exitCode": code, "message": message, "startedAt": now, "finishedAt": now}
        container |= {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": ending}}
    conditions = [
        {"type": kind, "status": str(ready), "lastTransitionTime": now} for kind in ("Ready", "ContainersReady")
    ]
    patch = {"status": {"phase": "Running", "conditions": conditions, "containerStatuses": [container]}}
    plane.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", json.dumps(patch))


def fall_silent(plane, pod):
    """Changes Ready alone, as the node controller does for the pods of a dead node."""
    conditions = [{"type": "Ready", "status": "False", "lastTransitionTime": timestamp(time.time())}]
    patch = json.dumps({"status": {"conditions": conditions}})
    plane.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--patch", patch)


def being_deleted(plane, pod):
    return plane.get("pod", pod["metadata"]["name"])["metadata"].get("deletionGracePeriodSeconds")


def confirm_deletion(plane, pod):
    plane.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--wait=false")


def test_the_api_server_accepts_every_variant_under_the_restricted_pod_security_standard(cluster):
    variants = [manifests(name) for name in ("base", "several-pods", "statefulset-several-pods", "statefulset-spares")]
    for objects in [*variants, job_of_trainer(manifests("kubeflow"))]:
        options = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        cluster.kubectl("apply", *options, "-f-", given=yaml.safe_dump_all(objects))
        (workload,) = [each for each in objects if each["kind"] in ("Job", "StatefulSet")]
        (config,) = [
            each["configMap"] for each in workload["spec"]["template"]["spec"]["volumes"] if "configMap" in each
        ]
        assert config["name"] == find(objects, "ConfigMap")["metadata"]["name"]


@pytest.mark.parametrize("preemptions", [8, pytest.param(50, marks=pytest.mark.soak)])
def test_a_pod_comes_back_after_every_preemption(plane, preemptions):
    """A Job's seventh replacement would come too late for this test's patience."""
    bystander, pod = plane.pod(0), plane.pod(1)
    for _ in range(preemptions):
        plane.preempt(pod)
        confirm_deletion(plane, pod)
        pod = plane.pod(1, unlike=pod)
    assert pod["status"]["qosClass"] == "Burstable"
    assert plane.pod(0)["metadata"]["uid"] == bystander["metadata"]["uid"]


def test_an_evicted_pod_is_abandoned_if_its_node_is_silent_and_left_to_save_if_it_was_only_unready(plane):
    saving, silent = plane.pod(0), plane.pod(1)
    nodes = [pod["spec"]["nodeName"] for pod in (saving, silent)]
    report(plane, saving)  # As while it waits for the lighthouse.
    report(plane, silent, ready=True)
    fall_silent(plane, silent)
    plane.kubectl("taint", "nodes", nodes[0], "gone:NoExecute")
    wait_until(lambda: being_deleted(plane, saving), plane.describe, every=0.2)
    plane.kubectl("taint", "nodes", nodes[1], "gone:NoExecute")
    assert plane.pod(1, unlike=silent)["spec"]["nodeName"] not in nodes
    assert being_deleted(plane, saving) == 330
    plane.kubectl("taint", "nodes", *nodes, "gone-")


def test_a_dead_node_takes_the_rest_of_its_replica_along(cluster):
    survivor, lost = start_afresh(cluster, "statefulset-several-pods")
    for pod in (survivor, lost):
        report(cluster, pod, ready=True, seconds_ago=60)
    fall_silent(cluster, lost)
    cluster.kubectl("taint", "nodes", lost["spec"]["nodeName"], "gone:NoExecute")
    cluster.pod(1, unlike=lost)
    cluster.kubectl("taint", "nodes", lost["spec"]["nodeName"], "gone-")
    assert being_deleted(cluster, survivor) == 2


def test_a_pod_leaves_a_faulty_host_and_the_others_stay(plane):
    healthy, faulty = plane.pod(0), plane.pod(1)
    node = faulty["spec"]["nodeName"]
    plane.kubectl("cordon", spare := (set(NODES) - {node, healthy["spec"]["nodeName"]}).pop())
    report(plane, faulty, code=1, message="failed\nhost_fault\nGPU 3 is missing")
    wait_until(lambda: being_deleted(plane, faulty), plane.describe, every=0.2)
    confirm_deletion(plane, faulty)
    wait_until(lambda: "node affinity" in "".join(plane.events("FailedScheduling")), plane.describe, every=0.2)
    plane.kubectl("uncordon", spare)
    assert plane.pod(1, unlike=faulty)["spec"]["nodeName"] == spare
    assert not being_deleted(plane, healthy)
    (told,) = [message for message in plane.events("NodeAvoided") if "GPU 3 is missing" in message]
    assert node in told


def test_a_run_that_finishes_without_its_evicted_replica_has_finished_and_names_it(plane):
    healthy, evicted = plane.pod(0), plane.pod(1)
    report(plane, evicted, code=1, message="failed\nevicted\nIt erred")
    wait_until(lambda: being_deleted(plane, evicted), plane.describe, every=0.2)
    confirm_deletion(plane, evicted)
    assert plane.pod(1, unlike=evicted)["spec"]["nodeName"] != (node := evicted["spec"]["nodeName"])
    report(plane, healthy, code=0)
    assert plane.outcome() == ("finished", None)
    notes = plane.get("statefulset/titan-elastic")["metadata"]["annotations"]
    assert notes["titan-elastic/evicted"] == f"titan-elastic-1 on {node} exited with 1 (evicted): It erred"


def test_the_pods_that_a_resize_sends_away_go_or_return_as_spares_and_their_nodes_are_not_blamed(cluster):
    member, returning = start_afresh(cluster, "statefulset-spares")
    cluster.kubectl("scale", "statefulset/titan-elastic", "--replicas=3")
    leaving = cluster.pod(2)
    report(cluster, member, ready=True)
    report(cluster, returning, code=0, message="stopped\ndrain\n`ctl resize 1` has left no place for it")
    wait_until(lambda: all(being_deleted(cluster, pod) for pod in (leaving, returning)), cluster.describe, every=0.2)
    confirm_deletion(cluster, returning)
    cluster.pod(1, unlike=returning)
    workload = cluster.get("statefulset/titan-elastic")["spec"]
    assert workload["replicas"] == 2 and "affinity" not in workload["template"]["spec"]
    assert not being_deleted(cluster, member)


@pytest.mark.soak
def test_a_fault_on_every_host_ends_the_run_and_the_next_start_may_use_them_all(plane):
    plane.kubectl("annotate", "statefulset/titan-elastic", "titan-elastic/moves-in-a-row=4")
    for index in (0, 1):
        report(plane, plane.pod(index), code=1, message="failed\nhost_fault\n/dta does not exist")
        if index == 0:
            wait_until(lambda: being_deleted(plane, plane.pod(0)), plane.describe, every=0.2)
    outcome, message = plane.outcome()
    assert outcome == "failed" and "6 times" in message and "/dta" in message
    assert "metadata.name" not in json.dumps(plane.get("statefulset/titan-elastic")["spec"]["template"])


def test_a_fatal_exit_and_a_finished_run_free_the_gpus_until_the_next_apply(plane):
    pods = [plane.pod(0), plane.pod(1)]
    report(plane, pods[1], code=78, message="fatal\nbad_input\nUnknown setting training.stepz")
    outcome, message = plane.outcome()
    assert outcome == "fatal" and "training.stepz" in message
    wait_until(lambda: all(being_deleted(plane, pod) for pod in pods), plane.describe, every=0.2)
    plane.apply(find(manifests("statefulset"), "StatefulSet"))
    for index, pod in enumerate(pods):
        confirm_deletion(plane, pod)
        report(plane, plane.pod(index, unlike=pod), code=0)
    assert plane.outcome() == ("finished", None)
