"""A simulated GPU, on which the product's GPU branches run unchanged on a CPU, and are checked.

    def test_a_copy_is_read_after_its_event(gpu):                # The fixture is `with simulated_gpu() as gpu`.
        values = torch.ones(8, device=gpu.device)                # cuda:0
        stage = host_buffer(8, torch.float32, gpu.device)
        with gpu.counting() as counts:                           # See `Counts`.
            stage.copy_(values, non_blocking=True)
            Event(gpu.device).synchronize()                      # Without this, the test fails with a race.
        assert stage.sum() == 8 and counts.to_host == {"pinned": 32} and len(counts.synchronisations) == 1

    def test_members_add_up(gpu):
        def member(peers, device):                               # In a thread of its own, on cuda:N.
            peers.add_up(values := torch.ones(8, device=peers.device))
            return values.tolist()

        with connected(gpu, 2, "nccl") as members:               # Or "gloo".
            assert members.run(member) == [[2.0] * 8] * 2

    def test_at_true_shapes():
        with simulated_gpu(values=False) as gpu:                 # Large tensors take no memory and no time.
            shards = [torch.empty(shape, device=gpu.device) for shape in llama3_shapes("70B", ranks=8)]

Leaving the block raises `Faults` if there was a race, a mix of devices, a thread with no `set_device`, or a collective
on which the members differ. A test that plants one calls `gpu.take_faults()`. Every test in this folder has the marker
`simulated_gpu`. `one_rank_of(gpu, ranks)` gives a device mesh for `fully_shard`.

A device tensor is a CPU tensor whose storage is tagged, and `torch.cuda` is replaced. Operations run at once, unless
their stream is behind a collective that a member has not joined. So a race is found from the order that the program
asked for, never from timing. What the simulation cannot see:

- Order among host threads. What one has waited for counts as known to all. What it learnt from a `query` counts once
  it has set an event or a future, put into a queue, or ended.
- Use of a NumPy view after `.numpy()` made it, except by a socket, and `torch.save` or pickle of a device tensor.
- A thread that is older than the simulation, until it makes or moves a tensor or calls `torch.cuda`.
- Autograd's own thread. The backward pass runs in its caller's thread, from its caller's stream.
- Kernels. Arithmetic is the CPU's.
"""

from tests.simulated_gpu.counts import Counts
from tests.simulated_gpu.machine import Faults
from tests.simulated_gpu.members import connected
from tests.simulated_gpu.models import llama3_shapes, one_rank_of
from tests.simulated_gpu.patches import simulated_gpu

__all__ = ["Counts", "Faults", "connected", "llama3_shapes", "one_rank_of", "simulated_gpu"]
