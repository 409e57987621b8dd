"""Fakes a host with eight cards of one kind, for code that asks torch about them. Its tensors hold no values.

One process imports the trainer with the fake in place, as a supervisor does, and each call runs in a fork of it.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from types import SimpleNamespace
from unittest import mock

from tests.harness import ROOT

CARDS = {
    "A100": ("NVIDIA A100-SXM4-80GB", 8, 0, None),
    "H100": ("NVIDIA H100 80GB HBM3", 9, 0, None),
    "B200": ("NVIDIA B200", 10, 0, None),
    "RTX 5090": ("NVIDIA GeForce RTX 5090", 12, 0, None),
    "MI300X": ("AMD Instinct MI300X", 9, 4, "7.2.0"),
}
"""The name, the compute capability, and the version of ROCm for which torch is built."""
RANKS = 8
_PRELOADED = ("titan_elastic.titan.run", "examples.elastic_llama3", "tests.simulated_gpu.test_cards")
driver = SimpleNamespace(card="H100", started_in=None)


class Host:
    def __init__(self):
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-c", f"import {__name__} as cards; cards.serve({theirs.fileno()})"]
        self._process = subprocess.Popen(command, cwd=ROOT, pass_fds=[theirs.fileno()])
        theirs.close()

    def call(self, card, function, *arguments):
        """Gives what the function gives in a new fork, on that card."""
        return self.calls(function, {card: arguments})[card]

    def calls(self, function, arguments_by_card):
        """Does the same on several cards at once."""
        self._connection.send({card: pickle.dumps((function, each)) for card, each in arguments_by_card.items()})
        answers = self._connection.recv()
        for card, (trouble, _) in answers.items():
            assert not trouble, f"On the {card}: {trouble}"
        return {card: result for card, (_, result) in answers.items()}

    def close(self):
        self._process.kill()
        self._process.wait()


def serve(descriptor):
    gc.disable()
    _fake_the_driver()
    for name in _PRELOADED:
        importlib.import_module(name)
    assert not sys.modules["titan_elastic.titan"].ON_CPU
    gc.freeze()
    connection = Connection(descriptor)
    while True:
        forks = {card: _fork(card, call) for card, call in connection.recv().items()}
        connection.send({card: answer.recv() for card, (_, answer) in forks.items()})
        for child, _ in forks.values():
            os.waitpid(child, 0)


def _fork(card, call):
    import torch

    ours, theirs = multiprocessing.Pipe()
    if child := os.fork():
        theirs.close()
        return child, ours
    try:
        driver.card, torch.version.hip = card, CARDS[card][3]
        torch.version.cuda = None if torch.version.hip else torch.version.cuda
        function, arguments = pickle.loads(call)
        theirs.send(("", function(*arguments)))
    except BaseException:
        theirs.send((traceback.format_exc(), None))
    finally:
        os._exit(0)


def start_driver():
    """Starts the driver at its first use. As CUDA's does, it then refuses every fork."""
    driver.started_in = driver.started_in or os.getpid()
    if driver.started_in != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def _fake_the_driver():
    import torch

    def properties(device=None):
        start_driver()
        name, major, minor, _ = CARDS[driver.card]
        return SimpleNamespace(name=name, major=major, minor=minor, total_memory=80 << 30, multi_processor_count=132)

    def giving(value):
        return lambda *_, **__: start_driver() or value

    state = torch.zeros(16, dtype=torch.uint8)
    fakes = {
        "is_available": lambda: True,
        "device_count": lambda: RANKS,
        "get_device_properties": properties,
        "current_device": giving(0),
        "get_rng_state": lambda *_, **__: state.clone(),
        "memory_stats": giving({}),
        "is_bf16_supported": giving(True),
        "current_stream": giving(mock.MagicMock()),
        "stream": giving(contextlib.nullcontext()),
    }
    idle = ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "set_rng_state", "_lazy_init")
    for name, fake in (fakes | {name: giving(None) for name in idle}).items():
        setattr(torch.cuda, name, fake)


@contextlib.contextmanager
def without_values():
    """Makes this process the first of a replica's ranks, with fake tensors. Whatever reads one finds zeros."""
    import numpy
    import torch
    import torch.distributed as dist
    from torch._subclasses import fake_impls, fake_tensor
    from torchtitan.distributed import ParallelismContext

    def gather(values, value, group=None):
        values[:] = [value] * len(values)

    def zeros(tensor):
        return numpy.zeros(
            tensor.shape, float if tensor.is_floating_point() else bool if tensor.dtype == torch.bool else int
        )

    dist.init_process_group("fake", rank=0, world_size=int(os.environ["WORLD_SIZE"]))
    new_group = dist.new_group
    dist.new_group = lambda *arguments, backend=None, **options: new_group(*arguments, **options)
    dist.all_gather_object, dist.broadcast_object_list = gather, lambda *_, **__: None
    torch.cuda.Stream = torch.cuda.Event = lambda *_, **__: mock.MagicMock()
    ParallelismContext.build_mesh = fake_tensor.unset_fake_temporarily()(ParallelismContext.build_mesh)
    torch.nn.init._no_grad_trunc_normal_ = lambda tensor, *_, **__: tensor  # As torch does on the meta device.
    fake_tensor.init_gpu_context = lambda device: None
    fake_tensor.FakeTensorMode.avoid_device_init = True
    torch._C._ensureCUDADeviceGuardSet()
    fake_tensor.FakeTensor.tolist = lambda tensor: zeros(tensor).tolist()
    scalar = torch.ops.aten._local_scalar_dense.default
    fake_impls.op_implementations_dict[scalar] = lambda mode, op, tensor: zeros(tensor).item()
    fake_tensor.FakeTensor.numpy = lambda tensor: numpy.zeros(0, numpy.uint8)  # To hash gigabytes would take seconds.
    fake_tensor.FakeTensor.data_ptr = lambda tensor: tensor.untyped_storage()._cdata + tensor.storage_offset()
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        yield
