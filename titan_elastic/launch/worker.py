"""Runs one rank, as torchrun starts it: from its arguments to its exit."""

import contextlib
import functools
import gc
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.resolve import continues, group_size, resolve, with_lighthouse
from titan_elastic.config.schema import Settings
from titan_elastic.corpus.files import Outage
from titan_elastic.history import events
from titan_elastic.history.events import Event
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.background import brief
from titan_elastic.job.data_waits import Patience, patience_outside_steps
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.known_inputs import Missing
from titan_elastic.job.monitor import Monitor
from titan_elastic.job.network import address_towards, interface_with
from titan_elastic.job.outages import StorageWait, outage_behind
from titan_elastic.job.outcome import OutcomeFile, Report, tell_launcher
from titan_elastic.job.peer_server import reserve_port
from titan_elastic.job.process import Enter, Process
from titan_elastic.job.signals import Signals, die_with_parent, exit_signals
from titan_elastic.job.standing import report_standing
from titan_elastic.job.stops import Stops, allocation_start, replica_start
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.launch import blame, hardware, health, last_word
from titan_elastic.launch.data_checks import index_data
from titan_elastic.launch.early_checks import wait_for_settings
from titan_elastic.launch.mounts import Unwritable, note_mounts
from titan_elastic.launch.preflight import preflight
from titan_elastic.launch.resizes import report_resize
from titan_elastic.launch.settings import ARGUMENTS, read_settings
from titan_elastic.launch.trainer_process import Afresh, Trainer, handed_over
from titan_elastic.launch.watcher import Watcher, start_watcher
from titan_elastic.observe.narration import announce
from titan_elastic.protocol.exits import Exit, Stop, already_finished
from titan_elastic.spool import outages
from titan_elastic.spool.console import say

USAGE = "usage: torchrun [torchrun flags] -m titan_elastic.train " + ARGUMENTS
_FORK_CHECK_SECONDS = 60.0


def main(argv: Sequence[str]) -> NoReturn:
    if "--help" in argv or "-h" in argv:
        print(f"{USAGE}\n\nThe settings are listed in docs/settings.md. `titan-elastic config` checks a file.")
        sys.exit(0)
    work(lambda: read_settings(argv))


def work(read: Callable[[], Settings]) -> NoReturn:
    _complete_environment()
    outages.expose()
    warnings: list[str] = []
    handover = handed_over()
    try:
        settings = with_lighthouse(wait_for_settings(read), environment.lighthouse_address())
        settings = resolve(settings, int(os.environ["WORLD_SIZE"]), warnings.append)
        if handover:
            worker = Worker(settings, warnings, handover.started, handover.report, shares_writer=False)
        else:
            worker = Worker(settings, warnings, allocation_start())
    except (BadInput, Stop) as error:
        if os.environ["LOCAL_RANK"] == "0":
            say("ERROR", str(error), sys.stderr)
        if code := error.why.code if isinstance(error, Stop) else 2:
            last_word.explain_failure(str(error))
        sys.exit(code)
    if handover:  # Its supervisor has made the checks, and routes its output.
        worker.run(functools.partial(worker.train, handover.watchdog_state))
    spool.route_output()
    worker.run(worker.start)


def _complete_environment() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun puts each worker in a session of its own. An orphan would keep its replica's id from a successor.
        die_with_parent(os.getppid(), signal.SIGKILL)
    if "RANK" not in os.environ:
        reservation = reserve_port("")
        port = str(reservation.getsockname()[1])
        reservation.detach()  # For the life of the process.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, RANK="0", WORLD_SIZE="1")
    os.environ.setdefault("LOCAL_RANK", "0")
    os.environ.setdefault(environment.BEGAN, f"{replica_start():.3f}")
    # Inside a replica, gloo would listen at whatever the hostname resolves to.
    one_host = os.environ["WORLD_SIZE"] == os.environ.get("LOCAL_WORLD_SIZE", "1")
    with contextlib.suppress(OSError):
        if interface := interface_with("127.0.0.1" if one_host else address_towards(os.environ["MASTER_ADDR"])):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("RUST_LOG", "warn")  # torchft logs several lines for each quorum.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # Else reading a local file calls home.


def _import_trainer() -> Callable[[Settings, Enter, Patience], NoReturn]:
    """Imports the trainer. That takes many seconds, so it comes after every check."""
    gc.disable()  # Imports make millions of objects and no garbage. TorchTitan collects by itself, between steps.
    from titan_elastic.titan.run import train

    gc.freeze()
    return train


