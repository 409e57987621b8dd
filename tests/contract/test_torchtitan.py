"""What titan/upstream.py and titan/recipe.py rely on."""

import importlib
import inspect
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.harness import DEMO, ROOT
from titan_elastic.config.errors import BadInput
from titan_elastic.config.load import load_settings
from titan_elastic.config.models import FLAVORS
from titan_elastic.config.resolve import resolve
from titan_elastic.protocol.dealing import Cursor
from titan_elastic.titan import upstream
from titan_elastic.titan.data.lanes import Lane
from titan_elastic.titan.data.readers import batch_hash
from titan_elastic.titan.recipe import build_config


def config(*flags, ranks=1, file=DEMO):
    return build_config(resolve(load_settings(["--job.config_file", str(file), *flags]), ranks, print))


def test_every_model_that_a_config_may_name_exists():
    for name, flavors in FLAVORS.items():
        assert set(flavors) - {"tiny"} <= set(importlib.import_module(f"torchtitan.models.{name}").MODEL_FLAVORS)


def test_settings_reach_torchtitans_config():
    flags = "--optimizer.name=Adam --optimizer.beta2=0.5 --training.max_norm=3 --comm.train_timeout_seconds=55"
    flags += " --training.global_batch_size=24 --fault_tolerance.group_size=2 --ema.decays=0.7 --dataloader.seed=5"
    built = config(*flags.split(), ranks=2)
    optimizer = built.optim.optimizer.optimizers[0]
    assert (type(optimizer).__qualname__, optimizer.betas, optimizer.lr) == ("Adam.Config", (0.9, 0.5), 8e-4)
    assert (built.optim.max_norm, built.optim.ema.decays, built.optim.lr_scheduler.warmup_steps) == (3, [0.7], 5)
    assert (built.training.num_tokens_per_microbatch_per_dp_rank, built.training.num_tokens_per_train_step) == (
        256,
        1536,
    )
    assert (built.comm.train_timeout_seconds, built.dataloader.loader.seed, built.debug.seed) == (55, 5, 42)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--fault_tolerance.process_group=nccl", "no GPU"),
        ("--training.seq_len=999999", "exceeds max context length"),
        (f"--model.hf_assets_path={ROOT / 'configs'}", "no usable tokenizer"),
    ],
)
def test_what_cannot_train_here_is_refused(flag, message):
    with pytest.raises(BadInput, match=message):
        config(flag)


def test_a_hugging_face_tokenizer_is_read_from_a_folder(tmp_path):
    from tokenizers import Tokenizer, models

    def vocabulary_of(size):
        Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w0")).save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text("{}")
        built = config(f"--model.hf_assets_path={tmp_path}")
        return built.tokenizer.build(tokenizer_path=built.hf_assets_path).get_vocab_size()

    assert vocabulary_of(100) == 100
    with pytest.raises(BadInput, match="has 3000 tokens"):
        vocabulary_of(3000)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_loader_goes_on_from_any_position_after_a_trip_through_json(streaming, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    built = config(f"--training.dataset_path={ROOT}/tests/fixtures/data.jsonl", f"--dataloader.streaming={streaming}")
    arguments = {"tokenizer": built.tokenizer.build(), "max_context_length": 64, "num_tokens_per_microbatch": 64}

    def new_lane():
        return Lane(built.dataloader.loader, arguments, 1, 2, built.dataloader.corpus.sources[0].files[0].documents)

    straight, jumping, cursors, hashes = new_lane(), new_lane(), [Cursor()], []
    for index in range(130):
        batch, cursor = straight.read(cursors[-1], index)
        cursors.append(Cursor.model_validate(json.loads(json.dumps(cursor.model_dump()))))
        hashes.append(batch_hash(batch))
    for index in range(126, -1, -3):
        batch, cursor = jumping.read(cursors[index], index + 2)
        assert batch_hash(batch) == hashes[index + 2]
        assert streaming or cursor == cursors[index + 3]
    if not streaming:
        assert cursors[1].epochs < 1 and 2 < cursors[-1].epochs < 3
    straight.close()
    jumping.close()


def test_following_a_schedule_sets_the_optimizers_rate():
    optimizers = [torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)]
    schedule = config().optim.lr_scheduler.build(optimizers=optimizers, training_steps=100)
    upstream.follow_schedule(schedule, 2)
    assert optimizers[0].param_groups[0]["lr"] == schedule.get_host_lrs_per_scheduler()[0][0] == 3 / 5


def test_a_restarted_metrics_window_begins_at_the_next_step():
    from torchtitan.observability.metrics import MetricsProcessor

    metrics = SimpleNamespace(step_last_log=7, config=MetricsProcessor.Config())
    upstream.restart_metrics_window(metrics)
    MetricsProcessor.should_log(metrics, 4)
    assert metrics.step_last_log == 3


@pytest.mark.parametrize("quantised", [False, True])
def test_a_logged_step_gives_its_figures_and_its_line_takes_an_ending(quantised, caplog):
    from torchtitan.observability.metrics import MetricsProcessor, build_device_memory_monitor

    parts = {"parallelism_context": SimpleNamespace(non_data_parallel_size=1), "has_quantization": quantised}
    metrics = MetricsProcessor(MetricsProcessor.Config(), device_memory_monitor=build_device_memory_monitor(), **parts)
    logged = {}
    metrics.logger = SimpleNamespace(log=lambda values, step: logged.update(values))
    metrics.num_flops_per_token, metrics.ntokens_since_last_log, metrics.data_loading_times = 10**9, 8, [0.0]
    metrics.should_log(1)
    with caplog.at_level("INFO"), upstream.ending_step_line(" and more"):
        metrics.log(1, 2.0, 2.0, 0.5)
    mfu = None if quantised else pytest.approx(logged["tflops"] * 1e12 / metrics.gpu_peak_flops)
    assert upstream.logged_figures(logged) == (0.5, mfu)
    assert "loss:" in caplog.messages[-1] and caplog.messages[-1].endswith(" and more")


def test_the_trainer_can_be_kept_from_naming_its_first_step(caplog):
    from torchtitan.trainer import Trainer

    def start():
        engine = SimpleNamespace(load_checkpoint=lambda: None, num_completed_steps=0, start_profiler=sys.exit)
        with pytest.raises(SystemExit):
            inspect.unwrap(Trainer.train)(SimpleNamespace(config=None, engine=engine))

    with caplog.at_level("INFO"):
        with upstream.no_word_of_first_step():
            start()
        start()
    assert caplog.messages.count("Training starts at step 1") == 1
