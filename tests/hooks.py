"""Runs inside a test replica, before it starts: each puts one fault at one exact place."""

import ctypes
import dataclasses
import gc
import json
import os
import time
from pathlib import Path

import torch
from torchtitan.components.optim import OptimizersContainer
from torchtitan.training_engine import TrainingEngine

from titan_elastic.config import environment
from titan_elastic.corpus import index
from titan_elastic.job.injector import Injector
from titan_elastic.job.roster import Roster
from titan_elastic.methods.gradients import GradientMean
from titan_elastic.protocol.requests import Failure
from titan_elastic.runtime.driver import Driver
from titan_elastic.runtime.healing import Healer
from titan_elastic.runtime.peers import PeerFailure, Peers
from titan_elastic.runtime.state import gradients_of
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.storage.store import Store
from titan_elastic.titan import arithmetic
from titan_elastic.titan.data.processors import RowProcessor
from titan_elastic.titan.models import kernels
from titan_elastic.titan.trainer import ElasticTrainer


def _rank():
    return int(os.environ["RANK"])


def _around(owner, name):
    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))

    return replace


def _during(action):
    @_around(Injector, "during")
    def _(original, self, step, *more, **named):
        action(step)
        return original(self, step, *more, **named)


def _around_passes(wrapper):
    """`wrapper` gets the engine, the step, and a function that runs the passes with the loss times a factor."""

    @_around(TrainingEngine, "forward_backward")
    def _(original, self, *, global_loss_token_counts, **named):
        def passes(factor=1):
            return original(self, global_loss_token_counts=global_loss_token_counts / factor, **named)

        return passes() if getattr(self, "warming_up", False) else wrapper(self, self.num_completed_steps + 1, passes)


def _trainers():
    """Gives a list that will hold this process's trainer."""
    found = []
    _around(ElasticTrainer, "train")(lambda original, self: (found.append(self), original(self)))
    return found


def blind_roster():
    """As if the file system were slow to show it, so that only the quorum can tell."""
    Roster.objection = lambda self, set_live: None


def signal_in_step(step, number, rank=0):
    sent = []

    def send(current):
        if current == step and _rank() == rank and not sent:
            sent.append(step)
            os.kill(os.getpid(), number)

    _during(send)


def hold_step(step, until):
    def hold(current):
        while current == step and not Path(until).exists():
            time.sleep(0.01)

    _during(hold)


def draw_random_numbers():
    """As dropout would."""
    _around_passes(lambda engine, step, passes: passes(1 + torch.rand(()) / 10))


def fail_reduction(step, rank, after):
    """Once, leaving garbage. With `after`, the peers have their result by then, and commit."""
    now, buckets = [], []
    _during(now.append)

    def due():
        return now[-1] == step and _rank() == rank and "failed" not in now

    def fail(tensors):
        now.insert(0, "failed")
        for tensor in tensors:
            tensor.fill_(float("nan"))
        raise PeerFailure("a test cut the reduction")

    _around(Peers, "begin_adding")(lambda original, self, tensor: (buckets.append(tensor), original(self, tensor))[1])

    @_around(Peers, "add_up")  # With keep_gradients off.
    def _(original, self, tensor):
        return fail([tensor]) if due() else original(self, tensor)

    @_around(GradientMean, "send")
    def _(original, self, weight):
        return fail(buckets) if due() and not after else original(self, weight)

    @_around(GradientMean, "finish")
    def _(original, self):
        original(self)
        if due():
            time.sleep(0.3)
            fail(buckets)


def cut_heals(rank, times):
    """Fails the last transfer of a heal, on one rank."""
    attempts = []

    @_around(Healer, "fetch_record")
    def _(original, *arguments):
        attempts.append(original(*arguments))
        return (
            Failure("peer", "a test cut the transfer") if _rank() == rank and len(attempts) <= times else attempts[-1]
        )


def stall_start(flag):
    @_around(ElasticTrainer.engine_cls, "initialize")
    def _(original, self, **named):
        Path(f"{flag}-{_rank()}").touch()
        time.sleep(3600)


def signal_in_save(step, number, at):
    """`at`: the operation of the save just before which the signal comes."""

    @_around(Store, at[0])
    def _(original, self, name, *more, **named):
        if name.startswith(f"step-{step}/") and at[1] in name:
            os.kill(os.getpid(), number)
        return original(self, name, *more, **named)


