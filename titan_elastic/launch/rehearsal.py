"""`titan-elastic doctor --train`: takes the user's own config through a kill, a heal, a save and a resume."""

import contextlib
import functools
import math
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import ranks_per_shard, stride
from titan_elastic.config.schema import Settings
from titan_elastic.history.events import Event
from titan_elastic.history.reader import HistoryTail
from titan_elastic.history.verify import examine
from titan_elastic.job.background import brief
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.signals import die_with_parent
from titan_elastic.launch import hardware
from titan_elastic.launch.job import plan_job
from titan_elastic.launch.rehearsal_findings import Finding, FirstLaunch, second_launch
from titan_elastic.launch.settings import read_settings
from titan_elastic.storage.directory import checkpoint_location
from titan_elastic.storage.store import Store

_COMMAND = (sys.executable, "-m", "titan_elastic.cli")
_NEVER = 10_000_000
_POLL_SECONDS = 0.2
_LAUNCH_SECONDS = 1800
_NCCL_SECONDS = 70
"""For how long the survivors must live. Left as TorchTitan sets it, NCCL's watchdog would end them after 60 s."""
_ALONE = {
    "fault_tolerance.group_size": 1,
    "fault_tolerance.min_replica_size": 1,
    "fault_tolerance.max_replica_size": None,
    "fault_tolerance.replica_id": 0,
    "training.global_batch_size": -1,
}
"""So that a cluster's config can be checked on one host, with no lighthouse."""


def rehearse(argv: Sequence[str], replicas: int | None, ranks: int | None) -> int:
    """Runs the doctor's other checks, and then the rehearsal. Gives the exit code: 1 if anything did not hold."""
    rehearsal = Rehearsal(argv, replicas, ranks)
    # In a process of their own, since they keep memory on every GPU.
    environ = {name: value for name, value in os.environ.items() if name != environment.LIGHTHOUSE}
    if subprocess.run([*_COMMAND, "doctor", *argv, *_flags(_ALONE)], env=environ, check=False).returncode:
        return 1
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that no checkpoint is left behind.
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, signal.default_int_handler)
    return int(not rehearsal.run())


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{key}={value}" for key, value in values.items()]


