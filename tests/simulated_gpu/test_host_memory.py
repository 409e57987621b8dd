"""Pinned copies of a GPU's tensors."""

import torch

from tests.simulated_gpu import llama3_shapes, simulated_gpu
from titan_elastic.runtime.host_memory import host_tensors
from titan_elastic.titan.checkpoints import dcp


def test_pinned_tensors_take_their_own_size_and_not_the_next_power_of_two():
    layouts = {number: (shape, torch.float32) for number, shape in enumerate(llama3_shapes("8B", ranks=8))}
    with simulated_gpu(values=False) as gpu:
        tensors = host_tensors(layouts, gpu.device).values()
        assert all(tensor.is_pinned() for tensor in tensors)
        assert gpu.counts.peak["pinned"] < 1.01 * sum(tensor.nbytes for tensor in tensors)


def test_a_pinned_stage_waits_once_and_gives_dcp_nothing_to_clone(gpu):
    values = {"a": torch.randn(3, 101), "b": torch.randn(7).bfloat16(), "c": torch.tensor(5)}
    on_host = {"random": torch.ones(3), "empty": torch.ones(0, 2)}
    tensors = {name: tensor.to(gpu.device) for name, tensor in values.items()} | on_host
    stage = dcp.Stage(pinned=True)
    first = stage.copy(tensors)
    with gpu.counting() as counts:
        copies = stage.copy(tensors)
    torch.testing.assert_close(copies, values | on_host, rtol=0, atol=0)
    assert len(counts.synchronisations) == 1 and not counts.to_host["pageable"]
    assert all(copy.untyped_storage().nbytes() == copy.nbytes for copy in copies.values())
    assert copies["a"].data_ptr() == first["a"].data_ptr()
