"""Replacements for the parts of `torch.Tensor`, and the factories, that C++ would answer for a CPU tensor."""

import contextlib
import functools

import torch
from torch.utils._device import _device_constructors

from tests.simulated_gpu import streams
from tests.simulated_gpu.machine import Machine
from tests.simulated_gpu.memory import CPU, block_of, index_of, is_pinned, local, real_device, touch
from tests.simulated_gpu.operations import refuse, watch_this_thread

_Base = torch._C.TensorBase
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_FACTORIES = "empty empty_strided zeros ones full arange linspace eye rand randn randint randperm scalar_tensor"
_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like randint_like"
_NEW = "new_empty new_empty_strided new_zeros new_ones new_full"


def replacements():
    """Gives triples of an owner, a name and what replaces it."""
    _device_constructors()  # `with torch.device(...)` must remember the real ones.
    yield from ((torch, name, _from_data(getattr(torch, name))) for name in _FROM_DATA)
    yield from ((torch, name, _factory(getattr(torch, name), always=True)) for name in _FACTORIES.split())
    yield from ((torch, name, _factory(getattr(torch, name))) for name in _LIKE.split())
    yield from ((torch.Tensor, name, _factory(getattr(_Base, name))) for name in _NEW.split())
    methods = {
        "device": property(_device),
        "is_cuda": property(lambda self: self.device.type == "cuda"),
        "is_cpu": property(lambda self: self.device.type == "cpu"),
        "get_device": lambda self: -1 if index_of(self) is None else index_of(self),
        "to": _to,
        "cpu": lambda self, **options: _to(self, CPU, **options),
        "cuda": lambda self, device=None, **options: _to(self, Machine.current.index(device), **options),
        "new_tensor": lambda self, data, **options: torch.tensor(
            data, **{"dtype": self.dtype, "device": self.device} | options
        ),
        "is_pinned": is_pinned,
        "pin_memory": lambda self: torch.empty_like(self, device=CPU, pin_memory=True).copy_(self),
        "record_stream": lambda self, stream: block_of(local(self)).recorded.add(stream),
        "numpy": _numpy,
        "tolist": lambda self: _Base.tolist(_read_by_host(self.cpu(), "tolist")),
        "__deepcopy__": _deepcopy,
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    }
    yield from ((torch.Tensor, name, method) for name, method in methods.items())
    yield torch.UntypedStorage, "resize_", _resize_storage
    yield torch._C, "_group_tensors_by_device_and_dtype", _group_tensors


def _device(self):
    index = index_of(self)
    return real_device(self) if index is None else torch.device("cuda", index)


@contextlib.contextmanager
def _naming_device():
    watch_this_thread()
    thread = Machine.current.thread
    before, thread.names_device = thread.names_device, True
    try:
        yield
    finally:
        thread.names_device = before


def _factory(real, always=False):
    @functools.wraps(real)
    def make(*args, **options):
        if Machine.current is None or not (always or options.get("device") is not None):
            return real(*args, **options)
        with _naming_device():
            return real(*args, **options)

    return make


def _from_data(real):
    @functools.wraps(real)
    def make(data, *args, device=None, **options):
        if Machine.current is None:
            return real(data, *args, device=device, **options)
        if device is None and not isinstance(data, torch.Tensor):
            device = torch.get_default_device()
        if device is None or torch.device(device).type == "meta":
            return real(data, *args, device=device, **options)
        pinned, requires_grad = options.pop("pin_memory", False), options.pop("requires_grad", False)
        made = real(data, *args, device=CPU, **options).to(device)
        made = made.pin_memory() if pinned else made
        return made.requires_grad_() if requires_grad else made

    return make


def _to(self, *args, copy=False, **options):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **options)
    options = {"dtype": dtype or self.dtype, "non_blocking": non_blocking}
    options |= {"memory_format": memory_format} if memory_format else {}
    if device is not None and device.type == "cuda":
        device = torch.device("cuda", Machine.current.index(device))
    if device is None or device == self.device:
        return _Base.to(self, copy=copy, **options)
    with _naming_device():
        return _Base.to(self, device=device, copy=True, **options)


def _read_by_host(tensor, name):
    with Machine.current.lock:
        touch(tensor, None, False, name)
    return tensor


def _numpy(self, *, force=False):
    if index_of(self) is not None and not force:
        refuse(Machine.current, f"can't convert {self.device} device type tensor to numpy", TypeError)
    return _Base.numpy(_read_by_host(self.cpu(), "numpy"), force=force)


def _deepcopy(self, memo, real=torch.Tensor.__deepcopy__):
    if type(self) is not torch.Tensor or real_device(self) != CPU:
        return real(self, memo)
    return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))


def _make_wrapper_subclass(*args, **options):
    if options.get("device") is not None and torch.device(options["device"]).type == "cuda":
        options["device"] = CPU
    return _Base._make_wrapper_subclass(*args, **options)


def _resize_storage(self, size):
    """FSDP frees and allocates its unsharded parameters so."""
    gpu, block = Machine.current, getattr(self, "_simulated", None)
    if block and block.stream:
        streams.wait_for(gpu, dict(block.stream.clock))  # What was put off must not find its memory gone.
    if self.resizable() or gpu.values:
        torch._C.StorageBase.resize_(self, size)
    if block:
        block.resize(size)
    return self


def _group_tensors(lists, with_indices=False):
    groups = {}
    for number, first in enumerate(lists[0]):
        grouped, indices = groups.setdefault((first.device, first.dtype), ([[] for _ in lists], []))
        indices += [number] if with_indices else []
        for group, tensors in zip(grouped, lists, strict=True):
            group += tensors[number : number + 1]
    return groups
