"""`verify --against`, on written histories that are then made to differ in one way at a time."""

import itertools
import json
import shutil

import pytest

from tests.harness import ROOT
from tests.histories import write_history
from titan_elastic.cli import main
from titan_elastic.history.compare import compare, compare_folders
from titan_elastic.history.verify import check


class Run:
    """An exact run with two shares in a step, and a digest of every fourth step."""

    def __init__(self, folder, steps=12, replicas=2):
        write_history(folder, steps)
        self.folder = folder
        paths = sorted(folder.glob("history/*"))
        self.files = [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]
        for line in self.commits():
            step = line["step"]
            line.update(measures=f"{step:016x}", shares=[1, 1], digest=None if step % 4 else f"state-{step}")
            line["spans"] = []
        if replicas == 1:
            for own, other in zip(self.files[0][1:-1], self.files.pop()[1:-1], strict=True):
                own.update({key: other[key] + own[key] for key in ("reads", "batches")}, members=[0], shares=[2])

    def commits(self, *steps):
        lines = (line for lines in self.files for line in lines if line["event"] == "step.committed")
        return [line for line in lines if not steps or line["step"] in steps]

    def change(self, *steps, **fields):
        for line in self.commits(*steps):
            line.update(fields)
        return self

    def event(self, name, step, replica=0, **fields):
        return {"time": 1.7e9 + 99, "event": name, "replica": replica, "rank": 0, "step": step} | fields

    def add(self, name, step, **fields):
        for replica, lines in enumerate(self.files):
            lines.insert(-1, self.event(name, step, replica, **{"lineage": f"{step:016x}"} | fields))
        return self

    def with_a_second_rank(self):
        for lines in list(self.files):
            lines[0]["ranks"] = 2
            self.files.append([line | {"rank": 1} for line in lines])
        return self

    def checked(self):
        return check(self.files)

    def written(self):
        shutil.rmtree(self.folder / "history")
        (self.folder / "history").mkdir()
        for number, lines in enumerate(self.files):
            path = self.folder / "history" / f"replica-{number}-rank-0-0.0000.jsonl"
            path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return str(self.folder)


