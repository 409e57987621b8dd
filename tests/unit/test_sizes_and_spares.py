"""What `status`, the probes, the metrics, the report and `verify` make of spares and resizes."""

import contextlib
import re
import time

import pytest

from tests.programs import get
from tests.unit.test_answers import BEGAN, Run
from titan_elastic.config.schema import Settings
from titan_elastic.history.verify import examine
from titan_elastic.job.watchdog_state import WatchdogState
from titan_elastic.observe.inspector import Inspector
from titan_elastic.observe.status import Status
from titan_elastic.observe.summary import summarize

SIZE = "fault_tolerance.group_size"


class Job(Run):
    """A made-up history that a test tells step by step. A commit takes a second, of which 0.8 is work."""

    def __init__(self, folder, capsys, stride=1, **in_file):
        (folder / "history").mkdir()
        self.folder, self._capsys, self.files = folder, capsys, {}
        self.now, self.step, self.stride, self.members, self._tokens, self._lives = 0, 0, stride, [], 0, {}
        self._in_file = {"group_size": 2, "max_replica_size": None, "spare": False, "stride": stride} | in_file

    def say(self, replicas, event, **fields):
        self.now += 1e-4
        for replica in replicas:
            self.add(self.now, event, self.step, [replica], self._lives[replica], **fields)

    def launch(self, *replicas, **in_file):
        for replica in replicas:
            life = self._lives[replica] = self._lives.get(replica, -1) + 1
            own = {"format": 1, "incarnation": f"{replica}-{life}", "lineage": f"{0:016x}", "host": f"host-{replica}"}
            self.say([replica], "replica.started", steps=300, rank_interval=1, **own | self._in_file | in_file)

    def heal(self, replica):
        self.say([replica], "replica.healed", donor=0, bytes=1, seconds=0.0, lineage=f"{self.step:016x}")

    def stand_by(self, replica):
        self.heal(replica)
        self.say([replica], "spare.ready")

    def promote(self, replica):
        self.say([replica], "spare.promoted", lineage=f"{self.step:016x}")

    def drop(self, replica):
        self.members = [each for each in self.members if each != replica]
        gone = {"subject": replica, "subject_incarnation": f"{replica}-{self._lives[replica]}", "reason": "it died"}
        self.say(self.members, "replica.dropped", **gone)

    def resize(self, size, value=...):
        fields = {"id": f"resize@{self.step}", "command": f"resize {size}", "key": SIZE, "size": size}
        self.say(self.members, "command.agreed", value=size if value is ... else value, **fields)

    def train(self, commits, members, **fields):
        for new in set(members) - set(self.members):
            reason = "healed" if self.step else "start"
            who = {"subject": new, "subject_incarnation": f"{new}-{self._lives[new]}"}
            self.say({new, *self.members} & set(members), "replica.joined", members=members, reason=reason, **who)
        self.members = members
        for _ in range(commits):
            parent, self.step, self.now = self.step, self.step + self.stride, int(self.now) + 1
            self._tokens += len(members)
            line = {"members": members, "loss": 1.0, "tokens": len(members), "total_tokens": self._tokens, "lr": 0.1}
            line |= {"lineage": f"{self.step:016x}", "parent": f"{parent:016x}", "steps": self.stride, "seconds": 0.8}
            line |= {"schedule": self.step, "microbatches": 0, "reads": [], "batches": [], "digest": "alike"}
            line |= {"phases": {}, "deal": {"streams": 2, "readers": 2, "order": 0, "restarts": 0}}
            self.say(members, "step.committed", **line | fields)

    def summary(self):
        self.write()
        return " ".join(" ".join(summarize(*examine(self.folder), 0)).split())


@pytest.fixture
def new_job(tmp_path, capsys, monkeypatch):
    def make(**options):
        job = Job(tmp_path, capsys, **options)
        monkeypatch.setattr(time, "time", lambda: BEGAN + job.now + 0.01)
        job.launch(0, 1)
        return job

    return make


def states(job):
    return dict(re.findall(r"\b(\d+) ([a-z]+(?: up)?) \d+ ", job.screen().partition("Host")[2].split("ncidents")[0]))


def ends(report):
    return [(each["replica"], each["successor"], each["missed_steps"]) for each in report["incidents"]]


