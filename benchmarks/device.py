"""A step and a rejoin, for two replicas of plain FSDP2 that share a device: ours, and on stock torchft's Manager.

It needs what tests/device needs, and no TorchTitan.
"""

import contextlib
import itertools
import json
import os
import statistics
import time
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
import torchft
from torchft.process_group import ProcessGroupNCCL

from benchmarks.figures import REPEATS, named, paired
from tests.conftest import CALLERS_DEVICES
from tests.device import replica
from tests.device.conftest import gpu_name
from tests.device.model import loss_of, new_model, new_optimizer, shard_on_device, tensors_of
from tests.harness import FOREVER, NO_CHECKPOINTS, PATIENCE, Job, wait_until
from titan_elastic.config import environment
from titan_elastic.config.load import load_settings

STEPS = 30
FIGURES = ("step", "kill", "rejoin", "start")
"""A usual step, the survivor's longest at a kill and at a rejoin, and the time from a start to its first commit."""
SETTINGS = NO_CHECKPOINTS | {
    "model.flavor": "debugmodel",
    "training.steps": FOREVER,
    "fault_tolerance.digest_interval": 100,
}


def stock(argv):
    """As TorchTitan's experiment does it, but with a quorum before the forward pass: else a heal crashes the donor."""
    settings, width = load_settings(argv).fault_tolerance, int(os.environ["WIDTH"])
    shard_on_device(model := new_model(width))
    optimizer = new_optimizer(model)

    def load(tensors):
        for name, tensor in tensors_of(model, optimizer).items():
            tensor.copy_(tensors[name])

    timeout = timedelta(milliseconds=settings.process_group_timeout_ms)
    group = (ProcessGroupNCCL if settings.process_group == "nccl" else torchft.ProcessGroupGloo)(timeout)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        group,
        load,
        lambda: tensors_of(model, optimizer),
        min_replica_size=1,
        use_async_quorum=False,
        replica_id=str(settings.replica_id),
        hostname="127.0.0.1",
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{os.environ[environment.LIGHTHOUSE]}",
    )
    for layer in model:
        layer.set_all_reduce_hook(lambda gradients: manager.allreduce(gradients).wait())
    with (Path(os.environ[environment.LAUNCH_FOLDER]) / f"commits-{settings.replica_id}").open("a") as log:
        while True:
            manager.start_quorum()
            optimizer.zero_grad()
            loss_of(model, width, manager.current_step() + 1, settings.replica_id, 0).backward()
            if manager.should_commit():
                optimizer.step()
                print(json.dumps([time.time(), manager.num_participants()]), file=log, flush=True)


def measure(folder, entry, backend, environ):
    """Gives the figures that `FIGURES` names, with None for those that the job did not live to show."""

    def commits(after):
        if entry is stock:
            lines = (path.read_text() if (path := job.scratch / "commits-0").exists() else "").split("\n")[:-1]
            found = [json.loads(line) for line in lines]
        else:
            found = [(event["time"], len(event["members"])) for event in job.events("step.committed", replica=0)]
        return [commit for commit in found if commit[0] >= after]

    def gaps_until(count, members, cause=lambda: None):
        """Gives the times between replica 0's commits, from before `cause` until `count` have had so many members."""

        def enough():
            return [size for when, size in commits(since) if when > since].count(members) >= count

        since = max([0, *(when for when, _ in commits(0))])
        cause()
        wait_until(lambda: enough() or not survivor.alive, folder, PATIENCE, 0.2)
        assert enough(), f"replica 0 has died: {survivor.output[-300:]}"
        return [later[0] - earlier[0] for earlier, later in itertools.pairwise(commits(since))]

    found = []
    with contextlib.closing(Job(folder, size=2, settings=SETTINGS | {"fault_tolerance.process_group": backend})) as job:
        survivor, victim = job.start_all(entry=entry, environ=environ)
        try:
            gaps_until(5, 2)
            found.append(statistics.median(gaps_until(STEPS, 2)))
            found.append(max(gaps_until(5, 1, victim.kill)))
            began = time.time()
            found.append(max(gaps_until(5, 2, lambda: job.start(1, entry=entry, environ=environ))))
            found.append(next(when for when, size in commits(began) if size == 2) - began)
        except AssertionError as error:
            print(error)
    return found + [None] * (len(FIGURES) - len(found))


def against_stock(scratch):
    width, rows = (4096, 8192) if gpu_name() else (512, 256)
    environ = {"WIDTH": str(width), "ROWS": str(rows), **CALLERS_DEVICES}
    found = {"device": gpu_name() or "the CPU", "weights": 8 * 4 * width**2}
    for backend in ["nccl", "gloo"] if gpu_name() else ["gloo"]:
        runs = {replica.train: [], stock: []}
        for repeat, entry in itertools.product(range(REPEATS), runs):
            runs[entry].append(measure(scratch / f"{backend}-{entry.__name__}-{repeat}", entry, backend, environ))
            print(backend, "stock" if entry is stock else "ours", runs[entry][-1], flush=True)
        for place, what in enumerate(FIGURES):
            ours, theirs = ([run[place] for run in each] for each in runs.values())
            found |= named(f"{backend}.{what}", {"ours": ours, "stock": theirs, "ratio": paired(ours, theirs)})
    return found
