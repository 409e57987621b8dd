"""The checker under wrong clocks, with parts of the history missing, and across generations."""

import copy
import json
import random
import shutil

import msgspec
import pytest

from tests.harness import ROOT
from titan_elastic.history import verify
from titan_elastic.history.events import CommitLine
from titan_elastic.history.reader import read_process, segments
from titan_elastic.history.traces import Trace
from titan_elastic.history.verify import check, examine

FIXTURES = ROOT / "tests/fixtures"
RUNS = {str(path.parent.relative_to(FIXTURES)): path.parent for path in sorted(FIXTURES.rglob("history"))}
FINISHED = "release-1/finished/run"


def recorded(name):
    return [list(read_process(files)) for files in segments(RUNS[name]).values()]


def without(processes, name):
    return [[line for line in lines if line["event"] != name] for lines in processes]


def with_wrong_clocks(processes):
    """Gives the history with each process 20 s off, then with random skews, some of which change at any line."""
    for chosen in processes:
        for skew in (-20, 20):
            yield [[line | {"time": line["time"] + skew * (lines is chosen)} for line in lines] for lines in processes]
    for seed in range(30):
        rng, changed = random.Random(seed), copy.deepcopy(processes)
        size, jumps = rng.choice([0.5, 20, 1e4, 1e8]), rng.choice([0, 0.2, 1])
        for lines in changed:
            skew = rng.uniform(-size, size)
            for line in lines:
                skew = rng.uniform(-size, size) if rng.random() < jumps else skew
                line["time"] += skew
        rng.shuffle(changed)
        yield changed


def outcomes(processes):
    """Gives each verdict that any clocks lead to, with the state in which the surviving run ends."""
    found = map(check, [processes, *with_wrong_clocks(processes)])
    return {(verdict.word, tree.surviving()[-1].lineage) for tree, verdict in found}


class Story:
    """A history that is written by hand. The state after step 3 of branch `a` is called `a3`."""

    def __init__(self, *, generations=True):
        self.processes, self.now, self.generations, self.steps = [], 0, generations, {"start": 0}
        self.members = {}

    def start(self, replica, ranks=1):
        name = f"process-{len(self.processes)}"
        process = {"replica": replica, "name": name, "state": "start", "files": [[] for _ in range(ranks)]}
        self.processes += process["files"]
        fields = {"format": 1, "incarnation": name, "follows": self.members.get(replica, ""), "lineage": "start"}
        self.emit(process, "replica.started", 0, **fields, ranks=ranks, group_size=3, rank_interval=1, every=True)
        return process

    def emit(self, process, event, step, every=False, **fields):
        for rank, lines in enumerate(process["files"] if every else process["files"][:1]):
            self.now += 0.01
            common = {"time": self.now, "event": event, "replica": process["replica"], "rank": rank, "step": step}
            lines.append(common | fields)

    def train(self, processes, branch, until, generation=0):
        for step in range(self.steps[processes[0]["state"]] + 1, until + 1):
            self.steps[state := f"{branch}{step}"] = step
            self.now += 2
            fields = {"lineage": state, "members": [process["replica"] for process in processes], "digest": state}
            fields |= {"loss": 1.0, "tokens": 1, "total_tokens": step, "lr": 0.1, "schedule": step, "microbatches": 1}
            fields |= {"deal": {"streams": 1, "readers": 1, "order": 0, "restarts": 0}, "batches": [str(step)]}
            fields |= {"reads": [[0, step - 1, 0, 0]]} | ({"generation": generation} if self.generations else {})
            for process in processes:
                self.emit(process, "step.committed", step, parent=process["state"], **fields, every=True)
                process["state"], self.members[process["replica"]] = state, process["name"]

    def checkpoint(self, process, what, state, **fields):
        step = self.steps[state]
        self.emit(process, f"checkpoint.{what}", step, path=f"step-{step}", lineage=state, **{"digest": state} | fields)
        process["state"] = state if what == "loaded" else process["state"]

    def roll_back(self, process, from_step):
        self.emit(process, "run.rolled_back", self.steps[process["state"]], from_step=from_step, cause="failure")

    def heal(self, process, donor):
        state = donor["state"]
        self.emit(process, "replica.healed", self.steps[state], lineage=state, replaced=process["state"], every=True)
        process["state"] = state

    def launch(self, until, generation=0, rolled_back_from=None):
        """Starts two replicas, which train from the checkpoint `a4`, and write that if there is none."""
        first, second = self.start(0), self.start(1)
        if "a4" in self.steps:
            self.checkpoint(first, "loaded", "a4")
            if rolled_back_from:
                self.roll_back(first, rolled_back_from)
            self.heal(second, first)
        else:
            self.train([first, second], "a", 4)
            self.checkpoint(first, "saved", "a4")
        self.train([first, second], "abcd"[generation], until, generation)
        return first, second


