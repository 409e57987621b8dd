"""What titan/checkpoints/dcp.py relies on."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint

from titan_elastic.storage.manifest import Part
from titan_elastic.storage.store import Store
from titan_elastic.titan.checkpoints import dcp

ALONE = SimpleNamespace(group=None, size=1)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_our_writer_names_and_measures_its_files_and_stock_dcp_reads_them(tmp_path):
    store, weights = Store(str(tmp_path)), torch.randn(4, 3)
    parts, metadata = dcp.write({"w": weights}, store, "", "abc", ALONE)
    assert store.list() == ["abc__0_0.distcp"]
    store.write(".metadata", metadata)
    assert parts == {name: store.measure(name) for name in store.list()}
    assert dcp.shapes(store, "") == {"w": (4, 3)}
    stock, ours = {"w": torch.zeros(4, 3)}, dcp.Stored(store, "").read(["w"])
    torch.distributed.checkpoint.load(stock, checkpoint_id=tmp_path, no_dist=True)
    assert torch.equal(stock["w"], weights) and torch.equal(ours["w"], weights)


def test_the_weights_come_first_in_a_file_and_have_a_checksum_of_their_own(tmp_path):
    tensors = {"optimizer.m": torch.randn(50), "w": torch.randn(4, 3)}
    parts, metadata = dcp.write(tensors, Store(str(tmp_path)), "", "abc", ALONE, weights=["w"])
    ((piece, _),) = dcp.Index(metadata).plan({"w": tensors["w"]})
    assert piece.span[0] == 0
    assert parts[piece.file].weights == Part.of((tmp_path / piece.file).read_bytes()[: piece.span[1]])


def test_a_failure_is_a_plain_error(tmp_path):
    with pytest.raises(OSError, match="rank 0: FileNotFoundError"):
        dcp.write({"w": torch.zeros(1)}, Store(str(tmp_path)), "absent", "abc", ALONE)


def test_a_stored_tensors_values_are_found_among_its_bytes_and_fill_a_tensor(tmp_path):
    weights = torch.randn(4, 3)
    dcp.write({"w": weights}, Store(str(tmp_path)), "", "abc", ALONE)
    data = (tmp_path / "abc__0_0.distcp").read_bytes()
    raw = dcp.raw_values([data[at : at + 7] for at in range(0, len(data), 7)], target := torch.zeros(4, 3))
    assert b"".join(raw) == weights.numpy().tobytes()
    dcp.fill(target, raw)
    assert torch.equal(target, weights)
