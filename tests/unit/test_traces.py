"""Incidents' traces where no two replicas share a folder: the protocol's events, through watchers, to a collector."""

import itertools
import logging
import threading
from collections import Counter

import pytest

from tests.collector import fields
from titan_elastic.config import otlp
from titan_elastic.config.schema import Settings
from titan_elastic.job.folder import RunFolder
from titan_elastic.observe.telemetry import Telemetry
from titan_elastic.observe.traces import Traces
from titan_elastic.protocol.effects import Record
from titan_elastic.protocol.exits import Exit
from titan_elastic.protocol.members import MemberState
from titan_elastic.protocol.membership import Membership
from titan_elastic.protocol.plans import Plan


class Replica:
    """One process of a replica, with a watcher of its own."""

    def __init__(self, fleet, replica, folder, follows):
        self.replica, self.name, self.follows, self.exit = replica, f"process-{next(fleet.count)}", follows, None
        self._fleet, self._notices = fleet, []
        self.membership = Membership(self._notices)
        (folder / "job").mkdir(parents=True, exist_ok=True)
        self.traces = Traces(Settings(job={"dump_folder": str(folder)}), fleet.telemetry)
        self.emit("replica.started", incarnation=self.name, follows=follows)

    def state(self):
        known = {"follows": self.follows, "returning": self.membership.returning, "replica_exit": self.exit}
        return MemberState(replica=self.replica, incarnation=self.name, **known)

    def emit(self, event, **more):
        common = {"time": 1e9 + next(self._fleet.count), "pid": 1, "replica": self.replica, "rank": 0, "step": 1}
        self.traces.observe(common | {"event": event} | more)

    def see(self, me, present, plan):
        self.membership.observe(me, present, plan)
        while self._notices:
            if isinstance(notice := self._notices.pop(0), Record):
                self.emit(notice.event, **notice.fields)


class Fleet:
    def __init__(self, folder, receiver):
        self._folder, self._receiver, self.count = folder, receiver, itertools.count()
        settings = Settings(telemetry={"endpoint": receiver.url, "protocol": "http/protobuf"})
        self.telemetry = Telemetry(settings, {"traces": otlp.targets(settings.telemetry)["traces"]})

    def start(self, replica, after=None):
        """Starts a replica in a new folder, or in that of its earlier process `after`."""
        folder = after.folder if after else self._folder / str(next(self.count))
        process = Replica(self, replica, folder, after.name if after else "")
        process.folder = folder
        return process

    def train(self, *processes):
        states = [process.state() for process in processes]
        staying = tuple(state for state in states if not state.replica_exit)
        plan = Plan("train", holders=staying, busy=staying, leavers=tuple(set(states) - set(staying)))
        for process, state in zip(processes, states, strict=True):
            process.see(state, states, plan)
            if process.exit:
                process.emit("run.exited", outcome=process.exit.outcome, reason=process.exit.reason, job_over=False)
            else:
                process.emit("step.committed", members=[each.replica for each in staying], phases={"compute": 0.1})

    def heal(self, healer, *holders):
        states = [process.state() for process in (healer, *holders)]
        for process, state in zip((healer, *holders), states, strict=True):
            process.see(state, states, Plan("heal", holders=tuple(states[1:]), busy=(states[0],)))
        healer.emit("replica.healed", seconds=0.1)
        holders[0].emit("heal.served", seconds=0.1, follows=holders[0].membership.last_incarnation(states[0]))

    def incidents(self):
        """Gives the subject and the name of each root, with the names of its children. No span may lack its parent."""
        self.telemetry.flush()
        spans = self._receiver.spans()
        assert {span.parent_span_id for span in spans} <= {b"", *(span.span_id for span in spans)}
        return sorted(
            (fields(root)["subject"], root.name, sorted(s.name for s in spans if s.parent_span_id == root.span_id))
            for root in spans
            if root.name in ("replica.drop", "replica.leave")
        )


@pytest.fixture
def fleet(tmp_path, collector, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opentelemetry"), "handlers", [])
    monkeypatch.setattr("titan_elastic.observe.telemetry._FLUSH_SECONDS", 60)
    return Fleet(tmp_path, collector("http/protobuf"))


RETURN = ["replica.heal", "replica.heal", "replica.join", "replica.restart", "step"]


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("outcome", [None, "interrupted", "failed", "fatal"])
def test_a_replica_that_goes_and_returns_is_one_trace_with_one_root(fleet, outcome, fresh):
    goes, *others = [fleet.start(replica) for replica in range(4)]
    fleet.train(goes, *others)
    if outcome:
        goes.exit = Exit(outcome=outcome, reason="unknown")
        fleet.train(goes, *others)
    goes.traces.close()
    fleet.train(*others)
    fleet.heal(back := fleet.start(0, None if fresh else goes), *others)
    fleet.train(back, *others)
    assert fleet.incidents() == [(0, "replica.leave" if outcome else "replica.drop", RETURN)]


def test_a_replica_that_was_cut_off_does_not_report_again_what_happened_meanwhile(fleet):
    cut_off, dies, stays = [fleet.start(replica) for replica in range(3)]
    fleet.train(cut_off, dies, stays)
    for _ in range(2):
        fleet.train(stays)
        fleet.heal(cut_off, stays)
        fleet.train(cut_off, stays)
    returns = ["replica.heal"] * 4 + ["step"] * 2
    assert fleet.incidents() == [(0, "replica.drop", returns), (1, "replica.drop", [])]


def test_after_a_total_loss_each_replica_has_one_root(fleet):
    before = [fleet.start(replica) for replica in range(3)]
    fleet.train(*before)
    before[2].exit = Exit(outcome="interrupted", reason="signal")
    fleet.train(*before)
    for process in before:
        process.traces.close()
    fleet.train(*(fleet.start(process.replica, process) for process in before))
    assert Counter(root[:2] for root in fleet.incidents()) == Counter(
        [(0, "replica.drop"), (1, "replica.drop"), (2, "replica.leave")]
    )


def test_a_folder_that_hangs_holds_no_root_back(fleet, monkeypatch):
    thawed = threading.Event()
    monkeypatch.setattr(RunFolder, "claim", lambda *_: thawed.wait())
    fleet.train(*(processes := [fleet.start(replica) for replica in range(3)]))
    fleet.train(*processes[1:])
    thawed.set()
    assert fleet.incidents() == [(0, "replica.drop", [])]


def test_a_takeover_is_part_of_the_victims_incident_which_ends_when_that_stands_by(fleet):
    survivor, victim, spare = fleet.start(0), fleet.start(1), fleet.start(2)
    fleet.train(survivor, victim)
    spare.emit("spare.ready")
    survivor.emit("step.committed", members=[0, 1], spares=[2], phases={})
    spare.emit("spare.promoted")
    fleet.train(survivor, spare)
    again = fleet.start(1, after=victim)
    again.emit("replica.healed", seconds=0.1)
    again.emit("spare.ready")
    first = (1, "replica.drop", ["replica.heal", "replica.restart", "spare.ready", "spare.takeover"])
    assert fleet.incidents() == [first]

    survivor.emit("step.committed", members=[0, 2], spares=[1], phases={})
    again.emit("spare.promoted")
    fleet.train(survivor, again)
    assert fleet.incidents() == [first, (2, "replica.drop", ["spare.takeover"])]
