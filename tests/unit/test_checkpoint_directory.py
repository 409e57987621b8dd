import contextlib
import errno
import functools
import itertools
import json
import os
from pathlib import Path

import pytest
import xxhash

from titan_elastic.config.errors import BadInput
from titan_elastic.protocol.effects import Save
from titan_elastic.storage.directory import CheckpointDirectory, Fenced, GivenUp, Rewind
from titan_elastic.storage.manifest import Manifest, Part


def manifest(step, writer):
    return Manifest(
        writer=writer, era=0, step=step, lineage="x", ranks=1, files={f"{writer}.distcp": Part(size=4, xxh3="")}
    )


def save(directory, step, writer="w"):
    directory.begin(step, writer, take_over=True)
    directory.store.write(f"step-{step}/{writer}.distcp", b"data")
    directory.publish(manifest(step, writer), b"metadata")


class Killed(BaseException):
    pass


def dying_after(directory, operations):
    left = [operations]

    def counted(original, *arguments, **named):
        left[0] -= 1
        if left[0] < 0:
            raise Killed
        return original(*arguments, **named)

    for name in ("write", "remove"):
        setattr(directory.store, name, functools.partial(counted, getattr(directory.store, name)))
    return directory


@pytest.mark.parametrize("operations", range(10))
def test_a_kill_at_any_point_of_a_save_or_a_prune_leaves_a_whole_checkpoint_and_no_damage(tmp_path, operations):
    save(CheckpointDirectory(str(tmp_path)), 1)
    directory = dying_after(CheckpointDirectory(str(tmp_path)), operations)
    with pytest.raises(Killed):
        save(directory, 2)
        list(directory.prune(2, keep=1))
    found = CheckpointDirectory(str(tmp_path)).survey()
    assert "whole" in {c.condition for c in found} and "damaged" not in {c.condition for c in found}
    for checkpoint in found:
        if checkpoint.condition == "whole":
            assert {".metadata", "w.distcp"} <= set(directory.store.list(f"step-{checkpoint.step}"))


def test_of_two_writers_that_race_one_wins_and_the_loser_removes_only_its_own(tmp_path):
    directory = CheckpointDirectory(str(tmp_path))
    for writer in "ab":
        directory.begin(1, writer, take_over=False)
        directory.store.write(f"step-1/{writer}.distcp", b"data")
    directory.publish(manifest(1, "a"), b"of a")
    with pytest.raises(FileExistsError):
        directory.publish(manifest(1, "b"), b"of b")
    directory.discard(1, "b")
    assert directory.store.list("step-1") == [".metadata", "a.distcp", "manifest.json"]
    assert (directory.inspect(1).condition, directory.store.read("step-1/.metadata")) == ("whole", b"of a")


def test_a_writer_that_was_taken_over_cannot_publish(tmp_path):
    directory = CheckpointDirectory(str(tmp_path))
    directory.begin(1, "frozen", take_over=True)
    directory.begin(1, "successor", take_over=True)
    with pytest.raises(FileExistsError):
        directory.publish(manifest(1, "frozen"), b"")


def test_a_checkpoint_of_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    body = {"format": 3}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(body).encode())
    directory = CheckpointDirectory(str(tmp_path))
    directory.store.write("step-1/manifest.json", json.dumps(body | {"checksum": checksum}).encode())
    with pytest.raises(BadInput, match="Upgrade"):
        directory.survey()


@pytest.mark.parametrize("stalls_before", ["manifest.json", ".metadata"])
@pytest.mark.parametrize("successor_finishes", [True, False])
def test_a_writer_that_stalls_while_it_publishes_spoils_nothing(tmp_path, stalls_before, successor_finishes):
    frozen, successor = CheckpointDirectory(str(tmp_path)), CheckpointDirectory(str(tmp_path))
    write = frozen.store.write

    def stalling(name, *arguments, **named):
        if name.endswith(stalls_before):
            save(successor, 1, "b") if successor_finishes else successor.begin(1, "b", take_over=True)
        write(name, *arguments, **named)

    frozen.store.write = stalling
    with pytest.raises(FileExistsError):
        save(frozen, 1, "a")
    frozen.discard(1, "a")
    assert successor.inspect(1).condition == ("whole" if successor_finishes else "leftover")


def test_a_checkpoint_that_a_rewind_undid_deletes_no_other(tmp_path):
    directory = CheckpointDirectory(str(tmp_path))
    save(directory, 1)
    directory.note_rewind(Rewind(step=1, era=1))
    save(directory, 22)
    assert not list(directory.prune(22, keep=1)) and directory.steps() == [1, 22]


@pytest.mark.parametrize("stray", [".nfs0001", "@eaDir", "Thumbs.db"])
def test_a_stray_file_among_the_generations_fences_nobody(tmp_path, stray):
    directory = CheckpointDirectory(str(tmp_path))
    directory.store.write(f".generation/{stray}", b"")
    assert directory.look().generation == ""
    directory.claim("00000001-abc")
    assert directory.look().generation == "00000001-abc"


