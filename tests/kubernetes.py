"""A real Kubernetes control plane on a test's own network, which has no way out."""

import contextlib
import copy
import json
import subprocess

import yaml

from tests.harness import ROOT, wait_until
from tests.programs import need, running

FOLDER = ROOT / "deploy" / "kubernetes"
SECRET = "a secret for this test only"
_SERVICES = "10.79.0.0/24"


def manifests(name):
    command = [need("kubectl"), "kustomize", FOLDER / name]
    return list(yaml.safe_load_all(subprocess.run(command, capture_output=True, text=True, check=True).stdout))


def find(objects, kind, ending=""):
    (found,) = [each for each in objects if each["kind"] == kind and each["metadata"]["name"].endswith(ending)]
    return found


def job_of_trainer(objects):
    """Gives the Job and the Service that Kubeflow Trainer and JobSet make of a TrainJob, as their sources say."""
    train_job, runtime = find(objects, "TrainJob"), find(objects, "TrainingRuntime")
    name, size = train_job["metadata"]["name"], train_job["spec"]["trainer"]["numNodes"]
    spec = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    spec |= {"completions": size, "parallelism": size}
    spec["template"]["spec"]["subdomain"] = name
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    values = {"NNODES": size, "NPROC_PER_NODE": "auto", "MASTER_ADDR": f"{name}-node-0-0.{name}", "MASTER_PORT": 29500}
    (container,) = [each for each in spec["template"]["spec"]["containers"] if each["name"] == "node"]
    container["env"] += [{"name": f"PET_{key}", "value": str(value)} for key, value in values.items()]
    container["env"] += [{"name": "PET_NODE_RANK", "valueFrom": index}]
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": f"{name}-node-0"}}
    return [
        *(each for each in objects if each not in (train_job, runtime)),
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{name}-node-0"}, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": service},
    ]


def jobs_of_jobset(objects):
    """Gives the Jobs and the Service that JobSet makes of the example in docs/kubernetes.md, with two Jobs."""
    page = (ROOT / "docs" / "kubernetes.md").read_text().partition("## JobSet")[2]
    example = yaml.safe_load(page.split("```")[1].removeprefix("yaml"))
    job, labels = find(objects, "Job"), {"jobset.sigs.k8s.io/jobset-name": "train"}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
    made = [{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "train"}, "spec": service}]
    for index in range(2):
        made.append(copy.deepcopy(job) | {"metadata": {"name": f"train-replica-{index}"}})
        template = made[-1]["spec"]["template"]
        template["metadata"]["labels"] |= labels | {"jobset.sigs.k8s.io/job-index": str(index)}
        template["spec"]["subdomain"] = "train"
        (container,) = template["spec"]["containers"]
        container["env"] = list({each["name"]: each for each in container["env"] + example["env"]}.values())
        container["args"] += example["args"]
    return [*(each for each in objects if each is not job), *made]


def condition(thing, kind):
    return next((each for each in thing["status"].get("conditions", ()) if each["type"] == kind), {})


class ControlPlane(contextlib.ExitStack):
    """etcd, the API server, the controller manager and the scheduler. `options` are the controller manager's."""

    def __init__(self, network, folder, *options):
        super().__init__()
        self.host, self.folder, self._options = network.add("control"), folder, options
        self.config, self.certificate = folder / "kubeconfig", folder / "apiserver.crt"

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self._start()
            undo.pop_all()
        return self

    def run(self, host, program, *words, **options):
        """Starts a daemon, with a log of its own."""
        log = self.folder / f"{host.name}-{program}.log"
        return self.enter_context(running([*host.prefix, need(program), *words], log, cwd=ROOT, **options))

    def attempt(self, *words, given=None):
        command = ["ip", "netns", "exec", self.host.namespace, need("kubectl"), f"--kubeconfig={self.config}"]
        command += [f"--cache-dir={self.folder}/cache", *map(str, words)]
        return subprocess.run(command, input=given, capture_output=True, text=True)

    def kubectl(self, *words, given=None):
        done = self.attempt(*words, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, *objects):
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-f-", given=yaml.safe_dump_all(objects))

    def get(self, *words):
        """Gives the object, or None if there is none."""
        return json.loads(self.kubectl("get", *words, "--ignore-not-found", "-o=json") or "null")

    def share_volume(self):
        """Offers each node's /mnt as the volume that the manifests claim."""
        spec = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Ti"}, "hostPath": {"path": "/mnt"}}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "runs"}, "spec": spec})

    def pod(self, index, unlike=None):
        """Waits until the StatefulSet's pod has a node, and is not the pod `unlike`."""

        def placed():
            pod = self.get("pod", f"titan-elastic-{index}")
            return pod and pod["spec"].get("nodeName") and pod["metadata"]["uid"] != old and pod

        old = unlike and unlike["metadata"]["uid"]
        return wait_until(placed, self.describe, 300, 0.2)

    def preempt(self, pod):
        """Evicts the pod, as a drain does."""
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.kubectl(
            "create", f"--raw=/api/v1/namespaces/default/pods/{name}/eviction", "-f-", given=json.dumps(eviction)
        )

    def outcome(self):
        """Waits until the StatefulSet is scaled to nothing. Gives the outcome and the message."""
        wait_until(lambda: self.get("statefulset/titan-elastic")["spec"]["replicas"] == 0, self.describe, 300, 0.5)
        notes = self.get("statefulset/titan-elastic")["metadata"]["annotations"]
        return notes["titan-elastic/outcome"], notes.get("titan-elastic/message")

    def events(self, reason):
        found = json.loads(self.kubectl("get", "events", f"--field-selector=reason={reason}", "-o=json"))
        return [event["message"] for event in found["items"]]

    def describe(self):
        return self.kubectl("get", "events")[-4000:] + self.kubectl("get", "pods", "-o=wide")

    def _start(self):
        key, address = self.folder / "key", self.host.address
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (self.folder / "tokens").write_text("token,admin,1,system:masters\n")
        cluster = {"server": f"https://{address}:6443", "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))
        self.run(self.host, "etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync")
        server = ["--etcd-servers=http://127.0.0.1:2379", f"--bind-address={address}", f"--advertise-address={address}"]
        server += [f"--cert-dir={self.folder}", f"--token-auth-file={self.folder}/tokens", "--authorization-mode=RBAC"]
        server += [f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"]
        server += ["--service-account-issuer=https://control", f"--service-cluster-ip-range={_SERVICES}"]
        self.run(self.host, "kube-apiserver", *server, "--kubelet-preferred-address-types=InternalIP")
        log = self.folder / "control-kube-apiserver.log"
        wait_until(
            lambda: self.attempt("get", "--raw=/readyz").stdout == "ok", lambda: log.read_text()[-3000:], 300, 0.5
        )
        client = [f"--kubeconfig={self.config}", "--leader-elect=false", "--secure-port=0"]
        manager = [f"--root-ca-file={self.certificate}", f"--flex-volume-plugin-dir={self.folder}/plugins"]
        self.run(self.host, "kube-controller-manager", *client, *manager, *self._options)
        self.run(self.host, "kube-scheduler", *client)
        self.kubectl(
            "label",
            "namespace",
            "default",
            *(f"pod-security.kubernetes.io/{how}=restricted" for how in ("warn", "enforce")),
        )
        self.kubectl("create", "secret", "generic", "titan-elastic", f"--from-literal=secret={SECRET}")
        wait_until(lambda: self.get("serviceaccount/default"), "the controller manager", 300, 0.5)
