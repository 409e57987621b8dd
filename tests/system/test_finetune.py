"""A real model from Hugging Face, through a kill and out again, with the README's commands."""

import gzip
import itertools
import json
import pydoc_data.topics
import subprocess

import pytest
import torch
from torch.distributed import checkpoint as dcp

from tests.harness import ROOT
from tests.launching import BIN, Launch
from tests.pretrained import cpu_model, titan_logits, transformers_logits, transformers_losses
from titan_elastic.config.load import load_settings
from titan_elastic.titan.models.hf_config import model_config

pytestmark = pytest.mark.soak
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = ROOT / "configs" / "finetune.toml"
DOCUMENTS = 12


def documents(tokenizer, length):
    """Pieces of the Python documentation that each fill one sequence, with their BOS."""
    topics = (" ".join(text.split()) for _, text in sorted(pydoc_data.topics.topics.items()))
    pieces = dict.fromkeys(tokenizer.decode(tokenizer.encode(text[:2000])[: length - 1]) for text in topics)
    return [piece for piece in pieces if len(tokenizer.encode(piece)) == length - 1][:DOCUMENTS]


def trained_logits(config_json, checkpoint, tokens):
    """TorchTitan's own model, with the weights that DCP reads from the checkpoint."""
    model = cpu_model(model_config(config_json, seq_len=len(tokens)))
    dcp.load(model.state_dict(), checkpoint_id=checkpoint, no_dist=True)
    return titan_logits(model, tokens)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_smollm2_trains_through_a_kill_and_transformers_loads_the_export(tmp_path):
    import transformers

    training = load_settings(["--job.config_file", str(CONFIG)]).training
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = documents(tokenizer, training.seq_len)
    with gzip.open(corpus := tmp_path / "corpus.jsonl.gz", "wt") as file:
        file.writelines(json.dumps({"id": n, "content": text}) + "\n" for n, text in enumerate(texts))

    given = {"model.from_pretrained": MODEL, "training.dataset_path": corpus, "training.dataset_field": "content"}
    with Launch(tmp_path / "run", "--replicas", "2", "--fault", "kill:1@3", settings=given, config=CONFIG) as run:
        assert run.process.wait(900) == 0, run.output[-5000:]
    run.assert_valid()
    commits = sorted(run.commits(), key=lambda commit: commit["step"])
    assert commits[0]["members"] == commits[-1]["members"] == [0, 1] and commits[-1]["step"] == training.steps
    assert [0] in [commit["members"] for commit in commits] and run.events("replica.healed", replica=1)

    # The shuffle gave each replica one document. Exactly one pair has the first step's loss.
    losses = [each.mean().item() for each in transformers_losses(MODEL, texts)]
    distances = sorted(abs(sum(pair) / 2 - commits[0]["loss"]) for pair in itertools.combinations(losses, 2))
    assert distances[0] < 1e-5 < distances[1]

    subprocess.run([BIN / "titan-elastic", "export", run.folder, out := tmp_path / "out"], check=True, timeout=300)
    tokens = transformers.AutoTokenizer.from_pretrained(out).encode(texts[0])
    assert tokens == tokenizer.encode(texts[0])
    tokens = tokens[:16]  # Over a whole sequence, float32's rounding alone comes near the tolerance.
    exported = transformers_logits(out, tokens)
    shape = transformers.AutoConfig.from_pretrained(MODEL).to_dict()
    trained = trained_logits(shape, run.folder / "checkpoint" / f"step-{training.steps}", tokens)
    torch.testing.assert_close(exported, trained, atol=1e-4, rtol=0)
    assert (exported - transformers_logits(MODEL, tokens)).abs().max() > 0.1
