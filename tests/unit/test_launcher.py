"""The launcher's decisions, about replicas that only report, in a run folder with no history."""

import errno
import itertools
import signal
import types

import pytest

from tests.harness import DEMO
from titan_elastic import spool
from titan_elastic.config import environment
from titan_elastic.config.errors import BadInput
from titan_elastic.config.live import SIZE
from titan_elastic.config.schema import Settings
from titan_elastic.job import stored_commands
from titan_elastic.job.outcome import Report, tell_launcher
from titan_elastic.job.standing import Standing
from titan_elastic.launch import launcher as module
from titan_elastic.launch.hardware import Machine
from titan_elastic.launch.job import LocalJob, plan_job
from titan_elastic.launch.replay import Replay
from titan_elastic.launch.resizes import report_resize
from titan_elastic.launch.supervisor import blame
from titan_elastic.launch.trainer_process import TrainerExit
from titan_elastic.planning.pool import Move, Schedule
from titan_elastic.protocol.commands import Command
from titan_elastic.protocol.exits import DRAINED, FINISHED, Exit, host_fault, refusal, sent_away
from titan_elastic.protocol.members import MemberState, admit

KILLED, SIGNALLED = Exit(outcome="failed", reason="killed"), Exit(outcome="interrupted", reason="signal")
EVICTED = Exit(outcome="failed", reason="evicted", message="It erred")


class Child:
    def __init__(self, command, environ, _):
        self.is_spare, self.gpus = "--fault_tolerance.spare=true" in command, environ.get("CUDA_VISIBLE_DEVICES")
        self.code, self.frozen, self.got = None, False, set()

    def terminate(self):
        self.got.add("TERM")

    def kill(self):
        self.got.add("KILL")


class Launch:
    def __init__(self, folder, replicas, monkeypatch, spares=0, gpus=(), fewest=1, replay=None):
        self.now, self.warnings, self._commands = 0.0, [], itertools.count()
        monkeypatch.setattr(module, "Child", Child)
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setenv(environment.LAUNCH_FOLDER, str(folder))
        settings = Settings().replace("job", dump_folder=str(folder / "run"))
        settings = settings.replace("fault_tolerance", enable=True, group_size=replicas, min_replica_size=fewest)
        settings = settings.replace("resilience", exit_signal_handler=True)
        job = LocalJob(settings, [], 1, Machine(list(gpus), 2, 1), [], max_restarts=1, spares=spares)
        self._launcher = module.Launcher(job, replay)
        self._launcher._history.listeners.append(lambda event: self.warnings.append(event.get("message")))
        self._launcher._folder, self.replicas = folder, self._launcher._replicas
        self.after(0)

    def after(self, seconds):
        self.now += seconds
        return self._launcher._tend()

    def __getitem__(self, replica):
        return next(each for each in self.replicas if each.id == replica)

    @property
    def running(self):
        """Gives the ids, each with whether it was started as a spare."""
        return {each.id: each.child.is_spare for each in self.replicas if each.child}

    def commits(self, replica, step, event="step.committed"):
        for name in ("replica.started", event):
            Standing(self[replica].standing.name).observe({"event": name, "step": step})

    def resized(self, size, command=None):
        command = command or f"{next(self._commands):018x}"
        report_resize({"event": "command.agreed", "key": SIZE, "id": command, "size": size})
        self.after(0)
        return command

    def exits(self, replica, why, **more):
        tell_launcher(replica, Report(why=why, **more))
        self[replica].child.code = 1
        self.after(0)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    return lambda replicas, **options: Launch(tmp_path, replicas, monkeypatch, **options)


def test_once_the_job_is_over_only_a_replica_that_may_still_be_saving_keeps_its_grace(launch):
    job = launch(5)
    _, level, behind, frozen, starting = (replica.child for replica in job.replicas)
    for replica, step in enumerate([9, 9, 4, 9]):
        job.commits(replica, step)
    frozen.frozen = True
    job.exits(0, FINISHED, job_over=True)
    assert [child.got for child in (level, behind, frozen, starting)] == [set(), set(), set(), {"KILL"}]
    job.after(60)
    job.after(60)
    assert [child.got for child in (level, behind, frozen)] == [{"TERM"}, {"TERM", "KILL"}, {"TERM", "KILL"}]
    job.after(600)
    assert "KILL" in level.got


