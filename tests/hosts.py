"""Hosts on a bridge, each with a network namespace, a hostname and an /etc/hosts of its own. There is no way out."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import uuid

_NETWORK, _MOUNTS, _HOSTNAME = 0x40000000, 0x20000, 0x04000000


def need(*arguments, **named):
    from tests import programs  # It imports pytest, which a host has no use for.

    return programs.need(*arguments, **named)


def _run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def enter(namespace, hostname, folder):
    """This process moves to that host."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{namespace}") as handle:
        assert libc.setns(handle.fileno(), _NETWORK) == libc.unshare(_MOUNTS | _HOSTNAME) == 0, ctypes.get_errno()
    socket.sethostname(hostname)
    _run("mount", "--make-rprivate", "/")
    for name in ("hosts", "resolv.conf"):
        _run("mount", "--bind", f"{folder}/{name}", f"/etc/{name}")


class Host:
    def __init__(self, network, number, name, resolves):
        self.name, self.address, self.namespace = name, f"10.77.0.{number}", f"{network.name}-{number}"
        self.folder = network.folder / f"host-{number}"
        self.folder.mkdir()
        self.own_names = f"127.0.0.1 localhost\n127.0.1.1 {name * resolves}\n"
        (self.folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self.hook = (enter, self.namespace, name, self.folder)
        self.prefix = [sys.executable, "-m", "tests.hosts", self.namespace, name, self.folder]

    def block(self, *rules):
        """Replaces the host's firewall. Packets that match a rule vanish."""
        script = "flush ruleset\ntable inet test {\nchain input {\ntype filter hook input priority 0\niif lo accept\n"
        script += "".join(f"{rule} drop\n" for rule in rules) + "}\n}\n"
        _run("ip", "netns", "exec", self.namespace, need("nft"), "-f", "-", input=script, text=True)

    def end_everything(self):
        """Whatever is in the namespace descends from what the test started there."""
        for pid in subprocess.run(
            ["ip", "netns", "pids", self.namespace], capture_output=True, text=True
        ).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)

    def run(self, *command):
        return subprocess.run(
            ["ip", "netns", "exec", self.namespace, *map(str, command)], capture_output=True, text=True
        ).stdout


class Network(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        need("ip", root=True)
        self.name, self.folder, self.hosts = f"elastic-{uuid.uuid4().hex[:8]}", folder, []
        self._namespace(self.name)
        _run("ip", "-n", self.name, "link", "add", "bridge", "up", "type", "bridge")

    def add(self, name, resolves=True, aliases=()):
        """Its own name is loopback to it, as on Debian. Without `resolves`, nobody knows the name."""
        host = Host(self, len(self.hosts) + 1, name, resolves)
        host.names = " ".join([name, *aliases]) * resolves
        self.hosts.append(host)
        self._namespace(host.namespace)
        port = f"port{len(self.hosts)}"
        _run(
            "ip", "-n", self.name, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.namespace
        )
        _run("ip", "-n", self.name, "link", "set", port, "master", "bridge", "up")
        _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            _run("ip", "-n", host.namespace, "link", "set", device, "up")
        for each in self.hosts:
            (each.folder / "hosts").write_text(each.own_names + "".join(f"{h.address} {h.names}\n" for h in self.hosts))
        return host

    def _namespace(self, name):
        _run("ip", "netns", "add", name)
        self.callback(_run, "ip", "netns", "delete", name)


if __name__ == "__main__":
    enter(*sys.argv[1:4])
    os.execvp(sys.argv[4], sys.argv[4:])
