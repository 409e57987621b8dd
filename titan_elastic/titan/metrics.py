"""TorchTitan's TensorBoard and W&B logging, with one series for each replica however often it restarts."""

import functools
import io
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import scalar
from torchtitan.observability.metrics import BaseLogger, MetricsProcessor, WandBLogger

from titan_elastic import spool
from titan_elastic.job.background import SideWork
from titan_elastic.titan import upstream

_MOST_WAITING_STEPS = 10_000
_WANDB_EXIT_SECONDS = 30.0


class SpooledTensorBoard(BaseLogger):
    """Writes TensorBoard's event file through the spool. Its own writer blocks when full, and dies of an error."""

    def __init__(self, log_dir: str, tag: str | None = None) -> None:
        self._path = Path(log_dir, f"events.out.tfevents.{time.time():010.0f}.{socket.gethostname()}.{os.getpid()}.0")
        self._prefix = "" if tag is None else f"{tag}/"
        self._append([Event(wall_time=time.time(), file_version="brain.Event:2")])

    def log(self, metrics: dict[str, Any], step: int) -> None:
        now = time.time()
        self._append([Event(wall_time=now, step=step, summary=scalar(self._prefix + k, v)) for k, v in metrics.items()])

    def _append(self, events: list[Any]) -> None:
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        spool.append(self._path, records.getvalue())


class BackgroundWandB(WandBLogger):
    """Calls W&B from another thread, since it keeps its files in the run folder."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._work = SideWork("the log for W&B", _MOST_WAITING_STEPS)

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self._work.submit(functools.partial(super().log, dict(metrics), step))

    def close(self) -> None:
        self._work.submit(super().close)
        self._work.wait(_WANDB_EXIT_SECONDS)


class ReplicaMetrics(MetricsProcessor):
    @dataclass(kw_only=True, slots=True)
    class Config(MetricsProcessor.Config):
        pass

    max_loss = 0.0
    """The highest mean loss of a rank in the step, which the trainer sets."""

    def __init__(self, config: Config, **arguments: Any) -> None:
        with upstream.undated_metrics_folder(), upstream.metric_loggers(SpooledTensorBoard, BackgroundWandB):
            super().__init__(config, **arguments)

    def log(self, step: int, mean_loss: float, max_loss: float, *more: Any, **named: Any) -> None:
        """Logs a step. TorchTitan's own `max_loss` knows of one replica, and is NaN if a rank has no counted label."""
        super().log(step, mean_loss, self.max_loss, *more, **named)


def name_wandb_run(run: str, job: str, replica: int, rank: int | None) -> None:
    """Sets the name and id of this replica's W&B run.

    TorchTitan names a run by the environment alone. The same id continues a run.
    """
    suffix = f"replica-{replica}" + ("" if rank is None else f"-rank-{rank}")
    os.environ.setdefault("WANDB_RUN_GROUP", run)
    os.environ.setdefault("WANDB_RESUME", "allow")
    os.environ["WANDB_RUN_NAME"] = f"{os.environ.get('WANDB_RUN_NAME') or run}-{suffix}"
    os.environ["WANDB_RUN_ID"] = f"{os.environ.get('WANDB_RUN_ID') or job}-{suffix}"
