"""Stands in for `torch.distributed.ProcessGroupNCCL`. Members are threads or processes, and talk over loopback.

As with NCCL, a collective runs on the group's own stream, or without `asyncOp` on the caller's. A member's death tells
the others nothing: what is behind the collective stays there until `abort`.
"""

import _thread
import contextlib
import ctypes
import math
import os
import pickle
import queue
import socket
import weakref
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simulated_gpu import hollow, streams
from tests.simulated_gpu.counts import Collective
from tests.simulated_gpu.machine import Machine, where
from tests.simulated_gpu.memory import block_of, index_of, touch
from tests.simulated_gpu.operations import refuse
from titan_elastic.job.peer_server import hang_up

_REDUCTIONS = {"SUM": torch.add, "MAX": torch.maximum, "MIN": torch.minimum}


class Work(dist.Work):
    def __init__(self, queued, tensors):
        super().__init__()
        self._queued, self._tensors = queued, tensors

    def wait(self, timeout=None):
        """Orders the current stream, and returns at once. The tensors were kept from the allocator until now."""
        stream = self._queued.stream
        streams.current_stream(stream.device).wait_event(self._queued)
        for tensor in self._tensors:
            block_of(tensor).recorded.discard(stream)
        self._tensors = []
        return True

    def is_completed(self):
        return streams.query(self._queued.stream.gpu, self._queued.clock)


