"""DiLoCo and LocalSGD on the simulated GPU."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from tests.harness import wait_until
from tests.simulated_gpu import connected, llama3_shapes, one_rank_of, simulated_gpu
from tests.threaded_members import Echo, among_threads, exchange
from titan_elastic.config.load import load_settings
from titan_elastic.config.semisync import packs
from titan_elastic.methods import flat, semisync
from titan_elastic.methods.committed import CommittedState
from titan_elastic.methods.quantized import pack
from titan_elastic.protocol.intervals import Interval, assign_fragments
from titan_elastic.protocol.requests import Presence, Stage
from titan_elastic.runtime.devices import Event, SideStream
from titan_elastic.runtime.peers import PeerFailure
from titan_elastic.runtime.presence import PresenceServer
from titan_elastic.runtime.state import all_finite, digest_of, local_part

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
STREAMING = load_settings(["--job.config_file", str(ROOT / "configs/llama3_8b_diloco.toml")])
PLAIN = STREAMING.replace("fault_tolerance", num_fragments=1, fragment_update_alpha=0.0, should_quantize=False)
SPARSE = STREAMING.replace("fault_tolerance", sync_density=1 / 32, sync_bits=2)


class Replica:
    """One rank of a member, which calls the methods in the trainer's order."""

    def __init__(self, peers, device, settings, live, fragments, process=None):
        self.device, self.live, self.ft = device, live, settings.fault_tolerance
        self.state = CommittedState(self.ft, live, fragments, (), device)
        stops = SimpleNamespace(reason_to_stop_waiting=lambda: None)
        process = SimpleNamespace(**vars(process or SimpleNamespace()) | {"settings": settings, "stops": stops})
        self.reduction, self.syncs = semisync.OuterReduction(peers, process, device), 0

    def send(self, *, overlap):
        fragment = self.syncs % self.ft.num_fragments
        self.interval = Interval(0, 0, [fragment], self.ft.fragment_update_alpha, packs(self.ft))
        self.reduction.send(self.state.outer_gradient(self.interval, self.live).values, overlap=overlap)

    def finish(self, *, overlap, alone=False):
        if overlap:
            assert exchange(self.reduction)
        elif not alone:
            exchange(self.reduction)
            self.reduction.reduce()
        self.reduction.accept(alone=alone)
        self.state.outer_step(self.interval, self.reduction.take_mean(), self.live)
        self.syncs += 1

    def values(self):
        state = self.state
        kinds = {"shared": state.shared, "momentum": state.momentum, "errors": state.errors, "own": state.own()}
        kinds["live"] = self.live
        return {kind: {name: tensor.tolist() for name, tensor in tensors.items()} for kind, tensors in kinds.items()}


class Small(Replica):
    def __init__(self, peers, device, settings, process=None):
        self.random = torch.Generator().manual_seed(0)
        weights = {"a": self.noise(30, 50), "b": self.noise(7).bfloat16(), "c": self.noise(900), "d": self.noise(5, 3)}
        fragments = {name: number // 2 % settings.fault_tolerance.num_fragments for number, name in enumerate(weights)}
        live = {name: tensor.to(device) for name, tensor in (weights | {"optimizer": self.noise(9)}).items()}
        super().__init__(peers, device, settings, live, fragments, process)
        self.random.manual_seed(1 + peers.position)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.random)

    def inner_step(self):
        """Leaves its work on the stream, and does not wait for it."""
        for tensor in self.live.values():
            tensor.add_(self.noise(*tensor.shape).to(self.device, non_blocking=True))

    def train(self, *, overlap, syncs=3):
        for _ in range(syncs):
            self.inner_step()
            self.send(overlap=overlap)
            self.inner_step()
            self.finish(overlap=overlap)
        return self


def two_fragments(settings):
    return settings.replace("fault_tolerance", num_fragments=min(settings.fault_tolerance.num_fragments, 2))


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(flat, "BUCKET_ELEMENTS", 1024)