@pytest.mark.parametrize("stride", [1, 4], ids=["synchronous", "diloco"])
def test_a_takeover_ends_the_incident_and_the_victim_comes_back_as_the_spare(new_job, stride):
    job = new_job(stride=stride)
    job.launch(2, spare=True)
    job.train(2, [0, 1])
    assert "Members: 0, 1 Size: 2 Spares: 2 (catching up)" in job.screen() and job.metrics(2)["standby"] == 0
    job.stand_by(2)
    job.train(68, [0, 1], spares=[2])
    assert f"2 standby {70 * stride} " in job.screen()
    assert (job.metrics(0)["size"], job.metrics(0)["spares"]) == (2, 1)
    own = job.metrics(2)
    assert own["standby"] == 1 and not own.keys() & {"step_number", "commit_age_seconds", "goodput_ratio", "members"}

    job.drop(0)
    job.train(2, [1], spares=[2])
    assert "Size: 2; missing: 0" in job.screen() and states(job)["0"] == "down"
    job.promote(2)
    job.train(3, [1, 2], owners=[2, 1])
    assert "Members: 1, 2 Size: 2 Last" in job.screen() and states(job)["0"] == "gone"
    assert job.metrics(2)["goodput_ratio"] == pytest.approx(0.8, abs=0.01)
    assert job.metrics(1)["rejoin_duration_seconds_sum"] == pytest.approx(2, abs=0.01)

    job.launch(0)
    assert "Spares: 0 (catching up)" in job.screen()
    job.stand_by(0)
    job.train(5, [1, 2], owners=[2, 1], spares=[0])
    report = job.report()
    assert ends(report) == [(0, 2, 2 * stride)] and report["incidents"][0]["away_seconds"] == pytest.approx(3, abs=0.01)
    assert (report["goodput"], report["seconds"]["down"]) == pytest.approx((0.8 * 158 / 160, 1), abs=0.01)
    assert [(each["replica"], each["ended"], each["replaced"], each["short_steps"]) for each in report["spares"]] == [
        (2, "took over", 0, 2 * stride),
        (0, None, None, None),
    ]
    assert "took over from replica 0" in job.table("spares")[0] and "replica 2 took over" in job.table("incidents")[0]
    assert f"replicas 0, 2 stood by; 1 takeover, {2 * stride} short steps" in job.summary()
    assert f"replica 2 took over after 3.0 s and {2 * stride} short steps" in job.summary()


def test_a_spare_that_falls_behind_or_dies_is_no_incident_and_costs_no_goodput(new_job):
    job = new_job()
    job.launch(2, spare=True)
    job.stand_by(2)
    job.train(5, [0, 1], spares=[2])
    job.say([2], "heal.failed", donor=0, reason="too late")
    job.train(5, [0, 1])
    assert "Spares: 2 (catching up)" in job.screen()
    job.stand_by(2)
    job.train(5, [0, 1], spares=[2])
    job.train(5, [0, 1])
    assert "Spares: 2 (silent)" in job.screen() and job.metrics(0)["spares"] == 0
    job.say([2], "rank.failed", reason="It was killed", host="host-2", device="cpu")
    assert "Size: 2 Spares: 2 (down)" in job.screen()
    job.launch(2, spare=True)
    job.say([2], "rank.failed", reason="It was killed again", host="host-2", device="cpu")
    report = job.report()
    assert report["incidents"] == [] and report["goodput"] == pytest.approx(0.8, abs=1e-3)
    assert [(each["ended"], round(each["end"] - BEGAN)) for each in report["spares"]] == [
        ("fell behind", 5),
        ("lost", 15),
    ]


def test_a_member_that_only_a_spare_outlives_is_an_incident(new_job):
    job = new_job(group_size=1)
    job.stand_by(1)
    job.train(5, [0], spares=[1])
    job.promote(1)
    job.train(70, [1], owners=[1])
    assert ends(job.report()) == [(0, 1, 0)] and states(job) == {"0": "gone", "1": "training"}


def test_a_replica_whose_data_was_dealt_out_is_gone_and_not_down(new_job):
    job = new_job()
    job.train(10, [0, 1])
    job.drop(1)
    job.train(10, [0])
    assert ends(job.report()) == [(1, None, None)] and "not back" in job.table("incidents")[0]
    job.train(30, [0], owners=[0])
    assert "Members: 0 Size: 1 Last" in job.screen() and states(job)["1"] == "gone" and job.metrics()["size"] == 1
    report = job.report()
    assert ends(report) == [(1, None, 10)] and "the job shrank" in job.table("incidents")[0]
    assert report["goodput"] == pytest.approx(0.8 * 60 / 70, abs=1e-3)
    job.launch(1)
    job.heal(1)
    job.train(1, [0, 1])
    assert ends(job.report()) == [(1, 1, 40)]


