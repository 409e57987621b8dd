import errno
import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.alone import ALONE, storage_wait
from titan_elastic.storage import transfer
from titan_elastic.storage.directory import CheckpointDirectory, damage
from titan_elastic.storage.manifest import Manifest
from titan_elastic.storage.store import Store
from titan_elastic.titan.checkpoints import dcp, waiting
from titan_elastic.titan.checkpoints.reader import Reader
from titan_elastic.titan.checkpoints.waiting import Damage, Outage

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SAVED = {"w": torch.randn(40, 30), "step": torch.tensor(7), "none": torch.zeros(0), "m": torch.randn(3000).bfloat16()}


@pytest.fixture(params=[1, 1 << 20], ids=["raw", "decoded"])
def saved(tmp_path, monkeypatch, request):
    monkeypatch.setattr("titan_elastic.titan.checkpoints.reader._LEAST_RAW_BYTES", request.param)
    monkeypatch.setattr(transfer, "PART_BYTES", 1000)
    files, metadata = dcp.write(SAVED, store := Store(str(tmp_path)), "", "a", ALONE, weights=["w"])
    store.write(".metadata", metadata)
    manifest = Manifest(writer="a", era=0, step=1, lineage="", ranks=1, files=files)
    live = {name: torch.zeros_like(tensor) for name, tensor in SAVED.items()}

    def load(names=SAVED, manifest=manifest, staged=True, **options):
        reader = Reader(storage_wait(**options), store, "", manifest)
        reader.read(reader.read_index(), {name: live[name] for name in names}, staged=staged)
        assert all(torch.equal(live[name], SAVED[name]) for name in names)

    untouched = lambda: not any(tensor.any() for tensor in live.values())  # noqa: E731
    return SimpleNamespace(load=load, file=tmp_path / "a__0_0.distcp", untouched=untouched, files=files)


@pytest.fixture
def fetched(monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: (sizes.append(len(data := pread(*call))), data)[1])
    return sizes


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("names", [SAVED, ["w"], ["m"]], ids=["all", "weights", "last"])
def test_a_load_gives_the_saved_values_with_checksums_and_without(saved, names, staged):
    saved.load(names, staged=staged, **({} if staged else {"manifest": None}))


@pytest.mark.parametrize("staged", [True, False])
def test_large_tensors_are_decoded_only_if_their_values_lie_in_another_way(tmp_path, monkeypatch, staged):
    values, decoded = torch.randn(1024, 1024), []
    stored = {"same": values, "narrower": values.bfloat16(), "stored by columns": values.t(), "by columns": values}
    files, metadata = dcp.write(stored, store := Store(str(tmp_path)), "", "a", ALONE)
    store.write(".metadata", metadata)
    live = {name: torch.zeros(1024, 1024) for name in stored} | {"by columns": torch.zeros(1024, 1024).t()}
    monkeypatch.setattr(dcp, "decode", lambda parts, original=dcp.decode: (decoded.append(1), original(parts))[1])
    reader = Reader(storage_wait(), store, "", Manifest(writer="a", era=0, step=1, lineage="", ranks=1, files=files))
    reader.read(reader.read_index(), live, staged=staged)
    assert all(torch.equal(live[name], stored[name].float()) for name in stored) and len(decoded) == 3


def test_a_bit_that_flipped_anywhere_is_damage_and_changes_no_tensor(saved):
    good = saved.file.read_bytes()
    for place in random.Random(0).sample(range(len(good)), 40):
        saved.file.write_bytes(good[:place] + bytes([good[place] ^ 4]) + good[place + 1 :])
        with pytest.raises(Damage, match="was altered"):
            saved.load()
    assert saved.untouched()


def test_the_weights_alone_are_checked_too(saved):
    saved.file.write_bytes(saved.file.read_bytes().replace(SAVED["w"].numpy().tobytes()[:8], bytes(8)))
    with pytest.raises(Damage):
        saved.load(["w"])


def test_an_export_checks_the_weights_and_fetches_nothing_else_for_that(saved, fetched):
    check = Store(str(saved.file.parent)), saved.file.name, (part := saved.files[saved.file.name])
    assert damage(*check, weights_only=True) is None and sum(fetched) == part.weights.size < part.size / 2
    saved.file.write_bytes(saved.file.read_bytes().replace(SAVED["w"].numpy().tobytes()[:8], bytes(8)))
    assert "was altered" in damage(*check, weights_only=True)


@pytest.mark.parametrize("trouble", ["short", "EIO"])
def test_a_read_that_fails_or_ends_early_is_an_outage(saved, monkeypatch, trouble):
    def pread(descriptor, size, offset, original=os.pread):
        if offset >= 9000 and trouble == "EIO":
            raise OSError(errno.EIO, "Input/output error")
        return original(descriptor, size, offset) if offset < 9000 else b""

    monkeypatch.setattr(os, "pread", pread)
    with pytest.raises(Outage):
        saved.load()
    assert saved.untouched()


@pytest.mark.parametrize("options", [{"timeout": 0.3}, {"stopping": True}], ids=["deadline", "signal"])
def test_a_read_that_hangs_is_given_up_and_changes_nothing_when_it_ends(saved, monkeypatch, options):
    back, stuck = threading.Event(), []

    def read_span(*call, original=Store._read_span):
        stuck.append(threading.current_thread())
        back.wait()
        return original(*call)

    monkeypatch.setattr(Store, "_read_span", read_span)
    monkeypatch.setattr(waiting, "_SILENCE_AFTER_A_SIGNAL", 0.3)
    with pytest.raises(Outage):
        saved.load(staged=False, **options)
    back.set()
    for thread in stuck:
        thread.join()
    assert saved.untouched() and len(stuck) <= transfer.PARTS_AT_ONCE


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_each_byte_of_an_earlier_format_is_read_once(fixture, fetched):
    directory = CheckpointDirectory(str(Path(__file__).parent.parent / "fixtures" / fixture / "checkpoint"))
    manifest = directory.inspect(6).manifest
    fetched.clear()
    index = (reader := Reader(storage_wait(), directory.store, "step-6", manifest)).read_index()
    tensors = {name: torch.zeros(shape, dtype=index.dtype(name)) for name, shape in index.shapes.items()}
    reader.read(index, tensors, staged=True)
    assert sum(fetched) == sum(part.size for part in manifest.files.values())
