"""A small network under plain FSDP2, and its batches."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LAYERS, ROWS = 8, 32


class Layer(torch.nn.Linear):
    def forward(self, inputs):
        return inputs + torch.tanh(super().forward(inputs))


def new_model(width):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Layer(width, width) for _ in range(LAYERS)))


def new_optimizer(model):
    """Its state is there from the start, so that a heal has tensors to fill."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-4, weight_decay=0)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def loss_of(model, width, step, replica, rank):
    generator = torch.Generator().manual_seed((step * 100 + replica) * 100 + rank)
    inputs = torch.randn(ROWS, width, generator=generator).to(next(model.parameters()).device)
    inputs = inputs.repeat(int(os.environ.get("ROWS", ROWS)) // ROWS, 1)  # To draw more would outlast a GPU's step.
    return (model(inputs) - inputs.flip(1)).square().mean()


def tensors_of(model, optimizer):
    """This rank's shards, not copied."""
    tensors = dict(model.named_parameters())
    for name, parameter in model.named_parameters():
        tensors |= {f"optimizer.{name}.{key}": value for key, value in optimizer.state[parameter].items()}
    with torch.no_grad():
        return {name: (t.to_local() if hasattr(t, "to_local") else t).detach() for name, t in tensors.items()}


def shard_on_device(model):
    """Builds the replica's own process group, and shards the model over it. Gives the device."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        # NCCL refuses two ranks on one GPU of one host, so each process claims a host of its own.
        os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(device)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(dist.Backend.default_device_backend_map[device.type])
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return device
