"""One replica's nodes under a peer: a process that does the imports once, and then forks each trainer.

That is the warm start that our supervisor has. `python -m benchmarks.trace_node DESCRIPTOR` takes its orders there.
"""

import dataclasses
import json
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks import paced, peers
from tests import tiny_model
from tests.harness import flags


class Order(NamedTuple):
    kind: str
    replica: int
    replicas: int
    settings: dict
    environ: dict


def _count_batches():
    """Makes the count of committed batches a part of the state, so that a load or a heal puts it right."""
    from torchtitan.training_engine import TrainingEngine

    def state_dict(engine, original=TrainingEngine.state_dict):
        return original(engine) | {"batches": engine.batches}

    def load_state_dict(engine, state, original=TrainingEngine.load_state_dict):
        original(engine, state)
        engine.batches = state["batches"]

    TrainingEngine.batches, TrainingEngine.state_dict, TrainingEngine.load_state_dict = 0, state_dict, load_state_dict


def _train(order):
    """Notes each step that commits, and each save, in the file `notes`."""
    from titan_elastic.titan.models import cpu_model

    os.environ.update(order.environ)
    folder = Path(os.environ[paced.FOLDER])
    _count_batches()
    paced.slow_down(lambda engine: engine.batches)
    config = peers.trainer_config(order.kind, folder, order.replica, flags(order.settings), order.replicas)
    # Neither can deal out the unread data anew, so each start shuffles all of it afresh.
    saves = {"exclude_from_loading": ["dataloader"], "enable_first_step_checkpoint": True}
    config.checkpointer = dataclasses.replace(config.checkpointer, **saves)
    trainer = config.build()
    engine = trainer.engine
    cpu_model.adapt_model(engine.model_parts)
    manager = None if order.kind == "plain" else engine.ft_manager.manager

    def note(**fields):
        with (folder / "notes").open("a") as file:
            print(json.dumps({"time": time.time(), "process": os.getpid()} | fields), file=file)

    def train_step(batches, original=trainer.train_step):
        before = manager and manager.batches_committed()
        original(batches)
        if not manager or manager.batches_committed() > before:
            engine.batches += (members := manager.num_participants() if manager else order.replicas)
            note(members=members, batches=engine.batches)

    def save_checkpoint(original=engine.save_checkpoint, **named):
        began = time.monotonic()
        if original(**named):
            note(blocked=time.monotonic() - began)

    trainer.train_step, engine.save_checkpoint = train_step, save_checkpoint
    trainer.train()


def _serve(connection):
    """Says "warm" after the imports, and "failed" when a trainer ends by itself. Each order ends the last trainer."""
    import torchtitan.experiments.torchft.trainer  # noqa: F401

    import titan_elastic.titan.run  # noqa: F401

    tiny_model.register()
    connection.send("warm")
    trainer = None
    while True:
        if not connection.poll(0.02):
            if trainer and os.waitpid(trainer, os.WNOHANG)[0]:
                trainer = None
                connection.send("failed")
            continue
        fields = connection.recv()
        if trainer:
            os.kill(trainer, signal.SIGKILL)
            os.waitpid(trainer, 0)
        if (trainer := fields and os.fork()) == 0:
            try:
                _train(Order(*fields))
            finally:  # The interpreter's own exit would wait for torchft's threads, which go on sending heartbeats.
                traceback.print_exc()
                os._exit(1)


if __name__ == "__main__":
    import titan_elastic.titan  # noqa: F401  The adapter comes before TorchTitan.

    _serve(Connection(int(sys.argv[1])))
