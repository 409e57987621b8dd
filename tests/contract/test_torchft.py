"""What runtime/upstream.py and runtime/extension.py rely on."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torchft import Manager

from titan_elastic.runtime import upstream
from titan_elastic.runtime.gloo import GlooGroup
from titan_elastic.runtime.lighthouse import Lighthouse


@pytest.fixture
def lighthouse():
    server = Lighthouse("127.0.0.1:0", 5000)
    yield server.address
    server.close()


def new_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def test_every_quorum_gives_everyone_each_replicas_latest_member_state(lighthouse, monkeypatch):
    monkeypatch.setattr(Manager, "_reconfigure_pg", lambda *_: reconfigured.append(True))  # After a device's wait.
    reconfigured = []
    stores = [new_store(), new_store()]
    rest = {"timeout": 30, "quorum_timeout": 30, "heartbeat_interval": 0.01, "device": torch.device("cpu")}
    managers = [
        upstream.StateManager(replica=n, lighthouse=lighthouse, store=("127.0.0.1", s.port), **rest)
        for n, s in enumerate(stores)
    ]

    def swap_until_both(manager, state):
        while len((result := manager.swap(state))[1]) < 2:
            pass
        return result

    with ThreadPoolExecutor() as pool:
        first = list(pool.map(swap_until_both, managers, "ab"))
        second = list(pool.map(swap_until_both, managers, "cd"))
    assert first == [(first[0][0], ["a", "b"])] * 2
    assert second == [(first[0][0], ["c", "d"])] * 2
    assert managers[0]._manager.address().startswith("http://127.0.0.1:")
    assert not reconfigured and managers[0]._quorum_future.done()
    for manager in managers:
        manager.shutdown()


def test_groups_connect_through_a_store_and_reduce():
    store = new_store()

    def member(position):
        group, tensor = upstream.new_gloo_group("127.0.0.1", 30), torch.tensor([position + 1.0])
        upstream.connect_group(group, f"127.0.0.1:{store.port}", 7, position, 3)
        group.allreduce([tensor], dist.AllreduceOptions()).wait()
        return tensor.item(), group

    with ThreadPoolExecutor() as pool:
        assert [total for total, _ in pool.map(member, range(3))] == [6, 6, 6]


def test_a_group_is_busy_until_its_collective_has_ended():
    store, groups = new_store(), [GlooGroup("127.0.0.1", 30, torch.device("cpu")) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda n: groups[n].connect(f"127.0.0.1:{store.port}", 7, n, 2), range(2)))

    def begin(group):
        return group.begin("allreduce", [torch.ones(1)], dist.AllreduceOptions())

    first = begin(groups[0])
    assert [group.is_busy for group in groups] == [True, False]
    begin(groups[1])()
    first()
    assert [group.is_busy for group in groups] == [False, False]


def test_the_lighthouse_needs_no_torch():
    program = "import sys, titan_elastic.runtime.lighthouse as l;"
    program += "l.Lighthouse('127.0.0.1:0', 500).close(); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
