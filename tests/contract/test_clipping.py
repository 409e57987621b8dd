"""The clipping norm, on four real ranks over gloo, for gradients that are sharded as each parallelism shards them."""

import itertools
import math
import os
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchtitan.components.optim import GradientClipper

from tests import recipes
from tests.contract.test_recipes import built
from tests.harness import FORKS, PATIENCE
from titan_elastic.titan.clipping import RankOrderClipper

RANKS = 4
LAYOUTS = ["FSDP", "HSDP", "TP", "PP", "EP", "unsharded PP", "frozen stage", "partial", "bfloat16"]


def whole_gradients(stage):
    """The last is too short for every rank to have a part."""
    generator = torch.Generator().manual_seed(stage)
    return [torch.randn(shape, generator=generator) for shape in [(12, 8), (10, 6), (8, 4), (3,)]]


def lay_out(layout, line, square):
    """Gives this rank's parameters, the mesh of the pipeline if there is one, and the whole model's gradients."""
    inner, pipeline = square["inner"], {"PP": square["outer"], "frozen stage": square["outer"], "unsharded PP": line}
    stages, stage = (pipeline[layout].size(), pipeline[layout].get_local_rank()) if layout in pipeline else (1, 0)
    places = {
        "HSDP": [(square, [Replicate(), Shard(0)])] * 4,
        "TP": [(square, [Shard(0), Shard(1)])] * 2 + [(square, [Shard(0), Replicate()])] * 2,
        "EP": [(square, [Shard(1), Shard(0)])] * 2 + [(line, [Shard(0)]), (inner, [Shard(0)])],
        "PP": [(inner, [Shard(0)])] * 4,
        "frozen stage": [(inner, [Shard(0)])] * 4,
        "unsharded PP": [None] * 4,
    }.get(layout, [(line, [Shard(0)])] * 4)
    dtype, parameters = torch.bfloat16 if layout == "bfloat16" else torch.float32, []
    for whole, place in zip(whole_gradients(stage), places, strict=True):
        gradient = distribute_tensor(whole.to(dtype), *place, src_data_rank=None) if place else whole
        if layout == "partial":
            gradient = DTensor.from_local(whole / RANKS, line, [Partial()])
        parameters.append(torch.nn.Parameter(torch.zeros_like(gradient)))
        parameters[-1].grad = None if layout == "frozen stage" and stage else gradient
    trained = [whole for each in range(1 if layout == "frozen stage" else stages) for whole in whole_gradients(each)]
    context = SimpleNamespace(pp=stages, get_optional_mesh=lambda _: pipeline.get(layout))
    return parameters, context, [whole.to(dtype) for whole in trained]


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace:
            self.names.add(function.name().replace("_", ""))
        return function(*args, **kwargs or {})


def clip(clipper, layout, meshes, max_norm, poisoned=False):
    parameters, context, wholes = lay_out(layout, *meshes)
    if poisoned and dist.get_rank() == 2:
        parameters[0].grad.to_local()[0, 0] = math.nan
    with Collectives() as collectives:
        norm = clipper.Config().build().clip_grad_norm_(parameters, max_norm, parallelism_context=context)
    shards = [g.to_local() if isinstance(g, DTensor) else g for p in parameters if (g := p.grad) is not None]
    return SimpleNamespace(
        norm=norm.item(),
        shape=norm.shape,
        exact=math.sqrt(sum(whole.double().square().sum().item() for whole in wholes)),
        values=[value for shard in shards for value in shard.flatten().tolist()],
        all_reduces=any("allreduce" in name for name in collectives.names),
    )


def one_rank(rank, store, pipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=PATIENCE)}
        dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), **options)
        meshes = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    found = {
        layout: [clip(clipper, layout, meshes, 1.0) for clipper in (RankOrderClipper, GradientClipper)]
        for layout in LAYOUTS
    }
    found["small"] = clip(RankOrderClipper, "FSDP", meshes, 100.0)
    found["nan"] = clip(RankOrderClipper, "FSDP", meshes, 1.0, poisoned=True)
    dist.barrier()
    pipe.send(found)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store, pipes = str(tmp_path_factory.mktemp("clipping") / "store"), [FORKS.Pipe() for _ in range(RANKS)]
    processes = [FORKS.Process(target=one_rank, args=(rank, store, pipes[rank][1])) for rank in range(RANKS)]
    for process, (_, theirs) in zip(processes, pipes, strict=True):
        process.start()
        theirs.close()  # So that a crash shows as an error, and not as a hang.
    try:
        return [ours.recv() for ours, _ in pipes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_rank_gets_the_true_norm_and_torchtitans_gradients(ranks, layout):
    assert len({rank[layout][0].norm for rank in ranks}) == 1
    for ours, theirs in (rank[layout] for rank in ranks):
        assert ours.norm == pytest.approx(ours.exact, rel=2e-7) and ours.shape == ()
        assert ours.values == pytest.approx(theirs.values, rel=2e-2 if layout == "bfloat16" else 1e-6)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "partial"])
def test_no_sum_is_left_to_the_backend_as_torchtitan_leaves_it(ranks, layout):
    assert [[found.all_reduces for found in rank[layout]] for rank in ranks] == [[False, True]] * RANKS


def test_small_gradients_keep_their_bits_and_a_nan_on_one_rank_reaches_all(ranks):
    values = sorted(value for rank in ranks for value in rank["small"].values)
    assert values == sorted(value for whole in whole_gradients(0) for value in whole.flatten().tolist())
    assert all(math.isnan(rank["nan"].norm) for rank in ranks)


def alone(pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    meshes = init_device_mesh("cpu", (1,)), init_device_mesh("cpu", (1, 1), mesh_dim_names=("outer", "inner"))
    cases = itertools.product(["FSDP", "HSDP", "bfloat16"], [0.3, 1.0, 100.0])
    clippers = RankOrderClipper, GradientClipper
    pipe.send([[clip(clipper, layout, meshes, most) for clipper in clippers] for layout, most in cases])


def test_one_rank_gets_torchtitans_bits():
    ours, theirs = FORKS.Pipe()
    FORKS.Process(target=alone, args=(theirs,)).start()
    theirs.close()
    for found, expected in ours.recv():
        assert (found.norm, found.shape, found.values) == (expected.norm, expected.shape, expected.values)


class LargestEntryClipper(GradientClipper):
    @dataclass(kw_only=True, slots=True)
    class Config(GradientClipper.Config):
        norm_type: float = math.inf


def test_it_replaces_only_torchtitans_own_clipper_and_only_with_fault_tolerance():
    plain, own = recipes.plain(), recipes.plain()
    own.optim.gradient_clipper = LargestEntryClipper.Config(norm_type=1.0)
    assert type(built(plain).optim.gradient_clipper.build()) is RankOrderClipper
    assert type(built(plain, {"fault_tolerance.enable": False}).optim.gradient_clipper.build()) is GradientClipper
    assert built(own).optim.gradient_clipper == LargestEntryClipper.Config(norm_type=1.0)
