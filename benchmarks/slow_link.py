"""Two hosts, joined by a link that holds every packet back. It needs root, and no netem."""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import select
import socket
import struct
import subprocess
import time
from collections import deque

from tests.hosts import Network

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def _relay(ends, delay):
    held = deque()
    while True:
        for end in select.select(ends, [], [], max(held[0][0] - time.monotonic(), 0) if held else None)[0]:
            held.append((time.monotonic() + delay, ends[end == ends[0]], os.read(end, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


@contextlib.contextmanager
def inside(host):
    """This thread only."""
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{host.namespace}") as there:
        assert ctypes.CDLL(None).setns(there.fileno(), 0) == 0
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0


def tell_torchft(former):
    """It took the hostname at its import, before this process was forked and moved."""
    from torchft import Manager

    defaults = Manager.__init__.__defaults__
    Manager.__init__.__defaults__ = tuple(socket.gethostname() if each == former else each for each in defaults)


class SlowLink(Network):
    def __init__(self, folder, delay, megabits=None):
        """`delay` is in seconds, one way. `megabits` limits each direction."""
        super().__init__(folder)
        hosts, ends = [self.add("near"), self.add("far")], []
        self.lighthouse_host = hosts[0].address
        for host in hosts:
            # Stock torchft advertises its hostname.
            (host.folder / "hosts").write_text(
                "127.0.0.1 localhost\n" + "".join(f"{h.address} {h.name}\n" for h in hosts)
            )
            with inside(host):
                ends.append(os.open("/dev/net/tun", os.O_RDWR))
                self.callback(os.close, ends[-1])
                fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH", b"slow", _TUN_WITHOUT_HEADER))
            mtu = 1500 if megabits else 65000  # With no limit, small packets would cost the relay a core.
            script = (
                f"link delete eth0\naddress add {host.address}/24 dev slow\nlink set slow mtu {mtu} txqlen 5000 up\n"
            )
            subprocess.run(["ip", "-n", host.namespace, "-batch", "-"], input=script, text=True, check=True)
            if megabits:  # The queue holds a round trip's worth, which TCP needs to keep the link full.
                limit = f"qdisc add dev slow root tbf rate {megabits}mbit burst 8kb latency {2000 * delay:.0f}ms"
                subprocess.run(["tc", "-n", host.namespace, *limit.split()], check=True)
        relay = multiprocessing.get_context("fork").Process(target=_relay, args=(ends, delay), daemon=True)
        relay.start()
        self.callback(relay.kill)

    def hooks(self, replica):
        return [self.hosts[replica].hook, (tell_torchft, socket.gethostname())]

    def environ(self, replica):
        return {"GLOO_SOCKET_IFNAME": "slow"}

    def at_lighthouse(self):
        return inside(self.hosts[0])

    def round_trip(self):
        with inside(self.hosts[1]), socket.socket() as probe:
            began = time.monotonic()
            probe.connect_ex((self.hosts[0].address, 1))
            return time.monotonic() - began
