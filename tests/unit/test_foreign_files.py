"""The checkpoint directory never deletes, moves or rewrites a file that its run did not write."""

import shutil
import uuid
from pathlib import Path

import pytest

from titan_elastic.config.load import load_settings
from titan_elastic.protocol.effects import Save
from titan_elastic.protocol.requests import ClaimGeneration, DeleteLeftover, SetAside
from titan_elastic.storage.directory import CheckpointDirectory, directory_of_run
from titan_elastic.storage.manifest import Manifest, Part
from titan_elastic.storage.step_folder import writer_name

GENERATION = "00000001-founder"
EXPORT = ["config.json", "model-00001-of-00001.safetensors"]
RELEASED = Path(__file__).parent.parent / "fixtures" / "release-1"


class Run:
    def __init__(self, location, job="ours"):
        self.directory = CheckpointDirectory(str(location)) if isinstance(location, str | Path) else location
        self.job = job

    def claim(self):
        assert self.directory.serve(ClaimGeneration(GENERATION, self.job)) is None
        return self

    def save(self, step, data=b"data", exports=(), finish=True, lineage=None):
        directory, writer = self.directory, writer_name(uuid.uuid4().hex[:8], self.job)
        manifest = Manifest(writer=writer, era=0, step=step, lineage=lineage or writer, ranks=1)
        order = Save(GENERATION, False, bool(exports), False, False, True, 0.0, self.job)
        theirs = directory.open_save(manifest, order, lambda *_: None, exports)
        if exports:
            directory.begin_export(step, writer, exports)
        for name in [*exports, *([] if theirs else [f"{writer}__0_0.distcp"])]:
            content = b"{}" if name.endswith(".json") else data
            directory.store.replace(f"{directory.folder(step)}/{name}", content)
            manifest.files[name] = Part.of(content)
        if finish and not theirs:
            directory.publish(manifest, b"index")
        return writer

    def whole(self):
        return [found.step for found in self.directory.survey() if found.manifest and not found.foreign]


def add(run, *names):
    for name in names:
        run.directory.store.write(f"step-4/{name}", b"a user's")


def copy_of_another_run(run, job="theirs", finish=True):
    theirs = Run(f"{run.directory.store.location}-a", job)
    theirs.save(4, finish=finish)
    for name in theirs.directory.store.list("step-4"):
        run.directory.store.write(f"step-4/{name}", theirs.directory.store.read(f"step-4/{name}"))


def links(run, how):
    """The other run has the same id, as in a copy of a whole run folder."""
    Run(theirs := Path(f"{run.directory.store.location}-a")).save(4)
    place = Path(run.directory.url(4))
    if how == "files":
        shutil.copytree(theirs / "step-4", place, copy_function=lambda source, link: Path(link).symlink_to(source))
    else:
        place.symlink_to(theirs / how)


USERS_FILES = ("notes.txt", "eval/results.json", *EXPORT)
ON_ANY_STORE = {
    "another run's": copy_of_another_run,
    "plain TorchTitan's": lambda run: add(run, ".metadata", "__0_0.distcp"),
    "files in our checkpoint": lambda run: add(run, *USERS_FILES),
}
CASES = ON_ANY_STORE | {
    "another run's, unfinished": lambda run: copy_of_another_run(run, finish=False),
    "an earlier release's": lambda run: copy_of_another_run(run, job=""),
    "files alone": lambda run: add(run, *USERS_FILES),
    "files in our leftover": lambda run: add(run, *USERS_FILES),
    "a link": lambda run: links(run, "step-4"),
    "a link to nothing": lambda run: links(run, "gone"),
    "links as files": lambda run: links(run, "files"),
    "a file": lambda run: run.directory.store.write("step-4", b"a user's"),
}


def prune(run):
    for step in (6, 8):
        run.save(step)
        list(run.directory.prune(step, keep=1))
    assert run.whole() == [8]


def go_back(run):
    run.save(2)
    for found in run.directory.look().found[1:]:
        run.directory.serve(DeleteLeftover(4) if found.condition == "leftover" else SetAside(4))
    assert [found.step for found in Run(run.directory.store.location).claim().directory.look().found] == [2]


def save_the_same_step(run, exports=()):
    run.directory.discard(4, run.save(4, finish=False))
    run.save(4, finish=False)
    writer = run.save(4, exports=exports)
    assert CheckpointDirectory(run.directory.store.location).survey()[-1].manifest.writer == writer
    prune(run)


ACTIONS = {
    "prune": prune,
    "go back": go_back,
    "save": save_the_same_step,
    "export": lambda run: save_the_same_step(run, EXPORT),
}


def check_untouched(location, everything, what, action):
    run = Run(location).claim()
    if " in our " in what:
        run.save(4, finish="leftover" not in what)
    ours = everything()
    CASES[what](run)
    theirs = {path: content for path, content in everything().items() if path not in ours}
    ACTIONS[action](run)
    after = everything()
    assert theirs and {path: after.get(path) for path in theirs} == theirs
    assert not [path for path in after.keys() - theirs.keys() if "-a/" in path]


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("what", CASES)
def test_files_that_the_run_did_not_write_stay_as_they_are(tmp_path, what, action):
    def everything():
        found = (path for path in tmp_path.rglob("*") if path.is_symlink() or path.is_file())
        return {str(path): path.readlink() if path.is_symlink() else path.read_bytes() for path in found}

    check_untouched(str(tmp_path / "b"), everything, what, action)


def test_the_run_deletes_and_moves_its_own_files_from_among_a_users(tmp_path):
    run = Run(tmp_path)
    for step in (2, 4):
        run.save(step, lineage="same")
        run.save(step, lineage="same", exports=EXPORT)
        (tmp_path / f"step-{step}" / "notes.txt").touch()
    assert len(list(Path(run.directory.set_aside(4)).iterdir())) == 6
    prune(run)
    assert [path.name for step in (2, 4) for path in (tmp_path / f"step-{step}").iterdir()] == ["notes.txt"] * 2


def test_another_runs_checkpoint_can_be_loaded_and_is_not_among_those_kept(tmp_path):
    run = Run(tmp_path / "b")
    run.save(2)
    copy_of_another_run(run)
    run.save(6)
    assert not list(run.directory.prune(6, keep=2))
    assert [found.condition for found in run.directory.look().found] == ["whole"] * 3


@pytest.mark.parametrize("whose", ["the run's", "a copy"])
def test_a_checkpoint_of_release_1_is_pruned_by_the_run_that_wrote_it_and_by_no_other(tmp_path, whose):
    part = "" if whose == "the run's" else "checkpoint"
    shutil.copytree(RELEASED / "recipe" / "run" / part, tmp_path / "run" / part)
    settings = load_settings(["--job.dump_folder", str(tmp_path / "run")], recipe={})
    Run(directory_of_run(settings)).claim()
    (run := Run(directory_of_run(settings))).save(6)
    list(run.directory.prune(6, keep=1))
    assert run.directory.steps() == ([6] if whose == "the run's" else [5, 6])