@pytest.mark.parametrize("name", RUNS)
def test_no_clock_changes_the_verdict_on_a_recorded_run_or_where_it_ends(name):
    assert outcomes(recorded(name)) == {("valid", examine(RUNS[name])[0].surviving()[-1].lineage)}


@pytest.mark.parametrize("generations", [False, True])
@pytest.mark.parametrize("until", [5, 9, 12])
def test_no_clock_spoils_a_relaunch_or_hides_a_silent_one(generations, until):
    story = Story(generations=generations)
    story.launch(9)
    story.launch(until, 1, rolled_back_from=9)
    assert outcomes(story.processes) == {("valid", f"b{until}")}
    assert outcomes(without(story.processes, "run.rolled_back")) == {("invalid", f"b{until}")}


@pytest.mark.parametrize("generations", [False, True])
def test_a_rollback_does_not_excuse_the_loss_of_the_steps_that_followed_it(generations):
    story = Story(generations=generations)
    story.launch(9)
    story.launch(8, 1, rolled_back_from=9)
    story.launch(7, 2)
    assert outcomes(story.processes) == {("invalid", "c7")}


def test_a_relaunch_with_other_replicas_is_ordered_by_its_rollback():
    story = Story(generations=False)
    story.launch(9)
    story.checkpoint(other := story.start(2), "loaded", "a4")
    story.roll_back(other, 9)
    story.train([other], "b", 6)
    assert outcomes(story.processes) == {("valid", "b6")}


def test_no_clock_reorders_the_checkpoints_of_several_writers():
    story = Story()
    first, second = story.launch(6)
    story.checkpoint(second, "saved", "a6")
    story.checkpoint(second, "deleted", "a4")
    story.train([first, second], "a", 9)
    story.checkpoint(first, "saved", "a9", model_only=True)
    story.checkpoint(later := story.start(1), "loaded", "a6")
    story.checkpoint(later, "set_aside", "a9")
    story.roll_back(later, 9)
    story.train([later], "b", 9, 1)
    story.checkpoint(later, "saved", "b9")
    story.checkpoint(later, "deleted", "a6")
    assert outcomes(story.processes) == {("valid", "b9")}
    next(line for line in later["files"][0] if line["event"] == "checkpoint.loaded")["digest"] = "other"
    assert outcomes(story.processes) == {("invalid", "b9")}


@pytest.mark.parametrize(
    ("saved", "word"),
    [("run/step-6", "invalid"), ("./run/step-6", "invalid"), ("../run/step-6", "invalid"), ("n/step-6", "valid")],
)
def test_a_load_is_compared_with_the_save_that_release_1_recorded_under_a_relative_path(saved, word):
    story = Story()
    _, second = story.launch(6)
    story.checkpoint(second, "saved", "a6")
    story.checkpoint(later := story.start(1), "loaded", "a6", digest="other")
    story.train([later], "b", 9, 1)
    for process, path in ((second, saved), (later, "/home/run/step-6")):
        next(line for line in process["files"][0] if line.get("path") == "step-6")["path"] = path
    assert outcomes(story.processes) == {(word, "b9")}


def test_no_clock_hides_that_a_newer_checkpoint_was_passed_over():
    story = Story()
    first, second = story.launch(7)
    story.checkpoint(second, "saved", "a7")
    story.train([first, second], "a", 9)
    first, _ = story.launch(9, 1, rolled_back_from=9)
    assert outcomes(story.processes) == {("cannot tell", "b9")}
    first["files"][0].insert(1, first["files"][0][1] | {"event": "checkpoint.damaged", "path": "step-7"})
    assert outcomes(story.processes) == {("valid", "b9")}


def test_where_only_clocks_show_that_a_replica_fell_behind_it_cannot_tell():
    story = Story()
    first, second = story.launch(4)
    story.train([first], "a", 9)
    story.train([second], "b", 12)
    assert list(check(story.processes)[1].doubts) == [3]
    assert {word for word, _ in outcomes(story.processes)} <= {"valid", "cannot tell"}


@pytest.mark.parametrize("fate", ["killed", "exits", "heals"])
def test_a_fenced_replica_may_commit_more_steps_and_the_rollback_must_still_be_there(fate):
    story = Story()
    _, frozen = story.launch(9)
    story.checkpoint(founder := story.start(0), "loaded", "a4")
    story.roll_back(founder, 9)
    story.train([founder], "b", 6, 1)
    story.train([frozen], "a", 12)
    if fate == "exits":
        story.emit(frozen, "run.exited", 12, outcome="finished", message="", job_over=True, lineage="a12")
    elif fate == "heals":
        story.heal(frozen, founder)
    assert outcomes(story.processes) == {("valid", "b6")}
    assert list(check(without(story.processes, "run.rolled_back"))[1].violations) == [3]