class ProcessGroupNCCL:
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.config = SimpleNamespace()

    def __init__(self, store, rank, size, options=None):
        self.gpu, self.rank, self.size, self.options = Machine.current, rank, size, options
        self.environment = {name: value for name, value in os.environ.items() if name.startswith("TORCH_NCCL_")}
        self.aborted = False
        self.stream = None
        self._store, self._links = store, {}
        self._issued = queue.SimpleQueue()
        self._inboxes = {peer: queue.SimpleQueue() for peer in range(size) if peer != rank}
        self.gpu.nccl_groups.append(self)

    def _set_sequence_number_for_group(self):
        pass

    def eager_connect_single_device(self, device):
        """Blocks until every member has come."""
        self.stream = streams.Stream(device, name=f"NCCL's stream on {device}")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._store.set(f"port/{self.rank}", str(listener.getsockname()[1]))
            listener.settimeout(self._store.timeout.total_seconds())
            for peer in range(self.rank):
                self._links[peer] = socket.create_connection(("127.0.0.1", int(self._store.get(f"port/{peer}"))))
                self._links[peer].sendall(bytes([self.rank]))
            for _ in range(self.rank + 1, self.size):
                link = listener.accept()[0]
                self._links[link.recv(1)[0]] = link
        # These threads stand for the card, so they are neither counted nor watched.
        for peer, link in self._links.items():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _thread.start_new_thread(self._listen, (peer,))
        _thread.start_new_thread(self._work, ())

    def abort(self):
        with self.gpu.lock:
            self.aborted = True
            for inbox in [self._issued, *self._inboxes.values()]:
                inbox.put(None)
            for link in list(self._links.values()):
                hang_up(link)
            # The collectives under way end, and leave garbage.
            for queued in [queued for queued in self.gpu.queued if not queued.run and queued.group is self]:
                queued.run = queued.spoil
            streams.finish(self.gpu, None)

    shutdown = abort

    def allreduce(self, tensors, options=None):
        kind = getattr(options, "reduceOp", options or dist.ReduceOp.SUM)
        reduce = _REDUCTIONS[getattr(kind, "op", kind).name]

        def combine(parts):
            total = parts[0]
            for part in parts[1:]:
                total = reduce(total, part)
            return [total]

        return self._issue("allreduce", tensors[0], tensors, combine, options)

    def allgather(self, outputs, inputs, options=None):
        return self._issue("allgather", inputs[0], outputs[0], list, options)

    def broadcast(self, tensors, options):
        return self._issue("broadcast", tensors[0], tensors, lambda parts: [parts[options.rootRank]], options)

    def alltoall_base(self, output, tensor, output_sizes, input_sizes, options=None):
        if not output_sizes and not input_sizes:  # As torch does with a nonblocking communicator.
            raise RuntimeError("NCCL Error 7: NCCL operation in progress")
        assert (sum(input_sizes), sum(output_sizes)) == (len(tensor), len(output)), "the sizes do not add up"
        sent, expected = ([size * math.prod(tensor.shape[1:]) for size in each] for each in (input_sizes, output_sizes))

        def rows(parts):
            if [len(part) for part in parts] != expected:
                self.gpu.fault(f"members differ: {[len(part) for part in parts]} values come, against {expected}")
            return [torch.cat(parts)]

        return self._issue("alltoall_base", tensor, [output], rows, options, sent)

    def _issue(self, name, tensor, outputs, combine, options, sent=None):
        """`sent` is how many of the tensor's values go to each member in turn. Otherwise each gets all."""
        gpu, tensors = self.gpu, [tensor, *outputs]
        if {index_of(each) for each in tensors} != {self.stream.device_index}:
            refuse(gpu, f"NCCL's {name} on {self.stream.device} was given tensors on {[t.device for t in tensors]}")
        if not tensor.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        gpu.own_device()
        with gpu.lock:
            if self.aborted:
                raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}")
            callers = streams.current_stream(self.stream.device)
            stream = self.stream if getattr(options, "asyncOp", True) else callers
            stream.wait_stream(callers)
            stream.issue()
            for number, each in enumerate(tensors):
                touch(each, stream, number > 0, name)
                block_of(each).recorded.update({stream} - {callers})
            for counts in gpu.counters():
                counts.collectives.append(Collective("nccl", name, tensor.nbytes))
            has_values = gpu.values or not hollow.any_large(tensors)
            kept = [each.data for each in tensors] if has_values else []
            queued = streams.Queued(stream, dict(stream.clock))
            queued.group = self
            queued.spoil = lambda: [out.fill_(torch.nan if out.is_floating_point() else 85) for out in kept[1:]]
            gpu.queued.append(queued)
            what = f"{name} of {'some' if sent else tensor.numel()} {tensor.dtype}"
            self._issued.put((queued, what, where(), kept, combine, sent))
        return None if stream is callers else Work(streams.Queued(stream, queued.clock), tensors)

    def _listen(self, peer):
        broken = contextlib.suppress(OSError, EOFError, pickle.UnpicklingError)
        with broken, self._links[peer] as link, link.makefile("rb") as file:
            while True:
                self._inboxes[peer].put(pickle.load(file))

    def _work(self):
        while not self.aborted and self._join(self._issued.get()):
            pass

    def _join(self, issued):
        """Runs a collective once its stream has reached it. Gives False if that will never end by itself."""
        if issued is None:
            return False
        gpu, (queued, what, place, kept, combine, sent) = self.gpu, issued
        with gpu.lock:
            gpu.lock.wait_for(lambda: self.aborted or not streams.is_held_up(gpu, queued.clock, but=queued))

        def message_to(peer):
            return what, bytearray(_bytes(kept[0].flatten().split(sent)[peer] if sent else kept[0])) if kept else None

        try:
            for peer, link in self._links.items():
                link.sendall(pickle.dumps(message_to(peer)))
        except OSError:
            return False
        messages = [message_to(peer) if peer == self.rank else self._inboxes[peer].get() for peer in range(self.size)]
        with gpu.lock:
            if self.aborted:
                return False
            if len(kinds := {kind for kind, _ in messages}) > 1:
                gpu.fault(f"members differ: {' against '.join(sorted(kinds))}, at {place}")
                return False
            if kept and any(data for _, data in messages):
                spare = bytes(kept[0].element_size())  # torch takes no empty buffer.
                parts = [torch.frombuffer(data + spare, dtype=kept[0].dtype)[:-1] for _, data in messages]
                for output, value in zip(kept[1:], combine(parts), strict=True):
                    output.copy_(value.view(output.shape))
            kept.clear()
            streams.finish(gpu, queued)
        return True


def _bytes(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def replacements():
    """Has a `ProcessGroup` take the stand-in as a backend, which C++ would refuse."""
    backends = weakref.WeakKeyDictionary()

    def register(group, device, kind, backend=None, real=dist.ProcessGroup._register_backend):
        if isinstance(backend, ProcessGroupNCCL):
            backends[group] = backend
        else:
            real(group, device, kind, backend)

    def routed(name):
        real = getattr(dist.ProcessGroup, name)

        def call(group, *args, **options):
            if group not in backends:
                return real(group, *args, **options)
            return backends[group] if name == "_get_backend" else getattr(backends[group], name)(*args, **options)

        return call

    yield dist, "ProcessGroupNCCL", ProcessGroupNCCL
    yield dist.ProcessGroup, "_register_backend", register
    for name in ("allreduce", "allgather", "broadcast", "alltoall_base", "abort", "shutdown", "_get_backend"):
        yield dist.ProcessGroup, name, routed(name)
