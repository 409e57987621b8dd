"""The manifests on real nodes, where real pods train. Only the requests, the ranks and the config are made smaller."""

import pytest

from tests.harness import FOREVER, wait_until
from tests.kubelets import need_node_programs, start_nodes
from tests.kubernetes import ControlPlane, condition, find, job_of_trainer, jobs_of_jobset, manifests
from tests.launching import Run

pytestmark = [pytest.mark.system, pytest.mark.soak]


class Cluster(Run):
    def __init__(self, plane, network, folder):
        super().__init__(folder / "runs" / "train")
        self.plane, self._network = plane, network
        self.folder.parent.mkdir()
        self.folder.parent.chmod(0o777)
        plane.share_volume()

    @property
    def output(self):
        logs = self.plane.attempt("logs", "--selector=app.kubernetes.io/name=titan-elastic", "--prefix", "--tail=8")
        return self.plane.describe() + logs.stdout

    def boot(self, *names, mounted=True):
        (bare := self.plane.folder / "bare").mkdir(mode=0o755)
        runs = dict.fromkeys(names, self.folder.parent if mounted else bare)
        self.nodes = start_nodes(self.plane, self._network, runs)

    def apply(self, objects, steps=FOREVER, flags=(), gpus=8):
        config = find(objects, "ConfigMap")["data"]
        config["train.toml"] = config["train.toml"].replace("steps = 1000", f"steps = {steps}")
        for each in objects:
            if each["kind"] in ("Job", "StatefulSet"):
                container = each["spec"]["template"]["spec"]["containers"][0]
                container["args"] += ["--nproc-per-host=1", "--training.seq_len=16", *flags]
                container["resources"] = {
                    "requests": {"cpu": "250m", "memory": "1Gi"},
                    "limits": {"nvidia.com/gpu": gpus},
                }
        self.plane.apply(*objects)

    def train_together(self):
        """Waits for a step of both replicas that is yet to come."""
        seen = len(self.events("step.committed", members=[0, 1]))
        self.wait_for("step.committed", seen + 8, members=[0, 1])

    def lose_node_of(self, pod):
        """A pod that its kubelet has not yet found ready would be given its whole grace period, as documented."""
        self.plane.kubectl("wait", "--for=condition=Ready", "--timeout=60s", f"pod/{pod['metadata']['name']}")
        self.nodes[pod["spec"]["nodeName"]].die()

    def places(self):
        """Gives the pod that last started each rank, by replica and rank."""
        return {(event["replica"], event["rank"]): event["host"] for event in self.events("replica.started")}

    def wait_until_no_replica_is_left(self):
        listed = ["get", "pods", "--selector=app.kubernetes.io/component=replica", "-o=name"]
        wait_until(lambda: not self.plane.kubectl(*listed), lambda: self.output, 300, 0.5)


@pytest.fixture
def cluster(network, tmp_path):
    need_node_programs()
    with ControlPlane(network, tmp_path) as plane:
        yield Cluster(plane, network, tmp_path)


def test_a_preempted_replica_rejoins_and_a_stopped_run_resumes_and_finishes(cluster):
    plane = cluster.plane
    cluster.boot("node-a", "node-b")
    cluster.apply(manifests("statefulset"))
    cluster.train_together()
    plane.preempt(pod := plane.pod(1))
    plane.pod(1, unlike=pod)
    cluster.train_together()
    assert plane.pod(0)["status"]["containerStatuses"][0]["restartCount"] == 0
    plane.kubectl("scale", "statefulset/titan-elastic", "--replicas=0")
    cluster.wait_until_no_replica_is_left()
    cluster.apply(manifests("statefulset"), steps=(last := cluster.commits()[-1]["step"] + 2))
    assert plane.outcome() == ("finished", None)
    cluster.wait_until_no_replica_is_left()
    assert [event["step"] for event in cluster.commits()] == list(range(1, last + 1))
    cluster.assert_valid()