def test_a_replica_that_cannot_start_again_in_an_outage_ends_neither_the_job_nor_its_own_restarts(launch):
    job = launch(2)
    job.commits(1, 1)
    job.exits(1, Exit(outcome="failed", reason="killed"))
    for step in range(2, 6):
        job.commits(0, step)
        job.exits(1, Exit(outcome="failed", reason="storage_unavailable"))
        assert job.replicas[1].child
    job.exits(1, Exit(outcome="fatal", reason="bad_input"))
    job.after(60)
    assert job.replicas[0].child.got == set()


@pytest.mark.parametrize(("differs", "starts_again"), [("secret", True), ("settings", False)])
def test_a_replica_that_is_refused_starts_again_only_for_a_lost_secret(launch, differs, starts_again):
    holder = MemberState(replica=0, incarnation="a", job="job", has_state=True)
    objection = admit([holder, MemberState(replica=1, incarnation="b", job="job", **{differs: "other"})])[1]["b"]
    job = launch(2)
    job.exits(1, refusal(1, objection))
    assert bool(job.replicas[1].child) == starts_again


def test_a_fault_of_the_host_is_tried_again_only_if_the_replica_has_started_before(launch):
    job = launch(2)
    job.commits(0, 1)
    for replica in (0, 1):
        job.exits(replica, host_fault("no GPU"))
    job.after(60)
    assert [bool(replica.child) for replica in job.replicas] == [True, False]


def test_a_replica_whose_python_is_on_storage_that_is_away_is_started_later(launch, monkeypatch):
    def fail(*_):
        raise OSError(errno.ESTALE, "Stale file handle", "python")

    job = launch(2)
    with monkeypatch.context() as patch:
        patch.setattr(module, "Child", fail)
        job.commits(0, 1)
        job.exits(1, Exit(outcome="failed", reason="killed"))
        job.commits(0, 2)
        job.after(0)
        assert not job.replicas[1].child
        job.commits(0, 3)
        job.after(60)
    job.after(60)
    assert job.replicas[1].child and job.replicas[0].child.got == set()


def test_the_launcher_keeps_the_size_and_the_spares_running_and_reuses_the_gpus_of_those_that_left(launch):
    job = launch(2, spares=1, gpus="abcde")
    assert job.running == {0: False, 1: False, 2: True}
    grown = job.resized(4)
    assert job.running == {0: False, 1: False, 2: True, 3: False, 4: True}
    for replica in range(4):
        job.commits(replica, 5)
    job.commits(4, 5, "spare.ready")

    job.resized(1)
    assert [job[replica].child.got for replica in range(5)] == [set(), set(), set(), set(), {"TERM"}]
    for replica, why in ((1, DRAINED), (3, KILLED), (4, SIGNALLED)):
        job.exits(replica, why)
    job.resized(4, grown)  # From a replica that lags.
    job.after(60)
    assert job.running == {0: False, 2: True} and not job.warnings

    job.resized(3)
    assert {each.id: each.child.gpus for each in job.replicas} == {0: "a", 1: "b", 2: "c", 3: "d"}


def test_a_replica_that_is_sent_away_returns_only_for_a_resize(launch):
    job = launch(3)
    for replica in range(3):
        job.commits(replica, 5)
    job.exits(1, DRAINED)
    job.resized(2)
    job.resized(3)
    job.exits(2, sent_away(2))
    assert list(job.running) == [0, 2]
    job.exits(2, sent_away(2))  # The job has lost the second command.
    job.after(60)
    assert list(job.running) == [0]


def test_a_replica_that_missed_a_smaller_size_stays_an_ordinary_member(launch):
    job = launch(3)
    for replica in range(3):
        job.commits(replica, 5)
    job.resized(2)
    job.resized(3)
    assert job[2].is_coming
    job.exits(2, DRAINED)
    job.after(60)
    assert list(job.running) == [0, 1]


def test_a_size_that_the_gpus_cannot_hold_is_told_once_and_a_member_that_leaves_makes_room_for_the_spare(launch):
    job = launch(1, spares=1, gpus="abc")
    job.resized(4)
    job.after(1)
    (warning,) = job.warnings
    assert "No GPU is free for 2 of the job's 5 replicas" in warning and list(job.running) == [0, 1, 2]
    job.commits(2, 5)
    job.resized(2)
    job.exits(2, DRAINED)
    assert job.running == {0: False, 1: True, 2: True} and len(job.warnings) == 1