def test_a_save_that_begins_and_ends_during_a_look_is_not_taken_for_damage(tmp_path):
    slow, other = CheckpointDirectory(str(tmp_path)), CheckpointDirectory(str(tmp_path))

    def read(name):
        del slow.store.read
        save(other, 1)
        return slow.store.read(name)

    slow.store.read = read
    assert slow.inspect(1).condition == "whole"


def stalling_at(directory, number, meanwhile):
    """Lets `meanwhile` happen during that call of the store. Gives a list that is empty once it has."""
    calls, left = itertools.count(), [meanwhile]

    def counted(original, *arguments, **named):
        if next(calls) == number:
            left.pop()()
        return original(*arguments, **named)

    for name in ("list", "read", "write"):
        setattr(directory.store, name, functools.partial(counted, getattr(directory.store, name)))
    return left


def open_save(directory, writer, generation="00000001-a", **options):
    order = Save(generation, False, False, False, False, take_over=True, step_seconds=0.0, job="")
    return directory.open_save(manifest(1, writer), order, lambda *_: None, **options)


@pytest.mark.parametrize("successor", ["has finished", "is writing"])
def test_a_save_that_stalls_as_it_begins_takes_nothing_from_the_replica_that_took_over(tmp_path, successor):
    for number in itertools.count():
        stalled, other = (CheckpointDirectory(str(tmp_path / str(number))) for _ in range(2))

        def take_over(other=other):
            open_save(other, "b")
            other.store.write("step-1/b.distcp", b"data")
            if successor == "has finished":
                other.publish(manifest(1, "b"), b"")

        left = stalling_at(stalled, number, take_over)
        with contextlib.suppress(FileExistsError, GivenUp):
            open_save(stalled, "a", given_up=lambda left=left: successor == "is writing" and not left)
        if left:
            break
        stalled.discard(1, "a")
        if successor == "is writing":
            other.publish(manifest(1, "b"), b"")
        assert other.inspect(1).manifest.writer == "b", number
    assert number > 5


@pytest.mark.parametrize("why", [Fenced, GivenUp])
def test_pruning_that_stalls_deletes_nothing_once_the_job_may_have_gone_back(tmp_path, why):
    for number in itertools.count():
        stalled, other = (CheckpointDirectory(str(tmp_path / str(number))) for _ in range(2))
        open_save(stalled, "a")
        for step in (1, 2):
            save(stalled, step, "a")
        left = stalling_at(stalled, number, lambda other=other: other.claim("00000002-b") if why is Fenced else None)
        with contextlib.suppress(why):
            list(stalled.prune(2, 1, given_up=lambda left=left: why is GivenUp and not left))
        if left:
            break
        assert [found.condition for found in other.survey()] == ["whole", "whole"], number
    assert number > 10 and other.steps() == [2]


@pytest.mark.parametrize("generation", ["00000001-a", "00000002-b"], ids=["given up", "fenced"])
@pytest.mark.parametrize("renames", [True, False], ids=["a folder", "a bucket"])
def test_a_save_that_stalls_over_a_damaged_step_leaves_its_successors_checkpoint(tmp_path, generation, renames):
    for number in itertools.count():
        stalled, other = (CheckpointDirectory(str(tmp_path / str(number))) for _ in range(2))
        if not renames:
            stalled.store.rename = other.store.rename = lambda *_: False
        save(other, 1, "old")
        other.store.remove("step-1/old.distcp")

        def take_over(other=other):
            open_save(other, "b", generation)
            other.store.write("step-1/b.distcp", b"data")
            other.publish(manifest(1, "b"), b"")

        left = stalling_at(stalled, number, take_over)
        with contextlib.suppress(Fenced, GivenUp, FileExistsError, FileNotFoundError):
            open_save(stalled, "a", given_up=lambda left=left: generation == "00000001-a" and not left)
        if left:
            break
        stalled.discard(1, "a")
        assert other.inspect(1).manifest.writer == "b", number
    assert number > 10


def test_a_file_counts_as_lost_only_while_the_other_checkpoints_can_be_seen(tmp_path):
    directory = CheckpointDirectory(str(folder := tmp_path / "mount"))
    save(directory, 1)
    with pytest.raises(OSError, match="missing for a moment"):
        directory.confirm_loss(1)
    (folder / "step-1" / "w.distcp").unlink()
    directory.confirm_loss(1)
    folder.rename(tmp_path / "away")
    with pytest.raises(OSError, match="has none now"):
        directory.confirm_loss(1)


@pytest.mark.parametrize("refused", ["folders", "everything"])
def test_a_checkpoint_is_set_aside_on_a_mount_that_cannot_rename(tmp_path, monkeypatch, refused):
    def rename(path, target, original=os.rename):
        if refused == "everything" or os.path.isdir(path):
            raise OSError(errno.ENOTSUP, "not supported")
        original(path, target)

    monkeypatch.setattr(os, "rename", rename)
    save(directory := CheckpointDirectory(str(tmp_path)), 1)
    aside = Path(directory.set_aside(1))
    assert not directory.survey() and (aside / "manifest.json").exists()
    assert (aside if refused == "folders" else tmp_path / "step-1").joinpath("w.distcp").read_bytes() == b"data"
