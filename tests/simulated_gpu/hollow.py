"""Operations without values. A large tensor gets address space that is never touched, and so takes no memory.

Small tensors keep their values, so that notes and votes still travel. What is computed from a large one is zero.
"""

import mmap

import torch
from torch._C._distributed_c10d import FakeWork
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 1 << 16
"""In elements."""
_MAP_NORESERVE = 0x4000


def any_large(tensors):
    return any(tensor.numel() > LARGE for tensor in tensors)


def run(operation, args, kwargs, tensors):
    function = operation.function
    if operation.is_collective:
        if not any_large(tensors):
            return function(*args, **kwargs)
        return FakeWork().boxed() if len(function._schema.returns) == 1 else (args[0], FakeWork().boxed())
    if not any_large(tensors) and not operation.takes_device:
        return function(*args, **kwargs)
    if not operation.allocates:
        return operation.returned(args, kwargs)
    meta = tree_map_only(torch.Tensor, lambda t: torch.empty_strided(*_layout(t), dtype=t.dtype, device="meta"), args)
    try:
        shapes = function(*meta, **kwargs | ({"device": torch.device("meta")} if operation.takes_device else {}))
    except (NotImplementedError, RuntimeError):  # Its result's shape depends on values.
        return function(*args, **kwargs)
    if not any_large([*tensors, *(leaf for leaf in tree_leaves(shapes) if isinstance(leaf, torch.Tensor))]):
        return function(*args, **kwargs)
    return tree_map_only(torch.Tensor, _allocate, shapes)


def _layout(tensor):
    return tensor.shape, tensor.stride()


def _allocate(like):
    size = like.untyped_storage().nbytes()
    if size < 1 << 20:
        made = torch.empty_strided(*_layout(like), dtype=like.dtype, device="cpu")
        return made if like.numel() > LARGE else made.zero_()
    # Once malloc's neighbouring blocks add up to more than the machine has, the kernel refuses every fork.
    space = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    storage = torch.frombuffer(space, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, *_layout(like))
