"""Runs a lighthouse and a job's replicas on this machine, and starts again those that fail.

Its loop touches neither the run folder nor a stream that can block, so it tends the job through any outage of those.
"""

import contextlib
import os
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import replace
from pathlib import Path

from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.resolve import group_size, stride
from titan_elastic.history import events
from titan_elastic.history.failures import lifetime
from titan_elastic.history.reader import segments
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.background import brief
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.injector import begin_outage
from titan_elastic.job.outages import storage_error
from titan_elastic.job.outcome import Report, take_report
from titan_elastic.job.signals import exit_signals
from titan_elastic.job.stops import allocation_start
from titan_elastic.launch.apart import attempt
from titan_elastic.launch.child import Child, torchrun
from titan_elastic.launch.job import LocalJob
from titan_elastic.launch.last_writes import wait_for_last_writes
from titan_elastic.launch.lighthouse import LocalLighthouse
from titan_elastic.launch.lineup import Lineup, Replica
from titan_elastic.launch.output import queued_output
from titan_elastic.launch.replay import Replay
from titan_elastic.launch.reporting import Reporter
from titan_elastic.launch.resizes import Resizes
from titan_elastic.launch.sizing import AS_A_SPARE, stored_resize
from titan_elastic.protocol import exits
from titan_elastic.protocol.exits import Exit, Reason
from titan_elastic.protocol.faults import LIGHTHOUSE, OF_STORAGE
from titan_elastic.protocol.restarts import at_a_restart
from titan_elastic.spool import outages
from titan_elastic.spool.unwritten import Unwritten

_POLL_SECONDS = 0.05
_WIND_DOWN_SECONDS = 15.0
_EXIT_SECONDS = 5.0
_OUTAGE_SECONDS = 3.0
_LAST_WRITES_SECONDS = 2.0
"""The wait for the run folder after a signal, which the replicas have waited for already."""


