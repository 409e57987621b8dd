"""What depends on the card: the attention's kernel, CUDA graphs, and whether a fork can use it."""

import contextlib
import logging
import os
import signal
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models

from tests import cards
from tests.harness import DEMO, ROOT, flags

EXAMPLE = ["--module=examples.elastic_llama3", "--config=elastic"]
FILE = [f"--job.config_file={DEMO}"]
TO_INSTALL = {"H100": ["flash-attn-3"], "B200": ["flash-attn-4[cu13]"], "MI300X": []}
FOR_A_CPU = ("demo", "diloco", "sparse_diloco", "streaming_diloco", "finetune")


@pytest.fixture(scope="module")
def host():
    with contextlib.closing(cards.Host()) as made:
        yield made


def settings_of(argv, ranks):
    from titan_elastic.config.resolve import resolve
    from titan_elastic.launch.settings import read_settings

    return resolve(read_settings([*argv, "--fault_tolerance.group_size=2"]), ranks, print)


def build_trainer(argv, ranks):
    """Builds the trainer as a rank does, and describes it."""
    from torch.nn.attention import current_flash_attention_impl

    from tests.bare import join
    from titan_elastic.job.data_waits import Patience
    from titan_elastic.titan.recipe import prepare_launch

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    settings, events = settings_of(argv, ranks), []
    config, process = prepare_launch(settings, Patience(60)), join(settings)
    process.history.listeners.append(events.append)
    with cards.without_values():
        trainer = config.build(process=process)
    return {
        "parameters": trainer.engine.model_param_count,
        "devices": {str(parameter.device) for parameter in trainer.state.parameters()},
        "flash": current_flash_attention_impl(),
        "captured": trainer._reduction.captured,
        "warnings": [event["message"] for event in events if event["event"] == "run.warning"],
    }


def built_on_each_card(host, folder, argv, ranks):
    calls = {card: ([*argv, f"--job.dump_folder={folder / card}"], ranks) for card in TO_INSTALL}
    trainers = host.calls(build_trainer, calls)
    for card, built in trainers.items():
        assert (built["devices"], built["flash"]) == ({"cuda:0"}, None)
        assert [text.partition(". Install ")[2] for text in built["warnings"]] == TO_INSTALL[card]
    return trainers.values()


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, id=file.name, marks=() if file.stem == "llama3_8b" else pytest.mark.soak)
        for file in sorted((ROOT / "configs").iterdir())
    ],
)
def test_a_shipped_config_builds_its_trainer_on_each_card(host, tmp_path, file):
    argv, is_large = [f"--job.config_file={file}"], file.stem not in FOR_A_CPU
    if is_large:
        Tokenizer(models.BPE({"a": 0}, [])).save(str(tmp_path / "tokenizer.json"))
        argv += flags({"model.hf_assets_path": tmp_path, "training.dataset": "pydoc"})
    for built in built_on_each_card(host, tmp_path, argv, cards.RANKS if is_large else 1):
        assert (built["parameters"] == 8_030_261_248, built["captured"]) == (is_large, False)


def test_the_example_builds_its_trainer_and_keeps_its_graphs_on_nvidia(host, tmp_path):
    assert [built["captured"] for built in built_on_each_card(host, tmp_path, EXAMPLE, 1)] == [True, True, False]


def model_of(family, backend="varlen"):
    import importlib

    from torchtitan.config.parallelism import ParallelismConfig

    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    return build("debugmodel", parallelism=ParallelismConfig(), attn_backend=backend)


def kernel_in_use(flash_attention):
    """Builds a model with no trainer, as an export does, beside a FlashAttention that "works" or is "broken"."""
    import torch
    from torch.nn import attention

    from titan_elastic.titan.models import kernels

    def register():
        if flash_attention == "broken":
            raise OSError("undefined symbol: _ZN3c104cuda")
        return SimpleNamespace(remove=lambda: None)

    for name in ("FA3", "FA4"):
        attention.register_flash_attention_impl(name, register_fn=register)
    with torch.device("meta"):
        (model := model_of("llama3")).build()
    return attention.current_flash_attention_impl(), kernels.fit_to_card(model)


