import functools
import json

import pytest
import xxhash

from titan_elastic.config.errors import BadInput
from titan_elastic.storage.manifest import Manifest
from titan_elastic.storage.shelf import Shelf


def manifest(step, writer):
    return Manifest(writer=writer, era=0, step=step, lineage="x", ranks=1)


def save(shelf, step, writer="w"):
    shelf.begin(step, writer, take_over=True)
    shelf.store.write(f"step-{step}/{writer}.distcp", b"data")
    shelf.publish(manifest(step, writer), b"metadata")


class Killed(BaseException):
    pass


def dying_after(shelf, operations):
    left = [operations]

    def counted(original, *arguments, **named):
        left[0] -= 1
        if left[0] < 0:
            raise Killed
        return original(*arguments, **named)

    for name in ("write", "remove"):
        setattr(shelf.store, name, functools.partial(counted, getattr(shelf.store, name)))
    return shelf


@pytest.mark.parametrize("operations", range(10))
def test_a_kill_at_any_point_of_a_save_or_a_prune_leaves_a_whole_checkpoint_and_no_damage(tmp_path, operations):
    save(Shelf(str(tmp_path)), 1)
    shelf = dying_after(Shelf(str(tmp_path)), operations)
    with pytest.raises(Killed):
        save(shelf, 2)
        list(shelf.prune(2, keep=1))
    found = Shelf(str(tmp_path)).survey()
    assert "whole" in {c.condition for c in found} and "damaged" not in {c.condition for c in found}
    for checkpoint in found:
        if checkpoint.condition == "whole":
            assert {".metadata", "w.distcp"} <= set(shelf.store.list(f"step-{checkpoint.step}"))


def test_of_two_writers_that_race_one_wins_and_the_loser_removes_only_its_own(tmp_path):
    shelf = Shelf(str(tmp_path))
    for writer in "ab":
        shelf.begin(1, writer, take_over=False)
        shelf.store.write(f"step-1/{writer}.distcp", b"data")
    shelf.publish(manifest(1, "a"), b"of a")
    with pytest.raises(FileExistsError):
        shelf.publish(manifest(1, "b"), b"of b")
    shelf.discard(1, "b")
    assert shelf.store.list("step-1") == [".metadata", "a.distcp", "manifest.json"]
    assert (shelf.inspect(1).condition, shelf.store.read("step-1/.metadata")) == ("whole", b"of a")


def test_a_writer_that_was_taken_over_cannot_publish(tmp_path):
    shelf = Shelf(str(tmp_path))
    shelf.begin(1, "frozen", take_over=True)
    shelf.begin(1, "successor", take_over=True)
    with pytest.raises(FileExistsError):
        shelf.publish(manifest(1, "frozen"), b"")


def test_a_checkpoint_of_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    body = {"format": 2}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(body).encode())
    shelf = Shelf(str(tmp_path))
    shelf.store.write("step-1/manifest.json", json.dumps(body | {"checksum": checksum}).encode())
    with pytest.raises(BadInput, match="Upgrade"):
        shelf.survey()
