"""What runtime/upstream.py and runtime/extension.py rely on."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torchft import Manager, ProcessGroupGloo

from titan_elastic.job.peer_server import PeerServer
from titan_elastic.runtime import upstream
from titan_elastic.runtime.lighthouse import Lighthouse
from titan_elastic.runtime.transport import StreamTransport


@pytest.fixture
def lighthouse():
    server = Lighthouse("127.0.0.1:0", 5000)
    yield server.address
    server.close()


def new_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def new_transport():
    return StreamTransport(PeerServer("127.0.0.1", b"a secret for this test"), 30)


def test_every_quorum_gives_everyone_each_replicas_latest_member_state(lighthouse, monkeypatch):
    monkeypatch.setattr(Manager, "_reconfigure_pg", lambda *_: reconfigured.append(True))  # After a device's wait.
    reconfigured = []
    stores = [new_store(), new_store()]
    rest = {"timeout": 30, "quorum_timeout": 30, "heartbeat_interval": 0.01, "device": torch.device("cpu")}
    managers = [
        upstream.StateManager(
            replica=n, lighthouse=lighthouse, store=("127.0.0.1", s.port), transport=new_transport(), **rest
        )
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


def test_a_stock_manager_heals_through_our_transport(lighthouse):
    stores, states = [new_store(), new_store()], [{"w": torch.ones(3)}, {"w": torch.zeros(3)}]
    managers = [
        Manager(
            ProcessGroupGloo(timedelta(seconds=30)),
            state.update,
            state.copy,
            min_replica_size=2,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            replica_id=str(n),
            hostname="127.0.0.1",
            store_addr="127.0.0.1",
            store_port=stores[n].port,
            lighthouse_addr=f"http://{lighthouse}",
            checkpoint_transport=new_transport(),
        )
        for n, state in enumerate(states)
    ]
    managers[0].load_state_dict({"step": 5, "batches_committed": 5})

    def meet(manager):
        while manager.num_participants() < 2:
            manager.start_quorum()

    with ThreadPoolExecutor() as pool:
        list(pool.map(meet, managers))
    assert (managers[1].current_step(), states[1]["w"].tolist()) == (5, [1, 1, 1])
    for manager in managers:
        manager.shutdown()


def test_the_lighthouse_needs_no_torch():
    program = "import sys, titan_elastic.runtime.lighthouse as l;"
    program += "l.Lighthouse('127.0.0.1:0', 500).close(); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"
