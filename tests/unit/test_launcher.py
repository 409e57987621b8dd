"""The launcher's decisions, about replicas that only report, in a run folder with no history."""

import errno
import types

import pytest

from titan_elastic.config import environment
from titan_elastic.config.schema import Settings
from titan_elastic.job.outcome import Report, tell_launcher
from titan_elastic.job.standing import Standing
from titan_elastic.launch import launcher as module
from titan_elastic.launch.job import LocalJob
from titan_elastic.protocol.exits import FINISHED, Exit, host_fault, refusal
from titan_elastic.protocol.members import MemberState, admit


class Child:
    def __init__(self, *_):
        self.code, self.frozen, self.got = None, False, set()

    def terminate(self):
        self.got.add("TERM")

    def kill(self):
        self.got.add("KILL")


class Launch:
    def __init__(self, folder, replicas, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(module, "Child", Child)
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setenv(environment.LAUNCH_FOLDER, str(folder))
        settings = Settings().replace("job", dump_folder=str(folder / "run"))
        self._launcher = module.Launcher(LocalJob(settings, [], 1, [{}] * replicas, [], max_restarts=1))
        self._launcher._folder, self.replicas = folder, self._launcher._replicas
        self.after(0)

    def after(self, seconds):
        self.now += seconds
        self._launcher._tend()

    def commits(self, replica, step):
        for event in ("replica.started", "step.committed"):
            Standing(self.replicas[replica].standing.name).observe({"event": event, "step": step})

    def exits(self, replica, why, **more):
        tell_launcher(replica, Report(why=why, **more))
        self.replicas[replica].child.code = 1
        self.after(0)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    return lambda replicas: Launch(tmp_path, replicas, monkeypatch)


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