def test_a_resize_awaits_newcomers_and_misses_nobody_whom_it_sent_away(new_job):
    job = new_job()
    job.train(10, [0, 1])
    job.resize(3)
    assert "Size: 3; awaited: 2" in job.screen() and job.metrics()["size"] == 3
    job.train(5, [0, 1], owners=[0, 1, 2])
    job.train(5, [0, 1])  # Its data was dealt out.
    assert "Size: 2; awaited: 2" in job.screen() and states(job)["2"] == "awaited"
    job.launch(2, group_size=3)
    assert states(job)["2"] == "starting"
    job.heal(2)
    job.train(10, [0, 1, 2], owners=[0, 1, 2])
    job.resize(2, value=None)
    job.say([2], "run.exited", outcome="stopped", reason="drain", message="", job_over=False)
    job.train(20, [0, 1])
    assert "Members: 0, 1 Size: 2 Last" in job.screen() and "No incidents" in job.screen()
    report = job.report()
    assert [(each["step"], each["size"]) for each in report["sizes"]] == [(1, 2), (11, 3), (16, 2), (21, 3), (31, 2)]
    assert (report["incidents"], len(job.table("sizes"))) == ([], 5)
    assert (report["goodput"], report["seconds"]["drained"]) == pytest.approx((0.8 * 110 / 115, 0), abs=1e-3)
    assert "Size: 2, then 3 from step 11, 2 from step 16," in job.summary()
    job.resize(3)
    assert states(job)["2"] == "awaited"


def test_a_member_that_a_resize_makes_a_spare_has_not_failed(new_job):
    job = new_job()
    job.train(5, [0, 1])
    job.resize(1)
    job.say([1], "spare.ready")
    job.drop(1)
    job.train(5, [0], owners=[0], spares=[1])
    assert "Size: 1 Spares: 1 (standby)" in job.screen() and "No incidents" in job.screen()
    job.resize(2, value=None)
    job.promote(1)
    job.train(5, [0, 1])
    assert job.report()["incidents"] == [] and "took over a new place" in job.table("spares")[0]


def test_nobody_is_awaited_once_a_newcomer_and_a_former_spare_fill_the_room(new_job):
    job = new_job()
    job.launch(5, spare=True)
    job.train(5, [0, 1])
    job.resize(3)
    job.train(5, [0, 1, 5], owners=[0, 1, 5])
    job.say(job.members, "command.agreed", id="pause", command="pause", key="run", value="pause")
    job.resize(4)
    assert "Size: 4; awaited: 2 Last" in job.screen()
    job.launch(2)
    job.say([2], "command.agreed", id="pause", command="pause", key="run", value="pause", earlier=True)
    assert "Members: 0, 1, 2, 5 Size: 4 Last" in job.screen()


def test_a_fixed_batch_with_more_shares_than_members_is_not_short(new_job):
    job = new_job()
    job.train(5, [0, 1], owners=[0, 1, -1, 3])
    assert "Size: 2 Last" in job.screen() and job.report()["goodput"] == pytest.approx(0.8, abs=1e-3)


def test_nobody_is_missing_from_a_job_that_follows_whoever_turns_up(new_job):
    job = new_job(max_replica_size=4)
    job.launch(17)
    job.train(5, [0, 1, 17], owners=[0, 1, 17])
    job.drop(17)
    job.train(5, [0, 1], owners=[0, 1, 17])
    assert "Size: 2 Last" in job.screen() and states(job)["17"] == "gone"
    report = job.report()
    assert ends(report) == [(17, None, 0)] and report["goodput"] == pytest.approx(0.8, abs=1e-3)


@pytest.mark.parametrize(
    ("in_file", "resize", "most"),
    [({}, None, 2), ({}, 3, None), ({"max_replica_size": 3}, None, None), ({"max_replica_size": 3}, 2, 2)],
)
def test_a_commit_with_more_members_than_the_size_in_force_is_a_violation(new_job, in_file, resize, most):
    job = new_job(**in_file)
    job.train(5, [0, 1])
    job.launch(2)
    job.heal(2)
    job.members = [0, 1, 2]
    if resize:
        job.resize(resize)
    job.train(1, [0, 1, 2])
    job.write()
    expected = {f"step 6 has 3 members, and the job's size was {most}"} if most else set()
    assert set(examine(job.folder)[1].violations.get(1, [])) == expected


def test_a_spare_and_one_that_joins_in_a_pause_pass_the_probes(tmp_path):
    status = Status()
    inspector = Inspector(Settings().replace("job", dump_folder=str(tmp_path)), 0, status, WatchdogState(), bytes)

    def probes_after(name, **fields):
        status.observe({"event": name, "replica": 0, "rank": 0, "pid": 1, "host": "a", "time": 0, "step": 4} | fields)
        return [get(f"{inspector.url}/{probe}")[0] for probe in ("readyz", "trainz")]

    with contextlib.closing(inspector):
        assert probes_after("replica.started", spare=True, steps=9) == [503, 503]
        assert probes_after("spare.ready") == probes_after("quorum.waiting", reason="No lighthouse") == [200, 200]
        assert status.snapshot()["spares"] == {0: "standby"}
        assert probes_after("heal.failed", reason="too late") == [503, 503]
        assert probes_after("spare.ready") == probes_after("spare.promoted") == [200, 200]

        assert probes_after("replica.started") == [503, 503]
        assert probes_after("command.agreed", id="1", key="run", value="pause", earlier=True) == [200, 503]
        assert probes_after("replica.healed") == [200, 200]
