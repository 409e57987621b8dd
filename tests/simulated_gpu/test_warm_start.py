"""The throwaway step and the initialisers that wait, on the simulated device."""

import contextlib
import dataclasses
import os

import pytest
import torch

from tests import cards
from tests.integration.test_warm_start import COLD, SUPERVISED, before_passes, note, notes
from tests.simulated_gpu.replicas import faults_of
from tests.simulated_gpu.test_trainer import AS_ON_A_GPU, DILOCO, HOOKS, NCCL


def with_graphs():
    """Leaves TorchTitan its own wrappers and their checks. A replay runs the passes again, into the same gradients."""
    from torch.utils._pytree import tree_leaves
    from torchtitan.distributed import cuda_graph

    from titan_elastic.titan import cuda_graphs
    from titan_elastic.titan.trainer import ElasticEngine

    engines = []

    class Graph:
        def replay(self):
            (wrapper,), parameters = cuda_graph.cuda_graph_manager._wrappers, engines[0].optim.parameters
            captured = wrapper._gradient_state._captured_parameter_gradients
            if captured is None:  # The capture has computed, which a real one does not.
                return
            for kept, new in zip(tree_leaves(wrapper._output), tree_leaves(wrapper._fn(*wrapper._args)), strict=True):
                kept.copy_(new)
            for parameter, (_, gradient) in zip(parameters, captured, strict=True):
                gradient.copy_(parameter.grad)

    def capture(graph, **options):
        if engines and "enable_annotations" in options:
            note("captured", "before steps" if engines[0].warming_up else "in steps")
        return contextlib.nullcontext()

    def initialize(engine, real=ElasticEngine.initialize, **arguments):
        engines.append(engine)
        real(engine, **arguments)

    def restrict(config, settings, real=cuda_graphs.restrict):
        loader = dataclasses.replace(config.dataloader.loader, max_num_documents=8)
        config.dataloader = dataclasses.replace(config.dataloader, loader=loader, max_num_documents=8)
        return real(config, settings)

    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.graph_pool_handle = Graph, capture, object
    cuda_graph.get_kernel_annotations = dict
    ElasticEngine.initialize, cuda_graphs.restrict = initialize, restrict


def note_hashing():
    """Has the supervisor take this for a machine that compiles, and the trainer ask for the compiler's hashes."""
    from torch._inductor import codecache
    from triton.runtime.cache import triton_key

    from titan_elastic.titan import warm_up

    supervisor = os.getpid()

    def ask(_):
        note("triton's was there", bool(triton_key.cache_info().currsize))
        codecache.torch_key()

    codecache.build_code_hash = lambda *_: note("torch's by the supervisor", os.getpid() == supervisor)
    warm_up.ON_CPU = False
    before_passes(ask)


def test_a_supervisor_hashes_the_compiler_for_its_trainers(new_job):
    job = new_job(settings=SUPERVISED | {"training.steps": 1}, hooks=[(note_hashing,)]).run()
    assert notes(job, "torch's by the supervisor") == notes(job, "triton's was there") == [True]


def driver_after_preparing():
    from titan_elastic.titan import warm_up

    warm_up.prepare_for_forks()
    return cards.driver.started_in


@pytest.mark.soak
def test_what_a_supervisor_prepares_does_not_start_the_driver():
    with contextlib.closing(cards.Host()) as host:
        assert host.calls(driver_after_preparing, {"H100": (), "MI300X": ()}) == {"H100": None, "MI300X": None}


@pytest.mark.soak
def test_a_graph_is_captured_before_the_first_step_and_real_batches_fit_it(new_job):
    options = {"size": 2, "settings": AS_ON_A_GPU | NCCL | {"training.steps": 4}, "hooks": [*HOOKS, (with_graphs,)]}
    warm, cold = new_job("warm", **options).run(), new_job("cold", **options).run(settings=COLD)
    assert (notes(warm, "captured"), notes(cold, "captured")) == (["before steps"] * 2, ["in steps"] * 2)
    assert warm.digests() == cold.digests()
    assert not faults_of(warm), "\n".join(faults_of(warm))


@pytest.mark.soak
@pytest.mark.parametrize(("ranks", "more"), [(2, NCCL), (1, DILOCO)], ids=["sharded", "diloco"])
def test_initialisers_that_waited_draw_the_same_numbers_from_the_device(new_job, ranks, more):
    settings = AS_ON_A_GPU | more | {"training.steps": 8, "checkpoint.interval": 8}
    job = new_job(size=2, ranks=ranks, settings=settings, faults=["kill:0@6", "kill:1@6"], hooks=HOOKS)
    for replica in job.start_all():
        replica.wait()
    first = job.digests()
    job.run()
    assert job.events("replica.healed", step=0) and 4 in first and first.items() < job.digests().items()
    assert not faults_of(job), "\n".join(faults_of(job))
