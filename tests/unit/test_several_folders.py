"""The readers of a run, on the history of a job whose replicas share no folder."""

import json
import shutil

import pytest

from tests.histories import write_history
from tests.unit.test_verify_evidence import Story, without
from titan_elastic.cli import main
from titan_elastic.history.incidents import find_incidents
from titan_elastic.history.reader import HistoryTail
from titan_elastic.history.verify import check


class Sites(Story):
    """Each replica has a run folder and a checkpoint directory of its own, at equal paths."""

    def start(self, replica, ranks=1, folder=None):
        process = super().start(replica, ranks)
        process["folder"] = folder or f"site-{replica}"
        for lines in process["files"]:
            lines[0] |= {"folder": process["folder"], "host": process["folder"], "pid": 1, "steps": 20}
            lines[0]["follows"] *= folder != "fresh"
        return process

    def checkpoint(self, process, what, state, **fields):
        super().checkpoint(process, what, state, directory=process["folder"], **fields)

    def roll_back(self, process, from_step):
        super().roll_back(process, from_step)
        process["files"][0][-1]["steps"] = from_step - self.steps[process["state"]]

    def one_gets_ahead(self, together):
        """Both save step 4, and train until `together`. Replica 1 goes on to step 12."""
        first, second = self.launch(together)
        self.checkpoint(second, "saved", "a4")
        self.train([second], "a", 12)
        return first, second

    def resume(self, replica, until, generation=1, rolled_back_from=None, **more):
        self.checkpoint(founder := self.start(replica, **more), "loaded", "a4")
        if rolled_back_from:
            self.roll_back(founder, rolled_back_from)
        self.train([founder], "b", until, generation)
        return founder

    def judged(self):
        """Gives the verdict, the state in which the run ends, and the steps that were lost."""
        tree, verdict = check(self.processes)
        return verdict.word, tree.surviving()[-1].lineage, sum(each.lost_steps for each in find_incidents(tree))


@pytest.mark.parametrize("until", [6, 15])
@pytest.mark.parametrize(("together", "recorded"), [(4, None), (8, 8), (8, 12)])
def test_steps_that_only_an_absent_folder_showed_are_lost_and_no_violation(together, recorded, until):
    story = Sites()
    story.one_gets_ahead(together)
    story.resume(0, until, rolled_back_from=recorded)
    assert story.judged() == ("valid", f"b{until}", 8)
    evidence, unknown = check(story.processes)[1].evidence[3], (recorded or 4) + 1
    assert evidence.endswith(f"did not show: {unknown} to 12") == (recorded != 12)


def test_a_loss_that_the_folder_of_the_founder_showed_must_be_recorded():
    story = Sites()
    story.one_gets_ahead(8)
    story.resume(0, 6, rolled_back_from=8)
    violations = check(without(story.processes, "run.rolled_back"))[1].violations
    assert violations == {3: ["steps 5 to 8 were lost, and no run.rolled_back says so"]}


@pytest.mark.parametrize(("folder", "word"), [("site-1", "invalid"), ("fresh", "valid")])
def test_a_founder_knows_what_any_replica_left_in_its_folder_and_nothing_in_a_fresh_one(folder, word):
    for replica in (0, 1):
        story = Sites()
        story.one_gets_ahead(4)
        story.resume(replica, 6, folder=folder)
        assert story.judged()[:2] == (word, "b6")


def test_the_replica_that_was_ahead_may_come_back_just_after_the_founding():
    story = Sites()
    story.one_gets_ahead(4)
    story.checkpoint(founder := story.start(0), "loaded", "a4")
    story.heal(late := story.start(1), founder)
    story.train([founder, late], "b", 6, 1)
    assert story.judged() == ("valid", "b6", 8)


def test_a_frozen_replica_may_go_on_after_the_one_ahead_has_died():
    story = Sites()
    frozen, _ = story.one_gets_ahead(4)
    story.train([frozen], "b", 7)
    assert story.judged() == ("valid", "b7", 8)


def test_the_job_may_go_on_in_a_generation_below_one_that_it_never_heard_of():
    story = Sites()
    _, second = story.launch(4)
    story.checkpoint(second, "saved", "a4")
    story.checkpoint(ahead := story.start(1), "loaded", "a4")
    story.train([ahead], "c", 12, generation=3)
    founder = story.resume(0, 7)
    assert story.judged() == ("valid", "b7", 8)
    story.heal(back := story.start(1), founder)
    story.train([founder, back], "b", 9, 1)
    assert story.judged() == ("valid", "b9", 8)


