import functools
import json

import pytest
import xxhash

from titan_elastic.config.errors import BadInput
from titan_elastic.storage.directory import CheckpointDirectory, Rewind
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
