"""TorchTitan's TensorBoard and W&B logging, with one series for each replica however often it restarts."""

import functools
import io
import os
import socket
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import scalar
from torchtitan.observability.logging import NoColor
from torchtitan.observability.metrics import BaseLogger, MetricsProcessor, WandBLogger

from titan_elastic import spool
from titan_elastic.job.background import SideWork
from titan_elastic.titan import ON_CPU, upstream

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


class _Remembering(BaseLogger):
    """Passes the metrics on to another logger, and keeps the last."""

    def __init__(self, other: BaseLogger) -> None:
        self._other = other
        self.last: dict[str, Any] = {}

    def log(self, metrics: dict[str, Any], step: int) -> None:
        self.last = metrics
        self._other.log(metrics, step)

    def close(self) -> None:
        self._other.close()


class ReplicaMetrics(MetricsProcessor):
    @dataclass(kw_only=True, slots=True)
    class Config(MetricsProcessor.Config):
        pass

    max_loss = 0.0
    """The highest mean loss of a rank in the step, which the trainer sets."""
    members: Sequence[int] = ()
    """Those of the step, which the trainer sets."""
    owes_a_line = False
    """The replica has left out a step that is logged, so the next one is."""

    def __init__(self, config: Config, **arguments: Any) -> None:
        with upstream.undated_metrics_folder(), upstream.metric_loggers(SpooledTensorBoard, BackgroundWandB):
            super().__init__(config, **arguments)
        self.logger: _Remembering = _Remembering(self.logger)
        self.figures: dict[str, float] = {}
        """The `grad_norm` and `mfu` of the last step that was logged. Only then does TorchTitan read the device."""
        if not sys.stdout.isatty():
            self.color = NoColor()

    def should_log(self, step: int) -> bool:
        is_owed, self.owes_a_line = self.owes_a_line, False
        return bool(super().should_log(step)) or is_owed

    def log(self, step: int, mean_loss: float, max_loss: float, *more: Any, **named: Any) -> None:
        """Logs a step. TorchTitan's own `max_loss` knows of one replica, and is NaN if a rank has no counted label."""
        with upstream.ending_step_line(f"  members: {list(self.members)}" if self.members else ""):
            super().log(step, mean_loss, self.max_loss, *more, **named)
        grad_norm, mfu = upstream.logged_figures(self.logger.last)
        self.figures = {"grad_norm": float(f"{grad_norm:.6g}")}
        if mfu is not None and not ON_CPU:  # TorchTitan would measure a CPU against an A100.
            self.figures["mfu"] = round(mfu, 5)


def name_wandb_run(run: str, job: str, replica: int, rank: int | None) -> None:
    """Sets the name and id of this replica's W&B run.

    TorchTitan names a run by the environment alone. The same id continues a run.
    """
    suffix = f"replica-{replica}" + ("" if rank is None else f"-rank-{rank}")
    os.environ.setdefault("WANDB_RUN_GROUP", run)
    os.environ.setdefault("WANDB_RESUME", "allow")
    os.environ["WANDB_RUN_NAME"] = f"{os.environ.get('WANDB_RUN_NAME') or run}-{suffix}"
    os.environ["WANDB_RUN_ID"] = f"{os.environ.get('WANDB_RUN_ID') or job}-{suffix}"