def test_a_heal_to_an_earlier_step_still_needs_a_rollback():
    story = Sites()
    first, second = story.one_gets_ahead(4)
    story.train([first], "b", 5)
    story.heal(second, first)
    assert story.judged()[:2] == ("invalid", "b5")


def test_equal_paths_in_two_directories_are_two_checkpoints():
    story = Sites()
    first, second = story.launch(4)
    story.checkpoint(second, "saved", "a4")
    story.train([first, second], "a", 8)
    story.checkpoint(first, "saved", "a8")
    story.checkpoint(first, "deleted", "a4")
    story.train([first, second], "a", 9)
    # Step 8 is not on its disk, so it has passed nothing over.
    founder = story.resume(1, 6, rolled_back_from=9)
    verdict = check(story.processes)[1]
    assert (verdict.word, verdict.evidence[6]) == ("valid", "2 checkpoints, as 3 copies in 2 directories")
    # The deletion on the other disk does not explain other bits.
    next(line for line in founder["files"][0] if line["event"] == "checkpoint.loaded")["digest"] = "other"
    assert list(check(story.processes)[1].violations) == [5]


def test_a_copy_on_another_disk_does_not_excuse_deleting_the_last_on_this_one():
    story = Sites()
    first, second = story.launch(6)
    story.checkpoint(second, "saved", "a6")
    story.train([first, second], "a", 7)
    story.checkpoint(first, "deleted", "a4")
    assert list(check(story.processes)[1].violations) == [6]


@pytest.fixture
def sites(tmp_path):
    """The folders of a finished job, one for each of its two replicas. `whole` has both histories."""
    write_history(tmp_path / "whole", 100, absent=range(41, 61))
    for path in (tmp_path / "whole/history").iterdir():
        folder = tmp_path / path.name[: len("replica-0")]
        (folder / "history").mkdir(parents=True, exist_ok=True)
        (folder / "job").mkdir(exist_ok=True)
        (folder / "job/id").write_text("one")
        (folder / "history" / path.name).write_text(
            path.read_text().replace('"format"', f'"folder":"{folder.name}","format"')
        )
    return [tmp_path / f"replica-{replica}" for replica in range(2)]


def said(capsys, *arguments, code=0):
    assert main(list(map(str, arguments))) == code
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("command", [["verify"], ["status"], ["report", "--json"]], ids=lambda words: words[0])
def test_several_folders_read_as_one_and_a_copy_counts_once(sites, tmp_path, capsys, command):
    expected = said(capsys, *command, tmp_path / "whole").replace('"whole"', '"replica-0"')
    older = shutil.copytree(sites[1], tmp_path / "copy")
    for path in older.glob("history/*"):
        path.write_bytes(path.read_bytes()[:3000])
    (never_joined := tmp_path / "never-joined").mkdir()
    assert said(capsys, *command, *sites) == expected
    assert said(capsys, *command, sites[0], older, never_joined, *sites, sites[1] / ".." / sites[1].name) == expected


def test_the_report_is_written_in_the_first_folder(sites, capsys):
    assert said(capsys, "report", *reversed(sites)) == f"{sites[1] / 'report.html'}\n"
    assert (sites[1] / "report.html").read_text().count('class="lane"') == 2 and not (sites[0] / "report.html").exists()


@pytest.mark.parametrize("command", ["verify", "status", "report"])
def test_folders_of_different_jobs_are_refused(sites, capsys, command):
    (sites[1] / "job/id").write_text("another")
    assert f"{sites[0]} is of job 'one' and {sites[1]} is of job 'another'" in said(capsys, command, *sites, code=2)


def test_with_a_folder_missing_verify_names_its_replica(sites, capsys):
    for replica in range(2):
        first = said(capsys, "verify", sites[1 - replica], code=3).splitlines()[0]
        assert first.startswith(f"Cannot tell: replica {replica} was a member") and "run folder" in first


def test_a_tail_follows_whichever_copy_grows(sites, tmp_path):
    copy = shutil.copytree(sites[0], tmp_path / "copy")
    tail = HistoryTail(copy, *sites)
    assert len(tail.poll()) == sum(path.read_text().count("\n") for path in tmp_path.glob("whole/history/*"))
    with next(sites[0].glob("history/*")).open("a") as file:
        file.write(json.dumps(line := {"time": 1, "event": "new"}) + "\n")
    assert tail.poll() == [line] and tail.poll() == []
