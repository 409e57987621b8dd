"""Where a save takes its digest, on the simulated GPU."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("torchtitan")

from tests.alone import ALONE
from titan_elastic.config.schema import Settings
from titan_elastic.protocol.effects import Save
from titan_elastic.protocol.progress import Progress, fingerprint
from titan_elastic.runtime.state import digest_of
from titan_elastic.storage.directory import CheckpointDirectory
from titan_elastic.titan.checkpoints import saver
from titan_elastic.titan.state import TrainingState


class State(TrainingState):
    def __init__(self, device):
        self.engine, self.progress = SimpleNamespace(device=device), Progress(step=3)
        self._weights = {"weight": torch.randn(300, 300, device=device)}
        self._initialisers = SimpleNamespace(pending=False)

    def live_weights(self):
        return self._weights

    live = live_weights

    def record(self):
        return {"data": {}}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("background", [True, False])
def test_a_save_takes_its_digest_on_the_gpu_in_the_training_thread(gpu, tmp_path, monkeypatch, background):
    calls = {"gather": lambda value, *_: [value], "decide": lambda call: call(), "first": lambda value: value}
    ranks = SimpleNamespace(**vars(ALONE) | calls)
    monkeypatch.setattr(saver, "Ranks", lambda *_: ranks)
    monkeypatch.setattr(saver, "ON_CPU", False)
    monkeypatch.setattr(saver, "merged", lambda records: records[0])
    monkeypatch.setattr(saver.Saver, "_prepare_exports", lambda _: None)
    events, state = {}, State(gpu.device)
    process = SimpleNamespace(
        settings=Settings(job={"dump_folder": str(tmp_path)}, checkpoint={"async_mode": "async_with_pinned_mem"}),
        history=SimpleNamespace(emit=lambda name, **fields: events.setdefault(name, fields)),
        injector=SimpleNamespace(at=lambda *_: None),
        location=SimpleNamespace(directory="own"),
        layout=str,
        monitor=None,
    )
    saving = saver.Saver(process, state, ranks, CheckpointDirectory(str(tmp_path / "checkpoint")))
    weight = state.live()["weight"]
    expected = fingerprint([digest_of([("weight", weight.cpu())])])
    with gpu.counting() as counts:
        weight.mul_(1)  # The optimizer may still be at work.
        saving.save(Save("", background, last=False, milestone=False, alone=True, take_over=False, step_seconds=0))
        weight.add_(1)
        saving.drain()
    assert events["checkpoint.saved"]["digest"] == expected
    assert sum(counts.to_host.values()) == weight.nbytes + 8 and not counts.to_device
    if background:
        assert counts.to_host["pinned"] == weight.nbytes
        assert {each.thread for each in counts.synchronisations} == {"MainThread"}