@pytest.mark.parametrize(("card", "kernel"), [("H100", "FA3"), ("B200", "FA4"), ("A100", None), ("RTX 5090", None)])
def test_an_installed_flash_attention_is_used_where_it_can_run(host, card, kernel):
    assert host.call(card, kernel_in_use, "works") == (kernel, [])


def test_a_flash_attention_that_cannot_be_loaded_is_passed_over(host):
    kernel, (warning,) = host.call("H100", kernel_in_use, "broken")
    assert kernel is None and "undefined symbol" in warning


def fitted(family, backend):
    from torchtitan.models.common.attention import FlexInnerAttention

    from titan_elastic.titan.models import kernels

    warnings = kernels.fit_to_card(model := model_of(family, backend))
    return [part.kernel_options for _, part, _, _ in model.traverse(FlexInnerAttention.Config)], warnings


def test_flex_attention_runs_on_triton_where_its_flash_backend_is_missing(host):
    options, (warning,) = host.call("B200", fitted, "llama3", "flex_flash")
    assert options == [{}] * 6 and "flash-attn-4" in warning


def test_linear_attention_is_refused_on_rocm_alone(host):
    assert host.call("A100", fitted, "qwen3_5", "varlen")[1] == []
    with pytest.raises(AssertionError, match=r"BadInput: .* NVIDIA GPUs only"):
        host.call("MI300X", fitted, "qwen3_5", "varlen")


def attend_with_narrow_values():
    """Compares TorchTitan's attention, on a kernel with FlashAttention 2's check of shapes, with a plain one."""
    import torch
    from torchtitan.models.common.attention import VarlenAttentionMetadata, VarlenInnerAttention, attention

    def plain(q, k, v):
        scores = (torch.einsum("thk,shk->hts", q, k) * k.shape[-1] ** -0.5).float()
        scores = scores.masked_fill(torch.ones(5, 5, dtype=torch.bool).triu(1), -torch.inf)
        return torch.einsum("hts,shv->thv", scores.softmax(-1), v.float()).to(v.dtype), scores.logsumexp(-1)

    def kernel(q, k, v, *_, return_aux=None, **__):
        assert v.shape == k.shape, "v must have shape (total_k, num_heads_k, head_size)"
        return plain(q, k, v) if return_aux else plain(q, k, v)[0]

    attention._varlen_attn, offsets = kernel, torch.tensor([0, 5])
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(5, 2, width, generator=generator).bfloat16().requires_grad_() for width in (24, 24, 16)]
    module, metadata = VarlenInnerAttention.Config().build(), VarlenAttentionMetadata(offsets, offsets, 5, 5)
    for transform in (None, lambda out, log_sums: out * log_sums[..., None].to(out.dtype)):
        ours = module(*inputs, attention_metadata=metadata, out_transform=transform)
        out, log_sums = plain(*inputs)
        expected = transform(out, log_sums.T) if transform else out
        torch.testing.assert_close(*([x, *torch.autograd.grad(x.sum(), inputs)] for x in (ours, expected)))


def test_values_that_are_narrower_than_the_keys_fit_the_kernel_that_is_left(host):
    host.call("H100", attend_with_narrow_values)


def graphs_of(argv, ranks=1, of_recipe=None):
    """Gives whether the passes and the optimizer are captured, and what the log says of it."""
    from titan_elastic.titan import recipe

    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    recipe.logger.addHandler(handler)
    recipe.logger.setLevel(logging.INFO)
    settings = settings_of(argv, ranks)
    for path, value in (of_recipe or {}).items():
        part, field = path.split(".")
        setattr(getattr(settings.sources.recipe, part), field, value)
    config = recipe.assemble(settings)
    return not config.training.disable_cuda_graphs, config.optim.enable_cuda_graph, lines