class Launcher:
    def __init__(self, job: LocalJob, replay: Replay | None = None) -> None:
        self._job, self._replay = job, replay
        self._run_dir = RunFolder(job.settings).path
        self._history = HistoryWriter(self._run_dir, "launcher")
        self._unwritten = Unwritten()
        self._environ = os.environ | {environment.START_TIME: str(allocation_start())} | self._unwritten.environ
        self._earlier: list[str] = []
        longest_save, size = None, group_size(job.settings)
        self._resizes = Resizes(size)
        with contextlib.suppress(OSError):  # The replicas then report the size.
            self._earlier, longest_save, size = attempt(self._read_past)
        self._lineup = Lineup(job, size, self._warn)
        self._grace = job.settings.resilience.shutdown_timeout_seconds or exits.shutdown_timeout(longest_save)
        self._faults = sorted({fault for fault in job.faults if fault.replica is None}, key=lambda f: f.step)
        self._signals: list[int] = []
        self._was_signalled = False
        self._job_exit: Exit | None = None
        self._terminate_at: float | None = None
        self._kill_at: float | None = None
        self._over_at: float | None = None
        """When to kill those that cannot save, in a job that a replica has reported as over."""
        self._saved_step = 0

    @property
    def _replicas(self) -> list[Replica]:
        return self._lineup.replicas

    def run(self) -> int:
        for number in {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *exit_signals(self._job.settings.resilience)}:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        spool.route_output()
        with queued_output():
            print(f"Run folder: {self._run_dir} (the replicas' own output is in logs/)")
            if self._lineup.size != (asked := group_size(self._job.settings)):
                print(f"The job's size is {self._lineup.size}, as `ctl resize` has left it, and not --replicas {asked}")
            if chaos := self._job.chaos:
                print(f"Chaos: {' '.join(map(str, self._job.faults))}")
                print(f"To replay it, use the same settings with --chaos {chaos.seed} --chaos-every {chaos.every}")
            if self._replay:
                print(f"Trace: {self._replay.summary}. It begins once every replica has trained or stands by")
            with Reporter(self._run_dir, self._job.settings.training.steps, self._earlier) as reporter:
                self._history.listeners.append(reporter.show)
                why = self._run_job(reporter)
                whole = wait_for_last_writes(
                    self._unwritten, lambda: self._was_signalled or self._signals, _LAST_WRITES_SECONDS
                )
            self._signals.clear()
            spool.flush(spool.EXIT_SECONDS)
            trained = any(replica.standing.step for replica in self._replicas)
            self.verdict = reporter.summarize(lambda: signal.SIGINT in self._signals, trained=trained, whole=whole)
            if self._replay:
                print(f"Trace:    {self._replay.outcome()}")
            for replica in self._replicas:
                if replica.eviction:
                    print(f"The job ended without replica {replica.id}, which was evicted: {replica.eviction.message}")
            if why.code:
                print(f"error: {why.message or why.reason}", file=sys.stderr)
        return why.code

    def _read_past(self) -> tuple[list[str], float, int]:
        size = group_size(self._job.settings)
        with contextlib.suppress(OSError):
            size = resized.most if (resized := stored_resize(self._job.settings)) else size
        return list(segments(self._run_dir)), lifetime(self._run_dir).longest_save, size

    def _warn(self, message: str) -> None:
        self._history.emit(events.RUN_WARNING, message=message)

    def _run_job(self, reporter: Reporter) -> Exit:
        with contextlib.ExitStack() as stack:
            scratch = tempfile.TemporaryDirectory(prefix="titan-elastic-", ignore_cleanup_errors=True)
            self._folder = Path(stack.enter_context(scratch))
            lighthouse = self._start_lighthouse(stack)
            try:
                while self._tend():
                    self._fire_faults(lighthouse)
                    if lighthouse and lighthouse.revive():
                        self._warn("The lighthouse died, and was started again")
                    reporter.catch_up()
                    time.sleep(_POLL_SECONDS)
                return self._outcome()
            except Exception as error:
                traceback.print_exc()
                self._stop_in_order()
                message = f"The launcher failed, and stopped the job: {brief(error)}"
                return Exit(outcome="failed", reason="error", message=message)

    def _stop_in_order(self) -> None:
        """Lets the replicas save and exit. It uses little of the launcher, which has just failed."""
        if self._kill_at is None:
            self._terminate_all(time.monotonic())
        assert self._kill_at
        children = [replica.child for replica in self._replicas if replica.child]
        while time.monotonic() < self._kill_at and signal.SIGINT not in self._signals:
            if all(child.code is not None for child in children):
                return
            time.sleep(_POLL_SECONDS)
        self._kill_all()

    def _start_lighthouse(self, stack: contextlib.ExitStack) -> LocalLighthouse | None:
        ft = self._job.settings.fault_tolerance
        if not ft.enable:
            return None
        assert ft.heartbeat_timeout_ms
        lighthouse = LocalLighthouse(ft.heartbeat_timeout_ms, self._run_dir / "logs" / "lighthouse.log")
        stack.callback(lighthouse.close)
        self._environ[environment.LIGHTHOUSE] = f"http://{lighthouse.address}"
        return lighthouse

    def _fire_faults(self, lighthouse: LocalLighthouse | None) -> None:
        """Fires the next fault of the whole job, if it is due."""
        step = max(replica.standing.step for replica in self._replicas) + stride(self._job.settings)
        if self._faults and self._faults[0].step <= step and any(r.standing.in_job for r in self._replicas):
            fault = self._faults.pop(0)
            self._history.emit(events.FAULT_INJECTED, step=step, kind=fault.kind, fault=str(fault))
            if fault.kind != LIGHTHOUSE:
                for replica in self._replicas:
                    begin_outage(self._outages_of(replica), fault, self._job.settings)
            elif lighthouse:
                lighthouse.kill(stay_down=_OUTAGE_SECONDS)

    def _tend(self) -> bool:
        """Handles signals, resizes and exits, and starts the replicas that are due.

        Gives False once nothing runs, and nothing will.
        """
        now = time.monotonic()
        while self._signals:
            self._on_signal(self._signals.pop(0), now)
        # A replica reports a resize before it exits for that, so the exits are read first and handled last.
        ended = [(each, code) for each in self._replicas if each.child and (code := each.child.code) is not None]
        if (size := self._resizes.take(self._folder)) and not self._job_exit:
            self._lineup.resize(size)
        for replica, code in ended:
            self._on_exit(replica, code, now)
        if not self._job_exit:
            self._lineup.fill()
            if self._replay:
                self._replay.advance(self._replicas, self._history, now)
        for replica in self._replicas:
            has_nodes = not (self._replay and self._replay.holds_back(replica))
            if replica.start_at is not None and now >= replica.start_at and has_nodes and not self._job_exit:
                replica.start_at = None
                # One that was sent away comes back only to a job that goes on.
                if not replica.planned_leave or any(other.child for other in self._replicas):
                    self._start(replica)
        if self._terminate_at is not None and now >= self._terminate_at:
            self._terminate_all(now)
        if self._over_at is not None and now >= self._over_at:
            self._kill_stragglers()
        if self._kill_at is not None and now >= self._kill_at:
            self._kill_all()
        return any(r.child or (r.start_at is not None and not self._job_exit) for r in self._replicas)

    def _on_signal(self, number: int, now: float) -> None:
        self._was_signalled = True
        if self._kill_at is not None and number == signal.SIGINT:
            self._kill_at = now
            return
        name = signal.Signals(number).name
        saves = self._job.settings.resilience.exit_signal_handler
        message = f"Received {name}" + (
            "" if saves else ", and resilience.exit_signal_handler is off: nothing was saved"
        )
        self._warn(f"{message}. Stopping the job; Ctrl-C again kills it")
        self._end(Exit(outcome="interrupted" if saves else "failed", reason="signal", message=message), now)

    def _end(self, why: Exit, terminate_at: float) -> None:
        self._job_exit = self._job_exit or why
        if self._kill_at is None:
            self._terminate_at = min(terminate_at, self._terminate_at or terminate_at)

    def _on_exit(self, replica: Replica, code: int, now: float) -> None:
        crash = Exit(outcome="failed", reason="killed", message=f"It died, and torchrun exited with {code}")
        report = take_report(self._folder, replica.id) or Report(why=crash)
        why = report.why
        lost_its_nodes, replica.lost_its_nodes = replica.lost_its_nodes, False
        if why.reason == "evicted":
            self._on_eviction(replica, why, now)
            return
        is_wanted_again = replica.saw_resize and exits.size_in(why.message) and replica.id < self._lineup.size
        if (replica.dismissed or is_wanted_again) and not report.job_over and why.outcome != "finished":
            self._replicas.remove(replica)
            return
        if lost_its_nodes and (why.outcome == "failed" or why.reason == "signal") and not self._job_exit:
            replica.child, replica.last, replica.start_at = None, why, now
            replica.restarts.total += 1  # Its successor is no new launch.
            return
        if self._job.chaos and why.reason == "signal" and not self._job_exit:  # As a scheduler would resume it.
            replica.child, replica.last, replica.start_at = None, why, now
            return
        replica.child, replica.last = None, why if replica.standing.in_job or not self._job_exit else None
        if self._job_exit and replica.standing.stands_by and why.outcome == "interrupted":
            replica.last = None  # It saves nothing, so its exit does not show that the stop was clean.
        replica.planned_leave = why.outcome == "interrupted"
        if why.reason == "drain" and not report.job_over:
            replica.last = None
            return
        if why.refused_for == "secret" and not self._job_exit:
            self._restart_or_give_up(replica, why, now)
            return
        if why.reason == "refused":
            self._give_up(replica, why, "turned away", now)
            return
        # At a first start, it would come back on the same hardware. Later, what it lacks may be away for a while.
        if why.reason == "host_fault" and not replica.restarts.total and not replica.standing.progress:
            self._give_up(replica, why, "its host is at fault", now)
            return
        if (replica.restarts.total or replica.newcomer) and not replica.standing.in_job:
            why = at_a_restart(why)
        if (report.job_over and why.reason != "diverged") or why.outcome in ("finished", "stopped", "fatal"):
            self._end(why, now + _WIND_DOWN_SECONDS if report.job_over else now)
            if report.job_over:
                self._over_at = self._over_at or now + _WIND_DOWN_SECONDS + _EXIT_SECONDS
                self._saved_step = max(self._saved_step, 0 if why.code else replica.standing.step)
            for other in self._replicas:
                if other.child and not other.standing.in_job:  # It would take the job up again.
                    other.child.kill()
        if not self._job_exit and (not replica.planned_leave or why.reason == "signal"):
            self._restart_or_give_up(replica, why, now)

    def _on_eviction(self, replica: Replica, why: Exit, now: float) -> None:
        """Gives the replica up, since it would come back on the same hardware.

        Even if it was the last to hold the state, those that are still starting can go on from a checkpoint.
        """
        replica.child, replica.eviction, replica.dismissed = None, why, False
        self._give_up(replica, why, "evicted", now)

    def _restart_or_give_up(self, replica: Replica, why: Exit, now: float) -> None:
        # An outage says nothing about the replica, so its restarts do not run out while the job gets further.
        peers = self._replicas if why.reason in ("storage_unavailable", "data_unavailable") else [replica]
        step = max(each.standing.progress for each in peers)
        if (delay := replica.restarts.after_failure(step)) is not None:
            replica.start_at = now + max(delay, replica.planned_leave)
            return
        self._give_up(replica, why, f"--max-restarts {self._job.max_restarts}", now)

    def _give_up(self, replica: Replica, why: Exit, cause: str, now: float) -> None:
        shortage = None if self._job_exit else self._shortage()
        told = f"Replica {replica.id} is not started again ({cause}): {why.message}"
        message = ". ".join(filter(None, [told, shortage, f"See {self._log(replica)}"]))
        self._warn(message)
        replica.last = replace(why, message=message)
        if shortage:
            self._end(replica.last, now)

    def _shortage(self) -> str | None:
        """Says why the replicas that are left cannot train on, if they cannot."""
        left = [each for each in self._replicas if each.is_coming]
        # One that was sent away comes back only to a job that goes on.
        if not any(each.child or not each.planned_leave for each in left):
            return "No replica is left"
        if len(left) < (fewest := self._job.settings.fault_tolerance.min_replica_size):
            return f"That leaves {len(left)}, fewer than fault_tolerance.min_replica_size = {fewest}"
        return None

    def _start(self, replica: Replica) -> None:
        job = self._job
        if replica.last:
            reason = replica.last.message or replica.last.reason
            self._history.emit(
                events.REPLICA_RESTARTED, subject=replica.id, restarts=replica.restarts.total, reason=reason
            )
        command = [*torchrun(job.ranks, self._grace), *job.arguments, f"--fault_tolerance.replica_id={replica.id}"]
        command += [f"--resilience.shutdown_timeout_seconds={self._grace}"]
        replica.spare = replica.id >= self._lineup.size
        command += [AS_A_SPARE] * replica.spare
        if port := job.settings.inspector.port:
            command.append(f"--inspector.port={port + replica.id}")
        if port := job.settings.fault_tolerance.port:
            command.append(f"--fault_tolerance.port={port + replica.id * (job.ranks + 1)}")
        environ = self._environ | self._lineup.hardware_of(replica)
        environ |= {
            environment.RESTARTS: str(replica.restarts.total),
            environment.FAULTS: " ".join(map(str, job.faults)),
            environment.LAUNCH_FOLDER: str(self._folder),
            environment.STANDING: replica.standing.name,
        }
        if any(fault.kind in OF_STORAGE and fault.replica in (replica.id, None) for fault in job.faults):
            environ[outages.FOLDER] = str(self._outages_of(replica))
        replica.standing.expect_start()
        try:
            replica.child = Child(command, environ, self._log(replica))
        except OSError as error:  # Python itself may be on the storage that is away.
            cause: Reason = "storage_unavailable" if storage_error(error) else "error"
            replica.last = Exit(outcome="failed", reason=cause, message=f"It could not be started: {brief(error)}")
            replica.planned_leave = False
            self._restart_or_give_up(replica, replica.last, time.monotonic())

    def _outages_of(self, replica: Replica) -> Path:
        return self._folder / f"outages-{replica.id}"

    def _log(self, replica: Replica) -> Path:
        return self._run_dir / "logs" / f"replica-{replica.id}.log"

    def _terminate_all(self, now: float) -> None:
        self._terminate_at, self._kill_at = None, now + self._grace + _EXIT_SECONDS
        for replica in self._replicas:
            if replica.child:
                replica.child.terminate()

    def _kill_stragglers(self) -> None:
        """Kills the replicas that are frozen, or behind the last save, as spares are. Any other may still be saving."""
        for replica in self._replicas:
            if replica.child and (replica.standing.step < self._saved_step or replica.child.frozen):
                replica.child.kill()

    def _kill_all(self) -> None:
        for replica in self._replicas:
            if replica.child:
                replica.child.kill()

    def _outcome(self) -> Exit:
        lasts = [replica.last for replica in self._replicas if replica.last]
        if finished := next((why for why in lasts if why.outcome == "finished"), None):
            return finished
        # A stop that was asked for is clean only if the replicas managed it.
        if self._job_exit and (self._job_exit.code or not lasts or any(why.code == 0 for why in lasts)):
            return next((why for why in lasts if why.reason == "save_failed"), self._job_exit)
        return min(lasts, key=lambda why: why.code, default=exits.DRAINED)