def test_a_replica_comes_back_after_its_node_died_with_the_lighthouse_and_the_controller(cluster):
    plane = cluster.plane
    cluster.boot("node-a", "node-b", "node-c")
    plane.kubectl("cordon", "node-b", "node-c")
    cluster.apply(manifests("statefulset"))
    wait_until(lambda: len(plane.events("Scheduled")) == 3, plane.describe, every=0.5)
    plane.kubectl("uncordon", "node-b", "node-c")
    cluster.train_together()
    ((index, lost),) = [(i, pod) for i in (0, 1) if (pod := plane.pod(i))["spec"]["nodeName"] == "node-a"]
    cluster.lose_node_of(lost)
    assert plane.pod(index, unlike=lost)["spec"]["nodeName"] != "node-a"
    cluster.train_together()
    assert plane.events("PodDeleted") == [f"Deleted titan-elastic-{index}: its node node-a does not answer"]
    assert plane.pod(1 - index)["status"]["containerStatuses"][0]["restartCount"] == 0
    cluster.assert_valid()


def test_a_replica_of_two_pods_comes_back_after_a_preemption_and_after_its_first_pods_node_died(cluster):
    plane = cluster.plane
    cluster.boot("node-a", "node-b")
    plane.kubectl("cordon", "node-b")
    cluster.apply(manifests("statefulset-several-pods"), gpus=2)
    cluster.train_together()
    assert cluster.places() == {(index // 2, index % 2): f"titan-elastic-{index}" for index in range(4)}
    plane.kubectl("uncordon", "node-b")
    plane.kubectl("cordon", "node-a")
    plane.preempt(pod := plane.pod(2))
    pod = plane.pod(2, unlike=pod)
    assert pod["spec"]["nodeName"] == "node-b"
    plane.kubectl("uncordon", "node-a")
    cluster.train_together()
    cluster.lose_node_of(pod)
    assert plane.pod(2, unlike=pod)["spec"]["nodeName"] == "node-a"
    cluster.train_together()
    assert [plane.pod(index)["status"]["containerStatuses"][0]["restartCount"] for index in (0, 1)] == [0, 0]
    assert not plane.events("NodeAvoided")
    cluster.assert_valid()


def test_replicas_of_two_pods_train_as_kubeflow_trainer_places_them_and_finish_as_jobset_does(cluster):
    plane = cluster.plane
    cluster.boot("node-a")
    find(objects := manifests("kubeflow"), "TrainJob")["spec"]["trainer"]["numNodes"] = 4
    cluster.apply(job_of_trainer(objects), flags=["--hosts-per-replica=2"], gpus=2)
    cluster.train_together()
    assert cluster.places() == {(index // 2, index % 2): f"titan-elastic-node-0-{index}" for index in range(4)}
    plane.kubectl("delete", "job/titan-elastic-node-0")
    cluster.wait_until_no_replica_is_left()
    cluster.apply(jobs_of_jobset(manifests("base")), steps=(last := cluster.commits()[-1]["step"] + 2), gpus=2)
    wait_until(
        lambda: all(condition(job, "Complete") for job in plane.get("jobs")["items"]), lambda: cluster.output, 300, 0.5
    )
    assert cluster.places() == {(n, rank): f"train-replica-{n}-{rank}" for n in (0, 1) for rank in (0, 1)}
    assert [event["step"] for event in cluster.commits()] == list(range(1, last + 1))
    cluster.assert_valid()


def test_a_bad_config_ends_the_run_with_its_message(cluster):
    cluster.boot("node-a", "node-b")
    cluster.apply(manifests("statefulset"), flags=["--training.stepz=1"])
    outcome, message = cluster.plane.outcome()
    assert outcome == "fatal" and "training.stepz" in message
    cluster.wait_until_no_replica_is_left()


def test_the_pods_leave_each_node_that_lacks_the_mount(cluster):
    plane, names = cluster.plane, ("node-a", "node-b", "node-c")
    cluster.boot(*names, mounted=False)
    cluster.apply(manifests("statefulset"))
    wait_until(lambda: len(plane.events("NodeAvoided")) == 3, lambda: cluster.output, 300, 0.5)
    told = sorted(plane.events("NodeAvoided"))
    assert all(name in each and "(host_fault)" in each for name, each in zip(names, told, strict=True))
    pending = ["get", "pods", "--selector=app.kubernetes.io/component=replica", "--field-selector=spec.nodeName="]
    wait_until(lambda: len(plane.kubectl(*pending, "-o=name").split()) == 2, lambda: cluster.output, 300, 0.5)
