"""Copies of a run's shared weights, with the time of each. They are validated after the run, and all in one way."""

import contextlib
import time
from typing import NamedTuple

from benchmarks import workload
from tests.harness import Job

INTERVAL = 30
"""A snapshot is taken at the first commit that reaches each multiple of this many steps."""


class Point(NamedTuple):
    step: int
    seconds: float
    """Since the first step began."""
    loss: float


class Snapshots:
    def __init__(self, folder):
        self._folder, self._began = folder, None

    def start_clock(self):
        """Only the first call counts."""
        self._began = self._began or time.monotonic()

    def take(self, step, weights):
        import torch
        from torchtitan.distributed.utils import get_local_tensor

        seconds, unfinished = time.monotonic() - self._began, self._folder / "unfinished"
        torch.save({name: get_local_tensor(each.detach()) for name, each in weights.items()}, unfinished)
        unfinished.rename(self._folder / f"{step}-{seconds:.3f}.pt")

    def taken(self):
        """Gives the step, the seconds and the file of each, in order."""
        names = [(*path.stem.split("-"), path) for path in self._folder.glob("*.pt")]
        return sorted((int(step), float(seconds), path) for step, seconds, path in names)

    def validate(self, paths, until):
        """Gives a point for each snapshot, up to the first whose loss is at most `until`."""
        settings = workload.training_settings(0, replicas=1) | workload.validation_settings() | paths
        taken = self.taken()
        hook = (_validate_files, [path for _, _, path in taken], until)
        job = Job(self._folder / "validation", size=1, settings=settings | {"training.steps": 1}, hooks=[hook])
        with contextlib.closing(job):
            job.start().finish(patience=3600)
            losses = [event["loss"] for event in job.events("validation.finished")]
        return [Point(step, seconds, loss) for (step, seconds, _), loss in zip(taken, losses, strict=False)]


def in_place_of_validations(snapshots, replica):
    """A hook for our trainer, which makes replica 0 take a snapshot wherever it would validate."""
    from torchtitan.trainer import Trainer

    from titan_elastic.titan.validation import MonitoredValidator

    def train_step(self, batches, original=Trainer.train_step):
        snapshots.start_clock()
        original(self, batches)

    def validate(self, model_parts, step):
        if replica == 0:
            with self._state.shared_model():
                snapshots.take(step, dict(model_parts[0].named_parameters()))

    Trainer.train_step, MonitoredValidator.validate = train_step, validate


def _validate_files(paths, until):
    """A hook, which makes a job's one validation go through these weights in place of its own."""
    import torch
    from torchtitan.distributed.utils import get_local_tensor

    from titan_elastic.titan.validation import MonitoredValidator

    def validate(self, model_parts, step, original=MonitoredValidator.validate):
        losses, log = [], self.metrics_processor.log_validation

        def log_validation(loss, **more):
            losses.append(loss)
            log(loss=loss, **more)

        self.metrics_processor.log_validation = log_validation
        weights = dict(model_parts[0].named_parameters())
        for number, path in enumerate(paths):
            stored = torch.load(path)
            for name, weight in weights.items():
                get_local_tensor(weight.detach()).copy_(stored[name])
            original(self, model_parts, step)
            if losses[number] <= until:
                return

    MonitoredValidator.validate = validate
