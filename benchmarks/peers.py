"""The peers: plain TorchTitan and its stock torchft experiment, with our CPU adapter, tokenizer and text, and no more.

`python -m benchmarks.peers KIND FOLDER REPLICA` is one process of one. It writes a line for each step that commits.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

DEMO = Path(__file__).parent.parent / "configs" / "demo.toml"


def trainer_config(kind, folder, replica, more_flags=(), replicas=2):
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.observability.metrics import MetricsProcessor
    from torchtitan.trainer import Trainer

    from titan_elastic.config.load import load_settings
    from titan_elastic.config.resolve import resolve
    from titan_elastic.titan.recipe import build_config

    ranks = replicas if kind.startswith("plain") else 1
    flags = [f"--job.dump_folder={folder}", "--training.steps=1000000", "--fault_tolerance.enable=false", *more_flags]
    settings = load_settings(
        [f"--job.config_file={DEMO}", f"--parallelism.data_parallel_replicate_degree={ranks}", *flags]
    )
    ours = build_config(resolve(settings, ranks, print))
    values = {field.name: getattr(ours, field.name) for field in dataclasses.fields(Trainer.Config)}
    values |= {"dataloader": ours.dataloader.loader, "metrics": MetricsProcessor.Config(log_freq=1)}
    saves = {"interval": settings.checkpoint.interval, "keep_latest_k": 2}
    if kind == "plain, unchunked":
        values["loss"] = values["loss"].loss_fn
    if kind.startswith("plain"):
        return Trainer.Config(**values | {"checkpointer": CheckpointManager.Config(**saves, async_mode="async")})

    from torchtitan.experiments.torchft import checkpoint, optimizer, trainer
    from torchtitan.experiments.torchft.config import FaultTolerance

    values["training"].num_tokens_per_train_step = -1
    values["optim"] = optimizer.TorchFTOptim.Config(
        optimizer=optimizer.TorchFTOptimizersContainer.Config(optimizers=ours.optim.optimizer.optimizers),
        lr_scheduler=ours.optim.lr_scheduler,
    )
    # Tuned, it does not write the loader's state at every step. It must then not load replica 0's either.
    values["checkpointer"] = checkpoint.TorchFTCheckpointManager.Config(
        **saves,
        async_mode="async" if kind == "tuned" else "disabled",
        enable_ft_dataloader_checkpoints=kind != "tuned",
        exclude_from_loading=["dataloader"] * (kind == "tuned"),
    )
    settings = FaultTolerance(enable=True, replica_id=replica, group_size=replicas, use_async_quorum=kind != "tuned")
    return trainer.FaultTolerantTrainer.Config(**values, fault_tolerance=settings)


def train(kind, folder, replica):
    from titan_elastic.titan.models import cpu_model

    trainer = trainer_config(kind, folder, int(replica)).build()
    cpu_model.adapt_model(trainer.engine.model_parts)
    manager = trainer.engine.ft_manager.manager if not kind.startswith("plain") else None
    if kind == "stock":
        # Untouched, its donor crashes in the heal that precedes the first step. The seed makes that heal needless.
        manager._init_sync = False
    step = trainer.train_step

    def recorded(batches):
        before = manager and manager.current_step()
        step(batches)
        if not manager or (manager.current_step() > before and manager.is_participating()):
            number, members = (
                (manager.current_step(), manager.num_participants())
                if manager
                else (trainer.engine.num_completed_steps, 2)
            )
            with open(Path(folder) / f"steps-{replica}", "a") as file:
                print(json.dumps([time.time(), number, members]), file=file)

    trainer.train_step = recorded
    trainer.train()


def forked(environ, log, *arguments):
    os.environ.update(environ)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    train(*arguments)


if __name__ == "__main__":
    import titan_elastic.titan  # noqa: F401  The adapter comes before TorchTitan.

    train(*sys.argv[1:])
