"""Runs inside a test replica, before it starts: each puts one fault at one exact place."""

import dataclasses
import json
import os
import socket
import time
from pathlib import Path

import torch

from titan_elastic.job.injector import Injector
from titan_elastic.job.roster import Roster
from titan_elastic.replication import attendance
from titan_elastic.replication.peers import PeerFailure, Peers
from titan_elastic.replication.transport import StreamTransport
from titan_elastic.storage.shelf import Shelf
from titan_elastic.storage.store import Store
from titan_elastic.titan import sources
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
    def _(original, self, step, *more):
        action(step)
        return original(self, step, *more)


def members_needed(by_step):
    """Holds the job at a step until enough replicas are in, so that no test depends on how fast one comes back."""

    @_around(attendance, "plan_round")
    def _(original, cards, quorum, rules):
        needed = by_step.get(max(card.step for card in cards) + 1, 0)
        return original(cards, quorum, dataclasses.replace(rules, min_members=max(needed, rules.min_members)))


def blind_roster():
    """As if the file system were slow to show it, so that only the quorum can tell."""
    Roster.objection = lambda self: None


def signal_in_step(step, number, rank=0):
    sent = []

    def send(current):
        if current == step and _rank() == rank and not sent:
            sent.append(step)
            os.kill(os.getpid(), number)

    _during(send)


def signal_before_step(step, number):
    @_around(ElasticTrainer, "train_step")
    def _(original, self, data):
        if self.state.progress.step + 1 == step:
            os.kill(os.getpid(), number)
        return original(self, data)


def hold_step(step, until):
    def hold(current):
        while current == step and not Path(until).exists():
            time.sleep(0.01)

    _during(hold)


def draw_random_numbers():
    """As dropout would."""

    @_around(ElasticTrainer.engine_cls, "_non_pp_forward_backward_microbatch")
    def _(original, self, *, loss_kwargs, **named):
        count = loss_kwargs["global_loss_token_counts"] * (1 + torch.rand(()) / 10)
        return original(self, loss_kwargs=loss_kwargs | {"global_loss_token_counts": count}, **named)


def fail_reduction(step, rank, after):
    """Once, leaving garbage. With `after`, the peers have their result by then, and commit."""
    now = []
    _during(now.append)

    @_around(Peers, "add_up")
    def _(original, self, tensor):
        if now[-1] != step or _rank() != rank or "failed" in now:
            return original(self, tensor)
        now.insert(0, "failed")
        if after:
            original(self, tensor)
            time.sleep(0.3)
        tensor.fill_(float("nan"))
        raise PeerFailure("a test cut the reduction")


def cut_heals(rank, times, report):
    """Cuts the connection in mid-transfer, and writes down this rank's state before each attempt."""
    attempts = []

    @_around(attendance.Healer, "heal")
    def _(original, self, donor):
        attempts.append([self._state.progress.step, self._state.schedule_step, self._state.digest()])
        Path(f"{report}-{_rank()}").write_text(json.dumps(attempts))
        return original(self, donor)

    @_around(StreamTransport, "_receive_into")
    def _(original, self, connection, view, *more):
        if _rank() == rank and len(attempts) <= times:
            original(self, connection, view, *more)
            connection.shutdown(socket.SHUT_RDWR)
            raise ConnectionError("a test cut the transfer")
        return original(self, connection, view, *more)


def stall_heal(flag):
    """The donor's side: it sends the outline, and then nothing."""
    from titan_elastic.replication import transport

    @_around(transport, "send_json")
    def _(original, connection, message):
        original(connection, message)
        Path(flag).touch()
        time.sleep(3600)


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
    @_around(Shelf, "publish")
    def _(original, self, manifest, metadata):
        while manifest.step == step and not Path(until).exists():
            time.sleep(0.01)
        return original(self, manifest, metadata)


def fill_disk(while_exists):
    """The kernel's own ENOSPC, from /dev/full."""

    @_around(Store, "create")
    def _(original, self, name):
        return open("/dev/full", "wb") if Path(while_exists).exists() else original(self, name)  # noqa: SIM115


def count_samples(path):
    @_around(sources.Texts, "__getitem__")
    def _(original, self, index):
        with open(path, "a") as file:
            file.write(".")
        return original(self, index)


def large_data():
    """Too large to be checked at the start."""
    sources._CHECKED_AT_START_BYTES = 0


def report_timeouts(path):
    @_around(torch.distributed, "set_timeout")
    def _(original, timeout, group=None):
        with open(path, "a") as file:
            print(timeout.total_seconds(), file=file)
        return original(timeout, group)


def plain_torchtitan(argv):
    """TorchTitan's own Trainer and loader, with none of ours but the CPU adapter, the tokenizer and the text."""
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.trainer import Trainer

    from titan_elastic.config.load import load_settings
    from titan_elastic.config.resolve import resolve
    from titan_elastic.titan import cpu_model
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
    losses = []
    trainer.metrics_processor.log = lambda step, loss, *_, **__: losses.append(loss)
    trainer.train()
    if _rank() == 0:
        Path(settings.job.dump_folder).mkdir(exist_ok=True)
        Path(settings.job.dump_folder, "losses.json").write_text(json.dumps(losses))
    os._exit(0)