def test_a_fenced_replica_that_was_frozen_at_the_checkpoint_had_nothing_to_lose():
    story = Story()
    _, frozen = story.launch(4)
    story.checkpoint(founder := story.start(0), "loaded", "a4")
    story.roll_back(founder, 4)
    story.train([frozen], "a", 9)
    story.train([founder], "b", 6, 1)
    assert outcomes(story.processes) == {("valid", "b6")}
    story.heal(frozen, founder)
    assert check(without(story.processes, "run.rolled_back"))[1].word == "valid"


def test_an_old_branch_that_is_further_ahead_may_win_in_a_higher_generation():
    story = Story()
    _, frozen = story.launch(9)
    story.checkpoint(founder := story.start(0), "loaded", "a4")
    story.roll_back(founder, 9)
    story.train([founder], "b", 8, 1)
    story.train([frozen], "a", 10)
    story.heal(founder, frozen)
    assert outcomes(story.processes) == {("valid", "b8")}
    story.train([founder, frozen], "a", 11, 2)
    assert outcomes(story.processes) == {("valid", "a11")}


def test_a_heal_to_an_earlier_step_needs_a_rollback():
    story = Story(generations=False)
    first, second = story.launch(4)
    story.train([first], "a", 9)
    story.train([second], "b", 5)
    story.heal(first, second)
    assert outcomes(story.processes) == {("invalid", "b5")}


def test_a_step_that_no_rank_0_lived_to_record_is_in_no_rollback():
    story = Story(generations=False)
    story.train([killed := story.start(0, ranks=2)], "a", 9)
    killed["files"][0].pop()
    story.roll_back(later := story.start(0, ranks=2), 8)
    story.train([later], "b", 3)
    assert outcomes(story.processes) == {("valid", "b3")}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_killed_after_any_line_is_valid(name):
    """The fixtures were recorded on one host, so their times give the true order."""
    processes = recorded(name)
    times = sorted(line["time"] for lines in processes for line in lines)
    for end in times:
        tree, verdict = check([line for line in lines if line["time"] <= end] for lines in processes)
        assert not verdict.violations and (not tree.commits or set(verdict.doubts) <= {1}), verdict.lines()


@pytest.mark.parametrize("name", RUNS)
def test_without_the_file_of_any_one_process_it_cannot_tell(name):
    processes = recorded(name)
    for gone in processes:
        traces = verify.read_traces(RUNS[name])
        verdict = check([lines for lines in processes if lines is not gone], traces)[1]
        assert verdict.word == "cannot tell", verdict.lines()


def test_one_of_three_replicas_is_missed_though_the_others_compare_their_digests():
    story = Story()
    story.train([story.start(replica) for replica in range(3)], "a", 5)
    assert "replica 2 is a member of step 1" in check(story.processes[:2])[1].doubts[0][0]


def test_a_file_may_lack_its_last_commit_and_no_more():
    story = Story()
    story.train([story.start(0, ranks=2), story.start(1, ranks=2)], "a", 5)
    for cut in story.processes:
        words = [check(lines[:n] if lines is cut else lines for lines in story.processes)[1].word for n in range(7)]
        assert words == ["cannot tell"] * 5 + ["valid"] * 2


def test_a_missing_rank_is_found_also_where_ranks_are_thinned():
    story = Story()
    story.train([story.start(0, ranks=3)], "a", 5)
    for lines in story.processes:
        lines[0]["rank_interval"] = 10
    del story.processes[1][1:-1]
    assert not check(story.processes)[1].has_gaps
    assert "has no file of rank 2" in check(story.processes[:2])[1].doubts[0][0]


def test_a_process_that_died_before_it_was_a_member_may_lack_ranks():
    story = Story()
    story.launch(5)
    story.start(2, ranks=2)
    assert check(story.processes[:-1])[1].word == "valid"


def test_the_roster_may_be_one_commit_ahead_of_the_history():
    story = Story()
    first, _ = story.launch(5)
    traces = ([Trace("roster", step, replica=0, incarnation=first["name"])] for step in (5, 6, 7))
    assert [check(story.processes, each)[1].word for each in traces] == ["valid", "valid", "cannot tell"]


def cut_short(folder, step):
    """Takes the last launch's lines away from its commit of that step on, in every replica."""
    for path in folder.glob("history/*T195639*"):
        lines = path.read_text().splitlines(keepends=True)
        end = next(at for at, line in enumerate(lines) if json.loads(line)["step"] == step)
        path.write_text("".join(lines[:end]))


