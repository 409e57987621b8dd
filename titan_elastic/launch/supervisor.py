"""Forks the trainer, ends it when it hangs, and forks it again when it fails.

A fresh process is the one restart that leaks nothing, and that survives a segfault or a broken CUDA context.
"""

import os
import time

from titan_elastic.config import environment
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.background import brief
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.outages import StorageWait, unavailable
from titan_elastic.job.outcome import Report
from titan_elastic.job.signals import Signals
from titan_elastic.job.standing import Standing
from titan_elastic.job.watchdog_state import Activity, WatchdogState
from titan_elastic.launch.trainer_process import Afresh, Trainer, TrainerExit, TrainerProcess
from titan_elastic.protocol.deadlines import Stall, StorageStall
from titan_elastic.protocol.exits import Exit, Stop
from titan_elastic.protocol.restarts import Restarts

_WARN_SECONDS = 10.0
_WORTH_A_RESTART = ("error", "killed", "crashed", "hung", "diverged")
_NOT_CAUSED_BY_A_SIBLING = ("killed", "crashed", "hung", "storage_unavailable", "host_fault", "refused")


class Supervisor:
    def __init__(
        self, settings: Settings, history: HistoryWriter, signals: Signals, watchdog_state: WatchdogState
    ) -> None:
        self._watchdog_state = watchdog_state
        self._settings = settings
        self._history = history
        self._signals = signals
        self._rank = int(os.environ["RANK"])
        # The trainer's own end wakes it at once. A sibling's has to be polled for.
        self._poll_seconds = 0.2 if os.environ["WORLD_SIZE"] == "1" else 0.05
        self._restarts = Restarts(settings.resilience.max_restarts, settings.resilience.max_identical_failures)
        self._outage = StorageWait(settings)
        self._cold = False
        self._standing = Standing()

    def run(self, trainer: Trainer | Afresh) -> Report:
        from titan_elastic.runtime import siblings

        self._siblings = siblings.Siblings(self._settings.comm.init_timeout_seconds)
        while True:
            try:
                process, exits = self._run_once(trainer)
                if not self._start_met_outage(exits) and (report := self._restart_or_report(exits)):
                    return report
                self._wait_for_storage(process)
            except RuntimeError as error:
                message = f"A sibling's supervisor was lost, or late for comm.init_timeout_seconds: {brief(error)}"
                return Report(why=Exit(outcome="failed", reason="error", message=message))

    def _run_once(self, trainer: Trainer | Afresh) -> tuple[TrainerProcess, list[TrainerExit]]:
        environ = self._siblings.begin_attempt()
        environ[environment.RESTARTS] = str(int(environment.number(environment.RESTARTS) or 0) + self._restarts.total)
        environ[environment.COLD] = "1" if self._cold else ""
        environ[environment.STANDING] = f"{os.environ.get(environment.STANDING, '')} {self._standing.name}"
        self._standing.expect_start()
        name = f"replica-{self._settings.fault_tolerance.replica_id}-rank-{self._rank}-{time.time():.0f}.txt"
        self._signals.holds_state = True
        process = TrainerProcess(
            trainer, self._watchdog_state, environ, RunFolder(self._settings).path / "stacks" / name
        )
        try:
            overdue = self._watch(process)
            self._siblings.count("hung", int(overdue is not None and overdue.reason == "hung"))
            order = self._siblings.count("failed", 1) if overdue or process.failed else 0
            # All stand still before any is killed: a rank's death would change what its siblings' stacks show.
            process.hold()
            self._siblings.share("held", "")
            dump = bool(self._siblings.count("hung"))
        except BaseException:
            process.end(dump=False)
            raise
        ended = process.end(dump=dump)
        ended.order, ended.signalled = order, bool(self._signals.number)
        ended.ready_for = self._standing.progress if self._standing.stands_by else 0
        if overdue:
            ended.report = Report(why=overdue)
        texts = self._siblings.share("end", ended.model_dump_json())
        return process, [TrainerExit.model_validate_json(text) for text in texts]

    def _watch(self, process: TrainerProcess) -> Exit | None:
        """Waits until the trainer ends, a sibling fails, or the trainer is overdue. Gives an exit in the last case."""
        stall, excuses, forwarded = Stall(time.monotonic()), 0, False
        storage, warned = StorageStall(time.monotonic()), False
        while not process.over(self._poll_seconds) and not self._siblings.count("failed"):
            activity = process.activity
            if self._signals.number and activity.beats and not forwarded:  # It has its handlers once it has reported.
                forwarded = True
                process.signal(self._signals.number)
            waits_for = process.waits_for
            storage.observe(activity.beats, waits_for, time.monotonic())
            if storage.seconds >= min(_WARN_SECONDS, activity.limit or _WARN_SECONDS) and not warned:
                message = f"Rank {self._rank} waits for storage, in {waits_for}. That does not count as a hang"
                self._history.emit(events.RUN_WARNING, step=activity.committed, message=message)
                warned = True
            warned &= bool(storage.total)
            if storage.seconds and (why := self._stalled_too_long(activity, storage, f"no answer from {waits_for}")):
                return why
            # Its siblings wait for a rank that collects garbage or waits for storage, and are no more hung than it is.
            seen = self._siblings.count("excused", int(activity.collecting or bool(storage.seconds)))
            excuses = excuses if activity.collecting and not storage.seconds else seen
            self._watchdog_state.excuse(excuses)
            silent = stall.seconds((activity.beats, excuses), time.monotonic())
            if self._settings.resilience.enable_ft_package and activity.limit:
                if silent > activity.limit:
                    return self._hung(
                        activity, f"made no progress in section {activity.section} for {activity.limit:.1f} s"
                    )
                if silent > activity.stopped_limit and process.stopped:
                    return self._hung(
                        activity, f"was stopped in section {activity.section} for {activity.stopped_limit:.1f} s"
                    )
        return None

    def _stalled_too_long(self, activity: Activity, storage: StorageStall, trouble: str) -> Exit | None:
        settings = self._settings
        if not activity.committed and storage.seconds > settings.fault_tolerance.quorum_timeout_seconds:
            return unavailable(trouble)
        if not activity.beats and self._signals.received:  # It has no handlers yet, and nothing to save.
            return self._signals.received
        limit = max(settings.monitor.checkpoint_timeout_seconds, activity.limit)
        if settings.resilience.enable_ft_package and storage.total > limit:
            return unavailable(trouble, "monitor.checkpoint_timeout_seconds")
        return None

    def _start_met_outage(self, exits: list[TrainerExit]) -> bool:
        """Says whether storage ended the trainers' start, and pauses if so. That is no failure, and no restart."""
        trouble = next((e.report.outage for e in exits if e.report and e.report.outage), None)
        if not trouble or any(e.committed or e.lingers for e in exits):
            self._outage = StorageWait(self._settings)
            return False
        if self._signals.received:
            raise Stop(self._signals.received)
        self._signals.holds_state = False
        self._outage.back_off(trouble)
        return True

    def _wait_for_storage(self, last: TrainerProcess) -> None:
        """Waits until the run folder answers on every host, and has let go of the last trainers. Raises Stop."""
        while not last.gone():
            self._outage.note("it keeps the last trainer from ending")
            time.sleep(self._poll_seconds)
        self._outage.outlast(lambda: None)
        ready, since = self._siblings.count("ready", 1), time.monotonic()
        while ready < int(os.environ["WORLD_SIZE"]):
            if time.monotonic() > since + self._settings.fault_tolerance.quorum_timeout_seconds:
                raise Stop(unavailable("another rank still waits for it"))
            time.sleep(self._poll_seconds)
            ready = self._siblings.count("ready")

    @staticmethod
    def _hung(activity: Activity, what: str) -> Exit:
        return Exit(outcome="failed", reason="hung", message=f"The trainer {what} (see {activity.setting})")

    def _restart_or_report(self, exits: list[TrainerExit]) -> Report | None:
        """Gives the report to exit with, or None to fork the trainer again.

        Every rank's supervisor has the same exits, and so decides alike.
        """
        culprits, report = blame(exits)
        why, step = report.why, max(ended.step for ended in exits)
        self._history.common["step"] = committed = max(ended.committed for ended in exits)
        if why.reason == "host_fault":
            # Rank 0 may have begun the outcome file after another rank had written to it.
            recorded = report.recorded and (self._rank != 0 or culprits[0].rank == 0)
            return Report(why=why, recorded=recorded, elsewhere=not _is_on_this_host(culprits[0].rank))
        if why.reason not in _WORTH_A_RESTART or why.outcome == "fatal":
            return report
        for ended in culprits if self._rank == 0 and why.reason != "diverged" else ():
            where = ended.model_dump(include={"rank", "host", "device", "step", "section", "stacks"})
            event = events.RANK_HUNG if why.reason == "hung" else events.RANK_FAILED
            self._history.emit(event, **where, reason=why.message)
        if not self._settings.resilience.inprocess_restart or any(e.signalled or e.lingers for e in exits):
            return report
        # SIGKILL comes from outside, and a failure before any step may be this host's: neither condemns the job.
        # A hang's message holds a time that varies.
        sameness = {"killed": None, "hung": culprits[0].section}.get(why.reason, why.message)
        progress = max(committed, *(ended.ready_for for ended in exits))
        delay = self._restarts.after_failure(progress, None if sameness is None or not step else (step, sameness))
        if self._restarts.repeats_itself:
            message = f"The same failure {self._restarts.identical} times running, at step {step}: {why.message}"
            return Report(why=Exit(outcome="fatal", reason="repeated_failure", message=message, failed_step=step))
        if delay is None:
            message = f"No progress in resilience.max_restarts = {self._restarts.limit} restarts: {why.message}"
            return Report(why=Exit(outcome="failed", reason="restart_limit", message=message))
        # A failure before any step may be the warm-up's. If it is the model's, a real step shows it, with its number.
        self._cold = not progress and (self._cold or (not step and why.reason != "killed"))
        if self._rank == 0:
            replica = self._settings.fault_tolerance.replica_id
            fields = {"subject": replica, "restarts": self._restarts.total, "reason": why.message, "in_process": True}
            self._history.emit(events.REPLICA_RESTARTED, step=step, **fields)
        self._signals.holds_state = False
        time.sleep(delay)
        return None


def _is_on_this_host(rank: int) -> bool:
    first = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
    return first <= rank < first + int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def blame(exits: list[TrainerExit]) -> tuple[list[TrainerExit], Report]:
    """Gives the ranks at fault, and the report that explains the replica's end.

    One rank's failure fails its siblings, so the first of the gravest kind is the cause. An eviction holds whatever
    else went wrong on the way out, or the trainer would be forked again on the same hardware.
    """

    def gravity(ended: TrainerExit) -> tuple[int, int, int]:
        assert ended.report
        why = ended.report.why
        kinds = [why.outcome == "fatal", why.outcome == "finished", why.reason == "evicted"]
        kinds += [why.reason in _NOT_CAUSED_BY_A_SIBLING, ended.report.abrupt, why.outcome == "failed", True]
        return kinds.index(True), ended.order, ended.rank

    first = min((ended for ended in exits if ended.report), key=gravity)
    assert first.report
    if first.report.why.reason != "hung":
        return [first], first.report
    # The rank that ran out of time first may only have been waiting for the one that is stuck.
    stuck = [e for e in exits if e.stopped] or [e for e in exits if not e.in_collective]
    return stuck or [first], first.report
