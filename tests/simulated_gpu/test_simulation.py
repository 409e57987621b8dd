"""The simulation catches each planted fault, and passes its mended form."""

import copy
import socket
import threading

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.harness import wait_until
from tests.simulated_gpu import Faults, connected, llama3_shapes, one_rank_of, simulated_gpu
from titan_elastic.job.background import in_background
from titan_elastic.runtime.devices import Event, SideStream, host_buffer, take_device

planted_and_mended = pytest.mark.parametrize("mended", [False, True], ids=["planted", "mended"])


def kinds(gpu):
    return {fault.partition(":")[0] for fault in gpu.take_faults()}


def test_tensors_hold_values_on_the_device_and_torch_is_itself_again_afterwards():
    before = dict(vars(torch.Tensor)), torch.empty, torch.cuda.is_available, dict(vars(threading.Thread))
    with simulated_gpu() as gpu:
        model = torch.nn.Linear(3, 1).to(gpu.device)
        model(torch.tensor([[1.0, 2.0, 3.0]], device="cuda"))[:, 0].sum().backward()
        with torch.device(gpu.device):
            made = [torch.ones(1), torch.tensor(1), copy.deepcopy(model.weight.grad), model.bias.grad.new_zeros(2)]
        assert {tensor.device for tensor in made} == {torch.device("cuda:0")}
        assert model.weight.grad.cpu().numpy().tolist() == [[1, 2, 3]]
        assert torch.zeros_like(model.weight, device="cpu").is_cpu and torch.ones(1).is_cpu
    assert before == (dict(vars(torch.Tensor)), torch.empty, torch.cuda.is_available, dict(vars(threading.Thread)))
    assert model.weight.device.type == "cpu" and not torch._C._len_torch_dispatch_stack()


def test_a_fault_fails_the_block_and_names_both_lines():
    message = r"race: sum reads at tests/\S+:\d+.* after ones writes at tests/\S+:\d+"
    with pytest.raises(Faults, match=message), simulated_gpu() as gpu:
        values = torch.ones(4, device=gpu.device)
        with SideStream(gpu.device).current():
            values.sum()


@planted_and_mended
def test_a_missing_wait_between_streams_in_two_threads(gpu, mended):
    values, side = torch.ones(8, device=gpu.device), SideStream(gpu.device)
    side.follow()

    def double():
        with side.current():
            values[:4].mul_(2)
            return Event(gpu.device)

    doubled = in_background(double, "side").result()
    values[4:].add_(1)
    assert not kinds(gpu), "other bytes of the same storage"
    if mended:
        doubled.wait()
    assert values.sum().item() == 16
    assert kinds(gpu) == (set() if mended else {"race"})


@planted_and_mended
@pytest.mark.parametrize("writer", ["tensor", "socket"])
def test_a_pinned_buffer_reused_too_early(gpu, writer, mended):
    stage, values = host_buffer(4, torch.uint8, gpu.device), torch.empty(4, dtype=torch.uint8, device=gpu.device)
    view = memoryview(stage.numpy())
    values.copy_(stage, non_blocking=True)
    copied = Event(gpu.device)
    if mended:
        copied.synchronize()
    near, far = socket.socketpair()
    with near, far:
        far.sendall(b"ab")
        stage.fill_(1) if writer == "tensor" else near.recv_into(view[2:])
    assert kinds(gpu) == (set() if mended else {"race"})


@planted_and_mended
@pytest.mark.parametrize("read", ["sum", "numpy", "tolist"])
def test_a_host_read_before_the_event(gpu, read, mended):
    stage = torch.ones(4, device=gpu.device).to("cpu", non_blocking=True)
    copied = Event(gpu.device)
    copied.wait()  # That orders a stream, and not the host.
    assert not mended or copied.has_passed()
    getattr(stage, read)()
    assert kinds(gpu) == (set() if mended else {"race"})


@planted_and_mended
def test_a_thread_that_polls_orders_only_those_whom_it_tells(gpu, mended):
    stage = torch.ones(4, device=gpu.device).to("cpu", non_blocking=True)
    copied, seen, leave = Event(gpu.device), [], threading.Event()
    polling = in_background(lambda: (seen.append(copied.has_passed()), mended or leave.wait()), "polling")
    polling.result() if mended else wait_until(lambda: seen, "the query")
    stage.sum()
    leave.set()
    assert seen == [True] and kinds(gpu) == (set() if mended else {"race"})


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait"])
def test_a_tensor_freed_while_another_stream_uses_it(gpu, remedy):
    values, side = torch.ones(4, device=gpu.device), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        values.sum()
    if remedy == "record_stream":
        values.record_stream(side)
    del values
    if remedy == "wait":
        torch.cuda.current_stream().wait_stream(side)
    torch.zeros(4, device=gpu.device)
    assert kinds(gpu) == (set() if remedy else {"freed too early"})


@planted_and_mended
def test_a_thread_that_has_not_taken_the_device(gpu, mended):
    values = torch.ones(4, device=gpu.device)
    in_background(lambda: (mended and take_device(gpu.device), values + 1), "careless").result()
    assert kinds(gpu) == (set() if mended else {"no set_device"})


@pytest.mark.parametrize(
    "mix",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: torch.mul(there, 2, out=here),
        lambda there, here: here[0].add_(there[0]),
        lambda there, here: there.set_(here),
        lambda there, here: torch._foreach_add_([there], [here]),
        lambda there, here: there + here.to("cuda:1"),
        lambda there, here: there.numpy(),
    ],
)
def test_a_mix_of_devices_is_an_error(gpu, mix):
    with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        mix(torch.ones(2, device=gpu.device), torch.ones(2))
    assert kinds(gpu) == {"mixed devices"}


