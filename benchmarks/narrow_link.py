"""Two hosts, joined by a link of a given speed in each direction. It needs root."""

import socket
import subprocess

from benchmarks.slow_link import inside, tell_torchft
from tests.hosts import Network


class NarrowLink(Network):
    def __init__(self, folder, megabits):
        super().__init__(folder)
        hosts = [self.add("near"), self.add("far")]
        self.lighthouse_host = hosts[0].address
        for host in hosts:
            # Stock torchft advertises its hostname.
            names = "".join(f"{each.address} {each.name}\n" for each in hosts)
            (host.folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
            limit = f"qdisc add dev eth0 root tbf rate {megabits}mbit burst 256kb latency 20ms"
            subprocess.run(["tc", "-n", host.namespace, *limit.split()], check=True)

    def hooks(self, replica):
        return [self.hosts[replica].hook, (tell_torchft, socket.gethostname())]

    def prefix(self, replica):
        return self.hosts[replica].prefix

    def environ(self, replica):
        return {"GLOO_SOCKET_IFNAME": "eth0"}

    def at_lighthouse(self):
        return inside(self.hosts[0])
