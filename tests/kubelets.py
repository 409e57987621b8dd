"""Nodes that run real pods, with a kubelet, containerd and kube-proxy each.

A node has its own network, mounts, process ids and cgroups, so it changes nothing on this machine. No image is pulled:
the one image is nearly empty, and containerd mounts this machine's /usr, Python and checkout into it, read-only.
"""

import contextlib
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest

from tests.harness import ROOT, wait_until
from tests.kubernetes import condition
from tests.launching import BIN
from tests.programs import need, running

_IMAGE, _PAUSE = "docker.io/library/titan-elastic:0.1.0", "localhost/pause:test"
_CGROUPS = Path("/sys/fs/cgroup")
_KERNEL_DEFAULTS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
"""What a kubelet would set for the whole machine. A node sees plain files with these values in their place."""


def need_node_programs():
    """Skips the test if a program is missing, and says how to get them all."""
    try:
        for name in ("kubelet", "kube-proxy", "nft", "containerd", "ctr", "runc", "busybox", "coredns"):
            need(name, root=True)
        _network_plugins()
    except pytest.skip.Exception as missing:
        pytest.skip(
            f"{missing}. Real pods need root, what .ci/run installs, Debian's containerd, runc, "
            "containernetworking-plugins and busybox-static, and conda-forge's coredns: see docs/kubernetes.md"
        )


def _network_plugins():
    return Path("/usr/lib/cni") if Path("/usr/lib/cni/ptp").exists() else Path(need("ptp")).parent


def _tar(files, links=()):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.size = (tarfile.DIRTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
            entry.mode = 0o1777 if content is None else 0o755
            archive.addfile(entry, io.BytesIO(content or b""))
        for name in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(entry)
    return buffer.getvalue()


def _image():
    """Gives an archive in the format of `docker save`. As the pause image, it reaps orphans and waits."""
    files = {"busybox": Path(need("busybox")).read_bytes(), "tmp": None, "home/trainer": None}
    files["etc/passwd"] = b"root:x:0:0::/root:/bin/sh\ntrainer:x:10001:10001::/home/trainer:/bin/sh\n"
    layer = _tar(files, links=("bin", "lib", "lib64", "sbin"))
    process = {
        "User": "10001",
        "WorkingDir": "/home/trainer",
        "Env": [f"PATH={BIN}:/usr/bin", f"PYTHONPATH={ROOT}", "OMP_NUM_THREADS=1"],
        "Entrypoint": ["/busybox", "sh", "-c", "trap exit TERM; /busybox sleep 1000000 & wait"],
    }
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": "amd64", "os": "linux", "config": process, "rootfs": layers}
    index = [{"Config": "config.json", "RepoTags": [_IMAGE, _PAUSE], "Layers": ["layer.tar"]}]
    texts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(index).encode()}
    return _tar({"layer.tar": layer, **texts})


def _own_cgroups():
    """Gives this process's folder in each hierarchy of cgroup v1, by the hierarchy's controllers."""
    entries = [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    found = {names: _CGROUPS / names.removeprefix("name=") / path[1:] for names, path in entries if names}
    if "memory" not in found:
        pytest.skip("these nodes need cgroup v1")
    return found


def _remove_cgroup(top):
    with contextlib.suppress(OSError):  # It is busy until its last process is gone.
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)
    return not top.exists()