@contextlib.contextmanager
def sending(gpu, size, backend):
    """Gives members whose servers all say that the outer gradient is on its way."""
    with connected(gpu, size, backend) as members:
        for process, state in zip(members.processes, members.states, strict=True):
            presence = Presence(state.incarnation, state.round, Stage.SENDING, True, 0, 0, "", True, None)
            PresenceServer(process.server, presence)
        yield members


def small_replicas(members, settings):
    return members.run(lambda peers, device: Small(peers, device, settings, members.processes[device.index]))


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
@pytest.mark.parametrize(
    "settings", [two_fragments(STREAMING), PLAIN, two_fragments(SPARSE)], ids=["8 bits", "plain", "sparse"]
)
def test_a_delayed_sync_has_no_race_and_gives_what_the_cpu_gives(small_buckets, backend, settings):
    expected = among_threads(2, lambda peers: Small(peers, CPU, settings).train(overlap=False).values())
    with simulated_gpu() as gpu, sending(gpu, 2, backend) as members:
        replicas = small_replicas(members, settings)
        assert members.run(lambda _, device: replicas[device.index].train(overlap=True).values()) == expected
    assert expected[0]["shared"] == expected[1]["shared"]


def test_a_mean_that_is_handed_over_without_a_wait_is_a_race(gpu, small_buckets, monkeypatch):
    monkeypatch.setattr(semisync, "Event", lambda device: SimpleNamespace(synchronize=lambda: None))
    with sending(gpu, 2, "nccl") as members:
        replicas = small_replicas(members, PLAIN)
        members.run(lambda _, device: replicas[device.index].train(overlap=True, syncs=1))
    faults = gpu.take_faults()
    assert faults and all(re.match(r"race: .* with no order after .*methods/semisync.py", fault) for fault in faults)


@pytest.mark.parametrize("own_stream", [True, False], ids=["its own stream", "planted: the training stream"])
def test_a_sync_that_waits_for_a_member_holds_up_no_inner_step(gpu, small_buckets, monkeypatch, own_stream):
    """FSDP's collectives would wait behind it on one rank and not on another."""
    if not own_stream:
        monkeypatch.setattr(SideStream, "current", lambda self: torch.cuda.device(self.device))
    with sending(gpu, 2, "nccl") as members:
        first, late = small_replicas(members, PLAIN)
        members.start(0, lambda *_: first.send(overlap=True)).result()
        wait_until(lambda: gpu.queued, "the collective to begin")
        stepped = members.start(0, lambda _, device: first.inner_step() or Event(device)).result()
        assert stepped.has_passed() == own_stream
        members.start(1, lambda *_: late.send(overlap=True)).result()
        members.run(lambda _, device: (first, late)[device.index].finish(overlap=True))


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_after_a_death_in_a_delayed_sync_the_same_gradients_are_sent_again(small_buckets, backend):
    settings = two_fragments(STREAMING)
    expected = among_threads(2, lambda peers: Small(peers, CPU, settings).train(overlap=False, syncs=1).values())
    with simulated_gpu() as gpu, sending(gpu, 3, backend) as members:
        replicas = small_replicas(members, settings)

        def send(_, device):
            replicas[device.index].inner_step()
            replicas[device.index].send(overlap=True)
            replicas[device.index].inner_step()

        def fail(_, device):
            with pytest.raises(PeerFailure):
                replicas[device.index].finish(overlap=True)

        members.run(send, only=[0, 1])
        members.run(lambda peers, _: peers.give_up(), only=[2])
        members.run(fail, only=[0, 1])
        members.connect(only=[0, 1])
        members.run(lambda _, device: replicas[device.index].finish(overlap=False), only=[0, 1])
        assert members.run(lambda _, device: replicas[device.index].values(), only=[0, 1]) == expected