def test_bad_input_of_a_replica_that_a_resize_added_does_not_end_the_job(launch):
    job = launch(1)
    job.resized(2)
    job.exits(1, Exit(outcome="fatal", reason="bad_input"))
    job.after(60)
    assert job[0].child.got == set()


@pytest.mark.parametrize(("replicas", "command", "size"), [(2, "a", 4), (3, "a", 3), (2, "a+1", 2)])
def test_a_relaunch_starts_the_live_size_unless_the_size_was_changed_since(launch, tmp_path, replicas, command, size):
    stored_commands.write(tmp_path / "run", 0, (Command(SIZE, 4, 1, command, instead_of=2),))
    assert spool.flush(60)
    assert launch(replicas, spares=1).running == {replica: replica == size for replica in range(size + 1)}


def test_a_spares_restarts_run_out_only_if_it_does_not_become_ready_for_a_later_step(launch):
    job = launch(1, spares=1)
    for step in (0, 500, 9000, 9000):
        assert job[1].child
        job.commits(1, step, "spare.ready")
        job.exits(1, KILLED)
        job.after(60)
    assert list(job.running) == [0] and job[0].child.got == set()


def test_a_spare_that_is_still_starting_when_the_job_ends_spoils_no_outcome(launch):
    job = launch(1, spares=2)
    job.commits(0, 9)
    job.commits(1, 9, "spare.promoted")  # It has committed nothing, and may be saving.
    job.exits(0, stopped := Exit(outcome="stopped", reason="stop"), job_over=True)
    job.after(60)
    assert [job[replica].child.got for replica in (1, 2)] == [{"TERM"}, {"TERM", "KILL"}]
    job.exits(2, KILLED)
    assert job._launcher._outcome() == stopped


def test_a_spares_clean_exit_does_not_hide_that_the_members_died_in_a_stop(launch):
    job = launch(1, spares=1)
    job.commits(0, 9)
    job.commits(1, 3, "spare.ready")
    job._launcher._signals.append(15)
    job.after(0)
    job.exits(1, SIGNALLED)
    job.exits(0, KILLED)
    assert job._launcher._outcome() == KILLED


@pytest.mark.parametrize("evicted", [1, 2], ids=["a member", "a spare"])
@pytest.mark.parametrize("late", [False, True], ids=["before the end", "after the end"])
def test_a_job_that_goes_back_and_finishes_without_its_evicted_replica_has_finished(launch, evicted, late):
    job = launch(2, spares=1, fewest=2)
    others = [replica for replica in range(3) if replica != evicted]
    for replica in range(3):
        job.commits(replica, 8)
    if not late:
        job.exits(evicted, EVICTED)
        for replica in others:
            job.commits(replica, 4)
        job.after(600)
        assert list(job.running) == others and not any(job[replica].child.got for replica in others)
    for replica in others:
        job.commits(replica, 9)
        job.exits(replica, FINISHED, job_over=True)
    if late:
        job.exits(evicted, EVICTED)
    assert not job.running and job._launcher._outcome() == FINISHED
    assert job.warnings[0].startswith(f"Replica {evicted} is not started again (evicted): It erred")


@pytest.mark.parametrize(
    ("fewest", "message"),
    [(1, "No replica is left"), (2, "That leaves 1, fewer than fault_tolerance.min_replica_size = 2")],
)
def test_an_eviction_that_leaves_too_few_fails_the_job_though_the_rest_stop_cleanly(launch, fewest, message):
    job = launch(2, fewest=fewest)
    for replica in range(2):
        job.commits(replica, 8)
    if fewest == 1:
        job.exits(0, SIGNALLED)
    job.exits(1, EVICTED, job_over=fewest == 1)
    if fewest == 2:
        assert job[0].child.got == {"TERM"}
        job.exits(0, SIGNALLED, job_over=True)
    job.after(60)
    why = job._launcher._outcome()
    assert not job.running and why.code == 1
    assert why.message.startswith(f"Replica 1 is not started again (evicted): It erred. {message}")


def test_a_replica_that_is_starting_goes_on_when_the_last_holder_is_evicted(launch):
    job = launch(2)
    job.commits(1, 8)
    job.exits(1, EVICTED, job_over=True)
    job.after(600)
    assert job[0].child.got == set()