@pytest.fixture
def ours(tmp_path):
    return Run(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return Run(tmp_path / "theirs")


def compared(ours, theirs):
    return compare(ours.checked(), theirs.checked())


def told(comparison):
    return "\n".join(comparison.lines())


def test_runs_with_other_members_and_lineages_are_the_same(ours, tmp_path, capsys):
    alone = Run(tmp_path / "alone", replicas=1)
    for line in alone.files[0]:
        line.update({key: f"other-{line[key]}" for key in ("lineage", "parent") if key in line})
    assert main(["verify", ours.written()]) == 0
    plain = capsys.readouterr().out
    assert main(["verify", ours.written(), "--against", alone.written()]) == 0
    added = f"\nAgainst {alone.folder}:\nSame to the bit through step 12 (digest state-12)\nComparison: same\n"
    assert capsys.readouterr().out == plain + added


@pytest.mark.parametrize(
    ("what", "fields"),
    [
        ("data", {"batches": ["other"]}),
        ("tokens", {"tokens": 1}),
        ("learning rate", {"lr": 0.5}),
        ("loss", {"loss": "nan"}),
        ("measures", {"measures": "other"}),
    ],
)
def test_the_first_step_that_differs_is_named(ours, theirs, what, fields):
    comparison = compared(ours, theirs.change(7, 9, **fields).change(8, 12, digest="other"))
    parting = comparison.parting
    assert (parting.earliest, parting.step, list(parting.differences)) == (7, 7, [what])
    assert (comparison.code, comparison.equal_step, comparison.alike_step) == (1, 4, 6)


def test_a_parting_is_told_with_its_members_and_the_last_equal_step(ours, tmp_path, capsys):
    alone = Run(tmp_path / "alone", replicas=1).change(7, measures="other")
    assert main(["verify", ours.written(), "--against", alone.written()]) == 1
    assert capsys.readouterr().out.splitlines()[-6:] == [
        "The runs part at step 7:",
        "   measures: 0000000000000007 in this run, other in the other",
        "Members of step 7: [0, 1] with shares [1, 1] in this run, [0] with shares [2] in the other",
        "Same to the bit through step 4 (digest state-4)",
        "The records agree through step 6, where no digest shows equal state",
        "Comparison: different",
    ]


def test_a_difference_that_only_a_digest_shows_lies_in_an_interval(ours, theirs):
    comparison = compared(ours, theirs.change(8, digest="other"))
    assert comparison.code == 1
    assert "part at one of steps 5 to 8" in told(comparison)
    comparison = compared(ours, theirs.change(4, digest="other"))
    assert comparison.parting.earliest == 1
    assert "nothing shows that the layouts are the same" in told(comparison)


def go_back(run, *, again):
    """Makes steps 5 to 7 go wrong at first, and has the job go back to step 4."""
    for replica, lines in enumerate(run.files):
        lost = [line | {"loss": 9.0, "lineage": f"lost-{line['step']}"} for line in lines[5:8]]
        for parent, line in itertools.pairwise(lost):
            line["parent"] = parent["lineage"]
        loaded = run.event("checkpoint.loaded", 4, replica, lineage=lines[4]["lineage"])
        back = run.event("run.rolled_back", 4, replica, from_step=7, cause="diverged", lineage="lost-7")
        lines[5:] = [*lost, loaded, back, *(line | {"generation": 1} for line in lines[5:] if again)]
    return run


def test_steps_that_were_rolled_back_and_trained_again_do_not_count(ours, theirs):
    assert compared(ours, go_back(theirs, again=True)).word == "same"
    assert compared(theirs, ours).word == "same"


def test_steps_that_were_rolled_back_do_not_count_before_they_are_trained_again(ours, theirs):
    comparison = compared(ours, go_back(theirs, again=False))
    assert (comparison.word, comparison.parting, comparison.equal_step) == ("cannot tell", None, 4)


def test_a_resumed_run_is_the_same_as_one_that_never_stopped(ours, theirs):
    for replica, lines in enumerate(list(theirs.files)):
        started = lines[0] | {"incarnation": f"{replica}-1", "follows": f"{replica}-0"}
        loaded = theirs.event("checkpoint.loaded", 6, replica, lineage=lines[6]["lineage"])
        theirs.files.append([started, loaded, *(line | {"generation": 1} for line in lines[7:])])
        del lines[7:]
    assert compared(ours, theirs).word == "same"


def test_a_run_that_begins_with_a_checkpoint_is_compared_from_there(ours, theirs):
    for replica, lines in enumerate(theirs.files):
        lines[1:7] = [theirs.event("checkpoint.loaded", 6, replica, lineage=lines[6]["lineage"], initial=True)]
    comparison = compared(ours, theirs)
    assert comparison.word == "same"
    assert "begins with a checkpoint up to step 6" in told(comparison)
    assert compared(ours, theirs.change(7, loss=1.0)).parting.earliest == 1


def test_a_recorded_run_with_kills_and_a_rollback_is_the_same_as_its_copy(tmp_path):
    recorded = ROOT / "tests/fixtures/format-2"
    shutil.copytree(recorded / "history", tmp_path / "history")
    verdict, comparison = compare_folders([recorded], [tmp_path])
    assert (verdict.word, comparison.word) == ("valid", "same")
    assert 'did not have fault_tolerance.global_batch = "exact"' in told(comparison)


def test_what_only_one_history_has_is_not_compared(ours, theirs):
    theirs.change(measures=None).change(4, digest=None)
    last = theirs.commits(12)[1]
    theirs.files[1][theirs.files[1].index(last) :] = []  # It died before its line, which has half of the batches.
    assert compared(ours, theirs).word == "same"


def test_a_loss_that_is_nan_in_both_runs_is_no_difference(ours, theirs):
    assert compared(ours.change(3, loss="nan"), theirs.change(3, loss="nan")).word == "same"


def test_the_digest_of_an_outvoted_member_does_not_count(ours, theirs):
    theirs.commits(12)[0]["digest"] = "flipped"
    assert compared(ours, theirs).word == "cannot tell"
    assert compared(ours, theirs.add("replica.diverged", 12, subjects=[0])).word == "same"


def test_one_rank_shows_a_difference_and_it_takes_all_to_show_none(ours, theirs):
    assert compared(ours.with_a_second_rank(), theirs.with_a_second_rank()).word == "same"
    for digest, word in ((None, "cannot tell"), ("other", "different")):
        for line in theirs.commits(12)[2:]:
            line["digest"] = digest
        assert compared(ours, theirs).word == word


@pytest.mark.parametrize(("digest", "word"), [("whole", "same"), ("other", "different")])
def test_runs_whose_data_ended_are_compared_by_their_last_state(ours, theirs, digest, word):
    ours.change(12, digest=None).add("state.compared", 12, group="a", digest="whole")
    theirs.change(12, digest=None).add("state.compared", 12, group="b", digest=digest)
    assert compared(ours, theirs).word == word


def other_layouts(ours, theirs):
    ours.add("checkpoint.saved", 12, layout="one")
    theirs.add("checkpoint.saved", 12, layout="another").change(4, 8, 12, digest="other")


def shorter(ours, theirs):
    for lines in theirs.files:
        del lines[9:]


UNKNOWN = {
    "has no digest of it": lambda ours, theirs: theirs.change(12, digest=None),
    "that is finite": lambda *runs: [run.change(12, digest="non-finite") for run in runs],
    "ranks of a replica are 1": lambda ours, theirs: theirs.change(4, 8, 12, digest="other").with_a_second_rank(),
    "different layouts": other_layouts,
    "the last step is 12 in this run, 8 in the other": shorter,
    "history is missing": lambda ours, theirs: theirs.change(3, lost_lines=1),
    "not in the history": lambda ours, theirs: [lines.pop(6) for lines in theirs.files],
    "violates guarantee 2": lambda ours, theirs: theirs.change(3, schedule=9),
    "no committed step": lambda ours, theirs: theirs.files.clear(),
}


@pytest.mark.parametrize("why", UNKNOWN)
def test_it_cannot_tell_where_a_check_cannot_be_made(ours, theirs, why):
    UNKNOWN[why](ours, theirs)
    comparison = compared(ours, theirs)
    assert (comparison.code, comparison.parting) == (3, None)
    assert why in told(comparison)
    assert compared(theirs, ours).code == 3


def test_a_difference_is_sure_in_runs_of_unlike_length_and_not_where_history_is_missing(ours, theirs):
    shorter(ours, theirs.change(2, lr=0.5))
    assert compared(ours, theirs).word == "different"
    comparison = compared(ours, theirs.change(3, lost_lines=1))
    assert (comparison.word, comparison.parting.step) == ("cannot tell", 2)


def test_an_invalid_first_run_exits_1_whatever_the_comparison(ours, theirs):
    assert main(["verify", ours.change(3, schedule=9).written(), "--against", theirs.written()]) == 1


def test_a_side_may_have_several_folders_of_one_job(ours, theirs, tmp_path, capsys):
    folders = [theirs.folder, tmp_path / "site"]
    arguments = ["verify", ours.written(), "--against", theirs.written(), str(folders[1])]
    (folders[1] / "history").mkdir(parents=True)
    shutil.move(next(folders[0].glob("history/replica-1-*")), folders[1] / "history")
    assert main(arguments) == 0
    assert main(arguments[:-1]) == 3
    for folder in folders:
        (folder / "job").mkdir()
        (folder / "job/id").write_text(folder.name)
    assert main(arguments) == 2
    assert "different jobs" in capsys.readouterr().err


def test_no_folder_is_bad_input_and_one_folder_on_both_sides_proves_nothing(ours, tmp_path, capsys):
    assert main(["verify", ours.written(), "--against", str(tmp_path / "nowhere")]) == 2
    assert capsys.readouterr().out == ""
    (tmp_path / "link").symlink_to(ours.folder)
    assert main(["verify", ours.written(), "--against", str(tmp_path / "link")]) == 3
    assert "is on both sides" in capsys.readouterr().out