def test_a_delayed_sync_runs_beside_fsdp_and_an_interval_can_be_given_up(gpu, small_buckets):
    def member(peers, device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, device=device) for _ in range(2)))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)

        def inner_step():
            model(torch.ones(4, 32, device=device)).sum().backward()
            for weight in live.values():  # The other ranks do not exist, so the gradients mean nothing.
                weight.add_(1)

        live = {name: local_part(weight).detach() for name, weight in model.named_parameters()}
        replica = Replica(peers, device, PLAIN, live, dict.fromkeys(live, 0), members.processes[0])
        start = replica.values()
        inner_step()
        replica.send(overlap=True)
        inner_step()
        replica.finish(overlap=True)
        committed = replica.values()
        inner_step()
        replica.state.rewind(live)
        assert replica.values() == committed != start

    def other(peers, device):
        live = {"all": torch.zeros(2 * 16 * 33, device=device)}
        replica = Replica(peers, device, PLAIN, live, {"all": 0}, members.processes[1])
        replica.send(overlap=True)
        replica.finish(overlap=True)

    with one_rank_of(gpu, 2) as mesh, sending(gpu, 2, "nccl") as members:
        members.run(lambda peers, device: (member, other)[device.index](peers, device))


class RoundingOfCuda(TorchDispatchMode):
    """Rounds otherwise than the CPU wherever CUDA may: at a division by a number, in a sum, and in a fused product."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in ("div", "div_") and not getattr(args[1], "is_cuda", False):
            return getattr(args[0], name.replace("div", "mul"))(1 / args[1])
        if name == "sum" and len(args) > 1:
            return function(args[0].flip(args[1]), *args[1:], **kwargs)
        assert "alpha" not in kwargs and not name.startswith(("addc", "_foreach")), f"{name} may be fused"
        return function(*args, **kwargs)


@pytest.mark.parametrize("settings", [two_fragments(STREAMING), two_fragments(SPARSE)], ids=["8 bits", "sparse"])
def test_members_on_unlike_devices_get_the_bits_of_the_cpu(small_buckets, settings):
    expected = among_threads(3, lambda peers: Small(peers, CPU, settings).train(overlap=False, syncs=2).values())

    def member(peers, device):
        replica = Small(peers, device if device.index else CPU, settings)
        with RoundingOfCuda() if device.index else contextlib.nullcontext():
            replica.train(overlap=False, syncs=2)
        return replica.values()

    with simulated_gpu() as gpu, connected(gpu, 3, "gloo") as members:
        assert members.run(member) == expected


def test_quantising_gives_the_bytes_of_the_cpu(gpu):
    values = torch.randn(1000, 256, generator=torch.Generator().manual_seed(0))
    with RoundingOfCuda():
        packed = pack(values.to(gpu.device))
    assert torch.equal(packed.cpu(), pack(values))


def test_a_sync_alone_clears_the_error_on_the_gpu_as_on_the_cpu(small_buckets):
    def member(peers, device):
        replica = Small(peers, device, STREAMING.replace("fault_tolerance", num_fragments=1))
        assert any(replica.train(overlap=False, syncs=1).values()["errors"]["c"])
        replica.inner_step()
        replica.send(overlap=False)
        replica.finish(overlap=False, alone=True)
        return replica.values()

    expected = member(Echo(CPU), CPU)
    with simulated_gpu() as gpu:
        assert member(Echo(CPU), gpu.device) == expected and not any(expected["errors"]["c"])


def documented_gigabytes(flavor):
    rows = re.findall(
        r"^\| \**(\w+).*\| \**(\d+) GB\** \| \**(\d+) GB\** \|$", (ROOT / "docs/semi-sync.md").read_text(), re.M
    )
    return {row[0]: int(row[1 + (flavor == "70B")]) for row in rows}


def llama3(gpu, flavor, ranks, settings, peers):
    shapes = llama3_shapes(flavor, ranks)
    names = ["tok_embeddings", *(f"layers.{n // 9}.{n % 9}" for n in range(len(shapes) - 3)), "norm", "lm_head"]
    live = {
        prefix + name: torch.empty(shape, device=gpu.device)
        for prefix in ("", "optimizer.exp_avg.", "optimizer.exp_avg_sq.")
        for name, shape in zip(names, shapes, strict=True)
    }
    return Replica(
        peers, gpu.device, settings, live, assign_fragments(names, settings.fault_tolerance.num_fragments, [])
    )


@pytest.mark.parametrize(("flavor", "ranks"), [("8B", 8), ("70B", 64)])
def test_the_shipped_config_takes_the_documented_host_memory_and_no_arithmetic_there(flavor, ranks):
    with simulated_gpu(values=False) as gpu:
        with gpu.counting() as start:
            replica = llama3(gpu, flavor, ranks, STREAMING, peers := Echo(CPU))
        with gpu.counting() as sync:  # The first fragment is the largest.
            replica.send(overlap=False)
            replica.finish(overlap=False)
        state, buckets = replica.state, peers.collectives // 2
        of_job = [*(state.own() | state.shared).values(), *state.momentum.values()]
        copies = {state.frozen(tensor) for tensor in (*state.own().values(), *state.errors.values(), *of_job)}
    found = {
        "Committed": start.peak["host"],
        "Sync": sync.peak["host"] - start.peak["host"],
        "Save": sum(copy.nbytes for copy in copies),
        "Heal": sum(tensor.nbytes for tensor in of_job),
    }
    found["Peak"] = found["Committed"] + found["Sync"] + found["Save"]
    assert {row: -(-8 * size // 10**9) for row, size in found.items()} == documented_gigabytes(flavor)
    assert sync.host_arithmetic == 0
    assert sync.to_device.keys() == {"pinned"} and sync.to_host["pageable"] == 4 * buckets
    assert buckets <= 18 and len(sync.synchronisations) == 2 * buckets + 4
    assert sync.peak["device"] - start.peak["device"] < 1 << 29


def test_a_whole_model_syncs_over_nccl_with_four_waits_and_keeps_no_weights_of_its_own():
    with simulated_gpu(values=False) as gpu:
        replica = llama3(gpu, "8B", 8, PLAIN, peers := Echo(gpu.device))
        with gpu.counting() as sync:
            replica.send(overlap=False)
            replica.finish(overlap=False)
    assert (peers.collectives, len(sync.synchronisations), sync.host_arithmetic) == (60, 4, 0)
    assert sync.peak["host"] == pytest.approx((16 + 8) * 8.03e9 / 8, rel=0.01)


@pytest.mark.parametrize("density", [1 / 32, *(pytest.param(each, marks=pytest.mark.soak) for each in (1 / 4, 1))])
def test_a_packed_sync_leaves_no_arithmetic_to_the_host_and_keeps_only_packed_buffers(density):
    with simulated_gpu(values=False) as gpu:
        with gpu.counting() as start:
            replica = llama3(gpu, "8B", 8, SPARSE.replace("fault_tolerance", sync_density=density), Echo(CPU))
        with gpu.counting() as sync:
            replica.send(overlap=False)
            replica.finish(overlap=False)
    assert (sync.host_arithmetic, len(sync.synchronisations)) == (0, 5)
    assert start.peak["host"] == pytest.approx(20 * 8.03e9 / 8, rel=0.01)
    assert sync.peak["host"] - start.peak["host"] < 0.2 * 8.03e9 / 8 * 12 / 4
    assert sync.peak["device"] - start.peak["device"] < 768 << 20


def test_the_committed_state_is_examined_on_the_device_with_no_copy_in_host_memory(gpu):
    values = {name: torch.randn(1 << 15) for name in "abc"}
    live = {name: tensor.to(gpu.device) for name, tensor in values.items()}
    shared = CommittedState(PLAIN.fault_tolerance, live, dict.fromkeys(live, 0), (), gpu.device).shared
    with gpu.counting() as counts:
        digest = digest_of(shared.items(), device=gpu.device)
        assert all_finite(shared.values(), device=gpu.device)
    assert digest == digest_of(values.items())
    assert (len(counts.synchronisations), counts.host_arithmetic) == (2, 0)
    assert counts.to_device == {"pinned": 2 * 3 * 4 << 15}
