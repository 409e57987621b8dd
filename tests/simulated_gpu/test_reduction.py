"""The synchronous reduction of a GPU's gradients, over NCCL and over gloo."""

import functools
import gc
import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef

from tests.alone import ALONE
from tests.harness import PATIENCE, wait_until
from tests.simulated_gpu import connected, llama3_shapes, one_rank_of, simulated_gpu
from titan_elastic.config.schema import FaultTolerance
from titan_elastic.methods import gradients
from titan_elastic.methods.gradients import GradientMean, reduce_in_place
from titan_elastic.methods.synchronous import SynchronousReduction
from titan_elastic.protocol.effects import Exchange, Offer, Reduce
from titan_elastic.protocol.guards import Origin
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime import nccl
from titan_elastic.runtime.devices import SideStream
from titan_elastic.runtime.driver import Driver
from titan_elastic.runtime.peers import PeerFailure
from titan_elastic.runtime.reduction import Contribution
from titan_elastic.runtime.state import gradients_of, local_part
from titan_elastic.titan.measuring import Measurer

pytestmark = pytest.mark.filterwarnings("ignore:TORCH_NCCL_NONBLOCKING_TIMEOUT")
both_backends = pytest.mark.parametrize("backend", ["nccl", "gloo"])


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(gradients, "_LEAST_BUCKET_ELEMENTS", 1)


def values_of(member, shapes):
    generator = torch.Generator().manual_seed(member)
    return [torch.randn(shape, generator=generator) for shape in shapes]


