"""Llama 3's true shapes, and one rank of a replica for FSDP2."""

import contextlib

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

_SIZES = {"8B": (4096, 14336, 32), "70B": (8192, 28672, 80)}
_VOCABULARY, _KEYS = 128256, 1024


def llama3_shapes(flavor, ranks=1):
    """Gives the shape of one rank's shard of each parameter, in the model's order."""
    dim, hidden, depth = _SIZES[flavor]
    attention = [(dim, dim), (_KEYS, dim), (_KEYS, dim), (dim, dim)]
    layer = [*attention, (hidden, dim), (dim, hidden), (hidden, dim), (dim,), (dim,)]
    whole = [(_VOCABULARY, dim), *layer * depth, (dim,), (_VOCABULARY, dim)]
    return [(rows // ranks, *rest) for rows, *rest in whole]


@contextlib.contextmanager
def one_rank_of(gpu, ranks):
    """Gives a device mesh in which this process is rank 0. The other ranks do not exist, and send no true values."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    try:
        yield init_device_mesh(gpu.device.type, (ranks,))
    finally:
        dist.destroy_process_group()
