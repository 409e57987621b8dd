"""What a sync costs on the wire beside its outer gradient, by cause. It needs root, for a network namespace."""

import collections
import contextlib
import json
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks.figures import named
from tests.harness import FOREVER, NO_CHECKPOINTS, ROOT, Job, semi_sync
from tests.programs import need

DENSITY = 1 / 4
"""Of the tests' tiny model, in 32 bits, that is about as many bytes as `methods` sends of its larger one."""
STEPS_A_SYNC, SECONDS = 4, 20
SYNC_SECONDS = 0.25
"""The pace at which traffic that goes by the clock is counted, whatever pace this machine keeps."""
AS_ETHERNET = ("mtu", "1500", "gso_max_segs", "1")
"""Loopback would otherwise carry 64 KiB under one header."""
BY_THE_CLOCK = {"lighthouse", "Manager, within its host", "liveness"}
_PARTS = {"attend": "round", "presence": "barrier", "mesh": "notes"} | dict.fromkeys(BY_THE_CLOCK, "clock")
"""The part of a sync that each cause belongs to. A connection's cause is the `op` of its first request."""
_EVERY_PROTOCOL, _ETHERNET, _SYN = 3, 14, 2


def note_gradient_bytes(path):
    """A hook, which notes the size of a packed outer gradient."""
    from titan_elastic.runtime.peers import Peers

    def gather(peers, tensor, original=Peers.gather):
        if not peers.position and not path.exists():
            path.write_text(str(tensor.nbytes))
        return original(peers, tensor)

    Peers.gather = gather


class Capture:
    """Records every TCP packet on this namespace's loopback device, headers and all."""

    def __init__(self):
        self.packets, self._openings = [], collections.defaultdict(bytes)
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL))
        self._socket.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_RCVBUFFORCE", 33), 1 << 27)
        self._socket.bind(("lo", 0))
        threading.Thread(target=self._record, daemon=True).start()

    def _record(self):
        while True:
            frame, (_, _, kind, *_) = self._socket.recvfrom(1 << 17)
            if kind == socket.PACKET_OUTGOING:  # Each packet shows twice.
                continue
            tcp = frame[_ETHERNET + (20 if frame[_ETHERNET] >> 4 == 4 else 40) :]
            ports = frozenset(struct.unpack("!HH", tcp[:4]))
            if tcp[13] == _SYN:
                self._openings[ports] = b""
            if len(self._openings[ports]) < 300:
                self._openings[ports] += tcp[(tcp[12] >> 4) * 4 :][:300]
            self.packets.append((time.time(), ports, len(frame)))

    def by_cause(self, began, ended, lighthouse_port):
        sizes = collections.Counter()
        for at, ports, size in list(self.packets):
            if began < at <= ended:
                cause = "lighthouse" if lighthouse_port in ports else self._cause(self._openings[ports])
                sizes[cause] += size
        return sizes

    def _cause(self, opening):
        if op := re.search(rb'"op": "(\w+)"', opening):
            return op[1].decode()
        return "Manager, within its host" if b"HTTP/2" in opening else "gloo"


def measure(scratch, size, delay):
    """Gives the bytes of each part of a sync, for all replicas together, and the size of one packed gradient."""
    settings = NO_CHECKPOINTS | semi_sync(sync_steps=STEPS_A_SYNC, fragment_sync_delay=delay, sync_density=DENSITY)
    settings |= {"training.steps": FOREVER, "fault_tolerance.digest_interval": FOREVER}
    settings |= {"fault_tolerance.heartbeat_timeout_ms": 5000}
    capture, hooks = Capture(), [(note_gradient_bytes, scratch / "gradient-bytes")]
    with contextlib.closing(Job(scratch / "run", size=size, settings=settings, hooks=hooks)) as job:
        job.start_all()
        first = job.wait_for("step.committed", count=5, replica=0, members=list(range(size)))
        time.sleep(SECONDS)
        last = job.wait_for_members(list(range(size)))
    syncs, seconds = (last["step"] - first["step"]) / STEPS_A_SYNC, last["time"] - first["time"]
    sizes = capture.by_cause(first["time"], last["time"], int(job.address.rpartition(":")[2]))
    gradient = int((scratch / "gradient-bytes").read_text())
    sizes[max(sizes, key=sizes.get)] -= syncs * size * (size - 1) * gradient
    parts = dict.fromkeys([*_PARTS.values(), "other"], 0.0)
    for cause, sent in sizes.items():
        parts[_PARTS.get(cause, "other")] += sent / (seconds / SYNC_SECONDS if cause in BY_THE_CLOCK else syncs)
    return parts | {"all": sum(parts.values()), "gradient": gradient}


def by_cause(scratch):
    """Runs each job in a network namespace of its own, where the loopback device carries nothing else."""
    unshare, found = need("unshare", root=True), {}
    for name, size, delay in ("2", 2, 0), ("delayed", 2, 1), ("4", 4, 0), ("8", 8, 0):
        arguments = map(str, (scratch / name, size, delay))
        subprocess.run([unshare, "--net", sys.executable, "-m", __name__, *arguments], check=True, cwd=ROOT)
        found |= named(name, json.loads((scratch / name / "parts.json").read_text()))
    return found


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up", *AS_ETHERNET], check=True)
    folder = Path(sys.argv[1])
    (folder / "parts.json").write_text(json.dumps(measure(folder, int(sys.argv[2]), int(sys.argv[3]))))