@pytest.mark.parametrize("leaving", [False, True], ids=["before the job shrinks", "on its way out"])
def test_no_resize_brings_an_evicted_replica_or_its_gpu_back(launch, leaving):
    job = launch(3, gpus="abcd")
    for replica in range(3):
        job.commits(replica, 8)
    if leaving:
        job.resized(2)
    job.exits(2, EVICTED)
    for size in (2, 4):
        job.resized(size)
    assert {each.id: each.child.gpus for each in job.replicas if each.child} == {0: "a", 1: "b", 3: "d"}


def test_a_rank_that_crashes_does_not_hide_its_replicas_eviction_from_the_supervisor():
    exits = [
        TrainerExit(rank=rank, host="a", device="cpu", step=9, committed=8, order=rank, report=Report(why=why))
        for rank, why in enumerate([Exit(outcome="failed", reason="crashed"), EVICTED])
    ]
    assert blame(exits)[1].why == EVICTED


@pytest.mark.parametrize(
    ("flags", "fault", "message"),
    [
        ([], "kill:2@3", "the ids run from 0 to 1"),
        ([], "nan:1@3", "names a spare"),
        ([], "kill:1@3+save", "names a spare"),
        (["--fault_tolerance.enable=false"], "kill:1@3", "needs fault_tolerance.enable"),
        (["--fault_tolerance.spare=true"], "kill:1@3", "Leave fault_tolerance.spare out"),
        (["--fault_tolerance.max_replica_size=2"], "kill:1@3", "would train beside"),
    ],
)
def test_a_launch_with_spares_that_cannot_work_is_refused(flags, fault, message):
    with pytest.raises(BadInput, match=message):
        plan_job([f"--job.config_file={DEMO}", *flags], 1, 1, [fault], 0, spares=1)


def replaying(launch, *moves, notice=0):
    """Gives a job of two whose trace of 100 s has just begun."""
    job = launch(2, replay=Replay(Schedule(2, list(moves), 100).with_notice(notice), 2, ""))
    job.commits(0, 1)
    job.after(500)
    assert [replica.child.got for replica in job.replicas] == [set(), set()]
    job.commits(1, 1)
    job.after(0)
    return job


def test_what_a_trace_takes_stays_away_until_it_has_nodes_and_uses_up_no_restart(launch):
    moves = [Move(at, action, 1, "a") for at in (10, 20, 30) for action in ("kill", "start")]
    job = replaying(launch, *moves[:-1], Move(50, "start", 1))
    for comes_back in (True, True, False):
        victim = job[1].child
        job.after(10)
        assert victim.got == {"KILL"}
        job.exits(1, KILLED)
        assert bool(job[1].child) == comes_back and job[1].child is not victim
    job.after(20)
    assert job[1].child and (job[1].restarts.in_a_row, job[1].restarts.total) == (0, 3)


def test_a_job_outlasts_a_notice_to_its_whole_pool_and_is_whole_at_the_traces_end(launch):
    job = replaying(launch, Move(20, "kill", 0, "a"), Move(20, "kill", 1, "b"), notice=5)
    job.after(15)
    assert [replica.child.got for replica in job.replicas] == [{"TERM"}, {"TERM"}]
    for replica in (0, 1):
        job.exits(replica, SIGNALLED, job_over=True)
    assert job.after(80) and not job.running
    assert job.after(5) and job.running.keys() == {0, 1}


def test_a_trace_neither_brings_an_evicted_replica_back_nor_prolongs_a_finished_job(launch):
    job = replaying(launch, Move(10, "kill", 1, "a"), Move(10, "start", 1), Move(30, "kill", 0, "b"), notice=5)
    job.exits(1, EVICTED)
    job.after(26)
    assert job.running.keys() == {0}
    job.exits(0, FINISHED, job_over=True)
    assert not job.after(0)


def test_one_that_was_told_to_stop_is_the_first_back_after_a_trace_took_all(launch):
    job = replaying(launch, Move(10, "kill", 0, "a"), Move(10, "kill", 1, "b"), Move(20, "start", 1))
    job.after(9.5)
    job.exits(1, SIGNALLED)
    job.after(0.5)
    job.exits(0, KILLED)
    job.after(10)
    assert job.running.keys() == {1}


def test_a_stop_while_a_trace_has_killed_all_is_not_clean(launch):
    job = replaying(launch, Move(10, "kill", 0, "a"), Move(10, "kill", 1, "b"))
    job.after(10)
    job.exits(0, KILLED)
    job.exits(1, KILLED)
    job._launcher._signals.append(signal.SIGTERM)
    assert not job.after(0) and job._launcher._outcome().code