class Member:
    """Parameters whose gradients are `values_of` its device's number."""

    def __init__(self, peers, device, shapes=((5, 7), (3,), (16, 4)), dtype=torch.float32):
        self.parameters = [torch.zeros(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
        self.values = [value.to(device, dtype) for value in values_of(device.index, shapes)]
        self.mean = GradientMean(peers, self.parameters)

    def passes(self):
        for parameter in self.parameters:
            parameter.grad = None
        self.mean.begin(0.5, 1)
        sum((p * value).sum() for p, value in zip(self.parameters, self.values, strict=True)).backward()

    def reduce(self, factor=1.0, **options):
        self.mean.send(0.5)
        self.mean.finish()
        self.mean.hand_back(factor, **options)
        return [parameter.grad.cpu() for parameter in self.parameters]

    def step(self, *arguments, **options):
        self.passes()
        return self.reduce(*arguments, **options)


def mean_of(first, second, dtype=torch.float32, factor=1.0):
    pairs = zip(first.values, second.values, strict=True)
    return [((a.cpu().float() * 0.5 + b.cpu().float() * 0.5) * factor).to(dtype) for a, b in pairs]


def equal(tensors, others):
    return all(torch.equal(a, b) for a, b in zip(tensors, others, strict=True))


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_mean_has_the_bits_that_a_cpu_gives(gpu, small_buckets, backend, dtype):
    with connected(gpu, 2, backend) as members:
        both = members.run(lambda peers, device: Member(peers, device, dtype=dtype))
        for factor in (1.0, 1.0, 0.3):  # From the second step on, buckets leave during the backward pass.
            for result in members.run(lambda _, device, factor=factor: both[device.index].step(factor)):
                assert equal(result, mean_of(*both, dtype, factor))


@both_backends
def test_without_a_kept_copy_the_mean_is_the_same(gpu, backend):
    def reduce(peers, device):
        member = Member(peers, device)
        member.passes()
        reduce_in_place(peers, gradients_of(member.parameters), 0.5)
        return member, [parameter.grad.cpu() for parameter in member.parameters]

    with connected(gpu, 2, backend) as members:
        (first, result), (second, same) = members.run(reduce)
    assert equal(result, mean_of(first, second)) and equal(result, same)


def test_the_gradients_of_a_cuda_graph_stay_where_they_are(gpu):
    def reduce(peers, device):
        member = Member(peers, device)
        member.passes()
        held = [parameter.grad.detach() for parameter in member.parameters]
        member.reduce(in_place=True)
        return member, [gradient.cpu() for gradient in held]

    with connected(gpu, 2) as members:
        (first, result), (second, _) = members.run(reduce)
    assert equal(result, mean_of(first, second))


@both_backends
@pytest.mark.parametrize("planted", [False, True])
def test_buckets_leave_during_the_backward_pass_of_fsdp_with_no_race(gpu, small_buckets, monkeypatch, backend, planted):
    def build(peers, device):
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        for module in [*model, model]:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        return model, torch.optim.AdamW(model.parameters()), GradientMean(peers, list(model.parameters()))

    def step(peers, device):
        optimizer.zero_grad()
        mean.begin(0.5, 1)
        with gpu.counting(device) as passes:
            for _ in range(2):
                model(torch.ones(2, 8, device=device)).sum().backward()
        mean.send(0.5)
        mean.finish()
        mean.hand_back(0.9)
        optimizer.step()
        return passes

    if planted:
        monkeypatch.setattr(SideStream, "follow", lambda self: None)
    with one_rank_of(gpu, 2) as mesh, connected(gpu, 2, backend) as members:
        ((model, optimizer, mean),) = members.run(build, only=[0])
        shapes = [local_part(parameter).shape for parameter in model.parameters()]
        (other,) = members.run(lambda peers, device: Member(peers, device, shapes), only=[1])
        for _ in range(3):
            steps = [members.start(0, step), members.start(1, lambda *_: other.step())]
            passes, _ = (future.result(PATIENCE) for future in steps)
    if planted:
        assert any(fault.startswith("race") for fault in gpu.take_faults())
    elif backend == "nccl":
        assert [each.backend for each in passes.collectives].count("nccl") == 8 and not passes.synchronisations
    else:
        assert passes.to_host == {"pinned": 4 * sum(shape.numel() for shape in shapes)}
        assert not [each for each in passes.synchronisations if each.thread.startswith("member")]


@pytest.mark.parametrize("fault", ["death", "freeze"])
def test_nccl_is_aborted_while_the_passes_wait_and_the_gradients_are_reduced_again(gpu, small_buckets, fault):
    def passes_that_need_the_whole_device(peers, device):
        three[device.index].passes()
        in_passes.release()
        torch.cuda.synchronize()  # As a free of device memory does. It returns only once NCCL's kernels have ended.
        with pytest.raises(PeerFailure):
            three[device.index].reduce()
        three[device.index].mean.abandon()

    in_passes = threading.Semaphore(0)
    with connected(gpu, 3) as members:
        three = members.run(Member)
        members.run(lambda _, device: three[device.index].step())
        if fault == "freeze":
            for peers in members.peers:
                peers.timeout = 0.1
        survivors = [members.start(number, passes_that_need_the_whole_device) for number in (0, 1)]
        assert in_passes.acquire(timeout=PATIENCE) and in_passes.acquire(timeout=PATIENCE)
        if fault == "death":
            members.peers[2].give_up()
        for survivor in survivors:
            survivor.result(PATIENCE)
        for peers in members.peers:
            peers.timeout = PATIENCE
        members.connect(only=[0, 1])
        for result in members.run(lambda _, device: three[device.index].reduce(), only=[0, 1]):
            assert equal(result, mean_of(*three[:2]))


@both_backends
def test_a_replica_that_is_left_alone_may_change_gradients_whose_buckets_had_left(gpu, small_buckets, backend):
    def go_on_alone(peers, _):
        first.passes()
        peers.give_up()
        first.mean.abandon()
        return [parameter.grad.mul_(2).cpu() for parameter in first.parameters]

    with connected(gpu, 2, backend) as members:
        first, _ = both = members.run(Member)
        members.run(lambda _, device: both[device.index].step())
        assert equal(*members.run(go_on_alone, only=[0]), [2 * value.cpu() for value in first.values])


def test_a_new_nccl_group_waits_for_the_abort_of_the_last(gpu, monkeypatch):
    def slow_abort(group, abort):
        time.sleep(0.3)
        successors.extend(later for later in gpu.nccl_groups[2:] if later.rank == group.rank)
        abort()

    successors = []
    with connected(gpu, 2) as members:
        for group in gpu.nccl_groups:
            monkeypatch.setattr(group, "abort", functools.partial(slow_abort, group, group.abort))
        members.connect()
        assert not successors and [group.aborted for group in gpu.nccl_groups] == [True, True, False, False]


@pytest.mark.parametrize("abort", ["raises", "hangs"])
def test_a_group_that_cannot_be_aborted_ends_the_process_in_place_of_every_later_step(gpu, monkeypatch, abort):
    def broken():
        begun.set()
        assert abort == "hangs" and released.wait(PATIENCE)

    begun, released = threading.Event(), threading.Event()
    monkeypatch.setattr(nccl, "_ABORT_SECONDS", 0 if abort == "hangs" else PATIENCE)
    with connected(gpu, 2) as members, monkeypatch.context() as patch:
        patch.setattr(next(group for group in gpu.nccl_groups if group.rank == 0), "abort", broken)
        members.peers[0].give_up()
        wait_until(begun.is_set if abort == "hangs" else members.peers[0]._last_nccl.closed.done, "the abort")
        with pytest.raises(RuntimeError, match="abort the last group"):
            members.connect(only=[0])
        released.set()


@pytest.mark.parametrize("effect", [Exchange("", False), Reduce()], ids=["exchange", "reduce"])
def test_a_result_of_nccl_is_not_used_unless_every_member_has_its_own(gpu, effect):
    reduction = SimpleNamespace(reduce=lambda: None, exchange=lambda order: "reduced")
    with connected(gpu, 2) as members:
        members.run(lambda peers, device: peers.add_up(torch.ones(4, device=device)))
        members.peers[1].give_up()
        driver = SimpleNamespace(_reduction=reduction, _peers=members.peers[0], _ranks=ALONE)
        assert isinstance(*members.run(lambda *_: Driver._reduce(driver, effect), only=[0]), Failure)


def test_new_groups_take_no_stream_that_the_replica_may_have_from_torchs_pool(gpu):
    with connected(gpu, 2) as members:
        both = members.run(Member)
        before = set(gpu.streams)
        members.connect()
        members.run(lambda _, device: both[device.index].step())
    assert not [stream for stream in set(gpu.streams) - before if stream.clock]


@pytest.mark.parametrize(("free", "emptied"), [(1 << 30, 2), (20 << 30, 0)])
def test_torchs_cache_makes_room_for_nccl_on_a_full_card(gpu, free, emptied):
    card = {"mem_get_info": lambda _: (free, 80 << 30), "empty_cache": mock.Mock()}
    with mock.patch.multiple(torch.cuda, **card), connected(gpu, 2):
        assert torch.cuda.empty_cache.call_count == emptied


def test_only_the_group_between_replicas_is_built_with_its_watchdog_disarmed(gpu, monkeypatch):
    torchtitan = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
    monkeypatch.setattr(os, "environ", os.environ.copy() | torchtitan)
    nccl.prepare_process(FaultTolerance(enable=True, process_group="nccl", process_group_timeout_ms=2500))
    before = dict(os.environ)
    with connected(gpu, 2):
        assert os.environ == before
    assert (before["TORCH_NCCL_NONBLOCKING_TIMEOUT"], before["TORCH_NCCL_ENABLE_MONITORING"]) == ("3", "0")
    for name in (*torchtitan, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"):
        assert [group.environment[name] for group in gpu.nccl_groups] == ["0", "0"]


class Replica:
    """A rank's share of a real model, with the trainer's own measurement and reduction."""

    def __init__(self, settings, peers, device, shapes):
        self.peers, self.device = peers, device
        self.parameters = [torch.empty(shape, device=device, requires_grad=True) for shape in shapes]
        self.reduction = SynchronousReduction(peers, settings, SimpleNamespace(parameters=lambda: self.parameters))
        optim, layout = SimpleNamespace(parameters=self.parameters), SimpleNamespace(tp=1)
        engine = SimpleNamespace(optim=optim, parallelism_context=layout, pp_has_last_stage=True, own_labels=1)
        self.measurer = Measurer(engine, ALONE, device.index)

    def passes(self):
        self.reduction.before_passes(8, 1)
        for parameter in reversed(self.parameters):  # As FSDP does, in place of autograd.
            parameter.grad = torch.empty_like(parameter)
            for hook in parameter._post_accumulate_grad_hooks.values():
                hook(parameter)

    def reduce(self):
        one, me = torch.ones(1, device=self.device), Origin(0, "", "", [])
        self.reduction.own = Contribution(Offer(8, self.measurer.measure(one, one, me, []).measure, 0.0))
        assert self.reduction.exchange(Exchange("", False)).reduced
        self.peers.confirm()
        self.reduction.accept(alone=False)

    def step(self):
        self.passes()
        self.reduce()


@pytest.mark.parametrize(("flavor", "ranks", "backend"), [("8B", 8, "nccl"), ("70B", 32, "nccl"), ("8B", 8, "gloo")])
def test_what_a_healthy_step_costs_at_true_shapes(flavor, ranks, backend):
    shapes = llama3_shapes(flavor, ranks)
    size = 4 * sum(torch.Size(shape).numel() for shape in shapes)
    with simulated_gpu(values=False) as gpu, connected(gpu, 2, backend) as members:
        both = members.run(lambda peers, device: Replica(members.settings, peers, device, shapes))
        members.run(lambda _, device: both[device.index].step())
        with gpu.counting() as everyone, gpu.counting(device=0) as counts:
            members.run(lambda _, device: both[device.index].step())
    assert 60 <= len(everyone.collectives) / 2 <= 64 and not everyone.threads
    waits = [each for each in counts.synchronisations if each.thread != "gloo"]  # That one waits for the copies.
    assert len(waits) == 1 and counts.host_arithmetic < 100
    assert counts.to_host == {"pageable": 24} | ({"pinned": size} if backend == "gloo" else {})


def test_a_failure_does_not_double_the_buffer_on_the_gpu():
    shapes = llama3_shapes("8B", 8)
    size = 4 * sum(torch.Size(shape).numel() for shape in shapes)
    with simulated_gpu(values=False) as gpu, connected(gpu, 3) as members:
        three = members.run(lambda peers, device: Replica(members.settings, peers, device, shapes))
        members.run(lambda _, device: three[device.index].step())
        members.run(lambda _, device: three[device.index].passes(), only=[0, 1])
        members.peers[2].give_up()
        wait_until(lambda: not any(peers.intact for peers in members.peers), "the news")
        for number in (0, 1):
            with pytest.raises(PeerFailure):
                members.run(lambda _, device: three[device.index].reduce(), only=[number])
        members.connect(only=[0, 1])
        with gpu.counting(device=0) as counts:
            members.run(lambda _, device: three[device.index].reduce(), only=[0, 1])
    assert counts.peak["device"] == pytest.approx(3 * size, rel=0.01)  # The weights, their gradients, and one copy.


@pytest.mark.parametrize("fails", ["under way", "as it begins"])
def test_failures_over_gloo_strand_no_pinned_buffer_between_torchtitans_collections(gpu, fails):
    def fail(peers, _):
        first.passes()
        with pytest.raises(PeerFailure):
            first.mean.send(0.5)
            buffers.append(StorageWeakRef(first.mean._buffer.untyped_storage()))
            first.mean.finish()
        first.mean.abandon()
        peers.give_up()

    buffers = []
    gc.disable()
    try:
        with connected(gpu, 2, "gloo") as members:
            first, _ = members.run(Member)
            if fails == "as it begins":
                members.peers[0]._gloo._group.abort()
            failing = members.start(0, fail)
            if fails == "under way":
                wait_until(lambda: buffers, "the reduction")
                members.peers[1].give_up()
            failing.result(PATIENCE)
            wait_until(buffers[0].expired, "the end of the buffer", 20)
    finally:
        gc.enable()