class Worker:
    """A process that trains, or one that supervises those that do."""

    def __init__(
        self,
        settings: Settings,
        warnings: list[str],
        started: float,
        supervisor: Callable[[Report], None] | None = None,
        *,
        shares_writer: bool = True,
    ) -> None:
        """`shares_writer` says whether the supervisor's writer process is this one's too, as it is after a fork."""
        self._shares_writer = shares_writer
        self._settings = settings
        self._warnings = warnings
        self._started = started
        self._supervisor = supervisor
        self._replica = replica = settings.fault_tolerance.replica_id
        self._rank = rank = int(os.environ["RANK"])
        self._folder = RunFolder(settings)
        self._outcome = OutcomeFile(self._folder.path, replica)
        name, size = f"replica-{replica}-rank-{rank}", settings.history.rotate_mb
        self._history = HistoryWriter(self._folder.path, name, size, replica=replica, rank=rank, step=0)
        self._history.listeners += [self._tell, report_resize]
        report_standing(self._history)
        self._lineage: str | None = None
        self._exiting = threading.Lock()
        self._stops: Stops | None = None
        self._watcher: Watcher | None = None
        self._signals = Signals(exit_signals(settings.resilience), lambda why: self._exit(Report(why=why, abrupt=True)))

    def run(self, task: Callable[[], Report]) -> NoReturn:
        try:
            report = task()
        except Stop as stop:
            report = Report(why=stop.why, job_over=stop.job_over)
        except Outage as error:
            report = Report(why=Exit(outcome="failed", reason="data_unavailable", message=str(error)))
        except KeyboardInterrupt:
            report = Report(why=Exit(outcome="failed", reason="signal", message="Received SIGINT"))
        except Exception as error:
            report = self._explain(error)
        if not self._signals.holds_state:
            report.why = blame.reconsider(report.why, self._settings)
        self._exit(report)

    def start(self) -> Report:
        StorageWait(self._settings).outlast(self._prepare)
        if os.environ["LOCAL_RANK"] == "0" and not os.environ.get(health.CHECKED):
            health.run_hook(self._settings)
        resilience, watchdog_state = self._settings.resilience, WatchdogState()
        self._watcher = start_watcher(self._settings, watchdog_state)
        if not (resilience.enable_ft_package or resilience.inprocess_restart):
            self.train(watchdog_state)
        from titan_elastic.launch.supervisor import Supervisor

        return Supervisor(self._settings, self._history, self._signals, watchdog_state).run(self._way_to_start())

    def _way_to_start(self) -> Trainer | Afresh:
        """Does what a restart then need not, such as the imports, and finds out whether a fork can use the device."""
        _import_trainer()
        from titan_elastic.runtime import siblings
        from titan_elastic.titan.devices import fork_can_use_device
        from titan_elastic.titan.warm_up import prepare_for_forks

        prepare_for_forks()
        seconds = min(health.check_seconds(self._settings), _FORK_CHECK_SECONDS)
        if siblings.fork_is_safe() and fork_can_use_device(seconds):
            return self._be_trainer
        say(
            "WARNING",
            "A fork cannot use the GPU, as happens once an import or a recipe has started CUDA or HIP, so each restart "
            "will import TorchTitan again. See docs/gpus.md",
            sys.stderr,
        )
        return Afresh(self._started)

    def _prepare(self) -> None:
        preflight(self._settings)
        self._stop_if_finished()
        index_data(self._settings, self._patience())

    def _explain(self, error: Exception) -> Report:
        """Gives the report for an error. One that an outage caused before there was any state is nobody's fault."""
        if not self._signals.holds_state and (outage := outage_behind(error, self._folder.path)):
            why = Exit(outcome="failed", reason="storage_unavailable", message=f"Storage failed at the start: {outage}")
            return Report(why=why, outage=outage)
        if isinstance(error, BadInput) and self._signals.holds_state:
            return Report(why=Exit(outcome="fatal", reason="bad_input", message=str(error)))
        if isinstance(error, BadInput):
            no_folder = isinstance(error, Unwritable) and error.key == "job.dump_folder"
            why = blame.exit_for(error, self._settings, has_joined=self._stops is not None)
            return Report(why=why, recorded=no_folder)
        traceback.print_exc()
        return Report(why=Exit(outcome="failed", reason="error", message=brief(error)))

    def _stop_if_finished(self) -> None:
        if continues(self._settings) and (step := self._folder.finished_at()) is not None:
            raise Stop(already_finished(step), job_over=True)

    def _be_trainer(self, watchdog_state: WatchdogState, supervisor: Callable[[Report], None]) -> NoReturn:
        trainer = Worker(self._settings, self._warnings, self._started, supervisor)
        trainer.run(functools.partial(trainer.train, watchdog_state))

    def train(self, watchdog_state: WatchdogState) -> NoReturn:
        monitor = Monitor(self._settings, self._folder.path, self._rank, watchdog_state)
        train = _import_trainer()
        self._require_gpu()
        train(self._settings, functools.partial(self._enter, monitor), self._patience(monitor.tick))

    def _require_gpu(self) -> None:
        """Raises Stop on a host whose GPU torch cannot use, and Missing if the settings need a GPU where none is."""
        from titan_elastic.titan import ON_CPU

        if ON_CPU and not hardware.cpu_was_asked(scheduled=blame.is_scheduled()):
            if trouble := health.unused_gpu():
                raise Stop(blame.fault_here(trouble))
            if (ft := self._settings.fault_tolerance).enable and ft.process_group == "nccl":
                raise Missing('fault_tolerance.process_group is "nccl", and this machine has no GPU. Use "gloo"')

    def _check_device(self, monitor: Monitor) -> None:
        """Starts CUDA, so it must not run in a process that still forks a trainer."""
        from titan_elastic.titan.devices import trouble_with_device

        seconds = health.check_seconds(self._settings)
        with monitor.waiting(seconds):
            if trouble := trouble_with_device(seconds, deterministic=self._settings.debug.deterministic):
                raise Stop(blame.fault_here(trouble))

    def _patience(self, tick: Callable[[], None] = lambda: None) -> Patience:
        return patience_outside_steps(self._settings, self._history.emit, self._signals, self._started, tick)

    def _enter(self, monitor: Monitor, shared: dict[str, Any], data: str) -> Process:
        self._folder.data_found = data
        with monitor.waiting(self._settings.fault_tolerance.quorum_timeout_seconds):
            # A run that ended with its data goes on only if there is more.
            StorageWait(self._settings).outlast(self._stop_if_finished)
        self._check_device(monitor)
        self._stops = Stops(self._settings.resilience, self._signals, self._started)
        process = Process(self._settings, self._history, self._stops, monitor, shared)
        process.folder.data_found = data
        if os.environ["LOCAL_RANK"] == "0":
            note_mounts(self._settings)
        if self._rank == 0:
            self._outcome.begin()
            if not continues(self._settings):
                self._folder.unmark_finished()
            if not group_size(self._settings):
                self._warnings.append(
                    "fault_tolerance.group_size is not known: any id may join, and each replica reads the whole data "
                    "set in its own order"
                )
            for message in self._warnings:
                self._history.emit(events.RUN_WARNING, message=message)
        return process

    def _exit(self, report: Report) -> NoReturn:
        """Records the report, and ends the process.

        It skips the interpreter's teardown, which would wait for threads that are stuck on a dead peer.
        """
        self._exiting.acquire()
        why = report.why
        try:
            records = not (self._supervisor and report.outage)  # The supervisor may yet outlast the outage.
            if records and not report.recorded:
                self._record(report)
            if self._supervisor:
                # A supervisor waits for its own writer only.
                (spool.hand_over if self._shares_writer else spool.flush)(spool.EXIT_SECONDS)
                self._supervisor(report.model_copy(update={"recorded": records}))
            else:
                tell_launcher(self._replica, report)
                self._say(why)
                spool.flush(spool.EXIT_SECONDS)
            if why.reason == "autoresume" and self._stops and self._rank == 0:
                self._stops.request_resume()
            if self._watcher:
                self._watcher.stop()
        except Exception:
            traceback.print_exc()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        # torchrun takes 0 for a rank that is done, and would leave its siblings waiting for it.
        os._exit(128 + signal.SIGTERM if report.abrupt and os.environ["WORLD_SIZE"] != "1" else why.code)

    def _record(self, report: Report) -> None:
        why = report.why
        if why.reason == "refused" and self._rank == 0:
            self._history.emit(events.REPLICA_REFUSED, subject=self._replica, reason=why.message)
        elif why.code != 2 or self._history.has_written:
            fields: dict[str, Any] = {"outcome": why.outcome, "reason": why.reason, "message": why.message}
            if why.reason == "host_fault" and not report.elsewhere:
                fields["host"] = socket.gethostname()
            self._history.emit(events.RUN_EXITED, **fields, job_over=report.job_over, lineage=self._lineage)
        # A failure on any rank is the replica's. A rank 0 that torchrun then ends must not hide it.
        if why.code or (self._rank == 0 and not self._outcome.failed_since_start()):
            self._outcome.end(why)

    def _say(self, why: Exit) -> None:
        ending = f"Replica {self._replica} {why.outcome}{': ' if why.message else ''}{why.message}"
        if why.code:
            last_word.explain_failure(why.message)
        if why.code and (self._rank == 0 or why.reason in ("error", "host_fault")):
            evicted = f"Replica {self._replica} is evicted: " * (why.reason == "evicted")
            say("ERROR", evicted + why.message, sys.stderr)
        elif self._rank == 0:
            say("INFO", ending)
        if why.reason == "signal" and self._rank == 0:
            last_word.repeat_after_torchrun(f"{ending}. Any traceback above is torchrun's answer to the signal")

    def _tell(self, event: Event) -> None:
        if event["event"] in (events.STEP_COMMITTED, *events.TAKE_STATE):
            self._lineage = event["lineage"]
        if event["event"] not in (events.RUN_EXITED, events.REPLICA_REFUSED):
            announce(event)