FIXED = {"fault_tolerance.global_batch": "fixed"}
FLEX = {"model.flavor": "debugmodel_flex"}
DILOCO = {"fault_tolerance.semi_sync_method": "diloco", "fault_tolerance.sync_steps": 5}


@pytest.mark.parametrize(
    ("start", "given", "of_recipe"),
    [
        (FILE, FLEX, None),
        (FILE, FLEX | {"model.name": "deepseek_v3"}, None),
        (EXAMPLE, DILOCO, None),
        (EXAMPLE, FIXED | {"fault_tolerance.min_replica_size": 2}, None),
        (EXAMPLE, FIXED, {"training.cuda_graph_per_microbatch_group": True}),
    ],
)
def test_torchtitans_graphs_stay_on_where_a_replay_is_right(host, start, given, of_recipe):
    assert host.call("H100", graphs_of, [*start, *flags(given)], 1, of_recipe) == (True, False, [])


@pytest.mark.parametrize(
    ("start", "given", "why"),
    [
        (FILE, {}, "number of documents"),
        (FILE, FLEX | {"model.name": "qwen3_5"}, "number of documents"),
        (EXAMPLE, {"training.dataset": "pydoc"}, "number of documents"),
        (EXAMPLE, FIXED, "number of passes"),
        (EXAMPLE, {"compile.cuda_graphs": False}, "compile.cuda_graphs"),
        (EXAMPLE, DILOCO | {"fault_tolerance.fragment_sync_delay": 1}, "fragment_sync_delay"),
        (EXAMPLE, {"training.enable_cpu_offload": True}, "enable_cpu_offload"),
        (FILE, FLEX | {"validation.enable": True, "validation.dataset": "pydoc", "validation.steps": 1}, "validate"),
        (FILE, FLEX | {"model.name": "deepseek_v3", "parallelism.expert_parallel_degree": 2}, "experts"),
        (FILE, {"model.name": "kimi_k2_7"}, "largest logits"),
    ],
)
def test_the_log_says_why_graphs_are_off(host, start, given, why):
    passes, _, (line,) = host.call("H100", graphs_of, [*start, *flags(given)], 2)
    assert not passes and line.startswith("CUDA graphs are off") and why in line


def test_a_recipe_can_turn_graphs_off_but_gets_none_for_the_optimizer(host):
    assert host.call("H100", graphs_of, EXAMPLE, 1, {"training.disable_cuda_graphs": True}) == (False, False, [])
    passes, optimizer, (line,) = host.call("H100", graphs_of, EXAMPLE, 1, {"optim.enable_cuda_graph": True})
    assert (passes, optimizer) == (True, False) and "learning rate" in line


def try_a_fork(before, rank=0):
    """Gives the answer, and whether the driver had been started here afterwards."""
    import torch

    from titan_elastic.titan import devices

    os.environ["LOCAL_RANK"] = str(rank)
    multiply = devices._wrong_types
    devices._wrong_types = lambda device: multiply(torch.device("cpu"))  # After it has set the device.
    if before == "asks the card":
        torch.cuda.get_device_capability()
    elif before == "crashes a fork":
        torch.cuda.set_device = lambda device: os.kill(os.getpid(), signal.SIGKILL)
    elif before == "freezes a fork":
        torch.cuda.set_device = lambda device: os.kill(os.getpid(), signal.SIGSTOP)
    return devices.fork_can_use_device(0.2 if before == "freezes a fork" else 60), bool(cards.driver.started_in)


@pytest.mark.parametrize("card", ["H100", "MI300X"])
def test_neither_the_imports_nor_the_trial_keep_a_fork_from_the_card(host, card):
    assert host.call(card, try_a_fork, "nothing") == (True, False)


@pytest.mark.parametrize("before", ["asks the card", "crashes a fork", "freezes a fork"])
def test_a_fork_that_cannot_use_the_card_is_found_out(host, before):
    assert not host.call("MI300X", try_a_fork, before)[0]


def test_a_rank_without_a_card_is_not_blamed_on_the_fork(host):
    assert host.call("H100", try_a_fork, "nothing", cards.RANKS)[0]
