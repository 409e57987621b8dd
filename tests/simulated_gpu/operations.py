"""Sees every tensor operation, decides where it runs, and checks and counts it."""

import contextlib
import functools
import threading

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu import hollow, streams
from tests.simulated_gpu.counts import Collective
from tests.simulated_gpu.machine import Machine, where
from tests.simulated_gpu.memory import CPU, Block, block_of, index_of, is_pinned, real_device, touch

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_DATA = {"_unsafe_view", "set_", "wait_tensor", "_wrap_tensor_autograd", "is_same_size", "is_set_to", "barrier"}
_NO_DATA |= {"record_grad_output_stream"}
_MOVES = {"copy_", "_foreach_copy_", "_to_copy", "clone", "cat", "stack", "fill_", "zero_", "_local_scalar_dense"}
_TAKES_HOST_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Operation:
    """What the schema of an operator says."""

    def __init__(self, function):
        schema, tags = function._schema, function.tags
        self.function, self.name = function, schema.name.partition("::")[2]
        has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, function.name())
        self.is_composite = function.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU")
        self.is_collective = function.namespace == "c10d"
        self.no_data = function.is_view or torch.Tag.inplace_view in tags or self.name in _NO_DATA
        self.no_data |= function.namespace in ("prim", "profiler")
        self.takes_device = any(argument.name == "device" for argument in schema.arguments)
        self.is_factory = self.takes_device and self.name != "_to_copy"
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.tells_host = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
        self.allocates = any(result.alias_info is None for result in schema.returns)
        self._written = [(n, a.name) for n, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
        if self.is_collective and self.name != "send":  # Their schemas do not say so.
            self._written = [(0, "")]

    def written(self, args, kwargs):
        return [args[number] if number < len(args) else kwargs.get(name) for number, name in self._written]

    def returned(self, args, kwargs):
        """Gives what an operation that allocates nothing returns."""
        results = self.written(args, kwargs)[: len(self.function._schema.returns)]
        return tuple(results) if len(results) > 1 else results[0] if results else None


_operation = functools.cache(Operation)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class _Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # It would take seconds to import.

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        gpu, kwargs = Machine.current, kwargs or {}
        faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if gpu is None or faking or not isinstance(function, torch._ops.OpOverload):
            return function(*args, **kwargs)
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # A DTensor comes back with its local tensors.
        operation = _operation(function)
        if operation.is_composite:
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return function._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        if operation.no_data:
            return _without_data(gpu, operation, args, kwargs)
        if operation.name == "_foreach_copy_" and len({index_of(t) for t in tensors_in(args)}) > 1:
            for pair in zip(*args[:2], strict=True):
                _dispatch(gpu, _operation(torch.ops.aten.copy_.default), (*pair, *args[2:]), kwargs)
            return None
        return _dispatch(gpu, operation, args, kwargs)


_watched = threading.local()


def watch_this_thread():
    """Dispatch modes belong to a thread. This one does nothing while there is no simulation."""
    if not getattr(_watched, "yes", False):
        _watched.yes = True
        torch._C._push_on_torch_dispatch_stack(_Mode())


def release_this_thread():
    _watched.yes = False
    torch._C._pop_torch_dispatch_stack(None)


def _without_data(gpu, operation, args, kwargs):
    if operation.name == "set_" and len(pair := tensors_in(args)) == 2:
        _common_device(gpu, operation, pair, pair)
    result = operation.function(*args, **kwargs)
    if operation.name == "resize_" and (block := block_of(result)):
        block.resize(result.untyped_storage().nbytes())
    return result


def _dispatch(gpu, operation, args, kwargs):
    tensors, named = tensors_in([args, list(kwargs.values())]), kwargs.get("device")
    if named is not None and named.type == "cuda":
        kwargs = kwargs | {"device": CPU}
    if (named and named.type == "meta") or (not named and any(real_device(tensor) != CPU for tensor in tensors)):
        return operation.function(*args, **kwargs)
    if pinned := bool(kwargs.get("pin_memory")):
        kwargs = kwargs | {"pin_memory": False}
    written = tensors_in(operation.written(args, kwargs))
    is_named = named is not None and (named.type == "cuda" or gpu.thread.names_device or pinned)
    guesses = [block for tensor in tensors if (block := block_of(tensor)) and block.guessed]
    if len(guesses) == len(tensors) and not is_named and not operation.is_collective:
        result = _run(gpu, operation, args, kwargs, tensors)
        _tag(gpu, result, tensors, guesses[0].guess if guesses else gpu.thread.last_used, guessed=True)
        return result
    if guesses:
        known = [tensor for tensor in tensors if block_of(tensor) not in guesses]
        indices = [index_of(tensor) for tensor in known if tensor.dim() or index_of(tensor) is not None]
        for block in guesses:
            block.settle(indices[0] if indices else block.guess)

    if operation.name == "copy_":
        source, target = index_of(args[1]), index_of(args[0])
    else:
        source = _common_device(gpu, operation, tensors, written)
        target = (gpu.index(named) if named.type == "cuda" else None) if is_named else source
    gpu.thread.last_used = target
    if operation.is_factory:
        source, tensors = target, []
    if operation.is_collective:
        _count_collective(gpu, operation, args, tensors, source)
    if source is None and target is None:
        return _on_host(gpu, operation, args, kwargs, tensors, written, pinned)
    return _on_device(gpu, operation, args, kwargs, tensors, written, source, target)


def _common_device(gpu, operation, tensors, written):
    if operation.name in _TAKES_HOST_INDICES and index_of(tensors[0]) is not None:
        tensors = [t for t in tensors if t.is_floating_point() or index_of(t) is not None]
    found = {index_of(t) for t in tensors if t.dim() or index_of(t) is not None} | set(map(index_of, written))
    if len(found) > 1:
        names = " and ".join(sorted("cpu" if index is None else f"cuda:{index}" for index in found))
        refuse(gpu, f"Expected all tensors to be on the same device, but {operation.name} found {names}")
    return next(iter(found), None)


def refuse(gpu, message, error=RuntimeError):
    """Raises what CUDA would. It is a fault too, since the product may catch it."""
    gpu.fault(f"mixed devices: {message}, at {where()}")
    raise error(message)


def _count_collective(gpu, operation, args, tensors, index):
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    if (kind := "cpu" if index is None else "cuda") not in [device.type for device in group._device_types]:
        refuse(gpu, f"No backend type associated with device type {kind}")
    for counts in gpu.counters():
        counts.collectives.append(Collective(group.name(), operation.name.strip("_"), tensors[-1].nbytes))


def _on_host(gpu, operation, args, kwargs, tensors, written, pinned):
    with gpu.lock:
        _touch_all(operation, tensors, written, None)
    result = _run(gpu, operation, args, kwargs, tensors)
    made = _tag(gpu, result, tensors, None, pinned=pinned)
    converts = operation.name != "_foreach_copy_" and len({tensor.dtype for tensor in tensors + made}) > 1
    if not operation.is_collective and not operation.is_factory and (operation.name not in _MOVES or converts):
        elements = max(sum(t.numel() for t in tensors_in(part)) for part in (*args, written, made))
        with gpu.lock:
            for counts in gpu.counters():
                counts.host_arithmetic += elements
    return result


def _on_device(gpu, operation, args, kwargs, tensors, written, source, target):
    gpu.own_device()
    stream = streams.current_stream(target if source is None else source)
    crosses = None in (source, target)
    non_blocking = kwargs.get("non_blocking", operation.name == "copy_" and len(args) > 2 and args[2])
    # A copy to the host that allocates its result pins that, if it is not to block.
    pinned = crosses and (any(map(is_pinned, tensors)) if written or source is None else non_blocking)
    blocks = crosses and not (non_blocking and (pinned or source is None))
    if operation.tells_host:  # Indexing tells the host something only if it has a mask to count.
        blocks = operation.name != "index" or any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if blocks:
        streams.synchronize(gpu, stream.clock, "a blocking copy" if crosses else operation.name)
    elif operation.is_collective or (written and operation.allocates):
        streams.wait_for(gpu, dict(stream.clock))  # These cannot be put off.

    with gpu.lock:
        stream.issue()
        _touch_all(operation, tensors, written, stream)
        with _device_generator(gpu, stream.device_index) if operation.is_random else contextlib.nullcontext():
            if not blocks and streams.is_held_up(gpu, stream.clock):
                result = _put_off(gpu, operation, args, kwargs, tensors, stream)
            else:
                result = _run(gpu, operation, args, kwargs, tensors)
        made = _tag(gpu, result, tensors, target, pinned=pinned and target is None)
        for tensor in made if "empty" not in operation.name else ():
            touch(tensor, stream, True, operation.name)
        if blocks:
            streams.merge(gpu.host_clock, stream.clock)
        for counts in gpu.counters() if crosses else ():
            copied = counts.to_host if target is None else counts.to_device
            copied["pinned" if pinned else "pageable"] += (made or written)[0].nbytes
    return result


def _touch_all(operation, tensors, written, stream):
    writes = set(map(id, written))
    for tensor in tensors:
        touch(tensor, stream, id(tensor) in writes, operation.name)


def _run(gpu, operation, args, kwargs, tensors):
    return operation.function(*args, **kwargs) if gpu.values else hollow.run(operation, args, kwargs, tensors)


def _put_off(gpu, operation, args, kwargs, tensors, stream):
    """Queues an operation behind a collective. One that allocates runs now as well, on stale values, for the shapes."""

    def keep(tensor):  # Pageable memory is read before the call returns.
        return tensor.data if index_of(tensor) is not None or is_pinned(tensor) else tensor.clone()

    result = _run(gpu, operation, args, kwargs, tensors) if operation.allocates else operation.returned(args, kwargs)
    if operation.is_factory or (not gpu.values and hollow.any_large(tensors)):
        return result
    kept_args, kept_kwargs = tree_map_only(torch.Tensor, keep, (args, kwargs))
    outputs = [tensor.data for tensor in tensors_in(result)] if operation.allocates else []

    def run():
        values = operation.function(*kept_args, **kept_kwargs)
        for output, value in zip(outputs, tensors_in(values), strict=False):
            output.copy_(value)

    gpu.queued.append(streams.Queued(stream, dict(stream.clock), run))
    return result


def _tag(gpu, result, tensors, index, **options):
    """Tags the storages that an operation allocated, and gives their tensors."""
    made = [tensor for tensor in tensors_in(result) if real_device(tensor) == CPU and block_of(tensor) is None]
    if made:
        old = {id(tensor.untyped_storage()) for tensor in tensors}
        made = [tensor for tensor in made if id(tensor.untyped_storage()) not in old]
    for tensor in made:
        if block_of(tensor) is None:
            Block(gpu, tensor.untyped_storage(), index, **options)
    return made


@contextlib.contextmanager
def _device_generator(gpu, index):
    """Draws from a seed and an offset, as CUDA does, and leaves the host's generator alone."""
    seed, offset = gpu.random.get(index, (0, 0))
    gpu.random[index] = seed, offset + 4
    before = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((seed, offset)) % 2**32)
    try:
        yield
    finally:
        torch.default_generator.set_state(before)
