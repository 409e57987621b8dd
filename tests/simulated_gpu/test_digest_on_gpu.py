"""The digest, the test for non-finite values and the clipping norm, on the simulated GPU."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard

from tests.simulated_gpu import llama3_shapes, one_rank_of, simulated_gpu
from titan_elastic.runtime import staging
from titan_elastic.runtime.devices import Event
from titan_elastic.runtime.state import all_finite, digest_of

PIECE = 1 << 16


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(staging, "PIECE_BYTES", PIECE)


def some_tensors():
    generator = torch.Generator().manual_seed(0)
    large = torch.randn(300, 301, generator=generator)
    odd = torch.randn(40001, generator=generator).bfloat16()
    return {"large": large, "turned": large.T, "odd": odd, "step": torch.tensor(3.0), "none": torch.ones(0, 4)}


@pytest.mark.parametrize("place", ["device", "pageable", "pinned", "mixed"])
def test_a_digest_is_the_same_wherever_the_tensors_lie(gpu, small_pieces, place):
    expected = digest_of(some_tensors().items())
    move = {
        "device": lambda _, tensor: tensor.to(gpu.device),
        "pageable": lambda _, tensor: tensor,
        "pinned": lambda _, tensor: tensor.pin_memory(),
        "mixed": lambda name, tensor: tensor if name in ("step", "odd") else tensor.to(gpu.device),
    }[place]
    tensors = {name: move(name, tensor) for name, tensor in some_tensors().items()}
    with gpu.counting() as counts:
        assert digest_of(tensors.items(), device=gpu.device) == expected
    staged = sum(tensor.nbytes for tensor in tensors.values() if tensor.is_cpu and tensor.numel() > 1)
    assert (counts.to_device["pinned"], counts.to_device["pageable"]) == (staged, 0)
    assert 0 < sum(counts.to_host.values()) <= 8 * len(tensors)
    assert digest_of(tensors.items()) == expected


def test_a_pinned_buffer_that_is_filled_again_too_early_is_caught(gpu, small_pieces, monkeypatch):
    monkeypatch.setattr(Event, "has_passed", lambda _: True)
    digest_of(some_tensors().items(), device=gpu.device)
    assert any(fault.startswith("race") for fault in gpu.take_faults())


@pytest.mark.parametrize("on_device", [True, False])
@pytest.mark.parametrize("name", ["large", "odd", "step"])
def test_an_infinity_or_a_nan_is_found_and_a_sum_that_overflows_is_not(gpu, small_pieces, name, on_device):
    tensors = some_tensors() | {"huge": torch.full((40000,), 3e38), "counts": torch.arange(3)}
    tensors = {key: tensor.to(gpu.device) if on_device else tensor for key, tensor in tensors.items()}
    assert all_finite(tensors.values(), device=gpu.device)
    for bad in (math.inf, -math.inf, math.nan):
        tensors[name].view(-1)[-1:].fill_(bad)
        assert not all_finite(tensors.values(), device=gpu.device)


@pytest.mark.parametrize(
    ("flavor", "ranks", "moments"), [("8B", 8, 2), ("70B", 64, 0), pytest.param("70B", 64, 2, marks=pytest.mark.soak)]
)
def test_at_true_shapes_a_digest_waits_once_and_copies_under_a_megabyte(flavor, ranks, moments):
    with simulated_gpu(values=False) as gpu:
        weights = [torch.empty(shape, device=gpu.device) for shape in llama3_shapes(flavor, ranks)]
        step = torch.zeros((), device=gpu.device)
        tensors = {f"{n}.{kind}": w for n, w in enumerate(weights) for kind in range(1 + moments)}
        tensors |= {f"{n}.step": step for n in range(len(weights)) if moments}
        assert sum(tensor.nbytes for tensor in tensors.values()) > 4e9 * (1 + moments)
        for examine in (lambda: digest_of(tensors.items()), lambda: all_finite(tensors.values())):
            with gpu.counting() as counts:
                examine()
            assert len(counts.synchronisations) == 1
            assert sum(counts.to_host.values()) <= 8 * len(tensors) < 1e6
            assert not counts.to_device and not counts.host_arithmetic
            assert counts.peak["device"] - sum(weight.nbytes for weight in weights) < 3 * staging.PIECE_BYTES


def test_clipping_makes_one_collective_and_never_waits_for_the_device(gpu):
    pytest.importorskip("torchtitan")
    from titan_elastic.titan.clipping import RankOrderClipper

    with one_rank_of(gpu, 8) as mesh:
        shards = [torch.ones(2, 3, device=gpu.device) for _ in range(5)]
        parameters = [torch.nn.Parameter(DTensor.from_local(shard, mesh, [Shard(0)])) for shard in shards]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        with gpu.counting() as counts:
            clipper = RankOrderClipper.Config().build()
            norm = clipper.clip_grad_norm_(parameters, 1.0, parallelism_context=SimpleNamespace(pp=1))
    assert norm.device == gpu.device and len(counts.collectives) == 1
    assert not (counts.synchronisations or counts.to_host or counts.to_device)