def choose_shape(settings: Settings, gpus: int, replicas: int | None, ranks: int | None) -> tuple[int, int]:
    """Gives the replicas, and the ranks of each: two replicas where they fit, which share out all the GPUs."""
    p = settings.parallelism
    shard = p.data_parallel_shard_degree
    for_experts = p.expert_parallel_degree // math.gcd(
        p.expert_parallel_degree, p.context_parallel_degree * p.tensor_parallel_degree
    )
    least = ranks or ranks_per_shard(settings) * (shard if shard > 0 else for_experts)
    replicas = replicas or (2 if settings.fault_tolerance.enable and not 0 < gpus < 2 * least else 1)
    return replicas, least if ranks or shard > 0 else least * max(gpus // (replicas * least), 1)


class Rehearsal:
    """Trains in folders of its own, inside the user's, so that it tries the same storage and touches no run there."""

    def __init__(self, argv: Sequence[str], replicas: int | None, ranks: int | None) -> None:
        given, name = read_settings(argv), f"doctor-{secrets.token_hex(4)}"
        self._replicas, self._ranks = choose_shape(given, len(hardware.visible_gpus()), replicas, ranks)
        self._folder = RunFolder(given).path / name
        location = checkpoint_location(given)
        elsewhere = not Path(location).is_relative_to(self._folder.parent)
        self._checkpoints = f"{location.rstrip('/')}/{name}" if elsewhere else str(self._folder / "checkpoint")
        self._arguments = [*argv, *_flags(self._changes(given))]
        self._settings = plan_job(self._arguments, self._replicas, self._ranks, [], 0).settings

    def run(self) -> bool:
        """Prints what held, and says whether all did."""
        shape = f"{self._replicas} x {self._ranks} (replicas x ranks)"
        print(f"Training on {shape} in {self._folder}. It starts three times, and may index and compile.")
        print("It needs an idle host, with memory for all these replicas. --replicas 1 takes the least.", flush=True)
        try:
            self._folder.mkdir(parents=True)
        except OSError as error:
            raise BadInput(f"Cannot make {self._folder}: {error.strerror}") from None
        try:
            held = self._try_all()
        finally:
            self._remove_checkpoints()
        if held:
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            print(f"The logs and the history are kept in {self._folder}")
        return held

    def _changes(self, given: Settings) -> dict[str, object]:
        ft = given.fault_tolerance
        changes: dict[str, object] = {
            "job.dump_folder": self._folder,
            "training.steps": _NEVER,
            "dataloader.repeat": True,
            "metrics.enable_wandb": False,
            "metrics.save_tb_folder": "tb",
            "telemetry.enable": False,
            "inspector.port": 0,
            "checkpoint.enable": True,
            "checkpoint.folder": self._checkpoints,
            "checkpoint.interval": _NEVER,
            "checkpoint.load_step": None,
            "fault_tolerance.group_size": self._replicas,
            "fault_tolerance.min_replica_size": 1,
            "fault_tolerance.max_replica_size": None,
            "fault_tolerance.replica_id": 0,
            "fault_tolerance.port": 0,
            "resilience.exit_signal_handler": True,
            "resilience.exit_interval": None,
            "resilience.exit_duration_in_mins": None,
            "resilience.adlr_autoresume": False,
            "resilience.auto_continue_train": True,
            "resilience.decrease_batch_size_if_needed": True,
        }
        if (batch := given.training.global_batch_size) > 0:  # A cluster's would take this host hundreds of passes.
            readers = self._ranks // ranks_per_shard(given) * given.parallelism.data_parallel_replicate_degree
            two_passes = 2 * self._replicas * readers * given.training.local_batch_size
            changes["training.global_batch_size"] = min(batch, two_passes)
        if ft.semi_sync_method:
            changes["fault_tolerance.sync_steps"] = min(ft.sync_steps, ft.num_fragments * (ft.fragment_sync_delay + 2))
        return changes

    def _try_all(self) -> bool:
        ft, steps = self._settings.fault_tolerance, stride(self._settings)
        watch = _NCCL_SECONDS if self._replicas > 1 and ft.process_group == "nccl" else 0
        first = FirstLaunch(self._replicas, watch)
        history = HistoryTail(self._folder)
        events, error = self._launch(history, [f"--fault=kill:{first.victim}@{3 * steps}"], first.is_over)
        if not _tell(first.findings(events, error)):
            return False
        saved = first.saved_step(events)
        # The first multiple of an interval is the interval itself, so these name two steps.
        ends = [f"--checkpoint.interval={saved + steps}", f"--resilience.exit_interval={saved + 3 * steps}"]
        events, error = self._launch(history, ends, lambda _: False)
        if not _tell(second_launch(events, error, saved, steps)):
            return False
        verdict = examine(self._folder)[1]
        text = "no guarantee is violated" if not verdict.code else "\n".join(verdict.lines())
        return _tell([Finding("History", not verdict.code, text)])

    def _launch(
        self, history: HistoryTail, more: Sequence[str], is_over: Callable[[list[Event]], bool]
    ) -> tuple[list[Event], str]:
        """Runs the launcher until it exits, or is stopped because `is_over`. Gives its events, and its error if any."""
        shape = [f"--replicas={self._replicas}", f"--nproc-per-replica={self._ranks}"]
        log, deadline, events = self._folder / "launcher.log", time.monotonic() + _LAUNCH_SECONDS, list[Event]()
        with log.open("a") as output:
            launcher = subprocess.Popen(
                [*_COMMAND, "launch", *shape, *self._arguments, *more],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=functools.partial(die_with_parent, os.getpid(), signal.SIGTERM),
            )
        try:
            while launcher.poll() is None and not is_over(events):
                if time.monotonic() > deadline:
                    indexing = "" if events else ". If it was still indexing, try it on a part of the data"
                    return events, f"it did not get further within {_LAUNCH_SECONDS // 60} minutes{indexing}"
                time.sleep(_POLL_SECONDS)
                events += history.poll()
        finally:
            launcher.terminate()
            launcher.wait()  # It kills replicas that outlast their grace period.
        events += history.poll()
        if launcher.returncode:
            return events, log.read_text(errors="replace").rpartition("error: ")[2].strip()[-1000:]
        return events, ""

    def _remove_checkpoints(self) -> None:
        try:
            with contextlib.suppress(FileNotFoundError):
                Store(self._checkpoints).remove_all()
        except Exception as error:  # Object stores' libraries have errors of their own.
            print(f"warning: Could not remove {self._checkpoints}: {brief(error)}")


def _tell(findings: Iterable[Finding]) -> bool:
    """Prints findings up to the first problem, and says whether there was none."""
    for name, held, text in findings:
        print(f"{'skipped' if held is None else 'ok' if held else 'PROBLEM':8} {name}: {text}", flush=True)
        if held is False:
            return False
    return True
