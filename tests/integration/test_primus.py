"""Primus's own experiments train through the launcher, made small by overrides of their shape."""

import pytest
from torch.distributed.checkpoint import FileSystemReader

from tests.launching import Launch
from tests.unit.test_config_files import SAMPLES, needs_samples

EXPERIMENTS = SAMPLES / "primus" / "checkout" / "examples" / "torchtitan" / "configs"
SMALL = {
    "model.hf_assets_path": "none",
    "model.vocab_size": 512,
    "model.n_layers": 2,
    "model.dim": 64,
    "model.n_heads": 4,
    "training.dataset": "pydoc",
    "training.seq_len": 32,
    "training.local_batch_size": 1,
    "training.steps": 6,
    "fault_tolerance.enable": True,
    "checkpoint.enable": True,
}


@needs_samples
@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("MI300X/llama3.1_8B-BF16", {"model.n_kv_heads": 2}),
        ("MI355X/qwen3_8B", {"model.n_kv_heads": 2, "model.head_dim": 16, "model.hidden_dim": 96}),
        ("MI325X/deepseek_v3_16b-BF16", {"model.n_dense_layers": 0, "parallelism.expert_parallel_degree": 1}),
    ],
    ids=["llama3", "qwen3", "deepseek_v3"],
)
def test_two_replicas_train_an_experiment_in_the_shape_that_was_asked_for(tmp_path, name, more):
    config = EXPERIMENTS / f"{name}-pretrain.yaml"
    with Launch(tmp_path / "run", "--replicas=2", settings=SMALL | more, config=config) as run:
        assert run.process.wait() == 0, run.output[-5000:]
    run.assert_valid()
    assert sorted(commit["step"] for commit in run.commits()) == [1, 2, 3, 4, 5, 6]
    assert "These are Primus's own" in run.output
    stored = FileSystemReader(run.folder / "checkpoint" / "step-6").read_metadata().state_dict_metadata
    assert tuple(stored["tok_embeddings.weight"].size) == (512, 64)
    assert {key.split(".")[1] for key in stored if key.startswith("layers.")} == {"0", "1"}
