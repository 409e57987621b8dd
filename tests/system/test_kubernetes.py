"""The Job's containers, whose commands run on hosts in the pods' place."""

import contextlib
import os
import re
import shlex
import sys

import pytest

from tests.harness import DEMO, FOREVER, ROOT, wait_until
from tests.kubernetes import SECRET, find, manifests
from tests.launching import BIN, Run
from tests.programs import running

pytestmark = pytest.mark.system


class Pods(contextlib.ExitStack):
    def __init__(self, network, folder, name):
        super().__init__()
        self.found, self.run, self._folder = manifests(name), Run(folder / "runs" / "train"), folder
        self.job = find(self.found, "Job")["spec"]
        self.container = self.job["template"]["spec"]["containers"][0]
        self.container["args"].append("--nproc-per-host=1")  # As an overlay would.
        self.hosts = [
            network.add(f"titan-elastic-{index}", aliases=[f"titan-elastic-{index}.titan-elastic"])
            for index in range(self.job["completions"])
        ]
        for volume in ("config", "runs"):
            (folder / volume).mkdir()
        self.configure()
        lighthouse = find(self.found, "Deployment")["spec"]["template"]["spec"]["containers"][0]
        self._start(network.add("titan-elastic-lighthouse"), lighthouse, {})

    def configure(self, steps=FOREVER):
        text = find(self.found, "ConfigMap")["data"]["train.toml"].replace("steps = 1000", f"steps = {steps}")
        (self._folder / "config" / "train.toml").write_text(text.replace("seq_len = 128", "seq_len = 16"))

    def start(self, index):
        return self._start(self.hosts[index], self.container, {"JOB_COMPLETION_INDEX": str(index)})

    def start_as_kubeflow_does(self, index):
        """Nothing but torchrun's variables says which host it is, and of how many."""
        environ = {"PET_NNODES": str(len(self.hosts)), "PET_NODE_RANK": str(index), "PET_NPROC_PER_NODE": "auto"}
        environ |= {"PET_MASTER_ADDR": "titan-elastic-0.titan-elastic", "PET_MASTER_PORT": "29500"}
        others = [each for each in self.container["env"] if each["name"] != "TITAN_ELASTIC_GROUP_SIZE"]
        return self._start(self.hosts[index], self.container | {"env": others}, environ)

    def action(self, code):
        rules = self.job["podFailurePolicy"]["rules"]
        return next(
            (rule["action"] for rule in rules if code in rule.get("onExitCodes", {}).get("values", ())), "Count"
        )

    def ctl(self, *words):
        return self.hosts[0].run(
            "env", f"TITAN_ELASTIC_SECRET={SECRET}", BIN / "titan-elastic", "ctl", self.run.folder, *words
        )

    def probe(self, index, kind):
        port = self.container["ports"][0]["containerPort"]
        url = f"http://{self.hosts[index].address}:{port}{self.container[kind]['httpGet']['path']}"
        program = f"import urllib.request as r; print(r.build_opener(r.ProxyHandler({{}})).open({url!r}).status)"
        return self.hosts[index].run(sys.executable, "-c", program).strip() == "200"

    def _start(self, host, container, environ):
        environ |= {each["name"]: each.get("value", SECRET) for each in container.get("env", ())}
        environ |= {"PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environ["PYTHONPATH"] = str(ROOT)
        command = shlex.join([*container["command"], *container.get("args", ())])
        script = f"mount --bind {shlex.quote(str(self._folder))} /mnt && exec {command}"
        self.callback(host.end_everything)
        return self.enter_context(running([*host.prefix, "sh", "-c", script], self.run.log, env=environ, cwd=ROOT))


@pytest.mark.soak
def test_the_containers_command_maps_every_exit_to_the_right_action(network, tmp_path):
    with Pods(network, tmp_path, "base") as pods:
        run, (first, second) = pods.run, [pods.start(0), pods.start(1)]
        run.wait_for("step.committed", members=[0, 1])
        wait_until(lambda: pods.probe(0, "livenessProbe") and pods.probe(1, "readinessProbe"), "the probes")
        duplicate = pods._start(network.add("impostor"), pods.container, {"JOB_COMPLETION_INDEX": "1"})
        assert (code := duplicate.wait(200), pods.action(code)) == (1, "Count")
        for pod in (first, second):
            pod.terminate()
        assert [(code := pod.wait(200), pods.action(code)) for pod in (first, second)] == [(75, "Ignore")] * 2
        pods.configure(steps=(last := run.events("checkpoint.saved")[-1]["step"] + 2))
        assert [pod.wait(200) for pod in [pods.start_as_kubeflow_does(index) for index in (0, 1)]] == [0, 0]
        assert run.commits()[-1]["members"] == [0, 1]
        assert [event["step"] for event in run.commits()] == list(range(1, last + 1))
        pods.configure(steps=0)
        assert (code := pods.start(0).wait(200), pods.action(code)) == (78, "FailJob")
        run.assert_valid()


@pytest.mark.soak
def test_a_pod_beyond_the_live_size_stands_by_and_takes_over(network, tmp_path):
    with Pods(network, tmp_path, "base") as pods:
        pods.container["args"].append("--spares=1")
        run, (_, second) = pods.run, [pods.start_as_kubeflow_does(index) for index in (0, 1)]
        run.wait_for("step.committed", members=[0], spares=[1])
        assert pods.probe(1, "livenessProbe")
        wait_until(lambda: pods.probe(1, "readinessProbe"), "the spare to be ready")
        assert "room for 2" in pods.ctl("resize", "2")
        run.wait_for("step.committed", members=[0, 1])
        second.terminate()
        assert second.wait(200) == 75

        second = pods.start_as_kubeflow_does(1)  # Its id is within the size now.
        run.wait_for("step.committed", count=len(run.events("step.committed", replica=1)) + 1, replica=1)
        assert "room for 1" in pods.ctl("resize", "1")
        assert second.wait(200) == 0
        readied = len(run.events("spare.ready", replica=1))
        pods.start_as_kubeflow_does(1)
        run.wait_for("spare.ready", count=readied + 1, replica=1)
        assert len(run.events("replica.started", replica=0)) == 1


@pytest.mark.soak
def test_replicas_of_several_pods_find_their_places(network, tmp_path):
    with Pods(network, tmp_path, "several-pods") as pods:
        pods.configure(steps=4)
        assert [pod.wait(400) for pod in [pods.start(index) for index in range(4)]] == [0] * 4, pods.run.output[-4000:]
        places = sorted((e["replica"], e["rank"], e["host"]) for e in pods.run.events("replica.started"))
        assert places == [(index // 2, index % 2, f"titan-elastic-{index}") for index in range(4)]
        pods.run.assert_valid()


def test_the_dockerfile_copies_what_exists_and_its_user_is_the_manifests():
    text = (ROOT / "deploy" / "Dockerfile").read_text()
    sources = [source for line in re.findall(r"^COPY (.+) \S+$", text, re.MULTILINE) for source in line.split()]
    assert str(DEMO.relative_to(ROOT)) in sources and all((ROOT / source).exists() for source in sources)
    pod = find(manifests("base"), "Job")["spec"]["template"]["spec"]
    assert f"USER {pod['securityContext']['runAsUser']}\n" in text
    grace = next(int(word.split("=")[1]) for word in pod["containers"][0]["args"] if "shutdown_timeout" in word)
    assert pod["terminationGracePeriodSeconds"] > grace