@pytest.mark.parametrize("witness", ["checkpoint", "job/finished.json", "job/roster", "outcome", None])
def test_each_part_of_a_run_folder_shows_that_the_history_stops_early(tmp_path, witness):
    shutil.copytree(RUNS[FINISHED] / "history", tmp_path / "history")
    (tmp_path / "job").mkdir()
    if witness:
        source = RUNS[FINISHED] / witness
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / witness)
    assert examine(tmp_path)[1].word == "valid"
    cut_short(tmp_path, 5)
    if witness == "outcome":
        for path in tmp_path.glob("history/*"):
            lines = path.read_text().splitlines(keepends=True)
            path.write_text("".join(line for line in lines if "run.exited" not in line))
    assert examine(tmp_path)[1].word == ("cannot tell" if witness else "valid")


def test_a_checkpoint_folder_elsewhere_is_found_and_damaged_files_show_nothing(tmp_path):
    shutil.copytree(RUNS[FINISHED] / "history", tmp_path / "history")
    cut_short(tmp_path, 5)
    for name in ("job/finished.json", "job/roster/replica-0-a", "outcome/replica-x", "checkpoint/step-9/manifest.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for damaged in (b"", b"finished\n", b"\xff", b"[]", b'{"step": null}', b"1 2\n[]"):
            (tmp_path / name).write_bytes(damaged)
            assert examine(tmp_path)[1].word == "valid"
    (tmp_path / "job/checkpoint-folder").write_text(str(RUNS[FINISHED] / "checkpoint"))
    assert "shows step 6, and the history ends at step 4" in examine(tmp_path)[1].doubts[0][0]


def test_a_replica_that_writes_on_after_its_file_was_read_is_not_missing(tmp_path, monkeypatch):
    story = Story()
    story.launch(9)
    (tmp_path / "history").mkdir()
    paths = [tmp_path / "history" / f"replica-{n}-rank-0-a.0000.jsonl" for n in range(2)]

    def write(replica, count=None):
        paths[replica].write_text("".join(json.dumps(line) + "\n" for line in story.processes[replica][:count]))

    def read_while_it_trains(files):
        yield from read_process(files)
        write(0)

    write(0, 3)
    write(1)
    assert examine(tmp_path)[1].word == "cannot tell"
    monkeypatch.setattr(verify, "read_compactly", read_while_it_trains)
    assert examine(tmp_path)[1].word == "valid"


def test_check_takes_commits_in_either_form_and_changes_no_line():
    processes = next(with_wrong_clocks(recorded("format-2")))
    before = copy.deepcopy(processes)
    compact = (
        [msgspec.convert(line, CommitLine) if line["event"] == "step.committed" else line for line in lines]
        for lines in processes
    )
    assert check(processes)[1] == check(compact)[1] == examine(RUNS["format-2"])[1]
    assert processes == before


def test_a_rollback_does_not_excuse_the_loss_of_a_later_generation():
    story = Story()
    story.launch(9)
    story.launch(8, 1, rolled_back_from=9)
    story.launch(7, 2, rolled_back_from=8)
    story.launch(6, 3)
    assert outcomes(story.processes) == {("invalid", "d6")}


@pytest.mark.parametrize("gone", [(2, 3), (3,)])
def test_a_live_replica_is_no_excuse_for_the_files_of_its_earlier_process(gone):
    story = Story()
    first, second = story.start(0, ranks=2), story.start(1, ranks=2)
    story.train([first, second], "a", 4)
    story.heal(later := story.start(1, ranks=2), first)
    story.train([first, later], "a", 8)
    left = [lines for place, lines in enumerate(story.processes) if place not in gone]
    assert check(story.processes, growing={0, 1})[1].word == "valid"
    assert check(left, growing={0, 1})[1].word == "cannot tell"


def test_a_rollback_that_is_written_while_the_history_is_read_is_no_silent_loss(tmp_path, monkeypatch):
    story = Story()
    story.launch(9)
    story.launch(7, 1, rolled_back_from=9)
    (tmp_path / "history").mkdir()
    paths = [tmp_path / "history" / f"replica-{n % 2}-rank-0-{n}.0000.jsonl" for n in range(4)]

    def write(place, count=None):
        paths[place].write_text("".join(json.dumps(line) + "\n" for line in story.processes[place][:count]))

    def read_while_it_recovers(files):
        yield from read_process(files)
        if files == [paths[2]]:
            write(2)
            write(3)

    for place in range(4):
        write(place, 1 if place > 1 else None)
    monkeypatch.setattr(verify, "read_compactly", read_while_it_recovers)
    assert examine(tmp_path)[1].word == "valid"
