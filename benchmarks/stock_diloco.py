"""One replica of torchft's own DiLoCo, under TorchTitan's fault-tolerant trainer, on two hosts."""

import dataclasses
import os

from benchmarks import peers
from benchmarks.snapshots import INTERVAL
from tests.harness import flags, wait_until

_OUTER = {"outer_lr": "lr", "outer_momentum": "momentum"}
"""TorchTitan has no setting for these: it fixes them at 0.7 and 0.9. torchft's own class takes any optimizer."""


def train(settings, recipe, folder, replica, snapshots, _argv):
    """Trains as our `settings` say. `recipe` has fields of TorchTitan's `FaultTolerance`, and the keys of `_OUTER`."""
    from titan_elastic.protocol.intervals import crosses
    from titan_elastic.titan.models import cpu_model

    # One collective for each fragment. By default there is one for each weight, and each costs round trips.
    os.environ["TORCHFT_USE_BUCKETIZATION"] = "True"
    fragments = _watch_fragments({name: recipe[key] for key, name in _OUTER.items() if key in recipe})
    trainer = _config(settings, recipe, folder, replica).build()
    (model,) = trainer.engine.model_parts
    cpu_model.adapt_model([model])
    manager = trainer.engine.ft_manager.manager
    manager._init_sync = False  # The seed gives both the same weights, so they need not cross the link.
    committed = 0

    def train_step(batches, original=trainer.train_step):
        nonlocal committed
        if not trainer.engine.num_completed_steps:
            _meet(folder, replica)
            snapshots.start_clock()
        syncs = manager.current_step()
        original(batches)
        if manager.current_step() > syncs:
            assert manager.num_participants() == 2, "a replica missed a sync"
            before, committed = committed, trainer.engine.num_completed_steps
            if replica == 0 and crosses(before, committed, INTERVAL):
                snapshots.take(committed, _shared_weights(model, fragments))

    trainer.train_step = train_step
    trainer.train()


def _config(settings, recipe, folder, replica):
    from torchtitan.experiments.torchft.llama3 import FaultTolerantLlama3Model
    from torchtitan.observability.metrics import MetricsProcessor

    shared = {key: value for key, value in settings.items() if not key.startswith(("fault_tolerance.", "validation."))}
    config = peers.trainer_config("stock", folder, replica, flags(shared))
    own = {key: value for key, value in recipe.items() if key not in _OUTER}
    model = {field.name: getattr(config.model, field.name) for field in dataclasses.fields(config.model)}
    return dataclasses.replace(
        config,
        model=FaultTolerantLlama3Model.Config(**model),  # The same model, which also knows its fragments.
        checkpointer=None,
        metrics=MetricsProcessor.Config(log_freq=settings["metrics.log_freq"]),
        fault_tolerance=dataclasses.replace(config.fault_tolerance, semi_sync_method="diloco", **own),
    )


def _watch_fragments(outer):
    """Gives a list that will hold DiLoCo's fragments, whose outer optimizers get the values in `outer`."""
    from torchft.local_sgd import DiLoCo

    fragments = []

    def enter(self, original=DiLoCo.__enter__):
        fragments.extend(self._fragments)
        for fragment in fragments:
            fragment._outer_optimizer.param_groups[0].update(outer)
        return original(self)

    DiLoCo.__enter__ = enter
    return fragments


def _meet(folder, replica):
    """Waits until the other replica has started, as ours do before their first step. Connecting is timed in both."""
    (folder / f"ready-{replica}").touch()
    wait_until((folder / f"ready-{1 - replica}").exists, "the other replica")


def _shared_weights(model, fragments):
    """Gives every weight as of its fragment's last outer step, which is what our validations see."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    return {
        names[id(weight)]: fragment.original_parameters[name]
        for fragment in fragments
        for name, weight in fragment._model_fragment.named_parameters()
    }