def test_what_cuda_lets_mix_is_no_error(gpu):
    there, here = torch.ones(2, device=gpu.device), torch.tensor([2.0, 3.0])
    assert (there * here[0])[torch.tensor([1])].tolist() == [2]
    torch._foreach_copy_([there], [here])
    assert torch.zeros(2).copy_(there).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda values: values[0].item(), 1),
        (lambda values: bool(values.any()), 1),
        (lambda values: values.tolist(), 1),
        (lambda values: values.cpu(), 1),
        (lambda values: values[values > 0], 1),
        (lambda values: torch.equal(values, values), 1),
        (lambda values: torch.tensor([1.0], device=values.device), 1),
        (lambda values: torch.empty(2).copy_(values, non_blocking=True), 1),
        (lambda values: torch.empty(2, pin_memory=True).copy_(values), 1),
        (lambda values: torch.cuda.synchronize(), 1),
        (lambda values: torch.empty(2, pin_memory=True).copy_(values, non_blocking=True), 0),
        (lambda values: values.copy_(torch.ones(2), non_blocking=True), 0),
        (lambda values: values.to(values.device, torch.half).sum(), 0),
        (lambda values: Event(values.device).has_passed(), 0),
    ],
)
def test_synchronisations_are_counted(gpu, call, expected):
    values = torch.ones(2, device=gpu.device)
    with gpu.counting() as counts:
        call(values)
    assert [found.thread for found in counts.synchronisations] == ["MainThread"] * expected


@pytest.mark.parametrize(("flavor", "parameters"), [("8B", 8_030_261_248), ("70B", 70_553_706_496)])
def test_counts_at_true_shapes(flavor, parameters):
    size = 4 * parameters // 8
    with simulated_gpu(values=False) as gpu:
        shards = [torch.zeros(shape, device=gpu.device) for shape in llama3_shapes(flavor, ranks=8)]
        flat = torch.cat([shard.flatten() for shard in shards])
        stage = host_buffer(1000, torch.float32, gpu.device).copy_(flat[:1000], non_blocking=True)
        in_background(lambda: None, "idle").result()
        flat.copy_(flat.cpu().mul_(2))
        del stage
    counts = gpu.counts
    assert (counts.to_host, counts.to_device) == ({"pinned": 4000, "pageable": size}, {"pageable": size})
    assert counts.peak == {"device": 2 * size, "pinned": 4096, "pageable": size, "host": size + 4096}
    assert (counts.host_arithmetic, counts.threads) == (parameters // 8, ["idle"])


@planted_and_mended
def test_fsdp_trains_and_its_hooks_fire_on_a_stream_of_its_own(gpu, mended):
    with one_rank_of(gpu, 2) as mesh:
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
        for module in [*model, model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        optimizer, training, seen = torch.optim.AdamW(model.parameters()), torch.cuda.current_stream(), set()

        def hook(parameter):
            seen.add(torch.cuda.current_stream())
            with torch.cuda.stream(None if mended else training):
                parameter.grad.to_local().sum()

        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(hook)
        for _ in range(2):
            with gpu.counting() as counts:
                for _ in range(2):
                    model(torch.ones(2, 8, device=gpu.device)).sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        assert seen == {model._get_fsdp_state()._comm_ctx.reduce_scatter_stream} and training not in seen
    assert not counts.synchronisations and not counts.to_host
    faults = kinds(gpu)
    assert not faults if mended else "race" in faults


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_members_run_real_peers(gpu, backend):
    def member(peers, device):
        peers.add_up(total := torch.full((2,), device.index + 1.0, device=peers.device))
        rows = peers.deal_out(torch.arange(3, device=peers.device).view(3, 1) + 10 * device.index)
        return total.tolist(), rows.flatten().tolist(), peers.swap(device.index)

    with connected(gpu, 3, backend) as members, gpu.counting(device=1) as counts:
        assert members.run(member) == [([6, 6], [n, 10 + n, 20 + n], [0, 1, 2]) for n in range(3)]
    assert (backend, "allreduce", 8) in counts.collectives


def nccl_pair(gpu):
    store = torch.distributed.HashStore()
    groups = [torch.distributed.ProcessGroupNCCL(store, rank, 2) for rank in range(2)]
    second = in_background(lambda: groups[1].eager_connect_single_device("cuda:1"), "second")
    groups[0].eager_connect_single_device("cuda:0")
    second.result()
    return groups


@pytest.mark.parametrize("end", ["joined", "aborted"])
def test_what_is_behind_a_collective_waits_and_the_host_does_not(gpu, monkeypatch, end):
    monkeypatch.setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    first, second = nccl_pair(gpu)
    assert first.environment["TORCH_NCCL_DUMP_ON_TIMEOUT"] == "0"
    first.allreduce([values := torch.ones(1, device="cuda:0")]).wait()
    result = values.add_(1) * 10
    behind = Event(gpu.device)
    if end == "joined":
        assert not behind.has_passed()
        second.allreduce([torch.full((1,), 2.0, device="cuda:1")])
        wait_until(behind.has_passed, "the collective")
        assert result.item() == 40
    else:
        second.abort()
        assert not behind.has_passed()
        first.abort()
        assert behind.has_passed() and result.isnan().item()


def test_a_result_read_without_its_wait_and_collectives_that_differ(gpu):
    first, second = nccl_pair(gpu)
    first.allreduce([values := torch.ones(1, device="cuda:0")])
    values.sum()
    assert kinds(gpu) == {"race"}
    second.allreduce([torch.ones(2, device="cuda:1")])
    assert wait_until(lambda: kinds(gpu), "a fault") == {"members differ"}
    first.abort(), second.abort()
    gpu.take_faults()  # Each member finds it.