class Node(contextlib.ExitStack):
    def __init__(self, plane, network, name):
        super().__init__()
        self.name, self.host, self._plane = name, network.add(name), plane
        self.subnet = f"10.78.{self.host.address.split('.')[-1]}.0/24"
        self.folder = plane.folder / name
        for each in ("cni", "run", "lib", "log"):
            (self.folder / each).mkdir(parents=True)

    def boot(self, runs):
        """Starts the daemons. The folder `runs` is the node's /mnt."""
        self._configure()
        cgroups = {names: own / f"node-{uuid.uuid4().hex[:8]}" for names, own in _own_cgroups().items()}
        for names, cgroup in cgroups.items():
            cgroup.mkdir()
            self.callback(wait_until, lambda cgroup=cgroup: _remove_cgroup(cgroup), f"{cgroup} to empty")
            if names == "cpuset":
                for limit in ("cpuset.cpus", "cpuset.mems"):
                    (cgroup / limit).write_text((cgroup.parent / limit).read_text())
            if "cpu" in names.split(","):  # A cgroup's weight replaces its processes' niceness.
                (cgroup / "cpu.shares").write_text(str(round(1024 / 1.25 ** os.nice(0))))
        (self.folder / "init").write_text("\n".join(self._init(cgroups, runs)))
        enter = "".join(f"echo $$ > {cgroup}/cgroup.procs; " for cgroup in cgroups.values())
        enter += f"exec unshare --cgroup --ipc --pid --mount-proc --kill-child bash -e {self.folder}/init"
        self._machine = self.enter_context(
            running([*self.host.prefix, "sh", "-ec", enter], self.folder / "init.log", cwd=ROOT)
        )

    def wait_until_ready(self):
        def ready():
            assert self._machine.poll() is None, (self.folder / "init.log").read_text()[-3000:]
            return (node := self._plane.get("node", self.name)) and condition(node, "Ready").get("status") == "True"

        wait_until(ready, lambda: (self.folder / "kubelet.log").read_text()[-3000:], 300, 1)

    def die(self):
        """Ends every process at once, and goes silent, as in a power cut."""
        self.host.run("ip", "link", "set", "eth0", "down")
        self._machine.kill()

    def _init(self, cgroups, runs):
        """Yields the lines of the script that is the node's first process."""
        folder, config = self.folder, self._plane.config
        yield f"mount --bind {runs} /mnt"
        for own, usual in (("run", "/run"), ("lib", "/var/lib"), ("log", "/var/log")):
            yield f"mount --bind {folder}/{own} {usual}"
        yield "mount -t sysfs -o ro sysfs /sys"
        yield f"mount -t tmpfs tmpfs {_CGROUPS}"
        for names in cgroups:
            at, options = _CGROUPS / names.removeprefix("name="), f"none,{names}" if "=" in names else names
            yield f"mkdir {at}; mount -t cgroup -o {options} cgroup {at}"
        yield "for each in /proc/sys/{vm,kernel,fs}; do mount --bind -o ro $each $each; done"
        for name, value in _KERNEL_DEFAULTS.items():
            yield f"echo {value} > /run/{Path(name).name}; mount --bind /run/{Path(name).name} /proc/sys/{name}"
        yield "mount --make-rshared /"  # Among this node's mounts only: they were all made private first.
        yield "echo 1 > /proc/sys/net/ipv4/ip_forward"
        yield f"export PATH={Path(need('runc')).parent}:{Path(need('containerd')).parent}:$PATH:/usr/sbin"
        yield f"containerd --config {folder}/containerd.toml 2> {folder}/containerd.log &"
        yield f"{need('ctr')} --connect-timeout 200s --namespace k8s.io images import {folder}/image.tar"
        yield (
            f"{need('kube-proxy')} --kubeconfig {config} --proxy-mode nftables --conntrack-max-per-core 0"
            " --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 1"
            f" 2> {folder}/kube-proxy.log &"
        )
        yield (
            f"{need('kubelet')} --kubeconfig {config} --config {folder}/kubelet.json --node-ip {self.host.address}"
            f" 2> {folder}/kubelet.log"
        )
        yield "exit"

    def _configure(self):
        folder = self.folder
        (folder / "image.tar").write_bytes(_image())
        spec = json.loads(subprocess.run([need("ctr"), "oci", "spec"], capture_output=True, check=True).stdout)
        spec["process"]["rlimits"] = []
        spec["mounts"] = [each for each in spec["mounts"] if each["destination"] != "/run"] + [
            {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
            for path in sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT)})
        ]
        (folder / "spec.json").write_text(json.dumps(spec))
        addresses = {"type": "host-local", "subnet": self.subnet, "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "0.4.0", "name": "pods", "type": "ptp", "ipam": addresses}
        (folder / "cni" / "pods.conf").write_text(json.dumps(network))
        (folder / "containerd.toml").write_text(f"""
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{_PAUSE}"
            restrict_oom_score_adj = true  # A pod is never safer from the OOM killer than the test itself.
            cni = {{bin_dir = "{_network_plugins()}", conf_dir = "{folder}/cni"}}
            [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
            runtime_type = "io.containerd.runc.v2"
            base_runtime_spec = "{folder}/spec.json"
        """)
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [self._plane.host.address],
            "clusterDomain": "cluster.local",
            "evictionHard": {"memory.available": "100Mi"},
            "failCgroupV1": False,
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": 1,
            "protectKernelDefaults": True,
            "volumePluginDir": "/var/lib/plugins",
        }
        (folder / "kubelet.json").write_text(json.dumps(kubelet))


def start_nodes(plane, network, runs):
    """Boots a node for each name in `runs`, with that folder as the shared volume, and eight GPUs in name only."""
    nodes = {name: plane.enter_context(Node(plane, network, name)) for name in runs}
    (plane.folder / "Corefile").write_text(
        f".:53 {{\nkubernetes cluster.local {{\nkubeconfig {plane.config} test\n}}\n}}\n"
    )
    plane.run(plane.host, "coredns", "-conf", plane.folder / "Corefile")
    for node in nodes.values():
        node.host.run("ip", "route", "add", "default", "via", plane.host.address)
        for other in {plane.host, *(each.host for each in nodes.values())} - {node.host}:
            other.run("ip", "route", "add", node.subnet, "via", node.host.address)
        node.boot(runs[node.name])
    gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "8"}}})
    for node in nodes.values():
        node.wait_until_ready()
        plane.kubectl("patch", "node", node.name, "--subresource=status", "--patch", gpus)
    return nodes
