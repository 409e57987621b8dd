"""Real `Peers` for several members, as threads of this process. Member N has the device cuda:N."""

import contextlib
import os
import secrets
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from tests.alone import ALONE
from tests.harness import DEMO, PATIENCE, flags
from titan_elastic.config.load import load_settings
from titan_elastic.config.resolve import resolve
from titan_elastic.job.peer_server import PeerServer, listen
from titan_elastic.protocol.members import MemberState
from titan_elastic.runtime.peers import Peers


class Members:
    def __init__(self, size, settings):
        self.settings = settings
        self.devices = [torch.device("cuda", number) for number in range(size)]
        monitor = SimpleNamespace(waiting=lambda *_: contextlib.nullcontext(), tick=lambda: None)
        self.processes = [
            SimpleNamespace(
                settings=settings, server=PeerServer("127.0.0.1", b"secret"), monitor=monitor, incarnation=f"{n:06x}"
            )
            for n in range(size)
        ]
        listener = listen("127.0.0.1")
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.states = [
            MemberState(replica=n, incarnation=p.incarnation, address=p.server.address, store=f"127.0.0.1:{port}")
            for n, p in enumerate(self.processes)
        ]
        self._threads = [
            ThreadPoolExecutor(1, f"member-{n}", lambda n=n: torch.cuda.set_device(n)) for n in range(size)
        ]
        made = zip(self._threads, self.processes, self.devices, strict=True)
        self.peers = [thread.submit(Peers, process, ALONE, device).result() for thread, process, device in made]

    def start(self, number, call):
        """Starts `call(peers, device)` in a member's own thread, which is always the same. Gives a future."""
        return self._threads[number].submit(call, self.peers[number], self.devices[number])

    def run(self, call, only=None):
        """Has every member, or those listed, run `call(peers, device)` side by side. Gives the results."""
        futures = [self.start(number, call) for number in only or range(len(self.peers))]
        done, _ = wait(futures, PATIENCE, FIRST_EXCEPTION)
        for future in done:
            future.result()
        return [future.result(0) for future in futures]

    def connect(self, only=None):
        """Forms a new group of every member, or of those listed."""
        group, states = secrets.token_hex(8), [self.states[number] for number in only or range(len(self.peers))]
        self.run(lambda peers, _: peers.expect(group, states), only)
        self.run(lambda peers, _: peers.connect(), only)

    def close(self):
        for peers, process, thread in zip(self.peers, self.processes, self._threads, strict=True):
            peers.give_up()
            process.server.close()
            thread.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def connected(gpu, size, backend="nccl", settings=None):
    """Gives connected `Members`. `settings` are those of a command line, over the demo's."""
    given = {"fault_tolerance.process_group": backend, "fault_tolerance.group_size": size} | (settings or {})
    with mock.patch.dict(os.environ):  # torchft sets variables for NCCL.
        resolved = resolve(load_settings(["--job.config_file", str(DEMO), *flags(given)]), 1, lambda _: None)
        with contextlib.closing(Members(size, resolved)) as members:
            members.connect()
            yield members