def hold_save(step, until):
    @_around(CheckpointDirectory, "publish")
    def _(original, self, manifest, metadata):
        while manifest.step == step and not Path(until).exists():
            time.sleep(0.01)
        return original(self, manifest, metadata)


def fill_disk(while_exists):
    """The kernel's own ENOSPC, from /dev/full."""

    @_around(Store, "create")
    def _(original, self, name):
        return open("/dev/full", "wb") if Path(while_exists).exists() else original(self, name)


def count_samples(path):
    @_around(RowProcessor, "__call__")
    def _(original, self, sample, rng):
        with open(path, "a") as file:
            file.write(".")
        return original(self, sample, rng)


def count_passes(path):
    def count(_):
        with open(path, "a") as file:
            file.write(".")

    _during(count)


def count_commits(folder):
    """Adds a byte to a file of this replica for each commit, which shows its pace while its history cannot."""

    @_around(Driver, "commit")
    def _(original, self, **fields):
        original(self, **fields)
        with Path(folder, f"commits-{self._process.replica}").open("a") as file:
            file.write(".")


def print_to(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def read_in_step(step, path, rank=0):
    """As a lazy import or a recipe's own code might."""
    _during(lambda current: current == step and _rank() == rank and Path(path).read_text())


def large_data():
    """Too large to be checked at the start."""
    index.CHECKED_AT_START_BYTES = 0


def stick(step, how, rank=0):
    """Once for the whole test: a restarted trainer must not stick again."""

    def act(current):
        marker = Path(os.environ[environment.LAUNCH_FOLDER]) / f"stuck-{how}-{step}"
        if current != step or _rank() != rank or marker.exists():
            return
        marker.touch()
        if how == "gil":
            ctypes.PyDLL(None).sleep(3600)
        elif how == "segfault":
            ctypes.string_at(0)
        elif how == "sleep":
            time.sleep(3600)
        elif how == "kill":
            os.kill(os.getpid(), 9)
        elif how == "collect":
            slow = type("Slow", (), {"__del__": lambda self: ctypes.PyDLL(None).sleep(5)})()
            slow.cycle = slow
            del slow
            gc.collect()

    _during(act)


def always_raise(step=None):
    def act(current):
        if step in (None, current):
            raise ValueError("the same bug" if step else f"another bug {time.time()}")

    _during(act)


def stick_before_forward(step, rank):
    @_around_passes
    def _(engine, current, passes):
        if current == step and _rank() == rank:
            time.sleep(3600)
        return passes()


def stick_in_validation(step):
    from torchtitan.components.validator import Validator

    @_around(Validator, "validate")
    def _(original, self, parts, current):
        time.sleep(3600 if current == step else 0)
        return original(self, parts, current)


def slow_saves_and_heals(seconds):
    for owner, name in ((CheckpointDirectory, "publish"), (Healer, "fetch_pieces")):

        @_around(owner, name)
        def _(original, *arguments):
            time.sleep(seconds)
            return original(*arguments)


def driver_is_initialised():
    """Only the first supervisor: the one that takes its place is a new interpreter."""
    from titan_elastic.runtime import siblings

    siblings.fork_is_safe = lambda: False


def spoil_weight(step, how, rank=0):
    """Just after the optimizer, once for the whole test."""
    trainers = _trainers()

    @_around(Driver, "commit")
    def _(original, self, **fields):
        marker, state = Path(os.environ[environment.LAUNCH_FOLDER]) / f"spoiled-{step}", trainers[0].state
        if _rank() == rank and state.progress.step + 1 == step and not marker.exists():
            marker.touch()
            tensor = state.tensors()["optimizer.state.norm.weight.exp_avg_sq" if how == "inf" else "norm.weight"]
            if how == "bit":
                tensor.view(torch.int32)[0] ^= 1
            else:
                tensor[0] = float(how)
        return original(self, **fields)


def scale_results(factor, first, last=10**9, rank=None, first_try_only=False):
    """Through the real backward pass, by way of the token count that the loss is divided by."""
    tried = set()

    @_around_passes
    def _(engine, step, passes):
        due = first <= step <= last and rank in (None, _rank()) and not (first_try_only and step in tried)
        tried.add(step)
        return passes(factor if due else 1)


def report_timeouts(path):
    @_around(torch.distributed, "set_timeout")
    def _(original, timeout, group=None):
        with open(path, "a") as file:
            print(timeout.total_seconds(), file=file)
        return original(timeout, group)


def slow_steps(seconds):
    _during(lambda _: time.sleep(seconds))


def fail_outer_reduction(number):
    """Once, after the peers have their result."""
    calls = []

    @_around(Peers, "add_up")
    def _(original, self, tensor):
        calls.append(original(self, tensor))
        if len(calls) == number:
            time.sleep(0.3)
            tensor.fill_(float("nan"))
            raise PeerFailure("a test cut the reduction")


def scale_live_weights(step, factor):
    """Once, just before that inner step's optimizer."""
    done, trainers = [], _trainers()

    @_around_passes
    def _(engine, current, passes):
        result = passes()
        if current == step and not done:
            done.append(trainers[0].state.live_weights()["norm.weight"].to_local().mul_(factor))
        return result


def plain_trainer(argv):
    """TorchTitan's own Trainer and loader, with none of ours but the CPU adapter, the tokenizer and the text."""
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.trainer import Trainer

    from titan_elastic.config.load import load_settings
    from titan_elastic.config.resolve import resolve
    from titan_elastic.titan.models import cpu_model
    from titan_elastic.titan.recipe import build_config

    settings = resolve(load_settings(argv), int(os.environ["WORLD_SIZE"]), print)
    ours = build_config(settings)
    values = {field.name: getattr(ours, field.name) for field in dataclasses.fields(Trainer.Config)}
    values["dataloader"] = ours.dataloader.loader
    values["metrics"].log_freq = 1
    if path := settings.checkpoint.initial_load_path:
        values["checkpointer"] = CheckpointManager.Config(initial_load_path=path)
    trainer = Trainer.Config(**values).build()
    cpu_model.adapt_model(trainer.engine.model_parts)
    return trainer, settings


def plain_torchtitan(argv):
    trainer, settings = plain_trainer(argv)
    losses = []
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    trainer.train()
    if _rank() == 0:
        Path(settings.job.dump_folder).mkdir(exist_ok=True)
        Path(settings.job.dump_folder, "losses.json").write_text(json.dumps(losses))
    os._exit(0)


def stall_heal(flag, until=None):
    """The donor's side: it sends the outline, and the rest once `until` exists."""
    from titan_elastic.runtime import offers

    @_around(offers, "send_json")
    def _(original, connection, message):
        original(connection, message)
        Path(flag).touch()
        while not (until and Path(until).exists()):
            time.sleep(0.01)


def spoil_batches(factors):
    """Multiplies the results of some batches, by their reader and their number there, whoever computes them."""
    keys = []

    @_around(ElasticTrainer, "_run_passes")
    def _(original, self, passes, tokens, task):
        keys[:] = [(reader, place.batches) for reader, place in task.taken.places.items()]
        return original(self, passes, tokens, task)

    _around_passes(lambda engine, step, passes: passes(factors.get(keys[0], 1)))


def other_processor():
    arithmetic._cpu = lambda: "another processor"


def err_once_in_backward(step):
    """Inside TorchTitan's own passes, where its replay can see it."""
    erred = []

    @_around(TrainingEngine, "_forward_backward_body")
    def _(original, self, *arguments, **named):
        result = original(self, *arguments, **named)
        if self.num_completed_steps + 1 == step and not erred and _rank() == 0:
            erred.append(step)
            gradients_of(self.optim.parameters)[0].mul_(1.01)
        return result


def draw_in_the_optimizer():
    """As stochastic rounding would."""

    @_around(OptimizersContainer, "step")
    def _(original, self, *arguments, **named):
        original(self, *arguments, **named)
        with torch.no_grad():
            self.optimizers[0].param_groups[0]["params"][0].mul_(1 + 1e-6 * float(torch.rand(())))


def leave_a_parameter_unused():
    """In about half of the passes, as a batch with no image leaves a model's encoder."""
    trainers = _trainers()

    @_around_passes
    def _(engine, step, passes):
        result = passes()
        if torch.rand(()) < 0.5:
            trainers[0]._reduction.gradients_changed()  # This one did have a gradient, which may have been sent.
            engine.optim.parameters[3].grad = None
        return result


def lack_a_kernel():
    kernels.fit_to_card = lambda model: ["FlashAttention 3 cannot be loaded"]
