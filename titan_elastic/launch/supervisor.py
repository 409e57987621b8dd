"""Imports once, forks the trainer, ends it when it hangs, and forks it again when it fails.

A fresh process is the one restart that leaks nothing, and that survives a segfault or a broken CUDA context.
"""

import os
import sys
import time
from collections.abc import Callable

from titan_elastic.config import environment
from titan_elastic.config.schema import Settings
from titan_elastic.history import events
from titan_elastic.history.writer import HistoryWriter
from titan_elastic.job.background import brief
from titan_elastic.job.beacon import Beacon, Pulse
from titan_elastic.job.folder import RunFolder
from titan_elastic.job.outcome import Report
from titan_elastic.job.signals import Signals
from titan_elastic.launch.life import Ending, Life, Trainer
from titan_elastic.policy.deadlines import Stall
from titan_elastic.policy.exits import Exit
from titan_elastic.policy.restarts import Restarts

_LATE_IMPORT = "_TITAN_ELASTIC_LATE_IMPORT"
_WORTH_A_RESTART = ("error", "killed", "crashed", "hung", "diverged")


class Supervisor:
    def __init__(self, settings: Settings, history: HistoryWriter, signals: Signals, beacon: Beacon) -> None:
        self._beacon = beacon
        self._settings = settings
        self._history = history
        self._signals = signals
        self._rank = int(os.environ["RANK"])
        # The trainer's own end wakes it at once. A sibling's has to be polled for.
        self._poll_seconds = 0.2 if os.environ["WORLD_SIZE"] == "1" else 0.05
        self._restarts = Restarts(settings.resilience.max_restarts, settings.resilience.max_identical_failures)

    def run(self, preload: Callable[[], object], trainer: Trainer) -> Report:
        if not os.environ.get(_LATE_IMPORT):
            preload()
        from titan_elastic.replication import siblings

        if not siblings.fork_is_safe() and not os.environ.get(_LATE_IMPORT):
            print("An import initialised CUDA, so each restart will import TorchTitan again", file=sys.stderr)
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_LATE_IMPORT: "1"})
        self._siblings = siblings.Siblings(self._settings.comm.init_timeout_seconds)
        while True:
            try:
                endings = self._one_life(trainer)
            except RuntimeError as error:
                message = f"A sibling's supervisor was lost, or late for comm.init_timeout_seconds: {brief(error)}"
                return Report(why=Exit(outcome="failed", reason="error", message=message))
            if report := self._settle(endings):
                return report

    def _one_life(self, trainer: Trainer) -> list[Ending]:
        environ = self._siblings.begin_life()
        environ[environment.RESTARTS] = str(int(environment.number(environment.RESTARTS) or 0) + self._restarts.total)
        name = f"replica-{self._settings.fault_tolerance.replica_id}-rank-{self._rank}-{time.time():.0f}.txt"
        self._signals.holds_state = True
        life = Life(trainer, self._beacon, environ, RunFolder(self._settings).path / "stacks" / name)
        try:
            overdue = self._watch(life)
            self._siblings.count("hung", int(overdue is not None))
            order = self._siblings.count("failed", 1) if overdue or life.failed else 0
            # All stand still before any is killed: a rank's death would change what its siblings' stacks show.
            life.hold()
            self._siblings.share("held", "")
            dump = bool(self._siblings.count("hung"))
        except BaseException:
            life.end(dump=False)
            raise
        ending = life.end(dump=dump)
        ending.order, ending.signalled = order, bool(self._signals.number)
        if overdue:
            ending.report = Report(why=overdue)
        return [Ending.model_validate_json(text) for text in self._siblings.share("end", ending.model_dump_json())]

    def _watch(self, life: Life) -> Exit | None:
        """Until the trainer ends, a sibling fails, or the trainer is overdue."""
        stall, excuses, forwarded = Stall(time.monotonic()), 0, False
        while not life.over(self._poll_seconds) and not self._siblings.count("failed"):
            pulse = life.pulse
            if self._signals.number and pulse.beats and not forwarded:  # It has its handlers once it has a pulse.
                forwarded = True
                life.signal(self._signals.number)
            # Its siblings wait for a rank that collects garbage, and are no more hung than it is.
            seen = self._siblings.count("collecting", int(pulse.collecting))
            excuses = excuses if pulse.collecting else seen
            silent = stall.seconds((pulse.beats, excuses), time.monotonic())
            if self._settings.resilience.enable_ft_package and pulse.limit:
                if silent > pulse.limit:
                    return self._hung(pulse, f"made no progress in section {pulse.section} for {pulse.limit:.1f} s")
                if silent > pulse.stopped_limit and life.stopped:
                    return self._hung(pulse, f"was stopped in section {pulse.section} for {pulse.stopped_limit:.1f} s")
        return None

    @staticmethod
    def _hung(pulse: Pulse, what: str) -> Exit:
        return Exit(outcome="failed", reason="hung", message=f"The trainer {what} (see {pulse.setting})")

    def _settle(self, endings: list[Ending]) -> Report | None:
        """None to begin another life. Every rank's supervisor has the same endings, and so decides alike."""
        culprits, report = blame(endings)
        why, step = report.why, max(ending.step for ending in endings)
        self._history.common["step"] = committed = max(ending.committed for ending in endings)
        if why.reason not in _WORTH_A_RESTART or why.outcome == "fatal":
            return report
        for ending in culprits if self._rank == 0 and why.reason != "diverged" else ():
            where = ending.model_dump(include={"rank", "host", "device", "step", "section", "stacks"})
            event = events.RANK_HUNG if why.reason == "hung" else events.RANK_FAILED
            self._history.emit(event, **where, reason=why.message)
        if not self._settings.resilience.inprocess_restart or any(e.signalled or e.lingers for e in endings):
            return report
        # SIGKILL comes from outside, and a failure before any step may be this host's: neither condemns the job.
        # A hang's message holds a time that varies.
        sameness = {"killed": None, "hung": culprits[0].section}.get(why.reason, why.message)
        delay = self._restarts.after_failure(committed, None if sameness is None or not step else (step, sameness))
        if self._restarts.repeats_itself:
            message = f"The same failure {self._restarts.identical} times running, at step {step}: {why.message}"
            return Report(why=Exit(outcome="fatal", reason="repeated_failure", message=message))
        if delay is None:
            message = f"No progress in resilience.max_restarts = {self._restarts.limit} restarts: {why.message}"
            return Report(why=Exit(outcome="failed", reason="restart_limit", message=message))
        if self._rank == 0:
            replica = self._settings.fault_tolerance.replica_id
            fields = {"subject": replica, "restarts": self._restarts.total, "reason": why.message, "in_process": True}
            self._history.emit(events.REPLICA_RESTARTED, step=step, **fields)
        self._signals.holds_state = False
        time.sleep(delay)
        return None


def blame(endings: list[Ending]) -> tuple[list[Ending], Report]:
    """One rank's failure fails its siblings, so the first of the gravest kind is the cause."""

    def gravity(ending: Ending) -> tuple[int, int, int]:
        assert ending.report
        why = ending.report.why
        kinds = [why.outcome == "fatal", why.outcome == "finished", why.reason in ("killed", "crashed", "hung")]
        kinds += [ending.report.abrupt, why.outcome == "failed", True]
        return kinds.index(True), ending.order, ending.rank

    first = min((ending for ending in endings if ending.report), key=gravity)
    assert first.report
    if first.report.why.reason != "hung":
        return [first], first.report
    # The rank that ran out of time first may only have been waiting for the one that is stuck.
    stuck = [e for e in endings if e.stopped] or [e for e in endings if not e.in_collective]
    return stuck or [first], first.report
